"""Errors of the core."""

from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError, TimeoutExpired

from perdure.storage.errors import PerdureError


class HarnessClosed(PerdureError):
    """The harness is closed or closing. Unfinished work goes on when the store is next opened."""


class NotFound(PerdureError, LookupError):
    """No such conversation, submission, task or run."""


class InvalidValue(PerdureError, ValueError):
    """A value can't be stored, or doesn't fit its declared type."""


class LimitExceeded(PerdureError):
    """One of the harness's `Limits` refused something."""


class KeyConflict(PerdureError):
    """A key was used again for something else."""


class KeyRequired(PerdureError, RuntimeError):
    """A step has no key, and its position would not be the same on a rerun."""


class TaskEnded(PerdureError):
    """The task was aborted or has ended, so its `Context` can start nothing."""


class TaskFailed(PerdureError):
    """A task or call that was waited for gave no result."""


class CannotMigrate(PerdureError):
    """A stored record doesn't fit the code that is running. It is left as it is, and a task that needs it stalls."""


class InTransaction(PerdureError, RuntimeError):
    """A durable operation was made inside a transaction."""


def comes_of_close(error: BaseException) -> bool:
    """Whether an error is `HarnessClosed`, was raised because of one, or is a group that holds one."""
    return any(isinstance(each, HarnessClosed) for each in _behind(error))


def comes_of_stop_signal(error: BaseException) -> bool:
    """Whether an error comes of a program that SIGHUP, SIGINT or SIGTERM ended, at once or through its handler."""
    statuses = (-1, -2, -15, 129, 130, 143)
    return any(isinstance(each, CalledProcessError) and each.returncode in statuses for each in _behind(error))


def comes_of_kill(error: BaseException) -> bool:
    """Whether an error comes of a program that was cut off, by any signal or for running out of time."""
    # A script around it exits with 128 more. But 129 is also git's wrong usage, and 141 only a broken pipe.
    statuses = (each.returncode for each in _behind(error) if isinstance(each, CalledProcessError))
    timed_out = any(isinstance(each, TimeoutExpired) for each in _behind(error))
    return timed_out or any(status < 0 or (129 < status < 160 and status != 141) for status in statuses)


def _behind(error: BaseException) -> Iterator[BaseException]:
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            yield each
            seen.add(id(each))
            pending += [each.__cause__, each.__context__]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


@contextmanager
def ungrouped_stalls() -> Iterator[None]:
    """Take `CannotMigrate` out of a `TaskGroup`'s errors, so that it stalls the work and doesn't fail it for good."""
    try:
        yield
    except BaseExceptionGroup as group:
        stall: BaseException | None = group.subgroup(CannotMigrate)
        while isinstance(stall, BaseExceptionGroup):
            stall = stall.exceptions[0]
        if stall is None:
            raise
        raise stall from None


def describe(error: BaseException) -> str:
    """An exception as text that can be stored."""
    try:
        text = str(error)
    except Exception:
        text = ""
    text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text[:20_000].encode(errors="replace").decode()
