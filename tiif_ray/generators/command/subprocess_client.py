"""A JSON Lines client for a subprocess that cannot outlive this process."""

import json
import logging
import os
import queue
import secrets
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import psutil

logger = logging.getLogger(__name__)

# A watchdog in the child's process group reads a pipe that only this process holds open.
# When this process exits, even by SIGKILL, the pipe closes and the watchdog kills the group.
_LAUNCH_SCRIPT = '( (read _ </dev/fd/{fd}; kill -KILL 0) </dev/null >/dev/null 2>&1 & ); exec "$@"'


class SubprocessExitedError(RuntimeError):
    """The subprocess exited, or timed out and was killed."""


class SubprocessClient:
    def __init__(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        watchdog_pipe, self._parent_pipe = os.pipe()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _LAUNCH_SCRIPT.format(fd=watchdog_pipe), "sh", *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            pass_fds=[watchdog_pipe],
            start_new_session=True,
        )
        os.close(watchdog_pipe)
        self.is_running = True
        self._request_id = ""
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._output_tail: deque[str] = deque(maxlen=8)
        self._reader_threads = [
            threading.Thread(target=self._read_stream, args=(stream,), daemon=True)
            for stream in (self._process.stdout, self._process.stderr)
        ]
        for thread in (
            *self._reader_threads,
            threading.Thread(target=self._wait_for_exit, daemon=True),
        ):
            thread.start()

    def send_request(self, request: Mapping[str, Any], timeout_s: float) -> dict[str, Any]:
        assert self._process.stdin
        self._request_id = secrets.token_hex(8)
        with suppress(BrokenPipeError):  # Its exit is reported below.
            self._process.stdin.write(
                json.dumps({"id": self._request_id, **request}).encode() + b"\n"
            )
            self._process.stdin.flush()
        try:
            if (reply := self._replies.get(timeout=timeout_s)) is not None:
                return reply
            reason = f"exited with status {self._process.returncode}"
        except queue.Empty:
            reason = f"sent no reply within timeout={timeout_s:g} s"
        self.stop()
        raise SubprocessExitedError(
            "\n".join([f"the command {reason}. Its last output:", *self._output_tail])
        )

    def stop(self) -> None:
        if not self.is_running:
            return
        self.is_running = False
        with suppress(psutil.NoSuchProcess):  # Its children may have left its group.
            if self._process.returncode is None:
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        os.close(self._parent_pipe)
        self._process.wait()
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def _wait_for_exit(self) -> None:
        self._process.wait()
        for thread in self._reader_threads:  # A grandchild may keep its streams open.
            thread.join(1)
        self._replies.put(None)

    def _read_stream(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                with suppress(ValueError):  # Any line but the expected reply is log output.
                    reply = json.loads(line) if line.startswith(b"{") else {}
                    if reply.get("reply_to") == self._request_id:
                        self._replies.put(reply)
                        continue
                if text := line.decode(errors="replace").strip()[-300:]:
                    self._output_tail.append(text)
                    logger.debug("%s", text)
