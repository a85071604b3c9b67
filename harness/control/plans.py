"""What an application would do with a store's unfinished work, worked out before anything runs."""

from msgspec import Struct

from perdure.agent.calls.table import Move, facts_of, next_move
from perdure.agent.definitions.agent import AnyTool
from perdure.agent.host.runtime import Runtime
from perdure.agent.records.approvals import has_expired
from perdure.agent.records.calls import input_of, is_notice, is_readable, plain, state_of
from perdure.agent.records.runs import RUN_KIND
from perdure.control.upgrades import misfits
from perdure.core import kinds, states
from perdure.core.core import Core
from perdure.core.errors import CannotMigrate
from perdure.storage.base import UNREADABLE
from perdure.storage.records import Task
from perdure.storage.upkeep import FROM_BACKUP

_MISFIT = "its arguments no longer fit its tool: raise the tool's version, and add a migration"
# The action and detail of each move that isn't simply going on.
_WORDS: dict[Move, tuple[str, str]] = {
    "rerun": ("rerun", "would run again, as it is {replay}"),
    "reconcile": ("reconcile", "would be reconciled, to find out whether it happened"),
    "hold": ("hold", "would be held until a person says whether it happened"),
    "report_unknown": (
        "interrupt",
        "would not run again: it would be reported as interrupted, with its effect unknown",
    ),
    "refuse_expired": ("run", "would be refused, as nobody approved it in time"),
    "refuse_unavailable": ("run", "would be refused, as its tool is gone"),
    "refuse_invalid": ("run", "would be refused, as its arguments no longer fit its tool"),
}


class Step(Struct, frozen=True, kw_only=True):
    """What would become of one task. `lacking` says what it needs that the application doesn't have.

    `action` is `run`, `rerun`, `interrupt`, `reconcile`, `hold`, `migrate`, `stall`, `abort` or `wait`.
    A document that can't be read in full has the kind `document`, the action `misfit` and no `task_id`.
    """

    task_id: str
    conversation_id: str | None
    kind: str
    tool: str | None
    arguments: dict[str, object] | None
    action: str
    detail: str
    lacking: str | None


async def plan(runtime: Runtime) -> list[Step]:
    """What would become of each live task of a runtime that has not been resumed. It writes nothing."""
    core = runtime.core
    recovered = {task.id: task for task in states.recover(core.tree, core.scheduler.replays, core.limits.restarts)}
    steps = []
    for stored in list(core.tree.tasks.values()):
        call = state_of(stored) if is_readable(stored) else None
        action, detail, lacking = await _outlook(runtime, stored, recovered.get(stored.id, stored))
        step = Step(
            task_id=stored.id,
            conversation_id=stored.conversation,
            kind=stored.kind,
            tool=call.name or None if call else None,
            arguments=plain(call.arguments) if call else None,
            action=action,
            detail=detail,
            lacking=lacking,
        )
        steps.append(step)
    return steps


async def document_steps(runtime: Runtime) -> list[Step]:
    """The documents that don't fit. This is apart from `plan`, since it reads all of the application's kinds."""
    return [
        Step(
            task_id="",
            conversation_id=misfit.conversation_id,
            kind="document",
            tool=None,
            arguments=None,
            action="misfit",
            detail=f"{misfit.name} {misfit.problem}",
            lacking=None,
        )
        for misfit in await misfits(runtime.core.storage, runtime.catalog.app)
    ]


async def _outlook(runtime: Runtime, stored: Task, task: Task) -> tuple[str, str, str | None]:
    core = runtime.core
    obstacle = kinds.obstacle(stored, core.kinds.get(task.kind))
    missing = None if obstacle in (FROM_BACKUP, UNREADABLE) else obstacle
    if task.outcome is not None:
        # Another application would drop a run's notice, or the undos that a failed task has yet to start.
        has_sequel = task.kind == RUN_KIND or (task.outcome.status != "completed" and not is_readable(task))
        return "run", "has only to be wound up", missing if has_sequel else None
    if task.marked:
        # Ending it without its code would skip its clean-up.
        try:
            await _upgraded(core, stored)
        except CannotMigrate as reason:
            return "abort", f"would be aborted without its clean-up: {reason}", missing
        return "abort", "would be aborted", missing
    try:
        current = await _upgraded(core, stored)
    except CannotMigrate as reason:
        return "stall", f"would be stalled: {reason}", missing
    if task.restarts >= core.limits.restarts:
        return "abort", f"would be given up: {task.restarts} crashes in a row have cut it off", None
    lacking = None
    if is_readable(current) and (call := state_of(current)).name:
        tool = await tool_of(runtime, current)
        lacking = None if tool else f"the application has no tool {call.name!r}"
        expired = task.wait is not None and has_expired(call, core.clock.now())
        move = next_move(call, facts_of(tool, call), "expired" if expired else None)
        if (task.wait is None or expired) and (words := _WORDS.get(move)):
            return words[0], words[1].format(replay=tool and tool.replay), lacking
        if tool is not None and not call.has_started and not is_notice(current) and not facts_of(tool, call).fits:
            return "wait", f"would go on waiting, but {_MISFIT}", lacking
    if current.checkpoint != stored.checkpoint and current.version == stored.version:
        return "migrate", "would be migrated to its tool's version, and go on", lacking
    if current.version != stored.version:
        return "migrate", f"would be migrated from version {stored.version} to {current.version}, and go on", lacking
    if task.wait is not None and states.phase(task, core.tree, core.clock.now()) is None:
        return "wait", "would go on waiting", lacking
    if task.restarts and task.kind != RUN_KIND and not is_readable(task):
        return "rerun", "would run again from its top, with its stored steps", lacking
    return "run", "would run" if is_readable(task) else "would go on", lacking


async def tool_of(runtime: Runtime, task: Task) -> AnyTool | None:
    try:
        scope = await runtime.catalog.scope_of_call(task)
    except CannotMigrate:
        return None
    return scope.tool_of(input_of(task), state_of(task))


async def _upgraded(core: Core, task: Task) -> Task:
    kind = core.kinds.get(task.kind)
    if kind is not None and task.version < kind.version:
        await core.steps.read(task.id)
    return kinds.upgraded(task, kind, core.steps.of(task.id), core.limits)


async def migrate(runtime: Runtime) -> tuple[list[str], dict[str, str]]:
    """Bring the unfinished tasks of a runtime at rest to their code's versions, without running them.

    Returns those that were migrated, and for those that can't run, why.
    """
    core, migrated, stuck = runtime.core, [], {}
    for task in list(core.tree.tasks.values()):
        try:
            if task.outcome is None and (current := await _upgraded(core, task)) != task:
                migrated.append(current)
            elif task.outcome is None and not task.marked and is_readable(task) and (call := state_of(task)).name:
                tool = await tool_of(runtime, task)
                if tool is not None and call.phase != "admitted" and not facts_of(tool, call).fits:
                    stuck[task.id] = _MISFIT
                elif tool is None and call.phase != "admitted":
                    stuck[task.id] = f"the application has no tool {call.name!r}"
        except CannotMigrate as reason:
            stuck[task.id] = str(reason)
    with core.host_commit() as commit:
        commit.put_all(migrated)
    await commit.stored()
    return [task.id for task in migrated], stuck
