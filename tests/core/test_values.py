"""A value reads the same live and after a restart."""

import dataclasses
import datetime as dt
import enum
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from unittest import mock

import pydantic
import pytest
from core.rig import NOTES, note, notes, opened, status
from msgspec import Struct
from typing_extensions import TypeAliasType, TypedDict

from perdure import Context, Document, InvalidValue, TaskFailed, task, tool
from perdure.testing import call
from support import ask, calling, tool_messages


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Data:
    amount: float


class Point(Struct, frozen=True):
    x: float


class Model(pydantic.BaseModel):
    amount: float
    day: dt.date = pydantic.Field(dt.date(2030, 1, 1), alias="Day")


class Tag(pydantic.BaseModel, frozen=True):
    name: str


class Page(pydantic.BaseModel):
    url: pydantic.HttpUrl = pydantic.HttpUrl("http://localhost/")
    tags: set[Tag] = set()
    raw: bytes = b""
    extra: Any = None


class Line(pydantic.BaseModel, extra="forbid"):
    unit_price: int = pydantic.Field(serialization_alias="unitPrice")
    count: int = pydantic.Field(1, validation_alias=pydantic.AliasPath("counts", 0))


class Order(pydantic.BaseModel):
    """It writes its fields under other names than it reads them by."""

    dry_run: bool = pydantic.Field(False, serialization_alias="dryRun")
    user: str = pydantic.Field("", validation_alias=pydantic.AliasPath("user", "login"))
    lines: dict[str, list[Line | None]] = pydantic.Field({}, validation_alias="in", serialization_alias="out")


ORDER = Order.model_validate(
    {"dry_run": True, "user": {"login": "ann"}, "in": {"a": [None, {"unit_price": 5, "counts": [2]}]}}
)


class Job(pydantic.BaseModel):
    dry_run: bool = pydantic.Field(False, serialization_alias="dryRun")
    most: int = pydantic.Field(1, le=10, serialization_alias="atMost")


@pydantic.dataclasses.dataclass
class Options:
    dry_run: bool = pydantic.Field(False, serialization_alias="dryRun")


class Keyed(TypedDict):
    job: Job


class Pair(NamedTuple):
    first: int
    job: Job


class Charge(pydantic.BaseModel, extra="forbid"):
    kind: Literal["charge"] = "charge"
    charged: int = pydantic.Field(0, serialization_alias="amount")


class Refund(pydantic.BaseModel):
    kind: Literal["refund"] = "refund"
    refunded: int = pydantic.Field(0, serialization_alias="amount")


class Crossed(pydantic.BaseModel):
    id: int = pydantic.Field(0, serialization_alias="pk")
    public_id: int = pydantic.Field(0, serialization_alias="id")


class Titled(pydantic.BaseModel):
    name: str
    slug: Annotated[str, pydantic.AfterValidator(str.lower)] = pydantic.Field(validation_alias="name")


class Settings(pydantic.BaseModel):
    url: str = pydantic.Field("", validation_alias="API_URL")

    def __init__(self, **given):
        super().__init__(**given)


Jobs = TypeAliasType("Jobs", list[Job])
DRY = Job(dry_run=True)
ALIASED_WITHIN = [
    (Options, Options(True)),
    (Keyed, {"job": DRY}),
    (Pair, Pair(1, DRY)),
    (Jobs, [DRY]),
    (tuple[Job, dict[str, bool]], (DRY, {"dryRun": True})),
    (Charge | Refund, Refund(refunded=5)),
]


def passing(type, seen):
    async def through(ctx: Context, value: type) -> type:
        seen.append((value, await ctx.memo("m", lambda: value, type=type)))
        await ctx.wait_signal("go")
        return value

    return task("through")(through)


MOMENT = dt.datetime(2030, 1, 2, 3, 4, 5, 6, dt.timezone(dt.timedelta(hours=2)))
SAME = [MOMENT, uuid.UUID(int=7), Decimal("1.10"), Colour.RED, b"\0\xff", Data(1.5), Point(1.5), 10**400, "a\0b"]
SAME += [Model(amount=1.5, Day=dt.date(2031, 2, 3)), Path("a/b"), Page(), Page(tags={Tag(name="a")})]
SAME += [ORDER, pydantic.RootModel[list[Order]]([ORDER])]
SAME += [pydantic.RootModel[type](value) for type, value in ALIASED_WITHIN]
SAME += [Crossed(id=1, public_id=2), Titled(name="Ann"), Settings(API_URL="a")]
CHANGED = [
    (Crossed, {"id": 1}, Crossed(id=1)),
    (Order, {"user": {"id": 7}}, Order()),
    (str, "a\ud800b", "a\ufffdb"),
    (Point, {"x": 1}, Point(1.0)),
    (Any, (1, {2: MOMENT.date()}), [1, {"2": "2030-01-02"}]),
    (dict[int, str], {2: "b"}, {2: "b"}),
    (list[Model], [{"amount": 1}], [Model(amount=1)]),
    (Page, Page(extra=Point(1.0)), Page(extra={"x": 1.0})),
]


@pytest.mark.parametrize(("type", "given", "read"), [(type(value), value, value) for value in SAME] + CHANGED, ids=str)
async def test_value_reads_the_same_live_and_after_a_restart(store, type, given, read):
    seen = []
    through = passing(type, seen)
    async with opened(store, through) as harness:
        await harness.spawn(through, given, key="k")
        await harness.idle()
    async with opened(store, through) as harness:
        handle = await harness.spawn(through, given, key="k")
        await harness.signal(handle.id, "go")
        result = await handle.wait()
    assert repr((seen, result)) == repr(([(read, read)] * 2, read))


@pytest.mark.parametrize(
    ("type", "value", "named"),
    [
        (Point, {"x": "text"}, r"\$\.x"),
        (Point, Point(float("nan")), r"nan at `\$\.x`"),
        (list[Data], [Data(float("inf"))], r"inf at `\$\[0\]\.amount`"),
        (Model, Model(amount=float("-inf")), r"inf at `\$\.amount`"),
        (Page, Page(extra={1: [float("nan")]}), r"nan at `\$\.extra\.1\[0\]`"),
        (list[Page], [Page(raw=b"\xff")], r"invalid utf-8, at `\$\[0\]`"),
        (float | None, float("nan"), "nan"),
        (Any, {"a": [lambda: "only pickle could"]}, r"\$\.a\[0\]"),
    ],
)
async def test_value_that_does_not_fit_refuses_the_write_by_field_name(store, type, value, named):
    through = passing(type, [])
    async with opened(store, through) as harness:
        with pytest.raises(InvalidValue, match=named):
            await harness.spawn(through, value)
        assert await harness.tasks() == []


async def test_document_that_does_not_fit_refuses_its_whole_transaction(store):
    async with opened(store) as harness:
        await note(harness, "good")
        chat = await harness.conversation("main")
        with pytest.raises(InvalidValue, match=r"\$\.lines\[1\]"):
            async with harness.transaction() as tx:
                await tx.append("main", "audit", 1)
                (await tx.document(NOTES)).lines.append(2)
        assert (await notes(harness), await chat.entries()) == (["good"], [])


async def test_checkpoint_and_result_that_do_not_fit_are_refused(store):
    @task("careless", checkpoint=Point)
    async def careless(ctx: Context, _: None) -> Point:
        with pytest.raises(InvalidValue, match="checkpoint"):
            await ctx.save("no point")
        assert ctx.checkpoint is None
        return "no point"

    async with opened(store, careless) as harness:
        with pytest.raises(TaskFailed, match=r"faulted. The task ran. Its result doesn't fit"):
            await (await harness.spawn(careless, None)).wait()


async def test_nan_and_infinity_reach_the_model_as_text(store):
    @tool(replay="safe")
    async def measure():
        """Measure."""
        return {"mean": float("nan"), "peak": float("inf")}

    async with opened(store, agent=calling(call("measure"), tools=[measure])) as harness:
        await ask(harness)
        (message,) = await tool_messages(harness)
    assert (message.text, message.is_error) == ('{"mean": "NaN", "peak": "Infinity"}', False)


async def test_an_edit_of_a_field_that_is_written_under_another_name_is_kept(store):
    document = Document("order", Order, scope="store")
    async with opened(store) as harness:
        async with harness.transaction() as tx:
            (await tx.document(document)).dry_run = True
        async with harness.transaction() as tx:
            (await tx.document(document)).user = "ann"
        async with harness.transaction() as tx:
            order = await tx.document(document)
            assert (order.dry_run, order.user) == (True, "ann")


async def test_a_bad_edit_of_a_field_that_is_written_under_another_name_is_refused(store):
    document = Document("job", Job, scope="store")
    async with opened(store) as harness:
        async with harness.transaction() as tx:
            (await tx.document(document)).dry_run = True
        with pytest.raises(InvalidValue, match="less than or equal to 10"):
            async with harness.transaction() as tx:
                (await tx.document(document)).most = 50
        async with harness.transaction() as tx:
            assert await tx.document(document) == DRY


async def test_aliases_are_read_in_a_model_that_this_process_has_yet_to_complete(store):
    class Early(pydantic.BaseModel):
        job: "Later" = Job()  # noqa: F821

    class Complete(pydantic.BaseModel):
        job: Job = Job()

    async with opened(store) as harness:
        async with harness.transaction() as tx:
            (await tx.document(Document("plan", Complete, scope="store"))).job = DRY
        with mock.patch.dict(globals(), Later=Job):
            async with harness.transaction() as tx:
                assert (await tx.document(Document("plan", Early, scope="store"))).job == DRY


class Before(pydantic.BaseModel):
    name: str = ""
    note: str = ""


class WrittenOtherwise(pydantic.BaseModel):
    name: str = pydantic.Field("", serialization_alias="Name")


class ReadByItsOldName(pydantic.BaseModel):
    full_name: str = pydantic.Field("", validation_alias="name")


class RenamedByAValidator(pydantic.BaseModel):
    full_name: str = ""

    @pydantic.model_validator(mode="before")
    @classmethod
    def rename(cls, given):
        return given | {"full_name": given["name"]} if "name" in given else given


class Stamped(ReadByItsOldName):
    stamp: Annotated[str, pydantic.AfterValidator(lambda _: uuid.uuid4().hex)] = ""


@pytest.mark.parametrize("type", [WrittenOtherwise, ReadByItsOldName, RenamedByAValidator, Stamped])
async def test_an_old_field_that_the_type_still_reads_does_not_undo_an_edit(store, type):
    field, *_ = type.model_fields
    old, new = (Document("users", list[each], scope="store") for each in (Before, type))
    async with opened(store) as harness:
        async with harness.transaction() as tx:
            (await tx.document(old)).append(Before(name="Ann", note="kept"))
        async with harness.transaction() as tx:
            (user,) = await tx.document(new)
            assert getattr(user, field) == "Ann"
            setattr(user, field, "Bea")
        async with harness.transaction() as tx:
            assert getattr((await tx.document(new))[0], field) == "Bea"
        async with harness.transaction() as tx:
            assert (await tx.document(old))[0].note == "kept"


@pydantic.dataclasses.dataclass(frozen=True)
class Basket:
    size: int = pydantic.Field(gt=0)
    items: list[str] = pydantic.Field(default_factory=list)
    room: int = pydantic.Field(default_factory=lambda given: given["size"] - len(given["items"]))


async def test_a_dataclass_gets_the_default_that_its_pydantic_field_holds(store):
    @task("shop")
    async def shop(ctx: Context, basket: Basket) -> None:
        assert basket == Basket(2)
        assert await ctx.memo("m", lambda: {"a": [{"size": 1}]}, type=dict[str, list[Basket]]) == {"a": [Basket(1)]}

    async with opened(store, shop) as harness:
        await (await harness.spawn(shop, {"size": 2})).wait()
        with pytest.raises(InvalidValue, match="missing required field `size`"):
            await harness.spawn(shop, {})


@pytest.mark.parametrize("base", [Struct, pydantic.BaseModel])
async def test_validator_refuses_a_value_with_any_exception_and_stops_nothing_else(store, clock, base):
    prices = {"gold": 9}

    class Order(base):
        plan: str

        def __post_init__(self, *_):
            prices[self.plan]

        model_post_init = __post_init__

    @task("bill")
    async def bill(ctx: Context, order: Order) -> None:
        await ctx.sleep(60)

    @task("choose")
    async def choose(ctx: Context, _: None) -> None:
        await ctx.sleep(60)
        await ctx.wait_signal("order", Order)

    async with opened(store, bill, choose, clock=clock) as harness:
        work = [
            await harness.spawn(bill, Order(plan="gold")),
            await harness.schedule("0 * * * *", bill, Order(plan="gold")),
            await harness.spawn(choose, None),
        ]
        assert await harness.signal(work[2].id, "order", {"plan": "tin"}) == "delivered"
        await clock.settle()
    prices.clear()
    clock.advance(3600)
    async with opened(store, bill, choose, clock=clock) as harness:
        await clock.settle()
        assert [await status(harness, each.id) for each in work] == ["stalled", "stalled", "waiting"]
        assert await harness.signal(work[2].id, "order", {"plan": "tin"}) == "invalid"
