"""What a store holds, and the batch that writes it."""

from __future__ import annotations

from enum import IntEnum
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

NULL = Raw(b"null")

Status = Literal["pending", "running", "waiting", "stalled", "completing", "terminal"]
OutcomeStatus = Literal["completed", "failed", "aborted", "faulted", "orphaned"]
StopReason = Literal["aborted", "restart_limit"]
# What an owner's success means for a task: it waits for a `spawned` one, aborts a `called` one,
# and leaves a `background` one alone, as does its abort. It waits for `cleanup` however it ends, and
# no abort from above reaches that.
Tie = Literal["spawned", "called", "background", "cleanup"]


class Doubt(IntEnum):
    """Why a store may not know all that was done in its name. It lasts until a person releases the store."""

    NONE = 0
    RESTORED = 1
    LOST_COMMITS = 2


# Starts a request id that Perdure made up, and that no sender can therefore repeat.
MADE_UP_KEY = "perdure.send/"


class Outcome(Struct, frozen=True, omit_defaults=True, gc=False):
    status: OutcomeStatus
    result: Raw = NULL
    error: str | None = None


class Wait(Struct, frozen=True, omit_defaults=True, gc=False):
    """What wakes a waiting task."""

    deadline: float | None = None
    signals: tuple[str, ...] = ()
    children: bool = False
    # The task may have had other work going beside its waits, so it runs again as soon as the store opens.
    eager: bool = False
    # Such work was seen to be going on, so a crash counts against the task.
    busy: bool = False
    # The deadline only limits a wait for a person, so the task counts as needing one.
    lapses: bool = False


class Task(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    kind: str
    status: Status
    created_at: float
    version: int = 1
    conversation: str | None = None
    owner: str | None = None
    tie: Tie = "spawned"
    # Makes a task that has no owning task unique in its conversation, or in the store.
    key: str | None = None
    # Tasks that share a lane run one at a time, oldest first.
    lane: str | None = None
    label: str | None = None
    input: Raw = NULL
    checkpoint: Raw = NULL
    outcome: Outcome | None = None
    # Why it is being stopped, if it is.
    marked: StopReason | None = None
    # Crashes that cut it off since it last made progress.
    restarts: int = 0
    wait: Wait | None = None
    stall: str | None = None
    # When it began to wait or stalled, or ended if it doesn't end with an owner.
    since: float | None = None
    # Opens that reran it for an eager wait, since it last made progress or the store was last closed.
    reruns: int = 0


class StoredConversation(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    agent: str | None
    created_at: float
    owner: str | None = None
    # A fork's inherited history, oldest first: each ancestor, and the last of its entries that counts.
    lineage: tuple[tuple[str, int], ...] = ()
    # Rises when a run starts and when it ends. A document keeps one version for each epoch in which it changed.
    epoch: int = 0
    runs: int = 0
    last_run: str | None = None
    settings: Raw = NULL
    # A subagent's that its callers find again by a name, and that therefore outlasts its owner.
    named: bool = False
    # The agent that it was made for, once a tool has handed it to another.
    first_agent: str | None = None


class StoredEntry(NamedTuple):
    seq: int
    conversation: str
    kind: str
    # The task that it belongs to: for a message, the run.
    task: str | None
    time: float
    body: bytes


class TaskRow(NamedTuple):
    id: int
    conversation: str
    kind: str
    owner: int | None
    key: str | None
    status: str
    body: bytes


def key_of(task: Task) -> str | None:
    """The key by which the host knows a task. A schedule that succeeds an ended one has it as its label."""
    return task.key or (task.label if task.tie == "background" else None)


def task_id(number: int) -> str:
    return f"t{number}"


def task_number(id: str) -> int:
    """The number in a task id, or 0, which no task has, if this isn't one."""
    digits = id[1:]
    return int(digits) if id[:1] == "t" and digits.isascii() and digits.isdigit() and len(digits) < 19 else 0


encode_record = msgspec.json.Encoder().encode


def task_row(task: Task) -> TaskRow:
    owner = int(task.owner[1:]) if task.owner else None
    body = encode_record(task)
    return TaskRow(int(task.id[1:]), task.conversation or "", task.kind, owner, task.key, task.status, body)


class Batch:
    """Encoded writes that a database stores all or none of. `retired` scopes are emptied first."""

    __slots__ = ("conversations", "counters", "documents", "entries", "retired", "sync", "tasks")

    def __init__(self, sync: bool = False) -> None:
        self.sync = sync
        self.counters: dict[str, int] = {}
        self.conversations: dict[str, bytes] = {}
        self.entries: list[StoredEntry] = []
        self.tasks: dict[str, TaskRow] = {}
        self.retired: set[str] = set()
        # By scope, then name. None deletes.
        self.documents: dict[str, dict[str, bytes | None]] = {}

    def retire(self, scope: str) -> None:
        self.retired.add(scope)
        self.documents.pop(scope, None)

    def absorb(self, later: Batch) -> None:
        """Add the writes of a later batch, so that storing this one equals storing both in order."""
        self.sync |= later.sync
        self.counters |= later.counters
        self.conversations |= later.conversations
        self.entries += later.entries
        self.tasks |= later.tasks
        for scope in later.retired:
            self.retire(scope)
        for scope, documents in later.documents.items():
            self.documents.setdefault(scope, {}).update(documents)
