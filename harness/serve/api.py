"""The JSON API: each route reads a request, calls one of the operator's verbs, and gives its answer."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from perdure.agent.inputs.decisions import Remember
from perdure.agent.inputs.submissions import WhenBusy
from perdure.agent.records import pages
from perdure.agent.values.messages import Part, Text, is_blank
from perdure.agent.values.results import DidNotHappen, Happened
from perdure.agent.values.transcript import Entry
from perdure.control import reads
from perdure.control.client import Control
from perdure.core.errors import InvalidValue, NotFound
from perdure.serve.feed import Feed
from perdure.serve.overview import overview_of
from perdure.serve.streaming import EventResponse, Streams
from perdure.serve.timeline import timeline_of
from perdure.serve.waiting import interruption_of, matters
from perdure.serve.wire import json, parse_body, parse_query
from perdure.storage import holds
from perdure.storage.records import Status

Name = Annotated[str, Meta(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")]
Limit = Annotated[int, Meta(ge=1, le=1000)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
TaskId = Annotated[str, Meta(pattern=r"^t[1-9][0-9]{0,17}$")]

_OUTPUT_CHARACTERS = 100_000


class _Shape(Struct, frozen=True, forbid_unknown_fields=True):
    """A query or a body. A field that is misspelled is refused, not ignored."""


class _Listing(_Shape, frozen=True):
    limit: Limit = 100
    offset: Count = 0


class _Page(_Shape, frozen=True):
    after: Count | None = None
    before: Count | None = None
    limit: Limit = 100


class _Tasks(_Shape, frozen=True):
    conversation: Name | None = None
    kind: Name | None = None
    status: Literal[Status, "unfinished"] | None = None
    before: TaskId | None = None
    limit: Limit = 100


class _Search(_Shape, frozen=True):
    q: str
    conversation: Name | None = None
    limit: Limit = 50
    offset: Count = 0


class _Timeline(_Shape, frozen=True):
    since: TaskId | None = None


class _Output(_Shape, frozen=True):
    offset: Count = 0


class _EventsQuery(_Shape, frozen=True):
    after: Count | None = None
    subagents: bool = False


class _Waiting(_Shape, frozen=True):
    through_approvals: bool = False


class _Input(_Shape, frozen=True):
    content: str | list[Part] | None
    request_id: Name | None = None
    when_busy: WhenBusy = "follow_up"


class _ForkBody(_Shape, frozen=True):
    at: Name | Count | None = None
    id: Name | None = None


class _ApprovalBody(_Shape, frozen=True):
    # An empty object is more likely a client's default than a wish to drop every argument.
    arguments: Annotated[dict[str, Any], Meta(min_length=1)] | None = None
    remember: Remember | None = None
    exact: bool = False


class _Denial(_Shape, frozen=True):
    reason: str | None = None


class _AnswerBody(_Shape, frozen=True):
    result: Any


class _Resolution(_Shape, frozen=True):
    verdict: Literal["happened", "did_not_happen", "unknown"]
    result: Any = None
    matter_id: Name | None = None


class _SignalBody(_Shape, frozen=True):
    key: Name
    value: Any = None


class Api:
    def __init__(self, control: Control, streams: Streams) -> None:
        self._control = control
        self._link = control._link
        self._streams = streams
        self._feed = Feed(control)

    def routes(self) -> list[Route]:
        # A conversation's id may hold slashes.
        chat, task = "/conversations/{id:path}", "/tasks/{id}"
        looks = {
            "/conversations": self.conversations,
            f"{chat}/messages": self.messages,
            f"{chat}/overview": self.overview,
            f"{chat}/entries": self.entries,
            f"{chat}/documents": self.documents,
            f"{chat}/events": self.events,
            f"{chat}/timeline": self.timeline,
            f"{chat}/usage": self.usage,
            "/submissions/{id}/result": self.result,
            "/tasks": self.tasks,
            task: self.task,
            "/approvals": self.approvals,
            "/approvals/remembered": self.remembered,
            "/outputs/{id}": self.output,
            "/waiting": self.waiting,
            "/status": self.status,
            "/search": self.search,
        }
        writes = {
            f"{chat}/messages": self.send,
            f"{chat}/abort": self.abort_conversation,
            f"{chat}/fork": self.fork,
            f"{task}/approve": self.approve,
            "/approvals/remembered/{id}/revoke": self.revoke,
            f"{task}/deny": self.deny,
            f"{task}/answer": self.answer,
            f"{task}/resolve": self.resolve,
            f"{task}/signal": self.signal,
            f"{task}/abort": self.abort_task,
            f"{task}/retry": self.retry,
            "/release": self.release,
        }
        methods = {"GET": looks, "POST": writes}
        return [Route(*route, methods=[method]) for method, routes in methods.items() for route in routes.items()]

    # Looking

    async def conversations(self, request: Request) -> Response:
        asked = parse_query(request, _Listing)
        return json(await self._control.list(limit=asked.limit, offset=asked.offset))

    async def messages(self, request: Request) -> Response:
        page = parse_query(request, _Page)
        after, before = page.after, page.before
        found: list[Entry] = []
        # Other kinds of entries don't count, so that a short page is the last.
        while (room := page.limit - len(found)) and (
            entries := await self._control.entries(_id(request), after=after, before=before, limit=room)
        ):
            messages = [entry for entry in entries if entry.kind == "message"]
            if after is None:
                found, before = messages + found, entries[0].seq
            else:
                found, after = found + messages, entries[-1].seq
        return json([_message(entry) for entry in found])

    async def events(self, request: Request) -> Response:
        asked = parse_query(request, _EventsQuery)
        if last := request.headers.get("last-event-id"):
            if not (last.isdecimal() and len(last) < 19):
                raise InvalidValue(f"The header Last-Event-ID takes an id from this stream, not {last!r:.40}.")
            asked = replace(asked, after=int(last))
        return EventResponse(self._streams, self._feed.frames(_id(request), asked.after, asked.subagents), b"")

    async def timeline(self, request: Request) -> Response:
        since = parse_query(request, _Timeline).since
        async with self._link.reading() as storage:
            return json(await timeline_of(storage, await reads.conversation(storage, _id(request)), since))

    async def overview(self, request: Request) -> Response:
        async with self._link.reading() as storage:
            return json(await overview_of(storage, _id(request)))

    async def entries(self, request: Request) -> Response:
        return json(await self._control.entries(_id(request), **msgspec.structs.asdict(parse_query(request, _Page))))

    async def documents(self, request: Request) -> Response:
        return json(await self._control.documents(_id(request)))

    async def output(self, request: Request) -> Response:
        id, offset = _id(request), parse_query(request, _Output).offset
        async with self._link.reading() as storage:
            task = await storage.task(pages.task_of(id))
            # What a live call has streamed has not been through its hooks.
            if task is None or task.status != "terminal" or not await pages.read(storage, id, 0, 1):
                raise NotFound(f"The store has no long output {id!r}. It may have been erased or pruned.")
            text = await pages.read(storage, id, offset, _OUTPUT_CHARACTERS + 1)
        more = len(text) > _OUTPUT_CHARACTERS
        return json({"text": text[:_OUTPUT_CHARACTERS], "next": offset + _OUTPUT_CHARACTERS if more else None})

    async def waiting(self, request: Request) -> Response:
        async with self._link.reading() as storage:
            writer, warning = await self._link.writer(storage), holds.WARNINGS.get(storage.doubt)
            return json({"writer": writer, "warning": warning, "matters": await matters(storage)})

    async def usage(self, request: Request) -> Response:
        return json(await self._control.usage(_id(request)))

    async def result(self, request: Request) -> Response:
        through = parse_query(request, _Waiting).through_approvals
        waiting = self._control.wait(_id(request), through_approvals=through)
        return json(await self._streams.while_connected(request.receive, waiting))

    async def tasks(self, request: Request) -> Response:
        return json(await self._control.tasks(**msgspec.structs.asdict(parse_query(request, _Tasks))))

    async def task(self, request: Request) -> Response:
        if (task := await self._control.task(_id(request))) is None:
            raise NotFound(f"There is no task {_id(request)!r}.")
        return json(task)

    async def approvals(self, request: Request) -> Response:
        return json(await self._control.approvals())

    async def remembered(self, request: Request) -> Response:
        return json(await self._control.remembered())

    async def status(self, request: Request) -> Response:
        return json(await self._control.status())

    async def search(self, request: Request) -> Response:
        asked = parse_query(request, _Search)
        hits = await self._control.search(asked.q, conversation=asked.conversation, limit=asked.offset + asked.limit)
        return json(hits[asked.offset :])

    # Steering

    async def send(self, request: Request) -> Response:
        input = await parse_body(request, _Input)
        parts = [Text(input.content)] if isinstance(input.content, str) else input.content
        if parts is not None and is_blank(parts):
            raise InvalidValue("The field `content` is empty. To go on without a new message, make it null.")
        submission = await self._control.send(
            _id(request), parts, request_id=input.request_id, when_busy=input.when_busy
        )
        return json({"submission_id": submission}, 202)

    async def fork(self, request: Request) -> Response:
        asked = await parse_body(request, _ForkBody)
        return json({"id": await self._control.fork(_id(request), at=asked.at, id=asked.id)}, 201)

    async def abort_conversation(self, request: Request) -> Response:
        await parse_body(request, _Shape)
        return json({"aborted": await self._control.abort(_id(request))})

    async def abort_task(self, request: Request) -> Response:
        await parse_body(request, _Shape)
        return json({"aborted": await self._control.abort(task=_id(request))})

    async def retry(self, request: Request) -> Response:
        await parse_body(request, _Shape)
        return json({"task_id": await self._control.retry(_id(request))})

    async def release(self, request: Request) -> Response:
        await parse_body(request, _Shape)
        return json({"released": await self._control.release()})

    async def approve(self, request: Request) -> Response:
        options = msgspec.structs.asdict(await parse_body(request, _ApprovalBody))
        return _decided(request, await self._control.approve(_id(request), **options))

    async def revoke(self, request: Request) -> Response:
        await parse_body(request, _Shape)
        if not await self._control.revoke(_id(request)):
            raise NotFound(f"No approval {_id(request)!r} is remembered.")
        return json({"revoked": True})

    async def deny(self, request: Request) -> Response:
        return _decided(request, await self._control.deny(_id(request), (await parse_body(request, _Denial)).reason))

    async def answer(self, request: Request) -> Response:
        return _decided(
            request, await self._control.answer(_id(request), (await parse_body(request, _AnswerBody)).result)
        )

    async def resolve(self, request: Request) -> Response:
        given = await parse_body(request, _Resolution)
        if given.matter_id is not None:
            # A call that was cut off again needs a verdict of its own, or one that is sent twice would run it twice.
            async with self._link.reading() as storage:
                task = await storage.task(_id(request))
            if task is not None and interruption_of(task) != given.matter_id:
                return _decided(request, False)
        verdicts: dict[str, Happened | DidNotHappen] = {
            "happened": Happened(given.result),
            "did_not_happen": DidNotHappen(),
        }
        return _decided(request, await self._control.resolve(_id(request), verdicts.get(given.verdict)))

    async def signal(self, request: Request) -> Response:
        id, given = _id(request), await parse_body(request, _SignalBody)
        match answer := await self._control.signal(id, given.key, given.value):
            case "invalid":
                raise InvalidValue(f"The field `value` doesn't fit what task {id} waits for under {given.key!r}.")
            case "closed":
                raise HTTPException(409, f"Task {id} takes no more signals under {given.key!r}.")
            case "not_found":
                raise NotFound(f"There is no task {id!r}.")
        return json({"answer": answer})


def _id(request: Request) -> str:
    id: str = request.path_params["id"]
    return id


def _decided(request: Request, counted: bool) -> Response:
    if not counted:
        raise HTTPException(409, f"Task {_id(request)} isn't waiting for this decision. Another may have come first.")
    return json({"decided": True})


def _message(entry: Entry) -> dict[str, Any]:
    place = {"seq": entry.seq, "time": entry.time, "run_id": entry.run_id}
    return {**place, "text": entry.data.text, **msgspec.to_builtins(entry.data)}
