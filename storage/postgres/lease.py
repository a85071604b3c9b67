"""Being a PostgreSQL store's one writer.

Three things make that safe. An advisory lock, which death frees, lets a successor in at once. A lease, renewed by
every commit and by a heartbeat, lets one in past a writer that is frozen or cut off. And an epoch, checked in every
commit, keeps that writer from storing anything when it comes back.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable

from perdure.storage.errors import StoreError, StoreFull, StoreLocked
from perdure.storage.postgres.session import Session
from perdure.storage.shares import Shares

_RETRY_SECONDS = 0.05
_RENEW = "SELECT fence($1, $2, false)"
_DOUBT = "UPDATE stores SET in_doubt = greatest(in_doubt, (SELECT max(id) FROM tasks)) WHERE id = this_store()"
# A server that recovers from a crash by itself keeps its time of starting, so `claim` would take the writer for dead.
_NOTICE_CRASH = """
WITH first AS (INSERT INTO claimed VALUES (this_store()) ON CONFLICT DO NOTHING RETURNING store)
UPDATE stores SET server_started = '-infinity' WHERE id = (SELECT store FROM first) AND holder IS NOT NULL
"""


class Contended(StoreLocked):
    """The store has no holder, but some statement had its row locked, and that need not have been a claim."""


class Lease:
    def __init__(
        self, session: Session, seconds: float, epoch: int, in_doubt: int, on_lost: Callable[[StoreError], None]
    ) -> None:
        self._session = session
        self.seconds = seconds
        self.epoch = epoch
        # The last task that a replaced writer, which may be alive, can have known of.
        self.in_doubt = in_doubt
        # How long after letting go the workers are told to look at the store.
        self.quiet_seconds = 0.0
        self._on_lost = on_lost
        self.shares = Shares(self._on_last_share)
        self._closing = False
        self._all_back = asyncio.Event()
        self._heartbeat = asyncio.create_task(self._beat(), name="perdure lease")
        session.connection.add_termination_listener(lambda _: on_lost(session.disconnected()))

    @classmethod
    async def claim(
        cls, session: Session, seconds: float, timeout: float, on_lost: Callable[[StoreError], None]
    ) -> Lease:
        deadline = time.monotonic() + timeout
        claimant = f"process {os.getpid()} on {socket.gethostname()}"
        await session.fetch(_NOTICE_CRASH)
        while True:
            claimed = await session.fetch("SELECT * FROM claim($1, $2)", claimant, seconds)
            ((epoch, holder, in_doubt),) = claimed
            if epoch is not None:
                return cls(session, seconds, epoch, in_doubt, on_lost)
            if time.monotonic() >= deadline:
                raise (StoreLocked if holder else Contended)(
                    f"{session.name} is owned by {holder or 'a process that is starting'}. "
                    "Stop it, or use perdure.connect() to work beside it."
                )
            await asyncio.sleep(_RETRY_SECONDS)

    async def fenced(self, sql: str, *parameters: object) -> None:
        """Run a statement that begins with the fence, whose epoch and lease are its first two parameters."""
        sent = time.monotonic()
        await self._session.fetch(sql, self.epoch, self.seconds, *parameters)
        # An effect may be waiting on the answer, so one that is older than the lease won't do.
        while time.monotonic() - sent >= self.seconds:
            sent = time.monotonic()
            try:
                await self._session.fetch(_RENEW, self.epoch, self.seconds)
            except StoreFull:
                raise StoreError(
                    f"The disk that holds {self._session.name} is full, so the lease can't be renewed. "
                    "The last commit is stored. Free some space, and open the store again."
                ) from None

    async def _beat(self) -> None:
        try:
            while not self._closing or self.shares.count:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.seconds / 4):
                        await self._all_back.wait()
                with contextlib.suppress(StoreFull):
                    await self.fenced(_RENEW)
            await self._let_go()
        except StoreError as error:
            self._on_lost(error)
            await self._session.close()
        except asyncio.CancelledError:
            # The event loop is ending, and with it the lease, but not the threads that have shares in it.
            await self._let_go()
            raise

    def _on_last_share(self) -> None:
        if self._closing:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and the lease ended with it.
                self._heartbeat.get_loop().call_soon_threadsafe(self._all_back.set)

    async def close(self) -> None:
        """Let go and disconnect: now, or in the background once every share is back."""
        self._closing = True
        if not self.shares.count:
            self._heartbeat.cancel()
            await asyncio.wait([self._heartbeat])
            await self._let_go()

    async def _let_go(self) -> None:
        # If this fails the connection's end frees the store.
        with contextlib.suppress(StoreError):
            if self.shares.count:
                await self._session.fetch(_DOUBT)
            await self._session.fetch("SELECT let_go($1, $2)", self.epoch, self.quiet_seconds)
        await self._session.close()
