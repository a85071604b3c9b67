"""A store of each released format opens whole, and its unfinished work goes on."""

import os
import shutil
import subprocess
import sys

import pytest
from releases import format_1, format_2

from perdure import Harness, connect
from perdure.control.links import reader
from perdure.testing import VirtualClock
from support import ask, tool_messages


def copy_of(release, request, tmp_path):
    if request.param == "sqlite":
        return shutil.copy(release.SQLITE, tmp_path / "store.db")
    server = request.getfixturevalue("postgres")
    database = server.new_database()
    server.load(release.POSTGRES, database)
    return f"{database}?store=old"


@pytest.fixture(params=["sqlite", "postgres"])
def store_of_format_1(request, tmp_path):
    return copy_of(format_1, request, tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def store_of_format_2(request, tmp_path):
    return copy_of(format_2, request, tmp_path)


async def test_format_1_opens_whole_and_finishes_its_work(store_of_format_1):
    effects, clock = [], VirtualClock(start=format_1.START, autojump=False)
    app, remind = format_1.application(effects, hang=False)
    async with Harness.open(store_of_format_1, app, clock=clock) as harness:
        main, old = await harness.conversation("main"), await harness.conversation("old")
        (approval,) = (await (await main.submit("work", request_id="first")).wait()).approvals
        await harness.approve(approval.task_id)
        assert (await (await main.submit("queued", request_id="second")).wait()).text == "seen 7"
        interrupted, charged, batch = (message.text for message in await tool_messages(harness))
        assert "halfway" in interrupted and "Tool send was interrupted" in interrupted
        assert (charged, batch, effects) == ("same key: True", '["sent", "published"]', ["publish"])

        first, _ = await old.runs()
        assert (await old.export(at=first.id)).document(format_1.NOTES).lines == ["first"]
        assert ((await old.artifacts())["plan"].text, (await old.usage()).input_tokens) == ("v1", 6)
        message = (await old.messages())[0]
        assert (message.text, message.content[1].data) == ("hello bees\0first", b"\x89PNG")
        assert (await ask(harness, "hi", "fork")).text == "seen 2"

        clock.advance(format_1.DAY)
        assert await (await harness.spawn(remind, "water", key="plants")).wait() == "water 7 now"
        await clock.settle()
        await harness.idle()
        assert [message.text for message in await old.messages()][-2:] == ["tick", "seen 2"]
        assert await connect(harness).search("bees")
        assert await connect(harness).check() == []


async def test_format_1_is_read_as_it_is_until_a_writer_comes(store_of_format_1):
    control = connect(store_of_format_1)
    assert {info.id for info in await control.list()} == {"main", "old", "fork"}
    assert [approval.tool for approval in await control.approvals()] == ["publish"]
    assert (await control.export("old")).document(format_1.NOTES).lines == ["first", "second"]
    assert await control.search("bees") and (await control.status()).conversations
    assert await control.check() == []
    assert await format_of(store_of_format_1) == 1
    await control.create("new")
    assert await format_of(store_of_format_1) == 2


async def test_a_copy_from_before_the_upgrade_is_noticed_in_its_stores_place(tmp_path):
    control = connect(store := shutil.copy(format_1.SQLITE, tmp_path / "store.db"))
    await control.create("new")
    shutil.copy(format_1.SQLITE, store)
    assert "Commits are missing" in (await control.check())[0]
    assert (await control.task(await control.send("new", "hi"))).status == "stalled"
    await control.release()
    assert await control.check() == []


async def test_format_2_opens_whole_and_finishes_its_work(store_of_format_2):
    assert await format_of(store_of_format_2) == 2
    effects, clock = [], VirtualClock(start=format_2.START, autojump=False)
    async with Harness.open(store_of_format_2, format_2.application(effects, hang=False), clock=clock) as harness:
        main, old, fork, pruned = [await harness.conversation(id) for id in ("main", "old", "fork", "pruned")]
        (approval,) = (await (await main.submit("work", request_id="first")).wait()).approvals
        assert (approval.tool, approval.expires_at) == ("publish", format_2.START + 7 * format_2.DAY)
        await harness.approve(approval.task_id)
        assert (await (await main.submit("queued", request_id="second")).wait()).text == "1 photos"
        sent, trip, _ = (message.text for message in await tool_messages(harness))
        assert "Tool send was interrupted" in sent and "have been undone: book" in trip
        await pruned.submit("hello", request_id="long ago")

        clock.advance(format_2.DAY)
        await clock.settle()
        await harness.idle()
        told = ["tell main: 0 photos", "tell main: 1 photos", "tell old: 3 photos", "tell owed: 0 photos"]
        assert sorted(effects) == ["cancel train 1041", "order under the same id: True", "publish", *told]

        # The run that stopped there left an effect unknown, which no remembered approval covers.
        assert [each.tool for each in await harness.remembered()] == ["wire"]
        continued = await (await harness.conversation("stopped")).submit(None)
        assert [each.reason for each in (await continued.wait()).approvals] == ["repeat"]

        for run, count in zip(await old.runs(), (1, 2, 3, 3), strict=True):
            then = await old.export(at=run.id)
            assert then.document(format_2.NOTES).lines == format_2.lines(count)
            assert then.document(format_2.NOTES, key="book").lines == format_2.lines(format_2.BOOK_LINES + count)
        assert (await fork.export()).document(format_2.NOTES).lines == format_2.lines(2)
        assert (await ask(harness, "hi", "fork")).text == "2 photos"
        assert await connect(harness).search("bees")
        assert await connect(harness).check() == []


async def format_of(store):
    async with reader(store) as storage:
        sql = "SELECT version FROM perdure_format" if "://" in str(store) else "PRAGMA user_version"
        return (await storage.fetch(sql))[0][0]


@pytest.mark.parametrize("release", [format_1, format_2])
@pytest.mark.parametrize("kept", ["SQLITE", "POSTGRES"])
def test_a_formats_script_overwrites_no_store(release, kept, tmp_path):
    script, fixture = shutil.copy(release.__file__, tmp_path), getattr(release, kept)
    shutil.copy(fixture, tmp_path)
    environment = os.environ | {"PYTHONPATH": str(fixture.parents[1])}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "exists" in done.stderr, len(list(tmp_path.iterdir()))) == (1, True, 2)
    assert (tmp_path / fixture.name).read_bytes() == fixture.read_bytes()
