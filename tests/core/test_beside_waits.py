"""Work that goes on beside a durable wait counts toward the restart limit, and waiting alone doesn't."""

import asyncio
import signal
import subprocess
import sys

import pytest
from calls.kit import crash, opened

from perdure import App, Context, Limits, task, tool
from perdure.testing import VirtualClock

POISON = """
import asyncio, os, signal, sys
from perdure import App, Context, Harness, Limits, task

async def main():
    async def other(ctx):
        while (await harness.task(ctx.task_id)).status != "waiting":
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    @task("poison")
    async def poison(ctx: Context, _: None) -> None:
        await asyncio.gather(ctx.wait_signal("never"), other(ctx))

    async with Harness.open(sys.argv[1], App(tasks=[poison]), limits=Limits(restarts=2), resume=False) as harness:
        handle = await harness.spawn(poison, None, key="k")
        await harness.resume()
        await handle.wait()

asyncio.run(main())
"""


def test_kill_beside_a_wait_counts_toward_the_restart_limit(store):
    lives = [subprocess.run([sys.executable, "-c", POISON, store], capture_output=True, text=True) for _ in range(3)]
    assert [life.returncode for life in lives] == [-signal.SIGKILL, -signal.SIGKILL, 1]
    assert "restart_limit" in lives[-1].stderr


async def only_waits(ctx):
    await asyncio.gather(ctx.wait_signal("a"), ctx.wait_signal("b"))


async def has_finished_its_work(ctx):
    await asyncio.gather(ctx.wait_signal("a"), asyncio.sleep(0.01))


async def queues_behind_a_wait(ctx):
    turn = asyncio.Semaphore(1)

    async def wait(key):
        async with turn, asyncio.TaskGroup() as group:
            group.create_task(ctx.wait_signal(key))

    await asyncio.gather(wait("a"), wait("b"))


@tool(replay="safe")
async def nap(ctx: Context) -> None:
    await ctx.sleep(60)


async def calls(ctx):
    await asyncio.gather(ctx.call(nap, key="a"), ctx.call(nap, key="b"))


async def calls_from_a_side_task(ctx):
    await asyncio.gather(calls(ctx))


async def works(ctx):
    await asyncio.gather(ctx.wait_signal("a"), asyncio.Event().wait())


@pytest.mark.parametrize(
    ("body", "crashes", "counted"),
    [
        (only_waits, True, 0),
        (has_finished_its_work, True, 0),
        (queues_behind_a_wait, True, 0),
        (calls, True, 0),
        (calls_from_a_side_task, True, 0),
        (works, False, 0),
        (works, True, 1),
    ],
)
async def test_only_a_crash_during_work_is_counted(store, body, crashes, counted):
    finished = asyncio.Event()

    @task("mixed")
    async def mixed(ctx: Context, _: None) -> None:
        asyncio.get_running_loop().call_later(0.02, finished.set)
        await body(ctx)

    app, clock = App(tasks=[mixed], tools=[nap]), VirtualClock(autojump=False)
    async with opened(store, app, clock=clock) as harness:
        handle = await harness.spawn(mixed, None)
        await finished.wait()
        await clock.settle()
        assert (await harness.task(handle.id)).status == "waiting"
        if crashes:
            await crash(harness)
    async with opened(store, app, limits=Limits(restarts=9)) as harness:
        assert (await harness.task(handle.id)).restarts == counted


@pytest.mark.parametrize("crashes", [False, True])
async def test_work_that_was_started_beside_a_wait_goes_on_after_a_restart(store, crashes):
    sent, fetched = [], asyncio.Event()

    @tool
    async def mail() -> None:
        sent.append("question")

    async def prepare(ctx):
        await fetched.wait()
        await ctx.call(mail, key="question")

    @task("ask")
    async def ask(ctx: Context, _: None) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(prepare(ctx))
            await ctx.wait_signal("answer")

    app, clock = App(tasks=[ask], tools=[mail]), VirtualClock(autojump=False)
    async with opened(store, app, clock=clock) as harness:
        handle = await harness.spawn(ask, None)
        await harness.idle()
        if crashes:
            await crash(harness)
    fetched.set()
    async with opened(store, app, clock=clock) as harness:
        await clock.settle()
        assert sent == ["question"]
        # Once that work has ended, the task can stay dormant again.
        assert not harness._core.tree.tasks[handle.id].wait.eager


@pytest.mark.parametrize("progresses", [False, True])
async def test_a_wait_whose_reruns_keep_meeting_a_crash_is_left_dormant_and_not_given_up(store, progresses):
    lives = []

    async def help(ctx):
        if progresses:
            await ctx.memo(f"life-{len(lives)}", lambda: None)
        await asyncio.Event().wait()

    @task("ask")
    async def ask(ctx: Context, _: None) -> str:
        lives.append(life)
        helper = asyncio.create_task(help(ctx))
        try:
            return await ctx.wait_signal("answer", type=str)
        finally:
            helper.cancel()

    app, clock = App(tasks=[ask]), VirtualClock(autojump=False)
    for life in range(9):
        async with opened(store, app, clock=clock, limits=Limits(restarts=2)) as harness:
            handle = await harness.spawn(ask, None, key="k")
            await clock.settle()
            if life == 8:
                await harness.signal(handle.id, "answer", "yes")
                assert await handle.wait() == "yes"
            elif life != 4:
                await crash(harness)
    # The close in life 4 gives it new tries, and in the last the signal wakes it.
    assert lives == (list(range(9)) if progresses else [0, 1, 2, 5, 6, 8])
