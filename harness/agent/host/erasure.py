"""Erasing one entry's content, in the entry and in the ended tasks that have some of it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from perdure.agent.inputs.submissions import ConversationBusy
from perdure.agent.records import pages
from perdure.agent.records.calls import (
    NO_ARGUMENTS,
    ModelInput,
    NestedInput,
    NoticeInput,
    input_of,
    is_readable,
    receipt_of,
)
from perdure.agent.records.runs import COMPACTION_KIND, RUN_KIND, RunEnd, run_end
from perdure.agent.records.schedules import SCHEDULE_KIND, Plan
from perdure.agent.values.messages import AssistantMessage, Message, Text, ToolCall, ToolMessage, UserMessage
from perdure.agent.values.results import UNKNOWN_EFFECT
from perdure.agent.values.transcript import Omit, Reset, Summary, body_of, message_of
from perdure.core import values
from perdure.core.errors import InvalidValue
from perdure.storage import files, removal, search
from perdure.storage.base import END, UNREADABLE
from perdure.storage.errors import UnreadableRecord
from perdure.storage.records import NULL, StoredConversation, StoredEntry, Task, encode_record, task_row
from perdure.storage.upkeep import upkeep_of

if TYPE_CHECKING:
    from perdure.agent.host.runtime import Runtime

ERASED = "[This was erased.]"
_EFFECTS_STAND = "In spite of its error, this call had effects, and they stand."

# Copies are looked for by the starts of an entry's longest texts. A shorter text counts only as a whole block.
_SOUGHT_TEXTS = 8
_SOUGHT_BYTES = 200
_TELLING_BYTES = 12


class Erased(Struct, frozen=True, kw_only=True):
    """What may still hold a copy of an entry that was erased. None of these was changed.

    `summaries` are the later summaries and resets, and `quotes` the other entries that have some of its text word for
    word, each as its conversation's id and its `seq`, which `erase` takes. `forks` shared the entry, so it is erased
    for them too, but their own entries and documents may draw on it. `subagents` are the conversations that its calls
    started, and `tasks` are unfinished work, such as a schedule, that it started or that has its text.
    """

    summaries: list[tuple[str, int]]
    quotes: list[tuple[str, int]]
    forks: list[str]
    subagents: list[str]
    tasks: list[str]


async def erase(runtime: Runtime, conversation_id: str, seq: int) -> Erased:
    core, storage = runtime.core, runtime.core.storage
    core.check_open()
    async with core.upkeep_lock:
        conversation = await core.conversation(conversation_id)
        await core.flush()
        found = 0 < seq < END and await storage.entries(conversation, after=seq - 1, upto=seq, with_files=False)
        if not found:
            raise InvalidValue(f"Conversation {conversation_id!r} has no entry {seq}. `perdure search` finds one.")
        entry, value = found[0], body_of(found[0])
        if isinstance(value, Omit):
            raise InvalidValue(f"Entry {seq} only leaves out entry {value.seq}, and has no content. Erase that one.")
        run = await core.task(entry.task) if entry.task else None
        if run is not None and (busy := core.tree.tasks.get(run.id) or core.tree.tasks.get(run.owner or "")):
            raise ConversationBusy(
                f"Entry {seq} is in use by task {busy.id}, which hasn't ended, so nothing was erased. "
                "Wait for that, or abort it."
            )
        sought = [*_sought(value), *(digest.encode() for digest in files.references(entry.body))]
        tasks = await _tasks_with(runtime, entry, value, run, sought)
        # By its status when it was read, since one that has ended meanwhile has another record by now.
        in_use = [task.id for task in tasks if task.status != "terminal" or task.owner in core.tree.tasks]
        ended = [task for task in tasks if task.id not in in_use and task.stall != UNREADABLE]
        # An imported result has no run, and names a task of some other store.
        call = value.task_id if isinstance(value, ToolMessage) and entry.task else None
        outputs = [call, *(task.id for task in ended if task.owner)] if call else []
        statements = [
            *removal.of_body(seq, encode_record(_erased(value))),
            *removal.of_task_bodies([task_row(_erased_task(task)) for task in ended]),
            *removal.of_scopes(pages.scopes_of(outputs)),
        ]
        records = (await removal.conversations(storage)).values()
        sharers = [
            r for r in records if r.id == entry.conversation or dict(r.lineage).get(entry.conversation, 0) >= seq
        ]

        def erase_in_memory() -> None:
            for sharer in sharers:
                runtime.transcripts.rewrite(sharer.id, entry, _erased)

        try:
            await upkeep_of(storage).remove(statements, [seq])
        except asyncio.CancelledError:
            # The commit goes on all the same.
            erase_in_memory()
            raise
        erase_in_memory()
        await removal.remove_unused_files(storage)
        summaries, quotes = await _later_copies(runtime, sharers, seq, sought)
        started = {task.id for task in tasks}
        return Erased(
            summaries=summaries,
            quotes=quotes,
            forks=[sharer.id for sharer in sharers if sharer.id != conversation_id],
            subagents=[record.id for record in records if record.owner in started],
            tasks=in_use,
        )


async def _tasks_with(
    runtime: Runtime, entry: StoredEntry, value: Any, run: Task | None, sought: list[bytes]
) -> list[Task]:
    """The calls of a reply or result with the work below them, the run that it answers, and whatever was given it."""
    storage, id = runtime.core.storage, entry.conversation
    owners = await removal.owners(storage, id)
    chosen: dict[str, Task] = {}
    for task_id, owner in owners.items():
        is_call = run is not None and owner == run.id
        task = await storage.task(task_id) if is_call or owner in chosen else None
        if task is not None and (not is_call or _is_call_of(task, entry, value)):
            chosen[task_id] = task
    copies = {task_id for text in sought for task_id in await removal.tasks_holding(storage, id, text)}
    if run is not None and await _is_answer(runtime, entry, value, run):
        chosen[run.id] = run
        # A notice that wasn't delivered has the run's end too.
        copies |= set(await removal.tasks_holding(storage, id, b'"about":%s' % encode_record(run.id)))
    for task_id in sorted(copies - chosen.keys()):
        task = await storage.task(task_id)
        # Another run's input, and another turn's calls, are those of other messages.
        if task is not None and task.kind != RUN_KIND and (task.owner is None or task.tie == "background"):
            chosen[task_id] = task
    return list(chosen.values())


def _is_call_of(task: Task, entry: StoredEntry, value: Any) -> bool:
    if isinstance(value, ToolMessage):
        return task.id == value.task_id
    return is_readable(task) and isinstance(made := input_of(task), ModelInput) and made.assistant == entry.seq


async def _is_answer(runtime: Runtime, entry: StoredEntry, value: Any, run: Task) -> bool:
    """Whether this is a run's last reply, from which its record has its typed answer."""
    end = run_end(run) if run.kind == RUN_KIND and isinstance(value, AssistantMessage) else None
    if end is None:
        return False
    own = StoredConversation(entry.conversation, None, 0)
    for later in await runtime.core.storage.entries(own, after=entry.seq, upto=end.upto, with_files=False):
        with suppress(UnreadableRecord):
            if isinstance(message_of(later), AssistantMessage):
                return False
    return True


async def _later_copies(
    runtime: Runtime, sharers: list[StoredConversation], seq: int, sought: list[bytes]
) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
    storage, summaries, quotes = runtime.core.storage, [], set()
    for id in (sharer.id for sharer in sharers):
        own = StoredConversation(id, None, 0)
        later = await storage.entries(own, after=seq, kinds=("summary", "reset"), with_files=False)
        summaries += [(id, entry.seq) for entry in later]
        quotes |= {(id, quote) for text in sought for quote in await removal.entries_holding(storage, id, text)}
    return summaries, sorted(quotes - set(summaries))


def _sought(value: Any) -> list[bytes]:
    """Pieces of JSON that a copy of this entry would have."""
    texts = sorted({text for text in _texts(value) if text.strip() and text != ERASED}, key=len, reverse=True)
    quoted = map(encode_record, texts[:_SOUGHT_TEXTS])
    return [text[1:-1][:_SOUGHT_BYTES] if len(text) - 2 >= _TELLING_BYTES else b'"text":' + text for text in quoted]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Reset):
        for message in value.messages:
            yield from _texts(message)
    elif isinstance(value, UserMessage | AssistantMessage | ToolMessage):
        for block in value.content:
            yield from _texts(block.arguments if isinstance(block, ToolCall) else block)
    elif isinstance(value, Text | Summary):
        yield value.text
    elif isinstance(value, dict | list | str):
        yield from (text for text in search.strings(value) if len(text) >= _TELLING_BYTES)


def _erased(value: Any) -> Any:
    """An entry without its content. Calls keep their ids and results, so that every request stays valid."""
    content = (Text(ERASED),)
    if isinstance(value, AssistantMessage):
        calls = [ToolCall(call.id, call.name, {}) for call in value.tool_calls]
        return AssistantMessage((*content, *calls), value.model, value.usage, value.stop_reason)
    if isinstance(value, ToolMessage):
        notes = tuple(replace(note, message=ERASED) for note in value.diagnostics if note.code != "truncated")
        # The model must still not take an effect, known or unknown, for one that never happened.
        states = {effect.state for effect in value.effects}
        stands = [Text(_EFFECTS_STAND)] if value.is_error and states & {"finished", "not_undone"} else []
        doubt = [Text(UNKNOWN_EFFECT)] if "unknown" in states else []
        effects = tuple(replace(effect, error=effect.error and ERASED) for effect in value.effects)
        return replace(value, content=(*content, *stands, *doubt), diagnostics=notes, details=None, effects=effects)
    if isinstance(value, Reset):
        messages: tuple[Message, ...] = tuple(map(_erased, value.messages))
        return replace(value, messages=messages)
    if isinstance(value, Summary):
        return replace(value, text=ERASED)
    return UserMessage(content) if isinstance(value, UserMessage) else None


def _erased_end(end: RunEnd) -> RunEnd:
    return replace(end, text=end.text and ERASED, output=NULL, error=end.error and ERASED)


def _erased_task(task: Task) -> Task:
    """A task without its content. It still says that it ran and how it ended, and its key still stops a repeat."""
    outcome = task.outcome
    assert outcome is not None
    result: object = None
    if task.kind == RUN_KIND:
        result = (end := run_end(task)) and _erased_end(end)
    elif is_readable(task):
        input, receipt = input_of(task), receipt_of(task)
        if isinstance(input, NestedInput):
            input = replace(input, call=replace(input.call, arguments=NO_ARGUMENTS), undo=None)
        elif isinstance(input, NoticeInput) and input.end is not None:
            input = replace(input, end=_erased_end(input.end))
        task = task if isinstance(input, ModelInput) else replace(task, input=Raw(encode_record(input)))
        result = replace(receipt, error=receipt.error and ERASED, preview=receipt.preview and ERASED, note=None)
    elif task.kind == COMPACTION_KIND:
        task, result = replace(task, input=NULL), outcome.result
    elif task.kind == SCHEDULE_KIND and task.input != NULL:
        # Its times stay, so that one that replaces it fires what it didn't, and nothing that it did.
        plan = values.decode(task.input, Plan)
        task = replace(task, input=Raw(encode_record(Plan(plan.timezone, at=plan.at))), version=0)
    else:
        # No code has version 0, so a repeat of its key isn't compared with this input.
        task = replace(task, input=NULL, checkpoint=NULL, version=0)
    return replace(task, outcome=replace(outcome, result=Raw(encode_record(result)), error=outcome.error and ERASED))
