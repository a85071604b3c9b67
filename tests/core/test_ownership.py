"""Owners, outcomes and aborts."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import uuid4

import pytest
from core.rig import NOTES, Tap, crash, echo, forever, listener, notes, noting, opened, status, turns

from perdure import Context, KeyConflict, NotFound, TaskEnded, TaskFailed, after_tool, task, tool
from perdure.testing import VirtualClock, call
from support import ask, calling


@task("parent")
async def parent(ctx: Context, how: str) -> str:
    await ctx.spawn(listener, "n", background=how == "background")
    if how == "fail":
        raise ValueError("no good")
    if how != "return":
        await ctx.wait_signal("never")
    return "fixed"


async def statuses(harness):
    return [await status(harness, record.id) for record in await harness.tasks()]


async def test_task_belongs_to_the_store_its_conversation_or_the_task_that_spawned_it(store):
    @tool(replay="safe")
    async def start(ctx: Context) -> str:
        """Start."""
        return await (await ctx.spawn(echo, "x")).wait()

    async with opened(store, echo, agent=calling(call("start"), tools=[start])) as harness:
        await harness.spawn(echo, "x")
        await ask(harness)
    async with opened(store) as harness:
        _, run, tool_call, _ = records = await harness.tasks()
    expected = [(None, None), ("main", None), ("main", run.id), ("main", tool_call.id)]
    assert [(record.conversation_id, record.owner) for record in records] == expected


async def test_success_is_fixed_at_once_and_waits_for_the_tasks_it_spawned(store):
    async with opened(store, parent, listener) as harness:
        await harness.spawn(parent, "return")
        await harness.idle()
        owner, child = await harness.tasks()
        assert (owner.status, owner.outcome.result, child.status) == ("completing", "fixed", "waiting")
        await crash(harness)
    async with opened(store, parent, listener) as harness:
        await harness.signal(child.id, "n", 1)
        await harness.idle()
        assert await statuses(harness) == ["completed", "completed"]


async def test_failure_aborts_the_tasks_it_spawned(store):
    async with opened(store, parent, listener) as harness:
        with pytest.raises(TaskFailed, match="ValueError: no good"):
            await (await harness.spawn(parent, "fail")).wait()
        assert await statuses(harness) == ["failed", "aborted"]


async def test_abort_returns_the_status_it_found_and_never_overwrites_an_outcome(store):
    async with opened(store, parent, listener) as harness:
        assert [await harness.abort(id) for id in ("t999", "nonsense", "")] == [None] * 3
        handle = await harness.spawn(parent, "return")
        await harness.idle()
        assert await harness.abort(handle.id) == "completing"
        assert await handle.wait() == "fixed"
        before = await harness.tasks()
        assert await statuses(harness) == ["completed", "aborted"]
        assert await harness.abort(handle.id) == "terminal"
        assert await harness.tasks() == before


def tree(log, on_abort=None):
    """A task whose input is its name, with two children down to the third level."""

    async def clean_up(ctx, name):
        await ctx.transaction(noting(name))

    @task("node", on_abort=on_abort or clean_up)
    async def node(ctx: Context, name: str) -> None:
        log.append(name)
        for side in "lr" if len(name) < 3 else "":
            await ctx.spawn(node, name + side)
        await ctx.wait_signal("never")

    return node


def children_came_first(order):
    return len(set(order)) == len(order) == 7 and all(order.index(n) < order.index(n[:-1]) for n in order if n[1:])


async def test_abort_marks_the_subtree_in_one_commit_and_settles_it_children_first(store):
    node = tree([])
    async with opened(store, node) as harness:
        root = await harness.spawn(node, "x")
        await harness.idle()
        tap = Tap(harness)
        assert await harness.abort(root.id) == "waiting"
        assert sum(b'"marked"' in row.body for row in tap.batches[0].tasks.values()) == 7
        await harness.idle()
        assert await statuses(harness) == ["aborted"] * 7
        assert children_came_first(await notes(harness))


@pytest.mark.parametrize("commits", range(1, 11))
async def test_abort_survives_a_crash_after_any_commit(store, commits):
    started = []
    node = tree(started)
    async with opened(store, node) as harness:
        root = await harness.spawn(node, "x")
        await harness.idle()
        Tap(harness).crash_after = commits
        await harness.abort(root.id)
        with suppress(Exception):
            await harness.idle()
    async with opened(store, node) as harness:
        await harness.idle()
        assert await statuses(harness) == ["aborted"] * 7
        assert children_came_first(await notes(harness))
    assert len(started) == 7


async def test_two_children_that_each_stop_only_after_the_other_was_told_to(store, clock):
    running, told = asyncio.Barrier(3), asyncio.Barrier(2)

    @task("twin")
    async def twin(ctx: Context, _: None) -> None:
        try:
            await running.wait()
            await forever()
        finally:
            await told.wait()

    @task("pair")
    async def pair(ctx: Context, _: None) -> None:
        await ctx.spawn(twin, None)
        await (await ctx.spawn(twin, None)).wait()

    # The clock stands still, so neither twin can be abandoned instead.
    async with opened(store, pair, twin, clock=clock) as harness:
        handle = await harness.spawn(pair, None)
        await running.wait()
        await harness.abort(handle.id)
        await harness.idle()
        assert await statuses(harness) == ["aborted"] * 3


async def test_marked_task_starts_nothing_but_the_result_it_still_returns_is_stored(store):
    started = asyncio.Event()

    @task("finisher")
    async def finisher(ctx: Context, _: None) -> str:
        started.set()
        with suppress(asyncio.CancelledError):
            await forever()
        with pytest.raises(TaskEnded):
            await ctx.spawn(echo, "new")
        with pytest.raises(TaskEnded):
            await ctx.transaction(lambda tx: tx.spawn(echo, "new"))
        return "finished anyway"

    async with opened(store, finisher, echo) as harness:
        handle = await harness.spawn(finisher, None)
        await started.wait()
        await harness.abort(handle.id)
        assert await handle.wait() == "finished anyway"
        assert len(await harness.tasks()) == 1


@dataclass
class Order:
    id: str = field(default_factory=lambda: uuid4().hex)


async def test_task_that_is_aborted_as_it_gets_ready_never_starts(store):
    aborted, late = set(), []

    @task("ship")
    async def ship(ctx: Context, order: Order) -> None:
        if ctx.task_id in aborted:
            late.append(ctx.task_id)

    async with opened(store, ship) as harness:
        for count in range(8):
            handle = await harness.spawn(ship, {})
            for _ in range(count):
                await asyncio.sleep(0)
            aborted.add(handle.id)
            await harness.abort(handle.id)
            await harness.idle()
    assert late == []


async def test_mark_that_is_still_being_stored_already_refuses_new_work(store):
    started, go = asyncio.Event(), asyncio.Event()

    @task("spawner")
    async def spawner(ctx: Context, _: None) -> None:
        started.set()
        await go.wait()
        await ctx.spawn(echo, "too late")

    async with opened(store, spawner, echo) as harness:
        handle = await harness.spawn(spawner, None)
        await started.wait()
        tap = Tap(harness)
        tap.hold()
        abort = asyncio.create_task(harness.abort(handle.id))
        await tap.reached.wait()
        go.set()
        await turns()
        tap.release()
        await abort
        await harness.idle()
        assert await statuses(harness) == ["aborted"]


async def test_task_aborted_before_it_starts_never_runs(store):
    started = []
    node = tree(started)
    async with opened(store, node, resume=False) as harness:
        handle = await harness.spawn(node, "x")
        assert await harness.abort(handle.id) == "pending"
        await harness.resume()
        await harness.idle()
        assert (await statuses(harness), started) == (["aborted"], [])


async def test_steps_of_on_abort_are_not_mistaken_for_the_tasks_own(store, clock):
    async def refund(ctx, _):
        await ctx.sleep(1)
        await ctx.transaction(noting("refunded"))

    @task("order", on_abort=refund)
    async def order(ctx: Context, _: None) -> None:
        await ctx.transaction(noting("charged"))
        await ctx.sleep(86_400)

    async with opened(store, order, clock=clock) as harness:
        handle = await harness.spawn(order, None)
        await clock.settle()
        await harness.abort(handle.id)
        await clock.settle()
        clock.advance(1)
        await clock.settle()
        assert (await statuses(harness), await notes(harness)) == (["aborted"], ["charged", "refunded"])


async def test_on_abort_is_not_cut_off_while_its_transaction_waits_for_another(store, clock):
    @task("order", on_abort=lambda ctx, _: ctx.transaction(noting("released")))
    async def order(ctx: Context, _: None) -> None:
        await ctx.wait_signal("never")

    async def hog(ctx, _):
        await ctx.transaction(lambda tx: forever())

    async with opened(store, order, stuck := task("stuck", on_abort=hog)(order.function), clock=clock) as harness:
        for kind in (stuck, stuck, order):
            await harness.abort((await harness.spawn(kind, None)).id)
            await clock.settle()
        for _ in range(2):
            clock.advance(5)
            await clock.settle()
        assert (await statuses(harness), await notes(harness)) == (["aborted"] * 3, ["released"])


@pytest.mark.parametrize(
    "step",
    [
        lambda ctx: ctx.memo("id", uuid4),
        lambda ctx: ctx.document(NOTES),
        lambda ctx: ctx.transaction(lambda tx: None),
        lambda ctx: ctx.transaction(noting("released")),
    ],
    ids=["memo", "read", "commit", "edit"],
)
async def test_on_abort_is_not_cut_off_while_it_waits_for_the_store(store, clock, step):
    async def release(ctx, _):
        tap.hold()
        other = asyncio.ensure_future(harness.spawn(echo, "ahead in the queue"))
        await tap.reached.wait()
        waiting.set()
        await step(ctx)
        await other

    @task("order", on_abort=release)
    async def order(ctx: Context, _: None) -> None:
        await ctx.wait_signal("never")

    async with opened(store, order, echo, clock=clock) as harness:
        tap, waiting, handle = Tap(harness), asyncio.Event(), await harness.spawn(order, None)
        await harness.abort(handle.id)
        await waiting.wait()
        clock.advance(60)
        await turns()
        tap.release()
        with pytest.raises(TaskFailed, match=r"ended aborted\.$"):
            await handle.wait()


async def test_hook_that_polls_a_document_does_not_defeat_an_abort(store):
    clock, started = VirtualClock(patience=0.005), asyncio.Event()

    @tool
    async def work() -> None:
        started.set()
        await forever()

    @after_tool
    async def poll(ctx: Context, call, result):
        while not (await ctx.document(NOTES)).lines:
            await clock.sleep(1)

    async with opened(store, agent=calling(call("work"), tools=[work], hooks=[poll]), clock=clock) as harness:
        submission = await (await harness.conversation()).submit("go")
        await started.wait()
        await submission.abort()
        assert (await asyncio.wait_for(submission.wait(), 10)).reason == "aborted"


async def test_on_abort_that_raises_is_reported_in_the_outcome(store):
    node = tree([], on_abort=lambda ctx, name: 1 / 0)
    async with opened(store, node) as harness:
        handle = await harness.spawn(node, "leaf")
        await harness.abort(handle.id)
        with pytest.raises(TaskFailed, match=r"aborted.*on_abort failed: ZeroDivisionError"):
            await handle.wait()


async def test_code_that_ignores_cancellation_gets_a_bounded_time_and_loses_its_context(store, clock):
    go, refusal = asyncio.Event(), asyncio.Future()

    @task("deaf")
    async def deaf(ctx: Context, _: None) -> str:
        while not go.is_set():
            with suppress(asyncio.CancelledError):
                await go.wait()
        try:
            await ctx.transaction(noting("from beyond"))
        except TaskEnded as error:
            refusal.set_result(error)
        return "too late"

    async with opened(store, deaf, clock=clock) as harness:
        handle = await harness.spawn(deaf, None)
        await harness.abort(handle.id)
        clock.advance(4)
        await clock.settle()
        assert await statuses(harness) == ["running"]
        clock.advance(1)
        await harness.idle()
        go.set()
        await refusal
        assert (await statuses(harness), await notes(harness)) == (["aborted"], [])


async def test_background_work_is_a_boundary_for_abort(store):
    async with opened(store, parent, listener) as harness:
        handle = await harness.spawn(parent, "background")
        await harness.idle()
        await harness.abort(handle.id)
        await harness.idle()
        assert await statuses(harness) == ["aborted", "waiting"]


async def test_background_work_is_a_boundary_for_idle(store):
    @task("busy")
    async def busy(ctx: Context, _: None) -> None:
        await forever()

    @task("starter")
    async def starter(ctx: Context, _: None) -> None:
        await ctx.spawn(busy, None, background=True)

    async with opened(store, starter, busy) as harness:
        await harness.spawn(busy, None, background=True)
        await harness.spawn(starter, None)
        await harness.idle()
        assert await statuses(harness) == ["running", "completed", "running"]


async def test_cancelling_the_hosts_wait_aborts_nothing(store):
    async with opened(store, listener) as harness:
        handle = await harness.spawn(listener, "n")
        waiting = asyncio.create_task(handle.wait())
        await harness.idle()
        waiting.cancel()
        await asyncio.wait([waiting])
        assert await harness.signal(handle.id, "n", 7) == "delivered"
        assert await handle.wait() == 7


async def test_cancelling_a_tasks_wait_for_its_child_aborts_nothing(store):
    @task("impatient")
    async def impatient(ctx: Context, _: None) -> int:
        child = await ctx.spawn(listener, "n")
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await child.wait()
        await harness.signal(child.id, "n", 7)
        return await child.wait()

    async with opened(store, impatient, listener) as harness:
        assert await (await harness.spawn(impatient, None)).wait() == 7


async def test_task_that_raises_cancellation_by_itself_faults_and_harms_no_other(store):
    @task("confused")
    async def confused(ctx: Context, _: None) -> None:
        raise asyncio.CancelledError

    async with opened(store, confused, echo) as harness:
        await harness.spawn(confused, None)
        await harness.spawn(echo, "fine")
        await harness.idle()
        assert await statuses(harness) == ["faulted", "completed"]


async def test_hosts_key_gives_the_same_task_for_good_and_refuses_another_input(store):
    async with opened(store, echo) as harness:
        first = await harness.spawn(echo, "one", key="k")
        await first.wait()
    async with opened(store, echo) as harness:
        assert (await harness.spawn(echo, "one", key="k")).id == first.id
        with pytest.raises(KeyConflict, match=r'stored: echo\("one"\)\n.*asked:  echo\("two"\)'):
            await harness.spawn(echo, "two", key="k")


async def test_spawning_a_task_that_the_app_lacks_says_where_to_add_it(store):
    async with opened(store) as harness:
        with pytest.raises(NotFound, match=r"App\(tasks="):
            await harness.spawn(echo, "x")
