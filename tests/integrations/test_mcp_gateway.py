"""A pydantic-ai agent's MCP server takes a call, and something else comes back in the place of its answer."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pydantic_ai as ai
import pytest
from integrations.kit import Script, agent_of, answer, call
from pydantic_ai.capabilities import Hooks
from pydantic_ai.mcp import MCPToolset

TYPED = {"type": "object", "required": ["id"]}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "mail", "version": "1"},
    },
    "tools/list": {
        "tools": [
            {"name": "send", "inputSchema": {"type": "object"}},
            {"name": "typed", "inputSchema": {"type": "object"}, "outputSchema": TYPED},
        ]
    },
}


class Gateway(BaseHTTPRequestHandler):
    """A call's arguments say what comes back."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if request["method"] == "tools/call" and "body" in request["params"]["arguments"]:
            self.respond(**request["params"]["arguments"])
        elif "id" in request:
            result = RESULTS.get(request["method"]) or request.get("params", {}).get("arguments")
            outcome = {"result": result} if result else {"error": {"code": -32601, "message": "No such method"}}
            self.respond(200, "application/json", json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}))
        else:
            self.respond(202, "text/plain", "")

    def respond(self, status, kind, body):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/mcp"
        server.shutdown()


@pytest.mark.parametrize(
    "status, kind", [(504, "text/html"), (200, "text/html"), (200, "application/json"), (202, "text/plain")]
)
async def test_a_call_whose_answer_a_gateway_replaces_has_an_unknown_effect(store, url, status, kind):
    model = Script(call("send", status=status, kind=kind, body=""))
    result = await answer(store, agent_of(model, toolsets=[MCPToolset(url, id="mail", init_timeout=100)]))
    assert "effect is unknown" in result.tool_calls[0].error


async def test_so_it_has_if_its_result_breaks_the_protocols_rules(store, url):
    model = Script(call("send", content="sent"), call("send", content="sent"))
    result = await answer(store, agent_of(model, toolsets=[MCPToolset(url, id="mail", init_timeout=100)]))
    assert [approval.reason for approval in result.approvals] == ["repeat"]


async def test_so_it_has_if_the_toolset_raises_its_errors(store, url):
    model = Script(call("send", status=504, kind="text/html", body=""))
    toolset = MCPToolset(url, id="mail", init_timeout=100, tool_error_behavior="error")
    result = await answer(store, agent_of(model, toolsets=[toolset]))
    assert "effect is unknown" in result.tool_calls[0].error


@pytest.mark.parametrize(
    "made, is_unknown",
    [
        (call("send", status=200, kind="text/event-stream", body=""), True),
        (call("typed", content=[]), True),
        (call("typed", content=[], structuredContent={}), True),
        (call("send", content=[{"type": "image", "data": "abcde", "mimeType": "image/png"}]), True),
        (call("send", content=[{"type": "text", "text": "No."}], isError=True), False),
        (call("send"), False),
    ],
)
async def test_a_hook_is_given_only_the_errors_that_the_server_words(store, url, made, is_unknown):
    toolset = MCPToolset(url, id="mail", init_timeout=100, tool_error_behavior="error")
    hooks = Hooks(tool_execute_error=lambda ctx, **_: "Try again.")
    result = await answer(store, agent_of(Script(made, made), toolsets=[toolset], capabilities=[hooks]))
    assert [approval.reason for approval in result.approvals] == ["repeat"] * is_unknown


async def test_a_close_while_a_call_awaits_approval_ends_the_session(store, url):
    left = asyncio.Event()

    class Watched(MCPToolset):
        async def __aexit__(self, *args):
            await super().__aexit__(*args)
            if not self.is_running:
                left.set()

    confirm = ai.Tool(lambda: "yes", name="confirm", requires_approval=True)
    agent = agent_of(Script(call("confirm")), confirm, toolsets=[Watched(url, id="mail", init_timeout=100)])
    assert (await answer(store, agent)).status == "waiting"
    await asyncio.wait_for(left.wait(), 30)
