"""One atomic write."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from msgspec.structs import replace

from perdure.core import states
from perdure.core.clock import thousandths
from perdure.core.kinds import Kind
from perdure.storage.base import UNREADABLE
from perdure.storage.records import (
    MADE_UP_KEY,
    NULL,
    Batch,
    Doubt,
    Outcome,
    StoredConversation,
    StoredEntry,
    Task,
    Tie,
    encode_record,
    key_of,
    task_row,
)
from perdure.storage.upkeep import FROM_BACKUP

if TYPE_CHECKING:
    from perdure.core.core import Core


class Commit:
    """One atomic write, used as `with core.commit() as commit:` with no `await` inside.

    Each write is encoded, and applied to the core's memory, at once. So commits are checked in the order in
    which they will be stored, and one that raises is taken back alone. What others may see waits in `after`.
    """

    __slots__ = ("_after", "_batch", "_core", "_group", "_patient", "_undo")

    def __init__(self, core: Core, sync: bool, patient: bool) -> None:
        self._core = core
        self._patient = patient
        self._batch = Batch(sync)
        self._after: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Commit:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error_type is not None:
            for undo in reversed(self._undo):
                undo()
            return
        group = self._group = self._core.writer.add(self._batch)
        group.after += self._after
        if self._patient:
            group.patient = True
        else:
            group.undo += self._undo

    async def stored(self) -> None:
        await self._group.stored()

    def after(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Call something once this commit is stored. Callbacks run in the order of the commits."""
        self._after.append((callback, arguments))

    def require_sync(self) -> None:
        """Make this commit, and all before it, safe from a power cut."""
        self._batch.sync = True

    def put(self, task: Task) -> None:
        core = self._core
        before = core.tree.tasks.get(task.id)
        self._batch.tasks[task.id] = task_row(task)
        core.tree.put(task)
        self._undo.append(partial(core.tree.restore, before) if before else partial(core.tree.remove, task))
        self._after.append((core.scheduler.notice, (before, task)))

    def put_all(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self.put(task)

    def checkpoint(self, task: Task, record: object) -> None:
        """Replace a live task's checkpoint. This alone doesn't count as progress."""
        self.put(replace(task, checkpoint=Raw(encode_record(record))))

    def create(
        self,
        kind: Kind,
        input: bytes,
        *,
        id: str | None = None,
        conversation: str | None = None,
        owner: str | None = None,
        tie: Tie = "spawned",
        key: str | None = None,
        lane: str | None = None,
        label: str | None = None,
        checkpoint: Raw = NULL,
        may_be_old: bool = False,
    ) -> Task:
        """Add a task. One that can start, and can't need migrating, is stored as running to save it a commit."""
        core = self._core
        starts = core.scheduler.running and not may_be_old and (lane is None or not core.tree.lane_length(lane))
        task = Task(
            id or core.new_task_id(),
            kind.name,
            "running" if starts else "pending",
            thousandths(core.clock.now()),
            kind.version,
            conversation,
            owner,
            tie,
            key,
            lane,
            label,
            Raw(input),
            checkpoint,
        )
        if core.storage.doubt and _may_be_a_repeat(task, core.storage.doubt):
            task = states.stall(task, FROM_BACKUP, task.created_at)
        self.put(task)
        return task

    def end_doubt(self) -> None:
        """Hold no more new work, on a person's word."""
        storage = self._core.storage
        if storage.doubt:
            self._undo.append(partial(setattr, storage, "doubt", storage.doubt))
            storage.doubt = self._batch.counters["doubt"] = Doubt.NONE

    def progress(self, task: Task) -> None:
        """Note that a task has moved on, so that earlier crashes no longer count against it."""
        if task.restarts or task.reruns:
            self.put(states.progressed(task))

    def conclude(self, task: Task, outcome: Outcome) -> None:
        if outcome.status != "completed":
            self._compensate(replace(task, outcome=outcome))
        task, marks = states.conclude(task, outcome, self._core.tree)
        self.put_all(marks)
        if task.status == "completing":
            self.put(task)
        else:
            self.end(task)

    def settle(self, task: Task) -> None:
        """End a completing task whose children have ended, unless its kind has more for it to wait for."""
        if task.outcome is not None and task.outcome.status != "completed":
            self._compensate(task)
        if not self._core.tree.has_children(task.id):
            self.end(states.settle(task))

    def _compensate(self, task: Task) -> None:
        kind = self._core.kinds.get(task.kind)
        # Another copy of the store may have finished held work, or have taken it back already.
        if kind and task.stall != FROM_BACKUP and not self._core.tree.has_children(task.id):
            kind.compensate(self, task)

    def end(self, task: Task) -> None:
        """Store a terminal record, with all that follows from it."""
        core = self._core
        kind = core.kinds.get(task.kind)
        if kind is not None and task.version <= kind.version and core.tree.tasks[task.id].stall != UNREADABLE:
            task = kind.ended(self, task)
        if task.owner is None or task.tie == "background":
            task = replace(task, since=thousandths(core.clock.now()))
        self.put(task)
        if core.steps.may_have(task.id):
            core.on_steps_end(self, task)
            self._batch.retire(task.id)
            self.after(core.steps.forget, task.id)
        owner = core.tree.tasks.get(task.owner or "")
        if owner is not None and (woken := states.child_ended(owner)) is not owner:
            self.put(woken)
        # Nobody but the host waits for such a task, and a power cut mustn't take back what the host is told.
        self._batch.sync |= task.owner is None

    def put_step(self, task: str, name: str, body: bytes | None) -> None:
        """Write one of a task's own documents, which last until it ends."""
        self._undo.append(partial(self._core.steps.set, task, name, self._core.steps.of(task).get(name)))
        self._core.steps.set(task, name, body)
        self.put_document(task, name, body)

    def put_document(self, scope: str, name: str, body: bytes | None) -> None:
        self._batch.documents.setdefault(scope, {})[name] = body

    def retire(self, scope: str) -> None:
        """Delete all the documents of a scope."""
        self._batch.retire(scope)

    def put_conversation(self, conversation: StoredConversation) -> None:
        cache = self._core.conversations
        before = cache.get(conversation.id)
        self._batch.conversations[conversation.id] = encode_record(conversation)
        cache[conversation.id] = conversation
        self._undo.append(
            partial(cache.__setitem__, before.id, before) if before else partial(cache.pop, conversation.id, None)
        )

    def append(
        self, conversation: str, kind: str, body: bytes, task: str | None = None, value: Any = None, time: float = 0
    ) -> StoredEntry:
        """Add an entry. `value` is the body as its writer has it, which spares the listeners from decoding it."""
        core = self._core
        core.seq += 1
        entry = StoredEntry(core.seq, conversation, kind, task, time or core.clock.now(), body)
        self._batch.entries.append(entry)
        self._after.append((core.on_entry, (entry, value)))
        return entry

    def keep_counters(self) -> None:
        """Store the highest ids given out, before the rows that show them are deleted."""
        self._batch.counters["task"] = self._core.last_task
        self.tick()

    def tick(self) -> int:
        """A sequence number for something that isn't an entry."""
        self._core.seq += 1
        self._batch.counters["seq"] = self._core.seq
        return self._core.seq


def _may_be_a_repeat(task: Task, doubt: Doubt) -> bool:
    """Whether a store in doubt holds a new task. After a restore, it holds work whose sender counts on its key.

    It holds clean-up too, since work that was already ending when the copy was made is not held itself.
    """
    if task.owner is not None or task.tie == "cleanup":
        return task.tie == "cleanup"
    return doubt is Doubt.LOST_COMMITS or ((key := key_of(task)) is not None and not key.startswith(MADE_UP_KEY))
