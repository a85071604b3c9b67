"""Group commit: all the commits that are waiting go to the database in one transaction."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from perdure.core.clock import Clock, resolve
from perdure.core.errors import HarnessClosed
from perdure.storage.base import Storage
from perdure.storage.errors import REFUSALS
from perdure.storage.records import Batch

log = logging.getLogger("perdure")

_RETRY_SECONDS = 0.25


class Group:
    """Commits that are stored together, with what to do once they are and how to take them back if not."""

    __slots__ = ("after", "batch", "done", "error", "patient", "undo", "waiters")

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.after: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.undo: list[Callable[[], object]] = []
        # Running work depends on it, so a full disk or an outside lock delays it rather than refusing it.
        self.patient = False
        self.waiters: list[asyncio.Future[None]] = []
        self.done = False
        self.error: BaseException | None = None

    async def stored(self) -> None:
        if not self.done:
            # A future for each waiter, so that cancelling one touches nothing else.
            waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self.waiters.append(waiter)
            await waiter
        if self.error is not None:
            raise self.error

    def finish(self, error: BaseException | None = None) -> None:
        self.done = True
        self.error = error
        self.after = []
        self.undo = []
        for waiter in self.waiters:
            resolve(waiter)


class Writer:
    """Stores the queued commits in order, a group at a time."""

    def __init__(
        self, storage: Storage, clock: Clock, patience_seconds: float, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._storage = storage
        self._clock = clock
        self._patience_seconds = patience_seconds
        self._on_failure = on_failure
        self._filling: Group | None = None
        self._writing: Group | None = None
        self._waiting_for_room = False
        # An earlier writer may have died between a write and its sync.
        self._synced = False
        self._wake: asyncio.Future[None] | None = None
        self._task = asyncio.create_task(self._run(), name="perdure writer")

    @property
    def busy(self) -> bool:
        return (self._filling or self._writing) is not None and not self._waiting_for_room

    @property
    def stopping(self) -> bool:
        """Whether it is stopping, as it also is when the event loop is torn down around an open harness."""
        return self._task.done() or self._task.cancelling() > 0

    def add(self, batch: Batch) -> Group:
        if self._filling is None:
            self._filling = Group(batch)
            if self._wake is not None:
                resolve(self._wake)
        else:
            self._filling.batch.absorb(batch)
        return self._filling

    async def flush(self, *, sync: bool = False, patient: bool = False) -> None:
        """Wait until every commit made so far is stored."""
        last = self._filling or self._writing
        if sync and not (last.batch.sync if last else self._synced):
            last = self.add(Batch(sync=True))
        if last is not None:
            last.patient |= patient
            await last.stored()

    def insist(self) -> None:
        """Running work has acted on what is queued, so a full disk may no longer take that back."""
        if last := self._filling or self._writing:
            last.patient = True

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        try:
            while True:
                if self._filling is None:
                    self._wake = asyncio.get_running_loop().create_future()
                    await self._wake
                else:
                    self._writing, self._filling = self._filling, None
                    await self._store(self._writing)
        except Exception as error:
            self._fail(error)
        except (asyncio.CancelledError, SystemExit, KeyboardInterrupt) as ending:
            self._fail(HarnessClosed("The harness is closed. Open the store again to go on."))
            if not isinstance(ending, asyncio.CancelledError):
                raise

    async def _store(self, group: Group) -> None:
        give_up_at = None
        while True:
            try:
                await self._storage.write(group.batch)
                break
            except REFUSALS as error:
                if not any(queued.patient for queued in self._queued()):
                    self._take_back(error)
                    return
                if give_up_at is None:
                    give_up_at = self._clock.now() + self._patience_seconds
                    log.warning("%s Retrying for %g seconds.", error, self._patience_seconds)
                if self._clock.now() >= give_up_at:
                    raise
            self._waiting_for_room = True
            await self._clock.sleep(_RETRY_SECONDS)
            self._waiting_for_room = False
        self._writing = None
        self._synced = group.batch.sync
        for callback, arguments in group.after:
            try:
                callback(*arguments)
            except Exception:
                log.exception("A commit was stored, but reporting it failed.")
        group.finish()

    def _queued(self) -> list[Group]:
        return [group for group in (self._writing, self._filling) if group is not None]

    def _take_back(self, error: BaseException) -> None:
        """Fail a group with the one behind it, whose commits may build on it."""
        for group in reversed(self._queued()):
            for undo in reversed(group.undo):
                undo()
            group.finish(error)
        self._writing = self._filling = None

    def _fail(self, error: BaseException) -> None:
        for group in self._queued():
            group.finish(error)
        self._writing = self._filling = None
        self._on_failure(error)
