"""SQLite's own SQLITE_FULL, and other errors of the storage."""

import asyncio
import itertools
import sqlite3
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from core.rig import NOTES, Tap, crash, echo, forever, listener, note, notes, opened, status, turns

from perdure import Agent, Context, Limits, StoreError, StoreFull, task, tool
from perdure.testing import ScriptedModel, call, reply
from perdure.tools import subagent
from support import ask, calling, tool_messages

BIG = "x" * 40_000


async def fill(harness):
    await harness._core.storage.fetch("PRAGMA max_page_count = 1")


async def free(harness):
    await harness._core.storage.fetch("PRAGMA max_page_count = 1000000")


async def test_full_disk_refuses_the_hosts_commits_and_loses_nothing(path):
    async with opened(path, echo, agent=calling("hello")) as harness:
        chat = await harness.conversation("main")
        await note(harness, "before")
        await fill(harness)
        for refused in (chat.submit(BIG, request_id="r"), harness.spawn(echo, BIG, key="k"), note(harness, BIG)):
            with pytest.raises(StoreFull, match="is full"):
                await refused
        assert (await harness.tasks(), await chat.messages(), await notes(harness)) == ([], [], ["before"])
        await free(harness)
        assert (await (await chat.submit("again", request_id="r")).wait()).text == "hello"
        assert await (await harness.spawn(echo, "again", key="k")).wait() == "again"


async def test_commits_queued_behind_a_refused_one_fail_with_it(path):
    async with opened(path, echo) as harness:
        await fill(harness)
        tap = Tap(harness)
        tap.hold()
        first = asyncio.create_task(harness.spawn(echo, BIG))
        await tap.reached.wait()
        second = asyncio.create_task(harness.spawn(echo, "small"))
        await turns()
        tap.release()
        assert [type(end) for end in await asyncio.gather(first, second, return_exceptions=True)] == [StoreFull] * 2
        await harness.idle()
        assert await harness.tasks() == []


@pytest.fixture
def filling():
    """An agent whose unsafe tool has its effect as the disk fills."""

    @tool
    async def send() -> str:
        """Send."""
        effects.append("sent")
        await fill(harnesses[0])
        filled.set()
        return BIG

    effects, harnesses, filled = [], [], asyncio.Event()
    return calling(call("send"), tools=[send]), effects, harnesses, filled


async def test_result_of_a_tool_that_ran_is_held_until_there_is_room(path, clock, filling, caplog):
    agent, effects, harnesses, filled = filling
    async with opened(path, agent=agent, clock=clock) as harness:
        harnesses.append(harness)
        answer = asyncio.create_task(ask(harness))
        await filled.wait()
        await clock.settle()
        clock.advance(29)
        await clock.settle()
        assert not answer.done() and "is full" in caplog.text
        await free(harness)
        clock.autojump = True
        assert (await answer).text == "done"
        assert [message.text for message in await tool_messages(harness)] == [BIG]
    assert effects == ["sent"]


async def test_disk_that_stays_full_closes_the_harness_and_reopening_recovers(path, clock, filling):
    agent, effects, harnesses, _ = filling
    clock.autojump = True
    async with opened(path, agent=agent, clock=clock, limits=Limits(full_disk_seconds=2)) as harness:
        harnesses.append(harness)
        with pytest.raises(StoreFull):
            await ask(harness)
    async with opened(path, agent=agent) as harness:
        await harness.idle()
        assert "was interrupted" in (await tool_messages(harness))[0].text
    assert effects == ["sent"]


async def test_refusal_of_the_hosts_commit_fails_no_task_that_was_only_reading(store, clock):
    go, reading = asyncio.Event(), asyncio.Event()

    @task("parent")
    async def parent(ctx: Context, _: None) -> str:
        child = await ctx.spawn(echo, "fine")
        await child.wait()
        reading.set()
        await go.wait()
        return (await harness._core.task(child.id)).status

    async with opened(store, parent, echo, clock=clock) as harness:
        handle = await harness.spawn(parent, None)
        await reading.wait()
        tap = Tap(harness)
        tap.hold()
        tap.error = StoreFull("full")
        refused = asyncio.create_task(note(harness, "refused"))
        await tap.reached.wait()
        go.set()
        await turns()
        tap.release()
        with pytest.raises(StoreFull):
            await refused
        tap.error = None
        assert await handle.wait() == "terminal"


async def test_abort_that_a_task_has_already_obeyed_is_not_taken_back(store, clock):
    started, go = asyncio.Event(), asyncio.Event()

    @task("spawner")
    async def spawner(ctx: Context, _: None) -> None:
        await ctx.spawn(listener, "n")
        started.set()
        await go.wait()
        await ctx.spawn(echo, "too late")

    async with opened(store, spawner, listener, echo, clock=clock) as harness:
        handle = await harness.spawn(spawner, None)
        await started.wait()
        await clock.settle()
        tap = Tap(harness)
        tap.hold()
        tap.error = StoreFull("full")
        abort = asyncio.create_task(harness.abort(handle.id))
        await tap.reached.wait()
        go.set()
        await turns()
        tap.release()
        await clock.settle()
        tap.error = None
        clock.autojump = True
        assert await abort == "running"
        await harness.idle()
        assert await status(harness, handle.id) == "aborted"


async def test_a_full_disk_under_the_hosts_commit_fails_no_on_abort_that_waits_behind_it(store, clock):
    cleaning, go, found = asyncio.Event(), asyncio.Event(), []

    async def clean_up(ctx: Context, _: None) -> None:
        cleaning.set()
        await go.wait()
        found.append(await ctx.memo("id", lambda: "new"))

    @task("worker", on_abort=clean_up)
    async def worker(ctx: Context, _: None) -> None:
        await ctx.memo("id", lambda: "kept")
        await ctx.sleep(3600)

    async with opened(store, worker, clock=clock) as harness:
        handle = await harness.spawn(worker, None)
        await clock.settle()
        await harness.abort(handle.id)
        await cleaning.wait()
        tap = Tap(harness)
        tap.hold()
        tap.error = StoreFull("full")
        noted = asyncio.create_task(note(harness, "delayed"))
        await tap.reached.wait()
        go.set()
        await turns()
        tap.release()
        await turns()
        tap.error = None
        clock.autojump = True
        await noted
        await harness.idle()
    assert found == ["kept"]


async def test_any_other_storage_error_fails_every_waiter_and_reopening_recovers(store):
    stopped = asyncio.Event()

    @task("worker")
    async def worker(ctx: Context, _: None) -> str:
        if stopped.is_set():
            return "recovered"
        try:
            await forever()
        finally:
            stopped.set()

    async with opened(store, worker, listener) as harness, harness.watch(NOTES) as watch:
        handle, other = await harness.spawn(worker, None), await harness.spawn(listener, "n")
        waiters = [asyncio.ensure_future(each) for each in (handle.wait(), other.wait(), harness.idle(), anext(watch))]
        await harness.tasks()
        error = Tap(harness).error = StoreError("disk I/O error")
        ends = await asyncio.gather(note(harness, "lost"), *waiters, return_exceptions=True)
        assert ends == [error] * 5
        await stopped.wait()
        with pytest.raises(StoreError, match="disk I/O error"):
            await harness.spawn(worker, None)
    async with opened(store, worker, listener) as harness:
        await harness.idle()
        assert (await harness.task(handle.id)).outcome.result == "recovered"


async def resume_with_a_failed_read(harness):
    """SQLite refuses the next read of a conversation, and no other."""
    refusals = [sqlite3.SQLITE_DENY]

    def authorize(action, table, *_):
        is_meant = (action, table) == (sqlite3.SQLITE_READ, "conversations")
        return refusals.pop() if is_meant and refusals else sqlite3.SQLITE_OK

    await harness._core.storage.call(lambda db: db.set_authorizer(authorize))
    await harness.resume()


async def test_a_read_that_fails_once_does_not_end_a_schedule(path):
    async with opened(path, agent=calling("hello"), resume=False) as harness:
        await (await harness.conversation("main")).schedule(datetime(2020, 1, 1, tzinfo=UTC), "Wake up", key="once")
        (schedule,) = await harness.tasks()
    async with opened(path, agent=calling("hello"), resume=False) as harness:
        await resume_with_a_failed_read(harness)
        with pytest.raises(StoreError):
            await harness._core.ended(schedule.id)
    async with opened(path, agent=calling("hello")) as harness:
        await harness._core.ended(schedule.id)
        await harness.idle()
        assert len(await (await harness.conversation("main")).runs()) == 1


async def test_a_read_that_fails_once_loses_no_approval(path):
    paid = []

    @tool(approval=True)
    async def pay() -> None:
        paid.append(True)

    agent = calling(call("pay"), tools=[pay])
    async with opened(path, agent=agent) as harness:
        (approval,) = (await ask(harness)).approvals
    async with opened(path, agent=agent, resume=False) as harness:
        assert await harness.approve(approval.task_id)
        await resume_with_a_failed_read(harness)
        with pytest.raises(StoreError):
            await harness.idle()
    async with opened(path, agent=agent) as harness:
        await harness.idle()
    assert paid == [True]


async def resume_with_a_failed_read_of_entries(harness, number):
    """SQLite interrupts this one of the reads of entries. Says whether there were so many."""
    reads, failing, failed = itertools.count(), [], []

    def trace(statement):
        if statement.startswith("SELECT") and "FROM entries" in statement and next(reads) == number:
            failing.append(True)
            failed.append(True)

    def watch(db):
        db.set_trace_callback(trace)
        db.set_progress_handler(lambda: bool(failing and failing.pop()), 1)

    await harness._core.storage.call(watch)
    await harness.resume()
    with suppress(StoreError):
        await harness.idle()
    if not failed:
        await harness._core.storage.call(lambda db: db.set_trace_callback(None))
    return bool(failed)


async def until_answered(loop):
    while (await loop.turn()).results:
        pass


async def cut_off_in_a_payment(path, make_agent):
    """The agent that is made with a tool `pay`, and the payments. A crash has cut the first of them off."""
    paid, paying = [], asyncio.Event()

    @tool
    async def pay() -> None:
        paid.append(True)
        if not paying.is_set():
            paying.set()
            await forever()

    agent = make_agent(pay)
    async with opened(path, agent=agent) as harness:
        await (await harness.conversation("main")).submit("Pay")
        await paying.wait()
        await crash(harness)
    return agent, paid


@pytest.mark.parametrize("loop", [None, until_answered])
async def test_a_read_that_fails_once_does_not_end_a_run_that_is_taken_up(tmp_path, loop):
    def payer(pay):
        model = ScriptedModel(lambda request: reply(call("pay")) if len(request.messages) == 1 else "I can't tell.")
        return Agent(model, tools=[pay], loop=loop)

    for number in itertools.count():
        agent, paid = await cut_off_in_a_payment(path := tmp_path / f"{number}.db", payer)
        async with opened(path, agent=agent, resume=False) as harness:
            if not await resume_with_a_failed_read_of_entries(harness, number):
                break
        async with opened(path, agent=agent) as harness:
            await harness.idle()
            assert [run.status for run in await (await harness.conversation("main")).runs()] == ["done"]
        assert paid == [True]
    assert number > 1


async def test_a_read_that_fails_once_hides_no_unknown_effect_of_a_subagent(tmp_path):
    def boss(pay):
        model = ScriptedModel(lambda request: reply(call("pay")) if len(request.messages) == 1 else "I can't tell.")
        clerk = subagent(Agent(model, name="clerk", tools=[pay]))
        twice = ScriptedModel(lambda r: reply(call("clerk", {"task": "Pay"})) if len(r.messages) < 4 else "Done.")
        return Agent(twice, tools=[clerk])

    for number in itertools.count():
        agent, paid = await cut_off_in_a_payment(path := tmp_path / f"{number}.db", boss)
        async with opened(path, agent=agent, resume=False) as harness:
            if not await resume_with_a_failed_read_of_entries(harness, number):
                break
        async with opened(path, agent=agent) as harness:
            await harness.idle()
        assert paid == [True]
    assert number > 1


async def test_a_history_that_cant_be_read_faults_a_new_run_and_stops_no_other(path):
    async with opened(path, agent=calling("hello")) as harness:
        await ask(harness)
    async with opened(path, agent=calling("hello"), resume=False) as harness:
        submission = await (await harness.conversation("main")).submit("Again")
        assert await resume_with_a_failed_read_of_entries(harness, 0)
        assert (await submission.wait()).reason == "faulted"
        assert (await ask(harness, conversation="other")).status == "done"
