"""What an argument's type makes up, such as an id, is the same for `reconcile`, a rerun and an undo as for the tool."""

from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import count
from typing import Annotated
from uuid import UUID, uuid4

import msgspec
import pytest
from calls.kit import Stop, begin, calls_of, codes, crash, crash_at, finish, opened, run
from calls.test_effects import LOST, in_turns, waits_for
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, field_validator

from perdure import App, Context, DidNotHappen, Happened, NoEffect, Retry, Rewrite, before_tool, task, tool
from perdure.agent.records.calls import state_of
from perdure.testing import Scenario, call, explore_crashes
from support import calling


@dataclass(frozen=True)
class Plain:
    item: str
    id: UUID = field(default_factory=uuid4)


@dataclass
class Late:
    item: str
    id: str = field(init=False, default="")

    def __post_init__(self):
        self.id = uuid4().hex


class Packed(msgspec.Struct, frozen=True, rename={"id": "ID"}):
    item: str
    id: UUID = msgspec.field(default_factory=uuid4)


class Awkward(BaseModel):
    """Nothing of it survives being written out and read back."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    name: Annotated[str, AfterValidator(lambda name: f"<{name}>")] = Field(validation_alias="item")
    id: UUID = Field(default_factory=uuid4, exclude=True)
    token: SecretStr = Field(default_factory=lambda: SecretStr("hunter2"))


class Stamped(BaseModel):
    item: str

    @field_validator("item")
    @classmethod
    def stamp(cls, item):
        return f"{item} {uuid4()}"


TEA = {"item": "tea"}
SIZES = count()
KINDS = {
    "dataclass": (Plain, TEA),
    "post_init": (Late, TEA),
    "struct": (Packed, TEA),
    "model": (Awkward, TEA),
    "validator": (Stamped, TEA),
    "nested": (dict[str, tuple[Plain | None, list[Awkward]]], {"a": [TEA, [TEA, TEA]]}),
    "parameter": (Annotated[UUID, Field(default_factory=uuid4)], None),
    "collection": (Annotated[list[int], Field(default_factory=lambda: [1] * next(SIZES))], None),
}
each_kind = pytest.mark.parametrize(("annotation", "given"), KINDS.values(), ids=KINDS)


def taking(annotation, function):
    """A function of one argument, `order`, which has this type."""

    async def typed(order: annotation):
        return await function(order)

    return typed


def paying(given, *tools, **options):
    return calling(call("pay", {} if given is None else {"order": given}), tools=list(tools), **options)


def noting(seen, then=None):
    async def note(order):
        seen.append(order)
        if then is not None:
            await then()

    return note


@each_kind
async def test_reconcile_and_a_rerun_get_what_was_made_up_for_the_tool(store, annotation, given):
    seen, stop = [], Stop()

    async def look(order):
        seen.append(order)
        return DidNotHappen()

    agent = paying(given, tool(taking(annotation, noting(seen, stop)), name="pay", reconcile=look))
    await crash_at(stop, store, agent)
    (message,) = await run(store, agent)
    assert (message.is_error, seen) == (False, [seen[0]] * 3)


@each_kind
async def test_an_undo_gets_what_was_made_up_for_the_call_that_it_undoes(store, annotation, given):
    seen = []
    pay, refund = (tool(taking(annotation, noting(seen)), name=name) for name in ("pay", "refund"))

    @tool(replay="safe", needs=[pay, refund])
    async def trip(ctx: Context):
        await ctx.call("pay", {} if given is None else {"order": given}, undo=refund)
        raise LookupError("no room")

    await run(store, calling(call("trip"), tools=[trip]))
    assert seen == [seen[0]] * 2


async def test_a_payment_that_is_found_by_a_made_up_id_is_made_once_at_every_crash_point():
    def scenario():
        paid = []

        async def look(order):
            return Happened() if order.id in paid else DidNotHappen()

        @tool(reconcile=look)
        async def pay(order: Plain):
            paid.append(order.id)

        return Scenario(paying(TEA, pay), effects=lambda: ["paid"] * len(paid))

    await explore_crashes(scenario)


async def test_a_default_that_changes_only_now_and_then_is_kept_for_a_retry(store):
    seen = []

    @dataclass
    class Booking:
        day: date = field(default_factory=lambda: date(2030, 1, 1) + timedelta(days=len(seen)))

    async def busy_at_first():
        if len(seen) == 1:
            raise NoEffect("busy")

    pay = tool(taking(Booking, noting(seen, busy_at_first)), name="pay", retry=Retry(2, first_seconds=0.001))
    await run(store, paying({}, pay))
    assert [each.day for each in seen] == [date(2030, 1, 1)] * 2


async def test_an_undo_keeps_its_own_reading_of_what_was_given_and_its_own_defaults(store):
    seen = []

    @tool
    async def pay(amount: Annotated[int, AfterValidator(lambda n: 100 * n)], why: str = Field("sale")):
        seen.append((amount, why))

    @tool
    async def refund(amount: int, why: str = "refund"):
        seen.append((amount, why))

    @tool(replay="safe", needs=[pay, refund])
    async def trip(ctx: Context):
        await ctx.call("pay", {"amount": 5}, undo=refund)
        raise LookupError("no room")

    await run(store, calling(call("trip"), tools=[trip]))
    assert seen == [(500, "sale"), (5, "refund")]


@dataclass
class Ordinary:
    item: str
    country: str = "NO"
    tags: list[str] = field(default_factory=list)


class OrdinaryModel(BaseModel):
    item: str
    country: str = "NO"
    tags: list[str] = Field(default_factory=list)


@pytest.mark.parametrize("annotation", [Ordinary, OrdinaryModel, Awkward])
async def test_nothing_is_stored_for_an_ordinary_type_and_no_secret_for_any(store, annotation):
    stop = Stop()
    async with opened(store, paying(TEA, tool(taking(annotation, stop), name="pay"))) as harness:
        await begin(harness)
        await stop.reached.wait()
        record = await harness._core.task((await calls_of(harness))[0].id)
        stop.release()
    assert (state_of(record).made_up is not None) == (annotation is Awkward)
    assert b"hunter2" not in bytes(record.checkpoint)


@dataclass
class Priced:
    count: int
    id: UUID = field(default_factory=uuid4)
    total: int = 0

    def __post_init__(self):
        self.total = 10 * self.count


async def test_values_are_made_up_from_the_arguments_as_a_person_and_a_hook_left_them(store):
    seen, stop = [], Stop()
    pay = tool(taking(Priced, noting(seen, stop)), name="pay", replay="idempotent", approval=True)
    double = before_tool(lambda call: Rewrite({"order": {"count": 2 * call.arguments["order"]["count"]}}))
    agent = paying({"count": 1}, pay, hooks=[double])
    async with opened(store, agent) as harness:
        (approval,) = (await (await begin(harness)).wait()).approvals
    async with opened(store, agent, resume=False) as harness:
        await harness.approve(approval.task_id, arguments={"order": {"count": 3}})
    await crash_at(stop, store, agent)
    await run(store, agent)
    assert (seen[0].total, seen) == (60, [seen[0]] * 2)


@dataclass
class Renamed:
    product: str
    id: UUID = field(default_factory=uuid4)


@dataclass
class Moved:
    product: str
    reference: UUID = field(default_factory=uuid4)


@pytest.mark.parametrize(
    ("annotation", "more", "replay", "outcome"),
    [
        (Renamed, {}, "idempotent", "same"),
        (Renamed, {"id": str(UUID(int=1))}, "idempotent", "set"),
        (Moved, {}, "idempotent", "unknown"),
        (Moved, {}, "safe", "new"),
    ],
)
async def test_an_upgrade_keeps_a_made_up_value_or_else_leaves_the_effect_unknown(
    store, annotation, more, replay, outcome
):
    seen, stop = [], Stop()
    await crash_at(stop, store, paying(TEA, tool(taking(Plain, noting(seen, stop)), name="pay", replay=replay)))
    migrations = {1: lambda old: {"order": {"product": old["order"]["item"]} | more}}
    pay = tool(taking(annotation, noting(seen)), name="pay", replay=replay, version=2, migrations=migrations)
    async with opened(store, paying(TEA, pay)) as harness:
        (message,) = await finish(harness)
    assert (codes(message), len(seen)) == ((["interrupted"], 1) if outcome == "unknown" else ([], 2))
    if annotation is Renamed:
        assert seen[1] == Renamed("tea", seen[0].id if outcome == "same" else UUID(int=1))


@pytest.mark.parametrize("annotation", [Late, Stamped, Packed, Awkward])
@pytest.mark.parametrize("item", ["tea", "jam"])
async def test_repeat_is_recognised_though_a_validator_makes_something_new(store, annotation, item):
    async def lose(order):
        return LOST

    calls = (call("pay", {"order": each}) for each in (TEA, {"item": item}))
    agent = in_turns(*calls, tools=[tool(taking(annotation, lose), name="pay")])
    assert await waits_for(store, agent) == ["repeat"] * (item == "tea")


@pytest.mark.parametrize("annotation", [Ordinary, OrdinaryModel])
@pytest.mark.parametrize("order", [1, -1])
async def test_repeat_is_recognised_though_it_spells_out_an_empty_default(store, annotation, order):
    @tool
    async def pay(order: annotation, notes: list[str] = Field(default_factory=list)):  # noqa: B008
        return LOST

    spellings = [{"order": TEA}, {"order": TEA | {"tags": []}, "notes": []}][::order]
    assert await waits_for(store, in_turns(*(call("pay", each) for each in spellings), tools=[pay])) == ["repeat"]


@pytest.mark.parametrize("comes_as", ["input", "signal"])
@pytest.mark.parametrize("annotation", [Plain, Awkward])
async def test_a_task_gets_what_was_made_up_for_its_input_or_a_signal_again(store, annotation, comes_as):
    paid, stop = [], Stop()
    pay = tool(lambda: paid.append("tea"), name="pay")

    async def buy(ctx, order):
        if ctx.checkpoint is None:
            await ctx.save("begun", forget=True)
        if comes_as == "signal":
            order = await ctx.wait_signal("order", annotation)
        await ctx.call(pay, key=f"pay-{order.id}")
        await stop()

    buy.__annotations__ = {"order": annotation if comes_as == "input" else dict}
    buying = task("buy")(buy)
    app = App(tasks=[buying], tools=[pay])
    async with opened(store, app) as harness:
        await harness.signal((await harness.spawn(buying, TEA, key="one")).id, "order", TEA)
        await stop.reached.wait()
        await crash(harness)
    stop.release()
    async with opened(store, app) as harness:
        await (await harness.spawn(buying, TEA, key="one")).wait()
    assert paid == ["tea"]
