"""A host whose signal handler calls `sys.exit`, which Python raises inside whatever code is running."""

import asyncio
import gc
import signal
import sys

import anyio
import pytest
from pydantic import BaseModel, field_serializer

from perdure import Agent, App, Context, Harness, before_tool, task, tool
from perdure.testing import ScriptedModel, call, reply

HANDLERS = {"named": lambda number, frame: sys.exit(7), "starred": lambda *_: sys.exit(7)}


@pytest.fixture(params=HANDLERS)
def terminate(request):
    """A function that sends SIGTERM to this process, the first time only."""
    before, due = signal.signal(signal.SIGTERM, HANDLERS[request.param]), [signal.SIGTERM]
    yield lambda: signal.raise_signal(due.pop()) if due else None
    signal.signal(signal.SIGTERM, before)


def after_restart(store, app, work):
    async def main():
        async with Harness.open(store, app) as harness:
            return await work(harness)

    with pytest.raises(SystemExit, match="7"):
        asyncio.run(main())
    # asyncio logs the task that the exit came out of when that is collected, which mustn't be in another test.
    gc.collect()
    return asyncio.run(main())


async def ask(harness):
    return await (await (await harness.conversation("main")).submit("Pay", request_id="1")).wait()


@pytest.mark.parametrize("where", ["tool", "timed tool", "side task"])
def test_exit_in_the_hosts_signal_handler_cuts_a_call_off_and_does_not_fail_it(tmp_path, terminate, where):
    paid = []

    async def transfer():
        paid.append(1)
        terminate()

    @tool(timeout=30 if where == "timed tool" else None)
    async def pay() -> None:
        await (asyncio.create_task(transfer()) if where == "side task" else transfer())

    agent = Agent(ScriptedModel([reply(call("pay")), reply(call("pay")), "Paid."]), tools=[pay])
    result = after_restart(tmp_path / "store.db", agent, ask)
    assert (paid, [each.reason for each in result.approvals]) == ([1], ["repeat"])


@pytest.mark.parametrize("where", ["model", "hook", "async hook"])
def test_exit_in_the_hosts_signal_handler_fails_no_run(tmp_path, terminate, where):
    def model(request):
        if where == "model":
            terminate()
        return request.messages[-1].text if request.replies else reply(call("pay"))

    async def later(call):
        terminate()

    @tool
    async def pay() -> str:
        return "Paid."

    hook = before_tool(later if where == "async hook" else lambda call: terminate())
    result = after_restart(tmp_path / "store.db", Agent(ScriptedModel(model), tools=[pay], hooks=[hook]), ask)
    assert (result.status, result.text) == ("done", "Paid.")


def test_exit_in_the_hosts_signal_handler_fails_no_task(tmp_path, terminate):
    @task("report")
    async def report(ctx: Context, _: None) -> str:
        terminate()
        return "written"

    async def work(harness):
        return await (await harness.spawn(report, None, key="report")).wait()

    assert after_restart(tmp_path / "store.db", App(tasks=[report]), work) == "written"


def test_exit_that_strikes_in_the_writer_does_not_hang_the_close(tmp_path, terminate):
    async def work(harness):
        write = harness._core.storage.write

        async def struck(batch):
            terminate()
            await write(batch)

        harness._core.storage.write = struck
        return await ask(harness)

    assert after_restart(tmp_path / "store.db", Agent(ScriptedModel(["Paid."])), work).text == "Paid."


async def in_a_task_group(terminate):
    async with anyio.create_task_group():
        terminate()


async def in_a_serializer(terminate):
    class Receipt(BaseModel):
        total: int = 5

        @field_serializer("total")
        def shown(self, total):
            terminate()

    Receipt().model_dump()


@pytest.mark.parametrize("wrapped", [in_a_task_group, in_a_serializer])
@pytest.mark.parametrize("where", ["tool", "loop", "task"])
def test_exit_that_a_library_wraps_in_its_own_error_is_still_the_hosts(tmp_path, terminate, wrapped, where):
    paid, store = [], tmp_path / "store.db"

    async def work() -> str:
        await wrapped(terminate)
        return "Done."

    @tool
    async def pay() -> None:
        paid.append(1)
        await work()

    @task("report")
    async def report(ctx: Context, _: None) -> str:
        return await work()

    async def spawn(harness):
        return await (await harness.spawn(report, None, key="report")).wait()

    if where == "tool":
        agent = Agent(ScriptedModel([reply(call("pay")), reply(call("pay")), "Paid."]), tools=[pay])
        assert (after_restart(store, agent, ask).status, paid) == ("waiting", [1])
    elif where == "loop":
        assert after_restart(store, Agent(ScriptedModel([]), loop=lambda _: work()), ask).text == "Done."
    else:
        assert after_restart(store, App(tasks=[report]), spawn) == "Done."


def test_keyboard_interrupt_that_a_task_group_wraps_is_still_the_hosts(tmp_path):
    paid = []

    @tool
    async def pay() -> None:
        paid.append(1)
        async with anyio.create_task_group():
            raise KeyboardInterrupt

    agent = Agent(ScriptedModel([reply(call("pay")), reply(call("pay")), "Paid."]), tools=[pay])

    async def main():
        async with Harness.open(tmp_path / "store.db", agent) as harness:
            return await ask(harness)

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    gc.collect()
    assert (asyncio.run(main()).status, paid) == ("waiting", [1])
