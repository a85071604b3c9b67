"""When a schedule fires, wherever the clock goes: functions of its plan and its checkpoint, with no I/O."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim

from perdure.agent.records.schedules import Plan, Ticks

_STRETCHES = 16


def next_tick(plan: Plan, after: float) -> float | None:
    if plan.cron is None:
        return None
    ticks = (tick.timestamp() for tick in CronSim(plan.cron, datetime.fromtimestamp(after, ZoneInfo(plan.timezone))))
    # Within the second pass of an hour that DST repeats, cronsim still offers the ticks of the first.
    return next((tick for tick in ticks if tick > after), None)


def due(plan: Plan, ticks: Ticks) -> float | None:
    """The time of the next tick, or None if there will be none."""
    tick = next_tick(plan, ticks.after) if plan.at is None else plan.at.timestamp()
    for first, last in ticks.fired:
        if tick is not None and first <= tick <= last:
            tick = next_tick(plan, last)
    return tick


def is_ahead(ticks: Ticks, now: float) -> bool:
    """Whether the clock has gone back since this was stored."""
    return ticks.after > now + 1


def after_firing(plan: Plan, ticks: Ticks, tick: float, now: float) -> Ticks:
    """The checkpoint after a tick. Missed ticks fire as one, and neither the first nor the last fires again."""
    stretches: list[tuple[float, float]] = []
    latest = _last_tick(plan, tick, now)
    for first, last in sorted([*ticks.fired, (tick, tick), (latest, latest)]):
        if stretches and first <= (next_tick(plan, stretches[-1][1]) or stretches[-1][1]):
            stretches[-1] = stretches[-1][0], max(last, stretches[-1][1])
        else:
            stretches.append((first, last))
    # The oldest gaps are closed, which can only keep a time that has now passed from firing.
    while len(stretches) > _STRETCHES and stretches[1][0] <= now:
        stretches[:2] = [(stretches[0][0], stretches[1][1])]
    return Ticks(max(tick, now), tuple(stretches))


def _last_tick(plan: Plan, tick: float, now: float) -> float:
    """The last one from `tick` up to now."""
    if plan.cron is None:
        return tick
    start = datetime.fromtimestamp(now + 1, ZoneInfo(plan.timezone))
    earlier = (each.timestamp() for each in CronSim(plan.cron, start, reverse=True))
    return max(tick, next((each for each in earlier if each <= now), tick))
