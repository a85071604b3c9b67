"""The task state table: functions from records to records, with no I/O.

    pending ──> running ──> completing ──> terminal
     ^ ^  ^      │ │ │                        ^
     │ │  └──────┘ │ └────────────────────────┘      back to pending: a close or a crash
     │ └─ waiting <┘                                 back to pending: what it waits for has come
     └─── stalled <── pending, waiting               back to pending: the right code is back

A task's code runs only while it is stored as running or waiting, so one found running was cut off by a
crash. An abort is not a state but a mark, which stays until the task ends. A task has an outcome from the
moment it is completing, and that outcome's status never changes. Children end before their owners.
"""

from collections.abc import Callable, Iterable
from typing import Literal

from msgspec.structs import replace

from perdure.core.tree import Tree
from perdure.storage.records import Outcome, Status, Task, Wait
from perdure.storage.upkeep import FROM_BACKUP

# What a task is ready for: its own code, its clean-up after an abort, or becoming terminal.
Phase = Literal["run", "stop", "settle"]

MOVES: dict[Status, frozenset[Status]] = {
    "pending": frozenset({"running", "waiting", "stalled", "completing", "terminal"}),
    "running": frozenset({"pending", "waiting", "stalled", "completing", "terminal"}),
    "waiting": frozenset({"pending", "running", "stalled", "completing", "terminal"}),
    "stalled": frozenset({"pending", "running", "completing", "terminal"}),
    "completing": frozenset({"terminal"}),
    "terminal": frozenset(),
}


def _move(
    task: Task,
    status: Status,
    *,
    wait: Wait | None = None,
    stall: str | None = None,
    since: float | None = None,
    **changes: object,
) -> Task:
    if status not in MOVES[task.status] and (status != task.status or task.outcome is not None):
        raise AssertionError(f"Task {task.id} can't go from {task.status} to {status}.")
    return replace(task, status=status, wait=wait, stall=stall, since=since, **changes)


def start(task: Task) -> Task:
    return _move(task, "running")


def block(task: Task, wait: Wait, now: float) -> Task:
    return _move(task, "waiting", wait=wait, since=task.since or now)


def requeue(task: Task) -> Task:
    """Make a task ready to run again, with no crash counted. It keeps the time at which it began to wait."""
    return _move(task, "pending", since=task.since)


def stall(task: Task, reason: str, now: float) -> Task:
    return _move(task, "stalled", stall=reason, since=now)


def progressed(task: Task) -> Task:
    return replace(task, restarts=0, reruns=0) if task.restarts or task.reruns else task


def mark(roots: Iterable[Task], tree: Tree) -> list[Task]:
    """Abort some tasks and the foreground work below them, but for clean-up. An outcome that is fixed stays.

    The crashes that cut their own code off don't count against their clean-up.
    """
    below = (task for root in roots for task in tree.subtree(root, with_cleanup=False))
    return [replace(task, marked="aborted", restarts=0) for task in below if not task.marked and task.outcome is None]


def is_suspect(task: Task, restart_limit: int) -> bool:
    """Whether a task may be what kills the process. Its last two tries are made apart from other suspects."""
    return task.restarts >= max(1, restart_limit - 2)


def is_busy_beside(task: Task) -> bool:
    """Whether a waiting task has other work going on."""
    return task.wait is not None and task.wait.busy


def give_up(task: Task, tree: Tree) -> list[Task]:
    """Stop a task that crashes keep cutting off. Its clean-up gets a count of its own."""
    return [replace(task, marked="restart_limit", restarts=0), *mark(tree.children(task.id), tree)]


def conclude(task: Task, outcome: Outcome, tree: Tree) -> tuple[Task, list[Task]]:
    """Fix a task's outcome. Also returns the work below it that this aborts."""
    if not tree.has_children(task.id):
        return _move(task, "terminal", outcome=outcome), []
    ties = ("called",) if outcome.status == "completed" else ("called", "spawned")
    unwanted = [child for child in tree.children(task.id) if child.tie in ties]
    return _move(task, "completing", outcome=outcome), mark(unwanted, tree)


def settle(task: Task) -> Task:
    return _move(task, "terminal")


def child_ended(owner: Task) -> Task:
    """A child's end is progress for its owner, and wakes one that waits for children."""
    if owner.wait is not None and owner.wait.children:
        owner = requeue(owner)
    return progressed(owner)


def signalled(task: Task, key: str) -> Task:
    """A signal that a task waits for wakes it, and is progress."""
    return progressed(requeue(task)) if task.wait is not None and key in task.wait.signals else task


def phase(task: Task, tree: Tree, now: float) -> Phase | None:
    """What a task whose code isn't running is ready for, if anything."""
    if task.outcome is not None or task.marked:
        if tree.has_children(task.id):
            return None
        return "stop" if task.outcome is None else "settle"
    if task.status == "pending":
        return None if is_blocked(task, tree) else "run"
    if task.wait is not None and task.wait.deadline is not None and task.wait.deadline <= now:
        return "run"
    return None


def recover(tree: Tree, replays: Callable[[Task], bool], restart_limit: int) -> list[Task]:
    """The changes that a new writer makes before anything runs.

    Work that was running has been cut off by a crash, which is counted. A task that can't be replayed has no
    use for its wait or for the work below it, and goes on only to report that it was interrupted.

    What runs beside an eager wait may be idle, or may be what kills the process. So if its reruns keep meeting
    a crash, the task is not given up, but stays dormant until its wait ends or the store has been closed.
    """
    changed: dict[str, Task] = {}
    unwanted: list[Task] = []
    for task in tree.tasks.values():
        # Held work stays so even if it is aborted, and then ends without its code.
        if task.outcome is not None or task.stall == FROM_BACKUP:
            continue
        interrupted = not replays(task)
        if interrupted:
            unwanted += tree.children(task.id)
        if task.status == "running" or is_busy_beside(task):
            changed[task.id] = _move(task, "pending", restarts=task.restarts + 1)
        elif task.status == "stalled" or (task.wait is not None and interrupted):
            changed[task.id] = requeue(task)
        elif task.wait is not None and task.wait.eager and task.reruns < restart_limit:
            changed[task.id] = replace(requeue(task), reruns=task.reruns + 1)
    for task in mark(unwanted, tree):
        changed[task.id] = replace(changed.get(task.id, task), marked="aborted", restarts=0)
    return list(changed.values())


def is_blocked(task: Task, tree: Tree) -> bool:
    """Whether a live task's own code has nothing to do for now."""
    if task.status == "pending":
        return task.lane is not None and tree.first_in_lane(task.lane) is not task
    return task.status != "running"


def needs_outside_help(task: Task, tree: Tree) -> bool:
    """Whether neither the harness nor the clock can move this task on. Its children are judged apart."""
    if task.outcome is not None or task.marked:
        return tree.has_children(task.id)
    return is_blocked(task, tree) and (task.wait is None or task.wait.deadline is None or task.wait.lapses)


def at_rest(roots: Iterable[Task], tree: Tree) -> bool:
    return all(needs_outside_help(task, tree) for root in roots for task in tree.subtree(root))
