"""Expand an entry's checkpoint patterns on a disk, in S3 or on the hub, and label the matches."""

import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from natsort import natsorted

from tiif_ray.config.models import ModelEntry
from tiif_ray.errors import InputError
from tiif_ray.utils.filesystem import exists, list_directory
from tiif_ray.utils.hub import HUB_ID, resolve_hub_commit
from tiif_ray.utils.paths import is_uri, validate_path_encoding
from tiif_ray.utils.training_state import is_training_state

_STEP = re.compile(
    r"(?:steps?|checkpoint|ckpt|iter|iteration|updates?)[-_= ]?(\d+)(k(?![a-z]))?", re.IGNORECASE
)
_EXTENSION = re.compile(r"\.(safetensors(\.index\.json)?|pth?|bin|ckpt)$")
# Logs, configs and incomplete files that a wildcard also matches in a training directory.
_NON_CHECKPOINT = re.compile(
    r"(?<!\.index)\.json$|\.(jsonl|ya?ml|txt|log|md|csv|png|jpg|lock|tmp|part|partial|incomplete)$"
    r"|^tmp-|^(logs|runs|wandb|tensorboard)$"
)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    location: str
    label: str
    """Distinguishes it from the entry's other checkpoints. Empty for a single literal path."""
    step: int | None


@dataclass(frozen=True)
class CheckpointHistory:
    """One entry's checkpoints, by location, including those that rotation has deleted."""

    stored_labels: dict[str, str] = field(default_factory=dict)
    """From earlier jobs. No other checkpoint gets one of them."""
    found: dict[str, Checkpoint] = field(default_factory=dict)
    """From this job, in the order of discovery. They also count towards `every`."""


type ErrorHandler = Callable[[InputError], None]


def raise_error(error: InputError) -> NoReturn:
    raise error


def find_checkpoints(
    entry: ModelEntry,
    *,
    watching: bool = False,
    on_error: ErrorHandler = raise_error,
    history: CheckpointHistory | None = None,
) -> list[Checkpoint]:
    """Return the checkpoints in natural order. With `watching`, there may be none yet.

    A match with an invalid name is passed to `on_error`, and skipped if that returns.
    The others are added to `history`.
    """
    revision = None if entry.model else entry.revision
    checkpoints: list[Checkpoint] = []
    for pattern in entry.checkpoints:
        matches = natsorted(_match_pattern(pattern, revision, entry.ready))
        if not matches and not watching:
            marker = f" and has the marker ready={entry.ready}" if entry.ready else ""
            raise InputError(
                f"nothing matches {pattern}{marker}. Correct the pattern or remove the entry."
            )
        for path, label in matches:
            label = label or (_get_default_label(path) if len(entry.checkpoints) > 1 else "")
            try:
                validate_path_encoding(path)
                step = _parse_step(path, label, entry.step_pattern)
            except InputError as error:
                on_error(error)
                continue
            checkpoints.append(Checkpoint(path, label, step))
    checkpoints = _remove_duplicate_links(checkpoints)
    if entry.step_pattern:
        checkpoints.sort(key=lambda checkpoint: checkpoint.step or 0)
    history = history or CheckpointHistory()
    history.found.update((checkpoint.location, checkpoint) for checkpoint in checkpoints)
    labels = _disambiguate_labels(
        history.stored_labels | {c.location: c.label for c in history.found.values()}
    )
    sampled = set(_subsample_checkpoints(list(history.found.values()), entry))
    selected = [replace(c, label=labels[c.location]) for c in checkpoints if c in sampled]
    if not selected and not watching:
        raise InputError(
            f"every={entry.every} and every_steps={entry.every_steps} select none of the "
            f"{len(checkpoints)} checkpoints. `every` counts checkpoints, and `every_steps` "
            "training steps."
        )
    return selected[-entry.last :] if entry.last else selected


def _subsample_checkpoints(checkpoints: list[Checkpoint], entry: ModelEntry) -> list[Checkpoint]:
    if interval := entry.every_steps:
        checkpoints = [c for c in checkpoints if c.step is not None and c.step % interval == 0]
    return checkpoints[entry.every - 1 :: entry.every]


def _parse_step(path: str, label: str, step_pattern: str | None) -> int | None:
    if step_pattern:
        steps = re.findall(step_pattern, path)
        if not steps or not steps[-1].isdecimal():
            raise InputError(
                f"step_pattern finds no number in {path}. Correct {step_pattern!r} or checkpoints."
            )
        return int(steps[-1])
    if matches := _STEP.findall(label or _get_default_label(path)):
        number, thousands_suffix = matches[-1]
        return int(number) * (1000 if thousands_suffix else 1)
    trailing_number = re.search(r"(?:^|[-_/])(\d+)$", label)
    return int(trailing_number[1]) if trailing_number else None


def _get_default_label(path: str) -> str:
    """Label a path without wildcards. `checkpoint-500/lora` takes its parent's name."""
    parent, name = path.split("/")[-2:]
    return parent if _STEP.search(parent) and not _STEP.search(name) else _EXTENSION.sub("", name)


def _remove_duplicate_links(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Keep one checkpoint for each real path, preferring one that is not a symbolic link."""
    by_real_path: dict[str, Checkpoint] = {}
    for checkpoint in sorted(
        checkpoints, key=lambda c: (c.step is None, Path(c.location).is_symlink())
    ):
        by_real_path.setdefault(os.path.realpath(checkpoint.location), checkpoint)
    unique = set(by_real_path.values())
    return [checkpoint for checkpoint in dict.fromkeys(checkpoints) if checkpoint in unique]


def _disambiguate_labels(labels: dict[str, str]) -> dict[str, str]:
    """Return a distinct label for each location."""
    if len(set(labels.values())) == len(labels):
        return labels
    common_depth = len(posixpath.commonprefix([location.split("/") for location in labels]))
    return {
        location: "/".join(filter(None, location.split("/")[common_depth:])) for location in labels
    }


def _match_pattern(
    pattern: str, revision: str | None, ready_marker: str | None
) -> Iterator[tuple[str, str]]:
    """Yield each matching path, and its part from the first wildcard to the last."""
    commit_suffix = ""
    if hub_id := HUB_ID.fullmatch(pattern):
        root, relative_pattern = f"hf://{hub_id['repo']}", hub_id["path"] or ""
        if not glob.has_magic(relative_pattern) and not ready_marker:
            yield pattern, ""
            return
        commit_suffix = f"@{resolve_hub_commit(hub_id['repo'], revision)}"
    elif pattern.startswith("hf://"):
        raise InputError(f"{pattern}: name one repository, as in hf://org/name/step-*.")
    elif is_uri(pattern):
        scheme, _, bucket, *keys = pattern.split("/", 3)
        root, relative_pattern = f"{scheme}//{bucket}", "".join(keys)
    else:
        root, relative_pattern = "", pattern
    try:
        for path, depths in _iterate_matches(
            root + commit_suffix, re.findall("[^/]+", relative_pattern), []
        ):
            if not ready_marker or exists(f"{path}/{ready_marker}") or exists(path + ready_marker):
                label = "/".join(path.split("/")[depths[0] : depths[-1] + 1]) if depths else ""
                yield path.replace(commit_suffix, "", 1), _EXTENSION.sub("", label)
    except OSError as error:
        raise InputError(f"cannot list {pattern}: {error}") from error


def _iterate_matches(
    path: str, parts: list[str], depths: list[int]
) -> Iterator[tuple[str, list[int]]]:
    """Yield the matches of `parts` below `path`, with the depths that a wildcard matched."""
    if not parts:
        yield path, depths
        return
    part, remaining_parts = parts[0], parts[1:]
    # An existing directory named `run[2]` is matched literally.
    if not glob.has_magic(part) or ("[" in part and exists(f"{path}/{part}")):
        if remaining_parts or exists(f"{path}/{part}"):
            yield from _iterate_matches(f"{path}/{part}", remaining_parts, depths)
        return
    if part == "**" and remaining_parts:
        yield from _iterate_matches(path, remaining_parts, depths)
        remaining_parts = parts
    children = list_directory(path or "/")
    for name in fnmatch.filter(children, part):
        if name.startswith(".") or (part == "**" and Path(path, name).is_symlink()):
            continue
        if remaining_parts or _is_checkpoint_candidate(name, children[name], part):
            yield from _iterate_matches(
                f"{path}/{name}", remaining_parts, [*depths, path.count("/") + 1]
            )


def _is_checkpoint_candidate(name: str, is_directory: bool, wildcard: str) -> bool:
    if name.endswith((".done", ".ready", ".complete")):
        return False
    if is_training_state(name, is_directory=is_directory):
        return False
    return not _NON_CHECKPOINT.search(name) or bool(_NON_CHECKPOINT.search(wildcard))
