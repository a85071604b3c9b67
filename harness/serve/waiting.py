"""All that waits for a person, in every conversation, and who asks."""

from typing import Any

from msgspec import Struct

from perdure.agent.inputs import notices
from perdure.agent.records.approvals import RESERVED_PREFIX, approval_of, resolution_signal, signal_of
from perdure.agent.records.calls import CallState, is_readable, state_of
from perdure.control import status
from perdure.core.tree import Tree
from perdure.serve.overview import Heading, chain_of
from perdure.serve.timeline import span_of
from perdure.storage.base import Storage
from perdure.storage.records import Task


class Matter(Struct, frozen=True, kw_only=True):
    """One thing that a person can settle. `id` differs each time that a task waits anew.

    `reason` is an approval's, or `signal`, `undelivered`, `restored` or `stalled`. `conversations` leads from the one
    at the top to the task's own, and `callers` from the outermost tool or task to the one that made this call.
    """

    id: str
    reason: str
    task_id: str
    name: str
    arguments: dict[str, Any] | None
    detail: str
    signal: str | None
    since: float
    expires_at: float | None
    conversations: list[Heading]
    callers: list[str]


async def matters(storage: Storage) -> list[Matter]:
    """Oldest first."""
    tasks = [*await notices.given_up(storage), *await storage.live_tasks()]
    tree = Tree(tasks)
    # A subagent's causes are also among those of each conversation above it.
    causes = {cause.task_id: cause for activity in status.activities(tasks, True) for cause in activity.causes}
    by_id = {task.id: task for task in tasks}
    chains: dict[str | None, list[Heading]] = {}
    found = []
    for cause in causes.values():
        task = by_id[cause.task_id]
        for reason, signal in _needs(task, cause.reason):
            if task.conversation not in chains:
                chains[task.conversation] = await chain_of(storage, task.conversation)
            callers = [span_of(owner) for owner in tree.ancestors(task) if owner.lane is None]
            matter = Matter(
                id=_matter_id(task, signal or reason),
                reason=reason,
                task_id=task.id,
                name=cause.tool or span_of(task).name,
                arguments=cause.arguments,
                detail=cause.detail,
                signal=signal if reason == "signal" else None,
                since=cause.since,
                expires_at=cause.until,
                conversations=chains[task.conversation],
                callers=[caller.name for caller in reversed(callers)],
            )
            found.append(matter)
    return sorted(found, key=lambda matter: matter.since)


def interruption_of(task: Task) -> str | None:
    """The id of a held call's matter. None for any other task."""
    state = state_of(task) if is_readable(task) and task.outcome is None else CallState()
    return _matter_id(task, resolution_signal(state)) if state.phase == "held" else None


def _matter_id(task: Task, need: str) -> str:
    return f"{task.id}/{need}"


def _needs(task: Task, cause: str) -> list[tuple[str, str | None]]:
    """What a task needs of a person: for each thing its reason, and the signal that settles it, if one does."""
    if cause in ("approval", "unknown_effect") and (approval := approval_of(task)):
        return [(approval.reason, signal_of(state_of(task)))]
    if cause == "signal" and task.wait:
        return [(cause, key) for key in task.wait.signals if not key.startswith(RESERVED_PREFIX)]
    return [(cause, None)] if cause in ("undelivered", "restored", "stalled") else []
