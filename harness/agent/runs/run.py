"""A run in progress, and its turns. Its state is the transcript, so it can go on from anywhere."""

from __future__ import annotations

import asyncio
import logging
from contextlib import nullcontext, suppress
from itertools import takewhile
from typing import Any, TypeVar, cast

from msgspec import Raw
from msgspec.structs import replace

from perdure.agent import events
from perdure.agent.calls.active import Calls
from perdure.agent.calls.gates import admit
from perdure.agent.live.tracing import Tracer
from perdure.agent.records.calls import TOOL_KIND, ModelInput
from perdure.agent.records.effects import fingerprints_in, guard_below
from perdure.agent.records.runs import (
    COMPACTION_KIND,
    RunEnd,
    RunState,
    run_end,
    run_input,
    run_state,
)
from perdure.agent.records.tallies import read_tally
from perdure.agent.runs import prompts
from perdure.agent.runs.compaction import ContextChange, LeaveOut, Summarise
from perdure.agent.runs.ledger import Ledger
from perdure.agent.runs.refusals import is_refusal, refused_earlier
from perdure.agent.runs.requester import Attempt, Requester, RunStopped
from perdure.agent.runs.room import Room
from perdure.agent.runs.summaries import find_cut
from perdure.agent.services.catalog import Scope
from perdure.agent.services.transcripts import Transcripts
from perdure.agent.values.attachments import has_attachments, text_only
from perdure.agent.values.endings import shortfall, without_barred_calls
from perdure.agent.values.hooks import Point, RunInfo
from perdure.agent.values.messages import AssistantMessage, Message, ToolMessage, UserMessage, copied, detached
from perdure.agent.values.model import Model, ModelError, Request
from perdure.agent.values.replies import normalised
from perdure.agent.values.thoughts import Thoughts
from perdure.agent.values.transcript import Transcript
from perdure.core import states
from perdure.core.commit import Commit
from perdure.core.errors import TaskEnded
from perdure.core.job import Job
from perdure.core.values import clean
from perdure.storage.errors import UnreadableRecord
from perdure.storage.records import Outcome, Task, encode_record

log = logging.getLogger("perdure")

T = TypeVar("T")


class Run:
    transcript: Transcript

    def __init__(self, job: Job, scope: Scope, calls: Calls, transcripts: Transcripts, tracer: Tracer) -> None:
        self.job = job
        self.id = job.id
        self._source = run_input(job.task).source
        self.scope = scope
        self.conversation_id = scope.conversation_id or ""
        self.ledger = Ledger(job, scope, RunState(0, 0))
        self.tally = self.ledger.tally
        self.requester = Requester(self.ledger, tracer)
        self._room = Room()
        self._calls = calls
        self._transcripts = transcripts
        self._tracer = tracer
        # Work has begun whose results the tally and the transcript don't have yet.
        self.unsettled = False
        self._recording = asyncio.Lock()
        self._is_ending = False

    @property
    def state(self) -> RunState:
        return self.ledger.state

    @property
    def info(self) -> RunInfo:
        state, scope = self.state, self.scope
        return RunInfo(
            self.id,
            self.conversation_id,
            state.index,
            state.parent,
            self._source,
            scope.agent_name,
            scope.root_conversation_id,
        )

    def end(self, **fields: Any) -> RunEnd:
        return self.tally.as_end(self.state, agent=self.scope.agent_name if self.tally.handing else None, **fields)

    # Beginning, and going on

    async def begin(self, trace: str | None) -> None:
        """Take the input from the queue and append it, in one commit."""
        job, core = self.job, self.job.core
        unknown = await self._left_unknown()
        with job.commit() as commit:
            task = job.admit()
            conversation = core.conversations[self.conversation_id]
            self.ledger.update(after=core.seq, index=conversation.runs, parent=conversation.last_run, trace=trace)
            commit.put_conversation(
                replace(conversation, epoch=conversation.epoch + 1, runs=conversation.runs + 1, last_run=self.id)
            )
            self.scope.refresh()
            # A handoff may have come since it was queued.
            commit.checkpoint(_emptied(task, agent=conversation.agent), self.state)
            job.progress(commit)
            self._append_input(commit, task)
            # From here on the next run goes by this one's record, however soon it ends.
            guard_below(core, commit, self.id, unknown)
        await commit.stored()

    async def _left_unknown(self) -> tuple[str, ...]:
        """A run with no message of its own continues the one before, and so guards its unknown effects too."""
        last = self.job.core.conversations[self.conversation_id].last_run
        if last is None or run_input(self.job.task).content or not self.scope.approves_repeats:
            return ()
        before = await self.job.core.task(last)
        return ((before and run_end(before)) or RunEnd()).unknown

    async def recall(self) -> None:
        """Take up a run that has begun, as it is stored."""
        await self.job.stored()
        state = run_state(self.job.task)
        assert state is not None
        storage, is_subagent = self.job.core.storage, self.job.task.owner is not None
        with self.job.core.vital_read():
            self.tally = await read_tally(storage, self.conversation_id, self.id, state.after, is_subagent)
        self.ledger.take_up(state, self.tally)

    def own_work(self) -> list[Task]:
        """Its live calls and summaries. A task that one of its transactions spawned goes on beside its turns."""
        return [task for task in self.job.core.tree.children(self.id) if task.kind in (TOOL_KIND, COMPACTION_KIND)]

    async def rejoin(self) -> None:
        """Wait for the work that an earlier process left in progress."""
        job = self.job
        crashes = job.task.restarts
        children = self.own_work()
        if children:
            self.scope.live.turn_started(self.conversation_id, self.id, self.tally.turns - 1, quietly=True)
        for child in children:
            await job.join(child.id)
        await self.recall()
        if not children:
            self.requester.count_crashes()
        self.ledger.update(crashes=self.state.crashes + crashes)

    async def load_transcript(self) -> None:
        # A new run has nothing at stake, and each input to a damaged history would stop all other work.
        with self.job.core.vital_read() if self.tally.turns else nullcontext():
            self.transcript = await self._transcripts.get(self.conversation_id)
        self.transcript.close_turn()

    def guard_unknown_in_context(self) -> None:
        """For a run that continues one of which there is no record, as after an import or a prune."""
        if not self.scope.approves_repeats or (self.transcript.seqs and self.transcript.seqs[-1] > self.state.after):
            return
        since_input = takewhile(lambda each: not isinstance(each, UserMessage), reversed(self.transcript.messages))
        effects = (effect for each in since_input if isinstance(each, ToolMessage) for effect in each.effects)
        if unknown := tuple(fingerprints_in(effects)):
            with self.job.commit() as commit:
                guard_below(self.job.core, commit, self.id, unknown)

    async def settle(self) -> None:
        """Wait for work that a custom loop or a provider began and stopped waiting for."""
        if self.unsettled:
            async with self._recording:
                await self._catch_up()

    async def with_loose_ends(self, end: RunEnd) -> RunEnd:
        """Abort the work that the loop stopped waiting for, and wait for it, so that the run's end counts it all."""
        job, tree = self.job, self.job.core.tree
        self._is_ending = True
        if not self.unsettled:
            return end
        with job.commit() as commit:
            commit.put_all(states.mark(self.own_work(), tree))
        # A damaged history, which may be why the run ends, is read only once its results are counted.
        with suppress(UnreadableRecord):
            await self.settle()
        now = self.end()
        return replace(
            end,
            effects=now.effects,
            tool_usage=now.tool_usage,
            unknown=now.unknown,
            handoff=now.handoff,
            agent=now.agent,
        )

    async def _catch_up(self) -> None:
        if self.unsettled:
            for child in self.own_work():
                await self.job.join(child.id)
            await self.recall()
            await self.load_transcript()
            self._end_turn()

    def _end_turn(self) -> None:
        self.unsettled = False
        self.scope.live.turn_ended(self.conversation_id, self.id)

    def last_message(self) -> Message:
        if not self.transcript.messages:
            raise RunStopped("faulted", "There is nothing to go on from: the context is empty.")
        return self.transcript.messages[-1]

    # Inputs

    def _append(self, commit: Commit, message: Message) -> int:
        return commit.append(self.conversation_id, "message", encode_record(message), self.id, message).seq

    def _append_input(self, commit: Commit, submission: Task) -> None:
        if content := run_input(submission).content:
            self._append(commit, UserMessage(content))

    async def add(self, message: UserMessage, number: int | None = None) -> None:
        """Add a message of the loop's own, and count it: as the next, or as the one with this number."""
        await self.settle()
        with self.job.commit() as commit:
            self.job.admit()
            self._append(commit, message)
            self.ledger.update(added=number or self.state.added + 1)
            self.ledger.checkpoint(commit)
            self.job.progress(commit)
        await commit.stored()

    def steering(self) -> list[Task]:
        # A submission has a label only if it is to steer or supersede.
        queued = self.job.core.tree.labelled(self.conversation_id)
        return [task for task in queued if task.id != self.id and task.status == "pending" and not task.marked]

    async def _take(self, steering: list[Task]) -> None:
        joined = Outcome("completed", Raw(encode_record(RunEnd(joined=self.id))))
        with self.job.commit() as commit:
            self.job.admit()
            for submission in steering:
                self._append_input(commit, submission)
                commit.conclude(_emptied(submission), joined)
        await commit.stored()

    # Limits

    def limit_reached(self) -> RunStopped | None:
        turns = self.scope.agent.max_turns
        if turns is not None and self.tally.turns >= turns:
            return RunStopped("max_turns", f"The run reached its limit of {turns} turns.")
        if (allowed := self.scope.agent.max_repeats) is not None:
            repeats, tool = self.tally.repeats.most()
            if repeats >= allowed:
                return RunStopped("loop", f"The model made one call to {tool} {repeats + 1} times, with one result.")
        why = self.ledger.over_budget()
        return RunStopped("budget", why) if why else None

    def check_limits(self) -> None:
        if reached := self.limit_reached():
            raise reached

    # Turns

    async def turn(self) -> tuple[AssistantMessage, list[ToolMessage]]:
        """One reply, and the results of its calls."""
        await self.settle()
        self.check_limits()
        while steering := self.steering():
            await self._take(steering)
        self.scope.refresh()
        self.scope.live.turn_started(self.conversation_id, self.id, self.tally.turns)
        with self._tracer.turn(self.job, self.tally.turns):
            try:
                reply = await self._next_reply()
                if self.scope.hooks("after_request"):
                    reply = await self.through_hooks("after_request", reply)
                return reply, await self.record(reply)
            except ModelError as error:
                raise RunStopped("model_error", str(error)) from error
            finally:
                self.requester.count_attempt()

    async def _next_reply(self) -> AssistantMessage:
        """If an earlier refusal's cause may be what stands in the way, it is left out and the model is asked again."""
        while True:
            try:
                reply = await self._ask_within_window()
            except ModelError as error:
                if not error.refused:
                    raise
                if error.overflow:
                    # It was the summary that was refused, perhaps for an input that has never fitted a request.
                    if await self._leave_out_refused() or await self._leave_out_refused(or_unanswered=True):
                        continue
                    raise
                # Stored as a reply, by which a later run finds what was refused.
                reply = AssistantMessage((), self.requester.model.name, None, "refusal", str(error))
            if not (is_refusal(reply) and await self._leave_out_refused()):
                return reply

    async def _leave_out_refused(self, *, or_unanswered: bool = False) -> bool:
        """Say whether that has changed the context."""
        before = self.transcript.changed_at
        # Nothing of this run's, which would then end as done without having answered its input.
        if seqs := [seq for seq in refused_earlier(self.transcript, or_unanswered) if seq <= self.state.after]:
            why = f"Entries {seqs} of conversation {self.conversation_id!r} are left out, to get past a refusal."
            log.warning("%s", why)
            self.requester.take_back(why)
            for seq in seqs:
                await self._change_context(LeaveOut(seq))
        return self.transcript.changed_at != before

    async def _ask_within_window(self) -> AssistantMessage:
        """No summary shortens a file that the model has yet to see, so in the end it is asked without any."""
        try:
            return await self._room.ask(self)
        except ModelError as error:
            if error.overflow and any(map(has_attachments, self.transcript.messages)):
                with suppress(ModelError):
                    return await self.requester.ask(self._text_only_request, lambda model: RunStream(self, model))
            raise

    async def _text_only_request(self) -> Request:
        request, why = await self._request(), "the context has no room for it"
        return replace(request, messages=[text_only(message, why) for message in request.messages], cache={})

    async def ask(self) -> AssistantMessage:
        """The next reply, for the transcript as it is."""
        return await self.requester.ask(self._request, lambda model: RunStream(self, model))

    async def compact(self, change: Summarise) -> ModelError | None:
        """Summarise older messages. Return None on success, or the reason that nothing changed."""
        if find_cut(self.transcript, change.keep_tokens) is None:
            return ModelError("There is nothing older to summarise.")
        return await self._change_context(change)

    async def _change_context(self, change: ContextChange) -> ModelError | None:
        job = self.job
        with job.commit() as commit:
            job.admit()
            self.ledger.checkpoint(commit)
            kind = job.core.kinds[COMPACTION_KIND]
            child = commit.create(kind, encode_record(change), conversation=self.conversation_id, owner=self.id).id
        self.unsettled = True
        await job.join(child)
        # Its end has added what it spent to the run's checkpoint.
        self.ledger.update(other_usage=(run_state(job.task) or self.state).other_usage)
        await self.load_transcript()
        self.unsettled = False
        self.check_limits()
        task = await job.core.task(child)
        end = run_end(task) if task else None
        return ModelError(end.error, refused=end.reason == "refused") if end and end.error else None

    async def _request(self) -> Request:
        await self.settle()
        # Failed attempts and summaries spend the budget too.
        self.check_limits()
        request = await prompts.next_request(self.job, self.scope, self.transcript, self.tally.turns)
        changed = await self.through_hooks("before_request", request)
        return changed if changed.messages is request.messages else replace(changed, cache={})

    async def through_hooks(self, point: Point, value: T) -> T:
        for hook in self.scope.hooks(point):
            try:
                answer = await self.scope.consult(self.job, hook, self.info, _for_hook(value))
                if answer is not None and not isinstance(answer, type(value)):
                    raise TypeError(f"it returns None or a {type(value).__name__}, not {answer!r:.80}")
                if isinstance(answer, AssistantMessage) and isinstance(value, AssistantMessage):
                    answer = normalised(replace(answer, usage=value.usage), value.model, self.job.core.limits)
                value = value if answer is None else answer
            except Exception as error:
                self.scope.report(point, error)
        return value

    async def record(self, reply: AssistantMessage, *, inner: bool = False) -> list[ToolMessage]:
        """Store a reply together with the tasks of its calls, and wait for their results. One at a time."""
        async with self._recording:
            await self._catch_up()
            return await self.close_turn(self.open_turn(without_barred_calls(reply), inner=inner))

    def open_turn(self, reply: AssistantMessage, *, warns: bool = True, inner: bool = False) -> list[str]:
        """Commit a reply, and give the tasks of its calls. With `warns`, a result that keeps coming says so.

        An `inner` reply is of a provider's own tool loop, so a custom loop isn't given it, now or after a restart.
        """
        job = self.job
        if self._is_ending:
            raise TaskEnded(f"The loop of run {self.id} has ended, so what it left running can start no new work.")
        self.scope.live.turn_started(self.conversation_id, self.id, self.tally.turns)
        with job.commit() as commit:
            job.admit()
            commit.after(self._reply_stored, reply, self.tally.turns)
            # First, since it may refuse the reply, and the tally isn't taken back with the commit.
            seq = self._append(commit, reply)
            if inner and self.scope.agent.loop is not None:
                commit.put_step(self.id, inner_step(self.tally.turns), b"true")
            self._note_reply(commit, reply)
            children = self._admit_calls(commit, reply, seq, warns and bool(reply.model))
        self.unsettled = True
        return children

    async def close_turn(self, children: list[str]) -> list[ToolMessage]:
        """Wait until the reply and the results of its calls are stored."""
        job = self.job
        for child in children:
            await job.join(child)
        if not children:
            await job.stored()
        latest = self.transcript.messages[-len(children) :] if children else []
        results = [message for message in latest if isinstance(message, ToolMessage)]
        for result in results:
            self.tally.add(result)
        self._end_turn()
        return [detached(result) for result in results]

    def _note_reply(self, commit: Commit, reply: AssistantMessage) -> None:
        """An ordinary turn leaves the run's record as it is, which saves writing it."""
        self.tally.add(reply)
        self.requester.reply_counted()
        state = self.state
        unknown = tuple(self.tally.unknown) if self.scope.agent.approve_repeats else ()
        if state.failures or state.model or state.unknown != unknown or self.job.task.restarts or self.ledger.budgets:
            self.ledger.update(model=0, failures=0, retry_at=None, unknown=unknown)
            self.ledger.checkpoint(commit, reply.usage)
        self.job.progress(commit)

    def _admit_calls(self, commit: Commit, reply: AssistantMessage, seq: int, warns: bool) -> list[str]:
        calls, scope, task = reply.tool_calls, self.scope, self.job.task
        tools = (scope.find_tool(call.name, nested=False) for call in calls)
        in_turn = len(calls) > 1 and any(tool is not None and tool.alone for tool in tools)
        return [
            admit(
                commit,
                self._calls,
                scope,
                task,
                ModelInput(seq, call.id, self.tally.repeats.tired_result(call) if warns else None),
                call.name,
                Raw(encode_record(call.arguments)),
                problem=call.problem,
                in_turn=in_turn,
            )
            for call in calls
        ]

    def _reply_stored(self, reply: AssistantMessage, turn: int) -> None:
        live = self.scope.live
        live.reply_over(self.conversation_id)
        if reply.usage is not None:
            self.ledger.report_usage(reply.model or "", reply.usage)
        if live.topics(self.conversation_id) and reply.tool_calls and reply.text.strip():
            kind = "progress" if turn else "thinking"
            live.emit(self.conversation_id, events.Commentary, run_id=self.id, kind=kind, text=reply.text)


def inner_step(turn: int) -> str:
    return f"inner/:{turn}"


def _for_hook(value: object) -> object:
    """A copy of a request or a reply, so that a hook changes one only by returning another."""
    if not isinstance(value, Request):
        return detached(cast(AssistantMessage, value))
    tools = [replace(tool, parameters=copied(tool.parameters)) for tool in value.tools]
    return replace(value, tools=tools, output_schema=copied(value.output_schema))


def _emptied(submission: Task, **changes: Any) -> Task:
    """A submission whose content has become an entry, and so isn't kept twice."""
    return replace(submission, input=Raw(encode_record(replace(run_input(submission), content=(), **changes))))


class RunStream(Attempt):
    """Where a run's reply goes while it is being written."""

    def __init__(self, run: Run, model: Model) -> None:
        super().__init__(model)
        self._live = run.scope.live
        self._run = run
        self._thoughts = Thoughts()

    def text(self, delta: str) -> None:
        thought, delta = self._thoughts.sort(delta)
        if thought:
            self.reasoning(thought)
        if delta and not self._run.job.revoked:
            self._live.text(self._run.conversation_id, self._run.id, clean(delta))

    def reasoning(self, delta: str) -> None:
        if delta and not self._run.job.revoked:
            self._live.reasoning(self._run.conversation_id, self._run.id, clean(delta))

    def call(self, call_id: str, name: str) -> None:
        if call_id and not self._run.job.revoked:
            self._live.announce(self._run.conversation_id, clean(call_id), clean(name))

    def arguments(self, call_id: str, delta: str) -> None:
        if delta and not self._run.job.revoked:
            self._live.arguments(self._run.conversation_id, self._run.id, clean(call_id), clean(delta))

    def failed(self, error: ModelError, again: bool) -> None:
        self._live.reply_over(self._run.conversation_id)
        if again:
            self._live.emit(self._run.conversation_id, events.ReplyReset, run_id=self._run.id, error=str(error))

    async def run_tools(self, reply: AssistantMessage) -> list[ToolMessage]:
        run = self._run
        reply = await run.ledger.priced(normalised(reply, self.model.name, run.job.core.limits), self.model)
        if not reply.tool_calls:
            raise ValueError("run_tools takes a reply that has calls; return one that has none")
        reply = await run.through_hooks("after_request", reply)
        results = await run.record(reply, inner=True)
        if not results and (short := shortfall(without_barred_calls(reply))):
            raise RunStopped(*short)
        self._thoughts = Thoughts()
        run.check_limits()
        run.job.admit()
        self._live.turn_started(run.conversation_id, run.id, run.tally.turns)
        return results
