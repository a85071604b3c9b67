"""The agents, models, hooks and tools of an open harness, and those that apply in one conversation."""

from __future__ import annotations

import asyncio
import copy
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgspec.structs import replace

from perdure.agent.definitions.agent import Agent, AnyTool
from perdure.agent.definitions.app import App
from perdure.agent.definitions.driver import Driver
from perdure.agent.events import HookFailed
from perdure.agent.live.view import Live
from perdure.agent.records import pages
from perdure.agent.records.calls import CallInput, CallState, NestedInput, NoticeInput, is_notice, state_of
from perdure.agent.services.prices import PriceList
from perdure.agent.services.read_output import read_output_tool
from perdure.agent.services.tool_search import SEARCH_TOOL, search_tool
from perdure.agent.services.toolbox import Toolbox
from perdure.agent.values.hooks import Hook, Point
from perdure.agent.values.model import Fallback, Model
from perdure.agent.values.settings import settings_of
from perdure.agent.values.signatures import WithContext
from perdure.core.core import Core
from perdure.core.errors import CannotMigrate, NotFound, describe
from perdure.core.job import Job
from perdure.storage.errors import PerdureError
from perdure.storage.records import StoredConversation, Task

log = logging.getLogger("perdure")


class Catalog:
    # Makes the `Context` of a hook. The runtime sets it, since a context is built on this catalog.
    hook_context: Callable[[Job, Scope], object]

    def __init__(self, core: Core, live: Live, app: App, resolve_model: Callable[[str], Model]) -> None:
        self.core = core
        self.live = live
        self.app = app
        self.toolbox = Toolbox(app)
        self.prices = PriceList()
        self.added_hooks: list[Hook] = []
        self._deps: tuple[object, ...] = ()
        self._resolve_model = resolve_model
        self._models: dict[str | int, Model] = {}
        self._tool_permits: WeakKeyDictionary[AnyTool, asyncio.Semaphore] = WeakKeyDictionary()
        self._turnstiles: WeakKeyDictionary[AnyTool, asyncio.Semaphore] = WeakKeyDictionary()
        self._sourced_permits: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        self._shared_permits = [asyncio.Semaphore(limit)] if (limit := core.limits.concurrent_calls) else []

    @property
    def deps(self) -> Any:
        if not self._deps:
            raise PerdureError("ctx.deps is what the lifespan yields, and none has. Pass App(..., lifespan=...).")
        return self._deps[0]

    def provide(self, deps: object) -> None:
        self._deps = (deps,)

    async def close(self) -> None:
        await self.toolbox.close()
        for model in self._models.values():
            if hasattr(model, "aclose"):
                await model.aclose()

    def find_agent(self, name: str | None) -> Agent | None:
        """A conversation that was made without application code has the default agent."""
        return self.app.default if name is None else self.app.agents.get(name)

    def agent(self, agent: Agent | str) -> Agent:
        name = agent.name if isinstance(agent, Agent) else agent
        if name not in self.app.agents:
            known = ", ".join(self.app.agents) or "none"
            raise NotFound(f"The application has no agent {name!r} (it has: {known}). Add it to App(agents).")
        return self.app.agents[name]

    def models(self, chosen: Model | Fallback | str) -> list[Model]:
        if isinstance(chosen, Fallback):
            return [model for each in chosen.models for model in self.models(each)]
        if not isinstance(chosen, str):
            return [self._models.setdefault(id(chosen), chosen)]
        if chosen not in self._models:
            self._models[chosen] = self.app.models.get(chosen) or self._resolve_model(chosen)
        return [self._models[chosen]]

    @cached_property
    def read_output(self) -> AnyTool:
        return read_output_tool(self.core)

    def own_tool(self, name: str) -> AnyTool | None:
        """One that the harness gives a model, unless its agent has another of that name."""
        return self.read_output if name == pages.READ_TOOL else search_tool() if name == SEARCH_TOOL else None

    async def scope(self, conversation_id: str | None) -> Scope:
        return Scope(self, None if conversation_id is None else await self.core.conversation(conversation_id))

    def turnstile(self, tool: AnyTool) -> asyncio.Semaphore:
        """What the attempts of a tool with a rate pass through, one at a time."""
        return self._turnstiles.setdefault(tool, asyncio.Semaphore())

    async def scope_of(self, task: Task) -> Scope:
        """That of a task's conversation, except for a notice and the work below it."""
        scope = await self.scope(task.conversation)
        line = (task, *self.core.tree.ancestors(task)) if scope.settings.above else ()
        if any(is_notice(each) and each.conversation == task.conversation for each in line):
            # Nobody reads a subagent's conversation, so the answer to its schedule goes to the one at the top.
            top = await self.core.find_conversation(scope.root_conversation_id or "")
            return Scope(self, top) if top else scope
        return scope

    async def scope_of_call(self, task: Task) -> Scope:
        scope, state = await self.scope_of(task), state_of(task)
        if scope.conversation is not None and state.agent not in (None, scope.agent_name):
            # A call in the background may be from before a handoff.
            return Scope(self, replace(scope.conversation, agent=state.agent))
        agent = self.find_agent(state.agent) if state.agent and task.conversation is None else None
        return scope.of_holders(agent, state.name, state.shared) if agent else scope

    def permits(self, tool: AnyTool) -> list[asyncio.Semaphore]:
        """What a call of this tool must hold while it runs."""
        if not tool.concurrency:
            return self._shared_permits
        if tool not in self._tool_permits:
            permit = asyncio.Semaphore(tool.concurrency)
            # A source may rebuild its tools while calls of the old ones are running.
            if source := self.toolbox.source_of(tool):
                permit = self._sourced_permits.setdefault((source, tool.name, tool.concurrency), permit)
            self._tool_permits[tool] = permit
        return [self._tool_permits[tool], *self._shared_permits]


class Scope:
    """The part of the catalog that applies in one conversation, or outside any."""

    def __init__(self, catalog: Catalog, conversation: StoredConversation | None) -> None:
        self.catalog = catalog
        self.core = catalog.core
        self.live = catalog.live
        self._take(conversation)

    def refresh(self) -> None:
        """Follow a change of the conversation's settings."""
        if self.conversation is not (current := self.core.conversations[self.conversation_id or ""]):
            self._take(current)

    def _take(self, conversation: StoredConversation | None) -> None:
        catalog = self.catalog
        self.conversation = conversation
        self.conversation_id = conversation.id if conversation else None
        self.settings = settings_of(conversation)
        self._agent = catalog.find_agent(conversation.agent) if conversation else None
        self.agent_name = self._agent.name if self._agent else conversation.agent if conversation else None
        app = catalog.app
        own = self._agent if conversation else app.default
        self._hooks = [*app.hooks, *(own.hooks if own else ())]
        for above in self.settings.above:
            outer = catalog.find_agent(above.agent)
            if outer is None and above.agent is not None:
                raise CannotMigrate(f"the application has no agent {above.agent!r}, whose hooks apply to it")
            if outer is not None:
                self._hooks += [h for h in outer.hooks if h.point.endswith("_tool") and h not in self._hooks]

    @property
    def root_conversation_id(self) -> str | None:
        return self.settings.root(self.conversation_id)

    @property
    def agent(self) -> Agent:
        if self._agent is None:
            raise CannotMigrate(f"the application has no agent {self.agent_name!r}")
        return self._agent

    @property
    def approves_repeats(self) -> bool:
        return self._agent is None or self._agent.approve_repeats

    def offered_tools(self) -> list[AnyTool]:
        """Those that the model may call, also those that it has yet to find."""
        tools = self.catalog.toolbox.of_agent(self.agent, self.conversation_id)
        chosen = self.settings.tools
        offered = [
            tool for tool in tools.values() if tool.callers != "tools" and (chosen is None or tool.name in chosen)
        ]
        for tool in offered:
            if tool.deferred and SEARCH_TOOL not in tools:
                return [*offered, search_tool()]
        return offered

    def current_tools(self) -> dict[str, AnyTool | None]:
        """By the settings as they are now, since a call may outlast the turn that began it by days."""
        tools = self.catalog.toolbox.of_agent(self._agent, self.conversation_id) if self._agent else {}
        chosen = settings_of(self.core.conversations.get(self.conversation_id or "", self.conversation)).tools
        return {name: tool if chosen is None or name in chosen else None for name, tool in tools.items()}

    def tool_of(self, input: CallInput, state: CallState) -> AnyTool | None:
        """The tool of a call. A notice's is today's `deliver`, whatever that is called."""
        if isinstance(input, NoticeInput):
            return self.catalog.app.deliver
        return self.find_tool(state.name, nested=isinstance(input, NestedInput), shared=state.shared)

    def route(self, name: str, tool: AnyTool | None) -> tuple[Scope, bool]:
        """The scope of a nested call, and whether it is of a tool of the application's that an agent's would hide.

        Those two are stored with the name, so the call finds the very tool that was asked for after a restart too.
        """
        toolbox = self.catalog.toolbox
        found = toolbox.for_code(self._agent, self.conversation_id, name)
        if self.conversation is None and (holders := toolbox.holders(name, tool or found)):
            return self.of_holders(self._agent if self._agent in holders else holders[0], name, False), False
        if tool is None or found is None or found is tool:
            return self, False
        if toolbox.for_code(None, None, name, shared=True) is tool:
            return self, True
        raise NotFound(
            f"The application has another tool named {name!r}, but not this one. "
            "List this one in its caller's `needs`, or give it a name of its own."
        )

    def of_holders(self, agent: Agent, name: str, shared: bool) -> Scope:
        """Outside any conversation, a call of an agent's tool passes the hooks of every agent that has that tool."""
        scope, toolbox = copy.copy(self), self.catalog.toolbox
        own = None if shared else toolbox.of_agent(agent, None).get(name)
        holders = [agent, *(toolbox.holders(name, own) if own else ())]
        scope._agent, scope.agent_name = agent, agent.name
        scope._hooks = [*self.catalog.app.hooks, *dict.fromkeys(hook for each in holders for hook in each.hooks)]
        return scope

    def find_tool(self, name: str, *, nested: bool, shared: bool = False) -> AnyTool | None:
        toolbox = self.catalog.toolbox
        if nested:
            tool = toolbox.for_code(self._agent, self.conversation_id, name, shared)
            return tool if tool is not None and tool.callers != "model" else None
        tool = toolbox.of_agent(self._agent, self.conversation_id).get(name) if self._agent else None
        if self._agent is not None and isinstance(self._agent.loop, Driver):
            tool = self._agent.loop.tool(name)
        if tool is None:
            return self.catalog.own_tool(name)
        chosen = self.settings.tools
        return tool if tool.callers != "tools" and (chosen is None or name in chosen) else None

    def hooks(self, point: Point) -> list[Callable[..., Any]]:
        added = self.catalog.added_hooks
        if not self._hooks and not added:
            return []
        return [hook.function for hook in (*self._hooks, *added) if hook.point == point]

    async def consult(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a hook or a predicate, with a `Context` first if it takes one."""
        if isinstance(function, WithContext):
            arguments = (self.catalog.hook_context(job, self), *arguments)
        return await job.consult(function, *arguments)

    def withholds(self, function: Callable[..., Any]) -> bool:
        """Whether a result must not be seen if this hook fails on it."""
        hooks = (*self._hooks, *self.catalog.added_hooks)
        return any(hook.function is function and hook.on_error == "withhold" for hook in hooks)

    async def notify(self, job: Job, point: Point, *arguments: Any) -> None:
        """Call hooks whose answers don't matter."""
        for hook in self.hooks(point):
            try:
                await self.consult(job, hook, *arguments)
            except Exception as error:
                self.report(point, error)

    def report(self, point: str, error: Exception, *, discreetly: bool = False) -> None:
        log.warning("A %s hook failed.", point, exc_info=error)
        self.live.emit(
            self.conversation_id, HookFailed, point=point, error=type(error).__name__ if discreetly else describe(error)
        )
