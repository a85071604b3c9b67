"""The Agent Client Protocol, by which editors drive an assistant. A session is a conversation."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO, cast

import acp
from acp import RequestError, schema
from acp.core import DEFAULT_STDIO_BUFFER_LIMIT_BYTES

from perdure.agent.host.conversation import Conversation
from perdure.agent.records.calls import is_readable, state_of
from perdure.agent.values.settings import FOLDER_PREFIX, folder_of, settings_of
from perdure.control import plans
from perdure.control.client import connect
from perdure.core.errors import InvalidValue, NotFound
from perdure.harness import Harness
from perdure.serve.acp_session import AcpSession
from perdure.serve.acp_updates import content_of
from perdure.storage.errors import PerdureError, UnreadableRecord
from perdure.tools.mcp_server import MCPServer

log = logging.getLogger("perdure")

_STOP_REASONS: dict[str | None, schema.StopReason] = {
    None: "end_turn",
    "aborted": "cancelled",
    "withdrawn": "cancelled",
    "max_turns": "max_turn_requests",
    "loop": "max_turn_requests",
    "budget": "max_tokens",
    "cut_off": "max_tokens",
    "refused": "refusal",
}


@contextmanager
def _as_request_errors() -> Iterator[None]:
    try:
        yield
    except PerdureError as error:
        code = -32002 if isinstance(error, NotFound) else -32602 if isinstance(error, InvalidValue) else -32603
        raise RequestError(code, str(error)) from None


def _source_of(server: Any, cwd: str) -> MCPServer:
    """An editor's MCP server as ours. The editor leaves it to the agent to ask, so every call asks."""
    if isinstance(server, schema.McpServerStdio):
        env = {variable.name: variable.value for variable in server.env}
        return MCPServer(server.name, command=server.command, args=server.args, env=env, cwd=cwd, approval=True)
    if isinstance(server, schema.HttpMcpServer):
        headers = {header.name: header.value for header in server.headers}
        return MCPServer(server.name, url=server.url, headers=headers, approval=True)
    raise InvalidValue("Only stdio and streamable HTTP servers are supported.")


class EditorAgent:
    def __init__(self, harness: Harness, root: Path | None = None) -> None:
        self._harness = harness
        self._root = root and root.expanduser().resolve()
        self._sessions: dict[str, AcpSession] = {}

    async def resume(self) -> None:
        """Start running. A call whose tool is missing waits for its session, whose servers may bring that tool."""
        core = self._harness._core
        for task in list(core.tree.tasks.values()):
            if task.conversation and is_readable(task) and state_of(task).name:
                with suppress(UnreadableRecord, NotFound):
                    is_subagents = (await core.conversation(task.conversation)).owner is not None
                    if not is_subagents and await plans.tool_of(self._harness._runtime, task) is None:
                        core.scheduler.postponed.add(task.id)
        await self._harness.resume()

    def _resume_calls(self, chat: Conversation) -> None:
        core = self._harness._core
        for task in list(core.tree.tasks.values()):
            if task.conversation == chat.id and task.id in core.scheduler.postponed:
                core.scheduler.postponed.remove(task.id)
                core.scheduler.consider(task.id)

    def on_connect(self, conn: acp.Client) -> None:
        self._editor = conn

    async def initialize(self, **request: Any) -> schema.InitializeResponse:
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="perdure", title="Perdure", version=version("perdure")),
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                mcp_capabilities=schema.McpCapabilities(http=True),
                prompt_capabilities=schema.PromptCapabilities(image=True, audio=True, embedded_context=True),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[Any] | None = None, **request: Any
    ) -> schema.NewSessionResponse:
        with _as_request_errors():
            folder = self._folder(cwd)
            chat = await self._harness.conversation()
            await self._open(chat, folder, mcp_servers or ())
        return schema.NewSessionResponse(session_id=chat.id)

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: Sequence[Any] | None = None, **request: Any
    ) -> schema.LoadSessionResponse:
        with _as_request_errors():
            await self._open(await self._existing(session_id), self._folder(cwd), mcp_servers or ())
        return schema.LoadSessionResponse()

    async def _existing(self, id: str) -> Conversation:
        await connect(self._harness).entries(id, limit=0)
        return await self._harness.conversation(id)

    def _folder(self, cwd: str) -> str:
        if not Path(cwd).is_absolute() or not os.path.isdir(cwd):
            raise InvalidValue(f"cwd must be the absolute path of a folder, and {cwd!r} is not.")
        folder = Path(cwd).resolve()
        if self._root and not folder.is_relative_to(self._root):
            raise InvalidValue(
                f"cwd {cwd!r} is outside {self._root}. Start `perdure acp` with another --root, or none."
            )
        return str(folder)

    async def _work_in(self, chat: Conversation, folder: str) -> None:
        """The folder is stored as the conversation's sandbox, so whichever process resumes a run works there too."""
        core = self._harness._core
        sandbox = settings_of(await core.conversation(chat.id)).sandbox
        earlier = folder_of(sandbox)
        provided = any(agent.sandbox for agent in self._harness._runtime.catalog.app.agents.values())
        if earlier == folder or (not earlier and (sandbox or provided)):
            return
        if earlier and core.tree.lane_length(chat.id):
            raise InvalidValue(f"Session {chat.id!r} has unfinished work in {earlier}. Load it with that cwd.")
        await chat.configure(sandbox=FOLDER_PREFIX + folder)

    async def _open(self, chat: Conversation, cwd: str, mcp_servers: Sequence[Any]) -> None:
        await self._work_in(chat, cwd)
        for server in mcp_servers:
            try:
                await chat.add_tools(_source_of(server, cwd))
            except PerdureError as error:
                log.warning("The session goes on without the tools of %r. %s", server.name, error)
        self._resume_calls(chat)
        if (earlier := self._sessions.get(chat.id)) is None:
            self._sessions[chat.id] = session = AcpSession(self._harness, chat, self._editor)
            await session.catch_up()
        else:
            await earlier.replay()

    async def prompt(self, session_id: str, prompt: Sequence[Any], **request: Any) -> schema.PromptResponse:
        with _as_request_errors():
            if session_id not in self._sessions:
                raise NotFound(f"The session {session_id!r} is not open. Send session/new or session/load first.")
            result = await self._sessions[session_id].prompt(content_of(prompt))
        if result.reason not in _STOP_REASONS:
            raise RequestError(-32603, result.error or f"The run ended: {result.reason}.", {"reason": result.reason})
        return schema.PromptResponse(stop_reason=_STOP_REASONS[result.reason])

    async def cancel(self, session_id: str, **request: Any) -> None:
        if session := self._sessions.get(session_id):
            await session.cancel()

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()


async def serve_editor(harness: Harness, output: TextIO, root: Path | None = None) -> None:
    """Resume a harness, and read standard input until the editor closes it. Unfinished runs are not aborted.

    With a `root`, sessions can be opened only in that folder and below it.
    """
    with redirect_stdout(output):
        reader, writer = await acp.stdio_streams(limit=DEFAULT_STDIO_BUFFER_LIMIT_BYTES)
    if sys.platform == "win32":
        # There the SDK writes to whatever `sys.stdout` is at the time, which is the application's again.
        writer.transport.write = lambda data: (output.buffer.write(data), output.buffer.flush())
    agent = EditorAgent(harness, root)
    await agent.resume()
    try:
        # The SDK answers "method not found" for the optional methods of its protocol class.
        await acp.run_agent(cast(acp.Agent, agent), writer, reader)
    finally:
        await agent.close()
