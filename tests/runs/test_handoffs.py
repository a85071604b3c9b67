"""Tools that end the run, or hand the conversation to another agent."""

import asyncio

import pytest
from calls.kit import Stop, abort_at, begin, codes, crash, crash_at, opened
from core.rig import Tap
from msgspec import Struct

from perdure import Agent, App, Context, Diagnostic, Limits, ToolOutput, connect, on_run_end, task, tool
from perdure.testing import Scenario, ScriptedModel, call, explore_crashes, reply
from perdure.tools import subagent
from support import ask, calling, tool_messages


class Refund(Struct):
    cents: int


@tool(replay="safe")
async def finish(text: str, turns: int = 0) -> ToolOutput:
    for _ in range(turns):
        await asyncio.sleep(0)
    return ToolOutput(text, end_run=True)


@tool(replay="safe")
def hand(to: str, end: bool = False) -> ToolOutput:
    return ToolOutput(handoff=to, end_run=end)


def saying(text, name="billing", **options):
    return Agent(ScriptedModel(lambda request: text), name=name, **options)


def triage(*more, tools=(), to="billing", end=False, **options):
    return calling(call("hand", {"to": to, "end": end}), *more, tools=[hand, *tools], **options)


async def test_a_tool_ends_the_run_with_the_last_calls_text_and_the_next_input_is_answered(store):
    calls = call("finish", {"text": "first", "turns": 50}), call("finish", {"text": "last"})
    agent = Agent(ScriptedModel([reply(*calls), "again"]), tools=[finish])
    async with opened(store, agent) as harness:
        first, second = await ask(harness), await ask(harness)
    assert (first.status, first.text, first.turns, second.text) == ("done", "last", 1, "again")


@pytest.mark.parametrize(
    ("text", "output", "reason"), [('{"cents": 5}', Refund(5), None), ("no", None, "invalid_output")]
)
async def test_the_answer_of_a_tool_must_fit_the_output_type(store, text, output, reason):
    async with opened(store, calling(call("finish", {"text": text}), tools=[finish], output_type=Refund)) as harness:
        result = await ask(harness)
    assert (result.output, result.reason) == (output, reason)


@pytest.mark.parametrize(("fails", "answer"), [(False, "wrapped"), (True, "done")])
async def test_a_nested_call_ends_the_run_if_its_caller_succeeds(store, fails, answer):
    @tool(replay="safe", needs=[finish])
    async def outer(ctx: Context) -> ToolOutput:
        await ctx.call(finish.bind("inner"))
        return ToolOutput("wrapped", is_error=fails)

    async with opened(store, calling(call("outer"), tools=[outer])) as harness:
        assert (await ask(harness)).text == answer


async def test_the_new_agent_answers_this_input_those_queued_and_those_after_a_restart(store):
    first = triage()
    app = App([first, saying('{"cents": 5}', output_type=Refund)])
    async with opened(store, app, resume=False) as harness:
        chat = await harness.conversation("main", agent=first)
        sent = [await chat.submit("one"), await chat.submit("two")]
        await harness.resume()
        assert [(await each.wait()).output for each in sent] == [Refund(5)] * 2
    async with opened(store, app) as harness:
        for agent in (first, "billing"):
            chat = await harness.conversation("main", agent=agent)
            assert (await (await chat.submit("three")).wait()).output == Refund(5)
        assert len(await tool_messages(harness)) == 1


async def test_a_sibling_that_waits_for_approval_keeps_its_agents_tool_across_a_restart(store):
    @tool(approval=True)
    def log() -> str:
        return "logged"

    app = App([triage(call("log"), tools=[log]), saying("billing")])
    async with opened(store, app) as harness:
        (approval,) = (await ask(harness)).approvals
    async with opened(store, app) as harness:
        await harness.approve(approval.task_id)
        await harness.idle()
        assert [each.text for each in await (await harness.conversation("main")).messages()][-2:] == [
            "logged",
            "billing",
        ]


async def own_loop(loop):
    await loop.turn()
    return "from the loop"


@pytest.mark.parametrize(
    ("first", "second", "answers"),
    [
        (triage(end=True), saying("billing"), ["The conversation is now with the agent billing.", "billing"]),
        (triage(loop=own_loop), saying("billing"), ["from the loop", "billing"]),
        (triage(), saying("billing", loop=own_loop), ["done", "from the loop"]),
    ],
)
async def test_a_handoff_that_this_run_cant_follow_holds_for_the_next(store, first, second, answers):
    async with opened(store, App([first, second])) as harness:
        assert [(await ask(harness)).text for _ in answers] == answers


async def test_a_handoff_that_the_model_was_told_of_outlasts_an_abort(store):
    stop = Stop()

    @tool(replay="safe", alone=True)
    async def hang() -> None:
        await stop()

    app = App([triage(call("hang"), tools=[hang]), saying("billing")])
    await abort_at(stop, store, app)
    async with opened(store, app) as harness:
        assert (await ask(harness)).text == "billing"


async def test_a_handoff_to_an_unknown_agent_is_an_error_that_names_the_known(store):
    async with opened(store, triage(to="nobody")) as harness:
        assert (await ask(harness)).text == "done"
        (message,) = await tool_messages(harness)
    assert codes(message) == ["faulted"] and "no agent 'nobody' (it has: assistant)" in message.text


class Boxes:
    def __init__(self, name):
        self.name, self.live = name, set()

    async def create(self, context):
        self.live.add(context.key)
        return self.name

    async def destroy(self, context, id):
        self.live.discard(context.key)


def handing_over():
    refunds, boxes = [], [Boxes("triage"), Boxes("billing")]

    @tool
    async def refund(ctx: Context) -> ToolOutput:
        refunds.append(ctx.sandbox_id)
        return ToolOutput("Refunded.", end_run=True)

    def script(request):
        return "Unsure." if request.messages[-1].text.startswith("Tool refund") else reply(call("refund"))

    async def check(harness):
        assert [message.name for message in await tool_messages(harness)] == ["hand", "refund"]
        assert [each.agent for each in await connect(harness).list()] == ["billing"]
        assert set(refunds) <= {"billing"} and not any(each.live for each in boxes)

    billing = Agent(ScriptedModel(script), name="billing", tools=[refund], sandbox=boxes[1])
    return Scenario(App([triage(sandbox=boxes[0]), billing]), ["one"], lambda: refunds, check=check)


async def test_a_handoff_and_an_ending_survive_a_crash_at_every_point():
    assert (await explore_crashes(handing_over, depth=1)).crash_points > 5


@pytest.mark.parametrize("has_namesake", [False, True])
async def test_a_call_from_before_a_handoff_runs_its_own_tool_after_a_restart(store, has_namesake):
    paid, started = [], []
    pay = tool(lambda: paid.append("own"), name="pay", approval=True)
    namesake = tool(lambda: paid.append("namesake"), name="pay")

    @task("later")
    async def later(ctx: Context, _: None) -> None:
        await ctx.call(pay.bind())

    @tool(replay="safe", needs=[later])
    async def start(ctx: Context) -> None:
        started.append((await ctx.spawn(later, None, background=True)).id)
        while not await harness.approvals():
            await asyncio.sleep(0)

    app = App([triage(call("start"), tools=[start, pay]), saying("hello", tools=[namesake] * has_namesake)])
    async with opened(store, app) as harness:
        assert (await ask(harness)).text == "hello"
    async with opened(store, app) as harness:
        (approval,) = await harness.approvals()
        assert await harness.approve(approval.task_id)
        await harness._core.ended(started[0])
    assert paid == ["own"]


async def give_up_twice(store, app, stop):
    """Crash at a stop, and again as the run is wound up. With one restart allowed, that is given up too."""
    for _ in range(2):
        stop.reached.clear()
        async with opened(store, app, limits=Limits(restarts=1)) as harness:
            await begin(harness)
            await stop.reached.wait()
            await crash(harness)


async def test_a_handoff_stands_though_the_runs_winding_up_is_given_up(store):
    stop = Stop()
    app = App([triage(end=True, hooks=[on_run_end(stop)]), saying("Billing here.")])
    await give_up_twice(store, app, stop)
    stop.release()
    async with opened(store, app, limits=Limits(restarts=1)) as harness:
        await harness.idle()
        assert (await (await begin(harness)).wait()).reason == "restart_limit"
        assert (await ask(harness)).text == "Billing here."


async def test_a_subagents_unknown_effect_is_reported_though_its_winding_up_is_given_up(store):
    stop, paid = Stop(), []

    @tool
    async def pay() -> ToolOutput:
        paid.append(1)
        return ToolOutput(is_error=True, diagnostics=[Diagnostic("error", "interrupted", "The bank hung up.")])

    helper = calling(call("pay"), tools=[pay], name="helper", hooks=[on_run_end(stop)])
    script = [reply(call("helper", {"task": "Pay."})), reply(call("pay")), "done"]
    agent = Agent(ScriptedModel(script), tools=[pay, subagent(helper)])
    for _ in range(2 * Limits().restarts):
        stop.reached.clear()
        async with opened(store, agent) as harness:
            await begin(harness)
            await stop.reached.wait()
            await crash(harness)
    async with opened(store, agent) as harness:
        result = await (await begin(harness)).wait()
    assert (paid, [approval.reason for approval in result.approvals]) == ([1], ["repeat"])


async def test_a_subagents_effects_are_reported_though_an_upgrade_has_removed_its_agent(store):
    stop = Stop()

    @tool
    async def pay() -> None:
        pass

    @tool(replay="safe")
    async def hold() -> None:
        await stop()

    @tool(replay="safe")
    async def delegate(ctx: Context) -> None:
        await ctx.subagent("helper", "Pay.")

    agent = calling(call("delegate"), tools=[delegate])
    helper = Agent(ScriptedModel([reply(call("pay")), reply(call("hold"))]), tools=[pay, hold], name="helper")
    await crash_at(stop, store, App([agent, helper]))
    async with opened(store, agent) as harness:
        await (await begin(harness)).wait(through_approvals=True)
        (result,) = await tool_messages(harness)
    assert [(effect.name, effect.state) for effect in result.effects] == [("pay", "finished")]
    assert "effects_finished" in codes(result)


async def test_a_handoff_is_synced_before_it_destroys_the_sandbox(store):
    synced = []

    class Watched(Boxes):
        async def destroy(self, context, id):
            synced.append(tap.synced)

    async with opened(store, App([triage(sandbox=Watched("triage")), saying("hello")])) as harness:
        tap = Tap(harness)
        assert (await ask(harness)).text == "hello"
    assert synced == [True]
