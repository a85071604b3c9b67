"""A conversation, as the host sees it."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic

from msgspec import UNSET, UnsetType

from perdure.agent.definitions.agent import Agent, AnyTool, ToolSource
from perdure.agent.definitions.handles import Submission, TaskHandle
from perdure.agent.definitions.options import Compaction
from perdure.agent.events import LiveState
from perdure.agent.host import settings
from perdure.agent.host.copies import fork, new_id
from perdure.agent.host.erasure import Erased, erase
from perdure.agent.inputs import schedules
from perdure.agent.inputs.submissions import WhenBusy
from perdure.agent.live.stream import EventStream
from perdure.agent.records import accounts, pages
from perdure.agent.records.accounts import RunRecord, UsageReport
from perdure.agent.records.artifacts import read_artifacts, save_artifacts
from perdure.agent.records.calls import is_notice
from perdure.agent.records.points import export_state, point_of
from perdure.agent.records.transcripts import read_messages
from perdure.agent.runs.compaction import LeaveOut, StartOver, Summarise, change_context
from perdure.agent.values.artifacts import Artifact
from perdure.agent.values.messages import Message
from perdure.agent.values.model import Model
from perdure.agent.values.outcomes import Output
from perdure.agent.values.results import Content
from perdure.agent.values.schedules import OnBusy
from perdure.agent.values.state import ConversationState
from perdure.agent.values.transcript import Entry, public_entry
from perdure.core import documents
from perdure.core.errors import InvalidValue
from perdure.core.transactions import transaction
from perdure.storage import records

if TYPE_CHECKING:
    from perdure.agent.host.runtime import Runtime


class Conversation(Generic[Output]):
    """A stored conversation with one agent. Get one from `harness.conversation(id)`.

    `submit` gives it an input, and it answers its inputs one run at a time. This object is only a handle, good while
    its harness is open: the same `id` finds the conversation after a restart.
    """

    def __init__(self, runtime: Runtime, id: str) -> None:
        self._runtime = runtime
        self._core = runtime.core
        self.id = id

    async def _stored(self) -> records.StoredConversation:
        conversation = await self._core.conversation(self.id)
        await self._core.flush()
        return conversation

    async def submit(
        self, content: Content | None, *, request_id: str | None = None, when_busy: WhenBusy = "follow_up"
    ) -> Submission[Output]:
        """Store an input, without waiting for its run. `None` continues from the transcript as it is.

        A `request_id` that this conversation has seen gives the submission that it had then. While a run is in
        progress, `when_busy` says whether the input goes after it (`follow_up`), joins it (`steer`), joins it and
        refuses its calls that wait for approval (`supersede`), or raises `ConversationBusy` (`reject`).
        """
        return await self._runtime.inputs.submit(self.id, content, request_id, when_busy)

    async def messages(self) -> list[Message]:
        """The whole history, with each turn's results in call order."""
        return await read_messages(self._core.storage, await self._stored())

    async def entries(self, *, after: int | None = None, limit: int | None = None) -> list[Entry]:
        """Entries in the order in which they were stored, from the one after sequence number `after`."""
        stored = await self._core.storage.entries(await self._stored(), after=after or 0, limit=limit)
        return [public_entry(entry) for entry in stored]

    async def read_output(self, id: str, *, offset: int = 0, limit: int = 50_000) -> str:
        """Read part of a result that was truncated, by the id in its notice. `offset` and `limit` count characters."""
        await self._core.flush()
        return await pages.read(self._core.storage, id, offset, limit)

    async def live(self) -> LiveState:
        """What this conversation is doing now: the run in progress and its calls. `events` follows the changes."""
        await self._core.flush()
        await self._runtime.live.complete(self.id)
        return self._runtime.live.state(self.id)

    def events(self, *, after: int | None = None, subagents: bool = False) -> EventStream:
        """Subscribe to this conversation: `async with` gives `stream.snapshot`, and iterating every later event.

        To reconnect, pass the last `seq` that you saw as `after`. With `subagents`, their events come too.
        """
        return EventStream(self._core, self._runtime.live, self.id, after, subagents)

    async def abort(self) -> None:
        """Abort the run and withdraw the queued inputs. Returns once that is stored, not once they have ended.

        Notices that are owed still go out.
        """
        own = (task for task in self._core.tree.tasks.values() if task.conversation == self.id and not is_notice(task))
        await self._core.abort_all([t for t in own if t.lane == self.id or (not t.owner and t.tie != "background")])

    async def revision(self) -> int:
        """A number that rises whenever this conversation gets an entry or one of its documents changes."""
        storage = self._core.storage
        last = await storage.entries(await self._stored(), limit=1, newest_first=True, with_files=False)
        bodies = await storage.documents(documents.conversation_scope(self.id))
        return max([0, *(entry.seq for entry in last), *(documents.parse(b, name).seq for name, b in bodies.items())])

    async def usage(self) -> UsageReport:
        """What this conversation's requests and tools have consumed so far."""
        await self._core.flush()
        return await accounts.conversation_usage(self._core.storage, self.id)

    async def runs(self) -> list[RunRecord]:
        """This conversation's own runs, oldest first."""
        await self._core.flush()
        return await accounts.list_runs(self._core.storage, self.id)

    async def fork(self, *, at: str | int | None = None, id: str | None = None) -> Conversation[Output]:
        """A new conversation with this one's history: all of it, or up to a run's end or an entry's `seq`."""
        return Conversation(self._runtime, await fork(self._core, self.id, at=at, id=id))

    async def export(self, *, at: str | int | None = None) -> ConversationState:
        """The messages, documents and artifacts: now, or at a run's end or an entry's `seq`."""
        return await export_state(self._core.storage, await self._stored(), at)

    async def compact(self, *, keep_tokens: int = 0) -> bool:
        """Summarise the context, after the runs in progress or queued. False if there was nothing to summarise."""
        chosen = (await self._runtime.catalog.scope(self.id)).agent.compaction or Compaction()
        return await change_context(self._core, self.id, Summarise(keep_tokens, chosen._sizes(None)[0]))

    async def reset(self, messages: Iterable[Message] = ()) -> None:
        """Start a new context, empty or with these messages. The history keeps the old one."""
        await change_context(self._core, self.id, StartOver(tuple(messages)))

    async def omit(self, seq: int) -> None:
        """Leave an entry out of the context, such as one that the provider rejects."""
        point = await point_of(self._core.storage, await self._stored(), int(seq))
        await change_context(self._core, self.id, LeaveOut(point))

    async def erase(self, seq: int) -> Erased:
        """Remove an entry's content for good, and return what may still hold a copy of it.

        The entry keeps its place, and says that it was erased. Its run must have ended. After `gc`, its bytes are in no
        file of the store.
        """
        return await erase(self._runtime, self.id, int(seq))

    async def configure(
        self,
        *,
        model: Model | str | UnsetType | None = UNSET,
        tools: Iterable[AnyTool | str] | UnsetType | None = UNSET,
        instructions: str | UnsetType | None = UNSET,
        inputs: Any = UNSET,
        sandbox: str | UnsetType | None = UNSET,
    ) -> None:
        """Store what this conversation has instead of its agent's, from its next turn on. None goes back to that."""
        given = {"model": model, "tools": tools, "instructions": instructions, "inputs": inputs, "sandbox": sandbox}
        await settings.change(self._runtime.catalog, self.id, {name: v for name, v in given.items() if v is not UNSET})

    async def artifacts(self) -> dict[str, Artifact]:
        """Copies of this conversation's artifacts, by name."""
        await self._core.flush()
        return await read_artifacts(self._core.storage, self.id)

    async def save_artifacts(self, *saved: Artifact) -> None:
        """Store them all in one commit. Each replaces the one of the same name."""
        async with transaction(self._core) as tx:
            await save_artifacts(tx, self.id, saved)

    async def schedule(
        self,
        when: str | datetime,
        content: Content,
        *,
        timezone: str = "UTC",
        key: str | None = None,
        when_busy: OnBusy = "follow_up",
        replace: bool = False,
    ) -> TaskHandle[None]:
        """Submit an input at each tick of a cron expression, or once at a datetime. Aborting the task ends that.

        With `when_busy="skip"`, no tick fires while the last one's work is unfinished. `replace` changes the schedule
        that has this `key`, or brings it back if it was aborted, and is safe at every start.
        """
        return await schedules.of_inputs(self._core, self.id, when, content, timezone, key, when_busy, replace)

    async def add_tools(self, source: ToolSource) -> None:
        """Open a source of tools for this conversation alone, until the harness closes."""
        self._core.check_open()
        await self._runtime.catalog.toolbox.add(source, self.id)

    def __repr__(self) -> str:
        return f"<Conversation {self.id!r}>"


async def find_or_create(runtime: Runtime, id: str | None, agent: Agent | str | None) -> Conversation:
    core = runtime.core
    core.check_usable()
    chosen = runtime.catalog.app.default if agent is None else runtime.catalog.agent(agent)
    name = chosen.name if chosen else None
    id = new_id(id)
    found = await core.find_conversation(id)
    if found is None:
        with core.host_commit(sync=False) as commit:
            commit.put_conversation(records.StoredConversation(id, name, core.clock.now()))
            commit.after(runtime.transcripts.start, id)
    elif agent is not None and found.first_agent != name and runtime.catalog.find_agent(found.agent) is not chosen:
        raise InvalidValue(f"Conversation {id!r} belongs to the agent {found.agent!r}, not {name!r}. Use another id.")
    await core.flush()
    return Conversation(runtime, id)
