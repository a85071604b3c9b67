"""What a tool or task can ask of the harness."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from msgspec import Raw

from perdure.agent.calls import nested
from perdure.agent.calls.active import ActiveCall, Calls
from perdure.agent.calls.decoding import as_before
from perdure.agent.calls.nested import OwnSubmission, find_or_start_subagent
from perdure.agent.calls.own_schedules import OwnSchedules
from perdure.agent.calls.undo import planned
from perdure.agent.definitions.context import Context, Pending
from perdure.agent.definitions.handles import Submission, TaskHandle
from perdure.agent.definitions.tool import BoundCall, Tool
from perdure.agent.inputs import schedules
from perdure.agent.records.artifacts import save_artifacts
from perdure.agent.records.calls import NamedCall, NestedInput
from perdure.agent.records.effects import LASTING, bequeath, keep_reports, unknown_around
from perdure.agent.records.runs import run_above, run_info, run_state
from perdure.agent.records.schedules import SCHEDULE_KIND, schedules_among
from perdure.agent.services.catalog import Scope
from perdure.agent.values.artifacts import Artifact
from perdure.agent.values.hooks import RunInfo
from perdure.agent.values.messages import Diagnostic
from perdure.agent.values.outcomes import RunResult
from perdure.agent.values.results import Content, blocks, checked
from perdure.agent.values.schedules import OnBusy, ScheduleRecord
from perdure.core import documents, values
from perdure.core.commit import Commit
from perdure.core.documents import Document
from perdure.core.errors import InvalidValue, NotFound
from perdure.core.job import Job, signal_step
from perdure.core.steps import Steps
from perdure.core.transactions import Transaction
from perdure.storage.errors import PerdureError

if TYPE_CHECKING:
    from perdure.agent.definitions.agent import Agent
    from perdure.agent.definitions.task import TaskDefinition

T = TypeVar("T")
R = TypeVar("R")


class TaskContext(Context):
    """The `Context` of one attempt of a tool or task."""

    _timed_out = False

    def __init__(
        self,
        job: Job,
        scope: Scope,
        calls: Calls,
        call: ActiveCall | None = None,
        *,
        on_thread: bool = False,
        checkpoint_type: Any = Any,
        prefix: str = "",
    ) -> None:
        self._job = job
        self._scope = scope
        self._calls = calls
        self._call = call
        self._on_thread = on_thread
        self._checkpoint_type = checkpoint_type
        # A rerun or `reconcile` may know the effect by a reference in a step, and without it would repeat the effect.
        tool = call.tool if call and not prefix else None
        syncs = tool is not None and (tool.replay == "idempotent" or tool.reconcile is not None)
        self._all_steps = Steps(job, prefix, syncs=syncs)
        self._run = run_above(job.core.tree, job.id)
        self.task_id = job.id
        self.call_id = call.input.call_id if call else job.id
        self.conversation_id = scope.conversation_id
        self.idempotency_key = call.state.key if call else None
        self._schedules = OwnSchedules(job, call is not None, retraces=not prefix and job.phase == "run")

    def end(self) -> None:
        self._all_steps.end()

    def time_out(self) -> None:
        self._timed_out = True

    def leave_thread(self) -> None:
        self._on_thread = False

    @property
    def _steps(self) -> Steps:
        if self._on_thread:
            raise PerdureError(
                "A plain `def` tool runs on a thread and can't wait for the harness. Make it `async def`."
            )
        return self._all_steps

    @property
    def deps(self) -> Any:
        return self._scope.catalog.deps

    @property
    def root_conversation_id(self) -> str | None:
        return self._scope.root_conversation_id

    @property
    def cancelled(self) -> bool:
        return self._job.cancelled or self._job.revoked or self._timed_out

    @property
    def run(self) -> RunInfo | None:
        return run_info(self._run, self._scope.agent_name, self.root_conversation_id) if self._run else None

    @property
    def run_id(self) -> str | None:
        return self._run.id if self._run else None

    @property
    def sandbox_id(self) -> str | None:
        state = run_state(self._run) if self._run else None
        return state.sandbox if state else None

    @property
    def tools(self) -> Mapping[str, Tool[..., Any] | None]:
        return self._scope.current_tools()

    def now(self) -> float:
        return self._job.core.clock.now()

    async def document(self, document: Document[T], owner: str | None = None, *, key: str | None = None) -> T:
        core = self._job.core
        # A hook that polls must still run out of time after an abort.
        with nullcontext() if self._all_steps.ended else self._job.awaiting_store():
            if owner is None:
                owner = {"conversation": self.conversation_id, "task": self.task_id}.get(document.scope)
            elif document.scope == "conversation":
                await core.conversation(owner)
            await core.flush(patient=True)
            stored = await documents.read(core.storage, *documents.address(document, owner, key))
        return documents.value_of(document, stored)

    # Progress

    def write(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"ctx.write() takes text, not {type(text).__name__}.")
        if text and self._call is not None and not self._all_steps.ended and not self._job.revoked:
            self._call.streaming().write(values.clean(text))

    def diagnostic(
        self, message: str, *, severity: Literal["info", "warning", "error"] = "warning", code: str = "note"
    ) -> None:
        note = checked(Diagnostic(severity, code, message), Diagnostic, self._job.core.limits, "The diagnostic")
        if self._call is not None and not self._all_steps.ended and not self._job.revoked:
            self._call.streaming().note(note)

    async def details(self, value: Any) -> None:
        job = self._steps.job
        job.core.check_usable()
        job.task  # noqa: B018 - raises if this code no longer speaks for its task
        if self._call is None:
            raise PerdureError("Only a tool call has details. A task can keep a document instead.")
        progress = self._call.streaming()
        progress.set_details(Raw(values.encode(value, job.core.limits, what="The details")))
        if progress.shown:
            await progress.store()

    # Nested calls

    def call(
        self, tool: Any, arguments: Any = None, *, key: str | None = None, progress: bool = True, undo: Any = None
    ) -> Any:
        return self._asked(tool, arguments, key, progress, undo).result()

    def start(
        self, tool: Any, arguments: Any = None, *, key: str | None = None, progress: bool = True, undo: Any = None
    ) -> Any:
        return self._asked(tool, arguments, key, progress, undo).handle()

    def _asked(self, tool: Any, arguments: Any, key: str | None, progress: bool, undo: Any) -> nested.Asked:
        if isinstance(tool, BoundCall):
            if arguments is not None:
                raise TypeError("A bound call has its arguments already. Give a key by name, as in key='first'.")
            tool, arguments = tool.tool, tool.arguments
        if arguments is not None and not isinstance(arguments, Mapping):
            raise InvalidValue(f"A call's arguments are a dict, not a {type(arguments).__name__}.")
        name = tool.name if isinstance(tool, Tool) else values.check_name("A tool's name", tool)
        limits, what = self._job.core.limits, f"The call of {name}"
        given = Raw(values.encode(arguments or {}, limits, what=what))
        call = NamedCall(name, Raw(values.encode(arguments or {}, limits, what=what, canonical=True)))
        steps = self._steps
        plan = None if undo is None else planned(self._scope, undo, call)
        input = NestedInput(self.task_id, self.call_id, steps.key("call", key), call, progress, plan)
        return nested.Asked(steps, self._calls, self._scope, input, given, tool if isinstance(tool, Tool) else None)

    def subagent(
        self, agent: Agent | str, content: Content, *, key: str | None = None, name: str | None = None
    ) -> Pending[RunResult]:
        started = self._subagent(agent, content, key, name, background=False)

        async def result() -> RunResult:
            return await (await started()).wait()

        return result()

    def start_subagent(
        self, agent: Agent | str, content: Content, *, key: str | None = None, name: str | None = None
    ) -> Pending[Submission]:
        return self._subagent(agent, content, key, name, background=True)()

    def _subagent(
        self, agent: Agent | str, content: Content, key: str | None, name: str | None, background: bool
    ) -> Callable[[], Pending[Submission]]:
        steps = self._steps
        parts = blocks(content, self._job.core.limits, "A subagent's input")
        name = None if name is None else values.check_name("A subagent's name", name)
        taken = steps.key("subagent", key)

        async def start() -> Submission:
            id = await find_or_start_subagent(steps.job, self._scope, taken, agent, parts, background, name)
            return OwnSubmission(self._calls.inputs, *await self._calls.inputs.task_of(id), steps)

        return start

    # Other steps

    async def memo(self, key: str, function: Callable[[], object], *, type: Any = Any) -> Any:
        return await self._steps.memo(values.check_name("A key", key), function, type)

    def sleep(self, seconds: float, *, key: str | None = None) -> Pending[None]:
        return self._steps.sleep(self._steps.key("sleep", key), seconds)

    async def wait_signal(self, key: str, type: Any = Any, *, timeout: float | None = None) -> Any:
        async def complete(value: Any) -> Any:
            data = self._job.steps.get(signal_step(key))
            return await as_before(self._job, f"made_up/:{key}", value, data, type) if data else value

        return await self._steps.wait_signal(values.check_name("A key", key), type, timeout, complete)

    def spawn(
        self, task: TaskDefinition[T, R], input: T, *, key: str | None = None, background: bool = False
    ) -> Pending[TaskHandle[R]]:
        steps, core = self._steps, self._job.core
        kind, encoded = task._prepare(core, input)
        taken = steps.key("spawn", key)

        def created(commit: Commit, id: str) -> None:
            if background:
                bequeath(commit, id, unknown_around(core, self._job.task))

        async def handle() -> TaskHandle[R]:
            id = await steps.spawn(taken, kind, encoded, background, created)
            return TaskHandle(core, id, task.result_type, steps)

        return handle()

    def schedule(
        self,
        when: str | datetime,
        content: Content,
        *,
        timezone: str = "UTC",
        key: str | None = None,
        when_busy: OnBusy = "follow_up",
    ) -> Pending[TaskHandle[None]]:
        steps = self._steps
        plan = schedules.plan_for_step(steps.job, when, content, timezone, when_busy)
        taken = steps.key("spawn", key)

        async def handle() -> TaskHandle[None]:
            core = self._job.core
            id = await steps.spawn(taken, core.kinds[SCHEDULE_KIND], plan, True, self._schedules.note_made)
            self._schedules.reach(id)
            return TaskHandle(core, id, None, steps)

        return handle()

    def schedules(self) -> list[ScheduleRecord]:
        found = schedules_among(list(self._job.core.tree.tasks.values()), self.conversation_id)
        return [each for each in found if not self._schedules.hides(each.id)]

    async def unschedule(self, id: str) -> None:
        if (task := self._job.core.tree.tasks.get(id)) is None or task.marked:
            return
        if task.kind != SCHEDULE_KIND or task.conversation != self.conversation_id:
            raise NotFound(f"Task {id} is no schedule of this conversation, so it goes on. harness.abort() ends any.")
        self._steps.job  # noqa: B018 - raises if this code may only read, or its attempt has ended
        await self._schedules.end(id)

    def transaction(
        self, function: Callable[[Transaction], object], *, key: str | None = None, type: Any = Any
    ) -> Pending[Any]:
        return self._steps.transaction(self._steps.key("transaction", key), function, type)

    def save_artifacts(self, *saved: Artifact, key: str | None = None) -> Pending[None]:
        return self.transaction(lambda tx: save_artifacts(tx, self.conversation_id, saved), key=key)

    # Tasks only

    @property
    def checkpoint(self) -> Any:
        self._check_task()
        stored = self._job.task.checkpoint
        return None if stored == Raw(b"null") else values.decode(stored, self._checkpoint_type, "The checkpoint")

    async def save(self, checkpoint: Any, *, forget: bool = False) -> None:
        self._check_task()
        job = self._steps.job
        encoded = values.encode(checkpoint, job.core.limits, self._checkpoint_type, "The checkpoint")
        # A set has another order in each process, which must not pass for progress.
        encoded = values.keep_order(checkpoint, encoded, job.task.checkpoint)
        moves = job.task.checkpoint != Raw(encoded)
        if forget and self._steps.are_all_ahead:
            # A rerun that opens its lap with this save again needs the lap's steps. An upgrade may spell it anew.
            moves = moves and not values.are_alike(checkpoint, encoded, job.task.checkpoint)
            moves = forget = moves and values.decode(encoded, self._checkpoint_type) != self.checkpoint
        # A wait that was just cancelled, as after losing a race, has yet to take itself out.
        if forget and (any(not waiter.future.done() for waiter in job.waiters) or job.core.tree.has_children(job.id)):
            raise PerdureError(
                "save(forget=True) came while this task still has a call, a child or a wait in progress, which a "
                "restart could then not find. Wait for them first, or start them in the background."
            )
        with job.commit() as commit:
            job.save(commit, encoded)
            if forget:
                keep_reports(job.core, commit, job.task)
                self._steps.forget(commit, LASTING)
                commit.after(self._scope.live.caller_ended, job.task)
            else:
                self._steps.note_received(commit)
                if moves:
                    self._steps.note_passed(commit)
        await commit.stored()

    def _check_task(self) -> None:
        if self._call is not None:
            raise PerdureError("Only a @task has a checkpoint. In a tool, keep values with ctx.memo().")


class HookContext(TaskContext):
    """The `Context` of a hook or a predicate, which may run any number of times, and so has no steps to find again."""

    def __init__(self, calls: Calls, job: Job, scope: Scope) -> None:
        super().__init__(job, scope, calls, calls.active.get(job.id))
        self._schedules.retraces = False
        self.end()

    @property
    def _steps(self) -> Steps:
        raise PerdureError(
            "The Context of a hook or an approval predicate is only for reading, as with deps, run, now() and "
            "document(). Take durable steps in a tool."
        )

    def _check_task(self) -> None:
        self._steps  # noqa: B018 - raises
