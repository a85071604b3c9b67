import asyncio
import random
import re
from datetime import timedelta

import pytest
from msgspec import Struct

from perdure import Agent, App, Context, ConversationBusy, Document, Harness, NotFound, tool
from perdure.control.client import connect
from perdure.storage.sqlite import upkeep as sqlite_upkeep
from perdure.storage.stores import open_storage
from perdure.testing import ScriptedModel, call, reply
from perdure.tools import subagent
from support import ask, calling, tool_messages


class Note(Struct):
    text: str = ""


NOTE = Document("note", Note, scope="conversation")


def all_bytes(store):
    return b"".join(path.read_bytes() for path in store.parent.iterdir() if path.name.endswith((".db", "-wal")))


async def rows(store):
    storage = await open_storage(store, read_only=True)
    try:
        tables = ("conversations", "entries", "tasks", "documents")
        return {table: (await storage.fetch(f"SELECT count(*) FROM {table}"))[0][0] for table in tables}
    finally:
        await storage.close()


async def test_after_gc_the_file_is_smaller_and_the_text_is_in_none_of_its_bytes(rig, monkeypatch):
    monkeypatch.setattr(sqlite_upkeep, "TAIL_WEIGHT", 0)
    await rig.say("kept", "harmless")
    await rig.say("secret", "xyzzyplugh " * 30_000)
    await rig.control.gc()
    size = len(all_bytes(rig.store))
    assert b"xyzzyplugh" in all_bytes(rig.store)
    assert await rig.control.delete("secret") == ["secret"]
    assert await rig.control.search("xyzzyplugh") == []
    _, after = await rig.control.gc()
    assert len(all_bytes(rig.store)) == after < size / 4
    assert b"zzyplug" not in all_bytes(rig.store)
    assert len(await rig.control.search("harmless")) == 2


async def test_a_deleted_id_starts_afresh_and_no_number_is_given_out_again(rig):
    first = await rig.say("main", "before")
    last_seq = (await rig.control.entries("main"))[-1].seq
    await rig.control.delete("main")
    with pytest.raises(NotFound):
        await rig.control.show("main")
    second = await rig.say("main", "after")
    assert await rig.texts("main") == ["after", "Echo: after"]
    assert second.run_id != first.run_id
    assert (await rig.control.entries("main"))[0].seq > last_seq


async def test_a_deleted_conversation_takes_no_schedule(store, mailer):
    async with Harness.open(store, mailer) as harness:
        chat = await harness.conversation("main")
        await connect(harness).delete("main")
        with pytest.raises(NotFound, match="no conversation 'main'"):
            await chat.schedule("0 9 * * *", "Wake me")
        assert await harness.tasks() == []


@pytest.mark.parametrize("replace", [False, True])
async def test_a_conversation_that_is_deleted_while_a_key_is_looked_up_takes_no_schedule(
    store, mailer, replace, monkeypatch
):
    async with Harness.open(store, mailer) as harness:
        chat, look_up = await harness.conversation("main"), harness._core.task_by_key

        async def overtaken(*key):
            await connect(harness).delete("main")
            return await look_up(*key)

        monkeypatch.setattr(harness._core, "task_by_key", overtaken)
        with pytest.raises(NotFound, match="no conversation 'main'"):
            await chat.schedule("0 9 * * *", "Wake me", key="daily", replace=replace)
        assert await harness.tasks() == []


async def test_unfinished_work_is_deleted_only_by_force(rig, outbox):
    await rig.say("main", "mail me")
    with pytest.raises(ConversationBusy, match="--force"):
        await rig.control.delete("main")
    assert len(await rig.control.approvals()) == 1
    await rig.control.delete("main", force=True)
    await rig.settle()
    assert set((await rows(rig.store)).values()) == {0}
    assert outbox == []


@pytest.mark.parametrize("seed", range(4))
async def test_forks_stay_whole_whichever_of_their_ancestors_go(store, mailer, seed):
    choose = random.Random(seed)
    async with Harness.open(store, mailer) as harness:
        control, expected = connect(harness), {"c0": []}
        for step in range(1, 45):
            id = choose.choice(sorted(expected))
            action = choose.choice(["say", "say", "fork", "fork", "delete"]) if expected[id] else "say"
            if action == "say":
                await ask(harness, f"text {step}", id)
                expected[id] += [f"text {step}", f"Echo: text {step}"]
            elif action == "fork" or len(expected) == 1:
                kept = choose.randint(1, len(expected[id]))
                await control.fork(id, at=(await control.entries(id))[kept - 1].seq, id=f"c{step}")
                expected[f"c{step}"] = expected[id][:kept]
            else:
                await control.delete(id)
                del expected[id]
            assert {id: [message.text for message in await control.show(id)] for id in expected} == expected
        assert await control.check() == []
        for id in expected:
            await control.delete(id)
    assert set((await rows(store)).values()) == {0}


async def test_what_no_fork_shares_goes_with_its_conversation(rig):
    shared = await rig.say("main", "shared")
    await rig.say("main", "private")
    await rig.control.fork("main", at=shared.run_id, id="fork")
    await rig.control.delete("main")
    assert await rig.control.search("private") == []
    assert {hit.conversation_id for hit in await rig.control.search("shared")} == {"fork"}


async def test_subagents_documents_and_long_outputs_go_too_but_for_what_a_fork_reads(store):
    helper = Agent(ScriptedModel(["found"]), name="helper")

    @tool(replay="safe")
    async def research(ctx: Context) -> str:
        await ctx.subagent(helper, "look")
        return "long " * 20_000

    async with Harness.open(store, App([calling(call("research"), tools=[research]), helper])) as harness:
        control = connect(harness)
        await ask(harness)
        async with harness.transaction() as tx:
            (await tx.document(NOTE, "main")).text = "remember"
        fork = await (await harness.conversation("main")).fork(id="fork")
        assert len(await control.delete("main")) == 2
        (result,) = await tool_messages(harness, "fork")
        assert await fork.read_output(re.search(r'id="(\w+)"', result.text)[1], limit=9) == "long long"
        assert [document.value for document in await control.documents("fork")] == [{"text": "remember"}]
        await control.delete("fork")
    assert set((await rows(store)).values()) == {0}


async def test_a_subagent_goes_too_though_the_one_between_was_pruned(store):
    @tool(replay="safe")
    async def remind(ctx: Context) -> None:
        await ctx.schedule("0 0 1 1 *", "Happy new year")

    inner = Agent(ScriptedModel([reply(call("remind")), "Set."]), name="inner", tools=[remind])
    middle = Agent(ScriptedModel([reply(call("inner", {"task": "a"})), "Set."]), name="middle", tools=[subagent(inner)])
    async with Harness.open(store, calling(call("middle", {"task": "a"}), tools=[subagent(middle)])) as harness:
        await ask(harness)
        assert (await harness.prune(older_than=timedelta(0))).conversations == 1
        assert len(await connect(harness).delete("main", force=True)) == 2
        assert await harness.tasks() == []


async def test_a_fork_in_the_middle_of_a_run_defers_the_deletion(store, mailer):
    async with Harness.open(store, mailer) as harness:
        await ask(harness)
        await connect(store).fork("main", id="fork")
        await ask(harness, "mail me", "fork")
        with pytest.raises(ConversationBusy, match="fork"):
            await connect(store).delete("main")


@pytest.mark.parametrize("head_start", range(0, 40, 4))
async def test_an_input_that_races_a_deletion_is_kept_whole_or_refused(store, mailer, head_start):
    async with Harness.open(store, mailer) as harness:
        await ask(harness)
        chat, control = await harness.conversation("main"), connect(harness)

        async def late_input():
            for _ in range(head_start):
                await asyncio.sleep(0)
            return await (await chat.submit("mail me")).wait()

        deleted, answered = await asyncio.gather(control.delete("main"), late_input(), return_exceptions=True)
        assert (type(deleted), type(answered).__name__) in [(list, "NotFound"), (ConversationBusy, "RunResult")]
        assert await control.check() == []
