"""Match existing images to a suite's items.

The official layout is `<type>/<model>/<length>_description/<index>[_<sample>].png`. The other
layouts are in `suites.image_directory`.
"""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tiif_ray.errors import InputError
from tiif_ray.suites.image_directory import ImageDirectory
from tiif_ray.suites.items import Item, Items
from tiif_ray.suites.official import COUNTS
from tiif_ray.suites.suite import Suite
from tiif_ray.utils.filesystem import FileInfo
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.suggestions import format_suggestion

logger = logging.getLogger(__name__)

_IMAGE_PATH = re.compile(
    r"(?P<length>[^/]+)_description/(?P<index>\d{1,9})(?:_(?P<sample>\d{1,9}))?"
    r"\.(?i:png|jpe?g|webp)"
)
_IGNORED_FILES = ("Thumbs.db", "desktop.ini")
_MAX_LISTED_FILES = 20

_ItemKey = tuple[str, str, int, int]  # Type, length, index, sample.


@dataclass(frozen=True, slots=True)
class ImageFile:
    location: str
    fingerprint: str
    """A fingerprint of the file's metadata, which changes whenever the content may have."""


@dataclass(frozen=True, slots=True)
class _ScanResult:
    files: list[ImageFile | None]
    missing: list[str]
    unmatched: list[str]


def scan_images(
    directory: str, model_name: str, items: Items, full_suite: Suite
) -> list[ImageFile | None]:
    """Return each item's file, or None. `full_suite` is the suite before any subset."""
    directory = directory.rstrip("/")
    model_names = ImageDirectory(directory).list_official_models(full_suite)
    if model_names and model_name not in model_names:
        raise InputError(
            f"{directory}: has no images of {model_name!r}. The entry's `name` must be the model's "
            f"directory name. {format_suggestion(model_name, model_names)}"
        )
    if model_names:
        result = _scan_official_layout(directory, model_name, items, full_suite)
    else:
        result = _scan_other_layout(ImageDirectory(directory), items, full_suite)
    if not any(result.files):
        example = f", though it has {result.unmatched[0]!r}" if result.unmatched else ""
        raise InputError(
            f"{directory}: has no image for any prompt of {items.suite.name}{example}. Check the "
            "suite. Add a metadata.csv with the columns file_name and prompt, or use paths such as "
            f"{_get_official_path(model_name, items.rows[0])}."
        )
    if result.unmatched:
        logger.warning(
            "%s: %d files match no prompt or sample, and are ignored: %s",
            *(directory, len(result.unmatched), _format_names(sorted(result.unmatched))),
        )
    if result.missing:
        logger.warning(
            "%s: %d of the %d images of %s are missing: %s",
            *(directory, len(result.missing), len(items), model_name),
            _format_names(result.missing),
        )
    return result.files


def _scan_other_layout(directory: ImageDirectory, items: Items, full_suite: Suite) -> _ScanResult:
    groups = directory.group_images(full_suite)
    files, missing = [], []
    for item in items.rows:
        names = groups.get((item.prompt.id, item.length), [])[item.sample : item.sample + 1]
        info = directory.files.get(names[0]) if names else None
        files.append(_create_image_file(directory.location, info) if info else None)
        if info is None:
            missing.append(names[0] if names else f"{item} ({item.text!r:.60})")
    used_names = {name for names in groups.values() for name in names[: items.samples]}
    unmatched = [name for name in directory.image_names if name not in used_names]
    return _ScanResult(files, missing, unmatched)


def _scan_official_layout(
    directory: str, model_name: str, items: Items, full_suite: Suite
) -> _ScanResult:
    indices: dict[str, set[int]] = defaultdict(set)
    for prompt in full_suite.prompts:
        indices[prompt.type].add(prompt.index)
    files_by_key, unmatched = _list_official_files(directory, model_name, indices)
    _validate_numbering(
        f"{directory}: the images of {model_name}", files_by_key, indices, full_suite.name
    )
    unmatched += [
        file.location.removeprefix(f"{directory}/")
        for (prompt_type, length, index, sample), file in files_by_key.items()
        if index not in indices[prompt_type]
        or length not in full_suite.lengths
        or sample >= items.samples
    ]
    files = [
        files_by_key.get((item.prompt.type, item.length, item.prompt.index, item.sample))
        for item in items.rows
    ]
    missing = [
        _get_official_path(model_name, item)
        for item, file in zip(items.rows, files, strict=True)
        if file is None
    ]
    return _ScanResult(files, missing, unmatched)


def _get_official_path(model_name: str, item: Item) -> str:
    stem = f"{item.prompt.index}_{item.sample}" if item.sample else item.prompt.index
    return f"{item.prompt.type}/{model_name}/{item.length}_description/{stem}.png"


def _create_image_file(parent: str, info: FileInfo) -> ImageFile:
    location = f"{parent}/{info.name}"
    return ImageFile(location, compute_digest(location, info.size, info.change_times_ns))


def _list_official_files(
    directory: str, model_name: str, prompt_types: Collection[str]
) -> tuple[dict[_ItemKey, ImageFile], list[str]]:
    files_by_key: dict[_ItemKey, ImageFile] = {}
    unmatched, duplicates = [], []
    for prompt_type in ImageDirectory(directory).list_subdirectories():
        parent = posixpath.join(prompt_type, model_name)
        for info in ImageDirectory(f"{directory}/{parent}").files.values():
            path = f"{parent}/{info.name}"
            if prompt_type in prompt_types and (match := _IMAGE_PATH.fullmatch(info.name)):
                key = (prompt_type, match["length"], int(match["index"]), int(match["sample"] or 0))
                if key in files_by_key:
                    first_path = files_by_key[key].location.removeprefix(f"{directory}/")
                    duplicates.append(f"{first_path} and {path}")
                files_by_key[key] = _create_image_file(f"{directory}/{parent}", info)
            elif not path.endswith(_IGNORED_FILES):
                unmatched.append(path)
    if duplicates:
        raise InputError(
            f"{directory}: two files for one image: {_format_names(duplicates)}. Remove one of "
            "each pair."
        )
    return files_by_key, unmatched


def _validate_numbering(
    description: str, keys: Collection[_ItemKey], indices: dict[str, set[int]], suite_name: str
) -> None:
    """An image that is judged against another prompt's questions gives a plausible, wrong score."""
    actual_indices: dict[str, set[int]] = defaultdict(set)
    for prompt_type, _, index, _ in keys:
        actual_indices[prompt_type].add(index)
    for prompt_type, actual in actual_indices.items():
        expected = indices[prompt_type]
        if len(expected) > 1 and actual == {index + 1 for index in expected}:
            raise InputError(
                f"{description} in {prompt_type} are numbered from 1. Number them from 0."
            )
        unmatched_count = len(actual - expected)
        if unmatched_count >= 10 and unmatched_count > len(actual & expected):
            raise InputError(
                f"{description} seem to belong to another suite: {prompt_type} has {len(actual)}, "
                f"numbered up to {max(actual)}, and {suite_name} has {len(expected)} such prompts. "
                "Use the suite that they were generated from."
            )
    # The two splits number `style` and `real_world` differently.
    mini_counts = COUNTS["testmini"]
    mini_type_count = sum(
        actual == set(range(mini_counts.get(prompt_type, 0)))
        for prompt_type, actual in actual_indices.items()
    )
    if suite_name == "tiif:test" and mini_type_count > len(mini_counts) // 2:
        raise InputError(f"{description} seem to belong to tiif:testmini. Use that suite.")


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_FILES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_FILES]) + suffix
