"""Where a call's task meets the pydantic-ai run, which alone has the tool and its `RunContext`.

The task is created with the reply, like any other. It waits until the run reaches the call, passes its gates, stores
its intent and lets the run enter the tool. Then it stores what came of that, and the run goes on from what is stored.
"""

from __future__ import annotations

import asyncio
from typing import Any, cast
from weakref import WeakKeyDictionary

import anyio

from perdure.agent.calls.active import ActiveCall
from perdure.agent.calls.context import TaskContext
from perdure.agent.calls.gates import Refused, ScreenAgain
from perdure.agent.definitions.context import Context
from perdure.agent.definitions.tool import Tool
from perdure.agent.records.calls import DRIVER_SIGNAL
from perdure.agent.values.hooks import Call
from perdure.agent.values.messages import Text
from perdure.agent.values.results import UNKNOWN_EFFECT, Replay, StoredResult, ToolOutput, error
from perdure.agent.values.retries import NoEffect
from perdure.agent.values.signatures import signature_from_schema
from perdure.core.clock import resolve
from perdure.core.core import Core
from perdure.core.job import Job, Waiter

CUT_OFF = ToolOutput(is_error=True, diagnostics=[error("interrupted", f"The call was cancelled. {UNKNOWN_EFFECT}")])


class _Latch(asyncio.Event):
    """An event for which a task can wait durably, so that its status is true meanwhile."""

    _waiter: Waiter | None = None

    def set(self) -> None:
        super().set()
        if self._waiter is not None:
            resolve(self._waiter.future)

    async def wait_as(self, job: Job, waiter: Waiter) -> None:
        if not self.is_set():
            self._waiter = waiter
            await job.wait(waiter)


class Meeting:
    """One pass of a call through its gates and its tool. A tool that then asks for approval begins another."""

    # The tool asks for approval.
    asks = False
    is_in_tool = False
    # A tool that isn't safe has been entered in a unit and has neither returned nor raised, or has lost its answer.
    is_unanswered = False
    # What the run told the model of a call that it won't make, and whether that is an error.
    verdict: tuple[str, bool] | None = None
    # As the call has passed its gates.
    arguments: dict[str, Any]

    def __init__(self) -> None:
        self.reached = _Latch()
        self.entered = _Latch()
        self.cancel_scope = anyio.CancelScope()
        self.outcome: asyncio.Future[ToolOutput | Exception] = asyncio.get_running_loop().create_future()

    def report(self, outcome: ToolOutput | Exception) -> None:
        """Only the first report counts."""
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def waive(self, text: str, is_error: bool) -> None:
        """Say that the run won't enter the tool."""
        self.verdict = (text, is_error)
        if not self.is_in_tool:
            self.report(NoEffect(text))
        self.reached.set()


# By the id of the call's task. Either side may come first, as it does after a restart.
_meetings: WeakKeyDictionary[Core, dict[str, Meeting]] = WeakKeyDictionary()


def meeting_of(core: Core, task_id: str) -> Meeting:
    meetings = _meetings.setdefault(core, {})
    return meetings.get(task_id) or meetings.setdefault(task_id, Meeting())


def forget(core: Core, task_id: str) -> None:
    _meetings.get(core, {}).pop(task_id, None)


def ask_again(core: Core, task_id: str) -> None:
    """Send a call back to its gates, since its tool has done nothing but ask for approval."""
    meeting_of(core, task_id).report(ScreenAgain())
    forget(core, task_id)


def _meeting_at(ctx: Context[Any]) -> Meeting:
    return meeting_of(cast(TaskContext, ctx)._job.core, ctx.task_id)


async def _let_in(ctx: Context[Any], arguments: dict[str, Any]) -> ToolOutput:
    meeting = _meeting_at(ctx)
    meeting.arguments = arguments
    meeting.entered.set()
    try:
        await asyncio.shield(meeting.outcome)
    except asyncio.CancelledError:
        meeting.cancel_scope.cancel()
        # After an abort the tool has its time to return a result, like any other.
        if (
            not meeting.is_in_tool
            or cast(TaskContext, ctx)._job.revoked
            or await asyncio.shield(meeting.outcome) is CUT_OFF
        ):
            raise
    if isinstance(outcome := meeting.outcome.result(), Exception):
        raise outcome
    return outcome


def _asks(ctx: Context[Any], call: Call) -> bool:
    return _meeting_at(ctx).asks


class StandIn(Tool[..., Any]):
    """Stands for a tool of a pydantic-ai agent. The run validates its arguments, so any will do here."""

    def __init__(self, name: str, replay: Replay, parameters: dict[str, Any]) -> None:
        signature = signature_from_schema(parameters, lambda arguments: None)
        super().__init__(_let_in, signature, name=name, replay=replay, approval=_asks, callers="model")
        self._await_driver = self._reached

    async def _reached(self, job: Job, call: ActiveCall) -> None:
        meeting = meeting_of(job.core, job.id)
        if job.fresh and len(job.core.tree.children(call.owner)) == 1:
            await meeting.reached.wait()
        else:
            # The run may be held up for days by another call's approval.
            await meeting.reached.wait_as(job, Waiter(signal=DRIVER_SIGNAL))
        if meeting.verdict is not None and not call.state.has_started:
            text, is_error = meeting.verdict
            refusal = Refused("not_run", text)
            if not is_error:
                refusal.result = StoredResult((Text(text),))
            raise refusal
