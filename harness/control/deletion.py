"""Deleting a conversation with what it owns. The history that its forks share passes to one of them."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace

from perdure.agent.host.runtime import Runtime
from perdure.agent.inputs.submissions import ConversationBusy
from perdure.agent.records import pages, remembered
from perdure.agent.values.messages import ToolMessage
from perdure.agent.values.settings import settings_of
from perdure.agent.values.transcript import message_of
from perdure.core import documents
from perdure.core.core import Core
from perdure.core.errors import NotFound
from perdure.storage import removal
from perdure.storage.base import Storage
from perdure.storage.errors import UnreadableRecord
from perdure.storage.records import StoredConversation, Task
from perdure.storage.spent_keys import pruned_scope
from perdure.storage.upkeep import Statement, upkeep_of

_ABORT_SECONDS = 15


async def delete(runtime: Runtime, conversation_id: str, *, force: bool) -> list[str]:
    """Delete a conversation, and return the ids that went. `force` ends unfinished work, which is else refused."""
    core, storage = runtime.core, runtime.core.storage
    upkeep = upkeep_of(storage)
    core.check_open()
    if force:
        await _stop_work(core, (await _survey(core, conversation_id))[0])
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(core.upkeep_lock)
        # This keeps out new forks and documents, and the locks below keep out all else that would use the records.
        await stack.enter_async_context(core.transaction_lock)
        doomed, records = await _survey(core, conversation_id)
        forks = [id for id, record in records.items() if any(above in doomed for above, _ in record.lineage)]
        affected = sorted({*doomed, *forks})
        for id in affected:
            await stack.enter_async_context(core.exclusive("load", id))
        unfinished = _check_quiet(runtime, doomed, forks, force)
        for id in affected:
            core.conversations.pop(id, None)
            runtime.transcripts.forget(id)
        await core.flush()
        doomed, records = await _survey(core, conversation_id)
        _check_quiet(runtime, doomed, forks, force)
        approvals = [each.id for each in await remembered.read_all(storage) if each.conversation_id in doomed]
        with core.host_commit() as commit:
            commit.keep_counters()
            for id in approvals:
                remembered.forget(commit, id)
        await commit.stored()
        statements = [statement for id in doomed for statement in await removal_of(storage, id, records)]
        await upkeep.remove(statements)
        for task in unfinished:
            core.tree.remove(task)
    await removal.remove_unused_files(storage)
    for id in doomed:
        await runtime.catalog.toolbox.release(id)
    return doomed


async def _survey(core: Core, root: str) -> tuple[list[str], dict[str, StoredConversation]]:
    """A conversation with its subagents' at any depth, and the records of all conversations."""
    await core.flush()
    records = await removal.conversations(core.storage)
    if root not in records:
        raise NotFound(f"There is no conversation {root!r}. `perdure list` shows those that there are.")
    # A named subagent's owner is only its latest caller, and an earlier one may still wait for its run.
    for caller in (records[root].owner, *(run.owner for run in core.tree.lane(root))):
        if (owner := core.tree.tasks.get(caller or "")) is not None:
            raise ConversationBusy(f"Conversation {root!r} is in use by task {owner.id}. Abort that, or wait for it.")
    # Not by their owners or the subagents between, which may have been pruned.
    lines = {id: [each.conversation for each in settings_of(r).above] for id, r in records.items() if r.owner}
    return [root, *sorted((id for id in lines if root in lines[id]), key=lambda id: len(lines[id]))], records


def _unfinished(core: Core, conversations: list[str]) -> list[Task]:
    among = set(conversations)
    return [task for task in core.tree.tasks.values() if task.conversation in among]


async def _stop_work(core: Core, conversations: list[str]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_ABORT_SECONDS):
            while unfinished := _unfinished(core, conversations):
                await core.abort_all(unfinished)
                if not core.scheduler.running:
                    return
                await core.ended(unfinished[0].id)


def _check_quiet(runtime: Runtime, doomed: list[str], forks: list[str], force: bool) -> list[Task]:
    """The unfinished tasks that may simply go with their conversations, since this writer has no code to run."""
    core, app = runtime.core, runtime.catalog.app
    unfinished = _unfinished(core, doomed)
    if unfinished and (core.scheduler.running or app.agents or app.tasks or not force):
        advice = "It ends once the application has run its abort." if force else "Wait, or pass --force to end it."
        raise ConversationBusy(f"Conversation {doomed[0]!r} has unfinished work, so nothing was deleted. {advice}")
    for fork in forks if core.scheduler.running else ():
        if core.tree.lane_length(fork):
            raise ConversationBusy(
                f"Its fork {fork!r} is in the middle of a run, so nothing was deleted. Wait for that, or abort it."
            )
    return unfinished


async def removal_of(storage: Storage, id: str, records: dict[str, StoredConversation]) -> list[Statement]:
    """The statements that delete one conversation. The records of its forks, among `records`, are changed to suit."""
    statements: list[Statement] = []
    shares = {fork: dict(record.lineage)[id] for fork, record in records.items() if id in dict(record.lineage)}
    kept = max(shares.values(), default=0)
    if shares:
        heir = max(shares, key=lambda fork: (shares[fork], records[fork].lineage[-1][0] == id))
        for fork in shares:
            records[fork] = replace(records[fork], lineage=tuple(_passed_on(records[fork], id, heir)))
        statements = removal.of_handover(id, heir, kept, {fork: records[fork] for fork in shares})
    tasks = await removal.owners(storage, id)
    results = await _results(storage, id)
    outputs = {*tasks, *results} - {task for task, seq in results.items() if seq <= kept}
    scopes = [documents.conversation_scope(id), documents.history_scope(id), pruned_scope(id), *tasks]
    scopes += pages.scopes_of(outputs)
    return statements + removal.of_conversation(id, scopes)


def _passed_on(fork: StoredConversation, deleted: str, heir: str) -> Iterator[tuple[str, int]]:
    """A fork's lineage once the deleted conversation's entries have become the first of its heir's."""
    has_heir = fork.id == heir or heir in dict(fork.lineage)
    for ancestor, upto in fork.lineage:
        if ancestor != deleted:
            yield ancestor, upto
        elif not has_heir:
            yield heir, upto


async def _results(storage: Storage, conversation_id: str) -> dict[str, int]:
    """The entry of each result by its call's task, under whose id a long one is stored whole."""
    found = {}
    for entry in await storage.entries(StoredConversation(conversation_id, None, 0), with_files=False):
        with suppress(UnreadableRecord):
            # An imported result has no run, and names a task of some other store.
            if entry.task and isinstance(message := message_of(entry), ToolMessage) and message.task_id:
                found[message.task_id] = entry.seq
    return found
