"""Synthetic suite results with real image files, for tests of the report and the exports."""

import random
from dataclasses import replace

import pyarrow as pa
from PIL import Image

from tests.support.factories import create_locator
from tiif_ray.errors import CorruptImageError
from tiif_ray.metrics.suite_results import (
    ITEM_RESULT_SCHEMA,
    ModelInfo,
    SanityCheckResults,
    SuiteResults,
    get_rating_column,
)
from tiif_ray.records import EncodedImage
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.subset import select_subset
from tiif_ray.utils.images import encode_image

SUITE = select_subset(load_suite("starter"), types=["attribute", "numeracy", "text", "real_world"])
MISSING = dict.fromkeys(("image", "answers", "p_yes", "lines", "rating"))
"""Column overrides for an item that has no results."""


def create_checkpoint(step, entry="run", **fields):
    grid_point = ",".join(f"{key}={value}" for key, value in fields.get("axes", {}).items())
    name = "/".join(filter(None, (entry, f"step-{step}", grid_point)))
    details = {"weights": f"digest-of-{step}"}
    return ModelInfo(name=name, entry=entry, step=step, details=details, **fields)


def _create_row(item, model_name, accuracy, image_directory):
    """Each answer is correct with probability `accuracy`. All models share the random numbers."""
    answers = [
        question.expected == (random.Random(f"{item}{question.text}").random() < accuracy)
        for question in item.prompt.questions
    ]
    pixels = random.Random(f"{model_name}{item}").randbytes(12)
    image = encode_image(Image.frombytes("RGB", (2, 2), pixels))
    (image_directory / image.id).write_bytes(image.data)
    targets = item.prompt.targets
    return {
        "image": image.id,
        "answers": answers,
        "p_yes": [0.91 if answer else 0.12 for answer in answers],
        "lines": [*targets[1:], "smudge"] if targets else None,
        "rating": accuracy * 30,
    }


def create_sweep(directory, accuracies, suite=SUITE, override=lambda name, item: {}, **fields):
    """`accuracies` pairs each ModelInfo with its accuracy. `override` replaces columns of a row."""
    image_directory = directory / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    items, tables = Items(suite), {}
    for model, accuracy in accuracies:
        rows = [
            _create_row(item, model.name, accuracy, image_directory) | override(model.name, item)
            for item in items.rows
        ]
        ratings = pa.array([row["rating"] for row in rows], pa.float64())
        table = pa.Table.from_pylist(rows, ITEM_RESULT_SCHEMA)
        tables[model.name] = table.append_column(get_rating_column("clipscore"), ratings)

    def read_image(image_id):
        if not (image_directory / image_id).exists():
            raise CorruptImageError(image_id)
        return EncodedImage(image_id, (image_directory / image_id).read_bytes())

    suite_results = SuiteResults(
        items=items,
        judge="fake-judge (per-question)",
        models=[model for model, _ in accuracies],
        read_item_results=lambda model: tables[model.name],
        read_image=read_image,
        get_image_locations=create_locator(image_directory),
        ocr="fake-ocr",
        scorers={"clipscore": "CLIPScore"},
        sanity_checks=SanityCheckResults(blank_image_yes_rate=0.07),
        provenance={
            "job": {"suite": "starter", "models": [{"name": "1e-4", "checkpoints": "/c/step-*"}]},
            "started": 1_800_000_000,
            "versions": {"torch": "2.11"},
            "judge": {"model": "fake-judge"},
            "seconds": {"gpu_held": 9000.0, "generate": {"loading": 600.0, "working": 7200.0}},
        },
    )
    return replace(suite_results, **fields)


def create_training_run(directory, **fields):
    accuracies = {100: 0.2, 200: 0.55, 300: 0.9}
    models = [(create_checkpoint(step), accuracy) for step, accuracy in accuracies.items()]
    return create_sweep(directory, models, **fields)
