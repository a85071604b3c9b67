"""One life of an application, from opening the store to a crash, watched step by step.

The application's calls and tasks take turns, each when the harness has nothing else to do. So a change in the
effects has one possible author, even if a thread or a server made it, and crash points come in the same order.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
from concurrent.futures import Future
from types import CodeType, FrameType
from typing import Any, NamedTuple

from perdure.agent.host.runtime import Runtime
from perdure.agent.records.calls import TOOL_KIND, NestedInput, call_step, decode_step
from perdure.core.clock import resolve
from perdure.core.errors import HarnessClosed
from perdure.core.job import Job
from perdure.storage.records import Batch
from perdure.testing import process
from perdure.testing.activity import is_tool_thread
from perdure.testing.clock import VirtualClock
from perdure.testing.disk import Disk, DiskStorage
from perdure.testing.ledger import Execution, Ledger
from perdure.testing.lines import Function, Pass, Tracer
from perdure.testing.scenario import Crash

_CLOSE_SECONDS = 5
# Between two points. Each costs a look at the effects, which a long computation would make endless.
_MOST_LINES = 1000

# The job whose code the current task runs. The tasks that this one creates inherit it.
_job: contextvars.ContextVar[Job | None] = contextvars.ContextVar("perdure_job", default=None)


class Point(NamedTuple):
    """A moment at which the process could die."""

    crash: Crash
    when: str
    commit: int
    # The commit's writes, the name of the call that has just had an effect, or a line.
    subject: Batch | str
    unsynced: int
    # The commits stored and the effects seen so far.
    state: tuple[int, int]


class _JumpingClock(VirtualClock):
    def jump(self, most_seconds: float) -> bool:
        """Go to the next deadline, if there is one that near."""
        if not self._next() or self._timers[0][0] - self._now > most_seconds:
            return False
        self._move_to(self._timers[0][0])
        return True


class Life(process.Process):
    runtime: Runtime | None = None

    def __init__(self, disk: Disk, ledger: Ledger, now: float, crash: Crash | None) -> None:
        super().__init__()
        self._disk = disk
        self._ledger = ledger
        self._crash = crash
        self.clock = _JumpingClock(now, autojump=False)
        self.storage = DiskStorage(disk, self._write)
        self.points: list[Point] = []
        # The points between lines that lie next to an effect. They take no number, so that others keep theirs.
        self.points_in_code: dict[Crash, Point] = {}
        self.died_at: Point | None = None
        self.commits = 0
        self._functions: dict[CodeType, Function] = {}
        self._lines = 0
        self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()
        self._strays = Execution()
        ledger.strays.append(self._strays)
        self._spared = False
        # Some code was found busy while the loop was idle, and hasn't gone on since.
        self._rested = False
        self._older_threads = set(threading.enumerate())
        self._known: set[asyncio.Task[Any] | None] = set()
        self._holder: Job | None = None
        self._queued: dict[Job, list[asyncio.Future[None]]] = {}
        self._executions: dict[tuple[Job, int], Execution] = {}
        self._latest: dict[Job, Execution] = {}
        self._stepping: Job | None = None
        self._busy_since: dict[Job, float] = {}
        self.failure: BaseException | None = None

    # Crash points

    def _reach(self, when: str, subject: Batch | str) -> None:
        if not self._spared:
            self._lines = 0
            self.points.append(self._pass(Crash(len(self.points) + 1), when, subject))

    def _pass(self, crash: Crash, when: str, subject: Batch | str) -> Point:
        state = len(self._disk.batches), self._ledger.version
        point = Point(crash, when, self.commits, subject, self._disk.unsynced, state)
        if self._crash is not None and (self._crash.point, self._crash.lines) == (crash.point, crash.lines):
            self.died_at = point
            self.kill()
        return point

    def kill(self) -> None:
        self.dead = self.storage.frozen = True

    def spare(self) -> None:
        """The scenario is over, and what follows has no crash points."""
        self._spared = True

    def _write(self, batch: Batch) -> None:
        self.commits += 1
        self._reach("before", batch)
        if not self.dead:
            self._disk.write(batch)
            self._ledger.note_waits(batch)
            self._reach("after", batch)

    async def bury(self) -> None:
        self.kill()
        if self.runtime is not None:
            # Closed in order, before all is cancelled, so that no MCP server or file is left open.
            self.buried = True
            await asyncio.wait([self.start(self.runtime.catalog.toolbox.close())], timeout=_CLOSE_SECONDS)
            self.runtime.core.fail(HarnessClosed("The simulated process is over."))
            for call in self.runtime.calls.values():
                if call.progress is not None:
                    call.progress.close()
        await super().bury()

    # Crash points between lines

    def follow(self, functions: dict[CodeType, Function]) -> None:
        self._functions, self.tracer = functions, self._trace

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        if (function := self._functions.get(frame.f_code)) is None:
            return None
        # A coroutine that goes on after an `await` has its tracer already.
        return frame.f_trace if isinstance(frame.f_trace, Pass) else Pass(function, self._moved)

    def _moved(self, through: Pass, line: int | None) -> None:
        if self.dead or self._spared or not self.points or self._lines >= _MOST_LINES:
            return
        if threading.current_thread() is self._thread:
            dies = self._reach_line(through, line)
        else:
            # `effects()` and the ledger belong to the loop's thread.
            answer: Future[bool] = Future()
            self._loop.call_soon_threadsafe(lambda: answer.set_result(self._reach_line(through, line)))
            dies = answer.result()
        if dies:
            raise process.Death

    def _reach_line(self, through: Pass, line: int | None) -> bool:
        """Whether the process dies here."""
        if self.dead:
            return False
        try:
            change = self._ledger.glimpse()
        except Exception:
            # The world can't be read just now, as when a file is half written.
            return False
        function, before = through.function, through.before
        if before is not None:
            hook = function.title if function.is_hook else None
            self._ledger.hooks |= {fact.shape: hook for fact in change}
        # Across a commit, it was another call that had the effect, and there are points enough.
        acted = before is not None and before.commit == self.commits and before.state[1] != self._ledger.version
        if acted and through.lines > 1 + (line is not None):
            self.points_in_code[before.crash] = before
        if line is None:
            return False
        self._lines += 1
        crash = Crash(len(self.points), lines=self._lines)
        through.before = point = self._pass(crash, "line", f"{function.title} reaches line {line}")
        if acted:
            self.points_in_code[crash] = point
        if self.dead:
            self._charge(self._stepping or (None if function.is_hook else self._holder))
        return self.dead

    # Turns

    def hold(self) -> asyncio.Future[None] | None:
        self._stepping = None
        job = self._current_job()
        if self.dead:
            # It has been woken, so whatever it was waiting for is over.
            if job is not None:
                self._queued.setdefault(job, [])
            return super().hold()
        if job is None or not self._is_live(job):
            return None
        if job is not self._holder:
            turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._queued.setdefault(job, []).append(turn)
            return turn
        self._stepping = job
        self._begin(job)
        return None

    def _current_job(self) -> Job | None:
        task = asyncio.current_task()
        if task not in self._known and self.runtime is not None:
            self._known.add(task)
            core = self.runtime.core
            for job in core.scheduler.jobs.values():
                record = core.tree.tasks.get(job.id) if job.runner is task else None
                if record is not None and (record.kind == TOOL_KIND or record.kind in self.runtime.catalog.app.tasks):
                    _job.set(job)
        return _job.get()

    def _is_live(self, job: Job) -> bool:
        return job.core.scheduler.jobs.get(job.id) is job and job.id in job.core.tree.tasks

    def _begin(self, job: Job) -> None:
        assert self.runtime is not None
        call = self.runtime.calls.get(job.id)
        attempt = job, call.state.retries if call else 0
        work = self._ledger.work_of(job.core.tree.tasks[job.id])
        if call is not None and call.tool is not None:
            work.replay = call.tool.replay
        if attempt not in self._executions:
            self._executions[attempt] = Execution()
            # What an `on_abort` does is no repeat of its task's work.
            is_own = job.core.tree.tasks[job.id].marked is None or job.phase == "run"
            (work.executions if is_own else self._ledger.strays).append(self._executions[attempt])
        self._latest[job] = self._executions[attempt]

    def stepped(self) -> None:
        if (job := self._stepping) is not None:
            self._rested = False
            self._latest[job].finished = job.finishing and not job.cancelled
            self._charge(job)

    def _charge(self, job: Job | None) -> None:
        try:
            change = self._ledger.observe()
        except Exception as error:
            self.failure = error
            self.kill()
            return
        if not change:
            return
        if job is None or job not in self._latest:
            self._strays.change += change
            return
        self._latest[job].change += change
        if not self.dead:
            self._reach("effect", self._ledger.by_task[job.id].name)

    def charge_outsiders(self) -> None:
        """Account for changes between turns: those of a call that overstayed its turn, or else nobody's."""
        late = [job for job in self._busy_since if job in self._latest]
        if len(late) > 1:
            self._ledger.blurred |= bool(self._ledger.observe())
        else:
            self._charge(late[0] if late else None)

    def next_turn(self) -> bool:
        """Let the job that has queued longest go on, if there is one."""
        self._holder = next(iter(self._queued), None)
        if self._holder is None:
            return False
        for turn in self._queued.pop(self._holder):
            resolve(turn)
        self._busy_since[self._holder] = time.monotonic()
        return True

    def busy_for(self) -> float | None:
        """How long the last job to do so has been waiting on the outside world, or None if none is."""
        jobs = self.runtime.core.scheduler.jobs.values() if self.runtime else ()
        now = time.monotonic()
        busy = [job for job in jobs if not (job.is_waiting or job in self._queued)]
        self._busy_since = {job: self._busy_since.get(job, now) for job in busy}
        self._rested |= bool(busy) and not self.dead
        return now - max(self._busy_since.values()) if busy else None

    @property
    def may_act(self) -> bool:
        """Whether busy code may be waiting for the outside world, and not merely for the store."""
        storing = self.runtime is None or self.runtime.core.writer.busy or self.storage.is_working
        return self._rested or not storing

    def has_threads(self) -> bool:
        return any(is_tool_thread(thread) and thread not in self._older_threads for thread in threading.enumerate())

    # Nested calls

    def note_call(self, job: Job, input: NestedInput) -> None:
        if (execution := self._latest.get(job)) is None:
            return
        if execution.inherited is None:
            prefix = call_step("")
            steps = {name: decode_step(body) for name, body in job.steps.items() if name.startswith(prefix)}
            execution.inherited = {
                name.removeprefix(prefix): (step.name, bytes(step.arguments).decode()) for name, step in steps.items()
            }
        if call_step(input.key) not in job.steps:
            # A task that has forgotten its steps may use their keys anew.
            execution.inherited.pop(input.key, None)
        execution.asked.setdefault(input.key, (input.call.name, bytes(input.call.arguments).decode()))
