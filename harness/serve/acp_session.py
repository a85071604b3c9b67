"""One conversation as an editor's session: what it is shown, and what it is asked."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

import acp
from acp import schema
from pydantic import ValidationError

from perdure.agent import events
from perdure.agent.host.conversation import Conversation
from perdure.agent.values.messages import Part
from perdure.agent.values.outcomes import Approval, RunResult
from perdure.agent.values.results import DidNotHappen, Happened
from perdure.core.clock import resolve
from perdure.core.errors import InvalidValue
from perdure.harness import Harness
from perdure.serve.acp_updates import Updates, title_of
from perdure.serve.following import follow
from perdure.serve.narration import Narrator

log = logging.getLogger("perdure")

Choices = dict[str, tuple[schema.PermissionOption, Callable[[], Awaitable[bool]]]]


class AcpSession:
    """An editor's session. It follows its conversation between prompts too, since a cut-off run goes on alone."""

    def __init__(self, harness: Harness, chat: Conversation, editor: acp.Client) -> None:
        self._harness = harness
        self._editor = editor
        self.chat = chat
        self._narrator = Narrator()
        self._updates = Updates(self._narrator)
        self._questions: dict[str, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()
        self._submitting = asyncio.Lock()
        self._expects_cancel = False
        self._start_following(ask=False)

    def _start_following(self, *, ask: bool) -> None:
        self._enough: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._follower = asyncio.create_task(self._follow(self._enough, ask=ask))

    async def catch_up(self) -> None:
        """Return once the editor has been sent all that has happened so far."""
        async with self._turn:
            resolve(self._enough)
            await self._follower
            self._start_following(ask=True)

    async def replay(self) -> None:
        """Send the whole history again, to an editor that has dropped its own copy."""
        async with self._turn:
            await self.close()
            self._narrator = Narrator()
            self._updates = Updates(self._narrator)
            self._start_following(ask=False)
        await self.catch_up()

    async def cancel(self) -> None:
        """Abort, unless this cancel has done so already through a question. The next run may have begun since."""
        is_done, self._expects_cancel = self._expects_cancel, False
        if not is_done:
            await self._abort()

    async def _abort(self) -> None:
        """Abort the run and the editor's own prompts, but no other queued input, such as a reminder."""
        core = self._harness._core
        async with self._submitting:
            lane = list(core.tree.lane(self.chat.id))
            await core.abort_all([*lane[:1], *(task for task in lane[1:] if task.id in self._updates.prompted)])

    async def prompt(self, content: list[Part]) -> RunResult:
        self._expects_cancel = False
        async with self._submitting:
            submission = await self.chat.submit(content)
            self._updates.prompted.add(submission.id)
        result = await submission.wait()
        if result.status == "waiting" and result.reason != "stalled":
            result = await submission.wait(through_approvals=True)
        # Shielded, so that an editor which gives up on this request is still shown what comes later.
        await asyncio.shield(self.catch_up())
        return result

    async def close(self) -> None:
        tasks = [self._follower, *self._questions.values()]
        self._questions.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _follow(self, until: asyncio.Future[None], *, ask: bool) -> None:
        async with aclosing(follow(self._narrator, self.chat.id, self.chat.events, until)) as pieces:
            async for piece in pieces:
                # An input can be stored before its submitter learns its id, and must not be echoed.
                async with self._submitting:
                    updates = list(self._updates.of(piece))
                for update in updates:
                    await self._editor.session_update(session_id=self.chat.id, update=update)
                match piece:
                    case events.SnapshotTaken(snapshot=snapshot) if ask:
                        for task_id in self._questions.keys() - {waiting.task_id for waiting in snapshot.approvals}:
                            self._questions.pop(task_id).cancel()
                        for approval in snapshot.approvals:
                            self._put(approval)
                    case events.ApprovalRequested() if ask:
                        self._put(piece.approval)
                    case events.ToolStarted() | events.ToolEnded() if piece.task_id in self._questions:
                        # Someone else has decided, or the run was aborted.
                        self._questions.pop(piece.task_id or "").cancel()

    def _put(self, approval: Approval) -> None:
        if approval.task_id not in self._questions:
            self._questions[approval.task_id] = asyncio.create_task(self._ask(approval))

    async def _ask(self, approval: Approval) -> None:
        choices = self._choices(approval)
        own = approval.conversation_id == self.chat.id
        call = schema.ToolCallUpdate(
            tool_call_id=self._narrator.call_id(approval.call_id) if own else approval.task_id,
            title=_WHY.get(approval.reason, "") + title_of(approval.tool, approval.arguments),
            raw_input=approval.arguments,
        )
        options = [option for option, _ in choices.values()]
        try:
            try:
                answer = await self._editor.request_permission(session_id=self.chat.id, tool_call=call, options=options)
                outcome = answer.outcome
                decide = choices[outcome.option_id][1] if isinstance(outcome, schema.AllowedOutcome) else None
            except (acp.RequestError, ValidationError, KeyError) as error:
                # Left waiting, the call would hold up this prompt and every later one.
                log.warning("The editor gave no decision on %s, so it is not run: %r", approval.task_id, error)
                held = approval.reason == "interrupted"
                decide = choices["deny"][1] if held else partial(self._harness.deny, approval.task_id, _NOT_ASKED)
            self._questions.pop(approval.task_id, None)
            if decide:
                await decide()
            elif any(waiting.task_id == approval.task_id for waiting in await self._harness.approvals()):
                self._expects_cancel = True
                await self._abort()
        except Exception:
            log.warning("Call %s goes on waiting. `perdure approvals` shows it.", approval.task_id, exc_info=True)

    async def _approve_always(self, task_id: str) -> bool:
        try:
            return await self._harness.approve(task_id, remember="conversation")
        except InvalidValue as error:
            log.warning("Call %s is approved, but only this once. %s", task_id, error)
            return await self._harness.approve(task_id)

    def _choices(self, approval: Approval) -> Choices:
        harness, id = self._harness, approval.task_id
        allowing: dict[str, tuple[str, Callable[[], Awaitable[bool]]]]
        suggested = approval.arguments.get("choices") if approval.tool == "ask_user" else None
        refusal, refuse = "Deny", partial(harness.deny, id, None)
        if approval.reason == "interrupted":
            allowing = {
                "rerun": ("It didn't happen: run it", partial(harness.resolve, id, DidNotHappen())),
                "happened": ("It happened", partial(harness.resolve, id, Happened())),
            }
            refusal, refuse = "I can't tell", partial(harness.resolve, id, None)
        elif isinstance(suggested, list) and suggested:
            allowing = {
                f"answer-{n}": (str(text), partial(harness.answer, id, text)) for n, text in enumerate(suggested)
            }
        else:
            allowing = {"approve": ("Approve", partial(harness.approve, id))}
        choices: Choices = {
            key: (schema.PermissionOption(option_id=key, name=name, kind="allow_once"), decide)
            for key, (name, decide) in allowing.items()
        }
        # No remembered approval covers a repeat of an unknown effect, and a question is there to be answered.
        if approval.reason == "approval" and approval.tool != "ask_user":
            name = f"Always approve {approval.tool} in this session"
            option = schema.PermissionOption(option_id="always", name=name, kind="allow_always")
            choices["always"] = option, partial(self._approve_always, id)
        choices["deny"] = schema.PermissionOption(option_id="deny", name=refusal, kind="reject_once"), refuse
        return choices


_NOT_ASKED = "The editor failed to ask the user, who has neither approved nor denied this."
_WHY = {"interrupted": "Cut off by a crash: ", "repeat": "May already have happened: "}
