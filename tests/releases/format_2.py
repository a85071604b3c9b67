"""The application whose unfinished work is in the stores of format 2. The stores are never written again.

For a new format, copy this file and run it: it writes a SQLite store and a dump of a PostgreSQL one.
"""

import asyncio
import re
import subprocess
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from random import Random
from secrets import token_hex

from msgspec import Struct, field

from perdure import Agent, App, Context, Document, Harness, HarnessClosed, Image, Notice, Retry, tool
from perdure.testing import ScriptedModel, VirtualClock, call, reply

SQLITE = Path(__file__).with_suffix(".db")
POSTGRES = Path(__file__).with_suffix(".sql")
START = 1_800_000_000
DAY = 86_400
# Large enough to be stored apart from its messages.
PHOTO = Image(b"\x89PNG\r\n\x1a\n" + Random(0).randbytes(2000))


class Notes(Struct):
    lines: list[str] = []


class Order(Struct):
    cents: int
    id: str = field(default_factory=token_hex)


class Source:
    name = "post"

    def __init__(self, *tools):
        self.tools = tools

    def connect(self):
        return nullcontext(self.tools)


NOTES = Document("notes", Notes, scope="conversation")
# Large enough to be stored as a base and the edits since.
BOOK_LINES = 100


def lines(count):
    return [f"line {number} " * 100 for number in range(count)]


def application(effects, *, hang):
    @tool(replay="idempotent", retry=Retry(None))
    async def tell(notice: Notice) -> None:
        if hang and notice.conversation_id == "owed":
            raise ConnectionError("the service is down")
        effects.append(f"tell {notice.conversation_id}: {notice.result.text if notice.result else 'approve?'}")

    @tool
    async def send() -> None:
        effects.append("send")
        if hang:
            await asyncio.Event().wait()

    @tool
    async def book(what: str) -> int:
        effects.append(f"book {what}")
        return 1041

    @tool(replay="idempotent")
    async def cancel(what: str, result: int) -> None:
        effects.append(f"cancel {what} {result}")

    @tool(approval=True, approval_timeout=7 * DAY)
    async def publish() -> None:
        effects.append("publish")

    @tool(replay="safe", needs=[book, cancel, publish])
    async def trip(ctx: Context) -> None:
        (await ctx.call(book.bind("train"), undo=cancel)).unwrap()
        (await ctx.call(publish.bind())).unwrap()
        raise LookupError("No hotel has a room.")

    @tool(replay="idempotent")
    async def order(ctx: Context, order: Order) -> None:
        effects.append(f"order under the same id: {order.id == await ctx.memo('id', lambda: order.id)}")
        if hang:
            await asyncio.Event().wait()

    @tool(approval=True)
    async def wire(cents: int) -> None:
        effects.append(f"wire {cents}")
        raise subprocess.TimeoutExpired("wire", 1)

    def script(request):
        if request.purpose == "summary":
            return "They said hello."
        if request.messages[-1].text == "work":
            return reply(call("send"), call("trip"), call("order", {"order": {"cents": 5}}))
        return f"{sum(block == PHOTO for message in request.messages for block in message.content)} photos"

    model = ScriptedModel(lambda _: reply(call("wire", {"cents": 5})))
    clerk = Agent(model, name="clerk", tools=[wire], max_turns=1)
    return App([Agent(ScriptedModel(script), tools=[Source(send), trip, order]), clerk], deliver=tell)


async def write(store):
    clock, effects = VirtualClock(start=START - 100 * DAY, autojump=False), []
    async with Harness.open(store, application(effects, hang=True), clock=clock, durability="full") as harness:
        await (await (await harness.conversation("pruned")).submit("hello", request_id="long ago")).wait()
        await harness.idle()
        clock.advance(100 * DAY)
        assert (await harness.prune(older_than=timedelta(days=90))).tasks

        old = await harness.conversation("old")
        for count in (1, 2, 3):
            async with harness.transaction() as tx:
                (await tx.document(NOTES, "old")).lines = lines(count)
                (await tx.document(NOTES, "old", key="book")).lines = lines(BOOK_LINES + count)
            await (await old.submit(["hello bees", PHOTO])).wait()
        await old.fork(at=(await old.runs())[1].id, id="fork")
        await old.schedule("0 0 * * *", "tick", key="daily", when_busy="skip")
        await (await (await harness.conversation("owed")).submit("hello")).wait()
        stopped = await (await harness.conversation("stopped", agent="clerk")).submit("pay")
        await harness.approve((await stopped.wait()).approvals[0].task_id, remember="conversation")
        await stopped.wait(through_approvals=True)
        main = await harness.conversation("main")
        await main.submit("work", request_id="first")
        await main.submit(["queued", PHOTO], request_id="second")
        while not {"send", "order under the same id: True", "tell main: approve?"} <= set(effects):
            await clock.settle()
        await clock.settle()
        harness._core.fail(HarnessClosed("crashed"))


if __name__ == "__main__":
    from servers import Postgres

    if SQLITE.exists() or POSTGRES.exists():
        raise SystemExit(f"{SQLITE.name} or {POSTGRES.name} exists. Delete both only if their format is unreleased.")
    asyncio.run(write(SQLITE))
    with Postgres() as server:
        database = server.new_database()
        asyncio.run(write(f"{database}?store=old"))
        dump = server._run("pg_dump", "--inserts", "--no-owner", database)
    POSTGRES.write_text(re.sub(r"(?m)^(--|\\).*\n|^\n", "", dump))
