"""Hooks and the application's other functions can neither destroy an outcome nor defeat an abort."""

import asyncio
import sys
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass

import pytest
from calls.kit import Stop, begin, codes, crash_at, finish, opened, run

from perdure import (
    App,
    Context,
    Harness,
    TaskFailed,
    after_request,
    after_tool,
    before_request,
    before_tool,
    on_run_end,
    on_run_start,
    task,
    tool,
)
from perdure.testing import VirtualClock, call
from support import ask, calling, tool_messages


class Sandbox:
    def __init__(self, create=None, destroy=None):
        self.create = create or (lambda context: asyncio.sleep(0, "box"))
        self.destroy = destroy or (lambda context, id: asyncio.sleep(0))


def paying(tool_options=None, **options):
    return calling(call("pay"), tools=[tool(lambda: "paid", name="pay", **tool_options or {})], **options)


PLACES = {
    "prepare": lambda code: paying({"prepare": code}),
    "approval": lambda code: paying({"approval": code}),
    "instructions": lambda code: paying(instructions=code),
    "create": lambda code: paying(sandbox=Sandbox(create=code)),
    "destroy": lambda code: paying(sandbox=Sandbox(destroy=code)),
    **{
        hook.__name__: lambda code, hook=hook: paying(hooks=[hook(code)])
        for hook in (on_run_start, before_request, after_request, before_tool, after_tool, on_run_end)
    },
}
AFTER_THE_EFFECT = ("after_tool", "on_run_end", "destroy")


class Hang:
    """Code that doesn't return until the test is over, and if `deaf` ignores its cancellation."""

    def __init__(self, deaf):
        self.stop, self.deaf = Stop(), deaf

    async def __call__(self, *ignored):
        while not self.stop.released.is_set():
            with suppress(*[asyncio.CancelledError] * self.deaf):
                await self.stop()


@pytest.mark.parametrize("deaf", [False, True], ids=["hanging", "deaf"])
@pytest.mark.parametrize("place", PLACES)
async def test_code_that_hangs_neither_defeats_an_abort_nor_loses_a_result(store, place, deaf):
    hang, clock = Hang(deaf), VirtualClock(autojump=False, patience=0.005)
    async with opened(store, PLACES[place](hang), clock=clock) as harness:
        submission = await begin(harness)
        await hang.stop.reached.wait()
        await submission.abort()
        clock.autojump = True
        result = await asyncio.wait_for(submission.wait(), 10)
        messages = await tool_messages(harness)
        hang.stop.release()
    assert result.reason == (None if place in ("on_run_end", "destroy") else "aborted")
    assert [message.text for message in messages if message.effects] == ["paid"] * (place in AFTER_THE_EFFECT)


async def cancelled(*ignored):
    future = asyncio.Future()
    future.cancel()
    await future


async def cancels_itself(*ignored):
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


async def exits(*ignored):
    sys.exit(3)


async def exits_beside(*ignored):
    await asyncio.gather(exits(), asyncio.sleep(0))


@pytest.mark.parametrize("escape", [cancelled, cancels_itself, exits, exits_beside, lambda *ignored: sys.exit(3)])
@pytest.mark.parametrize("place", PLACES)
async def test_leaked_cancellation_or_exit_is_an_error_like_any_other(place, escape):
    async def ending(code):
        async with Harness.open(":memory:", PLACES[place](code)) as harness:
            result = await ask(harness)
            return result.status, result.reason, [(codes(m), m.effects) for m in await tool_messages(harness)]

    def comparable(status, reason, messages):
        return status, reason, [(codes, [effect.state for effect in effects]) for codes, effects in messages]

    assert comparable(*await ending(escape)) == comparable(*await ending(lambda *ignored: 1 / 0))


@dataclass
class Receipt:
    def __post_init__(self):
        if asyncio.current_task().get_name() == "reader":
            sys.exit(3)


async def test_exit_while_a_nested_calls_value_is_read_in_a_task_of_its_own_is_the_callers_error(store):
    @tool
    async def pay() -> Receipt:
        return Receipt()

    @tool
    async def order(ctx: Context) -> None:
        await asyncio.create_task(ctx.call(pay), name="reader")

    (message,) = await run(store, calling(call("order"), tools=[order, pay]))
    assert "sys.exit(3)" in message.text


async def test_hook_that_hangs_after_an_abort_leaves_the_sandbox_its_own_time(store):
    stop, hang, destroyed, clock = Stop(), Hang(False), [], VirtualClock(patience=0.005)

    async def destroy(context, id):
        await clock.sleep(4)
        destroyed.append(id)

    agent = paying(sandbox=Sandbox(destroy=destroy), hooks=[before_tool(stop), after_tool(hang), on_run_end(hang)])
    async with opened(store, agent, clock=clock) as harness:
        submission = await begin(harness)
        await stop.reached.wait()
        await submission.abort()
        assert ((await asyncio.wait_for(submission.wait(), 10)).reason, destroyed) == ("aborted", ["box"])


async def test_slow_hook_has_no_limit_without_an_abort(store):
    clock = VirtualClock(patience=0.005)

    async def slow(call, result):
        await clock.sleep(3600)
        return "checked"

    assert [message.text for message in await run(store, paying(hooks=[after_tool(slow)]), clock=clock)] == ["checked"]


@pytest.mark.parametrize("deaf", [False, True], ids=["hanging", "deaf"])
async def test_reconcile_that_hangs_does_not_defeat_an_abort(store, deaf):
    stop, hang = Stop(), Hang(deaf)

    async def check():
        await hang()

    @tool(reconcile=check)
    async def pay():
        await stop()

    await crash_at(stop, store, calling(call("pay"), tools=[pay]))
    async with opened(store, calling(tools=[pay]), clock=VirtualClock(patience=0.005)) as harness:
        await hang.stop.reached.wait()
        await (await begin(harness)).abort()
        (message,) = await asyncio.wait_for(finish(harness), 10)
        hang.stop.release()
    assert [effect.state for effect in message.effects] == ["unknown"]


async def waits_for_a_day(ctx, input):
    await ctx.sleep(86_400)
    raise ValueError("a day later")


@pytest.mark.parametrize(
    ("on_abort", "said"),
    [
        (lambda ctx, input: asyncio.Event().wait(), "still running 5 seconds after the abort"),
        (cancelled, "raised CancelledError"),
        (exits_beside, r"sys.exit\(3\)"),
        (waits_for_a_day, "a day later"),
    ],
)
async def test_on_abort_is_bounded_but_for_its_durable_waits_and_its_task_ends_as_aborted(store, on_abort, said):
    @task("order", on_abort=on_abort)
    async def order(ctx: Context, _: None) -> None:
        await ctx.wait_signal("never")

    async with opened(store, App(tasks=[order]), clock=VirtualClock(patience=0.005)) as harness:
        handle = await harness.spawn(order, None)
        await harness.abort(handle.id)
        with pytest.raises(TaskFailed, match=f"aborted.*on_abort failed.*{said}"):
            await asyncio.wait_for(handle.wait(), 10)


async def test_variable_that_an_async_hook_sets_reaches_the_tool_and_the_next_hook(store):
    user, tokens = ContextVar("user"), []

    async def enter(call):
        tokens.append(user.set("ann"))

    async def leave(call, result):
        user.reset(tokens.pop())
        return f"{result.text}, then {user.get('nobody')}"

    hooks = [before_tool(enter), after_tool(leave)]
    (message,) = await run(store, calling(call("who"), tools=[tool(lambda: user.get(), name="who")], hooks=hooks))
    assert message.text == "ann, then nobody"


async def test_loop_has_its_own_task_factory_during_a_harness_and_after_it(store):
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    loop.set_task_factory(factory)
    try:
        (message,) = await run(store, calling(call("leave"), tools=[tool(lambda: exits_beside(), name="leave")]))
        assert (codes(message), "exits" in made, loop.get_task_factory()) == (["tool_error"], True, factory)
    finally:
        loop.set_task_factory(None)
