"""The schedules that a tool or task sees and ends, while a rerun may be on its way back to one that it made.

Code may end the old schedules and then make a new one. Its rerun must end neither that one nor any made since. But a
rerun may also skip the making, by a checkpoint or a memo, and then mean to end them. Only what it does next tells the
two apart, so such an ending is put off: coming to the step drops it, and doing anything new carries it out.
"""

import hashlib

from perdure.core import states
from perdure.core.commit import Commit
from perdure.core.job import Job
from perdure.storage.records import NULL, encode_record, task_number

# Before a schedule's id, the name of the step which says that this task made it.
_SCHEDULED = "scheduled/:"


class OwnSchedules:
    """What one attempt knows of its task's schedules."""

    def __init__(self, job: Job, is_call: bool, retraces: bool) -> None:
        self._job = job
        self._is_call = is_call
        # False for code that never comes to the steps of the task's own, such as a hook or clean-up.
        self.retraces = retraces
        self._reached: set[str] = set()
        self._ending: list[str] = []

    def note_made(self, commit: Commit, id: str) -> None:
        commit.put_step(self._job.id, _SCHEDULED + id, self._resumes_from())

    def reach(self, id: str) -> None:
        """Note that this attempt has made a schedule, or found it again."""
        if id not in self._reached:
            self._reached.add(id)
            # The others didn't exist when an earlier attempt was at the code before this step.
            self._ending = [each for each in self._ending if task_number(each) < task_number(id)]

    def hides(self, id: str) -> bool:
        """Whether a schedule is as good as ended, or is one whose making this rerun is sure to come to."""
        if id in self._ending:
            return True
        made_from = self._job.core.steps.of(self._job.id).get(_SCHEDULED + id)
        return self.retraces and made_from is not None and id not in self._reached and made_from == self._resumes_from()

    async def end(self, id: str) -> None:
        if self._may_be_behind(id):
            self._ending.append(id)
            self._job.put_off(lambda commit: self._mark(commit, self._ending))
        else:
            with self._job.commit() as commit:
                self._mark(commit, [id])
            await self._job.stored()

    def _resumes_from(self) -> bytes:
        """A digest of the checkpoint from which a rerun would start now."""
        return encode_record(hashlib.sha256(NULL if self._is_call else self._job.task.checkpoint).hexdigest()[:16])

    def _may_be_behind(self, id: str) -> bool:
        """Whether this attempt may be at code that first ran before a schedule was made."""
        if not self.retraces or self._job.marked:
            return False
        made = {name.removeprefix(_SCHEDULED) for name in self._job.steps if name.startswith(_SCHEDULED)}
        return any(task_number(own) <= task_number(id) for own in made - self._reached)

    def _mark(self, commit: Commit, ids: list[str]) -> None:
        tree = self._job.core.tree
        if live := [tree.tasks[id] for id in dict.fromkeys(ids) if id in tree.tasks]:
            commit.put_all(states.mark(live, tree))
            commit.require_sync()
