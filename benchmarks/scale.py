"""Time planning, scoring and `status` on a sweep of many checkpoints with synthetic records.

python -m benchmarks.scale 1000 tiif:test
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.noop_backends import write_job
from benchmarks.timing import time_command
from tiif_ray.storage.cache_keys import compute_input_keys, compute_request_keys
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.schemas import SCHEMAS
from tiif_ray.storage.segments import CATALOG
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite

MISSING_IMAGE_COUNT = 4
"""For each checkpoint, the images that the timed run generates and judges."""


def write_synthetic_records(job_path: Path, suite: str) -> None:
    """Write the records of a run that stopped MISSING_IMAGE_COUNT images short on each model."""
    # A real run on one prompt computes the keys of the models and of the judge.
    warmup_suite = job_path.with_name("warmup.jsonl")
    warmup_suite.write_text(json.dumps({"short": "warmup", "questions": ["Is there a square?"]}))
    time_command("run", job_path, "--set", f"suite={warmup_suite}")
    run_directory = RunDirectory(str(job_path.with_name("out")))
    [judge] = run_directory.list_jobs()[0].suites[0].stages
    model_keys = run_directory.segments.read(CATALOG)["models"]["key"].drop_null().unique()

    items = Items(load_suite(suite))
    request_keys = compute_request_keys(items)[MISSING_IMAGE_COUNT:]
    input_keys = compute_input_keys(items, judge)[MISSING_IMAGE_COUNT:]
    question_counts = [len(item.prompt.questions) for item in items.rows[MISSING_IMAGE_COUNT:]]
    offsets = np.r_[0, np.cumsum(question_counts)]
    rng, row_count = np.random.default_rng(0), len(request_keys)

    def write_segment(group: str, table: str, **columns: object) -> None:
        nulls = {field.name: pa.nulls(row_count, field.type) for field in SCHEMAS[table]}
        columns |= {"time": np.arange(row_count) + 1, "writer": ["benchmark"] * row_count}
        run_directory.segments.write(group, table, pa.table(nulls | columns, SCHEMAS[table]))

    for model_key in model_keys.to_pylist():
        shutil.rmtree(Path(run_directory.location, "records", model_key))
        digests = np.frombuffer(rng.bytes(16 * row_count).hex().encode(), "S32")
        image_ids = pc.binary_join_element_wise(pa.array(digests).cast(pa.string()), "png", ".")
        p_yes = rng.beta(3, 1.5, offsets[-1]).astype(np.float32)
        stored = np.ones(row_count, bool)
        write_segment(model_key, "images", request=request_keys, image=image_ids, stored=stored)
        write_segment(
            model_key,
            "verdicts",
            image=image_ids,
            by=[judge.key] * row_count,
            ask=input_keys,
            answers=pa.ListArray.from_arrays(offsets, p_yes > 0.5),
            p_yes=pa.ListArray.from_arrays(offsets, p_yes),
            mass=pa.ListArray.from_arrays(offsets, 0.5 + p_yes / 2),
            finish_reason=["stop"] * row_count,
        )


def main(checkpoint_count: int, suite: str) -> None:
    def measure(description: str, *arguments: object) -> None:
        seconds, memory_mb = time_command(*arguments)
        print(f"{description}: {seconds:.1f} s, {memory_mb:,.0f} MB", flush=True)

    with tempfile.TemporaryDirectory() as directory:
        job_path, out = write_job(Path(directory), suite, checkpoint_count), Path(directory, "out")
        measure("plan, nothing done", "run", job_path, "--dry-run")
        write_synthetic_records(job_path, suite)
        measure("plan, nearly all done", "run", job_path, "--dry-run")
        measure("run the rest, score and build the report", "run", job_path)
        measure("run with nothing to do", "run", job_path)
        Path(directory, f"checkpoints/step-{checkpoint_count}").write_text("new")
        measure("run one new checkpoint, score and build the report", "run", job_path)
        measure("score", "score", out, "--json")
        measure("status", "status", out)
        shutil.rmtree(out / "cache")
        measure("score, without cached totals", "score", out, "--json")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
