"""An application's transactions: one at a time, on private copies, stored whole or not at all."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from msgspec import UNSET, Raw

from perdure.core import documents, edits, strays, values, versions
from perdure.core.commit import Commit
from perdure.core.core import Core, current_transaction
from perdure.core.documents import LARGE_BYTES, Change, Document, DocumentPatch, StoredDocument
from perdure.core.errors import InvalidValue, NotFound
from perdure.core.job import Job
from perdure.core.kinds import Kind
from perdure.core.large_documents import Cached, edited
from perdure.core.outlines import Outline
from perdure.storage.errors import PerdureError
from perdure.storage.records import encode_record

log = logging.getLogger("perdure")

T = TypeVar("T")
Input = TypeVar("Input", contravariant=True)

# Kinds of entry that have a meaning to the harness.
RESERVED_KINDS = frozenset({"message", "summary", "reset", "omit"})
# An outline pays if a document has at least this many bytes for each of its parts.
_BYTES_A_PART = 256


class Spawnable(Protocol[Input]):
    """What `Transaction.spawn` can start: a task made with `@task`."""

    def _prepare(self, core: Core, input: Input) -> tuple[Kind, bytes]:
        """The kind that runs this in an open harness, and the input encoded for it."""


@dataclass
class _Draft:
    document: Document[Any]
    owner: str | None
    key: str | None
    stored: StoredDocument | None
    before: bytes
    value: Any
    strays: strays.Strays | None
    cached: Cached | None
    epoch: int = 0
    # The earlier version that goes into the conversation's history with this edit.
    kept: StoredDocument | None = None


class Transaction:
    """Edits of documents, new entries and new tasks, which are stored all together or not at all.

    Get one from `harness.transaction()` or `ctx.transaction(function)`. Only one is open at a time, so keep it short.
    """

    def __init__(self, core: Core, job: Job | None) -> None:
        self._core = core
        self._job = job
        self._open = True
        self._drafts: dict[tuple[str, str], _Draft] = {}
        self._writes: list[Callable[[Commit], object]] = []

    def _is_open_in(self, core: Core) -> bool:
        return self._open and core is self._core

    def _check_open(self) -> None:
        if not self._open:
            raise PerdureError("This transaction has ended. Start another.")

    async def document(self, document: Document[T], id: str | None = None, *, key: str | None = None) -> T:
        """The document of the store, or of a conversation or task by its `id`. Edit it in place."""
        self._check_open()
        core = self._core
        address = documents.address(document, id, key)
        if address not in self._drafts:
            with _awaiting_store(self._job):
                if id is not None and document.scope == "conversation":
                    await core.conversation(id)
                await core.catch_up()
                cached = await core.large_documents.find(address)
                stored = cached.whole() if cached else await documents.read(core.storage, *address)
            if cached and (value := self._cached_value(document, cached)) is not UNSET:
                before, found = cached.data, None
            else:
                value = documents.value_of(document, stored)
                before = (stored and values.encodes_as(value, stored.data)) or self._encode(document, value)
                found = documents.strays_of(document, stored, value, before)
            self._drafts.setdefault(address, _Draft(document, id, key, stored, before, value, found, cached))
        return cast(T, self._drafts[address].value)

    def _cached_value(self, document: Document[Any], cached: Cached) -> Any:
        """UNSET unless the document has an outline, whose value would be written as it is stored."""
        outline = cached.outline
        if outline and cached.row.version == document.version and (value := outline.value(document.type)) is not UNSET:
            again = Outline.of(value, self._core.limits, len(cached.data), outline)
            if again and again.same_as(outline):
                return value
        return UNSET

    async def append(self, conversation_id: str, kind: str, data: Any) -> None:
        """Add an entry of the application's own kind to a conversation. The model never sees it."""
        self._check_open()
        if values.check_name("An entry's kind", kind) in RESERVED_KINDS:
            raise InvalidValue(f"Entries of kind {kind!r} are the harness's own. Choose another kind.")
        body = values.encode(data, self._core.limits, what=f"The {kind!r} entry")
        with _awaiting_store(self._job):
            await self._core.conversation(conversation_id)
        self._writes.append(lambda commit: commit.append(conversation_id, kind, body))

    async def spawn(self, task: Spawnable[T], input: T) -> str:
        """Start a task if this transaction commits, and return its id. In `ctx.transaction` the caller owns it."""
        self._check_open()
        kind, encoded = task._prepare(self._core, input)
        id = self._core.new_task_id()

        def create(commit: Commit) -> None:
            owner = self._job.admit() if self._job else None
            conversation, owner_id = (owner.conversation, owner.id) if owner else (None, None)
            commit.create(kind, encoded, id=id, conversation=conversation, owner=owner_id)
            if owner_id is not None:
                # A prune takes a child that no step names for one that was forgotten.
                commit.put_step(owner_id, f"spawned/:{id}", encode_record(id))

        self._writes.append(create)
        return id

    async def _put(self, document: Document[T], id: str | None, key: str | None, value: T) -> None:
        """Replace a document's whole value."""
        await self.document(document, id, key=key)
        self._drafts[documents.address(document, id, key)].value = value

    def _encode(self, document: Document[Any], value: Any) -> bytes:
        return values.encode(value, self._core.limits, document.type, f"Document {document.kind!r}")

    def _encode_edited(self, draft: _Draft) -> tuple[bytes, Outline | None]:
        document, cached, limits, size = draft.document, draft.cached, self._core.limits, len(draft.before)
        earlier = cached.outline if cached else None
        # One that had no outline last time is unlikely to have one now, so it is tried again only on a new base.
        may_have_one = earlier or not cached or not cached.row.edits
        if size >= LARGE_BYTES and may_have_one and document.scope != "task" and not draft.strays:
            outline = Outline.of(draft.value, limits, size // _BYTES_A_PART, earlier)
            if outline and earlier and cached and draft.before is cached.data and outline.same_as(earlier):
                return draft.before, outline
            if outline and outline.value(document.type) is not UNSET:
                values.check_size(len(data := outline.json()), limits, f"Document {document.kind!r}")
                return data, outline
        return self._encode(document, draft.value), None

    async def _read_epochs(self) -> None:
        for (_, name), draft in self._drafts.items():
            if draft.owner is not None and draft.document.scope == "conversation":
                draft.epoch = (await self._core.conversation(draft.owner)).epoch
                if draft.stored is not None:
                    draft.kept = await versions.to_keep(
                        self._core.storage, draft.owner, name, draft.stored, draft.epoch
                    )

    def _all_writes(self) -> list[Callable[[Commit], object]]:
        writes: list[Callable[[Commit], object]] = []
        for address, draft in self._drafts.items():
            now = self._core.conversations.get(draft.owner or "") if draft.document.scope == "conversation" else None
            if now is not None and now.epoch != draft.epoch:
                # A run began or ended while the history was being read, and a fork from there needs the old version.
                draft.epoch, draft.kept = now.epoch, draft.stored
            after, outline = self._encode_edited(draft)
            if after != draft.before:
                writes.append(partial(self._write_document, address=address, draft=draft, after=after, outline=outline))
        return writes + self._writes

    def _write_document(
        self, commit: Commit, address: tuple[str, str], draft: _Draft, after: bytes, outline: Outline | None
    ) -> None:
        scope, name = address
        document, old, cached = draft.document, draft.stored, draft.cached
        revision = old.revision + 1 if old else 1
        data = after
        if draft.strays is not None:
            log.warning("Document %r %s.", document.kind, documents.lacking_fields(draft.strays))
            data = documents.with_strays(document, draft.strays, draft.value, after)
        new = StoredDocument(Raw(data), document.version, revision, commit.tick(), draft.epoch, document.fork)
        changes = edits.between(cached.data, data) if cached else []
        if draft.kept is not None and draft.owner is not None:
            back = edits.undoing(changes, cached.data) if cached and draft.kept is old else None
            new = versions.keep(commit, draft.owner, name, draft.kept, new, back)
        if document.scope == "task":
            if scope not in self._core.tree.tasks:
                raise NotFound(f"There is no live task {scope!r}, and a task's documents end with it.")
            commit.put_step(scope, name, encode_record(new))
        elif len(data) >= LARGE_BYTES:
            large = edited(new, data, outline, cached, changes)
            if large.row.base == new.seq:
                commit.put_document(scope, documents.base_name(name), documents.padded(new))
            commit.put_document(scope, name, large.body)
            commit.after(self._core.large_documents.keep, address, large)
        else:
            commit.put_document(scope, name, encode_record(new))
            if old and len(old.data) >= LARGE_BYTES:
                commit.put_document(scope, documents.base_name(name), None)
        change = Change(document, draft.owner, draft.key, revision, new.seq, draft.before, after)
        commit.after(self._announce, address, change)

    def _announce(self, address: tuple[str, str], change: Change) -> None:
        core = self._core
        if address in core.feeds.listeners:
            core.feeds.publish(address, DocumentPatch(change.revision, change.patch), len(change.after))
        core.on_document(change)


def _awaiting_store(job: Job | None) -> AbstractContextManager[None]:
    return job.awaiting_store() if job else nullcontext()


@asynccontextmanager
async def transaction(
    core: Core, job: Job | None = None, also: Callable[[Commit], object] | None = None
) -> AsyncIterator[Transaction]:
    """The host's transaction, or with `job` a task's. `also` adds to its commit."""
    core.check_usable()
    with _awaiting_store(job):
        await core.transaction_lock.acquire()
    with ExitStack() as lock:
        lock.callback(core.transaction_lock.release)
        if job is not None:
            # Code that ignores its cancellation can commit nothing more, and mustn't hold up everyone else.
            job.on_dismiss = lock.close
        tx = Transaction(core, job)
        token = current_transaction.set(tx)
        try:
            yield tx
        finally:
            tx._open = False
            current_transaction.reset(token)
        with _awaiting_store(job):
            await tx._read_epochs()
        writes = tx._all_writes() + ([also] if also else [])
        if writes:
            with job.commit() if job else core.host_commit() as commit:
                for write in writes:
                    write(commit)
    # With nothing to write, what was read must still be safe before the host counts on it.
    with _awaiting_store(job):
        await (commit.stored() if writes else core.flush(sync=True))
