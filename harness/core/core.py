"""An open store, as its writer sees it: the live records in memory, ahead of the database by the commits queued."""

from __future__ import annotations

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from perdure.core import offspring, states
from perdure.core.clock import Clock, resolve
from perdure.core.commit import Commit
from perdure.core.errors import HarnessClosed, InTransaction, NotFound
from perdure.core.feeds import Feeds
from perdure.core.kinds import Kind
from perdure.core.large_documents import LargeDocuments
from perdure.core.limits import Limits
from perdure.core.scheduler import Scheduler
from perdure.core.step_cache import StepCache
from perdure.core.tree import Tree
from perdure.core.writer import Writer
from perdure.storage.base import Storage
from perdure.storage.errors import REFUSALS, StoreError, UnreadableRecord
from perdure.storage.records import Status, StoredConversation, StoredEntry, Task, task_id

if TYPE_CHECKING:
    from perdure.core.documents import Change
    from perdure.core.transactions import Transaction

log = logging.getLogger("perdure")

_CACHED_CONVERSATIONS = 1024

current_transaction: ContextVar[Transaction | None] = ContextVar("perdure_transaction", default=None)


class Core:
    """The writer's state of an open store: its live tasks, its commits and its scheduler."""

    def __init__(self, storage: Storage, clock: Clock, limits: Limits, sync_all: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self.pid = offspring.process_id()
        self.storage = storage
        self.clock = clock
        self.limits = limits
        self._sync_all = sync_all
        self.kinds: dict[str, Kind] = {}
        self.tree = Tree()
        self.steps = StepCache(storage)
        self.large_documents = LargeDocuments(storage)
        self.conversations: OrderedDict[str, StoredConversation] = OrderedDict()
        self.feeds = Feeds()
        self.seq = 0
        self.last_task = 0
        self.on_entry: Callable[[StoredEntry, Any], None] = lambda entry, value: None
        self.on_document: Callable[[Change], None] = lambda change: None
        # Adds to the commit that ends a task which has steps, while they can still be read.
        self.on_steps_end: Callable[[Commit, Task], None] = lambda commit, task: None
        self.transaction_lock = asyncio.Lock()
        # Held by whatever deletes or rewrites stored rows. It is taken before any other lock.
        self.upkeep_lock = asyncio.Lock()
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self.closing = False
        # What every operation raises from now on: a storage error, or that the harness is closed.
        self.failure: BaseException | None = None
        self.stopped: asyncio.Future[None] = self.loop.create_future()
        self.scheduler = Scheduler(self)
        self.writer = Writer(storage, clock, limits.full_disk_seconds, self.fail)
        storage.on_lost = self.fail

    async def load(
        self,
        kinds: Iterable[Kind],
        on_entry: Callable[[StoredEntry, Any], None],
        on_document: Callable[[Change], None],
        on_steps_end: Callable[[Commit, Task], None],
    ) -> None:
        """Read the live tasks. `on_entry` and `on_document` are told of each entry and document once it is stored."""
        self.on_entry, self.on_document, self.on_steps_end = on_entry, on_document, on_steps_end
        self.kinds = {kind.name: kind for kind in kinds}
        self.last_task, self.seq = await self.storage.counters()
        self.tree = Tree(await self.storage.live_tasks())
        self.steps.unread.update(self.tree.tasks)
        for task in self.tree.tasks.values():
            if kind := self.kinds.get(task.kind):
                kind.stored(None, task)

    def new_task_id(self) -> str:
        self.last_task += 1
        return task_id(self.last_task)

    def commit(self, *, sync: bool = False) -> Commit:
        """A commit of running work, which a full disk delays."""
        if self.failure is not None:
            raise self.failure
        return Commit(self, sync or self._sync_all, patient=True)

    def host_commit(self, *, sync: bool = True) -> Commit:
        """A commit of the host's, which a full disk refuses."""
        self.check_open()
        return Commit(self, sync or self._sync_all, patient=False)

    def begin_closing(self) -> None:
        """Admit no new work from now on."""
        self.closing = True

    def check_open(self) -> None:
        self.check_usable()
        # Not before running code has been cancelled, or this error would be stored as its own failure.
        if self.closing and not self.scheduler.running:
            raise HarnessClosed("The harness is closing. Open the store again to go on.")

    def check_usable(self) -> None:
        if self.failure is not None:
            raise self.failure
        transaction = current_transaction.get()
        if transaction is not None and transaction._is_open_in(self):
            raise InTransaction(
                "A transaction can't hold another durable operation, which would wait for it for ever. "
                "Use the transaction's own methods, or do this after it."
            )

    async def flush(self, *, sync: bool = False, patient: bool = False) -> None:
        """Wait until the database has caught up with memory, before reading the one or showing the other."""
        if self.failure is not None:
            raise self.failure
        await self.writer.flush(sync=sync, patient=patient)

    async def catch_up(self) -> None:
        """As `flush`, for one who will read only the database, and so isn't hurt when another's commit is refused."""
        try:
            await self.flush()
        except REFUSALS:
            if self.failure is not None:
                raise

    @contextmanager
    def vital_read(self) -> Iterator[None]:
        """Stop the harness if this read fails, where the error would otherwise pass for the application's own."""
        try:
            yield
        except StoreError as error:
            if not isinstance(error, UnreadableRecord):
                self.fail(error)
            raise

    @asynccontextmanager
    async def exclusive(self, *key: Hashable) -> AsyncIterator[None]:
        """Keep others who use this key out between looking something up and creating it."""
        async with self._locks.setdefault(key, asyncio.Lock()):
            yield

    async def find_conversation(self, id: str) -> StoredConversation | None:
        """A conversation's record, current until the caller next awaits. It stays cached while its lane is busy."""
        cache = self.conversations
        if id not in cache:
            async with self.exclusive("load", id):
                if id not in cache:
                    await self.catch_up()
                    stored = await self.storage.conversation(id)
                    self._trim_conversations()
                    if stored is not None:
                        cache.setdefault(id, stored)
        return cache.get(id)

    def release_conversation(self, id: str) -> None:
        """Let go of one whose work has ended, if there is no room for it. A subagent's came in without making any."""
        if len(self.conversations) > _CACHED_CONVERSATIONS and not self.tree.lane_length(id):
            self.conversations.pop(id, None)

    def _trim_conversations(self) -> None:
        cache = self.conversations
        for _ in range(min(2, len(cache) + 1 - _CACHED_CONVERSATIONS)):
            oldest = next(iter(cache))
            if self.tree.lane_length(oldest):
                cache.move_to_end(oldest)
            else:
                del cache[oldest]

    async def conversation(self, id: str) -> StoredConversation:
        found = await self.find_conversation(id)
        if found is None:
            raise NotFound(f"There is no conversation {id!r}. `perdure list` shows those that there are.")
        return found

    async def task(self, id: str) -> Task | None:
        """A task, live or ended. A live one is current until the caller next awaits."""
        if id not in self.tree.tasks:
            await self.catch_up()
            stored = await self.storage.task(id)
            if stored is not None and stored.status != "terminal" and id not in self.tree.tasks:
                # It was created and has ended during the read.
                return await self.task(id)
            return self.tree.tasks.get(id, stored)
        return self.tree.tasks[id]

    async def task_by_key(self, conversation: str | None, key: str) -> Task | None:
        """The task that has a key. Call this under `exclusive`, if a miss leads to creating the task."""
        if (id := self.tree.keys.get((conversation, key))) is not None:
            return self.tree.tasks[id]
        await self.catch_up()
        return await self.storage.task_by_key(conversation, key)

    async def abort(self, id: str) -> Status | None:
        """Mark a task and the work below it, and return the status that it had."""
        self.check_open()
        task = await self.task(id)
        if task is None:
            return None
        await self.abort_all([task] if task.status != "terminal" else [])
        return task.status

    async def abort_all(self, roots: list[Task]) -> None:
        with self.host_commit() as commit:
            commit.put_all(states.mark(roots, self.tree))
        await commit.stored()

    async def ended(self, id: str, unless: Callable[[], bool] = lambda: False, *, patient: bool = False) -> Task | None:
        """Wait for a task to end and return it, safe on disk. Returns None as soon as `unless` holds."""
        self.check_usable()
        seen = None
        while id in self.tree.tasks:
            if unless():
                await self.flush()
                return None
            seen = await self.scheduler.next_change(id)
            self.check_usable()
        if seen is None or seen.owner is not None:
            await self.flush(sync=True, patient=patient)
        task = seen or await self.task(id)
        if task is None:
            raise NotFound(f"There is no task {id!r}, or it has ended and been pruned. See `perdure tasks`.")
        return task

    async def idle(self) -> None:
        self.check_usable()
        while not states.at_rest(self._foreground(), self.tree):
            await self.scheduler.next_change(None)
            self.check_usable()
        await self.flush()

    def _foreground(self) -> Iterable[Task]:
        return (task for task in self.tree.tasks.values() if task.owner is None and task.tie != "background")

    def fail(self, error: BaseException) -> None:
        """Stop all work where it is, as a crash would, and give every waiter the error."""
        if self.failure is not None:
            return
        if not isinstance(error, HarnessClosed):
            log.error("The harness stops: %s", error)
        self.failure = error
        self.closing = True
        self.scheduler.halt()
        self.feeds.close(None if isinstance(error, HarnessClosed) else error)
        resolve(self.stopped)
