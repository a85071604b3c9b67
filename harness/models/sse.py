"""Reads server-sent events that hold JSON. The SDK's reader takes several times as long, and hides the last one."""

import asyncio
import json
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from perdure.models.wire import Json

# Stands for the closing `[DONE]`. Some servers mark a reply's end in no other way.
DONE: Json = {}
_DRAIN_SECONDS = 0.1


class Splitter:
    """Finds the data of each event in a stream, wherever its chunks are cut. No I/O."""

    def __init__(self) -> None:
        self._unended: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False
        self._at_start = True

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        if not chunk:
            return
        lines = (chunk.removeprefix(b"\n") if self._after_return else chunk).splitlines()
        self._after_return = chunk.endswith(b"\r")
        rest = [] if chunk.endswith((b"\r", b"\n")) else [lines.pop()]
        if lines and self._unended:
            lines[0], self._unended = b"".join([*self._unended, lines[0]]), []
        self._unended += rest
        if self._at_start and lines:
            lines[0], self._at_start = lines[0].removeprefix(BOM_UTF8), False
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif not line:
                if data := b"\n".join(self._data).strip():
                    yield data
                self._data.clear()


async def events_in(response: Any) -> AsyncGenerator[Json, None]:
    """Those of a streamed HTTP response, as far as `DONE`."""
    splitter = Splitter()
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            for data in splitter.feed(chunk):
                if data.startswith(b"[DONE]"):
                    yield DONE
                    # A connection is used again only if it was read to the end. The reply is whole either way.
                    with suppress(Exception):
                        async with asyncio.timeout(_DRAIN_SECONDS):
                            await anext(chunks, None)
                    return
                try:
                    event = msgspec.json.decode(data)
                except msgspec.DecodeError:
                    # Only the standard decoder takes half of a surrogate pair, or NaN.
                    event = json.loads(data.decode())
                yield event
