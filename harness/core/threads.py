"""The work that an async tool hands to an executor, as with `asyncio.to_thread`. No cancellation stops that."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from perdure.core.clock import resolve
from perdure.core.job import Job

Unfinished = dict[Future[Any], None]
# That of the attempt which the running code belongs to. Each piece takes itself out, on whichever thread it ends.
unfinished: ContextVar[Unfinished | None] = ContextVar("perdure_unfinished", default=None)


class _RunInExecutor:
    """Stands before a loop's own method while harnesses are open on it, and follows only their tools' work."""

    def __init__(self, inner: Callable[..., asyncio.Future[Any]]) -> None:
        self.inner = inner
        self.users = 0

    def __call__(self, executor: Executor | None, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        if (followed := unfinished.get()) is None:
            return self.inner(executor, func, *args)
        if executor is None:
            # A loop shows neither its default executor nor that one's futures.
            work: Future[Any] = Future()
            result = self.inner(None, _run_as, work, func, args)
            result.add_done_callback(lambda _: work.cancel())
        else:
            # Unwrapped, since a pool of processes must pickle it.
            work = executor.submit(func, *args)
            result = asyncio.wrap_future(work)
        followed[work] = None
        work.add_done_callback(followed.pop)
        return result


def _run_as(work: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if not work.set_running_or_notify_cancel():
        return None
    try:
        return function(*arguments)
    finally:
        work.set_result(None)


def follow(loop: Any) -> Callable[[], None]:
    """Keep `unfinished` up to date for the code on an event loop, until the result is called."""
    found = loop.run_in_executor
    method = loop.run_in_executor = found if isinstance(found, _RunInExecutor) else _RunInExecutor(found)
    method.users += 1

    def stop() -> None:
        method.users -= 1
        if not method.users and loop.run_in_executor is method:
            del loop.run_in_executor
            if loop.run_in_executor != method.inner:
                loop.run_in_executor = method.inner

    return stop


def leave_behind(job: Job, followed: Unfinished) -> None:
    """Let the work of an attempt that was cut off keep its job's permits, and the store's lock if it has an effect."""
    loop = job.core.loop
    ended: asyncio.Future[None] = loop.create_future()
    job.keep_permits_until(ended)
    unlock = job.core.storage.keep_locked() if job.has_effect else lambda: None

    def look_again(_: object = None) -> None:
        for work in followed.copy():
            if not work.done():
                work.add_done_callback(look_again)
                return
        unlock()
        with suppress(RuntimeError):  # The loop has closed, and its permits with it.
            loop.call_soon_threadsafe(resolve, ended)

    look_again()
