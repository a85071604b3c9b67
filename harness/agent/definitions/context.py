"""What a tool or task can ask of the harness."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, Generic, Literal, overload
from uuid import UUID

from typing_extensions import TypeForm, TypeVar

from perdure.agent.definitions.handles import CallHandle, Submission, TaskHandle
from perdure.agent.definitions.task import TaskDefinition
from perdure.agent.definitions.tool import BoundCall, Tool
from perdure.agent.values.artifacts import Artifact
from perdure.agent.values.hooks import RunInfo
from perdure.agent.values.outcomes import Output, RunResult
from perdure.agent.values.results import Content, ToolOutput, ToolResult
from perdure.agent.values.schedules import OnBusy, ScheduleRecord
from perdure.agent.values.signatures import Injected
from perdure.core.documents import Document
from perdure.core.transactions import Transaction

if TYPE_CHECKING:
    from perdure.agent.definitions.agent import Agent

T = TypeVar("T")
R = TypeVar("R")
Deps = TypeVar("Deps", covariant=True, default=object)
Pending = Coroutine[Any, Any, T]
Json = bool | int | float | str | list["Json"] | dict[str, "Json"] | None
# What comes back from JSON as it went in, and what comes back as text.
Plain = TypeVar("Plain", bool, int, float, str, None, list[str], list[int])
Textual = date | UUID
UndoTool = str | Tool[..., Any] | BoundCall[Any] | None


class Context(Injected, ABC, Generic[Deps]):
    """What a tool or task can ask of the harness: durable steps, other calls, and ways to show its progress.

    A tool gets one if its first parameter is annotated with it, and a `@task` always does. Code that may rerun does so
    from its top, and each durable operation then gives back what was stored under its key. An operation without a key
    takes its position among those like it, at the moment it is invoked.

    `task_id` identifies this call or task in the store, and `call_id` in its turn. `conversation_id` is None outside a
    conversation. `idempotency_key` is the same on every rerun and retry of one call; a safe tool has none.
    `Context[Deps]` says what type `deps` has. A hook or an approval predicate can take one too, but only to read.
    """

    task_id: str
    call_id: str
    conversation_id: str | None
    idempotency_key: str | None

    @property
    @abstractmethod
    def deps(self) -> Deps:
        """What the application's `lifespan` yielded, such as its clients. It is never stored."""

    @property
    @abstractmethod
    def root_conversation_id(self) -> str | None:
        """The conversation at the top of this work: `conversation_id`, except in a subagent."""

    @property
    @abstractmethod
    def cancelled(self) -> bool:
        """Whether the work should stop. A plain `def` tool, which can't be cancelled, can look here."""

    @property
    @abstractmethod
    def run(self) -> RunInfo | None:
        """The run that this work is part of, or None outside one."""

    @property
    @abstractmethod
    def run_id(self) -> str | None:
        """The id of `run`, or None outside a run."""

    @property
    @abstractmethod
    def sandbox_id(self) -> str | None:
        """The id of the run's sandbox, or None if it has none."""

    @property
    @abstractmethod
    def tools(self) -> Mapping[str, Tool[..., Any] | None]:
        """The tools that this conversation's agent has now, by name. One that `chat.configure` took away is None.

        `call` reaches that too, so look here first if it is a model that chooses the tool.
        """

    @abstractmethod
    def now(self) -> float:
        """The time on the harness's clock, in seconds since the epoch. It differs on a rerun: keep it with `memo`."""

    @abstractmethod
    async def document(self, document: Document[T], owner: str | None = None, *, key: str | None = None) -> T:
        """A copy of a document to read: by default this conversation's or this task's, as its scope says.

        It is as it is now, which may differ on a rerun. To change one, use `transaction`.
        """

    @abstractmethod
    def write(self, text: str) -> None:
        """Stream output. It is the result of a tool that returns nothing or raises."""

    @abstractmethod
    def diagnostic(
        self, message: str, *, severity: Literal["info", "warning", "error"] = "warning", code: str = "note"
    ) -> None:
        """Add a note to the result."""

    @abstractmethod
    async def details(self, value: Any) -> None:
        """Set what a UI shows of this call. Returns once that, and the output so far, is stored."""

    @overload
    def call(
        self, tool: BoundCall[ToolOutput], *, key: str | None = None, progress: bool = True, undo: UndoTool = None
    ) -> Pending[ToolResult[Any]]: ...
    @overload
    def call(
        self, tool: BoundCall[R], *, key: str | None = None, progress: bool = True, undo: UndoTool = None
    ) -> Pending[ToolResult[R]]: ...
    @overload
    def call(
        self,
        tool: str | Tool[..., Any],
        arguments: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        progress: bool = True,
        undo: UndoTool = None,
    ) -> Pending[ToolResult[Any]]: ...
    @abstractmethod
    def call(
        self, tool: Any, arguments: Any = None, *, key: str | None = None, progress: bool = True, undo: UndoTool = None
    ) -> Any:
        """Call another tool durably. Its errors are returned, not raised.

        `undo` is called if this call finishes and its caller then fails or is aborted. Unless it is bound, it gets
        those of this call's arguments that it names, and this call's value if it has a parameter `result`.
        """

    @overload
    def start(
        self, tool: BoundCall[ToolOutput], *, key: str | None = None, progress: bool = True, undo: UndoTool = None
    ) -> Pending[CallHandle[Any]]: ...
    @overload
    def start(
        self, tool: BoundCall[R], *, key: str | None = None, progress: bool = True, undo: UndoTool = None
    ) -> Pending[CallHandle[R]]: ...
    @overload
    def start(
        self,
        tool: str | Tool[..., Any],
        arguments: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        progress: bool = True,
        undo: UndoTool = None,
    ) -> Pending[CallHandle[Any]]: ...
    @abstractmethod
    def start(
        self, tool: Any, arguments: Any = None, *, key: str | None = None, progress: bool = True, undo: UndoTool = None
    ) -> Any:
        """As `call`, but returns once the call is admitted. It is aborted if it outlasts its caller."""

    @abstractmethod
    def subagent(
        self, agent: Agent[Output] | str, content: Content, *, key: str | None = None, name: str | None = None
    ) -> Pending[RunResult[Output]]:
        """Have an agent answer in a conversation of its own, which is aborted with this call.

        With a `name`, this conversation's later calls under that name go back to the same one, with its history.
        """

    @abstractmethod
    def start_subagent(
        self, agent: Agent[Output] | str, content: Content, *, key: str | None = None, name: str | None = None
    ) -> Pending[Submission[Output]]:
        """Start a subagent in the background, where it outlives this call. `name` is as for `subagent`."""

    @overload
    async def memo(self, key: str, function: Callable[[], Awaitable[Plain]]) -> Plain: ...
    @overload
    async def memo(self, key: str, function: Callable[[], Plain]) -> Plain: ...
    @overload
    async def memo(self, key: str, function: Callable[[], Textual | Awaitable[Textual]]) -> str: ...
    @overload
    async def memo(self, key: str, function: Callable[[], object]) -> Json: ...
    @overload
    async def memo(self, key: str, function: Callable[[], object], *, type: TypeForm[T]) -> T: ...
    @abstractmethod
    async def memo(self, key: str, function: Callable[[], object], *, type: Any = Any) -> Any:
        """Run a function, plain or async, at least once, and give its first stored value on every rerun.

        The value comes back as JSON, the first time too, unless `type` says how to read it: `datetime.now` gives a
        `str`, and with `type=datetime` a `datetime`.
        """

    @abstractmethod
    def sleep(self, seconds: float, *, key: str | None = None) -> Pending[None]:
        """Wait until a deadline that is set the first time, and kept across restarts."""

    @overload
    async def wait_signal(self, key: str, *, timeout: float | None = None) -> Json: ...
    @overload
    async def wait_signal(self, key: str, type: TypeForm[T], *, timeout: float | None = None) -> T: ...
    @abstractmethod
    async def wait_signal(self, key: str, type: Any = Any, *, timeout: float | None = None) -> Any:
        """Wait for the value sent with `harness.signal(task_id, key, value)`, as `type` or else as JSON.

        It raises `TimeoutError` after `timeout` seconds. A rerun gets the same value, or the same error.
        """

    @abstractmethod
    def spawn(
        self, task: TaskDefinition[T, R], input: T, *, key: str | None = None, background: bool = False
    ) -> Pending[TaskHandle[R]]:
        """Start a task that this one owns. It must end before this one does, unless it is in the background."""

    @abstractmethod
    def schedule(
        self,
        when: str | datetime,
        content: Content,
        *,
        timezone: str = "UTC",
        key: str | None = None,
        when_busy: OnBusy = "follow_up",
    ) -> Pending[TaskHandle[None]]:
        """Submit an input to this conversation at each tick of a cron expression, or once at a datetime."""

    @abstractmethod
    def schedules(self) -> list[ScheduleRecord]:
        """This conversation's schedules as they are now. Use `memo` for an answer that a rerun must share."""

    @abstractmethod
    async def unschedule(self, id: str) -> None:
        """End one of this conversation's schedules, unless it has ended already. Another's raises `NotFound`."""

    @overload
    def transaction(
        self, function: Callable[[Transaction], Awaitable[Plain]], *, key: str | None = None
    ) -> Pending[Plain]: ...
    @overload
    def transaction(self, function: Callable[[Transaction], Plain], *, key: str | None = None) -> Pending[Plain]: ...
    @overload
    def transaction(
        self, function: Callable[[Transaction], Textual | Awaitable[Textual]], *, key: str | None = None
    ) -> Pending[str]: ...
    @overload
    def transaction(self, function: Callable[[Transaction], object], *, key: str | None = None) -> Pending[Json]: ...
    @overload
    def transaction(
        self, function: Callable[[Transaction], object], *, key: str | None = None, type: TypeForm[T]
    ) -> Pending[T]: ...
    @abstractmethod
    def transaction(self, function: Callable[[Transaction], object], *, key: str | None = None, type: Any = Any) -> Any:
        """Apply the writes of `function(tx)`, plain or async, exactly once, and give its stored result.

        The result comes back as JSON, unless `type` says how to read it. The function can take no durable step.
        """

    @abstractmethod
    def save_artifacts(self, *saved: Artifact, key: str | None = None) -> Pending[None]:
        """Store artifacts of this conversation, once."""

    @property
    @abstractmethod
    def checkpoint(self) -> Any:
        """What `save` last stored, or None."""

    @abstractmethod
    async def save(self, checkpoint: Any, *, forget: bool = False) -> None:
        """Store a `@task`'s checkpoint, which a restart finds in `checkpoint`. A tool uses `memo` instead.

        With `forget`, the same commit deletes the steps taken so far, so that an endless task stays small. A restart
        must then skip them all by the checkpoint: one that it takes again is a new step.
        """
