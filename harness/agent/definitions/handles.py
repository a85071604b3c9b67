"""Handles on work that has been started."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from perdure.agent.values.outcomes import Output, RunResult
from perdure.agent.values.results import ToolResult
from perdure.core import values
from perdure.core.core import Core
from perdure.core.errors import TaskFailed
from perdure.core.steps import Steps
from perdure.storage.records import Status

R = TypeVar("R")


class Submission(ABC, Generic[Output]):
    """An input that has been stored, and the run that answers it.

    The run goes on whether or not anyone waits. After a restart, `harness.submission(id)` finds it again.
    """

    id: str
    conversation_id: str

    @abstractmethod
    async def wait(self, *, through_approvals: bool = False) -> RunResult[Output]:
        """Wait for the run to end or, unless `through_approvals`, to need a person. Cancelling this aborts nothing."""

    @abstractmethod
    async def abort(self) -> Status | None:
        """Withdraw this input if it is queued, or abort the run that has it. Returns the status that it found."""


class CallHandle(ABC, Generic[R]):
    """A nested call that `ctx.start` has admitted, whose task is `task_id`."""

    task_id: str
    # Known after `wait`: it, or a call below it, gave no result. A result's `effect` is unknown after any error too.
    _was_cut_off = False

    @abstractmethod
    async def wait(self) -> ToolResult[R]:
        """Wait for the call's result. Cancelling this leaves the call running."""

    def _guard_repeats(self) -> None:
        """After `wait`: let its caller repeat none of its unknown effects, by any tool, without a person's approval."""
        raise NotImplementedError


class TaskHandle(Generic[R]):
    """A task that has been started, or a schedule. Its `id` is what `harness.signal` and `harness.abort` take."""

    def __init__(self, core: Core, id: str, result_type: Any, owner: Steps | None = None) -> None:
        self._core = core
        self._result_type = result_type
        self._owner = owner
        self.id = id

    async def wait(self) -> R:
        """Wait for the task's result, or raise `TaskFailed`. Cancelling this leaves the task running."""
        if self._owner is None or self._owner.ended:
            task = await self._core.ended(self.id)
        else:
            await self._owner.job.join(self.id)
            task = await self._core.task(self.id)
        outcome = task and task.outcome
        if outcome is None or outcome.status != "completed":
            how = f"ended {outcome.status}. {outcome.error or ''}" if outcome else "has no readable outcome."
            raise TaskFailed(f"Task {self.id} {how}".strip())
        result: R = values.decode(outcome.result, self._result_type, f"The result of task {self.id}")
        return result
