"""A call's admission, and what stands between that and its intent: repair, validation, hooks and approval."""

from __future__ import annotations

import json
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from perdure.agent.calls.active import ActiveCall, Calls
from perdure.agent.calls.table import Verdict
from perdure.agent.definitions.agent import AnyTool
from perdure.agent.inputs.decisions import is_remembered, is_superseded, supersede_call
from perdure.agent.records.calls import TOOL_KIND, CallInput, CallState, NestedInput, plain
from perdure.agent.records.runs import run_above
from perdure.agent.services.catalog import Scope
from perdure.agent.values.hooks import Block, Rewrite
from perdure.agent.values.leniency import as_meant
from perdure.agent.values.results import StoredResult, failure
from perdure.core import values
from perdure.core.commit import Commit
from perdure.core.errors import CannotMigrate, describe
from perdure.core.job import Job
from perdure.storage.records import NULL, Task, encode_record

log = logging.getLogger("perdure")


class Refused(Exception):
    """The call won't run, and this is its result."""

    def __init__(self, code: str, message: str) -> None:
        self.result: StoredResult = failure(code, message)


class ScreenAgain(Exception):
    """A `Driver`'s tool did nothing but ask for approval, so its call goes back to the gates."""


def _encoded(call: ActiveCall, arguments: object) -> Raw:
    return Raw(values.encode(arguments, call.core.limits, what="The arguments"))


def invalid(tool: AnyTool, cause: str | None) -> Refused:
    return Refused("invalid_arguments", f"Tool {tool.name} was not run: its arguments are invalid. {cause}")


def _validate(call: ActiveCall, tool: AnyTool, arguments: Raw) -> None:
    if (cause := call.misfit(tool, arguments)) is not None:
        raise invalid(tool, cause)


async def _reached(job: Job, call: ActiveCall, tool: AnyTool, arguments: Raw) -> Raw:
    assert tool._await_driver is not None
    await tool._await_driver(job, call)
    return arguments


async def _repaired(job: Job, call: ActiveCall, tool: AnyTool, arguments: Raw) -> Raw:
    if call.state.problem:
        raise invalid(tool, call.state.problem)
    if tool.prepare is not None:
        try:
            given = plain(arguments)
            repaired = await job.consult(tool.prepare, given)
            arguments = _encoded(call, given if repaired is None else repaired)
        except Exception as error:
            raise invalid(tool, describe(error)) from None
    if tool.lenient and call.misfit(tool, arguments) is not None:
        arguments = Raw(encode_record(as_meant(plain(arguments), tool.spec.parameters)))
    _validate(call, tool, arguments)
    return arguments


async def _hooked(job: Job, call: ActiveCall, tool: AnyTool, arguments: Raw) -> Raw:
    for hook in call.scope.hooks("before_tool"):
        try:
            answer = await call.scope.consult(job, hook, call.view(arguments))
            if isinstance(answer, Rewrite):
                arguments = _encoded(call, answer.arguments)
            elif answer is not None and not isinstance(answer, Block):
                raise TypeError(f"a before_tool hook returns None, Block or Rewrite, not {answer!r}")
        except Exception as error:
            call.scope.report("before_tool", error)
            answer = Block(f"a hook failed ({describe(error)})")
        if isinstance(answer, Block):
            raise Refused("blocked", f"Tool {tool.name} was blocked: {answer.reason}")
        if isinstance(answer, Rewrite):
            _validate(call, tool, arguments)
    return arguments


async def _asked(job: Job, call: ActiveCall, tool: AnyTool, arguments: Raw) -> Raw:
    try:
        required = (
            await call.scope.consult(job, tool.approval, call.view()) if callable(tool.approval) else tool.approval
        )
    except Exception as error:
        raise Refused(
            "blocked", f"Tool {tool.name} was blocked: its approval check failed ({describe(error)})"
        ) from None
    # What is remembered under a name is for the agent's tool, and not for one that it hides.
    required = required and (call.state.shared or not await is_remembered(call.scope, tool, arguments))
    repeats = call.repeats_unknown()
    if not required and not repeats:
        return arguments
    # Clean-up goes on whatever becomes of the callers above it.
    line = takewhile(lambda task: task.tie != "cleanup", (job.task, *job.core.tree.ancestors(job.task)))
    callers = [
        outer for task in line if task.tie != "background" and (outer := call.calls.active.get(task.owner or ""))
    ]
    # A person who approved the repeat of a caller has approved the repeats that its code consists of. A subagent's
    # model may be answering an accident that came after that approval.
    run_of = partial(run_above, job.core.tree)
    if not required and any(outer.repeats_unknown() and run_of(outer.id) is run_of(job.id) for outer in callers):
        return arguments
    for outer in callers:
        if outer.state.replay == "unsafe":
            raise Refused(
                "blocked",
                f"Tool {tool.name} was blocked: it needs approval, and its caller {outer.state.name} is unsafe, so it "
                f"couldn't survive the wait. Give {outer.state.name} replay='safe' or 'idempotent' and make its own "
                "effects nested calls, or move the approval to it.",
            )
    _ask(job, call, tool, "repeat" if repeats else "approval")
    return arguments


def _ask(job: Job, call: ActiveCall, tool: AnyTool, reason: str | None) -> None:
    # Asking again doesn't extend it.
    expires_at = call.state.expires_at or (tool.approval_timeout and job.core.clock.now() + tool.approval_timeout)
    # Synced, or a power cut could give the id that a person was shown to another call, or reopen an expired approval.
    with job.commit(sync=True) as commit:
        again = call.state.asked_again + (call.state.phase == "approval")
        call.save(job, commit, phase="approval", reason=reason, expires_at=expires_at, asked_again=again)
        if is_superseded(job.core.tree, job.task):
            supersede_call(job.core, commit, job.task)


class _Gate(NamedTuple):
    applies: Callable[[ActiveCall, AnyTool], object]
    # Gives the arguments to go on with, or raises `Refused`.
    passed: Callable[[Job, ActiveCall, AnyTool, Raw], Awaitable[Raw]]


_GATES = (
    _Gate(lambda call, tool: tool._await_driver, _reached),
    _Gate(
        lambda call, tool: call.state.problem or tool.prepare or call.misfit(tool, call.state.arguments) is not None,
        _repaired,
    ),
    _Gate(lambda call, tool: call.scope.hooks("before_tool"), _hooked),
    _Gate(lambda call, tool: tool.approval or call.repeats_unknown(), _asked),
)


async def screen(job: Job, call: ActiveCall, tool: AnyTool) -> Verdict | None:
    """Take an admitted call through its gates. None if it comes out waiting for approval."""
    arguments = call.state.arguments
    for gate in _GATES:
        if gate.applies(call, tool):
            arguments = await gate.passed(job, call, tool, arguments)
            call.rewrite(arguments)
    return None if call.state.phase == "approval" else "run"


async def screen_edit(job: Job, call: ActiveCall, tool: AnyTool, edited: Raw, version: int) -> Verdict | None:
    """Take the arguments that a person approved a call with through validation and the hooks."""
    asked = call.state
    try:
        edited = tool._migrated(edited, version, call.core.limits)
        cause = call.misfit(tool, edited)
    except CannotMigrate as error:
        cause = str(error)
    if cause is not None:
        log.warning(
            "Call %s goes on waiting, as the arguments that it was approved with are invalid. %s", job.id, cause
        )
        _ask(job, call, tool, asked.reason)
        return None
    told_of = call.repeats_unknown() if asked.reason == "repeat" else set()
    edits = "; ".join(filter(None, [asked.edits, *_changes(asked.arguments, edited)])) or None
    call.state = replace(asked, edits=edits)
    call.rewrite(edited)
    call.rewrite(await _hooked(job, call, tool, edited))
    # If this call asked again, a late or doubled decision on its first question would answer the second unseen.
    if call.repeats_unknown() - told_of:
        raise Refused(
            "blocked",
            f"Tool {tool.name} was blocked: with the arguments that a person gave, it repeats a call whose effect is "
            "unknown, and they weren't told so. If you call it with those arguments, they will be asked.",
        )
    return "run"


def _changes(shown: Raw, edited: Raw) -> list[str]:
    """Only what differs, since the rest may hold what a hook added and the model isn't to see."""
    old, new = plain(shown), plain(edited)
    changed = [name for name in new if name not in old or old[name] != new[name]]
    said = [f"{name} is {json.dumps(new[name], ensure_ascii=False)}" for name in changed]
    return said + [f"{name} is left out" for name in old if name not in new]


def _is_free(call: ActiveCall, tool: AnyTool) -> bool:
    for gate in reversed(_GATES):
        if gate.applies(call, tool):
            return False
    return not call.scope.catalog.permits(tool) and not tool.rate_per_second and not call.repeats_below()


def admit(
    commit: Commit,
    calls: Calls,
    scope: Scope,
    owner: Task,
    input: CallInput,
    name: str,
    arguments: Raw,
    *,
    problem: str | None = None,
    in_turn: bool = False,
    shared: bool = False,
) -> str:
    """Create a call's task. One with nothing in its way is stored with its intent, which saves it a commit."""
    core = scope.core
    made = input.call.arguments if isinstance(input, NestedInput) and input.call.arguments != arguments else NULL
    state = CallState(name=name, arguments=arguments, made=made, agent=scope.agent_name, shared=shared, problem=problem)
    call = ActiveCall(calls, scope, core.new_task_id(), owner.id, input, state)
    tool = call.tool
    if tool is not None and tool.version != 1:
        call.state = replace(state, version=tool.version)
    lane = f"\0{owner.id}" if in_turn or (tool is not None and tool.alone) else None
    if tool is not None and lane is None and core.scheduler.running and _is_free(call, tool):
        call.intend(commit, tool)
    commit.create(
        core.kinds[TOOL_KIND],
        encode_record(input),
        id=call.id,
        conversation=owner.conversation,
        owner=owner.id,
        tie="cleanup" if owner.marked else "called",
        lane=lane,
        checkpoint=Raw(encode_record(call.state)),
    )
    calls.active[call.id] = call
    return call.id
