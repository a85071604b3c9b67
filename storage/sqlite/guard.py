"""What a writer checks around its commits: that the store is still its own, and still where the next one will look."""

import os
import secrets
import sqlite3
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from perdure.storage.errors import StoreError, StoreLocked
from perdure.storage.sqlite import handles
from perdure.storage.sqlite.file import APPLICATION_ID, CHECKPOINT_PAGES, beside, is_store
from perdure.storage.sqlite.handles import Handle
from perdure.storage.sqlite.lock import WriterLock
from perdure.storage.sqlite.thread import SqliteConnection
from perdure.storage.sqlite.witness import LOG_HEADER_BYTES, Marks, Witness, log_number

_LOG_MAGIC = b"\x37\x7f\x06"
# Where a log's header has the size of a page, and what each page has before it.
_LOG_PAGE_SIZE = 8, 4
_PAGE_HEADER_BYTES = 24
# In the log's index: how many pages the log has, and how many of those a checkpoint has copied.
_PAGE_COUNTS = struct.Struct("=16xI76xI")
# More than any light commit writes.
_SPARE_PAGES = 250


class Guard:
    """A writer's checks on its store, made wherever the commits are.

    The count of syncs is the fence: a new writer begins by raising it, and an earlier one then finds it wrong.
    Every acknowledgement and every effect waits for a synced commit, so only those look at the files.
    """

    def __init__(self, db: SqliteConnection, lock: WriterLock, files: Sequence[Handle]) -> None:
        """Take a store over. `files` are its own, its -wal and its -shm."""
        self._lock, self._files = lock, files
        self._file, self._log, self._index = files
        self._path = self._file.path
        self._folder = str(self._path.parent)
        self._witness = beside(self._path, ".witness")
        self._checked_names = 0, 0
        # The witness's counts, and the header that the log had when the rest of the witness was written.
        self._counts: memoryview | None = None
        self._header = b""
        # The file that those counts are in.
        self._mapped: handles.Identity | None = None
        if self._log.read(0, 1) and (witness := Witness.read(self._path)) and witness.writer:
            # This log goes on under a new mark, which a power cut mustn't make look foreign.
            Witness(witness.store, witness.syncs).write(self._path, sync=True)
        # The checkpoint syncs this commit. If it can't, the witness waits for the next sync.
        with self._unsynced(db):
            found = Marks.read(db)
            self._store, self._writer, self.syncs = found.store or _random(), _random(), found.syncs + 1
            mine = {"store": self._store, "writer": self._writer, "open": 1, "syncs": self.syncs}
            db.executemany("INSERT OR REPLACE INTO counters VALUES (?, ?)", mine.items())
        self.must_mark_file, self._is_marked = True, False
        self._last_change = 0, 0
        self._in_file: Marks | None = None

    def mark_file(self, db: SqliteConnection) -> None:
        """Copy the takeover into the file, which may be all that a crash leaves. Another's long read prevents it."""
        ((busy, frames, copied),) = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._is_marked = not busy and frames == copied
        self._last_change = self._file.last_change()
        self._in_file = Marks(self._store, self._writer, 1, self.syncs) if self._is_marked else None
        if self._is_marked:
            self._testify()
            # Left to the next commit, starting the log over would cost a sync.
            with suppress(sqlite3.OperationalError), self._unsynced(db):
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            # The witness holds for the log's next numbers too.
            self._header = self._log_header()
        self.must_mark_file = False

    @contextmanager
    def _unsynced(self, db: SqliteConnection) -> Iterator[None]:
        """A transaction that doesn't wait for the disk, even to start the log over if that has at most one page.

        SQLite syncs there so that a power cut can't bring back only some of the log's old pages. One page has no parts.
        """
        db.syncing = False
        try:
            with db:
                db.executescript("PRAGMA synchronous = OFF; BEGIN IMMEDIATE")
                page = _PAGE_HEADER_BYTES + int.from_bytes(self._log.read(*_LOG_PAGE_SIZE))
                if self._log.read(LOG_HEADER_BYTES + page, 1):
                    db.rollback()
                    db.executescript("PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE")
                yield
        finally:
            db.execute("PRAGMA synchronous = NORMAL")

    def next_commit_may_sync(self) -> bool:
        """Whether it may sync unasked: to mark the file, or as SQLite checkpoints the log or starts it afresh."""
        header = self._index.read(0, _PAGE_COUNTS.size)
        pages, copied = _PAGE_COUNTS.unpack(header) if len(header) == _PAGE_COUNTS.size else (0, 0)
        return self.must_mark_file or not copied < pages < CHECKPOINT_PAGES - _SPARE_PAGES

    def before_commit(self, db: sqlite3.Connection, sync: bool) -> None:
        """Check the files, in a transaction that has written, so that no other writer can take over meanwhile."""
        if (sync or not handles.HAS_OWN_LOCKS) and (names := _last_naming(self._folder)) != self._checked_names:
            self._check_places()
            if not self._lock.is_in_place():
                # Without that file, another writer may have got in.
                self._check_fence(db, self.syncs + sync)
                self._lock.renew()
            if not self._mapped or handles.identity_of(self._witness) != self._mapped:
                self._counts = None
            if names is not None and self._lock.is_in_place():
                self._checked_names = names
        if sync:
            self._check_contents()

    def after_sync(self) -> None:
        self.syncs += 1
        self._testify()

    def after_failure(self, db: SqliteConnection, error: BaseException) -> None:
        """Raise the accident behind a commit that was rolled back, if there was one."""
        if self._misplaced():
            # At once: whoever reads the error may kill the process, and the log is no longer beside the file.
            self.leave(db)
            self._check_places()
        if isinstance(error, sqlite3.Error):
            with suppress(sqlite3.Error):
                self._check_fence(db, self.syncs)
            self._check_contents()

    def replaced(self) -> StoreLocked:
        return StoreLocked(
            f"Another process has taken over {self._path}, so this one stores and starts nothing more. "
            f"Was {self._path.name}.lock removed? It never needs to be."
        )

    def leave(self, db: SqliteConnection) -> bool:
        """Mark the store as closed, and make its file whole by itself. False if the log must stay out of the file."""
        try:
            self._check_contents()
            db.syncing = False
            # On a full disk it stays marked as open, as after a crash.
            with suppress(sqlite3.OperationalError), db:
                db.executescript("PRAGMA busy_timeout = 100; PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE")
                self._check_fence(db, self.syncs)
                db.execute("UPDATE counters SET value = 0 WHERE name = 'open'")
            self._log_header()
            # The descriptors reach a file that was renamed and a log that was deleted, so this saves all of both.
            db.execute(f"PRAGMA wal_checkpoint({'TRUNCATE' if self._misplaced() else 'PASSIVE'})").fetchall()
        except (StoreError, sqlite3.Error, OSError):
            return False
        finally:
            self._counts = None
        return True

    def _testify(self) -> None:
        if self._counts is not None and self._log.read(0, LOG_HEADER_BYTES) == self._header:
            self._counts[0] = self._counts[1] = self.syncs
            return
        self._counts, self._header = None, self._log_header()
        link = (self._writer, log_number(self._header)) if self._is_marked else ()
        # A witness that lags notices less, which is no reason to fail a commit that is stored.
        with suppress(OSError, ValueError):
            self._counts = Witness(self._store, self.syncs, *link).write(self._path)
            self._mapped = handles.identity_of(self._witness)

    def _check_fence(self, db: sqlite3.Connection, syncs: int) -> None:
        if Marks.read(db).syncs != syncs:
            raise self.replaced()

    def _misplaced(self) -> Handle | None:
        return next((file for file in self._files if not file.is_in_place()), None)

    def _check_places(self) -> None:
        if file := self._misplaced():
            raise StoreError(
                f"{file.path} was renamed, replaced or deleted while the store was open, so nothing more is stored. "
                "The earlier commits are in the store's own file, if that still exists."
            )

    def _check_contents(self) -> None:
        """Only checkpoints change the file, and they leave this writer's mark and never lower the count."""
        change = self._file.last_change()
        if change == self._last_change:
            return
        before, now = self._in_file, Marks.in_file(self._path) if self._file.is_in_place() else None
        if not is_store(self._file) or (before and now and (now.writer != before.writer or now.syncs < before.syncs)):
            raise StoreError(
                f"{self._path} was overwritten while the store was open, so nothing more is stored. "
                "To go back to a backup, stop the application and use `perdure restore BACKUP`."
            )
        if now is not None:
            self._last_change, self._in_file = change, now if now.writer == self._writer else None

    def _log_header(self) -> bytes:
        header = self._log.read(0, LOG_HEADER_BYTES)
        if header and not header.startswith(_LOG_MAGIC):
            raise StoreError(
                f"{self._path}-wal was emptied or overwritten while the store was open, so nothing more is stored. "
                "Run `perdure check`."
            )
        return header


def _random() -> int:
    return 1 + secrets.randbits(62)


def _last_naming(folder: str) -> tuple[int, int] | None:
    """A value that changes when a file of a folder is created, renamed or deleted. It spares a look at each file.

    None if the last change is so recent that the next could get the same time. On Windows it never
    changes, and need not: there a file that SQLite or the lock has open can't be renamed or deleted.
    """
    try:
        status = os.stat(folder)
    except OSError:
        return None
    tick_seconds = 0.05 if status.st_ctime_ns % 10**9 else 3
    return (status.st_ino, status.st_ctime_ns) if time.time() - status.st_ctime > tick_seconds else None
