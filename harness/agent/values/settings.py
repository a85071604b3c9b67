"""What a conversation has instead of its agent's choices."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from perdure.storage.records import StoredConversation

# How the id of a sandbox starts if it is a folder on this machine, such as that of an editor's session.
FOLDER_PREFIX = "folder:"


def folder_of(sandbox: str | None) -> str | None:
    return sandbox.removeprefix(FOLDER_PREFIX) if sandbox and sandbox.startswith(FOLDER_PREFIX) else None


class Above(Struct, frozen=True):
    """A conversation above a subagent's, and the name of its agent."""

    conversation: str | None
    agent: str | None


class Settings(Struct, frozen=True, omit_defaults=True):
    """What a conversation has instead of its agent's choices, as `chat.configure` stored it.

    `sandbox` is the id of one that the host keeps.
    """

    model: str | None = None
    tools: tuple[str, ...] | None = None
    instructions: str | UnsetType | None = UNSET
    inputs: Any = None
    sandbox: str | None = None


class StoredSettings(Settings, frozen=True):
    """Settings as the store has them. A subagent's also list the conversations `above` it, nearest first."""

    above: tuple[Above, ...] = ()

    def root(self, conversation: str | None) -> str | None:
        """The conversation at the top, given the one that has these settings. None below a task that is in none."""
        return self.above[-1].conversation if self.above else conversation

    def own(self) -> Settings:
        """The part that a fork or an export takes along."""
        return Settings(*(getattr(self, name) for name in Settings.__struct_fields__))


_DEFAULTS = StoredSettings()
_decode_settings = msgspec.json.Decoder(StoredSettings | None).decode


def settings_of(conversation: StoredConversation | None) -> StoredSettings:
    return (_decode_settings(conversation.settings) if conversation else None) or _DEFAULTS
