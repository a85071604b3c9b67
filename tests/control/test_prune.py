"""Pruning removes what is old, and what is left goes on working."""

import asyncio
import random
import re
from datetime import UTC, datetime, timedelta

import pytest
from msgspec import Raw, Struct

from perdure import (
    Agent,
    App,
    Context,
    Document,
    Harness,
    HarnessClosed,
    Image,
    InvalidValue,
    NotFound,
    Notice,
    Pruned,
    Usage,
    connect,
    task,
    tool,
)
from perdure.agent.records.schedules import SCHEDULE_KIND
from perdure.agent.records.transcripts import load_transcript
from perdure.control import pruning
from perdure.storage import removal
from perdure.storage.sqlite import upkeep as sqlite_upkeep
from perdure.testing import ScriptedModel, VirtualClock, call, reply
from support import ask

DAY = 86_400
WEEK = timedelta(days=7)

on_both = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)


class Notes(Struct):
    lines: list[str] = []


NOTES = Document("notes", Notes, scope="conversation")


class World:
    """An application that calls the tool which an input names, and notes what it is asked and what it does."""

    def __init__(self, store, **options):
        self.store, self.clock = store, VirtualClock(autojump=False)
        self.requests, self.effects = [], []
        helper = Agent(ScriptedModel(lambda request: f"found {len(request.messages)}"), name="helper")

        @tool(replay="safe")
        async def note(ctx: Context) -> None:
            async def add(tx):
                (await tx.document(NOTES, ctx.conversation_id)).lines.append(f"{ctx.run_id} " * 100)

            await ctx.transaction(add)

        @tool(replay="safe")
        async def long() -> str:
            return "long " * 20_000

        @tool(replay="safe")
        async def research(ctx: Context) -> str:
            return (await ctx.subagent(helper, "look")).text

        @tool(replay="safe")
        async def consult(ctx: Context) -> str:
            return (await ctx.subagent(helper, "look", name="expert")).text

        @tool(replay="safe")
        async def remind(ctx: Context) -> None:
            await ctx.schedule("0 0 1 * *", "tick")

        @tool(approval=True)
        async def pay() -> None:
            self.effects.append("pay")

        @task("job")
        async def job(ctx: Context, days: int) -> str:
            self.effects.append(f"job {days}")
            await ctx.sleep(days * DAY)
            return "done"

        @task("boss")
        async def boss(ctx: Context, days: int) -> str:
            result = await (await ctx.spawn(job, 0)).wait()
            await ctx.sleep(days * DAY)
            return result

        self.job, self.boss = job, boss
        agent = Agent(ScriptedModel(self._script), tools=[note, long, research, consult, remind, pay])
        self.app = App([agent, helper], tasks=[job, boss], **options)

    def _script(self, request):
        if request.purpose == "summary":
            return "so far"
        self.requests.append(list(request.messages))
        said = request.messages[-1]
        if said.role == "user" and said.text in ("note", "long", "research", "consult", "remind", "pay"):
            return reply(call(said.text), usage=Usage(input_tokens=2))
        return reply("ok", usage=Usage(input_tokens=3))

    def open(self):
        return Harness.open(self.store, self.app, clock=self.clock)

    async def pass_days(self, days):
        self.clock.advance(days * DAY)
        await self.clock.settle()


@pytest.fixture
def world(store):
    return World(store)


async def texts(chat):
    return [message.text for message in await chat.messages()]


async def context_of(harness, id):
    storage = harness._core.storage
    return (await load_transcript(storage, await storage.conversation(id))).messages


async def kinds(harness):
    return {(use.conversation_id, use.kind): use.rows for use in await connect(harness).space()}


@on_both
async def test_old_history_goes_and_the_next_request_is_as_it_would_have_been(world):
    async with world.open() as harness:
        chat = await harness.conversation("main")
        for content in ("note", "long", "research", ["ancient", Image(bytes(9000))], "note"):
            await ask(harness, content)
        await chat.compact()
        await ask(harness, "old but in the context")
        await world.pass_days(10)
        recent = await ask(harness, "note")
        usage, state, context = await chat.usage(), await chat.export(), await context_of(harness, "main")
        assert {kind for id, kind in await kinds(harness) if id == "main"} >= {"files", "outputs", "versions"}

        before = await kinds(harness)
        foreseen = await harness.prune(older_than=WEEK, dry_run=True)
        assert await kinds(harness) == before
        pruned = await harness.prune(older_than=WEEK)
        assert pruned == foreseen == Pruned(entries=20, tasks=12, versions=1, conversations=1)
        assert await harness.prune(older_than=WEEK) == Pruned()
    async with world.open() as harness:
        chat = await harness.conversation("main")
        assert (await texts(chat))[:3] == ["old but in the context", "ok", "note"]
        assert [run.id for run in await chat.runs()] == [recent.run_id]
        assert (await chat.usage(), (await chat.export()).documents) == (usage, state.documents)
        assert {kind for _, kind in await kinds(harness)}.isdisjoint({"files", "outputs"})
        assert [info.id for info in await connect(harness).list()] == ["main"]
        await ask(harness, "next")
        assert world.requests[-1][:-1] == context
        assert [run.index for run in await chat.runs()] == [6, 7]
        assert await connect(harness).check() == []


@on_both
async def test_usage_stays_and_so_does_a_long_output_whose_result_is_in_the_context(world):
    async with world.open() as harness:
        await ask(harness, "long")
        await world.pass_days(10)
        assert await harness.prune(older_than=WEEK) == Pruned(tasks=2)
        assert (await connect(harness).usage()).input_tokens == 5
        chat = await harness.conversation("main")
        assert await chat.read_output(re.search(r'id="(\w+)"', (await texts(chat))[2])[1], limit=9) == "long long"
        await connect(harness).delete("main")
        assert await kinds(harness) == {}


async def test_unfinished_work_goes_on_however_old_it_is(world):
    async with world.open() as harness:
        await ask(harness, "remind", "reminded")
        (approval,) = (await ask(harness, "pay")).approvals
        boss, late = await harness.spawn(world.boss, 20), await harness.spawn(world.job, 9)
        await world.clock.settle()
        await world.pass_days(10)
        await harness.prune(older_than=WEEK)
        assert (await harness.task(late.id)).outcome.result == "done"
    async with world.open() as harness:
        await harness.approve(approval.task_id)
        await world.pass_days(31)
        await harness.idle()
        assert (await harness.task(boss.id)).outcome.result == "done"
        assert (world.effects.count("pay"), world.effects.count("job 0")) == (1, 1)
        assert "tick" in await texts(await harness.conversation("reminded"))
        assert await connect(harness).check() == []


@on_both
async def test_the_work_that_an_endless_task_has_forgotten_goes_and_the_rest_is_there_for_its_rerun(store, monkeypatch):
    monkeypatch.setattr(pruning, "_STEPS_PER_READ", 1)
    clock, effects = VirtualClock(autojump=False), []
    helper = Agent(ScriptedModel(lambda request: "found"), name="helper")

    @tool
    async def send(lap: int) -> int:
        effects.append(lap)
        return lap

    @task("child")
    async def child(ctx: Context, lap: int) -> int:
        return (await ctx.call(send.bind(lap))).unwrap()

    @task("endless", checkpoint=int)
    async def endless(ctx: Context, _: None) -> str:
        for lap in range(ctx.checkpoint or 0, 3):
            sent, answer = await (await ctx.spawn(child, lap)).wait(), await ctx.subagent(helper, "look")
            if lap < 2:
                await ctx.save(lap + 1, forget=True)
        await ctx.wait_signal("stop")
        return f"{sent} {answer.text}"

    app = App([helper], tasks=[endless, child], tools=[send])
    async with Harness.open(store, app, clock=clock) as harness:
        handle = await harness.spawn(endless, None)
        while (await harness.task(handle.id)).status != "waiting" or len(await harness.tasks(status="terminal")) < 9:
            await clock.settle()
        clock.advance(30 * DAY)
        assert await harness.prune(older_than=WEEK) == Pruned(tasks=6, conversations=2, entries=4)
        assert await connect(harness).check() == []
    async with Harness.open(store, app, clock=clock) as harness:
        await harness.signal(handle.id, "stop")
        assert (await harness._core.ended(handle.id)).outcome.result == Raw(b'"2 found"')
    assert effects == [0, 1, 2]


@pytest.mark.parametrize("ends_meanwhile", [False, True])
async def test_a_child_stays_with_an_owner_that_has_not_forgotten_it(store, monkeypatch, ends_meanwhile):
    clock, page_of_tasks = VirtualClock(autojump=False), removal.page_of_tasks

    @task("child")
    async def child(ctx: Context, _: None) -> None:
        pass

    @task("owner")
    async def owner(ctx: Context, _: None) -> None:
        async def start(tx):
            await tx.spawn(child, None)

        await ctx.transaction(start)
        await ctx.wait_signal("stop")

    async def page_then_end(storage, after):
        page = await page_of_tasks(storage, after)
        if ends_meanwhile and after is None:
            await harness.signal(handle.id, "stop")
            await handle.wait()
        return page

    monkeypatch.setattr(removal, "page_of_tasks", page_then_end)
    async with Harness.open(store, App(tasks=[owner, child]), clock=clock) as harness:
        handle = await harness.spawn(owner, None)
        while not await harness.tasks(status="terminal"):
            await clock.settle()
        clock.advance(30 * DAY)
        assert await harness.prune(older_than=WEEK) == Pruned()


async def test_an_answer_that_is_still_owed_is_delivered_whole(store):
    sent, is_down = [], True

    @tool(replay="idempotent")
    async def deliver(notice: Notice) -> None:
        if is_down:
            raise ValueError("down")
        sent.append(notice.result.text)

    world = World(store, deliver=deliver)
    async with world.open() as harness:
        await ask(harness, "hello")
        await harness.idle()
        await (await harness.conversation("main")).reset()
        await world.pass_days(10)
        await harness.prune(older_than=WEEK)
        (notice,) = await harness.tasks()
        is_down = False
        await connect(harness).retry(notice.id)
        await harness.idle()
        assert sent == ["ok"]


@on_both
async def test_a_repeat_of_a_pruned_request_or_key_runs_nothing_until_keys_are_forgotten(world):
    async def repeat(harness):
        chat = await harness.conversation("main")
        submissions = [await chat.submit(f"hello {n}", request_id=f"id {n}") for n in range(40)]
        handle = await harness.spawn(world.job, 0, key="once")
        await harness.idle()
        return [*submissions, handle]

    async with world.open() as harness:
        first = [each.id for each in await repeat(harness)]
        for _ in range(2):
            await world.pass_days(10)
            await harness.prune(older_than=WEEK, keys_older_than=timedelta(days=25))
        assert await harness.tasks() == []
    async with world.open() as harness:
        again = await repeat(harness)
        assert ([each.id for each in again], len(world.requests), world.effects) == (first, 40, ["job 0"])
        with pytest.raises(NotFound, match="pruned"):
            await again[0].wait()
        fresh = await (await harness.conversation("other")).submit("hello", request_id="id 0")
        assert (await fresh.wait()).run_id not in first

        await world.pass_days(10)
        assert (await harness.prune(older_than=WEEK, keys_older_than=timedelta(days=25))).forgotten_keys == 41
        await repeat(harness)
        assert (len(world.requests), world.effects) == (81, ["job 0", "job 0"])


async def test_a_point_whose_documents_were_pruned_is_refused_and_later_ones_are_right(world):
    async with world.open() as harness:
        chat = await harness.conversation("main")
        old = [(await ask(harness, "note")).run_id for _ in range(3)]
        await world.pass_days(10)
        new = [(await ask(harness, text)).run_id for text in ("hello", "note", "note")]
        expected = [(await chat.export(at=run)).documents for run in new]
        await harness.prune(older_than=WEEK)
        assert [(await (await chat.fork(at=run)).export()).documents for run in new] == expected
        with pytest.raises(NotFound, match="pruned"):
            await chat.fork(at=old[0])
        with pytest.raises(InvalidValue, match="pruned"):
            await chat.export(at=(await chat.entries())[3].seq)


async def test_an_export_leaves_out_no_message_in_place_of_a_pruned_one(world):
    async with world.open() as harness:
        chat = await harness.conversation("main")
        await ask(harness, "old")
        await world.pass_days(10)
        await ask(harness, "recent")
        await chat.compact()
        await chat.omit(1)
        await harness.prune(older_than=WEEK)
        assert [entry.kind for entry in (await chat.export()).entries] == ["message", "message", "summary"]


async def test_a_subagent_whose_caller_was_pruned_is_still_deleted_with_its_conversation(world):
    async with world.open() as harness:
        control = connect(harness)
        await ask(harness, "research")
        await world.pass_days(10)
        (below,) = [info.id for info in await control.list() if info.owner]
        await ask(harness, "and you?", below)
        await harness.prune(older_than=WEEK)
        assert await control.delete("main") == ["main", below]
        assert await kinds(harness) == {}


async def test_a_named_subagent_keeps_its_history(world):
    async with world.open() as harness:
        await ask(harness, "consult")
        await world.pass_days(10)
        assert await harness.prune(older_than=WEEK) == Pruned(tasks=3)
        assert (await ask(harness, "consult")).tool_calls[0].result == "found 3"


async def test_replacing_a_pruned_schedule_neither_doubles_it_nor_fires_it_again(world):
    moment = datetime.fromtimestamp(world.clock.now() + DAY, UTC)

    async def start(chat):
        await chat.schedule(moment, "once", key="once", replace=True)
        return (await chat.schedule("0 0 29 2 *", "leap", key="leap", replace=True)).id

    async with world.open() as harness:
        chat = await harness.conversation("main")
        await harness.abort(await start(chat))
        await world.pass_days(2)
        successor = await start(chat)
        await world.pass_days(10)
        await harness.prune(older_than=WEEK)
        assert await start(chat) == successor
        await world.pass_days(1)
        assert [task.id for task in await harness.tasks()] == [successor]


@pytest.mark.parametrize("removal", ["prune", "erase", "erase prune"])
async def test_a_passed_moment_fires_once_though_the_last_schedule_with_its_key_is_gone(world, removal):
    first, second, third = (datetime.fromtimestamp(world.clock.now() - days * DAY, UTC) for days in (1, 3, 2))

    async def fires(*moments):
        before = len(world.requests)
        async with world.open() as harness:
            chat = await harness.conversation("main")
            for moment in moments:
                await chat.schedule(moment, "time to water the plants", key="next", replace=True)
                await harness.idle()
            await world.pass_days(10)
            if "erase" in removal and len(world.requests) > before:
                for entry in await chat.entries():
                    await chat.erase(entry.seq)
                schedules = await harness._core.storage.tasks(kind=SCHEDULE_KIND)
                assert not any(b"plants" in bytes(each.input) for each in schedules)
            if "prune" in removal:
                await harness.prune(older_than=WEEK)
        return len(world.requests) - before

    assert [await fires(first), await fires(first), await fires(second)] == [1, 0, 1]
    assert [await fires(third, first, second), await fires(first, second, third)] == [1, 0]


async def test_a_pruned_moment_that_replaces_a_live_schedule_ends_it_and_fires_nothing(world):
    moment = datetime.fromtimestamp(world.clock.now() - DAY, UTC)
    async with world.open() as harness:
        for when in (moment, "0 0 29 2 *", moment):
            await harness.schedule(when, world.job, 0, key="next", replace=True)
            await world.pass_days(10)
            await harness.prune(older_than=WEEK)
        assert (world.effects, await harness.tasks()) == (["job 0"], [])
        assert (await harness.prune(older_than=WEEK, keys_older_than=WEEK)).forgotten_keys == 2


async def test_a_key_that_was_pruned_without_its_moment_fires_no_passed_one_again(world, monkeypatch):
    monkeypatch.setattr(pruning, "_moment_of", lambda task, key: b"")
    moment = datetime.fromtimestamp(world.clock.now() - DAY, UTC)
    async with world.open() as harness:
        for _ in range(2):
            await harness.schedule(moment, world.job, 0, key="next", replace=True)
            await world.pass_days(10)
            await harness.prune(older_than=WEEK)
    assert world.effects == ["job 0"]


async def test_the_key_of_a_replaced_schedule_is_as_old_as_its_last_holder(world):
    first, second = (datetime.fromtimestamp(world.clock.now() + days * DAY, UTC) for days in (1, 20))
    async with world.open() as harness:
        for moment, days in ((first, 2), (second, 18)):
            await harness.schedule(moment, world.job, 0, key="next", replace=True)
            await world.pass_days(days)
        await world.pass_days(10)
        await harness.prune(older_than=WEEK, keys_older_than=timedelta(days=25))
        await harness.schedule(second, world.job, 0, key="next", replace=True)
        await world.pass_days(1)
    assert world.effects == ["job 0", "job 0"]


async def test_the_request_ids_of_a_pruned_subagents_conversation_are_remembered(world):
    async with world.open() as harness:
        control = connect(harness)
        await ask(harness, "research")
        (below,) = [info.id for info in await control.list() if info.owner]
        await control.wait(first := await control.send(below, "and you?", request_id="once"))
        await world.pass_days(10)
        assert (await harness.prune(older_than=WEEK)).conversations == 1
        assert await control.send(below, "and you?", request_id="once") == first


@pytest.mark.parametrize("work", ["schedule", "answered input"])
async def test_a_subagents_conversation_that_gets_work_during_the_prune_stays(world, monkeypatch, work):
    last_entry_before = removal.last_entry_before

    async def read_then_use(storage, id, cutoff):
        found = await last_entry_before(storage, id, cutoff)
        if id == below and work == "schedule":
            await (await harness.conversation(below)).schedule("0 0 * * *", "tick", key="daily")
        elif id == below:
            await ask(harness, "and you?", below)
        return found

    async with world.open() as harness:
        await ask(harness, "research")
        (below,) = [info.id for info in await connect(harness).list() if info.owner]
        await world.pass_days(10)
        monkeypatch.setattr(removal, "last_entry_before", read_then_use)
        assert (await harness.prune(older_than=WEEK)).conversations == 0
        assert await connect(harness).check() == []


async def live_randomly(world, harness, choose, steps):
    ids = [info.id for info in await connect(harness).list()] or [(await harness.conversation("c")).id]
    for _ in range(steps):
        chat = await harness.conversation(choose.choice(ids))
        entries = await chat.entries()
        match choose.choice(["note", "note", "long", "research", "compact", "reset", "fork", "omit", "wait"]):
            case "compact":
                await chat.compact(keep_tokens=choose.choice([0, 30]))
            case "reset":
                await chat.reset()
            case "fork" if runs := await chat.runs():
                ids.append((await chat.fork(at=choose.choice([None, *(run.id for run in runs)]))).id)
            case "omit" if entries:
                await chat.omit(choose.choice(entries).seq)
            case "wait":
                await world.pass_days(5)
            case text:
                await ask(harness, text, chat.id)


async def what_must_stay(harness):
    control = connect(harness)
    ids = [info.id for info in await control.list() if not info.owner]
    return {id: (await context_of(harness, id), await control.documents(id), await control.usage(id)) for id in ids}


@pytest.mark.parametrize("seed", range(4))
async def test_a_prune_that_is_cut_off_after_any_commit_harms_nothing_and_ends_alike(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(removal, "_ROWS_PER_COMMIT", 7)
    monkeypatch.setattr(sqlite_upkeep, "TAIL_WEIGHT", 0)
    world, remove, crashes = World(tmp_path / "store.db"), sqlite_upkeep.SqliteUpkeep.remove, 0
    async with world.open() as harness:
        await live_randomly(world, harness, random.Random(seed), 45)
        await world.pass_days(5)
        expected = await what_must_stay(harness)
        foreseen, rows = await harness.prune(older_than=WEEK, dry_run=True), await kinds(harness)

    async def remove_and_crash(*given):
        await remove(*given)
        harness._core.fail(HarnessClosed("crashed"))
        raise HarnessClosed("crashed")

    monkeypatch.setattr(sqlite_upkeep.SqliteUpkeep, "remove", remove_and_crash)
    while True:
        async with world.open() as harness:
            assert await what_must_stay(harness) == expected
            assert await connect(harness).check() == []
            try:
                await harness.prune(older_than=WEEK)
            except HarnessClosed:
                crashes += 1
                continue
            left = await kinds(harness)
            break
    gone = {kind: sum(n - left.get(at, 0) for at, n in rows.items() if at[1] == kind) for _, kind in rows}
    assert (gone["messages"] + gone["summaries"], gone["tasks"]) == (foreseen.entries, foreseen.tasks)
    assert crashes > 5 and foreseen.entries


async def test_pruning_beside_running_work_disturbs_none_of_it(world, monkeypatch):
    monkeypatch.setattr(removal, "_ROWS_PER_COMMIT", 3)
    async with world.open() as harness:

        async def talk(id):
            for turn in range(12):
                assert (await ask(harness, "research" if turn % 3 else "note", id)).text == "ok"
                await (await harness.conversation(id)).compact()
                world.clock.advance(DAY)

        talking, removed = asyncio.gather(talk("a"), talk("b")), 0
        while not talking.done():
            removed += (await harness.prune(older_than=timedelta(days=2))).entries
        await talking
        assert removed and len((await connect(harness).export("a")).document(NOTES).lines) == 4
        assert await connect(harness).check() == []


async def test_the_search_index_lets_go_of_what_was_pruned(world, monkeypatch):
    monkeypatch.setattr(sqlite_upkeep, "TAIL_WEIGHT", 0)
    async with world.open() as harness:
        await ask(harness, f"walrus {random.Random(0).randbytes(30_000).hex(' ', 4)}")
        await (await harness.conversation("main")).reset()
        await ask(harness, "narwhal")
    await world.pass_days(10)
    async with world.open() as harness:
        upkeep = harness._core.storage.upkeep
        assert await upkeep.candidates(["walrus"], 99, 9) == [1]
        await harness.prune(older_than=WEEK)
        assert await upkeep.candidates(["walrus"], 99, 9) == []
        assert (await harness._core.storage.fetch("SELECT sum(length(block)) FROM search_data"))[0][0] < 1000
        assert len(await connect(harness).search("narwhal")) == 1


async def test_the_verb_works_however_the_store_is_reached(rig):
    await rig.say("main", "hello")
    await asyncio.sleep(0.002)  # Times are stored in thousandths.
    assert await rig.control.prune(older_than=WEEK) == Pruned()
    assert await rig.control.prune(older_than=timedelta(), dry_run=True) == Pruned(tasks=1)
    assert await rig.control.prune(older_than=timedelta()) == Pruned(tasks=1)
    assert await rig.control.tasks() == [] and await rig.texts("main") == ["hello", "Echo: hello"]
    for age in (90, -WEEK):
        with pytest.raises(InvalidValue, match="timedelta"):
            await rig.control.prune(older_than=age)
