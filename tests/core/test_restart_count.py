"""Which crashes count against a task, to the exact number, and what recovery and an abort leave alone."""

import asyncio
from contextlib import suppress

import pytest
from core.rig import crash, forever, opened, status

from perdure import Context, task
from perdure.core import states
from perdure.core.tree import Tree
from perdure.storage.records import Outcome, Task, Wait
from perdure.storage.upkeep import FROM_BACKUP


def record(id="t1", status="running", **fields):
    return Task(id, "kind", status, 0, **fields)


@pytest.mark.parametrize(("limit", "first"), [(1, 1), (3, 1), (4, 2), (5, 3)])
def test_last_two_tries_are_suspect_but_never_the_first(limit, first):
    assert [n for n in range(6) if states.is_suspect(record(restarts=n), limit)] == list(range(first, 6))


def test_progress_clears_the_count_and_a_signal_that_nobody_waits_for_does_not():
    found = record(status="waiting", wait=Wait(signals=("wanted",)), restarts=3)
    assert states.signalled(found, "wanted") == record(status="pending")
    assert states.signalled(found, "other") == found
    assert states.child_ended(found) == record(status="waiting", wait=found.wait)
    assert states.child_ended(record(status="waiting", wait=Wait(children=True))) == record(status="pending")


def test_cleanup_of_a_task_that_is_given_up_or_aborted_counts_from_nothing():
    found = record(restarts=5)
    assert states.give_up(found, Tree([found])) == [record(marked="restart_limit")]
    assert states.mark([found], Tree([found])) == [record(marked="aborted")]


@pytest.mark.parametrize(
    ("found", "replays", "becomes"),
    [
        ({"status": "running"}, True, ("pending", 3)),
        ({"status": "waiting", "wait": Wait(eager=True, busy=True)}, True, ("pending", 3)),
        ({"status": "waiting", "wait": Wait(eager=True)}, True, ("pending", 2)),
        ({"status": "waiting", "wait": Wait()}, False, ("pending", 2)),
        ({"status": "waiting", "wait": Wait()}, True, None),
        ({"status": "pending"}, False, None),
        ({"status": "stalled", "stall": "its code is missing"}, True, ("pending", 2)),
        ({"status": "stalled", "stall": FROM_BACKUP}, True, None),
    ],
)
def test_recovery_counts_one_crash_against_work_that_was_going_on(found, replays, becomes):
    ending = record("t1", "completing", outcome=Outcome("completed"))
    changed = states.recover(Tree([ending, record("t2", restarts=2, **found)]), lambda _: replays, 5)
    assert [(each.status, each.restarts) for each in changed] == ([becomes] if becomes else [])


@pytest.mark.parametrize("replays", [True, False])
def test_recovery_aborts_the_work_below_a_task_only_if_that_cannot_run_again(replays):
    tree = Tree([record("t1"), record("t2", owner="t1")])
    _, child = states.recover(tree, lambda _: replays, 5)
    assert (child.restarts, child.marked) == ((1, None) if replays else (0, "aborted"))


def test_abort_leaves_cleanup_an_earlier_mark_and_a_fixed_outcome_alone():
    tasks = [
        record("t1"),
        record("t2", owner="t1", tie="cleanup"),
        record("t3", owner="t1", marked="restart_limit"),
        record("t4", "completing", owner="t1", outcome=Outcome("completed")),
        record("t5", owner="t4"),
    ]
    assert [each.id for each in states.mark(tasks[:1], Tree(tasks))] == ["t1", "t5"]


@pytest.mark.parametrize(("now", "phase"), [(9, None), (10, "run"), (11, "run")])
def test_sleeper_is_ready_from_the_very_moment_of_its_deadline(now, phase):
    found = record(status="waiting", wait=Wait(deadline=10))
    assert states.phase(found, Tree([found]), now) == phase


async def test_suspects_run_one_at_a_time_and_other_reruns_side_by_side(store, clock):
    running = []

    @task("worker")
    async def worker(ctx: Context, _: None) -> None:
        running[-1] += 1
        await forever()

    for _ in range(4):
        running.append(0)
        async with opened(store, worker, clock=clock) as harness:
            for key in "ab":
                await harness.spawn(worker, None, key=key)
            await clock.settle()
            await crash(harness)
    assert running == [2, 2, 2, 1]


async def sleeps_beside_work(ctx):
    async with asyncio.TaskGroup() as group:
        group.create_task(forever())
        await ctx.sleep(60)


@pytest.mark.parametrize(
    ("wait", "ending"),
    [
        (lambda ctx: ctx.sleep(60), "aborted"),
        (lambda ctx: ctx.wait_signal("never", timeout=60), "aborted"),
        (sleeps_beside_work, "failed"),
    ],
)
async def test_crashes_while_on_abort_only_waits_are_not_counted(store, clock, wait, ending):
    cleaned = []

    async def clean_up(ctx, _):
        with suppress(TimeoutError):
            await wait(ctx)
        cleaned.append(True)

    @task("order", on_abort=clean_up)
    async def order(ctx: Context, _: None) -> None:
        await forever()

    for _ in range(7):
        async with opened(store, order, clock=clock) as harness:
            id = (await harness.spawn(order, None, key="k")).id
            await harness.abort(id)
            await clock.settle()
            await crash(harness)
    async with opened(store, order, clock=clock) as harness:
        await clock.settle()
        clock.advance(60)
        await harness.idle()
        assert (await status(harness, id), cleaned) == (ending, [True] * (ending == "aborted"))


async def test_crashes_before_an_abort_are_not_counted_against_on_abort(store, clock):
    cleaned = []

    async def clean_up(ctx, _):
        cleaned.append(True)

    @task("order", on_abort=clean_up)
    async def order(ctx: Context, _: None) -> None:
        await forever()

    for _ in range(5):
        async with opened(store, order, clock=clock) as harness:
            id = (await harness.spawn(order, None, key="k")).id
            await clock.settle()
            await crash(harness)
    async with opened(store, order, clock=clock, resume=False) as harness:
        await harness.abort(id)
        await harness.resume()
        await harness.idle()
        assert (await status(harness, id), cleaned) == ("aborted", [True])
