"""Notices: every answer and every wait for a person reaches the application's `deliver` tool."""

import asyncio

import pytest
from calls.kit import Stop, crash, opened, recorded_writes

from perdure import (
    Agent,
    App,
    Context,
    DidNotHappen,
    InvalidValue,
    NoEffect,
    NotFound,
    Notice,
    Retry,
    connect,
    task,
    tool,
)
from perdure.control import plans, runtimes
from perdure.control.links import reader
from perdure.testing import Scenario, ScriptedModel, VirtualClock, call, explore_crashes, reply
from perdure.tools import subagent
from support import ask, calling


class Bridge:
    """What was delivered, and the conversations that can't be reached."""

    def __init__(self, **options):
        self.sent, self.keys, self.down = [], [], set()

        @tool(**{"replay": "idempotent", "retry": Retry(None)} | options)
        async def send(ctx: Context, notice: Notice) -> None:
            self.keys.append(ctx.idempotency_key)
            if notice.conversation_id in self.down:
                raise NoEffect("the bridge is down")
            self.sent.append(notice)

        self.send = send

    def told(self):
        return [
            (each.conversation_id, each.approval.tool if each.approval else each.result.text or each.result.reason)
            for each in self.sent
        ]


def echo():
    return Agent(ScriptedModel(lambda request: reply(request.messages[-1].text)))


pay = tool(lambda cents: "paid", name="pay", approval=True)


async def test_an_answer_is_owed_in_the_commit_that_ends_its_run_and_stays_out_of_the_conversation(store):
    bridge = Bridge()
    agent = calling(call("look"), tools=[tool(lambda: "seen", name="look")])
    async with opened(store, App(agent, deliver=bridge.send)) as harness:
        batches, chat = recorded_writes(harness), await harness.conversation("main")
        async with chat.events() as stream:
            result = await ask(harness)
            await harness.idle()
            await chat.submit("again")
            names = []
            async for event in stream:
                names += [event.name] if event.type == "tool_start" else []
                if event.type == "run_start" and event.index:
                    break
        assert bridge.sent[0] == Notice(kind="answer", conversation_id="main", result=result)
        ending = next(b for b in batches if result.run_id in b.tasks and b.tasks[result.run_id].status == "terminal")
        assert ending.sync and [row.owner for row in ending.tasks.values() if row.kind == "perdure.tool"] == [None]
        await harness.idle()
        assert names == ["look"] and len(await chat.messages()) == 8 and not (await chat.live()).tools


async def test_a_wait_for_a_person_is_synced_with_its_notice(store):
    app = App(calling(call("pay", {"cents": 1}), tools=[pay]), deliver=Bridge(replay="safe").send)
    async with opened(store, app) as harness:
        batches = recorded_writes(harness)
        (waiting,) = (await ask(harness)).approvals
    first = next(batch for batch in batches if any(b'"notice"' in row.body for row in batch.tasks.values()))
    assert first.sync and b'"phase":"approval"' in first.tasks[waiting.task_id].body


async def test_an_unsafe_deliver_tool_passes_the_crash_explorer():
    def scenario():
        bridge = Bridge(replay="unsafe")
        return Scenario(App(echo(), deliver=bridge.send), ["1", "2"], bridge.told)

    await explore_crashes(scenario, depth=1)


async def test_notices_keep_their_order_through_hours_of_outage_and_a_crash_and_hold_up_nobody_else(store):
    bridge, clock = Bridge(concurrency=1, retry=Retry(None, max_seconds=600)), VirtualClock(autojump=False)
    bridge.down.add("stuck")
    app = App(echo(), deliver=bridge.send)
    async with opened(store, app, clock=clock) as harness:
        for text in "123":
            await ask(harness, text, "stuck")
            await ask(harness, text, "free")
        for _ in range(30):
            clock.advance(600)
            await clock.settle()
        assert bridge.told() == [("free", text) for text in "123"]
        await (await harness.conversation("stuck")).abort()
        await crash(harness)
    (activity,) = (await connect(store).status()).conversations
    (cause,) = activity.causes
    assert (activity.status, activity.owed, activity.queued, cause.command) == ("delivering", 3, 0, ["resume"])
    assert "attempt 31: NoEffect: the bridge is down" in cause.detail
    bridge.down.clear()
    clock.autojump = True
    async with opened(store, app, clock=clock) as harness:
        await harness.idle()
    assert bridge.told()[3:] == [("stuck", text) for text in "123"] and len(set(bridge.keys)) == 6


async def test_unanswered_and_scheduled_runs_count_but_not_subagents_or_inputs_that_never_ran(store):
    bridge, clock, stop = Bridge(), VirtualClock(autojump=False), Stop()
    below = calling(call("pay", {"cents": 1}), tools=[pay], name="below")

    @tool(replay="safe", needs=[below])
    async def delegate(ctx: Context):
        await stop()
        await ctx.subagent(below, "go")

    async with opened(
        store, App(calling(call("delegate"), tools=[delegate]), deliver=bridge.send), clock=clock
    ) as harness:
        chat = await harness.conversation("main")
        await chat.submit("aborted")
        await stop.reached.wait()
        await chat.submit("withdrawn")
        await chat.abort()
        await harness.idle()
        await chat.schedule("0 9 * * *", "tick")
        stop.release()
        clock.advance(86400)
        await clock.settle()
        await chat.submit("joins", when_busy="steer")
        assert [bridge.sent[-1].approval] == await harness.approvals()
        await harness.approve(bridge.sent[-1].approval.task_id)
        await harness.idle()
    assert bridge.told() == [("main", "aborted"), ("main", "pay"), ("main", "done")]
    assert bridge.sent[-1].result.source == "schedule"


@pytest.mark.parametrize("decide", ["approve", "deny", "abort"])
@pytest.mark.parametrize("restart", [False, True])
async def test_the_notice_of_an_approval_that_was_decided_meanwhile_is_dropped(store, decide, restart):
    bridge, clock = Bridge(), VirtualClock(autojump=False)
    bridge.down.add("main")
    app = App(calling(call("pay", {"cents": 1}), tools=[pay]), deliver=bridge.send)

    async def decided(operator):
        await (
            operator.abort(task=waiting.task_id) if decide == "abort" else getattr(operator, decide)(waiting.task_id)
        )
        bridge.down.clear()
        clock.autojump = True

    async with opened(store, app, clock=clock) as harness:
        (waiting,) = (await ask(harness)).approvals
        await clock.settle()
        if not restart:
            await decided(connect(harness))
            await harness.idle()
    if restart:
        await decided(connect(store))
    async with opened(store, app, clock=clock) as harness:
        await harness.idle()
        assert not (await connect(harness).status()).conversations
    assert bridge.told() == [("main", "done")]


async def test_a_held_call_and_a_call_outside_any_conversation_are_told_of(store):
    bridge, stop = Bridge(), Stop()
    wire = tool(lambda: stop(), name="wire", on_interrupt="hold")

    @task("monthly")
    async def monthly(ctx: Context, cents: int):
        await ctx.call(pay.bind(cents))

    app = App(calling(call("wire"), tools=[wire, pay]), tasks=[monthly], deliver=bridge.send)
    for _ in range(2):
        async with opened(store, app) as harness:
            await (await harness.conversation("main")).submit("go", request_id="once")
            if stop.reached.is_set():
                stop.reached.clear()
                await harness.idle()
                await harness.resolve(bridge.sent[0].approval.task_id, DidNotHappen())
            await stop.reached.wait()
            await crash(harness)
    async with opened(store, app) as harness:
        await harness.idle()
        await harness.spawn(monthly, 5)
        await harness.idle()
    assert bridge.told() == [("main", "wire"), ("main", "wire"), (None, "pay")]
    assert [each.approval.reason for each in bridge.sent] == ["interrupted", "interrupted", "approval"]


async def test_one_that_gave_up_is_listed_lets_the_rest_go_and_is_retried_once_under_its_key(store):
    bridge = Bridge(retry=Retry(2))
    bridge.down.add("main")
    app, operator = App(echo(), deliver=bridge.send), connect(store)
    async with opened(store, app, clock=VirtualClock()) as harness:
        run = await ask(harness, "lost")
        await ask(harness, "forgone")
        await harness.idle()
        bridge.down.clear()
        await ask(harness, "later")
        await harness.idle()
    (activity,) = (await operator.status()).conversations
    lost, forgone = activity.causes
    assert (activity.status, lost.tool, lost.command) == ("undelivered", "send", ["retry", lost.task_id])
    assert lost.detail == f"gave up on the answer to {run.run_id}: NoEffect: the bridge is down"
    assert [await operator.abort(task=forgone.task_id) for _ in range(2)] == [True, False]
    again = await operator.retry(lost.task_id)
    with pytest.raises(InvalidValue, match="still owed"):
        await operator.retry(again)
    async with opened(store, app) as harness:
        assert await asyncio.gather(*(connect(harness).retry(lost.task_id) for _ in range(2))) == [again] * 2
        await harness.idle()
    assert bridge.told() == [("main", "later"), ("main", "lost")] and bridge.keys[-1] == bridge.keys[0]
    assert not (await operator.status()).conversations
    for id, error, words in (
        (again, InvalidValue, "was delivered"),
        (run.run_id, InvalidValue, "not a notice"),
        ("t99", NotFound, "no task"),
    ):
        with pytest.raises(error, match=words):
            await operator.retry(id)


@pytest.mark.parametrize(("replay", "tries", "statuses"), [("idempotent", 2, []), ("unsafe", 1, ["undelivered"])])
async def test_the_replay_policy_decides_what_a_crash_means(store, replay, tries, statuses):
    stop, keys = Stop(), []

    @tool(replay=replay)
    async def send(ctx: Context, notice: Notice):
        keys.append(ctx.idempotency_key)
        await stop()

    async with opened(store, App(echo(), deliver=send)) as harness:
        await ask(harness)
        await stop.reached.wait()
        await crash(harness)
    stop.release()
    async with opened(store, App(echo(), deliver=send)) as harness:
        await harness.idle()
    assert keys == [keys[0]] * tries
    assert [each.status for each in (await connect(store).status()).conversations] == statuses


async def test_what_is_owed_outlasts_an_application_without_the_tool_and_its_renaming(store):
    bridge = Bridge()
    bridge.down.add("main")
    async with opened(store, App(echo(), deliver=bridge.send), clock=VirtualClock(autojump=False)) as harness:
        await ask(harness), await ask(harness)
    async with opened(store, echo()) as harness:
        await harness.idle()
        assert "no deliver tool" in (await connect(harness).status()).conversations[0].causes[0].detail
    renamed = Bridge(name="post", version=2, migrations={1: lambda arguments: 1 / 0})
    async with reader(store) as storage, runtimes.at_rest(storage, App(echo(), deliver=renamed.send)) as runtime:
        assert [step.action for step in await plans.plan(runtime)] == ["run", "run"]
    async with opened(store, App(echo(), deliver=renamed.send), clock=VirtualClock()) as harness:
        await harness.idle()
    assert renamed.told() == [("main", "go")] * 2


@pytest.mark.parametrize("running", [False, True])
async def test_notices_are_deleted_with_their_conversation(store, running):
    bridge = Bridge()
    bridge.down.add("main")
    app = App(echo(), deliver=bridge.send)
    async with opened(store, app, clock=VirtualClock(autojump=False)) as harness:
        await ask(harness), await ask(harness)
        if running:
            await connect(harness).delete("main", force=True)
    if not running:
        await connect(store).delete("main", force=True)
    bridge.down.clear()
    async with opened(store, app, clock=VirtualClock()) as harness:
        await harness.idle()
        assert (await harness.tasks(), bridge.sent) == ([], [])


@pytest.mark.parametrize("function", [lambda message: None, lambda notice, to: None, lambda: None])
def test_a_tool_that_cannot_take_a_notice_is_refused(function):
    with pytest.raises(TypeError, match="`notice: Notice` alone"):
        App(deliver=tool(function, name="send"))


async def test_an_approval_that_is_asked_for_again_has_one_notice_though_the_first_was_still_owed(store):
    bridge, clock = Bridge(), VirtualClock(autojump=False)
    bridge.down.add("main")

    @tool(approval=True)
    async def refund(cents: int) -> None: ...

    app = App(calling(call("refund", {"cents": 1}), tools=[refund]), deliver=bridge.send)
    async with opened(store, app, clock=clock) as harness:
        (waiting,) = (await ask(harness)).approvals
        await clock.settle()
    await connect(store).approve(waiting.task_id, arguments={"cents": "many"})
    async with opened(store, app, clock=clock) as harness:
        await clock.settle()
        bridge.down.clear()
        clock.autojump = True
        await harness.idle()
    assert bridge.told() == [("main", "refund")]


async def test_the_answer_to_a_subagents_schedule_goes_to_the_conversation_at_the_top_in_order(store):
    sent, down, clock = [], [True], VirtualClock(autojump=False)

    @tool(replay="idempotent", retry=Retry(None))
    async def send(ctx: Context, notice: Notice) -> None:
        if down and notice.result.source == "input":
            raise NoEffect("the bridge is down")
        sent.append((notice.conversation_id, ctx.conversation_id, notice.result.text))

    @tool(replay="safe")
    async def remind(ctx: Context) -> None:
        await ctx.schedule("0 * * * *", "pills")

    diary = Agent(ScriptedModel([reply(call("remind")), "Set.", "Take your pills."]), name="diary", tools=[remind])
    model = ScriptedModel([reply(call("diary", {"task": "remind me"})), "I will."])
    app = App(Agent(model, tools=[subagent(diary)]), deliver=send)
    async with opened(store, app, clock=clock) as harness:
        await ask(harness)
        await clock.settle()
        clock.advance(3600)
        await clock.settle()
        await crash(harness)
    down.clear()
    clock.advance(600)
    async with opened(store, app, clock=clock) as harness:
        await harness.idle()
    assert sent == [("main", "main", "I will."), ("main", "main", "Take your pills.")]


def with_a_diary(*later, tools=()):
    """An agent whose subagent sets itself an hourly schedule, and answers its ticks with `later`."""

    @tool(replay="safe")
    async def remind(ctx: Context) -> None:
        await ctx.schedule("0 * * * *", "pills")

    diary = Agent(ScriptedModel([reply(call("remind")), "Set.", *later]), name="diary", tools=[remind, *tools])
    return calling(call("diary", {"task": "remind me"}), tools=[subagent(diary)])


async def until_the_first_tick(harness, clock):
    await ask(harness)
    await clock.settle()
    clock.advance(3600)
    await clock.settle()


@pytest.mark.parametrize("spawns", [False, True])
async def test_the_work_below_a_subagents_notice_is_at_the_top_after_a_restart_too(store, spawns):
    sent, down, clock = [], [True], VirtualClock(autojump=False)

    @tool(replay="idempotent", retry=Retry(None))
    async def post(ctx: Context, text: str) -> None:
        if down and text == "Pills.":
            raise NoEffect("the bridge is down")
        sent.append((ctx.conversation_id, text))

    @task("forward")
    async def forward(ctx: Context, text: str) -> None:
        await ctx.call(post.bind(text))

    @tool(replay="safe", needs=[post, forward])
    async def send(ctx: Context, notice: Notice) -> None:
        await (ctx.spawn(forward, notice.result.text) if spawns else ctx.call(post.bind(notice.result.text)))

    app = App(with_a_diary("Pills."), deliver=send)
    async with opened(store, app, clock=clock) as harness:
        await until_the_first_tick(harness, clock)
        await crash(harness)
    down.clear()
    clock.advance(600)
    async with opened(store, app, clock=clock) as harness:
        await harness.idle()
    assert sent == [("main", "done"), ("main", "Pills.")]


async def test_an_approval_that_a_subagents_schedule_led_to_is_shown_at_the_top_after_a_restart(store):
    @tool(approval=True)
    async def order() -> None: ...

    agent, clock = with_a_diary(reply(call("order")), tools=[order]), VirtualClock(autojump=False)
    async with opened(store, agent, clock=clock) as harness:
        await until_the_first_tick(harness, clock)
    async with opened(store, agent, clock=clock) as harness, (await harness.conversation("main")).events() as events:
        assert [approval.tool for approval in events.snapshot.approvals] == ["order"]


@pytest.mark.parametrize("was_sent", [True, False])
async def test_a_notice_is_delivered_though_its_tool_returns_what_cannot_be_stored(store, was_sent):
    @tool
    async def send(notice: Notice):
        # A client library's own record of the message, or a sending that nobody has waited for.
        return object() if was_sent else asyncio.Future()

    async with opened(store, App(echo(), deliver=send)) as harness:
        await ask(harness)
        await harness.idle()
    assert [each.status for each in (await connect(store).status()).conversations] == ["undelivered"][was_sent:]
