"""Tool calls in progress."""

from __future__ import annotations

import secrets
import threading
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from perdure.agent.definitions.agent import AnyTool
from perdure.agent.inputs import notices
from perdure.agent.inputs.submissions import Inputs
from perdure.agent.live import progress
from perdure.agent.live.progress import Progress
from perdure.agent.records import pages
from perdure.agent.records.calls import (
    CallInput,
    CallState,
    NestedInput,
    NoticeInput,
    plain,
    shows_progress,
)
from perdure.agent.records.effects import any_call_of, unknown_around
from perdure.agent.records.runs import run_above
from perdure.agent.services.catalog import Scope
from perdure.agent.values.hooks import Call, Parent
from perdure.core.clock import thousandths
from perdure.core.commit import Commit
from perdure.core.errors import InvalidValue, describe
from perdure.core.job import Job

# A tool's first writes may come from several threads at once.
_first_write = threading.Lock()


class Calls(NamedTuple):
    """The calls that this process runs, by their tasks' ids, and the inputs by which they start subagents."""

    active: dict[str, ActiveCall]
    inputs: Inputs


class ActiveCall:
    """What this process knows of a live call beyond its record."""

    # Its intent is this process's, and the tool hasn't been entered: so far it certainly has had no effect.
    untouched = False
    # An earlier attempt, in this process or another, may have had the effect.
    in_doubt = False
    # The arguments, decoded for the tool, if a gate has done that already.
    decoded: dict[str, Any] | None = None
    progress: Progress | None = None
    # When this process entered the tool.
    began: float | None = None

    def __init__(self, calls: Calls, scope: Scope, id: str, owner: str, input: CallInput, state: CallState) -> None:
        self.calls = calls
        self.core = scope.core
        self.owner = owner
        self.scope = scope
        self.id = id
        self.input = input
        self.state = state
        self.nested = isinstance(input, NestedInput)
        self.tool: AnyTool | None = scope.tool_of(input, state)

    def view(self, arguments: Raw | None = None) -> Call:
        input = self.input
        run = run_above(self.core.tree, self.id)
        return Call(
            name=self.state.name,
            arguments=plain(self.state.arguments if arguments is None else arguments),
            call_id=input.call_id,
            task_id=self.id,
            conversation_id=self.scope.conversation_id,
            run_id=run.id if run else None,
            parent=Parent(input.parent, input.parent_call_id) if isinstance(input, NestedInput) else None,
        )

    def streaming(self) -> Progress:
        if self.progress is None:
            shown = shows_progress(self.input)
            with _first_write:
                self.progress = self.progress or Progress(self.core, self.id, shown, self._show)
        return self.progress

    def _show(self, delta: str, size: int) -> None:
        self.scope.live.call_updated(self.scope.conversation_id, self.id, delta, size)

    def drop_progress(self, commit: Commit) -> None:
        """Forget what an earlier attempt streamed."""
        if self.progress is not None:
            self.progress.close()
            self.progress = None
            commit.retire(pages.scope_of(pages.stream_id(self.id)))
            commit.put_step(self.id, progress.STEP, None)
            commit.after(self.scope.live.call_updated, self.scope.conversation_id, self.id, "", 0, True)

    def save(self, job: Job, commit: Commit, **changes: Any) -> None:
        """Store a changed state. That is no progress, or a call that crashes after each save would never end."""
        task = job.task
        self.state = replace(self.state, **changes)
        commit.checkpoint(task, self.state)
        if changes.get("phase") in ("approval", "held"):
            notices.post_approval(commit, self.scope, self.id, self.state)

    def rewrite(self, arguments: Raw) -> None:
        if arguments != self.state.arguments:
            self.state = replace(self.state.with_arguments(arguments), made=self.state.as_made)

    def keep(self, decoded: dict[str, Any]) -> None:
        self.decoded = decoded

    def misfit(self, tool: AnyTool, arguments: Raw) -> str | None:
        """What is wrong with some arguments, if anything. Good ones are kept, decoded, for the tool."""
        try:
            self.keep(tool.signature.decode(arguments))
        except Exception as error:
            return str(error) if isinstance(error, InvalidValue) else describe(error)
        return None

    def intend(self, commit: Commit, tool: AnyTool) -> None:
        """Take the state that says the tool may have run. The commit must store it before the tool is entered."""
        state, key = self.state, None
        if (tool.signature.varies or state.made_up) and self.decoded is not None:
            state = replace(state, made_up=state.notes_on(self.decoded, tool.signature))
        if tool.replay != "safe":
            key = state.key or secrets.token_hex(16)
            if self.scope.catalog.toolbox.source_of(tool):
                state = replace(state, known_by=state.fingerprints(tool))
            # Synced first: after a power cut, a lost intent would let the effect happen twice.
            commit.require_sync()
        self.untouched = not state.may_have_run
        # An unsafe tool is entered again only if it is known to have had no effect.
        self.in_doubt = state.may_have_run and tool.replay != "unsafe"
        is_retry = state.retry_at is not None and state.phase != "held"
        self.state = replace(
            state,
            phase="started",
            reason=None,
            replay=tool.replay,
            key=key,
            started_at=(is_retry and state.started_at) or thousandths(self.core.clock.now()),
            reruns=state.reruns + (state.has_started and not is_retry),
            retry_at=None,
        )

    async def is_moot(self) -> bool:
        return isinstance(self.input, NoticeInput) and await notices.is_moot(self.core, self.input)

    def repeats_unknown(self) -> set[str]:
        """The fingerprints by which a model has already been told that the effect of this very call is unknown."""
        unknown = self.unknown_around()
        own = (any_call_of(self.state.name), *self.state.fingerprints(self.tool)) if unknown else ()
        return set(own).intersection(unknown)

    def repeats_below(self) -> list[str]:
        """The fingerprints of the tools whose effects an earlier call like this one left unknown below it."""
        unknown = self.unknown_around()
        own = self.state.fingerprints(self.tool) if unknown else ()
        return [each.removeprefix(mine) for mine in own for each in unknown if each.startswith(mine) and each != mine]

    def unknown_around(self) -> tuple[str, ...]:
        caller = self.core.tree.tasks.get(self.owner)
        return unknown_around(self.core, caller) if caller else ()
