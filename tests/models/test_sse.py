from itertools import combinations_with_replacement

import pytest
from models.kit import CHAT, ask
from models.server import chunk, sse

from perdure.models.sse import Splitter

STREAM = ': ping\n\nevent: x\ndata: "é\u2028"\n\n\ndata:[1,\nid: 7\ndata: 2]\n\ndata:\n\ndata: unfinished\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_are_the_same_wherever_the_chunks_are_cut(newline):
    body = STREAM.replace("\n", newline).encode()
    for first, second in combinations_with_replacement(range(len(body)), 2):
        splitter = Splitter()
        found = [data for piece in (body[:first], body[first:second], body[second:]) for data in splitter.feed(piece)]
        assert found == ['"é\u2028"'.encode(), b"[1,\n 2]"]


def test_a_byte_order_mark_is_dropped_only_at_the_start():
    body = "\ufeffdata: 1\n\n\ufeffdata: 2\n\ndata: 3\n\n".encode()
    for cut in range(len(body)):
        splitter = Splitter()
        assert [*splitter.feed(body[:cut]), *splitter.feed(body[cut:])] == [b"1", b"3"]


@pytest.mark.parametrize("then", ["stall", "drop"])
async def test_a_reply_is_whole_whatever_follows_its_end(connect, then):
    reply = await ask(connect(CHAT, sse(chunk(content="Hi"), "[DONE]", "{oops", then=then)))
    assert reply.text == "Hi"
