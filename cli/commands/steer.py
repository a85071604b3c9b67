"""The verbs that move work on. They load no application code: with no writer, the next one acts on what they store."""

from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from perdure.agent.values.results import DidNotHappen, Happened
from perdure.cli import options, views
from perdure.cli.apps import json_or_text
from perdure.cli.options import command, control
from perdure.cli.running import FAILED, USAGE, execute, fail
from perdure.cli.text import call_text, count, note, say, say_json
from perdure.control.client import Control
from perdure.storage.stores import is_url
from perdure.storage.upkeep import FROM_BACKUP

Task = Annotated[str, typer.Argument(metavar="TASK", help="The task's id, such as t12.")]

_SIGNAL_REFUSALS = {
    "duplicate": "Task {task} already has a signal under that key, and the first one counts.",
    "invalid": "That value doesn't fit what task {task} waits for. It goes on waiting.",
    "closed": "Task {task} has ended, or has stopped waiting for that signal.",
    "not_found": "There is no task {task}. `perdure tasks` shows those that there are.",
}


class WhenBusy(StrEnum):
    follow_up = "follow_up"
    steer = "steer"
    supersede = "supersede"
    reject = "reject"


class Remember(StrEnum):
    conversation = "conversation"
    store = "store"


def register(app: typer.Typer) -> None:
    for verb in (send, approvals, approve, deny, answer, revoke, signal, abort, retry, resolve, release):
        app.command(verb.__name__)(verb)


def _done(store: str | None, as_json: bool, sentence: str, *, held: bool = False, **fields: Any) -> None:
    if as_json:
        say_json(fields)
        return
    say(sentence)
    writer = execute(control(store).writer())
    if held:
        note(f"This store's work is held, so nothing comes of that until: {command(store, 'release')}", "yellow")
    elif writer is None or writer.state == "paused":
        lead = "If no worker takes it up, start" if is_url(store or "") else "Nothing is running on the store. Start"
        note(f"{lead} your application, or run: {command(store, 'resume')}", "dim")


def send(
    conversation: Annotated[str, typer.Argument(metavar="CONVERSATION", help="Its id. A new id starts a new one.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The input. - reads it from standard input.")],
    when_busy: Annotated[
        WhenBusy,
        typer.Option(
            "--when-busy",
            metavar="|".join(WhenBusy),
            help="Go after the run in progress, join it, join it and refuse its waiting calls, or be refused.",
        ),
    ] = WhenBusy.follow_up,
    request_id: options.RequestId = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Store an input, without waiting for its answer."""
    sending = control(store).send(conversation, options.message(text), request_id=request_id, when_busy=when_busy.value)
    id = execute(sending)
    _done(store, as_json, f"Stored as submission {id}.", submission_id=id, conversation_id=conversation)


def approvals(
    store: options.Store = None,
    as_json: options.Json = False,
    remembered: Annotated[bool, typer.Option("--remembered", help="List the remembered approvals instead.")] = False,
) -> None:
    """List the calls that wait for a person."""
    if remembered:
        (say_json if as_json else views.show_remembered)(execute(control(store).remembered()))
        return
    waiting = execute(control(store).approvals())
    if as_json:
        say_json(waiting)
        return
    for approval in waiting:
        views.show_approval(approval, store)
    if not waiting:
        say("No call is waiting for a person.")


def _decide(
    store: str | None,
    as_json: bool,
    task: str,
    done: str,
    decide: Callable[[Control], Awaitable[bool]],
    edited: dict[str, Any] | None = None,
) -> None:
    async def main() -> str:
        operator = control(store)
        waiting = {approval.task_id: approval for approval in await operator.approvals()}.get(task)
        if not await decide(operator):
            if as_json:
                say_json({"task_id": task, "decided": False})
            if waiting is not None and views.has_expired(waiting):
                fail(f"The approval of {task} has expired, so the call won't run. Nothing was changed.")
            if waiting is not None and (waiting.reason == "interrupted") != (done == "Resolved"):
                words = views.decisions(task, waiting.tool, held=waiting.reason == "interrupted")[0]
                fail(f"Task {task} waits for another kind of decision, such as `{command(store, *words)}`.")
            fail(f"Task {task} isn't waiting for a decision, or another came first. Nothing was changed.")
        if waiting is None:
            return f"{done} {task}."
        return f"{done} {task}: {call_text(waiting.tool, waiting.arguments if edited is None else edited, 200)}"

    sentence = execute(main())
    record = execute(control(store).task(task))
    _done(
        store, as_json, sentence, held=record is not None and record.reason == FROM_BACKUP, task_id=task, decided=True
    )


def approve(
    task: Task,
    store: options.Store = None,
    as_json: options.Json = False,
    arguments: Annotated[
        str | None, typer.Option("--arguments", metavar="JSON", help="Run it with these in place of its own.")
    ] = None,
    remember: Annotated[
        Remember | None,
        typer.Option("--remember", metavar="|".join(Remember), help="Approve later calls of this tool there too."),
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="With --remember: only those with these arguments.")] = False,
) -> None:
    """Let a call run. The first decision on it wins.

    If no application is running, the next one checks --arguments, and the call goes on waiting if they are invalid.
    """
    edited = None if arguments is None else json_or_text(arguments)
    if arguments is not None and not isinstance(edited, dict):
        fail("""--arguments takes a JSON object with all of them, such as '{"to": "ops"}'.""", USAGE)
    if exact and remember is None:
        fail("--exact narrows what is remembered, so it needs --remember.", USAGE)
    where = None if remember is None else remember.value
    given: dict[str, Any] = {"arguments": edited, "remember": where, "exact": exact}
    _decide(store, as_json, task, "Approved", lambda operator: operator.approve(task, **given), edited)


def revoke(
    id: Annotated[str, typer.Argument(metavar="ID", help="As `approvals --remembered` shows it.")],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Forget a remembered approval, so that its calls wait for a person again."""
    revoked = execute(control(store).revoke(id))
    if as_json:
        say_json({"id": id, "revoked": revoked})
    if not revoked:
        fail(f"No such approval is remembered. `{command(store, 'approvals', '--remembered')}` lists those that are.")
    if not as_json:
        say(f"Revoked {id}.")


def deny(
    task: Task,
    reason: Annotated[str | None, typer.Option("--reason", metavar="TEXT", help="What the model is told.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Refuse a call."""
    _decide(store, as_json, task, "Denied", lambda operator: operator.deny(task, reason))


def answer(
    task: Task,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The call's result.")],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question, or give a waiting call its result without running it."""
    _decide(store, as_json, task, "Answered", lambda operator: operator.answer(task, text))


def retry(task: Task, store: options.Store = None, as_json: options.Json = False) -> None:
    """Make a new call for a notice that gave up. It keeps its idempotency key, and joins the queue."""
    id = execute(control(store).retry(task))
    _done(store, as_json, f"Notice {task} is owed again, as {id}.", task_id=id)


def resolve(
    task: Task,
    happened: Annotated[bool, typer.Option("--happened", help="It had its effect.")] = False,
    did_not_happen: Annotated[bool, typer.Option("--did-not-happen", help="It had no effect, so run it.")] = False,
    unknown: Annotated[bool, typer.Option("--unknown", help="Tell the model that its effect is unknown.")] = False,
    result: Annotated[
        str | None, typer.Option("--result", metavar="VALUE", help="With --happened: its result, as JSON or text.")
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Say what became of a call that is held after a crash."""
    if happened + did_not_happen + unknown != 1 or (result is not None and not happened):
        fail("Give one of --happened (with --result, if it has one), --did-not-happen and --unknown.", USAGE)
    value = None if result is None else json_or_text(result)
    verdict = Happened(value) if happened else DidNotHappen() if did_not_happen else None
    _decide(store, as_json, task, "Resolved", lambda operator: operator.resolve(task, verdict))


def signal(
    task: Task,
    key: Annotated[str, typer.Argument(metavar="KEY", help="The key that the task waits on.")],
    value: Annotated[str, typer.Argument(metavar="[VALUE]", help="JSON, or else text.")] = "null",
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Give a task the value that it waits for."""
    outcome = execute(control(store).signal(task, key, json_or_text(value)))
    if outcome == "delivered":
        _done(store, as_json, f"Delivered to {task}.", task_id=task, answer=outcome)
        return
    if as_json:
        say_json({"task_id": task, "answer": outcome})
    fail(_SIGNAL_REFUSALS[outcome].format(task=task), FAILED)


def abort(
    conversation: Annotated[str | None, typer.Argument(metavar="[CONVERSATION]", help="The conversation's id.")] = None,
    task: Annotated[
        str | None, typer.Option("--task", metavar="TASK", help="Abort one task instead, such as a schedule.")
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Abort a conversation's run, and withdraw its queued inputs."""
    if (conversation is None) == (task is None):
        fail("Give a CONVERSATION to abort, or --task TASK.", USAGE)
    if execute(control(store).abort(conversation, task=task)):
        _done(store, as_json, "The abort is stored: the work will start nothing new, and will end.", aborted=True)
    elif as_json:
        say_json({"aborted": False})
    else:
        say("There was nothing left to abort.")


def release(store: options.Store = None, as_json: options.Json = False) -> None:
    """Let the held work of a restored backup, or of a store that lost commits, go on.

    That work may have been done already. Look at `status` first, and abort what must not happen twice.
    """
    released = execute(control(store).release())
    if released or as_json:
        _done(store, as_json, f"Released {count(released, 'task')}.", released=released)
    else:
        say("No work is held.")
