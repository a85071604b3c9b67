"""What the core needs to know of a kind of task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from msgspec.structs import replace

from perdure.core import values
from perdure.core.errors import CannotMigrate
from perdure.core.limits import Limits
from perdure.migrations.records import CannotUpgrade, upgrade
from perdure.storage.base import UNREADABLE
from perdure.storage.errors import PerdureError
from perdure.storage.records import Outcome, StopReason, Task
from perdure.storage.upkeep import FROM_BACKUP

if TYPE_CHECKING:
    from perdure.core.commit import Commit
    from perdure.core.job import Job

Migration = Callable[[Any, Any], tuple[Any, Any]]

# Starts the keys of the positions and timeouts of the code that cleans up after an abort.
CLEAN_UP = "abort/"


class Kind(ABC):
    """A kind of task. Runs, tool calls and an application's tasks are all kinds, and the core treats them alike."""

    name: str
    version: int = 1
    migrations: Mapping[int, Migration] = {}
    # The versions whose steps without keys keep their positions in the next version.
    compatible_steps: Collection[int] = ()

    @abstractmethod
    async def run(self, job: Job) -> Outcome:
        """Do the work, from its top, as often as crashes make that necessary."""

    async def stop(self, job: Job, reason: StopReason) -> Outcome:
        """Clean up after a mark, once the work below has ended."""
        return stopped(reason)

    async def salvage(self, job: Job, outcome: Outcome) -> Outcome:
        """Add what is stored of a task's work to the outcome that the core gives it. No application code may run."""
        return outcome

    def replays(self, task: Task) -> bool:
        """False while a task is doing something that a crash would end for good. Close gives such a task time."""
        return True

    def lacks(self, task: Task) -> str | None:
        """Why this application can't run a task, if it can't."""
        return None

    def check(self, task: Task) -> None:
        """Raise `CannotMigrate` if a record at this kind's version still doesn't fit its code."""
        return

    def respelled(self, input: Raw) -> Raw:
        """A stored input as a spawn would write it now. A migration or an older type may have written it otherwise."""
        return input

    def migrated(self, task: Task) -> Task:
        """Upgrade what a record holds under a version of its own, or raise `CannotMigrate`."""
        return task

    def resumed(self, task: Task) -> Task:
        """The record with which a new writer goes on, of a task that it can run."""
        return task

    def compensate(self, commit: Commit, task: Task) -> None:
        """Give a task that didn't complete more `cleanup` to wait for. Asked whenever it has no children left."""
        return

    def ended(self, commit: Commit, task: Task) -> Task:
        """Add to the commit that makes a task terminal, however it came to end, and return its last record."""
        return task

    def suspended(self, task: Task) -> Task:
        """The record to leave for the next writer, of a task that a close cut short."""
        return task

    def stored(self, before: Task | None, task: Task) -> None:
        """Learn of a change once it is stored, and of each live task when the store opens."""
        return


def stopped(reason: StopReason) -> Outcome:
    """The outcome of a task that was marked."""
    if reason == "restart_limit":
        return Outcome("failed", error="restart_limit: crashes cut it off too many times in a row.")
    return Outcome("aborted")


def obstacle(task: Task, kind: Kind | None) -> str | None:
    """Why a task can't run, as far as that shows without migrating it."""
    if task.stall in (UNREADABLE, FROM_BACKUP):
        return task.stall
    if kind is None:
        return f"the application has no task of kind {task.kind!r}"
    if task.version > kind.version:
        return f"it is stored at version {task.version}, newer than this code's version {kind.version}"
    return kind.lacks(task)


def upgraded(task: Task, kind: Kind | None, steps: Iterable[str], limits: Limits) -> Task:
    """The record at its kind's version, or `CannotMigrate` with the reason to stall it."""
    if (reason := obstacle(task, kind)) or kind is None:
        raise CannotMigrate(reason)
    if task.version < kind.version:
        task = _migrated(task, kind, steps, limits)
    kind.check(task)
    return kind.migrated(task)


def _migrated(task: Task, kind: Kind, steps: Iterable[str], limits: Limits) -> Task:
    shifting = [version for version in range(task.version, kind.version) if version not in kind.compatible_steps]
    if shifting and any(is_position(name.partition("/")[2].removeprefix(CLEAN_UP)) for name in steps):
        raise CannotMigrate(
            f"it has steps without keys from version {task.version}; "
            f"if they keep their order, say so with compatible_steps={shifting}"
        )

    def on_pair(migrate: Migration) -> Callable[[tuple[Any, Any]], tuple[Any, Any]]:
        return lambda pair: migrate(*pair)

    try:
        pair = values.decode(task.input), values.decode(task.checkpoint)
        input, checkpoint = upgrade(
            pair, task.version, kind.version, {n: on_pair(migrate) for n, migrate in kind.migrations.items()}
        )
        return replace(
            task,
            version=kind.version,
            input=Raw(values.encode(input, limits, what="the migrated input")),
            checkpoint=Raw(values.encode(checkpoint, limits, what="the migrated checkpoint")),
        )
    except (CannotUpgrade, PerdureError) as error:
        raise CannotMigrate(str(error)) from error
    except (TypeError, ValueError) as error:
        raise CannotMigrate("its migration must return (input, checkpoint)") from error


def is_position(key: str) -> bool:
    """Whether a step's key is a position. Steps are named OPERATION/KEY, with a colon before a key of free text."""
    return key.isascii() and key.isdigit() and int(key) > 0
