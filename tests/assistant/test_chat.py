import json
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from assistant.kit import PERDURE, obey, order
from models.server import chat_stream, chunk, http_error, sse
from tools.kit import is_alive, until

CTRL_C, UP = "\x03", "\x1b[A"


def test_answers_stream_stay_text_and_ctrl_c_aborts_the_run_only(chats, server):
    stalled = sse(chunk(content="Once \x1b]0;title\x07upon"), then="stall")
    server.answers[:] = [stalled, obey]
    screen = chats.on_terminal()
    screen.enter("A story")
    screen.expect(r"Once \x1b]0;title\x07upon")
    screen.press(CTRL_C)
    screen.expect("Aborted.")
    screen.enter(f"{UP}, shorter")
    screen.expect("Heard: ")
    screen.expect("A story, shorter")
    screen.enter("/new")
    screen.expect("Started afresh.")
    screen.enter("Hello")
    screen.expect("Heard: Hello")
    assert [message["role"] for message in server.requests[-1].body["messages"]] == ["system", "user"]
    screen.prompt()
    screen.press(CTRL_C)
    screen.expect("Ctrl-D to leave")
    assert screen.leave() == 0
    assert termios.tcgetattr(screen.slave)[3] & termios.ECHO


def test_approvals_show_the_diff_or_command_and_only_an_answer_to_them_counts(chats, server):
    (chats.folder / "list.txt").write_text("eggs\nmilk\n")
    screen = chats.on_terminal()
    screen.enter(order("edit", path="list.txt", old="milk", new="honey"))
    screen.expect("-milk")
    screen.expect("+honey")
    screen.enter("y")
    screen.expect("Heard: Edited")
    assert (chats.folder / "list.txt").read_text() == "eggs\nhoney\n"

    screen.enter(order("shell", command="touch made", timeout=5) + "\ry")
    screen.expect("for up to 5 seconds")
    screen.expect("$ touch made")
    screen.enter("use another name")
    screen.expect("Heard: Tool shell was not run: a person denied the call: use another name")
    assert not (chats.folder / "made").exists()

    screen.enter(order("ask_user", question="Which?", choices=["tea", "coffee"]))
    screen.expect("2. coffee")
    screen.enter("2")
    screen.expect("Heard: coffee")

    screen.enter(order("write", path="new.txt", content="hi"))
    screen.expect("+hi")
    screen.prompt()
    (waiting,) = json.loads(chats.perdure("approvals", "--json").stdout)
    chats.perdure("approve", waiting["task_id"])
    screen.expect("Heard: Wrote 2 bytes")


async def test_chat_killed_in_a_command_picks_up_without_running_it_again(chats):
    screen = chats.on_terminal("--yes")
    screen.enter(order("shell", command="echo $$ >> ran; echo $((6 * 7)) so far; exec sleep 600"))
    screen.expect("42 so far")
    screen.process.kill()
    screen.process.wait()

    screen = chats.on_terminal("--yes")
    screen.expect("It was cut off in shell(")
    screen.expect("Heard: ")
    screen.expect("Its effect is unknown")
    assert screen.leave() == 0
    (pid,) = (chats.folder / "ran").read_text().split()
    await until(lambda: not is_alive(int(pid)))


def test_input_from_elsewhere_is_answered_and_the_half_typed_line_is_kept(chats):
    screen = chats.on_terminal()
    screen.enter(order("remind", text="Tea", in_minutes=0.0001))
    screen.expect("Heard: [Reminder] Tea")
    screen.prompt()
    screen.press("half")
    screen.expect("half")
    chats.perdure("send", "main", "From afar")
    screen.expect("Heard: From afar")
    screen.enter(" done")
    screen.expect("Heard: half done")


def test_ctrl_c_spares_what_is_queued_behind_the_run(chats):
    screen = chats.on_terminal()
    screen.enter(order("shell", command="touch made"))
    screen.expect("$ touch made")
    screen.prompt()
    # It queues as a reminder does that comes due meanwhile, and the chat shows neither.
    chats.perdure("send", "main", "From afar")
    screen.press(CTRL_C)
    screen.expect("Aborted.")
    screen.enter("Hello")
    screen.expect("Heard: Hello")
    assert b"Heard: From afar" in screen.output and not (chats.folder / "made").exists()


def test_pipe_gets_only_answers_and_a_waiting_call_keeps_to_its_folder(chats, tmp_path):
    first = chats.piped(f"\ufeffone\r\n\r\n{order('write', path='f', content='x')}")
    assert (first.returncode, first.stdout) == (3, "Heard: one\n")
    elsewhere = chats.piped("y\n", cwd=tmp_path)
    assert elsewhere.returncode == 2 and str(chats.folder) in elsewhere.stderr
    back = chats.piped("y\n")
    assert (back.returncode, back.stdout) == (0, "Heard: Wrote 1 byte to f.\n")
    assert list(tmp_path.rglob("f")) == [chats.folder / "f"]


@pytest.mark.parametrize(("number", "later"), [(signal.SIGINT, ""), (signal.SIGTERM, "Heard: Hello\n")])
def test_piped_chat_is_aborted_by_an_interrupt_and_suspended_by_termination(chats, server, number, later):
    server.answers[:] = [sse(chunk(content="Once\n"), then="stall"), obey]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PERDURE, "chat"], cwd=chats.folder, env=chats.environment, bufsize=0, **pipes) as chat:
        chat.stdin.write(b"Hello\n")
        assert chat.stdout.readline() == b"Once\n"
        chat.send_signal(number)
        assert chat.wait() == 128 + number and b"Traceback" not in chat.stderr.read()
    assert chats.piped("").stdout == later


def test_piped_chat_exits_at_an_interrupt_and_keeps_what_is_queued(chats, server):
    server.answers[:] = [sse(chunk(content="Once\n"), then="stall")] * 2
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PERDURE, "chat"], cwd=chats.folder, env=chats.environment, bufsize=0, **pipes) as chat:
        try:
            chat.stdin.write(b"Hello\n")
            assert chat.stdout.readline() == b"Once\n"
            chats.perdure("send", "main", "From afar")
            chat.send_signal(signal.SIGINT)
            assert chat.wait(timeout=30) == 130
        finally:
            chat.kill()
    server.answers[:] = [obey] * 2
    assert "Heard: From afar" in chats.piped("").stdout


def test_model_error_is_a_line_and_the_run_can_be_continued(chats, server):
    server.answers[:] = [http_error(400, {"error": {"message": "Not today"}}), chat_stream(chunk(content="Now."))]
    shown = chats.piped("Hello\n/continue\n")
    assert (shown.returncode, shown.stdout) == (1, "Now.\n")
    assert "Not today" in shown.stderr and "Traceback" not in shown.stderr


def test_a_script_calls_built_in_tools_and_a_servers_which_are_found_by_searching(chats, server):
    fixture = str(Path(__file__).parents[1] / "tools" / "mcp_fixture.py")
    servers = {"mcpServers": {"fix": {"command": sys.executable, "args": [fixture]}}}
    (chats.folder / "mcp.json").write_text(json.dumps(servers))
    code = "await write(path='who.txt', content=str(await fix_whoami()))\n'who.txt' in await list_()"
    lines = [order("tool_search", query="whoami"), order("run_code", code=code), "y", "y", ""]
    shown = chats.piped("\n".join(lines), "--mcp", "mcp.json", "--code", "--tool-search")
    assert shown.stdout.endswith("Heard: true\n") and shown.stderr.count("Allow?") == 2
    assert "pid" in (chats.folder / "who.txt").read_text()
    first, *_, last = ([tool["function"]["name"] for tool in each.body["tools"]] for each in server.requests)
    assert first[-2:] == ["run_code", "tool_search"] and last == [*first, "fix_whoami"]


def test_missing_model_or_broken_mcp_file_is_explained_before_a_store_is_made(chats, store):
    (chats.folder / "mcp.json").write_text('{\n"mcpServers": {,}}')
    broken = chats.piped("", "--mcp", "mcp.json")
    assert broken.returncode == 1 and broken.stderr.startswith("Error: mcp.json, line 2:")
    del chats.environment["PERDURE_MODEL"]
    unset = chats.piped("")
    assert unset.returncode == 2 and "--model" in unset.stderr and unset.stderr.count("\n") <= 2
    assert not store.exists()


HELD_APP = """
import os
from perdure import Agent, tool
from perdure.testing import ScriptedModel, call, reply

@tool(on_interrupt="hold")
def pay() -> str:
    os.kill(os.getpid(), 9)

script = lambda request: reply(request.messages[-1].text) if request.turn else reply(call("pay"))
agent = Agent(ScriptedModel(script), tools=[pay])
"""


def test_applications_held_call_is_put_to_the_person_and_not_to_the_wrong_assistant(chats):
    (chats.folder / "shop.py").write_text(HELD_APP)
    assert chats.piped("Pay\n", "--app", "shop.py:agent").returncode == -9
    assert "Nothing was run" in chats.piped("").stderr
    back = chats.piped("perhaps\ny\n", "--app", "shop.py:agent")
    assert (back.returncode, back.stdout) == (0, "Tool pay was interrupted, and a person confirmed that it happened.\n")


NESTED_APP = """
import os
from pathlib import Path
from perdure import Agent, Context, tool
from perdure.testing import ScriptedModel, call, reply

@tool(on_interrupt="hold")
def pay() -> int:
    is_first = not Path("paid").exists()
    with open("paid", "a") as paid:
        paid.write("once ")
    return os.kill(os.getpid(), 9) if is_first else 1041

@tool(replay="safe", needs=[pay])
async def settle(ctx: Context) -> str:
    result = await ctx.call(pay.bind())
    if result.is_error:
        result = await ctx.call(pay.bind())
    return f"Receipt: {result.unwrap()}"

script = lambda request: reply(request.messages[-1].text) if request.turn else reply(call("settle"))
agent = Agent(ScriptedModel(script), tools=[settle])
"""


@pytest.mark.parametrize("by", ["chat", "resolve"])
def test_a_nested_call_that_a_person_confirms_succeeds_whatever_its_tool_returns(chats, store, by):
    (chats.folder / "shop.py").write_text(NESTED_APP)
    assert chats.piped("Pay\n", "--app", "shop.py:agent").returncode == -9
    if by == "resolve":
        chats.piped("", "--app", "shop.py:agent")
        assert chats.perdure("resolve", "t3", "--happened", "--store", store).returncode == 0
    back = chats.piped("y\n" if by == "chat" else "", "--app", "shop.py:agent")
    assert ((chats.folder / "paid").read_text(), back.stdout) == ("once ", "Receipt: None\n")
