"""The transcript's messages, in a form that belongs to no provider."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeVar, cast

import msgspec
from msgspec import Struct

from perdure.agent.values.usage import Usage

T = TypeVar("T")
M = TypeVar("M", bound="Message")


class Text(Struct, frozen=True, gc=False, tag="text"):
    """A block of text in a message."""

    type: ClassVar[str] = "text"
    text: str


class Image(Struct, frozen=True, gc=False, tag="image"):
    """An image in a message. `data` is the file's bytes, not base64."""

    type: ClassVar[str] = "image"
    data: bytes
    media_type: str = "image/png"


class File(Struct, frozen=True, gc=False, tag="file"):
    """A file in a message, such as a PDF or a recording. `data` is its bytes, not base64.

    A model whose API can't take this type is told the file's name and type instead.
    """

    type: ClassVar[str] = "file"
    data: bytes
    media_type: str
    name: str | None = None


Attachment = Image | File
Part = Text | Attachment


class Reasoning(Struct, frozen=True, omit_defaults=True, tag="reasoning"):
    """A model's reasoning. `sealed` holds signatures and the like, which go back whole and only to `issuer`."""

    type: ClassVar[str] = "reasoning"
    text: str
    issuer: str = ""
    sealed: dict[str, Any] | None = None


class ToolCall(Struct, frozen=True, omit_defaults=True, tag="tool_call"):
    """A call that the model made. If its arguments were broken or cut off, they are empty and `problem` says why."""

    type: ClassVar[str] = "tool_call"
    id: str
    name: str
    arguments: dict[str, Any]
    problem: str | None = None


class Diagnostic(Struct, frozen=True, gc=False):
    """A note on a tool's result. The set of codes is open."""

    severity: Literal["info", "warning", "error"]
    code: str
    message: str


class Effect(Struct, frozen=True, omit_defaults=True, gc=False):
    """What became of a call that may have changed the world.

    An `unknown` one has a `fingerprint` of its tool and arguments, by which a repeat is recognised. If they were
    changed or respelled before it ran, `ran_as` has more. `within` has those of the calls above it.
    """

    call_id: str
    name: str
    state: Literal["finished", "failed", "unknown", "undone", "not_undone"]
    fingerprint: str | None = None
    ran_as: tuple[str, ...] = ()
    # Why it is `not_undone`.
    error: str | None = None
    within: tuple[str, ...] = ()


def text_of(content: tuple[object, ...]) -> str:
    return "\n".join([block.text for block in content if isinstance(block, Text)])


def is_blank(content: Sequence[Part]) -> bool:
    """Whether an input has no image, no file and no text but white space."""
    return all(isinstance(part, Text) and not part.text.strip() for part in content)


class _Message(Struct, frozen=True, omit_defaults=True, tag_field="role"):
    content: tuple[Any, ...]

    @property
    def text(self) -> str:
        """The text blocks of `content`, joined by newlines."""
        return text_of(self.content)


class UserMessage(_Message, frozen=True, tag="user"):
    """An input to a conversation: text, images and files."""

    role: ClassVar[str] = "user"
    content: tuple[Part, ...]


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """A model's reply.

    `stop_reason` is `None` for an ordinary end, else `length`, `refusal` or a provider's own, and `explanation` is what
    is known of why it stopped.
    """

    role: ClassVar[str] = "assistant"
    content: tuple[Text | Reasoning | ToolCall, ...]
    model: str | None = None
    usage: Usage | None = None
    stop_reason: str | None = None
    explanation: str | None = None

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls in this reply, in order."""
        return [block for block in self.content if isinstance(block, ToolCall)]


class ToolMessage(_Message, frozen=True, tag="tool"):
    """A call's result in the transcript. `content` is all that the model sees, and spells out the diagnostics.

    `details` is for a UI. `tool_usage` is what this call and those nested in it consumed, by tool name, and `effects`
    says what became of those that may have changed the world. `end_run` and `handoff` are as in `ToolOutput`.
    """

    role: ClassVar[str] = "tool"
    content: tuple[Part, ...]
    call_id: str
    name: str
    is_error: bool = False
    diagnostics: tuple[Diagnostic, ...] = ()
    details: Any = None
    task_id: str | None = None
    tool_usage: dict[str, Usage] | None = None
    effects: tuple[Effect, ...] = ()
    end_run: bool = False
    handoff: str | None = None


Message = UserMessage | AssistantMessage | ToolMessage


def copied(json: T) -> T:
    """A deep copy of plain JSON, to hand out."""
    return cast(T, msgspec.json.decode(msgspec.json.encode(json)))


def detached(message: M) -> M:
    """A message that shares nothing mutable with this one, to hand out."""
    if isinstance(message, UserMessage) or (
        isinstance(message, ToolMessage) and message.details is None and message.tool_usage is None
    ):
        return message
    return msgspec.json.decode(msgspec.json.encode(message), type=type(message))
