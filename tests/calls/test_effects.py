"""Effects and usage rise through the owner tree, and the guard on repeats reaches down it."""

import asyncio
import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from itertools import count
from subprocess import CalledProcessError, TimeoutExpired
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from calls.kit import Stop, begin, calls_of, codes, crash, finish, opened, run
from msgspec import Struct
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from perdure import (
    Agent,
    App,
    Context,
    Diagnostic,
    Effect,
    Limits,
    NoEffect,
    Retry,
    Rewrite,
    Tool,
    ToolOutput,
    Usage,
    before_tool,
    task,
    tool,
)
from perdure.agent.calls import handover
from perdure.testing import Scenario, ScriptedModel, call, explore_crashes, reply
from support import ask, calling, tool_messages

LOST = ToolOutput(is_error=True, diagnostics=[Diagnostic("error", "interrupted", "The line went dead.")])


def in_turns(*calls, **options):
    script = ScriptedModel(lambda request: reply(calls[request.turn]) if request.turn < len(calls) else "done")
    return Agent(script, **options)


@dataclass
class Payee:
    name: str
    country: str = "NO"


@tool
def transfer(amount: float, to: Payee | None = None, tags: set[str] | None = None, fee: Decimal = Decimal(0)):
    return LOST


async def waits_for(store, app, **options):
    async with opened(store, app, **options) as harness:
        return [approval.reason for approval in (await ask(harness)).approvals]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({}, {"amount": 5.0}, True),
        ({"to": None}, {}, True),
        ({"to": {"name": "ann"}}, {"to": {"country": "NO", "name": "ann"}}, True),
        ({"tags": ["a", "b"]}, {"tags": ["b", "a"]}, True),
        ({"fee": "1.50"}, {"fee": 1.5}, True),
        ({}, {"amount": 5.5}, False),
        ({"to": {"name": "ann"}}, {"to": {"name": "ann", "country": "SE"}}, False),
    ],
)
async def test_repeat_is_recognised_however_it_is_spelled(store, first, second, same):
    agent = in_turns(*(call("transfer", {"amount": 5} | each) for each in (first, second)), tools=[transfer])
    assert await waits_for(store, agent) == ["repeat"] * same


class Price(BaseModel):
    amount: Decimal


class Line(Struct):
    prices: list[Price]
    discount: Decimal = Decimal(0)


@tool
def invoice(
    line: Line | None = None,
    coins: frozenset[Decimal] = frozenset(),
    fee: Decimal = Decimal("2.50"),
    tip: Decimal = Field(default=Decimal("1.00")),  # noqa: B008
):
    return LOST


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({"line": {"prices": [{"amount": "10.00"}]}}, {"line": {"prices": [{"amount": 10}]}}, True),
        ({"line": {"prices": [{"amount": "10.00"}]}}, {"line": {"prices": [{"amount": 100}]}}, False),
        ({"line": {"prices": [], "discount": "1.50"}}, {"line": {"prices": [], "discount": 1.5}}, True),
        ({"coins": ["0.50", 1]}, {"coins": ["1.0", 0.5]}, True),
        ({}, {"fee": "2.50"}, True),
        ({}, {"tip": 1}, True),
        ({}, {"fee": "2.51"}, False),
    ],
)
async def test_repeat_is_recognised_however_a_decimal_is_written(store, first, second, same):
    agent = in_turns(call("invoice", first), call("invoice", second), tools=[invoice])
    assert await waits_for(store, agent) == ["repeat"] * same


@dataclass
class Courier:
    id: str = "post"


@dataclass
class Order:
    item: str
    id: UUID = field(default_factory=uuid4)
    notes: list[str] = field(default_factory=list)
    courier: Courier = field(default_factory=Courier)


class Mail(BaseModel):
    to: str = Field(alias="To")
    id: UUID = Field(default_factory=uuid4)
    copies: int = 1


@tool
def place(orders: list[Order], mail: Mail | None = None, ref: UUID = Field(default_factory=uuid4)):  # noqa: B008
    return LOST


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({}, {}, True),
        ({}, {"orders": [{"item": "tea", "notes": []}]}, True),
        ({}, {"orders": [{"item": "tea", "courier": {"id": "post"}}]}, True),
        ({}, {"orders": [{"item": "tea", "courier": {"id": "bike"}}]}, False),
        ({"mail": {"To": "ann"}}, {"mail": {"To": "ann", "copies": 1}}, True),
        ({"mail": {"To": "ann"}}, {"mail": {"To": "bob"}}, False),
        ({"ref": str(UUID(int=1))}, {"ref": str(UUID(int=2))}, False),
    ],
)
async def test_repeat_is_recognised_though_a_default_is_new_each_time(store, first, second, same):
    calls = (call("place", {"orders": [{"item": "tea"}]} | each) for each in (first, second))
    assert await waits_for(store, in_turns(*calls, tools=[place])) == ["repeat"] * same


@dataclass(frozen=True)
class Seat:
    row: int
    id: UUID = field(default_factory=uuid4)


class Guest(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    name: str = Field(alias="Name")
    id: UUID = Field(default_factory=uuid4)


class Cash(Struct, tag=True):
    pass


class Card(Struct, tag=True):
    pass


@tool
def book(
    seats: frozenset[Seat] = frozenset(),
    guest: Guest | None = None,
    at: datetime | None = None,
    by: Cash | Card | None = None,
):
    return LOST


@pytest.mark.parametrize(
    ("name", "first", "second", "same"),
    [
        ("seats", [{"row": 1}, {"row": 2}], [{"row": 2}, {"row": 1}], True),
        ("seats", [{"row": 1}, {"row": 2}], [{"row": 1}, {"row": 3}], False),
        ("seats", *[[{"row": 1, "id": str(UUID(int=1))}, {"row": 2}]] * 2, True),
        ("guest", {"Name": "ann"}, {"name": "ann"}, True),
        ("guest", {"name": "ann"}, {"name": "bob"}, False),
        ("at", "2030-01-01T12:00:00Z", "2030-01-01T13:00:00+01:00", True),
        ("at", "2030-01-01T12:00:00Z", "2030-01-01T12:00:00+01:00", False),
        ("by", {"type": "Cash"}, {"type": "Card"}, False),
    ],
)
async def test_repeat_is_recognised_in_a_set_under_an_alias_and_in_another_zone(store, name, first, second, same):
    agent = in_turns(call("book", {name: first}), call("book", {name: second}), tools=[book])
    assert await waits_for(store, agent) == ["repeat"] * same


@pytest.mark.parametrize(
    "letters", [({"to": "ann"}, {"to": "ann", "pages": 1}), ({"to": "ann", "day": 0},) * 2], ids=["left out", "given"]
)
async def test_repeat_is_recognised_though_its_type_fills_in_the_day(store, letters):
    days = []

    @dataclass
    class Letter:
        to: str
        pages: int = 1
        day: int = 0

        def __post_init__(self):
            self.day = self.day or len(days)

    @tool
    def send(letter: Letter):
        return LOST

    def insistent(request):
        days.append(request.turn)
        return reply(call("send", {"letter": letters[request.turn]})) if request.turn < 2 else "done"

    assert await waits_for(store, Agent(ScriptedModel(insistent), tools=[send])) == ["repeat"]


@dataclass
class Refund:
    id: str | None = None
    currency: str | None = None

    def __post_init__(self):
        self.id, self.currency = self.id or uuid4().hex, self.currency or "EUR"


class Item(BaseModel):
    name: str
    count: int = 1


@tool
def settle(
    refund: Refund | None = None,
    items: Annotated[list[Item], AfterValidator(lambda items: sorted(items, key=lambda item: item.name))] = (),
    stock: dict[Annotated[str, AfterValidator(str.lower)], int] | None = None,
):
    return LOST


@pytest.mark.parametrize(
    ("name", "first", "second", "same"),
    [
        ("refund", {}, {"id": None}, True),
        ("refund", {"currency": None}, {}, True),
        ("refund", {}, {"currency": "EUR"}, True),
        ("refund", {"currency": "EUR"}, {}, True),
        ("refund", {}, {"currency": "NOK"}, False),
        ("refund", {"id": "a"}, {"id": "b"}, False),
        ("items", [{"name": "b", "count": 2}, {"name": "a"}], [{"name": "a"}, {"name": "b", "count": 2}], True),
        ("stock", {"TEA": 1}, {"tea": 1}, True),
        ("stock", {"TEA": 1}, {"TEA": 2}, False),
    ],
)
async def test_repeat_is_recognised_though_its_type_fills_in_or_rearranges(store, name, first, second, same):
    agent = in_turns(call("settle", {name: first}), call("settle", {name: second}), tools=[settle])
    assert await waits_for(store, agent) == ["repeat"] * same


async def test_the_very_same_call_is_recognised_though_a_hook_and_a_validator_both_change_it(store):
    days = []

    @tool
    def post(text: Annotated[str, AfterValidator(lambda text: f"Day {len(days)}: {text}")], user: str = ""):
        return LOST

    def insistent(request):
        days.append(request.turn)
        return reply(call("post", {"text": "hello"})) if request.turn < 2 else "done"

    sign = before_tool(lambda call: Rewrite(call.arguments | {"user": "ann"}))
    assert await waits_for(store, Agent(ScriptedModel(insistent), tools=[post], hooks=[sign])) == ["repeat"]


async def test_repeat_is_recognised_by_a_schemas_defaults(store):
    schema = {"type": "object", "properties": {"n": {"type": "number"}, "unit": {"default": "kr"}}}
    remote = Tool.from_schema(lambda ctx, arguments: LOST, schema, lambda arguments: None, name="remote")
    agent = in_turns(call("remote", {"n": 5}), call("remote", {"n": 5.0, "unit": "kr"}), tools=[remote])
    assert await waits_for(store, agent) == ["repeat"]


async def test_repeat_is_recognised_by_its_repaired_arguments(store):
    repaired = tool(transfer.function, prepare=lambda given: {"amount": float(given["amount"])})
    agent = in_turns(call("transfer", {"amount": "5"}), call("transfer", {"amount": "5.00"}), tools=[repaired])
    assert await waits_for(store, agent) == ["repeat"]


async def test_repeat_is_recognised_though_a_hook_makes_each_call_differ(store):
    serial = count()
    stamp = before_tool(lambda call: Rewrite(call.arguments | {"tags": [str(next(serial))]}))
    agent = in_turns(*[call("transfer", {"amount": 5})] * 2, tools=[transfer], hooks=[stamp])
    assert await waits_for(store, agent) == ["repeat"]


async def test_fingerprint_of_format_1_still_guards(store, monkeypatch):
    released = hashlib.sha256(b'["transfer",{"amount":5.0,"to":null}]').hexdigest()[:24]
    monkeypatch.setattr(handover, "Effect", lambda id, name, state, *ignored: Effect(id, name, state, released))
    agent = in_turns(*[call("transfer", {"to": None, "amount": 5.0})] * 2, tools=[transfer])
    assert await waits_for(store, agent) == ["repeat"]


def layered(pay, *routes, arguments=dict, **options):
    """An agent that reaches `pay` once by each route: a list of what lies between, outermost first."""

    async def descend(ctx, route):
        match route[:1]:
            case []:
                await ctx.call(pay, await ctx.memo("arguments", arguments))
            case ["call"]:
                await ctx.call(via.bind(route[1:]))
            case ["subagent"]:
                await ctx.subagent("clerk", " ".join(["go", *route[1:]]))
            case ["started"]:
                await (await ctx.start_subagent("clerk", " ".join(["go", *route[1:]]))).wait()
            case ["twice"]:
                await descend(ctx, route[1:])
                await descend(ctx, route[1:])
            case _:
                await (await ctx.spawn(errand, route[1:], background=route[0] == "background")).wait()

    @tool(replay="safe")
    async def via(ctx: Context, route: list[str]) -> None:
        await descend(ctx, route)

    @task("errand")
    async def errand(ctx: Context, route: list[str]) -> None:
        await descend(ctx, route)

    def clerk(request):
        return "done" if request.turn else reply(call("via", {"route": request.messages[0].text.split()[1:]}))

    main = in_turns(*(call("via", {"route": route.split()}) for route in routes), tools=[via, pay], **options)
    return App([main, Agent(ScriptedModel(clerk), name="clerk", tools=[via, pay])], tasks=[errand])


def losing(paid):
    return tool(lambda: paid.append("rent") or LOST, name="pay")


async def asked(harness, paid):
    """The approvals, once there are any or a second payment was made. `idle` doesn't wait for the background."""
    while not (approvals := await harness.approvals()) and len(paid) < 2:
        await harness.tasks()
    return approvals


ROUTES = ["call", "spawn", "subagent", "spawn spawn", "spawn subagent spawn", "subagent call subagent"]


@pytest.mark.parametrize(
    "routes",
    [
        *((route, "") for route in ROUTES),
        *(("", route) for route in [*ROUTES, "background", "started", "background subagent"]),
        ("subagent", "subagent"),
        ("twice subagent",),
        ("twice spawn subagent",),
    ],
    ids=str,
)
async def test_repeat_needs_approval_whatever_lies_between(store, routes):
    paid = []
    app = layered(losing(paid), *routes)
    async with opened(store, app) as harness:
        await begin(harness)
        await harness.idle()
        (approval,) = await asked(harness, paid)
        assert (approval.tool, approval.reason, paid) == ("pay", "repeat", ["rent"])
    async with opened(store, app) as harness:
        await harness.approve(approval.task_id)
        await finish(harness)
    assert paid == ["rent"] * 2


def stamped(paid, *routes):
    """As `layered`, but each payment gets a new reference."""

    @tool
    def pay(reference: int):
        paid.append(reference)
        return LOST

    serial = count()
    return layered(pay, *routes, arguments=lambda: {"reference": next(serial)})


@pytest.mark.parametrize("route", ["", "call", "spawn", "subagent", "spawn subagent spawn"])
async def test_repeat_of_a_caller_needs_one_approval_though_its_own_call_differs_each_time(store, route):
    paid = []
    app = stamped(paid, route, route)
    async with opened(store, app) as harness:
        await begin(harness)
        await harness.idle()
        (approval,) = await harness.approvals()
        assert (approval.tool, approval.reason, paid) == ("pay", "repeat", [0])
    async with opened(store, app) as harness:
        await harness.approve(approval.task_id)
        await finish(harness)
    assert paid == [0, 1]


async def test_another_call_of_that_caller_needs_no_approval(store):
    paid = []
    assert (await waits_for(store, stamped(paid, "", "spawn")), paid) == ([], [0, 1])


async def test_no_crash_lets_the_repeat_of_such_a_caller_pay_again():
    def scenario():
        paid = []

        @tool
        def pay(reference: str) -> None:
            paid.append("rent")

        @tool(replay="safe", needs=[pay])
        async def settle(ctx: Context) -> None:
            (await ctx.call(pay.bind(await ctx.memo("reference", lambda: uuid4().hex)))).unwrap()

        def insistent(request):
            again = request.turn == 1 and request.messages[-1].is_error
            return reply(call("settle")) if request.turn == 0 or again else "done"

        return Scenario(Agent(ScriptedModel(insistent), tools=[settle]), effects=lambda: paid)

    await explore_crashes(scenario)


async def test_guard_holds_below_owners_that_stay_dormant_after_a_restart(store):
    paid, pay = [], None

    @task("later")
    async def later(ctx: Context, _: None) -> None:
        await ctx.wait_signal("go")
        await ctx.call(pay)

    @task("outer")
    async def outer(ctx: Context, _: None) -> None:
        await (await ctx.spawn(later, None)).wait()

    @tool(replay="safe", needs=[outer, later])
    async def postpone(ctx: Context) -> None:
        await (await ctx.spawn(outer, None, background=True)).wait()

    pay = losing(paid)
    agent = in_turns(call("pay"), call("postpone"), tools=[pay, postpone])
    async with opened(store, agent) as harness:
        await begin(harness)
        await harness.idle()
    async with opened(store, agent) as harness:
        await harness.signal((await harness.tasks(kind="later"))[0].id, "go")
        await asked(harness, paid)
    assert paid == ["rent"]


@pytest.mark.parametrize(("routes", "options"), [(["twice"], {}), (["twice subagent"], {"approve_repeats": False})])
async def test_code_may_retry_its_own_call_and_an_agent_may_opt_out_for_its_subagents(store, routes, options):
    paid = []
    assert (await waits_for(store, layered(losing(paid), *routes, **options)), paid) == ([], ["rent"] * 2)


@pytest.mark.parametrize("route", ROUTES)
async def test_effects_and_usage_are_reported_once_whatever_lies_between(store, route):
    pay = tool(lambda: ToolOutput("paid", usage=Usage(input_tokens=7)), name="pay")
    (message,) = await run(store, layered(pay, route))
    assert [(effect.name, effect.state) for effect in message.effects] == [("pay", "finished")]
    assert message.tool_usage["pay"].input_tokens == 7


async def test_effect_below_a_spawn_is_reported_once_whichever_commit_a_crash_follows():
    def scenario():
        paid = []

        async def check(harness):
            (message,) = await tool_messages(harness)
            assert len(paid) <= len(message.effects) == 1

        app = layered(tool(lambda: paid.append("rent"), name="pay"), "spawn")
        return Scenario(app, effects=lambda: paid, check=check)

    await explore_crashes(scenario)


async def test_effect_below_a_task_whose_code_is_gone_is_still_reported(store):
    stop, pay = Stop(), tool(lambda: "paid", name="pay")

    @task("errand")
    async def errand(ctx: Context, _: None) -> None:
        await ctx.call(pay)
        await stop()

    @tool(replay="safe")
    async def send(ctx: Context) -> None:
        await (await ctx.spawn(errand, None)).wait()

    agent = calling(call("send"), tools=[send, pay])
    async with opened(store, App(agent, tasks=[errand])) as harness:
        await begin(harness)
        await stop.reached.wait()
        await crash(harness)
    async with opened(store, agent, resume=False) as harness:
        await (await begin(harness)).abort()
        await harness.resume()
        (message,) = await finish(harness)
    assert codes(message) == ["aborted", "effects_finished"]


@pytest.mark.parametrize("ends_first", [False, True])
async def test_a_subagent_reports_the_calls_that_its_loop_stopped_waiting_for(store, ends_first):
    stop, ended = Stop(), asyncio.Event()

    @tool
    async def pay() -> None:
        await stop()

    async def impatient(loop):
        turn = asyncio.ensure_future(loop.turn())
        await stop.reached.wait()
        turn.cancel()
        if ends_first:
            stop.release()
            await ended.wait()
        return "I gave up."

    clerk = in_turns(call("pay"), name="clerk", tools=[pay], loop=impatient)

    @tool(replay="safe")
    async def delegate(ctx: Context) -> str:
        return (await ctx.subagent(clerk, "Pay")).text

    async with opened(store, App([calling(call("delegate"), tools=[delegate]), clerk])) as harness:
        await begin(harness)
        if ends_first:
            await stop.reached.wait()
            await harness._core.ended((await calls_of(harness))[-1].id)
            ended.set()
        (message,) = await finish(harness)
    assert [(each.name, each.state) for each in message.effects] == [("pay", "finished" if ends_first else "unknown")]


@pytest.mark.parametrize(("approval", "reasons"), [(False, ["repeat"]), (True, ["approval", "repeat", "repeat"])])
async def test_approved_repeat_of_a_caller_covers_its_inner_repeats_but_not_their_own_approvals(
    store, approval, reasons
):
    paid, asked_for = [], []
    pay = tool(lambda: paid.append("rent") or LOST, name="pay", approval=approval)

    @tool(replay="idempotent")
    async def settle(ctx: Context):
        await ctx.call(pay.bind())
        return LOST

    async with opened(store, in_turns(call("settle"), call("settle"), tools=[settle, pay])) as harness:
        submission = await begin(harness)
        while waiting := (await submission.wait()).approvals:
            asked_for.append(waiting[0].reason)
            await harness.approve(waiting[0].task_id)
    assert (asked_for, paid) == (reasons, ["rent"] * 2)


async def test_approved_repeat_of_a_caller_does_not_cover_the_repeats_of_its_subagent(store):
    paid, asked_for = [], []
    clerk = in_turns(call("pay"), call("pay"), name="clerk", tools=[losing(paid)])
    reached_clerk = iter([False, True])

    @tool(replay="idempotent", needs=[clerk])
    async def settle(ctx: Context):
        return (await ctx.subagent(clerk, "Pay")).text if next(reached_clerk) else LOST

    async with opened(store, in_turns(call("settle"), call("settle"), tools=[settle])) as harness:
        submission = await begin(harness)
        while waiting := (await submission.wait()).approvals:
            asked_for.append((waiting[0].tool, waiting[0].reason, len(paid)))
            await harness.approve(waiting[0].task_id)
    assert asked_for == [("settle", "repeat", 0), ("pay", "repeat", 1)]


@pytest.mark.parametrize("severity", ["warning", "error"])
@pytest.mark.parametrize(("ending", "reasons"), [("returns", ["repeat"]), ("raises", ["repeat"]), ("succeeds", [])])
async def test_a_tool_that_fails_can_say_by_any_diagnostic_that_it_lost_sight_of_its_effect(
    store, severity, ending, reasons
):
    @tool
    async def pay(ctx: Context):
        ctx.diagnostic("The bank didn't answer.", severity=severity, code="timeout")
        if ending == "raises":
            raise ConnectionError
        return ToolOutput("Over.", is_error=ending == "returns")

    assert await waits_for(store, in_turns(call("pay"), call("pay"), tools=[pay])) == reasons


async def test_a_retry_that_fails_does_not_clear_the_doubt_of_the_attempt_before(store):
    attempts = count()

    @tool(replay="idempotent", retry=Retry(2, first_seconds=0))
    async def pay(ctx: Context):
        if not next(attempts):
            ctx.diagnostic("The line went dead.", code="interrupted")
        raise ConnectionError

    assert await waits_for(store, in_turns(call("pay"), call("pay"), tools=[pay])) == ["repeat"]


@pytest.mark.parametrize("options", [{}, {"replay": "idempotent", "retry": Retry(2, first_seconds=0)}])
@pytest.mark.parametrize(
    ("status", "reasons"),
    [
        *((status, ["repeat"]) for status in (-2, -9, 137, 139, 143)),
        *((status, []) for status in (1, 128, 129, 141, 255)),
    ],
)
async def test_a_tool_whose_program_a_signal_kills_has_an_unknown_effect(store, options, status, reasons):
    statuses = [status]

    @tool(**options)
    def deploy():
        raise CalledProcessError(statuses.pop() if statuses else 1, "deploy")

    app = in_turns(call("deploy"), call("deploy"), tools=[deploy])
    assert await waits_for(store, app, limits=Limits(cancel_seconds=0.01)) == reasons


@pytest.mark.parametrize("cause", [CalledProcessError(-2, "deploy"), TimeoutExpired("deploy", 60)])
@pytest.mark.parametrize(("wrapper", "reasons"), [(RuntimeError, ["repeat"]), (NoEffect, [])])
async def test_a_program_that_was_cut_off_is_known_behind_any_error_but_no_effect(store, cause, wrapper, reasons):
    @tool
    def deploy():
        raise wrapper("It printed: uploading") from cause

    async with opened(store, in_turns(call("deploy"), call("deploy"), tools=[deploy])) as harness:
        result = await ask(harness)
    assert [approval.reason for approval in result.approvals] == reasons
    assert ("unknown" in result.tool_calls[0].error) == bool(reasons)


async def test_a_tool_whose_program_runs_out_of_time_has_an_unknown_effect(store):
    @tool
    def deploy():
        raise TimeoutExpired("deploy", 60)

    assert await waits_for(store, in_turns(call("deploy"), call("deploy"), tools=[deploy])) == ["repeat"]
