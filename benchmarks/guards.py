"""What the guards against accidents cost: each workload with them and without, in turns."""

import asyncio
import gc
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from unittest.mock import patch

from benchmarks import report
from benchmarks.compare import SPEED_TARGETS
from benchmarks.processes import scratch_folder
from benchmarks.runners.perdure import WORKLOADS
from benchmarks.workloads import SIZES, Stopwatch
from perdure.agent.calls.active import ActiveCall
from perdure.core import offspring
from perdure.core.job import Job
from perdure.storage.records import Doubt
from perdure.storage.sqlite import witness
from perdure.storage.sqlite.guard import Guard
from perdure.storage.sqlite.handles import Handle


def nothing(*arguments: object, **options: object) -> None:
    pass


def unguarded(guard: Guard, db: object, lock: object, files: list[Handle]) -> None:
    """What is left tells which commits may wait for the disk, and is no guard."""
    guard._index, guard.syncs, guard.must_mark_file = files[2], None, False


# No workload has a hook, a timeout or a schedule, so of their guards only `_limit_time` is ever reached.
STUBS = [
    (Handle, "pin", nothing),
    (Handle, "try_lock", lambda handle: True),
    (witness, "refuse_foreign_log", nothing),
    (witness, "examine", lambda db, path: (witness.Marks(), Doubt.NONE)),
    (Guard, "__init__", unguarded),
    (Guard, "mark_file", nothing),
    (Guard, "before_commit", nothing),
    (Guard, "after_sync", nothing),
    (Guard, "leave", lambda guard, db: True),
    (ActiveCall, "repeats_unknown", nothing),
    (Job, "_limit_time", nothing),
    (offspring, "supervise", lambda loop: nothing),
    (offspring, "end_if_forked", nothing),
]
# The machine's speed drifts, so many short pairs tell more than a few long ones. A part of these is like the whole.
PARTS = {"rounds": 0.2, "nested-seq": 0.5, "rounds-unsafe": 0.1, "wire": 0.2}


def run(workload: str, size: int, output: Path, *, guarded: bool) -> Stopwatch:
    stopwatch = Stopwatch()
    with scratch_folder(output) as folder, ExitStack() as stubs:
        store = Path(folder, "store.db")
        if workload == "reopen":
            shutil.copytree(output / "rounds", folder, dirs_exist_ok=True)
            # Or the first sync would pay for the copy.
            with store.open("rb") as copy:
                os.fsync(copy.fileno())
        for stub in () if guarded else STUBS:
            stubs.enter_context(patch.object(*stub))
        gc.collect()
        asyncio.run(WORKLOADS[workload](store, size, stopwatch))
    return stopwatch


def run_in_new_process(workload: str, size: int, output: Path, *, guarded: bool) -> Stopwatch:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, (workload, size, output), {"guarded": guarded})


def run_pairs(
    run: Callable[..., Stopwatch], workload: str, size: int, output: Path, seconds: float
) -> list[dict[bool, Stopwatch]]:
    """As many pairs as fit the time. Each of the two goes first equally often."""
    # This pays for the imports.
    run(workload, size, output, guarded=True)
    pairs: list[dict[bool, Stopwatch]] = []
    end = time.monotonic() + seconds
    while not pairs or time.monotonic() < end:
        for order in ((True, False), (False, True)):
            pairs.append({each: run(workload, size, output, guarded=each) for each in order})
    return pairs


def added(pairs: list[dict[bool, Stopwatch]], name: str) -> str:
    """The median, give or take what chance may have moved it by."""
    shares = [getattr(pair[True], name) / getattr(pair[False], name) - 1 for pair in pairs]
    low, _, high = quantiles(shares)
    return f"{median(shares):+.1%} ±{1.57 * (high - low) / len(shares) ** 0.5:.1%}"


def main() -> None:
    parser = report.parser_for("guards", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=SPEED_TARGETS, default=SPEED_TARGETS)
    parser.add_argument("--seconds", type=report.positive(float), default=35, help="for each row")
    options = parser.parse_args()
    if options.write_docs and not (options.scale == 1 and {*options.workloads} == {*SPEED_TARGETS}):
        parser.error("--write-docs needs every workload, at scale 1")
    rows = [["workload", "size", "pairs", "CPU time added", "time on the clock added"]]
    with scratch_folder(options.output) as name:
        folder = Path(name)
        for workload in options.workloads:
            size = report.scaled(SIZES[workload], options.scale * PARTS.get(workload, 1))
            ways = {f"`{workload}`": run}
            if workload == "reopen":
                asyncio.run(WORKLOADS["rounds"](folder / "rounds/store.db", size, Stopwatch()))
                ways = {"`reopen`": run_in_new_process, "`reopen`, in one process": run}
            for label, way in ways.items():
                pairs = run_pairs(way, workload, size, folder, options.seconds)
                rows.append([label, f"{size:,}", str(len(pairs)), added(pairs, "cpu_seconds"), added(pairs, "seconds")])
    print(text := f"{report.machine()}.\n\n{report.table(*rows)}")
    if options.write_docs:
        report.rewrite_section("guards", text)


if __name__ == "__main__":
    main()
