"""How long report.html takes to build and to open, and how large it is.

    python benchmarks/report.py --models 100 --suite tiif:test

The run directory is real, with random verdicts and a different image id for every item. Half a
million images would fill a disk, so each id is read from a small pool of 1024-pixel PNG files.
"""

import argparse
import dataclasses
import resource
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.report.html.builder import save_report
from tiif_ray.results import Results
from tiif_ray.storage import cache_keys
from tiif_ray.storage.catalog import CatalogEntry
from tiif_ray.storage.reader import read_suite_results
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.segments import CATALOG
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite
from tiif_ray.utils.images import encode_image

JUDGE = cache_keys.StageInfo("verdicts", "judge", "judge", "synthetic verdicts")
OCR = cache_keys.StageInfo("readings", "ocr", "ocr", "synthetic readings")
CHROMIUM_FLAGS = (
    "--disable-background-networking --disable-component-update --disable-sync --no-first-run"
)


def create_noise_image(rng: np.random.Generator) -> Image.Image:
    """Return noise at every scale, which compresses about as badly as a photograph."""
    pixels = np.zeros((1024, 1024, 3))
    for side in (4, 16, 64, 256, 1024):
        noise = Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))
        pixels += (np.asarray(noise.resize((1024, 1024))) - 128.0) * 1.6 / side**0.6
    return Image.fromarray((pixels + 128).clip(0, 255).astype(np.uint8))


def populate_run_directory(
    run_directory: RunDirectory, items: Items, model_count: int, rng: np.random.Generator
) -> None:
    dataset_key, request_keys = (
        cache_keys.compute_dataset_key(items),
        cache_keys.compute_request_keys(items).to_pylist(),
    )
    input_keys = cache_keys.compute_input_keys(items, JUDGE).to_pylist()
    catalog_rows = []
    for model_index in range(model_count):
        mean_logit, key = 2 - 2 / (1 + 10 * model_index / model_count), f"model{model_index}"
        tables: dict[str, list[dict]] = {"images": [], "verdicts": [], "readings": []}
        for row, (item, request_key, input_key) in enumerate(
            zip(items.rows, request_keys, input_keys, strict=True)
        ):
            record = {"image": f"{rng.bytes(16).hex()}.png", "time": row, "writer": "w"}
            p = 1 / (1 + np.exp(-rng.normal(mean_logit, 3, len(item.prompt.questions))))
            answers = {"answers": (p > 0.5).tolist(), "p_yes": p.tolist(), "mass": [1.0] * len(p)}
            tables["images"].append({**record, "request": request_key, "stored": True})
            tables["verdicts"].append({**record, "by": JUDGE.key, "ask": input_key, **answers})
            if item.prompt.targets:
                lines = [word[rng.integers(2) :] for word in item.prompt.targets]
                tables["readings"].append({**record, "by": OCR.key, "ask": "", "lines": lines})
        for table, rows in tables.items():
            run_directory.segments.append(key, table, rows)
        info = ModelInfo(
            name=f"sweep/step-{model_index}000", entry="sweep", step=1000 * model_index
        )
        catalog_rows.append(
            CatalogEntry(dataset_key, info, key).to_row().values
            | {"time": model_index, "writer": "w"}
        )
    run_directory.segments.append(CATALOG, "models", catalog_rows)
    suite = {
        "name": items.suite.name,
        "reference": items.suite.name,
        "suite": run_directory.put_suite(items.suite),
        "view": dataset_key,
        "samples": 1,
        "seed": 0,
        "judge": {},
        "stages": [stage.to_json() for stage in (JUDGE, OCR)],
    }
    job = {"baseline": "sweep/step-0000", "suite": [], "models": [{"name": "sweep"}]}
    record = {"id": "1-w", "job": job, "started": time.time(), "versions": {}, "suites": [suite]}
    run_directory.write_json("jobs/1-w.json", record)


def measure_load_time(page: Path) -> tuple[float, float]:
    """Return the seconds until the first example is shown, and until the last chart is plotted."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        tab = playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_FLAGS.split()
        ).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri(), wait_until="commit")
        tab.wait_for_function("() => document.querySelector('.card img')?.complete")
        usable_seconds = time.perf_counter() - start
        tab.wait_for_function("() => !document.querySelector('.chart:empty')")
        return usable_seconds, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--suite", default="tiif:test")
    parser.add_argument("--directory", help="Keep the run directory here, and reuse it next time.")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = RunDirectory(options.directory or temporary_directory)
        run_directory.create()
        pool = [encode_image(create_noise_image(rng)) for _ in range(8)]
        for image in pool:
            run_directory.put_image(image)
        if not run_directory.list_jobs():
            populate_run_directory(
                run_directory, Items(load_suite(options.suite)), options.models, rng
            )

        start, cpu = time.perf_counter(), time.process_time()
        suite_results = dataclasses.replace(
            read_suite_results(run_directory.location)[0],
            read_image=lambda image: run_directory.read_image(
                pool[int(image[:4], 16) % len(pool)].id
            ),
        )
        results = Results([suite_results])
        print(f"{len(results.scores['models'])} models scored: {time.perf_counter() - start:.1f} s")
        page = Path(save_report(results, f"{run_directory.location}/report.html"))
        print(
            f"page built, scoring included: {time.perf_counter() - start:.1f} s "
            f"({time.process_time() - cpu:.1f} s of CPU), {page.stat().st_size / 1e6:.1f} MB, from "
            f"images of {len(pool[0].data) / 1e6:.1f} MB; peak memory "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"
        )
        print("usable in {:.1f} s, every chart drawn in {:.1f} s".format(*measure_load_time(page)))


if __name__ == "__main__":
    main()
