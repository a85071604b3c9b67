"""Calls and subagents that a tool or task starts: found again by their keys when their caller reruns."""

import hashlib
import secrets
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from msgspec import Raw, Struct
from msgspec.structs import replace

from perdure.agent.calls.active import Calls
from perdure.agent.calls.gates import admit
from perdure.agent.definitions.agent import Agent, AnyTool
from perdure.agent.definitions.handles import CallHandle
from perdure.agent.inputs.submissions import Inputs, StoredSubmission
from perdure.agent.records.calls import TOOL_KIND, CallStep, NestedInput, call_step, decode_step, plain
from perdure.agent.records.effects import bequeath, fingerprints_in, unknown_around, unknown_to_subagent
from perdure.agent.records.runs import RUN_KIND, RunInput
from perdure.agent.services.catalog import Scope
from perdure.agent.values.outcomes import RunResult
from perdure.agent.values.results import Part, ToolResult, failure
from perdure.agent.values.settings import Above, settings_of
from perdure.core import offspring, values
from perdure.core.errors import CannotMigrate, InvalidValue, LimitExceeded, NotFound
from perdure.core.job import Job
from perdure.core.limits import Limits
from perdure.core.steps import KeyUse, Steps, check_same
from perdure.storage.errors import PerdureError
from perdure.storage.records import NULL, StoredConversation, Task, Tie, encode_record

T = TypeVar("T")

_ABRIDGED_FROM_BYTES = 4096

# For the crash explorer: a call that is found again stores nothing, so it can be seen only where it is asked for.
watcher: ContextVar[Callable[[Job, NestedInput], None] | None] = ContextVar("perdure_call_watcher", default=None)


class _Abridged(bytes):
    """The copy in memory of a step whose caller has read its result, the bulk of which is now only in the store."""


class _Admitted(CallHandle[T]):
    def __init__(self, steps: Steps, scope: Scope, key: str, task_id: str, value_type: Any) -> None:
        self._steps = steps
        self._scope = scope
        self._key = key
        self._value_type = value_type
        self.task_id = task_id

    async def wait(self) -> ToolResult[T]:
        job, name = self._steps.job, call_step(self._key)
        await job.join(self.task_id)
        body = job.steps.get(name)
        if isinstance(body, _Abridged):
            body = await job.core.storage.document(job.id, name)
        step = decode_step(body) if body else None
        if body and len(body) > _ABRIDGED_FROM_BYTES and step and step.result and job.steps.get(name) is body:
            rest = replace(step.result, content=(), value=NULL, details=NULL)
            job.core.steps.set(job.id, name, _Abridged(encode_record(replace(step, result=rest))))
        if step is None or step.task != self.task_id:
            job.task  # noqa: B018 - raises if the steps are gone because the caller has ended
            raise NotFound(f"The result of call {self._key!r} was forgotten. Wait for it before save(forget=True).")
        result = step.result or failure("faulted", f"Task {self.task_id} ended without a result that can be read.")
        self._was_cut_off = any(effect.state == "unknown" for effect in result.effects)
        return result.opened(self.task_id, self._value_type)

    def _guard_repeats(self) -> None:
        job = self._steps.job
        if self._scope.approves_repeats and (result := decode_step(job.steps[call_step(self._key)]).result):
            with job.commit() as commit:
                bequeath(commit, job.id, (*unknown_around(job.core, job.task), *fingerprints_in(result.effects)))


class Asked(Struct, frozen=True):
    """A call that has taken its key, and is admitted when it is awaited.

    Calls are compared by the canonical arguments in `input`, and run with those `given`, whose order may matter.
    """

    steps: Steps
    calls: Calls
    scope: Scope
    input: NestedInput
    given: Raw
    # None if it was asked for by name.
    tool: AnyTool | None

    @offspring.only_waits
    async def result(self) -> ToolResult[Any]:
        try:
            return await self._find_or_admit().wait()
        except SystemExit as escape:
            # From a validator of the application's.
            offspring.end_if_forked(self.scope.core.pid)
            raise offspring.as_error(escape) from escape

    async def handle(self) -> CallHandle[Any]:
        handle = self._find_or_admit()
        await self.steps.job.stored()
        return handle

    def _is_upgrade_of(self, step: CallStep) -> bool:
        tool = self.tool or self.scope.find_tool(step.name, nested=True)
        return is_same_call(tool, step.arguments, self.given, self.input.call.arguments, self.scope.core.limits)

    def _find_or_admit(self) -> CallHandle[Any]:
        job, key, call = self.steps.job, self.input.key, self.input.call
        name = call_step(key)
        if watch := watcher.get():
            watch(job, self.input)
        if stored := job.steps.get(name):
            step = decode_step(stored)
            if step.name != call.name or (step.arguments != call.arguments and not self._is_upgrade_of(step)):
                check_same(key, KeyUse(step.name, step.arguments), KeyUse(call.name, call.arguments))
            task_id = step.task
        else:
            with job.commit() as commit:
                parent = job.admit(or_cleanup=True)
                check_depth(job, self.scope, parent)
                scope, shared = self.scope.route(call.name, self.tool)
                task_id = admit(commit, self.calls, scope, parent, self.input, call.name, self.given, shared=shared)
                job.put_step(commit, name, encode_record(CallStep(task_id, call.name, call.arguments)))
        tool = self.tool or self.scope.find_tool(call.name, nested=True)
        return _Admitted(self.steps, self.scope, key, task_id, tool.value_type if tool else Any)


def is_same_call(tool: AnyTool | None, stored: Raw, given: Raw, canonical: Raw, limits: Limits) -> bool:
    """Whether stored arguments are those `given`, in the shape of an earlier version of their tool or of its types."""
    if tool is None:
        return False
    for version in (*tool.migrations, tool.version):
        with suppress(CannotMigrate, InvalidValue, LimitExceeded):
            arguments = tool._migrated(stored, version, limits)
            if version != tool.version and plain(arguments) == plain(given):
                return True
            # An object is written with all its fields, also those that its type has gained since.
            decoded = tool.signature.decode(arguments)
            respelled = {name: decoded.get(name, value) for name, value in plain(arguments).items()}
            if Raw(values.encode(respelled, limits, canonical=True)) == canonical:
                return True
    return False


def check_depth(job: Job, scope: Scope, parent: Task) -> None:
    limit = job.core.limits.call_depth
    callers = int(parent.kind == TOOL_KIND)
    for owner in job.core.tree.ancestors(parent):
        callers += owner.kind == TOOL_KIND
    # Subagents in the background have no live callers, but can go as deep.
    if max(callers, len(scope.settings.above)) >= limit:
        raise LimitExceeded(
            f"Calls are nested {limit} deep, which is the limit. Look for a tool that calls itself without end, "
            "or raise Limits.call_depth."
        )


class OwnSubmission(StoredSubmission):
    """A subagent's submission in the hands of its caller, who waits for it durably and holds no permit meanwhile."""

    _patient = True

    def __init__(self, inputs: Inputs, id: str, conversation_id: str, caller: Steps) -> None:
        super().__init__(inputs, id, conversation_id)
        self._caller = caller

    async def wait(self, *, through_approvals: bool = False) -> RunResult:
        if not self._caller.ended:
            await self._caller.job.join(self.id)
        return await super().wait(through_approvals=through_approvals)


async def find_or_start_subagent(
    job: Job,
    scope: Scope,
    key: str,
    agent: Agent | str,
    content: tuple[Part, ...],
    background: bool,
    known_as: str | None,
) -> str:
    """The id of the subagent's submission."""
    core, step_name = job.core, f"subagent/{key}"
    chosen = scope.catalog.agent(agent)
    name = chosen.name
    asked = KeyUse(name, Raw(encode_record(content)))
    id, earlier = f"{name}-{secrets.token_hex(6)}", None
    if known_as is not None:
        id = f"{name}-{hashlib.sha256(encode_record([scope.conversation_id, known_as])).hexdigest()[:24]}"
        earlier = await core.find_conversation(id)
    # Asked after the read, during which another asyncio task may have used the same key.
    if step_name not in job.steps:
        with job.commit() as commit:
            owner = job.admit()
            if not core.kinds[owner.kind].replays(owner):
                raise PerdureError(
                    "A subagent's caller must be replay-safe, to find it again after a restart. "
                    "Give the tool replay='safe'."
                )
            check_depth(job, scope, owner)
            conversation = earlier or StoredConversation(id, name, core.clock.now())
            above = (Above(scope.conversation_id, scope.agent_name), *scope.settings.above)
            settings = Raw(encode_record(replace(settings_of(earlier), above=above)))
            commit.put_conversation(replace(conversation, owner=job.id, settings=settings, named=known_as is not None))
            input = encode_record(RunInput(name, content, step_name))
            tie: Tie = "background" if background else "called"
            run = commit.create(core.kinds[RUN_KIND], input, conversation=id, owner=job.id, tie=tie, lane=id)
            if chosen.approve_repeats and scope.approves_repeats:
                bequeath(commit, run.id, unknown_to_subagent(core, owner))
            job.put_step(commit, step_name, encode_record(CallStep(run.id, name, asked.arguments)))
    step = decode_step(job.steps[step_name])
    check_same(key, KeyUse(step.name, step.arguments), asked)
    await job.stored()
    return step.task
