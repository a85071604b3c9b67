"""The activity: be a store's writer for as long as it has work."""

import asyncio
import logging

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure.agent.definitions.app import App
from perdure.fleet import parking
from perdure.fleet.workflow import DRIVE, Parked
from perdure.harness import Harness
from perdure.storage.errors import StoreError, StoreLocked
from perdure.storage.postgres import PostgresStorage
from perdure.storage.postgres.lease import Contended
from perdure.storage.urls import Address

log = logging.getLogger("perdure")

# How often a store is looked at for parking, and how far off its next deadline must be.
_LINGER_SECONDS = 1.0
# How long the workflow has to take in a drive's result. Long, so that an overloaded fleet doesn't wake itself.
_ACKNOWLEDGE_SECONDS = 60.0


class Driver:
    def __init__(self, database: Address, app: App, grace: float) -> None:
        self._database = database
        self._app = app
        self._grace = grace

    @activity.defn(name=DRIVE)
    async def drive(self, store: str) -> Parked:
        heartbeat = asyncio.create_task(self._beat())
        try:
            return await self._until_parked(self._database.of(store))
        except asyncio.CancelledError:
            cause = "The worker is stopping, or Temporal has given it up."
        except Exception as error:
            if isinstance(error, StoreError):
                log.warning("Store %r will be tried again. %s", store, error)
            else:
                log.exception("Store %r will be tried again.", store)
            # Temporal keeps what is raised, and the application's errors may quote anything.
            cause = f"{type(error).__name__}; see the worker's log."
        finally:
            heartbeat.cancel()
        raise ApplicationError(cause, category=ApplicationErrorCategory.BENIGN)

    async def _beat(self) -> None:
        while True:
            activity.heartbeat()
            await asyncio.sleep(self._database.lease_seconds / 4)

    async def _until_parked(self, address: Address) -> Parked:
        try:
            storage = await PostgresStorage.open(address)
        except Contended:
            # No writer may follow, and then nothing else would wake the store.
            return Parked(epoch=0, due_in=_LINGER_SECONDS)
        except StoreLocked:
            # The holder's epoch stays unannounced, so the relay wakes the store when it lets go or falls silent.
            return Parked(epoch=0, due_in=None)
        lease = storage.held()
        lease.quiet_seconds = _ACKNOWLEDGE_SECONDS
        async with Harness.open(storage, self._app, grace=self._grace) as harness:
            core = harness._core
            while True:
                try:
                    await asyncio.wait([core.stopped], timeout=_LINGER_SECONDS)
                except asyncio.CancelledError:
                    # The workflow will get no result, and its next drive may find the store still held.
                    lease.quiet_seconds = 0
                    raise
                core.check_usable()
                # Nothing is awaited between this look and the close, so no tool can start in between.
                if parking.is_dormant(core):
                    due_in = parking.due_in(core)
                    if (due_in is None or due_in > _LINGER_SECONDS) and storage.upkeep.transport().stop_if_idle():
                        break
        return Parked(lease.epoch, parking.due_in(core))
