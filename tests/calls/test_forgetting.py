"""`ctx.save(..., forget=True)`, and the large results that a caller doesn't keep in memory."""

import asyncio

import pytest
from calls.kit import Stop, crash, opened, run

from perdure import App, Context, Document, NotFound, TaskFailed, ToolOutput, Usage, task, tool
from perdure.testing import ReplayViolation, Scenario, call, explore_crashes
from support import calling


@tool
async def send(text: str) -> ToolOutput:
    return ToolOutput(text, usage=Usage(input_tokens=1))


@task("nap")
async def nap(ctx: Context, seconds: float) -> None:
    await ctx.sleep(seconds)


async def result_of(store, function, *tools):
    definition = task("main")(function)
    async with opened(store, App(tasks=[definition, nap], tools=[send, *tools])) as harness:
        return await (await harness.spawn(definition, None)).wait()


def rounds(greets_first=False, saves="last"):
    def scenario():
        sent = []

        @tool(replay="idempotent")
        async def post(ctx: Context, text: str):
            if (ctx.idempotency_key, text) not in sent:
                sent.append((ctx.idempotency_key, text))

        @task("rounds", checkpoint=int)
        async def loop(ctx: Context, laps: int) -> None:
            if greets_first or ctx.checkpoint is None:
                await ctx.call(post.bind("hello"), key="hello")
            for lap in range(ctx.checkpoint or 0, laps):
                if saves != "last":
                    await ctx.save(lap, forget=True)
                await ctx.call(post.bind(f"lap {lap}"))
                await ctx.sleep(60)
                if saves != "first":
                    await ctx.save(lap + 1, forget=saves == "last")

        @tool(replay="safe")
        async def start(ctx: Context):
            await (await ctx.spawn(loop, 2)).wait()

        def check(harness):
            assert greets_first or [text for _, text in sent] == ["hello", "lap 0", "lap 1"]

        app = App(calling(call("start"), tools=[start]), tools=[post], tasks=[loop])
        return Scenario(app, ["go"], lambda: [text for _, text in sent], check=check)

    return scenario


@pytest.mark.parametrize("saves", ["last", "first", "both"])
async def test_a_task_that_forgets_its_steps_does_each_once_at_every_crash_point(saves):
    await explore_crashes(rounds(saves=saves), depth=1)


async def test_a_key_that_a_rerun_skips_and_forgets_is_free_in_the_next_lap():
    def scenario():
        sent = []

        @tool
        async def post(text: str) -> None:
            sent.append(text)

        @task("stages", checkpoint=int)
        async def stages(ctx: Context, _: None) -> None:
            for stage in range(ctx.checkpoint or 0, 3):
                if stage % 2 == 0:
                    await ctx.save(stage, forget=True)
                await ctx.call(post.bind(f"stage {stage}"), key=f"half-{stage % 2}")
                await ctx.save(stage + 1)

        async def start(harness):
            await harness.spawn(stages, None, key="k")

        return Scenario(App(tasks=[stages], tools=[post]), [start], lambda: sent)

    await explore_crashes(scenario, depth=1)


async def test_a_save_that_opens_a_lap_forgets_none_of_it_after_a_migration(store):
    sent = []

    @tool
    async def post() -> None:
        sent.append(None)

    async def lap(ctx: Context, _: None) -> None:
        await ctx.save(ctx.checkpoint or 1, forget=True)
        await ctx.call(post, key="post")
        await ctx.wait_signal("go")

    old = task("lap")(lap)
    new = task("lap", version=2, migrations={1: lambda input, page: (input, {"page": page})})(lap)
    async with opened(store, App(tasks=[old], tools=[post])) as harness:
        id = (await harness.spawn(old, None)).id
        await harness.idle()
    async with opened(store, App(tasks=[new], tools=[post])) as harness:
        await harness.signal(id, "go")
        await harness.idle()
        assert (await harness.task(id)).outcome.status == "completed" and len(sent) == 1


@pytest.mark.parametrize(
    "shape",
    [
        lambda seen: seen,
        lambda seen: {"order": [2, 1], "seen": seen},
        lambda seen: {f"user-{each}": {8 - each for each in seen} if each else set() for each in seen},
    ],
)
async def test_a_save_that_opens_a_lap_forgets_none_of_it_though_a_set_comes_in_another_order(store, shape):
    # These two collide, so their order differs as that of strings does from one process to the next.
    sent, seen = [], [0, 8]

    @tool
    async def post() -> None:
        sent.append(None)

    @task("lap")
    async def lap(ctx: Context, _: None) -> None:
        await ctx.save(shape(set(seen)), forget=True)
        await ctx.call(post)
        await ctx.wait_signal("go")

    async with opened(store, App(tasks=[lap], tools=[post])) as harness:
        id = (await harness.spawn(lap, None)).id
        await harness.idle()
    seen.reverse()
    async with opened(store, App(tasks=[lap], tools=[post])) as harness:
        await harness.signal(id, "go")
        await harness.idle()
        assert ((await harness.task(id)).status, len(sent)) == ("terminal", 1)


async def test_the_explorer_finds_a_forgotten_call_that_the_checkpoint_does_not_skip():
    with pytest.raises(ReplayViolation, match="hello"):
        await explore_crashes(rounds(greets_first=True), depth=1)


async def test_an_endless_task_keeps_nothing_of_its_earlier_laps(store):
    stop = Stop()

    @task("endless")
    async def endless(ctx: Context, _: None) -> None:
        for lap in range(5):
            await ctx.memo("lap", lambda lap=lap: lap)
            await ctx.sleep(0, key=f"pause-{lap}")
            await ctx.call(send.bind("hi"))
            await ctx.transaction(lambda tx: None)
            await (await ctx.spawn(nap, 0)).wait()
            with pytest.raises(TimeoutError):
                await ctx.wait_signal("stop", timeout=0)
            await ctx.save(lap, forget=True)
        await stop()

    async with opened(store, App(tasks=[endless, nap], tools=[send])) as harness:
        handle = await harness.spawn(endless, None)
        await stop.reached.wait()
        assert await harness._core.storage.documents(handle.id) == harness._core.steps.of(handle.id) == {}


async def test_a_signal_is_kept_until_it_has_been_received(store):
    stop = Stop()

    @task("listener")
    async def listener(ctx: Context, _: None) -> list[str]:
        if ctx.checkpoint is None:
            await ctx.save([await ctx.wait_signal("first")], forget=True)
            await stop()
        return [*ctx.checkpoint, await ctx.wait_signal("second"), await ctx.wait_signal("first")]

    async with opened(store, App(tasks=[listener])) as harness:
        handle = await harness.spawn(listener, None, key="only")
        await harness.signal(handle.id, "second", "early")
        await harness.signal(handle.id, "first", "old")
        await stop.reached.wait()
        await crash(harness)
    async with opened(store, App(tasks=[listener])) as harness:
        assert await harness.signal(handle.id, "first", "new") == "delivered"
        assert await (await harness.spawn(listener, None, key="only")).wait() == ["old", "early", "new"]


async def test_the_model_is_still_told_of_the_effects_and_usage_of_forgotten_calls(store):
    @task("mailing")
    async def mailing(ctx: Context, _: None) -> None:
        for lap in range(2):
            await ctx.call(send.bind("hi"))
            await ctx.save(lap, forget=True)

    @tool(replay="safe")
    async def start(ctx: Context):
        await (await ctx.spawn(mailing, None)).wait()

    (message,) = await run(store, App(calling(call("start"), tools=[start]), tools=[send], tasks=[mailing]))
    assert [(effect.name, effect.state) for effect in message.effects] == [("send", "finished")] * 2
    assert message.tool_usage["send"].input_tokens == 2


@pytest.mark.parametrize("work", ["child", "wait"])
async def test_steps_are_not_forgotten_beside_work_in_progress(store, work):
    async def main(ctx: Context, _: None) -> None:
        if work == "child":
            await ctx.spawn(nap, 3600)
        else:
            waiting = asyncio.ensure_future(ctx.wait_signal("never"))
            waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.sleep(0)
        await ctx.save(1, forget=True)

    with pytest.raises(TaskFailed, match="in progress"):
        await result_of(store, main)


async def test_the_handle_of_a_forgotten_call_never_gives_a_later_calls_result(store):
    async def main(ctx: Context, _: None) -> str:
        handle = await ctx.start(send.bind("old"))
        await handle.wait()
        await ctx.save(1, forget=True)
        new = await ctx.call(send.bind("new"))
        with pytest.raises(NotFound, match="forgotten"):
            await handle.wait()
        return new.text

    assert await result_of(store, main) == "new"


async def test_a_large_result_leaves_memory_once_it_is_read_and_can_be_read_again(store):
    @tool(replay="safe")
    async def fetch() -> str:
        return "x" * 100_000

    async def main(ctx: Context, _: None) -> list[int]:
        first = await ctx.call(fetch, key="page")
        held = sum(map(len, ctx._job.steps.values()))
        again = await ctx.call(fetch, key="page")
        assert (again.value, again.text) == (first.value, first.text)
        return [len(first.value), held]

    size, held = await result_of(store, main, fetch)
    assert size == 100_000 and held < 500


async def test_a_signal_that_was_received_before_a_restart_does_not_come_again_once_it_is_forgotten(store):
    stop, paid = Stop(), []

    @task("payer")
    async def payer(ctx: Context, _: None) -> None:
        while len(paid) < 2:
            if ctx.checkpoint is None:
                await ctx.save(await ctx.wait_signal("pay"))
                await stop()
            paid.append(ctx.checkpoint)
            await ctx.save(None, forget=True)

    async with opened(store, App(tasks=[payer])) as harness:
        handle = await harness.spawn(payer, None)
        await harness.signal(handle.id, "pay", 5)
        await stop.reached.wait()
        await crash(harness)
    stop.release()
    async with opened(store, App(tasks=[payer])) as harness:
        await harness.idle()
        assert (paid, await harness._core.storage.documents(handle.id)) == ([5], {})
        await harness.signal(handle.id, "pay", 7)
        await harness.idle()
    assert paid == [5, 7]


async def test_a_tasks_documents_are_not_forgotten_with_its_steps(store):
    orders = Document("orders", list[str], scope="task")

    @task("clerk")
    async def clerk(ctx: Context, _: None) -> list[str]:
        await ctx.wait_signal("go")
        await ctx.save(1, forget=True)
        return await ctx.document(orders)

    async with opened(store, App(tasks=[clerk])) as harness:
        handle = await harness.spawn(clerk, None)
        async with harness.transaction() as tx:
            (await tx.document(orders, handle.id)).append("tea")
        await harness.signal(handle.id, "go")
        assert await handle.wait() == ["tea"]
