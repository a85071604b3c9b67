"""What a task that restarts from its top gets back."""

import asyncio
import threading
from contextlib import suppress

import pytest
from core.rig import Tap, crash, echo, forever, listener, notes, noting, opened, status, turns
from msgspec import Struct

from perdure import App, Context, Harness, InvalidValue, StoreError, TaskFailed, task, tool
from perdure.testing import VirtualClock


class Place(Struct):
    page: int


async def test_rerun_gets_back_what_each_step_stored(store, clock):
    passes, work, done = [], [], asyncio.Queue()

    def count(name):
        work.append(name)
        return len(work)

    @tool
    async def effect() -> int:
        """Have an effect."""
        return count("call")

    @task("every step", checkpoint=Place)
    async def every_step(ctx: Context, _: None) -> None:
        checkpoint = ctx.checkpoint
        await ctx.save(Place(2))
        await ctx.sleep(60)
        passes.append(
            [
                checkpoint,
                await ctx.memo("m", lambda: Place(count("memo")), type=Place),
                await ctx.transaction(lambda tx: count("transaction")),
                (await ctx.spawn(echo, "child")).id,
                (await ctx.call(effect)).value,
                await ctx.wait_signal("s", Place),
            ]
        )
        done.put_nowait(None)
        await forever()

    app = App(tasks=[every_step, echo], tools=[effect])
    for _ in range(2):
        async with Harness.open(store, app, clock=clock) as harness:
            handle = await harness.spawn(every_step, None, key="k")
            await harness.signal(handle.id, "s", {"page": 9})
            if not passes:
                await clock.settle()
                clock.advance(60)
            await done.get()
            await crash(harness)
    assert passes == [[first, Place(1), 2, "t2", 3, Place(9)] for first in (None, Place(2))]
    assert work == ["memo", "transaction", "call"]


@pytest.mark.parametrize("commits", range(1, 6))
async def test_transactions_apply_exactly_once_whichever_commit_a_crash_follows(store, commits):
    @task("writer")
    async def writer(ctx: Context, _: None) -> None:
        await ctx.transaction(noting("a"))
        await ctx.transaction(noting("b"), key="named")
        await ctx.transaction(lambda tx: tx.spawn(echo, "c"))
        await ctx.transaction(noting("d"))

    async with opened(store, writer, echo) as harness:
        Tap(harness).crash_after = commits
        with pytest.raises(StoreError):
            await (await harness.spawn(writer, None)).wait()
    async with opened(store, writer, echo) as harness:
        await harness.idle()
        assert await notes(harness) == ["a", "b", "d"]
        assert [record.outcome.result for record in await harness.tasks()] == [None, "c"]


async def test_key_used_twice_at_once_gives_one_step(store):
    @task("racer")
    async def racer(ctx: Context, _: None) -> list:
        both = asyncio.Barrier(2)

        async def value(number):
            await both.wait()
            return number

        memos = await asyncio.gather(*(ctx.memo("m", lambda n=n: value(n)) for n in (1, 2)))
        children = await asyncio.gather(*(ctx.spawn(echo, "x", key="s") for _ in range(2)))
        await asyncio.gather(*(ctx.transaction(noting("once"), key="t") for _ in range(2)))
        return [len(set(memos)), len({child.id for child in children})]

    async with opened(store, racer, echo) as harness:
        assert await (await harness.spawn(racer, None)).wait() == [1, 1]
        assert await notes(harness) == ["once"]


async def test_memo_runs_again_if_a_crash_came_before_its_value_was_stored(store):
    values = iter(["lost", "stored"])

    @task("rememberer")
    async def rememberer(ctx: Context, _: None) -> str:
        return await ctx.memo("m", lambda: next(values))

    async with opened(store, rememberer) as harness:
        Tap(harness).crash_after = 1
        with pytest.raises(StoreError):
            await (await harness.spawn(rememberer, None, key="k")).wait()
    async with opened(store, rememberer) as harness:
        assert await (await harness.spawn(rememberer, None, key="k")).wait() == "stored"


@pytest.mark.parametrize("commits", range(1, 11))
async def test_rerun_that_skips_a_memos_function_counts_the_keyless_steps_in_it(store, commits):
    paid = []

    @tool(replay="safe")
    async def price() -> int:
        """Look the price up."""
        return 5

    @tool(replay="idempotent")
    async def pay(ctx: Context, amount: int) -> None:
        """Pay."""
        paid.append((ctx.idempotency_key, amount))

    @task("buyer")
    async def buyer(ctx: Context, _: None) -> None:
        async def quote() -> int:
            await ctx.transaction(noting("quoted"))
            return (await ctx.call(price)).value

        amount = await ctx.memo("total", lambda: ctx.memo("quote", quote))
        await ctx.transaction(noting("ordered"))
        await ctx.memo("quote", quote)
        await ctx.call(pay, {"amount": amount})
        await ctx.transaction(noting("paid"))

    app = App(tasks=[buyer], tools=[price, pay])
    async with Harness.open(store, app) as harness:
        Tap(harness).crash_after = commits
        with pytest.raises(StoreError):
            await (await harness.spawn(buyer, None, key="k")).wait()
    async with Harness.open(store, app) as harness:
        await (await harness.spawn(buyer, None, key="k")).wait()
        assert await notes(harness) == ["quoted", "ordered", "paid"] and len(set(paid)) == 1


async def test_on_abort_has_a_timeout_of_its_own_for_a_signal_that_its_task_awaited(store, clock):
    async def last_look(ctx: Context, _: None) -> None:
        with suppress(TimeoutError):
            await ctx.wait_signal("paid", timeout=1)

    @task("order", on_abort=last_look)
    async def order(ctx: Context, _: None) -> None:
        await ctx.wait_signal("paid", timeout=86_400)

    clock.autojump = False
    async with opened(store, order, clock=clock) as harness:
        handle = await harness.spawn(order, None)
        await clock.settle()
        await harness.abort(handle.id)
        await clock.settle()
        clock.advance(1)
        await clock.settle()
        assert await status(harness, handle.id) == "aborted"


async def test_memo_on_another_asyncio_task_shifts_no_position(store):
    passes = []

    @task("writer")
    async def writer(ctx: Context, _: None) -> None:
        written = asyncio.Event()
        aside = asyncio.create_task(ctx.memo("m", written.wait))
        await asyncio.sleep(0)
        await ctx.transaction(noting("a"))
        written.set()
        await aside
        passes.append(None)
        if len(passes) == 1:
            await crash(harness)

    async with opened(store, writer) as harness:
        with pytest.raises(StoreError):
            await (await harness.spawn(writer, None)).wait()
    async with opened(store, writer) as harness:
        await harness.idle()
        assert await notes(harness) == ["a"] and len(passes) == 2


@pytest.mark.parametrize("way", ["plain", "aside", "retried"])
async def test_signal_that_a_memos_function_received_is_forgotten_by_a_rerun_too(store, way):
    passes = []

    async def fail(ctx: Context) -> None:
        await ctx.wait_signal("order")
        raise ConnectionError

    @task("till", checkpoint=bool)
    async def till(ctx: Context, _: None) -> None:
        while True:
            if way == "retried":
                with suppress(ConnectionError):
                    await ctx.memo("order", lambda: fail(ctx))
            taking = ctx.memo("order", lambda: ctx.wait_signal("order"))
            await ctx.transaction(noting(await (asyncio.create_task(taking) if way == "aside" else taking)))
            passes.append(None)
            if len(passes) == 1:
                await crash(harness)
            await ctx.save(True, forget=True)

    async with opened(store, till) as harness:
        handle = await harness.spawn(till, None)
        with pytest.raises(StoreError):
            await harness.signal(handle.id, "order", "jam")
            await handle.wait()
    async with opened(store, till) as harness:
        await harness.idle()
        assert await notes(harness) == ["jam"]
        assert await harness.signal(handle.id, "order", "tea") == "delivered"
        await harness.idle()
        assert await notes(harness) == ["jam", "tea"]


async def misuse(ctx, how):
    if how == "other input":
        await ctx.spawn(echo, "one", key="k")
        await ctx.spawn(echo, "two", key="k")
    elif how == "no key":

        async def aside():
            await ctx.sleep(0)

        await asyncio.create_task(aside())
    elif how == "endless":
        await ctx.sleep(float("inf"))
    else:
        await ctx.sleep(0, key=how)


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("other input", "KeyConflict"),
        ("no key", "KeyRequired.*Give it a key"),
        ("endless", "finite number"),
        ("1", "positive integers"),
        ("a/b", "'/' joins keys"),
        ("", "A key must be"),
    ],
)
async def test_misused_step_says_what_is_wrong(store, how, error):
    misuser = task("misuser")(misuse)
    async with opened(store, misuser, echo) as harness:
        with pytest.raises(TaskFailed, match=error):
            await (await harness.spawn(misuser, how)).wait()


def sleeping(log):
    @task("sleeper")
    async def sleeper(ctx: Context, seconds: float) -> None:
        log.append("top")
        await ctx.sleep(seconds)
        log.append("woke")

    return sleeper


async def test_sleep_keeps_its_first_deadline_across_restarts(store, clock):
    @task("sleeper")
    async def sleeper(ctx: Context, _: None) -> None:
        # The concurrent wait makes each opening run this again.
        await asyncio.gather(ctx.sleep(100))

    deadline = clock.now() + 100
    for _ in range(4):
        async with opened(store, sleeper, clock=clock) as harness:
            handle = await harness.spawn(sleeper, None, key="k")
            await clock.settle()
            assert (await harness.task(handle.id)).wakes_at == deadline
            await crash(harness)
        clock.advance(25)
    async with opened(store, sleeper, clock=clock) as harness:
        await harness.idle()
        assert await status(harness, handle.id) == "completed"


async def test_tasks_found_waiting_cost_no_code_thread_or_timer_each_until_they_are_due(store, clock):
    log = []
    sleeper = sleeping(log)
    async with opened(store, sleeper, clock=clock) as harness:
        await asyncio.gather(*(harness.spawn(sleeper, 1000 + number) for number in range(200)))
        await clock.settle()
    log.clear()
    clock = VirtualClock(clock.now(), autojump=False)
    async with opened(store, sleeper, clock=clock, resume=False) as harness:
        before = len(asyncio.all_tasks()), threading.active_count()
        tap = Tap(harness)
        await harness.resume()
        clock.advance(999)
        await clock.settle()
        assert (log, tap.batches, len(clock._timers)) == ([], [], 1)
        assert len(asyncio.all_tasks()) <= before[0] and threading.active_count() <= before[1]
        clock.advance(2)
        await clock.settle()
        assert sorted(log) == ["top", "top", "woke", "woke"]


async def test_owner_found_waiting_wakes_when_its_child_ends(store):
    tops = []

    @task("owner")
    async def owner(ctx: Context, _: None) -> int:
        tops.append(None)
        return await (await ctx.spawn(listener, "n")).wait()

    async with opened(store, owner, listener) as harness:
        await harness.spawn(owner, None)
        await harness.idle()
        await crash(harness)
    async with opened(store, owner, listener) as harness:
        await harness.idle()
        first, child = await harness.tasks()
        assert len(tops) == 1
        await harness.signal(child.id, "n", 5)
        await harness.idle()
        assert (await harness.task(first.id)).outcome.result == 5


async def test_idle_returns_once_a_task_is_left_waiting_only_for_a_signal(store):
    @task("both")
    async def both(ctx: Context, _: None) -> None:
        await asyncio.gather(ctx.sleep(60), ctx.wait_signal("n"))

    async with opened(store, both, clock=VirtualClock()) as harness:
        handle = await harness.spawn(both, None)
        await harness.idle()
        record = await harness.task(handle.id)
        assert (record.status, record.wakes_at) == ("waiting", None)


async def test_steps_are_retired_when_their_task_ends(store, clock):
    sleeper = sleeping([])
    async with opened(store, sleeper, clock=clock) as harness:
        handle = await harness.spawn(sleeper, 1)
        await clock.settle()
        assert await harness._core.storage.documents(handle.id)
        clock.advance(1)
        await handle.wait()
        assert not await harness._core.storage.documents(handle.id)


def test_task_that_is_defined_wrongly_says_how():
    with pytest.raises(TypeError, match="needs a kind"):
        task(misuse)
    with pytest.raises(TypeError, match="async def"):
        task("plain")(lambda ctx, input: None)
    with pytest.raises(ValueError, match="harness's own"):
        task("perdure.run")
    with pytest.raises(InvalidValue):
        task("")


async def test_wait_that_lost_a_race_and_was_cancelled_does_not_hold_up_forgetting(store, clock):
    @task("watch", checkpoint=int)
    async def watch(ctx: Context, _: None) -> int:
        for lap in range(ctx.checkpoint or 0, 9):
            stop = asyncio.ensure_future(ctx.wait_signal("stop"))
            await asyncio.wait([stop, asyncio.ensure_future(ctx.sleep(60, key="pause"))], return_when="FIRST_COMPLETED")
            if not stop.cancel():
                return lap
            await ctx.save(lap + 1, forget=True)
        return -1

    async with opened(store, watch, clock=clock) as harness:
        handle = await harness.spawn(watch, None)
        for _ in range(2):
            await clock.settle()
            clock.advance(60)
        await clock.settle()
        assert await harness.signal(handle.id, "stop") == "delivered"
        await clock.settle()
        clock.advance(60)
        assert await handle.wait() == 2


async def test_timeout_of_a_wait_that_lost_a_race_is_forgotten_and_does_not_end_the_next_lap(store, clock):
    lost, forgot = asyncio.Event(), asyncio.Event()

    @task("watch")
    async def watch(ctx: Context, _: None) -> int:
        loser = asyncio.ensure_future(ctx.wait_signal("reply", timeout=60))
        await lost.wait()
        assert loser.cancel()
        await ctx.save(1, forget=True)
        forgot.set()
        return await ctx.wait_signal("reply", int, timeout=60)

    async with opened(store, watch, clock=clock) as harness:
        handle = await harness.spawn(watch, None)
        await clock.settle()
        write = harness._core.storage.write

        async def lose_while_the_timeout_is_written(batch):
            if batch.documents.get(handle.id, {}).get("signal/:reply"):
                lost.set()
                await turns()
            await write(batch)

        harness._core.storage.write = lose_while_the_timeout_is_written
        clock.advance(60)
        await forgot.wait()
        assert await harness.signal(handle.id, "reply", 7) == "delivered"
        assert await handle.wait() == 7
