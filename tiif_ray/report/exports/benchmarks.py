"""Export images in the layouts of GenEval's and DPG-Bench's scorers, one directory per model."""

import logging
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import orjson
from PIL import Image

from tiif_ray.errors import InputError
from tiif_ray.metrics.suite_results import SuiteResults
from tiif_ray.report.exports import common
from tiif_ray.report.output_paths import create_directory_names
from tiif_ray.results import Results
from tiif_ray.suites.suite import Prompt
from tiif_ray.utils.images import decode_image, encode_image
from tiif_ray.utils.text_io import validate_name

log = logging.getLogger(__name__)

_Sample = bytes | None
"""An image file, or None for a refusal."""
_REFUSAL_SIZE = (512, 512)


def export_geneval(results: Results, directory: Path) -> list[str]:
    def write_prompt(model_directory: Path, prompt: Prompt, samples: Sequence[_Sample]) -> None:
        prompt_directory = model_directory / f"{prompt.meta['line']:0>5}"
        common.write_file(
            prompt_directory / "metadata.jsonl", orjson.dumps(prompt.meta["metadata"])
        )
        for index, data in enumerate(samples):
            if data is None or not data.startswith(b"\x89PNG"):
                data = encode_image(
                    decode_image(data) if data else Image.new("RGB", _REFUSAL_SIZE)
                ).data
            common.write_file(prompt_directory / "samples" / f"{index:04}.png", data)

    return _export_images(
        _find_imported_suite(results, "geneval", "line", "metadata"), directory, write_prompt
    )


def export_dpg(results: Results, directory: Path) -> list[str]:
    suite_results = _find_imported_suite(results, "dpg", "item_id")
    if (sample_count := suite_results.items.samples) not in (1, 4):
        raise InputError(
            f"DPG-Bench reads 1 or 4 images a prompt, not {sample_count}. Set `samples: 4`."
        )
    tile_sizes: dict[Path, int] = {}
    deferred_paths: list[Path] = []

    def write_grid(path: Path, tiles: Sequence[Image.Image | None]) -> None:
        tile_size, column_count = (
            tile_sizes.get(path.parent, _REFUSAL_SIZE[0]),
            2 if sample_count == 4 else 1,
        )
        grid = Image.new("RGB", (tile_size * column_count, tile_size * column_count))
        for index, tile in enumerate(tiles):
            if tile is not None:
                grid.paste(tile, (index % 2 * tile_size, index // 2 * tile_size))
        common.write_file(path, encode_image(grid).data)

    def write_prompt(model_directory: Path, prompt: Prompt, samples: Sequence[_Sample]) -> None:
        path = model_directory / f"{prompt.meta['item_id']}.png"
        tiles = [decode_image(data) if data else None for data in samples]
        for tile in filter(None, tiles):
            if tile.size != (tile_sizes.setdefault(model_directory, tile.width),) * 2:
                raise InputError(
                    f"{path} would hold a {tile.width}x{tile.height} image. DPG-Bench crops "
                    "squares of one size: generate those."
                )
        if model_directory in tile_sizes:
            write_grid(path, tiles)
        else:
            deferred_paths.append(
                path
            )  # All samples were refused, and the image size is not known yet.

    problems = _export_images(suite_results, directory, write_prompt)
    for path in deferred_paths:
        write_grid(path, ())
    for model_directory, tile_size in tile_sizes.items():
        log.info(
            "Score %s with --resolution %d --pic-num %d", model_directory, tile_size, sample_count
        )
    return problems


def _find_imported_suite(
    results: Results, benchmark: str, name_key: str, *required_keys: str
) -> SuiteResults:
    """Return the suite imported from `benchmark`. `meta[name_key]` names a prompt's files."""
    candidates = [
        suite_results
        for suite_results in results.suites
        if all(
            {name_key, *required_keys} <= prompt.meta.keys()
            for prompt in suite_results.items.suite.prompts
        )
    ]
    if len(candidates) != 1:
        raise InputError(
            f"Found {len(candidates)} suites from `tiif-ray suite import {benchmark}`. "
            "Run one, or choose it with --suite."
        )
    suite = candidates[0].items.suite
    try:
        names = {validate_name(str(prompt.meta[name_key])) for prompt in suite.prompts}
    except ValueError as error:
        raise InputError(f"{suite.name}: meta.{name_key}: {error}") from error
    if len(names) * candidates[0].items.samples != len(candidates[0].items):
        raise InputError(f"{suite.name}: each prompt needs one length and a unique `{name_key}`.")
    return candidates[0]


def _export_images(
    suite_results: SuiteResults,
    directory: Path,
    write_prompt: Callable[[Path, Prompt, Sequence[_Sample]], None],
) -> list[str]:
    """Write a black image for a refusal, since these tools silently skip a missing file."""
    # These tools would score a dropped model's incomplete image set without a warning.
    models = [model for model in suite_results.models if model.dropped_after_prompt_count is None]
    if len(models) < len(suite_results.models):
        log.info("Models that the race dropped are not exported.")
    model_directories = [
        directory / name for name in create_directory_names(model.name for model in models)
    ]
    common.validate_directories_empty(model_directories)
    problems, sample_count = [], suite_results.items.samples
    for model, model_directory in zip(models, model_directories, strict=True):
        table, missing_items = suite_results.read_item_results(model), []
        images = common.read_stored_images(suite_results, table["image"].to_pylist())
        samples_by_prompt = batched(
            zip(images, table["refusal"].to_pylist(), strict=True), sample_count
        )
        prompts = suite_results.items.suite.prompts
        for prompt, samples in zip(prompts, samples_by_prompt, strict=True):
            if all(image or refusal for image, refusal in samples):
                files = [image.data if image else None for image, _ in samples]
                write_prompt(model_directory, prompt, files)
            else:
                missing_items.append(f"{prompt.type}/{prompt.index}")
        problems += common.describe_missing_images(model.name, missing_items)
    return problems
