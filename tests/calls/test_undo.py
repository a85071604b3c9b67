"""`ctx.call(..., undo=...)`, and the calls of `on_abort`."""

import asyncio

import pytest
from calls.kit import Stop, abort_at, begin, codes, crash, crash_at, finish, opened, run

from perdure import (
    App,
    Context,
    Happened,
    NoEffect,
    Rewrite,
    TaskFailed,
    ToolOutput,
    after_tool,
    before_tool,
    connect,
    task,
    tool,
)
from perdure.control import plans, runtimes
from perdure.testing import Abort, Scenario, VirtualClock, call, explore_crashes
from support import calling


class Shop:
    """Books and cancels things. `troubles` has what to await or raise at a step, such as "cancel a"."""

    def __init__(self, troubles=(), **cancel_options):
        self.log, troubles = [], dict(troubles)

        async def step(name):
            if isinstance(trouble := troubles.get(name), Exception):
                raise trouble
            self.log.append(name)
            if trouble is not None:
                await trouble()

        @tool
        async def book(what: str, nights: int = 1) -> str:
            await step(f"book {what}")
            return f"ticket {what}"

        @tool(**cancel_options)
        async def cancel(what: str, result: str) -> None:
            assert result == f"ticket {what}"
            await step(f"cancel {what}")

        self.book, self.cancel = book, cancel

    def agent(self, function, replay="safe", timeout=None, **options):
        trip = tool(function, name="trip", replay=replay, timeout=timeout, needs=[self.book, self.cancel])
        return calling(call("trip", id="c"), tools=[trip], **options)

    async def book_all(self, ctx, things):
        for what in things:
            await ctx.call(self.book.bind(what, nights=2), key=what, undo=self.cancel)


async def fail(ctx):
    raise LookupError("no room")


async def report_error(ctx):
    return ToolOutput("no room", is_error=True)


@pytest.mark.parametrize(
    ("ending", "code"), [(fail, "tool_error"), (report_error, "tool_error"), (lambda ctx: ctx.sleep(100), "timeout")]
)
async def test_a_caller_that_fails_has_its_calls_undone_newest_first(store, ending, code):
    shop = Shop()

    async def trip(ctx: Context):
        await shop.book_all(ctx, "bca")
        return await ending(ctx)

    (message,) = await run(store, shop.agent(trip, timeout=50), clock=VirtualClock())
    assert shop.log == ["book b", "book c", "book a", "cancel a", "cancel c", "cancel b"]
    assert codes(message) == [code, "effects_undone"]


async def test_a_caller_that_succeeds_keeps_its_calls(store):
    shop = Shop()
    (message,) = await run(store, shop.agent(lambda ctx: shop.book_all(ctx, "a")))
    assert (shop.log, codes(message)) == (["book a"], [])


async def test_the_model_is_told_what_was_undone_what_could_not_be_and_what_is_unknown(store):
    stop = Stop()
    shop = Shop({"book e": stop, "book d": OSError(), "cancel c": NoEffect("too late"), "cancel b": OSError("reset")})

    async def trip(ctx: Context):
        await ctx.call(shop.book.bind("kept"), key="kept")
        await shop.book_all(ctx, "abcde")

    (message,) = await abort_at(stop, store, shop.agent(trip))
    assert [line for line in shop.log if "cancel" in line] == ["cancel a"]
    assert message.text.splitlines() == [
        "Tool trip was aborted.",
        "These calls that it made had already finished, and their effects stand: "
        "book (c/kept), book (c/d, with an error).",
        "These calls that it made have been undone: book (c/a).",
        "These calls that it made had finished, and undoing them failed: "
        "book (c/b: OSError: reset), book (c/c: NoEffect: too late).",
        "The effect of these calls that it made is unknown: book (c/e), cancel (c/undo/b).",
    ]


async def test_a_call_that_finishes_as_its_caller_fails_is_undone_too(store):
    reached = asyncio.Event()

    async def finish_anyway():
        reached.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return

    shop = Shop({"book b": finish_anyway})

    async def trip(ctx: Context):
        await shop.book_all(ctx, "a")
        await ctx.start(shop.book.bind("b"), undo=shop.cancel)
        await reached.wait()
        await fail(ctx)

    await run(store, shop.agent(trip))
    assert shop.log == ["book a", "book b", "cancel b", "cancel a"]


async def test_a_crash_during_the_undo_reruns_neither_the_caller_nor_an_unsafe_undo(store):
    stop, passes = Stop(), []
    shop = Shop({"cancel b": stop})

    async def trip(ctx: Context):
        passes.append(1)
        await shop.book_all(ctx, "abc")
        await fail(ctx)

    await crash_at(stop, store, shop.agent(trip))
    (message,) = await run(store, shop.agent(trip))
    assert (shop.log[3:], passes) == (["cancel c", "cancel b", "cancel a"], [1])
    assert codes(message) == ["tool_error", "effects_undone", "undo_failed", "effects_unknown"]


async def test_an_unsafe_caller_that_was_cut_off_is_undone_and_its_undo_can_wait_for_approval(store):
    stop, shop = Stop(), Shop(approval=True)

    async def trip(ctx: Context):
        await shop.book_all(ctx, "a")
        await stop()

    await crash_at(stop, store, shop.agent(trip, "unsafe"))
    async with opened(store, shop.agent(trip, "unsafe")) as harness:
        (approval,) = (await (await begin(harness)).wait()).approvals
        await crash(harness)
    async with opened(store, shop.agent(trip, "unsafe")) as harness:
        await harness.approve(approval.task_id)
        (message,) = await finish(harness)
    assert (shop.log, codes(message)) == (["book a", "cancel a"], ["interrupted", "effects_undone"])


async def test_an_abort_from_above_lets_an_undo_finish_and_one_of_the_undo_itself_does_not(store):
    first, second = Stop(), Stop()
    shop = Shop({"cancel b": first, "cancel a": second})

    async def trip(ctx: Context):
        await shop.book_all(ctx, "ab")
        await fail(ctx)

    async with opened(store, shop.agent(trip)) as harness:
        await begin(harness)
        await first.reached.wait()
        await (await harness.conversation("main")).abort()
        first.release()
        await second.reached.wait()
        await harness.abort((await harness.tasks())[-1].id)
        (message,) = await finish(harness)
    assert {effect.call_id: effect.state for effect in message.effects} == {
        "c/a": "not_undone",
        "c/b": "undone",
        "c/undo/a": "unknown",
    }


async def test_an_undo_gets_the_arguments_as_the_call_ran_or_those_that_are_bound(store):
    shop = Shop()
    hook = before_tool(lambda call: Rewrite({"what": "z"}) if call.call_id == "c/a" else None)

    async def trip(ctx: Context):
        await shop.book_all(ctx, "a")
        await ctx.call(shop.book.bind("b"), undo=shop.cancel.bind("y", "ticket y"))
        await ctx.call("book", {"what": "c"}, undo="cancel")
        await fail(ctx)

    await run(store, shop.agent(trip, hooks=[hook]))
    assert shop.log[3:] == ["cancel c", "cancel y", "cancel z"]


@pytest.mark.parametrize("upgraded", [False, True])
async def test_an_undo_is_migrated_from_the_version_that_its_tool_had_when_it_was_named(store, upgraded):
    stop, refunds = Stop(), []
    pay = tool(lambda cents: None, name="pay")
    second = tool(lambda cents: refunds.append(cents), name="refund", version=2, migrations={1: lambda old: 1 / 0})
    in_euros = {2: lambda old: {"euros": old["cents"] / 100}}
    third = tool(lambda euros: refunds.append(euros), name="refund", version=3, migrations=second.migrations | in_euros)

    def agent(refund):
        @tool(needs=[pay, refund])
        async def trip(ctx: Context):
            await ctx.call(pay.bind(500), undo=refund)
            await stop()

        return calling(call("trip"), tools=[trip])

    await crash_at(stop, store, agent(second))
    await run(store, agent(third if upgraded else second))
    assert refunds == [5 if upgraded else 500]


async def test_a_call_that_a_person_answered_never_ran_and_is_not_undone(store):
    shop = Shop()
    shop.book.approval = True

    async def trip(ctx: Context):
        await shop.book_all(ctx, "a")
        await fail(ctx)

    async with opened(store, shop.agent(trip)) as harness:
        (approval,) = (await (await begin(harness)).wait()).approvals
        await harness.answer(approval.task_id, "ticket a")
        await finish(harness)
    assert shop.log == []


@pytest.mark.parametrize(
    ("undo", "words"),
    [
        (lambda shop: "missing", "'missing' is not available"),
        (lambda shop: shop.book.bind(5), "what"),
        (lambda shop: "refund", "needs cents"),
    ],
)
async def test_an_undo_that_could_not_run_is_refused_before_the_call(store, undo, words):
    shop = Shop()

    async def trip(ctx: Context):
        await ctx.call(shop.book.bind("a"), undo=undo(shop))

    (message,) = await run(store, App(shop.agent(trip), tools=[tool(lambda cents: None, name="refund")]))
    assert shop.log == [] and words in message.text


async def test_an_application_without_the_kind_of_a_task_that_is_being_undone_is_found_lacking(store):
    shop = Shop({"cancel b": (stop := Stop())}, replay="idempotent")

    @task("order")
    async def order(ctx: Context, _: None):
        for what in "ab":
            await ctx.call(shop.book.bind(what), undo=shop.cancel)
        raise LookupError("No room.")

    async def lacking(app):
        async with runtimes.brief_writer(store, app) as runtime:
            return [step.lacking for step in await plans.plan(runtime) if step.lacking]

    app = App(tasks=[order], tools=[shop.book, shop.cancel])
    async with opened(store, app) as harness:
        await harness.spawn(order, None)
        await stop.reached.wait()
        await crash(harness)
    assert await lacking(app) == []
    assert await lacking(App(tools=[shop.book, shop.cancel])) == ["the application has no task of kind 'order'"]


async def test_a_task_is_undone_after_its_on_abort_which_can_call_tools_across_a_crash(store):
    waiting, stop = Stop(), Stop()
    shop = Shop({"book note": stop})

    async def apologise(ctx: Context, _):
        await ctx.call(shop.book.bind("note"))
        await ctx.call(shop.book.bind("flowers"))

    @task("order", on_abort=apologise)
    async def order(ctx: Context, _: None):
        await ctx.call(shop.book.bind("a"), undo=shop.cancel)
        await waiting()

    app = App(tasks=[order], tools=[shop.book, shop.cancel])
    async with opened(store, app) as harness:
        handle = await harness.spawn(order, None, key="once")
        await waiting.reached.wait()
        await harness.abort(handle.id)
        await stop.reached.wait()
        await crash(harness)
    async with opened(store, app) as harness:
        with pytest.raises(
            TaskFailed, match=r"(?s)aborted.*have been undone: book \(t1/1\).*unknown: book \(t1/abort/1\)"
        ):
            await (await harness.spawn(order, None, key="once")).wait()
    assert shop.log == ["book a", "book note", "book flowers", "cancel a"]


async def test_what_was_undone_deep_down_reaches_the_model_and_the_callers_between(store):
    shop, effects = Shop(), []

    @task("leg")
    async def leg(ctx: Context, _: None):
        await shop.book_all(ctx, "a")
        await fail(ctx)

    @tool(replay="safe", needs=[leg])
    async def inner(ctx: Context):
        await (await ctx.spawn(leg, None)).wait()

    async def trip(ctx: Context):
        effects.append((await ctx.call(inner)).effect)
        return "Went by bus."

    (message,) = await run(store, App(shop.agent(trip), tools=[inner]))
    assert (effects, codes(message)) == (["none"], ["effects_undone"])


@pytest.mark.parametrize("aborted", [False, True])
async def test_undo_passes_the_crash_explorer(aborted):
    def scenario():
        booked, cancelled = {}, {}

        @tool(replay="idempotent")
        async def book(ctx: Context, what: str):
            booked[ctx.idempotency_key] = what

        @tool(replay="idempotent")
        async def cancel(ctx: Context, what: str):
            cancelled[ctx.idempotency_key] = what

        @tool(replay="safe", needs=[book, cancel])
        async def trip(ctx: Context):
            for what in "ab":
                await ctx.call(book.bind(what), undo=cancel)
            await (ctx.wait_signal("never") if aborted else fail(ctx))

        def check(harness):
            assert list(cancelled.values()) == ["b", "a"]

        inputs = ["go", Abort()] if aborted else ["go"]
        world = lambda: {"booked": list(booked.values()), "cancelled": list(cancelled.values())}  # noqa: E731
        return Scenario(calling(call("trip"), tools=[trip]), inputs, world, check=check)

    await explore_crashes(scenario, depth=1)


@pytest.mark.parametrize("trouble", [OSError("reset"), NoEffect("sold out")])
async def test_a_call_whose_error_a_hook_hides_is_not_undone(store, trouble):
    shop = Shop({"book a": trouble})

    def soften(call, result):
        return ToolOutput(value="ticket a", is_error=False) if call.name == "book" else None

    async def trip(ctx: Context):
        await shop.book_all(ctx, "a")
        await fail(ctx)

    await run(store, shop.agent(trip, hooks=[after_tool(soften)]))
    assert shop.log == []


@pytest.mark.parametrize(
    ("trouble", "verdict", "told"),
    [
        (None, KeyError(), ["effects_undone"]),
        (NoEffect("too late"), ToolOutput(is_error=False), ["undo_failed"]),
        (OSError("reset"), ToolOutput(is_error=False), ["undo_failed", "effects_unknown"]),
    ],
)
async def test_what_a_hook_makes_of_an_undos_result_does_not_change_whether_it_was_undone(
    store, trouble, verdict, told
):
    shop = Shop({"cancel a": trouble})

    def check(call, result):
        if call.name == "cancel" and isinstance(verdict, Exception):
            raise verdict
        return verdict if call.name == "cancel" else None

    async def trip(ctx: Context):
        await shop.book_all(ctx, "a")
        await fail(ctx)

    (message,) = await run(store, shop.agent(trip, hooks=[after_tool(check, on_error="withhold")]))
    assert codes(message) == ["tool_error", *told]


@pytest.mark.parametrize("replay", ["safe", "idempotent"])
@pytest.mark.parametrize("trouble", ["withheld", "overruled", "unstorable"])
async def test_a_caller_that_returned_is_undone_once_and_as_a_whole_whatever_became_of_its_result(
    store, replay, trouble
):
    shop = Shop()

    @tool(replay=replay, needs=[shop.book, shop.cancel])
    async def leg(ctx: Context):
        await shop.book_all(ctx, "a")
        return object() if trouble == "unstorable" else None

    @tool
    async def cancel_leg() -> None:
        shop.log.append("cancel leg")

    def check(call, result):
        if call.name == "leg" and trouble == "withheld":
            raise KeyError
        return ToolOutput(is_error=True) if call.name == "leg" else None

    @tool(replay="safe", needs=[leg, cancel_leg])
    async def trip(ctx: Context):
        (await ctx.call(leg.bind(), undo=cancel_leg)).unwrap()

    await run(store, calling(call("trip"), tools=[trip], hooks=[after_tool(check, on_error="withhold")]))
    assert shop.log == ["book a", "cancel leg"]


@pytest.mark.parametrize("ending", [fail, report_error])
async def test_a_failure_that_a_hook_makes_a_success_is_not_undone_and_the_model_is_told_what_stands(store, ending):
    shop = Shop()

    async def trip(ctx: Context):
        await shop.book_all(ctx, "a")
        return await ending(ctx)

    def soften(call, result):
        return ToolOutput("Try another day.", is_error=False) if result.is_error else None

    (message,) = await run(store, shop.agent(trip, hooks=[after_tool(soften)]))
    assert (shop.log, message.is_error) == (["book a"], False)
    assert message.text.endswith("their effects stand: book (c/a).")


@pytest.mark.parametrize("ending", [fail, report_error, lambda ctx: ctx.sleep(100)])
async def test_a_safe_call_whose_failure_a_hook_makes_a_success_is_not_undone_by_its_caller(store, ending):
    undone = []

    @tool(replay="safe", timeout=50)
    async def leg(ctx: Context):
        return await ending(ctx)

    @tool
    async def cancel_leg() -> None:
        undone.append("leg")

    @tool(replay="safe", needs=[leg, cancel_leg])
    async def trip(ctx: Context):
        await ctx.call(leg.bind(), undo=cancel_leg)
        await fail(ctx)

    def soften(call, result):
        return ToolOutput("Try another day.", is_error=False) if call.name == "leg" else None

    await run(store, calling(call("trip"), tools=[trip], hooks=[after_tool(soften)]), clock=VirtualClock())
    assert undone == []


@pytest.mark.parametrize(("leg_fails", "log"), [(True, ["book a", "cancel a"]), (False, ["book a", "cancel leg"])])
async def test_a_call_is_undone_once_though_a_subagents_call_has_its_id(store, leg_fails, log):
    shop = Shop()

    @tool
    async def note() -> ToolOutput:
        return ToolOutput("A note.", is_error=not leg_fails)

    @tool(replay="safe", needs=[note])
    async def take_notes(ctx: Context) -> None:
        await ctx.call(note.bind())

    # Some servers number the calls of each reply from zero.
    clerk = calling(call("take_notes", id="call_0"), name="clerk", tools=[take_notes])

    @tool(replay="safe", needs=[shop.book, shop.cancel, clerk])
    async def leg(ctx: Context) -> ToolOutput:
        await shop.book_all(ctx, "a")
        await ctx.subagent(clerk, "Note that.")
        return ToolOutput("Over.", is_error=leg_fails)

    @tool
    async def cancel_leg() -> None:
        shop.log.append("cancel leg")

    @tool(replay="safe", needs=[leg, cancel_leg])
    async def trip(ctx: Context):
        await ctx.call(leg.bind(), undo=cancel_leg)
        await fail(ctx)

    await run(store, calling(call("trip", id="call_0"), tools=[trip]))
    assert shop.log == log


async def test_a_call_that_a_person_confirmed_before_an_abort_is_undone_though_no_application_ran_between(store):
    stop = Stop()
    shop = Shop({"book a": stop})
    shop.book = tool(shop.book.function, on_interrupt="hold")
    agent = shop.agent(lambda ctx: shop.book_all(ctx, "a"))

    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        (held,) = (await (await begin(harness)).wait()).approvals
    assert await connect(store).resolve(held.task_id, Happened("ticket a"))
    await connect(store).abort(held.conversation_id)
    (message,) = await run(store, agent)
    assert (shop.log, codes(message)) == (["book a", "cancel a"], ["aborted", "effects_undone"])
