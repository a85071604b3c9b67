"""The asyncio tasks and the processes that an application's code starts, which must not act on their host."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, ContextVar
from itertools import pairwise
from types import CodeType, CoroutineType
from typing import Any, NoReturn, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Told of each asyncio task that the code of a job starts, at any depth.
adopter: ContextVar[Callable[[asyncio.Task[Any]], None] | None] = ContextVar("perdure_adopter", default=None)
# By id, since hashing code is slow.
_only_waiting: dict[int, CodeType] = {}


def only_waits(function: F) -> F:
    """Mark an async function of the harness's that lets no `sys.exit` out, and does nothing long but wait durably."""
    _only_waiting[id(function.__code__)] = function.__code__
    return function


def is_only_waiting(coroutine: object) -> bool:
    return type(coroutine) is CoroutineType and id(coroutine.cr_code) in _only_waiting


def hosts_exit_in(error: BaseException) -> SystemExit | KeyboardInterrupt | None:
    """Ctrl-C or a signal handler's `sys.exit`, which comes up through the code that it interrupted, perhaps wrapped."""
    # Not by `__context__`, which all errors have while the host cleans up after its exit.
    errors = [error]
    for each in errors:
        if isinstance(each, KeyboardInterrupt) or (isinstance(each, SystemExit) and _is_from_a_handler(each)):
            return each
        inner = (each.__cause__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()))
        errors += [found for found in inner if found is not None and found not in errors]
    return None


def _is_from_a_handler(escape: SystemExit) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(escape.__traceback__)]
    # A handler is known by being given the frame that it interrupts, perhaps among its *args.
    return any(
        each is interrupted
        for interrupted, frame in pairwise(frames)
        for value in frame.f_locals.values()
        for each in (value if type(value) is tuple else (value,))
    )


def as_error(escape: BaseException) -> Exception:
    """An ordinary exception in the place of one that `except Exception` would let through. A host's exit is raised."""
    if ending := hosts_exit_in(escape):
        raise ending
    what = f"called sys.exit({escape.code!r})" if isinstance(escape, SystemExit) else f"raised {type(escape).__name__}"
    return RuntimeError(f"the code {what}")


class Contained(Coroutine[Any, Any, Any]):
    """A coroutine whose `sys.exit` is an error. asyncio lets one in any task stop the whole loop."""

    __slots__ = ("_coroutine", "_pid")

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self._pid = _pid

    def send(self, value: Any) -> Any:
        try:
            return self._coroutine.send(value)
        except SystemExit as escape:
            raise self._instead_of(escape) from escape

    def throw(self, *error: Any) -> Any:
        try:
            return self._coroutine.throw(*error)
        except SystemExit as escape:
            raise self._instead_of(escape) from escape

    def _instead_of(self, escape: SystemExit) -> Exception:
        end_if_forked(self._pid)
        return as_error(escape)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        # anyio and debuggers look at a task's frames.
        return getattr(self._coroutine, name)


def is_queueing(task: asyncio.Task[Any]) -> bool:
    """Whether a task waits for a lock or a semaphore."""
    coroutine: Any = task.get_coro()
    while hasattr(inner := getattr(coroutine, "cr_await", None), "cr_await"):
        coroutine = inner
    return getattr(coroutine, "__name__", None) == "acquire"


class _TaskFactory:
    """Stands before a loop's own factory while harnesses are open on it, and changes only their jobs' tasks."""

    def __init__(self, inner: Callable[..., Any] | None) -> None:
        self.inner = inner
        self.users = 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        context = options.get("context")
        adopt = adopter.get() if context is None else context.get(adopter)
        if adopt is not None and not is_only_waiting(coroutine) and _is_uncontained(coroutine):
            coroutine = Contained(coroutine)
        task = self.inner(loop, coroutine, **options) if self.inner else asyncio.Task(coroutine, loop=loop, **options)
        if adopt is not None:
            adopt(task)
        return task


def _is_uncontained(coroutine: object) -> bool:
    return type(coroutine) is CoroutineType or (asyncio.iscoroutine(coroutine) and not isinstance(coroutine, Contained))


def start_own(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, None], name: str, context: Context
) -> asyncio.Task[None]:
    """Start a task of the harness's own, for which only a factory of the host's has anything to do."""
    factory = loop.get_task_factory()
    if isinstance(factory, _TaskFactory) and factory.inner is None:
        return asyncio.Task(coroutine, loop=loop, name=name, context=context)
    return loop.create_task(coroutine, name=name, context=context)


def supervise(loop: asyncio.AbstractEventLoop) -> Callable[[], None]:
    """Look after the tasks started on a loop and the processes forked beside it, until the result is called."""
    found = loop.get_task_factory()
    factory = found if isinstance(found, _TaskFactory) else _TaskFactory(found)
    factory.users += 1
    loop.set_task_factory(factory)
    _in_use[factory] = loop

    def stop() -> None:
        factory.users -= 1
        if not factory.users:
            _in_use.pop(factory, None)
            if loop.get_task_factory() is factory:
                loop.set_task_factory(factory.inner)

    return stop


# Forks

_in_use: dict[_TaskFactory, asyncio.AbstractEventLoop] = {}
_pid = os.getpid()
_forking = threading.local()


def process_id() -> int:
    """As `os.getpid`, without a system call."""
    return _pid


def end_if_forked(host: int) -> None:
    """End a child that comes back out of the code that forked it: it would go on as a second harness."""
    if host != _pid:
        _exit_as_for(sys.exception())


def _exit_as_for(error: BaseException | None) -> NoReturn:
    code = error.code if isinstance(error, SystemExit) else error and "".join(traceback.format_exception(error))
    with suppress(Exception):
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code if isinstance(code, int) else code is not None)


def _before_fork() -> None:
    # Held back until the child has handlers of its own: `terminate()` may come before it has run a line.
    stopping = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    _forking.held = set(stopping) - signal.pthread_sigmask(signal.SIG_BLOCK, stopping) if _in_use else ()


def _after_fork() -> None:
    if held := getattr(_forking, "held", ()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, held)


def _in_child() -> None:
    global _pid
    _pid = os.getpid()
    if _in_use:
        for loop in _in_use.values():
            # A child that awaits would go on to run everyone's tools, so its copy of the loop first of all ends it.
            with suppress(AttributeError, RuntimeError):
                loop.call_soon(_exit_as_for, SystemExit("A forked child can't await on its parent's event loop."))
                loop._ready.rotate(1)  # type: ignore[attr-defined]
        _in_use.clear()
        adopter.set(None)
        # The host's loop hears of signals through a socket that the child shares, and would take them for its own.
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
