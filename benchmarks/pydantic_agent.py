"""Run one pydantic-ai agent bare, on Perdure and on DBOS, and compare their CPU time with the least possible."""

import asyncio
import gc
import os
import sys
import time
from argparse import Namespace
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median

from pydantic_ai import Agent, UsageLimits, durable_exec
from pydantic_ai.messages import ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage

import perdure
from benchmarks import report
from benchmarks.processes import BenchmarkFailed, file_mb, scratch_folder
from benchmarks.report import figure, table, verdict
from benchmarks.workloads import ANSWER, SIZES, WIRE_RESULT_BYTES, WIRE_TOKENS, chat_server, echoed
from perdure.integrations.pydantic_ai import PerdureDurability, durable_agent

SCRIPTED_TURNS = (10, 40, 160)
SDK_TURNS = (10, 40, SIZES["wire"])
MOST_TIMES_BARE = 1.3
MOST_GROWTH = 1.2
NO_LIMITS = UsageLimits(request_limit=None)


@dataclass(frozen=True)
class Work:
    """A run of so many turns. Its model is scripted, unless it has the `url` of a server."""

    turns: int
    url: str | None = None
    streams: bool = False
    # The streamed text that has reached the user's code.
    heard: list[str] = field(default_factory=list)

    @property
    def model(self) -> str:
        return "streamed" if self.streams else "whole replies" if self.url else "scripted"

    @property
    def handler(self):
        """An `event_stream_handler`, if the replies are streamed."""

        async def listen(ctx, events) -> None:
            async for event in events:
                if isinstance(event, PartDeltaEvent):
                    self.heard.append(getattr(event.delta, "content_delta", ""))
                elif isinstance(event, PartStartEvent):
                    self.heard.append(getattr(event.part, "content", ""))

        return listen if self.streams else None

    @property
    def result_bytes(self) -> int:
        return WIRE_RESULT_BYTES if self.url else 8

    def tool(self):
        async def echo(n: int) -> str:
            return echoed(n, self.result_bytes)

        return echo

    def agent(self, tool, *capabilities) -> Agent:
        async def respond(messages, info) -> ModelResponse:
            turn = len(messages) // 2
            if turn and messages[-1].parts[0].content != echoed(turn - 1, self.result_bytes):
                raise BenchmarkFailed(f"Turn {turn} was given {messages[-1].parts}.")
            part = ToolCallPart("echo", {"n": turn}, f"call_{turn}") if turn < self.turns else TextPart(ANSWER)
            # Without a usage, the model would estimate one from the whole history, and hide the cost of the engines.
            return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

        provider = self.url and OpenAIProvider(base_url=self.url, api_key="none")
        model = OpenAIChatModel("bench", provider=provider) if provider else FunctionModel(respond)
        return Agent(model, name="echoer", tools=[tool], capabilities=capabilities)


async def timed(work: Work, run) -> float:
    """The CPU time of all threads, for a second run: the first has filled the caches."""
    await run("warm")
    work.heard.clear()
    gc.collect()
    began = time.process_time()
    if (answer := await run("measured")) != ANSWER:
        raise BenchmarkFailed(f"The run ended with {answer!r}.")
    seconds = time.process_time() - began
    if (tokens := "".join(work.heard).count("word")) != work.streams * work.turns * WIRE_TOKENS:
        raise BenchmarkFailed(f"{tokens} tokens were streamed in {work.turns} turns.")
    return seconds


class EmptyBackend(durable_exec.JournalCallableOperationBackend):
    async def execute(self, *, body, **_):
        return await body()


class EmptyEngine(durable_exec.BaseDurabilityCapability):
    """What pydantic-ai does for any engine. This one encodes nothing and stores nothing."""

    engine_spec = durable_exec.DurabilityEngineSpec(
        engine_name="Empty", durable_unit_noun="step", durable_container_noun="run"
    )

    @property
    def in_durable_context(self) -> bool:
        return not self.in_durable_unit

    def get_durable_operation_backend(self) -> EmptyBackend:
        config = durable_exec.RoleBasedOperationConfig(model={}, event={}, capability={}, tool={})
        return EmptyBackend(agent_name=self.name, default_model_id=self.default_model_id, config=config)


async def in_memory(work: Work, agent: Agent, **options) -> float:
    async def run(name: str) -> str:
        return (await agent.run("go", usage_limits=NO_LIMITS, **options)).output

    return await timed(work, run)


async def bare(work: Work, store: Path) -> float:
    return await in_memory(work, work.agent(work.tool()), event_stream_handler=work.handler)


async def floor(work: Work, store: Path) -> float:
    """The least that makes an effect once: an engine that stores nothing, and one synced byte before each call."""
    with store.open("ab", buffering=0) as intents:
        tool = work.tool()

        async def echo(n: int) -> str:
            intents.write(b".")
            await asyncio.to_thread(os.fsync, intents.fileno())
            return await tool(n)

        return await in_memory(work, work.agent(echo, EmptyEngine(event_stream_handler=work.handler)))


async def durable(work: Work, store: Path) -> float:
    agent = durable_agent(work.agent(work.tool(), PerdureDurability()), usage_limits=NO_LIMITS)
    async with perdure.Harness.open(store, agent) as harness:

        async def run(name: str) -> str:
            chat = await harness.conversation(name)
            if not work.streams:
                return (await (await chat.submit("go")).wait()).text
            async with chat.events() as events:
                submission = await chat.submit("go")
                async for event in events:
                    if event.type == "text_delta":
                        work.heard.append(event.text)
                    elif event.type == "run_end":
                        break
            return (await submission.wait()).text

        return await timed(work, run)


async def dbos(work: Work, store: Path) -> float:
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    import benchmarks.runners.dbos  # noqa: F401 - switches SQLite to WAL

    DBOS(config={"name": "echoer", "system_database_url": f"sqlite:///{store}", "log_level": "ERROR"})
    agent = work.agent(DBOS.step()(work.tool()), DBOSDurability(event_stream_handler=work.handler))

    @DBOS.workflow()
    async def run(name: str) -> str:
        return (await agent.run("go", usage_limits=NO_LIMITS)).output

    DBOS.launch()
    try:
        return await timed(work, run)
    finally:
        DBOS.destroy(destroy_registry=True)


def measure(work: Work, options: Namespace) -> tuple[list[float], float]:
    """Each system's median milliseconds a turn, and the kilobytes of Perdure's file."""
    times = {system: [] for system in (bare, floor, durable, dbos)}
    for _ in range(options.repeats):
        with scratch_folder(options.output) as folder:
            for system, taken in times.items():
                taken.append(asyncio.run(system(work, Path(folder, system.__name__))) / work.turns * 1000)
            size = file_mb(Path(folder, "durable")) * 1000
    return [*map(median, times.values())], size


def row(work: Work, alone: float, least: float, ours: float, theirs: float, size: float) -> list[str]:
    return [
        work.model,
        str(work.turns),
        figure(alone),
        f"{least / alone:.2f}",
        f"{ours / alone:.2f}: {verdict(ours / alone <= MOST_TIMES_BARE)}",
        f"{theirs / alone:.2f}",
        verdict(ours < theirs),
        f"{figure(size)} KB",
    ]


def main() -> None:
    parser = report.parser_for("pydantic_agent", __doc__)
    parser.add_argument("--repeats", type=report.positive(int), default=5)
    options = parser.parse_args()
    if not find_spec("dbos"):
        sys.exit("This needs DBOS. Install it with: pip install 'pydantic-ai-slim[dbos]'")
    rows = [["model", "turns", "bare, ms a turn", "floor", "Perdure", "DBOS", "ahead of DBOS", "Perdure's file"]]
    for streams, turns in product((True, False), [report.scaled(each, options.scale) for each in SDK_TURNS]):
        with chat_server(turns, WIRE_TOKENS, WIRE_RESULT_BYTES) as url:
            times, size = measure(work := Work(turns, url, streams), options)
        rows.append(row(work, *times, size))
    sizes = []
    for turns in (report.scaled(each, options.scale) for each in SCRIPTED_TURNS):
        times, size = measure(Work(turns), options)
        rows.append(row(Work(turns), *times, size))
        sizes.append((turns, size))
    (few, small), (more, middle), (most, large) = sizes
    growth = (large - middle) / (most - more) / ((middle - small) / (more - few or 1) or 1)
    text = (
        f"pydantic-ai {version('pydantic-ai-slim')} and DBOS {version('dbos')}, with `--repeats {options.repeats}`.\n"
        f"{report.machine()}.\n\n"
        f"{table(*rows)}\n\nA late turn adds {growth:.2f} times as much to the file as an early one "
        f"(at most {MOST_GROWTH}: {verdict(growth <= MOST_GROWTH)})."
    )
    print(text)
    if options.write_docs:
        report.rewrite_section("pydantic-ai", text)


if __name__ == "__main__":
    main()
