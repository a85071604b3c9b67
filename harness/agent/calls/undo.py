"""Undo: when a caller fails or is aborted, the calls that it finished are taken back, newest first.

A call that names an undo leaves that call, ready made, among its caller's steps in the commit that finishes it. The
caller's outcome is fixed before any of them starts, so its code never runs again on what has been undone. It then stays
`completing` while they run one at a time, as calls like any other, but for being out of reach of an abort from above.
"""

from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from perdure.agent.definitions.tool import BoundCall, Tool
from perdure.agent.records.calls import (
    TOOL_KIND,
    CallState,
    NamedCall,
    NestedInput,
    Undo,
    call_step,
    decode_step,
    plain,
)
from perdure.agent.services.catalog import Scope
from perdure.agent.values.messages import Effect
from perdure.agent.values.results import StoredResult
from perdure.core import values
from perdure.core.commit import Commit
from perdure.core.core import Core
from perdure.core.errors import NotFound
from perdure.storage.records import Task, encode_record, task_number

# Before a call's key, this makes both the name of the step that is due and the key of the call that undoes it.
_UNDO = "undo/"


class _Due(Struct, frozen=True):
    order: int
    input: NestedInput
    state: CallState


def planned(scope: Scope, undo: Any, call: NamedCall) -> Undo:
    """A call's undo, checked before the call is made, since afterwards its effect would be there to stay."""
    given = undo.tool if isinstance(undo, BoundCall) else undo
    name = given.name if isinstance(given, Tool) else values.check_name("An undo tool's name", given)
    scope, shared = scope.route(name, given if isinstance(given, Tool) else None)
    tool = scope.find_tool(name, nested=True, shared=shared)
    if tool is None:
        raise NotFound(f"The undo tool {name!r} is not available. List it in its caller's `needs`, or in App(tools).")
    if isinstance(undo, BoundCall):
        arguments = Raw(values.encode(undo.arguments, scope.core.limits, what=f"The call of {name}"))
        tool.signature.decode(arguments)
        return Undo(name, scope.agent_name, shared, tool.version, arguments)
    schema = tool.spec.parameters
    if missing := set(schema.get("required", ())) - {*plain(call.arguments), "result"}:
        raise TypeError(
            f"The undo tool {name} needs {', '.join(sorted(missing))}, which this call of {call.name} doesn't give. It "
            "can take that call's arguments by name, and its value as `result`. Bind it to give it others."
        )
    return Undo(name, scope.agent_name, shared, tool.version, takes=tuple(schema.get("properties", ())))


def call_ended(
    core: Core, commit: Commit, task: Task, input: NestedInput, state: CallState, result: StoredResult, finished: bool
) -> StoredResult:
    """Note what a nested call's end means for undoing, and return the result that its caller is to keep."""
    if (undo := input.undo) is None:
        return _settled(core, commit, input, result, finished) if input.key.startswith(_UNDO) else result
    if state.has_started and finished:
        # The arguments as it ran, which a hook or a person may have changed.
        known = {"result": result.value} | msgspec.json.decode(state.arguments, type=dict[str, Raw])
        notes = {name: each for name, each in (state.made_up or {}).items() if name in undo.takes}
        # An argument that was made up whole is given like any other.
        known = {name: each[0] for name, each in notes.items() if isinstance(each, list)} | known
        taken = {name: known[name] for name in undo.takes if name in known}
        arguments = Raw(encode_record(taken)) if undo.takes else undo.arguments
        first = CallState(name=undo.name, arguments=arguments, agent=undo.agent, shared=undo.shared)
        due = _Due(
            task_number(task.id),
            NestedInput(input.parent, input.parent_call_id, _UNDO + input.key, NamedCall(undo.name, arguments)),
            replace(first, version=undo.version, made_up=notes or None),
        )
        commit.put_step(input.parent, due.input.key, encode_record(due))
    return result


def has_finished(own: StoredResult) -> bool:
    """Whether the tool itself succeeded. A hook can turn an error into a success, or withhold a success.

    The result must not yet have the effects of the work below, where a subagent's call may have this call's id.
    """
    if own.effects:
        return own.effects[0].state == "finished"
    return own.is_error == own.overruled


def start_next(core: Core, commit: Commit, caller: Task) -> None:
    """Start the newest undo that is due, of a caller that has failed and has no work left below it."""
    steps = core.steps.of(caller.id)
    pending = [msgspec.json.decode(body, type=_Due) for name, body in steps.items() if name.startswith(_UNDO)]
    if due := max(pending, key=lambda each: each.order, default=None):
        commit.put_step(caller.id, due.input.key, None)
        commit.create(
            core.kinds[TOOL_KIND],
            encode_record(due.input),
            conversation=caller.conversation,
            owner=caller.id,
            tie="cleanup",
            checkpoint=Raw(encode_record(due.state)),
            may_be_old=True,
        )


def _settled(core: Core, commit: Commit, input: NestedInput, result: StoredResult, undone: bool) -> StoredResult:
    """Put one effect in the place of those of a call and its undo. Whatever is unknown of either stays unknown."""
    key = input.key.removeprefix(_UNDO)
    body = core.steps.of(input.parent).get(call_step(key))
    # A `reconcile` that reruns forgets those of its calls that had no effect.
    if body is None or (step := decode_step(body)).result is None:
        return result
    call_id = f"{input.parent_call_id}/{key}"
    effect = Effect(
        call_id, step.name, "undone" if undone else "not_undone", error=None if undone else result.error_summary
    )
    original = replace(step.result, effects=(effect, *(e for e in step.result.effects if e.state == "unknown")))
    commit.put_step(input.parent, call_step(key), encode_record(replace(step, result=original)))
    if undone:
        return replace(result, effects=tuple(each for each in result.effects if each.state == "unknown"))
    # An undo that raised may have done its work all the same.
    doubted = (replace(each, state="unknown") if each.state == "failed" else each for each in result.effects)
    return replace(result, effects=tuple(doubted))
