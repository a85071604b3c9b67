"""Running the application's own kinds of task."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from perdure.agent.calls import undo
from perdure.agent.calls.active import Calls
from perdure.agent.calls.context import TaskContext
from perdure.agent.calls.decoding import as_before
from perdure.agent.calls.handover import notes_on
from perdure.agent.definitions.task import TaskDefinition
from perdure.agent.records.effects import MADE_UP_INPUT, combined, results_among
from perdure.agent.services.catalog import Catalog
from perdure.core import offspring, values
from perdure.core.commit import Commit
from perdure.core.errors import CannotMigrate, InvalidValue, LimitExceeded, comes_of_close, describe, ungrouped_stalls
from perdure.core.job import Job
from perdure.core.kinds import Kind, stopped
from perdure.storage.records import NULL, Outcome, StopReason, Task


class AppTask(Kind):
    """The kind of one of the application's `@task`s."""

    def __init__(self, catalog: Catalog, calls: Calls, definition: TaskDefinition[Any, Any]) -> None:
        self._catalog = catalog
        self._calls = calls
        self.definition = definition
        self.name = definition.kind
        self.version = definition.version
        self.migrations = definition.migrations
        self.compatible_steps = definition.compatible_steps

    def check(self, task: Task) -> None:
        try:
            values.decode(task.input, self.definition.input_type, "its input")
            if task.checkpoint != NULL:
                values.decode(task.checkpoint, self.definition.checkpoint_type, "its checkpoint")
        except InvalidValue as error:
            raise CannotMigrate(f"{error}; raise the task's version and add a migration") from None

    def respelled(self, input: Raw) -> Raw:
        try:
            value = values.decode(input, self.definition.input_type)
            return Raw(values.encode(value, self._catalog.core.limits, canonical=True))
        except (InvalidValue, LimitExceeded):
            return input

    async def _call(self, job: Job, function: Callable[..., Any]) -> Any:
        scope = await self._catalog.scope_of(job.task)
        context = TaskContext(job, scope, self._calls, checkpoint_type=self.definition.checkpoint_type)
        try:
            data, type = job.task.input, self.definition.input_type
            input = await as_before(job, MADE_UP_INPUT, values.decode(data, type), data, type)
            if job.phase == "stop":
                return await job.consult(function, context, input)
            # An abort or a close may have come during the waits above, and not yet have cancelled this.
            job.admit()
            with ungrouped_stalls():
                return await function(context, input)
        except CannotMigrate:
            # A stall is no outcome: the right code retraces this attempt, and may come further.
            job.put_off(None)
            raise
        except Exception as error:
            # Code that uses the harness itself can meet the close a moment before it is cancelled.
            if job.core.closing and comes_of_close(error):
                job.revoke()
            elif not job.interrupted:
                context.end()
                await job.expect_close_after(error)
            raise
        finally:
            offspring.end_if_forked(job.core.pid)
            context.end()
            job.write_put_off()

    async def run(self, job: Job) -> Outcome:
        try:
            result = await self._call(job, self.definition.function)
        except Exception as error:
            if job.interrupted or isinstance(error, CannotMigrate) or offspring.hosts_exit_in(error):
                raise
            return Outcome("failed", error=describe(error))
        try:
            encoded = values.encode(result, job.core.limits, self.definition.result_type, "Its result")
        except (InvalidValue, LimitExceeded) as error:
            return Outcome("faulted", error=f"The task ran. {error}")
        return Outcome("completed", Raw(encoded))

    async def stop(self, job: Job, reason: StopReason) -> Outcome:
        if self.definition.on_abort is not None:
            try:
                await self._call(job, self.definition.on_abort)
            except Exception as error:
                if job.interrupted:
                    raise
                return Outcome(stopped(reason).status, error=f"Its on_abort failed: {describe(error)}")
        return stopped(reason)

    def compensate(self, commit: Commit, task: Task) -> None:
        undo.start_next(self._catalog.core, commit, task)

    def ended(self, commit: Commit, task: Task) -> Task:
        """The error of a task that had calls to undo says what became of them all."""
        if task.outcome is None or task.outcome.status == "completed":
            return task
        effects = combined(results_among(self._catalog.core.steps.of(task.id))).effects
        if not any(effect.state in ("undone", "not_undone") for effect in effects):
            return task
        lines = [task.outcome.error, *(note.message for note in notes_on(effects, failed=True))]
        return replace(task, outcome=replace(task.outcome, error="\n".join(filter(None, lines))))

    def stored(self, before: Task | None, task: Task) -> None:
        if task.status == "terminal":
            self._catalog.live.caller_ended(task)
