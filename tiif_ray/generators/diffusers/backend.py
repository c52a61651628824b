"""The diffusers backend: any text-to-image pipeline, with weights swapped in place."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch

from tiif_ray.backends import ResourceAllocation
from tiif_ray.checkpoints.formats import DENOISERS
from tiif_ray.checkpoints.hot_swap import WeightMismatchError, WeightSwapper
from tiif_ray.checkpoints.modules import load_module
from tiif_ray.checkpoints.prefetch import PrefetchedWeights, WeightPrefetcher
from tiif_ray.errors import ItemError
from tiif_ray.generators.base import GeneratorSpec, PromptBatch
from tiif_ray.generators.devices import DeviceManager, copy_mmap_tensors
from tiif_ray.generators.diffusers import loading
from tiif_ray.generators.diffusers.batch_size import BatchSizeTuner
from tiif_ray.generators.diffusers.compilation import CompilePolicy
from tiif_ray.generators.diffusers.sampler import PipelineSampler
from tiif_ray.generators.error_mapping import free_memory, translate_load_errors
from tiif_ray.generators.native import get_native_entry
from tiif_ray.records import Picture

log = logging.getLogger(__name__)


class DiffusersBackend:
    def __init__(self, allocation: ResourceAllocation) -> None:
        self._devices = DeviceManager(allocation)
        self._prefetcher = WeightPrefetcher()
        self._loaded: _LoadedPipeline | None = None
        self._has_loaded = False

    def prefetch_weights(self, spec: GeneratorSpec) -> PrefetchedWeights:
        model, entry, loaded = spec.model, get_native_entry(spec), self._loaded
        with translate_load_errors(model.checkpoint or spec.artifacts["base"]):
            return self._prefetcher.prefetch(
                entry,
                loading.resolve_layout(spec),
                model.settings.get("weights"),
                loaded.swapper.get_loaded_state() if loaded else None,
                pin_memory=self._devices.uses_gpu(entry),
            )

    def load(self, spec: GeneratorSpec, weights: PrefetchedWeights) -> None:
        with translate_load_errors(spec.model.checkpoint or spec.artifacts["base"]):
            try:
                if self._loaded and self._loaded.can_swap(weights):
                    return self._loaded.swap_weights(weights)
            except WeightMismatchError as error:
                log.warning('Reloading model "%s" after a swap: %s.', spec.model.name, error)
            if self._has_loaded:
                self.close()
                free_memory()
            self._has_loaded = True
            self._loaded = _LoadedPipeline(weights, self._devices)

    def generate(self, batch: PromptBatch) -> Sequence[Picture | ItemError]:
        assert self._loaded
        return self._loaded.generate(batch)

    def get_preferred_batch_size(self) -> int | None:
        return self._loaded.preferred_batch_size if self._loaded else None

    def get_details(self) -> dict[str, Any]:
        return self._loaded.get_details() if self._loaded else {}

    def close(self) -> None:
        if self._loaded and self._loaded.compile_policy.is_active:
            torch.compiler.reset()
        self._loaded = None


class _LoadedPipeline:
    def __init__(self, weights: PrefetchedWeights, devices: DeviceManager) -> None:
        entry, layout = weights.entry, weights.layout
        self._entry, self._devices = entry, devices
        self._device, self._index = devices.get_device(entry), loading.read_index(layout.root)
        uses_gpu = devices.uses_gpu(entry)
        self._offload = entry.effective_offload if uses_gpu else "none"
        modules = {name: self._load_module(name, weights) for name in layout.directories}
        self._pipeline = loading.assemble_pipeline(layout, modules, entry, devices.get_dtype(entry))
        self._sampler = PipelineSampler(self._pipeline, is_offloaded=self._offload != "none")
        self._move_to_devices(modules)
        self.swapper = WeightSwapper(modules, weights, self._load_module, type(self._pipeline))
        self.swapper.swap_weights(weights)
        if self._offload != "none":
            getattr(self._pipeline, f"enable_{self._offload}_cpu_offload")(device=self._device)

        is_resident = uses_gpu and entry.gpus == 1 and self._offload != "sequential"
        automatic = None if is_resident else False
        requested = automatic if entry.compile is None else entry.compile
        self.compile_policy = CompilePolicy(modules, requested)
        # A second batch size would compile everything a second time.
        is_tuned = is_resident and self._device.type == "cuda" and not entry.compile
        self._tuner = BatchSizeTuner(devices) if is_tuned else None
        self.preferred_batch_size: int | None = None

    def can_swap(self, weights: PrefetchedWeights) -> bool:
        # Sequential offloading takes the weights out of their modules.
        return self.swapper.architecture == weights.architecture and self._offload != "sequential"

    def swap_weights(self, weights: PrefetchedWeights) -> None:
        self._entry = weights.entry
        if self.swapper.swap_weights(weights) - {*DENOISERS, "vae"}:
            self._sampler.embedding_cache.clear()

    def get_details(self) -> dict[str, Any]:
        details = self._devices.get_details(self._entry)
        details["compiled"] = self.compile_policy.is_active
        return details | ({} if self._sampler.is_batched else {"batch_size": 1})

    def generate(self, batch: PromptBatch) -> list[Picture | ItemError]:
        lora, policy = self.swapper.lora, self.compile_policy
        if lora.set_scale(batch.settings.get("lora_scale")) and lora.components - set(DENOISERS):
            self._sampler.embedding_cache.clear()
        tuner = None if self._entry.batch_size else self._tuner
        if tuner is None or tuner.has_settled(batch):
            policy.maybe_compile(batch.expected_count)
        if tuner:
            tuner.start_batch()
        start_time = time.monotonic()
        try:
            images = self._sampler.generate(
                list(zip(batch.prompts, batch.seeds, strict=True)),
                batch.settings,
                padded_size=batch.padded_size if policy.is_active else 0,
                scheduler_options=self.swapper.scheduler_options,
            )
        except Exception as error:
            if policy.fall_back_to_eager(error):
                return self.generate(batch)
            raise
        elapsed_seconds = time.monotonic() - start_time
        policy.record_latency(elapsed_seconds / len(images))
        self.preferred_batch_size = tuner.finish_batch(batch, elapsed_seconds) if tuner else None
        return images

    def _load_module(self, name: str, weights: PrefetchedWeights) -> torch.nn.Module:
        model_class = loading.get_component_class(self._index, name)
        dtype = self._devices.get_dtype(weights.entry, name)
        return load_module(model_class, name, weights.layout, weights.entry, dtype)

    def _move_to_devices(self, modules: dict[str, Any]) -> None:
        pipeline = self._pipeline
        if self._device.type == "cpu" or self._offload != "none":
            for module in modules.values():
                copy_mmap_tensors(module)
        elif self._entry.gpus > 1:
            denoiser = next(modules[name] for name in DENOISERS if name in modules)
            for component in pipeline.components.values():
                if isinstance(component, torch.nn.Module) and component is not denoiser:
                    component.to(self._device)
            self._devices.shard_module(denoiser)
            # The pipeline would take its device from whichever component it inspects first.
            attributes = {"_execution_device": self._device}
            pipeline.__class__ = type(type(pipeline).__name__, (type(pipeline),), attributes)
        else:
            pipeline.to(self._device)
        if self._device.type == "cuda" and hasattr(modules.get("vae"), "enable_slicing"):
            # One large image saturates a GPU, so decoding a batch at once only costs memory.
            modules["vae"].enable_slicing()
