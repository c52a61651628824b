"""Export a job's progress as Ray metrics, which Prometheus scrapes as `ray_tiif_*`."""

from ray.util.metrics import Gauge

from tiif_ray.storage.job_record import JobStatus

_DESCRIPTIONS = {
    "items_done": "Items that the pool has finished.",
    "items_failed": "Items that failed in the pool.",
    "items_remaining": "The pool's backlog, including images that are not generated yet.",
    "items_per_second": "The pool's recent rate.",
    "workers": "The pool's ready workers.",
}


class JobMetrics:
    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._gauges = {
            name: Gauge(f"tiif_{name}", description, tag_keys=("job", "pool"))
            for name, description in _DESCRIPTIONS.items()
        }

    def export_status(self, status: JobStatus) -> None:
        for pool_name, stage in status.stages.items():
            values = {
                "items_done": stage.done_count,
                "items_failed": stage.failed_count,
                "items_remaining": stage.total_count - stage.done_count - stage.failed_count,
                "items_per_second": stage.items_per_second,
                "workers": stage.worker_count,
            }
            for name, value in values.items():
                self._gauges[name].set(value, {"job": self._job_id, "pool": pool_name})
