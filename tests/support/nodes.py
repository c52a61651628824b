"""A real Ray cluster on loopback, started with `ray start`."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.jobs import ENVIRONMENT, wait_until

BIN = Path(sys.executable).parent

# The setting that keeps Ray on loopback also makes `ray start` refuse to join a head. This is that
# command with only the refusal lifted: its daemons still get the setting.
RAY_SCRIPT = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_, **__: "127.0.0.1"
main()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def filter_by_title(processes, title):
    matches = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            matches += [process] if " ".join(process.cmdline()).startswith(title) else []
    return matches


class LocalCluster:
    """The head has no CPUs or GPUs, as on Kubernetes."""

    def __init__(self, dashboard=False):
        self.directory = Path(tempfile.mkdtemp(prefix="ray"))  # Short: it holds socket paths.
        (self.directory / "ray_bootstrap_config.yaml").write_text(
            "{}"
        )  # No cloud metadata look-ups.
        port, dashboard_port = find_free_port(), find_free_port()
        self.address, self.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}"
        self.environment = ENVIRONMENT | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": str(self.directory),
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_failure_threshold": "4",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        self.workers = []
        self.head = self._start_node(
            "--head",
            f"--port={port}",
            "--num-cpus=0",
            f"--include-dashboard={dashboard}",
            f"--dashboard-port={dashboard_port}",
            f"--ray-client-server-port={find_free_port()}",
        )

    @property
    def driver_environment(self):
        """The environment of a driver on this cluster."""
        return self.environment | {"RAY_ADDRESS": self.address}

    def add_node(self, gpus=1, prefix=(), wait=True):
        options = (f"--address={self.address}", "--num-cpus=2", f"--num-gpus={gpus}")
        self.workers.append(self._start_node(*options, prefix=prefix, wait=wait))

    def remove_node(self, node):
        self.workers.remove(node)
        kill_processes(get_process_tree(node))
        node.wait()

    def list_processes(self):
        return [
            process for node in (self.head, *self.workers) for process in get_process_tree(node)
        ]

    def close(self):
        kill_processes(self.list_processes())
        for node in (self.head, *self.workers):
            node.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _start_node(self, *options, prefix=(), wait=True):
        log = self.directory / f"node-{secrets.token_hex(4)}.log"
        common = ["--block", "--node-ip-address=127.0.0.1", "--object-store-memory=200000000"]
        common += ["--min-worker-port=0", "--max-worker-port=0"]
        common += [f"--dashboard-agent-listen-port={find_free_port()}"]
        with log.open("w") as output:
            node = subprocess.Popen(
                [*prefix, sys.executable, "-c", RAY_SCRIPT, "start", *common, *options],
                env=os.environ
                | self.environment
                | {"HOME": str(self.directory), "PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        if wait:
            wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
            assert node.poll() is None, log.read_text()
        return node
