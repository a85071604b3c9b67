"""The JSON API and its events, over real HTTP."""

import asyncio

from serve.rig import TOKEN, effects
from serve.scripted_app import agent
from starlette.applications import Starlette
from starlette.routing import Mount

import perdure.serve
from perdure import Agent, App, Harness, testing, tool
from perdure.serve import create_app
from perdure.testing import ScriptedModel
from support import calling


async def test_the_public_names_and_routes_are_these(harness):
    api, ag_ui, *page = create_app(harness, token=TOKEN).routes
    routes = {f"{min(route.methods)} {route.path.replace(':path', '')}" for route in api.routes}
    assert perdure.serve.__all__ == ["create_app"]
    assert (api.path, ag_ui.path) == ("/api", "/ag-ui")
    assert all(route.path == "/" or route.path.startswith("/page/") for route in page)
    assert routes == {
        *(f"GET /{path}" for path in ("conversations", "tasks", "tasks/{id}", "approvals", "status", "search")),
        *(f"GET /conversations/{{id}}/{path}" for path in ("messages", "events", "timeline", "usage")),
        *(f"POST /conversations/{{id}}/{path}" for path in ("messages", "abort", "fork")),
        *(f"POST /tasks/{{id}}/{path}" for path in ("approve", "deny", "answer", "resolve", "signal", "abort")),
        "GET /submissions/{id}/result",
        "POST /tasks/{id}/retry",
        *(f"GET /conversations/{{id}}/{path}" for path in ("overview", "entries", "documents")),
        *("GET /outputs/{id}", "GET /waiting", "POST /release"),
        "GET /approvals/remembered",
        "POST /approvals/remembered/{id}/revoke",
    }


async def test_submitting_returns_at_once_and_a_request_id_makes_it_safe_to_repeat(either_api, tmp_path):
    api = either_api
    submission = await api.send_message("slow", request_id="r1")
    assert await api.send_message("slow", request_id="r1") == submission
    busy = await api.post("api/conversations/main/messages", json={"content": "hi", "when_busy": "reject"})
    assert busy.status_code == 409
    assert [(found["id"], found["status"]) for found in await api.read("conversations")] == [("main", "running")]
    (tmp_path / "text").touch()
    assert (await api.result(submission))["text"] == "The first half, and the second."
    assert [message["role"] for message in await api.read("conversations/main/messages")] == ["user", "assistant"]
    assert (await api.read("conversations/main/usage"))["output_tokens"] == 7


async def test_messages_and_tasks_page_both_ways_without_a_gap(api, harness):
    for number in range(5):
        await api.ask(f"n{number}")
        await (await harness.conversation("main")).reset()
    everything = await api.read("conversations/main/messages")
    assert [message["text"] for message in everything[:3]] == ["n0", "You said: n0", "n1"]
    assert await api.read("conversations/main/messages", limit=4) == everything[6:]
    assert await api.read("conversations/main/messages", limit=4, before=everything[6]["seq"]) == everything[2:6]
    assert await api.read("conversations/main/messages", limit=4, after=everything[2]["seq"]) == everything[3:7]
    assert await api.read("conversations/main/messages", after=everything[-1]["seq"]) == []
    runs = await api.read("tasks", kind="perdure.run")
    assert await api.read("tasks", kind="perdure.run", limit=2, before=runs[3]["id"]) == runs[1:3]
    assert await api.read(f"tasks/{runs[0]['id']}") == runs[0]


async def test_the_first_decision_on_a_call_counts(either_api, tmp_path):
    api = either_api
    submission = await api.send_message("mails")
    ada, bob = (await api.result(submission))["approvals"]
    assert await api.read("approvals") == [ada, bob]
    assert [cause["reason"] for cause in (await api.read("status"))["conversations"][0]["causes"]] == ["approval"] * 2
    await api.do(f"tasks/{ada['task_id']}/approve")
    await api.do(f"tasks/{bob['task_id']}/deny", reason="Not Bob.")
    assert (await api.post(f"api/tasks/{bob['task_id']}/approve")).status_code == 409
    assert "Not Bob." in (await api.result(submission))["text"]
    assert effects(tmp_path) == ["mail to ada"]

    [question] = (await api.result(submission := await api.send_message("question")))["approvals"]
    await api.do(f"tasks/{question['task_id']}/answer", result="green")
    assert (await api.result(submission))["text"] == "Result: green"


async def test_an_approval_is_edited_remembered_and_revoked_and_a_message_supersedes(api, tmp_path):
    ada, bob = (await api.result(await api.send_message("mails")))["approvals"]
    wrong = await api.post(f"api/tasks/{ada['task_id']}/approve", json={"arguments": {"to": 1}})
    assert wrong.status_code == 400 and "$.to" in wrong.text
    await api.do(f"tasks/{ada['task_id']}/approve", arguments={"to": "eve"}, remember="store", exact=True)
    await api.result(await api.send_message("hello", when_busy="supersede"))
    assert effects(tmp_path) == ["mail to eve"]
    assert (await api.read(f"tasks/{bob['task_id']}"))["outcome"]["result"]["code"] == "superseded"
    [kept] = await api.read("approvals/remembered")
    assert (kept["arguments"], kept["conversation_id"]) == ({"to": "eve"}, None)
    path = f"api/approvals/remembered/{kept['id']}/revoke"
    assert [(await api.post(path)).status_code for _ in range(2)] == [200, 404]


async def test_a_notice_that_gave_up_is_retried(serve):
    sent = []

    async def send(notice):
        sent.append(notice["result"]["text"])
        assert len(sent) > 1

    async with Harness.open(":memory:", App(Agent(ScriptedModel(["Hello."])), deliver=send)) as harness:
        api = await serve(create_app(harness, token=TOKEN))
        await (await harness.conversation()).submit("Hi")
        await harness.idle()
        assert (await api.post("/api/tasks/t1/retry")).status_code == 400
        assert (await api.post("/api/tasks/t2/retry")).json() == {"task_id": "t3"}
        await harness.idle()
    assert sent == ["Hello."] * 2


async def test_signals_are_checked_and_work_can_be_aborted(api, harness):
    submission = await api.send_message("signal")
    await harness.idle()
    [waiting] = await api.read("tasks", kind="perdure.tool", status="unfinished")
    path = f"api/tasks/{waiting['id']}/signal"
    wrong = await api.post(path, json={"key": "number", "value": "seven"})
    assert wrong.status_code == 400 and "`value`" in wrong.text
    assert (await api.post(path, json={"key": "number", "value": 7})).json() == {"answer": "delivered"}
    assert (await api.result(submission))["text"] == "Result: 7"
    assert (await api.post(path, json={"key": "other"})).status_code == 409

    await api.result(waiting := await api.send_message("mail"))
    queued = await api.send_message("hello")
    assert await api.do(f"tasks/{queued}/abort") == {"aborted": True}
    assert await api.do("conversations/main/abort") == {"aborted": True}
    assert [(await api.result(id))["reason"] for id in (waiting, queued)] == ["aborted", "withdrawn"]


async def test_forks_are_searched_and_any_id_or_query_stays_text(api):
    odd = "a%2Fb%20%3Cc%3E%3F%2Fmessages"
    first = await api.ask("bees-wax", odd)
    await api.ask("wasps", odd)
    assert await api.do(f"conversations/{odd}/fork", at=first["run_id"], id="side") == {"id": "side"}
    assert len(await api.read("conversations/side/messages")) == 2
    assert {hit["conversation_id"] for hit in await api.read("search", q="bees-wax")} == {"a/b <c>?/messages"}
    assert await api.read("search", q='" OR * NEAR(') == []


async def test_a_client_that_leaves_stops_nothing_and_resumes_where_it_was(either_api, tmp_path):
    api = either_api
    await api.ask("one")
    async with api.events() as events:
        await events.until("snapshot")
        submission = await api.send_message("slow")
        await events.until("text_delta")
    assert events.texts() == ["slow"]

    async with api.events(last_id=events.last_id) as events:
        assert (await events.until("snapshot"))["snapshot"]["run"]["text"] == "The first half, "
    assert events.texts() == []
    (tmp_path / "text").touch()
    assert (await api.result(submission))["status"] == "done"

    async with api.events(last_id=events.last_id) as events:
        await events.until("snapshot")
        await api.send_message("three")
        await events.until("run_end")
    assert events.texts() == ["The first half, and the second.", "three", "You said: three"]


async def test_a_verdict_that_names_an_earlier_interruption_runs_nothing(serve, tmp_path):
    payments = asyncio.Queue()

    @tool(on_interrupt="hold")
    async def pay() -> None:
        payments.put_nowait("paid")
        await asyncio.Future()

    async def cut_off_payment():
        async with Harness.open(store, payer, grace=0):
            await payments.get()
        async with Harness.open(store, payer) as harness:
            await harness.idle()
        [matter] = (await api.read("waiting"))["matters"]
        return matter

    async def say_it_did_not_happen(matter):
        body = {"verdict": "did_not_happen", "matter_id": matter["id"]}
        return (await api.post(f"api/tasks/{matter['task_id']}/resolve", json=body)).status_code

    store, payer = tmp_path / "payer.db", calling(testing.call("pay"), tools=[pay])
    api = await serve(create_app(store, token=TOKEN))
    await api.send_message("pay")
    first = await cut_off_payment()
    assert await say_it_did_not_happen(first) == 200
    second = await cut_off_payment()
    assert await say_it_did_not_happen(first) == 409
    assert await say_it_did_not_happen(first | {"task_id": "t99"}) == 404
    assert await say_it_did_not_happen(second) == 200


async def test_with_no_writer_verbs_are_stored_and_the_stream_follows_the_next_one(serve, tmp_path):
    other = tmp_path / "other.db"
    async with Harness.open(other, agent, grace=0) as first:
        chat = await first.conversation("main")
        async with chat.events() as stream:
            submission = await chat.submit("hold")
            await anext(event async for event in stream if event.type == "tool_update")
    api = await serve(create_app(other, token=TOKEN))
    async with api.events(last_id=0) as events:
        assert (await events.until("snapshot"))["snapshot"]["run"]["run_id"] == submission.id
        later = await api.send_message("later")
        async with Harness.open(other, agent):
            [held] = (await api.result(submission.id))["approvals"]
        await api.do(f"tasks/{held['task_id']}/resolve", verdict="happened", result="Paid after all.")
        async with Harness.open(other, agent):
            await api.result(later)
        await events.until(lambda event: len(events.texts()) == 6)
    assert events.texts() == [
        "hold",
        "On it.",
        "Paid after all.",
        "Result: Paid after all.",
        "later",
        "You said: later",
    ]
    assert effects(tmp_path) == ["paid"]


async def test_it_can_be_mounted_in_a_host_application(harness, serve):
    inner = create_app(harness, token=TOKEN)
    host = Starlette(routes=[Mount("/tools/assistant", inner)])
    host.state.streams = inner.state.streams
    api = await serve(host, "/tools/assistant/")
    assert (await api.ask("hi"))["text"] == "You said: hi"
    assert (await api.get("page/inspector.js")).headers["content-type"].startswith("text/javascript")
    assert (await api.get("api/conversations", headers={"authorization": ""})).status_code == 401


async def test_clients_that_leave_take_their_subscriptions_and_waits_with_them(harness, serve):
    api = await serve(app := create_app(harness, token=TOKEN))
    submission = await api.send_message("slow")
    waiting = asyncio.create_task(api.result(submission))
    async with api.events() as events:
        await events.until("snapshot")
        while len(app.state.streams.producers) < 2:
            await api.read("status")
        held = set(app.state.streams.producers)
    waiting.cancel()
    await asyncio.wait(held)
    assert not any(topic[0] == "events" for topic in harness._core.feeds.listeners)
    assert (await harness.task(submission)).outcome is None
