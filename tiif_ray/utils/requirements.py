"""Check that a backend's optional dependency is installed, without importing it."""

from importlib.util import find_spec

from tiif_ray.errors import InputError


def require_module(module: str, backend: str, package: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f"backend {backend} needs {module}, which is not installed. "
            f"Run `pip install '{package}'`, or choose another backend."
        )
