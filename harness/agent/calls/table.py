"""The table of a tool call: from its stored state and the facts about its tool to its next move, with no I/O.

    admitted ──screen──> approval ──"run"──> started ──> its result
        └──────── nobody need be asked ───────^  │ ^
    cleared ──────────────────────────────────┘  │ └─ rerun: its tool allows that, or it had no effect
                                                 └──> held: cut off, until a person says what happened

`started` is the intent: from there on the tool may have had its effect. A call is found in that phase only after a
crash or a close cut it off. `cleared` is an intent that was taken back: by a close before the tool was entered, or
because the tool said `NoEffect`. A call waits for its next attempt in that phase, or else as `started`.

An approval with other arguments passes the gates again. One that expires, or that a new message supersedes, refuses
the call, as a denial does.

Recovery carries these moves out. The dry run, `status` and the page only put them into words.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from perdure.agent.definitions.tool import Tool
from perdure.agent.records.calls import CallState
from perdure.agent.values.results import Replay

Move = Literal[
    "screen",  # Pass the gates, which may refuse the call, or make it wait for approval.
    "await_approval",
    "screen_edit",  # Pass them again, with the arguments that a person gave.
    "start",
    "rerun",
    "reconcile",  # Ask the tool's `reconcile` whether the effect happened.
    "hold",  # Store that a person must say whether it happened.
    "await_verdict",
    # These end the call without running it.
    "take_result",
    "refuse_denied",
    "refuse_expired",
    "refuse_superseded",
    "refuse_unavailable",
    "refuse_invalid",
    "report_unknown",
    "report_no_effect",
    "drop",  # It is a notice that asks for a decision, which is no longer wanted.
]
# What the gates, `reconcile` or a person said. Of a call that was cut off, `run` means that it had no effect,
# and any other but `result` that they can't tell.
Verdict = Literal["run", "edit", "deny", "result", "expired", "superseded"]
_REFUSALS: dict[Verdict | None, Move] = {
    "deny": "refuse_denied",
    "expired": "refuse_expired",
    "superseded": "refuse_superseded",
}


class Facts(Struct, frozen=True, gc=False):
    """What today's code says of a call. `replay` is None if it has no such tool."""

    replay: Replay | None
    # The stored arguments are valid for the tool.
    fits: bool = True
    reconciles: bool = False
    holds: bool = False
    # The one fact that is the store's: nobody needs this call any more.
    moot: bool = False


def next_move(state: CallState, facts: Facts, verdict: Verdict | None = None) -> Move:
    """What a call does next. `verdict` is what was said since it came into its phase, if anything was."""
    if facts.moot:
        return "drop"
    if verdict == "result":
        return "take_result"
    if not state.has_started:
        if verdict in _REFUSALS:
            return _REFUSALS[verdict]
        if facts.replay is None:
            return "refuse_unavailable"
        if verdict == "edit":
            return "screen_edit"
        if verdict is None and state.phase != "cleared":
            return "screen" if state.phase == "admitted" else "await_approval"
        return "start" if facts.fits else "refuse_invalid"
    runnable = facts.replay is not None and facts.fits
    if verdict == "run":
        return "rerun" if runnable else "report_no_effect"
    if state.phase == "held":
        return "await_verdict" if verdict is None else "report_unknown"
    # Both the stored policy and today's must allow it.
    if verdict is None and runnable and "unsafe" not in (state.replay, facts.replay):
        return "rerun"
    if verdict is None and runnable and facts.reconciles:
        return "reconcile"
    return "hold" if facts.holds else "report_unknown"


def facts_of(
    tool: Tool[..., object] | None, state: CallState, keep: Callable[[Any], None] = lambda _: None, moot: bool = False
) -> Facts:
    """The facts of a call. `keep` is given arguments that fit, so the tool runs with the very ones checked."""
    if tool is None:
        return Facts(None, moot=moot)
    try:
        keep(state.decoded(tool.signature))
        fits = True
    except Exception:
        fits = False
    return Facts(tool.replay, fits, tool.reconcile is not None, tool.on_interrupt == "hold", moot)


def likely_move(state: CallState) -> Move:
    """The next move as the store alone tells it, taking the tool to be as it was."""
    return next_move(state, Facts(state.replay))
