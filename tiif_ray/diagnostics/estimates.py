"""Estimates of a planned job's disk usage and duration."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path

from tiif_ray.engine.plan import JobPlan, TaskPlan
from tiif_ray.scheduler.placement import uses_gpu
from tiif_ray.scheduler.pools import Pool
from tiif_ray.scheduler.resources import ResourceManager
from tiif_ray.utils.paths import is_uri

PNG_BYTES_PER_PIXEL = 1.7
"""For a detailed image at the compression level of `encode_image`."""
DEFAULT_SIDE = 1024


def count_finalists(plan: JobPlan) -> int:
    """The number of models that `confirm` evaluates: the best, and the baseline."""
    job, model_count = plan.job, len({task.info.name for task in plan.tasks})
    return min(job.confirm.top + bool(job.baseline), model_count) if job.confirm else 0


def count_confirmation_images(plan: JobPlan) -> int:
    """An upper bound: the finalists, and so their stored images, are unknown until the end."""
    return count_finalists(plan) * len(plan.confirmation_items or ())


def estimate_disk_bytes(plan: JobPlan) -> int:
    pixel_count = sum(_get_pixel_count(task) * task.remaining_image_count for task in plan.tasks)
    pixel_count += count_confirmation_images(plan) * max(
        map(_get_pixel_count, plan.tasks), default=0
    )
    return int(pixel_count * PNG_BYTES_PER_PIXEL) if plan.job.keep_images else 0


def _get_pixel_count(task: TaskPlan) -> int:
    settings = task.generator.model.settings if task.generator else {}
    sides = (settings.get(name) for name in ("width", "height"))
    return math.prod(side if isinstance(side, int) else DEFAULT_SIDE for side in sides)


def get_free_bytes(location: str) -> int | None:
    """Free space on the filesystem that would hold `location`. None for an object store."""
    if is_uri(location):
        return None
    path = Path(location).absolute()
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def estimate_duration(
    worker_seconds: Mapping[Pool, float], manager: ResourceManager
) -> tuple[float, float]:
    """Return the wall-clock seconds and the GPU seconds of each pool's total worker time.

    Stages run concurrently, but GPU stages compete for the same GPUs.
    """
    gpu_count = max(manager.get_gpu_count(), 1)
    gpu_seconds, durations = 0.0, [0.0]
    for pool, seconds in worker_seconds.items():
        if uses_gpu(pool, manager.policy):
            gpu_seconds += seconds * pool.resource_request.gpus
            concurrency = pool.max_workers or gpu_count
        else:
            concurrency = pool.max_workers or 1
        durations.append(seconds / concurrency)
    return max(gpu_seconds / gpu_count, *durations), gpu_seconds
