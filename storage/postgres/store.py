"""A store in PostgreSQL: one connection, and one statement for each batch."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from perdure.storage import files
from perdure.storage.base import END, Row, Storage
from perdure.storage.errors import StoreError
from perdure.storage.postgres.dialect import alias, aliased, is_alias, numbered, stem
from perdure.storage.postgres.lease import Lease
from perdure.storage.postgres.session import Session
from perdure.storage.postgres.upkeep import PostgresUpkeep
from perdure.storage.records import Batch, task_number
from perdure.storage.urls import EXAMPLE, Address

_WRITE = "SELECT write_batch($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"
_SELECT_STORE = "SELECT set_config('perdure.store', id::text, false) FROM stores WHERE name = $1"


class PostgresStorage(Storage):
    def __init__(self, address: Address, session: Session) -> None:
        self.name = address.public
        self.address = address
        self._session = session
        self.lease: Lease | None = None
        self._reconnecting = asyncio.Lock()
        self._closed = False
        self.upkeep = PostgresUpkeep(self)

    @classmethod
    async def open(cls, address: Address, *, read_only: bool = False, lock_timeout: float = 1.5) -> PostgresStorage:
        storage = cls(address, await _enter(address, create=not read_only))
        seconds = address.lease_seconds
        if not read_only:
            try:
                storage.lease = await Lease.claim(storage._session, seconds, lock_timeout, storage._lost)
            except BaseException:
                await storage.close()
                raise
        return storage

    def _lost(self, error: StoreError) -> None:
        if self.on_lost is not None and not self._closed:
            self.on_lost(error)

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError(f"The store {self.name} is closed.")

    async def session(self) -> Session:
        """The connection. A reader holds nothing that could go with one, so it replaces one that broke."""
        self._check_open()
        if self.lease is None and self._session.is_closed and not self.upkeep.frozen:
            async with self._reconnecting:
                if self._session.is_closed:
                    self._session = await _enter(self.address, create=False)
        return self._session

    @asynccontextmanager
    async def unfrozen(self) -> AsyncIterator[Session]:
        """A connection that sees what is stored now, and can post a request."""
        if not self.upkeep.frozen:
            yield await self.session()
            return
        session = await _enter(self.address, create=False)
        try:
            yield session
        finally:
            await session.close()

    async def fetch(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        session = await self.session()
        rows = await session.fetch(numbered(sql), *aliased(parameters))
        aliases = [cell for row in rows for cell in row if is_alias(cell)]
        if not aliases:
            return rows
        sql = "SELECT alias, name FROM all_aliases WHERE store = this_store() AND alias = ANY($1)"
        names = {key: name.decode() for key, name in await session.fetch(sql, aliases)}
        return [tuple(names.get(cell, cell) if is_alias(cell) else cell for cell in row) for row in rows]

    async def documents(self, scope: str, *, start: str = "", limit: int = END) -> dict[str, bytes]:
        if stem(start) == start:
            found = await super().documents(scope, start=start, limit=limit)
            if all(stem(name) == name for name in found):
                return found
        # Aliases sort by their digests where their stems are the same, so the order is made here.
        found = await super().documents(scope, start=stem(start))
        return {name: found[name] for name in sorted(name for name in found if name >= start)[:limit]}

    def held(self) -> Lease:
        self._check_open()
        if self.lease is None:
            raise StoreError(f"The store {self.name} is open for reading only.")
        return self.lease

    async def write(self, batch: Batch) -> None:
        await self.held().fenced(_WRITE, batch.sync, *_columns(files.packed(batch)))

    async def is_empty(self) -> bool:
        return await self.counters() == (0, 0) and not await self.fetch("SELECT FROM conversations LIMIT 1")

    async def fill(self, batches: AsyncIterator[Batch], before_commit: Callable[[], Awaitable[object]]) -> Row:
        """Store batches in one synced transaction, and count the conversations and entries. After an error, close."""
        # Closing the connection before the COMMIT takes it all back.
        await self.fetch("BEGIN")
        async for batch in batches:
            await self.write(batch)
        await before_commit()
        # After a heartbeat has failed inside the transaction, COMMIT rolls it back and raises nothing.
        if await self._session.run(lambda: self._session.connection.execute("COMMIT")) != "COMMIT":
            raise StoreError(
                f"Nothing was stored in {self.name}, since its lease couldn't be renewed. "
                "See that its disk has room, and try again."
            )
        # A heartbeat inside the transaction leaves it unsynced.
        await self.write(Batch(sync=True))
        return (await self.fetch("SELECT (SELECT count(*) FROM conversations), (SELECT count(*) FROM entries)"))[0]

    def keep_locked(self) -> Callable[[], None]:
        return self.lease.shares.take() if self.lease else super().keep_locked()

    def may_still_run(self, task: str) -> bool:
        return self.lease is not None and task_number(task) <= self.lease.in_doubt

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await (self.lease or self._session).close()


async def _enter(address: Address, create: bool) -> Session:
    """Connect, and point the connection's views at the store."""
    if address.store is None:
        raise StoreError(f"{address.public} names a database but no store in it. Write it like {EXAMPLE}.")
    session = await Session.open(address, upgrade=create)
    try:
        while not await session.fetch(_SELECT_STORE, address.store):
            if not create:
                raise StoreError(
                    f"There is no store at {address.public}. Check its name, or start one with `perdure run`."
                )
            await session.fetch("INSERT INTO stores (name) VALUES ($1) ON CONFLICT DO NOTHING", address.store)
    except BaseException:
        await session.close()
        raise
    return session


def _columns(batch: Batch) -> list[Sequence[object]]:
    """The arrays that `write_batch` takes."""
    aliases: dict[str, bytes] = {}

    def fit(name: str) -> str:
        if (short := alias(name)) != name:
            aliases[short] = name.encode()
        return short

    return [
        list(batch.counters.items()),
        [(fit(id), body) for id, body in batch.conversations.items()],
        [(e.seq, fit(e.conversation), fit(e.kind), e.task and int(e.task[1:]), e.time, e.body) for e in batch.entries],
        [
            (t.id, fit(t.conversation), fit(t.kind), t.owner, t.key and fit(t.key), t.status, t.body)
            for t in batch.tasks.values()
        ],
        [alias(scope) for scope in batch.retired],
        [(fit(scope), fit(name), body) for scope, named in batch.documents.items() for name, body in named.items()],
        list(aliases),
        list(aliases.values()),
    ]
