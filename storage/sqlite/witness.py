"""Telling whether a store's files are still the ones that its last writer left, and are whole.

SQLite takes a log that is missing or damaged for one that ends there, and applies any log that has the right name.
So the writer leaves evidence in two places. The store's own file says that it is open, and by whom. And after each
sync, `STORE.witness` says how many there have been. That file needs no sync of its own: it can lag, but never lead.
"""

from __future__ import annotations

import mmap
import os
import sqlite3
import struct
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from perdure import system
from perdure.storage.errors import StoreError
from perdure.storage.records import Doubt
from perdure.storage.sqlite.file import beside
from perdure.storage.sqlite.handles import Handle

# The byte of a database's header that is 1 until it first uses a log.
_JOURNAL_MODE = 18
LOG_HEADER_BYTES = 32
# A log gets a random number when it is created, which rises by one each time that it starts over.
_LOG_NUMBER = slice(16, 20)
_LOG_RESTARTS = 2**16
_RECORD = struct.Struct("6Q")
_CHECK = int.from_bytes(b"Perdure.")


class Marks(NamedTuple):
    """The counters in which a store keeps its side of the evidence."""

    # Random, and the same in all copies of a store.
    store: int = 0
    # Random, for each writer.
    writer: int = 0
    open: int = 0
    syncs: int = 0
    # Set in a backup until a writer first opens it.
    backup: int = 0
    doubt: int = 0

    @classmethod
    def read(cls, db: sqlite3.Connection) -> Marks:
        if not db.execute("PRAGMA user_version").fetchall()[0][0]:
            return cls()
        counters = dict(db.execute(f"SELECT name, value FROM counters WHERE name IN {cls._fields}").fetchall())
        return cls(*(counters.get(name, 0) for name in cls._fields))

    @classmethod
    def in_file(cls, path: Path) -> Marks | None:
        """As the file has them without its log. None if it can't be read so, as in the middle of a checkpoint."""
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
            db.execute("PRAGMA writable_schema = ON")
            # A power cut can tear a page, which may then read as other rows, with no error.
            if db.execute("PRAGMA integrity_check(counters)").fetchall() == [("ok",)]:
                return cls.read(db)
        return None


class Witness(NamedTuple):
    """What `STORE.witness` says of a store."""

    store: int
    syncs: int
    # The log with this number continues the file that has this writer's mark. Both are 0 if that isn't sure.
    writer: int = 0
    log: int = 0

    @classmethod
    def read(cls, store: Path) -> Witness | None:
        with suppress(OSError, struct.error):
            syncs, again, id, writer, log, check = _RECORD.unpack_from(beside(store, ".witness").read_bytes())
            # The count is there twice, since a read may catch one of them half written.
            return cls(id, min(syncs, again), writer, log) if check == id ^ writer ^ log ^ _CHECK else None
        return None

    def write(self, store: Path, *, sync: bool = False) -> memoryview:
        """Returns the file's two counts, mapped, so that raising them takes no call to the system."""
        check = self.store ^ self.writer ^ self.log ^ _CHECK
        with open(beside(store, ".witness"), "r+b", buffering=0, opener=_creating) as file:
            # Over the last one, so that a crash leaves one or the other.
            file.write(_RECORD.pack(self.syncs, self.syncs, self.store, self.writer, self.log, check))
            if sync:
                system.sync_descriptor(file.fileno())
            return memoryview(mmap.mmap(file.fileno(), 16)).cast("Q")


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def log_number(header: bytes) -> int:
    return int.from_bytes(header[_LOG_NUMBER])


def log_header(store: Path) -> bytes:
    """Empty if the store has no log, or an empty one."""
    with suppress(FileNotFoundError), beside(store, "-wal").open("rb") as log:
        return log.read(LOG_HEADER_BYTES)
    return b""


def refuse_foreign_log(file: Handle) -> None:
    """Refuse a log that is another file's. Call this before SQLite opens the store, and applies it."""
    path = file.path
    if not log_header(path):
        return
    witness, header = Witness.read(path), log_header(path)
    # SQLite drops the log of an empty file: that is someone starting afresh.
    if not header or not (mode := file.read(_JOURNAL_MODE, 1)):
        return
    is_foreign = mode == b"\1"
    if witness and witness.writer and (log_number(header) - witness.log) % 2**32 < _LOG_RESTARTS:
        marks = Marks.in_file(path)
        # A new writer takes back what the witness says before it leaves its own mark.
        is_foreign |= marks is not None and marks.writer != witness.writer and Witness.read(path) == witness
    if is_foreign:
        raise StoreError(
            f"{path}-wal belongs to the file that was at {path} before, and would corrupt the one that is there now. "
            "Both were left untouched. Put the earlier file back, or use `perdure restore BACKUP`."
        )


def examine(db: sqlite3.Connection, path: Path) -> tuple[Marks, Doubt]:
    """A store's marks, and any doubt about it that they don't record yet. A writer may be at work meanwhile."""
    witness = Witness.read(path)
    marks = Marks.read(db)
    if witness and witness.store == marks.store:
        # A backup has no witness of its own, and making it adds to its count.
        is_behind = witness.syncs > marks.syncs or bool(marks.backup)
    elif witness and not marks.store:
        # No writer that leaves a witness has had this file. Unless it is new, it is from before an upgrade.
        is_behind = _has_rows(db)
    else:
        # Its writer never closed it, and all that could vouch for it is gone.
        is_behind = bool(marks.open) and not log_header(path) and Witness.read(path) == witness
    return marks, Doubt.NONE if not is_behind else Doubt.RESTORED if marks.backup else Doubt.LOST_COMMITS


def _has_rows(db: sqlite3.Connection) -> bool:
    has_tables = db.execute("PRAGMA user_version").fetchall()[0][0]
    sql = "SELECT 1 FROM conversations UNION ALL SELECT 1 FROM tasks LIMIT 1"
    return bool(has_tables and db.execute(sql).fetchall())
