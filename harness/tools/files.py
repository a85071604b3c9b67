"""Tools that read, search and change the files under one folder."""

import asyncio
import json
import mimetypes
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from perdure.agent.definitions.agent import AnyTool
from perdure.agent.definitions.context import Context
from perdure.agent.definitions.decorators import tool
from perdure.agent.values.messages import Image
from perdure.agent.values.results import Happened, ToolOutput
from perdure.tools import text_files
from perdure.tools.workspace import FileRefused, Root, workspaces, write_atomically

Positive = Annotated[int, Meta(ge=1)]

_LISTED_ENTRIES = 1_000
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_LARGEST_IMAGE_BYTES = 3 * 2**20
_SEARCH_SECONDS = 30


def file_tools(root: Root, *, approval: bool = True) -> list[AnyTool]:
    """The tools `read`, `list`, `grep`, `write` and `edit`, on a folder. With `approval`, the last two ask first.

    `root` is the folder, or a function that gives it for a call's `Context`.
    """
    workspace_of = workspaces(root)

    def fitted(function: Callable[..., Any]) -> Callable[..., Any]:
        """On a fixed folder a tool takes no context, so that it can also be called as a plain function."""
        if callable(root):
            return function
        bound = partial(function, None)
        vars(bound).update(__name__=function.__name__, __doc__=function.__doc__)
        return bound

    @tool(replay="safe", lenient=True)
    @fitted
    def read(
        ctx: Context, path: str, offset: Positive = 1, limit: Positive = 2000, column: Positive = 1, encoding: str = ""
    ) -> str | ToolOutput:
        """Read a text file or an image.

        Args:
            path: Relative to the working folder.
            offset: The line to start from.
            limit: The most lines to read.
            column: The character of that first line to start from.
            encoding: Only for a file that isn't UTF-8.
        """
        file = workspace_of(ctx).file(path)
        media_type = mimetypes.guess_type(file.name)[0]
        if media_type not in IMAGE_TYPES:
            return text_files.page(file, encoding, offset, limit, column)
        if file.stat().st_size > _LARGEST_IMAGE_BYTES:
            raise FileRefused(f"{path} is over {_LARGEST_IMAGE_BYTES // 2**20} MB. Read a smaller copy of it.")
        return ToolOutput(Image(file.read_bytes(), media_type))

    @tool(name="list", replay="safe", lenient=True)
    @fitted
    def list_folder(ctx: Context, path: str = ".") -> str:
        """List a folder. The names of folders end with a slash."""
        folder = workspace_of(ctx).existing(path)
        if not folder.is_dir():
            raise FileRefused(f"{path} is not a folder. Use read for a file.")
        with os.scandir(folder) as entries:
            names = sorted(entry.name + "/" * os.path.isdir(entry) for entry in entries)
        if len(names) > _LISTED_ENTRIES:
            names[_LISTED_ENTRIES:] = [f"[{len(names) - _LISTED_ENTRIES:,} more entries are left out.]"]
        return "\n".join(names) or "[The folder is empty.]"

    @tool(replay="safe", timeout=_SEARCH_SECONDS, concurrency=4, lenient=True)
    @fitted
    async def grep(
        ctx: Context, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False, encoding: str = ""
    ) -> str:
        """Find the lines of text files that match a pattern. Hidden folders are skipped unless `path` names one.

        Args:
            pattern: A Python regular expression.
            path: The file or folder to search.
            glob: Which file names to search, such as *.py.
            encoding: Only for files that aren't UTF-8.
        """
        try:
            re.compile(pattern)
        except re.error as error:
            raise FileRefused(f"The pattern is not a regular expression: {error}. Escape it.") from None
        workspace = workspace_of(ctx)
        start = workspace.existing(path).relative_to(workspace.root)
        query = {"pattern": pattern, "start": str(start), "glob": glob, "ignore_case": ignore_case}
        return await _search(workspace.root, **query, encoding=text_files.codec_named(encoding))

    @fitted
    def was_written(ctx: Context, path: str, content: str, encoding: str = "") -> Happened | None:
        # Other bytes prove nothing: someone may have changed the file since.
        try:
            data = text_files.rewritten(file := workspace_of(ctx).file(path), encoding, content).data
        except FileRefused:
            return None
        same = file.stat().st_size == len(data) and file.read_bytes() == data
        return Happened(_wrote(path, data)) if same else None

    @tool(approval=approval, reconcile=was_written, lenient=True)
    @fitted
    def write(ctx: Context, path: str, content: str, encoding: str = "") -> str:
        """Create a file, or replace all that it holds, keeping its kind of line ends. Missing folders are created.

        Args:
            encoding: Only for a file that isn't UTF-8.
        """
        workspace = workspace_of(ctx)
        file = workspace.locate(path)
        with workspace.lock(file):
            data = text_files.rewritten(workspace.file(path) if file.exists() else file, encoding, content).data
            warning = write_atomically(file, data)
        return _wrote(path, data) + warning

    @tool(approval=approval, lenient=True)
    @fitted
    def edit(ctx: Context, path: str, old: str, new: str, replace_all: bool = False, encoding: str = "") -> str:
        """Replace a piece of text in a file.

        Args:
            old: The exact text to replace. It must occur once, unless replace_all is set.
            new: The text to put in its place.
            encoding: Only for a file that isn't UTF-8.
        """
        workspace = workspace_of(ctx)
        file = workspace.file(path)
        with workspace.lock(file):
            *_, data, count = text_files.edited(file, encoding, old, new, replace_all)
            warning = write_atomically(file, data)
        return f"Edited {path} in {count} {'place' if count == 1 else 'places'}.{warning}"

    return [read, list_folder, grep, write, edit]


def _wrote(path: str, data: bytes) -> str:
    return f"Wrote {len(data):,} {'byte' if len(data) == 1 else 'bytes'} to {path}."


async def _search(root: Path, **query: object) -> str:
    """In a process of its own, because a pattern that backtracks holds the GIL and can't be cancelled."""
    script = Path(__file__).with_name("search.py")
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-I", "-S", script, cwd=root, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    )
    try:
        found, problem = await process.communicate(json.dumps({**query, "seconds": _SEARCH_SECONDS + 5}).encode())
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise FileRefused(f"The search failed with status {process.returncode}. {problem.decode()[-300:]}")
    return found.decode(errors="replace")
