"""Closing, and crashes that keep coming."""

import asyncio
import threading
from contextlib import suppress
from subprocess import CalledProcessError

import anyio
import pytest
from core.rig import crash, echo, ever_longer, forever, listener, note, notes, opened, status, turns

from perdure import (
    App,
    Context,
    Harness,
    HarnessClosed,
    Limits,
    NoEffect,
    StoreError,
    StoreLocked,
    before_tool,
    task,
    tool,
)
from perdure.storage.stores import open_storage
from perdure.testing import call
from support import calling, tool_messages


async def submit(harness, conversation="main"):
    return await (await harness.conversation(conversation)).submit("go")


@pytest.mark.parametrize("ending", ["returns", "raises"])
async def test_close_is_no_abort_and_no_crash_and_discards_what_cancelled_code_gives(store, ending):
    started, aborted = asyncio.Queue(), []

    @task("worker", on_abort=lambda ctx, input: aborted.append(input))
    async def worker(ctx: Context, _: None) -> str:
        started.put_nowait(None)
        with suppress(asyncio.CancelledError):
            await forever()
        if ending == "raises":
            raise ValueError
        return "discarded"

    for _ in range(3):
        async with Harness.open(store, App(tasks=[worker]), limits=Limits(restarts=1)) as harness:
            await harness.spawn(worker, None, key="k")
            await started.get()
    async with opened(store, resume=False) as harness:
        (record,) = await harness.tasks()
    assert (record.status, record.restarts, record.aborting, aborted) == ("pending", 0, False, [])


@pytest.mark.parametrize(("seconds", "told"), [(4, "sent"), (6, "Tool send was interrupted")])
async def test_unsafe_tool_gets_a_grace_period_at_close_and_no_call_starts(store, clock, seconds, told):
    started, log = asyncio.Event(), []

    @tool(alone=True)
    async def send() -> str:
        """Send."""
        log.append("send")
        started.set()
        with suppress(asyncio.CancelledError):
            await clock.sleep(seconds)
        return "sent"

    @tool(alone=True)
    async def later() -> str:
        """Come next."""
        log.append("later")
        return "ran"

    agent = calling(call("send"), call("later"), tools=[send, later])
    async with Harness.open(store, agent, clock=clock) as harness:
        await submit(harness)
        await started.wait()
        clock.autojump = True
    assert log == ["send"]
    async with opened(store, agent=agent) as harness:
        await harness.idle()
        first, second = await tool_messages(harness)
    assert (first.text[: len(told)], second.text, log) == (told, "ran", ["send", "later"])


@pytest.mark.parametrize("timeout", [None, 60])
async def test_no_tool_is_entered_once_the_close_has_begun(store, timeout):
    async def entries_when_closed_after(count):
        seen, name, hooked, closing = [], f"after {count}", asyncio.Event(), False

        @tool(timeout=timeout)
        async def send() -> None:
            """Send."""
            seen.append(closing)

        agent = calling(call("send"), tools=[send], hooks=[before_tool(lambda call: hooked.set())])
        async with Harness.open(store, agent) as harness:
            await submit(harness, name)
            await hooked.wait()
            await harness._core.flush()  # The intent is stored, and the tool is about to be entered.
            await turns(count)
            closing = True
        during, closing = list(seen), False
        async with opened(store, agent=agent) as harness:
            await harness.idle()
            assert [message.is_error for message in await tool_messages(harness, name)] == [False]
        return during, seen

    for count in range(3):
        assert await entries_when_closed_after(count) in [([], [False]), ([False], [False])]


async def test_close_fails_waiters_and_later_calls_with_a_clear_error(store):
    async with Harness.open(store, App(tasks=[listener])) as harness:
        handle = await harness.spawn(listener, "n")
        waiting = asyncio.create_task(handle.wait())
        await harness.idle()
    for operation in (waiting, harness.spawn(listener, "n"), harness.tasks(), note(harness, "x"), harness.idle()):
        with pytest.raises(HarnessClosed):
            await operation


async def test_task_that_meets_the_closing_harness_is_suspended_and_not_failed(store):
    started, go = asyncio.Event(), asyncio.Event()

    @task("user")
    async def user(ctx: Context, _: None) -> None:
        started.set()
        await go.wait()
        await harness.spawn(echo, "x")

    async with Harness.open(store, App(tasks=[user, echo])) as harness:
        handle = await harness.spawn(user, None)
        await started.wait()
        go.set()
    async with opened(store, resume=False) as harness:
        assert await status(harness, handle.id) == "pending"


async def wrapped(work):
    try:
        await work
    except HarnessClosed as closed:
        raise RuntimeError("No receipt.") from closed


async def grouped(work):
    raise ExceptionGroup("Two failed.", [ValueError(), *await asyncio.gather(work, return_exceptions=True)])


@pytest.mark.parametrize("guise", [lambda work: work, wrapped, grouped])
async def test_unsafe_tool_that_meets_the_closing_harness_is_interrupted_and_not_failed(store, guise):
    started = asyncio.Event()

    @tool
    async def send() -> None:
        """Send."""
        started.set()
        while harness._core.scheduler.running:
            await turns(1)
        await guise(harness.spawn(echo, "a receipt"))

    agent = calling(call("send"), tools=[send])
    async with Harness.open(store, App(agent, tasks=[echo]), grace=60) as harness:
        await submit(harness)
        await started.wait()
    async with opened(store, echo, agent=agent) as harness:
        await harness.idle()
        (result,) = await tool_messages(harness)
    assert [effect.state for effect in result.effects] == ["unknown"]


@pytest.mark.parametrize(("error", "effects"), [(CalledProcessError(-2, "deploy"), ["unknown"]), (NoEffect("no"), [])])
async def test_unsafe_tool_that_raises_during_a_close_is_interrupted_and_not_failed(store, error, effects):
    started = asyncio.Event()

    @tool
    async def deploy() -> None:
        """Run a program, which the Ctrl-C that closes the harness kills."""
        started.set()
        while harness._core.scheduler.running:
            await turns(1)
        raise error

    agent = calling(call("deploy"), tools=[deploy])
    async with Harness.open(store, agent, grace=60) as harness:
        await submit(harness)
        await started.wait()
    async with opened(store, agent=agent) as harness:
        await harness.idle()
        (result,) = await tool_messages(harness)
    assert [effect.state for effect in result.effects] == effects


@pytest.mark.parametrize(
    ("returncode", "seconds", "ending"),
    [(-2, 1, "completed"), (143, 1, "completed"), (-15, 5, "failed"), (1, 0, "failed")],
)
@pytest.mark.parametrize("replay", [None, "safe", "idempotent"])
async def test_task_whose_program_is_stopped_just_before_the_close_goes_on(
    store, clock, returncode, seconds, ending, replay
):
    errors = [CalledProcessError(returncode, "ffmpeg")]

    async def convert():
        if errors:
            raise RuntimeError("No video.") from errors.pop()

    converter = tool(convert, replay=replay or "safe")

    @task("video")
    async def video(ctx: Context, _: None) -> None:
        if replay:
            (await ctx.call(converter.bind())).unwrap()
        else:
            await ctx.memo("file", convert)

    app = App(tasks=[video], tools=[converter])
    async with Harness.open(store, app, clock=clock) as harness:
        handle = await harness.spawn(video, None)
        await clock.settle()
        clock.advance(seconds)
        await clock.settle()
    async with Harness.open(store, app, clock=clock) as harness:
        await harness.idle()
        assert await status(harness, handle.id) == ending


async def test_store_stays_locked_while_an_unsafe_tools_thread_lives(path):
    loop, threads, go = asyncio.get_running_loop(), asyncio.Queue(), threading.Event()

    @tool
    def send() -> None:
        """Send."""
        loop.call_soon_threadsafe(threads.put_nowait, threading.current_thread())
        go.wait()

    async with Harness.open(path, calling(call("send"), tools=[send]), grace=0) as harness:
        await submit(harness)
        thread = await threads.get()
    assert thread.daemon
    with pytest.raises(StoreLocked):
        await open_storage(path, lock_timeout=0)
    go.set()
    thread.join()
    await (await open_storage(path, lock_timeout=0)).close()


async def test_exception_in_the_body_comes_out_as_itself(store):
    error = KeyError("mine")
    with pytest.raises(KeyError) as raised:
        async with Harness.open(store, App(tasks=[listener])) as harness:
            await harness.spawn(listener, "n")
            raise error
    assert raised.value is error


async def test_opening_and_closing_may_happen_in_different_tasks(store):
    opening = Harness.open(store, App())
    harness = await asyncio.create_task(opening.__aenter__())
    await note(harness, "kept")
    await asyncio.create_task(opening.__aexit__(None, None, None))
    async with opened(store) as harness:
        assert await notes(harness) == ["kept"]


async def test_host_cancelled_while_the_control_socket_opens_leaves_nothing_behind(path, monkeypatch):
    opening = asyncio.Event()

    async def slow_to_listen(server):
        opening.set()
        await forever()

    monkeypatch.setattr(asyncio.Server, "start_serving", slow_to_listen)
    before = asyncio.all_tasks()
    host = asyncio.create_task(Harness.open(path, App()).__aenter__())
    await opening.wait()
    host.cancel()
    await asyncio.wait([host])
    assert asyncio.all_tasks() == before
    assert not any(file.is_socket() for file in path.parent.iterdir())


@pytest.mark.parametrize("how", ["native", "anyio"])
async def test_host_cancelled_at_any_moment_of_opening_or_closing_frees_the_store(path, how):
    async def host(scope):
        with scope:
            async with Harness.open(path, App(tasks=[listener])) as harness:
                await harness.spawn(listener, "n")
            return "finished"

    before = asyncio.all_tasks()
    for patience in ever_longer():
        scope = anyio.CancelScope()
        running = asyncio.create_task(host(scope))
        await turns(patience)
        finished = running.done()
        while not running.done():
            (running if how == "native" else scope).cancel()
            await asyncio.wait([running], timeout=0)
        await (await open_storage(path, lock_timeout=0)).close()
        assert asyncio.all_tasks() == before
        if finished:
            break
    assert running.result() == "finished"


async def test_two_harnesses_in_one_process_share_nothing(store):
    app = App(tasks=[echo])
    async with Harness.open(store, app) as first, Harness.open(":memory:", app) as second:
        async with first.transaction():
            await note(second, "second's")
            assert await (await second.spawn(echo, "x", key="k")).wait() == "x"
        assert (await notes(first), await first.tasks()) == ([], [])
        async with Harness.open(":memory:", app) as third:
            assert await notes(third) == []
        await crash(first)
        assert await notes(second) == ["second's"]


async def reopen_until_idle(store, *tasks, start, **options):
    """The number of openings that crashed. `start` is given each harness before it resumes."""
    for crashes in range(30):
        with suppress(StoreError):
            async with opened(store, *tasks, resume=False, **options) as harness:
                await start(harness)
                await harness.resume()
                await harness.idle()
                return crashes
    pytest.fail("The crashes never end.")


@pytest.mark.parametrize("order", [("poison", "innocent"), ("innocent", "poison")])
async def test_poisonous_tool_is_given_up_after_five_crashes_and_its_neighbour_is_not(store, order):
    harnesses, runs = [], []

    @tool(replay="safe")
    async def poison() -> None:
        """Kill the process."""
        runs.append("poison")
        await crash(harnesses[-1])
        await forever()

    @tool(replay="safe")
    async def innocent() -> str:
        """Take longer than the poison does."""
        for _ in range(10):
            await harnesses[-1].tasks()
        return "unharmed"

    async def start(harness):
        harnesses.append(harness)
        await (await harness.conversation("main")).submit("go", request_id="once")

    agent = calling(*map(call, order), tools=[poison, innocent])
    assert await reopen_until_idle(store, agent=agent, start=start) == len(runs) == 5
    async with opened(store, agent=agent) as harness:
        results = dict(zip(order, await tool_messages(harness), strict=True))
        assert [note.code for note in results["poison"].diagnostics] == ["restart_limit"]
        assert results["innocent"].text == "unharmed"
        assert (await (await harness.conversation("main")).messages())[-1].text == "done"


@pytest.mark.parametrize(
    ("progress", "crashes", "ending"),
    [
        (lambda ctx, n: ctx.save(n), 8, "completed"),
        (lambda ctx, n: ctx.memo(f"step-{n}", int), 8, "completed"),
        (lambda ctx, n: ctx.save("the same"), 5, "failed"),
        (lambda ctx, n: ctx.memo("the same", int), 5, "failed"),
    ],
)
async def test_only_crashes_without_progress_count_against_a_task(store, progress, crashes, ending):
    harnesses = []

    @task("unlucky")
    async def unlucky(ctx: Context, _: None) -> None:
        await progress(ctx, len(harnesses))
        if len(harnesses) <= 8:
            await crash(harnesses[-1])
            await forever()

    async def start(harness):
        harnesses.append(harness)
        await harness.spawn(unlucky, None, key="k")

    assert await reopen_until_idle(store, unlucky, start=start) == crashes
    async with opened(store) as harness:
        (record,) = await harness.tasks()
    assert record.outcome.status == ending
    assert ending == "completed" or "restart_limit" in record.outcome.error


async def test_signal_that_a_task_waited_for_is_progress(store):
    harnesses, crashed = [], set()

    @task("inbox")
    async def inbox(ctx: Context, _: None) -> None:
        for number in range(7):
            await ctx.wait_signal(f"mail-{number}")
            if number not in crashed:
                crashed.add(number)
                await crash(harnesses[-1])
                await forever()

    async def start(harness):
        harnesses.append(harness)
        handle = await harness.spawn(inbox, None, key="k")
        await harness.resume()
        await harness.idle()
        await harness.signal(handle.id, f"mail-{len(crashed)}")

    await reopen_until_idle(store, inbox, start=start)
    async with opened(store) as harness:
        assert (await harness.tasks())[0].outcome.status == "completed"


async def test_on_abort_that_kills_the_process_is_given_up_too(store):
    harnesses = []

    async def die(ctx, _):
        await crash(harnesses[-1])
        await forever()

    @task("doomed", on_abort=die)
    async def doomed(ctx: Context, _: None) -> None:
        await die(ctx, None)

    async def start(harness):
        harnesses.append(harness)
        await harness.spawn(doomed, None, key="k")

    assert await reopen_until_idle(store, doomed, start=start, limits=Limits(restarts=2)) == 4


async def test_crashes_while_a_task_waits_are_not_counted_against_it(store):
    for _ in range(3):
        async with opened(store, listener, limits=Limits(restarts=1)) as harness:
            handle = await harness.spawn(listener, "n", key="k")
            await harness.idle()
            await crash(harness)
    async with opened(store, listener, limits=Limits(restarts=1)) as harness:
        await harness.signal(handle.id, "n", 3)
        assert await (await harness.spawn(listener, "n", key="k")).wait() == 3
