"""Leases that keep an S3 checkpoint on a node's disk only while a worker there uses it."""

import fcntl
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.paths import is_uri


def acquire_leases(artifacts: Iterable[Artifact]) -> ExitStack:
    """Keep the artifacts' downloads until the result is closed. The last lease deletes them."""
    with ExitStack() as stack:
        for artifact in artifacts:
            if is_uri(artifact.location):
                stack.enter_context(_hold_lease(artifact))
        return stack.pop_all()


@contextmanager
def _hold_lease(artifact: Artifact) -> Iterator[None]:
    directory = artifact.get_download_directory()
    directory.parent.mkdir(parents=True, exist_ok=True)
    # The kernel releases the lock of a killed worker.
    with directory.with_suffix(".lease").open("a+") as lease_file:
        fcntl.flock(lease_file, fcntl.LOCK_SH)
        try:
            yield
        finally:
            try:
                fcntl.flock(lease_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                pass
            else:
                # Rename first: a partly deleted directory must not pass for a complete download.
                pending_delete = directory.with_suffix(".deleting")
                shutil.rmtree(pending_delete, ignore_errors=True)
                if directory.exists():
                    shutil.rmtree(directory.rename(pending_delete))
