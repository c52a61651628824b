"""A loopback server with the parts of the Hugging Face Hub API that downloads use."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class HubServer(ThreadingHTTPServer):
    """Serves the directories under `root` as repositories. Those of `gated/` answer 401."""

    def __init__(self, root, cache_directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.cache_directory = root, cache_directory
        self.commit, self.error_status, self.served_names = "c" * 40, None, set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def run_client(self, script, *arguments, offline=False):
        """Run `script` in a new process, since the client reads its endpoint at import time."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.cache_directory),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": str(int(offline)),
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        argv = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.run(argv, env=environment, capture_output=True, text=True)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        repo, action = self.server.root.joinpath(*parts[:2]), "".join(parts[2:3])
        files = {str(f.relative_to(repo)): f.read_bytes() for f in repo.rglob("*") if f.is_file()}
        if self.server.error_status:
            self.send_reply(self.server.error_status, b"")
        elif action == "tree":
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": _compute_oid(data)}
                for name, data in files.items()
            ]
            self.send_reply(200, json.dumps(rows).encode())
        elif action != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "a/b", "sha": self.server.commit, "siblings": siblings}
            self.send_reply(200, json.dumps(info).encode())
        elif parts[0] == "gated":
            self.send_reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif (data := files.get("/".join(parts[4:]))) is not None:
            self.server.served_names.add(parts[-1])
            self.send_reply(200, data, {"ETag": _compute_oid(data)})
        else:
            self.send_reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def send_reply(self, status, data, extra_headers=()):
        self.send_response(status)
        headers = {"Content-Length": len(data), "X-Repo-Commit": self.server.commit}
        for header in (headers | dict(extra_headers)).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def _compute_oid(data):
    return hashlib.sha1(data).hexdigest()
