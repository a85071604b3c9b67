import asyncio
from contextlib import suppress

import pytest
from runs.kit import Gate, Recording, crash, echo, events_until, texts, turns

from perdure import Agent, App, CannotMigrate, Context, Document, Harness, Limits, Usage, before_tool, task, tool
from perdure.models import ModelError
from perdure.testing import ScriptedModel, call, reply
from support import ask


class OwnLoop:
    """A provider that runs its own tool loop: it calls `echo` until the context has three results."""

    name = "own"

    async def respond(self, request, stream):
        have = sum(message.role == "tool" for message in request.messages)
        for number in range(have, 3):
            results = await stream.run_tools(reply(call("echo", {"text": str(number)}), usage=Usage(input_tokens=1)))
            assert results[0].text == str(number)
        return reply("done", usage=Usage(input_tokens=1))


async def until_answered(loop):
    while (await loop.turn()).results:
        pass


def scripted():
    return ScriptedModel(turns(3, usage=Usage(input_tokens=1)))


@pytest.mark.parametrize("own", ["loop", "provider"])
async def test_another_loop_gets_the_same_calls_hooks_events_and_counts(store, own):
    async def observe(conversation, model, **options):
        hooked = []
        agent = Agent(model, tools=[echo], hooks=[before_tool(lambda made: hooked.append(made.name))], **options)
        async with Harness.open(store, agent) as h, (await h.conversation(conversation)).events() as stream:
            result = await ask(h, conversation=conversation)
            streamed = ("text_delta", "tool_announced")
            types = [event.type for event in await events_until(stream, "run_end") if event.type not in streamed]
        return result.text, result.turns, result.successful_tool_calls, result.usage, hooked, types

    other = observe("own", scripted(), loop=until_answered) if own == "loop" else observe("own", OwnLoop())
    assert await other == await observe("standard", scripted())


@pytest.mark.parametrize("options", [{"model": OwnLoop()}, {"model": scripted(), "loop": until_answered}])
async def test_max_turns_stops_another_loop(store, options):
    async with Harness.open(store, Agent(**options, tools=[echo], max_turns=2)) as harness:
        result = await ask(harness)
    assert (result.reason, result.turns, result.successful_tool_calls) == ("max_turns", 2, 2)


async def test_a_custom_loop_restarts_from_its_top_and_repeats_nothing(store):
    gate, sent = Gate(), []

    @tool
    async def send(text: str) -> str:
        sent.append(text)
        return "sent"

    async def draft_and_send(loop):
        draft = await loop.turn()
        await loop.say("Shorter.")
        receipt = await loop.call("send", {"text": draft.reply.text})
        await loop.call("hold")
        return {"receipt": receipt.text, "last": (await loop.turn()).reply.text}

    model = Recording(lambda request: f"draft {request.turn}")
    agent = Agent(model, tools=[send, gate.tool], loop=draft_and_send, output_type=dict[str, str])
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await gate.entered.wait()
        crash(harness)
    gate.open.set()
    async with Harness.open(store, agent) as harness:
        result = await (await harness.submission(submission.id)).wait()
        assert (await texts(await harness.conversation("main"))).count(("user", "Shorter.")) == 1
    assert (result.output, sent, len(model.requests)) == ({"receipt": "sent", "last": "draft 3"}, ["draft 0"], 2)


async def test_a_loop_that_makes_another_call_on_its_rerun_faults_instead_of_getting_the_wrong_result(store):
    gate, words = Gate(), iter("ab")

    async def fickle(loop):
        await loop.call("echo", {"text": next(words)})
        await loop.call("hold")

    agent = Agent(ScriptedModel([]), tools=[echo, gate.tool], loop=fickle)
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await gate.entered.wait()
    gate.open.set()
    async with Harness.open(store, agent) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert (result.reason, "KeyConflict" in result.error) == ("faulted", True)


async def test_what_a_loop_gave_up_before_it_began_makes_a_rerun_repeat_nothing_after_it(store):
    gate, done = Gate(), []

    @tool
    async def send() -> None:
        done.append("sent")

    async def impatient(loop):
        first = asyncio.create_task(loop.call("echo", {"text": "first"}))
        await asyncio.sleep(0)
        for queued in (loop.call("echo", {"text": "late"}), loop.say("Late."), loop.transaction(lambda tx: None)):
            with suppress(Exception):
                async with asyncio.timeout(0):
                    await queued
        await first
        await loop.say("Send it.")
        await loop.transaction(lambda tx: done.append("applied"))
        await loop.call("send")
        with suppress(Exception):
            await loop.call("hold")

    agent = Agent(ScriptedModel([]), tools=[echo, send, gate.tool], loop=impatient)
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await gate.entered.wait()
    gate.open.set()
    async with Harness.open(store, agent) as harness:
        result = await (await harness.submission(submission.id)).wait()
        said = (await texts(await harness.conversation("main"))).count(("user", "Send it."))
    assert (result.status, said, done) == ("done", 1, ["applied", "sent"])


class ParallelLoop:
    """A provider that makes its calls at the same time."""

    name = "parallel"

    async def respond(self, request, stream):
        both = await asyncio.gather(*(stream.run_tools(reply(call("echo", {"text": text}))) for text in "ab"))
        return reply(" ".join(result.text for results in both for result in results))


async def gathering(loop):
    return " ".join(result.text for result in await asyncio.gather(*(loop.call("echo", {"text": t}) for t in "ab")))


@pytest.mark.parametrize("options", [{"model": ParallelLoop()}, {"model": ScriptedModel([]), "loop": gathering}])
async def test_turns_that_another_loop_asks_for_at_once_are_taken_in_order_with_their_own_results(store, options):
    async with Harness.open(store, Agent(**options, tools=[echo])) as harness:
        result = await ask(harness)
    assert (result.text, [made.result for made in result.tool_calls]) == ("a b", ["a", "b"])


async def test_a_loop_that_stops_waiting_for_a_call_takes_its_next_turn_once_that_has_its_result(store):
    gate = Gate()

    async def impatient(loop):
        waiting = asyncio.ensure_future(loop.call("hold"))
        await gate.entered.wait()
        waiting.cancel()
        await asyncio.wait([waiting])
        gate.open.set()
        await loop.turn()

    model = Recording(lambda request: request.messages[-1].text)
    async with Harness.open(store, Agent(model, tools=[gate.tool], loop=impatient)) as harness:
        result = await ask(harness)
    assert (result.text, result.turns) == ("let go", 2)


async def test_a_provider_that_fails_while_its_call_runs_is_asked_again_with_the_result(store):
    gate = Gate()

    class Dropping:
        name = "dropping"

        async def respond(self, request, stream):
            if gate.entered.is_set():
                return reply(request.messages[-1].text)
            running = asyncio.ensure_future(stream.run_tools(reply(call("hold"))))
            await gate.entered.wait()
            running.cancel()
            raise ModelError("The connection dropped.", retryable=True, retry_after=0)

    async with Harness.open(store, Agent(Dropping(), tools=[gate.tool])) as harness:
        chat = await harness.conversation("main")
        async with chat.events() as stream:
            submission = await chat.submit("go")
            await events_until(stream, "reset")
        gate.open.set()
        assert (await submission.wait()).text == "let go"


async def test_text_of_a_request_that_a_loop_cancels_is_dropped_before_the_next(store):
    streaming, shown = asyncio.Event(), []

    class SlowAtFirst:
        name = "m"

        async def respond(self, request, stream):
            if not streaming.is_set():
                stream.text("half")
                streaming.set()
                await asyncio.Event().wait()
            stream.text("done")
            shown.append((await chat.live()).run.text)
            return reply("done")

    async def impatient(loop):
        first = asyncio.create_task(loop.turn())
        await streaming.wait()
        first.cancel()
        await asyncio.wait([first])
        await loop.turn()

    async with Harness.open(store, Agent(SlowAtFirst(), loop=impatient)) as harness:
        chat = await harness.conversation("main")
        assert ((await ask(harness)).text, shown) == ("done", ["done"])


@pytest.mark.parametrize("fault", ["model", "instructions"])
async def test_a_turn_that_failed_fails_again_on_a_rerun_and_takes_no_later_turns_reply(store, fault):
    gate, sent, items = Gate(), [], []

    @tool
    async def send(text: str) -> None:
        sent.append(text)

    def instructions(conversation):
        if fault == "instructions" and items[-1] == "a":
            raise ConnectionError("down")

    def drafting(request):
        if request.messages[-1].text == "a":
            raise ModelError("down")
        return reply("draft")

    async def batch(loop):
        errors = []
        for item in "aab":
            items.append(item)
            await loop.say(item)
            try:
                text = (await loop.turn()).reply.text
            except Exception as error:
                errors.append(str(error).split()[-1])
            else:
                await loop.call("send", {"text": text})
        await gate.tool()
        return " ".join(errors)

    agent = Agent(ScriptedModel(drafting), instructions=instructions, tools=[send], loop=batch)
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await gate.entered.wait()
    gate.open.set()
    async with Harness.open(store, agent) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert (sent, result.text) == (["draft"], "down down")


@pytest.mark.parametrize("again", [True, False], ids=["cancelled again", "left to time out"])
@pytest.mark.parametrize("stuck", ["request", "call"])
async def test_a_turn_that_was_given_up_gives_a_rerun_no_reply(store, stuck, again):
    gate, slow, applied, errors = Gate(), Gate(), [], []

    class SlowAtFirst:
        name = "m"

        async def respond(self, request, stream):
            if not slow.entered.is_set():
                if stuck == "call":
                    return reply(call("hold"))
                await slow.tool()
            return reply("draft")

    async def batch(loop):
        for item in "ab":
            turn = asyncio.create_task(loop.turn())
            if item == "a" and (again or not gate.entered.is_set()):
                await asyncio.sleep(0)
                await slow.entered.wait()
                turn.cancel()
            await asyncio.wait([turn])
            slow.open.set()
            if turn.cancelled() or turn.exception():
                errors.append(asyncio.CancelledError if turn.cancelled() else type(turn.exception()))
            else:
                await loop.transaction(lambda tx, item=item: applied.append(item))
        await gate.tool()
        return "done"

    agent = Agent(SlowAtFirst(), tools=[slow.tool], loop=batch)
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await gate.entered.wait()
        crash(harness)
    gate.open.set()
    async with Harness.open(store, agent, limits=Limits(cancel_seconds=60 if again else 0.01)) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert (result.text, applied, errors[1:]) == ("done", ["b"], [asyncio.CancelledError if again else TimeoutError])


@pytest.mark.parametrize("seconds", [None, 0], ids=["failed", "given up"])
async def test_a_turn_that_failed_is_not_given_the_loops_own_call_which_would_then_run_again(store, seconds):
    paged, reached, released = [], asyncio.Event(), asyncio.Event()

    @tool
    async def page() -> None:
        paged.append(1)

    class Down:
        name = "down"

        async def respond(self, request, stream):
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            raise ModelError("down")

    async def loop(loop):
        with suppress(Exception):
            async with asyncio.timeout(seconds):
                await loop.turn()
        await loop.call("page")
        reached.set()
        await released.wait()
        return "paged"

    agent = Agent(Down(), tools=[page], loop=loop)
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await reached.wait()
        crash(harness)
    released.set()
    async with Harness.open(store, agent) as harness:
        assert ((await (await harness.submission(submission.id)).wait()).text, paged) == ("paged", [1])


@pytest.mark.parametrize("inside", [True, False], ids=["inside the provider's loop", "after it"])
async def test_a_custom_loop_gets_back_the_turn_that_it_had_of_a_provider_with_its_own_loop(store, inside):
    gate, echoed = Gate(), []

    @before_tool
    async def note(made):
        if inside and made.arguments == {"text": "1"}:
            await gate.tool()
        echoed.append(made.name)

    async def answer_and_hold(loop):
        turn = await loop.turn()
        await loop.call("hold")
        return turn.reply.text

    agent = Agent(OwnLoop(), tools=[echo, gate.tool], hooks=[note], loop=answer_and_hold)
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await gate.entered.wait()
    gate.open.set()
    async with Harness.open(store, agent) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert (result.error, result.text, echoed) == (None, "done", ["echo"] * 3 + ["hold"])


async def test_a_loop_that_uses_the_harness_just_as_it_is_left_does_not_fault_its_run(store):
    gate = Gate()

    async def forward(loop):
        await gate.tool()
        await harness.abort("t999")
        return "done"

    agent = Agent(scripted(), loop=forward)
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await gate.entered.wait()
        gate.open.set()
    async with Harness.open(store, agent) as harness:
        result = await (await harness.submission(submission.id)).wait()
    assert (result.error, result.text) == (None, "done")


@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_turn_that_stalled_its_run_is_taken_once_the_right_code_is_back(store, goes_on):
    old, mistaken = (Document("tone", dict, scope="conversation", version=version) for version in (1, 2))

    async def once(loop):
        try:
            return (await loop.turn()).reply.text
        except CannotMigrate:
            if goes_on:
                await loop.call("echo", {"text": "failed"})
            raise

    def reading(tone):
        return Agent(ScriptedModel(["hi"]), instructions=lambda chat: str(chat.document(tone)), tools=[echo], loop=once)

    async with Harness.open(store, reading(mistaken)) as harness:
        chat = await harness.conversation("main")
        async with harness.transaction() as tx:
            (await tx.document(old, "main"))["is"] = "dry"
        submission = await chat.submit("go")
        assert (await submission.wait()).reason == "stalled"
    async with Harness.open(store, reading(old)) as harness:
        result = await (await harness.submission(submission.id)).wait()
    # A loop that has acted on the failure must meet it again.
    assert (result.reason == "faulted") if goes_on else (result.text == "hi")


@task("watchdog")
async def watchdog(ctx: Context, _: None) -> None:
    await ctx.wait_signal("finished")


async def test_a_restarted_loop_goes_on_beside_a_task_that_it_spawned(store):
    gate, spawned = Gate(), []

    async def watched(loop):
        spawned.append(await loop.transaction(lambda tx: tx.spawn(watchdog, None)))
        await gate.tool()
        await harness.signal(spawned[-1], "finished")
        return "done"

    app = App(Agent(ScriptedModel([]), loop=watched), tasks=[watchdog])
    async with Harness.open(store, app) as harness:
        submission = await (await harness.conversation("main")).submit("go")
        await gate.entered.wait()
        crash(harness)
    gate.open.set()
    async with Harness.open(store, app) as harness:
        await harness.idle()
        assert (await harness.task(submission.id)).status == "terminal" and spawned[0] == spawned[1]


@pytest.mark.parametrize("goes_on", [True, False])
async def test_a_call_that_a_subagents_loop_gives_up_leaves_a_task_that_it_spawned_alone(store, goes_on):
    slow, spawned, ended = Gate(), [], []

    async def impatient(loop):
        spawned.append(await loop.transaction(lambda tx: tx.spawn(watchdog, None)))
        waiting = asyncio.create_task(loop.call("hold"))
        await slow.entered.wait()
        waiting.cancel()
        await asyncio.wait([waiting])
        if goes_on:
            slow.open.set()
            await loop.say("Never mind.")
        ended.append(None)
        return "done"

    helper = Agent(ScriptedModel([]), name="helper", tools=[slow.tool], loop=impatient)

    @task("boss")
    async def boss(ctx: Context, _: None) -> None:
        await ctx.subagent(helper, "go")

    async with Harness.open(store, App(helper, tasks=[boss, watchdog])) as harness:
        await harness.spawn(boss, None)
        await harness.idle()
        assert ended and await harness.signal(spawned[0], "finished") == "delivered"


async def test_a_run_that_continues_a_loop_makes_its_calls_again_unless_a_document_says_not_to(store):
    paid, orders = [], Document("paid", list[str], scope="store", initial=list)

    @tool
    async def pay(order: str) -> None:
        paid.append(order)

    async def note_paid(tx):
        (await tx.document(orders)).append("noted")

    async def check_out(loop):
        await loop.call("pay", {"order": "plain"})
        if "noted" not in await loop.document(orders):
            await loop.call("pay", {"order": "noted"})
            await loop.transaction(note_paid)
        return (await loop.turn()).reply.text

    answers = iter([ModelError("down"), "Paid."])

    def model(request):
        if isinstance(answer := next(answers), ModelError):
            raise answer
        return answer

    async with Harness.open(store, Agent(ScriptedModel(model), tools=[pay], loop=check_out)) as harness:
        chat = await harness.conversation("main")
        assert (await (await chat.submit("Buy")).wait()).reason == "model_error"
        assert (await (await chat.submit(None)).wait()).text == "Paid."
    assert paid == ["plain", "noted", "plain"]


async def test_a_loop_keeps_its_input_for_a_rerun_in_a_transaction(store):
    gate = Gate()

    async def look_up(loop):
        question = await loop.transaction(lambda tx: loop.messages[-1].text)
        await loop.call("echo", {"text": question})
        await loop.call("hold")
        return question

    agent = Agent(ScriptedModel([]), tools=[echo, gate.tool], loop=look_up)
    async with Harness.open(store, agent) as harness:
        submission = await (await harness.conversation("main")).submit("Bees?")
        await gate.entered.wait()
        crash(harness)
    gate.open.set()
    async with Harness.open(store, agent) as harness:
        assert (await (await harness.submission(submission.id)).wait()).text == "Bees?"
