"""What becomes of a call that a crash, a close, an abort or a timeout cuts off."""

import asyncio
import threading

import pytest
from calls.kit import (
    Source,
    Stop,
    abort_at,
    begin,
    calls_of,
    codes,
    crash,
    crash_at,
    finish,
    held_writes,
    opened,
    recorded_writes,
    run,
    subscribed,
    until,
)

from perdure import (
    Agent,
    App,
    Context,
    Diagnostic,
    DidNotHappen,
    Happened,
    Limits,
    Rewrite,
    ToolOutput,
    after_tool,
    before_tool,
    on_run_end,
    tool,
)
from perdure.testing import Scenario, ScriptedModel, VirtualClock, call, explore_crashes, reply
from support import ask, calling, tool_messages

UNKNOWN = "effect is unknown"


def sender(stop, sent, **options):
    @tool(**options)
    async def send(ctx: Context, to: str) -> str:
        sent.append(to)
        ctx.write("connected")
        await ctx.details({"step": 1})
        await stop()
        return "sent"

    return send


def sending(stop, sent, hooks=(), **options):
    return calling(call("send", {"to": "ann"}, id="c1"), tools=[sender(stop, sent, **options)], hooks=hooks)


@pytest.mark.parametrize("replay", ["safe", "idempotent"])
async def test_replay_safe_call_runs_again_with_its_stored_arguments_and_skips_its_gates(store, replay):
    stop, sent, gates = Stop(), [], []
    rewrite = before_tool(lambda call: gates.append("hook") or Rewrite({"to": f"ann-{len(gates)}"}))
    agent = sending(stop, sent, [rewrite], replay=replay, approval=lambda call: gates.append("approval"))
    await crash_at(stop, store, agent)
    (message,) = await run(store, agent)
    assert (message.text, sent, gates) == ("sent", ["ann-1", "ann-1"], ["hook", "approval"])


@pytest.mark.parametrize(("stored", "current"), [("unsafe", "unsafe"), ("unsafe", "safe"), ("idempotent", "unsafe")])
async def test_call_is_reported_interrupted_unless_both_policies_allow_a_rerun(store, stored, current):
    stop, sent, hooked = Stop(), [], []
    await crash_at(stop, store, sending(stop, sent, replay=stored))
    hooks = [after_tool(lambda call, result: hooked.append(codes(result)))]
    (message,) = await run(store, sending(stop, sent, hooks, replay=current))
    assert (sent, codes(message), message.details, hooked) == (["ann"], ["interrupted"], {"step": 1}, [["interrupted"]])
    assert message.text.startswith("connected\nTool send was interrupted.")
    assert UNKNOWN in message.text


@pytest.mark.parametrize("tools", [[], [tool(lambda to, cc: "ran", name="send", replay="safe")]])
async def test_safe_call_is_reported_interrupted_if_its_tool_is_gone_or_its_arguments_no_longer_fit(store, tools):
    stop = Stop()
    await crash_at(stop, store, sending(stop, [], replay="safe"))
    (message,) = await run(store, calling(tools=tools))
    assert codes(message) == ["interrupted"]


async def test_unsafe_call_that_had_not_started_simply_runs(store):
    gate, free, sent = Stop(), Stop(), []
    free.release()
    agent = sending(free, sent, [before_tool(gate)])
    await crash_at(gate, store, agent)
    assert sent == []
    (message,) = await run(store, agent)
    assert (message.text, sent) == ("sent", ["ann"])


async def test_close_between_intent_and_start_keeps_the_approved_arguments_and_the_one_start(store):
    free, sent, names = Stop(), [], iter(["approved", "never approved"])
    free.release()
    agent = sending(free, sent, [before_tool(lambda call: Rewrite({"to": next(names)}))], approval=True)
    async with opened(store, agent) as harness:
        (approval,) = (await (await begin(harness)).wait()).approvals
        storage = harness._core.storage
        write = storage.write

        async def close_during_the_intent(batch):
            harness._core.closing |= any(b'"started"' in row.body for row in batch.tasks.values())
            await write(batch)

        storage.write = close_during_the_intent
        async with await subscribed(harness) as stream:
            await harness.approve(approval.task_id)
            await until(stream, "tool_start")
    assert sent == []
    async with opened(store, agent, resume=False) as harness, await subscribed(harness) as stream:
        await harness.resume()
        assert "tool_start" not in [event.type for event in await until(stream, "run_end")]
    assert sent == ["approved"]


async def test_idempotency_key_is_random_synced_first_and_the_same_on_every_retry_and_rerun(store):
    stop, keys, batches = Stop(), {}, []

    @tool(replay="idempotent", retries=1)
    async def charge(ctx: Context):
        seen = keys.setdefault(ctx.call_id, [])
        seen.append(ctx.idempotency_key)
        key = ctx.idempotency_key.encode()
        assert next(b.sync for b in batches if any(key in row.body for row in b.tasks.values()))
        if ctx.call_id == "flaky":
            if len(seen) == 1:
                raise ConnectionError
            await stop()

    @tool(replay="safe")
    async def look(ctx: Context):
        return repr(ctx.idempotency_key)

    agent = calling(call("charge", id="flaky"), call("charge", id="other"), call("look"), tools=[charge, look])
    async with opened(store, agent, clock=VirtualClock()) as harness:
        batches = recorded_writes(harness)
        await begin(harness)
        await stop.reached.wait()
        await crash(harness)
    stop.release()
    messages = await run(store, agent)
    assert [(m.is_error, m.text) for m in messages] == [(False, ""), (False, ""), (False, "None")]
    assert keys["flaky"] == [keys["flaky"][0]] * 3
    assert keys["other"][0] != keys["flaky"][0]


async def test_unsafe_call_behind_a_gate_starts_only_after_its_intent_is_synced(store):
    @tool
    async def send():
        return next(b.sync for b in batches if any(b'"started"' in row.body for row in b.tasks.values()))

    async with opened(store, calling(call("send"), tools=[send], hooks=[before_tool(lambda call: None)])) as harness:
        batches = recorded_writes(harness)
        assert [message.text for message in await finish(harness)] == ["true"]


async def test_retry_is_the_same_task_finds_its_nested_calls_and_ends_when_its_retries_are_spent(store):
    tries, sent = [], []

    @tool(replay="safe", retries=2)
    async def flaky(ctx: Context):
        tries.append((ctx.task_id, (await ctx.call("send")).task_id))
        ctx.write(f"try {len(tries)}")
        raise ConnectionError

    agent = calling(call("flaky"), tools=[flaky, tool(lambda: sent.append(1), name="send")])
    (message,) = await run(store, agent, clock=VirtualClock())
    assert (tries, sent) == ([tries[0]] * 3, [1])
    assert message.text.startswith("try 3\nConnectionError")


async def test_timeout_leaves_out_the_wait_for_a_person(store):
    clock = VirtualClock(autojump=False)

    @tool(replay="safe", timeout=10)
    async def outer(ctx: Context):
        return (await ctx.call("middle")).unwrap()

    @tool(replay="safe", timeout=10)
    async def middle(ctx: Context):
        return (await ctx.call("inner")).unwrap()

    inner = tool(lambda: "ran", name="inner", approval=True, timeout=10)
    async with opened(store, calling(call("outer"), tools=[outer, middle, inner]), clock=clock) as harness:
        (approval,) = (await (await begin(harness)).wait()).approvals
        clock.advance(1000)
        await clock.settle()
        await harness.approve(approval.task_id)
        assert [message.text for message in await finish(harness)] == ["ran"]


async def test_timeout_counts_again_once_the_person_has_decided(store):
    @tool(replay="safe", timeout=10)
    async def outer(ctx: Context):
        await ctx.call("send", {"to": "ann"})

    agent = calling(call("outer"), tools=[outer, sender(Stop(), [], approval=True)])
    async with opened(store, agent, clock=VirtualClock()) as harness:
        await harness.approve((await (await begin(harness)).wait()).approvals[0].task_id)
        assert [codes(message) for message in await finish(harness)] == [["timeout", "effects_unknown"]]


async def test_timeout_leaves_out_the_wait_for_a_slot(store):
    clock = VirtualClock()

    @tool(timeout=10, concurrency=1)
    async def slow():
        await clock.sleep(8)

    @tool(replay="safe", timeout=10)
    async def outer(ctx: Context):
        (await ctx.call(slow)).unwrap()

    messages = await run(store, calling(call("slow"), call("slow"), call("outer"), tools=[slow, outer]), clock=clock)
    assert [codes(message) for message in messages] == [[], [], []]


@pytest.mark.parametrize(("replay", "unknown"), [("unsafe", True), ("idempotent", True), ("safe", False)])
async def test_abort_of_a_started_call_says_whether_its_effect_is_unknown(store, replay, unknown):
    stop = Stop()
    (message,) = await abort_at(stop, store, sending(stop, [], replay=replay))
    assert (codes(message), UNKNOWN in message.text) == (["aborted"], unknown)


async def test_abort_between_validation_and_intent_says_that_the_call_was_not_run(store):
    sent = []

    async def abort_now(call):
        # The mark is in memory at once, but cancels this hook only when it is stored.
        with held_writes(harness) as writing:
            aborting.append(asyncio.ensure_future(harness.abort(call.task_id)))
            await writing.reached.wait()

    aborting = []
    async with opened(store, sending(Stop(), sent, [before_tool(abort_now)])) as harness:
        (message,) = await finish(harness)
    assert (sent, codes(message), message.effects) == ([], ["aborted"], ())
    assert "not run" in message.text


async def test_timeout_of_an_unsafe_call_is_an_unknown_effect_and_tells_its_thread(store):
    clock, entered, told = VirtualClock(autojump=False), threading.Event(), []
    leave, left = threading.Event(), threading.Event()

    @tool(timeout=3)
    def stuck(ctx: Context):
        entered.set()
        leave.wait()
        told.append(ctx.cancelled)
        left.set()

    async with opened(store, calling(call("stuck"), tools=[stuck]), clock=clock) as harness:
        await begin(harness)
        await asyncio.to_thread(entered.wait)
        clock.advance(3)
        (message,) = await finish(harness)
        leave.set()
        await asyncio.to_thread(left.wait)
    assert (codes(message), told) == (["timeout"], [True])
    assert UNKNOWN in message.text


async def test_unsafe_call_that_ignores_its_abort_is_left_behind_as_unknown(store):
    stop = Stop()

    @tool
    async def stubborn():
        while not stop.released.is_set():
            try:
                await stop()
            except asyncio.CancelledError:
                continue
        return "too late"

    async with opened(store, calling(call("stubborn"), tools=[stubborn]), clock=VirtualClock()) as harness:
        submission = await begin(harness)
        await stop.reached.wait()
        await submission.abort()
        await submission.wait()
        stop.release()
        (message,) = await finish(harness)
    assert UNKNOWN in message.text


async def test_unsafe_call_that_outlasts_a_close_is_an_unknown_effect(store):
    stop, sent = Stop(), []
    async with opened(store, sending(stop, sent), grace=0) as harness:
        await begin(harness)
        await stop.reached.wait()
    (message,) = await run(store, sending(stop, sent))
    assert (sent, codes(message)) == (["ann"], ["interrupted"])
    assert UNKNOWN in message.text


async def test_call_that_crashes_keep_cutting_off_ends_with_restart_limit(store):
    sent = []
    for _ in range(Limits().restarts):
        stop = Stop()
        await crash_at(stop, store, sending(stop, sent, replay="idempotent"))
    (message,) = await run(store, sending(stop, sent, replay="idempotent"))
    assert (codes(message), len(sent)) == (["restart_limit"], Limits().restarts)
    assert UNKNOWN in message.text


def fails(to):
    raise OSError("the mail server is down")


async def finds_it(ctx: Context, to: str):
    return Happened(f"found the mail to {to} under {len(ctx.idempotency_key)} characters")


@pytest.mark.parametrize(
    ("reconcile", "text", "sends"),
    [
        (finds_it, "found the mail to ann under 32 characters", 1),
        (lambda to: DidNotHappen(), "sent", 2),
        (lambda to: None, UNKNOWN, 1),
        (lambda to: False, UNKNOWN, 1),
        (fails, UNKNOWN, 1),
    ],
)
async def test_reconcile_decides_on_an_interrupted_call(store, reconcile, text, sends):
    stop, sent = Stop(), []
    agent = sending(stop, sent, reconcile=reconcile)
    await crash_at(stop, store, agent)
    (message,) = await run(store, agent)
    assert text in message.text
    assert (len(sent), message.is_error) == (sends, text == UNKNOWN)


@pytest.mark.parametrize(
    ("verdict", "text", "sends"), [(Happened("by hand"), "by hand", 1), (DidNotHappen(), "sent", 2), (None, UNKNOWN, 1)]
)
async def test_held_call_waits_across_restarts_for_a_person_to_resolve_it(store, verdict, text, sends):
    stop, sent = Stop(), []
    agent = sending(stop, sent, on_interrupt="hold", reconcile=lambda to: None)
    await crash_at(stop, store, agent)
    for last in (False, True):
        async with opened(store, agent) as harness:
            (held,) = (await (await begin(harness)).wait()).approvals
            assert (held.reason, await harness.approve(held.task_id)) == ("interrupted", False)
            if last:
                assert await harness.resolve(held.task_id, verdict)
                (message,) = await finish(harness)
    assert text in message.text
    assert len(sent) == sends


async def test_verdict_on_one_interruption_does_not_decide_the_next(store):
    first, second, sent = Stop(), Stop(), []
    await crash_at(first, store, sending(first, sent, on_interrupt="hold"))
    async with opened(store, sending(second, sent, on_interrupt="hold")) as harness:
        (held,) = (await (await begin(harness)).wait()).approvals
        await harness.resolve(held.task_id, DidNotHappen())
        await second.reached.wait()
        await crash(harness)
    async with opened(store, sending(first, sent, on_interrupt="hold")) as harness:
        assert (await (await begin(harness)).wait()).status == "waiting"
    assert len(sent) == 2


async def test_reconcile_looks_only_once_the_nested_calls_have_ended(store):
    stop, seen = Stop(), []

    async def look():
        seen.extend(task.status for task in await calls_of(harness))

    @tool(reconcile=look)
    async def outer(ctx: Context):
        await ctx.call("send", {"to": "ann"})

    agent = calling(call("outer"), tools=[outer, sender(stop, [])])
    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        await finish(harness)
    assert seen[1] == "terminal"


async def test_an_unsafe_caller_that_runs_again_gets_its_cut_off_call_back_as_aborted(store):
    stop, seen = Stop(), []

    @tool(reconcile=lambda: DidNotHappen())
    async def outer(ctx: Context):
        seen.append((await ctx.call("send", {"to": "ann"})).diagnostics[-1].code)

    agent = calling(call("outer"), tools=[outer, sender(stop, [], replay="safe")])
    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        await finish(harness)
    assert seen == ["aborted"]


async def test_reruns_keep_to_their_tools_concurrency(store):
    everyone, running, counts = asyncio.Barrier(4), set(), []

    async def before():
        await everyone.wait()
        await asyncio.Event().wait()

    async def after(ctx: Context):
        running.add(ctx.task_id)
        await ctx.details(None)
        counts.append(len(running))
        running.remove(ctx.task_id)

    async with opened(store, calling(*[call("work")] * 3, tools=[tool(before, name="work", replay="safe")])) as harness:
        await begin(harness)
        await everyone.wait()
        await crash(harness)
    await run(store, calling(tools=[tool(after, name="work", replay="safe", concurrency=1)]))
    assert counts == [1, 1, 1]


def persistent(tools, *calls, **options):
    """An agent that makes one of these calls in each turn."""
    script = ScriptedModel(lambda request: reply(calls[request.turn]) if request.turn < len(calls) else "done")
    return Agent(script, tools=tools, **options)


async def test_repeat_of_an_unknown_effect_needs_approval_in_that_run_only(store):
    stop, sent = Stop(), []
    agent = persistent([sender(stop, sent)], *(call("send", {"to": to}) for to in ("ann", "bob", "ann")))
    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        (approval,) = (await (await begin(harness)).wait()).approvals
        assert (approval.reason, sent) == ("repeat", ["ann", "bob"])
        await harness.approve(approval.task_id)
        await finish(harness)
        assert (await ask(harness)).status == "done"
    assert len(sent) == 6


@pytest.mark.parametrize("continuations", [1, 2])
async def test_run_that_continues_another_guards_its_unknown_effects_at_every_crash_point(continuations):
    def scenario():
        sent = []

        @tool
        async def send() -> ToolOutput:
            sent.append("mail")
            return ToolOutput(is_error=True, diagnostics=[Diagnostic("error", "interrupted", "The line went dead.")])

        def script(request):
            replies = sum(message.role == "assistant" for message in request.messages)
            return reply(call("send" if replies in (0, continuations) else "look"))

        async def go_on(harness):
            chat = await harness.conversation("main")
            for number, input in enumerate(["go", *[None] * continuations]):
                await (await chat.submit(input, request_id=str(number))).wait()

        async def check(harness):
            assert len(sent) <= 1 and codes((await tool_messages(harness))[-1]) == ["denied"]

        return Scenario(Agent(ScriptedModel(script), tools=[send], max_turns=1), [go_on], check=check)

    await explore_crashes(scenario, depth=1)


@pytest.mark.parametrize("between", ["nudge", "summary", "omission"])
@pytest.mark.parametrize("continuations", [1, 2])
async def test_run_that_continues_another_guards_unknown_effects_whatever_became_of_the_context(
    store, between, continuations
):
    stop, sent = Stop(), []
    send = reply(call("send", {"to": "ann"}))
    # An empty reply is answered with a message of the harness's, which no person wrote.
    replies = [send, "" if between == "nudge" else reply(call("look")), reply(call("look"))]
    agent = Agent(ScriptedModel(lambda _: replies.pop(0)), tools=[sender(stop, sent)], max_turns=3)
    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        await harness.idle()
        chat = await harness.conversation("main")
        if between == "summary":
            replies.append("We were sending mail.")
            assert await chat.compact()
        elif between == "omission":
            await chat.omit((await chat.entries())[2].seq)
        replies += [reply(call("look"))] * 3 * (continuations - 1) + [send, "Done."]
        for _ in range(continuations):
            result = await (await chat.submit(None)).wait()
        assert sent == ["ann"] and [each.reason for each in result.approvals] == ["repeat"]


@pytest.mark.parametrize("replay", ["unsafe", "idempotent"])
async def test_repeat_is_recognised_though_its_tools_source_was_away_at_the_restart(store, replay):
    stop, sent = Stop(), []

    @tool(replay=replay)
    async def send(to: str, cc: str | None = None, copies: int = 1) -> None:
        sent.append(to)
        await stop()

    served = [send]

    @tool(replay="safe")
    async def await_server() -> None:
        served.append(send)

    first = call("send", {"to": "ann", "cc": None, "copies": 1})
    later = [call("await_server"), call("send", {"to": "bob"}), call("send", {"to": "ann"})]
    agent = persistent([Source(served), await_server], first, *later)
    await crash_at(stop, store, agent)
    served.clear()
    async with opened(store, agent) as harness:
        approvals = (await (await begin(harness)).wait()).approvals
    assert sent == ["ann", "bob"] and [each.reason for each in approvals] == ["repeat"]


@pytest.mark.parametrize("ending", ["faulted", "aborted"])
async def test_continuation_that_ends_before_its_first_request_passes_the_guard_on(store, ending):
    stop, creating, sent, outages = Stop(), Stop(), [], []

    class Sandboxes:
        async def create(self, context):
            if outages and outages.pop() == "faulted":
                raise ConnectionError("no sandbox to be had")
            if context.run.index == 1:
                await creating()
            return "box"

        async def destroy(self, context, sandbox_id): ...

    send = reply(call("send", {"to": "ann"}))
    model = ScriptedModel([send, "", reply(call("look")), send, "Done."])
    agent = Agent(model, tools=[sender(stop, sent)], max_turns=3, sandbox=Sandboxes())
    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        await harness.idle()
        chat = await harness.conversation("main")
        outages.append(ending)
        first = await chat.submit(None)
        if ending == "aborted":
            await creating.reached.wait()
            await first.abort()
        assert (await first.wait()).reason == ending
        result = await (await chat.submit(None)).wait()
        assert sent == ["ann"] and [each.reason for each in result.approvals] == ["repeat"]


async def test_call_that_the_end_of_its_run_cuts_off_is_guarded_past_a_summary(store):
    stop, sent = Stop(), []

    async def impatient(loop):
        turn = asyncio.ensure_future(loop.turn())
        if not sent:
            await stop.reached.wait()
            turn.cancel()
        await asyncio.wait([turn])
        return "That is all for now."

    send = reply(call("send", {"to": "ann"}))
    replies = [send, "We were sending mail.", send]
    agent = Agent(ScriptedModel(lambda _: replies.pop(0)), tools=[sender(stop, sent)], loop=impatient)
    async with opened(store, agent) as harness:
        await finish(harness)
        stop.release()
        chat = await harness.conversation("main")
        assert await chat.compact()
        result = await (await chat.submit(None)).wait()
        assert sent == ["ann"] and [each.reason for each in result.approvals] == ["repeat"]


@pytest.mark.parametrize("lingers", ["loop", "hook"])
async def test_call_that_ends_after_its_turn_was_given_up_is_guarded_past_a_summary(store, lingers):
    stop, ended, sent = Stop(), asyncio.Event(), []

    @tool
    async def send(to: str):
        sent.append(to)
        await stop()
        return ToolOutput(is_error=True, diagnostics=[Diagnostic("error", "interrupted", "No answer came.")])

    @after_tool
    def note_end(call, result):
        ended.set()

    async def linger(where):
        if where == lingers:
            stop.release()
            await ended.wait()
            await harness._core.flush()

    @on_run_end
    async def log_end(run, result):
        await linger("hook")

    async def impatient(loop):
        turn = asyncio.ensure_future(loop.turn())
        if not sent:
            await stop.reached.wait()
            turn.cancel()
        await asyncio.wait([turn])
        await linger("loop")
        return "That is all for now."

    again = reply(call("send", {"to": "ann"}))
    replies = [again, "We were sending mail.", again]
    agent = Agent(ScriptedModel(lambda _: replies.pop(0)), tools=[send], loop=impatient, hooks=[note_end, log_end])
    async with opened(store, agent) as harness:
        await finish(harness)
        chat = await harness.conversation("main")
        assert await chat.compact()
        result = await (await chat.submit(None)).wait()
        assert sent == ["ann"] and [each.reason for each in result.approvals] == ["repeat"]


async def test_call_that_a_loop_leaves_behind_is_guarded_past_a_summary_at_every_crash_point():
    def scenario():
        sent, lives = [], []

        @tool(timeout=60)
        async def send() -> None:
            sent.append("mail")
            lives[-1].set()
            await asyncio.Event().wait()

        async def impatient(loop):
            lives.append(entered := asyncio.Event())
            waits = [asyncio.ensure_future(each) for each in (loop.turn(), entered.wait())]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
            return "That is all for now."

        async def compact(harness):
            await (await harness.conversation("main")).compact()

        async def go_on(harness):
            await (await harness.conversation("main")).submit(None, request_id="again")

        def check(harness):
            assert len(sent) <= 1

        model = ScriptedModel(lambda request: "A mail." if request.purpose == "summary" else reply(call("send")))
        agent = Agent(model, tools=[send], loop=impatient)
        # A rerun waits this long for the loop to give its turn up again.
        limits = Limits(cancel_seconds=0.2)
        return Scenario(agent, ["go", compact, go_on], approve=False, check=check, limits=limits)

    assert (await explore_crashes(scenario, depth=1)).crash_points > 5


async def test_handoff_stands_though_its_turn_was_given_up(store):
    stop, seen = Stop(), Stop()
    seen.release()

    @tool
    async def escalate():
        await stop()
        return ToolOutput(handoff="expert")

    async def impatient(loop):
        turn = asyncio.ensure_future(loop.turn())
        await stop.reached.wait()
        turn.cancel()
        stop.release()
        await seen.reached.wait()
        return "One moment."

    hooks = [after_tool(lambda call, result: seen())]
    front = Agent(ScriptedModel([reply(call("escalate"))]), tools=[escalate], loop=impatient, hooks=hooks)
    async with opened(store, App([front, Agent(ScriptedModel(lambda _: "Expert here."), name="expert")])) as harness:
        await finish(harness)
        chat = await harness.conversation("main")
        assert (await chat.export()).agent == "expert"


async def test_call_that_an_ended_loop_had_queued_never_starts(store):
    stop, sent, queued = Stop(), [], []

    async def impatient(loop):
        queued.extend(asyncio.ensure_future(loop.call("send", {"to": to})) for to in ("ann", "bob"))
        await stop.reached.wait()
        return "That is all for now."

    @on_run_end
    async def linger(run, result):
        stop.release()
        await asyncio.gather(*queued, return_exceptions=True)

    await run(store, Agent(ScriptedModel([]), tools=[sender(stop, sent)], loop=impatient, hooks=[linger]))
    assert sent == ["ann"]


async def test_application_can_let_repeats_run(store):
    stop, sent = Stop(), []
    agent = persistent([sender(stop, sent)], *[call("send", {"to": "ann"})] * 2, approve_repeats=False)
    await crash_at(stop, store, agent)
    await run(store, agent)
    assert sent == ["ann", "ann"]


@pytest.mark.parametrize(("replay", "asked"), [("unsafe", "outer"), ("safe", "send")])
async def test_repeat_through_a_caller_needs_exactly_one_approval(store, replay, asked):
    stop, sent = Stop(), []

    @tool(replay=replay)
    async def outer(ctx: Context):
        return (await ctx.call("send", {"to": "ann"})).unwrap()

    agent = persistent([outer, sender(stop, sent)], call("outer"), call("outer"))
    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        submission = await begin(harness)
        (approval,) = (await submission.wait()).approvals
        await harness.approve(approval.task_id)
        assert (approval.tool, (await submission.wait()).status) == (asked, "done")
        assert (await tool_messages(harness))[-1].text == "sent"


async def test_tool_can_say_itself_that_its_effect_is_unknown(store):
    lost = ToolOutput(is_error=True, diagnostics=[Diagnostic("error", "interrupted", "The server died.")])
    async with opened(store, persistent([tool(lambda: lost, name="remote")], *[call("remote")] * 2)) as harness:
        assert [approval.reason for approval in (await ask(harness)).approvals] == ["repeat"]
        assert [task.status for task in await calls_of(harness)] == ["terminal", "waiting"]
