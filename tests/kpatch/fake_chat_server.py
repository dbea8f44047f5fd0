"""A chat server on loopback whose model answers the questions of `verify --url`."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.harness.real_engine.plugin.scripted_answers import answer_question

CHARACTERS_PER_TOKEN = 4
INFO = (
    'kpatch_info{fingerprint="ab",inactive="kimi-c,d: pass --flag | b:h: skipped",patches="%s"} 1'
)


def build_choice(answer, finish_reason="stop", reasoning=None):
    """Return a choice for `answer`, which is the content or a (tool name, arguments) pair."""
    message = {"content": answer, "reasoning": reasoning}
    if isinstance(answer, tuple):
        name, arguments = answer
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call = {"index": 0, "id": "0", "function": {"name": name, "arguments": text}}
        message = {"tool_calls": [call]}
    return {"index": 0, "message": message, "delta": message, "finish_reason": finish_reason}


def answer_correctly(prompt):
    return build_choice(answer_question(prompt) or "Hello.")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        card = {"id": "kimi", "max_model_len": self.server.context_length}
        is_metrics = self.path == "/metrics"
        self._send_text(200, INFO % "kimi-a,b" if is_metrics else json.dumps({"data": [card]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            return self._send_text(404, "")
        self.server.bodies.append(body)
        prompt = body["messages"][-1]["content"]
        prompt_size, max_tokens = len(prompt) // CHARACTERS_PER_TOKEN, body.get("max_tokens", 9)
        if prompt_size + max_tokens > self.server.context_length:
            return self._send_text(400, "the context is too long")
        if isinstance(choice := self.server.generate_choice(prompt), str):
            return self._send_text(400, choice)
        output_size = max_tokens if choice["finish_reason"] == "length" else 9
        usage = {"prompt_tokens": prompt_size, "completion_tokens": output_size}
        text = json.dumps({"choices": [choice], "usage": usage})
        return self._send_text(200, f"data: {text}\n\ndata: [DONE]\n\n" if body["stream"] else text)

    def _send_text(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def run_chat_server(generate_choice=answer_correctly, context_length=262_144):
    """Yield the server. `generate_choice(prompt)` returns a choice, or the text of an error."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.generate_choice, server.context_length = generate_choice, context_length
        server.url, server.bodies = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
