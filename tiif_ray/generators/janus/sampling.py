"""Seeded, batched sampling of Janus image tokens.

transformers samples a whole batch from the global generator, so an image would depend on its
batch. Here each image has a CPU generator of its own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tiif_ray.generators.janus.decoder import StaticDecoder

_NOISE_CHUNK_STEPS = 32


class TokenSampler:
    """The state of one batch, in tensors that are updated in place."""

    def __init__(self, model: Any, input_ids: Any, mask: Any, settings: Mapping[str, Any]) -> None:
        """The rows are the prompts, then their unconditional copies. Defaults are DeepSeek's."""
        image_count, device = len(input_ids) // 2, input_ids.device
        self._model = model
        self._guidance_scale = settings.get("guidance_scale", 5)
        self._temperature = max(settings.get("temperature", 1), 1e-6)
        self._warpers = [TopKLogitsWarper(settings["top_k"])] if settings.get("top_k") else []
        if settings.get("top_p", 1) < 1:
            self._warpers.append(TopPLogitsWarper(settings["top_p"]))
        token_count = model.config.vision_config.num_image_tokens
        self._decoder = StaticDecoder(model.model.language_model, mask, token_count)
        self._hidden = self._decoder.prefill(model.get_input_embeddings()(input_ids))
        self.noise = torch.empty(image_count, model.config.vq_config.num_embeddings, device=device)
        self.tokens = torch.empty(image_count, dtype=torch.long, device=device)
        self.is_finite = torch.ones(image_count, dtype=torch.bool, device=device)

    def step(self) -> None:
        """Sample `tokens` with the uniform values in `noise`, and feed them to the model."""
        logits = self._model.model.generation_head(self._hidden).float()
        conditional, unconditional = logits.chunk(2)
        scores = unconditional + self._guidance_scale * (conditional - unconditional)
        scores /= self._temperature
        self.is_finite &= scores.isfinite().all(1)
        for warper in self._warpers:
            scores = warper(None, scores)
        # The argmax of the scores plus Gumbel noise is a sample from their softmax.
        self.tokens.copy_((scores - (-self.noise.log()).log()).argmax(1))
        inputs = self._model.prepare_embeddings_for_image_generation(self.tokens.repeat(2)[:, None])
        self._hidden.copy_(self._decoder.decode(inputs))


def sample_image_tokens(
    model: Any, input_ids: Any, mask: Any, seeds: Sequence[int], settings: Mapping[str, Any]
) -> tuple[torch.Tensor, list[bool]]:
    """Each image's tokens, and whether all of its logits were finite."""
    sampler = TokenSampler(model, input_ids, mask, settings)
    step_count = model.config.vision_config.num_image_tokens
    run_step, tokens = sampler.step, []
    for index, noise in enumerate(_iterate_noise(seeds, step_count, sampler.noise)):
        if index == 1 and input_ids.is_cuda:  # The eager first step has loaded every kernel.
            run_step = _capture_cuda_graph(sampler.step)
        sampler.noise.copy_(noise)
        run_step()
        tokens.append(sampler.tokens.clone())
    return torch.stack(tokens, 1), sampler.is_finite.tolist()


def _capture_cuda_graph(function: Callable[[], None]) -> Callable[[], None]:
    """A capture costs about one eager step, so each batch has its own and none is ever stale."""
    graph = torch.cuda.CUDAGraph()
    # The prefetch thread may be pinning the next checkpoint's memory during the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        function()
    return graph.replay


def _iterate_noise(seeds: Sequence[int], step_count: int, like: Any) -> Iterator[torch.Tensor]:
    """Each step's uniform noise on the device of `like`, sampled one chunk ahead of its use."""
    generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]

    def sample_chunk() -> torch.Tensor:
        chunk = torch.empty(len(seeds), _NOISE_CHUNK_STEPS, like.shape[1], pin_memory=like.is_cuda)
        for rows, generator in zip(chunk, generators, strict=True):
            rows.uniform_(generator=generator)
        return chunk

    with ThreadPoolExecutor(1, "janus-noise") as thread:
        next_chunk = thread.submit(sample_chunk)
        for start in range(0, step_count, _NOISE_CHUNK_STEPS):
            chunk = next_chunk.result().to(like.device, non_blocking=True)
            if start + _NOISE_CHUNK_STEPS < step_count:
                next_chunk = thread.submit(sample_chunk)
            yield from chunk.unbind(1)[: step_count - start]
