"""Signals and their answers."""

import asyncio
import uuid
from dataclasses import dataclass

import pytest
from core.rig import Tap, crash, forever, listener, opened, status, turns
from msgspec import Struct, field

from perdure import Context, task, tool
from perdure.testing import call
from support import ask, calling, tool_messages


@task("two")
async def two(ctx: Context, _: None) -> list[int]:
    return [await ctx.wait_signal("first", int), await ctx.wait_signal("second", int)]


@pytest.mark.parametrize("restart", [False, True])
async def test_signal_is_answered_with_what_became_of_it(store, restart):
    async def send(harness):
        assert await harness.signal("t999", "first", 1) == "not_found"
        assert await harness.signal(id, "first", "text") == "invalid"
        assert await harness.signal(id, "first", object()) == "invalid"
        assert await harness.signal(id, "first", 1) == "delivered"
        assert await harness.signal(id, "first", 100) == "duplicate"
        assert await harness.signal(id, "second", 2) == "delivered"
        await harness.idle()
        assert (await harness.task(id)).outcome.result == [1, 2]
        assert await harness.signal(id, "third", 3) == "closed"

    async with opened(store, two) as harness:
        id = (await harness.spawn(two, None)).id
        await harness.idle()
        await (crash if restart else send)(harness)
    if restart:
        async with opened(store, two) as harness:
            await send(harness)


async def test_early_signal_is_kept_across_a_crash(store):
    async with opened(store, two) as harness:
        id = (await harness.spawn(two, None)).id
        assert await harness.signal(id, "second", 2) == "delivered"
        await crash(harness)
    async with opened(store, two) as harness:
        assert await harness.signal(id, "second", 200) == "duplicate"
        await harness.signal(id, "first", 1)
        await harness.idle()
        assert (await harness.task(id)).outcome.result == [1, 2]


async def test_bad_early_signal_is_reported_when_consumed_and_the_wait_goes_on(store, caplog):
    async with opened(store, two) as harness:
        handle = await harness.spawn(two, None)
        await harness.signal(handle.id, "second", "text")
        await harness.signal(handle.id, "first", 1)
        await harness.idle()
        assert await status(harness, handle.id) == "waiting"
        assert "Signal 'second'" in caplog.text and "Expected `int`" in caplog.text
        assert await harness.signal(handle.id, "second", 2) == "delivered"
        assert await handle.wait() == [1, 2]


async def test_a_received_signal_that_no_longer_fits_stalls_its_task_and_is_kept(store):
    past = []

    @dataclass
    class Slot:
        day: int

        def __post_init__(self):
            if self.day in past:
                raise ValueError("that day has passed")

    @task("book")
    async def book(ctx: Context, _: None) -> int:
        slot = await ctx.wait_signal("slot", Slot)
        await ctx.wait_signal("over")
        return slot.day

    async with opened(store, book) as harness:
        id = (await harness.spawn(book, None)).id
        await harness.signal(id, "slot", {"day": 1})
        await harness.idle()
        await crash(harness)
    past.append(1)
    async with opened(store, book) as harness:
        await harness.signal(id, "over", None)
        await harness.idle()
        assert await status(harness, id) == "stalled"
        assert "that day has passed" in (await harness.task(id)).reason
        assert await harness.signal(id, "slot", {"day": 2}) == "duplicate"
    past.clear()
    async with opened(store, book) as harness:
        await harness.idle()
        assert (await harness.task(id)).outcome.result == 1


async def test_signal_stored_without_the_applications_code_is_acted_on_by_the_next_writer(store):
    async with opened(store, listener) as harness:
        id = (await harness.spawn(listener, "n")).id
        await harness.idle()
    async with opened(store, resume=False) as harness:
        assert await harness.signal(id, "n", 4) == "delivered"
    async with opened(store, listener) as harness:
        await harness.idle()
        assert (await harness.task(id)).outcome.result == 4


async def test_first_of_two_signals_sent_at_once_wins(store):
    async with opened(store, two) as harness:
        handle = await harness.spawn(two, None)
        answers = await asyncio.gather(*(harness.signal(handle.id, "first", number) for number in (1, 100)))
        await harness.signal(handle.id, "second", 2)
        assert (answers, await handle.wait()) == (["delivered", "duplicate"], [1, 2])


@pytest.mark.parametrize("head_start", range(-3, 4))
async def test_signal_that_races_the_start_of_its_wait_is_not_lost(store, head_start):
    started, go = asyncio.Event(), asyncio.Event()

    @task("racer")
    async def racer(ctx: Context, _: None) -> int:
        started.set()
        await go.wait()
        await turns(head_start)
        return await ctx.wait_signal("n", int)

    async with opened(store, racer) as harness:
        handle = await harness.spawn(racer, None)
        await started.wait()
        tap = Tap(harness)
        tap.hold()
        go.set()
        await turns(-head_start)
        sending = asyncio.create_task(harness.signal(handle.id, "n", 1))
        await turns()
        tap.release()
        assert (await sending, await handle.wait()) == ("delivered", 1)


async def test_signal_to_a_task_that_is_being_aborted_is_closed(store):
    async with opened(store, listener, resume=False) as harness:
        handle = await harness.spawn(listener, "n")
        await harness.abort(handle.id)
        assert await harness.signal(handle.id, "n", 1) == "closed"


async def test_wait_that_timed_out_does_so_on_every_rerun(store, clock):
    timed_out = asyncio.Queue()

    @task("hasty")
    async def hasty(ctx: Context, _: None) -> None:
        with pytest.raises(TimeoutError):
            await ctx.wait_signal("n", timeout=60)
        timed_out.put_nowait(None)
        await forever()

    async with opened(store, hasty, clock=clock) as harness:
        id = (await harness.spawn(hasty, None)).id
        await clock.settle()
    clock.advance(60)
    for _ in range(2):
        async with opened(store, hasty, clock=clock) as harness:
            await timed_out.get()
            assert await harness.signal(id, "n", "late") == "closed"
            await crash(harness)


async def test_approval_works_across_a_crash(store):
    @tool(approval=True)
    async def send() -> str:
        """Send."""
        return "sent"

    agent = calling(call("send"), tools=[send])
    async with opened(store, agent=agent) as harness:
        (approval,) = (await ask(harness)).approvals
        await crash(harness)
    async with opened(store, agent=agent) as harness:
        assert await harness.approve(approval.task_id)
        await harness.idle()
        assert [message.text for message in await tool_messages(harness)] == ["sent"]


async def test_task_that_comes_to_rest_wakes_no_waiter_of_another(store):
    looks = []
    async with opened(store, listener) as harness:
        watched = await harness.spawn(listener, "n")
        await harness.idle()
        waiting = asyncio.create_task(harness._core.ended(watched.id, lambda: looks.append(None)))
        await harness.spawn(listener, "n")
        await harness.idle()
        await turns()
        assert len(looks) == 1
        await harness.abort(watched.id)
        await waiting


async def test_signal_whose_wait_loses_a_race_is_not_forgotten(store, clock):
    class Event(Struct):
        id: uuid.UUID = field(default_factory=uuid.uuid4)

    got = []

    @task("either")
    async def either(ctx: Context, _: None) -> None:
        await ctx.sleep(1)
        while len(got) < 2:
            waits = [asyncio.create_task(ctx.wait_signal("a", int)), asyncio.create_task(ctx.wait_signal("b", Event))]
            done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for each in pending:
                each.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            got.extend(each.result() for each in done)
            await ctx.save(None, forget=True)

    async with opened(store, either, clock=clock) as harness:
        id = (await harness.spawn(either, None)).id
        await clock.settle()
        assert [await harness.signal(id, "a", 1), await harness.signal(id, "b", {})] == ["delivered"] * 2
        clock.advance(1)
        for _ in range(3):
            await clock.settle()
        assert [type(each) for each in got] == [int, Event]
