"""Subagents that their callers go back to."""

import asyncio

import pytest
from calls.kit import opened

from perdure import Agent, Context, ConversationBusy, connect, tool
from perdure.testing import Scenario, ScriptedModel, call, explore_crashes
from support import ask, calling, tool_messages

counter = Agent(ScriptedModel(lambda request: str(len(request.messages) // 2 + 1)), name="counter")


@tool(replay="safe", needs=[counter])
async def consult(ctx: Context, name: str | None) -> str:
    return (await ctx.subagent(counter, "Count.", name=name)).text


def consulting(*names):
    return calling(*(call("consult", {"name": name}) for name in names), tools=[consult])


async def counts(harness, conversation="main"):
    return [int(message.text) for message in await tool_messages(harness, conversation)]


async def test_a_name_goes_back_to_the_same_subagent_within_one_conversation(store):
    for _ in range(2):
        async with opened(store, consulting("a", "b", None)) as harness:
            await ask(harness)
    async with opened(store, consulting("a", "a")) as harness:
        await ask(harness, conversation="other")
        assert (await counts(harness), sorted(await counts(harness, "other"))) == ([1, 1, 1, 2, 2, 1], [1, 2])
        assert len(await connect(harness).delete("main")) == 5


async def test_a_named_subagent_gets_each_input_once_whatever_crashes():
    async def check(harness):
        assert await counts(harness) == [1, 2]

    await explore_crashes(lambda: Scenario(consulting("a"), ["one", "two"], check=check), depth=1)


async def test_one_key_that_is_asked_for_twice_at_once_is_one_run(store):
    @tool(replay="safe", needs=[counter])
    async def twice(ctx: Context) -> int:
        results = await asyncio.gather(*(ctx.subagent(counter, "Count.", key="once", name="c") for _ in range(2)))
        return len({result.run_id for result in results})

    async with opened(store, calling(call("twice"), tools=[twice])) as harness:
        await ask(harness)
        assert (await counts(harness), len(await harness.tasks(kind="perdure.run"))) == ([1], 2)


async def test_a_named_subagent_is_not_deleted_from_under_an_earlier_caller(store):
    @tool(approval=True)
    async def mail() -> None: ...

    mailer = calling(call("mail"), tools=[mail], name="mailer")

    @tool(replay="safe", needs=[mailer])
    async def delegate(ctx: Context, wait: bool) -> None:
        await (ctx.subagent if wait else ctx.start_subagent)(mailer, "Mail.", name="a")

    agent = calling(call("delegate", {"wait": True}), call("delegate", {"wait": False}), tools=[delegate])
    async with opened(store, agent) as harness:
        (approval,) = (await ask(harness)).approvals
    with pytest.raises(ConversationBusy, match="in use by task t2"):
        await connect(store).delete(approval.conversation_id, force=True)
