"""Copy the demo to a directory, as a job that its user can edit and rerun."""

from pathlib import Path

from tiif_ray.errors import InputError
from tiif_ray.utils.filesystem import write_file

_DEMO_DIRECTORY = Path(__file__).parent


def unpack_demo(output_directory: Path) -> Path:
    """Copy the job, its suite and its checkpoints, except existing files. Return the job file."""
    patterns = ("job.yaml", "shapes.jsonl", "checkpoints/**/*.*")
    try:
        for source in (path for pattern in patterns for path in _DEMO_DIRECTORY.glob(pattern)):
            target = output_directory / source.relative_to(_DEMO_DIRECTORY)
            if not target.exists():
                write_file(target, source.read_bytes())
    except OSError as error:
        raise InputError(
            f"--out {output_directory}: {error.strerror}. Choose another directory."
        ) from error
    return output_directory / "job.yaml"
