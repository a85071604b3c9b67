"""Code mode: a model's script, whose calls are nested calls."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date
from typing import Literal

import psutil
import pytest
from calls.kit import Source, Stop, crash_at, finish
from tools.kit import caller, is_alive, until

from perdure import Block, Context, Harness, NoEffect, ToolOutput, after_tool, before_tool, tool
from perdure.testing import Scenario, VirtualClock, call, explore_crashes
from perdure.tools import MCPServer, code_tool, reminder_tools
from support import calling, tool_messages


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool
    async def send(to: str, text: str = "hello") -> str:
        """Send a mail."""
        if to == "busy":
            raise NoEffect("try later")
        sent.append(to)
        if to == "lost":
            raise ConnectionError("no reply")
        return f"sent to {to}"

    return send


@tool(replay="safe")
async def echo(value=None):
    return value


@tool(replay="safe", approval=True)
async def consent() -> str:
    return "yes"


async def run(code, *tools, **options):
    async with caller(code_tool(tools, **options)) as make:
        return await make("run_code", code=code)


def interpreters():
    return [child for child in psutil.Process().children() if is_alive(child.pid) and child.name().startswith("monty")]


@dataclass
class Person:
    name: str
    born: date
    tags: list[str] | None = None


@tool(replay="safe")
async def list_people(team: Literal["north", "south"], limit: int = 10) -> list[Person]:
    """List a team.

    Args:
        team: Which one.
    """
    return [Person("first", date(2000, 1, 2)), Person("second", date(2001, 3, 4))][:limit]


def test_the_model_is_shown_each_tools_typed_signature():
    assert code_tool([list_people]).spec.description.endswith(
        "async def list_people(*, team: Literal['north', 'south'], limit: int = 10) -> "
        "list[{'name': str, 'born': Annotated[str, 'date'], 'tags': NotRequired[list[str] | None]}]:\n"
        '    """List a team.\n    team: Which one."""'
    )


async def test_a_script_gets_plain_values_and_gives_what_it_prints_and_its_last_expression(send, sent):
    code = "people = await list_people(team='north')\nprint(people[0]['born'])\n"
    result = await run(code + "[await send(to=person['name']) for person in people]", list_people, send)
    assert (result.text, result.is_error) == ('2000-01-02\n["sent to first", "sent to second"]', False)
    assert sent == ["first", "second"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("class Point:\n    pass\n[Point(), float('nan')]", "Point"),
        ("{(1, 2): 3}", "{(1, 2): 3}"),
        ("10**5000", "too large to show"),
        ("try: await echo(value=10**5000)\nexcept RuntimeError: pass", "echo(value=<too large to show>)"),
    ],
)
async def test_a_value_that_is_not_json_does_not_fail_the_script(code, expected):
    result = await run(code, echo)
    assert not result.is_error and expected in result.text


async def test_names_that_python_cannot_take_are_changed_and_a_tool_can_be_passed_around():
    tools = [tool(lambda name=name: name, name=name) for name in ("list", "get-it", "get_it", "from")]
    result = await run("[await each() for each in (list_, get_it_, get_it, from_)]", *tools)
    assert json.loads(result.text) == ["list", "get-it", "get_it", "from"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x = 1\nx / 0", "Line 2: x / 0\nZeroDivisionError"),
        ("x = 1\ny = = 2", "Line 2: y = = 2\nSyntaxError"),
        ("\nawait send(to=5)", "Line 2: await send(to=5)\nRuntimeError: Tool send was not run: its arguments are"),
        ("\nawait send(to=float('nan'))", "Line 2: await send(to=float('nan'))\nRuntimeError: Tool send was not run"),
        ("\nawait send('a')", "Line 2: await send('a')\nTypeError: send() takes only keyword arguments"),
        ("\nawait sned(to='a')", "Line 2: await sned(to='a')\nNameError: name 'sned' is not defined"),
        ("async def f():\n    await send(to='busy')\nawait f()", "Line 2: await send(to='busy')\nRuntimeError"),
    ],
)
async def test_an_error_gives_the_scripts_line(code, expected, send, sent):
    result = await run(code, send)
    assert result.is_error and expected in result.text and sent == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("while True:\n    try:\n        while True: pass\n    except BaseException: pass", "more than 0.5 seconds"),
        ("import time\nwhile True: time.time()", "Look for an endless loop"),
        ("while True:\n    try: await echo()\n    except BaseException: pass", "Line 2: a script may make 20 calls"),
        ("x = []\nwhile True: x.append('a' * 10**6)", "MemoryError"),
        ("x = [1]\nfor _ in range(60): x = [x, x]\nx", "MemoryError"),
        ("x = [1]\nfor _ in range(60): x = [x, x]\nawait echo(value=x)", "MemoryError"),
        ("while True: print('a' * 1000)", "MemoryError"),
        ("x = []\nfor _ in range(10_000): x = [x]\nx", "nested too deeply"),
        ("def f(): f()\nf()", "RecursionError"),
        ("open(PATH).read()", "Line 1: open("),
        ("open(PATH, 'w').write('changed')", "a script has no files"),
        ("import pathlib\npathlib.Path(PATH).unlink()", "a script has no files"),
        ("import os\nos.environ", "no files, network or environment"),
        ("import socket", "ModuleNotFoundError"),
        ("import time\ntime.sleep(1000)", "can't sleep"),
    ],
)
async def test_a_script_that_oversteps_gets_a_clear_error_and_the_host_goes_on(code, expected, tmp_path):
    (note := tmp_path / "note").write_text("private")
    async with caller(code_tool([echo], seconds=0.5, memory_bytes=16 * 2**20, max_calls=20)) as make:
        result = await make("run_code", code=code.replace("PATH", repr(str(note))))
        assert result.is_error and expected in result.text[-1000:] and "private" not in result.text
        assert (await make("run_code", code="1 + 1")).text == "2"
    assert note.read_text() == "private"
    await until(lambda: not interpreters())


async def test_an_abort_ends_a_script_that_is_computing():
    async with caller(code_tool([], seconds=1000)) as make:
        submission = await make.start("run_code", code="while True: pass")
        await until(lambda: any(each.cpu_times().user > 0.05 for each in interpreters()))
        await make.chat.abort()
        assert (await submission.wait()).reason == "aborted"
        await until(lambda: not interpreters())


async def test_each_call_under_gather_has_its_own_hooks_and_approval(send, sent):
    code = """import asyncio
async def tell(to):
    try:
        return await send(to=to)
    except RuntimeError as error:
        return str(error)
async def chain():
    return [await tell(to) for to in ("a", "root", "b")]
await asyncio.gather(consent(), chain())"""
    guard = before_tool(lambda made: Block("no") if made.arguments.get("to") == "root" else None)
    agent = calling(call("run_code", {"code": code}), tools=[code_tool([send, consent])], hooks=[guard])
    async with Harness.open(":memory:", agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        (approval,) = (await submission.wait()).approvals
        assert (approval.tool, sent) == ("consent", ["a", "b"])
        await harness.approve(approval.task_id)
        assert (await submission.wait()).status == "done"
        assert (await tool_messages(harness))[0].text.startswith(
            '["yes", ["sent to a", "Tool send was blocked: no", "sent to b"]]'
        )


async def test_a_failed_script_lets_its_calls_finish_and_says_what_each_did(send, sent):
    failed = asyncio.Event()

    @tool
    async def slow(what: str) -> None:
        await failed.wait()
        sent.append(what)

    code = "import asyncio\nawait asyncio.gather(slow(what='late'), send(to='a'), send(to='busy'))"
    async with caller(code_tool([send, slow])) as make:
        submission = await make.start("run_code", code=code)
        await until(lambda: sent and not interpreters())
        failed.set()
        await submission.wait()
        result = await make.last_result()
    assert result.is_error and sent == ["a", "late"] and "unknown" not in result.text
    assert "must not be repeated:\n- call-1, line 2, slow(what='late')\n- call-2, line 2, send(to='a')\n" in result.text


async def test_an_unknown_effect_is_told_and_not_repeated_though_the_script_swallows_it_and_tries_again(send, sent):
    code = """for to in ("lost", "busy"):
    for more in ({}, {"text": "hello"}):
        try:
            await send(to=to, **more)
        except BaseException:
            pass
"all sent\""""
    result = await run(code, send)
    assert sent == ["lost"] and not result.is_error
    assert "repeat one:\n- call-1, line 4, send(to='lost'): ConnectionError: no reply" in result.text
    assert result.text.count("try later") == 2


async def test_a_script_waits_days_for_an_approval_and_reads_the_same_time_and_chance_on_a_rerun(tmp_path, send, sent):
    code = """import datetime, random, time
def reading():
    return f"{datetime.date.today()} {datetime.datetime.now()} {time.time()} {random.random()}"
before = reading()
await send(to=before)
await consent()
[before, reading()]"""
    clock, tools = VirtualClock(), code_tool([send, consent])
    async with caller(tools, store=tmp_path / "store", clock=clock) as make:
        submission = await make.start("run_code", code=code)
        (approval,) = (await submission.wait()).approvals
    await until(lambda: not interpreters())
    clock.advance(3 * 86_400)
    async with caller(tools, store=tmp_path / "store", clock=clock) as make:
        await make.harness.approve(approval.task_id)
        await (await make.harness.submission(submission.id)).wait()
        before, after = json.loads((await make.last_result()).text)
        chances = [(await make("run_code", code="import random\nrandom.random()")).text for _ in range(2)]
    assert sent == [before] and before.startswith("2030-01-01 2030-01-01 00:00:00 1893456000.0")
    assert after.startswith("2030-01-04") and chances[0] != chances[1]


async def test_a_rerun_keeps_the_order_in_which_calls_ended(tmp_path, sent):
    turns = {"a": asyncio.Event(), "b": asyncio.Event(), "c": asyncio.Event()}

    @tool(replay="safe")
    async def fetch(name: str) -> None:
        await turns[name].wait()

    @tool
    async def note(seen: str) -> None:
        sent.append(seen)
        turns[{"c": "a", "ca": "b"}.get(seen, "c")].set()

    code = """import asyncio
seen = []
async def one(name):
    await fetch(name=name)
    seen.append(name)
    await note(seen="".join(seen))
await asyncio.gather(one("a"), one("b"), one("c"))
await consent()
seen"""
    turns["c"].set()
    async with caller(code_tool([fetch, note, consent]), store=tmp_path / "store") as make:
        submission = await make.start("run_code", code=code)
        (approval,) = (await submission.wait()).approvals
    async with caller(code_tool([fetch, note, consent]), store=tmp_path / "store") as make:
        await make.harness.approve(approval.task_id)
        await (await make.harness.submission(submission.id)).wait()
        assert (await make.last_result()).text == '["c", "a", "b"]'
    assert sent == ["c", "ca", "cab"]


async def test_a_rerun_that_would_make_other_calls_is_stopped(tmp_path, send, sent):
    code = "await send(to='a')\nawait consent()\nawait send(to='b')"
    async with caller(code_tool([send, consent]), store=tmp_path / "store") as make:
        submission = await make.start("run_code", code=code)
        (approval,) = (await submission.wait()).approvals

    def reword(arguments):
        return {"code": arguments["code"].replace("'a'", "'A'")}

    async with caller(code_tool([send, consent], version=2, migrations={1: reword}), store=tmp_path / "store") as make:
        await make.harness.approve(approval.task_id)
        await (await make.harness.submission(submission.id)).wait()
        assert "ran differently" in (text := (await make.last_result()).text) and "send (" in text
    assert sent == ["a"]


async def test_a_gather_of_more_calls_than_are_watched_gives_every_value():
    assert (
        await run("import asyncio\nsum(await asyncio.gather(*[echo(value=n) for n in range(100)]))", echo)
    ).text == "4950"


async def test_a_script_goes_on_when_its_interpreter_is_killed(send, sent):
    async with caller(code_tool([send, consent])) as make:
        submission = await make.start("run_code", code="await send(to='a')\nawait consent()\nawait send(to='b')")
        (approval,) = (await submission.wait()).approvals
        (interpreter,) = await until(lambda: len(found := interpreters()) == 1 and found)
        interpreter.kill()
        await make.harness.approve(approval.task_id)
        await submission.wait()
        assert ((await make.last_result()).text, sent) == ("sent to b", ["a", "b"])


@pytest.mark.parametrize("listed", [True, False])
async def test_a_script_reaches_no_tool_that_was_taken_away_even_while_it_waited(listed, tmp_path, send, sent):
    tools = [send, consent, code_tool([send, consent] if listed else None)]
    async with caller(*tools, store=tmp_path / "store") as make:
        submission = await make.start("run_code", code="await send(to='a')\nawait consent()\nawait send(to='b')")
        (approval,) = (await submission.wait()).approvals
        await make.chat.configure(tools=["run_code", "consent"])
    async with caller(*tools, store=tmp_path / "store") as make:
        await make.harness.approve(approval.task_id)
        await (await make.harness.submission(submission.id)).wait()
        assert "Line 3: await send(to='b')\nNameError" in (await make.last_result()).text
        assert "NameError" in (await make("run_code", code="f = send\nawait f(to='c')")).text
    assert sent == ["a"]


async def test_a_script_reaches_only_the_tools_that_it_was_given(send, sent):
    inner, outer = tool(lambda: 1, name="inner", callers="tools"), tool(lambda: 2, name="outer", callers="model")
    async with caller(send, inner, outer, code_tool([echo], name="listed"), code_tool()) as make:
        assert "NameError" in (await make("listed", code="await send(to='a')")).text
        for name in ("inner", "outer", "echo", "run_code"):
            assert "NameError" in (await make("run_code", code=f"await {name}()")).text
    assert sent == []


def test_what_a_script_could_never_call_is_refused_at_once():
    with pytest.raises(ValueError, match="callers='model'"):
        code_tool([tool(lambda: 1, name="outer", callers="model")])
    with pytest.raises(TypeError, match=r"beside a code_tool\(\) with no list"):
        code_tool([MCPServer("files", command="unused")])
    with pytest.raises(ValueError, match="must be positive"):
        code_tool([], seconds=0)


async def test_every_crash_of_a_script_that_gathers_and_retries_repeats_nothing():
    code = """import asyncio, random
async def tell(to):
    text = f"{await echo(value=to)} {random.random()}"
    for attempt in range(2):
        try:
            return await send(to=to, text=text)
        except RuntimeError:
            pass
await asyncio.gather(tell("a"), tell("b"))"""

    def scenario():
        sent = []

        @tool
        async def send(to: str, text: str) -> None:
            sent.append(to)

        async def check(harness):
            (result,) = await tool_messages(harness)
            assert not result.is_error and len(sent) == len(set(sent))
            assert all(to in sent or f"send(to='{to}'" in result.text.partition("is unknown")[2] for to in "ab")

        agent = calling(call("run_code", {"code": code}), tools=[code_tool([send, echo])])
        return Scenario(agent, effects=lambda: sent, check=check)

    assert (await explore_crashes(scenario, depth=1)).crash_points > 30


@pytest.mark.parametrize(
    "batch", ['await send(to="a"); await send(to="cut")', 'await asyncio.gather(send(to="cut"), send(to="a"))']
)
async def test_a_script_that_retries_a_whole_batch_after_a_crash_repeats_none_of_it(store, batch):
    sent, stop = [], Stop()

    @tool(concurrency=1)
    async def send(to: str) -> None:
        sent.append(to)
        if to == "cut":
            await stop()

    code = f"""import asyncio
for attempt in range(3):
    try:
        await echo(value=1)
    except RuntimeError:
        print("a read was refused")
    try:
        {batch}
        break
    except RuntimeError:
        pass"""
    agent = calling(call("run_code", {"code": code}), tools=[code_tool([send, echo])])
    await crash_at(stop, store, agent)
    async with Harness.open(store, agent) as harness:
        (result,) = await finish(harness)
    assert sorted(sent) == ["a", "cut"] and "a read was refused" not in result.text


async def test_a_script_repeats_none_of_a_batch_whose_source_was_away_at_the_restart(store):
    sent, stop = [], Stop()

    @tool
    async def send(to: str, cc: str | None = None) -> None:
        sent.append(to)
        if to == "cut":
            await stop()

    served = [send]

    @tool(replay="safe")
    async def await_server() -> None:
        served[:] = [send]

    code = """for attempt in range(2):
    try:
        for to in ("a", "cut"):
            await send(to=to, cc=None)
        break
    except RuntimeError:
        await await_server()"""
    agent = calling(call("run_code", {"code": code}), tools=[code_tool(), Source(served), await_server])
    await crash_at(stop, store, agent)
    served.clear()
    async with Harness.open(store, agent) as harness:
        await harness.idle()
    assert sent == ["a", "cut"]


@pytest.mark.parametrize(
    ("replay", "hooks"),
    [
        ("idempotent", []),
        (
            "unsafe",
            [after_tool(lambda call, result: ToolOutput("Sorry.", diagnostics=[]) if result.is_error else None)],
        ),
    ],
    ids=["its rerun has no effect", "a hook rewords the error"],
)
async def test_a_script_repeats_no_batch_whatever_the_error_of_the_call_that_was_cut_off(
    store, send, sent, replay, hooks
):
    stop = Stop()

    @tool(replay=replay)
    async def book() -> None:
        await stop()
        raise NoEffect("The service is down.")

    code = """for attempt in range(3):
    try:
        await send(to="a")
        await book()
        break
    except RuntimeError:
        pass"""
    agent = calling(call("run_code", {"code": code}), tools=[code_tool([send, book])], hooks=hooks)
    await crash_at(stop, store, agent)
    async with Harness.open(store, agent) as harness:
        await finish(harness)
    assert sent == ["a"]


@pytest.mark.parametrize("name", ["send", "send_and_fail", "send_oddly"])
async def test_a_script_does_not_retry_a_call_that_had_its_effect_and_ended_in_an_error(send, sent, name):
    @tool(replay="safe")
    async def send_and_fail(ctx: Context, to: str) -> None:
        await ctx.call(send.bind(to))
        raise ConnectionError("The log is down.")

    @tool
    async def send_oddly(to: str):
        sent.append(to)
        return object()

    code = f"""for attempt in range(3):
    try:
        await {name}(to="a")
        break
    except RuntimeError:
        pass"""
    hooks = [after_tool(lambda call, result: 1 / 0 if call.name == name == "send" else None, on_error="withhold")]
    agent = calling(call("run_code", {"code": code}), tools=[code_tool([send, send_and_fail, send_oddly])], hooks=hooks)
    async with Harness.open(":memory:", agent) as harness:
        (result,) = await finish(harness)
    assert sent == ["a"]
    assert f"must not be repeated:\n- call-1, line 3, {name}(to='a')" in result.text


async def test_a_script_that_retries_a_batch_after_a_crash_sets_its_reminder_once(store):
    stop = Stop()

    @tool
    async def send() -> None:
        await stop()

    code = """for attempt in range(3):
    try:
        await remind(text="Tea", in_minutes=60)
        await send()
        break
    except RuntimeError:
        pass"""
    agent = calling(call("run_code", {"code": code}), tools=[code_tool([send, *reminder_tools("UTC")])])
    await crash_at(stop, store, agent)
    async with Harness.open(store, agent) as harness:
        await finish(harness)
        assert len(await harness.tasks(kind="perdure.schedule")) == 1


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize(
    "routes",
    [("send_all(people=['cut'])", "send(to='cut')"), ("send(to='cut')", "send_all(people=['cut'])")],
    ids=["from a batch", "to a batch"],
)
async def test_a_script_that_falls_back_on_another_tool_needs_approval_to_repeat_an_unknown_effect(
    store, routes, guarded
):
    sent, stop = [], Stop()

    @tool
    async def send(to: str) -> None:
        sent.append(to)
        if to == "cut":
            await stop()

    @tool(replay="safe", needs=[send])
    async def send_all(ctx: Context, people: list[str]) -> None:
        for person in people:
            (await ctx.call(send.bind(person))).unwrap()

    code = "try:\n    await {}\nexcept RuntimeError:\n    await send(to='other')\n    await {}".format(*routes)
    agent = calling(call("run_code", {"code": code}), tools=[code_tool([send, send_all])], approve_repeats=guarded)
    await crash_at(stop, store, agent)
    async with Harness.open(store, agent) as harness:
        await harness.idle()
        waiting = [(approval.tool, approval.reason) for approval in await harness.approvals()]
    assert (sent, waiting) == (["cut", "other"] + ["cut"] * (not guarded), [("send", "repeat")] * guarded)


async def test_a_fallback_after_a_gather_repeats_no_call_that_the_script_has_yet_to_hear_of(store):
    sent, stop = [], Stop()

    async def look(ctx: Context, to: str) -> None:
        if to == "slow":
            await ctx.sleep(60)

    @tool(reconcile=look)
    async def send(to: str) -> None:
        sent.append(to)
        if len(sent) <= 2:
            await (stop() if len(sent) == 2 else asyncio.Future())

    @tool(replay="safe", needs=[send])
    async def send_all(ctx: Context, people: list[str]) -> None:
        await asyncio.gather(*(ctx.call(send.bind(person), key=person) for person in people))

    code = """
import asyncio
try:
    await asyncio.gather(send(to="quick"), send(to="slow"))
except RuntimeError:
    await send_all(people=["quick", "slow"])
"""
    agent = calling(call("run_code", {"code": code}), tools=[code_tool([send, send_all])])
    await crash_at(stop, store, agent)
    async with Harness.open(store, agent, clock=VirtualClock()) as harness:
        await harness.idle()
        waiting = [approval.reason for approval in await harness.approvals()]
    assert (sorted(sent), waiting) == (["quick", "slow"], ["repeat"] * 2)
