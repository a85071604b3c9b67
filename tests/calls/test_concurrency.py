"""`concurrency` belongs to a tool, whatever its name and whichever agents have it."""

import asyncio
import threading
from contextlib import suppress

import pytest
from calls.kit import Source, Stop, begin, opened

from perdure import App, tool
from perdure.testing import VirtualClock, call
from support import calling


@pytest.mark.parametrize(("shared", "expected"), [(False, [1, 2, 2]), (True, [1])], ids=["two tools", "one tool"])
async def test_each_tool_has_a_limit_of_its_own(store, shared, expected):
    clock, stop, running = VirtualClock(autojump=False), Stop(), []

    def limited(limit):
        @tool(replay="safe", concurrency=limit)
        async def work():
            running.append(limit)
            await stop()

        return work

    first = limited(1)
    tools = {"a": first, "b": first if shared else limited(2)}
    agents = [calling(*[call("work")] * 3, tools=[work], name=name) for name, work in tools.items()]
    async with opened(store, App(agents), clock=clock) as harness:
        for name in tools:
            await (await harness.conversation(name, agent=name)).submit("go")
            await clock.settle()
        at_once = list(running)
        stop.release()
        await harness.idle()
    assert (at_once, len(running)) == (expected, 6)


@pytest.mark.parametrize("ending", ["timeout", "abort"])
@pytest.mark.parametrize("code", ["thread", "to_thread", "deaf coroutine"])
async def test_code_that_outlives_its_call_keeps_its_slot(store, code, ending):
    clock, entered, go, stop = VirtualClock(autojump=False), [], threading.Event(), Stop()
    loop = asyncio.get_running_loop()

    def blocking():
        entered.append(go.is_set())
        loop.call_soon_threadsafe(stop.reached.set)
        go.wait()

    async def handing_over():
        await asyncio.to_thread(blocking)

    async def deaf():
        entered.append(go.is_set())
        while not go.is_set():
            with suppress(asyncio.CancelledError):
                await stop()

    options = {"timeout": 1} if ending == "timeout" else {}
    function = {"thread": blocking, "to_thread": handing_over, "deaf coroutine": deaf}[code]
    work = tool(function, name="work", replay="safe", concurrency=1, **options)
    async with opened(store, calling(call("work"), tools=[work]), clock=clock) as harness:
        first = await begin(harness, "first")
        await stop.reached.wait()
        if ending == "abort":
            await first.abort()
        while (await harness.task(first.id)).status != "terminal":
            clock.advance(1)
        second = await begin(harness, "second")
        for _ in range(50):
            await harness.tasks()
        go.set()
        stop.release()
        await second.wait()
    assert entered == [False, True]


async def test_limit_holds_when_a_source_rebuilds_its_tool(store):
    clock, stop, running, tools = VirtualClock(autojump=False), Stop(), [], []

    async def work():
        running.append("work")
        await stop()

    async with opened(store, calling(call("work")), clock=clock) as harness:
        for conversation in "ab":
            tools[:] = [tool(work, replay="safe", concurrency=1)]
            if conversation == "a":
                await harness.add_tools(Source(tools))
            await begin(harness, conversation)
            await clock.settle()
        at_once = len(running)
        stop.release()
        await harness.idle()
    assert (at_once, len(running)) == (1, 2)
