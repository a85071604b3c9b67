"""The one way by which every call's result reaches the model or its caller, in the commit that ends its task."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Raw
from msgspec.structs import replace

from perdure.agent.calls import undo
from perdure.agent.definitions.agent import AnyTool
from perdure.agent.records import pages
from perdure.agent.records.calls import (
    CallInput,
    CallState,
    CallStep,
    ModelInput,
    NestedInput,
    Receipt,
    call_step,
)
from perdure.agent.records.effects import combined, fingerprints_in, guard_below, results_among
from perdure.agent.values.messages import Diagnostic, Effect, ToolMessage, text_of
from perdure.agent.values.repeats import REPEATED, gist
from perdure.agent.values.results import SUMMARY_CHARACTERS, UNKNOWN_EFFECT, StoredResult, decode_result, failure
from perdure.core import values
from perdure.core.commit import Commit
from perdure.core.core import Core
from perdure.storage.records import NULL, Outcome, Task, encode_record
from perdure.storage.upkeep import FROM_BACKUP

TRUNCATED = Diagnostic("info", "truncated", "This is only part of the result.")
_NAMED_EFFECTS = 30
_PREVIEW_CHARACTERS = 200
_REPORTS = (
    (
        "effects_finished",
        ("finished", "failed"),
        "These calls that it made had already finished, and their effects stand",
    ),
    ("effects_undone", ("undone",), "These calls that it made have been undone"),
    ("undo_failed", ("not_undone",), "These calls that it made had finished, and undoing them failed"),
    ("effects_unknown", ("unknown",), "The effect of these calls that it made is unknown"),
)


def unknown_effect(input: CallInput, state: CallState, tool: AnyTool | None) -> tuple[Effect, ...]:
    made, *ran = state.fingerprints(tool)
    return (Effect(input.call_id, state.name, "unknown", made, tuple(ran)),)


def hand_over(
    core: Core, commit: Commit, task: Task, outcome: Outcome, input: CallInput, state: CallState, tool: AnyTool | None
) -> tuple[Task, StoredResult]:
    """Deliver a call's result. Returns the task's last record, which keeps only a receipt, and that result."""
    result = own = _result_of(outcome, input, state, tool, held=core.tree.tasks[task.id].stall == FROM_BACKUP)
    if state.edits:
        text = f"A person changed the arguments of {state.name} before approving it: {state.edits}."
        result = result.noting(Diagnostic("info", "edited", text))
    steps = core.steps.of(task.id)
    if steps or result.usage:
        result = _with_work_below(result, state, tool, steps)
    if core.steps.may_have(task.id) and not result.keeps_stream:
        commit.retire(pages.scope_of(pages.stream_id(task.id)))
    for_model = isinstance(input, ModelInput)
    short = pages.shorten(commit, task.id, result.content, core.limits.result_bytes) if for_model else None
    if short is not None or result.keeps_stream:
        result = replace(result, content=short or result.content, diagnostics=(*result.diagnostics, TRUNCATED))
    if isinstance(input, NestedInput):
        if input.parent in core.tree.tasks:
            handed = replace(result, duration_ms=None) if outcome.status == "faulted" else result
            handed = undo.call_ended(core, commit, task, input, state, handed, undo.has_finished(own))
            step = CallStep(task.id, input.call.name, input.call.arguments, handed)
            commit.put_step(input.parent, call_step(input.key), encode_record(step))
    elif for_model and task.conversation is not None:
        message = ToolMessage(
            result.content,
            input.call_id,
            state.name,
            result.is_error,
            result.diagnostics,
            None if result.details == NULL else values.decode(result.details),
            task.id,
            result.tool_usage,
            result.effects,
            end_run=result.end_run,
            handoff=result.handoff,
        )
        if isinstance(input, ModelInput) and input.tired_result is not None and input.tired_result == gist(message):
            # Ahead of the others, since the last diagnostic says what became of the call.
            result = replace(result.noting(REPEATED), diagnostics=(REPEATED, *result.diagnostics))
            message = replace(message, content=result.content, diagnostics=result.diagnostics)
        commit.append(task.conversation, "message", encode_record(message), task.owner, message)
        if (run := core.tree.tasks.get(task.owner or "")) and run.outcome is not None:
            # Its run has counted its results already, and one that continues it must know of this one too.
            guard_below(core, commit, run.id, fingerprints_in(result.effects))
    receipt = _receipt(result, state, isinstance(input, NestedInput))
    outcome = Outcome(outcome.status, Raw(encode_record(receipt)), receipt.error)
    return replace(task, outcome=outcome, checkpoint=NULL), result


def _result_of(outcome: Outcome, input: CallInput, state: CallState, tool: AnyTool | None, held: bool) -> StoredResult:
    if outcome.result != NULL:
        return decode_result(outcome.result)
    # The core ended the task without its kind's help.
    code = {"failed": "restart_limit", "faulted": "faulted"}.get(outcome.status, "aborted")
    message = f"Tool {state.name} gave no result. {outcome.error or ''}"
    # Whatever a held call's record says, another copy of the store may have run it since.
    if not held and (not state.may_have_run or state.replay == "safe"):
        return failure(code, message)
    return replace(failure(code, f"{message} {UNKNOWN_EFFECT}"), effects=unknown_effect(input, state, tool))


def _with_work_below(
    result: StoredResult, state: CallState, tool: AnyTool | None, steps: Mapping[str, bytes]
) -> StoredResult:
    own = StoredResult(tool_usage={state.name: result.usage} if result.usage else None)
    results = list(results_among(steps))
    total = combined([own, *results])
    below = total.effects
    if any(effect.fingerprint for effect in below):
        mine = state.fingerprints(tool)
        below = tuple(replace(each, within=(*each.within, *mine)) if each.fingerprint else each for each in below)
    notes = [note for inner in results for note in inner.diagnostics if note.code == "edited"]
    for inner in results:
        if (inner.end_run or inner.handoff) and not result.is_error:
            result = replace(result, end_run=result.end_run or inner.end_run, handoff=result.handoff or inner.handoff)
    notes += notes_on(below, failed=result.is_error or result.overruled)
    return replace(result.noting(*notes), effects=(*result.effects, *below), tool_usage=total.tool_usage)


def notes_on(effects: Sequence[Effect], *, failed: bool) -> Iterator[Diagnostic]:
    """What to say of the calls below a caller. That they finished is news only if it didn't."""
    for code, states, words in _REPORTS[not failed :]:
        if names := [_name(effect) for effect in effects if effect.state in states]:
            more = f" and {len(names) - _NAMED_EFFECTS:,} more" if len(names) > _NAMED_EFFECTS else ""
            yield Diagnostic("warning", code, f"{words}: {', '.join(names[:_NAMED_EFFECTS])}{more}.")


def _name(effect: Effect) -> str:
    how = ", with an error" if effect.state == "failed" else f": {effect.error}" if effect.error else ""
    return f"{effect.name} ({effect.call_id}{how})"


def _receipt(result: StoredResult, state: CallState, nested: bool) -> Receipt:
    notes = result.diagnostics and [note.message for note in result.diagnostics if note.code in ("edited", "resolved")]
    return Receipt(
        state.name,
        result.is_error,
        result.error_code,
        result.error_summary,
        state.started_at,
        result.duration_ms,
        result.usage,
        state.retries,
        state.reruns,
        _preview(result) if nested and not result.is_error else None,
        result.effect if result.is_error else None,
        " ".join(notes)[:SUMMARY_CHARACTERS] if notes else None,
    )


def _preview(result: StoredResult) -> str | None:
    """The start of a result, as text. A value stays JSON, so that a long one needn't be decoded."""
    if result.shows_value:
        text = str(memoryview(result.value)[: 4 * _PREVIEW_CHARACTERS + 4], "utf-8", "ignore")
    else:
        text = text_of(result.content)
    return f"{text[:_PREVIEW_CHARACTERS]}…" if len(text) > _PREVIEW_CHARACTERS else text or None
