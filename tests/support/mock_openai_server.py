"""An OpenAI-compatible server on loopback whose responses come from a test's function."""

import base64
import json
import math
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    body: dict

    @property
    def text(self):
        content = self.body["messages"][-1]["content"]
        if isinstance(content, str):
            return content
        return "".join(part.get("text", "") for part in content)

    @property
    def image_bytes(self):
        [part] = (part for part in self.body["messages"][-1]["content"] if "image_url" in part)
        return base64.b64decode(part["image_url"]["url"].split(",")[1])


@dataclass
class MockServer:
    url: str = ""
    requests: list = field(default_factory=list)


def create_completion(text, top=None, model="served-1", finish="stop"):
    """Return a completion. `top` maps the most likely first tokens to their probabilities."""
    tokens = [
        {"token": token, "logprob": math.log(probability), "bytes": None}
        for token, probability in (top or {}).items()
    ]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": finish,
        "logprobs": {"content": [{**tokens[0], "top_logprobs": tokens}]} if top else None,
    }
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 30},
    }
    body = {"object": "chat.completion", "model": model, "choices": [choice], "usage": usage}
    return 200, {}, body


def create_error(status, message="it failed", headers=None, **fields):
    """Return an error response."""
    headers = {"retry-after-ms": "1"} if headers is None else headers
    return status, headers, {"error": {"message": message, **fields}}


@contextmanager
def run_mock_server(respond):
    """`respond` maps a RecordedRequest to (status, headers, body), or to None to disconnect."""
    server = MockServer()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            headers = {name.lower(): value for name, value in self.headers.items()}
            server.requests.append(request := RecordedRequest(self.path, headers, body))
            if response := respond(request):
                status, headers, body = response
                self.send_response(status)
                for name, value in {"content-type": "application/json", **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

    with Listener(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}/v1"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            listener.shutdown()
