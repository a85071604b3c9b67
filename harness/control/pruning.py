"""Pruning: deleting what is old and that nothing needs, a small commit at a time.

Tasks go first, then each conversation's entries and versions. Every commit leaves a sound store, and what is still to
go is worked out from the store alone, so a prune that was cut off is simply run again.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from perdure.agent.host.runtime import Runtime
from perdure.agent.inputs import notices
from perdure.agent.records import pages, past
from perdure.agent.records.approvals import RESERVED_PREFIX
from perdure.agent.records.calls import ModelInput, NoticeInput, input_of, is_readable
from perdure.agent.records.runs import COMPACTION_KIND, RUN_KIND, RunEnd, run_end, run_state
from perdure.agent.records.schedules import SCHEDULE_KIND, Plan
from perdure.agent.records.transcripts import context_start
from perdure.agent.values.settings import settings_of
from perdure.control import deletion
from perdure.core import documents, versions
from perdure.storage import removal, spent_keys
from perdure.storage.base import END, UNREADABLE
from perdure.storage.errors import UnreadableRecord
from perdure.storage.records import StoredConversation, Task, encode_record, key_of
from perdure.storage.upkeep import Statement, upkeep_of

_VERSIONS_PER_COMMIT = 20
_STEPS_PER_READ = 50
_TASK_ID = re.compile(rb'"(t\d+)"')


class Pruned(Struct, frozen=True, kw_only=True):
    """How much `prune` removed, or in a dry run would remove. `conversations` are those of ended subagents."""

    entries: int = 0
    tasks: int = 0
    versions: int = 0
    conversations: int = 0
    forgotten_keys: int = 0


class _Result(Struct):
    task_id: str | None = None


async def prune(runtime: Runtime, age_seconds: float, key_age_seconds: float | None, dry_run: bool) -> Pruned:
    core = runtime.core
    core.check_open()
    async with core.upkeep_lock:
        now = core.clock.now()
        await core.flush()
        pruner = _Pruner(
            runtime, now - age_seconds, -END if key_age_seconds is None else now - key_age_seconds, dry_run
        )
        await pruner.run()
    return Pruned(**pruner.counts)


class _Pruner:
    def __init__(self, runtime: Runtime, cutoff: float, key_cutoff: float, dry_run: bool) -> None:
        self._runtime = runtime
        self._core = runtime.core
        self._storage = runtime.core.storage
        self._cutoff = cutoff
        self._key_cutoff = key_cutoff
        self._dry_run = dry_run
        self.counts = Counter[str]()
        # The tasks that stay and may own an old one, and the conversations in which any task stays.
        self._kept: set[str] = set()
        self._in_use: set[str | None] = set()
        # The application's own unfinished tasks, which may forget their steps, and the tasks that those steps name.
        self._remembered: dict[str, set[str] | None] = {}
        # By conversation: the sequence number after which a task that stays may read it.
        self._read_after: dict[str | None, int] = {}
        self._pasts: dict[str, past.Past] = {}
        self._outputs: set[str] = set()
        # The notices that gave up, which a person may still retry.
        self._owed: set[str] = set()

    async def run(self) -> None:
        storage = self._storage
        await self._pin_counters()
        self._outputs = set(await removal.scopes_from(storage, pages.scope_of("")))
        self._owed = {task.id for task in await notices.given_up(storage)}
        await self._forget_keys()
        after = None
        while tasks := await removal.page_of_tasks(storage, after):
            await self._remove_tasks([task for task in tasks if not await self._stays(task)])
            after = tasks[-1].id
        await self._core.flush()
        records = await removal.conversations(storage)
        shared = await self._needed_by_forks(records.values())
        for record in records.values():
            if record.created_at < self._cutoff:
                # A named subagent can be gone back to for as long as the conversation above it lasts.
                is_called = record.named and (settings_of(record).above[0].conversation or record.id) in records
                await self._prune_conversation(record, shared.get(record.id, []), is_called)
        if not self._dry_run:
            await removal.remove_unused_files(storage)
            if self.counts["entries"]:
                await upkeep_of(storage).tidy_index()

    async def _pin_counters(self) -> None:
        if not self._dry_run:
            with self._core.host_commit() as commit:
                commit.keep_counters()
            await commit.stored()

    async def _remove(self, statements: list[Statement], seqs: Sequence[int] = (), **counts: int) -> None:
        self._core.check_open()
        if not self._dry_run:
            await upkeep_of(self._storage).remove(statements, seqs)
        self.counts.update(counts)

    async def _past_of(self, id: str) -> past.Past:
        if id not in self._pasts:
            self._pasts[id] = await past.past_of(self._storage, id)
        return self._pasts[id]

    def _of_pasts(self, ids: Iterable[str]) -> list[Statement]:
        rows = {(spent_keys.pruned_scope(id), past.NAME): encode_record(self._pasts[id]) for id in ids}
        return removal.of_documents(rows)

    def _of_outputs(self, task_ids: Iterable[str]) -> list[Statement]:
        return removal.of_scopes([scope for scope in pages.scopes_of(task_ids) if scope in self._outputs])

    # Tasks

    async def _stays(self, task: Task) -> bool:
        """Asked in the order of their ids, so of an owner first."""
        is_over = task.status == "terminal" and task.stall != UNREADABLE and _ended_at(task) < self._cutoff
        if is_over and task.id not in self._owed and not await self._is_owners(task):
            return False
        if task.outcome is None and task.stall is None and not task.kind.startswith(RESERVED_PREFIX):
            self._remembered[task.id] = None
        if task.created_at < self._cutoff or task.status != "terminal":
            self._kept.add(task.id)
        self._in_use.add(task.conversation)
        if (after := _reads_after(task)) is not None:
            self._read_after[task.conversation] = min(after, self._read_after.get(task.conversation, END))
        return True

    async def _is_owners(self, task: Task) -> bool:
        """A task lasts as long as its owner, which may rerun, unless that has forgotten the step that started it."""
        if task.owner not in self._remembered:
            return task.owner in self._kept
        if (named := self._remembered[task.owner]) is None:
            named, start = set(), ""
            while steps := await self._storage.documents(task.owner, start=start, limit=_STEPS_PER_READ):
                named.update(id.decode() for body in steps.values() for id in _TASK_ID.findall(body))
                start = max(steps) + "\1"
            self._remembered[task.owner] = named
        # An owner that has ended since it was listed has no steps left to tell by.
        return task.id in named or task.owner not in self._core.tree.tasks

    async def _remove_tasks(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        keys: dict[tuple[str, str], bytes | None] = {}
        changed: set[str] = set()
        for task in tasks:
            if (key := key_of(task)) is not None and _ended_at(task) >= self._key_cutoff:
                address = spent_keys.pruned_scope(task.conversation), spent_keys.name_for(key)
                earlier = keys.get(address) or await self._storage.document(*address) or b""
                keys[address] = earlier + spent_keys.record(key, task.id, _ended_at(task)) + _moment_of(task, key)
            elif task.key is not None:
                self.counts["forgotten_keys"] += 1
            if task.conversation is not None and (end := _counted_end(task)):
                self._pasts[task.conversation] = (await self._past_of(task.conversation)).with_run(task.id, end)
                changed.add(task.conversation)
        # The output of a model's call goes with its result, which may still be in the context.
        nested = [task.id for task in tasks if is_readable(task) and not isinstance(input_of(task), ModelInput)]
        statements = [*removal.of_documents(keys), *self._of_pasts(changed), *self._of_outputs(nested)]
        await self._remove([*statements, *removal.of_tasks(tasks)], tasks=len(tasks))

    async def _forget_keys(self) -> None:
        for scope in await removal.scopes_from(self._storage, spent_keys.pruned_scope(None)):
            for name, body in (await self._storage.documents(scope) if self._key_cutoff > 0 else {}).items():
                if name.startswith(spent_keys.PREFIX) and (left := spent_keys.since(body, self._key_cutoff)) != body:
                    forgotten = spent_keys.keys_in(body) - spent_keys.keys_in(left)
                    await self._remove(removal.of_documents({(scope, name): left or None}), forgotten_keys=forgotten)

    # Conversations

    async def _context_start(self, record: StoredConversation) -> int:
        try:
            return await context_start(self._storage, record)
        except UnreadableRecord:
            return 0

    async def _needed_by_forks(self, records: Iterable[StoredConversation]) -> dict[str, list[range]]:
        """By ancestor, the sequence numbers that the context of each of its forks has from it."""
        shared: dict[str, list[range]] = {}
        for fork in (record for record in records if record.lineage):
            start = await self._context_start(fork)
            for ancestor, upto in fork.lineage:
                shared.setdefault(ancestor, []).append(range(start, upto + 1))
        return shared

    async def _prune_conversation(self, record: StoredConversation, shared: list[range], is_called: bool) -> None:
        id = record.id
        last_old, has_newer = await removal.last_entry_before(self._storage, id, self._cutoff)
        # A caller that may forget its steps needs a subagent only while that has a run.
        has_caller = record.owner in self._kept and record.owner not in self._remembered
        is_needed = is_called or has_newer or shared or id in self._in_use or has_caller
        if record.owner is not None and not is_needed:
            await self._remove_subagent(id)
            return
        horizon = min(max(last_old, (await self._past_of(id)).upto), self._read_after.get(id, END))
        upto = min(last_old, horizon, await self._context_start(record) - 1)
        async for page in removal.pages_of_entries(self._storage, id, upto):
            doomed = {seq: body for seq, body in page if not any(seq in needed for needed in shared)}
            if doomed:
                statements = [*self._of_outputs(_calls_of(doomed.values())), *removal.of_entries(doomed)]
                await self._remove(statements, list(doomed), entries=len(doomed))
        await self._remove_versions(id, horizon)

    async def _remove_subagent(self, id: str) -> None:
        core = self._core
        async with core.exclusive("load", id):
            if core.tree.lane_length(id):
                return
            if not self._dry_run:
                core.conversations.pop(id, None)
                self._runtime.transcripts.forget(id)
                # Its old tasks are gone, so any that it has were given to it during this prune.
                await core.flush()
                if await self._storage.tasks(conversation=id, limit=1):
                    return
            seqs = [seq async for page in removal.pages_of_entries(self._storage, id, END) for seq, _ in page]
            statements = await deletion.removal_of(self._storage, id, {})
            # The request ids of inputs that the host gave it stay, like any others.
            scope = spent_keys.pruned_scope(id)
            known = (await self._storage.documents(scope)).items()
            statements += removal.of_documents({(scope, n): v for n, v in known if n.startswith(spent_keys.PREFIX)})
            await self._remove(statements, seqs, conversations=1, entries=len(seqs))

    async def _remove_versions(self, id: str, horizon: int) -> None:
        """Of each document, those that a later one had replaced by the horizon. The oldest go first."""
        for name, seqs in (await versions.listed(self._storage, id)).items():
            with suppress(UnreadableRecord):
                current = await documents.read_row(self._storage, documents.conversation_scope(id), name)
                old = [seq for seq in [*seqs, current.seq if current else END] if seq <= horizon]
                for start in range(0, len(old) - 1, _VERSIONS_PER_COMMIT):
                    *doomed, first_left = old[start : start + _VERSIONS_PER_COMMIT + 1]
                    known = self._pasts[id]
                    self._pasts[id] = replace(known, documents_from=max(known.documents_from, first_left))
                    rows = [(documents.history_scope(id), documents.history_name(name, seq)) for seq in doomed]
                    statements = [*removal.of_documents(dict.fromkeys(rows)), *self._of_pasts([id])]
                    await self._remove(statements, versions=len(doomed))


def _end_of(task: Task) -> RunEnd | None:
    with suppress(msgspec.DecodeError):
        return run_end(task) if task.kind in (RUN_KIND, COMPACTION_KIND) else None
    return None


def _counted_end(task: Task) -> RunEnd | None:
    """The end of a task that counts in its conversation's usage. A run counts the compactions that it started."""
    return _end_of(task) if task.kind == RUN_KIND or task.owner is None else None


def _ended_at(task: Task) -> float:
    """One that goes with its owner has no time of its end, and in format 1 only a run has."""
    end = None if task.since else _end_of(task)
    return max(task.created_at, task.since or (end and end.ended_at) or 0)


def _moment_of(task: Task, key: str) -> bytes:
    """The record by which a schedule that replaces this one tells whether it is for the same moment."""
    if task.kind == SCHEDULE_KIND:
        with suppress(msgspec.DecodeError):
            at = msgspec.json.decode(task.input, type=Plan).at
            return spent_keys.moment_record(key, at.timestamp() if at else None, _ended_at(task))
    return b""


def _reads_after(task: Task) -> int | None:
    """A run's result is read from its entries, and so is the notice of it when its turn comes."""
    with suppress(msgspec.DecodeError):
        record = (run_end(task) or run_state(task)) if task.kind == RUN_KIND else None
        if task.owner is None and is_readable(task) and isinstance(input := input_of(task), NoticeInput):
            record = input.end
        return record.after if record is not None and record.index is not None else None
    return 0


def _calls_of(bodies: Iterable[bytes | None]) -> list[str]:
    found = []
    for body in filter(None, bodies):
        with suppress(msgspec.DecodeError, TypeError):
            found.append(msgspec.json.decode(body, type=_Result).task_id)
    return [id for id in found if id]
