"""Drives the state table: starts what is ready, passes on marks and wake-ups, and suspends it all at close."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from perdure.core import kinds, offspring, states
from perdure.core.clock import Alarms, resolve
from perdure.core.errors import CannotMigrate, describe
from perdure.core.job import Job, Waiter
from perdure.storage.base import UNREADABLE
from perdure.storage.errors import StoreError, UnreadableRecord
from perdure.storage.records import Outcome, Task
from perdure.storage.upkeep import FROM_BACKUP

if TYPE_CHECKING:
    from perdure.core.commit import Commit
    from perdure.core.core import Core

log = logging.getLogger("perdure")

# Not a set: they are woken in the order in which they came, so that a seeded run can be replayed.
Waiters = dict[asyncio.Future[Any], None]


class Scheduler:
    """Starts a job for each task that is ready, and wakes whoever waits for one."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.running = False
        self.jobs: dict[str, Job] = {}
        # How many of them run under a timeout.
        self.timeouts = 0
        # Tasks whose code is yet to come. They can be aborted, but don't run.
        self.postponed: set[str] = set()
        # Code that ignored its cancellation, and no longer counts.
        self._abandoned: set[Job] = set()
        # Waiters for a task's end by its id. Those under None wait for any task with no owner.
        self.watchers: dict[str | None, Waiters] = {}
        # Waiters that also look again when work comes to rest: by the task or lane above that work, or None for any.
        self._restless: dict[str | None, Waiters] = {}
        self._alarms = Alarms(core.clock, self.consider)
        self._quarantine = asyncio.Semaphore(1)
        # Tasks see the context variables of whoever opened the harness, not of whoever happened to wake them.
        self._context = contextvars.copy_context()
        self._context.run(offspring.adopter.set, None)

    def is_busy(self) -> bool:
        """Whether anything is going on besides waiting."""
        return self._core.writer.busy or any(not job.is_waiting for job in self.jobs.values())

    def resume(self) -> None:
        """Recover from however the last writer ended, and start what is ready."""
        core = self._core
        core.check_open()
        if self.running:
            return
        self.running = True
        changes = {task.id: task for task in states.recover(core.tree, self.replays, core.limits.restarts)}
        deadlines = []
        ready = []
        for task in core.tree.tasks.values():
            reason = kinds.obstacle(task, core.kinds.get(task.kind))
            marked = (task if reason == UNREADABLE else changes.get(task.id, task)).marked
            if reason and task.outcome is None and not marked:
                log.warning("Task %s (%s) is stalled: %s.", task.id, task.kind, reason)
                if task.stall == reason:
                    changes.pop(task.id, None)
                else:
                    changes[task.id] = states.stall(changes.get(task.id, task), reason, core.clock.now())
                continue
            recovered = changes.get(task.id, task)
            if not reason and (resumed := core.kinds[task.kind].resumed(recovered)) is not recovered:
                changes[task.id] = resumed
            if recovered.wait is not None and recovered.wait.eager and not recovered.marked:
                log.warning(
                    "Task %s (%s) met a crash on each of its last %d reruns. It still waits, but what it had started "
                    "beside the wait won't run again until that ends, or the store is closed and opened.",
                    task.id,
                    task.kind,
                    task.reruns,
                )
            if task.wait is None or task.marked:
                ready.append(task.id)
            elif task.wait.deadline is not None:
                deadlines.append((task.wait.deadline, task.id))
        if changes:
            with core.commit() as commit:
                commit.put_all(changes.values())
        self._alarms.set(deadlines)
        for id in ready:
            self.consider(id)

    def replays(self, task: Task) -> bool:
        kind = self._core.kinds.get(task.kind)
        return kind is None or kinds.obstacle(task, kind) is not None or kind.replays(task)

    def consider(self, id: str) -> None:
        """Start a task if it is ready for something."""
        core = self._core
        task = core.tree.tasks.get(id)
        if task and self.running and id not in self.jobs:
            phase = states.phase(task, core.tree, core.clock.now())
            if phase and not (phase == "run" and id in self.postponed):
                self._launch(id, fresh=False)

    def rouse(self, commit: Commit, task: Task) -> None:
        """Store a task, and end its sleep or its stall early. Its code must look at the time again when it wakes."""
        is_dormant = task.wait is not None or task.stall not in (None, UNREADABLE, FROM_BACKUP)
        commit.put(states.requeue(task) if is_dormant else task)
        for waiter in self._waiters(task.id):
            # Its job may yet store this wait, which after a crash would last until its old deadline.
            waiter.deadline = self._core.clock.now()
        commit.after(self._end_waits, task.id)

    def _waiters(self, id: str) -> Iterable[Waiter]:
        return self.jobs[id].waiters if id in self.jobs else ()

    def _end_waits(self, id: str) -> None:
        for waiter in self._waiters(id):
            resolve(waiter.future)

    def notice(self, before: Task | None, task: Task) -> None:
        """Act on a change that is now stored."""
        if kind := self._core.kinds.get(task.kind):
            kind.stored(before, task)
        if self.timeouts:
            self._review_timeouts_above(task)
        if before is None and task.status == "running":
            if self.running and task.id not in self.jobs and task.id in self._core.tree.tasks:
                self._launch(task.id, fresh=True)
            return
        if task.status == "terminal":
            self._notice_end(task)
            return
        job = self.jobs.get(task.id)
        if job is None:
            self.consider(task.id)
        elif task.marked:
            job.abort()
        elif task.status == "pending":
            job.review_soon()
        if before is None or before.status != task.status or before.wait != task.wait:
            if owner := self.jobs.get(task.owner or ""):
                owner.review_soon()
            if task.status == "stalled" or (before is not None and task.status != "running"):
                self._came_to_rest(task)

    def _review_timeouts_above(self, task: Task) -> None:
        """A change at any depth may start or stop a timeout's clock, though no status in between changes."""
        while owner := self._core.tree.tasks.get(task.owner or ""):
            if (job := self.jobs.get(owner.id)) and job.countdown:
                job.review_soon()
            task = owner

    def _notice_end(self, task: Task) -> None:
        tree = self._core.tree
        if task.id in self.watchers:
            _wake(self.watchers[task.id], task)
        if task.lane and (following := tree.first_in_lane(task.lane)):
            self.consider(following.id)
            if following.status == "stalled":
                self._came_to_rest(following)
        if task.owner is None:
            _wake(self.watchers.get(None, {}))
        elif task.owner not in self.jobs:
            self.consider(task.owner)
        if (owner := tree.tasks.get(task.owner or "")) and (owner.status != "running" or owner.marked):
            self._came_to_rest(owner)

    def _came_to_rest(self, task: Task) -> None:
        if self._restless:
            for topic in (None, *map(_topic, (task, *self._core.tree.ancestors(task)))):
                _wake(self._restless.pop(topic, {}))

    def watch(self, id: str | None, future: asyncio.Future[Any]) -> None:
        self.watchers.setdefault(id, {})[future] = None

    def unwatch(self, id: str | None, future: asyncio.Future[Any]) -> None:
        watchers = self.watchers[id]
        del watchers[future]
        if not watchers:
            del self.watchers[id]

    async def next_change(self, id: str | None) -> Task | None:
        """Wait until a task ends, and return it; or until work that it waits on comes to rest, or the harness stops."""
        future: asyncio.Future[Task | None] = self._core.loop.create_future()
        self.watch(id, future)
        topic = None if id is None else _topic(self._core.tree.tasks[id])
        restless = self._restless.setdefault(topic, {})
        restless[future] = None
        try:
            return await future
        finally:
            self.unwatch(id, future)
            del restless[future]
            if not restless and self._restless.get(topic) is restless:
                del self._restless[topic]

    def _launch(self, id: str, fresh: bool) -> None:
        job = self.jobs[id] = Job(self._core, id, fresh)
        job.variables = self._context.copy()
        job.runner = offspring.start_own(self._core.loop, self._drive(job), id, job.variables)

    async def _drive(self, job: Job) -> None:
        offspring.adopter.set(partial(self._adopt, job.id))
        try:
            await self._advance(job)
        except asyncio.CancelledError:
            pass
        except Exception as error:
            if not job.revoked:
                self._core.fail(error)
        finally:
            self._abandoned.discard(job)
            self._dismiss(job)

    def _adopt(self, id: str, side_task: asyncio.Task[Any]) -> None:
        if job := self.jobs.get(id):
            job.adopt(side_task)

    def _dismiss(self, job: Job) -> None:
        if self.jobs.get(job.id) is job:
            del self.jobs[job.id]
            job.dismiss()
            if job.id in self._core.tree.tasks and not self._core.writer.stopping:
                self.consider(job.id)

    def abandon(self, job: Job) -> None:
        """Go on without code that ignores its cancellation."""
        log.warning("Task %s ignored its cancellation, and has lost its Context.", job.id)
        self._abandoned.add(job)
        job.keep_permits_until(job.runner)
        self._dismiss(job)

    async def _advance(self, job: Job) -> None:
        core = self._core
        if not job.fresh and core.steps.unread and (found := core.tree.tasks.get(job.id)):
            # Its owners' too, which its kind may look at though they stay dormant.
            for each in [found, *core.tree.ancestors(found)]:
                await core.steps.read(each.id)
        last = core.tree.tasks.get(job.id)
        if last and (last.marked or last.outcome) and last.lane and last.lane == last.conversation:
            # Its end may change its conversation, though its own code never runs here to read that.
            with suppress(UnreadableRecord):
                await core.find_conversation(last.lane)
        if job.revoked or job.id not in core.tree.tasks:
            return
        task = job.task
        if task.outcome is not None or job.marked:
            job.phase = states.phase(task, core.tree, 0)
            job.fresh = False
        else:
            job.phase = "run"
        if job.phase == "settle":
            with core.commit() as commit:
                commit.settle(task)
        elif job.phase is not None and (job.fresh or await self._start(job)):
            await self._execute(job)

    async def _start(self, job: Job) -> bool:
        """Store a task as running, at its kind's version. False if something else became of it."""
        core = self._core
        if job.task.restarts >= core.limits.restarts:
            if job.phase == "run":
                with core.commit() as commit:
                    commit.put_all(states.give_up(job.task, core.tree))
            else:
                await self._end_without_code(job, kinds.stopped("restart_limit"))
            return False
        if states.is_suspect(job.task, core.limits.restarts):
            await job.isolate(self._quarantine)
        stored = job.task
        try:
            task = kinds.upgraded(stored, core.kinds.get(stored.kind), core.steps.of(job.id), core.limits)
        except CannotMigrate as reason:
            await self._stall(job, str(reason))
            return False
        if task is not stored or task.status != "running":
            with core.commit() as commit:
                commit.put(states.start(task))
        await job.stored()
        return job.phase == "stop" or not job.marked

    async def _stall(self, job: Job, reason: str) -> None:
        if job.phase == "stop":
            await self._end_without_code(job, Outcome("orphaned", error=f"It was aborted while {reason}."))
        elif reason != UNREADABLE:
            log.warning("Task %s (%s) is stalled: %s.", job.id, job.task.kind, reason)
            with self._core.commit() as commit:
                commit.put(states.stall(job.task, reason, self._core.clock.now()))

    async def _end_without_code(self, job: Job, outcome: Outcome) -> None:
        if (kind := self._core.kinds.get(job.task.kind)) and job.task.version <= kind.version:
            outcome = await kind.salvage(job, outcome)
        with self._core.commit() as commit:
            commit.conclude(job.task, outcome)

    async def _execute(self, job: Job) -> None:
        task = job.task
        kind = self._core.kinds[task.kind]
        try:
            outcome = await (kind.stop(job, task.marked) if task.marked else kind.run(job))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # Raised a second time, it would cut short the close that it has begun.
            if (ending := offspring.hosts_exit_in(error)) and not self._core.writer.stopping:
                raise ending from None
            if job.interrupted:
                return
            if isinstance(error, CannotMigrate):
                await self._stall(job, str(error))
                return
            if isinstance(error, StoreError) and not isinstance(error, UnreadableRecord):
                # A failed read is no fault of this task, and may pass. It stops the harness, as a failed write does.
                raise
            log.error("Task %s (%s) faulted.", task.id, task.kind, exc_info=error)
            outcome = Outcome("faulted", error=describe(error))
        if not job.revoked and not self._core.writer.stopping:
            with self._core.commit() as commit:
                commit.conclude(job.task, outcome)

    async def close(self, grace: float) -> None:
        """Let work that can't be replayed finish, cancel the rest, and leave it all ready for the next writer."""
        core = self._core
        was_running, self.running = self.running, False
        self._alarms.stop()
        graced = [job for job in self.jobs.values() if job.phase == "run" and not self._replays_now(job)]
        needed = {task.id for job in graced for task in core.tree.subtree(job.task)}
        for job in self.jobs.values():
            if job.id not in needed:
                job.revoke()
        await self._outlast(graced, grace)
        for job in self.jobs.values():
            job.revoke()
        await self._outlast(list(self.jobs.values()), min(core.limits.cancel_seconds, max(grace, 1.0)))
        for job in [*self.jobs.values(), *self._abandoned]:
            for stubborn in filter(None, (job.runner, job.body)):
                job.leave_behind(stubborn)
        if was_running and core.failure is None:
            left = [(task, self._suspended(task)) for task in core.tree.tasks.values()]
            if changed := [after for before, after in left if after is not before and after != before]:
                with core.commit(sync=True) as commit:
                    commit.put_all(changed)

    def _replays_now(self, job: Job) -> bool:
        task = self._core.tree.tasks.get(job.id)
        return task is None or job.revoked or self.replays(task)

    def _suspended(self, task: Task) -> Task:
        if task.reruns:
            task = replace(task, reruns=0)
        if task.status not in ("running", "pending") and not states.is_busy_beside(task):
            return task
        kind = self._core.kinds.get(task.kind)
        return states.requeue(kind.suspended(task) if kind else task)

    async def _outlast(self, jobs: list[Job], seconds: float) -> None:
        if jobs:
            all_done = asyncio.ensure_future(asyncio.wait([job.runner for job in jobs]))
            await self._core.clock.wait(all_done, seconds)
            all_done.cancel()

    def halt(self) -> None:
        self.running = False
        self._alarms.stop()
        for job in self.jobs.values():
            job.revoke()
        for restless in self._restless.values():
            _wake(restless)


def _topic(task: Task) -> str:
    """What a task's waiters listen to. Whatever is first in a lane holds up the rest, so they share one."""
    return task.lane or task.id


def _wake(futures: Waiters, result: Task | None = None) -> None:
    for future in futures:
        if not future.done():
            future.set_result(result)
