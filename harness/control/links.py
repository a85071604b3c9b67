"""The two ways to a store: through a harness that is open in this process, or by the store's name."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from perdure.agent.events import EntryAdded, Event, SnapshotTaken
from perdure.agent.host.runtime import Runtime
from perdure.agent.values.outcomes import RunResult
from perdure.control import reads, runtimes, server, sockets, wire
from perdure.control.requests import IsRunning, Verb, Watch
from perdure.control.status import WriterInfo
from perdure.core.errors import HarnessClosed, InvalidValue
from perdure.storage import listings
from perdure.storage.base import Storage
from perdure.storage.errors import REFUSALS, StoreError, StoreLocked
from perdure.storage.sqlite import MEMORY, SqliteStorage
from perdure.storage.stores import StoreName, open_storage, public_name
from perdure.storage.upkeep import NotDelivered, upkeep_of

R = TypeVar("R")

# How long a verb tries to reach a writer, or to become one.
PATIENCE_SECONDS = 15.0
_GREETING_SECONDS = 1.0
_RETRY_SECONDS = 0.03
_POLL_SECONDS = 0.2
_SWAP_SECONDS = 1.0


class WriterLost(StoreError):
    """The store's writer died with a request in hand, which it may or may not have stored."""


class Link(ABC):
    # What to open it by, where there is such a name.
    store: StoreName

    @abstractmethod
    def reading(self) -> AbstractAsyncContextManager[Storage]: ...

    @abstractmethod
    def reading_apart(self, *, frozen: bool = True) -> AbstractAsyncContextManager[Storage]:
        """A connection of its own, for a long read that must hold up no commit."""

    @abstractmethod
    async def ask(self, request: Verb[R]) -> R: ...

    async def rehearse(self, request: Verb[R]) -> R:
        """Carry out a request that writes nothing, such as a dry run."""
        return await self.ask(request)

    @abstractmethod
    async def writer(self, storage: Storage) -> WriterInfo | None: ...

    @abstractmethod
    def watch(self, asked: Watch) -> AsyncGenerator[Event]:
        """A conversation's events, of which the first is a snapshot."""

    @abstractmethod
    async def wait(self, submission_id: str, through_approvals: bool) -> RunResult: ...


@asynccontextmanager
async def reader(store: StoreName, frozen: bool = True) -> AsyncIterator[Storage]:
    storage = await open_storage(store, read_only=True)
    try:
        if frozen:
            await upkeep_of(storage).freeze()
        yield storage
    finally:
        await storage.close()


class InProcess(Link):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.store = sockets.file_of(runtime.core.storage) or MEMORY

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[Storage]:
        await self._runtime.core.flush()
        yield self._runtime.core.storage

    @asynccontextmanager
    async def reading_apart(self, *, frozen: bool = True) -> AsyncIterator[Storage]:
        async with self.reading() as storage:
            file = sockets.file_of(storage)
            async with self.reading() if file is None else reader(file, frozen) as apart:
                yield apart

    async def ask(self, request: Verb[R]) -> R:
        return await request.run(self._runtime)

    async def writer(self, storage: Storage) -> WriterInfo | None:
        return WriterInfo(f"process {os.getpid()}", "running" if self._runtime.core.scheduler.running else "paused")

    def watch(self, asked: Watch) -> AsyncGenerator[Event]:
        return server.watch(self._runtime, asked)

    async def wait(self, submission_id: str, through_approvals: bool) -> RunResult:
        return await (await self._runtime.inputs.find(submission_id)).wait(through_approvals=through_approvals)


class ByName(Link):
    """A link by the store's name. It holds nothing between verbs: each finds out afresh who writes."""

    def __init__(self, store: StoreName) -> None:
        if store == MEMORY:
            raise InvalidValue("A store in memory can be reached only through its harness: use connect(harness).")
        self.store = store

    def reading(self) -> AbstractAsyncContextManager[Storage]:
        return reader(self.store)

    def reading_apart(self, *, frozen: bool = True) -> AbstractAsyncContextManager[Storage]:
        return reader(self.store, frozen)

    async def ask(self, request: Verb[R]) -> R:
        data = wire.encode_request(request)
        deadline = time.monotonic() + PATIENCE_SECONDS
        # Once a writer may have stored it, no later error may say that nothing was changed.
        lost: WriterLost | None = None
        while True:
            try:
                with suppress(NotDelivered):
                    return await self._ask_the_writer(request, data)
                async with runtimes.brief_writer(self.store) as runtime:
                    # A writer may learn that it was replaced only after its commit is stored.
                    with suppress(StoreLocked):
                        return await request.run(runtime)
                    raise self._lost(request)
            except WriterLost as error:
                if request.if_lost is not None or time.monotonic() >= deadline:
                    raise
                lost = error
            except REFUSALS as error:
                if lost is None:
                    raise
                raise WriterLost(f"{lost} {error}") from None
            except StoreLocked:
                if time.monotonic() >= deadline:
                    if lost is not None:
                        raise lost from None
                    async with self.reading() as storage:
                        owner = await upkeep_of(storage).writer()
                    if owner is None:
                        raise
                    raise StoreLocked(
                        f"{storage.name} is owned by {owner}, which hasn't answered in {PATIENCE_SECONDS:g} seconds. "
                        "Nothing was changed. Try again, or stop that process."
                    ) from None
            await asyncio.sleep(_RETRY_SECONDS)

    async def rehearse(self, request: Verb[R]) -> R:
        async with self.reading() as storage, runtimes.at_rest(storage) as runtime:
            return await request.run(runtime)

    async def _ask_the_writer(self, request: Verb[R], data: bytes) -> R:
        try:
            storage = await open_storage(self.store, read_only=True)
        except StoreError:
            # Opening it as the writer creates it, or else says what is wrong.
            if request.creates:
                raise NotDelivered from None
            raise
        try:
            if not await reads.has_writer(storage):
                raise NotDelivered
            with suppress(HarnessClosed, StoreLocked):
                async with _replies(storage, data) as replies:
                    async for reply in replies:
                        return wire.decode_result(request, reply)
        finally:
            await storage.close()
        raise self._lost(request)

    def _lost(self, request: Verb[Any]) -> WriterLost:
        return WriterLost(
            f"The process that writes {public_name(self.store)} ended before it answered, so whether it stored this "
            f"is unknown. {request.if_lost or ''}".rstrip()
        )

    async def writer(self, storage: Storage) -> WriterInfo | None:
        if (name := await upkeep_of(storage).writer()) is None:
            return None
        with suppress(NotDelivered, TimeoutError):
            async with asyncio.timeout(_GREETING_SECONDS):
                async with _replies(storage, wire.encode_request(IsRunning())) as replies:
                    async for reply in replies:
                        return WriterInfo(name, "running" if wire.decode_result(IsRunning(), reply) else "paused")
        return WriterInfo(name, "silent") if await reads.has_writer(storage) else None

    async def watch(self, asked: Watch) -> AsyncGenerator[Event]:
        """Follows one writer after another. While none streams, each change in the store gives a new snapshot."""
        shown: Any = None
        async with aclosing(self._polls(_POLL_SECONDS)) as polls:
            async for storage in polls:
                has_writer = await reads.has_writer(storage)
                if has_writer:
                    with suppress(NotDelivered):
                        async with _replies(storage, wire.encode_request(asked)) as replies:
                            async for reply in replies:
                                if event := wire.decode_event(reply):
                                    shown, asked = None, _past(asked, event)
                                    yield event
                    has_writer = await reads.has_writer(storage)
                marks = has_writer, await listings.change_marks(storage)
                if marks != shown:
                    event = await self._stored_snapshot(asked, has_writer)
                    shown, asked = marks, _past(asked, event)
                    yield event

    async def _stored_snapshot(self, asked: Watch, has_writer: bool) -> Event:
        async with self.reading() as storage, runtimes.at_rest(storage) as runtime:
            async with aclosing(server.watch(runtime, asked)) as events:
                event = await anext(events)
            assert isinstance(event, SnapshotTaken)
            run = event.snapshot.run
            if run is None or has_writer or run.status not in ("running", "pending"):
                return event
        return replace(event, snapshot=replace(event.snapshot, run=replace(run, status="interrupted")))

    async def wait(self, submission_id: str, through_approvals: bool) -> RunResult:
        async with aclosing(self._polls(_POLL_SECONDS / 2)) as polls:
            while True:
                result = await reads.result(await anext(polls), submission_id)
                if result is not None and not (through_approvals and result.status == "waiting"):
                    return result

    async def _polls(self, seconds: float) -> AsyncGenerator[Storage]:
        """A reader, now and after each pause. It is opened afresh if its file is replaced, as by a restore."""
        while True:
            async with reader(self.store, frozen=False) as storage:
                while not isinstance(storage, SqliteStorage) or storage.is_in_place():
                    yield storage
                    await asyncio.sleep(seconds)
            # The new file is refused until the restore has moved the old one's log away.
            await asyncio.sleep(_SWAP_SECONDS)


def _past(asked: Watch, event: Event) -> Watch:
    """The request that would go on from just after this event."""
    if isinstance(event, SnapshotTaken):
        return replace(asked, after=event.snapshot.seq)
    if isinstance(event, EntryAdded) and event.conversation_id == asked.conversation:
        return replace(asked, after=event.entry.seq)
    return asked


def _replies(storage: Storage, request: bytes) -> AbstractAsyncContextManager[AsyncGenerator[bytes]]:
    """What the writer answers. Nothing, if it dies first."""
    transport = sockets.transport_of(storage)
    if transport is None:
        raise NotDelivered
    return aclosing(transport.ask(request, _GREETING_SECONDS))
