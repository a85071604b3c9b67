"""Putting a waiting call to the person. Nothing of what they approve is left out of what they see."""

import difflib
from collections.abc import Awaitable, Callable
from typing import Any

from perdure import Approval, DidNotHappen, Happened, Harness, PerdureError
from perdure.cli.text import call_text, note
from perdure.tools import text_files
from perdure.tools.questions import ask_user
from perdure.tools.workspace import FileRefused, Workspace

Ask = Callable[[str], Awaitable[str]]

_YES, _NO = ("y", "yes"), ("n", "no")
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


async def settle(harness: Harness, approval: Approval, ask: Ask, workspace: Workspace | None) -> None:
    """`workspace` is that of the built-in tools. An application's own `edit` may mean anything."""
    if approval.tool == ask_user.name and "question" in approval.arguments:
        await _answer(harness, approval, ask)
    elif approval.reason == "interrupted":
        await _resolve(harness, approval, ask)
    else:
        _show(approval, workspace)
        if approval.reason == "repeat":
            note("This repeats a call that was cut off, and may already have had its effect.", "yellow")
        said = await _something(ask, "Allow? [y]es, [n]o, or say what to do instead: ")
        if said.lower() in _YES:
            await harness.approve(approval.task_id)
        else:
            await harness.deny(approval.task_id, None if said.lower() in _NO else said)


async def _something(ask: Ask, prompt: str) -> str:
    while not (said := (await ask(prompt)).strip()):
        pass
    return said


async def _answer(harness: Harness, approval: Approval, ask: Ask) -> None:
    choices = {str(number): choice for number, choice in enumerate(approval.arguments.get("choices") or (), 1)}
    note(str(approval.arguments["question"]), "yellow")
    for number, choice in choices.items():
        note(f"  {number}. {choice}")
    said = await _something(ask, "Your answer: ")
    await harness.answer(approval.task_id, said if said in choices.values() else choices.get(said, said))


async def _resolve(harness: Harness, approval: Approval, ask: Ask) -> None:
    note(f"A crash cut off {call_text(approval.tool, approval.arguments)}.", "yellow")
    verdicts: dict[str, Happened | DidNotHappen | None] = {
        **dict.fromkeys(_YES, Happened()),
        **dict.fromkeys(_NO, DidNotHappen()),
        **dict.fromkeys(("u", "unknown")),
    }
    while (
        said := (await ask("Did it happen? [y]es, [n]o (so run it), or [u]nknown: ")).strip().lower()
    ) not in verdicts:
        pass
    await harness.resolve(approval.task_id, verdicts[said])


def _show(approval: Approval, workspace: Workspace | None) -> None:
    if workspace is not None and approval.tool == "shell":
        limit = f", for up to {approval.arguments['timeout']:g} seconds" if "timeout" in approval.arguments else ""
        note(f"Run in {workspace.root}{limit}:", "yellow")
        for line in approval.arguments["command"].split("\n"):
            note(f"  $ {line}")
        return
    if workspace is not None and approval.tool in ("write", "edit"):
        try:
            _show_change(workspace, approval.arguments)
            return
        except (PerdureError, OSError) as error:
            note(f"There is no diff to show: {error}", "dim")
    note(f"Call {call_text(approval.tool, approval.arguments)}", "yellow")


def _show_change(workspace: Workspace, arguments: dict[str, Any]) -> None:
    file, encoding = workspace.locate(arguments["path"]), arguments.get("encoding", "")
    if (exists := file.exists()) or "old" in arguments:
        file = workspace.file(arguments["path"])
        if file.stat().st_size > text_files.LARGEST_EDITED_BYTES:
            raise FileRefused(f"{file.name} is too large.")
    if "old" in arguments:
        everywhere = arguments.get("replace_all", False)
        change = text_files.edited(file, encoding, arguments["old"], arguments["new"], everywhere)
    else:
        change = text_files.rewritten(file, encoding, arguments["content"])
    note(f"{'Change' if exists else 'Create'} {file}{f', as {encoding}' if encoding else ''}:", "yellow")
    diff = list(difflib.unified_diff(_lines(change.before), _lines(change.after), lineterm=""))[2:]
    for line in diff or ["(No line changes.)"]:
        note(f"  {line}", _DIFF_STYLES.get(line[0]))


def _lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
