"""OpenAI's and Black Forest Labs' image APIs on loopback, as their documentation describes them."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

API_KEY = "sk-test-0123456789"


def create_png(prompt):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), (len(prompt) % 256, 50, 50)).save(buffer, "PNG")
    return buffer.getvalue()


class ImageServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.billed, self.requests = [], []
        self.faults = {"POST": [], "GET": []}
        """Replies to send before the regular ones. None drops the connection."""
        self.unknown_parameters = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_request(self, path, headers, body):
        if path.startswith("/v1/files/"):
            return 200, create_png(self.billed[int(path.rsplit("/", 1)[1])]["prompt"])
        if API_KEY not in (
            headers.get("x-key"),
            headers.get("authorization", "")[len("Bearer ") :],
        ):
            return 401, {"error": {"message": f"Incorrect API key: {headers.get('authorization')}"}}
        if path == "/v1/images/generations":
            return self._handle_openai(body)
        if path in ("/v1/flux-pro-1.1", "/v1/flux-2-pro"):
            self.billed.append(body)
            task = len(self.billed) - 1
            return 200, {"id": str(task), "polling_url": f"{self.url}/region/get_result?id={task}"}
        if path.startswith("/v1/region/get_result"):
            return 200, self._get_task(path)
        return 404, {"detail": "Not Found"}

    def _handle_openai(self, body):
        if "forbidden" in body["prompt"]:
            return 400, {"error": {"message": "Rejected", "code": "moderation_blocked"}}
        for name in sorted(self.unknown_parameters & body.keys()):
            return 400, {"error": {"message": f"Unknown parameter: '{name}'.", "param": name}}
        if body["size"] != "1024x1024":
            return 400, {"error": {"message": "Invalid value", "param": "size"}}
        self.billed.append(body)
        if body.get("response_format") == "url":
            link = f"{self.url}/files/{len(self.billed) - 1}"
            return 200, {"data": [{"url": link, "revised_prompt": "revised"}]}
        encoded = base64.b64encode(create_png(body["prompt"])).decode()
        return 200, {"data": [{"b64_json": encoded, "revised_prompt": body["prompt"]}]}

    def _get_task(self, path):
        task = int(path.split("=")[1])
        prompt = self.billed[task]["prompt"]
        if (
            sum(requested_path == path for requested_path, _ in self.requests) < 2
            or prompt == "stuck"
        ):
            return {"status": "Pending"}
        if prompt.startswith("status "):
            return {"status": prompt.removeprefix("status ")}
        return {
            "status": "Ready",
            "result": {"sample": f"{self.url}/files/{task}", "prompt": prompt},
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.path, self.headers))
        faults = self.server.faults[self.command]
        reply = (
            faults.pop(0)
            if faults
            else self.server.handle_request(self.path, self.headers, json.loads(body or "{}"))
        )
        if reply is None:
            return
        status, content, *headers = reply
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (*headers, ("content-length", len(data))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass
