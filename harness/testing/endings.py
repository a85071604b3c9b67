"""Judging how a trial ended, against the run in which nothing crashed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from perdure.agent.records.calls import TOOL_KIND, receipt_of
from perdure.agent.records.runs import COMPACTION_KIND, RUN_KIND, run_end
from perdure.agent.records.schedules import SCHEDULE_KIND
from perdure.core.errors import describe
from perdure.storage.records import Task
from perdure.testing.checks import Finding, repeating_hook
from perdure.testing.effects import MARGIN, Effects, Fact
from perdure.testing.ledger import Ledger, Work
from perdure.testing.scripted import ScriptEnded

_RETRIED = (
    "a call that a crash cut off may have had its effect, and another call made it again. Either",
    "  - don't try again when the result says that the effect is unknown; or",
    '  - declare the tool replay="idempotent", and have the receiver drop repeats of ctx.idempotency_key.',
    "If it is the caller's rerun that makes a new call, keep its key and arguments in ctx.memo().",
)
_RESUBMITTED = (
    "a host that is cut off can't know what was stored, so it asks again. Give submit() a request_id,",
    "and spawn() and schedule() a key, that is the same each time: not one made from the clock or at random.",
)
_STRAY = (
    "hooks, on_abort, instructions, the model and the host's own code all run again after a crash.",
    "Move the effect into a tool, or have the receiver drop repeats of a key that is the same each time.",
)
_MARKED = (
    "its rerun, or reconcile, took the work for done, as when a key is noted before the effect.",
    'Have the receiver note the key in one step with the effect, or declare replay="unsafe".',
    "A rerun that can't be sure must raise, so that its caller is told.",
)
_SHIFTED = (
    "a call without a key is known by its position, which counts from 1 again on a restart. If a checkpoint",
    "skips earlier calls, a later one is given their stored result and never runs. Give each call a key.",
    "Nor may a checkpoint or a note say that work is done before it is.",
)
_SKIPPED = (
    "after the crash, some code took work for done that was not. Note that work is done only once it is,",
    "and don't decide by memory or by what may change meanwhile: keep such an answer in ctx.memo().",
)
_MEND = "mend that error. A loop or a script must also cope with the result of a call that a crash cut off."


@dataclass
class _Tally:
    """How much of something was done, and by which calls. None is code outside any, in one life."""

    total: float = 0
    authors: list[Work | None] = field(default_factory=list)
    facts: dict[Fact, None] = field(default_factory=dict)

    def exceeds(self, other: _Tally) -> bool:
        # Amounts may be random, so it takes more authors too.
        return abs(self.total) > abs(other.total) * MARGIN and len(self.authors) > len(other.authors)


def _tallies(ledger: Ledger) -> dict[Hashable, _Tally]:
    """Ids and times differ between runs, so there are three ways to know an effect again."""
    tallies: dict[Hashable, _Tally] = {}
    for work, change in ledger.deeds:
        name = work.name if work else None
        groups: dict[Hashable, Effects] = {("call", name, work.arguments): change} if work else {}
        for fact, count in change.items():
            groups["fact", fact] = Effects({fact: count})
            groups.setdefault(("shape", name, fact.shape), Effects())[fact] = count
        for key, part in groups.items():
            tally = tallies.setdefault(key, _Tally())
            tally.total += part.size if part is change else sum(part.values())
            tally.authors.append(work)
            tally.facts |= dict.fromkeys(part)
    return tallies


def are_comparable(ledger: Ledger, clean: Ledger) -> bool:
    """A crash may rightly change what is asked for, as when a steer comes too late to join, or a deadline passes."""
    if ledger.blurred or clean.blurred or (ledger.was_down and clean.had_a_deadline):
        return False
    turns, usual = (
        [end.turns for task in _roots(each) if task.kind == RUN_KIND and (end := run_end(task)) and not end.joined]
        for each in (ledger, clean)
    )
    same_work = len(turns) == len(usual) and len(_roots(ledger)) == len(_roots(clean))
    return same_work and (turns == usual or _was_told(ledger, clean))


def extra_inputs(ledger: Ledger, clean: Ledger) -> Iterator[Finding]:
    """What a host that was cut off has asked for twice, whether or not that shows in the effects."""
    given, usual = (Counter(task.kind for task in _roots(each)) for each in (ledger, clean))
    for kind in given - usual:
        # Other work may come of a schedule's ticks, or of the host's answer to a failure.
        if kind == SCHEDULE_KIND or not (usual[SCHEDULE_KIND] or _was_told(ledger, clean, TOOL_KIND)):
            what = {RUN_KIND: "submitted an input", SCHEDULE_KIND: "set a schedule"}.get(kind, f"spawned task {kind}")
            evidence = [("with no crash", [f"{usual[kind]} in all"]), ("with it", [f"{given[kind]} in all"])]
            yield Finding("extra-effect", f"the host {what} again after a crash", evidence, _RESUBMITTED)


def extra_effects(ledger: Ledger, clean: Ledger) -> Iterator[Finding]:
    """What also happens without a crash, and happened more often. What only a failure brings about is no fault."""
    usual, done, cleanly_done = _tallies(clean), ledger.change, clean.change
    for key, tally in _tallies(ledger).items():
        if key not in usual or not usual[key].total or not tally.exceeds(usual[key]):
            continue
        # Calls that overwrite one another's values may do so more often, and yet end as they did.
        if not any(abs(done.get(fact, 0)) > abs(cleanly_done.get(fact, 0)) for fact in tally.facts):
            continue
        work, evidence = tally.authors[-1], _compared(ledger, clean)
        if hook := clean.hook_behind(tally.facts):
            yield repeating_hook(hook, evidence)
        elif work is None:
            yield Finding("extra-effect", "code outside any tool or task repeated its effect", evidence, _STRAY)
        else:
            headline = f"{work.title} was called again, and so had its effect more often than with no crash"
            yield Finding("extra-effect", headline, evidence, _RETRIED, work)


def lost_effects(ledger: Ledger, clean: Ledger) -> Iterator[Finding]:
    """What happens without a crash, and didn't, though nothing failed that could account for it."""
    done, cleanly_done = ledger.change.by_shape(), clean.change.by_shape()
    has_fewer_facts = _count_of_texts(done) < _count_of_texts(cleanly_done)
    for shape, count in cleanly_done.items():
        if abs(done.get(shape, 0)) * MARGIN >= abs(count):
            continue
        authors, usual = _authors(ledger, shape), _authors(clean, shape)
        if not (len(authors) < len(usual) if shape.text is None else has_fewer_facts):
            continue
        evidence = _compared(ledger, clean)
        for work, twin in ledger.beside(clean):
            if twin in usual and twin and twin.arguments == work.arguments and _fell_short(work, twin, shape):
                headline = f"{work.title} ended well, and had not had its whole effect"
                yield Finding("lost-effect", headline, evidence, _MARKED, work)
        if not _was_told(ledger, clean):
            task = next((work for work in ledger.work if not work.replay and len(work.executions) > 1), None)
            lost = clean.hook_behind([shape]) or (usual[-1].title if usual and usual[-1] else "the application")
            headline = f"an effect of {lost} never happened, and nobody was told"
            yield Finding("lost-effect", headline, evidence, _SHIFTED if task else _SKIPPED, task)


def faults(ledger: Ledger, clean: Ledger, script_errors: list[Exception]) -> Iterator[Finding]:
    """A run or task that faults leaves the rest of the scenario untried."""
    for task in ledger.tasks:
        if task.outcome is not None and task.outcome.status == "faulted":
            work = ledger.by_task.get(task.id)
            yield _faulted(work.title if work else "a run", task.outcome.error or "-", _MEND, work)
    # A fallback or another attempt may have made up for them.
    if any(task.kind == RUN_KIND and (end := run_end(task)) and end.reason == "model_error" for task in ledger.tasks):
        for error in script_errors:
            if not isinstance(error, ScriptEnded):
                yield _faulted("the scripted model", describe(error), _MEND)
            elif ledger is clean:
                yield _faulted("the scripted model", str(error), "end the script with a reply that has no calls.")


def _faulted(title: str, error: str, help: str, work: Work | None = None) -> Finding:
    headline = f"{title} faulted, so what follows it went untried"
    return Finding("faulted-run", headline, [("error", error.splitlines())], [help], work)


def _fell_short(work: Work, twin: Work, shape: Fact) -> bool:
    less = abs(work.change.by_shape().get(shape, 0)) < abs(twin.change.by_shape()[shape])
    return less and work.completed and len(work.executions) > 1 and not any(each.asked for each in work.executions)


def _authors(ledger: Ledger, shape: Fact) -> list[Work | None]:
    return [work for work, change in ledger.deeds if shape in change.by_shape()]


def _count_of_texts(effects: Effects) -> float:
    return sum(abs(count) for fact, count in effects.items() if fact.text is not None)


def _roots(ledger: Ledger) -> list[Task]:
    return [task for task in ledger.tasks if task.owner is None and task.kind != COMPACTION_KIND]


def _was_told(ledger: Ledger, clean: Ledger, kind: str | None = None) -> bool:
    """Whether some work failed, or some of that kind, as it didn't with no crash."""

    def how(task: Task) -> Hashable:
        if task.kind != TOOL_KIND:
            return task.kind
        # A tool can give the code `interrupted` itself, but a call that a crash cut off has no duration.
        receipt = receipt_of(task)
        return receipt.name, receipt.code, receipt.duration_ms is None

    def failures(tasks: list[Task]) -> Counter[Hashable]:
        return Counter(
            how(task)
            for task in tasks
            if task.outcome and task.outcome.status != "completed" and kind in (None, task.kind)
        )

    return bool(failures(ledger.tasks) - failures(clean.tasks))


def _compared(ledger: Ledger, clean: Ledger) -> list[tuple[str, list[str]]]:
    return [("with no crash", clean.change.lines()), ("with it", ledger.change.lines())]
