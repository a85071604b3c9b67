"""Runs as a kind of task: how one begins, is taken up again, and ends."""

from __future__ import annotations

import logging
from typing import cast

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from perdure.agent.calls.active import Calls
from perdure.agent.definitions.driver import Driver
from perdure.agent.inputs import notices
from perdure.agent.live.tracing import Span, Tracer
from perdure.agent.records.effects import report_to_owner, unknown_around
from perdure.agent.records.runs import RUN_KIND, RunEnd, run_end, run_input, run_state
from perdure.agent.records.tallies import read_result, read_tally
from perdure.agent.runs import handoffs, sandboxes
from perdure.agent.runs.loops import custom_loop, standard_loop
from perdure.agent.runs.requester import RunStopped
from perdure.agent.runs.run import Run
from perdure.agent.services.catalog import Catalog
from perdure.agent.services.transcripts import Transcripts
from perdure.agent.values.results import StoredResult
from perdure.agent.values.usage import merged, total
from perdure.core import offspring
from perdure.core.clock import thousandths
from perdure.core.commit import Commit
from perdure.core.errors import CannotMigrate, describe
from perdure.core.job import Job
from perdure.core.kinds import Kind, stopped
from perdure.storage.errors import PerdureError
from perdure.storage.records import NULL, Outcome, OutcomeStatus, StopReason, Task, encode_record

log = logging.getLogger("perdure")

_STATUS_OF_REASON: dict[str | None, OutcomeStatus] = {
    None: "completed",
    "aborted": "aborted",
    "withdrawn": "aborted",
    "faulted": "faulted",
}


class RunKind(Kind):
    name = RUN_KIND

    def __init__(self, catalog: Catalog, calls: Calls, transcripts: Transcripts, tracer: Tracer) -> None:
        self._catalog = catalog
        self._calls = calls
        self._transcripts = transcripts
        self._tracer = tracer

    async def _run_of(self, job: Job) -> Run:
        return Run(job, await self._catalog.scope(job.task.conversation), self._calls, self._transcripts, self._tracer)

    def lacks(self, task: Task) -> str | None:
        if not _is_readable(task):
            return "its input or checkpoint is unreadable"
        agent = run_input(task).agent
        if self._catalog.find_agent(agent) is not None:
            return None
        return f"the application has no agent {agent!r}" if agent else "the application has no agent"

    async def run(self, job: Job) -> Outcome:
        run = await self._run_of(job)
        if (reason := self.lacks(job.task)) is not None:
            raise CannotMigrate(reason)
        with self._tracer.run(job, run.scope.agent_name) as span:
            resumed = run_state(job.task) is not None
            await (run.recall() if resumed else run.begin(span.ids))
            end = run.state.end or await run.with_loose_ends(await self._until_it_ends(run, resumed))
            return await self._conclude(run, end, span)

    async def _until_it_ends(self, run: Run, resumed: bool) -> RunEnd:
        job = run.job
        try:
            driver = loop if isinstance(loop := run.scope.agent.loop, Driver) else None
            if driver and run.own_work():
                # The driver may end before it gets back to these calls, and a subagent owes its caller their effects.
                run.unsettled = True
                return cast(RunEnd, await driver(run))
            if resumed:
                await run.rejoin()
            if not run.tally.turns:
                await sandboxes.provide(run)
                await run.scope.notify(job, "run_start", run.info)
            elif run.tally.handing is not None:
                await sandboxes.provide(run)
            await run.load_transcript()
            if not run.tally.turns:
                run.guard_unknown_in_context()
            return await (driver or (custom_loop if loop else standard_loop))(run)
        except RunStopped as stop:
            return run.end(reason=stop.reason, error=stop.error)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if job.core.closing and job.core.failure is None:
                await run.scope.notify(job, "run_suspend", run.info)
            if job.interrupted or isinstance(error, CannotMigrate) or offspring.hosts_exit_in(error):
                raise
            log.error("Run %s faulted: %s", job.id, error, exc_info=not isinstance(error, PerdureError))
            return run.end(reason="faulted", error=describe(error))

    async def stop(self, job: Job, reason: StopReason) -> Outcome:
        if run_state(job.task) is None:
            return stopped(reason)
        run = await self._run_of(job)
        with self._tracer.run(job, run.scope.agent_name) as span:
            await run.recall()
            end = run.state.end or run.end(reason=reason, error=stopped(reason).error)
            return await self._conclude(run, end, span)

    async def salvage(self, job: Job, outcome: Outcome) -> Outcome:
        task = job.task
        if not _is_readable(task) or (state := run_state(task)) is None:
            return outcome
        end, is_orphan = state.end, outcome.status == "orphaned"
        # If crashes cut its winding up off before it had an ending, this very read may be their cause.
        if end is None and is_orphan:
            await job.stored()
            tally = await read_tally(job.core.storage, task.conversation or "", task.id, state.after, bool(task.owner))
            end = tally.as_end(state)
        if end is None:
            return outcome
        end = replace(end, reason="aborted" if is_orphan else "restart_limit", error=outcome.error, output=NULL)
        return replace(outcome, result=Raw(encode_record(end)))

    async def _conclude(self, run: Run, end: RunEnd, span: Span) -> Outcome:
        """Do what must be done at least once, and give the outcome to store."""
        run.job.finish()
        hooks = run.scope.hooks("run_end")
        if run.state.end is not None:
            end = replace(end, crashes=end.crashes + run.job.task.restarts)
            # The writer that stored this ending may have died before its sync.
            await run.job.stored(sync=True)
        elif hooks or run.state.sandbox_key:
            # Synced first: a run that went on after a crash would belie its hooks, and have lost its sandbox.
            run.ledger.update(end=end)
            await run.ledger.save(sync=True)
        if hooks:
            storage, output_type = run.job.core.storage, run.scope.agent.output_type
            result = await read_result(storage, run.conversation_id, run.id, end, run.info.source, output_type)
            await run.scope.notify(run.job, "run_end", run.info, result)
        await sandboxes.release(run)
        await span.run_ended(run.job, end)
        return Outcome(_STATUS_OF_REASON.get(end.reason, "failed"), Raw(encode_record(end)), end.error)

    def ended(self, commit: Commit, task: Task) -> Task:
        core = self._catalog.core
        end = run_end(task) if _is_readable(task) else RunEnd("faulted", "Its record is unreadable.")
        if end is None or task.outcome is None:
            return task
        if end.index is not None:
            unknown = tuple(sorted({*end.unknown, *unknown_around(core, task)}))
            end = replace(end, upto=commit.tick(), ended_at=thousandths(core.clock.now()), unknown=unknown)
            if conversation := core.conversations.get(task.conversation or ""):
                if end.handoff is not None:
                    conversation = handoffs.handed(self._catalog, conversation, end.handoff)
                commit.put_conversation(replace(conversation, epoch=conversation.epoch + 1))
            self._tell_caller(commit, task, end)
        if _is_readable(task):
            notices.post_answer(commit, self._catalog, task, end)
        commit.after(self._forget, task, end)
        outcome = replace(task.outcome, result=Raw(encode_record(replace(end, effects=()))))
        return replace(task, outcome=outcome, checkpoint=NULL)

    def _forget(self, task: Task, end: RunEnd) -> None:
        self._catalog.live.run_ended(task, end)
        self._transcripts.rest(task.conversation or "")

    def _tell_caller(self, commit: Commit, task: Task, end: RunEnd) -> None:
        """A subagent's usage and effects count as those of the call that made it."""
        core, input = self._catalog.core, run_input(task)
        if input.step is None:
            return
        spent = total(*end.usage.values())
        usage = merged([end.tool_usage, {input.agent or "": spent} if spent else {}])
        report_to_owner(core, commit, task, StoredResult(effects=end.effects, tool_usage=usage))

    def stored(self, before: Task | None, task: Task) -> None:
        if task.status != "terminal" and task.checkpoint != NULL and _is_readable(task):
            self._catalog.live.run_changed(task)


def _is_readable(task: Task) -> bool:
    try:
        run_input(task), run_state(task)
    except msgspec.DecodeError:
        return False
    return True
