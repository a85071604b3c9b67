"""A store in SQLite: one connection, with a thread for whatever may wait."""

from __future__ import annotations

import logging
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from perdure.storage import files, holds
from perdure.storage.base import Storage
from perdure.storage.errors import StoreBusy, StoreError
from perdure.storage.records import Batch, Doubt, Task
from perdure.storage.sqlite import file, witness
from perdure.storage.sqlite.guard import Guard
from perdure.storage.sqlite.handles import INDEX_IN_USE, STORE_IN_USE, Handle
from perdure.storage.sqlite.lock import WriterLock
from perdure.storage.sqlite.thread import SqliteConnection, SqliteThread
from perdure.storage.sqlite.upkeep import SqliteUpkeep

T = TypeVar("T")

log = logging.getLogger("perdure")

MEMORY = ":memory:"
# A batch up to this weight takes less time to write than to hand to the thread. A row weighs its bytes and a page.
_LIGHT_WEIGHT = 2**17
_ROW_WEIGHT = 4096
_COUNT_SYNC = (
    "INSERT INTO counters VALUES ('syncs', 1)"
    " ON CONFLICT (name) DO UPDATE SET value = value + 1 WHERE value = coalesce(?, value)"
)


class SqliteStorage(Storage):
    def __init__(self, name: str, path: Path | None) -> None:
        self.name = name
        # The file's real path, or None in memory.
        self.path = path
        self._db: SqliteThread | None = None
        self._lock: WriterLock | None = None
        self._unlock: Callable[[], None] | None = None
        self._handles: list[Handle] = []
        self._guard: Guard | None = None
        # In a reader of a store whose work the next writer will hold.
        self._foresees_hold = False
        self.upkeep = SqliteUpkeep(self)

    @classmethod
    async def open(
        cls, store: str | os.PathLike[str], *, read_only: bool = False, lock_timeout: float = 1.5
    ) -> SqliteStorage:
        name = os.fspath(store)
        storage = cls(name, None if name == MEMORY else Path(name).expanduser().resolve())
        try:
            await storage._connect(read_only, lock_timeout)
        except BaseException as error:
            await storage.close()
            if isinstance(error, sqlite3.Error | OSError):
                raise file.translate(name, error) from error
            raise
        return storage

    async def _connect(self, read_only: bool, lock_timeout: float) -> None:
        path = self.path
        if path is None:
            self._db = await SqliteThread.start(MEMORY)
            prepare = file.prepare_reader if read_only else file.prepare_writer
            await self.call(lambda db: prepare(db, self.name))
            return
        if path.exists():
            file.inspect(path)
        elif read_only:
            raise StoreError(f"There is no store at {self.name}. Check the path, or start one with `perdure run`.")
        if not read_only:
            file.create(path)
            self._lock = WriterLock(path)
            self._unlock = await self._lock.acquire(lock_timeout)
        self._handles.append(Handle(path))
        witness.refuse_foreign_log(self._handles[0])
        self._db = await SqliteThread.start(file.reader_address(path) if read_only else path.as_uri())
        marks, found = await self.call(lambda db: self._examine(db, path, read_only))
        self.doubt = max(found, Doubt(marks.doubt))
        if (lock := self._lock) is None:
            self._foresees_hold = bool(found)
            return
        if found or marks.backup:
            # Ahead of the file that was here before, so that this one's commits are missed if that is put back.
            last = witness.Witness.read(path)
            syncs = 1 + max(marks.syncs, last.syncs if last else 0)
            # Stored before the takeover, which replaces the evidence.
            await holds.hold(self, **await holds.unused_ids(self), doubt=self.doubt, backup=0, syncs=syncs)
        if self.doubt:
            log.warning("%s: %s", self.name, holds.WARNINGS[self.doubt])
        # The mark waits for the disk while the rest of the opening goes on. Every read and write comes after it.
        await self._db.call(lambda db: self._take_over(db, lock), then=self._mark_file)

    def _examine(self, db: sqlite3.Connection, path: Path, read_only: bool) -> tuple[witness.Marks, Doubt]:
        file.version_of(db, self.name)
        # Before a migration, which would start a log where one is missing.
        found = witness.examine(db, path)
        (file.prepare_reader if read_only else file.prepare_writer)(db, self.name)
        if read_only:
            # A backup has no side files.
            with suppress(FileNotFoundError):
                self._pin(path)
        return found

    def _pin(self, path: Path) -> None:
        for suffix in ("-wal", "-shm"):
            self._handles.append(Handle(file.beside(path, suffix)))
        store, _, index = self._handles
        store.pin(STORE_IN_USE)
        index.pin(INDEX_IN_USE)

    def _take_over(self, db: SqliteConnection, lock: WriterLock) -> None:
        db.be_patient(True)
        # A read, so that SQLite has made its side files.
        db.execute("PRAGMA user_version").fetchall()
        self._pin(self._handles[0].path)
        self._guard = Guard(db, lock, self._handles)

    def _mark_file(self, db: SqliteConnection) -> None:
        if self._guard:
            self._guard.mark_file(db)

    async def call(self, function: Callable[[Any], T], *, patient: bool = True) -> T:
        """Run a function of the sqlite3 connection on its thread. If `patient`, it waits for another program's lock."""
        if self._db is None:
            raise StoreError(f"The store {self.name} is closed.")

        def run(db: SqliteConnection) -> T:
            db.be_patient(patient)
            return function(db)

        try:
            return await self._db.call(run)
        except sqlite3.Error as error:
            raise file.translate(self.name, error) from error

    async def fetch(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return await self.call(lambda db: list(db.execute(sql, parameters).fetchall()))

    async def write(self, batch: Batch) -> None:
        write = partial(write_batch, batch=batch, guard=self._guard)
        try:
            if not (_is_light(batch) and self._write_in_place(write)):
                await self.call(write, patient=False)
        except StoreBusy:
            await self.call(write)
        if batch.entries:
            self.upkeep.entries_stored(batch.entries)

    def _write_in_place(self, write: Callable[[SqliteConnection], None]) -> bool:
        if self._db is None or (self._guard and self._guard.next_commit_may_sync()):
            return False
        try:
            return self._db.run_in_place(write)
        except sqlite3.Error as error:
            raise file.translate(self.name, error) from error

    async def write_with(self, function: Callable[[sqlite3.Connection], None]) -> None:
        """Run a function of the connection as one synced commit, behind the same fence as a batch."""
        await self.call(lambda db: write_batch(db, Batch(sync=True), self._guard, function))

    async def live_tasks(self) -> list[Task]:
        tasks = await super().live_tasks()
        return [holds.held(task) for task in tasks] if self._foresees_hold else tasks

    def is_in_place(self) -> bool:
        """Whether the store's name still leads to the file that was opened."""
        return all(handle.is_in_place() for handle in self._handles[:1])

    def keep_locked(self) -> Callable[[], None]:
        return self._lock.shares.take() if self._lock else super().keep_locked()

    async def close(self) -> None:
        try:
            await self.upkeep.finish()
        finally:
            await self._disconnect()

    async def _disconnect(self) -> None:
        db, self._db = self._db, None
        unlock, self._unlock = self._unlock, None
        try:
            if db is not None:
                await db.stop(self._leave)
        finally:
            for handle in self._handles:
                handle.close()
            if unlock is not None:
                unlock()

    def _leave(self, db: SqliteConnection) -> None:
        """The last connection to close moves the log into the file and deletes it, unless the file is pinned."""
        if self._handles and (self._guard is None or self._guard.leave(db)):
            self._handles[0].unpin()


def _is_light(batch: Batch) -> bool:
    """Whether a batch is known to be quick. A deletion may be of any size."""
    if batch.sync or batch.retired:
        return False
    weight = _ROW_WEIGHT * len(batch.conversations)
    for entry in batch.entries:
        weight += _ROW_WEIGHT + len(entry.body)
    for task in batch.tasks.values():
        weight += _ROW_WEIGHT + len(task.body)
    for documents in batch.documents.values():
        for body in documents.values():
            weight += _LIGHT_WEIGHT if body is None else _ROW_WEIGHT + len(body)
    return weight < _LIGHT_WEIGHT


def write_batch(
    db: SqliteConnection,
    batch: Batch,
    guard: Guard | None = None,
    also: Callable[[sqlite3.Connection], None] | None = None,
) -> None:
    if guard and guard.must_mark_file:
        # That failed at the opening, where nobody waited to hear of it.
        guard.mark_file(db)
    cursor = db.cursor()
    if batch.sync != db.syncing:
        cursor.execute("PRAGMA synchronous = FULL" if batch.sync else "PRAGMA synchronous = NORMAL")
        db.syncing = batch.sync
    cursor.execute("BEGIN")
    try:
        if batch.sync:
            # This is the fence. Besides, SQLite syncs only a transaction that changed something.
            cursor.execute(_COUNT_SYNC, (guard and guard.syncs,))
            if guard and not cursor.rowcount:
                raise guard.replaced()
        _apply(cursor, files.packed(batch))
        if also:
            also(db)
        if guard:
            guard.before_commit(db, batch.sync)
        cursor.execute("COMMIT")
    except BaseException as error:
        # The error keeps the cursor, whose statement would keep the connection from really closing.
        cursor.close()
        db.rollback()
        if guard:
            guard.after_failure(db, error)
        if getattr(error, "sqlite_errorname", "") == "SQLITE_IOERR_SHMSIZE":
            # The refused commit is whole in the log, where recovery would find it. This writes over its start.
            with suppress(sqlite3.Error):
                db.execute(f"PRAGMA application_id = {file.APPLICATION_ID}")
        raise
    if guard and batch.sync:
        guard.after_sync()


def _apply(cursor: sqlite3.Cursor, batch: Batch) -> None:
    """One row a statement. Many would be faster, but SQLite journals those in the system's temporary folder.

    Python binds plain tuples, numbers, text and `bytearray` directly, and looks long for an adapter for anything else.
    """
    if batch.counters:
        cursor.executemany("INSERT OR REPLACE INTO counters VALUES (?, ?)", batch.counters.items())
    if batch.conversations:
        cursor.executemany(
            "INSERT INTO conversations VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET body = excluded.body",
            batch.conversations.items(),
        )
    if batch.entries:
        cursor.executemany(
            "INSERT INTO entries VALUES (?, ?, ?, substr(?, 2), ?, ?)",
            [(seq, where, kind, task, time, bytearray(body)) for seq, where, kind, task, time, body in batch.entries],
        )
    if batch.tasks:
        cursor.executemany(
            "INSERT INTO tasks VALUES (?, ?, ?, nullif(?, 0), nullif(?, ''), ?, ?)"
            " ON CONFLICT (id) DO UPDATE SET status = excluded.status, body = excluded.body",
            [
                (id, where, kind, owner or 0, key or "", status, bytearray(body))
                for id, where, kind, owner, key, status, body in batch.tasks.values()
            ],
        )
    if batch.retired:
        cursor.executemany("DELETE FROM documents WHERE scope = ?", [(scope,) for scope in batch.retired])
    if batch.documents:
        rows = [(scope, name, body) for scope, named in batch.documents.items() for name, body in named.items()]
        cursor.executemany(
            "INSERT INTO documents VALUES (?, ?, ?) ON CONFLICT (scope, name) DO UPDATE SET body = excluded.body",
            [row for row in rows if row[2] is not None],
        )
        if deleted := [row[:2] for row in rows if row[2] is None]:
            cursor.executemany("DELETE FROM documents WHERE scope = ? AND name = ?", deleted)
