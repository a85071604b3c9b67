"""Making a backup, and putting one in a store's place. Each new file appears whole or not at all."""

import asyncio
import itertools
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from perdure import system
from perdure.storage.errors import StoreError
from perdure.storage.holds import hold
from perdure.storage.records import Doubt
from perdure.storage.sqlite import file, witness
from perdure.storage.sqlite.handles import Handle
from perdure.storage.sqlite.lock import WriterLock
from perdure.storage.sqlite.store import SqliteStorage


@contextmanager
def draft_for(target: Path) -> Iterator[Path]:
    """An empty private file, on the same disk."""
    with tempfile.TemporaryDirectory(prefix=".perdure-backup-", dir=target.parent) as folder:
        draft = Path(folder, "backup.db")
        draft.touch(0o600)
        yield draft


async def seal(draft: Path, doubt: Doubt) -> int:
    """Turn a plain copy of a store into a backup, and return the number of tasks that it holds."""
    _set(draft, open=0, backup=0)
    copy = await SqliteStorage.open(draft)
    try:
        held = await hold(copy)
    finally:
        await copy.close()
    # With no log, it can be read in a read-only folder, and any log beside it is known to be another's.
    _set(draft, writer=0, backup=1, doubt=max(doubt, copy.doubt))
    system.sync(draft)
    return held


def _set(draft: Path, **counters: int) -> None:
    with closing(sqlite3.connect(draft)) as db, db:
        db.execute("PRAGMA journal_mode = DELETE")
        db.executemany("INSERT OR REPLACE INTO counters VALUES (?, ?)", counters.items())


def publish(draft: Path, target: Path) -> None:
    system.replace(draft, target)
    system.sync(target.parent)


async def restore(backup: Path, store: Path) -> tuple[int, Path | None]:
    """Put a backup in a store's place. Returns how many tasks are held, and where any earlier store now is."""
    if not backup.exists() or not backup.stat().st_size:
        raise StoreError(f"There is no backup at {backup}. Check the path.")
    # With a lock file it was a store, however damaged it is now.
    for path in (backup, store) if store.exists() and not file.beside(store, ".lock").exists() else (backup,):
        try:
            file.inspect(path)
        except (sqlite3.Error, OSError) as error:
            raise file.translate(str(path), error) from None
    try:
        store.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        unlock = await WriterLock(store).acquire(0.5)
        try:
            with draft_for(store) as draft:
                await asyncio.to_thread(_copy, backup, draft, backup == store)
                held = await seal(draft, Doubt.RESTORED)
                return held, await asyncio.to_thread(_swap, draft, store)
        finally:
            unlock()
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"Can't restore {backup} to {store}: {error}.") from None


def _copy(backup: Path, draft: Path, is_in_place: bool) -> None:
    """`is_in_place` is for a backup that was put there by hand, beside the earlier store's log."""
    with closing(Handle(backup)) as handle:
        address = file.reader_address(backup)
        try:
            witness.refuse_foreign_log(handle)
        except StoreError:
            if not is_in_place:
                raise
            address = f"{backup.as_uri()}?immutable=1"
        with closing(sqlite3.connect(address, uri=True)) as db:
            if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise StoreError(f"{backup} is damaged ({verdict}), so nothing was changed. Use another backup.")
            db.execute("VACUUM INTO ?", (str(draft),))


def _swap(draft: Path, store: Path) -> Path | None:
    """Swap the files. A crash leaves the old store whole, or the backup, refused while the old log is beside it."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (file.beside(store, f".before-{stamp}{f'-{n}' if n else ''}") for n in itertools.count())
    kept = next(name for name in names if not name.exists() and not file.beside(name, "-wal").exists())
    if had_store := store.exists():
        # Not renamed: an application that found no store would start an empty one.
        shutil.copy(store, kept)
        system.sync(kept)
        # The witness also stays, since the backup's first writer counts on from it.
        with suppress(FileNotFoundError):
            shutil.copy(file.beside(store, ".witness"), file.beside(kept, ".witness"))
    publish(draft, store)
    file.beside(store, "-shm").unlink(missing_ok=True)
    for suffix in ("-journal", "-wal"):
        with suppress(FileNotFoundError):
            file.beside(store, suffix).rename(file.beside(kept, suffix))
    system.sync(store.parent)
    return kept if had_store else None
