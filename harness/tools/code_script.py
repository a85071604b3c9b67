"""One run of a script, whose calls are nested calls.

After a crash the script runs again from its top. All that it learns from outside comes in turns, and each turn is a
memo: which calls had ended and in what order, the time, and the tools within reach. So a rerun makes the same calls in
the same order, also under `gather`, and finds each under its number. One that doesn't is stopped.
"""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

from msgspec import Raw, Struct

from perdure.agent.definitions.agent import AnyTool
from perdure.agent.definitions.context import Context
from perdure.agent.definitions.handles import CallHandle
from perdure.agent.values.messages import Diagnostic, Text
from perdure.agent.values.results import ToolOutput, ToolResult, error
from perdure.core import values
from perdure.core.errors import InvalidValue, KeyConflict, LimitExceeded
from perdure.core.limits import Limits
from perdure.tools.code_interpreter import Bounds, Interpreter, ScriptCall, ScriptFailed
from perdure.tools.code_signatures import function_names

_SHOWN_CHARACTERS = 200
# Of the calls that failed and had no effect, which a script may well expect.
_SHOWN_FAILURES = 10
# The oldest of a large `gather`. Each turn begins its waits anew, so watching all would take quadratic time.
_WATCHED_CALLS = 64
_NOT_JSON = (InvalidValue, LimitExceeded, TypeError, ValueError, RecursionError)
_DIVERGED = "It ran differently after a restart, and was stopped so that it repeats nothing."


class _Turn(Struct, frozen=True, omit_defaults=True):
    ended: list[int]
    now: float
    # None if they are as in the turn before.
    tools: list[str] | None = None


class Script:
    def __init__(self, ctx: Context, within_reach: Callable[[], Mapping[str, AnyTool]]) -> None:
        self._ctx = ctx
        self._within_reach = within_reach
        self._tools: list[str] = []
        self._functions: dict[str, str] = {}
        self._calls: dict[int, ScriptCall] = {}
        self._results: dict[int, ToolResult[Any]] = {}
        # The calls that the script has no answer to. One that was never admitted has no handle.
        self._open: dict[int, CallHandle[Any] | None] = {}
        # What each call asks for, and those of these that the script may not ask for again.
        self._meanings: dict[int, set[bytes]] = {}
        self._unknown: set[bytes] = set()
        # The calls that were under way when one was cut off, and so may be too. True once that has been looked into.
        self._suspects: dict[int, bool] = {}

    async def run(self, code: str, bounds: Bounds) -> ToolOutput:
        interpreter = Interpreter(code, bounds, await self._ctx.memo("seed", lambda: secrets.randbits(63)))
        failures = []
        try:
            with closing(interpreter):
                await self._interpret(interpreter)
        except ScriptFailed as failure:
            failures.append(error("tool_error", f"The script failed.\n{failure}"))
        # Leaving now would abort the calls that are under way, and make their effects unknown.
        for number in self._open:
            await self._result(number)
        notes = [*failures, *self._notes(failed=bool(failures))]
        printed = interpreter.printed.removesuffix("\n")
        text, value = ("", None) if interpreter.value is None and (failures or printed) else _shown(interpreter.value)
        return ToolOutput([printed, text], value=value, is_error=bool(failures), diagnostics=notes)

    async def _interpret(self, interpreter: Interpreter) -> None:
        for number in itertools.count():
            turn = await self._ctx.memo(f"turn-{number}", self._next_turn, type=_Turn)
            if turn.tools is not None:
                self._tools, self._functions = turn.tools, function_names(turn.tools)
            answers = {ended: await self._answer(ended) for ended in turn.ended}
            for call in await interpreter.advance(answers, self._functions, turn.now):
                await self._start(call)
            if interpreter.has_ended:
                return
            if not self._open:
                raise ScriptFailed("It waits for something that will never come.")

    async def _next_turn(self) -> _Turn:
        if len(self._open) == 1:
            # In the tool's own asyncio task, so that a restart leaves the script alone until this call has ended.
            await self._result(*self._open)
        elif self._open and all(self._open.values()):
            await self._first_result()
        ended, tools = [number for number in self._open if number in self._results], list(self._within_reach())
        return _Turn(ended, self._ctx.now(), None if tools == self._tools else tools)

    async def _first_result(self) -> None:
        """No wait outlasts this, or the harness would take a script that computes to be waiting for a person."""
        all_begun = False

        def stop_watching() -> None:
            for watcher in watchers:
                if watcher is not asyncio.current_task():
                    watcher.cancel()

        async def watch(number: int) -> None:
            await self._result(number)
            if all_begun:
                stop_watching()

        watchers = [asyncio.create_task(watch(number)) for number in itertools.islice(self._open, _WATCHED_CALLS)]
        try:
            # All those that have ended already come in one turn.
            await asyncio.sleep(0)
            all_begun = True
            if not any(watcher.done() for watcher in watchers):
                await asyncio.wait(watchers, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stop_watching()
        for outcome in await asyncio.gather(*watchers, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def _result(self, number: int) -> ToolResult[Any]:
        if number not in self._results and (handle := self._open[number]):
            self._results[number] = await handle.wait()
        return self._results[number]

    async def _start(self, call: ScriptCall) -> None:
        number, name = call.number, self._functions[call.function]
        tool, handle = self._within_reach().get(name), None
        try:
            given = Raw(values.encode(call.arguments, Limits(), what=f"The call of {name}", canonical=True))
            # Also as it is written, since its tool's server may be away for one call and back for its repeat.
            spellings = [given, tool.signature.meaning(given)] if tool else [given]
            self._meanings[number] = {values.encode([name, each], Limits(), canonical=True) for each in spellings}
            # A user's tool is trusted to retry, but a model's script may not have read the error.
            if self._meanings[number] & self._unknown:
                self._results[number] = _not_run(name, "the same call may have had its effect already. Check first.")
            else:
                await self._clear_suspects()
                handle = await self._ctx.start(tool or name, call.arguments, key=f"call-{number}")
        except _NOT_JSON as problem:
            self._results[number] = _not_run(name, str(problem))
        except KeyConflict:
            raise ScriptFailed(_DIVERGED) from None
        self._calls[number], self._open[number] = call, handle

    async def _clear_suspects(self) -> None:
        """A `gather` raises at its first error, and a fallback mustn't get ahead of the news of the other calls."""
        for number, is_cleared in self._suspects.items():
            if not is_cleared and (handle := self._open.get(number)):
                await self._result(number)
                if handle._was_cut_off:
                    handle._guard_repeats()
                self._suspects[number] = True

    async def _answer(self, number: int) -> Any:
        """The value or the exception that the script gets for a call."""
        if number not in self._open:
            raise ScriptFailed(_DIVERGED)
        result = await self._result(number)
        handle = self._open.pop(number)
        if result.effect == "unknown" or (result.is_error and result.effect == "happened"):
            self._unknown |= self._meanings[number]
            if handle and handle._was_cut_off:
                if not self._suspects.get(number):
                    # A fallback could reach the same effect through another tool.
                    handle._guard_repeats()
                    self._suspects = dict.fromkeys(self._open, False) | self._suspects
                # A retry loop around several calls would answer this accident by making all of them again.
                for made, meanings in self._meanings.items():
                    if made in self._open or self._results[made].effect != "none":
                        self._unknown |= meanings
        return RuntimeError(result.text) if result.is_error else values.plain(result.value)

    def _notes(self, failed: bool) -> Iterator[Diagnostic]:
        """The harness names calls by their ids, and the model must know which person or file each was about."""
        results = sorted(self._results.items())
        unknown = [self._described(n) for n, result in results if result.effect == "unknown"]
        done = [
            self._described(n) for n, result in results if result.effect == "happened" and (failed or result.is_error)
        ]
        refused = [self._described(n) for n, result in results if result.effect == "none" and result.is_error]
        for code, heading, lines in (
            ("script_failures", f"Calls that failed with no effect: {len(refused):,}", refused[:_SHOWN_FAILURES]),
            ("effects_finished", "Calls that had their effect, and must not be repeated:", done),
            ("effects_unknown", "Calls whose effect is unknown. Check before you repeat one:", unknown),
        ):
            if lines:
                yield Diagnostic("warning", code, "\n".join([heading, *lines]))

    def _described(self, number: int) -> str:
        call, result = self._calls[number], self._results[number]
        arguments = ", ".join(
            f"{name}={_as_python(value):.{_SHOWN_CHARACTERS}}" for name, value in call.arguments.items()
        )
        why = f": {result.text:.{_SHOWN_CHARACTERS}}" if result.is_error else ""
        return f"- call-{number}, line {call.line}, {call.function}({arguments}){why}"


def _not_run(name: str, why: str) -> ToolResult[Any]:
    return ToolResult(task_id=None, is_error=True, content=(Text(f"Tool {name} was not run: {why}"),))


def _shown(value: Any) -> tuple[str, Any]:
    """A script's last expression as text and as a value. That it isn't JSON is no reason to fail finished work."""
    try:
        return values.render(value, Limits(), "The result"), values.decode(values.encode(value, Limits()))
    except _NOT_JSON:
        return _as_python(value), None


def _as_python(value: Any) -> str:
    try:
        return repr(value)
    except (RecursionError, ValueError):
        return "<too large to show>"
