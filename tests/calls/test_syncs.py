"""What a power cut must not take back is synced first, also when it is done for the second time."""

from uuid import uuid4

import pytest
from calls.kit import Stop, begin, calls_of, crash, crash_at, finish, opened
from core.rig import NOTES, Tap, echo, forever

from perdure import Agent, App, Context, DidNotHappen, Happened, Limits, on_run_end, tool
from perdure.testing import Scenario, ScriptedModel, call, explore_crashes
from support import ask, calling


@pytest.mark.parametrize(
    "options",
    [{"replay": "idempotent"}, {"replay": "unsafe", "reconcile": lambda: DidNotHappen()}],
    ids=["idempotent", "reconciled"],
)
async def test_a_reruns_intent_is_synced_before_its_effect(store, options):
    stop, started, seen = Stop(), [], []

    @tool(**options)
    async def send():
        started.append(True)
        if not stop.released.is_set():
            await (stop() if len(started) == 2 else forever())
        stored, synced = len(tap.batches), tap.synced
        # A read waits for every commit made so far, so an intent that was only queued would show now.
        await harness.tasks()
        seen.append({"synced": synced, "queued": len(tap.batches) - stored})

    agent = calling(call("send"), call("send"), tools=[send])
    await crash_at(stop, store, agent)
    # One at a time, so that the second intent can't ride on the sync with which recovery begins.
    async with opened(store, agent, resume=False, limits=Limits(concurrent_calls=1)) as harness:
        tap = Tap(harness)
        await harness.resume()
        await finish(harness)
    assert seen == [{"synced": True, "queued": 0}] * 2


@pytest.mark.parametrize("replay", ["unsafe", "idempotent"])
@pytest.mark.parametrize("step", ["memo", "transaction"])
async def test_no_power_cut_loses_the_reference_by_which_an_effect_is_found_again(step, replay):
    async def note_reference(tx):
        (await tx.document(NOTES)).lines.append(reference := uuid4().hex)
        return reference

    def scenario():
        paid = set()

        async def find(ctx: Context):
            kept = [await ctx.memo("reference", uuid4)] if step == "memo" else (await ctx.document(NOTES)).lines
            return Happened() if paid.intersection(kept) else DidNotHappen()

        @tool(replay=replay, reconcile=find if replay == "unsafe" else None)
        async def pay(ctx: Context):
            paid.add(await (ctx.memo("reference", uuid4) if step == "memo" else ctx.transaction(note_reference)))

        return Scenario(calling(call("pay"), tools=[pay]), effects=lambda: len(paid))

    assert (await explore_crashes(scenario)).power_cuts


@pytest.mark.parametrize("replay", ["safe", "unsafe"])
async def test_a_memo_by_which_no_effect_is_found_again_costs_no_sync(store, replay):
    seen = []

    @tool(replay=replay)
    async def act(ctx: Context):
        await ctx.memo("reference", uuid4)
        seen.append(tap.synced)

    async with opened(store, calling(call("act"), tools=[act])) as harness:
        tap = Tap(harness)
        await finish(harness)
    assert seen == [False]


@pytest.mark.parametrize("send", [begin, lambda h: h.spawn(echo, "hi", key="once")], ids=["request_id", "key"])
async def test_a_repeated_request_is_acknowledged_only_after_a_sync(store, send):
    """The writer that stored it may have died between the write and its sync."""
    app = App(calling(), tasks=[echo])
    async with opened(store, app, resume=False) as harness:
        first = await send(harness)
    async with opened(store, app, resume=False) as harness:
        tap = Tap(harness)
        assert (await send(harness)).id == first.id
        assert tap.batches and tap.synced


@pytest.mark.parametrize("timeout", [60, None])
async def test_a_request_for_approval_is_synced_so_that_its_id_never_goes_to_another_call(store, timeout):
    @tool(approval=True, approval_timeout=timeout)
    async def send():
        pass

    async with opened(store, calling(call("send"), tools=[send])) as harness:
        tap = Tap(harness)
        (approval,) = (await ask(harness)).approvals
    rows = [
        (batch.sync, batch.tasks[approval.task_id].body) for batch in tap.batches if approval.task_id in batch.tasks
    ]
    assert next(sync for sync, body in rows if b'"approval"' in body)


@pytest.mark.parametrize(
    ("options", "at_once"), [({}, True), ({"alone": True}, False), ({"rate_per_second": 100}, False)]
)
async def test_call_with_nothing_in_its_way_is_created_and_synced_with_its_intent(store, options, at_once):
    @tool(**options)
    async def send():
        pass

    async with opened(store, calling(call("send"), tools=[send])) as harness:
        tap = Tap(harness)
        await finish(harness)
        (made,) = await calls_of(harness)
    first = next(batch for batch in tap.batches if made.id in batch.tasks)
    assert (b'"started"' in first.tasks[made.id].body, first.sync) == (at_once, at_once)


async def test_runs_ending_is_synced_before_its_hook_hears_of_it_also_after_a_crash(store):
    stop, seen = Stop(), []

    @on_run_end
    async def tell(*_):
        seen.append(tap.synced)
        await stop()

    agent = Agent(ScriptedModel(["done"]), hooks=[tell])
    async with opened(store, agent) as harness:
        tap = Tap(harness)
        await begin(harness)
        await stop.reached.wait()
        await crash(harness)
    stop.release()
    async with opened(store, agent, resume=False) as harness:
        tap = Tap(harness)
        await harness.resume()
        await harness.idle()
    assert seen == [True, True]
