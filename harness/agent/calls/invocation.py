"""Running a tool's function: on the loop or a thread, under its timeout, with its retries."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from perdure.agent.calls.active import ActiveCall
from perdure.agent.calls.context import TaskContext
from perdure.agent.calls.gates import ScreenAgain
from perdure.agent.definitions.agent import AnyTool
from perdure.agent.values.messages import Diagnostic
from perdure.agent.values.results import SUMMARY_CHARACTERS, UNKNOWN_EFFECT
from perdure.agent.values.retries import NoEffect, delay
from perdure.core import offspring, threads
from perdure.core.countdown import TimedOut
from perdure.core.errors import comes_of_close, comes_of_kill, describe
from perdure.core.job import Job
from perdure.core.values import clean


class ToolRaised(Exception):
    """The tool's own failure, as its `__cause__`."""


async def invoke(job: Job, call: ActiveCall, tool: AnyTool) -> Any:
    """What one attempt of the tool returned, or `ToolRaised` or `TimedOut`."""
    arguments = tool.signature.decode(call.state.arguments) if call.decoded is None else call.decoded
    call.decoded = None
    return await attempt(job, call, tool, tool.function, tool.signature.takes_context, arguments)


def lost_sight(notes: Iterable[Diagnostic]) -> bool:
    """Whether a tool says itself that it can't tell what its attempt did."""
    return any(note.code in ("interrupted", "timeout") for note in notes)


def plan_retry(job: Job, call: ActiveCall, tool: AnyTool, error: BaseException) -> bool:
    """Store when a failed attempt is to be made again. False if it isn't."""
    retry, failures, had_no_effect = tool.retry, call.state.retries + 1, isinstance(error, NoEffect)
    if retry is None or not (had_no_effect or (tool.replay != "unsafe" and isinstance(error, retry.on))):
        return False
    if retry.attempts is not None and failures >= retry.attempts:
        return False
    seconds = delay(retry, failures, error, seed=f"{job.id} {job.task.created_at}")
    notes = call.progress.diagnostics if call.progress and not had_no_effect else ()
    # The next attempt retraces this one, and may come further.
    job.put_off(None)
    with job.commit() as commit:
        call.save(
            job,
            commit,
            phase="cleared" if had_no_effect and not call.in_doubt else "started",
            retries=failures,
            timed_out=call.state.timed_out or isinstance(error, TimeoutError) or lost_sight(notes),
            retry_at=job.core.clock.now() + seconds,
            error=clean(describe(error))[:SUMMARY_CHARACTERS],
        )
        call.drop_progress(commit)
        # The attempt didn't kill the process, and a long outage mustn't add up crashes that had other causes.
        job.progress(commit)
    return True


async def attempt(
    job: Job,
    call: ActiveCall,
    tool: AnyTool,
    function: Callable[..., Any],
    with_context: bool,
    arguments: Any,
    prefix: str = "",
) -> Any:
    is_async = tool.is_async if function is tool.function else inspect.iscoroutinefunction(function)
    context = (
        TaskContext(job, call.scope, call.calls, call, on_thread=not is_async, prefix=prefix) if with_context else None
    )
    bound = partial(function, context, **arguments) if context else partial(function, **arguments)

    def work() -> Any:
        # Not earlier: under a timeout this is a turn of the loop later, and a close may have begun since.
        if function is tool.function:
            job.admit()
            call.untouched = False
            if call.state.replay == "unsafe":
                job.begin_effect()
        return bound() if is_async else on_thread(job, call.state.name, bound, context)

    unfinished: threads.Unfinished = {}
    threads.unfinished.set(unfinished)
    timed_out = False
    try:
        if tool.timeout is None:
            return await work()
        return await job.within(tool.timeout, work, context.time_out if context else lambda: None)
    except TimedOut:
        timed_out = True
        raise
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        offspring.end_if_forked(job.core.pid)
        if job.interrupted or offspring.hosts_exit_in(error):
            raise
        # The signal that closes the harness, such as Ctrl-C, also kills the programs that a tool has started.
        may_be_cut_off = job.core.closing and (job.has_effect or comes_of_close(error))
        if may_be_cut_off and not isinstance(error, NoEffect | ScreenAgain):
            # The close has cut it off, perhaps after its effect. A failure could be repeated with no approval.
            job.revoke()
            raise asyncio.CancelledError from None
        if call.state.replay != "unsafe":
            await job.expect_close_after(error)
        # A task group's wrapper says nothing of what went wrong.
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
            if isinstance(error, NoEffect):
                # It speaks for one task of the group, and the others may have had their effects.
                error = RuntimeError(f"one of its asyncio tasks failed: {error}")
        # A host such as uvicorn closes the harness only some time after the signal.
        may_have_effect = function is tool.function and call.state.replay != "safe" and not isinstance(error, NoEffect)
        if may_have_effect and comes_of_kill(error):
            call.streaming().note(Diagnostic("warning", "interrupted", f"Its program was cut off. {UNKNOWN_EFFECT}"))
        raise ToolRaised from error
    finally:
        offspring.end_if_forked(job.core.pid)
        # What a tool leaves running when it ends by itself is its own affair, and may be meant to last.
        if unfinished and (timed_out or job.interrupted):
            threads.leave_behind(job, unfinished)
        if context is not None:
            context.end()


async def on_thread(job: Job, name: str, function: Callable[[], Any], context: TaskContext | None = None) -> Any:
    """The result of a tool's plain function, which runs on a thread of its own."""
    # A thread can't be stopped, so no other writer may recover this call while it could still have its effect.
    on_exit = job.core.storage.keep_locked() if job.has_effect else lambda: None
    finished = _start_thread(function, f"perdure {name}", on_exit)
    while not finished.done():
        try:
            await asyncio.shield(finished)
        except asyncio.CancelledError:
            # After a mark the thread has its time to return a result, like any other code.
            if job.revoked or not job.cancelled:
                job.keep_permits_until(finished)
                raise
    result = finished.result()()
    # A plain function that wraps an async one has only made its coroutine so far.
    if inspect.isawaitable(result):
        if context is not None:
            context.leave_thread()
        return await result
    return result


def _start_thread(
    function: Callable[[], Any], name: str, on_exit: Callable[[], None]
) -> asyncio.Future[Callable[[], Any]]:
    """The future gives a function that returns what `function` returned, or raises what it raised."""
    loop, host = asyncio.get_running_loop(), offspring.process_id()
    future: asyncio.Future[Callable[[], Any]] = loop.create_future()

    def work() -> None:
        result: Any = None
        failure: BaseException | None = None
        try:
            result = function()
        except StopIteration as error:
            failure = RuntimeError(f"the function raised {error!r}")
        except BaseException as error:
            offspring.end_if_forked(host)
            failure = error
        finally:
            offspring.end_if_forked(host)
            on_exit()

        def outcome() -> Any:
            if failure is not None:
                raise failure
            return result

        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
            loop.call_soon_threadsafe(future.set_result, outcome)

    try:
        threading.Thread(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True).start()
    except RuntimeError:
        on_exit()
        raise
    return future
