"""Notices: the calls of the application's `deliver` tool, by which people learn of answers and of calls that wait.

A notice is a tool call that no task owns, created in the commit that stores what it tells of. Those of one conversation
share a lane, so they go out in order. Everything else about it is as for any call.
"""

import secrets

from msgspec import Raw
from msgspec.structs import replace

from perdure.agent.records import approvals
from perdure.agent.records.calls import TOOL_KIND, CallState, NoticeInput, input_of, is_notice, receipt_of, state_of
from perdure.agent.records.runs import RunEnd, run_input
from perdure.agent.records.tallies import read_result
from perdure.agent.services.catalog import Catalog, Scope
from perdure.agent.values.outcomes import Notice
from perdure.agent.values.settings import settings_of
from perdure.core.commit import Commit
from perdure.core.core import Core
from perdure.core.errors import InvalidValue, NotFound
from perdure.core.job import signal_step
from perdure.storage.base import Storage
from perdure.storage.records import Task, Tie, encode_record, task_number
from perdure.storage.upkeep import FROM_BACKUP

# The scope of documents named for the notices that gave up, which couldn't otherwise be found without a scan.
_GIVEN_UP = "undelivered"


def post_answer(commit: Commit, catalog: Catalog, run: Task, end: RunEnd) -> None:
    """Owe the conversation of a run its result. A subagent's goes to its caller, and a withdrawn input has none."""
    if catalog.app.deliver is None or end.joined is not None or end.reason == "withdrawn" or run.owner is not None:
        return
    # Another copy of the store may have delivered the answer of a held run, or the end of one that was being wound up.
    live = catalog.core.tree.tasks[run.id]
    if live.stall != FROM_BACKUP:
        input = NoticeInput("answer", run.id, secrets.token_hex(16), end=end, source=run_input(run).source)
        tie: Tie = "cleanup" if live.marked or live.outcome else "spawned"
        _create(commit, catalog.core, run.conversation, catalog.app.deliver.name, input, tie=tie)


def post_approval(commit: Commit, scope: Scope, call_id: str, state: CallState) -> None:
    """Owe the conversation at the top the news that a call waits for a person."""
    if (deliver := scope.catalog.app.deliver) is not None:
        input = NoticeInput("approval", call_id, secrets.token_hex(16), signal=approvals.signal_of(state))
        _create(commit, scope.core, scope.root_conversation_id, deliver.name, input)


def _create(
    commit: Commit,
    core: Core,
    conversation: str | None,
    name: str,
    input: NoticeInput,
    key: str | None = None,
    tie: Tie = "spawned",
) -> Task:
    # Nobody may be told of something that a power cut could still take back.
    commit.require_sync()
    # An answer's notice stays with the entries that it reads, which may be a subagent's, but queues at the top.
    top = settings_of(core.conversations.get(conversation or "")).root(conversation) or conversation
    return commit.create(
        core.kinds[TOOL_KIND],
        encode_record(input),
        conversation=conversation,
        tie=tie,
        key=key,
        lane=f"\0notices/{top or ''}",
        checkpoint=Raw(encode_record(CallState(name=name, key=input.key))),
    )


async def is_moot(core: Core, input: NoticeInput) -> bool:
    """Whether a notice asks for a decision that is no longer wanted."""
    if input.signal is None:
        return False
    await core.steps.read(input.about)
    call = core.tree.tasks.get(input.about)
    if call is None or call.marked or call.outcome is not None:
        return True
    state, is_decided = state_of(call), signal_step(input.signal) in core.steps.of(call.id)
    return is_decided or approvals.signal_of(state) != input.signal or approvals.has_expired(state, core.clock.now())


async def arguments_of(scope: Scope, task: Task, input: NoticeInput) -> Raw:
    """A notice's arguments, read only when its turn comes, so that a queue holds no second copy of answers."""
    core = scope.core
    result = approval = None
    if input.end is not None:
        result = await read_result(core.storage, task.conversation or "", input.about, input.end, input.source)
    elif call := core.tree.tasks.get(input.about):
        approval = approvals.described(replace(call, since=call.since or task.created_at))
    notice = Notice(kind=input.kind, conversation_id=scope.conversation_id, result=result, approval=approval)
    return Raw(encode_record({"notice": notice}))


def closed(commit: Commit, task: Task, input: NoticeInput) -> Task:
    """The last record of a notice. Only one that may be retried keeps what it was to say."""
    assert task.outcome is not None
    if task.outcome.status == "completed":
        return replace(task, input=Raw(encode_record(replace(input, end=None))))
    if task.outcome.status != "aborted":
        commit.put_document(_GIVEN_UP, task.id, b"{}")
    return task


async def given_up(storage: Storage) -> list[Task]:
    """The notices that gave up and have been neither retried nor aborted since, oldest first."""
    found = [await storage.task(id) for id in sorted(await storage.documents(_GIVEN_UP), key=task_number)]
    return [task for task in found if task is not None]


async def forgo(core: Core, task_id: str) -> bool:
    """Stop listing a notice that gave up. False if it wasn't listed."""
    await core.catch_up()
    if await core.storage.document(_GIVEN_UP, task_id) is None:
        return False
    with core.host_commit() as commit:
        commit.put_document(_GIVEN_UP, task_id, None)
    await commit.stored()
    return True


async def retry(core: Core, task_id: str) -> str:
    """The id of a new call for a notice that wasn't delivered. Asking twice gives the same one."""
    core.check_open()
    async with core.exclusive("retry", task_id):
        task = await core.task(task_id)
        if task is None:
            raise NotFound(f"There is no task {task_id!r}. `perdure status` lists the notices that gave up.")
        if not is_notice(task):
            raise InvalidValue(f"Task {task_id} is not a notice, and only those can be retried. See `perdure status`.")
        if task.outcome is None or task.status != "terminal":
            raise InvalidValue(f"Notice {task_id} has not given up: it is still owed. `perdure status` says why.")
        if task.outcome.status == "completed":
            raise InvalidValue(f"Notice {task_id} was delivered, so there is nothing to retry.")
        input, key = input_of(task), f"perdure.retry/{task.id}"
        assert isinstance(input, NoticeInput)
        again = await core.task_by_key(task.conversation, key)
        if again is None:
            if task.conversation is not None:
                await core.conversation(task.conversation)
            with core.host_commit() as commit:
                again = _create(commit, core, task.conversation, receipt_of(task).name, input, key)
                commit.put_document(_GIVEN_UP, task.id, None)
            await commit.stored()
    await core.flush(sync=True)
    return again.id
