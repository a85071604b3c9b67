"""A chat: show what the conversation does until it needs the person, ask them, and so on."""

import asyncio
import contextlib
import re
import signal
import sys
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

from perdure import Conversation, Event, Harness, HarnessClosed, InvalidValue, LimitExceeded, TaskFailed, system
from perdure.agent import events
from perdure.agent.live.stream import EventStream
from perdure.agent.records.runs import RUN_KIND
from perdure.agent.records.transcripts import last_messages
from perdure.cli import chat_approvals
from perdure.cli.chat_display import WAITING_FOR_MODEL, Display, recall
from perdure.cli.chat_input import Interrupted, Lines, Pipe, Terminal
from perdure.cli.running import FAILED, WAITING
from perdure.cli.text import call_text, note
from perdure.storage.records import Task
from perdure.tools.workspace import Workspace

T = TypeVar("T")

_HELP = """\
/new       start afresh: the model forgets what was said, and the store keeps it
/compact   have the model summarise what was said, to make room
/continue  go on after a run that gave no answer
/exit      leave, as Ctrl-D does. Ctrl-C aborts a run"""
# How far back the up arrow reaches.
_RECALLED_ENTRIES = 1000
_INTERRUPTED = 128 + signal.SIGINT
# After one of these, a prompt may be asking the wrong thing.
_OUTDATING = (events.RunStarted, events.ApprovalRequested, events.ApprovalEnded, events.SnapshotTaken)


class _Outdated(Exception):
    pass


async def converse(harness: Harness, chat: Conversation, workspace: Workspace | None) -> int:
    """Resume the harness and chat until the person leaves. Returns the exit code."""
    messages = await last_messages(harness._core.storage, await chat._stored(), _RECALLED_ENTRIES)
    history = [message.text for message in messages if message.role == "user"]
    lines = Terminal(history) if sys.stdin.isatty() and sys.stderr.isatty() else Pipe()
    if isinstance(lines, Terminal):
        recall(messages)
    async with chat.events() as stream:
        session = _Chat(harness, chat, stream, lines, workspace)
        system.on_signal(signal.SIGINT, session.interrupted.set)
        try:
            with system.without_echo() if isinstance(lines, Terminal) else contextlib.nullcontext():
                return await session.run()
        finally:
            system.reset_signal(signal.SIGINT, signal.SIG_DFL)
            await session.close()


class _Chat:
    def __init__(
        self, harness: Harness, chat: Conversation, stream: EventStream, lines: Lines, workspace: Workspace | None
    ) -> None:
        self._harness = harness
        self._chat = chat
        self._stream = stream
        self._lines = lines
        self._workspace = workspace
        self._display = Display(isinstance(lines, Terminal))
        self._approvals = {approval.task_id: approval for approval in stream.snapshot.approvals}
        self._event: asyncio.Future[Event] = asyncio.ensure_future(anext(stream))
        self._unanswered = False
        self.interrupted = asyncio.Event()

    async def close(self) -> None:
        self._display.end_line()
        self._event.cancel()
        await asyncio.gather(self._event, return_exceptions=True)

    async def run(self) -> int:
        """A script learns from the exit code whether every input was answered. A person has seen that."""
        piped = isinstance(self._lines, Pipe)
        self._announce_unfinished()
        await self._harness.resume()
        while True:
            try:
                await self._follow_runs()
                if approval := next(iter(self._approvals.values()), None):
                    await chat_approvals.settle(self._harness, approval, self._decision, self._workspace)
                else:
                    await self._take(await self._prompt(self._lines.message()))
            except _Outdated:
                continue
            except EOFError:
                return WAITING if self._approvals else FAILED if piped and self._unanswered else 0
            except Interrupted:
                aborted = self._first_in_line()
                await self._abort()
                if piped:
                    # What is queued behind it is left for the next start.
                    with contextlib.suppress(Interrupted):
                        await self._follow(self._harness._core.ended(aborted.id) if aborted else asyncio.sleep(0))
                    return _INTERRUPTED

    def _first_in_line(self) -> Task | None:
        return self._harness._core.tree.first_in_lane(self._chat.id)

    def _announce_unfinished(self) -> None:
        if not self._first_in_line():
            return
        note("Picking up the unfinished run.", "yellow")
        for slot in self._stream.snapshot.tools:
            if slot.status == "running":
                note(f"It was cut off in {call_text(slot.name, slot.arguments, 100)}", "yellow")
        if not self._stream.snapshot.tools:
            self._display.waiting(WAITING_FOR_MODEL)

    async def _abort(self) -> None:
        self.interrupted.clear()
        self._display.end_line()
        # Not what is queued behind it, such as a reminder, which the person has yet to see.
        if task := self._first_in_line():
            await self._harness.abort(task.id)
        elif self._approvals:
            await self._harness.abort(next(iter(self._approvals)))
        elif isinstance(self._lines, Terminal):
            note("Nothing is running. Press Ctrl-D to leave.", "dim")

    async def _take(self, line: str) -> None:
        try:
            match line.strip():
                case "":
                    pass
                case "/exit" | "/quit":
                    raise EOFError
                case "/new":
                    await self._follow(self._chat.reset())
                    note("Started afresh.", "dim")
                case "/compact":
                    changed = await self._follow(self._chat.compact())
                    note("Summarised." if changed else "There is nothing to summarise.", "dim")
                case "/continue":
                    await self._chat.submit(None)
                case word if re.fullmatch(r"/[a-z?]*", word):
                    note(_HELP)
                case _:
                    self._display.typed.add((await self._chat.submit(line)).id)
        except (InvalidValue, LimitExceeded, TaskFailed) as error:
            self._unanswered = True
            self._display.line(f"Error: {error}", "red")

    async def _follow_runs(self) -> None:
        """Until the conversation is idle, or only a person can move it on."""
        while task := self._first_in_line():
            if task.kind != RUN_KIND:
                await self._follow(self._harness._core.ended(task.id))
                continue
            result = await self._follow((await self._harness.submission(task.id)).wait())
            if result.reason == "stalled":
                self._unanswered = True
                self._display.line(f"{result.error} Come back with the right --app, or abort with Ctrl-C.", "red")
            if result.status == "waiting":
                break
        await self._follow(asyncio.sleep(0))
        self._display.end_line()

    async def _follow(self, work: Awaitable[T]) -> T:
        """Show events until `work` is done and none is left to show."""
        async with _running(work) as working:
            while await self._wait(working) or self._event.done():
                self._take_event()
            return working.result()

    async def _decision(self, prompt: str) -> str:
        return await self._prompt(self._lines.decision(prompt))

    async def _prompt(self, asking: Awaitable[str]) -> str:
        """Gives way to a reminder that fires, or to a decision that is made elsewhere."""
        async with _running(asking) as answer:
            while await self._wait(answer):
                if isinstance(self._event.result(), _OUTDATING):
                    raise _Outdated
                # Background work stays off the line that is being typed.
                self._event = asyncio.ensure_future(anext(self._stream))
            return answer.result()

    async def _wait(self, work: asyncio.Future[Any]) -> bool:
        """Whether an event came before the work was done."""
        async with _running(self.interrupted.wait()) as interrupt:
            await asyncio.wait([work, self._event, interrupt], return_when=asyncio.FIRST_COMPLETED)
        if self.interrupted.is_set():
            raise Interrupted
        if self._event.done() and isinstance(self._event.exception(), StopAsyncIteration):
            raise HarnessClosed("The harness has closed. Start the chat again to go on.")
        return not work.done()

    def _take_event(self) -> None:
        event = self._event.result()
        self._event = asyncio.ensure_future(anext(self._stream))
        self._display.show(event)
        match event:
            case events.ApprovalRequested(approval=approval):
                self._approvals[approval.task_id] = approval
            case events.ApprovalEnded():
                self._approvals.pop(event.task_id, None)
            case events.SnapshotTaken():
                self._approvals = {approval.task_id: approval for approval in event.snapshot.approvals}
            case events.RunEnded(reason=reason) if reason:
                self._unanswered = True


@contextlib.asynccontextmanager
async def _running(work: Awaitable[T]) -> AsyncIterator[asyncio.Future[T]]:
    future = asyncio.ensure_future(work)
    try:
        yield future
    finally:
        future.cancel()
        await asyncio.gather(future, return_exceptions=True)
