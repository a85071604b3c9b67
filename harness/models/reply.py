"""Gathers one attempt's reply, and passes its parts on as they arrive."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from perdure.agent.values.endings import ending_of
from perdure.agent.values.messages import AssistantMessage, Reasoning, Text
from perdure.agent.values.model import Stream, ToolSpec
from perdure.agent.values.usage import Usage
from perdure.models.calls import CallAssembler, Fragment, PartialCall
from perdure.models.failures import ErrorInReply
from perdure.models.history import ReplyBlock
from perdure.models.wire import Json, dump, mend, tool_name


@dataclass
class Passage:
    """A block of text or of reasoning."""

    is_reasoning: bool
    pieces: list[str] = field(default_factory=list)
    sealed: Json = field(default_factory=dict)

    @property
    def text(self) -> str:
        return mend("".join(self.pieces))


class Reply(ABC):
    """A reply being read. A subclass knows one API's events, and its keys tell blocks apart in order of mention."""

    def __init__(self, issuer: str, tools: Sequence[ToolSpec], stream: Stream) -> None:
        self.ended = False
        self.stop_reason: str | None = None
        self.explanation: str | None = None
        self._answerer: object = None
        self._issuer = issuer
        self._stream = stream
        self._assembler = CallAssembler({tool_name(tool.name): tool.name for tool in tools})
        self._parts: list[Passage | PartialCall] = []
        self._passages: dict[Hashable, Passage] = {}
        # How many pieces of each call's arguments have been passed on.
        self._announced: dict[PartialCall, int] = {}
        self.usage: Usage | None = None

    @abstractmethod
    def read(self, event: Json) -> None:
        """Take one event, and set `ended` at the one that completes the reply."""

    def begin(self) -> None:
        """Take a reply's first event. A gateway that retries in mid-stream sends another, and then the calls again."""
        if self._assembler.calls:
            raise ErrorInReply("the stream started over after a call.")

    def stop(self, reason: str, explanation: str | None = None) -> None:
        """Take the API's reason for the end. A refusal stands, whatever reason follows it."""
        if self.stop_reason != "refusal":
            self.stop_reason = ending_of(str(reason)).stop_reason
        self.explanation = explanation or self.explanation

    def check_limit(self, max_output_tokens: int | None) -> None:  # noqa: B027
        """For an API whose servers don't all say that a reply met its limit."""

    @property
    def was_cut_off(self) -> bool:
        return ending_of(self.stop_reason).meaning != "whole"

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been passed on yet."""
        return not self._announced and not any(part.pieces for part in self._passages.values())

    def add_text(self, key: Hashable, delta: str | None) -> None:
        if delta:
            self.passage(key, is_reasoning=False).pieces.append(delta)
            self._stream.text(mend(delta))

    def add_reasoning(self, key: Hashable, delta: str | None) -> None:
        if delta:
            self.passage(key, is_reasoning=True).pieces.append(delta)
            self._stream.reasoning(mend(delta))

    def sealed(self, key: Hashable) -> Json:
        """What must go back with a block of reasoning, to edit in place. Left empty, the block doesn't go back."""
        return self.passage(key, is_reasoning=True).sealed

    def passage(self, key: Hashable, *, is_reasoning: bool) -> Passage:
        if (passage := self._passages.get((key, is_reasoning))) is None:
            passage = self._passages[key, is_reasoning] = Passage(is_reasoning)
            self._parts.append(passage)
        return passage

    def add_call(self, index: Hashable, call_id: object, name: str | None, arguments: object) -> PartialCall:
        known = len(self._assembler.calls)
        call = self._assembler.add(Fragment(index, str(call_id or ""), name or "", arguments_text(arguments)))
        self._parts += self._assembler.calls[known:]
        if self._assembler.is_named(call):
            self._announce(call)
        return call

    def add_arguments(self, call: PartialCall, delta: str) -> None:
        call.pieces.append(delta)
        self._announce(call)

    def answered_by(self, model: object) -> None:
        if model and model != self._answerer:
            self._answerer = model
            self._stream.answered_by(str(model))

    def report(self, usage: Usage) -> None:
        if usage != Usage():
            self.usage = usage
            self._stream.usage(usage)

    def finish(self, model: str) -> AssistantMessage:
        for call in self._assembler.calls:
            self._announce(call)
        return AssistantMessage(tuple(self._blocks()), model, self.usage, self.stop_reason, self.explanation)

    def _announce(self, call: PartialCall) -> None:
        if call not in self._announced:
            self._stream.call(call.id, self._assembler.name_of(call))
        if delta := "".join(call.pieces[self._announced.get(call, 0) :]):
            self._stream.arguments(call.id, mend(delta))
        self._announced[call] = len(call.pieces)

    def _blocks(self) -> Iterator[ReplyBlock]:
        sent: list[object] = []
        for part in self._parts:
            if isinstance(part, PartialCall):
                call = self._assembler.finish(part, cut_off=self.was_cut_off)
                # Some gateways send a call again under another index. Only its id tells that from a second call.
                if (same := (part.server_id or call.id, call.name, call.arguments, call.problem)) not in sent:
                    sent.append(same)
                    yield call
            elif part.is_reasoning and (part.pieces or part.sealed):
                yield Reasoning(part.text, self._issuer, part.sealed or None)
            elif part.pieces:
                yield Text(part.text)


def arguments_text(arguments: object) -> str:
    """Arguments as JSON text. Some servers send them already parsed, or as null."""
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else dump(arguments).decode()
