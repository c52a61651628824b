"""Rules for the files of a directory that are left out of its cache key."""

import os
import re
from pathlib import Path

from tiif_ray.utils.paths import is_uri
from tiif_ray.utils.training_state import is_training_state

# A torch distributed checkpoint needs its .metadata.
_IGNORED_WEIGHT_NAME = re.compile(r"\.(?!metadata$).+|__pycache__|README\.md")
IGNORED_CODE_NAME = re.compile(
    r"""
    \.(git.*|hg.*|svn|jj|dvc)                                            # version control
    | __pycache__ | .*\.py[co] | \.(.*_)?cache | \.(triton|hypothesis|tox|coverage.*)  # caches
    | node_modules | .*\.egg-info | \.ipynb_checkpoints
    | \.(idea|vscode|DS_Store|nfs\w+|.*\.sw.|[0-9a-f]{32}) | .*~         # editors, temporary files
    | logs | wandb | mlruns | lightning_logs | .*\.log | nohup\.out | slurm-.*\.(out|err)
    | README\.md
    """,
    re.VERBOSE,
)
# The markers of a run directory, a virtual environment, a conda environment and a cache.
_IGNORED_DIRECTORY_MARKERS = ("tiif-ray.json", "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_JOB_FILE_KEYS = (re.compile(rb'(^|")models"?:', re.M), re.compile(rb'(^|")suite"?:', re.M))


def is_ignored_weight_file(location: str, is_directory: bool) -> bool:
    """The rule for weights that a built-in backend loads."""
    name = location.rpartition("/")[2]
    return bool(_IGNORED_WEIGHT_NAME.fullmatch(name)) or is_training_state(
        name, is_directory=is_directory
    )


def is_ignored_code_file(location: str, is_directory: bool) -> bool:
    """The rule for directories that user code reads, where a hidden file can be an input."""
    name = location.rpartition("/")[2]
    if IGNORED_CODE_NAME.fullmatch(name) or is_training_state(name, is_directory=is_directory):
        return True
    if is_uri(location):
        return False
    path = Path(location)
    if is_directory:
        is_cycle = path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
        return is_cycle or any(os.path.lexists(path / m) for m in _IGNORED_DIRECTORY_MARKERS)
    return not path.is_file() or _is_job_file(path)


def _is_job_file(path: Path) -> bool:
    """Under `code: .`, adding a judge to the job must not regenerate its images."""
    if path.suffix not in (".yaml", ".yml"):
        return False
    content = path.read_bytes()
    return all(key.search(content) for key in _JOB_FILE_KEYS)
