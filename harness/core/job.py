"""One execution of a task's code, and the one wait that serves time, signals, tasks and people."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec import Raw

from perdure.core import offspring, states
from perdure.core.clock import Timer, resolve
from perdure.core.countdown import Countdown, TimedOut
from perdure.core.errors import HarnessClosed, TaskEnded, comes_of_stop_signal
from perdure.storage.records import Task, Wait

if TYPE_CHECKING:
    from perdure.core.commit import Commit
    from perdure.core.core import Core


T = TypeVar("T")


class Waiter:
    """An open wait for a deadline, a signal, a child, or the first of them."""

    __slots__ = ("check", "child", "deadline", "expired", "future", "lapses", "side_task", "signal")

    # Both are set when the wait begins.
    future: asyncio.Future[Any]
    # The asyncio task that waits, if the application started it beside the job's own.
    side_task: asyncio.Task[Any] | None

    def __init__(
        self,
        *,
        deadline: float | None = None,
        signal: str | None = None,
        check: Callable[[bytes], object] | None = None,
        child: str | None = None,
        lapses: bool = False,
    ) -> None:
        self.deadline = deadline
        self.lapses = lapses
        self.signal = signal
        # Raises `InvalidValue` for a signal that this wait couldn't use.
        self.check = check
        self.child = child
        self.expired = False

    def expire(self) -> None:
        self.expired = True
        resolve(self.future)


class Job:
    """What a kind's code speaks through. It may read these fields; only the core assigns them."""

    runner: asyncio.Task[None]
    # The context variables of `runner`.
    variables: Context
    # The asyncio task in which the application's code runs, if that is not `runner`.
    body: asyncio.Task[Any] | None = None
    phase: states.Phase | None = None
    # Told to stop by a mark. A result that it still returns is stored.
    cancelled = False
    # No longer speaks for its task, because it ended, was abandoned or the harness closed.
    revoked = False
    finishing = False
    # Its code may be having an effect that mustn't happen twice, so the store stays locked while that code lives.
    has_effect = False
    countdown: Countdown | None = None
    on_dismiss: Callable[[], None] | None = None
    _end_pause: Callable[[], None] | None = None
    _abandon_timer: Timer | None = None
    # While it consults code that a mark doesn't cancel: resolved when that code has had its time.
    _overdue: asyncio.Future[None] | None = None
    _quarantine: asyncio.Semaphore | None = None
    _review_due = False
    _permits: Sequence[asyncio.Semaphore] = ()
    _permits_taken = 0
    _queueing = False
    _store_waits = 0
    _put_off: Callable[[Commit], None] | None = None

    def __init__(self, core: Core, id: str, fresh: bool) -> None:
        self.core = core
        self.id = id
        # Started by the commit that created its task, so no earlier execution can have done anything.
        self.fresh = fresh
        self.waiters: dict[Waiter, None] = {}
        # The live asyncio tasks that its code has started, each with the one that started it.
        self._side_tasks: dict[asyncio.Task[Any], asyncio.Task[Any] | None] = {}

    @property
    def task(self) -> Task:
        task = self.core.tree.tasks.get(self.id)
        if task is None or self.revoked:
            if self.core.closing:
                raise HarnessClosed(f"The harness has closed, so task {self.id} can store nothing more here.")
            raise TaskEnded(f"Task {self.id} has ended, so its Context can no longer be used.")
        return task

    @property
    def steps(self) -> Mapping[str, bytes]:
        return self.core.steps.of(self.id)

    @property
    def marked(self) -> bool:
        """Whether the task must stop. The answer is acted on, so a full disk can't then refuse the mark."""
        if self.task.marked is None:
            return False
        self.core.writer.insist()
        return True

    @property
    def interrupted(self) -> bool:
        """Whether an exception now comes of the harness stopping this code, and so isn't the task's own failure."""
        if self.revoked or self.core.writer.stopping:
            return True
        return self.phase == "run" and self.marked

    @property
    def is_waiting(self) -> bool:
        return self._queueing or (bool(self.waiters) and not any(waiter.future.done() for waiter in self.waiters))

    def on_side_task(self) -> bool:
        """Whether the code that asks runs in an asyncio task that the application started beside this job's own."""
        return asyncio.current_task(self.core.loop) is not (self.body or self.runner)

    def adopt(self, side_task: asyncio.Task[Any]) -> None:
        starter = asyncio.current_task(self.core.loop)
        # It is never at work, and makes no side task count as waiting.
        if starter is self.runner and offspring.is_only_waiting(side_task.get_coro()):
            return
        self._side_tasks[side_task] = starter
        # Naming a context spares a copy of the current one.
        side_task.add_done_callback(self._side_task_ended, context=self.variables)

    def _side_task_ended(self, side_task: asyncio.Task[Any]) -> None:
        del self._side_tasks[side_task]
        if self.waiters and not self._review_due:
            self.review_soon()

    def _works_beside_waits(self) -> bool:
        """Whether any side task is at work. One that started others, or is in a queue, counts as waiting."""
        idle = {*self._side_tasks.values(), *(waiter.side_task for waiter in self.waiters)}
        return any(task not in idle and not offspring.is_queueing(task) for task in self._side_tasks)

    def commit(self, *, sync: bool = False) -> Commit:
        self.core.check_usable()
        self.task  # noqa: B018 - raises if this job no longer speaks for its task
        return self.core.commit(sync=sync)

    async def stored(self, *, sync: bool = False) -> None:
        """Wait until every commit made so far is stored. A full disk delays this, and doesn't fail it."""
        if self._overdue is None:
            await self.core.flush(sync=sync, patient=True)
        else:
            with self.awaiting_store():
                await self.core.flush(sync=sync, patient=True)

    @contextmanager
    def awaiting_store(self) -> Iterator[None]:
        """Count this as a durable wait for `consult`, since a busy store is no fault of the code that cleans up."""
        self._store_waits += 1
        self._limit_time()
        try:
            yield
        finally:
            self._store_waits -= 1
            self._limit_time()

    def admit(self, *, or_cleanup: bool = False) -> Task:
        """Check that this task may start new work, just before it does, and return it."""
        task = self.task
        if task.marked and self.marked and not (or_cleanup and self.phase == "stop"):
            raise TaskEnded(f"Task {self.id} was aborted, so it can start no new work.")
        if self.core.closing:
            self.revoke()
            raise asyncio.CancelledError
        return task

    def save(self, commit: Commit, checkpoint: bytes) -> None:
        """Replace the checkpoint. A different one is progress."""
        task = self.task
        if task.checkpoint != Raw(checkpoint):
            commit.checkpoint(task, Raw(checkpoint))
            self.progress(commit)

    def put_step(self, commit: Commit, name: str, body: bytes) -> None:
        commit.put_step(self.id, name, body)
        self.progress(commit)

    def progress(self, commit: Commit) -> None:
        commit.progress(self.task)
        self._leave_quarantine()
        if (write := self._put_off) is not None:
            self._put_off = None
            write(commit)

    def put_off(self, write: Callable[[Commit], None] | None) -> None:
        """Make a write with this job's next progress, wait or ending: signs that it isn't only retracing its past."""
        self._put_off = write

    def write_put_off(self) -> None:
        if (write := self._put_off) is not None and not self.revoked:
            self._put_off = None
            with self.commit() as commit:
                write(commit)

    def begin_effect(self) -> None:
        """Say that this job's code may now do something that mustn't happen twice."""
        self.has_effect = True

    def finish(self) -> None:
        """Say that this job has its result in hand, which a mark is then too late to cancel."""
        self.finishing = True
        self.has_effect = False
        self._limit_time()
        self.write_put_off()

    # The application's code

    async def consult(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a hook, a predicate or any other function of the application's that is not the work itself.

        It may be async. However it fails, it raises an ordinary `Exception`: `CancelledError` comes out only if the
        caller was cancelled. Once the task is marked it has `cancel_seconds`, counted afresh after each durable wait.
        """
        try:
            answer = function(*arguments)
        except (Exception, KeyboardInterrupt):
            raise
        except BaseException as escape:
            offspring.end_if_forked(self.core.pid)
            raise offspring.as_error(escape) from escape
        finally:
            offspring.end_if_forked(self.core.pid)
        return await self._await_answer(answer) if inspect.isawaitable(answer) else answer

    async def _await_answer(self, answer: Awaitable[T]) -> T:
        caller = asyncio.current_task()
        assert caller is not None
        cancellations = caller.cancelling()
        overdue = self._overdue = self.core.loop.create_future()
        self._limit_time()
        try:
            # In the runner's own variables, so that what one hook sets is there for the tool and the next hook.
            return await self._apart(
                lambda: answer, overdue, variables=self.variables if caller is self.runner else None
            )
        except TimedOut:
            seconds = self.core.limits.cancel_seconds
            raise TimeoutError(
                f"it was still running {seconds:g} seconds after the abort (Limits.cancel_seconds)"
            ) from None
        except (Exception, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as escape:
            raise offspring.as_error(escape) from escape
        finally:
            self._overdue = None
            self._limit_time()
            if inspect.iscoroutine(answer) and inspect.getcoroutinestate(answer) == inspect.CORO_CREATED:
                answer.close()
            if caller.cancelling() > cancellations:
                raise asyncio.CancelledError

    async def within(self, seconds: float, work: Callable[[], Awaitable[T]], on_timeout: Callable[[], None]) -> T:
        """The result of some work, or `TimedOut`. Time stands still while all of it waits for a person."""
        countdown = self.countdown = Countdown(self.core.clock, seconds)
        self.core.scheduler.timeouts += 1
        try:
            return await self._apart(work, countdown.expired, on_timeout)
        finally:
            countdown.pause()
            self.core.scheduler.timeouts -= 1
            self.countdown = self._end_pause = None

    async def _apart(
        self,
        work: Callable[[], Awaitable[T]],
        expired: asyncio.Future[None],
        on_timeout: Callable[[], None] = lambda: None,
        variables: Context | None = None,
    ) -> T:
        """Do some work in an asyncio task of its own, so that it can be left behind if it won't stop."""
        core = self.core

        async def started() -> T:
            try:
                return await work()
            finally:
                offspring.end_if_forked(core.pid)

        body: asyncio.Task[Any] = core.loop.create_task(offspring.Contained(started()), context=variables)
        outer, is_main = self.body, not self.on_side_task()
        if is_main:
            self.body = body
        try:
            while not body.done() and not expired.done():
                try:
                    await asyncio.wait([body, expired], return_when=asyncio.FIRST_COMPLETED)
                except asyncio.CancelledError:
                    body.cancel()
                    if not self.interrupted:
                        raise
            if not body.done():
                on_timeout()
                body.cancel()
                await core.clock.wait(body, core.limits.cancel_seconds)
                # A result that it still returned is the truth about its effect.
                if not body.done() or body.cancelled() or body.exception() is not None:
                    raise TimedOut
            return cast(T, body.result())
        finally:
            if is_main:
                self.body = outer
            if not body.done():
                self.leave_behind(body)

    def _is_at_rest(self, task: Task) -> bool:
        """Whether a task and all below it need outside help. Background work counts while this job waits for it."""
        tree = self.core.tree
        awaited = (tree.tasks.get(waiter.child or "") for waiter in self.waiters)
        return states.at_rest([task, *(each for each in awaited if each and each.tie == "background")], tree)

    # Stopping

    def abort(self) -> None:
        if self.phase == "run" and not self.cancelled and not self.revoked:
            self.cancelled = True
            if not self.finishing:
                self.runner.cancel()
                scheduler, seconds = self.core.scheduler, self.core.limits.cancel_seconds
                self._abandon_timer = self.core.clock.call_later(seconds, lambda: scheduler.abandon(self))
            self._limit_time()

    def _limit_time(self) -> None:
        """Time what a marked job consults as it concludes. Abandoning the job itself would lose its outcome."""
        if (self.phase == "stop" or (self.finishing and self.cancelled)) and not self.revoked:
            if self._abandon_timer is not None:
                self._abandon_timer.cancel()
            if (overdue := self._overdue) is not None and not self.waiters and not self._store_waits:
                seconds = self.core.limits.cancel_seconds
                self._abandon_timer = self.core.clock.call_later(seconds, lambda: resolve(overdue))

    async def expect_close_after(self, error: BaseException) -> None:
        """Wait if an error comes of a stop signal. The host may have had it too, and its close then spares this job."""
        if comes_of_stop_signal(error):
            await self.core.clock.sleep(self.core.limits.cancel_seconds)

    def revoke(self) -> None:
        if not self.revoked:
            self.revoked = True
            # One that hasn't begun sees the flag instead: cancelling it would skip its clean-up.
            if self.phase is not None:
                self.runner.cancel()

    def dismiss(self) -> None:
        self.revoked = True
        if self._abandon_timer is not None:
            self._abandon_timer.cancel()
        if self.on_dismiss is not None:
            self.on_dismiss()
        self._release_permits()
        self._leave_quarantine()
        for waiter in self.waiters:
            waiter.future.cancel()

    def leave_behind(self, stubborn: asyncio.Task[Any]) -> None:
        """Keep code that won't stop from holding up `asyncio.run`, which waits for every task that it knows."""
        asyncio._unregister_task(stubborn)
        self.keep_permits_until(stubborn)
        if self.has_effect:
            release = self.core.storage.keep_locked()
            stubborn.add_done_callback(lambda _: release())

    # Permits

    async def isolate(self, quarantine: asyncio.Semaphore) -> None:
        """Be the only suspect running, until this task makes progress, waits or ends."""
        await self._queue_for(quarantine)
        self._quarantine = quarantine

    def _leave_quarantine(self) -> None:
        if self._quarantine is not None:
            self._quarantine.release()
            self._quarantine = None

    async def occupy(self, permits: Sequence[asyncio.Semaphore]) -> None:
        """Hold these for as long as this job runs, but not while it waits, so that limits never deadlock."""
        if permits != self._permits:
            self._release_permits()
        self._permits = permits
        await self._take_permits()

    async def occupy_in_turn(
        self, permits: Sequence[asyncio.Semaphore], turnstile: asyncio.Semaphore, seconds: float
    ) -> None:
        """As `occupy`, but some seconds after the last job through a turnstile. Those in its queue hold no permit."""
        await self.occupy(())
        await self._queue_for(turnstile)
        try:
            await self.occupy(permits)
        finally:
            self.core.clock.call_later(seconds, turnstile.release)

    async def _take_permits(self) -> None:
        while self._permits_taken < len(self._permits) and not self.waiters:
            index = self._permits_taken
            await self._queue_for(self._permits[index])
            if self._permits_taken == index and not self.waiters and not self.revoked:
                self._permits_taken += 1
            else:
                self._permits[index].release()
                if self.revoked:
                    raise asyncio.CancelledError

    async def _queue_for(self, permit: asyncio.Semaphore) -> None:
        resumes = []
        if permit.locked():
            self._queueing = True
            jobs = self.core.scheduler.jobs
            line = [self, *(jobs.get(owner.id) for owner in self.core.tree.ancestors(self.task))]
            resumes = [job.countdown.pause() for job in line if job and job.countdown]
        try:
            await permit.acquire()
        finally:
            self._queueing = False
            for resume in resumes:
                resume()

    def keep_permits_until(self, ended: asyncio.Future[Any]) -> None:
        """Leave this job's permits with code that outlives its attempt, and so still counts as running."""
        taken, self._permits_taken = self._permits[: self._permits_taken], 0

        def release(_: object) -> None:
            for permit in taken:
                permit.release()

        ended.add_done_callback(release)

    def _release_permits(self) -> None:
        while self._permits_taken:
            self._permits_taken -= 1
            self._permits[self._permits_taken].release()

    # Waiting

    async def join(self, child: str) -> None:
        """Wait until a task that this one owns has ended."""
        if child in self.core.tree.tasks:
            await self.wait(Waiter(child=child))
        else:
            await self.stored()

    async def sleep_until(self, deadline: float) -> None:
        if deadline > self.core.clock.now():
            await self.wait(Waiter(deadline=deadline))

    async def wait(self, waiter: Waiter) -> None:
        core = self.core
        core.check_usable()
        self.write_put_off()
        task = self.task
        future = waiter.future = core.loop.create_future()
        asking = asyncio.current_task(core.loop)
        waiter.side_task = None if asking is (self.body or self.runner) else asking
        timers = [] if waiter.deadline is None else [core.clock.call_at(waiter.deadline, waiter.expire)]
        if waiter.deadline is not None and waiter.signal:
            # A timeout, which mustn't stretch if the clock is set back.
            timers.append(core.clock.call_later(waiter.deadline - core.clock.now(), waiter.expire))
        if waiter.child:
            core.scheduler.watch(waiter.child, future)
        self.waiters[waiter] = None
        if self._overdue is not None:
            self._limit_time()
        if self._permits_taken:
            self._release_permits()
        if self._quarantine is not None and (waiter.child or waiter.side_task is None):
            self._leave_quarantine()
        if task.status != "running" or self._is_blocked(waiter, task):
            self.review_soon()
        try:
            await future
        finally:
            del self.waiters[waiter]
            if self._overdue is not None:
                self._limit_time()
            for timer in timers:
                timer.cancel()
            if waiter.child:
                core.scheduler.unwatch(waiter.child, future)
            if self.waiters or future.cancelled():
                self.review_soon()
        if not self.waiters and self.task.status != "running":
            # Stored first: a crash from here on has cut off running work, not a wait.
            self._review()
            await self.stored()
        if self._permits:
            await self._take_permits()

    def _is_blocked(self, waiter: Waiter, task: Task) -> bool:
        if waiter.future.done():
            return False
        if waiter.child is None:
            return waiter.signal is None or signal_step(waiter.signal) not in self.steps
        tree = self.core.tree
        child = tree.tasks.get(waiter.child)
        # A suspect that only waits is stored as waiting, so that what others do isn't counted against it.
        return child is not None and (
            states.is_blocked(child, tree) or states.is_suspect(task, self.core.limits.restarts)
        )

    def review_soon(self) -> None:
        if not self._review_due and self.phase in ("run", "stop"):
            self._review_due = True
            self.core.loop.call_soon(self._review)

    def _review(self) -> None:
        """Keep the stored status true: waiting if all of the task's open waits are blocked, else running."""
        self._review_due = False
        core = self.core
        task = core.tree.tasks.get(self.id)
        if task is None or self.interrupted or self._queueing:
            return
        # The answer may rest on a signal that is still queued.
        core.writer.insist()
        wait = None
        if self.waiters and all(self._is_blocked(waiter, task) for waiter in self.waiters):
            beside = any(w.side_task for w in self.waiters)
            # Only a rerun starts those again, and what is waited for may depend on them.
            has_side_tasks = any(each is not self.body for each in self._side_tasks)
            wait = Wait(
                deadline=min((w.deadline for w in self.waiters if w.deadline is not None), default=None),
                signals=tuple(w.signal for w in self.waiters if w.signal),
                children=any(w.child for w in self.waiters),
                lapses=any(w.lapses for w in self.waiters),
                eager=beside or has_side_tasks or states.is_suspect(task, core.limits.restarts),
                # Clean-up is never left dormant, so only counting can stop what runs beside it and kills the process.
                busy=(beside or has_side_tasks) if self.phase == "stop" else beside and self._works_beside_waits(),
            )
            if not wait.busy:
                self._leave_quarantine()
        if task.wait != wait or task.status == "pending":
            task = states.block(task, wait, core.clock.now()) if wait else states.start(task)
            with core.commit() as commit:
                commit.put(task)
        if self._end_pause is not None:
            self._end_pause()
            self._end_pause = None
        if self.countdown is not None and wait is not None and self._is_at_rest(task):
            self._end_pause = self.countdown.pause()


def signal_step(key: str) -> str:
    return f"signal/:{key}"
