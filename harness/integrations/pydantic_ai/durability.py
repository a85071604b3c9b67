"""Perdure as one of pydantic-ai's engines for durable execution."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import Any, ClassVar, get_args

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, UserError, durable_exec
from pydantic_ai import messages as theirs
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.durable_exec import JSON_CODEC, DurableOperationId
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.tools import AgentDepsT, ToolDefinition

from perdure.agent.values.results import Replay
from perdure.integrations.pydantic_ai.journal import Journal, current
from perdure.integrations.pydantic_ai.model import can_stream, relayed

_NO_CONFIG = durable_exec.RoleBasedOperationConfig[dict[str, Any]](model={}, event={}, capability={}, tool={})


def _journal() -> Journal:
    journal = current.get()
    assert journal is not None
    return journal


class _Backend(durable_exec.JournalCallableOperationBackend[dict[str, Any]]):
    def __init__(self, durability: PerdureDurability[Any]) -> None:
        super().__init__(agent_name=durability.name, default_model_id=durability.default_model_id, config=_NO_CONFIG)
        self._durability = durability

    def bind(
        self, operation: durable_exec.DurableOperation[Any, Any, Any]
    ) -> durable_exec.BoundDurableOperation[Any, Any, Any]:
        as_step = super().bind(operation)
        if isinstance(operation.operation_id, durable_exec.ModelRequestId):
            return _Request(as_step, self._durability)
        return as_step

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: dict[str, Any],
    ) -> object:
        journal = _journal()
        if (ctx := next((each for each in cache_key if isinstance(each, RunContext)), None)) is not None:
            journal.held.update((getattr(ctx, "_run_held_toolsets", None) or {}).values())
            is_call = isinstance(operation_id, durable_exec.ToolsetCallToolId)
            if is_call and journal.has_call(ctx, ctx.tool_call_id) and journal.is_own_unit(ctx.tool_call_id or ""):
                return await journal.tool_unit(ctx.tool_call_id or "", body)
        if isinstance(operation_id, durable_exec.EventStreamHandlerId):
            # Events come as their calls go on, which is in another order after a restart.
            name = f"{name}/{type(cache_key[0]).__name__}/{getattr(cache_key[0], 'tool_call_id', None)}"
        return await journal.step(name, body)


class _Request(durable_exec.BoundDurableOperation[durable_exec.ModelRequestParams, Any, Any]):
    """A request of the run is a turn. One that a capability makes for itself, such as for a summary, is a step."""

    def __init__(
        self, as_step: durable_exec.BoundDurableOperation[Any, Any, Any], durability: PerdureDurability[Any]
    ) -> None:
        self._as_step = as_step
        self._durability = durability

    @property
    def operation(self) -> durable_exec.DurableOperation[Any, Any, Any]:
        return self._as_step.operation

    async def __call__(self, params: durable_exec.ModelRequestParams, *, config: object | None = None) -> Any:
        journal, ctx = _journal(), params.run_context
        asker = params.messages[-1].run_id if params.messages else None
        if ctx.run_id != journal.run_id or asker not in (None, journal.run_id) or journal.is_within_call:
            return await self._as_step(params, config=config)

        async def make() -> theirs.ModelResponse:
            # Streaming costs time, so the agent's own choice is overruled only while somebody watches.
            streams = journal.run.scope.live.topics(journal.run.conversation_id) and can_stream(ctx.model)
            handler = self._durability._model_request_stream_operation if streams else self.operation.handler
            with durable_exec.durable_unit_scope():
                result = await handler(params)
            return result if isinstance(result, theirs.ModelResponse) else result.response

        return await journal.request(ctx, params.attempt, make)


class PerdureDurability(durable_exec.BaseDurabilityCapability[AgentDepsT]):
    """The capability that lets `durable_agent` make a pydantic-ai agent durable. In any other run it does nothing.

    `replay` says, by the name that the model calls it, which tools are `"safe"` or `"idempotent"`, and so run again
    if a crash cuts them off. All others are unsafe. `models`, `event_stream_handler` and `name` are as for
    pydantic-ai's other engines.
    """

    engine_spec: ClassVar[durable_exec.DurabilityEngineSpec] = durable_exec.DurabilityEngineSpec(
        engine_name="Perdure",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=JSON_CODEC,
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-in-durable-unit",
        },
    )

    def __init__(
        self,
        *,
        replay: Mapping[str, Replay] | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        if not isinstance(replay, Mapping | None):
            raise TypeError(f'replay is given by tool, as in replay={{"search": "safe"}}, not as {replay!r:.80}.')
        self.replay = dict(replay or {})
        for tool, policy in self.replay.items():
            if policy not in get_args(Replay):
                raise ValueError(f"The replay of tool {tool} is 'unsafe', 'idempotent' or 'safe', not {policy!r}.")

    @property
    def in_durable_context(self) -> bool:
        """Whether this is a run of `durable_agent`. One that a tool starts is part of that tool's call instead."""
        journal = current.get()
        return journal is not None and journal.agent is self.agent and not self.in_durable_unit

    def get_durable_operation_backend(self) -> durable_exec.DurableOperationBackend[Any]:
        """What stores this agent's requests, calls and other units."""
        return _Backend(self)

    async def wrap_model_request(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[theirs.ModelResponse]],
    ) -> theirs.ModelResponse:
        """Make a request, which tells the model of every effect that came before a restart."""
        if self.in_durable_context:
            await _journal().restore_results(ctx)
        return await super().wrap_model_request(ctx, request_context=request_context, handler=handler)

    async def wrap_output_process(
        self, ctx: RunContext[AgentDepsT], *, output_context: Any, output: Any, handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        """Accept an answer, unless it was turned down before a restart and the run went on from there."""
        if not self.in_durable_context:
            return await handler(output)
        return await _journal().output(ctx, lambda: handler(output))

    async def wrap_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: theirs.ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        """Enter a tool only once its call's intent is stored, or give the result that the call already has."""
        journal = current.get()
        if journal is None or journal.agent is not self.agent:
            return await handler(args)
        is_unsafe = self._replay_of(call.tool_name) == "unsafe"
        if is_unsafe and not journal.guards(ctx, call.tool_call_id, self.in_durable_unit):
            raise UserError(
                f"Tool {call.tool_name} was not run: a hook, or a tool that may run again, made up its call, so a "
                "crash could repeat it. Let the model call it, or name it in PerdureDurability(replay=...)."
            )
        if not self.in_durable_unit and journal.has_call(ctx, call.tool_call_id):
            return await journal.call(ctx, call.tool_call_id, tool_def, args, handler)
        return await handler(args)

    async def on_tool_execute_error(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: theirs.ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        error: Exception,
    ) -> Any:
        """Note that a tool has failed, before another capability makes a result of that."""
        if self.in_durable_context and _journal().has_call(ctx, call.tool_call_id):
            _journal().note_error(call.tool_call_id, error)
        raise error

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Let the calls that need approval go on to their gates, where each waits for a person by itself."""
        if not self.in_durable_context:
            return None
        journal = _journal()
        ids = [call.tool_call_id for call in requests.approvals if journal.has_call(ctx, call.tool_call_id)]
        for id in ids:
            journal.ask_approval(id)
        return DeferredToolResults(approvals=dict.fromkeys(ids, True))

    def _replay_of(self, tool: str) -> Replay:
        return self.replay.get(tool, "unsafe")

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT] | None:
        own, stream = super()._model_stream_event_handler(), _journal().stream

        async def relay(ctx: RunContext[AgentDepsT], events: AsyncIterable[theirs.AgentStreamEvent]) -> None:
            events = relayed(events, stream)
            if own is not None:
                await own(ctx, events)
            async for _ in events:
                pass

        return relay
