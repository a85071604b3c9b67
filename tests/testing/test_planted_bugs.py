"""Bugs as people write them, each with the report that it must get, and sound programs that look like them."""

import asyncio
import contextlib
import datetime
import functools
import json
import random
import secrets
import sqlite3
import sys
import threading
import time
import uuid

import pytest

from perdure import (
    Agent,
    App,
    Context,
    Diagnostic,
    Happened,
    ToolOutput,
    after_tool,
    before_tool,
    on_run_end,
    on_run_start,
    task,
    tool,
)
from perdure.models import ModelError
from perdure.testing import Advance, ReplayViolation, Scenario, ScriptedModel, call, explore_crashes, reply
from support import calling

BUGS, SOUND = [], []


def bug(code, *words):
    return lambda scenario: BUGS.append(pytest.param(scenario, code, words, id=scenario.__name__)) or scenario


def sound(scenario):
    SOUND.append(scenario)
    return scenario


class Bank:
    """A receiver that drops a key that it has seen."""

    def __init__(self):
        self.keys, self.charges = set(), []

    def charge(self, key, what="rent"):
        if key not in self.keys:
            self.keys.add(key)
            self.charges.append(what)


def using(main, effects, *others, hooks=(), **options):
    return Scenario(calling(call(main.name), tools=[main, *others], hooks=hooks), effects=lambda: effects, **options)


def unsafe(act):
    @tool
    async def send(to: str = "ada") -> None:
        act(to)

    return send


def retrying(send, arguments=dict):
    @tool(replay="safe")
    async def insist(ctx: Context) -> None:
        for attempt in range(3):
            if not (await ctx.call("send", arguments(), key=f"try-{attempt}")).is_error:
                break

    return insist


def spawning(job, effects, *tools):
    return Scenario(App(tasks=[job], tools=tools), [lambda harness: harness.spawn(job, 3, key="j")], lambda: effects)


# Something happens more often


@bug("extra-effect", "tool send was called again", "effect is unknown")
def retry_under_a_new_key():
    paid = []
    send = unsafe(paid.append)
    return using(retrying(send), paid, send)


@bug("extra-effect", "tool send was called again")
def retry_whose_receipts_are_random():
    paid = {}
    send = unsafe(lambda to: paid.update({secrets.token_urlsafe(): to}))
    return using(retrying(send), paid, send)


@bug("extra-effect", "tool send was called again")
def retry_that_debits_a_balance():
    account = {"balance": 100}
    send = unsafe(lambda to: account.update(balance=account["balance"] - 5))
    return using(retrying(send), account, send)


@bug("extra-effect", "tool send was called again")
def retry_seen_in_one_of_two_lists():
    paid, mails = [], []
    send = unsafe(paid.append)
    return using(retrying(send), (paid, mails), send)


@bug("extra-effect", "tool backup was called again")
def second_provider_after_an_unknown_effect():
    outbox = []

    @tool
    async def backup() -> None:
        outbox.append("ada")

    @tool(replay="safe")
    async def notify(ctx: Context) -> None:
        if (await ctx.call("send")).is_error:
            await ctx.call("backup")

    return using(notify, outbox, unsafe(outbox.append), backup)


@bug("extra-effect", "the run_end hook deliver", "run.id")
def hook_sends_the_reply():
    outbox = []

    async def deliver(run, result):
        outbox.append(result.text)

    return Scenario(Agent(ScriptedModel(["hello"]), hooks=[on_run_end(deliver)]), effects=lambda: outbox)


@bug("extra-effect", "the run_start hook")
def hook_takes_a_credit():
    account = {"credits": 10}
    hook = on_run_start(lambda run: account.update(credits=account["credits"] - 1))
    return Scenario(Agent(ScriptedModel(["hello"]), hooks=[hook]), effects=lambda: account)


@bug("extra-effect", "the after_tool hook bill")
def hook_bills_for_each_call():
    bills = []

    def bill(call, result):
        bills.append((call.name, uuid.uuid4().hex))

    return using(unsafe(len), bills, hooks=[after_tool(bill)])


def submitting(request_id):
    outbox = []

    async def host(harness):
        await (await harness.conversation("main")).submit("go", request_id=request_id())

    model = ScriptedModel(lambda request: "done" if request.turn else reply(call("send")))
    return Scenario(Agent(model, tools=[unsafe(outbox.append)]), [host], lambda: outbox)


@bug("extra-effect", "the host submitted an input again", "request_id")
def host_gives_no_request_id():
    return submitting(lambda: None)


@bug("extra-effect", "the host submitted an input again", "clock")
def host_takes_its_request_id_from_the_date():
    return submitting(lambda: f"report-{datetime.date.today()}")


def keyed_by(key):
    bank = Bank()

    @tool(replay="idempotent")
    async def pay(ctx: Context) -> None:
        bank.charge(key(ctx))

    return using(pay, bank.charges)


@bug("repeated-effect", "from the clock", "down_seconds=")
def key_from_the_harness_clock():
    return keyed_by(lambda ctx: f"rent-{ctx.now()}")


@bug("repeated-effect", "from the clock", "down_seconds=")
def key_from_the_system_clock():
    return keyed_by(lambda ctx: f"rent-{time.time() // 86_400}")


@bug("repeated-effect", "declared idempotent")
def key_at_random():
    return keyed_by(lambda ctx: uuid.uuid4())


@bug("changed-call", "ctx.memo")
def nested_key_from_the_clock():
    outbox = []

    @tool(replay="safe")
    async def daily(ctx: Context) -> None:
        await ctx.call("send", key=f"day-{ctx.now() // 86_400}")

    return using(daily, outbox, unsafe(outbox.append))


@bug("repeated-effect", "tool send reaches line")
def plain_tool_sends_and_then_marks():
    outbox, seen = [], set()

    @tool(replay="idempotent")
    def send(ctx: Context) -> None:
        if ctx.idempotency_key not in seen:
            outbox.append("mail")
            seen.add(ctx.idempotency_key)

    return using(send, outbox)


@bug("repeated-effect", "tool send reaches line")
def decorated_tool_sends_and_then_marks_under_a_lock():
    outbox, seen, lock = [], set(), threading.Lock()

    def logged(function):
        @functools.wraps(function)
        async def wrapper(*arguments, **options):
            return await function(*arguments, **options)

        return wrapper

    @tool(replay="idempotent", timeout=5)
    @logged
    async def send(ctx: Context) -> None:
        with lock:
            if ctx.idempotency_key not in seen:
                outbox.append("mail")
                seen.add(ctx.idempotency_key)

    return using(send, outbox)


@bug("extra-effect", "the run_end hook deliver reaches line")
def hook_sends_and_then_marks():
    outbox, seen = [], set()

    def deliver(run, result):
        if run.id not in seen:
            outbox.append(result.text)
            seen.add(run.id)

    return Scenario(Agent(ScriptedModel(["hello"]), hooks=[on_run_end(deliver)]), effects=lambda: outbox)


@bug("repeated-effect", "declared safe")
def safe_tool_appends_to_a_log():
    log = []

    @tool(replay="safe")
    def search() -> None:
        log.append("searched")

    return using(search, log)


# Something doesn't happen, and nobody is told


@bug("lost-effect", "tool send ended well", "noted before the effect")
def tool_marks_and_then_sends():
    outbox, seen = [], set()

    @tool(replay="idempotent")
    async def send(ctx: Context) -> None:
        if ctx.idempotency_key not in seen:
            seen.add(ctx.idempotency_key)
            outbox.append("mail")

    return using(send, outbox)


@bug("lost-effect", "tool send ended well")
def plain_tool_marks_and_then_sends_beside_an_unsafe_one():
    outbox, seen = [], set()

    @tool(replay="idempotent")
    def send(ctx: Context) -> None:
        if ctx.idempotency_key not in seen:
            seen.add(ctx.idempotency_key)
            outbox.append("mail")

    @tool
    async def log() -> None:
        outbox.append("logged")

    return Scenario(calling(call("send"), call("log"), tools=[send, log]), effects=lambda: outbox)


@bug("lost-effect", "tool transfer ended well")
def transfer_is_taken_for_done_by_its_first_half():
    books = {"debits": {}, "credits": {}}

    @tool(replay="idempotent")
    async def transfer(ctx: Context) -> None:
        if ctx.idempotency_key not in books["debits"]:
            books["debits"][ctx.idempotency_key] = 5
            books["credits"][ctx.idempotency_key] = 5

    return using(transfer, books)


@bug("lost-effect", "tool book ended well", "reconcile")
def reconcile_looks_at_the_first_of_two_effects():
    done = []

    @tool(reconcile=lambda: Happened() if done else None)
    def book() -> None:
        done.append("flight")
        done.append("hotel")

    return using(book, done)


@bug("lost-effect", "the run_end hook deliver never happened")
def hook_marks_and_then_sends():
    outbox, seen = [], set()

    def deliver(run, result):
        if run.id not in seen:
            seen.add(run.id)
            outbox.append(result.text)

    return Scenario(Agent(ScriptedModel(["hello"]), hooks=[on_run_end(deliver)]), effects=lambda: outbox)


@bug("lost-effect", "Give each call a key")
def checkpoint_shifts_keyless_calls():
    outbox = []

    @task("nag")
    async def nag(ctx: Context, times: int) -> None:
        for number in range(ctx.checkpoint or 0, times):
            await ctx.call("send")
            await ctx.save(number + 1)

    return spawning(nag, outbox, unsafe(outbox.append))


@bug("lost-effect", "done before it is")
def checkpoint_comes_before_the_work():
    outbox = []

    @task("mail")
    async def mail(ctx: Context, people: int) -> None:
        for number in range(ctx.checkpoint or 0, people):
            await ctx.save(number + 1)
            await ctx.call("send", {"to": f"user{number}"}, key=f"k{number}")

    return spawning(mail, outbox, unsafe(outbox.append))


# The scenario faults


@bug("faulted-run", "a run faulted", "KeyError", "none is needed")
def loop_has_a_typo():
    async def loop(loop):
        return {}["text"]

    return Scenario(Agent(ScriptedModel(["hello"]), loop=loop))


@bug("faulted-run", "The script has 1 replies", "none is needed")
def script_is_too_short():
    outbox = []
    return Scenario(Agent(ScriptedModel([reply(call("send"))]), tools=[unsafe(outbox.append)]), effects=lambda: outbox)


@bug("faulted-run", "the scripted model faulted", "JSONDecodeError")
def script_cannot_read_an_interrupted_result():
    @tool
    async def count() -> int:
        return 1

    def script(request):
        return str(json.loads(request.messages[-1].text)) if request.turn else reply(call("count"))

    return Scenario(Agent(ScriptedModel(script), tools=[count]))


@bug("faulted-run", "task job faulted")
def task_returns_what_cannot_be_stored():
    @task("job")
    async def job(ctx: Context, number: int):
        return object()

    return spawning(job, [])


# Sound programs


@sound
def key_of_the_call_to_a_receiver_that_is_not_one_line():
    return keyed_by(lambda ctx: ctx.idempotency_key)


@sound
def host_gives_a_request_id():
    return submitting(lambda: "first")


@sound
def hooks_whose_receiver_drops_repeats():
    bank = Bank()
    hooks = [on_run_end(lambda run, result: bank.charge(run.id)), before_tool(lambda call: bank.charge(call.task_id))]
    return using(unsafe(len), bank.charges, hooks=hooks)


@sound
def time_is_kept_in_a_memo_and_shown_in_the_effects():
    bank, world = Bank(), {}

    @tool(replay="idempotent")
    async def pay(ctx: Context) -> None:
        bank.charge(await ctx.memo("when", ctx.now))
        world.setdefault(ctx.idempotency_key, {"at": ctx.now(), "luck": random.random(), "id": secrets.token_urlsafe()})

    return using(pay, (bank.charges, world))


@sound
def rerun_writes_a_later_time():
    rows = {}

    @tool(replay="idempotent")
    async def upsert(ctx: Context) -> None:
        rows["ada"] = {"at": ctx.now(), "day": str(datetime.date.fromtimestamp(ctx.now()))}

    return using(upsert, rows)


@sound
def failure_is_announced_by_the_tool_that_announces_all():
    outbox, paid = Bank(), []

    @tool(replay="idempotent")
    async def tell(ctx: Context, text: str) -> None:
        outbox.charge(ctx.idempotency_key, text)

    @tool(replay="safe")
    async def order(ctx: Context) -> None:
        await ctx.call("tell", {"text": "ordering"})
        if (await ctx.call("send")).is_error:
            await ctx.call("tell", {"text": "please look"})
            await ctx.call("tell", {"text": "sorry"})

    return using(order, {"mails": outbox.charges, "paid": paid}, tell, unsafe(paid.append))


@sound
def two_writes_in_one_transaction():
    db = sqlite3.connect(":memory:")
    db.executescript("CREATE TABLE keys (key PRIMARY KEY); CREATE TABLE mails (text)")

    @tool(replay="idempotent")
    async def send(ctx: Context) -> None:
        with contextlib.suppress(sqlite3.IntegrityError), db:
            db.execute("INSERT INTO keys VALUES (?)", [ctx.idempotency_key])
            db.execute("INSERT INTO mails VALUES ('mail')")

    return Scenario(calling(call("send"), tools=[send]), effects=lambda: db.execute("SELECT * FROM mails").fetchall())


@sound
def plain_tool_writes_under_a_lock():
    rows, lock = {}, threading.Lock()

    @tool(replay="idempotent")
    def put(ctx: Context) -> None:
        assert not lock.locked()
        with lock:
            rows["first"] = "a"
            try:
                rows["second"] = "b"
            except KeyError:
                return

    return using(put, rows, check=lambda _: lock.locked() and pytest.fail("the lock is held"))


@sound
def checkpoint_beside_keyed_calls():
    outbox = []

    @task("nag")
    async def nag(ctx: Context, times: int) -> None:
        for number in range(ctx.checkpoint or 0, times):
            await ctx.call("send", key=f"k{number}")
            await ctx.save(number + 1)

    return spawning(nag, outbox, unsafe(outbox.append))


@sound
def reminders_until_a_deadline():
    outbox = []

    @task("nag")
    async def nag(ctx: Context, days: int) -> None:
        await ctx.call("send")
        try:
            await ctx.wait_signal("paid", timeout=days * 86_400)
        except TimeoutError:
            await ctx.call("send")

    async def pay(harness):
        await harness.signal((await harness.spawn(nag, 3, key="j")).id, "paid")

    inputs = [lambda harness: harness.spawn(nag, 3, key="j"), pay]
    return Scenario(App(tasks=[nag], tools=[unsafe(outbox.append)]), inputs, lambda: outbox)


@sound
def schedule_that_ticks():
    outbox = []

    async def host(harness):
        await (await harness.conversation("main")).schedule("0 9 * * *", "go", key="daily")

    model = ScriptedModel(lambda request: "done" if request.turn else reply(call("send")))
    return Scenario(Agent(model, tools=[unsafe(outbox.append)]), [host, Advance(86_400)], lambda: outbox)


@sound
def person_approves_a_repeat():
    outbox = []
    model = ScriptedModel(lambda r: reply(call("send")) if not r.turn or r.messages[-1].is_error else "done")
    return Scenario(Agent(model, tools=[unsafe(outbox.append)]), effects=lambda: outbox, approve=lambda _: True)


@sound
def tool_always_loses_its_answer():
    outbox = []

    @tool
    def send() -> ToolOutput:
        outbox.append("mail")
        return ToolOutput(is_error=True, diagnostics=[Diagnostic("error", "interrupted", "The line went dead.")])

    return using(send, outbox)


@sound
def model_is_down_on_purpose():
    def down(request):
        raise ModelError("down")

    return Scenario(Agent(ScriptedModel(down)))


@pytest.mark.parametrize(("scenario", "code", "words"), BUGS)
async def test_bug_is_found_named_and_replayed(scenario, code, words):
    with pytest.raises(ReplayViolation) as found:
        await explore_crashes(scenario, depth=1)
    assert (found.value.code, [word for word in words if word not in str(found.value)]) == (code, []), str(found.value)
    with pytest.raises(ReplayViolation) as again:
        await explore_crashes(scenario, schedule=found.value.schedule)
    assert again.value.code == code


@pytest.mark.parametrize("scenario", SOUND)
async def test_sound_program_passes(scenario):
    await explore_crashes(scenario, depth=1)


async def test_nothing_of_the_application_runs_after_a_crash_between_lines():
    ends = set()

    def scenario():
        log = []

        @tool
        async def work() -> None:
            with contextlib.suppress(Exception):
                log.append("first")
                log.append("second")

        hook = after_tool(lambda call, result: later.append(result.is_error))
        later = []
        return using(work, log, hooks=[hook], check=lambda _: ends.add((*log, *later)))

    await explore_crashes(scenario, depth=1)
    assert {end for end in ends if end[0] == "first" and "second" not in end} == {("first", True)}


async def test_time_and_tracing_are_as_before_outside_an_exploration():
    before, lags = (time.time, sys.gettrace(), threading.gettrace()), []

    async def bystander():
        while True:
            lags.append(time.time() - before[0]())
            await asyncio.sleep(0.001)

    watching = asyncio.create_task(bystander())
    await explore_crashes(plain_tool_writes_under_a_lock, depth=1)
    watching.cancel()
    assert max(lags) < 60
    assert (time.time, sys.gettrace(), threading.gettrace()) == before
