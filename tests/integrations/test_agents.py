"""A pydantic-ai agent keeps its features, and gains Perdure's promise."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pydantic_ai as ai
import pytest
from integrations.kit import Script, agent_of, answer, call, cut_off, mailer
from pydantic import BaseModel, Field
from pydantic_ai.capabilities import Hooks, ModelFallback
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset, FunctionToolset

from perdure import App, Context, Harness, NoEffect, Notice, ToolOutput, after_tool, before_request, events, tool
from perdure.integrations.pydantic_ai import PerdureDurability, durable_agent
from perdure.testing import Abort, Scenario, VirtualClock, check_store, explore_crashes
from perdure.testing import call as our_call
from support import ask, calling, tool_messages


class Order(BaseModel):
    item: str


class Refusal(BaseModel):
    why: str


async def test_deps_retries_and_a_typed_output_work_as_before(store):
    @dataclass
    class Deps:
        stock: list

    @asynccontextmanager
    async def lifespan(harness):
        yield Deps(["tea"])

    def find(ctx: ai.RunContext[Deps], item: str) -> dict:
        if item not in ctx.deps.stock:
            raise ai.ModelRetry("We have none.")
        return {"item": item, "retry": ctx.retry}

    model = Script(call("find", item="gin"), call("find", item="tea"), call("final_result_Order", item="tea"))
    agent = agent_of(model, find, deps_type=Deps, output_type=[Order, Refusal])
    async with Harness.open(store, App(durable_agent(agent), lifespan=lifespan)) as harness:
        result = await ask(harness)
    assert (result.output, result.turns) == (Order(item="tea"), 3)
    assert model.told() == [("retried", "We have none."), ("success", {"item": "tea", "retry": 1})]
    assert [(each.name, bool(each.error)) for each in result.tool_calls] == [
        ("find", True),
        ("find", False),
        ("final_result_Order", False),
    ]
    assert result.usage.input_tokens > 0
    await check_store(store)


async def test_an_output_keeps_a_field_that_is_written_under_another_name(store):
    class Plan(BaseModel):
        dry_run: bool = Field(False, serialization_alias="dryRun")

    agent = agent_of(Script(call("final_result", dry_run=True)), output_type=Plan)
    async with Harness.open(store, App(durable_agent(agent))) as harness:
        assert (await ask(harness)).output == Plan(dry_run=True)


async def test_the_history_of_a_later_run_is_the_one_that_pydantic_ai_would_have_kept(store):
    def look(ctx: ai.RunContext, at: str):
        if at == "nothing":
            raise ai.ModelRetry("Look at something.")
        return {"seen": [at]} if at == "sky" else ai.ToolReturn("secret", content="And more.", metadata={"n": 1})

    def make():
        hooks = Hooks(after_tool_execute=lambda ctx, *, result, **_: result if result != {"seen": ["sky"]} else "[sky]")
        model = Script(
            [ThinkingPart("Hm.", signature="sig", provider_name="x"), call("look", at="sky"), call("look", at="sea")],
            [call("look", at="nothing"), call("lok"), call("look", at="land")],
            "first",
        )
        return model, agent_of(model, look, system_prompt="Be brief.", capabilities=[hooks])

    def gist(messages):
        names = ("part_kind", "content", "args", "outcome", "signature", "metadata", "tool_call_id")
        return [[getattr(part, name, None) for name in names] for message in messages for part in message.parts]

    bare, agent = make()
    await agent.run("go", message_history=(await agent.run("go")).all_messages())
    durable, agent = make()
    assert [(await answer(store, agent)).text for _ in range(2)] == ["first", "done"]
    assert gist(durable.requests[-1]) == gist(bare.requests[-1])


async def test_an_erased_result_leaves_no_copy_in_the_next_reply(store):
    def look() -> dict:
        return {"pin": "xyzzy"}

    model = Script(call("look"))
    async with Harness.open(store, durable_agent(agent_of(model, look))) as harness:
        await ask(harness)
        chat = await harness.conversation("main")
        await chat.erase(next(entry.seq for entry in await chat.entries() if entry.data.role == "tool"))
        await ask(harness)
    assert "xyzzy" not in repr(model.requests[-1])
    assert b"xyzzy" not in store.read_bytes()


@pytest.mark.parametrize("replay", ["unsafe", "safe"])
@pytest.mark.parametrize("kind", ["function", "dynamic", "own"])
async def test_a_call_that_is_cut_off_runs_again_only_if_it_may(store, replay, kind):
    entered, runs = asyncio.Event(), []

    async def send() -> str:
        runs.append(1)
        if not entered.is_set():
            entered.set()
            await asyncio.Future()
        return "sent"

    functions = FunctionToolset([send], id="mail")

    class Own(AbstractToolset):
        id = None
        get_tools = staticmethod(functions.get_tools)
        call_tool = staticmethod(functions.call_tool)

    model = Script(call("send"))
    agent = agent_of(model, replay={"send": replay}, toolsets={"function": [functions], "own": [Own()]}.get(kind))
    if kind == "dynamic":
        agent.toolset(id="chosen")(lambda ctx: functions)
    assert (await cut_off(store, agent, entered)).text == "done"
    ((outcome, text),) = model.told()
    assert len(model.requests) == 2
    if replay == "safe":
        assert (len(runs), outcome, text) == (2, "success", "sent")
    else:
        assert (len(runs), outcome, "effect is unknown" in text) == (1, "failed", True)


async def test_a_close_gives_an_unsafe_tool_its_time_to_finish(store):
    entered = asyncio.Event()

    async def send() -> str:
        entered.set()
        for _ in range(1000):
            await asyncio.sleep(0)
        return "sent"

    model = Script(call("send"))
    await cut_off(store, agent_of(model, send), entered, grace=60)
    assert model.told() == [("success", "sent")]


async def test_a_call_of_an_mcp_server_is_not_repeated_and_waits_for_approval_like_any(store):
    from mcp.server.mcpserver import MCPServer
    from pydantic_ai.mcp import MCPToolset

    outbox, server = [], MCPServer("mail")
    server.tool()(mailer(outbox))
    toolset = MCPToolset(server, id="mail").approval_required(lambda ctx, tool, args: args["to"] == "bo")
    model = Script(call("send", to="al"), call("send", to="bo"))
    agent = agent_of(model, toolsets=[toolset])
    waiting = await answer(store, agent)
    assert (waiting.status, outbox) == ("waiting", ["al"])
    async with Harness.open(store, durable_agent(agent)) as harness:
        await harness.approve(waiting.approvals[0].task_id)
        assert (await (await harness.submission(waiting.run_id)).wait()).text == "done"
    assert (outbox, len(model.requests)) == (["al", "bo"], 3)


async def test_calls_of_one_reply_run_side_by_side(store):
    barrier = asyncio.Barrier(2)

    async def meet(who: str) -> str:
        await barrier.wait()
        return who

    model = Script([call("meet", who="al"), call("meet", who="bo")])
    await answer(store, agent_of(model, meet))
    assert model.told() == [("success", "al"), ("success", "bo")]


def asking(outbox, how):
    async def send(ctx: ai.RunContext, to: str) -> str:
        if how == "raises" and not ctx.tool_call_approved:
            raise ai.ApprovalRequired
        outbox.append(to)
        return "sent"

    return ai.Tool(send, requires_approval=how == "declares")


@pytest.mark.parametrize("how", ["declares", "raises"])
async def test_their_approvals_are_ours_and_each_is_decided_by_itself_after_a_restart(store, how):
    outbox = []
    model = Script([call("send", to="al"), call("send", to="bo"), call("send", to="cy"), call("send", too="di")])
    agent = agent_of(model, asking(outbox, how))
    waiting = await answer(store, agent)
    al, bo, cy = sorted(waiting.approvals, key=lambda approval: approval.arguments["to"])
    assert (waiting.status, outbox) == ("waiting", [])
    async with Harness.open(store, durable_agent(agent)) as harness:
        submission = await harness.submission(waiting.run_id)
        await harness.approve(al.task_id)
        assert (len((await submission.wait()).approvals), outbox) == (2, ["al"])
        await harness.deny(bo.task_id, reason="not him")
        await harness.approve(cy.task_id, arguments={"to": "ed"})
        assert (await submission.wait()).text == "done"
    assert (outbox, len(model.requests)) == (["al", "ed"], 2)
    sent, denied, edited, invalid = model.told()
    assert (sent, invalid[0]) == (("success", "sent"), "retried")
    assert "not him" in denied[1] and 'to is "ed"' in edited[1]


@pytest.mark.parametrize("shape", ["side by side", "in turn", "raises", "aborted"])
async def test_no_crash_repeats_an_effect(shape):
    def scenario():
        outbox = []
        calls = [call("send", to="al"), call("send", to="bo")]
        send = ai.Tool(mailer(outbox), sequential=shape == "in turn")
        if shape in ("raises", "aborted"):
            send, calls = asking(outbox, shape.replace("aborted", "declares")), [calls[0], call("nothing")]
        agent = durable_agent(agent_of(Script(calls), send))
        if shape == "aborted":
            return Scenario(agent, ["go", Abort()], lambda: outbox, approve=lambda approval: None)
        return Scenario(agent, effects=lambda: outbox)

    assert (await explore_crashes(scenario, depth=1)).crash_points > 4


async def test_an_abort_cancels_the_tool_and_the_next_run_is_told(store):
    entered, cancelled = asyncio.Event(), asyncio.Event()

    async def send() -> None:
        entered.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    model = Script(call("send"))
    async with Harness.open(store, durable_agent(agent_of(model, send))) as harness:
        chat = await harness.conversation("main")
        submission = await chat.submit("go")
        await entered.wait()
        await chat.abort()
        assert ((await submission.wait()).reason, cancelled.is_set()) == ("aborted", True)
        await ask(harness)
    assert "effect is unknown" in model.told()[0][1]


async def test_a_repeat_of_an_unknown_effect_waits_for_a_person(store):
    entered = asyncio.Event()

    async def send() -> None:
        entered.set()
        await asyncio.Future()

    result = await cut_off(store, agent_of(Script(call("send"), call("send")), send), entered)
    assert [approval.reason for approval in result.approvals] == ["repeat"]


async def test_a_reply_is_streamed_to_those_who_watch(store):
    async def stream(messages, info):
        if len(messages) == 1:
            yield {0: DeltaToolCall("send", '{"to":', tool_call_id="c")}
            yield {0: DeltaToolCall(json_args='"al"}')}
        else:
            yield "Sen"
            yield "t."

    seen = []
    async with Harness.open(
        store, durable_agent(agent_of(FunctionModel(stream_function=stream), mailer([])))
    ) as harness:
        chat = await harness.conversation("main")
        async with chat.events() as subscription:
            await chat.submit("go")
            async for event in subscription:
                seen.append(event)
                if isinstance(event, events.RunEnded):
                    break
    assert [event.text for event in seen if isinstance(event, events.TextDelta)] == ["Sen", "t."]
    assert "".join(event.text for event in seen if isinstance(event, events.ArgumentsDelta)) == '{"to":"al"}'
    assert [event.result.text for event in seen if isinstance(event, events.ToolEnded)] == ["sent to al"]


async def test_a_usage_limit_counts_what_was_done_before_a_restart(store):
    outbox = []
    model = Script(call("send", to="al"), call("send", to="bo"), call("send", to="cy"))
    agent = durable_agent(agent_of(model, asking(outbox, "declares")), usage_limits=ai.UsageLimits(tool_calls_limit=2))
    result = None
    while result is None or result.status == "waiting":
        async with Harness.open(store, agent) as harness:
            for approval in await harness.approvals():
                await harness.approve(approval.task_id)
            result = await (await (await harness.conversation("main")).submit("go", request_id="once")).wait()
    assert (result.reason, outbox) == ("budget", ["al", "bo"])


async def test_a_tools_exception_ends_the_run_as_it_does_there_unless_a_hook_takes_it_on_every_pass(store):
    def fail() -> None:
        raise KeyError("lost")

    def pardon(ctx, *, error, **_):
        return type(error).__name__

    result = await answer(store, agent_of(Script(call("fail")), fail))
    assert (result.reason, result.error) == ("faulted", "KeyError: 'lost'")
    model = Script(call("fail"), call("send", to="al"))
    agent = agent_of(model, fail, asking([], "declares"), capabilities=[Hooks(tool_execute_error=pardon)])
    waiting = await answer(other := store.with_name("other.db"), agent)
    async with Harness.open(other, durable_agent(agent)) as harness:
        await harness.approve(waiting.approvals[0].task_id)
        await (await harness.submission(waiting.run_id)).wait()
    assert model.told() == [("success", "KeyError"), ("success", "sent")]


async def test_our_hooks_and_no_effect_reach_their_model(store):
    def look() -> dict:
        return {"pin": 1234}

    def busy() -> None:
        raise NoEffect("Try later.")

    model = Script([call("look"), call("busy")])
    hide = after_tool(lambda call, result: "hidden" if call.name == "look" else None)
    await answer(store, agent_of(model, look, busy), hooks=[hide])
    assert model.told() == [("success", "hidden"), ("failed", "NoEffect: Try later.")]


async def test_a_long_result_reaches_their_model_whole(store):
    def read() -> str:
        return "word " * 40_000

    model = Script(call("read"))
    await answer(store, agent_of(model, read))
    assert model.told() == [("success", read())]


@pytest.mark.parametrize("falls_back", [False, True])
async def test_a_passing_error_is_retried_unless_the_agent_has_a_fallback(store, falls_back):
    tries = []

    async def flaky(messages, info):
        tries.append(1)
        if len(tries) < 3:
            raise ai.ModelHTTPError(503, "flaky")
        return ModelResponse([TextPart("at last")])

    spare = Script("spare")
    capabilities = [*[ModelFallback(spare)] * falls_back, PerdureDurability(models={"spare": spare})]
    agent = durable_agent(ai.Agent(FunctionModel(flaky), name="theirs", capabilities=capabilities))
    async with Harness.open(store, agent, clock=VirtualClock(autojump=True)) as harness:
        assert ((await ask(harness)).text, len(tries)) == (("spare", 1) if falls_back else ("at last", 3))


async def test_it_can_be_a_subagent_and_its_answers_are_delivered(store):
    outbox, delivered = [], asyncio.Queue()
    inner = durable_agent(agent_of(Script(call("send", to="al"), "mailed"), mailer(outbox)))

    @tool(replay="safe", needs=[inner])
    async def delegate(ctx: Context) -> str:
        return (await ctx.subagent(inner, "mail")).output

    async def deliver(notice: Notice) -> None:
        delivered.put_nowait(notice.result.output)

    async with Harness.open(
        store, App([calling(our_call("delegate"), tools=[delegate]), inner], deliver=deliver)
    ) as harness:
        await ask(harness)
        assert (await tool_messages(harness))[0].text == "mailed"
        await (await harness.conversation("direct", agent=inner)).submit("mail")
        assert [await delivered.get(), await delivered.get()] == [None, "mailed"]


async def test_a_result_whose_details_a_hook_replaced_is_not_made_again(store):
    outbox = []
    functions = FunctionToolset([mailer(outbox)])

    class Own(AbstractToolset):
        id = None
        get_tools = staticmethod(functions.get_tools)
        call_tool = staticmethod(functions.call_tool)

    confirm = ai.Tool(lambda: "yes", name="confirm", requires_approval=True)
    hide = after_tool(lambda call, result: ToolOutput("hidden", details={}))
    agent = agent_of(Script(call("send", to="al"), call("confirm")), confirm, toolsets=[Own()])
    waiting = await answer(store, agent, hooks=[hide])
    async with Harness.open(store, durable_agent(agent, hooks=[hide])) as harness:
        await harness.approve(waiting.approvals[0].task_id)
        assert ((await (await harness.submission(waiting.run_id)).wait()).text, outbox) == ("done", ["al"])


async def test_an_unsafe_call_that_a_hook_makes_up_is_not_run(store):
    def add_call(ctx, *, response, **_):
        return ModelResponse([call("send", to="al")])

    outbox = []
    result = await answer(store, agent_of(Script(), mailer(outbox), capabilities=[Hooks(after_model_request=add_call)]))
    assert (result.reason, "made up its call" in result.error, outbox) == ("faulted", True, [])


async def test_a_steering_input_is_the_next_run(store):
    model = Script(call("send", to="al"), "first")
    async with Harness.open(store, durable_agent(agent_of(model, asking([], "declares")))) as harness:
        waiting = await ask(harness)
        steering = await (await harness.conversation("main")).submit("and more", when_busy="steer")
        await harness.approve(waiting.approvals[0].task_id)
        assert (await steering.wait()).text == "done"
    assert model.requests[-1][-1].parts[-1].content == "and more"


async def test_their_own_event_handler_sees_the_stream(store):
    seen = []

    async def handler(ctx, stream):
        seen.extend([event.event_kind async for event in stream])

    durability = PerdureDurability(event_stream_handler=handler)
    await answer(store, ai.Agent("test", name="theirs", tools=[mailer([])], capabilities=[durability]))
    assert {"part_delta", "function_tool_call", "function_tool_result"} <= set(seen)


async def test_the_agent_still_runs_by_itself():
    outbox = []
    agent = agent_of(Script(call("send", to="al")), mailer(outbox))
    durable_agent(agent)
    assert ((await agent.run("go")).output, outbox) == ("done", ["al"])


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (lambda: App(agent_of(Script())), r"durable_agent\(\)"),
        (lambda: durable_agent(ai.Agent(Script(), name="a")), r"capabilities=\[PerdureDurability\(\)\]"),
        (lambda: ai.Agent(Script(), capabilities=[PerdureDurability()]), "unique `name`"),
        (lambda: agent_of(Script(), toolsets=[FunctionToolset([mailer([])])]), "unique `id`"),
        (lambda: PerdureDurability(replay={"send": "always"}), "send is 'unsafe', 'idempotent' or 'safe'"),
        (lambda: durable_agent(agent_of(Script(), mailer([]), replay={"sned": "safe"})), "sned.*tools are: send"),
        (lambda: durable_agent(agent_of(Script(), toolsets=[ExternalToolset([])])), "ExternalToolset"),
        (lambda: App(durable_agent(agent_of(Script(), deps_type=Order))), "deps of type Order.*lifespan"),
        (lambda: App(durable_agent(agent_of(Script())), hooks=[before_request(print)]), "before_request"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(start, cause):
    with pytest.raises((TypeError, ValueError, ai.UserError), match=cause):
        start()


def test_no_framework_is_loaded_until_it_is_used_and_a_missing_one_names_its_extra():
    code = """
import sys, perdure, perdure.integrations
assert not {"pydantic_ai", "langchain_core"} & sys.modules.keys()
sys.modules["pydantic_ai"] = None
import perdure.integrations.pydantic_ai
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'perdure[pydantic-ai]'" in done.stderr


KILLED = """
import os, signal
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from perdure.integrations.pydantic_ai import PerdureDurability, durable_agent

def note(line):
    with open("log", "a") as log:
        print(line, file=log)

def respond(messages, info):
    note(f"request {len(messages)}")
    return ModelResponse([ToolCallPart("send"), ToolCallPart("file")] if len(messages) == 1 else [TextPart("done")])

agent = Agent(FunctionModel(respond), name="mailer", capabilities=[PerdureDurability()])

@agent.tool_plain(sequential=True)
def file() -> None:
    note("file")

@agent.tool_plain
def send() -> None:
    note("mail")
    os.kill(os.getpid(), signal.SIGKILL)

app = durable_agent(agent)
"""


def test_killed_inside_an_unsafe_tool_and_resumed_it_has_made_one_effect_and_repeated_no_request(tmp_path):
    def perdure(*words):
        command = [sys.executable, "-m", "perdure.cli", *words, "--store", "store.db"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    (tmp_path / "mailer.py").write_text(KILLED)
    assert perdure("run", "go", "--conversation", "main", "--app", "mailer:app").returncode == -9
    status = perdure("status").stdout
    assert "send() was cut off" in status and "signal" not in status and "approve" not in status
    resumed = perdure("resume", "--app", "mailer:app")
    assert resumed.returncode == 0, resumed.stderr
    assert (tmp_path / "log").read_text().splitlines() == ["request 1", "mail", "file", "request 3"]
    assert "effect is unknown" in perdure("show", "main").stdout


@pytest.mark.parametrize("approval", [False, True])
async def test_the_documented_key_outlasts_a_restart_and_tells_apart_calls_that_share_an_id(store, approval):
    keys, entered = [], asyncio.Event()

    async def pay(ctx: ai.RunContext, to: str) -> str:
        keys.append((ctx.run_id, ctx.run_step, ctx.tool_call_id))
        if len(keys) == 2:
            entered.set()
            await asyncio.Future()
        return f"paid {to}"

    model = Script(*(ai.ToolCallPart("pay", {"to": to}, "call_0") for to in ("al", "bo")))
    app = durable_agent(agent_of(model, ai.Tool(pay, requires_approval=approval), replay={"pay": "idempotent"}))
    async with Harness.open(store, app, grace=0) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        for _ in range(2 * approval):
            await harness.approve((await submission.wait()).approvals[0].task_id)
        await entered.wait()
    async with Harness.open(store, app) as harness:
        await (await harness.submission(submission.id)).wait()
    assert keys[0] != keys[1] == keys[2]
    assert model.told() == [("success", "paid al"), ("success", "paid bo")]
