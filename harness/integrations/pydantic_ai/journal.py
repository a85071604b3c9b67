"""One pass of a pydantic-ai run over what is stored of it.

After a restart the run begins again from its top. A request is a turn and a tool call is a task, so both are found in
the transcript. Any other unit, such as listing a server's tools, is a step of the run's task.
"""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, cast

from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, RunContext, exceptions
from pydantic_ai import messages as theirs
from pydantic_ai._run_context import get_current_run_context
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_jsonable_python

from perdure.agent.definitions.loop import Turn
from perdure.agent.records.calls import input_of, state_of
from perdure.agent.runs.loops import stored_turns
from perdure.agent.runs.run import Run
from perdure.agent.values.endings import without_barred_calls
from perdure.agent.values.messages import AssistantMessage, Part, Text, ToolCall, ToolMessage
from perdure.agent.values.model import ModelError, Request, Stream
from perdure.agent.values.results import Replay, ToolOutput
from perdure.agent.values.retries import NoEffect
from perdure.core import values
from perdure.core.errors import comes_of_close
from perdure.core.job import Waiter
from perdure.core.steps import Steps
from perdure.integrations.pydantic_ai import calls, results
from perdure.integrations.pydantic_ai.messages import history_of, reply_of, response_of, shown_result, unshown
from perdure.integrations.pydantic_ai.model import error_of
from perdure.integrations.pydantic_ai.results import Payload
from perdure.storage.records import encode_record

current: ContextVar[Journal | None] = ContextVar("perdure_journal", default=None)
# The id of the model's call that this code is part of.
_within: ContextVar[str] = ContextVar("perdure_call", default="")


def last_request(messages: Sequence[theirs.ModelMessage]) -> list[theirs.ModelRequestPart]:
    """All the parts since the last response."""
    requests = list(takewhile(lambda message: message.kind == "request", reversed(messages)))
    return [part for request in reversed(requests) if request.kind == "request" for part in request.parts]


def _put_back(
    messages: Sequence[theirs.ModelMessage], reply: theirs.ModelResponse, missing: dict[str, theirs.ToolReturnPart]
) -> None:
    """Give the last response the calls that a hook took out or turned down, and the request after it their results."""
    place = max(place for place, message in enumerate(messages) if message.kind == "response")
    response, request = cast(theirs.ModelResponse, messages[place]), cast(theirs.ModelRequest, messages[place + 1])
    taken_out = missing.keys() - {call.tool_call_id for call in response.tool_calls}
    response.parts = [*response.parts, *(call for call in reply.tool_calls if call.tool_call_id in taken_out)]
    # The hook's words would ask the model to try again.
    request.parts = [*missing.values(), *(part for part in request.parts if part.part_kind != "retry-feedback")]


class AgentsModel:
    """Stands for a pydantic-ai agent's model, so that the run's requester counts, prices and retries its requests."""

    def __init__(self, name: str, provider: str | None) -> None:
        self.name = name
        self.provider = provider

    async def respond(self, request: Request, stream: Stream) -> AssistantMessage:
        journal = current.get()
        if journal is None or journal.pending is None:
            raise ModelError("A pydantic-ai agent's model answers only that agent. Use as_model() for other requests.")
        return await journal.pending(stream)


class Journal:
    # The request that is being made, and where its reply is streamed.
    pending: Callable[[Stream], Awaitable[AssistantMessage]] | None = None
    stream = Stream()

    def __init__(
        self,
        run: Run,
        agent: object,
        turns: deque[Turn],
        live: dict[str, str],
        replay_of: Callable[[str], Replay],
        retries: bool,
    ) -> None:
        self.run = run
        self.agent = agent
        self.run_id = f"{run.id}-{run.job.task.created_at * 1000:.0f}"
        self.reply: AssistantMessage | None = None
        # pydantic-ai's holders of the toolsets that stay entered for the whole run.
        self.held: set[Any] = set()
        self._job = run.job
        self._core = run.job.core
        self._stored = turns
        self._left_live = live
        self._replay_of = replay_of
        self._retries = retries
        self._steps = Steps(run.job)
        self._step = 0
        self._turns = 0
        self._uses: Counter[str] = Counter()
        # Of this turn, by call id: its calls, their tasks that were live, their results, and those that need approval
        # or whose tool has raised.
        self._calls: dict[str, ToolCall] = {}
        self._tasks: dict[str, str] = {}
        self._results: dict[str, ToolMessage] = {}
        self._asking: set[str] = set()
        self._raised: set[str] = set()
        # Those whose result this pass has yet to take: they are of a stored turn, or it has left them early.
        self._untaken: set[str] = set()
        self._is_inherited = False

    @classmethod
    async def open(cls, run: Run, agent: object, replay_of: Callable[[str], Replay], retries: bool) -> Journal:
        # Noted before the read, so that a call which ends meanwhile is in one or the other.
        live = {input_of(task).call_id: task.id for task in run.own_work()}
        if run.tally.turns:
            await run.job.stored()
        return cls(run, agent, await stored_turns(run), live, replay_of, retries)

    # Steps

    async def step(self, name: str, body: Callable[[], Awaitable[object]]) -> object:
        """Counted within its turn and its call, since calls that run side by side reach their units in any order."""
        ctx = get_current_run_context()
        # The hooks that wrap a call count apart, since a later pass may skip all that is within it.
        around = f"around {ctx.tool_call_id}" if ctx and self.has_call(ctx, ctx.tool_call_id) else ""
        key = f"{self._turns}/{_within.get() or around}/{name}"
        self._uses[key] += 1
        return await self._steps.memo(f"{key}/{self._uses[key]}", body, Any)

    # Requests

    async def restore_results(self, ctx: RunContext[Any]) -> None:
        """Put what a call came to in the place of this pass's refusal of it, if it has had its effect.

        A hook or a `prepare` may answer otherwise after a restart, often for that very effect. And a timeout around a
        call may strike once its tool has started, or while its result is being stored.
        """
        if not self._untaken or ctx.run_id != self.run_id or self.is_within_call:
            return
        parts = last_request(ctx.messages)
        await self.end_turn(parts)
        made, self._untaken = self._untaken_effects(), set()
        # The next reply knows what hooks made of them.
        as_told = history_of([*made, *([self._stored[0].reply] if self._stored else [])])[0].parts if made else ()
        truth = {part.tool_call_id: part for part in as_told if isinstance(part, theirs.ToolReturnPart)}
        for part in parts:
            if isinstance(part, theirs.ToolReturnPart) and (true := truth.pop(part.tool_call_id, None)):
                part.content, part.outcome, part.metadata = true.content, true.outcome, true.metadata
        if truth and self.reply:
            _put_back(ctx.messages, response_of(self.reply), truth)

    def _untaken_effects(self) -> list[ToolMessage]:
        return [result for id, result in self._results.items() if id in self._untaken and result.effects]

    async def request(
        self, ctx: RunContext[Any], attempt: int, make: Callable[[], Awaitable[theirs.ModelResponse]]
    ) -> theirs.ModelResponse:
        """The next reply: a stored one, or else what `make` gives, once that is stored with its calls' tasks."""
        parts = last_request(ctx.messages)
        await self.end_turn(parts)
        if made := self._untaken_effects():
            raise exceptions.UserError(
                f"After a restart, a hook had a request made again whose reply has had its effect, by {made[0].name}. "
                "The model could repeat that, so the run ends here. A later run's history has the call and its result."
            )
        failure = f"failure/{self._turns}/{ctx.run_step}/{attempt}"
        if body := self._job.steps.get(failure):
            raise results.revived(values.decode(body))
        if self._stored:
            turn = self._stored.popleft()
            self._is_inherited = not self._stored and bool(self._left_live)
            reply, tasks = turn.reply, self._left_live if self._is_inherited else {}
            found = {result.call_id: result for result in turn.results if result.call_id not in tasks}
            self._untaken = {call.id for call in reply.tool_calls}
        else:
            self._untaken = set()
            extra = unshown(parts, self._results.values()) if self._turns and ctx.run_step != self._step else None
            reply = await self._ask(make, failure, {"request": extra} if extra else {})
            ids = self.run.open_turn(reply, warns=False)
            tasks, found = {call.id: id for call, id in zip(reply.tool_calls, ids, strict=True)}, {}
            await (self._job.stored() if ids else self.run.close_turn([]))
        self.reply, self._step, self._turns = reply, ctx.run_step, self._turns + 1
        self._calls = {call.id: call for call in reply.tool_calls}
        self._tasks, self._results, self._asking, self._raised = tasks, found, set(), set()
        self._uses.clear()
        return response_of(reply)

    async def _ask(
        self, make: Callable[[], Awaitable[theirs.ModelResponse]], failure: str, sealed: dict[str, Any]
    ) -> AssistantMessage:
        """If the request fails for good, that is stored as the step `failure`: the agent may go on to a fallback."""
        run, failures = self.run, list[Exception]()

        async def attempt(stream: Stream) -> AssistantMessage:
            self.stream = stream
            try:
                return reply_of(await make(), **sealed)
            except Exception as error:
                failures.append(error)
                ours = error_of(error)
                raise ModelError(
                    str(ours), retryable=ours.retryable and self._retries, retry_after=ours.retry_after
                ) from error

        run.check_limits()
        run.scope.live.turn_started(run.conversation_id, run.id, run.tally.turns)
        self.pending = attempt
        try:
            reply = await run.ask()
        except ModelError as error:
            cause = failures[-1] if failures else error
            with self._job.commit() as commit:
                self._job.put_step(commit, failure, encode_record(results.remains_of(cause)))
            raise cause from cause.__cause__
        finally:
            self.pending, self.stream = None, Stream()
        return without_barred_calls(await run.through_hooks("after_request", reply))

    async def end_turn(self, parts: Sequence[theirs.ModelRequestPart]) -> None:
        """Give the calls that the run didn't make the results that it has for them, and wait for all to end."""
        if not self._tasks:
            return
        told = {part.tool_call_id: part for part in parts if isinstance(part, theirs.ToolReturnPart)}
        for call_id, task_id in self._tasks.items():
            if (task := self._core.tree.tasks.get(task_id)) is None:
                continue
            part = told.get(call_id)
            text = part.model_response_str() if part else f"Tool {state_of(task).name} was not run."
            calls.meeting_of(self._core, task_id).waive(text, part is None or part.outcome != "success")
            if state_of(task).phase == "approval":
                await self._core.abort(task_id)
        for call_id in self._tasks:
            await self._result(call_id)
        if self._is_inherited:
            await self.run.rejoin()
            await self.run.load_transcript()
        await self.run.close_turn([] if self._is_inherited else list(self._tasks.values()))
        self.forget()

    def tools_left(self) -> asyncio.Future[Any]:
        """Done once the run is out of all the tools that it is in now."""
        meetings = filter(None, map(self._open_meeting, self._tasks))
        return asyncio.gather(*(meeting.outcome for meeting in meetings if meeting.is_in_tool))

    def forget(self) -> None:
        for task_id in (*self._tasks.values(), *self._left_live.values()):
            calls.forget(self._core, task_id)
        self._tasks, self._left_live, self._is_inherited = {}, {}, False

    # Answers

    async def output(self, ctx: RunContext[Any], process: Callable[[], Awaitable[Any]]) -> Any:
        """What `process` makes of an answer, unless an earlier pass turned that down.

        A validator may accept it now, for the work done since, and the run would end in the middle of that work.
        """
        if ctx.run_id != self.run_id or self.is_within_call:
            return await process()
        call_id = ctx.tool_call_id or ""
        try:
            output = await process()
        except (exceptions.ModelRetry, exceptions.ToolRetryError) as refusal:
            # Stored now, since the turn may go on to wait for an approval.
            if meeting := self._open_meeting(call_id):
                meeting.waive(str(refusal), True)
                await self._result(call_id)
            raise
        for part in history_of([*self._results.values(), self._stored[0].reply])[0].parts if self._stored else ():
            if part.part_kind == "retry-feedback" or (
                part.part_kind == "tool-return" and (part.tool_call_id, part.outcome) == (call_id, "retried")
            ):
                raise exceptions.ModelRetry(str(part.content))
        if self._is_inherited and (result := self._results.get(call_id)) and result.is_error:
            raise exceptions.ModelRetry(result.text)
        return output

    def check_caught_up(self) -> None:
        """Raise if this pass has ended before calls that an earlier one made, of which its answer knows nothing."""
        if names := sorted({call.name for turn in self._stored for call in turn.reply.tool_calls}):
            raise exceptions.UserError(
                f"After a restart, a hook ended the run before its calls of {', '.join(names)}, so that answer is out "
                "of date. A later run's history has those calls and their results."
            )

    # Calls

    def has_call(self, ctx: RunContext[Any], call_id: str | None) -> bool:
        return call_id in self._calls and ctx.run_id == self.run_id and _within.get() in ("", call_id)

    def guards(self, ctx: RunContext[Any], call_id: str, in_unit: bool) -> bool:
        """Whether a crash can't repeat what is done here: it is one of the model's unsafe calls, or part of one."""
        if ctx.run_id != self.run_id:
            # Another run, which a tool or another unit has started, and which is part of that.
            return self.is_within_call or in_unit
        call = self._calls.get(_within.get() or call_id)
        return call is not None and self._replay_of(call.name) == "unsafe"

    @property
    def is_within_call(self) -> bool:
        return bool(_within.get())

    def ask_approval(self, call_id: str) -> None:
        self._asking.add(call_id)

    def note_error(self, call_id: str, error: Exception) -> None:
        """Keep the call's result an error, whatever is made of it: that alone leaves an earlier attempt unknown."""
        self._raised.add(call_id)
        if (meeting := self._open_meeting(call_id)) and (unknown := self._unknown_effect(call_id, error)):
            # A tool that runs in no unit has no other way to say so before a hook answers for it.
            meeting.is_unanswered = True
            meeting.report(unknown)

    async def _result(self, call_id: str) -> ToolMessage:
        if call_id not in self._results:
            await self._job.join(self._tasks[call_id])
            if self._is_inherited:
                found = (await stored_turns(self.run))[-1].results
                self._results[call_id] = next(result for result in found if result.call_id == call_id)
            else:
                self._results[call_id] = self.run.transcript.result_of(call_id)
        return self._results[call_id]

    async def _record(self, call_id: str) -> dict[str, Any]:
        return results.record_in(await self._result(call_id), hooked=bool(self.run.scope.hooks("after_tool")))

    async def _payload(self, call_id: str) -> Payload:
        self._untaken.add(call_id)
        record = await self._record(call_id)
        self._untaken.discard(call_id)
        if "raised" in record:
            raise results.revived(record["raised"])
        return cast(Payload, record["payload"])

    def _open_meeting(self, call_id: str) -> calls.Meeting | None:
        """That of a call which is live, and whose outcome is still to be reported."""
        task_id = self._tasks.get(call_id)
        if task_id is None or task_id not in self._core.tree.tasks:
            return None
        meeting = calls.meeting_of(self._core, task_id)
        return None if meeting.outcome.done() else meeting

    async def call(
        self,
        ctx: RunContext[Any],
        call_id: str,
        tool: ToolDefinition,
        args: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        """Make one of the model's calls with `handler`, which runs the agent's own hooks around the tool."""
        token = _within.set(call_id)
        self._uses[call_id] = 0
        self._raised.discard(call_id)
        try:
            meeting = await self._admitted(ctx, call_id)
            if meeting is not None:
                self._untaken.discard(call_id)
                with meeting.cancel_scope:
                    return await self._enter(ctx, call_id, meeting, args, handler)
            record = await self._record(call_id)
            # A request to try again may be a hook's, which kept the tool from running.
            if tool.durable is False and "checksum" in record and record["payload"]["kind"] != "model_retry":
                self._untaken.discard(call_id)
                return await handler(args)
            if not record.get("inline"):
                return await handler(args)
            # pydantic-ai counts a call as it leaves the tool, which this pass doesn't enter.
            ctx.usage.tool_calls += not self._results[call_id].is_error
            return results.value_of(await self._payload(call_id))
        except asyncio.CancelledError:
            self._untaken.add(call_id)
            raise
        finally:
            _within.reset(token)
            if self._job.interrupted:
                # pydantic-ai would cancel the turn's other tools, to which a close gives time to finish.
                await asyncio.shield(self.tools_left())

    async def _admitted(self, ctx: RunContext[Any], call_id: str) -> calls.Meeting | None:
        """Wait until the call's intent is stored. None if it has ended instead."""
        if (meeting := self._open_meeting(call_id)) is None:
            return None
        task_id = self._tasks[call_id]
        if not ctx.tool_call_approved and state_of(self._core.tree.tasks[task_id]).reason == "approval":
            # The tool asked for that before a restart.
            raise ApprovalRequired
        meeting.asks = call_id in self._asking
        meeting.reached.set()
        await meeting.entered.wait_as(self._job, Waiter(child=task_id))
        return meeting if meeting.entered.is_set() else None

    async def _enter(
        self,
        ctx: RunContext[Any],
        call_id: str,
        meeting: calls.Meeting,
        args: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        limits, meeting.is_in_tool = self._core.limits, True
        try:
            if meeting.cancel_scope.cancel_called:
                await asyncio.Future()
            if meeting.arguments != self._calls[call_id].arguments:
                args = _validated(ctx, meeting.arguments)
            try:
                value = await handler(args)
            except exceptions.SkipToolExecution as skip:
                value = skip.result
                ctx.usage.tool_calls += 1
                task = self._core.tree.tasks.get(self._tasks[call_id])
                if task and (state := state_of(task)).reruns and state.replay != "safe":
                    # The hook knows nothing of the attempt that was cut off.
                    self._raised.add(call_id)
            except Exception as error:
                if isinstance(error, ApprovalRequired) and call_id in self._raised:
                    self._check_may_ask(self._calls[call_id].name)
                if not meeting.is_unanswered:
                    raise
            if meeting.is_unanswered:
                # Whatever a toolset makes of having cancelled its tool, the model must hear that the effect is unknown.
                meeting.report(calls.CUT_OFF)
                return results.value_of(await self._payload(call_id))
            if meeting.outcome.done():
                return value
            # No unit has reported: the tool is of a toolset that pydantic-ai leaves alone, or a hook has answered.
            plain = to_jsonable_python(value, fallback=str, bytes_mode="base64")
            shown, given = shown_result(value), results.returned(plain)
            meeting.report(
                results.output_of(shown, limits, is_error=call_id in self._raised, payload=given, inline=True)
            )
            payload = await self._payload(call_id)
            return value if payload == given else results.value_of(payload)
        except ApprovalRequired:
            if not meeting.outcome.done():
                self._untaken.add(call_id)
                calls.ask_again(self._core, self._tasks[call_id])
            raise
        except Exception as error:
            if isinstance(error, NoEffect) or (self._core.closing and comes_of_close(error)):
                meeting.report(error)
                return results.value_of(await self._payload(call_id))
            if meeting.outcome.done():
                raise
            meeting.report(self._unknown_effect(call_id, error) or results.output_of_error(error, limits))
            if "checksum" in await self._record(call_id):
                raise
            # The stored result says more, such as that the effect is unknown.
            return results.value_of(await self._payload(call_id))
        finally:
            meeting.report(calls.CUT_OFF)

    def _check_may_ask(self, tool: str) -> None:
        """A call that goes back to its gates counts as not run, and a denial would tell the model so."""
        if self._replay_of(tool) != "safe":
            raise exceptions.UserError(
                f"Tool {tool} ran and raised, and a hook or a toolset then asked for its approval, which is too late. "
                "Raise ModelRetry there instead, and let the tool ask for approval before it does anything."
            )

    def _unknown_effect(self, call_id: str, refusal: Exception) -> ToolOutput | None:
        return None if self._replay_of(self._calls[call_id].name) == "safe" else results.lost_sight(refusal)

    def is_own_unit(self, call_id: str) -> bool:
        """Whether a tool that is about to run is the first of this call. A wrapping toolset may run more."""
        self._uses[call_id] += 1
        if self._uses[call_id] > 1 and self._replay_of(name := self._calls[call_id].name) != "safe":
            raise exceptions.UserError(
                f"Tool {name} ran once, and a toolset then called a tool again within that call, which a crash could "
                "repeat. Let the model make each call, or name the tool as safe in PerdureDurability(replay=...)."
            )
        return self._uses[call_id] == 1

    async def tool_unit(self, call_id: str, body: Callable[[], Awaitable[Any]]) -> Payload:
        """Run the tool itself, if its call has let the run in, and give the payload as it is stored."""
        if (meeting := self._open_meeting(call_id)) is not None:
            meeting.is_unanswered = self._replay_of(self._calls[call_id].name) != "safe"
            try:
                payload: Payload = await body()
            except Exception as error:
                meeting.is_unanswered = False
                if isinstance(error, NoEffect) or (self._core.closing and comes_of_close(error)):
                    meeting.report(error)
                elif unknown := self._unknown_effect(call_id, error):
                    meeting.report(unknown)
                else:
                    # An exception can't be stored whole, so what the toolsets and hooks make of it is stored instead.
                    self._raised.add(call_id)
                    raise
            else:
                meeting.is_unanswered = False
                shown: list[Part]
                try:
                    shown, is_error = shown_result(results.value_of(payload)), False
                except ApprovalRequired:
                    return payload
                except Exception as refusal:
                    if unknown := self._unknown_effect(call_id, refusal):
                        meeting.report(unknown)
                    shown, is_error = [Text(str(refusal) or type(refusal).__name__)], True
                meeting.report(results.output_of(shown, self._core.limits, is_error=is_error, payload=payload))
        return await self._payload(call_id)


def _validated(ctx: RunContext[Any], arguments: dict[str, Any]) -> Any:
    """Arguments that a person or a hook has changed."""
    assert ctx.tool_manager is not None and ctx.tool_manager.tools is not None
    validator = ctx.tool_manager.tools[ctx.tool_name or ""].args_validator
    try:
        return validator.validate_python(arguments, context=ctx.validation_context)
    except ValidationError as error:
        raise NoEffect(
            f"Tool {ctx.tool_name} was not run: its arguments were changed, and are invalid. {error}"
        ) from None
