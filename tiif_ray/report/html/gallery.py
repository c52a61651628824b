"""The examples behind the scores: prompts, each model's verdicts, and thumbnails.

Each model's item results are one compressed block, which the page decompresses on first use.
"""

import base64
import functools
import gzip
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tiif_ray.labels.corrections import CORRECTED_METHOD
from tiif_ray.metrics.answers import get_valid_mask, read_answers
from tiif_ray.metrics.model_totals import compute_ocr_metrics
from tiif_ray.metrics.rules import compute_question_mean
from tiif_ray.metrics.suite_results import ModelInfo, get_rating_column
from tiif_ray.metrics.suite_scorer import SuiteScorer
from tiif_ray.metrics.totals import compute_item_scores
from tiif_ray.report.html.selection import ModelSelection
from tiif_ray.report.html.thumbnail_priority import ModelImageScores, ThumbnailPriority
from tiif_ray.report.html.thumbnails import create_thumbnails
from tiif_ray.suites.subset import select_subset
from tiif_ray.suites.suite import Prompt
from tiif_ray.utils.concurrency import map_in_threads
from tiif_ray.utils.paths import is_uri, resolve_path
from tiif_ray.utils.redaction import redact_secrets

MAX_BYTES = 25_000_000
MAX_PROMPTS = 3000
MAX_ITEMS = 24_000
MAX_TEXT_LENGTH = 4000  # Characters of one reply or failure.
MAX_CAVEAT_PROMPTS = 200


class Gallery:
    def __init__(
        self,
        scorer: SuiteScorer,
        selection: ModelSelection,
        output_directory: str | None,
        budget_fraction: float,
    ) -> None:
        self._suite, self._index = scorer.results, scorer.index
        self._selection = selection
        self._output_directory = output_directory and resolve_path(output_directory)
        self._get_directory_url = functools.cache(self._compute_directory_url)
        items = self._suite.items
        items_per_prompt = max(len(items.suite.lengths), 1) * items.samples
        prompts = _select_prompts(scorer, max(min(MAX_PROMPTS, MAX_ITEMS // items_per_prompt), 1))
        prompt_indices = {id(prompt): prompt_index for prompt_index, prompt in enumerate(prompts)}
        self._shown_mask = np.array([id(item.prompt) in prompt_indices for item in items.rows])
        self._rows = np.flatnonzero(self._shown_mask)

        self.blocks: dict[str, str] = {}
        """The content of the page's data elements, by model index and under `thumbnails`."""
        self._image_scores: dict[str, ModelImageScores] = {}
        self._add_models(int(MAX_BYTES * budget_fraction))
        priority = ThumbnailPriority(self._index, self._rows, selection, self._image_scores)
        series_indices = [[selection.indices[n] for n in s] for s in priority.checkpoint_series]
        self.manifest: dict[str, Any] = {
            "prompts": self._serialize_prompts(prompts),
            "items": [
                (prompt_indices[id(item.prompt)], item.length, item.sample)
                for item in map(items.rows.__getitem__, self._rows)
            ],
            "pair": [selection.indices[name] for name in selection.pair],
            "timeline": {"items": priority.timeline_items, "series": series_indices},
            "thumbnails": self._add_thumbnails(priority.iterate_image_ids(), budget_fraction),
        }

    def _serialize_prompts(self, prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
        """`scopes` lists the type, dimension, group and skills that contain a prompt."""
        index = self._index
        scopes = {prompt_type: [f"type: {prompt_type}"] for prompt_type in index.types}
        for (level, name), members in zip(index.scopes[1:], index.scope_mask[1:], strict=True):
            for prompt_type in np.flatnonzero(members):
                scopes[index.types[prompt_type]].append(f"{level.removesuffix('s')}: {name}")
        skills = defaultdict(list)
        for skill, prompt_indices in index.skills.items():
            for prompt_index in prompt_indices:
                skills[id(index.suite.prompts[prompt_index])].append(f"skill: {skill}")
        return [
            {
                "type": prompt.type,
                "index": prompt.index,
                "texts": prompt.texts,
                "questions": [(question.text, question.expected) for question in prompt.questions],
                "targets": prompt.targets,
                "scopes": scopes[prompt.type] + skills[id(prompt)],
            }
            for prompt in prompts
        ]

    def _add_models(self, remaining_bytes: int) -> None:
        models = {model.name: model for model in self._suite.models}
        names = self._selection.example_order
        # One thread reads ahead, since reading releases the GIL and serialising does not.
        tables = map_in_threads(self._suite.read_item_results, map(models.__getitem__, names), 1)
        for priority, (name, table) in enumerate(zip(names, tables, strict=True)):
            if remaining_bytes <= 0:
                break
            item_results = self._serialize_item_results(models[name], table)
            block = _compress_json(item_results)
            # The judge's replies can be ten times the rest. Only the default pair always has them.
            exceeds_budget = len(block) > remaining_bytes / (len(names) - priority)
            if exceeds_budget and priority >= 2 and item_results["reply"]:
                block = _compress_json(item_results | {"reply": {}})
            self.blocks[str(self._selection.indices[name])] = block
            remaining_bytes -= len(block)

    def _serialize_item_results(self, model: ModelInfo, outcomes: pa.Table) -> dict[str, Any]:
        index, rows = self._index, self._rows
        answers = read_answers(index, outcomes)
        confidence = np.nan_to_num(compute_question_mean(index, answers.p_correct))
        sort_score = (
            np.round(100 * compute_item_scores(index, answers)) + np.round(0.99 * confidence, 2)
        )[rows]
        table = outcomes.take(rows)
        images = table["image"].combine_chunks()
        has_image = get_valid_mask(table["image"])
        self._image_scores[model.name] = ModelImageScores(images, has_image, sort_score)
        methods = _to_sparse_dict(table["method"])

        question_mask = self._shown_mask[index.question_item]
        p_yes = np.where(index.expected, answers.p_correct, 1 - answers.p_correct)
        ocr_mask = index.has_targets & self._shown_mask & bool(self._suite.ocr)
        gned, recall = compute_ocr_metrics(index, outcomes, ocr_mask)[:, rows].round(3)
        return {
            "has_image": has_image.astype(np.int8),
            "corrected_rows": [row for row in methods if methods[row] == CORRECTED_METHOD],
            "sort_score": sort_score.round(2),
            "yes": answers.yes[question_mask].astype(np.int8),
            "p_yes": np.nan_to_num(np.round(100 * p_yes[question_mask]), nan=-1).astype(np.int8),
            "gned": gned.tolist(),
            "recall": recall.tolist(),
            "ratings": {
                name: [v and float(f"{v:.4g}") for v in table[get_rating_column(name)].to_pylist()]
                for name in self._suite.scorers
                if not model.published
            },
            "links": self._get_image_urls(model, images),
            **{
                column: _to_sparse_dict(table[column])
                for column in ("reply", "text", "lines", "truncated")
            },
            **{
                column: redact_secrets(_to_sparse_dict(table[column]))
                for column in ("refusal", "failure")
            },
        }

    def _get_image_urls(self, model: ModelInfo, image_ids: pa.Array) -> list[str | None]:
        """A file is named by its image id, which needs no percent-encoding."""
        if not self._output_directory:
            return [None] * len(image_ids)
        locations = self._suite.get_image_locations(model, image_ids)
        parts = pc.split_pattern(locations, "/", max_splits=1, reverse=True)
        directories = pc.list_element(parts, 0).dictionary_encode()
        urls = pa.array(
            map(self._get_directory_url, directories.dictionary.to_pylist()), pa.string()
        )
        links = pc.binary_join_element_wise(urls.take(directories.indices), image_ids, "/")
        return list(links.to_pylist())

    def _compute_directory_url(self, directory: str) -> str | None:
        """Return a relative URL, which stays valid if the run directory is moved or synced."""
        output_directory = str(self._output_directory).rstrip("/")
        if not is_uri(directory) and not is_uri(output_directory):
            return "./" + quote(os.path.relpath(directory, output_directory or "/"))
        is_inside = f"{directory}/".startswith(f"{output_directory}/")
        return "." + quote(directory.removeprefix(output_directory)) if is_inside else None

    def _add_thumbnails(self, image_ids: Iterator[str], budget_fraction: float) -> dict[int, Any]:
        """Add the thumbnail block. Return its indices by model index and item index."""
        if self._suite.read_image is None:
            return {}
        thumbnails = create_thumbnails(image_ids, self._suite.read_image, budget_fraction)
        self.blocks["thumbnails"] = " ".join(thumbnails.values())
        indices, embedded = {}, pa.array(list(thumbnails), pa.string())
        for name, scores in self._image_scores.items():
            positions = pc.index_in(scores.image_ids, embedded)
            indices[self._selection.indices[name]] = _to_sparse_dict(pa.chunked_array([positions]))
        return indices if thumbnails else {}


def _select_prompts(scorer: SuiteScorer, count: int) -> list[Prompt]:
    """Sample `count` prompts, and add those of the items that caveats list, for the search."""
    items = scorer.results.items
    caveat_ids = dict.fromkeys(
        item_id
        for model in scorer.document["models"].values()
        for item_id in (*model["missing"]["items"][:3], *list(model["missing"]["failures"])[:1])
    )
    item_ids = set(list(caveat_ids)[:MAX_CAVEAT_PROMPTS])
    selected = {id(prompt) for prompt in select_subset(items.suite, count=count).prompts}
    selected.update(id(item.prompt) for item in items.rows if str(item) in item_ids)
    return [prompt for prompt in items.suite.prompts if id(prompt) in selected]


def _to_sparse_dict(column: pa.ChunkedArray) -> dict[int, Any]:
    values = column.drop_null().to_pylist()
    truncated = (value[:MAX_TEXT_LENGTH] if isinstance(value, str) else value for value in values)
    return dict(zip(np.flatnonzero(get_valid_mask(column)).tolist(), truncated, strict=True))


def _compress_json(item_results: dict[str, Any]) -> str:
    data = orjson.dumps(item_results, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    return base64.b64encode(gzip.compress(data, 1, mtime=0)).decode()
