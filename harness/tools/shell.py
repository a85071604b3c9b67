"""A tool that runs commands, each in a process group that ends with an abort, a timeout or a recovery."""

import asyncio
import codecs
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from perdure import system
from perdure.agent.definitions.agent import AnyTool
from perdure.agent.definitions.context import Context
from perdure.agent.definitions.decorators import tool
from perdure.agent.values.results import UNKNOWN_EFFECT, ToolOutput, error
from perdure.tools.workspace import Root, workspaces

_DESCRIPTION = f"Run a shell command in the working folder. It has no terminal and no input.{system.SHELL_NOTE}"
_STREAMED_CHARACTERS = 1_000_000
_TAIL_CHARACTERS = 20_000
# No pipe holds more, so one read of this size empties it.
_PIPE_BYTES = 2**20
# What a command prints is stored, and these must never be.
_HIDDEN_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
# A broken pipe is the command's own doing. Windows lists its console events too, one of them as 0.
_SIGNALS = [each for each in signal.Signals if each.name.startswith("SIG") and each.name != "SIGPIPE"]
# The statuses of a killed leader, and a shell's for a killed command.
_KILLED_BY = {status: each.name for each in _SIGNALS for status in (-each, 128 + each)}
# With no terminal to hang up, this is git's status for a wrong option, and not SIGHUP.
_KILLED_BY.pop(129, None)


def shell_tool(root: Root, *, approval: bool = True) -> AnyTool:
    """The tool `shell`, whose commands start in `root`, as `file_tools` takes it. They are not confined to it."""
    workspace_of = workspaces(root)

    @tool(description=_DESCRIPTION, approval=approval, reconcile=_stop_leftovers, lenient=True)
    async def shell(ctx: Context, command: str, timeout: Annotated[float, Meta(gt=0, le=86_400)] = 120) -> ToolOutput:
        """Run a command.

        Args:
            timeout: Seconds after which it is killed.
        """
        folder = workspace_of(ctx).root
        output = _Output(ctx.write)
        try:
            status = await _run(ctx, command, folder, output.pipe.write_end, timeout)
        except TimeoutError:
            message = f"The command was killed after {timeout:g} seconds. {UNKNOWN_EFFECT}"
            return ToolOutput(is_error=True, diagnostics=[error("timeout", message)])
        finally:
            output.close()
        if status in _KILLED_BY:
            message = f"The command ended with status {status}, as when {_KILLED_BY[status]} kills it. {UNKNOWN_EFFECT}"
            return ToolOutput(
                details={"exit_status": status}, is_error=True, diagnostics=[error("interrupted", message)]
            )
        if not status and not output.length:
            ctx.write("[The command succeeded and printed nothing.]")
        failures = [error("tool_error", f"The command exited with status {status}.")] if status else []
        return ToolOutput(details={"exit_status": status}, is_error=bool(status), diagnostics=failures)

    # A model's usual answer to a timeout is the same command with a longer one.
    shell.signature = replace(shell.signature, incidental=("timeout",))
    shell._reconciles_on_stop = True
    return shell


async def _run(ctx: Context, command: str, folder: Path, output: int, timeout: float) -> int:
    environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES}
    group = await system.Group.start(command, folder, environment, output, str(ctx.idempotency_key))
    leader = group.leader
    assert leader.stdin is not None
    try:
        # The command starts only once its group's id is stored.
        await ctx.memo("group", lambda: leader.pid, type=int)
        leader.stdin.write(b"\n")
        leader.stdin.close()
        async with asyncio.timeout(timeout):
            status = await leader.wait()
    except BaseException:
        await group.stop()
        await leader.wait()
        raise
    if status in _KILLED_BY:
        # What is left of it could have the effect after the model has checked for it.
        await group.stop()
    else:
        group.release()
    return status


async def _stop_leftovers(ctx: Context, command: str, timeout: float = 0) -> None:
    """Stop what a crash left running. What the command had done by then stays unknown."""
    group = await ctx.memo("group", lambda: 0, type=int)
    if group and await system.stop_leftovers(group, str(ctx.idempotency_key)):
        ctx.diagnostic("The command was still running after the restart, and has now been stopped.")


class _Output:
    """A pipe whose text is passed on up to a bound. Of the rest, only the end is."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tail = ""
        self.length = 0
        self.pipe = system.Pipe(self._read)

    def _read(self) -> bool:
        """Whether the pipe may give more."""
        try:
            data = self.pipe.read(_PIPE_BYTES)
        except BlockingIOError:
            return True
        self._take(self._decoder.decode(data))
        return bool(data)

    def _take(self, text: str) -> None:
        room = max(0, _STREAMED_CHARACTERS - self.length)
        self.length += len(text)
        self._write(text[:room])
        self._tail = (self._tail + text[room:])[-_TAIL_CHARACTERS:]

    def close(self) -> None:
        """Take what has been printed, without waiting for a background child that still holds the pipe."""
        self.pipe.unwatch()
        os.close(self.pipe.write_end)
        if self._read() and self._read():
            threading.Thread(target=_discard, args=(self.pipe,), name="perdure shell", daemon=True).start()
        else:
            os.close(self.pipe.read_end)
        self._take(self._decoder.decode(b"", final=True))
        dropped = self.length - _STREAMED_CHARACTERS - len(self._tail)
        self._write(f"\n[{dropped:,} characters of output were dropped.]\n" * (dropped > 0) + self._tail)


def _discard(pipe: system.Pipe) -> None:
    """Closing the pipe would kill a background child the next time it prints."""
    pipe.make_blocking()
    with open(pipe.read_end, "rb", buffering=0) as stream:
        while stream.read(_PIPE_BYTES):
            pass
