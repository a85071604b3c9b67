"""Signals: one value for a task under a key, kept whether it comes before the wait or during it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from perdure.core import states, values
from perdure.core.clock import resolve
from perdure.core.errors import CannotMigrate, InvalidValue
from perdure.core.job import Job, Waiter, signal_step

if TYPE_CHECKING:
    from perdure.core.commit import Commit
    from perdure.core.core import Core
    from perdure.storage.records import Task

log = logging.getLogger("perdure")

SignalAnswer = Literal["delivered", "duplicate", "invalid", "closed", "not_found"]

# Stands where the signal would, so that a late one can't change what a rerun sees. JSON never starts so.
EXPIRED = b"!expired"
_VERDICT_SECONDS = 1.0


async def send(
    core: Core, task_id: str, key: str, value: bytes, also: Callable[[Commit], object] | None = None
) -> SignalAnswer:
    """Store a signal, and say what became of it. `also` adds to the commit that stores it."""
    core.check_open()
    await core.steps.read(task_id)
    task = await core.task(task_id)
    if task is None:
        return "not_found"
    name = signal_step(key)
    earlier = core.steps.of(task_id).get(name)
    if task.outcome is not None or task.marked or earlier is not None:
        await core.flush(sync=True)
        return "closed" if task.outcome is not None or earlier in (None, EXPIRED) else "duplicate"
    try:
        for waiter in _waiters(core, task_id, key):
            if waiter.check is not None:
                waiter.check(value)
    except InvalidValue:
        return "invalid"
    with core.host_commit() as commit:
        dormant = put(core, commit, task, key, value) and task_id not in core.scheduler.jobs
        if also is not None:
            also(commit)
    if dormant and core.scheduler.running:
        # Only the task's code knows the type, and this signal is what makes that code run again.
        with core.feeds.next_event((task_id, name)) as verdict:
            await commit.stored()
            if await core.clock.wait(verdict, _VERDICT_SECONDS) and not verdict.result():
                return "invalid"
    await commit.stored()
    return "delivered"


def put(core: Core, commit: Commit, task: Task, key: str, value: bytes) -> bool:
    """Store a signal for a live task that has none under this key, and say whether its stored wait is for it."""
    woken = states.signalled(task, key)
    commit.put_step(task.id, signal_step(key), value)
    if woken is not task:
        commit.put(woken)
    elif task.wait and not task.wait.eager and task.id not in core.scheduler.jobs:
        # Older code may have stored this wait, and only a rerun shows what the present code waits for.
        commit.put(states.requeue(task))
    commit.after(_wake, core, task.id, key)
    return woken is not task


def accepted_step(key: str) -> str:
    """The name of the step which says that the application's code has been given a signal."""
    return f"accepted/:{key}"


def _waiters(core: Core, task_id: str, key: str) -> list[Waiter]:
    job = core.scheduler.jobs.get(task_id)
    return [waiter for waiter in job.waiters if waiter.signal == key] if job else []


def _wake(core: Core, task_id: str, key: str) -> None:
    for waiter in _waiters(core, task_id, key):
        resolve(waiter.future)


async def receive(job: Job, key: str, type: Any, deadline: float | None = None, *, lapses: bool = False) -> Any:
    """The signal's value, or `TimeoutError`. Either answer is the same on every rerun."""
    core = job.core
    name = signal_step(key)
    decode = partial(values.decode, type=type, what=f"Signal {key!r} for task {job.id}")
    expired = False
    while True:
        if name not in job.steps:
            if not expired and (deadline is None or deadline > core.clock.now()):
                await job.wait(waiter := Waiter(signal=key, check=decode, deadline=deadline, lapses=lapses))
                expired = waiter.expired
                continue
            with job.commit() as commit:
                job.put_step(commit, name, EXPIRED)
        stored = job.steps[name]
        await job.stored()
        if stored == EXPIRED:
            raise TimeoutError(f"Signal {key!r} didn't come in time.")
        try:
            value = decode(stored)
        except InvalidValue as error:
            # An earlier run has acted on it, so a wait for another value or a timeout would take a second path.
            if accepted_step(key) in job.steps:
                raise CannotMigrate(f"{error}. It did when it was received, so let the type accept it again") from None
            log.warning("%s. It is dropped, and the wait goes on.", error)
            if job.steps.get(name) is stored:
                with job.commit() as commit:
                    commit.put_step(job.id, name, None)
            core.feeds.publish((job.id, name), False)
        else:
            core.feeds.publish((job.id, name), True)
            return value
