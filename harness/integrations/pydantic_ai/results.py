"""What a pydantic-ai tool gave, as a call's result and back.

pydantic-ai records a call as a JSON payload. The result's details keep a checksum of its text, and the payload unless
that is just the text. If a hook or a note has changed the text since, the text is what counts.
"""

from __future__ import annotations

import re
import sys
import zlib
from contextlib import suppress
from traceback import walk_tb
from typing import Any, cast

from pydantic import ValidationError
from pydantic_ai.durable_exec import JSON_CODEC, CallToolResult
from pydantic_ai.durable_exec._model_error_codec import decode_model_error, encode_model_error
from pydantic_ai.durable_exec._toolset import unwrap_tool_call_result
from pydantic_ai.exceptions import ModelAPIError, ModelRetry, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_core import PydanticSerializationError

from perdure.agent.values.messages import Diagnostic, Part, Text, ToolMessage, text_of
from perdure.agent.values.results import UNKNOWN_EFFECT, ToolOutput
from perdure.core.errors import comes_of_kill, describe
from perdure.core.limits import Limits
from perdure.core.values import clean

ISSUER = "pydantic-ai"
Payload = dict[str, Any]
_RETRIED = (ModelRetry, ToolRetryError, ValidationError)
# A timeout of pydantic-ai's, or a lost answer of an MCP server. Of both, it keeps only the words, as a `ModelRetry`.
_LOST_SIGHT = re.compile(
    r"Timed out after |Request '\S+' timed out|Connection closed|SSE stream (failed|ended)|HTTP request failed: "
    # The MCP SDK's words for what came in the answer's place, such as a gateway's 504.
    r"|Server returned an error response|Unexpected content type: |Failed to parse (JSON response|SSE message): "
    r"|server answered a request with 202|Server response contains undecodable text"
    r"|\d+ validation errors? for .*(CallTool|ListTools)Result"
)


def returned(value: Any) -> Payload:
    return {"kind": "tool_return", "result": value}


def value_of(payload: Payload) -> Any:
    """Return or raise what the tool did. A `ToolReturn` is one again, so the tools that it revealed stay offered."""
    return unwrap_tool_call_result(JSON_CODEC.load(CallToolResult, payload))


def _checksum(text: str) -> int:
    return zlib.crc32(clean(text).encode())


def output_of(shown: list[Part], limits: Limits, *, is_error: bool = False, **record: Any) -> ToolOutput:
    """`record` has the `payload`, or the class of what was `raised`, and whether the tool ran `inline`, in no unit."""
    shown = [part for part in shown if part != Text("")]
    text = text_of(tuple(shown))
    payload = {name: value for name, value in record.get("payload", {}).items() if value is not None}
    may_be_cut = len(text) * 4 > limits.result_bytes
    if payload == returned(text) and not is_error and not may_be_cut:
        del record["payload"]
    return ToolOutput(shown, is_error=is_error, details={ISSUER: {**record, "checksum": _checksum(text)}})


def output_of_error(error: Exception, limits: Limits) -> ToolOutput:
    """The result of a call that has ended in an exception, after the run's own hooks have had their say."""
    # Unlike a failure, a request to try again keeps an answer in the same reply from ending the run.
    is_retried = isinstance(error, _RETRIED)
    if is_retried or isinstance(error, ToolFailed | ToolFailedError):
        payload = {"kind": "model_retry" if is_retried else "tool_failed", "message": str(error)}
        return output_of([Text(str(error))], limits, is_error=True, payload=payload, inline=True)
    return output_of([Text(describe(error))], limits, is_error=True, raised=remains_of(error), inline=True)


def lost_sight(refusal: Exception) -> ToolOutput | None:
    """The result of a call whose effect is unknown, if this error tells of a killed program or a lost answer."""
    # With `tool_error_behavior="error"` the MCP SDKs' own exceptions come. They go by name, as the SDKs are optional.
    is_from_mcp = {"mcperror", "toolerror"} & {cls.__name__.lower() for cls in type(refusal).__mro__}
    if is_from_mcp or isinstance(refusal, (*_RETRIED, ToolFailed)):
        is_lost = bool(_LOST_SIGHT.match(why := str(refusal)))
    else:
        is_unreadable = isinstance(refusal, PydanticSerializationError) or _broke_mcp_call(refusal)
        is_lost, why = is_unreadable or comes_of_kill(refusal), describe(refusal)
    if is_lost:
        note = Diagnostic("error", "interrupted", clean(f"{why.rstrip('.')}. {UNKNOWN_EFFECT}"))
        return ToolOutput(is_error=True, diagnostics=[note])
    return None


def _broke_mcp_call(error: Exception) -> bool:
    """Whether it was raised while an MCP call was sent or its answer read. Such errors have no class in common."""
    places = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in walk_tb(error.__traceback__)}
    return not places.isdisjoint({("pydantic_ai.mcp", "direct_call_tool"), ("pydantic_ai.mcp", "call_tool_func")})


def record_in(result: ToolMessage, *, hooked: bool) -> dict[str, Any]:
    """With `hooked`, a result that was cut may have been changed too, and there is no telling."""
    record: dict[str, Any] = result.details.get(ISSUER, {}) if isinstance(result.details, dict) else {}
    only_cut = not hooked and {note.code for note in result.diagnostics} - {"tool_error"} == {"truncated"}
    as_text = {"kind": "tool_failed", "message": result.text} if result.is_error else returned(result.text)
    if record and (only_cut or record["checksum"] == _checksum(result.text)):
        return {"payload": as_text, **record}
    # Without a record, nothing says that a unit stands between the run's hooks and the tool.
    return {"payload": as_text, "inline": record.get("inline", not record)}


def remains_of(error: Exception) -> dict[str, Any]:
    """What is stored of an exception."""
    whole = encode_model_error(error) if isinstance(error, ModelAPIError) else None
    return {"class": [type(error).__module__, type(error).__name__], "message": clean(str(error)), "whole": whole}


def revived(remains: dict[str, Any]) -> Exception:
    """An exception that an earlier process saw: a model's as it was, and any other with its class and words."""
    if remains["whole"] and (whole := decode_model_error(remains["whole"])):
        return whole
    (module, name), message = remains["class"], remains["message"]
    cls = getattr(sys.modules.get(module), name, None)
    if isinstance(cls, type) and issubclass(cls, Exception):
        with suppress(Exception):
            if str(error := cls(message)) == message:
                return error
        # Its constructor takes more than words, but an `except` clause must still catch it.
        with suppress(Exception):
            plain = {"__module__": module, "__init__": Exception.__init__, "__str__": Exception.__str__}
            return cast(Exception, type(name, (cls,), plain)(message))
    return RuntimeError(f"{name}: {message}")
