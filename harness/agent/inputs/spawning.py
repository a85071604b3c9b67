"""Tasks that the host starts."""

from perdure.core.core import Core
from perdure.core.kinds import Kind
from perdure.core.steps import KeyUse, check_same_task
from perdure.storage.records import Tie
from perdure.storage.spent_keys import PRUNED


async def spawn_for_host(
    core: Core, kind: Kind, input: bytes, key: str | None, background: bool, conversation: str | None = None
) -> str:
    """Start a task that no task owns, and return its id. The same key gives the same task, for good."""
    core.check_open()
    async with core.exclusive("spawn", conversation, object() if key is None else key):
        task = None if key is None else await core.task_by_key(conversation, key)
        if key is not None and task is not None:
            if task.kind != PRUNED:
                check_same_task(key, KeyUse(task.kind, task.input, task.version), kind, input)
            await core.flush(sync=True)
            return task.id
        if conversation is not None:
            # Last, since a delete can come during any wait.
            await core.conversation(conversation)
        with core.host_commit() as commit:
            tie: Tie = "background" if background else "spawned"
            task = commit.create(kind, input, conversation=conversation, key=key, tie=tie)
        await commit.stored()
        return task.id
