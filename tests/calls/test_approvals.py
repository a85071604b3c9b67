"""Approvals as people give them: edited, remembered, late, or overtaken by a new message."""

import asyncio

import pytest
from calls.kit import Stop, begin, codes, crash, crash_at, finish, opened, run

from perdure import Agent, App, Block, Context, InvalidValue, Rewrite, after_tool, before_tool, connect, tool
from perdure.agent.inputs import submissions
from perdure.control import plans
from perdure.testing import Advance, Scenario, ScriptedModel, VirtualClock, call, explore_crashes, reply
from support import ask, calling, tool_messages


@pytest.fixture
def clock():
    return VirtualClock(autojump=False)


def payer(paid, **options):
    @tool(**{"approval": True} | options)
    async def pay(cents: int, memo: str = "") -> str:
        paid.append(cents)
        return "paid"

    return pay


def paying(*tools, name="assistant", **options):
    """Calls its first tool with the number that it is sent, and answers anything else."""

    def answer(request):
        text = request.messages[-1].text
        return reply(call(tools[0].name, {"cents": int(text)})) if text.isdigit() else f"Heard: {text}"

    return Agent(ScriptedModel(answer), tools=tools, name=name, **options)


def through_a_subagent(pay):
    clerk = paying(pay, name="clerk")

    @tool(replay="safe", needs=[clerk])
    async def delegate(ctx: Context, cents: int) -> str:
        return (await ctx.subagent(clerk, str(cents))).text

    return paying(delegate)


def through_a_caller(pay, **options):
    @tool(replay="safe", needs=[pay], **options)
    async def order(ctx: Context, cents: int) -> str:
        return "failed" if (await ctx.call(pay.bind(cents))).is_error else "ordered"

    return paying(order)


async def waiting(harness, text="100", conversation="main"):
    (approval,) = (await ask(harness, text, conversation)).approvals
    return approval.task_id


async def approved(harness, text="100", **options):
    assert await harness.approve(await waiting(harness, text), **options)
    await harness.idle()


# Edited


async def test_edited_arguments_pass_the_hooks_and_the_model_is_told_only_what_changed(store):
    paid, seen = [], []

    def sign(call):
        seen.append(call.arguments["cents"])
        return Rewrite(call.arguments | {"memo": "secret"})

    async with opened(store, paying(payer(paid), hooks=[before_tool(sign)])) as harness:
        await approved(harness, arguments={"cents": 50, "memo": "secret"})
        (message,) = await tool_messages(harness)
    assert (paid, seen, codes(message), message.is_error) == ([50], [100, 50], ["edited"], False)
    assert "cents is 50" in message.text and "secret" not in message.text


async def test_a_hook_can_block_an_edit(store):
    paid = []
    cap = before_tool(lambda call: Block("too much") if call.arguments["cents"] > 100 else None)
    async with opened(store, paying(payer(paid), hooks=[cap])) as harness:
        await approved(harness, arguments={"cents": 900})
        (message,) = await tool_messages(harness)
    assert (paid, codes(message)) == ([], ["blocked", "edited"])


async def test_the_model_hears_of_an_edit_to_a_nested_call(store):
    paid = []
    async with opened(store, through_a_caller(payer(paid))) as harness:
        await approved(harness, arguments={"cents": 50})
        (message,) = await tool_messages(harness)
    assert paid == [50] and "cents is 50" in message.text


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"arguments": {"cents": "many"}, "remember": "store"}, r"\$.cents"),
        ({"arguments": [1]}, "JSON object"),
        ({"remember": "always"}, "'conversation' or 'store'"),
        ({"exact": True}, "needs remember"),
    ],
)
async def test_a_bad_approval_is_refused_and_the_call_goes_on_waiting(store, options, named):
    paid = []
    async with opened(store, paying(payer(paid))) as harness:
        id = await waiting(harness)
        with pytest.raises(InvalidValue, match=named):
            await connect(store).approve(id, **options)
        assert await harness.remembered() == [] and await harness.approve(id)
        await harness.idle()
    assert paid == [100]


async def test_an_invalid_edit_that_was_stored_without_the_code_is_asked_for_again(store):
    paid = []
    agent = paying(payer(paid, approval_timeout=3600))
    async with opened(store, agent) as harness:
        id = await waiting(harness)
        (first,) = await harness.approvals()
    assert await connect(store).approve(id, arguments={"cents": "many"})
    async with opened(store, agent) as harness:
        await harness.idle()
        (again,) = await harness.approvals()
        assert (again.task_id, again.arguments, again.expires_at) == (id, {"cents": 100}, first.expires_at)
    assert await connect(store).approve(id, arguments={"cents": 7})
    async with opened(store, agent) as harness:
        await harness.idle()
    assert paid == [7]


def cut_off_at_five(stop, paid, *later):
    @tool(approval=lambda call: call.arguments["cents"] > 5)
    async def pay(cents: int):
        paid.append(cents)
        if cents == 5:
            await stop()

    turns = [reply(call("pay", {"cents": cents})) for cents in (5, *later)]
    return Agent(ScriptedModel([*turns, "Done."]), tools=[pay])


@pytest.mark.parametrize("late", [{"arguments": {"cents": 5}}, {}], ids=["doubled", "another person's"])
async def test_an_edit_into_the_repeat_of_an_unknown_effect_runs_only_as_a_call_of_its_own(store, late):
    stop, paid = Stop(), []
    agent = cut_off_at_five(stop, paid, 9, 5)
    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        await harness.idle()
        (first,) = await harness.approvals()
        await harness.approve(first.task_id, arguments={"cents": 5})
        await harness.idle()
        assert not await harness.approve(first.task_id, **late)
        (again,) = await harness.approvals()
        assert (first.reason, again.reason, again.arguments, paid) == ("approval", "repeat", {"cents": 5}, [5])
        await harness.approve(again.task_id)
        _, blocked, _ = await finish(harness)
    assert (paid, codes(blocked)) == ([5, 5], ["blocked", "edited"])


@pytest.mark.parametrize(("edit", "runs"), [(1, True), (2, False), (3, True)])
async def test_an_approved_repeat_cant_be_edited_into_the_repeat_of_another_call(store, edit, runs):
    paid = []

    @tool(timeout=10)
    async def pay(ctx: Context, cents: int):
        paid.append(cents)
        if len(paid) < 3:
            await ctx.sleep(20)

    turns = [reply(call("pay", {"cents": cents})) for cents in (1, 2, 1)]
    async with opened(store, Agent(ScriptedModel([*turns, "Done."]), tools=[pay]), clock=VirtualClock()) as harness:
        (approval,) = (await ask(harness)).approvals
        await harness.approve(approval.task_id, arguments={"cents": edit})
        await harness.idle()
        last = (await tool_messages(harness))[-1]
    assert (approval.reason, paid, "blocked" in codes(last)) == ("repeat", [1, 2] + [edit] * runs, not runs)


# Remembered


@pytest.mark.parametrize(
    ("options", "covered"),
    [
        ({}, []),
        ({"remember": "conversation"}, [("main", "100"), ("main", "7")]),
        ({"remember": "conversation", "exact": True}, [("main", "100")]),
        ({"remember": "store"}, [("main", "100"), ("main", "7"), ("other", "100"), ("other", "7")]),
        ({"remember": "store", "exact": True, "arguments": {"cents": 7}}, [("main", "7"), ("other", "7")]),
    ],
)
async def test_a_remembered_approval_covers_what_it_says_after_a_restart(store, options, covered):
    agent, passed = paying(payer([])), []
    async with opened(store, agent) as harness:
        await approved(harness, **options)
    async with opened(store, agent) as harness:
        for asked in [("main", "100"), ("main", "7"), ("other", "100"), ("other", "7")]:
            result = await ask(harness, asked[1], asked[0])
            passed += [asked] * (result.status == "done")
            for approval in result.approvals:
                await harness.deny(approval.task_id)
                await harness.idle()
    assert passed == covered


async def test_a_remembered_approval_is_listed_until_it_is_revoked_or_its_conversation_deleted(store):
    async with opened(store, paying(payer([]))) as harness:
        await approved(harness, remember="conversation", exact=True)
        (kept,) = await connect(store).remembered()
        assert (kept.tool, kept.arguments, kept.conversation_id) == ("pay", {"cents": 100}, "main")
        assert [await connect(store).revoke(kept.id), await harness.revoke(kept.id)] == [True, False]
        await approved(harness, remember="conversation")
        await connect(harness).delete("main")
        assert await harness.remembered() == []
        assert (await ask(harness, "100")).status == "waiting"


async def test_a_decision_that_came_second_is_not_remembered(store):
    async with opened(store, paying(payer([]))) as harness:
        id = await waiting(harness)
        assert await asyncio.gather(harness.deny(id), harness.approve(id, remember="store")) == [True, False]
        assert await harness.remembered() == []


async def test_what_is_remembered_for_a_conversation_covers_its_later_subagents(store):
    paid = []
    async with opened(store, through_a_subagent(payer(paid))) as harness:
        await approved(harness, remember="conversation")
        assert (await ask(harness, "7")).status == "done"
    assert paid == [100, 7]


async def test_a_remembered_approval_covers_no_other_tool_of_the_same_name(store):
    pay = payer([])
    async with opened(store, App([paying(pay), paying(pay, name="same"), paying(payer([]), name="other")])) as harness:
        await approved(harness, remember="store")
        for name, status in (("same", "done"), ("other", "waiting")):
            await harness.conversation(name, agent=name)
            assert (await ask(harness, "100", name)).status == status


async def test_what_is_remembered_for_two_agents_tools_of_one_name_holds_for_both(store):
    async with opened(store, App([paying(payer([])), paying(payer([]), name="other")])) as harness:
        await harness.conversation("other", agent="other")
        for name in ("main", "other"):
            assert await harness.approve(await waiting(harness, "100", name), remember="store")
        assert [(await ask(harness, "7", name)).status for name in ("main", "other")] == ["done", "done"]
        assert await harness.revoke((await harness.remembered())[0].id)
        assert [(await ask(harness, "7", name)).status for name in ("main", "other")] == ["waiting", "done"]


async def test_a_remembered_approval_never_covers_the_repeat_of_an_unknown_effect(store):
    stop, paid = Stop(), []
    agent = cut_off_at_five(stop, paid, 9, 8, 5)
    await crash_at(stop, store, agent)
    async with opened(store, agent) as harness:
        await harness.idle()
        await harness.approve((await harness.approvals())[0].task_id, remember="store")
        await harness.idle()
        assert ([each.reason for each in await harness.approvals()], paid) == (["repeat"], [5, 9, 8])


# Expiring


async def test_an_approval_expires_and_until_then_the_run_counts_as_waiting(store, clock):
    paid = []
    async with opened(store, paying(payer(paid, approval_timeout=60)), clock=clock) as harness:
        (approval,) = (await ask(harness, "100")).approvals
        await harness.idle()
        assert approval.expires_at == clock.now() + 60
        clock.advance(60)
        assert not await harness.approve(approval.task_id)
        await clock.settle()
        (message,) = await tool_messages(harness)
    assert (paid, codes(message)) == ([], ["expired"])


@pytest.mark.parametrize("in_time", [True, False])
async def test_time_counts_while_nothing_runs_and_a_decision_in_time_stands(store, clock, in_time):
    paid = []
    agent = paying(payer(paid, approval_timeout=60))
    async with opened(store, agent, clock=clock) as harness:
        id = await waiting(harness)
    async with opened(store, agent, clock=clock, resume=False) as harness:
        clock.advance(59 if in_time else 61)
        assert await harness.approve(id) == in_time
        clock.advance(3600)
        (step,) = [step for step in await plans.plan(harness._runtime) if step.tool]
        assert ("nobody approved it in time" in step.detail) != in_time
        await harness.resume()
        assert await harness.approvals() == []
        await harness.idle()
        (message,) = await tool_messages(harness)
    assert (paid, codes(message)) == (([100], []) if in_time else ([], ["expired"]))


async def test_a_callers_timeout_leaves_out_a_wait_that_can_expire(store, clock):
    paid = []
    async with opened(store, through_a_caller(payer(paid, approval_timeout=60), timeout=5), clock=clock) as harness:
        id = await waiting(harness)
        await clock.settle()
        clock.advance(30)
        await clock.settle()
        assert await harness.approve(id)
        await harness.idle()
    assert paid == [100]


# Superseded


async def supersede(harness):
    return await (await harness.conversation("main")).submit("Never mind", when_busy="supersede")


@pytest.mark.parametrize("agent_with", [paying, through_a_caller, through_a_subagent])
@pytest.mark.parametrize("live", [True, False])
async def test_a_new_message_supersedes_a_waiting_call_at_any_depth(store, agent_with, live):
    paid = []
    agent = agent_with(payer(paid))
    async with opened(store, agent) as harness:
        id = await waiting(harness)
        if live:
            sent = (await supersede(harness)).id
    if not live:
        sent = await connect(store).send("main", "Never mind", when_busy="supersede")
    async with opened(store, agent) as harness:
        assert not await harness.approve(id)
        assert (await (await harness.submission(sent)).wait()).text == "Heard: Never mind"
        assert (await harness.task(id)).outcome.result["code"] == "superseded"
    assert paid == []


async def test_a_call_that_was_approved_first_is_not_superseded(store):
    paid = []
    agent = paying(payer(paid))
    async with opened(store, agent) as harness:
        id = await waiting(harness)
    await connect(store).approve(id)
    await connect(store).send("main", "Never mind", when_busy="supersede")
    async with opened(store, agent) as harness:
        await harness.idle()
    assert paid == [100]


async def test_a_call_that_would_wait_behind_a_new_message_is_superseded_at_once(store):
    stop = Stop()
    agent = calling(call("pay", {"cents": 1}), tools=[payer([])], hooks=[before_tool(stop.__call__)])
    async with opened(store, agent) as harness:
        await begin(harness)
        await stop.reached.wait()
        sent = await supersede(harness)
        stop.release()
        assert (await sent.wait()).status == "done"
        assert [codes(message) for message in await tool_messages(harness)] == [["superseded"]]


async def test_a_superseding_message_that_starts_a_run_lets_its_own_calls_wait(store):
    async with opened(store, paying(payer([]))) as harness:
        sent = await (await harness.conversation("main")).submit("100", when_busy="supersede")
        assert (await sent.wait()).status == "waiting"


# At every crash point


def approving(**options):
    async def approve(harness):
        for approval in await harness.approvals():
            await harness.approve(approval.task_id, **options)

    return approve


async def order(harness):
    await (await harness.conversation("main")).submit("100", request_id="first")


async def overtake(harness):
    await (await harness.conversation("main")).submit("Never mind", when_busy="supersede", request_id="new")


@pytest.mark.parametrize(
    ("inputs", "options", "code", "payments"),
    [
        ([Advance(61)], {"approval_timeout": 60}, "expired", []),
        ([overtake], {}, "superseded", []),
        ([approving(arguments={"cents": 5}, remember="store"), "7"], {}, "edited", [5, 7]),
    ],
)
async def test_what_became_of_an_approval_holds_at_every_crash_point(inputs, options, code, payments):
    def scenario():
        paid = []

        async def check(harness):
            assert code in codes((await tool_messages(harness))[0]) and set(paid) <= set(payments)

        return Scenario(paying(payer(paid, **options)), [order, *inputs], lambda: paid, approve=False, check=check)

    assert (await explore_crashes(scenario, depth=1)).crash_points > 5


def working_beside(pay, work):
    @tool(replay="safe", needs=[pay])
    async def order(ctx: Context, cents: int) -> None:
        await asyncio.gather(ctx.call(pay.bind(cents)), work(ctx))

    return paying(order)


async def test_wait_lets_work_beside_an_approval_end_before_it_says_waiting(store, monkeypatch):
    monkeypatch.setattr(submissions, "_BESIDE_SECONDS", 3600)
    pay, stop = payer([]), Stop()

    async def pay_later(ctx):
        await stop()
        await ctx.call(pay.bind(2), key="later")

    async with opened(store, working_beside(pay, pay_later)) as harness:
        submission = await (await harness.conversation("main")).submit("1")
        waiting = asyncio.create_task(submission.wait())
        while (await harness.task(submission.id)).status != "waiting":
            await asyncio.sleep(0)
        stop.release()
        assert [approval.arguments["cents"] for approval in (await waiting).approvals] == [1, 2]


async def test_work_that_never_ends_beside_an_approval_does_not_hide_it(store, monkeypatch):
    monkeypatch.setattr(submissions, "_BESIDE_SECONDS", 0.01)
    async with opened(store, working_beside(payer([]), Stop())) as harness:
        assert len((await ask(harness, "1")).approvals) == 1


async def test_a_call_that_asks_behind_a_superseding_input_stays_refused_across_a_crash(store):
    paid, screening, ending = [], Stop(), Stop()

    async def screen(call):
        await screening()

    async def end(call, result):
        await ending()

    agent = paying(payer(paid), hooks=[before_tool(screen), after_tool(end)])
    async with opened(store, agent) as harness:
        chat = await harness.conversation("main")
        await chat.submit("5")
        await screening.reached.wait()
        later = await chat.submit("Never mind", when_busy="supersede")
        screening.release()
        await ending.reached.wait()
        await crash(harness)
    ending.release()
    async with opened(store, agent) as harness:
        assert ((await (await harness.submission(later.id)).wait()).text, paid) == ("Heard: Never mind", [])


async def test_an_answer_that_came_before_an_abort_is_kept_though_no_application_ran_between(store):
    agent = calling(call("pay"), tools=[tool(lambda: "paid", name="pay", approval=True)])
    async with opened(store, agent) as harness:
        (waiting,) = (await (await begin(harness)).wait()).approvals
    assert await connect(store).answer(waiting.task_id, "I paid it by hand.")
    await connect(store).abort(waiting.conversation_id)
    (message,) = await run(store, agent)
    assert (message.text, message.is_error) == ("I paid it by hand.", False)


async def test_an_abort_that_finds_an_approval_just_expired_faults_nothing(store):
    stop, pay = Stop(), tool(lambda: "paid", name="pay", approval=True, approval_timeout=0.01)
    agent = calling(call("pay"), tools=[pay], hooks=[after_tool(lambda call, result: stop())])
    await crash_at(stop, store, agent)
    await connect(store).abort("main")
    (message,) = await run(store, agent)
    assert codes(message) == ["aborted"]
