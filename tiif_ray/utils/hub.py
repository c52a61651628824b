"""Access to Hugging Face Hub repositories, falling back to the local cache when it is offline.

The cache may lack `trees/` (older clients wrote none) and may hold only some files of a commit.
"""

import functools
import glob
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tiif_ray.errors import InputError

HUB_ID = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<path>.+))?")
_PROBE_TIMEOUT_S = 10
_PROBE_INTERVAL_S = 60


def is_hub_reachable(repo_id: str, revision: str | None) -> bool:
    """Return whether the hub serves this revision. If not, only cached files can be loaded."""
    return _probe_hub(repo_id, revision, time.monotonic() // _PROBE_INTERVAL_S) is None


@functools.cache
def resolve_hub_commit(repo_id: str, revision: str | None) -> str:
    """Return the commit of a branch or tag. Call `cache_clear` at the start of each job."""
    from huggingface_hub import errors, resolve_revision

    hub_error = _probe_hub(repo_id, revision, time.monotonic() // _PROBE_INTERVAL_S)
    try:
        offline = hub_error is not None
        return resolve_revision(repo_id, revision=revision, local_files_only=offline).resolved
    except (errors.HfHubHTTPError, errors.RevisionResolutionError, ValueError) as error:
        raise InputError(
            f"{repo_id} (revision={revision or 'main'}) is not a local directory, is not in the "
            f"hub cache, and the hub request failed with {hub_error or type(error).__name__}. "
            "Check the name and the network. For a gated or private model, request access at "
            f"https://huggingface.co/{repo_id} and set HF_TOKEN."
        ) from error


@functools.cache
def list_hub_files(repo_id: str, commit: str) -> dict[str, int]:
    """Return the size of each file by path: of the cached files only, if nothing else is known."""
    from huggingface_hub import HfApi, errors, get_cached_repo_tree

    tree: Iterable[Any]
    try:
        tree = get_cached_repo_tree(repo_id, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        if snapshot := _find_offline_snapshot(repo_id, commit):
            paths = filter(Path.is_file, snapshot.rglob("*"))
            return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in paths}
        with _translate_request_errors(repo_id):
            # The listing retries for half a minute during an outage; this request does not.
            HfApi().repo_info(repo_id, revision=commit, timeout=_PROBE_TIMEOUT_S)
            tree = list(HfApi().list_repo_tree(repo_id, revision=commit, recursive=True))
    return {file.path: file.size for file in tree if hasattr(file, "size")}


def download_hub_file(repo_id: str, commit: str, path: str) -> str:
    """Return the local path of one file. Raises FileNotFoundError if it is not available."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached_path := try_to_load_from_cache(repo_id, path, revision=commit), str):
        return cached_path
    if path not in list_hub_files(repo_id, commit) or _find_offline_snapshot(repo_id, commit):
        raise FileNotFoundError(f"{repo_id}/{path}")
    with _translate_request_errors(repo_id):
        return hf_hub_download(repo_id, path, revision=commit)


def download_hub_snapshot(repo_id: str, commit: str, paths: Iterable[str]) -> Path:
    """Return the snapshot directory of `commit`, with `paths` downloaded if the hub is online."""
    from huggingface_hub import snapshot_download

    if snapshot := _find_offline_snapshot(repo_id, commit):
        return snapshot
    with translate_hub_errors(repo_id):
        patterns = list(map(glob.escape, paths))
        return Path(snapshot_download(repo_id, revision=commit, allow_patterns=patterns))


@contextmanager
def translate_hub_errors(repo_id: str) -> Iterator[None]:
    """Convert the hub's authorization errors to an InputError that gives the fix."""
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        yield
    except RepositoryNotFoundError as error:  # GatedRepoError is a subclass.
        raise InputError(
            f"{repo_id} is gated or private. Accept its terms at https://huggingface.co/{repo_id}, "
            "then run `hf auth login` or set HF_TOKEN on every node."
        ) from error


@contextmanager
def _translate_request_errors(repo_id: str) -> Iterator[None]:
    try:
        with translate_hub_errors(repo_id):
            yield
    except InputError:
        raise
    except Exception as error:  # Transport errors are httpx's or httpx2's, by the client's version.
        raise InputError(
            f"{repo_id} is not in the hub cache, and the hub request failed: {error!s:.300}. "
            f"Run `hf download {repo_id}` on a machine with network access."
        ) from error


@functools.lru_cache(256)
def _probe_hub(repo_id: str, revision: str | None, interval_index: float) -> str | None:
    """Return the name of the request's error, or None. `interval_index` expires the result."""
    from huggingface_hub import HfApi

    try:
        HfApi().repo_info(repo_id, revision=revision, timeout=_PROBE_TIMEOUT_S)
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        return type(error).__name__ + (f" (HTTP {status})" if status else "")
    return None


def _find_offline_snapshot(repo_id: str, commit: str) -> Path | None:
    """Return the cached snapshot directory, if there is one and the hub is unreachable."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    directory_name = repo_folder_name(repo_id=repo_id, repo_type="model")
    snapshot = Path(constants.HF_HUB_CACHE, directory_name, "snapshots", commit)
    return snapshot if snapshot.is_dir() and not is_hub_reachable(repo_id, commit) else None
