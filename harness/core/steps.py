"""Durable steps: operations that give a rerun of a task what they gave its first run."""

import inspect
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import Raw, Struct

from perdure.core import signals, values
from perdure.core.commit import Commit
from perdure.core.errors import InvalidValue, KeyConflict, KeyRequired, TaskEnded
from perdure.core.job import Job, signal_step
from perdure.core.kinds import CLEAN_UP, Kind, is_position
from perdure.core.transactions import Transaction, transaction
from perdure.storage.records import encode_record

# Before the name of a signal's step, this makes that of the step which says that a checkpoint has passed it.
_TAKEN = "taken/"
# The step which says that the checkpoint has moved without forgetting, so that some steps may lie behind it.
_PASSED = "passed/:steps"


class _Spawned(Struct, frozen=True):
    task: str
    kind: str
    version: int
    input: Raw


class _Inside(Struct, frozen=True):
    """The positions and signals that a memo's function took, which count for a rerun that skips it."""

    positions: dict[str, int]
    received: dict[str, int]


def check_key(key: str) -> str:
    if "/" in values.check_name("A key", key) or is_position(key):
        raise InvalidValue(
            f"The key {key!r} can't be used: '/' joins keys into call ids, and positive integers are the keys "
            "of steps that have none. Try one such as 'item-1'."
        )
    return key


class KeyUse(NamedTuple):
    """What a key stands for: a tool, an agent or a kind of task, with what it was given."""

    name: str
    arguments: Raw
    version: int = 1

    def __str__(self) -> str:
        return f"{self.name}({bytes(self.arguments).decode()})"[:1000]


def check_same(key: str, stored: KeyUse, asked: KeyUse) -> None:
    """Raise `KeyConflict` for a key that is used in two ways. An input of an older version can't be compared."""
    if stored.name != asked.name or (stored.version == asked.version and stored.arguments != asked.arguments):
        raise KeyConflict(
            f"The key {key!r} is already used for something else.\n  stored: {stored}\n  asked:  {asked}\n"
            "Give each step its own key, and keep what changes between runs in ctx.memo()."
        )


def check_same_task(key: str, stored: KeyUse, kind: Kind, input: bytes) -> None:
    """Raise `KeyConflict` unless a key's task is of this kind, and would get this input."""
    asked = KeyUse(kind.name, Raw(input), kind.version)
    if stored != asked and stored._replace(arguments=kind.respelled(stored.arguments)) != asked:
        check_same(key, stored, asked)


async def called(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a function of the application's, which may or may not be async."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


class Steps:
    """The steps of one pass through a task's code. Each operation has keys and positions of its own.

    A pass with a `prefix` keeps its steps apart from the task's. It shares its signals, and reads its memos.
    One that `syncs` gives no memo or transaction back before that is safe from a power cut.
    """

    def __init__(self, job: Job, prefix: str = "", *, syncs: bool = False) -> None:
        self._job = job
        self._prefix = prefix
        self._syncs = syncs
        self._positions: Counter[str] = Counter()
        # The steps of the signals that this pass has taken, and how often.
        self._received: Counter[str] = Counter()
        self._has_stepped = False
        self.ended = False

    def end(self) -> None:
        self.ended = True

    @property
    def job(self) -> Job:
        if self.ended:
            raise TaskEnded(f"This attempt of task {self._job.id} has ended, so its Context can no longer be used.")
        return self._job

    def key(self, operation: str, key: str | None) -> str:
        job = self.job
        job.core.check_usable()
        self._has_stepped = True
        if key is not None:
            return self._prefix + check_key(key)
        if job.on_side_task():
            job.admit()
            raise KeyRequired(
                f"ctx.{operation}() was invoked from another asyncio task than the tool's own, so its position "
                "could differ on a rerun. Give it a key, as in key='first'."
            )
        self._positions[operation] += 1
        return f"{self._own_prefix}{self._positions[operation]}"

    @property
    def _own_prefix(self) -> str:
        """Clean-up must not be handed the positions or the timeouts of the code that was aborted."""
        return CLEAN_UP if self.job.phase == "stop" else self._prefix

    async def _once(self, name: str, body: bytes) -> bytes:
        """Store a step unless it is stored already, and return what is."""
        job = self.job
        if name not in job.steps:
            with job.commit() as commit:
                job.put_step(commit, name, body)
        body = job.steps[name]
        await job.stored(sync=self._syncs)
        return body

    async def memo(self, key: str, function: Callable[[], Any], type: Any) -> Any:
        self._has_stepped = True
        name, what = f"memo/:{key}", f"Memo {key!r}"
        if self._prefix and name not in self.job.steps:
            name = f"memo/{self._prefix}:{key}"
        job, inside = self.job, f"inside/{name}"
        # Only the job's own asyncio task takes positions, and it may move on while another is in a memo.
        counts = not job.on_side_task() and name not in self._positions
        body = job.steps.get(name)
        if body is None:
            positions, received = self._positions.copy(), self._received.copy()
            body = values.encode(await called(function), job.core.limits, type, what)
            if counts and self._positions != positions:
                # Counted like a step, so that they count once however often it is read, as by a memo around it.
                self._positions[name] = 1
            taken = _Inside(self._positions - positions if counts else {}, self._received - received)
            if taken.positions or taken.received:
                with self.job.commit() as commit:
                    commit.put_step(job.id, inside, encode_record(taken))
        elif inside in job.steps:
            taken = values.decode(job.steps[inside], _Inside)
            self._positions.update(taken.positions if counts else {})
            self._received.update(taken.received)
        return values.decode(await self._once(name, body), type, what)

    async def _deadline(self, name: str, seconds: float) -> float:
        if not isinstance(seconds, int | float) or not math.isfinite(seconds):
            raise InvalidValue(f"A wait takes a finite number of seconds, not {seconds!r}.")
        return float(await self._once(name, encode_record(self.job.core.clock.now() + seconds)))

    async def sleep(self, key: str, seconds: float) -> None:
        await self.job.sleep_until(await self._deadline(f"sleep/{key}", seconds))

    async def wait_signal(
        self, key: str, type: Any, timeout: float | None, complete: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        """The value as `complete` gives it. It counts as received only then, since any wait may be cancelled."""
        self._has_stepped = True
        deadline = None if timeout is None else await self._deadline(f"timeout/{self._own_prefix}:{key}", timeout)
        value = await complete(await signals.receive(self.job, key, type, deadline))
        self._received[signal_step(key)] += 1
        if (accepted := signals.accepted_step(key)) not in self.job.steps:
            # Not waited for: whatever the code does with the value is stored after it.
            with self.job.commit() as commit:
                commit.put_step(self._job.id, accepted, b"true")
        return value

    def note_received(self, commit: Commit) -> None:
        """With a checkpoint, by which a rerun may skip the waits, and so take their signals for new ones."""
        for name in sorted(self._received):
            if _TAKEN + name not in self.job.steps:
                commit.put_step(self._job.id, _TAKEN + name, b"true")
        self._received.clear()

    def note_passed(self, commit: Commit) -> None:
        if _PASSED not in self.job.steps:
            commit.put_step(self._job.id, _PASSED, b"true")

    @property
    def are_all_ahead(self) -> bool:
        """Whether each stored step came after the checkpoint, and this pass has yet to come to any."""
        return not self._has_stepped and _PASSED not in self.job.steps

    def forget(self, commit: Commit, kept: tuple[str, ...]) -> None:
        """Delete the task's steps, and count positions from one again, as a rerun from its checkpoint will.

        Those stay whose names start with one of `kept`, and the signals that have yet to be received.
        """
        job, kept = self.job, (*kept, signal_step(""))
        received = {*self._received, *(name.removeprefix(_TAKEN) for name in job.steps if name.startswith(_TAKEN))}
        for name, body in list(job.steps.items()):
            # A timeout goes even if its wait was cancelled before it could raise, or it would end the next one.
            if name in received or body == signals.EXPIRED or not name.startswith(kept):
                commit.put_step(job.id, name, None)
        job.progress(commit)
        self._positions.clear()
        self._received.clear()

    async def spawn(
        self, key: str, kind: Kind, input: bytes, background: bool, also: Callable[[Commit, str], None] | None = None
    ) -> str:
        """The id of the task. `also` adds to the commit that creates it."""
        job, name = self.job, f"spawn/{key}"
        if name not in job.steps:
            with job.commit() as commit:
                conversation = job.admit().conversation
                task = commit.create(
                    kind, input, conversation=conversation, owner=job.id, tie="background" if background else "spawned"
                )
                if also is not None:
                    also(commit, task.id)
                job.put_step(commit, name, encode_record(_Spawned(task.id, kind.name, kind.version, Raw(input))))
        step: _Spawned = values.decode(job.steps[name], _Spawned)
        check_same_task(key, KeyUse(step.kind, step.input, step.version), kind, input)
        await job.stored()
        return step.task

    async def transaction(self, key: str, function: Callable[[Transaction], Any], type: Any) -> Any:
        job, name, what = self.job, f"transaction/{key}", f"The result of transaction {key!r}"
        core = job.core
        async with core.exclusive(job.id, name):
            if name not in job.steps:

                def record(commit: Commit) -> None:
                    self.job.put_step(commit, name, body)

                async with transaction(core, job, record) as tx:
                    body = values.encode(await called(function, tx), core.limits, type, what)
        body = job.steps[name]
        await job.stored(sync=self._syncs)
        return values.decode(body, type, what)
