"""From what a tool returned, or a hook changed, to a result that can be stored."""

from collections.abc import Awaitable
from typing import Any

from msgspec import UNSET, Raw
from msgspec.structs import replace

from perdure.agent.calls.active import ActiveCall
from perdure.agent.records.calls import NoticeInput
from perdure.agent.values.messages import Diagnostic, Text, text_of
from perdure.agent.values.results import (
    SUMMARY_CHARACTERS,
    UNKNOWN_EFFECT,
    Content,
    Part,
    StoredResult,
    ToolOutput,
    blocks,
    checked,
    error,
    failure,
    is_content,
)
from perdure.agent.values.usage import Usage
from perdure.core import values
from perdure.core.errors import InvalidValue, LimitExceeded, NotFound, describe
from perdure.core.job import Job
from perdure.storage.records import NULL, encode_record

_PLAIN = frozenset({str, int, float, bool, dict})


def from_returned(call: ActiveCall, returned: Any) -> StoredResult:
    """The result of what a tool returned. A value that can't be stored faults this call alone."""
    try:
        return _shape(call, returned)
    except Exception as problem:
        # Nobody reads a notice's value, and one that failed is offered to be sent again.
        if isinstance(call.input, NoticeInput) and not isinstance(returned, ToolOutput | Awaitable):
            return StoredResult()
        cause = problem if isinstance(problem, InvalidValue | LimitExceeded | NotFound) else describe(problem)
        what = "ran, but its result" if call.state.has_started else "was not run, and the answer that a person gave"
        return failure("faulted", f"Tool {call.state.name} {what} can't be stored. {cause}")


def _shape(call: ActiveCall, returned: Any) -> StoredResult:
    limits = call.core.limits
    if type(returned) in _PLAIN and call.progress is None and not call.scope.hooks("after_tool"):
        # The usual result, which needs none of the cases below.
        if call.nested:
            return StoredResult(value=_value(call, returned), shows_value=True)
        return StoredResult(_rendered(call, returned), _value_if_any(call, returned))
    if isinstance(returned, ToolOutput):
        output = returned
    elif is_content(returned):
        output = ToolOutput(returned)
    else:
        output = ToolOutput(value=returned)
    has_value = output.value is not UNSET and output.value is not None
    result = streamed(call) if output.content is UNSET and not has_value else _progress_only(call)
    diagnostics = call.progress.diagnostics if call.progress else ()
    content, value = result.content, NULL
    if output.content is not UNSET:
        content = blocks(output.content, limits, "Its content")
    elif has_value and not call.nested:
        content = _rendered(call, output.value)
    if has_value and call.nested:
        value = _value(call, output.value)
    elif has_value:
        value = _value_if_any(call, output.value)
    elif content and output.is_error is not True and _is_textual(call):
        value = Raw(encode_record(text_of(content)))
    if output.diagnostics:
        diagnostics += checked(tuple(output.diagnostics), tuple[Diagnostic, ...], limits, "Its diagnostics")
    shows_value = has_value and call.nested and output.content is UNSET
    result = _with_extras(call, replace(result, content=content, value=value, shows_value=shows_value), output)
    if diagnostics:
        result = result.noting(*diagnostics)
    if result.is_error and not any(note.severity == "error" for note in diagnostics):
        note = error("tool_error", text_of(content)[:SUMMARY_CHARACTERS] or f"Tool {call.state.name} failed.")
        result = replace(result, diagnostics=(*diagnostics, note)) if content else result.noting(note)
    return result


def _rendered(call: ActiveCall, value: Any) -> tuple[Part, ...]:
    limits = call.core.limits
    return blocks(values.render(value, limits, "Its value"), limits, "Its value")


def _is_textual(call: ActiveCall) -> bool:
    """Whether text may stand as the value of this call, whose tool may declare another type."""
    return _value_type(call) in (Any, str, str | None)


def _value_type(call: ActiveCall) -> Any:
    return Any if call.tool is None else call.tool.value_type


def _value(call: ActiveCall, value: Any) -> Raw:
    return Raw(values.encode(value, call.core.limits, _value_type(call), "Its value"))


def _value_if_any(call: ActiveCall, value: Any) -> Raw:
    """Of a model's call, only hooks and subscribers see the value. The model has its text even if it isn't JSON."""
    try:
        return _value(call, value)
    except (InvalidValue, LimitExceeded):
        return NULL


def _with_extras(call: ActiveCall, result: StoredResult, output: ToolOutput) -> StoredResult:
    limits = call.core.limits
    if output.details is not UNSET:
        result = replace(result, details=Raw(values.encode(output.details, limits, what="Its details")))
    if output.usage is not UNSET:
        result = replace(result, usage=checked(output.usage, Usage | None, limits, "Its usage"))
    if output.is_error is not UNSET:
        result = replace(result, is_error=bool(output.is_error))
    if output.end_run:
        result = replace(result, end_run=True)
    if output.handoff is not None:
        agent = call.scope.catalog.agent(output.handoff).name
        content = result.content or (Text(f"The conversation is now with the agent {agent}."),)
        result = replace(result, content=content, handoff=agent)
    return result


def _progress_only(call: ActiveCall) -> StoredResult:
    return StoredResult(details=call.progress.details) if call.progress else StoredResult()


def streamed(call: ActiveCall) -> StoredResult:
    if call.progress is None:
        return StoredResult()
    text, is_partial = call.progress.text()
    return StoredResult((Text(text),) if text else (), details=call.progress.details, keeps_stream=is_partial)


def cut_short(call: ActiveCall, code: str, message: str, *, with_progress: bool = True) -> StoredResult:
    """An error result, with what the call had streamed."""
    if call.progress is None or not with_progress:
        return failure(code, message)
    result = streamed(call)
    if code == "tool_error" and result.content and _is_textual(call):
        result = replace(result, value=Raw(encode_record(text_of(result.content))))
    return replace(result, is_error=True).noting(*call.progress.diagnostics, error(code, message))


async def after_hooks(job: Job, call: ActiveCall, result: StoredResult) -> StoredResult:
    for hook in call.scope.hooks("after_tool"):
        try:
            change = await call.scope.consult(job, hook, call.view(), result.opened(call.id, _value_type(call)))
            if change is not None:
                result = _changed(call, result, change)
        except Exception as problem:
            withholds = call.scope.withholds(hook)
            # Its message may quote what it was to redact.
            call.scope.report("after_tool", problem, discreetly=withholds)
            if withholds:
                result = _withheld(call, result)
    return result


def _withheld(call: ActiveCall, result: StoredResult) -> StoredResult:
    """A result with nothing left but what became of the call."""
    ending = "ended in an error" if result.is_error else "succeeded"
    message = f"Tool {call.state.name} {ending}, but its result is withheld: a hook that checks it failed."
    if any(effect.state == "unknown" for effect in result.effects):
        message += f" {UNKNOWN_EFFECT}"
    emptied = replace(
        result, content=(), value=NULL, details=NULL, diagnostics=(), keeps_stream=False, shows_value=False
    )
    return replace(emptied, is_error=True, end_run=False).noting(error("withheld", message))


def _changed(call: ActiveCall, result: StoredResult, change: ToolOutput | Content) -> StoredResult:
    limits = call.core.limits
    output = change if isinstance(change, ToolOutput) else ToolOutput(change)
    if output.content is not UNSET:
        result = _with_content(call, result, blocks(output.content, limits, "The hook's content"))
    elif output.value is not UNSET and _is_value_as_text(call, result):
        content = (*(() if output.value is None else _rendered(call, output.value)), *result.content[1:])
        result = replace(result, content=content, keeps_stream=False)
    if output.value is not UNSET:
        value = NULL if output.value is None else _value(call, output.value)
        result = replace(result, value=value, shows_value=result.shows_value and value != NULL)
    if output.diagnostics is not UNSET:
        diagnostics = checked(tuple(output.diagnostics), tuple[Diagnostic, ...], limits, "The hook's diagnostics")
        result = replace(result, diagnostics=diagnostics)
    return _with_extras(call, result, output)


def _with_content(call: ActiveCall, result: StoredResult, content: tuple[Part, ...]) -> StoredResult:
    """A result with other content. None of the old stays in its value, diagnostics or stream, to leak there."""
    text = text_of(content)
    follows = bytes(result.value)[:1] == b'"' and _is_textual(call)
    return replace(
        result,
        content=content,
        value=Raw(encode_record(text)) if follows else NULL,
        diagnostics=tuple(
            note if note.message in text else replace(note, message=text[:SUMMARY_CHARACTERS])
            for note in result.diagnostics
        ),
        keeps_stream=False,
        shows_value=False,
    )


def _is_value_as_text(call: ActiveCall, result: StoredResult) -> bool:
    """Whether the stored content starts with a copy of the value, which must then change with it."""
    if result.value == NULL or result.shows_value or not result.content:
        return False
    return result.content[:1] == _rendered(call, values.decode(result.value))
