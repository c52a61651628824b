"""`tiif_ray.Judge`: a job's judge, loaded once and called on images in memory."""

import asyncio
import os
import sys
import threading
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Self

from tiif_ray.backends import ResourceAllocation, ResourceRequest
from tiif_ray.config.evaluators import AnyJudgeConfig
from tiif_ray.errors import FatalError, InputError, WorkerError
from tiif_ray.evaluators.judges.registry import create_judge_spec
from tiif_ray.executor.hardware import get_cpu_count, list_gpus
from tiif_ray.in_process.images import ImageSource, load_image, split_images
from tiif_ray.in_process.questions import QuestionIndex, QuestionList, register_suite
from tiif_ray.in_process.trainer_state import preserve_rng_state
from tiif_ray.metrics.rules import score_images
from tiif_ray.records import EncodedImage, EvaluationInput, EvaluationResult, JudgeResult
from tiif_ray.scheduler.placement import USABLE_FRACTION
from tiif_ray.scheduler.resources import UNKNOWN_SIZE_FRACTION
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.redaction import redact_secrets, register_secrets
from tiif_ray.utils.validation import validate_data

JudgeLike = AnyJudgeConfig | Mapping[str, Any] | str
SuiteReference = str | os.PathLike[str]

_MAX_INLINE_PIXELS = 256 * 256  # Hashing fewer is faster than handing them to another thread.


@dataclass(frozen=True, slots=True)
class QuestionResult:
    question: str
    expected: bool
    answer: bool
    """True for yes."""
    p_yes: float | None
    """P(yes) / (P(yes) + P(no)). None if the judge gives no probabilities."""

    @property
    def correct(self) -> bool:
        return self.answer == self.expected


@dataclass(frozen=True, slots=True)
class ImageScore:
    """The result for one image. After a failure, both scores are None."""

    score: float | None
    """From 0 to 1, by the suite's scoring rule: by default, the fraction of correct answers."""
    soft_score: float | None
    """The mean probability of the expected answers. None if the judge gives no probabilities."""
    questions: tuple[QuestionResult, ...] = ()
    failure: str | None = None


class Judge:
    """Scores images in this process. It starts no Ray, writes no file, and is thread-safe.

    `config` takes the keys of a job's `judge`. Questions are looked up by prompt text in `suite`.
    A SuiteOverlapWarning is issued if that suite shares prompts with `evaluation_suite`, or with a
    suite that `evaluate_model` uses in this process.
    """

    def __init__(
        self,
        config: JudgeLike | None = None,
        *,
        suite: SuiteReference | None = None,
        evaluation_suite: SuiteReference | None = None,
    ) -> None:
        self.config: AnyJudgeConfig = validate_data(AnyJudgeConfig, config or {}, "judge")  # type: ignore[arg-type]
        register_secrets(self.config.model_dump(mode="json"))
        reward_suite = None if suite is None else load_suite(os.fspath(suite))
        if evaluation_suite is not None:
            register_suite(load_suite(os.fspath(evaluation_suite)), "evaluation")
        if reward_suite:
            register_suite(reward_suite, "reward")
        self._question_index = QuestionIndex(reward_suite)
        self._spec = create_judge_spec(self.config)
        self._request = request = self._spec.get_resource_request()
        self._identity = self._spec.identity  # Of the code as it is now, when it is loaded.
        # Bounds the decoded images in memory, while keeping the backend's batches full.
        self._semaphore = asyncio.Semaphore(request.batch_size * request.max_in_flight)
        self._lock, self._owner_pid, self._is_closed = threading.Lock(), os.getpid(), False
        self._pending: set[Future[Any]] = set()
        # All callers share one event loop, on which the backend batches their requests.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="judge", daemon=True)
        self._thread.start()
        try:
            with preserve_rng_state():
                device_index = _get_current_cuda_device()
                self._submit_coroutine(
                    self._open_evaluator(_allocate_resources(request), device_index)
                ).result()
        except BaseException:
            self._stop_loop()
            raise

    def score(
        self,
        images: Any,
        prompts: str | Sequence[str],
        questions: Sequence[QuestionList | None] | QuestionList | None = None,
    ) -> list[ImageScore]:
        """Return one result for each image, in order.

        Images are PIL images, paths, arrays or NCHW tensors, as uint8 or floats in 0 to 1.
        `prompts` has one string per image, or is one for all. `questions` has one list per image;
        without it, they come from the suite, or else the VQAScore question is used.
        """
        future = self._submit_images(images, prompts, questions)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the remaining images are not judged.

    async def score_async(
        self,
        images: Any,
        prompts: str | Sequence[str],
        questions: Sequence[QuestionList | None] | QuestionList | None = None,
    ) -> list[ImageScore]:
        """Like `score`, without blocking the caller's event loop."""
        future = await asyncio.to_thread(self._submit_images, images, prompts, questions)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Wait for calls in progress, then unload the judge. Closing twice has no effect."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if was_closed or os.getpid() != self._owner_pid:
            return
        try:
            asyncio.run_coroutine_threadsafe(self._close_evaluator(), self._loop).result()
        finally:
            self._stop_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Judge: {self._spec.label}{', closed' if self._is_closed else ''}>"

    def _submit_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._is_closed or os.getpid() != self._owner_pid:
                coroutine.close()
                state = "is closed" if self._is_closed else "belongs to the parent of this process"
                raise InputError(f"this Judge {state}. Create another.")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _submit_images(self, images: Any, prompts: Any, questions: Any) -> Future[list[ImageScore]]:
        sources = split_images(images)
        items = self._question_index.resolve_items(len(sources), prompts, questions)
        return self._submit_coroutine(self._score_batch(sources, items))

    async def _open_evaluator(
        self, allocation: ResourceAllocation, device_index: int | None
    ) -> None:
        if device_index is not None:  # The current device is per thread, and each rank has its own.
            sys.modules["torch"].cuda.set_device(device_index)
        self._evaluator = self._spec.open(allocation)

    async def _close_evaluator(self) -> None:
        await asyncio.gather(*map(asyncio.wrap_future, list(self._pending)), return_exceptions=True)
        self._evaluator.close()
        del self._evaluator
        await self._loop.shutdown_default_executor()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _score_batch(
        self, sources: list[ImageSource], items: list[Items]
    ) -> list[ImageScore]:
        try:
            async with asyncio.TaskGroup() as group:
                pairs = zip(sources, items, strict=True)
                tasks = [group.create_task(self._score_image(*pair)) for pair in pairs]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _score_image(self, source: ImageSource, items: Items) -> ImageScore:
        pixel_count = getattr(source, "width", 0) * getattr(source, "height", 0)
        try:
            async with self._semaphore:
                if 0 < pixel_count <= _MAX_INLINE_PIXELS:
                    image = load_image(source)
                else:
                    image = await asyncio.to_thread(load_image, source)
                result = await self._evaluator.evaluate(image, items.get_evaluation_input(0))
        except (InputError, FatalError, WorkerError):
            raise  # No other image could succeed either.
        except Exception as error:
            return ImageScore(None, None, failure=redact_secrets(str(error) or repr(error)))
        assert isinstance(result, JudgeResult)
        questions = items.suite.prompts[0].questions
        [(score, soft_score)] = score_images(items.suite.rule, [questions], [result])
        rows = zip(questions, result.answers, result.p_yes or [None] * len(questions), strict=True)
        answers = tuple(QuestionResult(q.text, q.expected, answer, p) for q, answer, p in rows)
        return ImageScore(score, soft_score, answers)


@dataclass(frozen=True)
class SharedJudgeSpec:
    """Lets an engine use an open Judge, as both its EvaluatorSpec and its Evaluator."""

    judge: Judge
    artifacts: Mapping[str, Artifact]

    @classmethod
    def from_judge(cls, judge: Judge, *, is_cached: bool) -> Self:
        """Unless the verdicts will be cached, the judge's weights need no hashing."""
        return cls(judge, judge._spec.artifacts if is_cached else {})

    @property
    def label(self) -> str:
        return self.judge._spec.label

    @property
    def identity(self) -> Mapping[str, Any]:
        return self.judge._identity

    def validate(self) -> None:
        """It has been loaded, so it is valid."""

    def get_resource_request(self) -> ResourceRequest:
        """It already has its memory, so placement must reserve none."""
        request = self.judge._request
        return request if request.device == "remote" else replace(request, device="cpu")

    def open(self, allocation: ResourceAllocation, /) -> Self:
        return self

    async def evaluate(self, image: EncodedImage, inputs: EvaluationInput, /) -> EvaluationResult:
        judge = self.judge
        return await asyncio.wrap_future(
            judge._submit_coroutine(judge._evaluator.evaluate(image, inputs))
        )

    def close(self) -> None:
        """The Judge stays open: it belongs to the caller."""


def _get_current_cuda_device() -> int | None:
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None


def _allocate_resources(request: ResourceRequest) -> ResourceAllocation:
    """Keep the caller's thread count, and use only part of a GPU, which a trainer may share."""
    torch = sys.modules.get("torch")
    threads = torch.get_num_threads() if torch else get_cpu_count()
    sizes_gb = list(list_gpus().values()) if request.device in ("gpu", "any") else []
    if not sizes_gb and request.device != "gpu":
        return ResourceAllocation(threads=threads)
    if len(sizes_gb) < request.gpus:
        raise InputError(
            f"judge: it needs {request.gpus} GPU(s), and {len(sizes_gb)} are visible. Choose a "
            "backend that needs none, such as transformers or openai."
        )
    total_gb = min(sizes_gb)
    fraction = min(request.preferred_gb / total_gb, USABLE_FRACTION) or UNKNOWN_SIZE_FRACTION
    return ResourceAllocation(
        threads=threads, gpus=request.gpus, memory_gb=fraction * total_gb, memory_fraction=fraction
    )
