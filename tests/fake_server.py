"""A scripted OpenAI-compatible server on loopback. It stands in for a model's server, and is no model."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply(message="OK", prompt=10, sampled=2, **more):
    message = {"role": "assistant", "content": message} if isinstance(message, str) else message
    usage = {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
    return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage | more}


def with_ids(prompt, sampled, logprobs=None, message="OK"):
    """A reply in vLLM's shape."""
    body = reply(message, len(prompt), len(sampled))
    entries = [{"logprob": value} for value in ([-0.5] * len(sampled) if logprobs is None else logprobs)]
    body["choices"][0] |= {"token_ids": sampled, "logprobs": {"content": entries}}
    return body | {"prompt_token_ids": prompt}


def error(status, message, **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): v for name, v in headers.items()}


def in_turn(*answers):
    """Gives each answer once, and the last for ever."""
    remaining = list(answers)
    return lambda request: remaining.pop(0) if len(remaining) > 1 else remaining[0]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"version": "0.1.2"} if self.path == "/version" else {"data": self.server.models}, {})

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.times.append(time.monotonic())
            server.keys.add(self.headers["Authorization"])
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        answer = server.answer(request)
        with server.lock:
            server.busy -= 1
        if answer is not None:  # None drops the connection.
            self._send(*(answer if isinstance(answer, tuple) else (200, answer, {})))

    def _send(self, status, body, headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def fake_server(answer, models=(), port=0):
    """`answer` maps a request to a body, or to (status, body, headers)."""
    with ThreadingHTTPServer(("127.0.0.1", port), _Handler) as server:
        server.socket.listen(128)
        server.answer, server.models, server.lock = answer, list(models), threading.Lock()
        server.requests, server.times, server.keys, server.busy, server.most_busy = [], [], set(), 0, 0
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
