"""Effects and usage along the owner tree.

Upwards, whatever ends leaves its own and those of all the work below it among its owner's steps, so any task learns
them from its own steps alone. Downwards, a subagent or a background task is told, as it is created, which effects are
unknown above it. Work in the background reports nothing, since its owner doesn't wait for it.
"""

from collections.abc import Iterable, Iterator, Mapping

import msgspec

from perdure.agent.records.calls import TOOL_KIND, CallStep, decode_step
from perdure.agent.records.runs import RUN_KIND
from perdure.agent.values.messages import Effect
from perdure.agent.values.results import StoredResult
from perdure.agent.values.usage import merged
from perdure.core.commit import Commit
from perdure.core.core import Core
from perdure.storage.records import NULL, Task, encode_record

_INHERITED = "unknown/:above"
MADE_UP_INPUT = "made_up/input"
# The starts of the names of the steps that outlast `save(forget=True)`.
LASTING = (_INHERITED, MADE_UP_INPUT, "answered/", "document/")


class _Told(msgspec.Struct, gc=False):
    """The one field of a run's checkpoint that each of its calls looks at."""

    unknown: tuple[str, ...] = ()


_decode_told = msgspec.json.Decoder(_Told | None).decode


def results_among(steps: Mapping[str, bytes]) -> Iterator[StoredResult]:
    """Those of a task's nested calls, subagents and spawned tasks that have ended."""
    for name, body in steps.items():
        if name.startswith(("call/", "answered/")) and (result := decode_step(body).result):
            yield result


def combined(results: Iterable[StoredResult]) -> StoredResult:
    """One result with the effects and usage of several, and nothing else of them."""
    results = list(results)
    usage = merged(result.tool_usage for result in results if result.tool_usage)
    return StoredResult(effects=tuple(e for result in results for e in result.effects), tool_usage=usage or None)


def report_to_owner(core: Core, commit: Commit, task: Task, *own: StoredResult) -> None:
    """Leave a task's effects and usage with its owner as it ends. A call's result carries its own report."""
    if task.owner in core.tree.tasks and task.owner and task.tie != "background":
        total = combined([*own, *results_among(core.steps.of(task.id))])
        if total.effects or total.tool_usage:
            commit.put_step(task.owner, f"answered/:{task.id}", encode_record(CallStep(task.id, "", NULL, total)))


def keep_reports(core: Core, commit: Commit, task: Task) -> None:
    """Before a task forgets its steps: keep what its owner must be told of them, or else only the unknown effects."""
    reports = task.owner is not None and task.tie != "background"
    for name, body in list(core.steps.of(task.id).items()):
        if name.startswith("call/" if reports else ("call/", "answered/")) and (step := decode_step(body)).result:
            report = combined([step.result])
            matters = report.effects or report.tool_usage if reports else any(fingerprints_in(report.effects))
            kept = encode_record(CallStep(step.task, "", NULL, report)) if matters else None
            if kept != core.steps.of(task.id).get(new_name := f"answered/:{step.task}"):
                commit.put_step(task.id, new_name, kept)


def task_ended(core: Core, commit: Commit, task: Task) -> None:
    """Whatever its kind, and even if this application lacks its code, a task passes on what happened below it."""
    if task.kind not in (TOOL_KIND, RUN_KIND):
        report_to_owner(core, commit, task)


def fingerprints_in(effects: Iterable[Effect]) -> Iterator[str]:
    for effect in effects:
        yield from filter(None, (effect.fingerprint, *effect.ran_as))
        yield from (caller + any_call_of(effect.name) for caller in effect.within)


def any_call_of(tool: str) -> str:
    """A fingerprint that every call of a tool has. After that of a caller, it counts only below that caller's repeat.

    Such a repeat may give its own call a new id or new words, so the arguments of that call prove nothing.
    """
    return f"/{tool}"


def _line(core: Core, task: Task) -> list[Task]:
    """A task and those that wait for it, as far as the nearest run."""
    line, live = [task], core.tree.tasks
    while task.kind != RUN_KIND and task.tie != "background" and task.owner in live:
        line.append(task := live[task.owner])
    return line


def unknown_around(core: Core, caller: Task) -> tuple[str, ...]:
    """Fingerprints of the calls that a person must approve if `caller` makes them.

    They are those that a model or its script had been told of. Code that retries its own call has seen the result, and
    is trusted.
    """
    line = (caller,) if caller.kind == RUN_KIND else _line(core, caller)
    top = line[-1]
    told = state.unknown if top.kind == RUN_KIND and (state := _decode_told(top.checkpoint)) else ()
    for task in line:
        if inherited := core.steps.of(task.id).get(_INHERITED):
            told = (*told, *msgspec.json.decode(inherited))
    return told


def unknown_to_subagent(core: Core, caller: Task) -> tuple[str, ...]:
    """As `unknown_around`, with those that its callers hold, since a subagent's model has seen no result."""
    found = list(unknown_around(core, caller))
    for task in _line(core, caller):
        # Decoding every step for each of a batch's subagents would be slow.
        marked = {name: body for name, body in core.steps.of(task.id).items() if b'"fingerprint"' in body}
        found += fingerprints_in(combined(results_among(marked)).effects)
    return tuple(found)


def guard_below(core: Core, commit: Commit, heir: str, more: Iterable[str]) -> None:
    """Add to the fingerprints that hold for all the work below a task."""
    bequeath(commit, heir, (*msgspec.json.decode(core.steps.of(heir).get(_INHERITED, b"[]")), *more))


def bequeath(commit: Commit, heir: str, unknown: tuple[str, ...]) -> None:
    if unknown:
        commit.put_step(heir, _INHERITED, encode_record(sorted(set(unknown))))
