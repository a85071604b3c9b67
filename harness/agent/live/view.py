"""The live state of conversations, and the events by which it changes. Both follow stored commits only."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from perdure.agent import events
from perdure.agent.events import Event, LiveRun, LiveState
from perdure.agent.live import progress, slots
from perdure.agent.live.slots import Seen
from perdure.agent.records.approvals import approval_of
from perdure.agent.records.calls import (
    TOOL_KIND,
    CallInput,
    CallState,
    ModelInput,
    input_of,
    is_readable,
    plain,
    shows_progress,
    state_of,
)
from perdure.agent.records.runs import RunEnd, run_state
from perdure.agent.values.artifacts import ARTIFACT, Artifact
from perdure.agent.values.messages import copied
from perdure.agent.values.outcomes import Approval
from perdure.agent.values.results import StoredResult, failure, size_of
from perdure.agent.values.settings import settings_of
from perdure.agent.values.transcript import public_entry
from perdure.agent.values.usage import total
from perdure.core import values
from perdure.core.core import Core
from perdure.core.documents import Change
from perdure.storage.records import StoredEntry, Task, task_number


def topic(conversation: str) -> Hashable:
    return "events", conversation, None


def subagent_topic(conversation: str) -> Hashable:
    return "events", conversation, "below"


@dataclass
class _View:
    run: Task | None = None
    turn: int | None = None
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    announced: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, list[str]] = field(default_factory=dict)
    # Announced by attempts that then failed.
    dropped: dict[str, str] = field(default_factory=dict)
    calls: dict[str, Seen] = field(default_factory=dict)
    by_caller: dict[str | None, list[str]] = field(default_factory=dict)
    # Found at open, when calls that had already ended were left in the store.
    partial: bool = False


class CallInProgress(Protocol):
    """What this process knows of a call that it runs."""

    input: CallInput
    state: CallState
    progress: progress.Progress | None


class Live:
    """What each conversation is doing, kept current by stored commits and told to subscribers."""

    def __init__(self, core: Core, calls: Mapping[str, CallInProgress]) -> None:
        self._core = core
        self._calls = calls
        self._listeners = core.feeds.listeners
        self._views: dict[str, _View] = {}
        self._approvals: dict[str, Approval] = {}
        # Found at open, and perhaps subagents. Only a conversation's record says which conversations are above it.
        self._unread_subagents: list[str] = []
        self._opening = True
        # The last sequence number whose change subscribers have been told of.
        self.seq = 0

    def opened(self) -> None:
        """All the tasks that the store held have been seen."""
        self._opening, self.seq = False, self._core.seq

    def topics(self, conversation: str | None) -> list[Hashable]:
        """Those of a conversation's topics that anyone listens to."""
        if not self._listeners or conversation is None:
            return []
        above = settings_of(self._core.conversations.get(conversation)).above
        topics = [topic(conversation), *(subagent_topic(outer.conversation or "") for outer in above)]
        return [topic for topic in topics if topic in self._listeners]

    def emit(self, conversation: str | None, event_type: type[Event], size: int = 0, **fields: Any) -> None:
        if self._listeners and conversation is not None and (topics := self.topics(conversation)):
            event = event_type(time=self._core.clock.now(), conversation_id=conversation, **fields)
            for topic in topics:
                self._core.feeds.publish(topic, event, size)

    def _view(self, conversation: str) -> _View:
        if conversation not in self._views:
            self._views[conversation] = _View(partial=self._opening)
        return self._views[conversation]

    def _tidy(self, conversation: str, view: _View) -> None:
        if view.run is None and not view.calls:
            del self._views[conversation]

    # Reading

    async def complete(self, conversation: str) -> None:
        """Read what an earlier process left in the store, the first time that anyone looks after a restart."""
        for subagent in list(self._unread_subagents):
            await self._core.find_conversation(subagent)
        self._unread_subagents.clear()
        view = self._views.get(conversation)
        if view is not None and view.partial:
            await self._read_progress(view)
            await self._read_ended(conversation, view)

    async def _read_progress(self, view: _View) -> None:
        for id, seen in list(view.calls.items()):
            shown = seen.started and shows_progress(seen.input)
            if shown and id not in self._calls and (body := await self._core.storage.document(id, progress.STEP)):
                seen.left = await progress.read_shown(self._core, id, body)

    async def _read_ended(self, conversation: str, view: _View) -> None:
        live = self._core.tree.tasks
        callers = [task for task in live.values() if task.conversation == conversation]
        oldest = min((task.id for task in callers), key=task_number, default=None)
        tasks = await self._core.storage.tasks(conversation=conversation, kind=TOOL_KIND, after=oldest)
        ended = await slots.ended_slots(self._core.storage, tasks, callers)
        if view.partial:
            view.partial = False
            # A caller or a turn may have ended during the reads.
            turns = {seen.input.assistant for seen in view.calls.values() if isinstance(seen.input, ModelInput)}
            for seen in ended:
                due = seen.input.assistant in turns if isinstance(seen.input, ModelInput) else seen.task.owner in live
                if due and seen.task.id not in view.calls:
                    self._add(view, seen)
            view.calls = dict(sorted(view.calls.items(), key=lambda item: task_number(item[0])))

    def _shown(self, seen: Seen) -> progress.Shown:
        call = self._calls.get(seen.task.id)
        if call is None:
            return seen.left
        return call.progress.as_shown() if call.progress else progress.NOTHING

    def state(self, conversation: str) -> LiveState:
        view = self._views.get(conversation)
        if view is None:
            return LiveState()
        run = None
        if view.run is not None:
            run = LiveRun(
                run_id=view.run.id,
                status=view.run.status,
                text="".join(view.text),
                reasoning="".join(view.reasoning),
                announced=view.dropped | view.announced,
                arguments={id: "".join(pieces) for id, pieces in view.arguments.items()},
            )
        every = [seen.slot(self._shown(seen)) for seen in view.calls.values()]
        return LiveState(
            run=run,
            tools=[slot for slot in every if slot.parent_task_id is None],
            nested_tools=[slot for slot in every if slot.parent_task_id is not None],
        )

    def approvals(self, conversation: str) -> list[Approval]:
        """A conversation's own, and those of its subagents."""
        own = (each for each in self._approvals.values() if conversation in self._watching(each))
        return [replace(each, arguments=copied(each.arguments)) for each in own]

    def _watching(self, approval: Approval) -> list[str]:
        own = approval.conversation_id or ""
        above = settings_of(self._core.conversations.get(own)).above
        return [own, *(outer.conversation for outer in above if outer.conversation)]

    # Entries and documents

    def entry_stored(self, entry: StoredEntry) -> None:
        self.seq = entry.seq
        if self._listeners and self.topics(entry.conversation):
            self.emit(entry.conversation, events.EntryAdded, len(entry.body), entry=public_entry(entry))

    def document_stored(self, change: Change) -> None:
        self.seq = change.seq
        if change.document.scope != "conversation" or not self.topics(change.owner):
            return
        emit = partial(self.emit, change.owner, size=len(change.after), revision=change.revision)
        if change.document is ARTIFACT:
            how = "added" if change.revision == 1 else "updated"
            emit(events.ArtifactChanged, name=change.key, change=how, artifact=values.decode(change.after, Artifact))
        else:
            emit(events.DocumentChanged, kind=change.document.kind, key=change.key, patch=change.patch)

    # Calls

    def _add(self, view: _View, seen: Seen) -> None:
        view.calls[seen.task.id] = seen
        view.by_caller.setdefault(seen.task.owner, []).append(seen.task.id)

    def call_changed(self, before: Task | None, task: Task) -> None:
        conversation = task.conversation
        if conversation is None or (before is None and self._opening and not is_readable(task)):
            return
        view = self._view(conversation)
        seen = view.calls.get(task.id)
        if seen is None and before is not None:
            return
        # A call that this process has just admitted can't have moved on from its record yet.
        call = self._calls.get(task.id) if before is None else None
        state = call.state if call else state_of(task)
        if seen is None:
            seen = Seen(task, call.input if call else input_of(task), state)
            self._add(view, seen)
            if view.dropped or view.announced:
                view.announced.pop(seen.input.call_id, None)
                view.dropped.pop(seen.input.call_id, None)
            if not state.has_started and self._listeners:
                self._emit_call(seen, events.ToolPending, size=len(state.arguments), arguments=plain(state.arguments))
        seen.task, seen.state = task, state
        if state.has_started or state.phase == "cleared":
            self._start(seen)
        if task.wait is not None or self._approvals:
            self._follow_approval(task)

    def _follow_approval(self, task: Task) -> None:
        approval = approval_of(task)
        if approval is None and (over := self._approvals.pop(task.id, None)):
            self._emit_above(over, events.ApprovalEnded, task_id=task.id)
        elif approval is not None and task.id not in self._approvals:
            self._approvals[task.id] = replace(approval, arguments=copied(approval.arguments))
            if self._opening and task.conversation is not None:
                self._unread_subagents.append(task.conversation)
            self._emit_above(approval, events.ApprovalRequested, len(task.checkpoint), approval=approval)

    def _emit_above(self, about: Approval, event_type: type[Event], size: int = 0, **fields: Any) -> None:
        """Straight to each conversation above, whose subscribers need it whether or not they follow subagents."""
        for conversation in self._watching(about) if self._listeners else ():
            event = event_type(time=self._core.clock.now(), conversation_id=conversation, **fields)
            self._core.feeds.publish(topic(conversation), event, size)

    def _start(self, seen: Seen) -> None:
        if not seen.started:
            seen.started = True
            if self._listeners:
                arguments = seen.state.arguments
                self._emit_call(seen, events.ToolStarted, size=len(arguments), arguments=plain(arguments))

    def _emit_call(self, seen: Seen, event_type: type[Event], **fields: Any) -> None:
        self.emit(seen.task.conversation, event_type, **seen.ids(), **fields)

    def call_updated(
        self, conversation: str | None, task_id: str, delta: str, size: int = 0, reset: bool = False
    ) -> None:
        view = self._views.get(conversation or "")
        if self._listeners and view and (seen := view.calls.get(task_id)):
            shown = self._shown(seen)
            fields = {"details": values.decode(shown.details), "diagnostics": shown.diagnostics, "reset": reset}
            self._emit_call(seen, events.ToolUpdated, size=size, output=delta, **fields)

    def call_ended(self, task: Task, state: CallState, result: StoredResult) -> None:
        view = self._views.get(task.conversation or "")
        if view is not None and (seen := view.calls.get(task.id)):
            seen.task, seen.state = task, state
            if self._approvals:
                self._follow_approval(task)
            self._start(seen)
            if self._listeners and self.topics(task.conversation):
                size = len(result.value) + len(result.details) + size_of(result.content)
                self._emit_call(
                    seen, events.ToolEnded, size=size, result=result.opened(task.id), duration_ms=result.duration_ms
                )
        self.caller_ended(task)

    def caller_ended(self, task: Task) -> None:
        if task.conversation is not None and (view := self._views.get(task.conversation)):
            if task.id in view.by_caller:
                self._drop_calls_of(view, task.id)
            self._tidy(task.conversation, view)

    def _drop_calls_of(self, view: _View, caller: str) -> None:
        for id in view.by_caller.pop(caller, ()):
            del view.calls[id]

    # Runs

    def run_changed(self, task: Task) -> None:
        if task.conversation is None or (state := run_state(task)) is None:
            return
        view = self._view(task.conversation)
        if self._opening and task.owner is not None:
            self._unread_subagents.append(task.conversation)
        if view.run is None:
            self.emit(
                task.conversation, events.RunStarted, run_id=task.id, index=state.index, parent_run_id=state.parent
            )
        view.run = task

    def turn_started(self, conversation: str, run_id: str, turn: int, *, quietly: bool = False) -> None:
        view = self._view(conversation)
        if view.turn != turn:
            if not quietly:
                if view.turn is not None or view.calls:
                    self.turn_ended(conversation, run_id)
                self.emit(conversation, events.TurnStarted, run_id=run_id, turn=turn)
            view.turn = turn

    def turn_ended(self, conversation: str, run_id: str) -> None:
        view = self._view(conversation)
        self._drop_calls_of(view, run_id)
        if view.turn is not None:
            self.emit(conversation, events.TurnEnded, run_id=run_id, turn=view.turn)
            view.turn = None

    def text(self, conversation: str, run_id: str, delta: str) -> None:
        self._view(conversation).text.append(delta)
        if self._listeners:
            self.emit(conversation, events.TextDelta, len(delta), run_id=run_id, text=delta)

    def reasoning(self, conversation: str, run_id: str, delta: str) -> None:
        self._view(conversation).reasoning.append(delta)
        self.emit(conversation, events.ReasoningDelta, len(delta), run_id=run_id, text=delta)

    def announce(self, conversation: str, call_id: str, name: str) -> None:
        view = self._view(conversation)
        if call_id not in view.announced and call_id not in view.dropped:
            self.emit(conversation, events.ToolAnnounced, call_id=call_id, name=name)
        view.announced[call_id] = name

    def arguments(self, conversation: str, run_id: str, call_id: str, delta: str) -> None:
        self._view(conversation).arguments.setdefault(call_id, []).append(delta)
        self.emit(conversation, events.ArgumentsDelta, len(delta), run_id=run_id, call_id=call_id, text=delta)

    def reply_over(self, conversation: str) -> None:
        """The reply being written is now stored, or its request has failed."""
        view = self._view(conversation)
        view.text, view.reasoning, view.arguments = [], [], {}
        if view.announced:
            view.dropped |= view.announced
            view.announced = {}

    def run_ended(self, task: Task, end: RunEnd) -> None:
        conversation = task.conversation
        if conversation is None or end.index is None:
            return
        self.reply_over(conversation)
        view = self._view(conversation)
        for call_id, name in view.dropped.items():
            result = failure("abandoned", f"The run ended ({end.reason or 'done'}) before this call was complete.")
            ids: dict[str, Any] = {"call_id": call_id, "parent_call_id": None, "task_id": None, "parent_task_id": None}
            self.emit(conversation, events.ToolStarted, **ids, name=name, arguments={})
            self.emit(conversation, events.ToolEnded, **ids, name=name, result=result.opened(None), duration_ms=None)
        self.turn_ended(conversation, task.id)
        view.run, view.dropped = None, {}
        self._tidy(conversation, view)
        self.emit(
            conversation,
            events.RunEnded,
            run_id=task.id,
            status="unanswered" if end.reason else "done",
            reason=end.reason,
            error=end.error,
            turns=end.turns,
            usage=total(*end.usage.values()),
        )
