"""An assistant whose tools have children. Its input is the name of the tool to call."""

import asyncio
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from perdure import Agent, tool
from perdure.testing import ScriptedModel, call, reply

forking = multiprocessing.get_context("fork")


def terminate():
    child = forking.Process(target=time.sleep, args=(20,))
    child.start()
    child.terminate()
    child.join()
    return child.exitcode


def pool():
    with forking.Pool(2) as workers:
        workers.apply_async(time.sleep, (20,))
        return workers.apply(abs, (-4,))


def fork():
    if not (child := os.fork()):
        sys.exit(7)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), Path("store.db.sock").is_socket()]


def fork_and_return():
    return (child := os.fork()) and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def on_the_loop(function, **options):
    async def work():
        return function()

    return tool(work, **options)


@tool
async def exit_beside():
    async def leave():
        sys.exit(3)

    await asyncio.gather(leave(), asyncio.sleep(0))


@tool
async def fork_and_await():
    if not (child := os.fork()):
        await asyncio.sleep(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@tool
async def pay():
    with open("effects", "a") as file:
        print("paid", file=file)


@tool
def slow():
    print("working", flush=True)
    return input()


@tool
async def deploy():
    """Fail some turns of the loop after the host has had SIGTERM, as if that had killed a program too."""
    print("working", flush=True)
    while signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        await asyncio.sleep(0)
    for _ in range(20):
        await asyncio.sleep(0)
    raise RuntimeError("The program failed.")


tools = [deploy, exit_beside, fork_and_await, pay, slow]
for function in (terminate, pool, fork, fork_and_return):
    name = function.__name__
    tools += [tool(function), on_the_loop(function, name=f"async_{name}")]
    tools.append(on_the_loop(function, name=f"timed_{name}", timeout=30))


def script(request):
    if request.turn:
        return " | ".join(message.text for message in request.messages if message.role == "tool")
    return reply(*map(call, request.messages[-1].text.split()))


agent = Agent(ScriptedModel(script), tools=tools)
