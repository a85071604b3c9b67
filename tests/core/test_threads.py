"""The threads that an async tool starts, which no cancellation stops."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from calls.kit import begin
from core.rig import turns

from perdure import App, DidNotHappen, Happened, Harness, StoreLocked, tool
from perdure.storage.stores import open_storage
from perdure.testing import Scenario, VirtualClock, call, explore_crashes
from support import calling


class Bank:
    """Takes a payment on a thread, once it is let."""

    def __init__(self):
        self.loop, self.asked, self.go = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
        self.paid, self.looked = [], []

    def charge(self):
        self.loop.call_soon_threadsafe(self.asked.set)
        self.go.wait()
        self.paid.append("bill")

    def app(self, pay, **options):
        async def look():
            self.looked.append(len(self.paid))
            return Happened("paid") if self.paid else DidNotHappen()

        return calling(call("pay"), tools=[tool(pay, name="pay", reconcile=look, **options)])


@pytest.fixture
async def bank():
    bank = Bank()
    yield bank
    bank.go.set()


@pytest.mark.parametrize(
    ("way", "ending"),
    [(way, "close") for way in ("to_thread", "shielded", "own executor", "two")]
    + [("to_thread", "timeout"), ("to_thread", "abort")],
)
async def test_store_stays_locked_while_a_thread_of_an_async_tool_lives(path, bank, way, ending):
    clock, executor, first = VirtualClock(autojump=False), ThreadPoolExecutor(1), threading.Event()

    async def pay():
        if way == "own executor":
            await bank.loop.run_in_executor(executor, bank.charge)
        elif way == "two":
            await asyncio.gather(bank.loop.run_in_executor(executor, first.wait), asyncio.to_thread(bank.charge))
        else:
            paying = asyncio.to_thread(bank.charge)
            await (asyncio.shield(paying) if way == "shielded" else paying)

    app = bank.app(pay, timeout=1 if ending == "timeout" else None)
    async with Harness.open(path, app, grace=0, clock=clock) as harness:
        submission = await begin(harness, "main")
        await bank.asked.wait()
        if ending == "abort":
            await submission.abort()
        while ending != "close" and (await harness.task(submission.id)).status != "terminal":
            clock.advance(1)
    first.set()
    executor.shutdown(wait=way == "two")
    with pytest.raises(StoreLocked):
        await open_storage(path, lock_timeout=0)
    bank.go.set()
    async with Harness.open(path, app) as harness:
        await harness.idle()
    # Only a call that has no outcome is investigated, and only once its thread has ended.
    assert (bank.paid, bank.looked) == (["bill"], [1] if ending == "close" else [])


async def test_work_that_still_queues_for_the_hosts_executor_is_dropped_and_keeps_no_lock(path, bank):
    bank.loop.set_default_executor(executor := ThreadPoolExecutor(1))
    queued, began = asyncio.Event(), []

    async def pay():
        queued.set()
        await asyncio.to_thread(began.append, "pay")

    async with Harness.open(path, bank.app(pay), grace=0, resume=False) as harness:
        await begin(harness, "main")
        executor.submit(bank.go.wait)
        await harness.resume()
        await queued.wait()
    await turns()
    await (await open_storage(path, lock_timeout=0)).close()
    bank.go.set()
    await asyncio.to_thread(began.append, "host")
    assert began == ["host"]


async def test_thread_that_a_finished_call_left_running_keeps_neither_slot_nor_lock(path, bank):
    async def pay():
        bank.loop.run_in_executor(None, bank.charge)

    async with Harness.open(path, bank.app(pay, concurrency=1)) as harness:
        for name in "ab":
            await (await begin(harness, name)).wait()
    await (await open_storage(path, lock_timeout=0)).close()


@pytest.mark.parametrize("patched", [False, True])
async def test_the_hosts_loop_is_left_as_it_was(patched):
    loop = asyncio.get_running_loop()
    if patched:
        loop.run_in_executor = lambda *arguments, inner=loop.run_in_executor: inner(*arguments)
    before = vars(loop).get("run_in_executor")
    async with Harness.open(":memory:", App()), Harness.open(":memory:", App()):
        pass
    await explore_crashes(lambda: Scenario(calling(call("work"), tools=[tool(lambda: "done", name="work")])))
    assert vars(loop).get("run_in_executor") is before
