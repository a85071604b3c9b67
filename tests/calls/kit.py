"""What the tests of calls share: crashes, and ways to force an order of events."""

import asyncio
from contextlib import asynccontextmanager, contextmanager, nullcontext

from perdure import Harness
from perdure.control.invariants import violations
from perdure.storage.stores import open_storage
from support import ask, tool_messages


@asynccontextmanager
async def opened(store, app, **options):
    """A harness whose store must be sound once it has closed."""
    async with Harness.open(store, app, **options) as harness:
        yield harness
    storage = await open_storage(store, read_only=True)
    try:
        assert await violations(storage) == []
    finally:
        await storage.close()


async def crash(harness):
    """Stop everything where it is. What was committed is stored, and nothing after it."""
    await harness._core.flush()
    harness._core.fail(RuntimeError("a simulated crash"))


class Stop:
    """A place in the code under test, where it waits until the test lets it go on."""

    def __init__(self):
        self.reached = asyncio.Event()
        self.released = asyncio.Event()

    async def __call__(self, *ignored):
        self.reached.set()
        await self.released.wait()

    def release(self):
        self.released.set()


class Source:
    """A source that serves the tools in a list, which the test may change."""

    name = "remote"

    def __init__(self, tools):
        self.tools = tools

    def connect(self):
        return nullcontext(self.tools)


@contextmanager
def held_writes(harness):
    """Commits queue up, and are stored when the block ends."""
    storage, stop = harness._core.storage, Stop()
    write = storage.write

    async def held(batch):
        await stop()
        await write(batch)

    storage.write = held
    try:
        yield stop
    finally:
        del storage.write
        stop.release()


def recorded_writes(harness):
    """The batches that are stored from now on."""
    storage, batches = harness._core.storage, []
    write = storage.write

    async def recorded(batch):
        await write(batch)
        batches.append(batch)

    storage.write = recorded
    return batches


async def begin(harness, conversation="main"):
    return await (await harness.conversation(conversation)).submit("go", request_id="first")


async def finish(harness):
    """The tool messages of the run that `begin` began, once it has ended."""
    await (await begin(harness)).wait(through_approvals=True)
    return await tool_messages(harness)


async def run(store, app, **options):
    async with opened(store, app, **options) as harness:
        return await finish(harness)


async def crash_at(stop, store, app, **options):
    """Crash when a stop is reached, and leave it open for the next process."""
    async with opened(store, app, **options) as harness:
        await begin(harness)
        await stop.reached.wait()
        await crash(harness)
    stop.release()


async def abort_at(stop, store, app, **options):
    async with opened(store, app, **options) as harness:
        submission = await begin(harness)
        await stop.reached.wait()
        await submission.abort()
        return await finish(harness)


async def subscribed(harness, **options):
    return (await harness.conversation("main")).events(**options)


async def until(stream, type, **fields):
    """The events up to the first of a type that has these fields."""
    events = []
    async for event in stream:
        events.append(event)
        if event.type == type and all(getattr(event, name) == value for name, value in fields.items()):
            return events
    raise AssertionError(f"no {type} came")


async def events_of(harness, **options):
    """Every event of one run."""
    async with await subscribed(harness, **options) as stream:
        await ask(harness)
        return await until(stream, "run_end", conversation_id="main")


async def calls_of(harness):
    return await harness.tasks(kind="perdure.tool")


def codes(result):
    return [note.code for note in result.diagnostics]
