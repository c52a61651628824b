"""Helpers shared by the exporters."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tiif_ray.errors import CorruptImageError, InputError
from tiif_ray.metrics.caveats import format_truncated_list
from tiif_ray.metrics.suite_results import SuiteResults
from tiif_ray.records import EncodedImage
from tiif_ray.results import Results
from tiif_ray.utils.concurrency import map_in_threads

_READ_THREAD_COUNT = 16  # Each read from S3 waits for a round trip.


def validate_directories_empty(directories: Iterable[Path]) -> None:
    """Files of an earlier export would be read as part of this one."""
    for directory in directories:
        if directory.is_dir() and any(directory.iterdir()):
            raise InputError(
                f"{directory} is not empty. Remove it, or export to another directory."
            )


def write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def read_stored_images(
    suite: SuiteResults, image_ids: Iterable[str | None]
) -> Iterator[EncodedImage | None]:
    """Yield each image, or None if it is not stored."""

    def read_image(image_id: str | None) -> EncodedImage | None:
        try:
            return suite.read_image(image_id) if suite.read_image and image_id else None
        except CorruptImageError:
            return None

    return map_in_threads(read_image, image_ids, _READ_THREAD_COUNT)


def describe_missing_images(model: str, items: list[str]) -> list[str]:
    return [f"{model}: no image is stored for {format_truncated_list(items)}."] if items else []


def describe_incomplete_models(results: Results) -> list[str]:
    return [
        f"{name} on {scores['suite']}: {model['caveats'][0]}"
        for scores in results.documents
        for name, model in scores["models"].items()
        if not (scores["complete"] or model["complete"] or model["dropped"] or model["unranked"])
    ]
