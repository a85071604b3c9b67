"""The wiring: an application's services and kinds of task, put together on a core."""

from collections.abc import Callable
from functools import partial
from typing import Any

from perdure.agent.calls.active import ActiveCall, Calls
from perdure.agent.calls.context import HookContext
from perdure.agent.calls.kind import ToolKind
from perdure.agent.calls.tasks import AppTask
from perdure.agent.definitions.app import App
from perdure.agent.inputs.schedules import ScheduleKind
from perdure.agent.inputs.submissions import Inputs
from perdure.agent.live.tracing import Tracer
from perdure.agent.live.view import Live
from perdure.agent.records.effects import task_ended
from perdure.agent.runs.compaction import CompactionKind
from perdure.agent.runs.kind import RunKind
from perdure.agent.services.catalog import Catalog
from perdure.agent.services.transcripts import Transcripts
from perdure.agent.values.model import Model
from perdure.core import offspring, threads
from perdure.core.core import Core
from perdure.core.errors import HarnessClosed
from perdure.storage.records import StoredEntry


class Runtime:
    """An open application. Only the host's side holds this: everything below takes the services that it uses."""

    def __init__(self, core: Core, app: App, resolve_model: Callable[[str], Model]) -> None:
        self.core = core
        self._stop_supervising: Callable[[], None] = lambda: None
        self._stop_following: Callable[[], None] = lambda: None
        self.calls: dict[str, ActiveCall] = {}
        self.live = Live(core, self.calls)
        self.catalog = Catalog(core, self.live, app, resolve_model)
        self.transcripts = Transcripts(core)
        self.inputs = Inputs(self.catalog, self.transcripts)

    async def open(self) -> None:
        self._stop_supervising = offspring.supervise(self.core.loop)
        self._stop_following = threads.follow(self.core.loop)
        catalog, transcripts, app = self.catalog, self.transcripts, self.catalog.app
        for agent in app.agents.values():
            catalog.models(agent.model)
        calls, tracer = Calls(self.calls, self.inputs), Tracer(self.core, app.tracing)
        catalog.hook_context = partial(HookContext, calls)
        kinds = [
            RunKind(catalog, calls, transcripts, tracer),
            ToolKind(catalog, calls, tracer),
            CompactionKind(catalog, transcripts, tracer),
            ScheduleKind(self.core),
            *(AppTask(catalog, calls, definition) for definition in app.tasks.values()),
        ]
        await self.core.load(kinds, self._entry_stored, self.live.document_stored, partial(task_ended, self.core))
        self.live.opened()
        await catalog.toolbox.open()

    def _entry_stored(self, entry: StoredEntry, value: Any) -> None:
        self.transcripts.entry_stored(entry, value)
        self.live.entry_stored(entry)

    async def close(self, grace: float) -> None:
        """Suspend the work, and store what it leaves. The caller closes the storage."""
        core = self.core
        core.begin_closing()
        try:
            await core.scheduler.close(grace)
            streaming = [call.progress for call in self.calls.values() if call.progress is not None]
            for progress in streaming:
                if core.failure is None and progress.shown:
                    await progress.store()
                progress.close()
            if core.failure is None:
                await core.flush(patient=True)
        finally:
            self._stop_supervising()
            self._stop_following()
            core.fail(HarnessClosed("The harness is closed. Open the store again to go on."))
            await core.writer.stop()
            await self.catalog.close()
