"""Directories of existing images whose prompts are stored with them, or which are numbered.

| Layout | Files |
| --- | --- |
| Hugging Face | `metadata.csv` or `metadata.jsonl`, with `file_name` and `prompt` |
| GenEval | `00000/metadata.jsonl` and `00000/samples/0000.png` |
| T2I-CompBench | `[<category>/][samples/]<prompt>_000000.png` |
| Numbered | `0.png`, `0_1.png`, `1.png`: needs a suite |
"""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import orjson
from natsort import natsorted

from tiif_ray.errors import InputError
from tiif_ray.suites.importers import finalize_suite
from tiif_ray.suites.importers.compbench import CATEGORIES, create_compbench_suite
from tiif_ray.suites.importers.geneval import create_geneval_suite
from tiif_ray.suites.jsonl import build_suite
from tiif_ray.suites.suite import Prompt, Suite
from tiif_ray.suites.tables import PROMPT_COLUMNS, convert_table_rows, get_cell, merge_question_rows
from tiif_ray.utils.filesystem import FileInfo, exists, list_directory, list_files, read_file
from tiif_ray.utils.paths import is_uri
from tiif_ray.utils.text_io import MAX_BYTES, iterate_json_lines, iterate_table_rows

METADATA_FILES = ("metadata.csv", "metadata.jsonl")
_MAX_DEPTH = 3
_IGNORED_PREFIXES = (".", "__MACOSX", "lost+found")
_IMAGE_SUFFIX = re.compile(r"\.(png|jpe?g|webp)$", re.IGNORECASE)
_GENEVAL_METADATA = re.compile(r"\d+/metadata\.jsonl")
_COMPBENCH_STEM = re.compile(r"(?P<prompt>.+ .+)_\d{6}", re.DOTALL)
_NUMBERED_STEM = re.compile(r"(?P<prefix>\D*)(?P<number>\d{1,9})(?:[_-]\d+)?_?")

ImageGroups = dict[tuple[str, str], list[str]]
"""The file names of each prompt's samples, by prompt id and length."""
_Row = tuple[str, dict[str, Any]]


class ImageDirectory:
    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")

    @cached_property
    def files(self) -> dict[str, FileInfo]:
        """The files by relative path. A broken link counts as a missing file."""

        def is_ignored(location: str, is_directory: bool) -> bool:
            name = posixpath.basename(location)
            if name.startswith(_IGNORED_PREFIXES):
                return True
            if is_directory:
                return location.count("/", len(self.location)) >= _MAX_DEPTH
            return not is_uri(location) and not exists(location)

        try:
            files = {file.name: file for file in list_files(self.location, is_ignored)}
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise InputError(f"{self.location}: cannot be listed: {error}") from error
        return {_normalize_unicode(name): files[name] for name in natsorted(files)}

    @cached_property
    def image_names(self) -> list[str]:
        return [name for name in self.files if _IMAGE_SUFFIX.search(name)]

    def list_subdirectories(self, *path: str) -> list[str]:
        location = "/".join((self.location, *path))
        try:
            children = list_directory(location)
        except OSError as error:
            raise InputError(f"{location}: cannot be listed: {error}") from error
        return sorted(
            name
            for name, is_directory in children.items()
            if is_directory and not name.startswith(_IGNORED_PREFIXES)
        )

    def list_official_models(self, suite: Suite) -> list[str]:
        """Return each `<model>` of the official `<type>/<model>/<length>_description` layout."""
        model_names: set[str] = set()
        for prompt_type in {p.type for p in suite.prompts} & set(self.list_subdirectories()):
            for name in set(self.list_subdirectories(prompt_type)) - model_names:
                lengths = self.list_subdirectories(prompt_type, name)
                if any(length.endswith("_description") for length in lengths):
                    model_names.add(name)
        return sorted(model_names)

    def read_suite(self) -> Suite | None:
        """Return a suite of the prompts that are stored with the images, if there are any."""
        if self._metadata_rows:
            suite = build_suite(self._group_metadata_rows(), self.location)
            return replace(suite, name=posixpath.basename(self.location))
        if self._geneval_rows:
            suite = create_geneval_suite(self._geneval_rows.values())
            return finalize_suite(suite, "geneval", self.location)
        texts_by_category: dict[str, dict[str, None]] = defaultdict(dict)
        for name in sorted(self.image_names, key=lambda name: _get_stem(name)[-6:]):
            if match := _COMPBENCH_STEM.fullmatch(_get_stem(name)):
                texts_by_category[self._get_category(name)][match["prompt"].strip()] = None
        if not texts_by_category:
            return None
        texts = {
            category: list(texts_by_category[category]) for category in sorted(texts_by_category)
        }
        return finalize_suite(create_compbench_suite(texts), "compbench", self.location)

    def group_images(self, suite: Suite) -> ImageGroups:
        """Match the images to the prompts of `suite`. The result is empty for an unknown layout."""
        if self._metadata_rows:
            captions = [
                (self._get_file_name(row), str(get_cell(row[1], PROMPT_COLUMNS) or ""))
                for row in self._metadata_rows
            ]
            return _group_by_caption(suite.prompts, captions, _collapse_whitespace)
        if self._geneval_rows:
            captions = [
                (name, str(self._geneval_rows[parent][1].get("prompt")))
                for name in self.image_names
                if (parent := name.partition("/samples/")[0]) in self._geneval_rows
            ]
            return _group_by_caption(suite.prompts, captions, _collapse_whitespace)
        return self._group_by_file_name(suite) or self._group_by_number(suite)

    def count_samples(self, suite: Suite) -> int:
        """Return the most common number of images for one prompt, or 0 if no image matches."""
        counts = Counter(map(len, self.group_images(suite).values()))
        return max(counts, key=lambda count: (counts[count], -count), default=0)

    @cached_property
    def _metadata_rows(self) -> list[_Row]:
        names = [name for name in self.files if name.lower() in METADATA_FILES]
        if len(names) > 1:
            raise InputError(f"{self.location}: has both {' and '.join(names)}. Remove one.")
        if not names:
            return []
        data, source = self._read_file(names[0])
        if names[0].lower().endswith(".csv"):
            rows = list(iterate_table_rows(data, source, ("file_name", *PROMPT_COLUMNS)))
        else:
            rows = [
                (location, {key.lower(): value for key, value in (row or {}).items()})
                for location, row in iterate_json_lines(data, source)
            ]
        if not any(get_cell(cells, PROMPT_COLUMNS) for _, cells in rows):
            raise InputError(f"{source}: has no prompts. Add a `prompt` for each `file_name`.")
        return rows

    @cached_property
    def _geneval_rows(self) -> dict[str, _Row]:
        return {
            posixpath.dirname(name): (location, row or {})
            for name in filter(_GENEVAL_METADATA.fullmatch, self.files)
            for location, row in iterate_json_lines(*self._read_file(name))
        }

    def _read_file(self, name: str) -> tuple[bytes, str]:
        source = f"{self.location}/{name}"
        if self.files[name].size > MAX_BYTES:
            raise InputError(f"{source}: larger than the limit of {MAX_BYTES >> 20} MiB.")
        try:
            return read_file(source), source
        except OSError as error:
            raise InputError(f"{source}: {error.strerror or error}.") from error

    def _get_file_name(self, row: _Row) -> str:
        location, cells = row
        if not (name := get_cell(cells, ("file_name", "filename"))):
            raise InputError(f"{location}: file_name is missing. Give the image's relative path.")
        name = posixpath.normpath(str(name).strip().replace("\\", "/"))
        return _normalize_unicode(name.removeprefix(f"{self.location}/"))

    def _get_category(self, name: str) -> str:
        parents = reversed(f"{self.location}/{name}".split("/")[-3:-1])
        categories = (parent for parent in parents if parent.startswith(CATEGORIES))
        return next(categories, "general").removesuffix("_val")

    def _group_metadata_rows(self) -> Iterator[_Row]:
        """Yield each prompt once if all have equally many images, or else once for each image."""
        rows_by_file: dict[str, list[_Row]] = defaultdict(list)
        converted_rows = convert_table_rows(self._metadata_rows)
        for row, converted_row in zip(self._metadata_rows, converted_rows, strict=True):
            rows_by_file[self._get_file_name(row)].append(converted_row)
        rows_by_content: dict[bytes, list[_Row]] = defaultdict(list)
        for file_rows in rows_by_file.values():
            for row in merge_question_rows(file_rows):
                rows_by_content[orjson.dumps(row[1])].append(row)
        is_uniform = len(set(map(len, rows_by_content.values()))) == 1
        for rows in rows_by_content.values():
            yield from rows[:1] if is_uniform else rows

    def _group_by_file_name(self, suite: Suite) -> ImageGroups:
        """T2I-CompBench repeats some prompts in two categories, so those are matched separately."""
        prompt_types = {prompt.type for prompt in suite.prompts}
        captions: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name in self.image_names:
            category = self._get_category(name)
            caption = re.sub(r"_\d+$", "", _get_stem(name))
            captions[category if category in prompt_types - {"general"} else ""].append(
                (name, caption)
            )
        groups: ImageGroups = {}
        for category, category_captions in sorted(captions.items()):
            prompts = [prompt for prompt in suite.prompts if category in ("", prompt.type)]
            groups |= _group_by_caption(prompts, category_captions, _slugify_text)
        return groups

    def _group_by_number(self, suite: Suite) -> ImageGroups:
        matches = {
            name: match
            for name in self.image_names
            if "/" not in name and (match := _NUMBERED_STEM.fullmatch(_get_stem(name)))
        }
        if not matches:
            return {}
        prefixes = sorted({match["prefix"] for match in matches.values()})
        problem = None
        if len(prefixes) > 1:
            problem = f"their names start with both {prefixes[0]!r} and {prefixes[1]!r}"
        elif len(suite.lengths) > 1 or suite.meta.get("benchmark") in ("compbench", "dpg"):
            problem = "a number does not identify one of its prompt texts"
        # An imported GenAI-Bench omits some prompts, and keeps the original numbers as `id`.
        has_ids = suite.meta.get("benchmark") == "genai-bench"
        prompts = {int(p.meta["id"]) if has_ids else i: p for i, p in enumerate(suite.prompts)}
        numbers, prompt_count = {int(match["number"]) for match in matches.values()}, len(prompts)
        offset = int(not has_ids and 0 not in numbers)
        # Without image 0 or image N, it is unknown whether the numbers start at 0 or at 1.
        is_in_range = max(numbers) == prompt_count if offset else max(numbers) < prompt_count
        if not (problem or has_ids or is_in_range):
            problem = f"they run from {min(numbers)} to {max(numbers)}, for {prompt_count} prompts"
        if problem:
            raise InputError(
                f"{self.location}: the numbered images cannot be matched to {suite.name}: "
                f"{problem}. Add a metadata.csv with the columns file_name and prompt."
            )
        groups: ImageGroups = defaultdict(list)
        for name, match in matches.items():
            if prompt := prompts.get(int(match["number"]) - offset):
                groups[prompt.id, suite.lengths[0]].append(name)
        return dict(groups)


def _group_by_caption(
    prompts: Sequence[Prompt], captions: Sequence[tuple[str, str]], normalize: Callable[[str], str]
) -> ImageGroups:
    """Match (file name, caption) pairs by text. Prompts with equal text divide its images."""
    names_by_text: dict[str, dict[str, None]] = defaultdict(dict)
    for name, caption in captions:
        names_by_text[normalize(caption)][name] = None
    lengths_by_text: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for prompt in prompts:
        for length, text in prompt.texts.items():
            lengths_by_text[normalize(text)][prompt.id].append(length)
    groups = {}
    for text in names_by_text.keys() & lengths_by_text.keys() - {""}:
        names = list(names_by_text[text])
        size = max(len(names) // len(lengths_by_text[text]), 1)
        for rank, (prompt_id, lengths) in enumerate(lengths_by_text[text].items()):
            for length in lengths:
                groups[prompt_id, length] = names[rank * size : (rank + 1) * size] or names[:size]
    return groups


def _get_stem(name: str) -> str:
    return _IMAGE_SUFFIX.sub("", posixpath.basename(name))


def _normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS decomposes the accents in file names.


def _collapse_whitespace(text: str) -> str:
    return " ".join(_normalize_unicode(text).split())


def _slugify_text(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", _normalize_unicode(text).casefold()))
