"""Factories for synthetic suites and results, and loaders for the published verdicts.

A model is a function from an item to its row of ITEM_RESULT_SCHEMA.
"""

import functools
import io
import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from tiif_ray.errors import CorruptImageError
from tiif_ray.metrics.suite_results import (
    ITEM_RESULT_SCHEMA,
    ModelInfo,
    SuiteResults,
    get_rating_column,
)
from tiif_ray.results import Results, load_results
from tiif_ray.suites.items import Items
from tiif_ray.suites.official import COUNTS
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.utils.images import encode_image


def create_prompt(prompt_type, index, questions=2, lengths=("short", "long"), **fields):
    if isinstance(questions, int):
        questions = [Question(f"Is {prompt_type} {index}.{n} there?") for n in range(questions)]
    texts = {length: f"{length} {prompt_type} {index}" for length in lengths}
    return Prompt(prompt_type, index, texts, tuple(questions), **fields)


def create_suite(prompt_counts, questions=2, **fields):
    prompts = (
        create_prompt(prompt_type, index, questions)
        for prompt_type, count in prompt_counts.items()
        for index in range(count)
    )
    return Suite("made", tuple(prompts), **fields)


MINI = create_suite(COUNTS["testmini"], questions=3)
"""A synthetic suite with the types and prompt counts of `testmini`."""


def answer_correctly(item):
    return {"answers": [question.expected for question in item.prompt.questions]}


def answer_incorrectly(item):
    return {"answers": [not question.expected for question in item.prompt.questions]}


def create_random_model(accuracy, seed=0):
    """Each answer is correct with probability `accuracy`, or `accuracy(item)`."""

    def answer_randomly(item):
        rng = np.random.default_rng([seed, *str(item).encode()])
        probability = accuracy(item) if callable(accuracy) else accuracy
        return {
            "answers": [(rng.random() < probability) == q.expected for q in item.prompt.questions]
        }

    return answer_randomly


def create_locator(directory):
    """A `get_image_locations` for images that are all in `directory`."""
    return lambda _, image_ids: pc.binary_join_element_wise(str(directory), image_ids, "/")


def create_suite_results(
    suite, models, *, samples=1, infos=None, judge="a judge (per-question)", **fields
):
    """`infos` maps a model's name to further ModelInfo fields."""
    items = Items(suite, samples)
    ratings = [pa.field(get_rating_column(n), pa.float64()) for n in fields.get("scorers", ())]
    schema = pa.schema([*ITEM_RESULT_SCHEMA, *ratings])
    tables = {
        name: pa.Table.from_pylist([model(item) for item in items.rows], schema)
        for name, model in models.items()
    }
    return SuiteResults(
        items=items,
        judge=judge,
        models=[ModelInfo(name=name, **(infos or {}).get(name, {})) for name in models],
        read_item_results=lambda model: tables[model.name],
        **fields,
    )


def compute_scores(suite, models, *, allow_partial=False, **fields):
    return Results(
        [create_suite_results(suite, models, **fields)], allow_partial=allow_partial
    ).scores


class ImageStore(dict):
    """Single-colour images by id, to pass as `read_image`."""

    def add(self, color, size=(8, 8), image_format="PNG"):
        buffer = io.BytesIO()
        Image.new("RGB", size, color).save(buffer, image_format)
        image = encode_image(buffer.getvalue())
        self[image.id] = image
        return image.id

    def __call__(self, image_id):
        if image_id not in self:
            raise CorruptImageError(image_id)
        return self[image_id]

    def __bool__(self):
        return True


def write_verdicts(root, suite, models):
    """Write verdict files as the official judge script does."""
    for name, model in models.items():
        for item in Items(suite).rows:
            if answers := model(item).get("answers"):
                path = root / name / item.prompt.type / item.length / f"{item.prompt.index}.json"
                path.parent.mkdir(parents=True, exist_ok=True)
                content = {
                    "attribute": item.prompt.type,
                    "line_idx": item.prompt.index,
                    "questions": [question.text for question in item.prompt.questions],
                    "gt_answers": ["Yes" if q.expected else "No" for q in item.prompt.questions],
                    "model_pred": ["yes" if answer else "no" for answer in answers],
                    "model_output": "a reply",
                }
                path.write_text(json.dumps(content, indent=2))
    return root


_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


@functools.cache
def extract_published_verdicts(shared_data):
    with tarfile.open(shared_data / "tiif-bench" / "verdicts-qwenvl.tar.xz") as archive:
        archive.extractall(_TEMPORARY_DIRECTORY.name, filter="data")
    return Path(_TEMPORARY_DIRECTORY.name, "eval_results")


@functools.cache
def load_published_results(shared_data):
    return load_results(extract_published_verdicts(shared_data))
