"""The parameters of diffusers' pipelines and schedulers, for a driver that imports no torch.

Importing diffusers takes seconds, so a subprocess inspects it once for each installed version.
"""

import functools
import inspect
import json
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from tiif_ray.utils.filesystem import write_file
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.paths import get_cache_directory

type Signatures = dict[str, dict[str, Any]]
"""By `Class.method`, each parameter with its default, or None unless that is a number."""


@functools.cache
def get_signatures(pipeline_name: str) -> Signatures:
    """`__call__` of the pipeline, if diffusers has it, and `__init__` and `step` of schedulers."""
    if "torch" in sys.modules:
        return _inspect_signatures(pipeline_name)
    file = get_cache_directory("signatures") / compute_digest(version("diffusers"), pipeline_name)
    with suppress(OSError, ValueError):
        return dict(json.loads(file.read_bytes()))
    command = [sys.executable, "-m", __name__, pipeline_name]
    process = subprocess.run(command, capture_output=True, check=False)
    if process.returncode:  # The worker reports why it cannot import diffusers.
        return {}
    output = process.stdout.splitlines()[-1]
    with suppress(OSError):  # A read-only cache only costs time.
        write_file(file, output, durable=False)
    return dict(json.loads(output))


def _inspect_signatures(pipeline_name: str) -> Signatures:
    import diffusers

    schedulers = [name for name in dir(diffusers.schedulers) if name.endswith("Scheduler")]
    methods = [(name, method) for name in schedulers for method in ("__init__", "step")]
    signatures = {}
    for class_name, method in [(pipeline_name, "__call__"), *methods]:
        # A class may be unknown to diffusers, or need a package that is not installed.
        with suppress(AttributeError, ImportError):
            function = getattr(getattr(diffusers, class_name), method)
            parameters = inspect.signature(function).parameters.values()
            signatures[f"{class_name}.{method}"] = {
                p.name: p.default if isinstance(p.default, int | float) else None
                for p in parameters
                if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            }
    return signatures


if __name__ == "__main__":
    print(json.dumps(_inspect_signatures(sys.argv[1])))
