"""Unfinished work under code that has changed."""

import asyncio

import pytest
from core.rig import Tap, crash, forever, listener, notes, noting, opened, status, turns
from msgspec import Struct
from msgspec.structs import replace

from perdure import Agent, App, CannotMigrate, Context, Document, Harness, KeyConflict, StoreError, task, tool
from perdure.control import plans
from perdure.core import states
from perdure.testing import ScriptedModel, call
from support import calling, tool_messages


@task("job")
async def first(ctx: Context, name: str) -> str:
    token = await ctx.memo("token", lambda: "from version 1")
    await ctx.save(1)
    if name == "keyless":
        await ctx.sleep(0)
    await ctx.wait_signal("go")
    return token


STEPS = {1: lambda name, page: ([name], page + 10), 2: lambda names, page: ({"names": names}, page * 2)}


def third(migrations=STEPS, **options):
    @task("job", version=3, migrations=migrations, **options)
    async def job(ctx: Context, input: dict[str, list[str]]) -> list:
        await ctx.wait_signal("go")
        return [input, ctx.checkpoint, await ctx.memo("token", lambda: "from version 3")]

    return job


async def leave_waiting(store, definition=first, input="ada", signal=True):
    async with opened(store, definition) as harness:
        id = (await harness.spawn(definition, input)).id
        await harness.idle()
    if signal:
        async with opened(store, resume=False) as harness:
            await harness.signal(id, "go")
    return id


async def after_running(store, id, *tasks):
    async with opened(store, *tasks) as harness:
        await harness.idle()
        return await harness.task(id)


async def test_old_record_is_migrated_step_by_step_and_keeps_its_keyed_steps(store):
    record = await after_running(store, await leave_waiting(store), third())
    assert (record.version, record.outcome.result) == (3, [{"names": ["ada"]}, 22, "from version 1"])


async def test_reading_and_waiting_never_migrate(store):
    record = await after_running(store, await leave_waiting(store, signal=False), third())
    assert (record.status, record.version, record.input, record.checkpoint) == ("waiting", 1, "ada", 1)


@pytest.mark.parametrize(("commits", "stored"), [(0, (1, "pending", 1)), (1, (3, "running", 22))])
async def test_migration_is_stored_with_the_first_run_and_so_applies_once(store, commits, stored):
    id = await leave_waiting(store)
    async with opened(store, third(), resume=False) as harness:
        Tap(harness).crash_after = commits
        await harness.resume()
        with pytest.raises(StoreError):
            await harness.idle()
    async with opened(store, resume=False) as harness:
        record = await harness.task(id)
        assert (record.version, record.status, record.checkpoint) == stored
    assert (await after_running(store, id, third())).outcome.result[1] == 22


@task("job")
async def retyped(ctx: Context, number: int) -> None:
    pytest.fail("It ran with an input that doesn't fit.")


@pytest.mark.parametrize(
    ("wrong", "input", "reason"),
    [
        ([], "ada", "no task of kind 'job'"),
        ([third({1: STEPS[1]})], "ada", "no migration from version 2"),
        ([third(STEPS | {2: lambda input, checkpoint: 1 / 0})], "ada", "ZeroDivisionError"),
        ([third(STEPS | {2: lambda input, checkpoint: None})], "ada", "must return (input, checkpoint)"),
        ([third(STEPS | {2: lambda input, checkpoint: (0, 0)})], "ada", "its input doesn't fit"),
        ([third()], "keyless", "compatible_steps=[1, 2]"),
        ([retyped], "ada", "raise the task's version"),
    ],
)
async def test_task_that_cannot_run_is_stalled_unchanged_until_the_right_code_is_back(store, wrong, input, reason):
    id = await leave_waiting(store, input=input)
    for _ in range(2):
        record = await after_running(store, id, *wrong)
        assert (record.status, record.version, record.input, record.checkpoint) == ("stalled", 1, input, 1)
        assert reason in record.reason
    assert (await after_running(store, id, first)).outcome.result == "from version 1"


async def test_record_newer_than_the_code_is_stalled(store):
    id = await leave_waiting(store, third(), {"names": []})
    assert "newer than this code" in (await after_running(store, id, first)).reason
    assert (await after_running(store, id, third())).outcome.status == "completed"


async def test_keyless_steps_that_are_declared_compatible_let_a_migration_through(store):
    id = await leave_waiting(store, input="keyless")
    assert (await after_running(store, id, third(compatible_steps=[1, 2]))).outcome.status == "completed"


@pytest.mark.parametrize(("compatible", "ending"), [([], "orphaned"), ([1], "aborted")])
async def test_keyless_steps_of_on_abort_must_be_declared_compatible_too(store, compatible, ending):
    async def old(ctx: Context, _: None) -> None:
        await ctx.transaction(noting("refunded"))
        await crash(harness)

    async def new(ctx: Context, _: None) -> None:
        for note in ["refunded", "logged"] if compatible else ["logged", "refunded"]:
            await ctx.transaction(noting(note))

    async def order(ctx: Context, _: None) -> None:
        await ctx.wait_signal("go")

    async with opened(store, before := task("order", on_abort=old)(order)) as harness:
        handle = await harness.spawn(before, None)
        with pytest.raises(StoreError):
            await harness.abort(handle.id)
            await handle.wait()
    after = task("order", on_abort=new, version=2, migrations={1: lambda *same: same}, compatible_steps=compatible)
    async with opened(store, after(order), resume=False) as harness:
        (step,) = await plans.plan(harness._runtime)
        assert ("compatible_steps=[1]" in step.detail) == (not compatible)
        await harness.resume()
        await harness.idle()
        assert await notes(harness) == (["refunded", "logged"] if compatible else ["refunded"])
        assert await status(harness, handle.id) == ending


@pytest.mark.parametrize("wrong", [[], [third({})]])
async def test_aborting_a_stalled_task_orphans_it(store, wrong):
    id = await leave_waiting(store)
    async with opened(store, *wrong) as harness:
        await harness.idle()
        assert await harness.abort(id) == "stalled"
        await harness.idle()
        assert await status(harness, id) == "orphaned"


async def test_stalled_child_does_not_hold_up_the_report_of_an_interrupted_caller(store, clock):
    @tool
    async def send(ctx: Context) -> None:
        """Send."""
        await ctx.spawn(listener, "n")
        await forever()

    agent = calling(call("send"), tools=[send])
    async with opened(store, listener, agent=agent, clock=clock) as harness:
        await (await harness.conversation("main")).submit("go")
        await clock.settle()
        child = list(harness._core.tree.tasks.values())[-1]
        with harness._core.commit() as commit:
            commit.put(
                replace(child, status="stalled", wait=None, stall="the application has no task of kind 'listener'")
            )
        await crash(harness)
    async with opened(store, agent=agent) as harness:
        await harness.idle()
        assert await status(harness, child.id) == "orphaned"
        assert "was interrupted" in (await tool_messages(harness))[0].text


class Name(Struct):
    name: str = ""


class Names(Struct):
    names: list[str] = []


OLD = Document("people", Name, scope="store")
RENAMING = {1: lambda old: {"all": [old["name"]]}, 2: lambda old: {"names": old["all"]}}
NEW = Document("people", Names, scope="store", version=3, migrations=RENAMING)


async def read(harness, document):
    async with harness.transaction() as tx:
        return await tx.document(document)


async def test_document_is_migrated_when_it_changes_and_never_by_reading(store):
    async with opened(store) as harness:
        async with harness.transaction() as tx:
            (await tx.document(OLD)).name = "ada"
        assert await read(harness, NEW) == Names(["ada"])
        assert await read(harness, OLD) == Name("ada")
        async with harness.transaction() as tx:
            (await tx.document(NEW)).names.append("bo")
        assert await read(harness, NEW) == Names(["ada", "bo"])
        with pytest.raises(CannotMigrate, match="newer than this code"):
            await read(harness, OLD)


async def test_task_that_needs_a_document_it_cannot_migrate_is_stalled_until_it_can(store):
    def reading(document):
        @task("reader")
        async def reader(ctx: Context, _: None) -> Names:
            return await ctx.transaction(lambda tx: tx.document(document), type=Names)

        return reader

    broken = reading(Document("people", Names, scope="store", version=3, migrations={1: lambda old: 1 / 0}))
    async with opened(store, broken) as harness:
        async with harness.transaction() as tx:
            (await tx.document(OLD)).name = "ada"
        id = (await harness.spawn(broken, None)).id
        await harness.idle()
        assert "Document 'people' can't be used" in (await harness.task(id)).reason
    assert (await after_running(store, id, reading(NEW))).outcome.result == {"names": ["ada"]}


async def test_waiter_of_a_queued_input_learns_that_it_is_stalled_once_its_turn_comes(store):
    go = asyncio.Event()

    async def answer(request):
        await go.wait()
        return "hello"

    async with opened(store, agent=Agent(ScriptedModel(answer))) as harness:
        chat = await harness.conversation("main")
        await chat.submit("first")
        queued = await chat.submit("second")
        with harness._core.commit() as commit:
            commit.put(states.stall(harness._core.tree.tasks[queued.id], "it lacks something", 0))
        await harness.tasks()
        waiting = asyncio.create_task(queued.wait())
        await turns()
        go.set()
        assert (await waiting).reason == "stalled"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("with_code", [True, False])
@pytest.mark.parametrize("old_wait", [lambda ctx: ctx.wait_signal("old"), lambda ctx: ctx.sleep(86_400, key="old")])
async def test_signal_reaches_a_task_whose_new_code_waits_for_another_key(store, clock, version, with_code, old_wait):
    @task("job")
    async def old(ctx: Context, _: None) -> None:
        await old_wait(ctx)

    @task("job", version=version, migrations={1: lambda *pair: pair} if version == 2 else {})
    async def new(ctx: Context, _: None) -> int:
        return await ctx.wait_signal("new", int)

    async with opened(store, old, clock=clock) as harness:
        id = (await harness.spawn(old, None)).id
        await clock.settle()
    async with opened(store, new, clock=clock, resume=with_code) as harness:
        assert await harness.signal(id, "new", 3) == "delivered"
        await clock.settle()
    async with opened(store, new, clock=clock) as harness:
        await clock.settle()
        record = await harness.task(id)
        assert record.status == "terminal" and record.outcome.result == 3


async def test_key_gives_the_same_task_whatever_order_its_migration_gave_the_input(store):
    @task("job", version=2, migrations={1: lambda name, page: ({"name": name, "count": 1}, page)})
    async def second(ctx: Context, input: dict) -> None: ...

    async with opened(store, first) as harness:
        id = (await harness.spawn(first, "ada", key="k")).id
        await harness.idle()
    async with opened(store, second) as harness:
        await harness.signal(id, "go")
        await harness.idle()
        assert (await harness.spawn(second, {"name": "ada", "count": 1}, key="k")).id == id
        with pytest.raises(KeyConflict):
            await harness.spawn(second, {"name": "ada", "count": True}, key="k")


class Guest(Struct):
    name: str


class Party(Struct):
    name: str
    seats: int = 1


async def test_key_gives_the_same_task_though_its_migration_left_a_default_out(store):
    @task("job", version=2, migrations={1: lambda name, page: ({"name": name}, page)})
    async def second(ctx: Context, input: Party) -> None: ...

    async with opened(store, first) as harness:
        id = (await harness.spawn(first, "ada", key="k")).id
        await harness.idle()
    async with opened(store, second) as harness:
        await harness.signal(id, "go")
        await harness.idle()
        assert (await harness.spawn(second, Party("ada"), key="k")).id == id
        with pytest.raises(KeyConflict):
            await harness.spawn(second, Party("ada", 2), key="k")


async def test_rerun_gets_its_child_though_the_inputs_type_has_gained_a_default(store):
    def family(type):
        @task("child")
        async def child(ctx: Context, input: type) -> str:
            return input.name

        @task("parent")
        async def parent(ctx: Context, _: None) -> str:
            handle = await ctx.spawn(child, type("ada"))
            await ctx.wait_signal("go")
            return await handle.wait()

        return parent, child

    async with opened(store, *(old := family(Guest))) as harness:
        id = (await harness.spawn(old[0], None)).id
        await harness.idle()
    async with opened(store, *family(Party)) as harness:
        await harness.signal(id, "go")
        await harness.idle()
        assert (await harness.task(id)).outcome.result == "ada"
        assert len(await harness.tasks(kind="child")) == 1


@pytest.mark.parametrize("in_a_loop", [False, True])
async def test_document_that_cannot_be_migrated_stalls_its_reader_from_inside_a_task_group(store, in_a_loop):
    old, mistaken = (Document("tone", dict, scope="store", version=version) for version in (1, 2))

    def reading(tone):
        async def read(ctx):
            async with asyncio.TaskGroup() as group:
                found = group.create_task(ctx.document(tone))
            return found.result()["is"]

        @task("reader")
        async def reader(ctx: Context, _: None) -> str:
            return await read(ctx)

        return reader, App(Agent(ScriptedModel([]), loop=read), tasks=[reader])

    reader, app = reading(mistaken)
    async with Harness.open(store, app) as harness:
        async with harness.transaction() as tx:
            (await tx.document(old))["is"] = "dry"
        work = await ((await harness.conversation()).submit("go") if in_a_loop else harness.spawn(reader, None))
        await harness.idle()
        assert await status(harness, work.id) == "stalled"
    async with Harness.open(store, reading(old)[1]) as harness:
        await harness.idle()
        assert (await harness.task(work.id)).outcome.status == "completed"


@pytest.mark.parametrize(("fields", "ending"), [({}, "completed"), ({"seats": 2}, "failed")])
async def test_rerun_gets_its_call_back_though_an_arguments_type_has_gained_a_default(store, fields, ending):
    booked = []

    def booking(type, **fields):
        @tool
        async def book(party: type) -> None:
            booked.append(party.name)

        @task("trip")
        async def trip(ctx: Context, _: None) -> None:
            await ctx.call(book.bind(type("ada", **fields)))
            await ctx.wait_signal("go")

        return trip, App(tasks=[trip], tools=[book])

    trip, app = booking(Guest)
    async with Harness.open(store, app) as harness:
        id = (await harness.spawn(trip, None)).id
        await harness.idle()
    async with Harness.open(store, booking(Party, **fields)[1]) as harness:
        await harness.signal(id, "go")
        await harness.idle()
        assert ((await harness.task(id)).outcome.status, booked) == (ending, ["ada"])


@pytest.mark.parametrize(
    ("fields", "rooms", "reason"),
    [({}, {0, 8}, None), ({}, set(range(8, -1, -8)), None), ({"seats": 2}, {0, 8}, "faulted")],
)
async def test_loop_gets_its_call_back_despite_a_new_default_or_a_sets_order(store, fields, rooms, reason):
    booked = []

    @tool(approval=True)
    async def confirm() -> None: ...

    def booking(type, rooms, **fields):
        @tool
        async def book(party: type, rooms: set[int]) -> None:
            booked.append(party.name)

        async def trip(loop):
            await loop.call("book", {"party": type("ada", **fields), "rooms": rooms})
            await loop.call("confirm")

        return Agent(ScriptedModel([]), tools=[book, confirm], loop=trip)

    async with Harness.open(store, booking(Guest, {0, 8})) as harness:
        submission = await (await harness.conversation()).submit("Book")
        (waiting,) = (await submission.wait()).approvals
    async with Harness.open(store, booking(Party, rooms, **fields)) as harness:
        await harness.approve(waiting.task_id)
        result = await (await harness.submission(submission.id)).wait(through_approvals=True)
        assert (result.reason, booked) == (reason, ["ada"])
