"""Replacing the weights of loaded modules in place, so that nothing is rebuilt or recompiled."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tiif_ray.checkpoints.key_mapping import remap_keys
from tiif_ray.checkpoints.lora import LoraManager
from tiif_ray.checkpoints.overlays import resolve_overlays
from tiif_ray.checkpoints.prefetch import LoadedState, PrefetchedWeights
from tiif_ray.checkpoints.state_dict import StateDict
from tiif_ray.checkpoints.validation import find_missing_keys
from tiif_ray.errors import ModelError


class WeightMismatchError(Exception):
    """A module does not hold the weights that were copied into it. The model must be reloaded."""


class WeightSwapper:
    def __init__(
        self,
        modules: Mapping[str, torch.nn.Module],
        weights: PrefetchedWeights,
        load_module: Callable[[str, PrefetchedWeights], torch.nn.Module],
        pipeline_class: Any = None,
    ) -> None:
        """`modules` hold their directories' weights. `load_module` loads one again, on the CPU."""
        self.architecture = weights.architecture
        self.modules = modules
        self.lora = LoraManager(modules)
        self.scheduler_options: Mapping[str, Any] = {}
        """What the current checkpoint's markers require of the scheduler."""
        self._load_module, self._pipeline_class = load_module, pipeline_class
        self._fingerprints: dict[str, str | None] = dict(weights.fingerprints)
        self._overlaid_keys: dict[str, set[str]] = {name: set() for name in modules}
        self._checksums = {name: _compute_checksums(module) for name, module in modules.items()}
        self._changed = set(modules)

    def get_loaded_state(self) -> LoadedState:
        fingerprints = {n: f for n, f in self._fingerprints.items() if not self._overlaid_keys[n]}
        return LoadedState(self.architecture, fingerprints)

    def swap_weights(self, weights: PrefetchedWeights) -> set[str]:
        """Return the components that changed. After a failure, the next swap repairs them."""
        self._changed |= self.lora.remove()
        update = resolve_overlays(
            weights.overlays, self.modules, weights.entry, self._pipeline_class
        )
        for name, module in self.modules.items():
            overlay = update.weights.get(name, {})
            is_stale = self._fingerprints[name] != weights.fingerprints[name]
            is_stale |= not self._overlaid_keys[name] <= overlay.keys()
            if is_stale and find_missing_keys(module, overlay):
                self._restore_directory_weights(name, weights)
            if overlay:
                self._overlaid_keys[name] |= overlay.keys()
                self._copy_weights(name, overlay)
            if _compute_checksums(module) != self._checksums[name]:
                raise WeightMismatchError(f"{name} does not hold the expected weights")
        for name, layers in update.loras.items():
            self._changed.add(name)
            self.lora.add(name, layers)
        for name in self._changed:
            _validate_finite(name, self.modules[name])
        self.scheduler_options = update.scheduler_options
        changed, self._changed = self._changed, set()
        return changed

    def _restore_directory_weights(self, name: str, weights: PrefetchedWeights) -> None:
        module = self.modules[name]
        shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
        state = remap_keys(module, weights.directory_states.get(name, {}))
        if any(shapes.get(key) != state[key].shape for key in state) or find_missing_keys(
            module, state
        ):
            # The library renames some weights as it loads them, and reports the real faults.
            state = self._load_module(name, weights).state_dict()
        self._fingerprints[name] = None
        self._copy_weights(name, state)
        self._fingerprints[name], self._overlaid_keys[name] = weights.fingerprints[name], set()

    def _copy_weights(self, name: str, state: StateDict) -> None:
        self._changed.add(name)
        targets = self.modules[name].state_dict(keep_vars=True)
        checksums = {}
        for key, tensor in state.items():
            target = targets[key]
            # The dtype is converted on the target's device: copy_ would use the CPU.
            source = tensor.to(target.device, non_blocking=target.is_cuda).to(target.dtype)
            target.detach().copy_(source)
            checksums[id(target)] = _compute_checksum(source)
        for key, target in targets.items():  # By identity, to cover tied weights.
            if id(target) in checksums:
                self._checksums[name][key] = int(checksums[id(target)])


def _compute_checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of a tensor's bits, which runs at memory bandwidth."""
    data = tensor.detach().flatten().view(torch.uint8)
    if len(data) % 8:
        return data.sum()
    return (data.clone() if data.storage_offset() % 8 else data).view(torch.int64).sum()


def _compute_checksums(module: torch.nn.Module) -> dict[str, int]:
    return {key: int(_compute_checksum(tensor)) for key, tensor in module.state_dict().items()}


def _validate_finite(name: str, module: torch.nn.Module) -> None:
    flags = {key: tensor.isfinite().all() for key, tensor in module.named_parameters()}
    if invalid := [key for key, is_finite in flags.items() if not is_finite]:
        raise ModelError(
            f"{len(invalid)} weights of {name} hold NaN or infinity, such as {invalid[0]}."
        )
