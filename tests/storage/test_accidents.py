"""What people and programs do to a store's files, beside a real writer or after it was really killed."""

import asyncio
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from releases import format_1, format_2

from perdure import App, Harness, InvalidValue, StoreError, StoreFull, StoreLocked, connect, system, task
from perdure.control.links import reader
from perdure.control.runtimes import brief_writer
from perdure.storage.records import Batch
from perdure.storage.sqlite import copies, guard, handles
from perdure.storage.sqlite.thread import SqliteConnection
from perdure.storage.sqlite.witness import Marks
from storage import payer
from support import ask, needs

on_linux = pytest.mark.skipif(not handles.HAS_OWN_LOCKS, reason="needs locks that belong to a descriptor")


class Writer(subprocess.Popen):
    def tell(self, line):
        print(line, file=self.stdin, flush=True)
        return self.hear()

    def hear(self):
        return self.stdout.readline().strip()

    def pay(self, *names):
        assert [self.tell(f"pay {name}") for name in names] == ["paid"] * len(names)

    def crash(self):
        self.kill()
        self.wait()

    def finish(self):
        self.stdin.close()
        assert self.wait(60) == 0


class Site:
    def __init__(self, folder, stack):
        self.store, self.ledger, self._stack = folder / "data" / "s.db", folder / "ledger", stack
        self.backup = folder / "backup.db"
        self.control = connect(self.store)

    def side(self, suffix):
        return Path(f"{self.store}{suffix}")

    def start(self, *options):
        command = [sys.executable, payer.__file__, self.store, self.ledger, *options]
        writer = self._stack.enter_context(Writer(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        self._stack.callback(writer.kill)
        assert writer.hear() == "open"
        return writer

    def open(self, store=None):
        return Harness.open(store or self.store, payer.agent(self.ledger))

    async def pay(self, *names, store=None):
        async with self.open(store) as harness:
            return [(await payer.pay(harness, name)).status for name in names]

    @property
    def paid(self):
        return self.ledger.read_text().split()

    async def assert_sound(self, *names, store=None):
        """The store raises no alarm, knows these payments, and makes a new one."""
        before = self.paid
        assert await connect(store or self.store).check() == []
        assert set(await self.pay(*names, "new", store=store)) == {"done"}
        assert self.paid == [*before, "new"]

    async def assert_behind(self, *names, store=None):
        """The store is known to have lost commits, before and after a writer opens it, and pays nobody."""
        before = self.paid
        for _ in range(2):
            assert "Commits are missing" in (await connect(store or self.store).check())[0]
            assert (await self.pay(*names, store=store))[-1] == "waiting"
        assert self.paid == before


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        yield Site(tmp_path, stack)


def look_from_outside(store):
    program = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); db.execute('PRAGMA user_version'); db.close()"
    subprocess.run([sys.executable, "-c", program, store], check=True)


def perdure(*words):
    return subprocess.run([sys.executable, "-m", "perdure.cli", *words], capture_output=True, text=True, timeout=60)


# Locks


@on_linux
async def test_writer_that_copies_its_own_folder_loses_nothing_to_the_next_reader(site):
    writer = site.start()
    writer.pay("a")
    assert writer.tell("copy") == "ok"
    # A reader that takes itself for the first empties this file, under a writer that has it mapped.
    with site.side("-shm").open("ab") as index:
        index.write(b"kept")
    look_from_outside(site.store)
    assert site.side("-shm").read_bytes().endswith(b"kept")
    writer.pay("b")
    writer.crash()
    await site.assert_sound("a", "b")


@on_linux
async def test_removed_lock_file_admits_no_second_writer_and_comes_back(site):
    writer = site.start()
    site.side(".lock").unlink()
    with pytest.raises(StoreLocked, match="another process"):
        await site.pay("a")
    assert (await site.control.writer()).state == "running"
    writer.pay("a")
    assert (await site.control.writer()).name == f"process {writer.pid}"


@pytest.mark.parametrize(
    "next_commit", ["synced", "unsynced", "unsynced, and at odds", "synced, with its lock file back"]
)
async def test_replaced_writer_commits_nothing_and_starts_no_effect(site, next_commit):
    first = site.start("lock-file-only")
    if "unsynced" in next_commit:
        assert first.tell("pay slow") == "paused"
    else:
        first.pay("a")
    site.side(".lock").rename(site.side(".aside"))
    async with Harness.open(site.store, payer.agent(site.ledger), resume="at odds" in next_commit) as second:
        if "at odds" in next_commit:
            await payer.pay(second, "b")
    if "back" in next_commit:
        site.side(".aside").rename(site.side(".lock"))
    stored, paid = await site.control.entries("main"), site.paid
    assert first.tell("pay c").startswith("StoreLocked: Another process has taken over")
    first.finish()
    assert (await site.control.entries("main"), site.paid) == (stored, paid)
    await site.assert_sound()


async def test_readers_in_the_writers_process_leak_no_descriptors(site):
    async with site.open():
        await site.control.list()
        before = len(os.listdir("/dev/fd"))
        for _ in range(5):
            await site.control.list()
        assert len(os.listdir("/dev/fd")) == before
    assert not any(handle.path == site.store for each, _ in handles._files.values() for handle in each)


async def test_result_of_a_finished_tool_outlasts_an_outside_write_lock(site):
    command = [sys.executable, payer.__file__, site.store, site.ledger]
    with Writer(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as writer:
        assert (writer.hear(), writer.tell("pragma busy_timeout=1")) == ("open", "ok")
        with closing(sqlite3.connect(site.store, isolation_level=None)) as outsider:
            outsider.execute("BEGIN IMMEDIATE")
            assert writer.tell("pay refused").startswith("StoreBusy: Another program has locked")
            outsider.execute("ROLLBACK")
            assert writer.tell("pay slow") == "paused"
            outsider.execute("BEGIN IMMEDIATE")
            assert "Retrying for 30 seconds" in writer.tell("go on")
        assert writer.hear() == "paid"
    assert site.paid == ["slow"]


# While the store is open


@pytest.mark.parametrize("moved", ["file", "folder", "-wal", "-shm"])
async def test_store_that_is_moved_or_loses_a_side_file_stops_and_keeps_what_it_acknowledged(site, tmp_path, moved):
    writer, now_at = site.start(), site.store
    writer.pay("a")
    if moved == "file":
        now_at = site.store.rename(tmp_path / "moved.db")
    elif moved == "folder":
        now_at = site.store.parent.rename(tmp_path / "moved") / "s.db"
    else:
        site.side(moved).unlink()
    assert "was renamed, replaced or deleted" in writer.tell("pay b")
    writer.crash()
    assert site.paid == ["a"]
    await site.assert_sound("a", store=now_at)


async def test_store_that_is_renamed_and_then_closed_has_all_its_commits(site, tmp_path):
    writer = site.start()
    writer.pay("a")
    moved = site.store.rename(tmp_path / "moved.db")
    writer.finish()
    await site.assert_sound("a", store=moved)


async def test_writer_that_has_found_its_folder_quiet_still_notices_what_happens_next(site, monkeypatch):
    monkeypatch.setattr(guard, "time", SimpleNamespace(time=lambda: time.time() + 60))
    async with site.open() as harness:
        await payer.pay(harness, "a")
        site.side(".witness").unlink()
        await payer.pay(harness, "b")
        assert site.side(".witness").exists()
        site.side("-wal").unlink()
        with pytest.raises(StoreError, match="-wal was renamed, replaced or deleted"):
            await payer.pay(harness, "c")


async def test_witness_that_is_replaced_by_a_copy_goes_on_counting(site):
    async with site.open() as harness:
        await payer.pay(harness, "a")
        os.replace(shutil.copy(site.side(".witness"), site.side(".aside")), site.side(".witness"))
        before = site.side(".witness").read_bytes()
        await payer.pay(harness, "b")
        assert site.side(".witness").read_bytes() != before


async def test_store_that_is_deleted_acknowledges_nothing_more(site):
    writer = site.start()
    assert writer.tell("pay slow") == "paused"
    shutil.rmtree(site.store.parent)
    assert "was renamed, replaced or deleted" in writer.tell("go on")
    writer.finish()
    assert not site.store.parent.exists()


@pytest.mark.parametrize("put", [os.replace, pytest.param(shutil.copy, marks=on_linux)])
async def test_backup_put_over_an_open_store_stops_its_writer_and_is_not_corrupted(site, put):
    writer = site.start()
    writer.pay("a")
    await site.control.backup(site.backup)
    writer.pay("b")
    whole = site.backup.read_bytes()
    put(site.backup, site.store)
    assert "while the store was open" in writer.tell("pay c")
    writer.finish()
    assert (site.store.read_bytes(), site.paid) == (whole, ["a", "b"])


@on_linux
@pytest.mark.parametrize("accident", ["log emptied", "older copy"])
async def test_store_that_is_set_back_while_open_stops_its_writer(site, accident):
    writer = site.start()
    older = site.store.read_bytes()
    writer.pay("a")
    if accident == "log emptied":
        site.side("-wal").write_bytes(b"")
    else:
        writer.tell("pragma wal_checkpoint")
        writer.pay("b")
        site.store.write_bytes(older)
    paid = site.paid
    assert writer.tell("pay c").startswith("StoreError")
    writer.finish()
    assert site.paid == paid
    if accident == "log emptied":
        await site.assert_behind("a")


# After a crash


def spoil_log(site, at):
    log = bytearray(site.side("-wal").read_bytes())
    log[int(len(log) * at)] ^= 0xFF
    site.side("-wal").write_bytes(log)


LOSSES = {
    "log deleted": lambda site: site.side("-wal").unlink(),
    "log cut short": lambda site: os.truncate(site.side("-wal"), site.side("-wal").stat().st_size // 2),
    "log's header damaged": lambda site: spoil_log(site, 0),
    "log's middle damaged": lambda site: spoil_log(site, 0.5),
    "all side files deleted": lambda site: [file.unlink() for file in site.store.parent.glob("s.db?*")],
}


@pytest.mark.parametrize("loss", LOSSES)
async def test_lost_commits_are_noticed_and_inputs_that_are_sent_again_are_held(site, loss):
    writer = site.start()
    writer.pay("a", "b", "c", "d")
    writer.crash()
    LOSSES[loss](site)
    await site.assert_behind("a", "b", "c", "d")


async def test_closed_store_is_marked_as_open_again_before_anything_is_acknowledged(site):
    await site.pay("a")
    writer = site.start()
    writer.pay("b")
    writer.crash()
    LOSSES["all side files deleted"](site)
    await site.assert_behind("a", "b")


@pytest.mark.parametrize(
    ("last_writer", "expected"),
    [
        ("closed", ["log starts", "sync -wal", "sync store", "log starts"]),
        # Its log has many pages, of which a power cut mustn't bring back only the first.
        ("crashed", ["sync -wal", "sync store", "log starts", "sync -wal"]),
    ],
)
async def test_opening_syncs_its_mark_and_starts_a_log_of_one_page_over_with_no_sync(site, last_writer, expected):
    needs(shutil.which("strace"), "strace")
    writer, trace = site.start(), site.ledger.with_name("trace")
    writer.pay("a")
    writer.finish() if last_writer == "closed" else writer.crash()
    strace = ["strace", "-f", "-y", "-o", trace, "-e", "trace=fsync,fdatasync,write,pwrite64"]
    command = [*strace, sys.executable, payer.__file__, site.store, site.ledger]
    subprocess.run(command, input=b"", stdout=subprocess.PIPE, check=True)
    opening = re.split(r'write\(1<[^>]*>, "open', trace.read_text())[0]
    seen = re.findall(r'(sync)\(\d+<[^>]*s\.db(-wal)?>|write(?:64)?\(\d+<[^>]*-wal>, "7\\177\\6', opening)
    assert [f"sync {suffix or 'store'}" if sync else "log starts" for sync, suffix in seen] == expected


async def test_work_that_lost_its_commits_is_held_until_a_person_releases_it(site):
    await site.pay("a")
    queued = await site.control.send("main", "b")
    writer = site.start()
    writer.pay("c")
    given = {found.id for found in await site.control.tasks()}
    writer.crash()
    site.side("-wal").unlink()

    checked = perdure("check", "--store", site.store)
    assert (checked.returncode, "Commits are missing" in checked.stdout) == (1, True)
    status = await site.control.status()
    assert (status.conversations[0].status, "Commits are missing" in status.warning) == ("held", True)

    @task("note")
    async def note(ctx, _: None) -> str:
        return "noted"

    async with Harness.open(site.store, App(payer.agent(site.ledger), tasks=[note])) as harness:
        spawned, other = await harness.spawn(note, None), await ask(harness, "d", "other")
        await harness.idle()
        assert (other.reason, (await harness.task(spawned.id)).status) == ("stalled", "stalled")
        assert not {spawned.id, other.run_id} & given
        await harness.abort(queued)
        assert await site.control.release() == 2
        await harness.idle()
        assert (await spawned.wait(), (await ask(harness, "e")).status) == ("noted", "done")
    assert site.paid == ["a", "b", "c", "d", "e"]
    await site.assert_sound("a")


async def test_loss_of_only_the_last_sync_is_noticed(site, monkeypatch):
    # As a folder in which nothing has changed for a while.
    monkeypatch.setattr(guard, "time", SimpleNamespace(time=lambda: time.time() + 60))
    async with site.open() as harness:
        await payer.pay(harness, "a")
        log = site.side("-wal").read_bytes()
        await harness._core.storage.write(Batch(sync=True))
        cut = shutil.copytree(site.store.parent, site.ledger.with_name("cut"), ignore=shutil.ignore_patterns("*.sock"))
    (cut / "s.db-wal").write_bytes(log)
    await site.assert_behind("b", store=cut / "s.db")


async def test_log_that_is_put_back_before_a_writer_comes_loses_nothing(site):
    writer = site.start()
    writer.pay("a")
    writer.crash()
    site.side("-wal").rename(site.side(".aside"))
    assert await site.control.check()
    site.side(".aside").replace(site.side("-wal"))
    await site.assert_sound("a")


async def test_older_copy_of_a_closed_store_in_its_place_is_noticed(site):
    await site.pay("a")
    older = site.store.read_bytes()
    await site.pay("b")
    site.store.write_bytes(older)
    await site.assert_behind("a", "b")


async def test_backup_of_a_store_that_lost_commits_says_so_too(site):
    writer = site.start()
    writer.pay("a")
    writer.crash()
    site.side("-wal").unlink()
    await site.control.backup(site.backup)
    await site.assert_behind("a", store=site.backup)


@on_linux
async def test_commit_that_is_refused_as_the_logs_index_grows_does_not_come_back_after_a_crash(tmp_path):
    store, crashed = tmp_path / "s.db", tmp_path / "crashed.db"
    # A reader keeps the log from starting over.
    async with brief_writer(store) as runtime, reader(store):
        # SQLite's descriptor of the index becomes that of a file which can't grow, as on a full disk.
        index = handles.identity_of(f"{store}-shm")
        with open(os.memfd_create("index", os.MFD_ALLOW_SEALING), "wb") as full:
            full.truncate(os.path.getsize(f"{store}-shm"))
            handles.fcntl.fcntl(full, handles.fcntl.F_ADD_SEALS, handles.fcntl.F_SEAL_GROW)
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if handles.identity_of(f"/proc/self/fd/{descriptor}") == index:
                    os.dup2(full.fileno(), descriptor)
        with pytest.raises(StoreFull):
            for number in range(100):
                batch = Batch(sync=True)
                batch.documents = {"scope": {f"{number:02}": bytes(1_000_000)}}
                await runtime.core.storage.write(batch)
        for suffix in ("", "-wal"):
            shutil.copy(f"{store}{suffix}", f"{crashed}{suffix}")
    async with reader(crashed) as recovered:
        assert len(await recovered.document_names("scope")) == number


# Backups


@pytest.mark.parametrize("put", ["backup", "backup, with no witness", "plain copy"])
async def test_file_put_beside_another_files_log_is_refused_and_restore_mends_that(site, put):
    await site.pay("a")
    if put == "plain copy":
        shutil.copy(site.store, site.backup)
    else:
        await site.control.backup(site.backup)
    writer = site.start()
    writer.pay("b")
    writer.crash()
    if "no witness" in put:
        site.side(".witness").unlink()
    shutil.copy(site.backup, site.store)
    for use in (site.pay("b"), site.control.list()):
        with pytest.raises(StoreError, match=r"s\.db-wal belongs to the file that was"):
            await use
    assert site.store.read_bytes() == site.backup.read_bytes()
    await site.control.restore(site.store if put == "backup" else site.backup)
    assert (await site.pay("a", "b"), site.paid) == (["done", "waiting"], ["a", "b"])


async def test_restore_keeps_the_old_store_holds_what_may_repeat_and_reuses_no_id(site):
    await site.pay("a")
    queued = await site.control.send("main", "b")
    await site.control.backup(site.backup)
    writer = site.start()
    writer.pay("c")
    with pytest.raises(StoreLocked, match=f"process {writer.pid}"):
        await site.control.restore(site.backup)
    writer.crash()

    seen = []
    for _ in range(2):
        seen.append(((await site.control.tasks())[-1].id, (await site.control.entries("main"))[-1].seq))
        restored = perdure("restore", site.backup, "--store", site.store)
        assert "holds 1 unfinished task" in restored.stdout
        assert await site.control.check() == []
        async with site.open() as harness:
            fresh = await site.control.wait(await site.control.send("other", "fresh"))
            again = await payer.pay(harness, "c")
            assert (fresh.status, again.reason) == ("done", "stalled")
            assert int(fresh.run_id[1:]) > int(seen[-1][0][1:])
            assert (await site.control.entries("other"))[0].seq > seen[-1][1]
            for repeat in (queued, again.run_id):
                await harness.abort(repeat)
    assert site.paid == ["a", "b", "c", "fresh", "fresh"]
    await site.control.release()
    assert await site.pay("d") == ["done"]
    await site.assert_sound("a", "c", store=min(site.store.parent.glob("s.db.before-*[0-9]")))


@pytest.mark.skipif(system.OPEN_FILES_STAY, reason="a store that is being read can't be restored")
async def test_a_waiter_and_a_follower_go_on_in_the_restored_store(site):
    queued = await site.control.send("main", "a")
    await site.control.backup(site.backup)
    waiter = asyncio.create_task(site.control.wait(queued, through_approvals=True))
    async with asyncio.timeout(10), site.control.events("main") as events:
        await site.control.restore(site.backup)
        await site.control.release()
        assert (await anext(events)).type == "snapshot"
        async with site.open():
            assert (await waiter).status == "done"


async def test_backup_put_over_a_closed_store_counts_as_restored_however_little_it_lacks(site):
    await site.pay("a")
    async with site.open():
        await site.control.backup(site.backup)
        await site.control.send("main", "b", request_id="b")
    shutil.copy(site.backup, site.store)
    assert "restored from a backup" in ((await site.control.status()).warning or "")


@pytest.mark.parametrize("how", ["restore", "backup put by hand", "plain copy put by hand"])
async def test_store_that_is_put_back_after_an_older_one_has_worked_in_its_place_is_noticed(site, how):
    await site.pay("a")
    if "plain" in how:
        shutil.copy(site.store, site.backup)
    else:
        await site.control.backup(site.backup)
    await site.pay(*"bcdefgh")
    await site.control.send("main", "queued")
    if how == "restore":
        _, kept = await site.control.restore(site.backup)
    else:
        kept = site.store.rename(site.side(".aside"))
        shutil.copy(site.backup, site.store)
    await site.control.release()
    await site.pay("late")
    os.replace(kept, site.store)
    await site.assert_behind("late")


async def test_store_that_is_put_back_before_the_restored_one_had_a_writer_raises_no_alarm(site):
    await site.pay("a")
    await site.control.backup(site.backup)
    await site.pay("b")
    _, kept = await site.control.restore(site.backup)
    await site.control.status()
    os.replace(kept, site.store)
    await site.assert_sound("a", "b")


async def test_backup_that_is_simply_opened_reuses_no_id(site):
    await site.pay("a")
    await site.control.backup(site.backup)
    original = await site.control.send("main", "b")
    assert int((await connect(site.backup).send("main", "b"))[1:]) > int(original[1:]) + 10**6


async def test_restore_that_is_cut_short_leaves_the_backup_refused_until_it_is_run_again(site, monkeypatch):
    writer = site.start()
    await site.control.backup(site.backup)
    writer.pay("a")
    writer.crash()

    def cut_short(draft, target):
        draft.replace(target)
        raise OSError("cut short")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="cut short"):
        patch.setattr(copies, "publish", cut_short)
        await site.control.restore(site.backup)
    with pytest.raises(StoreError, match="perdure restore"):
        await site.pay("a")
    await site.control.restore(site.backup)
    assert (await site.pay("a"), site.paid) == (["waiting"], ["a"])


async def test_restore_changes_nothing_unless_it_has_a_sound_backup_and_a_store(site, tmp_path):
    await site.pay("a")
    await site.control.backup(site.backup)
    (diary := tmp_path / "diary").write_text("dear diary")
    (torn := tmp_path / "torn.db").write_bytes(site.backup.read_bytes()[:-4096] + b"\xff" * 4096)
    for source in (diary, torn, tmp_path / "missing.db", tmp_path):
        with pytest.raises(StoreError, match=source.name):
            await site.control.restore(source)
    with pytest.raises(StoreError, match="not a Perdure store"):
        await connect(diary).restore(site.backup)
    with pytest.raises(InvalidValue, match="pg_restore"):
        await connect("postgresql://localhost/none?store=x").restore(site.backup)
    assert diary.read_text() == "dear diary"
    await site.assert_sound("a")


@pytest.mark.parametrize("old", ["missing", "ruined"])
async def test_backup_of_format_1_is_restored_where_the_store_is_gone(site, tmp_path, old):
    if old == "ruined":
        await site.pay("a")
        site.store.write_bytes(b"\xff" * 5000)
    held, kept = await site.control.restore(shutil.copy(format_1.SQLITE, tmp_path))
    assert (held > 0, kept is None, await site.control.check()) == (True, old == "missing", [])


READ_AS_ANOTHER_USER = """
import asyncio, os, sys, perdure
async def read(store):
    control = perdure.connect(store)
    return len(await control.show("main")), len(await control.search("paid")), await control.check()
# First where it may write, since the other user may not be able to import.
asyncio.run(read(sys.argv[1]))
if not os.getuid():
    os.setuid(65534)
print(*asyncio.run(read(sys.argv[2])))
"""


@pytest.mark.parametrize("kind", ["backup", "plain copy"])
async def test_backup_in_a_read_only_folder_can_be_read(site, kind):
    await site.pay("a")
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name, "copy.db")
        await (site.control.backup(copy) if kind == "backup" else asyncio.to_thread(shutil.copy, site.store, copy))
        copy.chmod(0o444)
        copy.parent.chmod(0o555)
        command = [sys.executable, "-c", READ_AS_ANOTHER_USER, site.store, copy]
        assert subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout == "4 2 []\n"


# No false alarm


@pytest.mark.parametrize("what", ["file", "folder"])
@pytest.mark.parametrize("how", [shutil.move, shutil.copy])
@pytest.mark.parametrize("is_read", [False, True])
async def test_closed_store_is_moved_or_copied_with_no_alarm(site, tmp_path, how, what, is_read):
    with ExitStack() as readers:
        async with site.open() as harness:
            await payer.pay(harness, "a")
            if is_read:
                # The writer then isn't the last to close, and its log stays.
                reader = sqlite3.connect(f"{site.store.as_uri()}?mode=ro", uri=True)
                readers.enter_context(closing(reader)).execute("PRAGMA user_version")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for file in [site.store] if what == "file" else list(site.store.parent.iterdir()):
        how(file, elsewhere)
    await site.assert_sound("a", store=elsewhere / "s.db")


async def test_store_that_comes_back_further_on_or_starts_afresh_raises_no_alarm(site, tmp_path):
    await site.pay("a")
    await site.pay("b", store=site.store.rename(tmp_path / "away.db"))
    (tmp_path / "away.db").rename(site.store)
    await site.assert_sound("a", "b")
    site.start().crash()
    site.store.unlink()
    assert await site.pay("c") == ["done"]
    await site.assert_sound("c")


INNOCENT = {
    "witness deleted": lambda site: site.side(".witness").unlink(),
    "witness damaged": lambda site: site.side(".witness").write_bytes(b"f" * 200),
    "lock and index deleted": lambda site: [site.side(suffix).unlink() for suffix in (".lock", "-shm")],
    "log taken in by another program": lambda site: look_from_outside(site.store),
}


@pytest.mark.parametrize("act", INNOCENT)
async def test_crash_that_loses_no_commit_raises_no_alarm(site, act):
    writer = site.start()
    writer.pay("a")
    writer.crash()
    INNOCENT[act](site)
    await site.assert_sound("a")
    older = site.store.read_bytes()
    await site.pay("b")
    site.store.write_bytes(older)
    await site.assert_behind("b")


@pytest.mark.parametrize("witness", ["current", "lagging"])
async def test_power_cut_that_loses_only_unsynced_commits_raises_no_alarm(site, tmp_path, witness):
    """A copy of the folder just after a sync is what the least lucky power cut leaves, but for the witness."""
    writer = site.start()
    early = site.side(".witness").read_bytes()
    assert writer.tell("pay slow") == "paused"
    cut = shutil.copytree(site.store.parent, tmp_path / "cut", ignore=shutil.ignore_patterns("*.sock"))
    with (cut / "s.db-wal").open("ab") as log:
        log.write(b"a torn commit" * 500)
    if witness == "lagging":
        (cut / "s.db.witness").write_bytes(early)
    await site.assert_sound("slow", store=cut / "s.db")


@pytest.mark.parametrize("seed", range(4))
async def test_power_cut_that_tears_the_writers_mark_in_a_checkpoint_raises_no_alarm(site, tmp_path, monkeypatch, seed):
    # What a torn page reads as depends on the random ids in it.
    monkeypatch.setattr(guard.secrets, "randbits", random.Random(seed).getrandbits)
    await site.pay("a")
    async with site.open() as harness:
        await payer.pay(harness, "b")
        # As in `gc`, which moves the rows within their page.
        await harness._core.storage.fetch("VACUUM")
        cut = shutil.copytree(site.store.parent, tmp_path / "cut", ignore=shutil.ignore_patterns("*.sock"))
    # The counters are on the second page, of which all but the first sector reaches the disk.
    with (cut / "s.db").open("r+b") as file:
        file.seek(4096 + 512)
        file.write(site.store.read_bytes()[4096 + 512 : 2 * 4096])
    await site.assert_sound("a", "b", store=cut / "s.db")


@pytest.mark.parametrize("has_lost_commits", [False, True])
async def test_kill_while_taking_a_store_over_neither_raises_an_alarm_nor_hides_one(site, has_lost_commits):
    writer = site.start()
    writer.pay("a")
    writer.crash()
    if has_lost_commits:
        LOSSES["all side files deleted"](site)
    assert subprocess.run([sys.executable, payer.__file__, site.store, site.ledger, "die-in-takeover"]).returncode == -9
    await (site.assert_behind if has_lost_commits else site.assert_sound)("a")


async def test_unsynced_commits_leave_no_trace_in_the_witness(site):
    async with site.open() as harness:
        before = site.side(".witness").read_bytes()
        with harness._core.commit() as commit:
            commit.tick()
        await commit.stored()
        assert site.side(".witness").read_bytes() == before


@pytest.mark.parametrize("failures", [0, 1, 2])
async def test_nothing_is_stored_before_the_file_is_marked_as_open(site, monkeypatch, failures):
    await site.pay("a")
    errors, execute = [StoreFull("full")] * failures, SqliteConnection.execute

    def failing(db, sql, *parameters):
        if errors and sql.startswith("PRAGMA wal_checkpoint"):
            raise errors.pop()
        return execute(db, sql, *parameters)

    monkeypatch.setattr(SqliteConnection, "execute", failing)
    async with site.open() as harness:
        assert Marks.in_file(site.store).open == (failures == 0)
        if failures == 2:
            with pytest.raises(StoreFull):
                await payer.pay(harness, "b")
        await payer.pay(harness, "b")
        assert Marks.in_file(site.store).open
    await site.assert_sound("a", "b")


async def test_a_mark_that_failed_is_not_tried_again_on_the_event_loop(site, monkeypatch):
    threads, execute = [], SqliteConnection.execute

    def failing_once(db, sql, *parameters):
        if sql.startswith("PRAGMA wal_checkpoint"):
            threads.append(threading.current_thread())
            if len(threads) == 1:
                raise StoreFull("full")
        return execute(db, sql, *parameters)

    monkeypatch.setattr(SqliteConnection, "execute", failing_once)
    async with site.open() as harness:
        await harness._core.storage.write(Batch(sync=False))
        assert len(threads) == 2 and threading.current_thread() not in threads


async def test_checkpoints_gc_and_long_reads_raise_no_alarm(site):
    first = site.start()
    first.pay("a")
    first.crash()
    with closing(sqlite3.connect(site.store, isolation_level=None)) as reader:
        # This keeps the next writer's mark out of the file.
        reader.executescript("BEGIN; SELECT count(*) FROM tasks")
        writer = site.start()
        writer.pay("b")
        assert await site.control.check() == []
        reader.execute("ROLLBACK")
    for name in "cd":
        await site.control.gc()
        os.utime(site.store)
        writer.pay(name)
    writer.crash()
    await site.assert_sound(*"abcd")


async def test_another_store_in_the_place_of_a_closed_one_raises_no_alarm(site):
    await site.pay("a", "b")
    shutil.copy(format_2.SQLITE, site.store)
    assert (await site.control.check(), await site.control.release()) == ([], 0)
