import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tools.kit import caller, is_alive, until

from perdure import system
from perdure.system.posix import _belongs_to_call
from perdure.testing import call, reply
from perdure.tools import shell_tool


@pytest.fixture
async def use(tmp_path):
    async with caller(shell_tool(tmp_path, approval=False)) as use:
        yield use


async def test_command_runs_in_the_root_with_no_input_and_both_streams_are_kept(use, tmp_path):
    result = await use("shell", command=r"cat; pwd; printf 'caf\303\251 \377\n' >&2")
    assert (result.text, result.is_error) == (f"{tmp_path.resolve()}\ncafé \ufffd\n", False)


async def test_failure_gives_the_output_and_the_status(use):
    result = await use("shell", command="echo so far; exit 3")
    assert result.is_error and "so far" in result.text and "status 3" in result.text
    assert result.details == {"exit_status": 3}
    assert "printed nothing" in (await use("shell", command="true")).text


async def test_provider_keys_are_not_passed_on(use, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
    monkeypatch.setenv("COLOUR", "blue")
    assert (await use("shell", command="echo $OPENAI_API_KEY/$COLOUR")).text == "/blue\n"


async def test_background_child_does_not_hold_up_the_call_and_can_go_on_printing(use, tmp_path):
    os.mkfifo(tmp_path / "go")
    result = await use("shell", command="(cat go; seq 100000 && touch survived) & echo started")
    assert result.text == "started\n"
    await asyncio.to_thread((tmp_path / "go").write_text, "late\n")
    await until((tmp_path / "survived").exists)


async def test_endless_output_is_bounded_and_keeps_its_end(use):
    result = await use("shell", command="seq 1000000")
    assert result.text.endswith("999999\n1000000\n") and len(result.text) < 50_000
    assert "characters of output were dropped" in result.text
    stored = await use.chat.read_output(f"{result.task_id}.stream", limit=10_000_000)
    assert stored.startswith("1\n2\n") and len(stored) < 1_100_000


async def test_timeout_kills_the_group_and_the_effect_is_unknown(use, tmp_path):
    result = await use("shell", command="sleep 600 & echo $! > child; wait", timeout=0.5)
    assert result.diagnostics[-1].code == "timeout" and "effect is unknown" in result.text
    assert [effect.state for effect in result.effects] == ["unknown"]
    await until(lambda: not is_alive(int((tmp_path / "child").read_text())))


@pytest.mark.parametrize("more", [{"timeout": 1}, {"timeout": "1"}, {}])
async def test_repeat_with_only_another_timeout_needs_approval(tmp_path, more):
    tries = [reply(call("shell", {"command": "sleep 2", **each})) for each in ({"timeout": 0.01}, more)]
    async with caller(shell_tool(tmp_path, approval=False), model=[*tries, "done"]) as use:
        result = await (await use.chat.submit("Go")).wait()
    assert [approval.reason for approval in result.approvals] == ["repeat"]


@pytest.mark.parametrize("victim", ["$$", "$PPID"], ids=["shell", "leader"])
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
async def test_command_that_a_signal_kills_has_an_unknown_effect_and_leaves_nothing_running(use, victim, name):
    submission, shown = await use.start_until_output("shell", command=f"sleep 600 & echo {victim} $!; wait")
    killed, child = map(int, shown.split())
    os.kill(killed, signal.Signals[name])
    await submission.wait()
    result = await use.last_result()
    assert name in result.text and [effect.state for effect in result.effects] == ["unknown"]
    await until(lambda: not is_alive(child))


@pytest.mark.parametrize("status", [1, 128, 129, 141, 255])
async def test_any_other_failure_is_a_plain_error(use, status):
    assert [effect.state for effect in (await use("shell", command=f"exit {status}")).effects] == ["failed"]


async def test_abort_kills_the_group_even_if_it_ignores_termination(use):
    submission, child = await use.start_until_output("shell", command="trap '' TERM; sleep 600 & echo $!; wait")
    await submission.abort()
    assert (await submission.wait()).reason == "aborted"
    assert "effect is unknown" in (await use.last_result()).text
    await until(lambda: not is_alive(int(child)))


HOST = """
import asyncio, sys
from tools.kit import caller
from perdure.tools import shell_tool

async def main():
    async with caller(shell_tool(".", approval=False), store="store.db") as use:
        submission, child = await use.start_until_output("shell", command="echo x >> ran; sleep 600 & echo $!; wait")
        print(child, flush=True)
        await submission.wait()

asyncio.run(main())
"""


@pytest.mark.parametrize("ending", ["interrupted", "aborted"])
async def test_group_left_by_a_crash_is_stopped_at_recovery_and_not_rerun(tmp_path, store, ending):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen([sys.executable, "-c", HOST], cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as host:
        child = int(host.stdout.readline())
        host.kill()
    try:
        assert is_alive(child)
        async with caller(shell_tool(tmp_path, approval=False), store=store, resume=False) as use:
            if ending == "aborted":
                await use.chat.abort()
            await use.harness.resume()
            await use.harness.idle()
            told = (await use.last_result()).text
        assert f"was {ending}" in told and "effect is unknown" in told and "has now been stopped" in told
        await until(lambda: not is_alive(child))
        assert (tmp_path / "ran").read_text() == "x\n"
    finally:
        if is_alive(child):
            os.kill(child, signal.SIGKILL)


def test_group_is_not_taken_for_a_calls_by_its_id_alone():
    environment = os.environ | {"PERDURE_SHELL_CALL": "mine"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=environment, start_new_session=True) as group:
        assert _belongs_to_call(group.pid, "mine")
        assert not _belongs_to_call(group.pid, "another")
        assert not _belongs_to_call(os.getpgid(0), "mine")


async def test_group_whose_environment_is_hidden_is_known_by_its_leader(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.Process.environ", lambda _: {})
    group = await system.Group.start("true", tmp_path, {}, subprocess.DEVNULL, "mine")
    assert not await system.stop_leftovers(group.leader.pid, "another")
    assert await system.stop_leftovers(group.leader.pid, "mine")
    assert await group.leader.wait() == -signal.SIGTERM
