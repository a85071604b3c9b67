"""`perdure acp` as a real process, driven by the ACP SDK's own client."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager

import acp
import pytest
from acp import schema
from serve.rig import APP, PERDURE, effects

from perdure import connect
from perdure.cli.folders import settle_folder
from perdure.serve.acp_agent import EditorAgent


def text_block(text):
    return schema.TextContentBlock(type="text", text=text)


def image_block(data, media_type):
    return schema.ImageContentBlock(type="image", data=data, mime_type=media_type)


class Editor:
    def __init__(self):
        self.updates = []
        self.questions = asyncio.Queue()
        self._changed = asyncio.Condition()

    async def session_update(self, session_id, update, **rest):
        self.updates.append(update)
        async with self._changed:
            self._changed.notify_all()

    async def request_permission(self, session_id, tool_call, options, **rest):
        answer = asyncio.get_running_loop().create_future()
        self.questions.put_nowait((tool_call, {option.name: option.option_id for option in options}, answer))
        return schema.RequestPermissionResponse(outcome=await answer)

    async def choose(self, name):
        tool_call, options, answer = await self.questions.get()
        answer.set_result(schema.AllowedOutcome(outcome="selected", option_id=options[name]))
        return tool_call

    async def until(self, holds):
        async with asyncio.timeout(30), self._changed:
            await self._changed.wait_for(holds)

    def text(self, kind="agent_message_chunk"):
        return "".join(update.content.text for update in self.updates if update.session_update == kind)

    def calls(self):
        """By id: the status that the editor would show, and the text."""
        shown = {}
        for update in self.updates:
            if update.session_update == "tool_call":
                assert update.tool_call_id not in shown
                shown[update.tool_call_id] = update.status, ""
            elif update.session_update == "tool_call_update":
                text = "".join(part.content.text for part in update.content or ())
                shown[update.tool_call_id] = update.status, text or shown[update.tool_call_id][1]
        return shown

    def say(self, session, text):
        return asyncio.create_task(self.agent.prompt(session_id=session, prompt=[text_block(text)]))


@pytest.fixture
def open_editor(tmp_path, store):
    @asynccontextmanager
    async def opened(*application):
        editor = Editor()
        command = [*PERDURE, "acp", "--store", str(store), *(application or ("--app", APP))]
        spawned = acp.spawn_agent_process(editor, *command, cwd=tmp_path, transport_kwargs={"stderr": None})
        async with spawned as (editor.agent, editor.process):
            hello = await editor.agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
            assert hello.agent_capabilities.load_session
            yield editor

    return opened


async def new_session(editor, **options):
    editor.updates.clear()
    return (await editor.agent.new_session(cwd="/", **{"mcp_servers": []} | options)).session_id


async def test_prompts_stream_and_loading_replays_them_once(open_editor, tmp_path):
    async with open_editor() as editor:
        session = await new_session(editor)
        prompt = editor.say(session, "slow")
        await editor.until(lambda: editor.text() == "The first half, ")
        (tmp_path / "text").touch()
        assert (await prompt).stop_reason == "end_turn"
        assert editor.text() == "The first half, and the second."
        await editor.say(session, "think")
        assert editor.text("agent_thought_chunk") == "Hmm."
        assert editor.text("user_message_chunk") == ""

        editor.updates.clear()
        await editor.agent.load_session(cwd="/", session_id=session, mcp_servers=[])
        replayed = [update.content.text for update in editor.updates]
        assert replayed == ["slow", "The first half, and the second.", "think", "Hmm.", "Thought."]

        session = await new_session(editor)
        await editor.agent.prompt(session_id=session, prompt=[text_block("look"), image_block("AAAA", "image/png")])
        await editor.say(session, "flaky")
        assert editor.text() == "You said: look and a pictureVoid words\n\n(That reply was cut off.)\n\nYou said: flaky"
    assert editor.process.returncode == 0


async def test_approvals_are_permission_requests(open_editor, tmp_path):
    async with open_editor() as editor:
        session = await new_session(editor)
        asked = []
        choices = [("mail", "Deny"), ("mail", "Approve"), ("digest", "Approve"), ("question", "blue")]
        for text, choice in [*choices, ("delegate", "Approve")]:
            prompt = editor.say(session, text)
            asked.append(await editor.choose(choice))
            assert (await prompt).stop_reason == "end_turn"
    assert effects(tmp_path) == ["mail to ada", "mail to nested", "mail to ada"]
    assert asked.pop().title == "send_email ada"
    assert asked[0].raw_input == {"to": "ada"}
    # The model used one id for all its calls, and the protocol wants each to have its own.
    assert [call.tool_call_id for call in asked] == ["c1", "c1~2", "c1~3/1", "c1~4"]
    calls = editor.calls()
    assert calls.pop("c1")[0] == "failed"
    assert calls == {
        "c1~2": ("completed", "Sent to ada."),
        "c1~3": ("completed", "Sent to nested."),
        "c1~3/1": ("completed", "Sent to nested."),
        "c1~4": ("completed", "blue"),
        "c1~5": ("completed", "Result: Sent to ada."),
    }


async def test_cancel_aborts_a_reply_or_a_call_that_awaits_permission(open_editor, tmp_path):
    async with open_editor() as editor:
        session = await new_session(editor)
        prompt = editor.say(session, "slow")
        await editor.until(editor.text)
        await editor.agent.cancel(session_id=session)
        assert (await prompt).stop_reason == "cancelled"

        prompt = editor.say(session, "mail")
        *_, answer = await editor.questions.get()
        answer.set_result(schema.DeniedOutcome(outcome="cancelled"))
        await editor.agent.cancel(session_id=session)
        assert (await prompt).stop_reason == "cancelled"
        assert editor.calls()["c1"][0] == "failed"
        assert (await editor.say(session, "hello")).stop_reason == "end_turn"
    assert effects(tmp_path) == []


@pytest.mark.parametrize("by", ["cancel", "permission"])
async def test_cancel_ends_the_editors_prompts_and_spares_other_queued_inputs(open_editor, store, tmp_path, by):
    async with open_editor() as editor:
        session, control = await new_session(editor), connect(store)
        prompts = [editor.say(session, "mail")]
        *_, answer = await editor.questions.get()
        prompts.append(editor.say(session, "mail"))
        # It queues as a reminder does that comes due meanwhile, and the editor is shown neither.
        other = await control.send(session, "hello")
        while len(await control.tasks(kind="perdure.run")) < 3:
            pass
        if by == "cancel":
            await editor.agent.cancel(session_id=session)
        else:
            answer.set_result(schema.DeniedOutcome(outcome="cancelled"))
        assert [(await prompt).stop_reason for prompt in prompts] == ["cancelled"] * 2
        assert (await control.wait(other)).text == "You said: hello"
    assert effects(tmp_path) == []


async def test_cancel_that_follows_its_cancelled_permission_spares_the_next_run(open_editor, store, tmp_path):
    async with open_editor() as editor:
        session, control = await new_session(editor), connect(store)

        async def cancel_permission():
            *_, answer = await editor.questions.get()
            other = await control.send(session, "slow")
            editor.updates.clear()
            answer.set_result(schema.DeniedOutcome(outcome="cancelled"))
            await editor.until(lambda: "The first half" in editor.text())
            return other

        prompts = [editor.say(session, "mail")]
        other = await cancel_permission()
        # A new prompt is cancelled, though no cancel came with the last permission.
        prompts.append(editor.say(session, "hello"))
        while len(await control.tasks(kind="perdure.run")) < 3:
            pass
        await editor.agent.cancel(session_id=session)
        assert (await control.wait(other)).reason == "aborted"

        prompts.append(editor.say(session, "mail"))
        other = await cancel_permission()
        await editor.agent.cancel(session_id=session)
        # Its answer comes after the cancel has been read.
        await new_session(editor)
        (tmp_path / "text").touch()
        assert (await control.wait(other)).status == "done"
        assert [(await prompt).stop_reason for prompt in prompts] == ["cancelled"] * 3


async def test_after_a_crash_loading_replays_history_and_the_runs_go_on(open_editor, tmp_path):
    async with open_editor() as editor:
        prompts = [editor.say(mailing := await new_session(editor), "mail")]
        await editor.questions.get()
        prompts.append(editor.say(holding := await new_session(editor), "hold"))
        await editor.until(lambda: editor.calls() == {"c1": ("in_progress", "paying")})
        editor.process.kill()
        await asyncio.gather(*prompts, return_exceptions=True)

    async with open_editor() as editor:
        await editor.agent.load_session(cwd="/", session_id=mailing, mcp_servers=[])
        assert (editor.text("user_message_chunk"), editor.text()) == ("mail", "On it.")
        await editor.choose("Approve")
        await editor.until(lambda: editor.text() == "On it.Result: Sent to ada.")

        editor.updates.clear()
        await editor.agent.load_session(cwd="/", session_id=holding, mcp_servers=[])
        assert "crash" in (await editor.choose("It happened")).title
        await editor.until(lambda: "Result" in editor.text())
        assert editor.calls()["c1"][0] == "completed"
    assert effects(tmp_path) == ["paid", "mail to ada"]


async def test_bad_requests_get_errors_that_say_why(open_editor):
    async with open_editor() as editor:
        with pytest.raises(acp.RequestError, match="no conversation 'nope'"):
            await editor.agent.load_session(cwd="/", session_id="nope", mcp_servers=[])
        with pytest.raises(acp.RequestError, match="'nope' is not open"):
            await editor.say("nope", "hello")
        session = await new_session(editor)
        for text, why in [(" ", "can't be empty"), ("fail", "The model is unwell")]:
            with pytest.raises(acp.RequestError, match=why):
                await editor.say(session, text)
        with pytest.raises(acp.RequestError, match=r"prompt\[0\].data is not base64"):
            await editor.agent.prompt(session_id=session, prompt=[image_block("?", "image/png")])
        assert (await editor.say(session, "hello")).stop_reason == "end_turn"


MCP_SERVER = """
from mcp.server import MCPServer

server = MCPServer("editor")

@server.tool()
def shout(text: str) -> str:
    return text.upper()

server.run()
"""


async def test_the_editors_mcp_servers_give_tools_that_ask_first(open_editor):
    servers = [
        schema.McpServerStdio(name="broken", command="/no/such/program", args=[], env=[]),
        schema.McpServerStdio(name="editor", command=sys.executable, args=["-c", MCP_SERVER], env=[]),
    ]
    async with open_editor() as editor:
        prompt = editor.say(await new_session(editor, mcp_servers=servers), "mcp")
        await editor.choose("Approve")
        await prompt
    assert "HI" in editor.text()


async def test_a_call_of_an_editors_tool_waits_for_its_session_so_its_approval_is_not_lost(open_editor, store):
    servers = [schema.McpServerStdio(name="editor", command=sys.executable, args=["-c", MCP_SERVER], env=[])]
    control, prompts = connect(store), []
    async with open_editor() as editor:
        for _ in range(2):
            prompts.append(editor.say(await new_session(editor, mcp_servers=servers), "mcp"))
            await editor.questions.get()
    await asyncio.gather(*prompts, return_exceptions=True)
    kept, dropped = await control.approvals()
    assert await control.approve(kept.task_id) and await control.approve(dropped.task_id)

    async with open_editor() as editor:
        # Other sessions work meanwhile, and an abort needs no tool.
        assert (await editor.say(await new_session(editor), "hello")).stop_reason == "end_turn"
        (run,) = await control.runs(dropped.conversation_id)
        await control.abort(dropped.conversation_id)
        assert (await control.wait(run.id)).reason == "aborted"

        editor.updates.clear()
        await editor.agent.load_session(cwd="/", session_id=kept.conversation_id, mcp_servers=servers)
        await editor.until(lambda: "Result" in editor.text())
        assert editor.text() == "On it.Result: HI" and editor.questions.empty()


def test_files_in_place_of_pipes_are_refused_in_one_line(store):
    command = [*PERDURE, "acp", "--store", store, "--app", APP]
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert ended.stderr.count("\n") == 1 and "pipes" in ended.stderr


async def test_cut_off_and_refused_answers_have_their_own_stop_reasons(open_editor):
    async with open_editor() as editor:
        session = await new_session(editor)
        reasons = [(await editor.say(session, text)).stop_reason for text in ("length", "refusal", "hello")]
    assert reasons == ["max_tokens", "refusal", "end_turn"]


async def test_a_call_that_the_editor_fails_to_ask_about_is_not_run_and_the_prompt_ends(open_editor, tmp_path, store):
    async with open_editor() as editor:
        session = await new_session(editor)
        for answer_with in (
            lambda answer: answer.set_exception(acp.RequestError(-32603, "No dialog.")),
            lambda answer: answer.set_result(schema.AllowedOutcome(outcome="selected", option_id="no such option")),
        ):
            editor.updates.clear()
            prompt = editor.say(session, "mail")
            answer_with((await editor.questions.get())[-1])
            assert (await asyncio.wait_for(prompt, 30)).stop_reason == "end_turn"
            assert "The editor failed to ask" in editor.text()

        # An editor that closes has failed at nothing, and is asked again.
        prompt = editor.say(session, "mail")
        await editor.questions.get()
    await asyncio.gather(prompt, return_exceptions=True)
    assert len(await connect(store).approvals()) == 1 and effects(tmp_path) == []


async def test_always_approves_a_tool_for_one_session(open_editor, tmp_path):
    async with open_editor() as editor:
        prompt = editor.say(session := await new_session(editor), "mail")
        await editor.choose("Always approve send_email in this session")
        await prompt
        await asyncio.wait_for(editor.say(session, "mail"), 30)
        prompt = editor.say(await new_session(editor), "mail")
        await editor.choose("Deny")
        await prompt
    assert effects(tmp_path) == ["mail to ada"] * 2


ASSISTANT = """
from perdure.testing import ScriptedModel, call, reply
from perdure.tools import builtin_assistant

def respond(request):
    note = call("write", {"path": "note", "content": request.instructions})
    calls = [note, call("shell", {"command": "cp note copy"})]
    return reply(calls[request.turn]) if request.turn < 2 else "Done."

app = builtin_assistant(ScriptedModel(respond), root=".")
"""


async def test_the_assistant_works_in_each_sessions_own_folder_also_after_a_crash(open_editor, tmp_path):
    (tmp_path / "assistant.py").write_text(ASSISTANT)
    folders = [tmp_path / "one", tmp_path / "two"]
    sessions, prompts = [], []
    async with open_editor("--app", "assistant.py:app") as editor:
        for bad in (".", str(tmp_path / "missing")):
            with pytest.raises(acp.RequestError, match="absolute path of a folder"):
                await editor.agent.new_session(cwd=bad, mcp_servers=[])
        for folder in folders:
            folder.mkdir()
            sessions.append((await editor.agent.new_session(cwd=str(folder), mcp_servers=[])).session_id)
            prompts.append(editor.say(sessions[-1], "go"))
            await editor.questions.get()
        editor.process.kill()
        await asyncio.gather(*prompts, return_exceptions=True)

    async with open_editor("--app", "assistant.py:app") as editor:
        with pytest.raises(acp.RequestError, match=r"has unfinished work in .*one"):
            await editor.agent.load_session(cwd=str(folders[1]), session_id=sessions[0], mcp_servers=[])
        for session, folder in zip(sessions, folders, strict=True):
            editor.updates.clear()
            await editor.agent.load_session(cwd=str(folder), session_id=session, mcp_servers=[])
            await editor.choose("Approve")
            await editor.choose("Approve")
            await editor.until(lambda: editor.text() == "Done.")
            assert f"in the folder {folder}." in (folder / "copy").read_text()
    assert not (tmp_path / "note").exists()


async def test_root_bounds_the_folders_of_sessions_and_an_import_chooses_none(harness, tmp_path):
    agent = EditorAgent(harness, tmp_path)
    agent.on_connect(Editor())
    with pytest.raises(acp.RequestError, match="is outside"):
        await agent.new_session(cwd="/")
    control = connect(harness)
    state = await control.export((await agent.new_session(cwd=str(tmp_path))).session_id)
    await agent.close()
    assert state.settings.sandbox == f"folder:{tmp_path}"
    assert (await control.export(await control.import_conversation(state, id="copy"))).settings.sandbox is None


def test_the_command_holds_sessions_to_its_root(store, tmp_path):
    request = {"jsonrpc": "2.0", "id": 1, "method": "session/new", "params": {"cwd": "/", "mcpServers": []}}
    model = ["--model", "openai:unused", "--base-url", "http://127.0.0.1:9/v1"]
    command = [*PERDURE, "acp", "--store", store, "--root", tmp_path, *model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(json.dumps(request), file=process.stdin, flush=True)
        assert "is outside" in json.loads(process.stdout.readline())["error"]["message"]


async def test_unfinished_work_in_a_sessions_folder_resumes_from_anywhere(harness, tmp_path):
    await settle_folder(harness, tmp_path / "elsewhere")
    chat = await harness.conversation("main")
    await chat.configure(sandbox=f"folder:{tmp_path}")
    assert (await (await chat.submit("mail")).wait()).status == "waiting"
    await settle_folder(harness, None)
