"""Tool calls as a kind of task: intent, effect, outcome, and what follows when a crash comes between them."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from perdure.agent.calls import shaping, undo
from perdure.agent.calls.active import ActiveCall, Calls
from perdure.agent.calls.gates import Refused, ScreenAgain, invalid, screen, screen_edit
from perdure.agent.calls.handover import hand_over, unknown_effect
from perdure.agent.calls.invocation import ToolRaised, attempt, invoke, lost_sight, plan_retry
from perdure.agent.calls.table import Verdict, facts_of, next_move
from perdure.agent.definitions.agent import AnyTool
from perdure.agent.definitions.driver import Driver
from perdure.agent.inputs import notices
from perdure.agent.live import progress
from perdure.agent.live.tracing import Tracer
from perdure.agent.records import approvals
from perdure.agent.records.calls import (
    DRIVER_SIGNAL,
    NO_ARGUMENTS,
    TOOL_KIND,
    CallState,
    ModelInput,
    NoticeInput,
    input_of,
    is_notice,
    is_readable,
    state_of,
)
from perdure.agent.records.effects import combined, guard_below, results_among
from perdure.agent.services.catalog import Catalog
from perdure.agent.values.messages import AssistantMessage, Diagnostic, Effect
from perdure.agent.values.results import UNKNOWN_EFFECT, DidNotHappen, Happened, StoredResult, decode_result, failure
from perdure.agent.values.retries import NoEffect
from perdure.agent.values.transcript import message_of
from perdure.core import signals, states, values
from perdure.core.clock import thousandths
from perdure.core.commit import Commit
from perdure.core.countdown import TimedOut
from perdure.core.errors import CannotMigrate, describe
from perdure.core.job import Job, signal_step
from perdure.core.kinds import Kind
from perdure.migrations.records import TOOL_TASK_MIGRATIONS
from perdure.storage.errors import UnreadableRecord
from perdure.storage.records import NULL, Outcome, OutcomeStatus, StopReason, Task, encode_record

log = logging.getLogger("perdure")

_STATUS_OF_CODE: dict[str, OutcomeStatus] = {"aborted": "aborted", "dropped": "aborted", "faulted": "faulted"}
_EARLIER_ATTEMPT = Diagnostic("error", "interrupted", f"An earlier attempt gave no result. {UNKNOWN_EFFECT}")
_FAILED_IN_CLOSE = Diagnostic("warning", "interrupted", f"It failed while its host was stopping. {UNKNOWN_EFFECT}")


class _Answer(NamedTuple):
    """What the gates, `reconcile` or a person said of a call."""

    verdict: Verdict | None
    result: Any = None
    reason: str | None = None
    arguments: Raw = NULL
    version: int = 1


_NO_ANSWER = _Answer(None)


class ToolKind(Kind):
    name = TOOL_KIND
    version = 2
    migrations = TOOL_TASK_MIGRATIONS
    compatible_steps = (1,)

    def __init__(self, catalog: Catalog, calls: Calls, tracer: Tracer) -> None:
        self._catalog = catalog
        self._calls = calls
        self._tracer = tracer

    def lacks(self, task: Task) -> str | None:
        if not is_readable(task):
            return "its input or checkpoint is unreadable"
        if is_notice(task) and self._catalog.app.deliver is None:
            return "the application has no deliver tool"
        try:
            self.migrated(task)
        except CannotMigrate as reason:
            return str(reason)
        agent = state_of(task).agent
        return None if agent is None or agent in self._catalog.app.agents else f"the application has no agent {agent!r}"

    def _tool_of(self, task: Task, state: CallState) -> AnyTool | None:
        """A call's tool, found before its conversation has been read."""
        catalog = self._catalog
        agent = catalog.find_agent(state.agent) if state.agent else None
        if agent is not None and isinstance(agent.loop, Driver) and not is_notice(task):
            return agent.loop.tool(state.name)
        tool = catalog.toolbox.for_code(agent, task.conversation, state.name, state.shared)
        tool = tool or catalog.own_tool(state.name)
        return catalog.app.deliver if is_notice(task) else tool

    def replays(self, task: Task) -> bool:
        if state_of(task).phase != "started":
            return True
        state = state_of(self.migrated(task))
        return next_move(state, facts_of(self._tool_of(task, state), state)) == "rerun"

    def migrated(self, task: Task) -> Task:
        state, limits = state_of(task), self._catalog.core.limits
        tool = self._tool_of(task, state)
        # The shape of a notice is the harness's, whatever the version of its tool.
        if tool is None or tool.version == state.version or is_notice(task):
            return task
        arguments = tool._migrated(state.arguments, state.version, limits)
        current = replace(state.with_arguments(arguments), version=tool.version)
        # No migration can mend what was made up, so that is no reason to wait for one.
        if state.phase != "admitted" and not facts_of(tool, replace(current, made_up=None)).fits:
            raise CannotMigrate(f"the migrated arguments of its call don't fit {tool.name}")
        if state.made != NULL:
            # They were never validated, and serve only to recognise a repeat.
            with suppress(CannotMigrate):
                current = replace(current, made=tool._migrated(state.made, state.version, limits))
        return replace(task, checkpoint=Raw(encode_record(current)))

    def resumed(self, task: Task) -> Task:
        task = task if task.outcome else self.migrated(task)
        # At once, so that nobody is shown an approval that has expired.
        is_over = task.wait is not None and approvals.has_expired(state_of(task), self._catalog.core.clock.now())
        awaits_driver = task.wait is not None and DRIVER_SIGNAL in task.wait.signals
        return states.requeue(task) if is_over or awaits_driver else task

    async def run(self, job: Job) -> Outcome:
        with self._tracer.call(job) as span:
            call = self._calls.active.get(job.id) or await self._recall(job)
            result = await self._invoke(job, call) if call.untouched else None
            try:
                while result is None:
                    result = await self._follow_table(job, call) or await self._invoke(job, call)
            except Refused as refusal:
                result = refusal.result
            outcome = await self._conclude(job, call, result)
            span.call_ended(outcome)
            return outcome

    async def _follow_table(self, job: Job, call: ActiveCall) -> StoredResult | None:
        """Make the table's moves until one gives the call's result, or (None) has stored its intent."""
        name, answer = call.state.name, _NO_ANSWER
        if call.state.has_started and next_move(call.state, facts_of(call.tool, call.state)) != "rerun":
            for child in job.core.tree.children(job.id):
                await job.join(child.id)
        move = None
        while True:
            # A source may replace the tool at any time, and the one that starts must be the one that was screened.
            if move not in ("screen", "screen_edit"):
                call.tool = call.scope.tool_of(call.input, call.state)
            tool, moot = call.tool, await call.is_moot()
            match move := next_move(call.state, facts_of(tool, call.state, call.keep, moot), answer.verdict):
                case "screen" if tool:
                    answer = _Answer(await screen(job, call, tool))
                case "await_approval":
                    answer = await _decision(job, approvals.approval_signal(call.state), call.state.expires_at)
                case "screen_edit" if tool:
                    answer = _Answer(await screen_edit(job, call, tool, answer.arguments, answer.version))
                case "start" | "rerun" if tool:
                    await _await_turn(job, call, tool)
                    if not await call.is_moot():
                        await _store_intent(job, call, tool)
                        return None
                case "reconcile" if tool:
                    answer = await _reconciled(job, call, tool)
                case "hold":
                    with job.commit() as commit:
                        call.save(job, commit, phase="held", reason="interrupted")
                    answer = _NO_ANSWER
                case "await_verdict":
                    answer = await _decision(job, approvals.resolution_signal(call.state))
                case "take_result":
                    return self._finished(call, _supplied(call, answer.result))
                case "refuse_denied":
                    reason = f": {answer.reason}" if answer.reason else "."
                    return failure("denied", f"Tool {name} was not run: a person denied the call{reason}")
                case "refuse_expired":
                    return failure("expired", f"Tool {name} was not run: nobody approved the call in time.")
                case "refuse_superseded":
                    return failure(
                        "superseded", f"Tool {name} was not run: the user sent a new message instead of approving it."
                    )
                case "refuse_invalid" if tool:
                    return invalid(tool, call.misfit(tool, call.state.arguments)).result
                case "report_unknown":
                    return self._unfinished(call, "interrupted", f"Tool {name} was interrupted.")
                case "drop":
                    return failure("dropped", "The notice was dropped: its call no longer waits for a person.")
                case "report_no_effect":
                    return failure("tool_unavailable", f"Tool {name} had no effect, and can no longer be run.")
                case _:
                    return _unavailable(call)

    async def stop(self, job: Job, reason: StopReason) -> Outcome:
        call = self._calls.active.get(job.id) or await self._recall(job)
        name = call.state.name
        if reason == "restart_limit":
            limit = job.core.limits.restarts
            message = f"Tool {name} was given up: the process died {limit} times in a row during this call."
        else:
            message = f"Tool {name} was aborted."
        said = job.steps.get(signal_step(key)) if (key := approvals.signal_of(call.state)) else None
        decision = values.decode(said, approvals.Decision) if said and said != signals.EXPIRED else None
        if decision and decision.verdict == "result":
            # A person has given its result, and the abort came before any application could act on that.
            result = self._finished(call, _supplied(call, values.decode(decision.result)))
        elif call.state.has_started and not call.untouched:
            if call.began is None and call.tool is not None and call.tool._reconciles_on_stop:
                await _reconciled(job, call, call.tool)
            result = _timed(call, self._unfinished(call, reason, message, shown_only=True))
        else:
            result = failure(reason, f"{message} It was not run.")
        return await self._conclude(job, call, result)

    async def _recall(self, job: Job) -> ActiveCall:
        """Take up a call of which there is only the record: an earlier process's, or a notice."""
        scope = await self._catalog.scope_of_call(job.task)
        input, state = input_of(job.task), state_of(job.task)
        if not state.name and isinstance(input, ModelInput):
            state = await self._from_reply(job, input, replace(state, agent=scope.agent_name))
        if isinstance(input, NoticeInput) and state.arguments == NO_ARGUMENTS and job.phase == "run":
            state = replace(state, arguments=await notices.arguments_of(scope, job.task, input))
        call = ActiveCall(self._calls, scope, job.id, job.task.owner or "", input, state)
        if stored := job.steps.get(progress.STEP):
            await call.streaming().restore(stored)
        self._calls.active[job.id] = call
        return call

    async def _from_reply(self, job: Job, input: ModelInput, state: CallState) -> CallState:
        entry = await job.core.storage.entry(input.assistant)
        reply = entry and message_of(entry)
        for made in reply.tool_calls if isinstance(reply, AssistantMessage) else ():
            if made.id == input.call_id:
                in_intent = state.has_started and state.arguments != NO_ARGUMENTS
                arguments = state.arguments if in_intent else Raw(encode_record(made.arguments))
                return replace(state, name=made.name, arguments=arguments, problem=made.problem)
        raise UnreadableRecord(f"Entry {input.assistant} has no call {input.call_id!r}. Run `perdure check`.")

    async def _invoke(self, job: Job, call: ActiveCall) -> StoredResult | None:
        """The result of one attempt, or None if there is to be another."""
        tool = call.tool
        assert tool is not None
        if call.began is None:
            call.began = job.core.clock.now()
        try:
            result = shaping.from_returned(call, await invoke(job, call, tool))
            # As for an exception, which other frameworks make a result: the close's signal may have caused it.
            if job.core.closing and job.has_effect and result.error_code == "tool_error":
                result = result.noting(_FAILED_IN_CLOSE)
            result = self._finished(call, result)
        except ToolRaised as raised:
            cause = raised.__cause__ or raised
            if isinstance(cause, ScreenAgain):
                # A person's edit stays, since the gates may now let the call through without their decision.
                as_made = {} if call.state.edits else {"arguments": call.state.as_made, "made": NULL}
                with job.commit() as commit:
                    call.save(job, commit, phase="admitted", **as_made)
                return None
            log.info("Tool %s raised.", tool.name, exc_info=cause)
            if plan_retry(job, call, tool, cause):
                return None
            result = replace(self._raised(call, cause), error_type=type(cause).__name__)
        except TimedOut:
            message = f"Tool {tool.name} timed out after {tool.timeout:g} seconds."
            if plan_retry(job, call, tool, TimeoutError(message)):
                return None
            result = self._unfinished(call, "timeout", message)
        return _timed(call, result)

    def _raised(self, call: ActiveCall, error: BaseException) -> StoredResult:
        """The result of a tool that raised. `NoEffect` speaks only for the attempt that raised it."""
        had_no_effect = isinstance(error, NoEffect)
        if had_no_effect and call.in_doubt and call.state.replay != "safe":
            return self._unfinished(call, "tool_error", f"{describe(error)}\nAn earlier attempt gave no result.")
        result = shaping.cut_short(call, "tool_error", describe(error))
        return result if had_no_effect else self._finished(call, result)

    def _finished(self, call: ActiveCall, result: StoredResult) -> StoredResult:
        if call.state.replay == "safe" or not call.state.has_started:
            return result
        code = result.error_code
        if result.is_error and lost_sight(result.diagnostics):
            return replace(result, effects=unknown_effect(call.input, call.state, call.tool))
        # An error speaks for its own attempt, and not for one that was cut off.
        if code not in (None, "faulted") and call.in_doubt and (call.state.reruns or call.state.timed_out):
            return self._finished(call, result.noting(_EARLIER_ATTEMPT))
        effect = Effect(call.input.call_id, call.state.name, "finished" if code in (None, "faulted") else "failed")
        return replace(result, effects=(effect,))

    def _unfinished(self, call: ActiveCall, code: str, message: str, *, shown_only: bool = False) -> StoredResult:
        """The result of a call that started and gave none."""
        with_progress = not shown_only or (call.progress is not None and call.progress.shown)
        if call.state.replay == "safe" and code != "interrupted":
            return shaping.cut_short(call, code, message, with_progress=with_progress)
        result = shaping.cut_short(call, code, f"{message} {UNKNOWN_EFFECT}", with_progress=with_progress)
        return replace(result, effects=unknown_effect(call.input, call.state, call.tool))

    async def _conclude(self, job: Job, call: ActiveCall, result: StoredResult) -> Outcome:
        job.finish()
        job.task  # noqa: B018 - a job that was abandoned or closed has no result for hooks to see
        if call.progress is not None:
            call.progress.show()
            if result.keeps_stream:
                await call.progress.store()
            call.progress.close()
        code = result.error_code or ""
        if call.state.may_have_run and not call.state.has_started:
            effects = unknown_effect(call.input, call.state, call.tool)
            result = replace(result.noting(_EARLIER_ATTEMPT), effects=effects)
        succeeded = not result.is_error or code == "faulted"
        result = await shaping.after_hooks(job, call, result)
        if succeeded == result.is_error:
            result = replace(result, overruled=True)
        status = _STATUS_OF_CODE.get(code, "failed") if result.is_error else "completed"
        return Outcome(status, Raw(encode_record(result)))

    def compensate(self, commit: Commit, task: Task) -> None:
        # One that succeeded gives up its undos, or they would run as well as the one that its own caller names.
        if task.outcome is None or task.outcome.result == NULL or not decode_result(task.outcome.result).overruled:
            undo.start_next(self._catalog.core, commit, task)

    def ended(self, commit: Commit, task: Task) -> Task:
        call = self._calls.active.get(task.id)
        if task.outcome is None or (call is None and not is_readable(task)):
            return task
        input, state = (call.input, call.state) if call else (input_of(task), state_of(task))
        task, result = hand_over(
            self._catalog.core, commit, task, task.outcome, input, state, call.tool if call else None
        )
        commit.after(self._forget, task, state, result)
        return notices.closed(commit, task, input) if isinstance(input, NoticeInput) else task

    def _forget(self, task: Task, state: CallState, result: StoredResult) -> None:
        call = self._calls.active.pop(task.id, None)
        if call is not None and call.progress is not None:
            call.progress.close()
        self._catalog.live.call_ended(task, state, result)

    def suspended(self, task: Task) -> Task:
        call = self._calls.active.get(task.id)
        if call is None or not call.untouched:
            return task
        # The close came between its intent and its start, so the next writer may simply run it.
        state = replace(call.state, phase="cleared", started_at=None)
        return replace(task, checkpoint=Raw(encode_record(state)))

    def stored(self, before: Task | None, task: Task) -> None:
        # A notice is no part of what its conversation is seen to do.
        if task.status != "terminal" and task.owner is not None:
            self._catalog.live.call_changed(before, task)


async def _decision(job: Job, signal: str, deadline: float | None = None) -> _Answer:
    try:
        decision = await signals.receive(job, signal, approvals.Decision, deadline, lapses=deadline is not None)
    except TimeoutError:
        return _Answer("expired")
    return _Answer(
        decision.verdict, values.decode(decision.result), decision.reason, decision.arguments, decision.version
    )


async def _reconciled(job: Job, call: ActiveCall, tool: AnyTool) -> _Answer:
    assert tool.reconcile is not None
    arguments = call.state.decoded(tool.signature)
    prefix = f"reconcile-{call.state.reruns}/"
    _forget_answers(job, prefix)
    try:
        found = await attempt(job, call, tool, tool.reconcile, tool.reconcile_takes_context, arguments, prefix)
    except (ToolRaised, TimedOut) as error:
        log.warning("Reconciling %s failed, so its effect is unknown.", tool.name, exc_info=error.__cause__)
        found = None
    if isinstance(found, Happened):
        return _Answer("result", found.result)
    # While a writer that was replaced may still be inside the tool, "didn't" means only "not yet".
    return _Answer("run" if isinstance(found, DidNotHappen) and not job.core.storage.may_still_run(job.id) else "deny")


async def _await_turn(job: Job, call: ActiveCall, tool: AnyTool) -> None:
    """Wait for a retry's time and for permits. This precedes the intent, so a crash here leaves nothing unknown."""
    await job.sleep_until(call.state.retry_at or 0)
    if tool._await_driver is not None:
        await tool._await_driver(job, call)
    catalog = call.scope.catalog
    if tool.rate_per_second:
        await job.occupy_in_turn(catalog.permits(tool), catalog.turnstile(tool), 1 / tool.rate_per_second)
    else:
        await job.occupy(catalog.permits(tool))


def _forget_answers(job: Job, prefix: str) -> None:
    """An investigation that a crash cut off asks its questions again, but repeats none of its effects."""
    stale = [
        name
        for name, body in job.steps.items()
        if name.startswith((f"memo/{prefix}", f"call/{prefix}")) and not combined(results_among({name: body})).effects
    ]
    if stale:
        with job.commit() as commit:
            for name in stale:
                commit.put_step(job.id, name, None)


async def _store_intent(job: Job, call: ActiveCall, tool: AnyTool) -> None:
    with job.commit() as commit:
        job.admit()
        # A rerun has these from its first intent, and so needn't read its run's record.
        if not call.state.has_started and (doubted := call.repeats_below()):
            guard_below(job.core, commit, job.id, doubted)
        call.intend(commit, tool)
        call.save(job, commit)
        call.drop_progress(commit)
    await commit.stored()


def _supplied(call: ActiveCall, given: Any) -> StoredResult:
    """Of an interrupted call it records who said that it happened, which the model reads if they gave no result."""
    state, result = call.state, shaping.from_returned(call, given)
    if not state.has_started:
        return result
    who = "a person confirmed" if state.phase == "held" else "its own check found"
    note = Diagnostic("info", "resolved", f"Tool {state.name} was interrupted, and {who} that it happened.")
    return result.noting(note) if given in (None, "") else replace(result, diagnostics=(note, *result.diagnostics))


def _unavailable(call: ActiveCall) -> StoredResult:
    if call.nested:
        advice = "Add it to the tools of the Agent or App, and let other tools call it."
    else:
        names = [tool.name for tool in call.scope.offered_tools() if not tool.deferred]
        advice = f"The tools are: {', '.join(names) or 'none'}."
    return failure("tool_unavailable", f"Tool {call.state.name} is not available. {advice}")


def _timed(call: ActiveCall, result: StoredResult) -> StoredResult:
    if call.began is None:
        return result
    return replace(result, duration_ms=thousandths(max(0.0, call.core.clock.now() - call.began) * 1000))
