"""What is stored of a run. A submission is the task of its run, which waits its turn in its conversation's lane."""

import msgspec
from msgspec import Raw, Struct

from perdure.agent.values.hooks import RunInfo
from perdure.agent.values.messages import Effect, Part
from perdure.agent.values.outcomes import RunSource
from perdure.agent.values.usage import Spent, Usage
from perdure.core.tree import Tree
from perdure.storage.records import NULL, Task

RUN_KIND = "perdure.run"
COMPACTION_KIND = "perdure.compaction"
# The label of a submission that joins the run in progress.
STEER = "steer"
# That of one which does so too, and while it is queued lets no call of that run wait for approval.
SUPERSEDE = "supersede"


class RunInput(Struct, frozen=True, omit_defaults=True):
    agent: str | None
    # Empty for a run that only continues, and once the content has become an entry.
    content: tuple[Part, ...] = ()
    # For a subagent: the step under which its caller knows it.
    step: str | None = None
    scheduled: bool = False

    @property
    def source(self) -> RunSource:
        return "subagent" if self.step else "schedule" if self.scheduled else "input"


class RunEnd(Struct, frozen=True, omit_defaults=True):
    """The result of a run's task. `reason` is None if it was answered."""

    reason: str | None = None
    error: str | None = None
    # For a steering input: the run that took it.
    joined: str | None = None
    # The run's entries and document versions are those after `after`, up to `upto`. No index: it never began.
    index: int | None = None
    parent: str | None = None
    after: int = 0
    upto: int = 0
    turns: int = 0
    usage: dict[str, Usage] = {}
    tool_usage: dict[str, Usage] = {}
    # An answer that is not the text of the last reply: a custom loop's.
    text: str | None = None
    output: Raw = NULL
    # Only a subagent's run keeps these, for its caller.
    effects: tuple[Effect, ...] = ()
    # Fingerprints of the calls whose effect is unknown, for a run that continues this one.
    unknown: tuple[str, ...] = ()
    # The agent to which a tool handed the conversation, and the one that then had the run.
    handoff: str | None = None
    agent: str | None = None
    ended_at: float | None = None
    crashes: int = 0


class RunState(Struct, frozen=True, omit_defaults=True):
    """The checkpoint, which a run has once it has begun. Its turns are in the transcript, not here."""

    # Its entries come after this sequence number.
    after: int
    index: int
    parent: str | None = None
    # The request in progress: which model of a fallback has it, how often that has failed, and the next try.
    model: int = 0
    failures: int = 0
    retry_at: float | None = None
    # By model: what failed attempts and summaries consumed, which no reply records.
    other_usage: dict[str, Usage] = {}
    # Under a budget: what it and the work below it have used. That work adds to this, even while the run sleeps.
    spent: Spent = Spent()
    # Fingerprints of calls whose effect is unknown.
    unknown: tuple[str, ...] = ()
    # Messages that the loop has added: corrections of typed answers, or a custom loop's own.
    added: int = 0
    sandbox: str | None = None
    sandbox_key: str | None = None
    trace: str | None = None
    crashes: int = 0
    # How it has ended, while its end hooks and its sandbox's release are still due.
    end: RunEnd | None = None


_decode_input = msgspec.json.Decoder(RunInput).decode
_decode_state = msgspec.json.Decoder(RunState | None).decode
_decode_end = msgspec.json.Decoder(RunEnd | None).decode


def run_input(task: Task) -> RunInput:
    return _decode_input(task.input)


def run_state(task: Task) -> RunState | None:
    state: RunState | None = _decode_state(task.checkpoint)
    return state


def run_end(task: Task) -> RunEnd | None:
    """How a run ended, also if the core ended it without its kind's help."""
    outcome = task.outcome
    if outcome is None:
        return None
    end: RunEnd | None = _decode_end(outcome.result)
    if end is not None:
        return end
    state = run_state(task)
    stopped = "aborted" if state else "withdrawn"
    reason = {"faulted": "faulted", "failed": "restart_limit"}.get(outcome.status, stopped)
    if state is None:
        return RunEnd(reason, outcome.error)
    return RunEnd(reason, outcome.error, index=state.index, parent=state.parent, after=state.after)


def run_info(task: Task, agent: str | None, root_conversation_id: str | None) -> RunInfo | None:
    """A run as hooks and tools see it, or None for a submission that has not become one."""
    record = run_end(task) or run_state(task)
    if record is None or record.index is None or task.conversation is None:
        return None
    return RunInfo(
        task.id, task.conversation, record.index, record.parent, run_input(task).source, agent, root_conversation_id
    )


def run_above(tree: Tree, task_id: str) -> Task | None:
    """The run that a live task is, or is part of."""
    task = tree.tasks.get(task_id)
    while task is not None and task.kind != RUN_KIND:
        task = None if task.tie == "background" else tree.tasks.get(task.owner or "")
    return task
