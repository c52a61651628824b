"""Calling a loaded pipeline so that each image depends only on its prompt, seed and settings."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import diffusers
import torch

from tiif_ray.errors import InputError, ItemError, ModelError
from tiif_ray.generators.devices import to_pixels
from tiif_ray.generators.diffusers.embedding_cache import PromptEmbeddingCache
from tiif_ray.generators.diffusers.validation import OWN_SETTINGS, validate_setting_names
from tiif_ray.records import Picture
from tiif_ray.utils.booleans import coerce_booleans

_MAX_STEPS_FOR_EMBEDDING_CACHE = 8  # With more, encoding is a small part of an image's time.

type Sample = tuple[str, int]
"""A prompt and its seed."""


class PipelineSampler:
    def __init__(self, pipeline: Any, *, is_offloaded: bool = False) -> None:
        self.embedding_cache = PromptEmbeddingCache(pipeline)
        self.is_batched = True
        """Whether the last call could generate its images together."""
        self._pipeline, self._is_offloaded = pipeline, is_offloaded
        self._base_scheduler = getattr(pipeline, "scheduler", None)
        self._parameters = inspect.signature(pipeline.__call__).parameters
        self._unbatchable_modes: set[str] = set()
        if getattr(pipeline, "watermark", None) is not None:
            pipeline.watermark = None
        pipeline.set_progress_bar_config(disable=True)

    def generate(
        self,
        samples: Sequence[Sample],
        settings: Mapping[str, Any],
        *,
        padded_size: int = 0,
        scheduler_options: Mapping[str, Any] | None = None,
    ) -> list[Picture | ItemError]:
        """Compiled code needs the constant batch size `padded_size`."""
        pipeline, arguments = self._pipeline, self._build_arguments(settings)
        if self._base_scheduler is not None:
            pipeline.scheduler = create_scheduler(
                self._base_scheduler, settings.get("scheduler"), scheduler_options or {}
            )
        mode = repr([settings.get(name) for name in ("scheduler", "eta")])
        # Lumina truncates the negative prompt to the longest prompt of its batch.
        depends_on_batch = "Lumina" in type(pipeline).__name__ and arguments.get("negative_prompt")
        self.is_batched = mode not in self._unbatchable_modes and not depends_on_batch
        if self.is_batched:
            padding = [samples[-1]] * (padded_size - len(samples))
            images, used_global_rng = self._call_pipeline([*samples, *padding], arguments)
            if not used_global_rng or len(images) == 1:
                return images[: len(samples)]
            self._unbatchable_modes.add(mode)
            self.is_batched = False
        return [self._call_pipeline([sample], arguments)[0][0] for sample in samples]

    def _build_arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        pipeline, parameters = self._pipeline, self._parameters
        try:
            validate_setting_names(settings, [*parameters, *OWN_SETTINGS], type(pipeline).__name__)
        except InputError as error:
            raise ModelError(str(error)) from error
        arguments: dict[str, Any] = {
            name: tuple(value) if name.endswith(("_size", "_top_left")) and value else value
            for name, value in coerce_booleans(settings, pipeline.__call__).items()
            if name not in OWN_SETTINGS
        }
        if "clean_caption" in parameters:  # Its default depends on which packages are installed.
            arguments.setdefault("clean_caption", False)
        values = {name: parameter.default for name, parameter in parameters.items()} | arguments
        step_count = values.get("num_inference_steps") or 50
        if "intermediate_timesteps" in parameters and step_count != 2:  # Sprint's are for 2 steps.
            arguments.setdefault("intermediate_timesteps", None)
        cache = self.embedding_cache
        if type(pipeline).__name__ == "QwenImagePipeline":
            template_length = pipeline.prompt_template_encode_start_idx
            cache.truncation.token_limit = template_length + values["max_sequence_length"]
        cache.is_enabled = step_count <= _MAX_STEPS_FOR_EMBEDDING_CACHE or self._is_offloaded
        return arguments

    def _call_pipeline(
        self, samples: Sequence[Sample], arguments: dict[str, Any]
    ) -> tuple[list[Picture | ItemError], bool]:
        """The images, and whether the pipeline sampled any noise from the global generator."""
        prompts, seeds = zip(*samples, strict=True)
        negative_prompts = {
            name: [value] * len(samples)
            for name, value in arguments.items()
            if name.startswith("negative_prompt") and isinstance(value, str)
        }
        torch.manual_seed(seeds[0] + 2**31)  # Distinct from every image's own seed.
        rng_state = self._get_global_rng_state()
        self.embedding_cache.pop_truncated_encoders([])
        try:
            output = self._pipeline(
                prompt=list(prompts),  # Z-Image modifies this list.
                generator=[torch.Generator("cpu").manual_seed(seed) for seed in seeds],
                output_type="pt" if hasattr(self._pipeline, "image_processor") else "np",
                **arguments | negative_prompts,
            )
        except UnboundLocalError as error:  # SANA swallows its decoder's out-of-memory error.
            raise MemoryError from error
        except ValueError as error:  # How pipelines reject a size or a scheduler.
            raise ModelError(f"{type(self._pipeline).__name__}: {error}") from error
        images = output.images
        images = images.movedim(1, -1) if torch.is_tensor(images) else torch.tensor(images)
        for side, actual in (("height", images.shape[1]), ("width", images.shape[2])):
            if arguments.get(side, actual) != actual:
                raise ModelError(
                    f"{type(self._pipeline).__name__} ignored {side}={arguments[side]}, and used "
                    f"{actual}. Choose a size that it supports."
                )
        flags = getattr(output, "nsfw_content_detected", None) or [False] * len(samples)
        truncated_encoders = self.embedding_cache.pop_truncated_encoders(prompts)
        results = [
            pixels
            if isinstance(pixels, ItemError)
            else Picture(pixels, "the safety checker blocked it" if flag else None, None, encoders)  # type: ignore[arg-type]
            for pixels, flag, encoders in zip(
                to_pixels(images, seeds), flags, truncated_encoders, strict=True
            )
        ]
        return results, not torch.equal(rng_state, self._get_global_rng_state())

    def _get_global_rng_state(self) -> torch.Tensor:
        device = self._pipeline._execution_device
        cuda_states = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *cuda_states])


def create_scheduler(base: Any, setting: Any, checkpoint_options: Mapping[str, Any]) -> Any:
    """The `scheduler` setting, over the options that the checkpoint requires, over `base`."""
    if not setting and not checkpoint_options:
        return base
    options = dict(setting) if isinstance(setting, dict) else {"name": setting}
    scheduler_class = getattr(diffusers, options.pop("name") or type(base).__name__)
    for name in checkpoint_options.keys() - inspect.signature(scheduler_class).parameters.keys():
        raise ModelError(
            f"the checkpoint needs {name}={checkpoint_options[name]}, which "
            f"{scheduler_class.__name__} lacks. Set `scheduler` to EulerDiscreteScheduler."
        )
    options = coerce_booleans({**checkpoint_options, **options}, scheduler_class)
    return scheduler_class.from_config(base.config, **options)


def generate_with_pipeline(
    pipeline: Any, prompts: Sequence[str], seeds: Sequence[int], settings: Mapping[str, Any]
) -> list[Picture | ItemError]:
    """Generate as a job would, from a pipeline that its owner goes on using.

    The scheduler's state and torch's global generator change, so the caller must isolate both.
    """
    pipeline = copy.copy(pipeline)
    for name, component in pipeline.components.items():
        if name.startswith("tokenizer") and component is not None:  # The sampler instruments them.
            vars(pipeline)[name] = component = copy.copy(component)
            if hasattr(component, "tokenizer"):
                component.tokenizer = copy.copy(component.tokenizer)
    return PipelineSampler(pipeline).generate(list(zip(prompts, seeds, strict=True)), settings)
