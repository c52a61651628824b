"""A run directory: its format version, images, suites and job records."""

import errno
import json
import logging
import re
from typing import Any

import pyarrow as pa

from tiif_ray.errors import CorruptImageError, FatalError, InputError
from tiif_ray.records import EncodedImage
from tiif_ray.storage.filesystem import Storage, open_storage
from tiif_ray.storage.job_record import JobRecord, JobStatus
from tiif_ray.storage.segments import SegmentStore
from tiif_ray.suites.jsonl import dump_suite, parse_suite
from tiif_ray.suites.suite import Suite
from tiif_ray.utils.hashing import hash_bytes
from tiif_ray.utils.paths import resolve_path, validate_path_encoding

log = logging.getLogger(__name__)

FORMAT = 1
MARKER_NAME = "tiif-ray.json"
CLEANUP_DIRECTORY = "cleanup"
"""Holds the JobStatus of the latest `remove` or `prune`, and of interrupted ones."""
_IMAGE_ID = re.compile(r"[0-9a-f]+\.[a-z]+")


def is_run_directory(location: str) -> bool:
    try:
        return MARKER_NAME in open_storage(location).list_names("")
    except OSError as error:
        raise InputError(f"{location}: cannot be read: {error}") from error


def get_status_path(job_id: str) -> str:
    return f"status/{job_id}.json"


def get_image_path(image_id: str) -> str:
    if not _IMAGE_ID.fullmatch(image_id):
        raise CorruptImageError(f"{image_id!r} is not a valid image id")
    return f"images/{image_id[:2]}/{image_id}"


class RunDirectory:
    def __init__(self, location: str, *, read_only: bool = False) -> None:
        self.location = resolve_path(location).rstrip("/")
        self.storage = Storage(self.location, read_only)
        self.segments = SegmentStore(self.storage)
        self._cleanups_at_open: dict[str, JobStatus] = {}

    @classmethod
    def open(
        cls, location: str, *, may_be_new: bool = False, read_only: bool = False
    ) -> "RunDirectory":
        run_directory = cls(location, read_only=read_only)
        if is_run_directory(location):
            marker = run_directory.read_json(MARKER_NAME)
            version = marker.get("format") if isinstance(marker, dict) else None
            if not isinstance(version, int):
                raise InputError(
                    f"{location}/{MARKER_NAME} is damaged. Restore it, or delete it and run the "
                    "job again."
                )
            if version > FORMAT:
                raise InputError(
                    f"{location} has format {version}, and this release reads up to format "
                    f"{FORMAT}. Upgrade tiif-ray."
                )
            if may_be_new:
                run_directory._cleanups_at_open = run_directory.read_cleanup_statuses()
        elif not may_be_new:
            raise InputError(
                f"{location} is not a run directory: it has no {MARKER_NAME}. Pass a job's `out`."
            )
        return run_directory

    def create(self) -> None:
        self._reject_concurrent_cleanup()
        try:
            self.write_json(MARKER_NAME, {"format": FORMAT})
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            error_type = FatalError if is_full else InputError
            raise error_type(f"out: cannot write to {self.location}: {error}") from error

    def write_json(self, name: str, value: Any) -> None:
        self.storage.write(name, json.dumps(value, indent=1, default=dict).encode() + b"\n")

    def read_json(self, name: str) -> Any:
        """Return None if the file is missing or is not valid JSON."""
        try:
            return json.loads(self.storage.read(name))
        except FileNotFoundError:
            return None
        except ValueError:
            log.warning("%s/%s is damaged and is ignored.", self.location, name)
            return None

    def write_job(self, job: JobRecord) -> None:
        self.write_json(f"jobs/{job.id}.json", job.to_json())
        # A cleanup writes its status and then lists the jobs, so one of the two sees the other.
        self._reject_concurrent_cleanup()

    def list_jobs(self) -> list[JobRecord]:
        """The record of each job, latest first."""
        documents = (self.read_json(f"jobs/{name}") for name in self.storage.list_names("jobs"))
        return [JobRecord.from_json(document) for document in documents if document][::-1]

    def read_job_status(self, job: JobRecord) -> JobStatus:
        """A job that has not reported yet counts as running since its start."""
        if document := self.read_json(get_status_path(job.id)):
            return JobStatus.from_json(document)
        return JobStatus(state="running", update_time=job.start_time_ns / 1e9)

    def read_cleanup_statuses(self) -> dict[str, JobStatus]:
        """By path."""
        paths = [
            f"{CLEANUP_DIRECTORY}/{name}" for name in self.storage.list_names(CLEANUP_DIRECTORY)
        ]
        return {
            path: JobStatus.from_json(document)
            for path in paths
            if path.endswith(".json") and (document := self.read_json(path))
        }

    def put_suite(self, suite: Suite) -> str:
        data = dump_suite(suite)
        digest = hash_bytes(data)
        self.storage.write(f"suites/{digest}.jsonl", data)
        return digest

    def read_suite(self, digest: str) -> Suite:
        path = f"suites/{digest}.jsonl"
        data = self._read_verified(path, digest)
        if data is None:
            raise InputError(f"{self.location}/{path} is missing or damaged. Run the job again.")
        return parse_suite(data, path)

    def put_image(self, image: EncodedImage) -> None:
        self.storage.write(get_image_path(image.id), image.data)

    def read_image(self, image_id: str) -> EncodedImage:
        data = self._read_verified(get_image_path(image_id), image_id.split(".")[0])
        if data is None:
            raise CorruptImageError(f"{get_image_path(image_id)} is missing or damaged")
        return EncodedImage(image_id, data)

    def get_image_locations(self, image_ids: pa.Array) -> pa.Array:
        """Return each `get_image_path` below `location`, with null for a null or invalid id."""
        import pyarrow.compute as pc  # At module level, it would delay every worker by 50 ms.

        validate_path_encoding(self.location)
        is_valid = pc.match_substring_regex(image_ids, f"^{_IMAGE_ID.pattern}$")
        prefixes = pc.if_else(is_valid, pc.utf8_slice_codeunits(image_ids, 0, 2), None)
        return pc.binary_join_element_wise(f"{self.location}/images", prefixes, image_ids, "/")

    def _read_verified(self, path: str, digest: str) -> bytes | None:
        try:
            data = self.storage.read(path)
        except FileNotFoundError:
            return None
        return data if hash_bytes(data) == digest else None

    def _reject_concurrent_cleanup(self) -> None:
        """A cleanup since `open` may have deleted records on which the job's plan depends."""
        for path, status in self.read_cleanup_statuses().items():
            if status.is_live or status != self._cleanups_at_open.get(path):
                raise FatalError(
                    f"`tiif-ray remove` or `prune` is changing {self.location} (host="
                    f"{status.host}, pid={status.pid}). Run the job again when it has finished."
                )
