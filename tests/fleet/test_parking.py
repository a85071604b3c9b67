"""Which stores can give up their worker, and until when."""

import asyncio

import pytest

from perdure import App, Context, Harness, task, tool
from perdure.fleet.driver import Driver
from perdure.fleet.parking import due_in, is_dormant
from perdure.storage.stores import open_storage
from perdure.storage.urls import Address
from perdure.testing import VirtualClock, call
from support import calling

NEVER = "never"


async def sleeps(ctx: Context) -> None:
    await ctx.sleep(600)


async def listens(ctx: Context) -> None:
    await ctx.wait_signal("go", int)


async def works_beside_its_wait(ctx: Context) -> None:
    await asyncio.gather(ctx.wait_signal("go", int), asyncio.Event().wait())


@task("later")
async def later(ctx: Context, seconds: int) -> None:
    await ctx.sleep(seconds)


async def leaves_background_work(ctx: Context) -> None:
    await ctx.spawn(later, 900, background=True)
    await ctx.spawn(later, 300, background=True)


@pytest.mark.parametrize(
    ("function", "options", "parked_for"),
    [
        (sleeps, {"replay": "safe"}, 600),
        (listens, {"replay": "safe"}, None),
        (listens, {"replay": "safe", "timeout": 5}, None),
        (sleeps, {"approval": True}, None),
        (leaves_background_work, {"replay": "safe"}, 300),
        (sleeps, {}, NEVER),
        (sleeps, {"replay": "safe", "timeout": 900}, NEVER),
        (works_beside_its_wait, {"replay": "safe"}, NEVER),
    ],
)
async def test_a_store_is_parked_only_if_a_close_would_cut_nothing_short(store, function, options, parked_for):
    clock = VirtualClock(autojump=False)
    app = App(calling(call("it"), tools=[tool(function, name="it", **options)]), tasks=[later])
    async with Harness.open(store, app, clock=clock, grace=0) as harness:
        chat = await harness.conversation("main")
        await chat.submit("go")
        await clock.settle()
        assert is_dormant(harness._core) == (parked_for != NEVER)
    if parked_for != NEVER:
        assert due_in(harness._core) == parked_for


async def test_work_that_has_not_started_is_due_now_and_stalled_work_is_looked_at_again(store):
    async with Harness.open(store, App(tasks=[later]), resume=False) as harness:
        await harness.spawn(later, 1)
        assert (is_dormant(harness._core), due_in(harness._core)) == (False, 0)
    async with Harness.open(store, App()) as harness:
        await harness.idle()
        assert (is_dormant(harness._core), due_in(harness._core)) == (True, 300)


async def test_a_store_that_cant_be_claimed_is_tried_again_unless_a_holder_will_have_it_woken(postgres):
    held, busy = f"{postgres.new_store()}&lease=3600", postgres.new_store()
    holder = await open_storage(held)
    await (await open_storage(busy)).close()
    # As a relay does whose note of a wake-up waits for a slow disk.
    relay = await open_storage(busy, read_only=True)
    await relay.fetch("BEGIN")
    await relay.fetch("UPDATE stores SET announced = epoch WHERE id = this_store()")
    driver = Driver(Address.parse(postgres.database()), App(), grace=0)
    left, postponed = await asyncio.gather(*(driver._until_parked(Address.parse(url)) for url in (held, busy)))
    await asyncio.gather(holder.close(), relay.close())
    assert (left.due_in, postponed.due_in) == (None, 1)
