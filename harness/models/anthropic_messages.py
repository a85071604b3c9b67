"""Anthropic's Messages API."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from perdure.agent.values.messages import File, Image, Part, Reasoning, Text, ToolCall
from perdure.agent.values.model import Request, Stream, ToolSpec
from perdure.agent.values.usage import Usage
from perdure.models.attachments import PDF, Allowance
from perdure.models.calls import PartialCall
from perdure.models.history import Content, History, ReplyBlock, Result
from perdure.models.provider import Provider
from perdure.models.reply import Reply, arguments_text
from perdure.models.wire import Json, base64_of, tool_name, without_nulls

# The API has no default of its own.
_DEFAULT_MAX_TOKENS = 16_384
_NO_TOOL = ToolSpec("no_tool", "No tool is available now. Don't call this.", {"type": "object", "properties": {}})


class MessagesHistory(History):
    # 5 MB an image and 32 MB a request, after base64. A side may be longer only while there are at most 20 images.
    allowance = Allowance(frozenset({PDF}), image_bytes=3_750_000, side_pixels=2000, count=100, total_bytes=21_000_000)

    def user(self, content: Content) -> list[Json]:
        return [{"role": "user", "content": list(map(_block, content))}]

    def assistant(self, blocks: Sequence[ReplyBlock]) -> list[Json]:
        return [{"role": "assistant", "content": list(map(_block, blocks))}]

    def results(self, results: Sequence[Result]) -> list[Json]:
        blocks: list[Json] = []
        all_attached: Content = ()
        for result in results:
            # An error result may hold only text.
            content, attached = result.split() if result.is_error else (result.content, ())
            block = {"type": "tool_result", "tool_use_id": result.call_id, "content": list(map(_block, content))}
            blocks.append({**block, "is_error": True} if result.is_error else block)
            all_attached += attached
        return [{"role": "user", "content": [*blocks, *map(_block, all_attached)]}]

    def merged(self, earlier: Json, later: Json) -> Json | None:
        if earlier["role"] != later["role"]:
            return None
        return {"role": earlier["role"], "content": earlier["content"] + later["content"]}


def _block(block: ReplyBlock | Part) -> Json:
    match block:
        case Text():
            return {"type": "text", "text": block.text}
        case Image() | File():
            source = {"type": "base64", "media_type": block.media_type, "data": base64_of(block)}
            if isinstance(block, File):
                return without_nulls({"type": "document", "source": source, "title": block.name})
            return {"type": "image", "source": source}
        case ToolCall():
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments}
        case Reasoning():
            sealed = block.sealed or {}
            if "data" in sealed:
                return {"type": "redacted_thinking", **sealed}
            return {"type": "thinking", "thinking": block.text, **sealed}


def _tool(tool: ToolSpec) -> Json:
    return {"name": tool_name(tool.name), "description": tool.description, "input_schema": tool.parameters}


class MessagesReply(Reply):
    """A Messages reply. Blocks are told apart by index alone, since llama.cpp starts one before the last stops."""

    def __init__(self, issuer: str, tools: Sequence[ToolSpec], stream: Stream) -> None:
        super().__init__(issuer, tools, stream)
        self._calls: dict[int, PartialCall] = {}
        self._opening_inputs: dict[int, object] = {}
        self._counts: Json = {}

    def read(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self.begin()
                self.answered_by(event["message"].get("model"))
                self._count(event["message"].get("usage"))
            case "content_block_start":
                self._read_block(event["index"], event["content_block"])
            case "content_block_delta":
                self._read_block(event["index"], event["delta"])
            case "message_delta":
                if reason := event["delta"].get("stop_reason"):
                    self.stop(reason, (event["delta"].get("stop_details") or {}).get("explanation"))
                self._count(event.get("usage"))
            case "message_stop":
                # Some gateways put the whole input in a block's start, and send no deltas.
                for index, call in self._calls.items():
                    call.pieces = call.pieces or [arguments_text(self._opening_inputs[index] or None)]
                self.ended = True

    def _read_block(self, index: int, piece: Json) -> None:
        match piece["type"]:
            case "text" | "text_delta":
                self.add_text(index, piece.get("text"))
            case "thinking" | "thinking_delta" | "signature_delta":
                self.add_reasoning(index, piece.get("thinking"))
                if piece.get("signature"):
                    self.sealed(index)["signature"] = piece["signature"]
            case "redacted_thinking":
                self.sealed(index)["data"] = piece["data"]
            case "tool_use":
                self._calls[index] = self.add_call(index, piece.get("id"), piece.get("name"), None)
                self._opening_inputs[index] = piece.get("input")
            case "input_json_delta" if index in self._calls:
                self.add_call(index, None, None, piece.get("partial_json"))

    def _blocks(self) -> Iterator[ReplyBlock]:
        for block in super()._blocks():
            # The API says not to run such a reply's calls, even those whose arguments parse.
            if isinstance(block, ToolCall) and self.stop_reason == "schema_enforcement_failed":
                yield replace(block, arguments={}, problem="The reply did not match its schema.")
            else:
                yield block

    def _count(self, usage: Json | None) -> None:
        # Counts are cumulative, and an event may leave out those that haven't changed.
        self._counts |= without_nulls(usage or {})
        fresh, read, written = (
            self._counts.get(f"{kind}input_tokens") for kind in ("", "cache_read_", "cache_creation_")
        )
        self.report(
            Usage(
                # Anthropic leaves cached tokens out of its input count.
                input_tokens=None if fresh is None else fresh + (read or 0) + (written or 0),
                output_tokens=self._counts.get("output_tokens"),
                cache_read_tokens=read,
                cache_write_tokens=written,
                cache_write_1h_tokens=self._counts.get("cache_creation", {}).get("ephemeral_1h_input_tokens") or None,
                reasoning_tokens=self._counts.get("output_tokens_details", {}).get("thinking_tokens"),
            )
        )


class Anthropic(Provider):
    """A model behind `/v1/messages`. It needs the `anthropic` extra."""

    provider = "anthropic"
    _client_class = "AsyncAnthropic"
    _official_url = "https://api.anthropic.com"
    _path = "/v1/messages"
    _reply_class = MessagesReply

    @property
    def max_output_tokens(self) -> int | None:
        """The request's limit on the answer. Other servers stop at the end of their window, whatever the default."""
        is_official = self._endpoint().url == self._official_url
        return super().max_output_tokens or (_DEFAULT_MAX_TOKENS if is_official else None)

    def _url(self) -> str:
        # So that one base URL serves all three APIs of a local server.
        return super()._url().rstrip("/").removesuffix("/v1")

    def _new_history(self) -> History:
        return MessagesHistory(self.issuer)

    def _body(self, request: Request, history: History, options: Json) -> Json:
        # At the top level, the cache's mark follows the last block without changing any message's bytes.
        body: Json = {"max_tokens": _DEFAULT_MAX_TOKENS, "cache_control": {"type": "ephemeral"}, **options}
        if history.in_unreasoned_tool_loop and (body.get("thinking") or {}).get("type") == "enabled":
            # Thinking can't begin amid tool calls, as it would when this model takes over from another.
            del body["thinking"]
        if request.output_schema and (config := options.get("output_config", {})) is not None:
            format = {"type": "json_schema", "schema": request.output_schema}
            body["output_config"] = without_nulls({"format": format, **config}) or None
        if request.tools:
            body["tools"] = list(map(_tool, request.tools))
        elif history.has_calls:
            # A history with calls is refused unless some tool is defined.
            body |= {"tools": [_tool(_NO_TOOL)], "tool_choice": {"type": "none"}}
        if (request.instructions or "").strip():
            # A second mark lets conversations share the cached tools and instructions.
            system = {"type": "text", "text": request.instructions, "cache_control": body["cache_control"]}
            body["system"] = [without_nulls(system)]
        return {**body, "messages": history.array()}
