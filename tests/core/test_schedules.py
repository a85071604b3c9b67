"""Schedules: once a tick, across restarts and changes of the clocks."""

import sys
import zoneinfo
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from random import Random
from zoneinfo import ZoneInfo

import pytest
from core.rig import Tap, crash, echo, opened, status

from perdure import (
    Agent,
    App,
    Context,
    Document,
    InvalidValue,
    KeyConflict,
    Limits,
    StoreError,
    StoreFull,
    connect,
    task,
    tool,
)
from perdure.agent.inputs import schedules, ticks
from perdure.agent.records.schedules import Plan, Ticks
from perdure.models import ModelError
from perdure.testing import Scenario, ScriptedModel, VirtualClock, call, explore_crashes, reply
from perdure.testing.clock import START
from support import ask, calling

HOUR = 3600
HOURLY = "0 * * * *"


async def pass_hours(clock, hours, step=HOUR):
    for _ in range(hours * HOUR // step):
        await clock.settle()
        clock.advance(step)
    await clock.settle()


async def inputs(harness):
    return [message.text for message in await (await harness.conversation("main")).messages() if message.role == "user"]


async def test_schedule_submits_its_input_once_a_tick_across_restarts(store, clock):
    for hours in range(3):
        async with opened(store, agent=calling("ok"), clock=clock) as harness:
            await (await harness.conversation("main")).schedule(HOURLY, "news?", key="news")
            await clock.settle()
            assert await inputs(harness) == ["news?"] * hours
            await pass_hours(clock, 1, step=600)
            await crash(harness)


async def test_ticks_missed_while_down_fire_once(store, clock):
    async with opened(store, echo, clock=clock) as harness:
        await harness.schedule(HOURLY, echo, "tick")
    clock.advance(100.5 * HOUR)
    async with opened(store, echo, clock=clock) as harness:
        await clock.settle()
        assert [record.outcome.result for record in await harness.tasks(kind="echo")] == ["tick"]
        await pass_hours(clock, 1)
        assert len(await harness.tasks(kind="echo")) == 2


@pytest.mark.parametrize("commits", range(4))
async def test_tick_fires_once_whichever_commit_a_crash_follows(store, clock, commits):
    async with opened(store, echo, clock=clock) as harness:
        await harness.schedule(HOURLY, echo, "tick")
        await clock.settle()
        Tap(harness).crash_after = commits
        await pass_hours(clock, 1)
        with suppress(StoreError):
            await crash(harness)
    async with opened(store, echo, clock=clock) as harness:
        await clock.settle()
        assert [record.outcome.result for record in await harness.tasks(kind="echo")] == ["tick"]


@pytest.mark.parametrize(
    ("cron", "start", "hours", "ticks"),
    [
        # In Paris, 02:30 doesn't exist on 31 March 2030, and comes twice on 27 October.
        ("30 2 * * *", "03-30T00:00", 50, ["03-30 02:30 CET", "03-31 03:00 CEST", "04-01 02:30 CEST"]),
        ("30 2 * * *", "10-26T00:00", 50, ["10-26 02:30 CEST", "10-27 02:30 CEST", "10-28 02:30 CET"]),
        ("30 2 * * *", "10-27T01:00", 25, ["10-28 02:30 CET"]),
        ("30 * * * *", "10-27T00:00", 3, ["10-27 02:30 CEST", "10-27 02:30 CET", "10-27 03:30 CET"]),
    ],
)
async def test_schedule_keeps_local_time_when_the_clocks_change(store, cron, start, hours, ticks):
    clock = VirtualClock(datetime.fromisoformat(f"2030-{start}Z").timestamp(), autojump=False)
    async with opened(store, echo, clock=clock) as harness:
        await harness.schedule(cron, echo, "tick", timezone="Europe/Paris")
        await pass_hours(clock, hours, step=1800)
        times = [
            datetime.fromtimestamp(t.created_at, ZoneInfo("Europe/Paris")) for t in await harness.tasks(kind="echo")
        ]
    assert [f"{time:%m-%d %H:%M %Z}" for time in times] == ticks


async def test_schedule_stores_no_more_after_many_ticks(store, clock):
    async def size():
        storage = harness._core.storage
        return len(repr(await harness.task(handle.id))), await storage.documents(handle.id)

    async with opened(store, echo, clock=clock) as harness:
        handle = await harness.schedule(HOURLY, echo, "tick")
        await pass_hours(clock, 1)
        first = await size()
        await pass_hours(clock, 30)
        assert await size() == first


async def test_schedule_outlives_its_conversations_abort_and_ends_with_its_own(store, clock):
    async with opened(store, agent=calling("ok"), clock=clock) as harness:
        chat = await harness.conversation("main")
        handle = await chat.schedule(HOURLY, "news?")
        await chat.abort()
        await harness.idle()
        await pass_hours(clock, 1)
        await harness.abort(handle.id)
        await pass_hours(clock, 2)
        assert (await inputs(harness), await status(harness, handle.id)) == (["news?"], "aborted")


async def test_datetime_fires_once_and_a_naive_one_is_in_the_time_zone(store, clock):
    async with opened(store, echo, clock=clock) as harness:
        naive = datetime.fromtimestamp(clock.now(), UTC).replace(tzinfo=None) + timedelta(hours=11)
        handle = await harness.schedule(naive, echo, "tick", timezone="Asia/Tokyo")
        start = clock.now()
        await pass_hours(clock, 4)
        assert [record.created_at - start for record in await harness.tasks(kind="echo")] == [2 * HOUR]
        assert await handle.wait() is None


async def test_tool_that_reruns_finds_the_schedule_that_it_started(store, clock):
    passes = []

    @tool(replay="safe")
    async def remind(ctx: Context) -> None:
        """Remind."""
        passes.append((await ctx.schedule(HOURLY, "stretch")).id)
        if len(passes) == 1:
            await crash(harness)

    agent = calling(call("remind"), tools=[remind])
    async with opened(store, agent=agent, clock=clock) as harness:
        with pytest.raises(StoreError):
            await ask(harness)
    async with opened(store, agent=agent, clock=clock) as harness:
        await harness.idle()
        assert passes == [passes[0]] * 2
        await pass_hours(clock, 1)
        assert await inputs(harness) == ["go", "stretch"]


@pytest.mark.parametrize("way", ["listed", "noted", "toggled"])
async def test_rerun_does_not_take_its_own_schedule_for_the_one_that_it_replaces(store, clock, way):
    noted, passes = [], []

    @tool(replay="safe")
    async def move(ctx: Context) -> None:
        if way == "toggled" and ctx.schedules():
            await ctx.unschedule(ctx.schedules()[0].id)
            return
        for id in noted if way == "noted" else [each.id for each in ctx.schedules()]:
            await ctx.unschedule(id)
        noted[:] = [(await ctx.schedule(HOURLY, "new")).id]
        passes.append([each.text for each in ctx.schedules()])
        if len(passes) == 1:
            await crash(harness)

    agent = Agent(ScriptedModel([reply(call("move")), "Moved.", "News."]), tools=[move])
    async with opened(store, agent=agent, clock=clock) as harness:
        if way != "toggled":
            noted.append((await (await harness.conversation("main")).schedule(HOURLY, "old")).id)
        with pytest.raises(StoreError):
            await ask(harness)
    async with opened(store, agent=agent, clock=clock) as harness:
        await pass_hours(clock, 1)
        assert passes == [["new"]] * 2 and await inputs(harness) == ["go", "new"]


@pytest.mark.parametrize("skips", [False, True])
async def test_task_can_end_its_schedule_after_a_checkpoint_and_in_its_clean_up(store, clock, skips):
    async def end_all(ctx: Context, _: None) -> None:
        for each in ctx.schedules():
            await ctx.unschedule(each.id)

    @task("nag", checkpoint=bool, on_abort=end_all)
    async def nag(ctx: Context, _: None) -> None:
        if not ctx.checkpoint:
            await ctx.schedule(HOURLY, "nag")
            if skips:
                await ctx.save(True)
        await ctx.wait_signal("done")
        await end_all(ctx, None)

    @tool(replay="safe")
    async def start(ctx: Context) -> None:
        await ctx.spawn(nag, None, background=True)

    agent = calling(call("start"), tools=[start])
    async with opened(store, nag, agent=agent, clock=clock) as harness:
        await ask(harness)
        await clock.settle()
    async with opened(store, nag, agent=agent, clock=clock) as harness:
        (record,) = await harness.tasks(kind="nag")
        await (harness.signal(record.id, "done") if skips else harness.abort(record.id))
        await pass_hours(clock, 1)
        assert await inputs(harness) == ["go"]


@pytest.mark.parametrize("counts", [False, True])
async def test_task_that_replaces_its_schedule_on_each_lap_has_one_across_restarts(store, clock, counts):
    @task("renew")
    async def renew(ctx: Context, _: None) -> None:
        while True:
            for each in ctx.schedules():
                await ctx.unschedule(each.id)
            await ctx.schedule("0 0 1 6 *", "summer")
            await ctx.sleep(2 * HOUR)
            await ctx.save((ctx.checkpoint or 0) + 1 if counts else None, forget=True)

    @tool(replay="safe")
    async def start(ctx: Context) -> None:
        await ctx.spawn(renew, None, background=True)

    for _ in range(6):
        async with opened(store, renew, agent=calling(call("start"), tools=[start]), clock=clock) as harness:
            await (await harness.conversation("main")).submit("go", request_id="go")
            await pass_hours(clock, 1)
            assert len(await harness.tasks(kind="perdure.schedule", status="waiting")) == 1


def starting(definition):
    @tool(replay="safe")
    async def start(ctx: Context) -> None:
        await ctx.spawn(definition, None, background=True)

    return calling(call("start"), tools=[start])


@pytest.mark.parametrize("in_on_abort", [False, True])
async def test_unschedule_outlasts_a_busy_store(store, clock, in_on_abort):
    ended = []

    async def end(ctx, _):
        (schedule,) = ctx.schedules()
        await ctx.memo("all before this is stored", lambda: True)
        tap.error = StoreFull("full")
        await ctx.unschedule(schedule.id)
        ended.append(schedule.id)

    @task("nag", on_abort=end)
    async def nag(ctx: Context, _: None) -> None:
        await ctx.schedule(HOURLY, "nag")
        await ctx.wait_signal("done")
        await end(ctx, None)

    async with opened(store, nag, agent=starting(nag), clock=clock) as harness:
        await (await harness.conversation("main")).submit("go")
        await clock.settle()
        tap, (found,) = Tap(harness), await harness.tasks(kind="nag")
        await (harness.abort(found.id) if in_on_abort else harness.signal(found.id, "done"))
        for _ in range(20):
            await clock.settle()
            clock.advance(1)
        tap.error = None
        await pass_hours(clock, 1)
        assert [await status(harness, id) for id in ended] == ["aborted"]


@pytest.mark.parametrize("saves", [False, True])
async def test_rerun_ends_neither_its_own_schedule_nor_a_later_one_on_its_way_back(store, clock, saves):
    @task("brief", checkpoint=bool)
    async def brief(ctx: Context, _: None) -> None:
        saved = ctx.checkpoint
        for each in ctx.schedules():
            await ctx.unschedule(each.id)
        await ctx.schedule(HOURLY, "own")
        if saves and not saved:
            await ctx.save(True)
        await ctx.wait_signal("done")

    async with opened(store, brief, agent=starting(brief), clock=clock) as harness:
        await ask(harness)
        await clock.settle()
        await (await harness.conversation("main")).schedule(HOURLY, "later")
    async with opened(store, brief, agent=starting(brief), clock=clock) as harness:
        await harness.signal((await harness.tasks(kind="brief"))[0].id, "done")
        await pass_hours(clock, 1)
        assert sorted(await inputs(harness)) == ["go", "later", "own"]


@pytest.mark.parametrize("then", ["returns", "raises", "waits", "steps", "is aborted"])
@pytest.mark.parametrize("is_tool", [False, True])
async def test_rerun_that_skips_the_making_of_its_schedule_can_still_end_it(store, clock, is_tool, then):
    ids = []

    async def nag(ctx: Context, _: None = None) -> None:
        async def make() -> str:
            return (await ctx.schedule(HOURLY, "nag", key="nag")).id

        ids.append(ctx.task_id)
        id = await ctx.memo("id", make)
        await ctx.wait_signal("done")
        try:
            if then == "is aborted":
                await ctx.wait_signal("never")
        finally:
            await ctx.unschedule(id)
        if then == "raises":
            raise ValueError("no")
        if then == "steps":
            await ctx.memo("ended", lambda: True)
            await crash(harness)
        if then == "waits":
            await ctx.wait_signal("never")

    definition = task("nag")(nag)
    agent = calling(call("nag"), tools=[tool(nag, replay="safe")]) if is_tool else starting(definition)
    async with opened(store, definition, agent=agent, clock=clock) as harness:
        await (await harness.conversation("main")).submit("go")
        await clock.settle()
    async with opened(store, definition, agent=agent, clock=clock) as harness:
        with suppress(StoreError):
            await harness.signal(ids[0], "done")
        await clock.settle()
        if then == "is aborted":
            await harness.abort(ids[0])
            await clock.settle()
    async with opened(store, resume=False) as harness:
        (schedule,) = await harness.tasks(kind="perdure.schedule")
        assert schedule.aborting or schedule.outcome


async def test_task_with_checkpoints_keeps_and_ends_the_right_schedules_at_every_crash_point():
    @task("season", checkpoint=int)
    async def season(ctx: Context, _: None) -> None:
        async def make() -> str:
            return (await ctx.schedule("0 0 1 7 *", "for a while", key="while")).id

        for each in ctx.schedules():
            await ctx.unschedule(each.id)
        await ctx.schedule("0 0 1 6 *", "for good", key="good")
        id = await ctx.memo("id", make)
        for lap in range(ctx.checkpoint or 0, 2):
            await ctx.save(lap + 1)
        await ctx.unschedule(id)

    @tool(replay="safe")
    async def start(ctx: Context) -> None:
        await ctx.spawn(season, None)

    async def check(harness):
        live = [each for each in await harness.tasks(kind="perdure.schedule") if not (each.aborting or each.outcome)]
        assert [each.input["cron"] for each in live] == ["0 0 1 6 *"]

    app = App(calling(call("start"), tools=[start]), tasks=[season])
    await explore_crashes(lambda: Scenario(app, check=check), depth=1)


async def test_attempt_that_fails_on_its_way_back_to_its_schedule_leaves_it_to_the_next(store, clock):
    attempts = []

    @tool(replay="safe", retries=2)
    async def move(ctx: Context) -> None:
        for id in attempts:
            await ctx.unschedule(id)
        if len(attempts) == 1:
            attempts.append("t0")
            raise OSError("early")
        attempts.append((await ctx.schedule(HOURLY, "new")).id)
        if len(attempts) == 1:
            raise OSError("late")

    async with opened(store, agent=Agent(ScriptedModel([reply(call("move")), "", ""]), tools=[move]), clock=clock) as h:
        await (await h.conversation("main")).submit("go")
        await pass_hours(clock, 1, step=600)
        assert len(attempts) == 3 and await status(h, attempts[0]) == "waiting"


async def test_task_that_stalls_on_its_way_back_to_its_schedule_keeps_it(store, clock):
    latest = Document("latest", list[str], scope="store")

    def release(version):
        settings = Document("settings", list[str], scope="store", version=version)

        @task("move")
        async def move(ctx: Context, _: None) -> None:
            for id in await ctx.document(latest):
                await ctx.unschedule(id)
            await ctx.document(settings)
            made = await ctx.schedule(HOURLY, "new")

            async def keep(tx):
                (await tx.document(latest))[:] = [made.id]
                (await tx.document(settings)).append("hourly")

            await ctx.transaction(keep)
            await ctx.sleep(60)

        return opened(store, move, agent=starting(move), clock=clock)

    async with release(1) as harness:
        await ask(harness)
        await clock.settle()
        (record,) = await harness.tasks(kind="move")
    async with release(2) as harness:
        clock.advance(60)
        await clock.settle()
        assert await status(harness, record.id) == "stalled"
    async with release(1) as harness:
        await pass_hours(clock, 1)
        assert await status(harness, record.id) == "completed" and await inputs(harness) == ["go", "new"]


async def test_another_conversations_schedule_is_not_said_to_be_ended(store, clock):
    @tool(replay="safe")
    async def stop(ctx: Context) -> None:
        await ctx.unschedule(handle.id)

    async with opened(store, agent=calling(call("stop"), tools=[stop]), clock=clock) as harness:
        handle = await (await harness.conversation("main")).schedule(HOURLY, "news?")
        assert "NotFound" in (await ask(harness, "go", "other")).tool_calls[0].error
        assert await status(harness, handle.id) == "waiting"
        await harness.abort(handle.id)
        assert (await ask(harness, "go", "third")).tool_calls[0].error is None


async def test_scheduled_input_is_migrated_and_the_schedule_stalls_while_it_cannot_be(store, clock):
    @task("echo", version=2, migrations={1: lambda text, checkpoint: ([text], checkpoint)})
    async def newer(ctx: Context, texts: list[str]) -> list[str]:
        return texts

    async with opened(store, echo, clock=clock) as harness:
        handle = await harness.schedule(HOURLY, echo, "tick")
    async with opened(store, clock=clock) as harness:
        await pass_hours(clock, 2)
        assert "no task of kind 'echo'" in (await harness.task(handle.id)).reason
    async with opened(store, newer, clock=clock) as harness:
        await clock.settle()
        assert [record.outcome.result for record in await harness.tasks(kind="echo")] == [["tick"]]


async def test_schedule_stalls_while_the_system_lacks_its_time_zone(store, clock):
    async with opened(store, echo, clock=clock) as harness:
        handle = await harness.schedule(HOURLY, echo, "tick", timezone="Europe/Paris")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tzdata", None)
        patch.setattr(zoneinfo._tzpath, "TZPATH", ())
        ZoneInfo.clear_cache(only_keys=["Europe/Paris"])
        async with opened(store, echo, clock=clock) as harness:
            await pass_hours(clock, 2)
            record = await harness.task(handle.id)
            assert record.status == "stalled" and "no time zone 'Europe/Paris'" in record.reason
    async with opened(store, echo, clock=clock) as harness:
        await pass_hours(clock, 1)
        assert len(await harness.tasks(kind="echo")) == 2


async def test_stalled_schedule_goes_on_once_it_is_replaced(store, clock):
    @task("renamed")
    async def renamed(ctx: Context, text: str) -> None: ...

    async with opened(store, echo, clock=clock) as harness:
        await harness.schedule(HOURLY, echo, "tick", key="k", replace=True)
    async with opened(store, renamed, clock=clock) as harness:
        await pass_hours(clock, 1)
        await harness.schedule(HOURLY, renamed, "tick", key="k", replace=True)
        await pass_hours(clock, 1)
        assert len(await harness.tasks(kind="renamed")) == 2


async def test_tick_that_finds_the_queue_full_is_skipped_and_the_schedule_goes_on(store, clock, caplog):
    @tool(approval=True)
    async def send() -> None:
        """Send."""

    agent = calling(call("send"), tools=[send])
    async with opened(store, agent=agent, clock=clock, limits=Limits(queued_inputs=1)) as harness:
        handle = await (await harness.conversation("main")).schedule(HOURLY, "news?")
        await pass_hours(clock, 4)
        assert (len(await harness.tasks(kind="perdure.run")), await status(harness, handle.id)) == (2, "waiting")
    assert caplog.text.count("skips a tick") == 2


async def test_the_only_tick_of_a_schedule_joins_a_full_queue(store, clock):
    @tool(approval=True)
    async def send() -> None:
        """Send."""

    agent = calling(call("send"), tools=[send])
    async with opened(store, agent=agent, clock=clock, limits=Limits(queued_inputs=0)) as harness:
        (approval,) = (await ask(harness, "go")).approvals
        await (await harness.conversation("main")).schedule(datetime.fromtimestamp(START + HOUR, UTC), "tea")
        await pass_hours(clock, 2)
        await harness.approve(approval.task_id)
        await harness.idle()
        assert await inputs(harness) == ["go", "tea"]


@pytest.mark.parametrize(
    ("when", "text", "timezone", "error"),
    [
        ("daily", "x", "UTC", "not a cron expression"),
        ("61 * * * *", "x", "UTC", "Bad minute"),
        ("0 0 */100 2 MON#5", "x", "UTC", "never ticks"),
        (60, "x", "UTC", "must be a string"),
        (HOURLY, "x", "Mars/Olympus", "no time zone"),
        (HOURLY, "x", "Europe", "no time zone"),
        (HOURLY, "x", "", "no time zone"),
        (HOURLY, " ", "UTC", "can't be empty"),
    ],
)
async def test_bad_schedule_is_refused_and_stores_nothing(store, when, text, timezone, error):
    async with opened(store, agent=calling("ok")) as harness:
        with pytest.raises(InvalidValue, match=error):
            await (await harness.conversation("main")).schedule(when, text, timezone=timezone)
        assert await harness.tasks() == []


async def test_schedules_key_refuses_another_plan_and_is_no_request_id(store, clock):
    async with opened(store, agent=calling("ok"), clock=clock) as harness:
        chat = await harness.conversation("main")
        await chat.schedule(HOURLY, "news?", key="news")
        with pytest.raises(KeyConflict):
            await chat.schedule("0 9 * * *", "news?", key="news")
        assert (await (await chat.submit("go", request_id="news")).wait()).text == "ok"


async def echoes(harness):
    return [record.outcome.result for record in await harness.tasks(kind="echo")]


async def test_skip_keeps_one_tick_behind_an_approval_also_across_a_restart(store, clock):
    @tool(approval=True)
    async def send() -> None:
        """Send."""

    agent = calling(call("send"), tools=[send])
    for _ in range(2):
        async with opened(store, agent=agent, clock=clock) as harness:
            chat = await harness.conversation("main")
            await chat.submit("go", request_id="go")
            await chat.schedule(HOURLY, "news?", key="news", when_busy="skip")
            await pass_hours(clock, 3)
    async with opened(store, agent=agent, clock=clock) as harness:
        await harness.approve((await harness.approvals())[0].task_id, remember="store")
        await harness.idle()
        assert await inputs(harness) == ["go", "news?"]
        await pass_hours(clock, 1)
        assert await inputs(harness) == ["go", "news?", "news?"]


@pytest.mark.parametrize("restart", [False, True])
async def test_replace_changes_a_schedule_in_place_and_repeats_no_tick(store, clock, restart):
    async with opened(store, echo, clock=clock) as harness:
        first = await harness.schedule("0 1,20 * * *", echo, "old", key="k", replace=True)
        await pass_hours(clock, 2)
        if not restart:
            await harness.schedule(HOURLY, echo, "new", key="k", replace=True)
            await pass_hours(clock, 1)
    async with opened(store, echo, clock=clock) as harness:
        second = await harness.schedule(HOURLY, echo, "new", key="k", replace=True)
        await pass_hours(clock, 1 + restart)
        assert (second.id, await echoes(harness)) == (first.id, ["old", "new", "new"])


async def test_replace_holds_though_it_comes_as_the_schedule_falls_asleep_and_a_crash_follows(store, clock):
    async with opened(store, echo, clock=clock) as harness:
        await harness.schedule("0 0 1 6 *", echo, "old", key="k", replace=True)
        Tap(harness).crash_after = 1
        await harness.schedule(HOURLY, echo, "new", key="k", replace=True)
        await harness._core.stopped
    async with opened(store, echo, clock=clock) as harness:
        await pass_hours(clock, 1)
        assert await echoes(harness) == ["new"]


async def test_replace_of_only_the_input_keeps_a_missed_tick(store, clock):
    for text in ("old", "new"):
        async with opened(store, echo, clock=clock, resume=False) as harness:
            await harness.schedule(HOURLY, echo, text, key="k", replace=True)
            await harness.resume()
            await clock.settle()
            seen = await echoes(harness)
        clock.advance(5 * HOUR)
    assert seen == ["new"]


def moment(hours):
    return datetime.fromtimestamp(START + hours * HOUR, UTC)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("old", [moment(1), "0 1 * * *"])
@pytest.mark.parametrize("new", [moment(6), "0 6 * * *"])
async def test_replace_of_the_times_first_fires_a_missed_tick_of_the_old_plan(store, clock, old, new, resume):
    for when, text in [(old, "old"), (new, "new"), (new, "new"), (new, "new")]:
        async with opened(store, echo, agent=calling("ok"), clock=clock, resume=resume) as harness:
            await harness.schedule(when, echo, text, key="k", replace=True)
            await (await harness.conversation("main")).schedule(when, text, key="k", replace=True)
            await harness.resume()
            await clock.settle()
            await harness.idle()
            seen = await echoes(harness), await inputs(harness)
        clock.advance(2 * HOUR)
    assert seen == (["old", "new"], ["old", "new"])


async def test_a_missed_tick_of_a_replaced_plan_fires_once_at_every_crash_point():
    async def plan(harness):
        await harness.schedule("0 0 1 6 *", echo, "old", key="k", replace=True)

    async def replan(harness):
        (schedule,) = await harness.tasks(kind="perdure.schedule")
        clock = harness._core.clock
        clock.advance(max(0, schedule.created_at + 365 * 24 * HOUR - clock.now()))
        await harness.schedule("0 0 1 7 *", echo, "new", key="k", replace=True)

    async def check(harness):
        assert (await echoes(harness)).count("old") == 1

    await explore_crashes(lambda: Scenario(App(tasks=[echo]), [plan, replan], check=check), depth=1)


async def test_replace_drops_a_missed_tick_whose_task_the_application_no_longer_has(store, clock):
    @task("gone")
    async def gone(ctx: Context, text: str) -> None: ...

    for kind, when in [(gone, moment(1)), (echo, moment(3))]:
        async with opened(store, kind, clock=clock, resume=False) as harness:
            await harness.schedule(when, kind, "tick", key="k", replace=True)
            kinds = [record.kind for record in await harness.tasks()]
        clock.advance(2 * HOUR)
    assert kinds == ["perdure.schedule"]


async def test_replace_fires_no_missed_tick_of_a_held_schedule(store, clock, tmp_path):
    async with opened(store, echo, clock=clock) as harness:
        await harness.schedule(moment(1), echo, "old", key="k", replace=True)
        await connect(harness).backup(tmp_path / "backup.db")
    clock.advance(2 * HOUR)
    async with opened(tmp_path / "backup.db", echo, clock=clock) as harness:
        await harness.schedule(moment(3), echo, "new", key="k", replace=True)
        assert await harness.tasks(kind="echo") == []


async def test_replace_brings_back_an_aborted_schedule_once(store, clock):
    async with opened(store, echo, clock=clock) as harness:
        for hours in (1, 2, 3):
            handles = [await harness.schedule(HOURLY, echo, "tick", key="k", replace=True) for _ in range(2)]
            await pass_hours(clock, 1)
            assert handles[0].id == handles[1].id and len(await echoes(harness)) == hours
            await harness.abort(handles[0].id)
            if hours == 1:
                await pass_hours(clock, 3)


async def test_replace_doesnt_fire_a_datetime_again(store, clock):
    soon = datetime.fromtimestamp(clock.now() + HOUR, UTC)
    async with opened(store, echo, clock=clock) as harness:
        for when, text in [(soon, "a"), (soon, "a"), (soon, "b"), (soon, "b"), (soon + timedelta(hours=4), "c")]:
            await harness.schedule(when, echo, text, key="k", replace=True)
            await pass_hours(clock, 1)
        assert (await echoes(harness), len(await harness.tasks(kind="perdure.schedule"))) == (["a", "c"], 3)


@pytest.mark.parametrize(("options", "error"), [({"replace": True}, "needs a key"), ({"when_busy": "steer"}, "'skip'")])
async def test_bad_options_of_a_schedule_are_refused(store, options, error):
    async with opened(store, echo) as harness:
        with pytest.raises(InvalidValue, match=error):
            await harness.schedule(HOURLY, echo, "tick", **options)


async def hours_of_ticks(harness):
    return [(record.created_at - START) / HOUR for record in await harness.tasks(kind="echo")]


@pytest.mark.parametrize("restart", [False, True])
async def test_schedule_follows_the_clock_back_from_a_year_ahead(store, clock, restart, monkeypatch):
    monkeypatch.setattr(schedules, "_FIRST_LOOK_SECONDS", 100 if restart else 0.001)
    async with AsyncExitStack() as stack:
        harness = await stack.enter_async_context(opened(store, echo, clock=clock))
        handle = await harness.schedule(HOURLY, echo, "tick")
        await pass_hours(clock, 8760, step=8760 * HOUR)
        clock._move_to(START + 2)
        if restart:
            await stack.aclose()
            harness = await stack.enter_async_context(opened(store, echo, clock=clock))
            await clock.settle()
        else:
            await harness._core.scheduler.next_change(handle.id)
        await pass_hours(clock, 3)
        # The tick of the first hour is the one that fired during the jump.
        assert [round(hour) for hour in await hours_of_ticks(harness)] == [8760, 2, 3]


async def test_ticks_that_fired_dont_fire_again_when_the_clock_is_set_back(store, clock):
    async with opened(store, echo, clock=clock) as harness:
        await harness.schedule(HOURLY, echo, "tick")
        await pass_hours(clock, 3)
    clock._move_to(START)
    async with opened(store, echo, clock=clock) as harness:
        await pass_hours(clock, 4)
        assert await hours_of_ticks(harness) == [1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(20))
def test_wherever_the_clock_goes_no_tick_fires_twice_and_little_is_kept(seed):
    chance, plan, state, now, fired = Random(seed), Plan("UTC", HOURLY), Ticks(START), START, []
    for _ in range(150):
        now += chance.choice([0.5, 1, 1, 3, 50, -2, -40]) * HOUR
        if ticks.is_ahead(state, now):
            state = Ticks(now, state.fired)
        if (due := ticks.due(plan, state)) <= now:
            fired.append(due)
            state = ticks.after_firing(plan, state, due, now)
    assert len(fired) == len(set(fired)) > 10 and len(state.fired) < 40


async def test_scheduled_input_outlasts_an_outage_that_a_typed_one_doesnt(store):
    clock = VirtualClock()
    back_at = clock.now() + HOUR + 600

    def answer(request):
        if clock.now() < back_at:
            raise ModelError("Can't connect.", retryable=True)
        return "The bread!"

    async with opened(store, agent=Agent(ScriptedModel(answer)), clock=clock) as harness:
        assert (await ask(harness)).reason == "model_error"
        chat = await harness.conversation("main")
        await (await chat.schedule(datetime.fromtimestamp(START + HOUR, UTC), "bread?")).wait()
        await harness.idle()
        assert (await chat.messages())[-1].text == "The bread!"


@pytest.mark.parametrize("forget", [False, True])
async def test_rerun_keeps_its_own_schedule_though_its_checkpoints_set_comes_in_another_order(store, clock, forget):
    # These two collide, so their order differs as that of strings does from one process to the next.
    seen = [0, 8]

    @task("brief", checkpoint=set[int])
    async def brief(ctx: Context, _: None) -> None:
        await ctx.save(set(seen), forget=forget)
        for each in ctx.schedules():
            await ctx.unschedule(each.id)
            await ctx.memo(f"ended-{each.id}", ctx.now)
        await ctx.schedule(HOURLY, "own")
        await ctx.wait_signal("done")
        await ctx.wait_signal("never")

    async with opened(store, brief, agent=starting(brief), clock=clock) as harness:
        await ask(harness)
        await clock.settle()
    seen.reverse()
    async with opened(store, brief, agent=starting(brief), clock=clock) as harness:
        await harness.signal((await harness.tasks(kind="brief"))[0].id, "done")
        await clock.settle()
        assert len(await harness.tasks(kind="perdure.schedule", status="waiting")) == 1


async def test_a_passed_moment_among_the_ticks_that_its_key_has_fired_counts_as_fired(store, clock):
    async with opened(store, echo, clock=clock) as harness:
        await harness.schedule(HOURLY, echo, "tick", key="k", replace=True)
        await pass_hours(clock, 3)
        for text, hours in (("among", 1.5), ("before", -1)):
            await (await harness.schedule(moment(hours), echo, text, key="k", replace=True)).wait()
        await harness.idle()
        assert [record.outcome.result for record in await harness.tasks(kind="echo")] == [*["tick"] * 3, "before"]
