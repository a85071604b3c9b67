import asyncio
import os
import stat
from types import SimpleNamespace

import pytest

from perdure import Agent, Harness, HarnessClosed, Image, InvalidValue, StoreFull, StoreLocked, UserMessage, WriterLost
from perdure.control import links, requests
from perdure.control.client import connect
from perdure.storage.stores import open_storage
from perdure.storage.upkeep import NotDelivered
from perdure.testing import ScriptedModel
from support import ask


def sockets_in(folder):
    return [path for path in folder.iterdir() if path.is_socket()]


async def until(stream, type):
    return await anext(event async for event in stream if event.type == type)


async def test_the_socket_is_its_users_alone_and_goes_with_the_harness(store, mailer):
    previous = os.umask(0)
    try:
        async with Harness.open(store, mailer):
            (socket,) = sockets_in(store.parent)
            assert stat.S_IMODE(socket.stat().st_mode) == 0o600
    finally:
        os.umask(previous)
    assert sockets_in(store.parent) == []


@pytest.mark.parametrize("path", ["deep/" * 60 + "store.db", "é" * 100 + ".db"])
async def test_a_store_with_a_long_path_is_reached_under_any_name(tmp_path, mailer, path):
    async with Harness.open(tmp_path / path, mailer):
        (tmp_path / "link").symlink_to(tmp_path / path)
        control = connect(tmp_path / "link")
        assert (await control.wait(await control.send("main", "hi"))).text == "Echo: hi"


async def test_a_store_in_memory_is_reached_through_its_harness_only(mailer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Harness.open(":memory:", mailer) as harness:
        await ask(harness, "bees")
        assert len(await connect(harness).search("bees")) == 2
        assert list(tmp_path.iterdir()) == []
    with pytest.raises(InvalidValue, match="connect"):
        connect(":memory:")


async def test_a_file_in_the_sockets_place_is_left_alone_and_the_application_runs(store, mailer, caplog):
    store.with_name("store.db.sock").write_text("mine")
    async with Harness.open(store, mailer) as harness:
        assert (await ask(harness)).status == "done"
    assert store.with_name("store.db.sock").read_text() == "mine"
    assert "no control socket" in caplog.text


async def test_a_writer_that_never_answers_is_named_and_nothing_changes(store, monkeypatch):
    monkeypatch.setattr(links, "PATIENCE_SECONDS", 0.05)
    storage = await open_storage(store)
    try:
        with pytest.raises(StoreLocked, match=f"process {os.getpid()}, which hasn't answered.*Nothing was changed"):
            await connect(store).send("main", "hi")
        assert (await connect(store).writer()).state == "silent"
    finally:
        await storage.close()
    assert await connect(store).list() == []


@pytest.mark.parametrize("refusal", [NotDelivered, StoreFull])
async def test_an_input_whose_writer_went_is_never_said_to_be_refused(store, mailer, monkeypatch, refusal):
    run, now = requests.Send.run, [0.0]

    async def store_and_then_refuse(request, runtime):
        if runtime.core.tree.tasks:
            now[0] += links.PATIENCE_SECONDS
            raise refusal
        await run(request, runtime)
        raise HarnessClosed

    monkeypatch.setattr(requests.Send, "run", store_and_then_refuse)
    monkeypatch.setattr(links, "time", SimpleNamespace(monotonic=lambda: now[0]))
    async with Harness.open(store, mailer, resume=False) as harness:
        with pytest.raises(WriterLost, match="whether it stored this is unknown"):
            await connect(store).send("main", "hi")
        assert len(await harness.tasks()) == 1


async def test_commands_that_race_to_start_a_store_take_turns(store):
    ids = await asyncio.gather(*(connect(store).send("main", f"input {n}") for n in range(6)))
    assert sorted(ids) == [f"t{n}" for n in range(1, 7)]


async def test_events_through_the_socket_equal_those_in_process(store, mailer):
    async def whole_run(stream):
        seen = []
        while not seen or seen[-1].type != "run_end":
            seen.append(await anext(stream))
        return seen

    control = connect(store)
    async with Harness.open(store, mailer) as harness:
        chat = await harness.conversation("main")
        async with chat.events() as near, control.events("main") as far:
            await harness.approve((await ask(harness, "mail me")).approvals[0].task_id)
            expected = await whole_run(near)
            assert await whole_run(far) == expected
    assert {"entry", "approval", "tool_end", "text_delta"} <= {event.type for event in expected}


async def test_a_follower_outlives_writers_and_misses_no_entry(store):
    asked = asyncio.Event()

    async def never(request):
        asked.set()
        await asyncio.Future()

    control, texts = connect(store), []
    await control.create("main")

    async def read_until(stream, done):
        async for event in stream:
            entries = event.snapshot.entries if event.type == "snapshot" else []
            entries = [event.entry] if event.type == "entry" else entries
            texts.extend(entry.data.text for entry in entries)
            if done(event):
                return

    async with control.events("main", after=0) as stream:
        async with Harness.open(store, Agent(ScriptedModel(never))):
            await control.send("main", "question")
            await asked.wait()
        await read_until(stream, lambda e: e.type == "snapshot" and e.snapshot.run.status == "interrupted")
        async with Harness.open(store, Agent(ScriptedModel(["answer"]))):
            await read_until(stream, lambda _: len(texts) > 1)
    assert texts == ["question", "answer"]


async def test_a_follower_that_never_reads_holds_up_neither_work_nor_closing(store):
    async with Harness.open(store, Agent(ScriptedModel(lambda _: "word " * 200_000))) as harness:
        await harness.conversation("main")
        stream = await connect(store).events("main").__aenter__()
        for _ in range(3):
            assert (await ask(harness)).status == "done"
    assert isinstance((await until(stream, "entry")).entry.data, UserMessage)
    await stream.__aexit__()


async def test_the_wal_stays_bounded_beside_a_follower(store):
    sizes = []
    async with Harness.open(store, Agent(ScriptedModel(["seen"]))) as harness:
        await harness.conversation("main")
        async with connect(store).events("main"):
            for n in range(15):
                await ask(harness, Image(bytes([n]) * 1_500_000), f"c{n}")
                sizes.append(store.with_name("store.db-wal").stat().st_size)
    assert max(sizes) < 22e6 < store.stat().st_size


async def test_a_follower_that_leaves_is_unsubscribed(store, mailer):
    async with Harness.open(store, mailer) as harness:
        await harness.conversation("main")
        async with connect(store).events("main"):
            (session,) = [task for task in asyncio.all_tasks() if task.get_name() == "perdure control"]
        await asyncio.wait([session])
        assert not harness._core.feeds.listeners
