"""Build a job from the options of `run`, and save it as a job file."""

import glob
import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from tiif_ray.config.job import Job
from tiif_ray.config.loader import dump_job, load_job
from tiif_ray.config.yaml_writer import dump_yaml
from tiif_ray.errors import InputError
from tiif_ray.suites.image_directory import ImageDirectory
from tiif_ray.suites.loader import load_suite
from tiif_ray.utils.filesystem import exists, read_file, write_file
from tiif_ray.utils.hashing import hash_bytes
from tiif_ray.utils.paths import is_uri, resolve_path
from tiif_ray.utils.plugins import is_plugin
from tiif_ray.utils.redaction import redact_secrets

logger = logging.getLogger(__name__)

DEFAULT_SUITE = "tiif:testmini"


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    preset: str | None = None
    models: Sequence[str] = ()
    checkpoints: Sequence[str] = ()
    images: str | None = None
    name: str | None = None
    suites: Sequence[str] = ()
    limit: int | None = None
    judge: str | None = None
    changes: Sequence[str] = ()

    @property
    def has_model_options(self) -> bool:
        return bool(self.preset or self.models or self.checkpoints or self.images or self.name)

    def get_overrides(self) -> list[str]:
        """Return `--suite`, `--limit` and `--judge` as `--set` assignments, then `--set` itself."""
        overrides = []
        if self.suites:
            suites = self.suites[0] if len(self.suites) == 1 else list(self.suites)
            overrides.append(f"suite={json.dumps(suites, ensure_ascii=False)}")
        if self.limit is not None:
            overrides.append(f"subset.count={self.limit}")
        if self.judge is not None:
            judge = None if self.judge.lower() in ("none", "null") else self.judge
            is_mapping = self.judge.startswith("{")
            overrides.append(
                f"judge={judge if is_mapping else json.dumps(judge, ensure_ascii=False)}"
            )
        return [*overrides, *self.changes]

    def build_job(self, out: str | None) -> Job:
        if self.images and (self.preset or self.models or self.checkpoints):
            raise InputError(
                "--images evaluates existing images, so it excludes --preset, --model and "
                "--checkpoints. Run them separately, with the same --out."
            )
        if len(self.models) > 1 and (self.checkpoints or self.name):
            raise InputError("--checkpoints and --name apply to one --model. Write a job file.")
        data = self._create_image_job(self.images) if self.images else self._create_model_job()
        data["out"] = f"runs/{self.name or data['models'][0]['name']}"
        return load_job(data, out=out, overrides=self.get_overrides())[0]

    def _create_model_job(self) -> dict[str, Any]:
        if not (self.preset or self.models or self.checkpoints):
            raise InputError(
                "nothing to evaluate. Give a job file, or --preset, --model, --checkpoints or "
                "--images. `tiif-ray presets` lists the presets."
            )
        entries = []
        names = [_derive_name(model) for model in self.models]
        for model in self.models or [""]:
            name = (
                _derive_name(model) if model else self.preset or _derive_name(self.checkpoints[0])
            )
            if names.count(name) > 1:
                name = "-".join(PurePosixPath(model).parts[-2:])
            entry = {
                "name": self.name or name,
                "preset": self.preset,
                "backend" if is_plugin(model) else "model": model,
                "checkpoints": list(self.checkpoints),
            }
            entries.append({key: value for key, value in entry.items() if value})
        return {"suite": DEFAULT_SUITE, "models": entries}

    def _create_image_job(self, images: str) -> dict[str, Any]:
        directory = ImageDirectory(resolve_path(images))
        if not directory.list_subdirectories() and not directory.image_names:
            raise InputError(f"--images {images}: no such directory, or it contains no images.")
        if not self.suites and (is_uri(directory.location) or directory.read_suite() is None):
            children = directory.list_subdirectories()
            hint = f" If it is a subdirectory such as {children[0]}, give that." if children else ""
            raise InputError(
                f"--images {images}: the prompts are unknown. Give --suite, or a local directory "
                f"with a metadata.csv that has the columns file_name and prompt.{hint}"
            )
        reference = self.suites[0] if self.suites else directory.location
        suite = load_suite(reference)
        data: dict[str, Any] = {"suite": reference}
        names = directory.list_official_models(suite)
        if not names and (sample_count := directory.count_samples(suite)) > 1:
            data["samples"] = sample_count
        names = [self.name] if self.name else names or [_derive_name(directory.location)]
        return data | {"models": [{"name": name, "images": directory.location} for name in names]}


def save_job_file(job: Job) -> None:
    """Write `job.yaml` in the run directory, or `job-N.yaml` if a user wrote that file."""
    body = dump_yaml(redact_secrets(dump_job(job))).encode()
    for number in itertools.count(1):
        location = f"{job.out}/job.yaml" if number == 1 else f"{job.out}/job-{number}.yaml"
        previous = read_file(location) if exists(location) else _add_header(b"")
        if previous == _add_header(previous.partition(b"\n")[2]):
            write_file(location, _add_header(body))
            logger.info("Job file: %s", location)
            return


def _add_header(body: bytes) -> bytes:
    """The checksum shows whether the file was edited after it was saved."""
    return f"# Saved by `tiif-ray run` (checksum {hash_bytes(body)[:8]}).\n".encode() + body


def _derive_name(location: str) -> str:
    """Return a plug-in's class name, or the last component of a path before any wildcard."""
    if is_plugin(location):
        return location.partition(":")[2]
    parts = PurePosixPath(resolve_path(location)).parts[1:]
    literal_parts = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    return literal_parts[-1][:100] if literal_parts else "model"
