"""Typed, mutable JSON state: its definitions, its stored form and its changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, cast

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from perdure.core import edits, patches, strays, values
from perdure.core.edits import Edit
from perdure.core.errors import CannotMigrate, InvalidValue
from perdure.core.limits import Limits
from perdure.migrations.records import CannotUpgrade, upgrade
from perdure.storage.base import Storage
from perdure.storage.errors import UnreadableRecord
from perdure.storage.records import encode_record

T = TypeVar("T")

ForkPolicy = Literal["initial", "current", "as_of"]

# From this size on, a document is stored as a base and the edits since.
LARGE_BYTES = 64 * 1024


@dataclass(frozen=True, eq=False)
class Document(Generic[T]):
    """A kind of document. It starts as `type()`, or as what `initial` returns.

    `migrations[n]` takes its JSON at version n and returns it at n + 1. `fork` says what a fork of its
    conversation starts with: the initial value, the current one, or the one as of the fork point.
    """

    kind: str
    type: Callable[..., T]
    _: KW_ONLY
    scope: Literal["store", "conversation", "task"]
    version: int = 1
    migrations: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict)
    initial: Callable[[], T] | None = None
    fork: ForkPolicy = "as_of"

    def __post_init__(self) -> None:
        if "/" in values.check_name("A document's kind", self.kind):
            raise InvalidValue(f"A document's kind can't hold '/', as {self.kind!r} does. Use `key=` for families.")
        if self.scope not in ("store", "conversation", "task"):
            raise InvalidValue(f"A document's scope is 'store', 'conversation' or 'task', not {self.scope!r}.")
        if self.fork not in ("initial", "current", "as_of"):
            raise InvalidValue(f"A document's fork is 'initial', 'current' or 'as_of', not {self.fork!r}.")


class StoredDocument(Struct, frozen=True, omit_defaults=True):
    """One version of a document. It holds its fork policy, so that a fork needs none of the application's code."""

    data: Raw
    version: int
    revision: int
    seq: int
    epoch: int
    fork: ForkPolicy
    # It may have no data of its own, but the edits that make it from that of the version `base`. For an earlier
    # version that is a later one, and for the current version the one under `base_name`.
    base: int = 0
    edits: list[Edit] = []
    # The version that is stored as edits of this one, and the weight of all that depend on this one in that way.
    previous: int = 0
    chain_bytes: int = 0


def conversation_scope(id: str) -> str:
    return f"c:{id}"


def history_scope(conversation: str) -> str:
    """Holds the superseded versions of a conversation's documents, under `history_name`."""
    return f"h:{conversation}"


def history_name(name: str, seq: int) -> str:
    return f"{seq:019d}/{name}"


def base_name(name: str) -> str:
    """Holds the base of a large document, in the document's own scope."""
    return f"/{name}"


def address(document: Document[Any], owner: str | None, key: str | None) -> tuple[str, str]:
    """The scope and the name under which one document is stored."""
    if (owner is None) != (document.scope == "store"):
        needs = "takes no id" if owner else f"needs the id of its {document.scope}"
        raise InvalidValue(f"Document {document.kind!r} has the scope {document.scope!r}, so it {needs}.")
    name = document.kind if key is None else f"{document.kind}/{values.check_name('A document key', key)}"
    if owner is None:
        return "store", name
    values.check_name(f"A {document.scope} id", owner)
    return (owner, f"document/:{name}") if document.scope == "task" else (conversation_scope(owner), name)


def padded(base: StoredDocument) -> bytes:
    """By at most a sixteenth: of a row that keeps its size, SQLite writes only what changed."""
    body = encode_record(base)
    return body + b" " * (-len(body) % (1 << len(body).bit_length() - 5))


def parse(body: bytes, name: str) -> StoredDocument:
    try:
        return msgspec.json.decode(body, type=StoredDocument)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise UnreadableRecord(f"Document {name!r} is unreadable ({error}). Run `perdure check`.") from None


async def read_row(storage: Storage, scope: str, name: str) -> StoredDocument | None:
    """A version as it is stored, which may be as edits."""
    body = await storage.document(scope, name)
    return None if body is None else parse(body, name)


async def read_rows(storage: Storage, *addresses: tuple[str, str]) -> list[StoredDocument | None]:
    """As `read_row`, for a few as of one moment."""
    bodies = zip(addresses, await storage.documents_at_once(*addresses), strict=True)
    return [None if body is None else parse(body, name) for (_, name), body in bodies]


async def read(storage: Storage, scope: str, name: str) -> StoredDocument | None:
    """A current document, whole."""
    row, base = await read_rows(storage, (scope, name), (scope, base_name(name)))
    return row and joined(name, row, base)


async def read_all(storage: Storage, scope: str) -> dict[str, StoredDocument]:
    """A scope's current documents by name, whole and as of one moment."""
    rows = {name: parse(body, name) for name, body in (await storage.documents(scope)).items()}
    bases = {name: rows.pop(base_name(name), None) for name, row in list(rows.items()) if row.base}
    return {name: joined(name, row, bases.get(name)) for name, row in rows.items()}


def joined(name: str, row: StoredDocument, base: StoredDocument | None) -> StoredDocument:
    """A current document, from its own row and that of its base."""
    if not row.base:
        return row
    if base is None or base.seq != row.base:
        raise UnreadableRecord(f"Document {name!r} is stored as edits of a missing version. Run `perdure check`.")
    return restored(base, [row])


def restored(whole: StoredDocument, chain: list[StoredDocument]) -> StoredDocument:
    """The first version of a chain, whose last one is stored as edits of `whole`."""
    text = bytearray(memoryview(whole.data))
    for link in reversed(chain):
        edits.apply(text, link.edits)
    return replace(chain[0], data=Raw(bytes(text)), base=0, edits=[])


def value_of(document: Document[T], stored: StoredDocument | None) -> T:
    """A private copy of a document, at its definition's version."""
    what = f"Document {document.kind!r}"
    if stored is None:
        try:
            initial = (document.initial or document.type)()
        except TypeError as error:
            raise InvalidValue(f"{what} has no initial value ({error}). Give it defaults, or `initial=`.") from None
        return cast(T, values.decode(values.encode(initial, Limits(), what=what), document.type, what))
    try:
        value: T = values.decode(_migrated(document, stored), document.type, "its stored value")
    except (CannotUpgrade, InvalidValue, TypeError) as error:
        raise CannotMigrate(f"{what} can't be used: {error}") from error
    return value


def _migrated(document: Document[Any], stored: StoredDocument) -> bytes | Raw:
    if stored.version == document.version:
        return stored.data
    plain = upgrade(values.decode(stored.data), stored.version, document.version, document.migrations)
    return values.encode(plain, Limits(), what="its migrated value")


def strays_of(document: Document[T], stored: StoredDocument | None, value: T, written: bytes) -> strays.Strays | None:
    """The stored fields that its type lacks. `value` is what `value_of` gave, and `written` that as JSON."""
    if stored is None or stored.data == Raw(written):
        return None
    return strays.find(value, values.decode(written), values.decode(_migrated(document, stored)))


def with_strays(document: Document[T], found: strays.Strays, value: T, written: bytes) -> bytes:
    """An edited value's JSON with its strays, less any that an alias or a validator would read in place of the edit."""

    def carrying(names: list[tuple[type, str]]) -> bytes:
        strays.restore(found, value, whole := values.decode(written), names)
        return encode_record(whole)

    def read_back(data: bytes) -> Any:
        with suppress(InvalidValue):
            return values.plain(values.decode(data, document.type))

    def changed_in(data: bytes) -> set[str]:
        return {operation["path"] for operation in patches.diff(edited, read_back(data))}

    def keeps_the_edit(data: bytes) -> bool:
        # A validator may give something new at each reading, such as the time.
        return not (changed := changed_in(data)) or changed <= changed_in(written)

    edited = read_back(written)
    if keeps_the_edit(data := carrying(found.names())):
        return data
    kept: list[tuple[type, str]] = []
    for name in found.names():
        if keeps_the_edit(carrying([*kept, name])):
            kept.append(name)
    return carrying(kept)


def lacking_fields(found: strays.Strays) -> str:
    return (
        f"has stored fields that its type lacks ({', '.join(found.paths()[:10])}). They are kept, and can't be read: "
        "raise its version, and add a migration that moves or drops them"
    )


@dataclass
class Change:
    """A stored change of a document."""

    document: Document[Any]
    owner: str | None
    key: str | None
    revision: int
    seq: int
    before: bytes
    after: bytes

    @cached_property
    def patch(self) -> patches.Patch:
        # Up to the value as it will next be read, with its defaults, since the next patch starts from that.
        reread = values.plain(values.decode(self.after, self.document.type))
        return patches.diff(values.decode(self.before), reread)


class DocumentState(Struct, Generic[T], frozen=True):
    """A copy of a document's value at `revision`, which is 0 if it has never been written."""

    value: T
    revision: int


class DocumentPatch(Struct, frozen=True):
    """An RFC 6902 patch that takes a document's JSON to `revision`."""

    revision: int
    patch: patches.Patch
