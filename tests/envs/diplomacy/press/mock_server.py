"""An OpenAI-compatible server on loopback that answers as it is told to."""

import contextlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

KEY = "sk-made-up-for-this-test"


class Answer(NamedTuple):
    body: object
    status: int = 200
    headers: dict = {}  # noqa: RUF012
    blank_lines: int = 0  # sent before the body, 20 ms apart


def said(content="Hello", calls=(), finish="stop", **usage):
    tool_calls = [
        {"id": f"id{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": content, **({"tool_calls": tool_calls} if calls else {})}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, **usage}
    return Answer(
        {"model": "successor", "choices": [{"message": message, "finish_reason": finish}], "usage": usage}
    )


def error(code, message="It failed", status=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Answer({"error": {"code": code, "message": message}}, status or code, headers)


def holding(request):
    """A player that greets everybody, and holds every unit, in one reply."""
    prompt = request["messages"][1]["content"]
    power = re.search(r"You are (\w+)\.", prompt)[1]
    units = dict(re.findall(r"^(\w+) \(\d+ centres\): (.*)", prompt, re.MULTILINE))
    calls = [("send_message", {"recipient": name, "message": "Hi"}) for name in units if name != power]
    calls += [("submit_all_orders", {"orders": [f"{unit} H" for unit in units[power].split(", ")]})]
    return said(None, [(name, json.dumps(args)) for name, args in [*calls, ("finish_phase", {})]], cost=0.01)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.seen.append((self.path, self.headers, time.monotonic()))
            answer = server.script.pop(0) if server.script else server.otherwise
        answer = answer(request) if callable(answer) else answer
        if answer is None:  # hang up
            return
        with contextlib.suppress(OSError):
            self.send_response(answer.status)
            for name, value in {"Content-Type": "application/json", **answer.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            for _ in range(answer.blank_lines):
                self.wfile.write(b"\n")
                time.sleep(0.02)
            self.wfile.write(
                (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
            )

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.otherwise = [], said()
        self.requests, self.seen, self.lock = [], [], threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
