"""Approvals that a person asked to have remembered. Each is a document, named by what it covers."""

from typing import Any

import msgspec

from perdure.agent.records.calls import NO_ARGUMENTS, fingerprint
from perdure.agent.values.outcomes import RememberedApproval
from perdure.core.commit import Commit
from perdure.storage.base import Storage
from perdure.storage.records import encode_record

_SCOPE = "remembered"
# How many agents' tools of one name can have the same thing remembered.
_NAMESAKES = 32
_decode = msgspec.json.Decoder(RememberedApproval).decode


def id_of(tool: str, arguments: dict[str, Any] | None, conversation_id: str | None, agent: str | None) -> str:
    """It ends with a digest of the agent, since another's tool of this name may be another tool."""
    return _prefix(tool, arguments, conversation_id) + fingerprint(agent or "", NO_ARGUMENTS)[:8]


def _prefix(tool: str, arguments: dict[str, Any] | None, conversation_id: str | None) -> str:
    return fingerprint(tool, msgspec.Raw(encode_record({"arguments": arguments, "in": conversation_id})))


def keep(commit: Commit, approval: RememberedApproval) -> None:
    commit.put_document(_SCOPE, approval.id, encode_record(approval))


def forget(commit: Commit, id: str) -> None:
    commit.put_document(_SCOPE, id, None)


async def read(storage: Storage, id: str) -> RememberedApproval | None:
    body = await storage.document(_SCOPE, id)
    return None if body is None else _decode(body)


async def read_all(storage: Storage) -> list[RememberedApproval]:
    """Oldest first."""
    return sorted(map(_decode, (await storage.documents(_SCOPE)).values()), key=lambda approval: approval.since)


async def covering(
    storage: Storage, tool: str, arguments: dict[str, Any], conversation_id: str | None
) -> list[RememberedApproval]:
    prefixes = {_prefix(tool, which, where) for which in (None, arguments) for where in (None, conversation_id)}
    found = []
    for prefix in sorted(prefixes):
        following = await storage.documents(_SCOPE, start=prefix, limit=_NAMESAKES)
        found += [_decode(body) for id, body in following.items() if id.startswith(prefix)]
    return found
