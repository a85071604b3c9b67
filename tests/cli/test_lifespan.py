"""An application's lifespan under the commands that run it for long."""

import pytest
from fleet.rig import until

from perdure import connect

APPLICATION = """
import asyncio, contextlib
from mailer import effect, script
from perdure import Agent, App, Context, tool
from perdure.testing import ScriptedModel

@contextlib.asynccontextmanager
async def lifespan(harness):
    effect("entered")
    try:
        yield "the bank"
    finally:
        effect("left")

@tool(replay="safe")
async def pay(ctx: Context, to: str) -> None:
    effect(f"pay {to} through {ctx.deps}")
    try:
        await asyncio.Future()
    finally:
        effect("suspended")

app = App(Agent(ScriptedModel(script), tools=[pay]), lifespan=lifespan)
"""


@pytest.mark.parametrize("verb", ["serve", "chat", "worker"])
async def test_lifespan_surrounds_the_work_and_is_left_at_a_termination(request, folder, spawn, effects, verb):
    (folder / "lasting.py").write_text(APPLICATION)
    store, flags = "store.db", ["--port", "0"] if verb == "serve" else []
    if verb == "worker":
        database = request.getfixturevalue("postgres").new_database()
        store = f"{database}?store=one"
        flags = ["--store", database, "--temporal", request.getfixturevalue("temporal").address]
    process = spawn(verb, "--app", "lasting.py:app", *flags)
    if verb != "worker":
        await until(lambda: effects() or process.poll() is not None)
    await connect(store).send("main", "pay me")
    await until(lambda: "pay me through the bank" in effects() or process.poll() is not None)
    process.terminate()
    process.wait()
    assert effects()[-4:] == ["entered", "pay me through the bank", "suspended", "left"], process.stderr.read()
