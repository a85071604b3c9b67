"""The lines that carry the promise.

Each function is named with a pattern, and those of its lines that match are mutated. `ALL` matches every one.
"""

ALL = ""

LINES = {
    "perdure.core.states": {
        "progressed": ALL,
        "mark": ALL,
        "is_suspect": ALL,
        "give_up": ALL,
        "conclude": ALL,
        "child_ended": ALL,
        "signalled": ALL,
        "phase": ALL,
        "recover": ALL,
    },
    "perdure.core.commit": {
        "Commit.require_sync": ALL,
        "Commit.create": "doubt|stall",
        "Commit.progress": ALL,
        "Commit.conclude": "marks",
        "Commit.end": "sync|woken",
        "_may_be_a_repeat": ALL,
    },
    "perdure.core.core": {"Core.host_commit": "sync", "Core.ended": "sync"},
    "perdure.core.writer": {
        "Writer.__init__": "_synced",
        "Writer.flush": ALL,
        "Writer.insist": ALL,
        "Writer._store": "_synced",
    },
    "perdure.core.job": {
        "Job.marked": ALL,
        "Job.commit": ALL,
        "Job.stored": ALL,
        "Job.admit": ALL,
        "Job.save": ALL,
        "Job.put_step": ALL,
        "Job.progress": r"commit\.progress",
        "Job.begin_effect": ALL,
        "Job.join": ALL,
        "Job.wait": r"stored\(|_review\(|self\.task\.status",
    },
    "perdure.core.scheduler": {
        "Scheduler.notice": "marked|abort",
        "Scheduler._start": "restart|give_up|isolate|marked|job.stored|states.start|job.phase",
        "Scheduler.close": "sync|put_all",
    },
    "perdure.core.steps": {
        "check_same": ALL,
        "Steps.key": "key is|side_task|admit|_positions",
        "Steps._once": ALL,
        "Steps.spawn": "job.steps|put_step|check_same|stored",
        "Steps.transaction": "job.steps|put_step|stored",
    },
    "perdure.core.signals": {"send": "earlier|sync|stored", "receive": "EXPIRED|job.stored"},
    "perdure.core.transactions": {"transaction": "sync"},
    "perdure.agent.calls.table": {"next_move": ALL},
    "perdure.agent.calls.active": {
        "ActiveCall.intend": "safe|key|sync|untouched",
        "ActiveCall.repeats_unknown": ALL,
    },
    "perdure.agent.calls.gates": {
        "_hooked": "Block|Refused|_validate|for hook",
        "_asked": "required|repeats|unsafe|for outer",
        "_ask": "sync|phase|put_step",
        "screen": ALL,
        "screen_edit": "repeat|_hooked",
        "_is_free": ALL,
        "admit": "_is_free|intend",
    },
    "perdure.agent.calls.nested": {
        "Asked.handle": ALL,
        "Asked._find_or_admit": r"stored|step\.name|job\.admit|put_step",
        "find_or_start_subagent": "job.steps|replays|put_step|check_same|stored|bequeath",
    },
    "perdure.agent.calls.kind": {
        "ToolKind.replays": ALL,
        "ToolKind.stop": "untouched",
        "ToolKind.suspended": ALL,
        "_reconciled": "Happened|DidNotHappen|_forget_answers",
        "_store_intent": "admit|intend|save|stored",
    },
    "perdure.agent.calls.invocation": {
        "attempt": r"if function is|admit|untouched|unsafe|begin_effect",
        "plan_retry": r"unsafe|cleared|job\.progress",
    },
    "perdure.agent.runs.kind": {"RunKind._conclude": "sync"},
    "perdure.agent.inputs.spawning": {"spawn_for_host": "task is not None|check_same|sync|stored"},
    "perdure.agent.inputs.submissions": {"Inputs.submit": "stored|sync|earlier|request_id is None"},
}

# Only for speed: a mutant whose name matches a key first meets the tests whose ids match the value.
LIKELY_KILLERS = {
    "^states": "test_restart_count|test_state_table",
    "sync|flush": "sync",
    "stored|flush|join|_review|_synced|sync=": "test_stored_first",
    "restart|progress|suspect|give_up|isolate|woken|_start|Job.save": "restart_count|given_up|progress|restart_limit",
    "mark|abort|insist|job.admit|Job.admit": "abort",
    "doubt|_may_be|BACKUP": "test_doubt",
    "repeats|bequeath": "repeat",
    "^steps|check_same|step.name|earlier": "key|rerun",
    "^signals": "test_signals",
    "^table": "test_table",
    "^gates": "test_gates|test_approvals",
    "_ask:|screen_edit": "expir|edit",
    "untouched|suspended|closing|close": "close|not_run",
    "token_hex": "characters|key",
    "_is_free|gates.admit": "nothing_in_its_way",
    "for outer": "unsafe_caller",
    "Job.commit|Steps.key": "test_stopped_code|cleanup|on_abort|position",
    "Job.wait|_start:": "stored_as_running",
    "woken": "wakes",
    "submit|signals.send|spawn_for_host": "told_is_stored",
    "_asked": "inner_repeats",
    "_store_intent": "no_intent",
    "isolate|is_suspect": "suspects",
    "Job.admit": "test_undo|abort_mark",
    "states.conclude": "failure_aborts",
    "patient": "test_full_disk",
    "attempt:.*admit": "no_tool_is_entered",
    "in_doubt|plan_retry": "test_retries",
    "begin_effect|has_effect|attempt:.*unsafe": "locked",
    "reconcile": "reconcil|investigat|held",
    "subagent": "subagent",
}

# Mutants that change no result, by the name that a run prints, each with the reason.
EQUIVALENT = {
    'job.Job.wait: if not self.waiters or self.task.status != "running":': (
        "It only reviews the status and waits for queued commits more often, and both are harmless at any time."
    ),
    'gates._ask: again = call.state.asked_again - (call.state.phase == "approval")': (
        "The number only gives each asking a signal of its own, which counting down does as well."
    ),
}
