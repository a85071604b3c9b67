"""Handing a conversation to another agent, as a tool's result asks. That waits for the end of the tool's turn."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from perdure.agent.runs import sandboxes
from perdure.agent.services.catalog import Catalog
from perdure.storage.records import StoredConversation

if TYPE_CHECKING:
    from perdure.agent.runs.run import Run


def handed(catalog: Catalog, conversation: StoredConversation, agent: str) -> StoredConversation:
    had = catalog.find_agent(conversation.agent)
    return replace(conversation, agent=agent, first_agent=conversation.first_agent or (had.name if had else None))


async def follow(run: Run) -> None:
    """Go on as the agent that the run's last handoff names. One with its own loop starts with the next input."""
    handing, scope = run.tally.handing, run.scope
    if handing is None or handing.handoff in (None, scope.agent_name):
        return
    agent = scope.catalog.find_agent(handing.handoff)
    if agent is None or agent.loop is not None:
        return
    if run.state.sandbox_key is not None and agent.sandbox is not scope.agent.sandbox:
        # Synced first: after a power cut that lost the handoff, the old agent would go on without its sandbox.
        await run.job.stored(sync=True)
        await sandboxes.release(run)
        run.ledger.update(sandbox=None, sandbox_key=None)
    with run.job.commit() as commit:
        commit.put_conversation(handed(scope.catalog, scope.core.conversations[run.conversation_id], agent.name))
        run.ledger.checkpoint(commit)
    scope.refresh()
    await sandboxes.provide(run)
