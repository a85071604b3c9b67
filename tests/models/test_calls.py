"""Calls are assembled from what servers really send."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from models.kit import CHAT, MESSAGES, RESPONSES, WEATHER, Recorder, ask, result, user
from models.server import Answer, call_chunk, chat_stream, chunk, messages_stream, responses_stream, sse

from perdure.agent.values.usage import Usage
from perdure.models import ModelError, ToolSpec
from perdure.models.calls import CallAssembler, Fragment

W, PARIS, TOKYO = "get_weather", '{"city": "Paris"}', '{"city": "Tokyo"}'


def in_halves(arguments, head, tail):
    return [call_chunk(arguments=arguments[:5], **head), call_chunk(arguments=arguments[5:], **tail)]


def both_cities(head, tail):
    return in_halves(PARIS, head(0), tail(0)) + in_halves(TOKYO, head(1), tail(1))


QUIRKS = {
    "one index": both_cities(lambda n: {"index": 0, "id": f"c{n}", "name": W}, lambda n: {"index": 0}),
    "no index": both_cities(lambda n: {"id": f"c{n}", "name": W}, lambda n: {}),
    "no id": both_cities(lambda n: {"index": n, "name": W}, lambda n: {"index": n}),
    "no index and no id": both_cities(lambda n: {"id": "", "name": W}, lambda n: {}),
    "one id": both_cities(lambda n: {"index": n, "id": "c", "name": W}, lambda n: {"index": n}),
    "name repeated": both_cities(lambda n: {"index": n, "id": f"c{n}", "name": W}, lambda n: {"index": n, "name": W}),
    "id per chunk": both_cities(lambda n: {"index": n, "id": f"c{n}", "name": W}, lambda n: {"index": n, "id": "x"}),
    "parsed arguments": [call_chunk(W, json.loads(PARIS), id="a"), call_chunk(W, json.loads(TOKYO), id="b")],
    "interleaved": [
        call_chunk(W, PARIS[:3], index=0, id="a"),
        call_chunk(W, TOKYO[:3], index=1, id="b"),
        call_chunk(None, PARIS[3:], index=0),
        call_chunk(None, TOKYO[3:], index=1),
    ],
    "name in pieces or late": [
        call_chunk("get_", index=0, id="a"),
        call_chunk("weather", PARIS, index=0),
        call_chunk(None, TOKYO, index=1, id="b"),
        call_chunk(W, index=1),
    ],
}


@pytest.mark.parametrize("quirk", QUIRKS)
async def test_quirk_gives_two_calls(connect, quirk):
    stream = Recorder()
    reply = await ask(connect(CHAT, chat_stream(*QUIRKS[quirk])), stream=stream)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        (W, {"city": "Paris"}),
        (W, {"city": "Tokyo"}),
    ]
    assert stream.calls == [(call.id, W) for call in reply.tool_calls]
    assert len({call.id for call in reply.tool_calls if call.id}) == 2


def whole_calls(api, *calls):
    """A reply with these calls, each an id and arguments, and each under an index of its own."""
    if api is CHAT:
        return chat_stream(*(call_chunk(W, text, index=n, id=id) for n, (id, text) in enumerate(calls)))
    if api is RESPONSES:
        items = ({"type": "function_call", "call_id": id, "name": W, "arguments": text} for id, text in calls)
        return responses_stream(*items)
    return messages_stream(*([{"type": "tool_use", "id": id, "name": W, "input": json.loads(x)}] for id, x in calls))


@pytest.mark.parametrize(("ids", "count"), [(("a", "a"), 1), (("a", "b"), 2), (("", ""), 2)])
async def test_a_call_that_a_gateway_sends_twice_under_its_id_is_one_call(api, connect, ids, count):
    reply = await ask(connect(api, whole_calls(api, *zip(ids, [PARIS, PARIS.replace(" ", "")], strict=True))))
    assert [call.arguments for call in reply.tool_calls] == [{"city": "Paris"}] * count


@pytest.mark.parametrize("api", [MESSAGES, RESPONSES], ids=["messages", "responses"])
async def test_a_stream_that_starts_over_after_a_call_is_a_passing_error(api, connect):
    opening = sse({"type": "response.created", "response": {}}).body * (api is RESPONSES)
    first, second = (whole_calls(api, (id, PARIS)) for id in "ab")
    given_up = b"\n\n".join(first.body.split(b"\n\n")[: 3 if api is MESSAGES else 1]) + b"\n\n"
    with pytest.raises(ModelError, match="started over") as raised:
        await ask(connect(api, Answer(opening + given_up + opening + second.body)))
    assert raised.value.retryable


def one_call(api, arguments, *, name=W, cut_off=False):
    if api is CHAT:
        return chat_stream(call_chunk(name, arguments, index=0, id="c"), finish_reason="length" if cut_off else "stop")
    if api is RESPONSES:
        item = {"type": "function_call", "call_id": "c", "name": name, "arguments": arguments}
        return responses_stream(item, status="incomplete" if cut_off else "completed")
    start = {"type": "tool_use", "id": "c", "name": name, "input": {}}
    delta = {"type": "input_json_delta", "partial_json": arguments}
    return messages_stream([start, delta], stop_reason="max_tokens" if cut_off else "tool_use")


@pytest.mark.parametrize("arguments", ["", None, "null", " ", "{}"])
async def test_empty_arguments_are_an_empty_object(api, connect, arguments):
    [call] = (await ask(connect(api, one_call(api, arguments)))).tool_calls
    assert (call.arguments, call.problem) == ({}, None)


@pytest.mark.parametrize("arguments", ['{"city": "Par', "[1]", '{"n": NaN}', PARIS + TOKYO, "[" * 5000], ids=range(5))
async def test_broken_arguments_are_marked_and_go_back_as_valid_json(api, connect, server, arguments):
    model = connect(api, one_call(api, arguments))
    reply = await ask(model)
    [call] = reply.tool_calls
    assert call.arguments == {} and "not a valid JSON object" in call.problem
    await ask(model, user("Hi"), reply, result(call, call.problem, is_error=True))
    api.check(server.requests[-1].body)


@pytest.mark.parametrize(("arguments", "may_run"), [("", False), ('{"city": "P', False), (PARIS, True)])
async def test_a_cut_off_call_may_run_only_if_its_arguments_are_whole(api, connect, arguments, may_run):
    reply = await ask(connect(api, one_call(api, arguments, cut_off=True)))
    assert reply.stop_reason == "length"
    assert (reply.tool_calls[0].problem is None) == may_run


async def test_a_call_in_a_reply_that_failed_its_schema_may_not_run(connect):
    start = {"type": "tool_use", "id": "c", "name": W, "input": {"city": "Rome"}}
    [call] = (
        await ask(connect(MESSAGES, messages_stream([start], stop_reason="schema_enforcement_failed")))
    ).tool_calls
    assert call.arguments == {} and "schema" in call.problem


@pytest.mark.parametrize(("sent", "kept"), [("stop", None), ("tool_calls", None), (None, None), ("eos", "eos")])
async def test_calls_count_under_any_finish_reason(connect, sent, kept):
    reply = await ask(connect(CHAT, chat_stream(call_chunk(W, PARIS, id="c"), finish_reason=sent)))
    assert (reply.tool_calls[0].arguments, reply.stop_reason) == ({"city": "Paris"}, kept)


async def test_a_finish_reason_ends_a_stream_that_has_no_done(connect):
    assert (await ask(connect(CHAT, sse(chunk("stop", content="Hi"))))).text == "Hi"


async def test_usage_is_read_from_a_chunk_with_null_choices(connect):
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "completion_tokens_details": {"reasoning_tokens": 1}}
    reply = await ask(connect(CHAT, sse(chunk("stop"), {"choices": None, "usage": usage}, "[DONE]")))
    assert reply.usage == Usage(input_tokens=3, output_tokens=2, reasoning_tokens=1)


async def test_unreported_usage_is_absent(api, connect):
    stream = Recorder()
    assert (await ask(connect(api, one_call(api, PARIS)), stream=stream)).usage is None
    assert stream.usages == []


async def test_input_given_whole_at_a_blocks_start_is_kept(connect):
    start = {"type": "tool_use", "id": "c", "name": W, "input": {"city": "Paris"}}
    assert (await ask(connect(MESSAGES, messages_stream([start])))).tool_calls[0].arguments == {"city": "Paris"}


async def test_a_character_split_between_chunks_is_rejoined(connect):
    reply = await ask(connect(CHAT, chat_stream(chunk(content="\ud83d"), chunk(content="\ude80 \ud83d"))))
    assert reply.text == "\U0001f680 \ufffd"


async def test_a_mapped_tool_name_is_mapped_back(api, connect, server):
    def call_the_second_tool(received):
        tool = received.body["tools"][1]
        return one_call(api, PARIS, name=tool.get("function", tool)["name"])

    tools = [ToolSpec(name, "", WEATHER.parameters) for name in ("sky/now", "sky.now", "sky_now", "é" * 99)]
    stream = Recorder()
    reply = await ask(connect(api, call_the_second_tool), tools=tools, stream=stream)
    api.check(server.requests[0].body)
    assert reply.tool_calls[0].name == stream.calls[0][1] == "sky.now"


NAMES = ["get", "get_weather", "put"]
VALUES = st.recursive(
    st.text('{}" \\aé', max_size=4) | st.integers(), lambda inner: st.dictionaries(st.just("k"), inner)
)
CALLS = st.lists(
    st.tuples(st.sampled_from(NAMES), st.dictionaries(st.text(max_size=2), VALUES, max_size=3)), max_size=4
)


@seed(1)
@settings(max_examples=400, deadline=None, database=None)
@given(CALLS, st.sampled_from(["own", "zero", "none"]), st.sampled_from(["first", "each", "none"]), st.data())
def test_any_chunking_gives_the_same_calls(calls, indexes, ids, data):
    repeats_name = data.draw(st.booleans())
    assembler = CallAssembler({name: name for name in NAMES})
    for number, (name, arguments) in enumerate(calls):
        text = json.dumps(arguments)
        cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
        for place, (start, end) in enumerate(pairwise([0, *cuts, len(text)])):
            index = {"own": number, "zero": 0, "none": None}[indexes]
            call_id = f"c{number}" if ids == "each" or (ids == "first" and not place) else ""
            assembler.add(Fragment(index, call_id, name if repeats_name or not place else "", text[start:end]))
    finished = [assembler.finish(call, cut_off=False) for call in assembler.calls]
    assert [(call.name, call.arguments, call.problem) for call in finished] == [(*call, None) for call in calls]
    assert len({call.id for call in finished}) == len(calls)
