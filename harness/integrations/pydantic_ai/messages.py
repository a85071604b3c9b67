"""Between pydantic-ai's messages and the transcript, which is the only record of them.

A reply keeps the whole response, with its provider's signatures, in a sealed block. Beside it are the parts of the
request before it that the transcript doesn't show, such as a prompt to try again.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from pydantic import TypeAdapter
from pydantic_ai import messages as theirs
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.usage import RequestUsage

from perdure.agent.host.erasure import ERASED
from perdure.agent.values.messages import (
    AssistantMessage,
    File,
    Image,
    Message,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from perdure.agent.values.replies import normalised
from perdure.agent.values.usage import Usage
from perdure.core.limits import Limits
from perdure.integrations.pydantic_ai.results import ISSUER, record_in

_RESPONSE = TypeAdapter(theirs.ModelResponse)
_REQUEST = TypeAdapter(theirs.ModelRequest)
_LIMITS = Limits()
_STOP_REASONS = {"length": "length", "content_filter": "refusal", "error": "error"}
_FINISH_REASONS: dict[str | None, theirs.FinishReason] = {"length": "length", "refusal": "content_filter"}


def usage_of(usage: RequestUsage) -> Usage | None:
    """pydantic-ai has 0 for a figure that nobody reported."""
    ours = Usage(
        usage.input_tokens or None,
        usage.output_tokens or None,
        usage.cache_read_tokens or None,
        usage.cache_write_tokens or None,
        usage.output_reasoning_tokens or None,
        None if usage.cost is None else float(usage.cost),
        usage.cache_write_1h_tokens or None,
    )
    return None if ours == Usage() else ours


def _call_of(part: theirs.ToolCallPart) -> ToolCall:
    try:
        arguments = msgspec.json.decode(part.args or "{}", type=dict) if isinstance(part.args, str) else part.args
    except msgspec.DecodeError as error:
        return ToolCall(part.tool_call_id, part.tool_name, {}, f"They are not a JSON object: {error}.")
    return ToolCall(part.tool_call_id, part.tool_name, arguments or {})


def _shown(response: theirs.ModelResponse) -> AssistantMessage:
    blocks: list[Text | Reasoning | ToolCall] = []
    for part in response.parts:
        if isinstance(part, theirs.TextPart):
            blocks.append(Text(part.content))
        elif isinstance(part, theirs.ThinkingPart) and part.content:
            blocks.append(Reasoning(part.content))
        elif isinstance(part, theirs.ToolCallPart):
            blocks.append(_call_of(part))
    stop_reason = "pause_turn" if response.state == "suspended" else _STOP_REASONS.get(response.finish_reason or "")
    return normalised(AssistantMessage(tuple(blocks), None, usage_of(response.usage), stop_reason), None, _LIMITS)


def _each_call_once(parts: Iterable[theirs.ModelResponsePart]) -> Iterator[theirs.ModelResponsePart]:
    """Some gateways send a call twice. Only its id tells that from a second call."""
    sent: list[ToolCall] = []
    for part in parts:
        if isinstance(part, theirs.ToolCallPart) and part.tool_call_id:
            if (call := _call_of(part)) in sent:
                continue
            sent.append(call)
        yield part


def reply_of(response: theirs.ModelResponse, **more: Any) -> AssistantMessage:
    """The reply to store. `more` is sealed with it. Calls whose ids were missing or taken get new ones, in both."""
    if response.state == "incomplete" and response.finish_reason is None:
        raise ModelConnectionError(response.model_name or "", "The stream ended before the reply did.")
    response.parts = list(_each_call_once(response.parts))
    reply = _shown(response)
    for part, call in zip(response.tool_calls, reply.tool_calls, strict=True):
        part.tool_call_id = call.id
    whole = {name: value for name, value in _RESPONSE.dump_python(response, mode="json").items() if value is not None}
    seal = Reasoning("", ISSUER, {"response": whole, **more})
    return msgspec.structs.replace(reply, content=(*reply.content, seal))


def sealed_in(reply: AssistantMessage) -> dict[str, Any]:
    seals = (block.sealed for block in reply.content if isinstance(block, Reasoning) and block.issuer == ISSUER)
    return next(seals, None) or {}


def response_of(reply: AssistantMessage) -> theirs.ModelResponse:
    """The sealed response, unless the reply is another provider's, or something such as a hook has changed it."""
    said = [block for block in reply.content if not isinstance(block, Reasoning)]
    response = theirs.ModelResponse([], finish_reason=_FINISH_REASONS.get(reply.stop_reason))
    if whole := sealed_in(reply).get("response"):
        response = _RESPONSE.validate_python(whole)
        if said == [block for block in _shown(response).content if not isinstance(block, Reasoning)]:
            return response
    response.parts = [
        theirs.TextPart(each.text)
        if isinstance(each, Text)
        else theirs.ToolCallPart(each.name, each.arguments, each.id)
        for each in said
    ]
    return response


def content_of(parts: Sequence[Part]) -> str | list[theirs.UserContent]:
    if all(isinstance(part, Text) for part in parts):
        return "\n".join(part.text for part in parts if isinstance(part, Text))
    return [
        part.text if isinstance(part, Text) else theirs.BinaryContent(part.data, media_type=part.media_type)
        for part in parts
    ]


def shown_result(value: Any) -> list[Part]:
    """What a pydantic-ai tool returned, as a model is shown it."""
    if type(value) is str:
        return [Text(value)]
    more: Sequence[object] = ()
    if isinstance(value, theirs.ToolReturn):
        value, more = value.return_value, [value.content] if isinstance(value.content, str) else value.content or ()
    part = theirs.ToolReturnPart("", value, "")
    shown: list[Part] = [Text(part.model_response_str())]
    for item in (*part.files, *more):
        if isinstance(item, theirs.BinaryContent):
            shown.append((Image if item.is_image else File)(item.data, item.media_type))
        else:
            shown.append(Text(str(getattr(item, "url", item))))
    return shown


def _return_of(result: ToolMessage, timestamp: datetime) -> theirs.ToolReturnPart:
    content: Any = content_of(result.content)
    if isinstance(content, str) and result.details is not None:
        value = record_in(result, hooked=True)["payload"].get("result", content)
        # A `ToolReturn` also holds metadata, which is not for the model.
        content = content if isinstance(value, dict) and value.get("kind") == "tool-return" else value
    return theirs.ToolReturnPart(
        result.name, content, result.call_id, timestamp=timestamp, outcome="failed" if result.is_error else "success"
    )


def unshown(parts: Iterable[theirs.ModelRequestPart], results: Iterable[ToolMessage]) -> list[dict[str, Any]]:
    """What a request holds beyond the results before it, as JSON to seal with its reply."""
    shown = {result.call_id: result for result in results}
    rest = []
    for part in parts:
        twin = None
        if isinstance(part, theirs.ToolReturnPart) and part.tool_call_id in shown:
            twin = _return_of(shown[part.tool_call_id], part.timestamp)
        if part != twin:
            rest.append(_REQUEST.dump_python(theirs.ModelRequest([part]), mode="json")["parts"][0])
            # No second copy, which would outlast the erasure of the first.
            if twin is not None and rest[-1]["content"] == twin.content:
                del rest[-1]["content"]
    return rest


def history_of(messages: Iterable[Message]) -> list[theirs.ModelMessage]:
    history: list[theirs.ModelMessage] = []
    parts: list[theirs.ModelRequestPart] = []
    # By call id: where its result is among the parts, unless that was erased or left out, which nothing may undo.
    places: dict[str, int] = {}
    for message in messages:
        if isinstance(message, UserMessage):
            parts.append(theirs.UserPromptPart(content_of(message.content)))
        elif isinstance(message, ToolMessage):
            if message.task_id is not None and not message.text.startswith(ERASED):
                places[message.call_id] = len(parts)
            parts.append(_return_of(message, datetime.now(UTC)))
        else:
            for fields in sealed_in(message).get("request", ()):
                if fields["part_kind"] != "tool-return":
                    parts += _REQUEST.validate_python({"parts": [fields]}).parts
                elif (place := places.get(fields["tool_call_id"])) is not None:
                    whole = {"content": getattr(parts[place], "content", None), **fields}
                    parts[place] = _REQUEST.validate_python({"parts": [whole]}).parts[0]
            history += [theirs.ModelRequest(parts)] if parts else []
            history.append(response_of(message))
            parts, places = [], {}
    return [*history, theirs.ModelRequest(parts)] if parts else history
