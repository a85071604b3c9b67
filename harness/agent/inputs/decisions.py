"""A person's decisions on calls: sent as signals to their tasks, remembered, or overtaken by a new message."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

from msgspec import Raw

from perdure.agent.definitions.agent import AnyTool
from perdure.agent.records import remembered
from perdure.agent.records.approvals import Decision, approval_signal, has_expired, resolution_signal
from perdure.agent.records.calls import CallState, input_of, is_readable, plain, state_of
from perdure.agent.records.runs import SUPERSEDE
from perdure.agent.services.catalog import Catalog, Scope
from perdure.agent.values.outcomes import RememberedApproval
from perdure.agent.values.settings import settings_of
from perdure.core import signals, values
from perdure.core.commit import Commit
from perdure.core.core import Core
from perdure.core.errors import CannotMigrate, InvalidValue, NotFound, describe
from perdure.core.job import signal_step
from perdure.core.tree import Tree
from perdure.storage.records import NULL, Task, encode_record

Remember = Literal["conversation", "store"]


def supplied(core: Core, result: Any) -> Decision:
    return Decision("result", result=Raw(values.encode(result, core.limits, what="The result")))


async def _awaiting(core: Core, task_id: str, held: bool = False) -> Task | None:
    """A call's task, if it is in the phase for this kind of decision."""
    core.check_open()
    task = await core.task(task_id)
    if task is None:
        raise NotFound(f"There is no task {task_id!r}. `perdure approvals` lists the calls that are waiting.")
    state = state_of(task) if is_readable(task) and task.outcome is None else CallState()
    return (
        task if state.phase == ("held" if held else "approval") and not has_expired(state, core.clock.now()) else None
    )


async def decide(
    core: Core, task_id: str, decision: Decision, *, held: bool = False, also: Callable[[Commit], None] | None = None
) -> bool:
    """Whether this decision is the one that counts: the call was waiting for it, and no other came first."""
    task = await _awaiting(core, task_id, held)
    if task is None:
        return False
    key = (resolution_signal if held else approval_signal)(state_of(task))
    return await signals.send(core, task_id, key, encode_record(decision), also) == "delivered"


async def approve(catalog: Catalog, task_id: str, arguments: Any, remember: str | None, exact: bool) -> bool:
    """Approve a call. An approval that is refused as invalid stores nothing, and the call goes on waiting."""
    core = catalog.core
    if remember not in (None, *get_args(Remember)):
        raise InvalidValue(f"remember is 'conversation' or 'store', not {remember!r}.")
    if exact and remember is None:
        raise InvalidValue("exact narrows what is remembered, so it needs remember too.")
    if arguments is not None and not isinstance(arguments, dict):
        raise InvalidValue(f"A call's arguments are a JSON object, not a {type(arguments).__name__}.")
    task = await _awaiting(core, task_id)
    if task is None:
        return False
    state, edited, also = state_of(task), NULL, None
    if arguments is not None:
        edited = Raw(values.encode(arguments, core.limits, what="The arguments"))
        await _check_edit(catalog, task, edited)
    if remember is not None:
        if state.shared:
            raise InvalidValue(
                f"Two tools are named {state.name}, and approvals are remembered by name. "
                "Approve this call without remember, or give one of them another name."
            )
        where = await _root(core, task) if remember == "conversation" else None
        which = plain(state.arguments if arguments is None else edited) if exact else None
        approval = RememberedApproval(
            id=remembered.id_of(state.name, which, where, state.agent),
            tool=state.name,
            arguments=which,
            conversation_id=where,
            agent=state.agent,
            since=core.clock.now(),
        )
        also = partial(remembered.keep, approval=approval)
    decision = Decision("run") if arguments is None else Decision("edit", arguments=edited, version=state.version)
    return await decide(core, task_id, decision, also=also)


async def _check_edit(catalog: Catalog, task: Task, edited: Raw) -> None:
    """Refuse edited arguments that don't fit. A writer without the tool leaves this to the one that runs it."""
    try:
        scope = await catalog.scope_of_call(task)
    except CannotMigrate:
        return
    tool = scope.tool_of(input_of(task), state_of(task))
    try:
        if tool is not None:
            tool.signature.decode(tool._migrated(edited, state_of(task).version, catalog.core.limits))
    except Exception as error:
        cause = error if isinstance(error, InvalidValue) else describe(error)
        raise InvalidValue(f"Call {task.id} goes on waiting, as those arguments are invalid. {cause}") from None


async def _root(core: Core, task: Task) -> str:
    root = settings_of(await core.find_conversation(task.conversation or "")).root(task.conversation)
    if root is None:
        raise InvalidValue(f"Call {task.id} is in no conversation. Remember its approval for the store instead.")
    return root


async def is_remembered(scope: Scope, tool: AnyTool, arguments: Raw) -> bool:
    catalog = scope.catalog
    await scope.core.flush(patient=True)
    return any(
        approval.agent == scope.agent_name
        or catalog.toolbox.for_code(catalog.find_agent(approval.agent), scope.conversation_id, tool.name) is tool
        for approval in await remembered.covering(
            scope.core.storage, tool.name, plain(arguments), scope.root_conversation_id
        )
    )


async def revoke(core: Core, id: str) -> bool:
    core.check_open()
    async with core.exclusive("revoke", values.check_name("A remembered approval's id", id)):
        await core.catch_up()
        if await remembered.read(core.storage, id) is None:
            return False
        with core.host_commit() as commit:
            remembered.forget(commit, id)
        await commit.stored()
    return True


def _awaiting_approval(tree: Tree, conversation_id: str) -> list[Task]:
    run = tree.first_in_lane(conversation_id)
    calls = [task for task in (tree.subtree(run) if run else ()) if is_readable(task) and task.outcome is None]
    return [task for task in calls if state_of(task).phase == "approval" and not task.marked]


async def read_decisions(core: Core, conversation_id: str) -> None:
    """Bring into memory what `supersede` must know: which calls were decided under an earlier writer."""
    for task in _awaiting_approval(core.tree, conversation_id):
        await core.steps.read(task.id)


def supersede(core: Core, commit: Commit, conversation_id: str) -> None:
    """Refuse the undecided calls for which a conversation's run waits, at any depth."""
    for task in _awaiting_approval(core.tree, conversation_id):
        supersede_call(core, commit, task)


def supersede_call(core: Core, commit: Commit, task: Task) -> None:
    if signal_step(key := approval_signal(state_of(task))) not in core.steps.of(task.id):
        signals.put(core, commit, task, key, encode_record(Decision("superseded")))


def is_superseded(tree: Tree, call: Task) -> bool:
    """Whether a superseding input is queued behind a run that waits for this call."""
    runs = [run for run in tree.ancestors(call) if run.lane and run.lane == run.conversation]
    return any(
        task.label == SUPERSEDE and task is not run and not task.marked
        for run in runs
        for task in tree.labelled(run.lane or "")
    )
