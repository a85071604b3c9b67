"""Schedules: a background task that, at each tick, submits an input or starts another task.

A tick and the note that it has fired are one commit, and that note is all that a schedule stores.
"""

from __future__ import annotations

import asyncio
import logging
import math
from contextlib import suppress
from datetime import datetime
from typing import Any, get_args

from cronsim import CronSimError
from msgspec import Raw
from msgspec.structs import replace

from perdure.agent.definitions.handles import TaskHandle
from perdure.agent.inputs import submissions, ticks
from perdure.agent.inputs.spawning import spawn_for_host
from perdure.agent.records.runs import RunInput
from perdure.agent.records.schedules import SCHEDULE_KIND, Plan, Ticks, ticks_of
from perdure.agent.values.messages import is_blank
from perdure.agent.values.results import Content, blocks
from perdure.agent.values.schedules import OnBusy, zone_named
from perdure.core import kinds, states, values
from perdure.core.commit import Commit
from perdure.core.core import Core
from perdure.core.errors import CannotMigrate, InvalidValue, LimitExceeded
from perdure.core.job import Job
from perdure.core.transactions import Spawnable
from perdure.storage import spent_keys
from perdure.storage.records import NULL, Outcome, StoredConversation, Task, encode_record
from perdure.storage.upkeep import FROM_BACKUP

log = logging.getLogger("perdure")

_FIRST_LOOK_SECONDS = 1.0
_LAST_LOOK_SECONDS = 60.0

# A cron expression, or one moment.
When = str | datetime


def _timing(when: When, timezone: str, when_busy: OnBusy, now: float) -> Plan:
    if when_busy not in get_args(OnBusy):
        raise InvalidValue(f"A schedule's when_busy is 'follow_up' or 'skip', not {when_busy!r}.")
    zone = zone_named(timezone)
    if isinstance(when, datetime):
        return Plan(timezone, at=when if when.tzinfo else when.replace(tzinfo=zone))
    plan = Plan(timezone, cron=values.check_name("A cron expression", when), skips=when_busy == "skip")
    try:
        first = ticks.next_tick(plan, now)
    except CronSimError as error:
        raise InvalidValue(f"{when!r} is not a cron expression ({error}). Try one such as '0 9 * * MON'.") from None
    if first is None:
        raise InvalidValue(f"The cron expression {when!r} never ticks. Check its days and months.")
    return plan


def _input_plan(core: Core, when: When, content: Content, timezone: str, when_busy: OnBusy) -> Plan:
    parts = blocks(content, core.limits, "A scheduled input")
    if is_blank(parts):
        raise InvalidValue("A scheduled input can't be empty.")
    return replace(_timing(when, timezone, when_busy, core.clock.now()), content=parts)


async def _for_host(
    core: Core, plan: Plan, conversation: str | None, key: str | None, replacing: bool
) -> TaskHandle[None]:
    # Kept apart from the request ids of the conversation, and the keys of `spawn`.
    stored_key = None if key is None else f"{SCHEDULE_KIND}/{values.check_name('A key', key)}"
    if not replacing:
        id = await spawn_for_host(core, core.kinds[SCHEDULE_KIND], encode_record(plan), stored_key, True, conversation)
    elif stored_key is not None:
        id = await _replace(core, plan, conversation, stored_key)
    else:
        raise InvalidValue("replace=True changes the schedule that has the same key, so it needs a key.")
    return TaskHandle(core, id, None)


async def _replace(core: Core, plan: Plan, conversation: str | None, key: str) -> str:
    """A live schedule is changed in place. One that has ended keeps the key, so its successors have it as a label."""
    core.check_open()
    input = Raw(encode_record(plan))
    async with core.exclusive("spawn", conversation, key):
        target = None if conversation is None else await core.conversation(conversation)
        old = await _latest(core, conversation, key)
        moment = plan.at.timestamp() if plan.at else math.inf
        is_spent = False
        if old is not None and moment <= core.clock.now():
            is_spent = await _is_spent(core, old, key, moment)
            # Read again, since it may have fired or been aborted meanwhile.
            old = await core.task(old.id) or old
        is_live = old is not None and old.status != "terminal" and old.outcome is None and not old.marked
        has_fired = old is not None and old.outcome is not None and old.outcome.status == "completed"
        if old is not None and ((old.input == input and (is_live or has_fired)) or (is_spent and not is_live)):
            await core.flush(sync=True)
            return old.id
        if conversation is not None and not is_live:
            # Last, since a delete can come during any wait. A live schedule keeps it off.
            await core.conversation(conversation)
        with core.host_commit() as commit:
            checkpoint = NULL
            if old is not None and old.input != NULL:
                was, state = values.decode(old.input, Plan), ticks_of(old)
                if is_live and (was.cron, was.timezone, was.at) != (plan.cron, plan.timezone, plan.at):
                    state = _fire_missed(core, commit, old, target)
                if is_spent:
                    state = replace(state, fired=tuple(sorted([*state.fired, (moment, moment)])))
                # A tick that was missed is still owed if only what it does has changed.
                goes_on = is_live and (was.cron, was.timezone) == (plan.cron, plan.timezone)
                checkpoint = Raw(encode_record(state if goes_on else replace(state, after=core.clock.now())))
            if old is not None and is_live:
                task = replace(old, input=input, checkpoint=checkpoint)
                core.scheduler.rouse(commit, task)
            else:
                task = commit.create(
                    core.kinds[SCHEDULE_KIND],
                    bytes(input),
                    conversation=conversation,
                    tie="background",
                    key=None if old else key,
                    label=key if old else None,
                    checkpoint=checkpoint,
                )
        await commit.stored()
        return task.id


def _fire_missed(core: Core, commit: Commit, old: Task, conversation: StoredConversation | None) -> Ticks:
    """Fire the tick that a schedule owes before its times change. A replacement at the start comes ahead of its job."""
    # The replacement may be what mends a schedule that this application can't run.
    with suppress(CannotMigrate):
        core.kinds[SCHEDULE_KIND].check(old)
        due = ticks.due(values.decode(old.input, Plan), ticks_of(old))
        if due is not None and due <= core.clock.now() and old.stall != FROM_BACKUP:
            return _tick(core, commit, old, due, conversation)
    return ticks_of(old)


async def _is_spent(core: Core, old: Task, key: str, moment: float) -> bool:
    """Whether a moment that has passed is that of an ended schedule with this key, the last of which is `old`."""
    # By timestamp: in the hour that DST repeats, times of two zones are never equal.
    if old.input != NULL and (at := values.decode(old.input, Plan).at) and at.timestamp() == moment:
        # One that was aborted counts, as after a restore the original may have fired it. An erased one has version 0.
        return bool(old.marked) or old.version == 0
    body = await core.storage.document(spent_keys.pruned_scope(old.conversation), spent_keys.name_for(key))
    known = spent_keys.had_moment(body or b"", key, moment)
    # If nothing is left to compare with, it may be the one that fired.
    return old.input == NULL if known is None else known


async def _latest(core: Core, conversation: str | None, key: str) -> Task | None:
    task = await core.task_by_key(conversation, key)
    if task is None or task.kind == spent_keys.PRUNED or task.outcome is not None or task.marked:
        await core.catch_up()
        stored = await core.storage.tasks(conversation=conversation or "", kind=SCHEDULE_KIND)
        task = next((each for each in reversed(stored) if each.label == key), task)
    return task and (await core.task(task.id) or task)


async def of_inputs(
    core: Core,
    conversation: str,
    when: When,
    content: Content,
    timezone: str,
    key: str | None,
    when_busy: OnBusy,
    replacing: bool,
) -> TaskHandle[None]:
    return await _for_host(core, _input_plan(core, when, content, timezone, when_busy), conversation, key, replacing)


async def of_tasks(
    core: Core,
    when: When,
    task: Spawnable[Any],
    input: Any,
    timezone: str,
    key: str | None,
    when_busy: OnBusy,
    replacing: bool,
) -> TaskHandle[None]:
    kind, encoded = task._prepare(core, input)
    timing = _timing(when, timezone, when_busy, core.clock.now())
    plan = replace(timing, kind=kind.name, version=kind.version, input=Raw(encoded))
    return await _for_host(core, plan, None, key, replacing)


def plan_for_step(job: Job, when: When, content: Content, timezone: str, when_busy: OnBusy) -> bytes:
    """The input of a schedule that submits to the conversation of a tool or task."""
    if job.task.conversation is None:
        raise InvalidValue("This task has no conversation to submit to. Use harness.schedule() to start tasks instead.")
    return encode_record(_input_plan(job.core, when, content, timezone, when_busy))


def _tick(core: Core, commit: Commit, schedule: Task, due: float, conversation: StoredConversation | None) -> Ticks:
    """Fire a tick, or skip it. Returns the checkpoint that the same commit must store."""
    plan, state = values.decode(schedule.input, Plan), ticks_of(schedule)
    skips = plan.skips and state.started in core.tree.tasks
    started = state.started if skips else _fire(core, commit, schedule.id, plan, conversation)
    return replace(ticks.after_firing(plan, state, due, core.clock.now()), started=started if plan.skips else None)


def _fire(core: Core, commit: Commit, id: str, plan: Plan, conversation: StoredConversation | None) -> str | None:
    if plan.kind is not None:
        # The input may be older than the task's code. If it can't be migrated, the schedule stalls.
        planned = Task("", plan.kind, "pending", 0, plan.version, input=plan.input)
        current = kinds.upgraded(planned, core.kinds.get(plan.kind), (), core.limits)
        return commit.create(core.kinds[plan.kind], bytes(current.input), checkpoint=current.checkpoint).id
    if conversation is not None:
        try:
            input = RunInput(conversation.agent, plan.content, scheduled=True)
            # An only tick has no next one to make up for it, and can't pile up.
            return submissions.enqueue(core, commit, conversation, input, None, bounded=plan.at is None).id
        except LimitExceeded as error:
            log.warning("Schedule %s skips a tick. %s", id, error)
    return None


class ScheduleKind(kinds.Kind):
    """Schedules as a kind of task. What a tick starts belongs to the conversation or store, not the schedule."""

    name = SCHEDULE_KIND

    def __init__(self, core: Core) -> None:
        self._core = core
        self._waiting: dict[str, Ticks] = {}
        self._next_look: asyncio.TimerHandle | None = None
        core.stopped.add_done_callback(lambda _: self._next_look.cancel() if self._next_look else None)

    def check(self, task: Task) -> None:
        try:
            if (plan := values.decode(task.input, Plan)).cron is not None:
                zone_named(plan.timezone)
        except InvalidValue as error:
            # A system can lose a time zone, and a fault would end the schedule for good.
            raise CannotMigrate(f"its plan can't be used here. {error}".rstrip(".")) from None

    async def run(self, job: Job) -> Outcome:
        core = job.core
        while True:
            id = job.task.conversation
            conversation = None if id is None else await core.conversation(id)
            # Read afresh after each wait, since a schedule can be replaced.
            plan, state, now = values.decode(job.task.input, Plan), ticks_of(job.task), core.clock.now()
            due = ticks.due(plan, state)
            if due is None:
                return Outcome("completed")
            if due > now and not ticks.is_ahead(state, now):
                await job.sleep_until(due)
                continue
            with job.commit() as commit:
                job.admit()
                state = replace(state, after=now) if due > now else _tick(core, commit, job.task, due, conversation)
                job.save(commit, encode_record(state))
            await commit.stored()

    # No timer rings when the clock goes back, so it is looked at: at open, soon after a tick, and then now and again.

    def resumed(self, task: Task) -> Task:
        state = self._waiting.get(task.id)
        return states.requeue(task) if state and ticks.is_ahead(state, self._core.clock.now()) else task

    def stored(self, before: Task | None, task: Task) -> None:
        self._waiting.pop(task.id, None)
        if task.wait is not None:
            with suppress(InvalidValue):
                self._waiting[task.id] = ticks_of(task)
            self._look_within(_FIRST_LOOK_SECONDS)

    def _look_within(self, seconds: float) -> None:
        loop, planned = self._core.loop, self._next_look
        if not self._core.closing and (planned is None or planned.when() > loop.time() + seconds):
            if planned is not None:
                planned.cancel()
            self._next_look = loop.call_later(seconds, self._look, seconds)

    def _look(self, waited: float) -> None:
        core, now, self._next_look = self._core, self._core.clock.now(), None
        ahead = [id for id, state in self._waiting.items() if ticks.is_ahead(state, now) and id in core.tree.tasks]
        if ahead and core.scheduler.running:
            with core.commit() as commit:
                for id in ahead:
                    core.scheduler.rouse(commit, core.tree.tasks[id])
        if self._waiting:
            self._look_within(min(2 * waited, _LAST_LOOK_SECONDS))
