"""The operator's verbs on a PostgreSQL store, and `perdure copy`."""

import asyncio
import json
import time

import pytest
from fleet.rig import cli
from servers import SECRET

from perdure import App, Harness, PerdureError, StoreError, StoreFull, StoreLocked, WriterLost, connect, tool
from perdure.fleet.copying import copy_store
from perdure.storage.postgres import PostgresStorage
from perdure.storage.postgres.session import Session
from perdure.storage.sqlite import dump
from perdure.testing import call
from support import ask, calling


def paying(paid):
    @tool(approval=True)
    async def pay(to: str) -> str:
        """Pay."""
        paid.append(to)
        return "Paid the café\0 in full."

    return calling(call("pay", {"to": "ann"}), tools=[pay])


async def test_verbs_work_beside_a_writer(postgres):
    store, paid = postgres.new_store(), []
    control = connect(store)
    async with Harness.open(store, paying(paid)):
        sent = await control.send("main", "Settle the bill")
        (approval,) = (await control.wait(sent)).approvals
        status = await control.status()
        assert status.writer.state == "running" and SECRET not in status.store
        async with control.events("main") as events:
            assert await control.approve(approval.task_id)
            async for event in events:
                if event.type == "run_end":
                    break
        assert paid == ["ann"]
        assert [hit.role for hit in await control.search("CAFE full")] == ["tool"]
        fork = await control.fork("main", id="fork")
        await control.import_conversation(await control.export("main"), id="imported")
        shown = await control.show("main")
        assert await control.delete("main") == ["main"]
    assert await control.show(fork) == shown
    assert {each.id for each in await control.list()} == {"fork", "imported"}
    assert (await control.status()).writer is None
    assert await control.check() == []
    assert await control.runs("imported") == await control.tasks(status="unfinished") == []
    await control.usage()


async def test_a_harness_whose_store_is_taken_stops_its_tools_at_once(postgres):
    store, running, stopped = postgres.new_store(), asyncio.Event(), asyncio.Event()

    @tool
    async def slow() -> None:
        """Take for ever."""
        running.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with Harness.open(f"{store}&lease=1", calling(call("slow"), tools=[slow])) as harness:
        asking = asyncio.create_task(ask(harness))
        await running.wait()
        postgres.sql(f"UPDATE perdure.stores SET epoch = epoch + 1 WHERE name = '{store.rpartition('=')[2]}'")
        await stopped.wait()
        with pytest.raises(StoreLocked, match="took over"):
            await asking


async def test_a_verb_whose_writer_is_replaced_after_its_commit_is_not_carried_out_again(postgres, monkeypatch):
    store, fetch = postgres.new_store(), Session.fetch
    await connect(store).create("main")

    async def freeze_after_a_commit(session, sql, *parameters):
        rows = await fetch(session, sql, *parameters)
        if "write_batch" in sql:
            monkeypatch.setattr(Session, "fetch", fetch)
            postgres.sql(f"UPDATE perdure.stores SET epoch = epoch + 1 WHERE name = '{store.rpartition('=')[2]}'")
            time.sleep(1.1)
        return rows

    monkeypatch.setattr(Session, "fetch", freeze_after_a_commit)
    with pytest.raises(WriterLost, match="whether the fork was made"):
        await connect(f"{store}&lease=1").fork("main")
    assert len(await connect(store).list()) == 2


async def test_backup_and_gc_point_to_the_databases_own_tools(postgres, tmp_path):
    control = connect(postgres.new_store())
    await control.send("main", "hello")
    with pytest.raises(StoreError, match="pg_dump"):
        await control.backup(tmp_path / "copy.db")
    with pytest.raises(StoreError, match="vacuumdb"):
        await control.gc()
    assert not list(tmp_path.iterdir())


@pytest.fixture
async def waiting(store):
    """A stopped SQLite store whose run waits for an approval."""
    async with Harness.open(store, paying([])) as harness:
        await ask(harness)
        await ask(harness, "x" * 5000, conversation="é" * 1000)
    return str(store)


async def test_copied_work_goes_on_in_postgresql_and_not_in_the_source(postgres, waiting):
    target, paid = postgres.new_store(), []
    done = cli("copy", target, "--store", waiting, "--json")
    assert json.loads(done.stdout)["unfinished_tasks"] == 4
    status = cli("status", "--store", target)
    assert "perdure approve" in status.stdout
    assert SECRET not in done.stdout + done.stderr + status.stdout + status.stderr
    for store, expected in ((waiting, []), (target, ["ann", "ann"])):
        async with Harness.open(store, paying(paid)) as harness:
            for task in await harness.tasks(kind="perdure.tool"):
                await harness.approve(task.id)
            await harness.idle()
        assert paid == expected
    assert await connect(target).check() == []
    with pytest.raises(PerdureError, match="was copied before"):
        await copy_store(waiting, postgres.new_store())


async def test_a_copy_in_many_pages_has_every_row(postgres, waiting, monkeypatch):
    monkeypatch.setattr(dump, "_PAGE_ROWS", 3)
    monkeypatch.setattr(dump, "_PAGE_BYTES", 1000)
    source, target = connect(waiting), postgres.new_store()
    before = [await source.tasks(), await source.export("main"), await source.export("é" * 1000)]
    await copy_store(waiting, target)
    copy = connect(target)
    assert [await copy.tasks(), await copy.export("main"), await copy.export("é" * 1000)] == before


async def test_a_copy_that_breaks_off_changes_neither_store_and_can_be_repeated(postgres, waiting, monkeypatch):
    target, write = postgres.new_store(), PostgresStorage.write

    async def break_at_the_tasks(storage, batch):
        if batch.tasks:
            (await storage.session()).connection.terminate()
        await write(storage, batch)

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(PostgresStorage, "write", break_at_the_tasks)
        await copy_store(waiting, target)
    assert await connect(target).list() == []
    assert len(await connect(waiting).approvals()) == 2
    assert (await copy_store(waiting, target)).conversations == 2


async def test_a_copy_whose_heartbeat_meets_a_full_disk_is_not_called_done(postgres, waiting, monkeypatch):
    # With so long a lease, the only heartbeat is the one below.
    target, fill = f"{postgres.new_store()}&lease=3600", PostgresStorage.fill

    def fill_with_a_heartbeat(storage, batches, before_commit):
        async def fail_unheard():
            with pytest.raises(StoreFull):
                await storage.fetch("DO 'BEGIN RAISE disk_full; END'")
            await before_commit()

        return fill(storage, batches, fail_unheard)

    monkeypatch.setattr(PostgresStorage, "fill", fill_with_a_heartbeat)
    with pytest.raises(StoreError, match="Nothing was stored"):
        await copy_store(waiting, target)
    assert await connect(target).list() == []


async def test_a_copy_needs_a_stopped_source_and_a_new_target(postgres, waiting, tmp_path):
    used = postgres.new_store()
    await connect(used).send("theirs", "hello")
    for source, target, says in (
        (waiting, used, "is not empty"),
        (waiting, str(tmp_path / "other.db"), "from a SQLite file"),
        (used, postgres.new_store(), "from a SQLite file"),
        (str(tmp_path / "missing.db"), postgres.new_store(), "There is no store"),
    ):
        with pytest.raises(PerdureError, match=says):
            await copy_store(source, target)
    async with Harness.open(waiting, App(), resume=False):
        with pytest.raises(StoreLocked):
            await copy_store(waiting, postgres.new_store())
    assert len(await connect(waiting).approvals()) == 2
