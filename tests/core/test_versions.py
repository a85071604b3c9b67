"""A document's history costs its changes, and gives back every version."""

import asyncio
import random

import pytest
from msgspec import Struct

from perdure import Agent, Context, Document, Harness, UnreadableRecord, connect, tool
from perdure.core import edits
from perdure.testing import ScriptedModel, call
from support import ask, calling


class Notes(Struct):
    edits: int = 0
    lines: list[str] = []


NOTES = Document("notes", Notes, scope="conversation")
AGENT = Agent(ScriptedModel(lambda request: "ok"))


def change(notes, choose):
    notes.edits += 1
    place, line = choose.randint(0, len(notes.lines)), choose.randbytes(choose.choice([3, 200])).hex() + "é"
    match choose.choice(["add"] * 8 + ["insert", "insert", "drop", "shuffle"]):
        case "add":
            notes.lines.append(line)
        case "insert":
            notes.lines.insert(place, line)
        case "drop":
            del notes.lines[place : place + 3]
        case "shuffle":
            choose.shuffle(notes.lines)


async def history_bytes(harness):
    return sum(map(len, (await harness._core.storage.documents("h:main")).values()))


@pytest.mark.parametrize("seed", range(40))
def test_edits_turn_any_text_into_any_other(seed):
    choose = random.Random(seed)
    old = new = bytes(choose.choices(b"ab" if seed % 2 else range(256), k=choose.choice([0, 5, 3000])))
    for _ in range(choose.randint(0, 8)):
        start = choose.randint(0, len(new))
        new = new[:start] + choose.randbytes(choose.randint(0, 20)) + new[start + choose.randint(0, 200) :]
    found, text = edits.between(old, new), bytearray(old)
    edits.apply(text, found)
    assert text == new
    assert sum(len(replacement) for _, _, replacement in found) < 700


@pytest.mark.parametrize(("store", "seed"), [("sqlite", 1), ("sqlite", 2), ("postgres", 3)], indirect=["store"])
async def test_exports_and_forks_at_every_run_have_the_document_as_it_was(store, seed):
    choose, expected = random.Random(seed), {}

    @tool(replay="safe")
    async def edit(ctx: Context) -> None:
        async def once(tx):
            change(await tx.document(NOTES, ctx.conversation_id), choose)

        for _ in range(choose.randint(0, 3)):
            await ctx.transaction(once)

    async with Harness.open(store, calling(call("edit"), tools=[edit])) as harness:
        chat = await harness.conversation("main")
        for _ in range(40):
            run = (await ask(harness)).run_id
            expected[run] = (await chat.export()).document(NOTES)
            for _ in range(choose.randint(0, 2)):
                async with harness.transaction() as tx:
                    change(await tx.document(NOTES, "main"), choose)
        assert {run: (await chat.export(at=run)).document(NOTES) for run in expected} == expected
        for run in choose.sample(sorted(expected), 5):
            fork = await chat.fork(at=run)
            assert (await fork.export()).document(NOTES) == expected[run]
            first = (await ask(harness, "go", fork.id)).run_id
            then = (await fork.export()).document(NOTES)
            await ask(harness, "go", fork.id)
            assert (await fork.export(at=first)).document(NOTES) == then
        assert await connect(harness).check() == []


async def grow(harness, runs, line):
    ids = []
    for number in range(runs):
        async with harness.transaction() as tx:
            notes = await tx.document(NOTES, "main")
            notes.edits += 1
            notes.lines.append(line(number))
        ids.append((await ask(harness)).run_id)
    return ids


@pytest.mark.parametrize("line", [lambda n: "x" * 2000, lambda n: random.Random(n).randbytes(1000).hex()])
async def test_history_costs_the_changes_and_not_the_document(store, line):
    async with Harness.open(store, AGENT) as harness:
        await harness.conversation("main")
        await grow(harness, 100, line)
        assert await history_bytes(harness) < 20_000  # Whole copies would take 10,000,000.


@pytest.mark.parametrize("runs_between", [0, 2])
async def test_an_export_is_right_though_the_document_is_edited_between_its_reads(store, monkeypatch, runs_between):
    async with Harness.open(store, AGENT) as harness:
        chat, storage = await harness.conversation("main"), harness._core.storage
        runs = await grow(harness, 5, lambda n: str(n) * 2000)

        async def edit():
            async with harness.transaction() as tx:
                (await tx.document(NOTES, "main")).lines.insert(0, "new")

        async def read_after_edits(*addresses):
            monkeypatch.undo()
            await edit()
            for _ in range(runs_between):
                await ask(harness)
                await edit()
            return await storage.documents_at_once(*addresses)

        await edit()
        monkeypatch.setattr(storage, "documents_at_once", read_after_edits)
        assert (await chat.export(at=runs[2])).document(NOTES).lines == ["0" * 2000, "1" * 2000, "2" * 2000]
        assert (await chat.export()).document(NOTES).lines.count("new") == 2 + runs_between


async def test_a_lost_version_is_reported_and_never_made_up(store):
    async with Harness.open(store, AGENT) as harness:
        chat, storage = await harness.conversation("main"), harness._core.storage
        runs = await grow(harness, 5, lambda n: str(n) * 2000)
        lost = sorted(await storage.document_names("h:main"))[2]
        await storage.upkeep.remove([("DELETE FROM documents WHERE name = ?", [(lost,)])])
        with pytest.raises(UnreadableRecord, match="missing"):
            await chat.export(at=runs[1])
        (problem,) = await connect(harness).check()
        assert "edits of a missing version" in problem


async def test_an_edit_that_is_being_stored_as_a_run_ends_leaves_that_runs_version(store, monkeypatch):
    edited, reading = asyncio.Event(), asyncio.Event()

    @tool(replay="safe")
    async def edit(ctx: Context) -> None:
        async def once(tx):
            (await tx.document(NOTES, "main")).edits += 1

        await ctx.transaction(once)
        edited.set()
        await reading.wait()

    async with Harness.open(store, calling(call("edit"), tools=[edit])) as harness:
        chat, read = await harness.conversation("main"), harness._core.storage.document

        async def slowly(scope, name):
            if scope == "h:main":
                reading.set()
                await submission.wait()
            return await read(scope, name)

        async with harness.transaction() as tx:
            (await tx.document(NOTES, "main")).lines.append("x" * 1000)
        submission = await chat.submit("go")
        await edited.wait()
        with monkeypatch.context() as patch:
            patch.setattr(harness._core.storage, "document", slowly)
            async with harness.transaction() as tx:
                (await tx.document(NOTES, "main")).edits += 1
        assert (await (await chat.fork(at=submission.id)).export()).document(NOTES).edits == 1
        assert await connect(harness).check() == []
