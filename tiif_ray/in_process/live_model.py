"""`tiif_ray.evaluate_model`: run a job's evaluation on a model that is in memory."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from tiif_ray.api import run_engine
from tiif_ray.config.job import Job
from tiif_ray.config.loader import load_job
from tiif_ray.engine.engine import EvalEngine
from tiif_ray.engine.task import LiveModel
from tiif_ray.errors import FatalError, InputError, ModelError
from tiif_ray.generators.runner import apply_prompt_settings, convert_output
from tiif_ray.in_process.distributed import GenerateFunction, open_rank_group
from tiif_ray.in_process.images import split_images
from tiif_ray.in_process.judge import Judge, JudgeLike, SharedJudgeSpec, SuiteReference
from tiif_ray.in_process.questions import register_suite
from tiif_ray.in_process.trainer_state import preserve_rng_state, use_eval_mode
from tiif_ray.metrics.suite_results import ModelInfo, get_null_locations
from tiif_ray.records import Picture
from tiif_ray.results import Results
from tiif_ray.storage.reader import read_suite_results
from tiif_ray.utils.suggestions import format_suggestion

_JOB_KEYS = ("samples", "seed", "subset", "ocr", "scorers", "keep_images", "baseline", "track")
_ORIGIN = "evaluate_model"


def evaluate_model(
    generator: Any,
    *,
    suite: SuiteReference | Sequence[SuiteReference],
    judge: Judge | JudgeLike | None = None,
    name: str = "model",
    step: int | None = None,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    batch_size: int = 4,
    **job_options: Any,
) -> Results:
    """Evaluate a diffusers pipeline or a `generate(prompts, seeds, settings)` callable.

    The scores equal those of a job on the same weights. `judge` is an open Judge, or a config that
    is loaded for this call. With `out`, steps accumulate in that run directory. `job_options` are
    the job keys samples, seed, subset, ocr, scorers, keep_images, baseline and track.

    Under `torch.distributed`, every rank must call it: all generate, `batch_size` images each per
    call, and all get the same result. Only rank 0 uses `judge` and writes to `out`.
    """
    for key in sorted(job_options.keys() - set(_JOB_KEYS)):
        raise InputError(f"{_ORIGIN}: unknown option {key!r}. {format_suggestion(key, _JOB_KEYS)}")
    if not callable(generator):
        raise InputError(
            f"{_ORIGIN}: generator must be a diffusers pipeline or a callable, not "
            f"{type(generator).__name__}."
        )
    if step is not None and not isinstance(step, Integral):
        raise InputError(f"{_ORIGIN}: step must be an integer, not {step!r}.")
    step, settings = None if step is None else int(step), dict(settings or {})
    if job_options.get("baseline") == (name if step is None else f"{name}/step-{step}"):
        del job_options["baseline"]  # This call creates it, so it is not in `out` yet.
    suites = [suite] if isinstance(suite, str | os.PathLike) else suite
    # The entry is never loaded. It identifies the steps that are ranked together.
    entry = {"name": name, "backend": "live:Model", "settings": settings, "batch_size": batch_size}
    job_data = {"suite": [os.fspath(path) for path in suites], "models": [entry], **job_options}
    generate = partial(_generate_images, generator, settings)
    with preserve_rng_state(), open_rank_group(generate) as ranks:
        model = LiveModel(name, step, generate, batch_size, settings)
        if ranks is None:
            return _evaluate_live_model(model, job_data, judge, out)

        def evaluate_on_all_ranks(generate: GenerateFunction) -> Results:
            shared_model = replace(model, generate=generate, batch_size=batch_size * ranks.size)
            return _load_into_memory(_evaluate_live_model(shared_model, job_data, judge, out))

        return ranks.run(evaluate_on_all_ranks)


def _evaluate_live_model(
    model: LiveModel,
    job_data: dict[str, Any],
    judge: Judge | JudgeLike | None,
    out: str | os.PathLike[str] | None,
) -> Results:
    with contextlib.ExitStack() as stack:
        is_temporary = out is None
        if is_temporary:
            if job_data.get("track"):
                raise InputError(f"{_ORIGIN}: track needs a run directory. Pass `out`.")
            out = stack.enter_context(tempfile.TemporaryDirectory(prefix="tiif-ray-"))
            job_data = job_data | {"keep_images": False}
        job = _create_job(job_data, judge, out)
        if not isinstance(judge, Judge):
            judge = stack.enter_context(Judge(job.judge))
        recorder = _ErrorRecorder(model.generate)
        engine = EvalEngine(
            job,
            _ORIGIN,
            live_model=replace(model, generate=recorder),
            judge_spec=SharedJudgeSpec.from_judge(judge, is_cached=not is_temporary),
        )
        for task in engine.get_plan().tasks:
            register_suite(task.items.suite, "evaluation")
        if is_temporary:
            summary, results = engine.run(), None
        else:
            result = run_engine(engine)
            summary, results = result.summary, result.results
        if summary.is_interrupted:
            raise KeyboardInterrupt
        if recorder.first_error and not recorder.has_succeeded:
            raise recorder.first_error
        if summary.stop_cause:
            raise FatalError(summary.stop_cause)
        return results or _load_into_memory(
            Results(read_suite_results(job.out, job=engine.id), work=summary.work_counts),
            has_images=False,
        )


def _create_job(job_data: dict[str, Any], judge: Judge | JudgeLike | None, out: Any) -> Job:
    config: Any = judge.config if isinstance(judge, Judge) else judge or {}
    data = job_data | {"judge": config, "resources": {"executor": "inline"}}
    return load_job(data, out=out)[0]


class _ErrorRecorder:
    """A generator that never succeeds is a bug in the caller's code, and gets its own traceback."""

    def __init__(self, generate: GenerateFunction) -> None:
        self.first_error: Exception | None = None
        self.has_succeeded = False
        self._generate = generate

    def __call__(
        self, prompts: Sequence[str], seeds: Sequence[int]
    ) -> Sequence[Picture | Exception]:
        try:
            pictures = self._generate(prompts, seeds)
        except Exception as error:
            self.first_error = None if self.has_succeeded else self.first_error or error
            raise
        self.has_succeeded = True
        return pictures


def _generate_images(
    generator: Any, settings: Mapping[str, Any], prompts: Sequence[str], seeds: Sequence[int]
) -> list[Picture | Exception]:
    texts, settings = apply_prompt_settings(prompts, settings)
    generate: Callable[..., Any] = generator
    modules = [generator, getattr(generator, "__self__", None)]
    if hasattr(generator, "components") and hasattr(generator, "_execution_device"):
        from tiif_ray.generators.diffusers.sampler import generate_with_pipeline

        generate = partial(generate_with_pipeline, _copy_pipeline(generator))
        modules = list(generator.components.values())
    with use_eval_mode(modules):
        outputs = generate(texts, list(seeds), settings)
    if len(outputs) != len(texts):
        raise ModelError(f"generate returned {len(outputs)} images for {len(texts)} prompts.")
    return [convert_output(_convert_array(output)) for output in outputs]


def _convert_array(output: Any) -> Any:
    """Beyond a plug-in's uint8 HWC arrays, accept the arrays and tensors that `Judge` accepts."""
    is_native = (
        isinstance(output, np.ndarray) and output.dtype == np.uint8 and output.shape[-1] == 3
    )
    return split_images([output])[0] if hasattr(output, "ndim") and not is_native else output


def _copy_pipeline(pipeline: Any) -> Any:
    """A pipeline that shares its modules with `pipeline`, and none of its mutable state."""
    pipeline = copy.copy(pipeline)
    attributes = vars(pipeline)
    if "scheduler" in attributes:
        attributes["scheduler"] = copy.deepcopy(pipeline.scheduler)
    if "safety_checker" in attributes:  # A job loads none by default.
        attributes["safety_checker"] = None
    if hooks := attributes.get("_all_hooks"):  # diffusers would replace them after each call.
        attributes["maybe_free_model_hooks"] = lambda: [hook.offload() for hook in hooks]
    return pipeline


def _load_into_memory(results: Results, *, has_images: bool = True) -> Results:
    """Results that no longer read their run directory's records, and that can be pickled."""
    suites = []
    for suite in results.suites:
        tables = {model.name: suite.read_item_results(model) for model in suite.models}
        suite = replace(suite, read_item_results=partial(_get_table, tables), read_totals=None)
        suites.append(
            suite
            if has_images
            else replace(suite, read_image=None, get_image_locations=get_null_locations)
        )
    return Results(suites, work=results.work)


def _get_table(tables: Mapping[str, pa.Table], model: ModelInfo) -> pa.Table:
    return tables[model.name]
