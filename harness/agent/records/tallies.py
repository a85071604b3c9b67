"""What a run came to and consumed, worked out from its messages."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from perdure.agent.records.effects import fingerprints_in
from perdure.agent.records.runs import RunEnd, RunState
from perdure.agent.values.messages import AssistantMessage, Effect, Message, ToolMessage, copied
from perdure.agent.values.outcomes import RunResult, RunSource, ToolCallRecord
from perdure.agent.values.repeats import Repeats
from perdure.agent.values.transcript import Transcript, body_of
from perdure.agent.values.usage import Usage, add_to, merged, total
from perdure.core import values
from perdure.storage.base import END, Storage
from perdure.storage.errors import UnreadableRecord
from perdure.storage.records import NULL, StoredConversation, task_number

_ENTRIES_PER_READ = 5000


class Tally:
    """A run's counts. They follow from its messages, so no commit is spent on them."""

    def __init__(self, keeps_effects: bool = False) -> None:
        self.turns = 0
        self.replies_since_result = 0
        self.repeats = Repeats()
        self.usage: dict[str, Usage] = {}
        self.tool_usage: dict[str, Usage] = {}
        self.unknown: dict[str, None] = {}
        self.effects: list[Effect] = []
        # The results by which tools have ended the run and handed the conversation on, if any have.
        self.ending: ToolMessage | None = None
        self.handing: ToolMessage | None = None
        self._keeps_effects = keeps_effects

    def add(self, message: Message) -> None:
        if isinstance(message, AssistantMessage):
            self.turns += 1
            self.replies_since_result += 1
            self.repeats.add_reply(message)
            add_to(self.usage, message.model or "", message.usage)
        elif isinstance(message, ToolMessage):
            self.replies_since_result = 0
            self.repeats.add_result(message)
            for tool, usage in (message.tool_usage or {}).items():
                add_to(self.tool_usage, tool, usage)
            if message.effects:
                self.unknown |= dict.fromkeys(fingerprints_in(message.effects))
            if message.end_run:
                self.ending = _later(self.ending, message)
            if message.handoff:
                self.handing = _later(self.handing, message)
            if self._keeps_effects:
                self.effects += message.effects

    def as_end(self, state: RunState, **fields: Any) -> RunEnd:
        return RunEnd(
            index=state.index,
            parent=state.parent,
            after=state.after,
            turns=self.turns,
            usage=merged([self.usage, state.other_usage]),
            tool_usage=self.tool_usage,
            effects=tuple(self.effects),
            unknown=tuple(self.unknown),
            crashes=state.crashes,
            handoff=self.handing.handoff if self.handing else None,
            **fields,
        )


def _later(one: ToolMessage | None, other: ToolMessage) -> ToolMessage:
    """The later of two results by the order of their calls, which a restart keeps."""
    return max(filter(None, (one, other)), key=lambda result: task_number(result.task_id or ""))


async def run_messages(
    storage: Storage, conversation_id: str, run_id: str, after: int, upto: int = END, *, skip_unreadable: bool = False
) -> AsyncIterator[Message]:
    own = StoredConversation(conversation_id, None, 0)
    while True:
        entries = await storage.entries(own, after=after, upto=upto, limit=_ENTRIES_PER_READ)
        for entry in entries:
            if entry.task == run_id and entry.kind == "message":
                try:
                    yield body_of(entry)
                except UnreadableRecord:
                    if not skip_unreadable:
                        raise
        if len(entries) < _ENTRIES_PER_READ:
            return
        after = entries[-1].seq


async def read_tally(
    storage: Storage, conversation_id: str, run_id: str, after: int, keeps_effects: bool = False
) -> Tally:
    """Count a run's stored messages. An unreadable one is left for whatever needs its content to report."""
    tally = Tally(keeps_effects)
    async for message in run_messages(storage, conversation_id, run_id, after, skip_unreadable=True):
        tally.add(message)
    return tally


async def read_result(
    storage: Storage,
    conversation_id: str,
    run_id: str,
    end: RunEnd,
    source: RunSource,
    output_type: Any = None,
    cached: Transcript | None = None,
) -> RunResult:
    """A run's result. The conversation's transcript, if it is in memory, may spare reading its messages."""
    messages = cached.between(end.after, end.upto) if cached and end.upto else None
    if messages is None:
        ordered = Transcript()
        if end.index is not None and end.turns:
            # An answer is read off the last message, but a run that has none can do without some.
            async for message in run_messages(
                storage, conversation_id, run_id, end.after, end.upto or END, skip_unreadable=end.reason is not None
            ):
                ordered.add(0, message)
            ordered.close_turn(invent=False)
        messages = ordered.messages
    text = end.text
    if end.reason is None and text is None and messages:
        text = messages[-1].text
    output = None if end.output == NULL else values.decode(end.output, output_type or Any, "The stored answer")
    return RunResult(
        status="unanswered" if end.reason else "done",
        run_id=None if end.index is None else run_id,
        reason=end.reason,
        error=end.error,
        text=text,
        output=output,
        turns=end.turns,
        tool_calls=_calls_in(messages),
        usage=total(*end.usage.values()),
        tool_usage=total(*end.tool_usage.values()),
        usage_by_model=dict(end.usage),
        usage_by_tool=dict(end.tool_usage),
        source=source,
    )


def _calls_in(messages: list[Message]) -> list[ToolCallRecord]:
    records: list[ToolCallRecord] = []
    places: dict[str, int] = {}
    for message in messages:
        if isinstance(message, AssistantMessage):
            for call in message.tool_calls:
                places[call.id] = len(records)
                records.append(ToolCallRecord(call.id, call.name, copied(call.arguments)))
        elif isinstance(message, ToolMessage):
            made = records[places[message.call_id]]
            result, error = (None, message.text) if message.is_error else (message.text, None)
            records[places[made.id]] = ToolCallRecord(
                made.id, made.name, made.arguments, result, error, message.diagnostics
            )
    return records
