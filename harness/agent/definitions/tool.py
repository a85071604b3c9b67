"""Defining tools."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypedDict, Unpack, get_args

import msgspec
from typing_extensions import TypeVar

from perdure.agent.values.model import ToolSpec
from perdure.agent.values.results import Replay, ToolOutput
from perdure.agent.values.retries import Retry
from perdure.agent.values.signatures import (
    Signature,
    marked,
    signature_from_schema,
    signature_of,
    takes_context,
    type_hints,
)
from perdure.core.errors import CannotMigrate, InvalidValue
from perdure.core.limits import Limits
from perdure.core.values import check_name, decode, encode
from perdure.migrations.records import CannotUpgrade, upgrade

if TYPE_CHECKING:
    from perdure.agent.definitions.context import Context
    from perdure.agent.values.hooks import Call

P = ParamSpec("P")
R = TypeVar("R")
# The function as it is called directly, with its Context if it takes one.
Function = TypeVar("Function", covariant=True, default=Callable[..., Any])
Given = ParamSpec("Given")
Returned = TypeVar("Returned")
Callers = Literal["any", "model", "tools"]
Predicate = Callable[["Call"], bool | Awaitable[bool]] | Callable[["Context[Any]", "Call"], bool | Awaitable[bool]]


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of `tool`, which explains each."""

    name: str | None
    description: str | None
    replay: Replay
    approval: bool | Predicate
    approval_timeout: float | None
    timeout: float | None
    retries: int
    retry: Retry | None
    rate_per_second: float | None
    reconcile: Callable[..., Any] | None
    on_interrupt: Literal["report", "hold"]
    prepare: Callable[[dict[str, Any]], Any] | None
    lenient: bool
    concurrency: int | None
    alone: bool
    callers: Callers
    deferred: bool
    needs: Sequence[Any]
    version: int
    migrations: Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]] | None


@dataclass(frozen=True)
class BoundCall(Generic[R]):
    """A tool with its arguments, for `ctx.call`."""

    tool: Tool[..., R, Any]
    arguments: dict[str, Any]


class Tool(Generic[P, R, Function]):
    """A function that a model or another tool can call. Make one with `@tool`.

    Its options are its attributes, and `spec` is what a model sees. `Tool[P, R]` takes the arguments P and gives R.
    """

    # Set on a `Driver`'s tools. Given a call's job and the call, it waits until the driver has reached that call.
    _await_driver: Callable[[Any, Any], Awaitable[None]] | None = None
    # Its `reconcile` stops what a crash left running, so a call that is aborted or given up needs that too.
    _reconciles_on_stop = False

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature | None = None,
        *,
        name: str | None = None,
        description: str | None = None,
        replay: Replay = "unsafe",
        approval: bool | Predicate = False,
        approval_timeout: float | None = None,
        timeout: float | None = None,
        retries: int = 0,
        retry: Retry | None = None,
        rate_per_second: float | None = None,
        reconcile: Callable[..., Any] | None = None,
        on_interrupt: Literal["report", "hold"] = "report",
        prepare: Callable[[dict[str, Any]], Any] | None = None,
        lenient: bool = False,
        concurrency: int | None = None,
        alone: bool = False,
        callers: Callers = "any",
        deferred: bool = False,
        needs: Sequence[Any] = (),
        version: int = 1,
        migrations: Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"A tool is a function, not {function!r}. To name one, write @tool(name=...).")
        self.name = check_name("A tool's name", name or getattr(function, "__name__", None))
        self.function = function
        self.signature = signature or signature_of(function, self.name)
        self.spec = ToolSpec(self.name, description or self.signature.description, self.signature.parameters)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.replay = replay
        self.approval = marked(approval, 1) if callable(approval) else approval
        self.approval_timeout = approval_timeout
        self.timeout = timeout
        self.retries = retries
        self.retry = retry
        self.rate_per_second = rate_per_second
        self.reconcile = reconcile
        self.reconcile_takes_context = reconcile is not None and takes_context(reconcile, type_hints(reconcile))
        self.on_interrupt = on_interrupt
        self.prepare = prepare
        self.lenient = lenient
        self.concurrency = concurrency
        self.alone = alone
        self.callers = callers
        self.deferred = deferred
        # The tools, tasks and agents that it uses, which an application then need not list.
        self.needs = tuple(needs)
        self.version = version
        self.migrations = migrations or {}
        self.value_type = _value_type(self.signature.returns)
        self.__doc__ = function.__doc__
        self._check()
        if retries:
            self.retry = Retry(retries + 1)

    def _check(self) -> None:
        problems = {
            f"replay is 'unsafe', 'idempotent' or 'safe', not {self.replay!r}": self.replay not in get_args(Replay),
            f"callers is 'any', 'model' or 'tools', not {self.callers!r}": self.callers not in get_args(Callers),
            "on_interrupt is 'report' or 'hold'": self.on_interrupt not in ("report", "hold"),
            "retries could repeat an unsafe tool's effect. Drop them, or declare replay='idempotent' or 'safe'": (
                self.retries > 0 and self.replay == "unsafe"
            ),
            "reconcile and on_interrupt are for unsafe tools; a replay-safe one simply runs again": (
                self.replay != "unsafe" and (self.reconcile is not None or self.on_interrupt == "hold")
            ),
            f"approval is True, False or a function of the call, not {self.approval!r}": not (
                isinstance(self.approval, bool) or callable(self.approval)
            ),
            f"reconcile must take the tool's arguments by name: {', '.join(self.signature.names)}": (
                not self._reconcile_fits()
            ),
            "retries can't be negative": self.retries < 0,
            f"retry is a Retry, as in retry=Retry(3), not {self.retry!r}": not isinstance(self.retry, Retry | None),
            "retries=n means retry=Retry(n + 1), so give only one of them": self.retries > 0 and self.retry is not None,
            "an unsafe tool is tried again only after NoEffect, so its Retry takes no `on`. Raise NoEffect where "
            "nothing happened, or declare replay='idempotent' or 'safe'": (
                self.replay == "unsafe" and isinstance(self.retry, Retry) and self.retry.on is not Retry.on
            ),
            "rate_per_second must be positive": self.rate_per_second is not None and not self.rate_per_second > 0,
            "timeout must be positive": self.timeout is not None and not self.timeout > 0,
            "approval_timeout is a positive number of seconds, or None to wait for good": (
                self.approval_timeout is not None and not 0 < self.approval_timeout < float("inf")
            ),
            "versions start at 1, and migrations[n] leads from version n to n + 1": (
                self.version < 1 or not set(self.migrations) <= set(range(1, self.version))
            ),
            "concurrency must be at least 1": self.concurrency is not None and self.concurrency < 1,
            "a generator can't be a tool. Stream with ctx.write() instead": (
                inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function)
            ),
        }
        for problem, present in problems.items():
            if present:
                raise ValueError(f"Tool {self.name}: {problem}.")

    def _migrated(self, arguments: msgspec.Raw, version: int, limits: Limits) -> msgspec.Raw:
        """Arguments that were stored at some version, in today's shape, or `CannotMigrate`."""
        if version == self.version:
            return arguments
        try:
            upgraded = upgrade(decode(arguments), version, self.version, self.migrations)
            if not isinstance(upgraded, dict):
                raise CannotUpgrade("a migration must return the arguments")
            return msgspec.Raw(encode(upgraded, limits, what="the migrated arguments"))
        except (CannotUpgrade, InvalidValue) as error:
            raise CannotMigrate(f"its call of {self.name} can't be upgraded: {error}") from error

    def _reconcile_fits(self) -> bool:
        """Whether `reconcile` takes the tool's arguments. It is first called after a crash, too late to learn that."""
        if self.reconcile is None or not self.signature.names:
            return True
        context = [None] * self.reconcile_takes_context
        try:
            inspect.signature(self.reconcile).bind(*context, **dict.fromkeys(self.signature.names))
        except TypeError:
            return False
        return True

    @staticmethod
    def from_schema(
        function: Callable[[Context[Any], dict[str, Any]], Any],
        parameters: dict[str, Any],
        validate: Callable[[dict[str, Any]], object],
        **options: Unpack[ToolOptions],
    ) -> Tool[..., Any]:
        """A tool of `function(ctx, arguments)` whose schema is given. `validate` raises `ValueError` to refuse."""
        return Tool(function, signature_from_schema(parameters, validate), **options)

    def bind(self, *args: P.args, **kwargs: P.kwargs) -> BoundCall[R]:
        """This tool with its arguments, for `ctx.call` or `ctx.start`, which then know its result's type."""
        named = dict(zip(self.signature.names, args, strict=False))
        if len(named) < len(args) or not named.keys().isdisjoint(kwargs):
            raise TypeError(f"{self.name}.bind() takes {', '.join(self.signature.names) or 'nothing'}, each once.")
        return BoundCall(self, named | kwargs)

    def __call__(
        self: Tool[..., Any, Callable[Given, Returned]], *args: Given.args, **kwargs: Given.kwargs
    ) -> Returned:
        """Call the function itself, with no durability: for its own unit tests."""
        returned: Returned = self.function(*args, **kwargs)
        return returned

    def __repr__(self) -> str:
        return f"<Tool {self.name}, {self.replay}>"


def _value_type(returns: Any) -> Any:
    """The type as which a caller gets the value: plain JSON, unless the annotation says how to read it back."""
    if returns is type(None) or ToolOutput in (returns, *get_args(returns)):
        return Any
    try:
        msgspec.json.Decoder(returns)
    except (TypeError, NameError):
        return Any
    return returns
