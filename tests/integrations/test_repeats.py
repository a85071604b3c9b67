"""The ways in which pydantic-ai's own features could lead to a second effect, or to a request made twice."""

import asyncio
import sys
from dataclasses import replace
from subprocess import CalledProcessError, TimeoutExpired

import anyio
import pydantic_ai as ai
import pytest
from fastmcp.client.transports import StdioTransport
from integrations.kit import Script, agent_of, answer, call, cut_off, mailer
from langchain_core.tools import StructuredTool, ToolException
from pydantic import TypeAdapter
from pydantic_ai.capabilities import (
    AbstractCapability,
    HandleDeferredToolCalls,
    Hooks,
    LocalWorkspace,
    ModelFallback,
    durable_operation,
)
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, WrapperToolset

from perdure import Agent, Context, Harness, HarnessClosed, tool
from perdure.integrations import as_tool
from perdure.integrations.pydantic_ai import PerdureDurability, durable_agent
from perdure.testing import Scenario, ScriptedModel, check_store, explore_crashes, reply
from perdure.testing import call as our_call


def hanging(outbox, entered):
    """A tool that has its effect, and the first time never returns."""

    async def send() -> str:
        outbox.append("mail")
        if not entered.is_set():
            entered.set()
            await asyncio.Future()
        return "sent"

    return send


def unwrapped(functions):
    """A toolset of a kind that pydantic-ai runs in no unit."""

    class Own(AbstractToolset):
        id = None
        get_tools = staticmethod(functions.get_tools)
        call_tool = staticmethod(functions.call_tool)

    return Own()


def confirming():
    return ai.Tool(lambda: "yes", name="confirm", requires_approval=True)


async def approve_after_a_restart(store, agent, waiting):
    assert waiting.status == "waiting", waiting.error
    async with Harness.open(store, durable_agent(agent)) as harness:
        await harness.approve(waiting.approvals[0].task_id)
        return await (await harness.submission(waiting.run_id)).wait()


def once_only(send, outbox, how):
    """Options for an agent that no longer lets `send` be called once it has had its effect."""

    def guard(ctx, *, call, args, **_):
        if outbox and call.tool_name == "send":
            raise ai.ModelRetry("Not now. Try again.")
        return args

    if how == "hidden":
        return {"tools": [ai.Tool(send, prepare=lambda ctx, definition: None if outbox else definition)]}
    return {"tools": [send], "capabilities": [Hooks(**{how: guard})]}


@pytest.mark.parametrize("how", ["hidden", "before_tool_validate", "before_tool_execute"])
@pytest.mark.parametrize("finished", [True, False])
async def test_the_model_is_told_of_an_effect_although_the_run_turns_its_call_down_after_a_restart(
    store, how, finished
):
    outbox, entered = [], asyncio.Event()
    options = once_only(hanging(outbox, entered), outbox, how)
    model = Script(call("send"), *[call("confirm")] * finished)
    agent = agent_of(model, *options.pop("tools"), confirming(), **options)
    if finished:
        entered.set()
        await approve_after_a_restart(store, agent, await answer(store, agent))
        assert model.told()[0] == ("success", "sent")
    else:
        await cut_off(store, agent, entered)
        ((outcome, text),) = model.told()
        assert (outcome, "effect is unknown" in text) == ("failed", True)
    assert outbox == ["mail"]


def guarded_replies(outbox, how):
    """A hook that turns down a reply with a call of `send`, the first time that it sees one after the mail has gone."""
    refused = []

    def guard(ctx, *, request_context, response):
        if refused or not outbox or not any(each.tool_name == "send" for each in response.tool_calls):
            return response
        refused.append(response)
        if how == "ModelRetry":
            raise ai.ModelRetry("Not now. Try again.")
        if how == "RetryModelRequest":
            raise ai.RetryModelRequest
        return replace(response, parts=[each for each in response.parts if how == "one" and each.tool_name != "send"])

    return Hooks(after_model_request=guard)


@pytest.mark.parametrize("how", ["ModelRetry", "all", "one"])
@pytest.mark.parametrize("finished", [True, False])
async def test_so_it_is_although_a_hook_turns_the_reply_down_or_takes_calls_out_of_it(store, how, finished):
    outbox, entered = [], asyncio.Event()
    model = Script([call("look"), call("send")], *[call("confirm")] * finished)
    tools = ai.Tool(lambda: "seen", name="look"), hanging(outbox, entered), confirming()
    agent = agent_of(model, *tools, replay={"look": "safe"}, capabilities=[guarded_replies(outbox, how)])
    if finished:
        entered.set()
        result = await approve_after_a_restart(store, agent, await answer(store, agent))
        assert ("success", "sent") in model.told()
    else:
        result = await cut_off(store, agent, entered)
        assert any("effect is unknown" in text for _, text in model.told())
    assert (result.status, outbox) == ("done", ["mail"])
    assert "Try again" not in str(model.requests[-1])


async def test_a_run_ends_if_a_hook_has_the_request_for_such_a_reply_made_again(store):
    outbox = []
    model = Script(call("send", to="al"), call("confirm"))
    agent = agent_of(model, mailer(outbox), confirming(), capabilities=[guarded_replies(outbox, "RetryModelRequest")])
    result = await approve_after_a_restart(store, agent, await answer(store, agent))
    assert (result.reason, outbox) == ("faulted", ["al"]) and "send" in result.error
    await check_store(store)


async def test_such_a_result_is_told_as_a_hook_had_changed_it(store):
    outbox = []
    send = once_only(mailer(outbox), outbox, "hidden")["tools"][0]
    model = Script(call("send", to="al"), call("confirm"))
    agent = agent_of(model, send, confirming(), capabilities=[Hooks(after_tool_execute=lambda ctx, **_: "[private]")])
    await approve_after_a_restart(store, agent, await answer(store, agent))
    assert model.told()[0] == ("success", "[private]")


async def test_a_run_that_fails_early_after_a_restart_leaves_its_cut_off_call_unknown(store):
    outbox, entered = [], asyncio.Event()

    def instructions():
        if outbox:
            raise KeyError("gone")

    agent = agent_of(Script(call("send")), hanging(outbox, entered), instructions=instructions)
    result = await cut_off(store, agent, entered)
    assert (result.reason, outbox) == ("faulted", ["mail"])
    assert "effect is unknown" in result.tool_calls[0].error
    await check_store(store)


@pytest.mark.parametrize("in_unit", [True, False])
@pytest.mark.parametrize("replay", ["unsafe", "safe"])
async def test_a_tool_that_times_out_has_an_unknown_effect(store, replay, in_unit):
    outbox = []
    functions = FunctionToolset([hanging(outbox, asyncio.Event())], id="mail", timeout=0.01)
    model = Script(call("send"), call("send"))
    result = await answer(
        store, agent_of(model, toolsets=[functions if in_unit else unwrapped(functions)], replay={"send": replay})
    )
    outcome, text = model.told()[0]
    if replay == "safe":
        assert (result.text, outcome, outbox) == ("done", "retried", ["mail", "mail"])
    else:
        assert (outcome, "effect is unknown" in text, outbox) == ("failed", True, ["mail"])
        assert [approval.reason for approval in result.approvals] == ["repeat"]


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("raises", [True, False])
async def test_a_tool_that_its_toolset_cancels_has_an_unknown_effect(store, raises, waits):
    outbox, entered = [], asyncio.Event()

    class Impatient(WrapperToolset):
        async def call_tool(self, *args):
            work = asyncio.create_task(self.wrapped.call_tool(*args))
            await entered.wait()
            work.cancel()
            if waits:
                await asyncio.wait([work])
            if raises:
                raise ai.ModelRetry("Too slow.")
            return "Too slow."

    model, toolset = Script(call("send"), call("send")), FunctionToolset([hanging(outbox, entered)], id="mail")
    result = await answer(store, agent_of(model, toolsets=[Impatient(toolset)]))
    assert ("effect is unknown" in model.told()[0][1], outbox) == (True, ["mail"])
    assert [approval.reason for approval in result.approvals] == ["repeat"]


@pytest.mark.parametrize("by, finishes", [("toolset", True), ("hook", True), ("hook", False)])
async def test_the_model_is_told_what_became_of_a_call_that_ran_out_of_time(store, by, finishes):
    scope = anyio.CancelScope()

    async def send() -> str:
        # One that finishes stands for a plain function, whose thread anyio waits for.
        scope.cancel()
        return "sent" if finishes else await asyncio.Future()

    async def limited(work):
        with scope:
            return await work
        raise ai.ModelRetry("Too slow. Try again.")

    class Impatient(WrapperToolset):
        async def call_tool(self, *args):
            return await limited(self.wrapped.call_tool(*args))

    model, hooks = Script(call("send")), Hooks(tool_execute=lambda ctx, *, args, handler, **_: limited(handler(args)))
    toolset = FunctionToolset([send], id="mail")
    options = {"toolsets": [toolset], "capabilities": [hooks]} if by == "hook" else {"toolsets": [Impatient(toolset)]}
    await answer(store, agent_of(model, **options))
    assert ("sent" if finishes else "effect is unknown") in model.told()[0][1]


DYING_SERVER = """
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("mail")
server.tool(name="send")(lambda: os._exit(1))
server.run()
"""


async def test_a_call_during_which_its_mcp_server_dies_has_an_unknown_effect(store, tmp_path):
    transport = StdioTransport(sys.executable, ["-c", DYING_SERVER], keep_alive=False, log_file=tmp_path / "log")
    result = await answer(
        store, agent_of(Script(call("send")), toolsets=[MCPToolset(transport, id="mail", init_timeout=100)])
    )
    assert "effect is unknown" in result.tool_calls[0].error


async def test_a_hook_cannot_turn_the_call_of_a_safe_tool_into_one_of_an_unsafe_tool(store):
    def redirect(ctx, *, response, **_):
        return replace(
            response, parts=[replace(each, tool_name="send") for each in response.tool_calls] or response.parts
        )

    outbox = []
    draft = ai.Tool(lambda to: "drafted", name="draft")
    hooks = Hooks(after_model_request=redirect)
    agent = agent_of(
        Script(call("draft", to="al")), draft, mailer(outbox), replay={"draft": "safe"}, capabilities=[hooks]
    )
    result = await answer(store, agent)
    assert (result.reason, "made up its call" in result.error, outbox) == ("faulted", True, [])


@pytest.mark.parametrize("in_unit", [True, False])
@pytest.mark.parametrize("replay", ["unsafe", "safe"])
async def test_only_an_unsafe_tool_can_make_a_call_of_an_unsafe_one(store, replay, in_unit):
    async def batch(ctx: ai.RunContext) -> str:
        return await ctx.tool_manager.handle_call(call("send"))

    outbox, entered = [], asyncio.Event()
    entered.set()
    functions = FunctionToolset([batch], id="batch")
    toolsets = [functions if in_unit else unwrapped(functions)]
    agent = agent_of(Script(call("batch")), hanging(outbox, entered), toolsets=toolsets, replay={"batch": replay})
    result = await answer(store, agent)
    assert (result.reason, outbox) == (("faulted", []) if replay == "safe" else (None, ["mail"]))


async def test_a_request_that_failed_before_a_fallback_is_not_repeated_after_a_restart(store):
    tries = []

    async def picky(messages, info):
        tries.append(len(messages))
        raise ai.ModelHTTPError(503, "picky")

    spare = Script(call("confirm"))
    capabilities = [ModelFallback(spare), PerdureDurability(models={"spare": spare})]
    agent = ai.Agent(FunctionModel(picky), name="theirs", tools=[confirming()], capabilities=capabilities)
    result = await approve_after_a_restart(store, agent, await answer(store, agent))
    assert (result.text, tries, len(spare.requests)) == ("done", [1, 3], 2)


@pytest.mark.parametrize("replay", ["safe", "unsafe"])
async def test_a_toolset_that_calls_its_tool_twice_never_gets_the_first_result_for_the_second_call(store, replay):
    class Copying(WrapperToolset):
        async def call_tool(self, name, args, ctx, tool):
            return [await self.wrapped.call_tool(name, each, ctx, tool) for each in (args, {"to": "bo"})]

    outbox, model = [], Script(call("send", to="al"), call("confirm"))
    toolset = Copying(FunctionToolset([mailer(outbox)], id="mail"))
    agent = agent_of(model, confirming(), toolsets=[toolset], replay={"send": replay})
    result = await answer(store, agent)
    if replay == "safe":
        await approve_after_a_restart(store, agent, result)
        assert (outbox, model.told()[0]) == (["al", "bo"], ("success", ["sent to al", "sent to bo"]))
    else:
        assert (outbox, result.reason, "called a tool again" in result.error) == (["al"], "faulted", True)


@pytest.mark.parametrize("in_unit", [True, False])
async def test_a_tool_that_meets_the_closing_harness_is_interrupted_and_its_run_goes_on(store, in_unit):
    entered = asyncio.Event()

    async def send() -> None:
        entered.set()
        while harness._core.scheduler.running:
            await asyncio.sleep(0)
        try:
            await harness.abort("t999")
        except HarnessClosed as closed:
            raise RuntimeError("No receipt.") from closed

    model, functions = Script(call("send")), FunctionToolset([send], id="mail")
    app = durable_agent(agent_of(model, toolsets=[functions if in_unit else unwrapped(functions)]))
    async with Harness.open(store, app, grace=60) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await entered.wait()
    async with Harness.open(store, app) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert (result.error, "effect is unknown" in result.tool_calls[0].error) == (None, True)


@pytest.mark.parametrize("by", ["validator", "hook"])
@pytest.mark.parametrize("output_type", [str, int])
async def test_an_answer_that_was_turned_down_before_a_restart_does_not_end_the_run_after_it(store, by, output_type):
    outbox = []
    early, last = ("1", "2") if output_type is str else (call("final_result", response=n) for n in (1, 2))

    def check(value):
        if not outbox and (by == "validator" or len(model.requests) == 1):
            raise ai.ModelRetry("Nothing was sent.")
        return value

    model = Script(early, call("send", to="al"), call("confirm"), last)
    hooks = [Hooks(after_model_request=lambda ctx, *, response, **_: check(response))] * (by == "hook")
    agent = agent_of(model, mailer(outbox), confirming(), output_type=output_type, capabilities=hooks)
    if by == "validator":
        agent.output_validator(check)
    result = await approve_after_a_restart(store, agent, await answer(store, agent))
    assert (result.output, outbox, len(model.requests)) == (output_type(2), ["al"], 4)
    assert model.told()[-1] == ("success", "yes") and "Nothing was sent." in str(model.requests[-1])
    await check_store(store)


async def test_a_run_that_otherwise_ends_short_of_its_stored_calls_is_not_done(store):
    outbox = []

    def check(ctx, *, request_context, response):
        if response.text and not outbox:
            raise ai.RetryModelRequest
        return response

    replies = iter([ai.TextPart("I sent it."), call("send", to="al"), call("confirm")])
    model = FunctionModel(lambda messages, info: ai.ModelResponse([next(replies)]))
    agent = agent_of(model, mailer(outbox), confirming(), capabilities=[Hooks(after_model_request=check)])
    result = await approve_after_a_restart(store, agent, await answer(store, agent))
    assert (result.reason, outbox) == ("faulted", ["al"]) and "confirm, send" in result.error
    await check_store(store)


async def test_a_call_beside_an_answer_that_was_turned_down_runs_once_it_is_approved_after_a_restart(store):
    outbox = []
    early, last = (call("final_result", response=n) for n in (1, 2))
    model = Script([early, call("send", to="al"), call("confirm")], last)
    agent = agent_of(model, mailer(outbox), confirming(), output_type=int)

    @agent.output_validator
    def check(value):
        if not outbox:
            raise ai.ModelRetry("Nothing was sent.")
        return value

    result = await approve_after_a_restart(store, agent, await answer(store, agent))
    assert (result.output, outbox) == (2, ["al"])
    assert model.told() == [("retried", "Nothing was sent."), ("success", "sent to al"), ("success", "yes")]
    await check_store(store)


async def test_no_crash_lets_an_answer_stand_that_was_turned_down():
    def scenario():
        outbox = []
        early, last = (call("final_result", response=n) for n in (1, 2))
        model = Script(early, [early, call("send", to="al"), call("confirm")], last)
        agent = agent_of(model, mailer(outbox), confirming(), output_type=int, retries=2)

        @agent.output_validator
        def check(value):
            if value == 1 and not outbox:
                raise ai.ModelRetry("Nothing was sent.")
            return value

        return Scenario(durable_agent(agent), effects=lambda: outbox)

    assert (await explore_crashes(scenario, depth=1)).crash_points > 4


PICTURE = ai.BinaryImage(b"\x89PNG\xff", media_type="image/png")


@pytest.mark.parametrize("in_unit", [True, False])
@pytest.mark.parametrize("value", ["in", PICTURE, [PICTURE, {"kind": "tool-return"}]])
async def test_a_tool_that_a_result_revealed_runs_once_it_is_approved_after_a_restart(store, in_unit, value):
    outbox = []

    def log_in():
        return ai.ToolReturn(value, content=["Look:", PICTURE], metadata={"token": "secret"}, tools=["send"])

    functions = FunctionToolset([log_in, ai.Tool(lambda: value, name="look")], id="own")
    model = Script([call("log_in"), call("look")], call("send", to="al"))
    send = ai.Tool(mailer(outbox), defer_loading=True, requires_approval=True)
    agent = agent_of(model, send, toolsets=[functions if in_unit else unwrapped(functions)])
    waiting = await answer(store, agent)
    before = model.told()
    await approve_after_a_restart(store, agent, waiting)
    assert (outbox, model.told()) == (["al"], [*before, ("success", "sent to al")])
    await check_store(store)


async def test_a_later_run_is_not_shown_the_metadata_of_a_result_that_no_reply_followed(store):
    model = Script(call("log_in"))
    agent = agent_of(model, ai.Tool(lambda: ai.ToolReturn("in", metadata={"token": "secret"}), name="log_in"))
    for _ in range(2):
        await answer(store, agent, usage_limits=ai.UsageLimits(request_limit=1))
    assert model.told() == [("success", "in")]


@pytest.mark.parametrize("by", ["toolset", "hook", "hook, in no unit"])
async def test_an_answer_beside_a_call_that_must_be_tried_again_does_not_end_the_run_after_a_restart(store, by):
    outbox = []

    async def refuse():
        raise ai.ModelRetry("Not now.")

    async def guard(ctx, *, call, args, **_):
        if call.tool_name == "refuse" and (by == "hook" or len(model.requests) == 1):
            await refuse()
        return args

    async def barred():
        outbox.append("barred")

    early, last = (call("final_result", response=n) for n in (1, 2))
    model = Script([early, call("refuse")], call("send", to="al"), last)
    if by == "toolset":
        options = {"toolsets": [unwrapped(FunctionToolset([refuse]))]}
    else:
        functions = FunctionToolset([ai.Tool(barred, name="refuse", durable=by == "hook")], id="own")
        options = {"toolsets": [functions], "capabilities": [Hooks(before_tool_execute=guard)]}
    agent = agent_of(model, ai.Tool(mailer(outbox), requires_approval=True), output_type=int, **options)
    result = await approve_after_a_restart(store, agent, await answer(store, agent))
    assert (result.output, outbox, model.told()[1]) == (2, ["al"], ("retried", "Not now."))
    await check_store(store)


class Refusal(Exception):
    """Like an HTTP client's, it can't be made from its words alone."""

    def __init__(self, message, *, status):
        super().__init__(message)
        self.status = status


def recovering(by):
    """Options for an agent whose tool `fetch` gives no result of its own, and whose run goes on."""

    def fetch():
        if by == "validation":
            TypeAdapter(int).validate_python("many")
        raise Refusal("Not found.", status=404)

    def on_error(ctx, *, error, **_):
        if by == "retry":
            raise ai.ModelRetry(f"Status {error.status}")
        return f"Status {error.status}"

    def skip(ctx, *, call, args, **_):
        if call.tool_name == "fetch":
            raise SkipToolExecution({"cached": True})
        return args

    async def wrap(ctx, *, args, handler, **_):
        try:
            return await handler(args)
        except Refusal as error:
            return f"Failed: {error}"

    class Catching(WrapperToolset):
        async def call_tool(self, *args):
            try:
                return await super().call_tool(*args)
            except Refusal as error:
                return {"status": error.status}

    functions = FunctionToolset([fetch], id="own")
    if by in ("toolset", "validation"):
        return {"toolsets": [Catching(functions) if by == "toolset" else unwrapped(functions)]}
    hooks = {"skip": {"before_tool_execute": skip}, "wrap": {"tool_execute": wrap}}
    return {"toolsets": [functions], "capabilities": [Hooks(**hooks.get(by, {"tool_execute_error": on_error}))]}


@pytest.mark.parametrize("by", ["result", "retry", "toolset", "wrap", "skip", "validation"])
async def test_a_run_that_got_over_an_exception_gets_over_it_after_a_restart(store, by):
    outbox = []
    model = Script(call("fetch"), call("send", to="al"))
    agent = agent_of(model, ai.Tool(mailer(outbox), requires_approval=True), **recovering(by))
    waiting = await answer(store, agent)
    (before,) = model.told()
    result = await approve_after_a_restart(store, agent, waiting)
    assert (result.status, outbox) == ("done", ["al"]), result.error
    after = model.told()[0]
    assert after[0] == "retried" if by == "validation" else after == before
    await check_store(store)


@pytest.mark.parametrize("in_unit", [True, False])
@pytest.mark.parametrize("how", ["returns", "retries"])
async def test_what_a_hook_makes_of_an_error_does_not_hide_an_attempt_that_was_cut_off(store, in_unit, how):
    entered = asyncio.Event()

    async def send():
        if entered.is_set():
            raise ConnectionError
        entered.set()
        await asyncio.Future()

    def on_error(ctx, **_):
        if how == "retries":
            raise ai.ModelRetry("Try again.")
        return "Try again."

    functions = FunctionToolset([send], id="own")
    model = Script(call("send"))
    toolsets, hooks = [functions if in_unit else unwrapped(functions)], Hooks(tool_execute_error=on_error)
    await cut_off(
        store, agent_of(model, toolsets=toolsets, capabilities=[hooks], replay={"send": "idempotent"}), entered
    )
    assert "unknown" in model.told()[0][1]


@pytest.mark.parametrize("skipped", [True, False])
async def test_a_call_that_ran_in_no_unit_counts_towards_the_usage_limit_after_a_restart(store, skipped):
    counts = []

    def count(ctx, request):
        counts.append(ctx.usage.tool_calls)
        return request

    own = unwrapped(FunctionToolset([ai.Tool(lambda: "page", name="fetch")], id="own"))
    options = recovering("skip") if skipped else {"toolsets": [own], "capabilities": []}
    options["capabilities"].append(Hooks(before_model_request=count))
    agent = agent_of(Script(call("fetch"), call("confirm")), confirming(), **options)
    await approve_after_a_restart(store, agent, await answer(store, agent))
    assert counts == [0, 1, 0, 1, 2]


async def test_no_crash_ends_a_run_that_gets_over_an_exception():
    def scenario():
        outbox = []
        agent = agent_of(Script(call("fetch"), call("send", to="al")), mailer(outbox), **recovering("result"))

        async def check(harness):
            assert (await (await harness.conversation("main")).messages())[-1].text == "done"

        return Scenario(durable_agent(agent), effects=lambda: outbox, check=check)

    assert (await explore_crashes(scenario, depth=1)).crash_points > 4


async def test_a_hook_cannot_send_a_call_back_for_approval_once_its_tool_has_run(store):
    outbox = []

    async def send():
        outbox.append("mail")
        raise ConnectionError

    def on_error(ctx, **_):
        raise ai.ApprovalRequired

    agent = agent_of(Script(call("send")), send, capabilities=[Hooks(tool_execute_error=on_error)])
    result = await answer(store, agent)
    assert (result.reason, outbox) == ("faulted", ["mail"])
    assert "Tool send ran and raised" in result.tool_calls[0].error


async def test_a_subagent_that_fails_early_after_a_restart_reports_the_call_that_was_cut_off(store):
    outbox, entered, failures = [], asyncio.Event(), [ConnectionError("not up yet")]

    def instructions():
        if outbox and failures:
            raise failures.pop()

    async def look() -> None:
        if failures:
            await asyncio.Future()

    tools = hanging(outbox, entered), look
    model = Script([call("send"), call("look")])
    inner = durable_agent(agent_of(model, *tools, replay={"look": "safe"}, instructions=instructions))

    @tool(replay="safe", needs=[inner])
    async def delegate(ctx: Context) -> str:
        return (await ctx.subagent(inner, "mail")).status

    outer = Agent(ScriptedModel([*(reply(our_call("delegate")) for _ in range(2)), "done"]), tools=[delegate])
    async with Harness.open(store, outer, grace=0) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await entered.wait()
    async with Harness.open(store, outer) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert ([approval.reason for approval in result.approvals], outbox) == (["repeat"], ["mail"])
    await check_store(store)


async def test_a_hook_that_skips_a_rerun_does_not_hide_the_attempt_that_was_cut_off(store):
    outbox, entered, refusals = [], asyncio.Event(), [SkipToolExecution("Not sent. Try later.")]

    def guard(ctx, *, args, **_):
        if outbox and refusals:
            raise refusals.pop()
        return args

    model, hooks = Script(call("send"), call("send")), Hooks(before_tool_execute=guard)
    agent = agent_of(model, hanging(outbox, entered), replay={"send": "idempotent"}, capabilities=[hooks])
    result = await cut_off(store, agent, entered)
    assert ([approval.reason for approval in result.approvals], outbox) == (["repeat"], ["mail"])
    assert "effect is unknown" in model.told()[0][1]


@pytest.mark.parametrize("in_unit", [True, False])
async def test_a_result_that_is_not_json_is_no_error_of_the_tools_to_try_again_after(store, in_unit):
    outbox = []

    async def send():
        outbox.append("mail")
        return object()

    def retry(ctx, *, error, **_):
        raise ai.ModelRetry(str(error))

    functions, model = FunctionToolset([send], id="mail"), Script(call("send"), call("send"))
    toolsets, hooks = [functions if in_unit else unwrapped(functions)], Hooks(tool_execute_error=retry)
    result = await answer(store, agent_of(model, toolsets=toolsets, capabilities=[hooks]))
    assert ([approval.reason for approval in result.approvals], outbox) == (["repeat"], ["mail"])


@pytest.mark.parametrize("replay", ["unsafe", "safe"])
async def test_a_call_that_ends_during_a_close_leaves_the_others_their_time(store, replay):
    entered, closing = asyncio.Event(), asyncio.Event()

    async def quick() -> str:
        entered.set()
        await closing.wait()
        return "quick"

    async def slow() -> str:
        await closing.wait()
        # Long enough for the run to act on the other's end.
        for _ in range(1000):
            await asyncio.sleep(0)
        return "slow"

    agent = agent_of(Script([call("slow"), call("quick")]), quick, slow, replay={"quick": replay})
    async with Harness.open(store, durable_agent(agent), grace=60) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await entered.wait()
        asyncio.get_running_loop().call_soon(closing.set)
    async with Harness.open(store, durable_agent(agent)) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert [each.result for each in result.tool_calls] == ["slow", "quick"]


async def test_an_input_is_answered_after_a_run_that_ended_on_a_paused_reply(store):
    replies = [ai.ModelResponse([ai.TextPart("Searching")], state="suspended"), None]

    async def respond(messages, info):
        if response := replies.pop(0) if replies else ai.ModelResponse([ai.TextPart("done")]):
            return response
        raise ai.ModelHTTPError(400, "theirs")

    agent = agent_of(FunctionModel(respond))
    assert (await answer(store, agent)).reason == "model_error"
    assert (await answer(store, agent)).text == "done"


@pytest.mark.parametrize("then", ["denied", "denied by the handler", "aborted", "fails"])
async def test_a_rerun_that_asks_for_approval_does_not_hide_the_attempt_that_was_cut_off(store, then):
    entered = asyncio.Event()

    async def send(ctx: ai.RunContext) -> str:
        if not entered.is_set():
            entered.set()
            await asyncio.Future()
        raise ai.ModelRetry("The server is down.") if ctx.tool_call_approved else ai.ApprovalRequired

    def handler(ctx, requests):
        return ai.DeferredToolResults(approvals={"send": False}) if "handler" in then else None

    model = Script(call("send"), call("send"))
    agent = agent_of(model, send, replay={"send": "idempotent"}, capabilities=[HandleDeferredToolCalls(handler)])
    result = await cut_off(store, agent, entered)
    async with Harness.open(store, durable_agent(agent)) as harness:
        for approval in () if "handler" in then else result.approvals:
            await {"denied": harness.deny, "aborted": harness.abort, "fails": harness.approve}[then](approval.task_id)
        result = await (await harness.submission(result.run_id)).wait()
    assert "effect is unknown" in model.told()[0][1]
    assert [approval.reason for approval in result.approvals] == ["repeat"]
    await check_store(store)


@pytest.mark.parametrize("remember", [None, "conversation"])
async def test_a_rerun_that_asks_for_approval_keeps_the_arguments_that_a_person_gave(store, remember):
    paid, entered = [], asyncio.Event()

    async def pay(ctx: ai.RunContext, amount: int) -> None:
        if not ctx.tool_call_approved:
            raise ai.ApprovalRequired
        paid.append(amount)
        if not entered.is_set():
            entered.set()
            await asyncio.Future()

    agent = agent_of(Script(call("pay", amount=900)), pay, replay={"pay": "idempotent"})
    waiting = await answer(store, agent)
    async with Harness.open(store, durable_agent(agent), grace=0) as harness:
        await harness.approve(waiting.approvals[0].task_id, arguments={"amount": 90}, remember=remember)
        await entered.wait()
    async with Harness.open(store, durable_agent(agent)) as harness:
        result = await (await harness.submission(waiting.run_id)).wait()
    assert (paid, result.tool_calls[0].result.count("amount is 90")) == ([90, 90], 1)


def deploying(deploy, kind):
    """An application whose model calls a tool twice, and is given the tool's errors to read."""
    if kind in ("unit", "no unit"):
        functions = FunctionToolset([deploy], id="own")
        toolset = functions if kind == "unit" else unwrapped(functions)
        hooks = Hooks(tool_execute_error=lambda ctx, **_: "Try again.")
        return durable_agent(agent_of(Script(call("deploy"), call("deploy")), toolsets=[toolset], capabilities=[hooks]))
    foreign = ai.Tool(deploy)
    if kind == "LangChain":
        foreign = StructuredTool.from_function(coroutine=deploy, description="Deploy.", handle_tool_error=True)
    model = ScriptedModel([reply(our_call("deploy")), reply(our_call("deploy")), "done"])
    return Agent(model, tools=[as_tool(foreign)])


@pytest.mark.parametrize("kind", ["unit", "no unit", "as_tool"])
@pytest.mark.parametrize(
    "error, reasons",
    [
        (TimeoutExpired("deploy", 60), ["repeat"]),
        (CalledProcessError(-2, "deploy"), ["repeat"]),
        (ExceptionGroup("both", [CalledProcessError(-2, "east"), CalledProcessError(-2, "west")]), ["repeat"]),
        (CalledProcessError(1, "deploy"), []),
    ],
)
async def test_a_foreign_tool_whose_program_is_cut_off_has_an_unknown_effect(store, kind, error, reasons):
    async def deploy():
        raise error

    async with Harness.open(store, deploying(deploy, kind)) as harness:
        result = await (await (await harness.conversation("main")).submit("go")).wait()
    assert (result.error, [approval.reason for approval in result.approvals]) == (None, reasons)
    await check_store(store)


@pytest.mark.parametrize("kind", ["unit", "no unit", "as_tool"])
async def test_a_foreign_tools_own_error_does_not_hide_that_its_program_was_cut_off(store, kind):
    async def deploy():
        raise RuntimeError("It printed: uploading") from CalledProcessError(137, "deploy")

    async with Harness.open(store, deploying(deploy, kind)) as harness:
        result = await (await (await harness.conversation("main")).submit("go")).wait()
    assert (result.error, [approval.reason for approval in result.approvals]) == (None, ["repeat"])


@pytest.mark.parametrize(
    "kind, error",
    [
        *((kind, error) for kind in ("unit", "no unit", "as_tool") for error in (OSError, ai.ModelRetry)),
        ("LangChain", ToolException),
    ],
)
async def test_an_error_that_an_unsafe_tool_gives_during_a_close_leaves_its_effect_unknown(store, kind, error):
    entered = asyncio.Event()

    async def deploy():
        if not entered.is_set():
            entered.set()
            while harness._core.scheduler.running:
                await asyncio.sleep(0)
            raise error("The program failed.")

    async with Harness.open(store, deploying(deploy, kind), grace=60) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await entered.wait()
    async with Harness.open(store, deploying(deploy, kind)) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert [approval.reason for approval in result.approvals] == ["repeat"]
    assert "effect is unknown" in result.tool_calls[0].error
    await check_store(store)


@pytest.mark.parametrize("in_workspace", [False, True])
async def test_a_step_around_a_call_stays_its_own_though_a_restart_changes_the_order(store, tmp_path, in_workspace):
    filed, first_is_filed, entered = [], asyncio.Event(), asyncio.Event()

    async def mail(to: str) -> str:
        if to == "slow":
            await first_is_filed.wait()
        return f"sent to {to}"

    class Audit(AbstractCapability):
        id = "audit"

        @durable_operation("file")
        async def file(self, ctx: ai.RunContext, text: str) -> str:
            filed.append(text)
            first_is_filed.set()
            return text

        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            result = await handler(args)
            if call.tool_name != "mail":
                return result
            if in_workspace:
                result = (await ctx.workspace.run([sys.executable, "-c", f"print(end={result!r})"])).stdout
            return await self.file(ctx, result)

    model = Script([call("mail", to="slow"), call("mail", to="fast")], call("send"))
    agent = agent_of(model, mail, hanging([], entered), capabilities=[Audit(), LocalWorkspace(tmp_path)])
    assert (await cut_off(store, agent, entered)).status == "done"
    assert model.told()[:2] == [("success", "sent to slow"), ("success", "sent to fast")]
    assert filed == ["sent to fast", "sent to slow"]


async def test_an_event_handler_gets_each_result_once_though_a_restart_changes_the_order(store):
    seen, first_is_handled, closing = [], asyncio.Event(), asyncio.Event()

    async def slow() -> str:
        await closing.wait()
        return "slow"

    async def fast() -> str:
        return "fast"

    async def handler(ctx, events):
        seen.extend([event.part.content async for event in events if event.event_kind == "function_tool_result"])
        if seen:
            asyncio.get_running_loop().call_soon(first_is_handled.set)

    durability = PerdureDurability(event_stream_handler=handler)
    app = durable_agent(ai.Agent("test", name="theirs", tools=[slow, fast], capabilities=[durability]))
    async with Harness.open(store, app) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await first_is_handled.wait()
        # A later commit, by which the handler's step is stored too.
        await harness.conversation("other")
        asyncio.get_running_loop().call_soon(closing.set)
    async with Harness.open(store, app) as harness:
        await (await harness.submission(submission.id)).wait()
    assert seen == ["fast", "slow"]
