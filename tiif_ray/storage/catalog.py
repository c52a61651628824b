"""The catalog: which model key each name has had, and which models each job named."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.storage.job_record import JobRecord
from tiif_ray.storage.schemas import Row
from tiif_ray.storage.segments import Records
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.redaction import redact_secrets


@dataclass(frozen=True)
class CatalogEntry:
    """One model on one dataset."""

    dataset_key: str
    info: ModelInfo
    key: str | None
    """Its record group. None until a worker has hashed its weights."""
    judge_keys: tuple[str, ...] = ()
    """The keys of the judges that it was sent to."""
    request_keys: pa.Array | None = None
    """Its request keys, if they differ from the dataset's: rewritten prompts, imported files."""

    @cached_property
    def requests_digest(self) -> str | None:
        return None if self.request_keys is None else compute_digest(self.request_keys.to_pylist())

    def replace_info(self, **changes: Any) -> "CatalogEntry":
        return replace(self, info=replace(self.info, **changes))

    def to_row(self) -> Row:
        values = {
            "view": self.dataset_key,
            "name": self.info.name,
            "key": self.key,
            "info": json.dumps(self.info.to_json()),
            "judges": list(self.judge_keys),
            "requests": None if self.request_keys is None else self.request_keys.to_pylist(),
        }
        return Row("models", values)


@dataclass(frozen=True, eq=False)
class CatalogRow:
    entry: CatalogEntry
    index: int
    """Its index in the `models` table, which is sorted by time."""
    time_ns: int
    job: JobRecord | None
    """The job that wrote it. None if that job was killed before it wrote its record."""
    definition: Mapping[str, Any] = field(default_factory=dict)
    """The job's entry that produced it, from `get_entry_definitions`."""


def get_entry_definitions(job_config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each entry of a serialised job by name, with the suites' overriding settings."""
    suite_settings = [suite["settings"] for suite in job_config["suite"] if suite.get("settings")]
    entries = [{**entry, "suite_settings": suite_settings} for entry in job_config["models"]]
    return {entry["name"]: entry for entry in redact_secrets(entries)}


def redact_model_info(info: ModelInfo) -> ModelInfo:
    fields = {"details": info.details, "axes": info.axes, "failure": info.failure}
    return replace(info, **redact_secrets(fields))


class Catalog:
    """A snapshot of the catalog's tables and the job records."""

    def __init__(self, records: Records, jobs: Sequence[JobRecord]) -> None:
        self.records = records
        self.jobs = sorted(jobs, key=lambda job: job.id)
        """Oldest first."""
        self._definitions = {job.writer: get_entry_definitions(job.config) for job in jobs}
        self._rows: dict[str, list[CatalogRow]] = {}
        self._member_writers = set(records["members"]["writer"].unique().to_pylist())

    def list_dataset_keys(self) -> list[str]:
        return self.records["models"]["view"].unique().to_pylist()

    def get_definitions(self, job: JobRecord) -> dict[str, dict[str, Any]]:
        return self._definitions[job.writer]

    def get_rows(self, dataset_key: str) -> list[CatalogRow]:
        """Oldest first."""
        if dataset_key not in self._rows:
            table = self.records["models"]
            indices = pc.indices_nonzero(pc.equal(table["view"], dataset_key).combine_chunks())
            table = table.take(indices)
            jobs = {job.writer: job for job in self.jobs}
            rows = self._rows[dataset_key] = []
            for index, values, requests in zip(
                indices.to_pylist(),
                table.drop_columns("requests").to_pylist(),
                table["requests"],
                strict=True,
            ):
                info = ModelInfo.from_json(json.loads(values["info"]))
                if values["writer"] not in self._member_writers:  # Release 0.1 stored secrets.
                    info = redact_model_info(info)
                judges = tuple(values["judges"])
                entry = CatalogEntry(dataset_key, info, values["key"], judges, requests.values)
                definition = self._definitions.get(values["writer"], {}).get(info.entry, {})
                job = jobs.get(values["writer"])
                rows.append(CatalogRow(entry, index, values["time"], job, definition))
        return self._rows[dataset_key]

    def get_members(self, job: JobRecord, dataset_key: str) -> dict[str, str | None] | None:
        """The key of each model that `job` named. None if its release did not record them."""
        if job.writer not in self._member_writers:
            return None
        table = self.records["members"]
        mask = pc.and_(pc.equal(table["writer"], job.writer), pc.equal(table["view"], dataset_key))
        table = table.filter(mask)
        return dict(zip(table["name"].to_pylist(), table["key"].to_pylist(), strict=True))


def group_rows_by_name(rows: Sequence[CatalogRow]) -> dict[str, list[CatalogRow]]:
    """Each name's rows, newest first."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.index):
        groups[row.entry.info.name].append(row)
    return {name: group[::-1] for name, group in groups.items()}


def read_digest_cache(records: Records) -> dict[str, str]:
    """The content digest of every artifact that was hashed, by its metadata fingerprint."""
    table = records["weights"]
    return dict(zip(table["stamp"].to_pylist(), table["content"].to_pylist(), strict=True))
