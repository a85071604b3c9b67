"""Loops: the standard one, and the handle by which an application's own takes its turns."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from perdure.agent.calls.nested import is_same_call
from perdure.agent.definitions.loop import Loop, Turn
from perdure.agent.records.artifacts import save_artifacts
from perdure.agent.records.runs import RunEnd
from perdure.agent.records.tallies import run_messages
from perdure.agent.runs import handoffs
from perdure.agent.runs.requester import RunStopped
from perdure.agent.runs.run import Run, inner_step
from perdure.agent.values import answers
from perdure.agent.values.artifacts import Artifact
from perdure.agent.values.endings import Miss, ending_of, miss_in, shortfall
from perdure.agent.values.hooks import RunInfo
from perdure.agent.values.messages import AssistantMessage, Message, Text, ToolCall, ToolMessage, UserMessage, detached
from perdure.agent.values.replies import normalised
from perdure.agent.values.results import Content, blocks
from perdure.agent.values.transcript import Prefix, Transcript
from perdure.core import values
from perdure.core.documents import Document
from perdure.core.errors import CannotMigrate, InvalidValue, KeyConflict, LimitExceeded, describe, ungrouped_stalls
from perdure.core.steps import KeyUse, Steps, check_same
from perdure.core.transactions import Transaction
from perdure.storage.records import NULL, encode_record

T = TypeVar("T")

# Starts the names of the steps that hold a `_Failure`.
_FAILED = "failure/:"
# A longer timeout isn't waited out again, or frequent restarts could keep a loop from ever getting past it.
_REWAIT_SECONDS = 60.0


class _Failure(Struct, frozen=True):
    """How a custom loop's turn or call ended, if the loop got no result of it."""

    # The replies that it stored all the same, by their numbers in the run.
    replies: list[int]
    reason: str = "faulted"
    error: str | None = None
    # Set if the loop cancelled it, after so many seconds.
    waited: float | None = None


async def standard_loop(run: Run) -> RunEnd:
    """Ask until a reply has no calls. Where to go on from is read off the transcript."""
    while True:
        if run.tally.ending is not None:
            return _answered(run, run.tally.ending.text)
        if run.tally.handing is not None:
            await handoffs.follow(run)
        last = run.last_message()
        if isinstance(last, AssistantMessage) and not (run.steering() and run.limit_reached() is None):
            if (end := await _accept(run, last)) is not None:
                return end
        else:
            await run.turn()


async def _accept(run: Run, answer: AssistantMessage) -> RunEnd | None:
    """The run's end, or None if the model is to go on."""
    agent, output = run.scope.agent, NULL
    if short := shortfall(answer):
        # A run that has no reply of its own yet was asked to continue this one.
        if run.tally.turns and ending_of(answer.stop_reason).meaning != "paused":
            return _unanswered(run, answer, *short)
        await run.turn()
        return None
    if agent.output_type is not None:
        try:
            output = Raw(answers.read(answer.text, agent.output_type, run.job.core.limits))
        except (InvalidValue, LimitExceeded) as error:
            if run.state.added >= agent.output_retries:
                raise RunStopped("invalid_output", str(error)) from None
            run.check_limits()
            await run.add(UserMessage((Text(answers.correction(error)),)))
            return None
    elif miss := _miss_in(run, answer):
        if run.tally.replies_since_result > agent.output_retries:
            return _unanswered(run, answer, "model_error", miss.error)
        run.check_limits()
        await run.add(UserMessage((Text(miss.nudge),)))
        return None
    return run.end(text=None if run.tally.turns else answer.text, output=output)


def _miss_in(run: Run, reply: AssistantMessage) -> Miss | None:
    return miss_in(reply.text, [tool.name for tool in run.scope.offered_tools()])


def _unanswered(run: Run, reply: AssistantMessage, reason: str, error: str) -> RunEnd:
    return run.end(reason=reason, error=error, text=reply.text if reply.text.strip() else None)


class _RunLoop(Loop):
    def __init__(self, run: Run, stored: deque[Turn]) -> None:
        self._run = run
        steps = run.job.steps
        # What a rerun is given back: failures, and the turns that the loop got, each with its number in the run.
        self._failures = {name: values.decode(steps[name], _Failure) for name in steps if name.startswith(_FAILED)}
        missed = {number for failure in self._failures.values() for number in failure.replies}
        self._stored = deque(
            (n, turn) for n, turn in enumerate(stored) if n not in missed and inner_step(n) not in steps
        )
        self._steps = Steps(run.job)
        # Numbered as they are asked for, so that one which is given up in the queue shifts none on a rerun.
        self._turns, self._said, self._transactions = count(1), count(1), count(1)
        self._last: Turn | None = None
        # The step of a turn that failed for want of the right code, until the loop does anything more.
        self._stalled_at: str | None = None
        # What is asked for at the same time is done in the order of asking, which a rerun repeats.
        self._lock = asyncio.Lock()

    def _in_order(self) -> asyncio.Lock:
        # Refuses a use inside the loop's own transaction, which would wait for the lock for ever.
        self._run.job.core.check_usable()
        self._stalled_at = None
        return self._lock

    @property
    def run(self) -> RunInfo:
        return self._run.info

    @property
    def messages(self) -> Sequence[Message]:
        return Prefix(self._run.transcript.messages)

    @asynccontextmanager
    async def _taking_turn(self) -> AsyncIterator[None]:
        """Around a turn or a call. One that gives no result gives a rerun none, which would take another path by it."""
        run, job = self._run, self._run.job
        lock, name = self._in_order(), f"{_FAILED}{next(self._turns)}"
        if failure := self._failures.get(name):
            if failure.waited is None:
                raise RunStopped(failure.reason, failure.error)
            # Only the loop knows how it cancels, so it gets the time to do that again.
            seconds = failure.waited if failure.waited <= _REWAIT_SECONDS else 0
            await asyncio.sleep(seconds + job.core.limits.cancel_seconds)
            raise TimeoutError("Before the restart the loop gave up this turn or call, so it has no result now either.")
        asked, first = job.core.loop.time(), None
        try:
            async with lock:
                first = None if self._stored else run.tally.turns
                yield
        except (Exception, asyncio.CancelledError) as error:
            replies = [] if first is None else list(range(first, run.tally.turns))
            if isinstance(error, asyncio.CancelledError):
                failure = _Failure(replies, waited=job.core.loop.time() - asked)
            elif isinstance(error, RunStopped):
                failure = _Failure(replies, error.reason, error.error)
            elif first is not None:
                failure = _Failure(replies, error=describe(error))
                self._stalled_at = name if isinstance(error, CannotMigrate) else None
            if failure and not job.interrupted:
                with job.commit() as commit:
                    commit.put_step(job.id, name, encode_record(failure))
            raise

    async def turn(self) -> Turn:
        async with self._taking_turn():
            if self._stored and (following := self._stored[0][1].reply).model is None:
                # Taking the loop's own call for this turn would leave that call to be made again.
                raise KeyConflict(
                    "Before the restart this turn gave no reply, and the loop went on to call "
                    f"{_use_of(following)}. A loop that goes on after a failed turn must catch this too."
                )
            if self._stored:
                _, self._last = self._stored.popleft()
            else:
                reply, results = await self._run.turn()
                self._last = Turn(detached(reply), results)
            return self._last

    async def call(self, name: str, arguments: dict[str, Any] | None = None) -> ToolMessage:
        run = self._run
        reply = normalised(AssistantMessage((ToolCall("", name, arguments or {}),)), None, run.job.core.limits)
        async with self._taking_turn():
            if not self._stored:
                run.check_limits()
                return (await run.record(reply))[0]
            # Left in place if it is another's, which a loop that catches the conflict would else make again.
            before, stored = self._stored[0]
            was, asked = _use_of(stored.reply), _use_of(reply)
            if was != asked and not self._is_respelling(was, asked, arguments or {}):
                check_same(f"turn {before + 1}", was, asked)
            self._stored.popleft()
            return stored.results[0]

    def _is_respelling(self, was: KeyUse, asked: KeyUse, arguments: dict[str, Any]) -> bool:
        """Whether a stored call differs from this one only by an upgrade, or by the order of a set."""
        limits = self._run.job.core.limits
        tool = self._run.scope.find_tool(asked.name, nested=False) if was.name == asked.name else None
        canonical = Raw(values.encode(arguments, limits, canonical=True))
        return is_same_call(tool, was.arguments, asked.arguments, canonical, limits)

    async def say(self, content: Content) -> None:
        message = UserMessage(blocks(content, self._run.job.core.limits, "A loop's message"))
        lock, number = self._in_order(), next(self._said)
        async with lock:
            if number > self._run.state.added:
                await self._run.add(message, number)

    async def document(self, document: Document[T], owner: str | None = None, *, key: str | None = None) -> T:
        owner = owner or {"conversation": self._run.conversation_id, "task": self._run.id}.get(document.scope)
        return cast(T, await self.transaction(lambda tx: tx.document(document, owner, key=key), type=document.type))

    async def transaction(self, function: Callable[[Transaction], object], *, type: Any = Any) -> Any:
        lock, number = self._in_order(), next(self._transactions)
        async with lock:
            return await self._steps.transaction(str(number), function, type)

    async def save_artifacts(self, *saved: Artifact) -> None:
        await self.transaction(lambda tx: save_artifacts(tx, self._run.conversation_id, saved))


def _use_of(reply: AssistantMessage) -> KeyUse:
    arguments = b", ".join(msgspec.json.encode(call.arguments, order="sorted") for call in reply.tool_calls)
    return KeyUse(", ".join(call.name for call in reply.tool_calls), Raw(arguments))


async def custom_loop(run: Run) -> RunEnd:
    agent, limits = run.scope.agent, run.job.core.limits
    assert agent.loop is not None
    loop = _RunLoop(run, await stored_turns(run))
    try:
        with ungrouped_stalls():
            answer = await agent.loop(loop)
    except CannotMigrate:
        if loop._stalled_at is not None and not run.job.interrupted:
            # The run stalls, and the right code must take that turn instead of meeting its failure again.
            with run.job.commit() as commit:
                commit.put_step(run.id, loop._stalled_at, None)
        raise
    if answer is None:
        answer = loop._last.reply.text if loop._last else ""
    text = values.render(answer, limits, "The loop's answer")
    # What a loop makes of a reply is its own affair, but one that it merely passes on must be an answer.
    if loop._last and not loop._last.results and text.strip() == (last := loop._last.reply).text.strip():
        if short := shortfall(last):
            return _unanswered(run, last, *short)
        if agent.output_type is None and (miss := _miss_in(run, last)):
            return _unanswered(run, last, "model_error", miss.error)
    return _answered(run, text)


def _answered(run: Run, text: str) -> RunEnd:
    """The end of a run whose answer comes from code, and so can't go back to the model."""
    agent, limits, end = run.scope.agent, run.job.core.limits, run.end(text=text)
    try:
        if agent.output_type is not None:
            return replace(end, output=Raw(answers.read(text, agent.output_type, limits)))
    except (InvalidValue, LimitExceeded) as error:
        raise RunStopped("invalid_output", str(error)) from None
    return end


async def stored_turns(run: Run) -> deque[Turn]:
    turns: deque[Turn] = deque()
    if run.tally.turns:
        ordered = Transcript()
        with run.job.core.vital_read():
            async for message in run_messages(run.job.core.storage, run.conversation_id, run.id, run.state.after):
                ordered.add(0, message)
        ordered.close_turn()
        for message in ordered.messages:
            if isinstance(message, AssistantMessage):
                turns.append(Turn(message, []))
            elif isinstance(message, ToolMessage):
                turns[-1].results.append(message)
    return turns
