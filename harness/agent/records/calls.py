"""What is stored of a tool call: its task's input, checkpoint and receipt, and its caller's document of it."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from perdure.agent.definitions.agent import AnyTool
from perdure.agent.records.runs import RunEnd
from perdure.agent.values import made_up
from perdure.agent.values.outcomes import RunSource
from perdure.agent.values.results import Replay, StoredResult
from perdure.agent.values.signatures import Signature
from perdure.agent.values.usage import Usage
from perdure.migrations.records import tag_tool_input
from perdure.storage.records import NULL, Task

T = TypeVar("T")

TOOL_KIND = "perdure.tool"
# What a call waits for until the `Driver` of its run reaches it. The prefix is reserved, so nobody can send it.
DRIVER_SIGNAL = "perdure.driver"
NO_ARGUMENTS = Raw(b"{}")


class ModelInput(Struct, frozen=True, omit_defaults=True, gc=False, tag="model"):
    # The sequence number of the reply that holds the call.
    assistant: int
    call_id: str
    # The gist of a result that this call keeps getting. If it comes again, the model is warned.
    tired_result: int | None = None


class NamedCall(Struct, frozen=True, gc=False):
    name: str
    arguments: Raw


class Undo(Struct, frozen=True, omit_defaults=True):
    """The tool that takes a call back, with its `arguments`, or else the names that it `takes` from that call."""

    name: str
    agent: str | None
    shared: bool
    version: int
    arguments: Raw = NO_ARGUMENTS
    takes: tuple[str, ...] = ()


class NestedInput(Struct, frozen=True, omit_defaults=True, gc=False, tag="nested"):
    parent: str
    parent_call_id: str
    key: str
    call: NamedCall
    progress: bool = True
    undo: Undo | None = None

    @property
    def call_id(self) -> str:
        return f"{self.parent_call_id}/{self.key}"


class NoticeInput(Struct, frozen=True, omit_defaults=True, tag="notice"):
    kind: str
    # The run that has ended, or the call that waits.
    about: str
    # The idempotency key, which a retry shares, since a notice that gave up may have arrived after all.
    key: str
    # What would end that call's wait.
    signal: str | None = None
    end: RunEnd | None = None
    source: RunSource = "input"

    @property
    def call_id(self) -> str:
        return f"{self.kind}-{self.about}"


CallInput = ModelInput | NestedInput | NoticeInput
CallPhase = Literal["admitted", "approval", "cleared", "started", "held"]


class CallState(Struct, frozen=True, omit_defaults=True, gc=False):
    """The checkpoint. From `started` on it is the intent: the tool may have had its effect."""

    phase: CallPhase = "admitted"
    # Empty until a version 1 task has read its call from the reply.
    name: str = ""
    # As the call was made until it has passed its hooks, and as it runs after that.
    arguments: Raw = NO_ARGUMENTS
    # As it was made, if that differs.
    made: Raw = NULL
    agent: str | None = None
    # It is of the application's tool of this name, which its agent's would hide.
    shared: bool = False
    problem: str | None = None
    # Why it waits for a person.
    reason: str | None = None
    replay: Replay = "unsafe"
    key: str | None = None
    started_at: float | None = None
    retries: int = 0
    reruns: int = 0
    # Between two attempts: when the next is due, and how the last one failed.
    retry_at: float | None = None
    error: str | None = None
    # That of its tool when its arguments were stored.
    version: int = 1
    # When its wait for approval runs out.
    expires_at: float | None = None
    # What a person changed in its arguments, in words for the model.
    edits: str | None = None
    # How often it was approved with invalid arguments, and went on waiting.
    asked_again: int = 0
    # An earlier attempt ran out of time or lost sight of its effect, so nobody saw what it did.
    timed_out: bool = False
    # The notes on what its arguments' types made up for the tool, or for the call that it undoes.
    made_up: dict[str, Any] | None = None
    # Its fingerprints as it started, if its tool is a source's, which may be away when a restart needs them.
    known_by: tuple[str, ...] = ()

    @property
    def has_started(self) -> bool:
        return self.phase in ("started", "held")

    @property
    def may_have_run(self) -> bool:
        """It has started, or its rerun has gone back to the gates, as that of a `Driver`'s tool may."""
        return self.has_started or (self.reruns > 0 and self.replay == "idempotent")

    @property
    def as_made(self) -> Raw:
        return self.arguments if self.made == NULL else self.made

    def fingerprints(self, tool: AnyTool | None) -> tuple[str, ...]:
        """Those that differ of the call as it was made and as it runs. A repeat shares one of them.

        Each is read without what its types fill in, with that, and as its exact JSON, which no upgrade reads anew.
        """
        spellings = (self.arguments,) if self.made == NULL else (self.made, self.arguments)
        signature = tool.signature if tool else None
        ways = ((signature, False), (signature, True), (None, False))
        found = [fingerprint(self.name, each, *way) for way in ways for each in spellings]
        return tuple(dict.fromkeys((*found, *self.known_by)))

    def decoded(self, signature: Signature) -> dict[str, Any]:
        """The arguments as the tool had them. Raises if an effect may go by a value that can't be had again."""
        arguments = signature.decode(self.arguments)
        if self.made_up and signature.typed:
            self.restored(signature.typed(plain(self.arguments)))
        return self.restored(arguments) if signature.names else arguments

    def restored(self, fresh: T) -> T:
        is_in_doubt = self.has_started and self.replay != "safe"
        return made_up.put_back(fresh, self.made_up, strict=is_in_doubt) if self.made_up else fresh

    def notes_on(self, decoded: dict[str, Any], signature: Signature) -> dict[str, Any] | None:
        """What to keep in `made_up`, of the arguments that the tool is about to get."""
        if not (signature.names or signature.typed):
            return None
        again = decoded
        # A validator may refuse now what it has just passed, which is no reason to stop the call.
        with suppress(Exception):
            if signature.typed:
                decoded = again = self.restored(signature.typed(plain(self.arguments)))
            again = signature.typed(plain(self.arguments)) if signature.typed else signature.decode(self.arguments)
        given, known = plain(self.arguments), signature.parameters.get("properties", {})
        notes = made_up.notes_on(decoded, again, given) or {}
        # An undo that takes an argument of the same name keeps its own default.
        return {name: each for name, each in notes.items() if each != [known.get(name, {}).get("default", ...)]} or None

    def with_arguments(self, arguments: Raw) -> CallState:
        notes = self.made_up and made_up.still_valid(self.made_up, plain(self.arguments), plain(arguments))
        return replace(self, arguments=arguments, made_up=notes)


class Receipt(Struct, frozen=True, omit_defaults=True, gc=False):
    """All that an ended call's task keeps of its result."""

    name: str = ""
    is_error: bool = False
    code: str | None = None
    error: str | None = None
    started_at: float | None = None
    duration_ms: float | None = None
    usage: Usage | None = None
    retries: int = 0
    reruns: int = 0
    # For a person who looks later. The start of a nested call's result, which no transcript holds.
    preview: str | None = None
    # As in `ToolResult`, and only of a call that ended in an error.
    effect: str | None = None
    # What a person changed in its arguments, or who found that it had happened.
    note: str | None = None


class CallStep(Struct, frozen=True, omit_defaults=True):
    """A nested call or a subagent's run, under its caller and key."""

    task: str
    name: str
    arguments: Raw
    result: StoredResult | None = None


_decode_input = msgspec.json.Decoder(CallInput).decode
_decode_state = msgspec.json.Decoder(CallState | None).decode
_decode_receipt = msgspec.json.Decoder(Receipt | None).decode
decode_step = msgspec.json.Decoder(CallStep).decode


def input_of(task: Task) -> CallInput:
    """The input as today's code reads it. The record itself migrates only when it runs."""
    if task.version == 1:
        return msgspec.convert(tag_tool_input(msgspec.json.decode(task.input), None)[0], ModelInput)
    input: CallInput = _decode_input(task.input)
    return input


def state_of(task: Task) -> CallState:
    return _decode_state(task.checkpoint) or CallState()


def receipt_of(task: Task) -> Receipt:
    return (_decode_receipt(task.outcome.result) if task.outcome else None) or Receipt(is_error=True)


def is_readable(task: Task) -> bool:
    """Whether the functions above can read this task as a tool call."""
    if task.kind != TOOL_KIND or task.version > 2:
        return False
    try:
        input_of(task), state_of(task)
    except (msgspec.DecodeError, KeyError, TypeError):
        return False
    return True


def is_notice(task: Task) -> bool:
    """Whether a task is a notice, the only kind of call that has no caller."""
    return task.owner is None and is_readable(task) and isinstance(input_of(task), NoticeInput)


def shows_progress(input: CallInput) -> bool:
    return input.progress if isinstance(input, NestedInput) else isinstance(input, ModelInput)


def call_step(key: str) -> str:
    return f"call/{key}"


def plain(arguments: Raw) -> dict[str, Any]:
    decoded = msgspec.json.decode(arguments)
    return decoded if isinstance(decoded, dict) else {}


def fingerprint(name: str, arguments: Raw, signature: Signature | None = None, filled: bool = False) -> str:
    """A call's digest, the same for all arguments that mean the same to a signature, or else of the exact JSON."""
    meant = signature.meaning(arguments, filled) if signature else plain(arguments)
    return hashlib.sha256(msgspec.json.encode([name, meant], order="sorted")).hexdigest()[:24]
