"""Other frameworks' tools and models in an ordinary agent."""

import asyncio
import threading
from contextlib import asynccontextmanager
from decimal import Decimal
from uuid import UUID, uuid4

import pydantic_ai as ai
import pytest
from calls.kit import Stop, crash_at, run
from integrations.kit import Script, agent_of
from langchain_core.tools import ToolException
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel, Field
from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.usage import RequestUsage

from perdure import Agent, App, Harness, StoreLocked, Text, UserMessage, events
from perdure.integrations import as_model, as_tool
from perdure.integrations.pydantic_ai import durable_agent
from perdure.models import ModelError, Request, Stream
from perdure.storage.stores import open_storage
from perdure.testing import Scenario, ScriptedModel, call, explore_crashes, reply
from support import ask, calling, tool_messages


class Payment(BaseModel):
    cents: int = Field(gt=0)


def payer(kind, paid):
    def pay(cents: int) -> str:
        """Pay up."""
        paid.append(cents)
        return f"paid {cents}"

    async def pay_async(cents: int) -> str:
        """Pay up."""
        return pay(cents)

    def pay_model(payment: Payment) -> str:
        return pay(payment.cents)

    if kind == "pydantic-ai":
        return ai.Tool(pay_model, name="pay", description="Pay up.")
    return langchain_tool("pay", args_schema=Payment, description="Pay up.")(pay if kind == "plain" else pay_async)


@pytest.mark.parametrize("kind", ["plain", "async", "pydantic-ai"])
async def test_a_foreign_tool_has_its_own_validation_before_our_options(store, kind):
    paid = []
    pay = as_tool(payer(kind, paid), approval=True)
    assert (pay.replay, pay.spec.description) == ("unsafe", "Pay up.")
    assert pay.spec.parameters["properties"]["cents"]["exclusiveMinimum"] == 0
    async with Harness.open(store, calling(call("pay", {"cents": -1}), call("pay", {"cents": "5"}), tools=[pay])) as h:
        waiting = await ask(h)
        (approval,) = waiting.approvals
        await h.approve(approval.task_id)
        await (await h.submission(waiting.run_id)).wait()
        refused, done = await tool_messages(h)
    assert (refused.diagnostics[0].code, "greater than 0" in refused.text) == ("invalid_arguments", True)
    assert (done.text, paid) == ("paid 5", [5])


async def test_the_errors_deps_and_approvals_of_foreign_tools_become_ours(store):
    @asynccontextmanager
    async def lifespan(harness):
        yield "the deps"

    def picky(ctx: ai.RunContext[str]) -> None:
        raise ai.ModelRetry(f"Not with {ctx.deps}.")

    @langchain_tool
    def broken() -> None:
        """Fail."""
        raise ToolException("It broke.")

    broken.handle_tool_error = True
    agent = calling(call("picky"), call("broken"), tools=[as_tool(ai.Tool(picky)), as_tool(broken)])
    async with Harness.open(store, App(agent, lifespan=lifespan)) as harness:
        assert [each.error for each in (await ask(harness)).tool_calls] == ["Not with the deps.", "It broke."]
    assert as_tool(ai.Tool(picky, requires_approval=True)).approval is True


@pytest.mark.parametrize("foreign", [ai.Tool, langchain_tool])
async def test_the_store_stays_locked_while_a_plain_foreign_tools_thread_lives(tmp_path, foreign):
    loop, started, go, store = asyncio.get_running_loop(), asyncio.Event(), threading.Event(), tmp_path / "s.db"

    def send() -> None:
        """Send."""
        loop.call_soon_threadsafe(started.set)
        go.wait()

    try:
        async with Harness.open(store, calling(call("send"), tools=[as_tool(foreign(send))]), grace=0) as harness:
            await (await harness.conversation("main")).submit("go")
            await started.wait()
        with pytest.raises(StoreLocked):
            await (await open_storage(store, lock_timeout=0)).close()
    finally:
        go.set()
    await (await open_storage(store, lock_timeout=60)).close()


def test_what_is_no_foreign_tool_or_model_is_refused():
    with pytest.raises(TypeError, match=r"use perdure\.tool"):
        as_tool(print)
    with pytest.raises(ValueError, match="prepare"):
        as_tool(ai.Tool(lambda: None, name="shy", prepare=lambda ctx, definition: None))
    with pytest.raises(TypeError, match="pydantic-ai Model"):
        as_model(object())


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def test_a_foreign_model_gets_its_own_signatures_back_after_a_restart(store):
    seen = []

    async def respond(messages, info):
        seen.append((messages, info))
        thought = ThinkingPart("Hm.", signature="sig", provider_name="x")
        made = ToolCallPart("add", '{"a": 1, "b": 2}', "c", provider_details={"thought_signature": "more"})
        parts = [thought, made] if len(messages) == 1 else [TextPart("3")]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=10, cache_read_tokens=4, output_tokens=2))

    for _ in range(2):
        agent = Agent(as_model(FunctionModel(respond)), instructions="Count.", tools=[add])
        async with Harness.open(store, agent) as harness:
            result = await ask(harness)
    messages, info = seen[-1]
    assert (result.text, result.usage.input_tokens, result.usage.cache_read_tokens) == ("3", 10, 4)
    assert (info.instructions, [tool.name for tool in info.function_tools]) == ("Count.", ["add"])
    thought, made = messages[1].parts
    assert (thought.signature, made.provider_details) == ("sig", {"thought_signature": "more"})
    assert (messages[2].parts[0].tool_call_id, messages[2].parts[0].content) == ("c", "3")


async def test_a_foreign_model_streams(store):
    async def stream(messages, info):
        if len(messages) == 1:
            yield {0: DeltaToolCall("add", '{"a": 1,', tool_call_id="c")}
            yield {0: DeltaToolCall(json_args='"b": 2}')}
        else:
            yield "It is "
            yield messages[-1].parts[0].content

    seen = []
    async with Harness.open(store, Agent(as_model(FunctionModel(stream_function=stream)), tools=[add])) as harness:
        chat = await harness.conversation("main")
        async with chat.events() as subscription:
            await chat.submit("go")
            async for event in subscription:
                seen += [event.text] if isinstance(event, events.TextDelta | events.ArgumentsDelta) else []
                if isinstance(event, events.RunEnded):
                    break
    assert seen == ['{"a": 1,', '"b": 2}', "It is ", "3"]


@pytest.mark.parametrize(("finish", "reason"), [("stop", None), ("length", "cut_off"), ("content_filter", "refused")])
async def test_its_endings_are_ours(store, finish, reason):
    async def respond(messages, info):
        return ModelResponse([TextPart("So")], finish_reason=finish)

    async with Harness.open(store, Agent(as_model(FunctionModel(respond)))) as harness:
        assert (await ask(harness)).reason == reason


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        (ai.ModelHTTPError(429, "m", headers={"Retry-After": "7"}), (True, 7, False)),
        (ai.ModelHTTPError(401, "m"), (False, None, False)),
        (ModelContextWindowExceededError("m", "Too long."), (False, None, True)),
    ],
)
async def test_its_errors_are_ours(error, meaning):
    async def respond(messages, info):
        raise error

    with pytest.raises(ModelError) as raised:
        await as_model(FunctionModel(respond)).respond(Request(messages=[UserMessage((Text("go"),))]), Stream())
    assert (raised.value.retryable, raised.value.retry_after, raised.value.overflow) == meaning


class Order(BaseModel):
    item: str
    id: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize("arguments", [{"item": "tea"}, {"order": {"item": "tea"}, "count": 1}])
async def test_a_pydantic_ai_tool_reruns_with_the_id_that_its_model_made_up(store, arguments):
    seen, stop = [], Stop()

    async def one(order: Order) -> None:
        seen.append(order)
        await stop()

    async def many(order: Order, count: int) -> None:
        await one(order)

    pay = as_tool(ai.Tool(many if "count" in arguments else one, name="pay"), replay="idempotent")
    await crash_at(stop, store, agent := calling(call("pay", arguments), tools=[pay]))
    await run(store, agent)
    assert seen == [seen[0]] * 2


class Payee(BaseModel):
    name: str
    bank: str = "main"
    account: int | None = None


@pytest.mark.parametrize("kind", ["LangChain", "pydantic-ai", "durable", "wrapped toolset"])
async def test_a_repeat_of_a_foreign_tools_unknown_effect_is_recognised_however_it_is_spelled(store, kind):
    paid, entered = [], asyncio.Event()

    async def pay(amount: Decimal, to: list[Payee], urgent: bool = False) -> None:
        """Pay up."""
        paid.append(to[0].bank)
        if not entered.is_set():
            entered.set()
            await asyncio.Future()

    first = {"amount": 5, "to": [{"name": "al", "account": 7}]}
    other = {"amount": 5, "to": [{"name": "al", "account": 7, "bank": "other"}]}
    again = {"amount": "5.00", "to": [{"name": "al", "account": "7", "bank": "main"}], "urgent": False}
    if kind in ("LangChain", "pydantic-ai"):
        foreign = langchain_tool(pay) if kind == "LangChain" else ai.Tool(pay)
        model = ScriptedModel([*(reply(call("pay", each)) for each in (first, other, again)), "done"])
        agent = Agent(model, tools=[as_tool(foreign)])
    else:
        functions = FunctionToolset([pay], id="bank")
        toolset = functions if kind == "durable" else functions.filtered(lambda ctx, definition: True)
        script = Script(*(ToolCallPart("pay", each) for each in (first, other, again)))
        agent = durable_agent(agent_of(script, toolsets=[toolset]))
    async with Harness.open(store, agent, grace=0) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await entered.wait()
    async with Harness.open(store, agent) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert (paid, [approval.reason for approval in result.approvals]) == (["main", "other"], ["repeat"])


async def test_a_pydantic_ai_tools_key_is_its_calls_own_though_the_server_reuses_call_ids():
    def scenario():
        sent = {}

        async def send(ctx: ai.RunContext[None], to: str) -> None:
            sent.setdefault((ctx.run_id, ctx.run_step, ctx.tool_call_id), to)

        async def check(harness):
            assert sorted(sent.values()) == ["ann", "bob"]

        model = ScriptedModel([*(reply(call("send", {"to": to}, id="call_0")) for to in ("ann", "bob")), "done"])
        agent = Agent(model, tools=[as_tool(ai.Tool(send), replay="idempotent")])
        return Scenario(agent, effects=lambda: sent, check=check)

    assert (await explore_crashes(scenario, depth=1)).crash_points > 10


async def test_a_tool_return_that_is_not_json_is_told_as_a_call_that_ran(store):
    send = as_tool(ai.Tool(lambda: ai.ToolReturn(object()), name="send"))
    async with Harness.open(store, calling(call("send"), tools=[send])) as harness:
        assert "Tool send ran, but" in (await ask(harness)).tool_calls[0].error
