"""OpenAI's Responses API, used without state on the server: the store is the only record."""

from collections.abc import Hashable, Sequence

from perdure.agent.values.messages import File, Part, Text, ToolCall, text_of
from perdure.agent.values.model import Request, Stream, ToolSpec
from perdure.models.attachments import PDF, Allowance
from perdure.models.calls import PartialCall
from perdure.models.failures import ErrorInReply
from perdure.models.history import Content, History, ReplyBlock, Result, is_plain
from perdure.models.openai_base import OpenAIProvider, file_of, format_of, function_of, usage_of
from perdure.models.reply import Reply, arguments_text
from perdure.models.wire import Json, data_url, dump, without_nulls


class ResponsesHistory(History):
    allowance = Allowance(frozenset({PDF}))

    def user(self, content: Content) -> list[Json]:
        return [{"type": "message", "role": "user", "content": _content(content)}]

    def assistant(self, blocks: Sequence[ReplyBlock]) -> list[Json]:
        items: list[Json] = []
        phase: Json = {}
        for block in blocks:
            if isinstance(block, Text):
                items.append({"type": "message", "role": "assistant", "content": block.text, **phase})
                phase = {}
            elif isinstance(block, ToolCall):
                arguments = dump(block.arguments).decode()
                items.append({"type": "function_call", "call_id": block.id, "name": block.name, "arguments": arguments})
            elif block.sealed and block.sealed.get("type") == "reasoning":
                items.append(block.sealed)
            else:
                phase = block.sealed or {}
        return items

    def results(self, results: Sequence[Result]) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": result.call_id, "output": _content(result.content)}
            for result in results
        ]


def _content(content: Content) -> str | list[Json]:
    return text_of(content) if is_plain(content) else list(map(_part, content))


def _part(block: Part) -> Json:
    if isinstance(block, Text):
        return {"type": "input_text", "text": block.text}
    if isinstance(block, File):
        return {"type": "input_file", **file_of(block)}
    return {"type": "input_image", "image_url": data_url(block), "detail": "auto"}


class ResponsesReply(Reply):
    def __init__(self, issuer: str, tools: Sequence[ToolSpec], stream: Stream) -> None:
        super().__init__(issuer, tools, stream)
        self._calls: dict[Hashable, PartialCall] = {}

    def read(self, event: Json) -> None:
        item = event.get("item") or {}
        # llama.cpp sends no output_index, and gives a call no id but its call_id.
        key = event.get("output_index", event.get("item_id") or item.get("id") or item.get("call_id"))
        match event.get("type"):
            case "response.created":
                self.begin()
            case "response.output_item.added":
                self._begin_item(key, item)
            case "response.output_item.done":
                self._end_item(key, item)
            case "response.output_text.delta" | "response.refusal.delta":
                self.add_text(key, event["delta"])
                if event["type"] == "response.refusal.delta":
                    self.stop("refusal")
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.add_reasoning(key, event["delta"])
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                self.add_reasoning(key, "\n\n")
            case "response.function_call_arguments.delta" if key in self._calls:
                self.add_arguments(self._calls[key], event["delta"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                self._end(kind.removeprefix("response."), event["response"])
            case "error":
                raise ErrorInReply(event)

    def _begin_item(self, key: Hashable, item: Json) -> None:
        if item["type"] == "function_call" and key not in self._calls:
            self._calls[key] = self.add_call(key, item.get("call_id"), item.get("name"), None)
        elif item["type"] == "reasoning":
            self.passage(key, is_reasoning=True)
        elif item["type"] == "message":
            # The model wants a message's phase back. Text has no room for it, so it is sealed just before.
            self.sealed(key).update(without_nulls({"phase": item.get("phase")}))

    def _end_item(self, key: Hashable, item: Json) -> None:
        """The finished item has the last word, and may be all that a server sends."""
        self._begin_item(key, item)
        parts = item.get("content") or []
        if item["type"] == "function_call" and item.get("arguments"):
            self._calls[key].pieces = [arguments_text(item["arguments"])]
        elif item["type"] == "message":
            if not self.passage(key, is_reasoning=False).pieces:
                self.add_text(key, "".join(part.get("text") or part.get("refusal") or "" for part in parts))
            if any(part.get("type") == "refusal" for part in parts):
                self.stop("refusal")
        elif item["type"] == "reasoning":
            if not self.passage(key, is_reasoning=True).pieces:
                self.add_reasoning(key, "\n\n".join(part["text"] for part in item.get("summary") or parts))
            # An item with nothing but an id refers to state that the server hasn't kept.
            if item.get("encrypted_content") or parts:
                self.sealed(key).update(without_nulls(item))

    def _end(self, status: str, response: Json) -> None:
        self.answered_by(response.get("model"))
        self.report(usage_of(response.get("usage") or {}, "input_tokens", "output_tokens"))
        if status == "failed":
            raise ErrorInReply(response.get("error"))
        if not self._parts:
            for key, item in enumerate(response.get("output") or ()):
                self._end_item(key, item)
        if "incomplete" in (status, response.get("status")):
            self.stop((response.get("incomplete_details") or {}).get("reason") or "length")
        self.ended = True

    def check_limit(self, max_output_tokens: int | None) -> None:
        # llama.cpp calls such a reply completed.
        written = self.usage.output_tokens if self.usage else None
        if max_output_tokens and (written or 0) >= max_output_tokens and not self.was_cut_off:
            self.stop("length")


class OpenAIResponses(OpenAIProvider):
    """A model behind `/responses`, which keeps an OpenAI model's reasoning from one tool call to the next."""

    _path = "/responses"
    _reply_class = ResponsesReply

    def _new_history(self) -> History:
        return ResponsesHistory(self.issuer)

    def _body(self, request: Request, history: History, options: Json) -> Json:
        if request.output_schema and (text := options.get("text", {})) is not None:
            format = {"type": "json_schema", **format_of(request.output_schema)}
            options = {**options, "text": without_nulls({"format": format, **text}) or None}
        return {
            "store": False,
            # OpenAI sends it unasked and some imitators don't, but a model that can't reason may refuse the field.
            "include": ["reasoning.encrypted_content"] if options.get("reasoning") else None,
            "prompt_cache_key": self._cache_key(request),
            **options,
            # Strict mode would make every optional parameter required.
            "tools": [{"type": "function", **function_of(tool), "strict": False} for tool in request.tools] or None,
            "instructions": request.instructions if (request.instructions or "").strip() else None,
            "input": history.array(),
        }
