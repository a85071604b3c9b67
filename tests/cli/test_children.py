"""A tool's children are its own, and a hang-up is a request to stop. All in real processes."""

import shutil
import signal
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def parent(folder, monkeypatch):
    shutil.copy(Path(__file__).with_name("parent.py"), folder)
    monkeypatch.setenv("PERDURE_APP", "parent.py:agent")


@pytest.mark.parametrize(
    ("tool", "result"), [("terminate", "-15"), ("pool", "4"), ("fork", "[7, true]"), ("fork_and_return", "0")]
)
def test_child_of_a_tool_neither_stops_its_host_nor_goes_on_as_one(spawn, tool, result):
    host = spawn("run", f"{tool} async_{tool} timed_{tool}")
    out, err = host.communicate(timeout=30)
    assert (host.returncode, out.splitlines()[-1:]) == (0, [" | ".join([result] * 3)]), err


def test_forked_child_that_awaits_runs_none_of_its_parents_work(spawn, effects):
    _, err = spawn("run", "fork_and_await pay").communicate(timeout=30)
    assert (effects(), "A forked child can't await" in err) == (["paid"], True)


def test_exit_in_a_task_that_a_tool_started_is_that_tools_error(spawn):
    host = spawn("run", "exit_beside")
    assert ("called sys.exit(3)" in host.communicate(timeout=30)[0], host.returncode) == (True, 0)


@pytest.mark.parametrize("ignored", [False, True], ids=["plain", "under nohup"])
def test_hang_up_lets_an_unsafe_tool_finish(spawn, perdure, ignored):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if ignored else signal.SIG_DFL)
    host = spawn("run", "slow", "-c", "main")
    signal.signal(signal.SIGHUP, before)
    assert host.stdout.readline() == "working\n"
    host.send_signal(signal.SIGHUP)
    if not ignored:
        assert any("Stopping" in line for line in host.stderr)
        # A terminal that closes and its shell each send one.
        host.send_signal(signal.SIGHUP)
    host.communicate("paid\n", timeout=30)
    assert host.returncode == (0 if ignored else 128 + signal.SIGHUP)
    assert [each["text"] for each in perdure("show", "main", "--json").json if each["role"] == "tool"] == ["paid"]


def test_serve_begins_its_close_before_a_tool_hears_that_the_signal_killed_its_program(spawn, perdure):
    host = spawn("serve", "--port", "0")
    assert host.stdout.readline().startswith("Open")
    perdure("send", "main", "deploy")
    assert host.stdout.readline() == "working\n"
    host.send_signal(signal.SIGTERM)
    host.communicate(timeout=30)
    assert spawn("resume").wait(timeout=30) == 0
    (result,) = [each["text"] for each in perdure("show", "main", "--json").json if each["role"] == "tool"]
    assert "Its effect is unknown" in result
