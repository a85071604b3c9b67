"""A loopback Chat Completions server that plays a benchmark's model, for one run after another. Prints its port."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.workloads import ANSWER, echoes


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    turns = tokens = result_bytes = 0
    turn = 0

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        reply = self.reply(request)
        words = [f"word{n} " for n in range(self.tokens if "tool_calls" in reply else 0)]
        ending = "tool_calls" if "tool_calls" in reply else "stop"
        if streams := b'"stream":false' not in request:
            events = [*(_event({"content": word}) for word in words), _event(reply, ending)]
            body = "".join([*events, "data: [DONE]\n\n"]).encode()
        else:
            body = _whole({"content": "".join(words), **reply}, ending).encode()
        Model.turn = (Model.turn + 1) % (self.turns + 1)
        self.send_response_only(200)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def reply(self, request: bytes) -> dict:
        if self.turn < self.turns:
            function = {"name": "echo", "arguments": json.dumps({"n": self.turn})}
            return {"tool_calls": [{"index": 0, "id": f"call_{self.turn}", "type": "function", "function": function}]}
        # Only the last request is parsed, or the server's time would drown the client's.
        results = [message["content"] for message in json.loads(request)["messages"] if message["role"] == "tool"]
        is_whole = results == echoes(self.turns, self.result_bytes)
        return {"content": ANSWER if is_whole else "The request lacks some of the history."}


def _event(delta: dict, finish_reason: str | None = None) -> str:
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": finish_reason}
    chunk = {"id": f"reply-{Model.turn}", "object": "chat.completion.chunk", "created": 0, "model": "bench"}
    return f"data: {json.dumps(chunk | {'choices': [choice]})}\n\n"


def _whole(message: dict, finish_reason: str) -> str:
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    completion = {"id": f"reply-{Model.turn}", "object": "chat.completion", "created": 1, "model": "bench"}
    return json.dumps(completion | {"choices": [choice]})


if __name__ == "__main__":
    Model.turns, Model.tokens, Model.result_bytes = map(int, sys.argv[1:])
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
