"""pydantic-ai's own classes for providers, with their real SDKs, against what a real llama.cpp server sent."""

import json

import pytest
from anthropic import AsyncAnthropic
from integrations.kit import agent_of
from models.kit import Recorder, ask, result, user
from models.server import Answer, call_chunk, capture, chat_stream, http_error
from openai import AsyncOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

import support
from perdure import Agent, Harness
from perdure.integrations import as_model
from perdure.integrations.pydantic_ai import durable_agent
from perdure.models import ModelError
from perdure.testing import VirtualClock


@pytest.fixture(params=["chat", "messages"])
def api(request):
    return request.param


@pytest.fixture
async def model(api, server):
    if api == "chat":
        async with AsyncOpenAI(base_url=server.url, api_key="key", max_retries=0) as client:
            # Without this, pydantic-ai takes any clean end of a stream for the end of the reply.
            profile = {"openai_chat_streaming_requires_finish_reason": True}
            yield OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client), profile=profile)
    else:
        async with AsyncAnthropic(base_url=server.url.removesuffix("/v1"), api_key="key", max_retries=0) as client:
            yield AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client))


def cut_short(api, then):
    """The stream of two calls, up to where the second begins."""
    body = capture(f"{api}_parallel").body
    return Answer(body[: body.rindex(b"\n\n", 0, body.rindex(b"get_weather")) + 2], then=then)


def weather(asked):
    async def get_weather(city: str) -> str:
        """Get the current weather in one city."""
        asked.append(city)
        return "Sunny"

    return get_weather


async def test_text_and_usage(api, model, server):
    server.answers, stream = [capture(f"{api}_text")], Recorder()
    reply = await ask(as_model(model), stream=stream, instructions="Be brief.")
    assert (reply.text, len(stream.texts)) == ("".join(stream.texts), 7)
    assert (reply.text, reply.stop_reason) == ("The capital of France is Paris.", None)
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (16, 8)
    assert server.requests[0].raw.count(b"Be brief.") == 1


async def test_calls_are_announced_and_go_back_with_their_results(api, model, server):
    server.answers, stream = [capture(f"{api}_parallel"), capture(f"{api}_text")], Recorder()
    reply = await ask(as_model(model), stream=stream)
    assert [call.arguments for call in reply.tool_calls] == [{"city": "Paris"}, {"city": "Tokyo"}]
    assert stream.calls == [(call.id, "get_weather") for call in reply.tool_calls]
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.cache_read_tokens >= 158) == (
        178,
        63,
        True,
    )
    paris, tokyo = reply.tool_calls
    await ask(as_model(model), user("Hi"), reply, result(paris, "Sunny"), result(tokyo, "No data", is_error=True))
    sent = json.dumps(server.requests[1].body["messages"])
    assert [sent.count(word) for word in (paris.id, tokyo.id, "Sunny", "No data")] == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("chat", "messages", "reason"), [("length", "max_tokens", "cut_off"), ("content_filter", "refusal", "refused")]
)
async def test_endings(store, api, model, server, chat, messages, reason):
    body = capture(f"{api}_text").body.decode()
    server.answers = [Answer(body.replace('"stop"', f'"{chat}"').replace('"end_turn"', f'"{messages}"').encode())]
    async with Harness.open(store, Agent(as_model(model))) as harness:
        assert (await support.ask(harness)).reason == reason


@pytest.mark.parametrize(
    ("status", "message", "meaning"),
    [
        (429, "Slow down.", (True, 7, False)),
        (529, "Overloaded.", (True, 7, False)),
        (401, "Who are you?", (False, 7, False)),
        (400, "prompt is too long: 9 tokens > 8 maximum", (False, 7, True)),
    ],
)
async def test_errors(model, server, status, message, meaning):
    error = {"message": message, "type": "invalid_request_error", "code": "context_length_exceeded" * (status == 400)}
    server.answers = [http_error(status, {"type": "error", "error": error}, {"retry-after": "7"})]
    with pytest.raises(ModelError, match=message) as raised:
        await ask(as_model(model))
    assert (raised.value.retryable, raised.value.retry_after, raised.value.overflow) == meaning


@pytest.mark.parametrize("then", ["drop", "end"])
@pytest.mark.parametrize("whose", ["ours", "theirs"])
async def test_the_calls_of_a_stream_that_breaks_off_never_run(store, api, model, server, then, whose):
    asked = []
    server.answers = [cut_short(api, then), capture(f"{api}_parallel"), capture(f"{api}_text")]
    tool = weather(asked)
    agent = Agent(as_model(model), tools=[tool]) if whose == "ours" else durable_agent(agent_of(model, tool))
    async with Harness.open(store, agent, clock=VirtualClock(autojump=True)) as harness:
        chat = await harness.conversation("main")
        # A durable agent streams only while somebody watches.
        async with chat.events():
            outcome = await support.ask(harness)
    assert (outcome.status, sorted(asked), len(server.requests)) == ("done", ["Paris", "Tokyo"], 3), outcome.error


@pytest.mark.parametrize("api", ["chat"])
@pytest.mark.parametrize("whose", ["ours", "theirs"])
async def test_a_call_that_a_gateway_sends_twice_under_its_id_runs_once(store, model, server, whose):
    asked = []
    twice = (call_chunk("get_weather", '{"city": "Paris"}', index=index, id="a") for index in (0, 1))
    server.answers = [chat_stream(*twice), capture("chat_text")]
    tool = weather(asked)
    agent = Agent(as_model(model), tools=[tool]) if whose == "ours" else durable_agent(agent_of(model, tool))
    async with Harness.open(store, agent) as harness, (await harness.conversation("main")).events():
        outcome = await support.ask(harness)
    assert (outcome.status, asked) == ("done", ["Paris"]), outcome.error
