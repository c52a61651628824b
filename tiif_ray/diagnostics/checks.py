"""`doctor`'s checks of a job's inputs. Each returns a summary, or raises an error with the fix."""

import posixpath
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from rich.filesize import decimal

from tiif_ray.backends import EvaluatorSpec, ResourceAllocation
from tiif_ray.diagnostics.estimates import estimate_disk_bytes, get_free_bytes
from tiif_ray.diagnostics.measurements import measure_evaluator
from tiif_ray.engine.plan import JobPlan, PoolPlan
from tiif_ray.errors import InputError, ModelError
from tiif_ray.generators.base import GeneratorSpec
from tiif_ray.generators.registry import validate_generator
from tiif_ray.records import EvaluationInput, JudgeResult
from tiif_ray.storage.controls import render_control_image
from tiif_ray.suites.validation import check_suite, format_issue_summary
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.hub import is_hub_reachable, list_hub_files, translate_hub_errors
from tiif_ray.utils.images import encode_image
from tiif_ray.utils.redaction import redact_secrets

MAX_LISTED_ERRORS = 5


@dataclass(frozen=True)
class Check:
    """One result. The field names are the keys of `doctor --json`."""

    name: str
    passed: bool
    detail: str


def run_check(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, True, redact_secrets(check()))
    except Exception as error:  # Any error is a result, and must not prevent the other checks.
        return Check(name, False, redact_secrets(str(error) or repr(error)))


def check_disk(plan: JobPlan) -> str:
    required_bytes, free_bytes = estimate_disk_bytes(plan), get_free_bytes(plan.job.out)
    summary = f"about {decimal(required_bytes)} to write"
    if free_bytes is None:
        return summary
    if required_bytes > free_bytes:
        raise InputError(
            f"out: {summary}, and {plan.job.out} has {decimal(free_bytes)} free. Free some space, "
            "or set `keep_images: false`."
        )
    return f"{summary}, {decimal(free_bytes)} free"


def list_hub_weights(plan: JobPlan) -> dict[Artifact, dict[str, int]]:
    """The sizes of the safetensors files in each hub repository that the job reads."""
    weights = {}
    for artifact in (artifact for artifact in plan.artifacts if artifact.commit):
        sizes = list_hub_files(artifact.location, str(artifact.commit))
        weights[artifact] = {
            name: size
            for name, size in sizes.items()
            if name.endswith(".safetensors")
            and PurePosixPath(name).is_relative_to(artifact.path or ".")
            # Single-file copies beside a diffusers pipeline are never downloaded.
            and (artifact.path or "/" in name or "model_index.json" not in sizes)
        }
    return weights


def check_hub_cache(weights: Mapping[Artifact, Mapping[str, int]]) -> str:
    """Compare a lower bound on this node's remaining downloads with its cache's free space."""
    from huggingface_hub import constants, try_to_load_from_cache

    required_bytes = 0
    for artifact, sizes in weights.items():
        missing_bytes: Counter[tuple[str, str]] = Counter()
        for name, size in sizes.items():
            path = try_to_load_from_cache(artifact.location, name, revision=artifact.commit)
            variant = "".join(suffix.split("-")[0] for suffix in PurePosixPath(name).suffixes)
            missing_bytes[posixpath.dirname(name), variant] += 0 if isinstance(path, str) else size
        # A component may be stored in several precisions, of which one is loaded.
        smallest = {directory: size for (directory, _), size in missing_bytes.most_common()}
        required_bytes += sum(smallest.values())
    if not required_bytes:
        return "no weights to download"
    free_bytes = get_free_bytes(constants.HF_HUB_CACHE) or 0
    summary = f"at least {decimal(required_bytes)} to download, {decimal(free_bytes)} free"
    if required_bytes > free_bytes:
        raise InputError(
            f"node {socket.gethostname()}: {summary} in {constants.HF_HUB_CACHE}. Free some space, "
            "or set HF_HOME to a larger disk."
        )
    return summary


def check_suites(plan: JobPlan) -> str:
    """Planning has already rejected the issues that are errors. This reports the rest."""
    results = (check_suite(entry.suite) for entry in plan.job.suite)
    return "; ".join(
        f"{suite.name}: {len(suite.prompts):,} prompts, {format_issue_summary(issues)}"
        for suite, issues in results
    )


def check_models(plan: JobPlan) -> str:
    """Validate every model that has images to generate, from its files' headers."""
    tasks = {task.info.name: task for task in plan.tasks if task.remaining_image_count}
    errors = {task.info.name: task.info.failure for task in plan.tasks if task.info.failure}
    repository_count = _check_hub_access(plan)
    for name, task in tasks.items():
        try:
            if task.generator and name not in errors:
                _validate_model(task.generator)
        except (InputError, ModelError) as error:
            errors[name] = str(error).removeprefix(f"{name}: ")
    if errors:
        listed = [f"{name}: {error}" for name, error in errors.items()][:MAX_LISTED_ERRORS]
        raise ModelError(f"{len(errors):,} model(s) would fail. {' '.join(listed)}")
    return f"{len(tasks):,} to evaluate, {repository_count} hub repositories"


def _validate_model(spec: GeneratorSpec) -> None:
    validate_generator(spec)
    if spec.model.entry.backend_type in ("diffusers", "janus"):
        from tiif_ray.generators.diffusers.preflight import validate_checkpoint  # Imports torch.

        validate_checkpoint(spec)


def validate_backends(
    generators: Iterable[GeneratorSpec], evaluators: Iterable[EvaluatorSpec]
) -> None:
    for generator in generators:
        validate_generator(generator)
    for evaluator in evaluators:
        evaluator.get_resource_request()  # It checks that the backend's package is installed.
        evaluator.validate()


def _check_hub_access(plan: JobPlan) -> int:
    """A gated repository lists its files to anyone, so access is checked on one of them."""
    from huggingface_hub import HfApi

    repositories = {a.location: a.commit for a in plan.artifacts if a.commit}
    for repository, commit in repositories.items():
        if not is_hub_reachable(repository, commit):
            continue  # The job then loads it from the cache.
        name = max((sizes := list_hub_files(repository, commit)), key=sizes.__getitem__)
        with translate_hub_errors(repository):
            HfApi().file_exists(repository, name, revision=commit)
    return len(repositories)


def check_evaluator(pool_plan: PoolPlan) -> str:
    """Validate a local evaluator's files and options, or send a server one billable question."""
    spec = pool_plan.evaluator
    assert spec is not None
    if pool_plan.pool.resource_request.device != "remote":
        spec.validate()
        return f"{spec.label}: its files and options are valid"
    inputs = EvaluationInput(("Is there a circle in the image?",), "a red circle", 0)
    sample = encode_image(render_control_image("drawing")), inputs
    [result], _ = measure_evaluator(spec, [], [sample], ResourceAllocation())
    assert isinstance(result, JudgeResult)
    return f"{spec.label} is served as {result.served_model_id}, and answers by {result.method}"
