"""A pydantic-ai agent as an `Agent`, whose runs it drives."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import typing
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import anyio
import pydantic_ai
from msgspec import Raw
from pydantic import PydanticUserError, TypeAdapter
from pydantic_ai import exceptions
from pydantic_ai import messages as theirs
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ModelFallback, RetryOnModelErrors
from pydantic_ai.toolsets import ExternalToolset, FunctionToolset
from pydantic_ai.usage import UsageLimits
from pydantic_core import to_json

from perdure.agent.definitions.agent import Agent, AnyTool
from perdure.agent.definitions.driver import Driver
from perdure.agent.definitions.options import Budget
from perdure.agent.records.runs import RunEnd
from perdure.agent.records.transcripts import load_transcript
from perdure.agent.runs.requester import RunStopped
from perdure.agent.runs.run import Run
from perdure.agent.values.endings import shortfall
from perdure.agent.values.hooks import Hook
from perdure.agent.values.messages import UserMessage
from perdure.agent.values.model import ModelError
from perdure.agent.values.signatures import type_hints
from perdure.core import offspring, values
from perdure.core.clock import resolve
from perdure.core.errors import InvalidValue, LimitExceeded, describe
from perdure.integrations.pydantic_ai.calls import StandIn
from perdure.integrations.pydantic_ai.durability import PerdureDurability
from perdure.integrations.pydantic_ai.journal import AgentsModel, Journal, current, last_request
from perdure.integrations.pydantic_ai.messages import content_of, history_of

Output = TypeVar("Output")

# The first that fits says why a run is unanswered. With any other exception it has faulted.
_REASONS: tuple[tuple[type[Exception], str], ...] = (
    (exceptions.UsageLimitExceeded, "budget"),
    (exceptions.ContentFilterError, "refused"),
    (exceptions.OutputTokenLimitExceeded, "cut_off"),
    (exceptions.OutputRetriesExceeded, "invalid_output"),
    (exceptions.RunCancelled, "aborted"),
    (exceptions.ModelAPIError, "model_error"),
    (exceptions.UnexpectedModelBehavior, "model_error"),
    (exceptions.FallbackExceptionGroup, "model_error"),
    (ModelError, "model_error"),
)


def durable_agent(
    agent: AbstractAgent[Any, Output],
    *,
    usage_limits: UsageLimits | None = None,
    hooks: Sequence[Hook] = (),
    budget: Budget | None = None,
) -> Agent[Output]:
    """An `Agent` that runs a pydantic-ai agent, which has `PerdureDurability()` among its capabilities.

    Its deps are what the application's lifespan yields, and its history is the conversation. `usage_limits` are
    pydantic-ai's, for each run. `hooks` and `budget` are as for any `Agent`.
    """
    if not isinstance(agent, AbstractAgent):
        raise TypeError(f"durable_agent takes a pydantic-ai Agent, not {agent!r:.80}.")
    durability = PerdureDurability.from_agent(agent)
    if durability is None:
        raise ValueError(
            f"The pydantic-ai agent {agent.name or 'given'} isn't ready to be durable. "
            "Create it with capabilities=[PerdureDurability()]."
        )
    # Again, for the toolsets that decorators have added since the agent was created.
    durability._register_toolsets(agent)
    model = agent.model
    if isinstance(model, str | None):
        provider, _, name = (model or durability.name).rpartition(":")
    else:
        provider, name = model.system, model.model_name
    driver: Driver = _Driver(agent, durability, usage_limits)
    return Agent(
        AgentsModel(name, provider or None),
        name=durability.name,
        hooks=hooks,
        output_type=_type_of(agent.output_type),
        max_turns=None,
        budget=budget,
        compaction=None,
        loop=driver,
    )


class _Driver(Driver):
    def __init__(
        self, agent: AbstractAgent[Any, Any], durability: PerdureDurability[Any], limits: UsageLimits | None
    ) -> None:
        self._agent = agent
        self._durability = durability
        self._limits = limits
        capabilities: list[object] = []
        agent.root_capability.apply(capabilities.append)
        self._retries = not any(isinstance(each, ModelFallback | RetryOnModelErrors) for each in capabilities)
        leaves: list[object] = []
        for toolset in agent.toolsets:
            toolset.apply(leaves.append)
        if any(isinstance(leaf, ExternalToolset) for leaf in leaves):
            raise ValueError(
                f"Agent {durability.name} has an ExternalToolset, whose results nobody could give to a durable run. "
                "Make those tools functions, with requires_approval=True where a person decides."
            )
        own = [leaf for leaf in leaves if isinstance(leaf, FunctionToolset)]
        schemas = {name: tool.function_schema.json_schema for each in own for name, tool in each.tools.items()}
        all_known = all(isinstance(toolset, FunctionToolset) for toolset in agent.toolsets)
        if all_known and (strays := durability.replay.keys() - schemas):
            raise ValueError(
                f"PerdureDurability's replay names {', '.join(sorted(strays))}, which agent {durability.name} doesn't "
                f"have. Its tools are: {', '.join(schemas) or 'none'}."
            )
        self._schemas = schemas
        self._tools: dict[str, AnyTool] = {}

    def check(self, hooks: Sequence[Hook], has_lifespan: bool) -> None:
        name = self._durability.name
        deps_type: Any = self._agent.deps_type
        if not has_lifespan and not {object, Any, type(None), None} & {deps_type, *typing.get_args(deps_type)}:
            raise ValueError(
                f"Agent {name} needs deps of type {getattr(deps_type, '__name__', deps_type)}. "
                "Yield them from a lifespan: App(durable_agent(agent), lifespan=...)."
            )
        if any(hook.point == "before_request" for hook in hooks):
            raise ValueError(
                f"A before_request hook can't apply to agent {name}, whose requests pydantic-ai builds. Give "
                "the hook to the other agents alone, and this one a capability with before_model_request."
            )

    def tool(self, name: str) -> AnyTool | None:
        if name not in self._tools:
            replay = self._durability._replay_of(name)
            try:
                self._tools[name] = StandIn(name, replay, self._schemas.get(name, {"type": "object"}))
            except InvalidValue:
                return None
        return self._tools[name]

    async def __call__(self, run: Run) -> RunEnd:
        if run.scope.settings.model is not None:
            raise RunStopped(
                "faulted",
                f"Agent {run.scope.agent_name} has its model from pydantic-ai, so a conversation can't choose one.",
            )
        journal = await Journal.open(run, self._durability.agent, self._durability._replay_of, self._retries)
        variables = contextvars.copy_context()
        variables.run(current.set, journal)
        # Its own tasks, such as a server's connection, don't count as work: the run waits if its calls do.
        variables.run(offspring.adopter.set, lambda task: None)
        scope = anyio.CancelScope()
        stopped: asyncio.Future[None] = run.job.core.loop.create_future()
        work = asyncio.create_task(self._until_it_ends(run, journal, scope, stopped), context=variables)
        try:
            return await asyncio.shield(work)
        finally:
            if not work.done():
                # A tool that is running is its call's to cancel, since a close gives it time to finish.
                journal.tools_left().add_done_callback(lambda _: scope.cancel())
                # Unlike asyncio's, this cancellation lets a tool on a thread finish, so the lock outlasts its effect.
                release = run.job.core.storage.keep_locked()
                stopped.add_done_callback(lambda _: release())
                work.add_done_callback(lambda _: resolve(stopped))
                work.add_done_callback(lambda _: work.cancelled() or work.exception())

    async def _until_it_ends(
        self, run: Run, journal: Journal, scope: anyio.CancelScope, stopped: asyncio.Future[None]
    ) -> RunEnd:
        try:
            with scope:
                try:
                    result = await self._run(run, journal)
                except Exception as error:
                    if not run.job.interrupted:
                        await journal.end_turn(())
                    if reason := next((reason for kind, reason in _REASONS if isinstance(error, kind)), None):
                        raise RunStopped(reason, describe(error)) from error
                    raise
                await journal.end_turn(last_request(result.all_messages()))
                journal.check_caught_up()
                return _end_of(run, journal, result.output)
        finally:
            journal.forget()
            resolve(stopped)
        # In a cancelled scope pydantic-ai can't leave the toolsets that it holds, such as a server's session.
        cancellation = asyncio.CancelledError()
        for held in journal.held:
            await held.aclose(type(cancellation), cancellation, None)
        raise cancellation

    async def _run(self, run: Run, journal: Journal) -> pydantic_ai.AgentRunResult[Any]:
        core, catalog = run.job.core, run.scope.catalog
        # The cached transcript is for a run that has no call in progress.
        with core.vital_read():
            transcript = getattr(run, "transcript", None) or await load_transcript(
                core.storage, await core.conversation(run.conversation_id)
            )
        start = bisect_right(transcript.seqs, run.state.after)
        history, first = history_of(transcript.messages[:start]), transcript.messages[start : start + 1]
        prompt = content_of(first[0].content) if first and isinstance(first[0], UserMessage) else None
        if prompt is not None and history and history[-1].kind == "response" and history[-1].state == "suspended":
            # The run that would have continued it has ended, and pydantic-ai takes no prompt after such a reply.
            history[-1].state = "complete"
        deps = catalog.deps if catalog.app.lifespan else None
        # pydantic-ai expects a history to have its system prompt already.
        if history and (
            system := await self._agent.system_prompt_parts(deps=deps, message_history=history, prompt=prompt)
        ):
            history.insert(0, theirs.ModelRequest(system))
        instructions = run.scope.settings.instructions
        return await self._agent.run(
            prompt,
            message_history=history,
            deps=deps,
            instructions=instructions if isinstance(instructions, str) else None,
            usage_limits=self._limits,
            run_id=journal.run_id,
            conversation_id=run.conversation_id,
        )


def _end_of(run: Run, journal: Journal, output: Any) -> RunEnd:
    if isinstance(output, pydantic_ai.DeferredToolRequests):
        names = ", ".join(call.tool_name for call in (*output.calls, *output.approvals))
        raise RunStopped(
            "faulted", f"The run deferred calls of {names}, whose results nobody can give to a durable run."
        )
    reply, limits = journal.reply, run.job.core.limits
    if reply is not None and output == reply.text and (short := shortfall(reply)):
        return run.end(reason=short[0], error=short[1], text=reply.text)
    try:
        json = to_json(values.clean(output) if type(output) is str else output, by_alias=True).decode()
        stored = Raw(json.encode())
        values.check_size(len(stored), limits, "The answer")
        values.decode(stored, run.scope.agent.output_type, "The answer")
    except (InvalidValue, LimitExceeded, ValueError) as error:
        raise RunStopped("invalid_output", str(error)) from None
    return run.end(text=values.clean(output) if type(output) is str else json, output=stored)


def _types_in(spec: Any) -> Iterator[Any]:
    """The types of the values that an `output_type` stands for."""
    if isinstance(spec, list | tuple):
        for each in spec:
            yield from _types_in(each)
    elif isinstance(spec, pydantic_ai.ToolOutput):
        yield from _types_in(spec.output)
    elif isinstance(spec, pydantic_ai.NativeOutput | pydantic_ai.PromptedOutput):
        yield from _types_in(spec.outputs)
    elif isinstance(spec, pydantic_ai.TextOutput):
        yield from _types_in(spec.output_function)
    elif inspect.isroutine(spec):
        yield type_hints(spec).get("return", Any)
    elif spec is not pydantic_ai.DeferredToolRequests:
        yield spec


class _ReadByPydantic(type):
    """Looks like a pydantic model to the code that reads answers, and reads whatever type its `adapter` does."""

    adapter: TypeAdapter[Any]

    @property
    def __pydantic_core_schema__(cls) -> Any:
        return cls.adapter.core_schema

    def model_validate_json(cls, data: bytes, **options: Any) -> Any:
        return cls.adapter.validate_json(data, **options)

    def model_json_schema(cls) -> dict[str, Any]:
        return cls.adapter.json_schema()

    def __instancecheck__(cls, instance: object) -> bool:
        return True


def _type_of(spec: Any) -> Any:
    union: Any = typing.Union[tuple(_types_in(spec))]  # noqa: UP007
    if union is str:
        return str
    try:
        return _ReadByPydantic("Output", (), {"adapter": TypeAdapter(union)})
    except PydanticUserError as error:
        raise TypeError(f"A durable run's output is stored as JSON, which {union} can't be read from.") from error
