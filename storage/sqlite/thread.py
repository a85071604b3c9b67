"""Running functions of an aiosqlite connection: on its thread, or in place if they are quicker than the hop to it."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import aiosqlite

T = TypeVar("T")

# Not SQL: tells `SqliteConnection.execute` that its parameter is a function to call with the connection.
_SERVE = "serve"
_LOOK_SECONDS = 0.001
_TURN_SECONDS = 0.0005
# If what runs in place takes this long on average, the disk is slow, and all goes to the thread for a while.
_SLOW_SECONDS = 0.001


class _Hop(Generic[T]):
    __slots__ = ("answer", "error", "function", "look", "result", "running")

    result: T
    look: asyncio.TimerHandle

    def __init__(self, function: Callable[[SqliteConnection], T]) -> None:
        self.function = function
        self.error: BaseException | None = None
        self.answer: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.running = threading.Lock()
        self.running.acquire()

    def run(self, db: SqliteConnection) -> None:
        try:
            self.result = self.function(db)
        except BaseException as error:
            self.error = error
        self.running.release()
        if not self.answer.cancelled():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.answer.get_loop().call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if not self.answer.done():
            self.answer.set_result(None)

    def look_in(self, seconds: float) -> None:
        self.look = self.answer.get_loop().call_later(seconds, self._give_turn, seconds, time.thread_time())

    def _give_turn(self, seconds: float, cpu_before: float) -> None:
        """A loop that never rests would starve the database's thread of the GIL. Any other is left alone."""
        if time.thread_time() - cpu_before < seconds / 2:
            self.look_in(2 * seconds)
        elif self.running.acquire(timeout=_TURN_SECONDS):
            self.running.release()
        else:
            self.look_in(_LOOK_SECONDS)


class SqliteConnection(sqlite3.Connection):
    syncing = True
    _patient = True

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        if sql is not _SERVE:
            return super().execute(sql, parameters)
        parameters(self)
        return self.cursor()

    def be_patient(self, patient: bool) -> None:
        """From now on, wait some seconds for another program's lock, or fail at once."""
        if patient != self._patient:
            self.execute(f"PRAGMA busy_timeout = {5000 * patient}")
            self._patient = patient


class SqliteThread:
    """A connection's thread. All hops go through one long call, since aiosqlite's take only a statement each."""

    def __init__(self, db: aiosqlite.Connection) -> None:
        self._db = db
        self._hops: SimpleQueue[_Hop[Any] | None] = SimpleQueue()
        self._unanswered = 0
        # Held until the latest hop has run, even if its caller is gone.
        self._running = threading.Lock()
        self._usual_seconds = 0.0
        self._connection: SqliteConnection | None = None
        self._serving = asyncio.create_task(self._occupy_thread(), name="perdure database")

    @classmethod
    async def start(cls, address: str) -> SqliteThread:
        made: list[aiosqlite.Connection] = []
        # Made on a daemon thread so that its own thread is one too, and never holds up the process's exit.
        maker = threading.Thread(
            target=lambda: made.append(
                aiosqlite.connect(
                    address, uri=True, isolation_level=None, factory=SqliteConnection, check_same_thread=False
                )
            ),
            daemon=True,
        )
        maker.start()
        maker.join()
        return cls(await made[0])

    async def _occupy_thread(self) -> None:
        await self._db.execute_fetchall(_SERVE, self._serve)

    def _serve(self, db: SqliteConnection) -> None:
        self._connection = db
        while (hop := self._hops.get()) is not None:
            hop.run(db)
            del hop

    def run_in_place(self, function: Callable[[SqliteConnection], None]) -> bool:
        """Run a function that waits for nothing, unless the disk is slow or it would overtake a hop. Say if it ran."""
        if self._connection is None or self._unanswered or self._running.locked():
            return False
        self._usual_seconds *= 0.95
        if self._usual_seconds > _SLOW_SECONDS:
            return False
        began = time.perf_counter()
        self._connection.be_patient(False)
        function(self._connection)
        self._usual_seconds += 0.05 * (time.perf_counter() - began)
        return True

    async def call(
        self, function: Callable[[SqliteConnection], T], *, then: Callable[[SqliteConnection], None] | None = None
    ) -> T:
        """Run a function on the thread. It still runs if this is cancelled.

        `then` runs straight after it. Nobody waits for that one, or gets its error.
        """
        hop = self._queue(function)
        if then is not None:
            self._queue(then).answer.cancel()
        self._unanswered += 1
        hop.look_in(_LOOK_SECONDS)
        try:
            await hop.answer
        finally:
            hop.look.cancel()
            self._unanswered -= 1
        if hop.error is not None:
            raise hop.error
        return hop.result

    def _queue(self, function: Callable[[SqliteConnection], T]) -> _Hop[T]:
        hop = _Hop(function)
        self._running = hop.running
        self._hops.put(hop)
        return hop

    async def stop(self, last: Callable[[SqliteConnection], None] = lambda db: None) -> None:
        """Run one last function, even if this is cancelled, and close the connection."""
        self._queue(last)
        self._hops.put(None)
        try:
            await asyncio.wait([self._serving])
        finally:
            await self._db.close()
