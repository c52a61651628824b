"""Terminate a vLLM engine whose parent was killed, since it would keep its GPU memory.

vLLM imports a worker extension in each process that holds weights. The import starts the monitor.
"""

import multiprocessing
import os
import threading
import time
from contextlib import suppress

import psutil

OWNER_PID_VARIABLE = "TIIF_RAY_ENGINE_OWNER"


class ParentMonitorExtension:
    """The worker extension. It adds nothing to the worker."""


def _monitor_parent(core_pid: int, owner_pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        core = psutil.Process(core_pid)
        while core.ppid() == owner_pid:
            time.sleep(0.5)
        core.kill()
    os._exit(1)


def _start_monitor() -> None:
    owner_pid = int(os.environ.get(OWNER_PID_VARIABLE, 0))
    parent = multiprocessing.parent_process()
    if owner_pid and parent and parent.pid and owner_pid != os.getpid():
        # On one GPU the weights are in the engine's core, and otherwise in its children.
        core_pid = os.getpid() if parent.pid == owner_pid else parent.pid
        threading.Thread(target=_monitor_parent, args=(core_pid, owner_pid), daemon=True).start()


_start_monitor()
