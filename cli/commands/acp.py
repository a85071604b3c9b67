"""`perdure acp`: the assistant as an editor's agent."""

import os
import stat
import sys
from typing import TextIO

import typer

from perdure.cli import options
from perdure.cli.apps import AppOptions, takes_app
from perdure.cli.opening import open_checked
from perdure.cli.running import USAGE, execute, fail
from perdure.core.extras import require


def register(app: typer.Typer) -> None:
    app.command("acp")(acp)


@takes_app
def acp(
    *,
    store: options.Store = None,
    chosen: AppOptions,
) -> None:
    """Talk to an editor by the Agent Client Protocol, on standard input and output."""
    require("acp")
    from perdure.serve.acp_agent import serve_editor

    output = _take_standard_streams()
    loaded = chosen.load()
    if not (_is_connected(sys.stdin) and _is_connected(output)):
        fail("An editor starts `perdure acp` and talks to it through pipes. It can't use files.", USAGE)

    async def work() -> None:
        # Forced, since a tool that seems to be missing may come with the editor's session.
        async with open_checked(options.store_name(store), loaded, chosen, force=True) as harness:
            await serve_editor(harness, output, chosen.root)

    execute(work())


def _take_standard_streams() -> TextIO:
    """For the protocol alone: what the application prints goes to standard error, and its children get no input."""
    sys.stdin, output = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return output


def _is_connected(file: TextIO) -> bool:
    mode = os.fstat(file.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or file.isatty()
