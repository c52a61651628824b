"""Adapt a blocking function of a decoded image to the asynchronous evaluator interface."""

from collections.abc import Callable

from PIL.Image import Image

from tiif_ray.llm.base import get_pixels
from tiif_ray.records import EncodedImage, EvaluationInput, EvaluationResult
from tiif_ray.utils.concurrency import SerialExecutor


class SyncEvaluatorAdapter:
    def __init__(
        self,
        evaluate_fn: Callable[[Image, EvaluationInput], EvaluationResult],
        close_fn: Callable[[], object] | None = None,
    ) -> None:
        self._evaluate_fn, self._close_fn = evaluate_fn, close_fn
        self._executor = SerialExecutor()

    async def evaluate(self, image: EncodedImage, item: EvaluationInput, /) -> EvaluationResult:
        return await self._executor.run(lambda: self._evaluate_fn(get_pixels(image), item))

    def close(self) -> None:
        self._executor.close()
        if self._close_fn:
            self._close_fn()
