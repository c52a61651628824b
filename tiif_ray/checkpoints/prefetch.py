"""Reading the next checkpoint into host memory while the current one generates."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import psutil

from tiif_ray.checkpoints.formats import DENOISERS, CheckpointLayout, list_weight_files
from tiif_ray.checkpoints.lora_formats import is_lora
from tiif_ray.checkpoints.overlays import Overlay, read_overlays
from tiif_ray.checkpoints.state_dict import StateDict, load_state_dict
from tiif_ray.config.models import NativeEntry
from tiif_ray.utils.artifacts import Artifact

_LOAD_OPTIONS = ("dtype", "offload", "compile", "gpus", "safety_checker", "device", "preset")


@dataclass(frozen=True)
class LoadedState:
    architecture: str
    fingerprints: Mapping[str, str | None]
    """Of the components that hold exactly their directory's weights."""


@dataclass(eq=False)
class PrefetchedWeights:
    entry: NativeEntry
    layout: CheckpointLayout
    architecture: str
    """Equal for models that can be swapped in place."""
    fingerprints: dict[str, str]
    """By component; equal whenever its directory holds the same weights."""
    overlays: dict[str, Overlay] = field(default_factory=dict)
    directory_states: dict[str, StateDict] = field(default_factory=dict)
    resident_bytes: int = 0


class WeightPrefetcher:
    """Reads the weights that the next swap will copy. It touches no module."""

    def __init__(self) -> None:
        self._previous = LoadedState("", {})
        self._pending: weakref.WeakSet[PrefetchedWeights] = weakref.WeakSet()
        self._peak_bytes = 0

    def prefetch(
        self,
        entry: NativeEntry,
        layout: CheckpointLayout,
        selection: str | None,
        loaded: LoadedState | None,
        *,
        pin_memory: bool,
    ) -> PrefetchedWeights:
        options = [getattr(entry, name, None) for name in _LOAD_OPTIONS]
        architecture = repr([layout.compute_architecture_digest(), options])
        weights = PrefetchedWeights(entry, layout, architecture, _get_fingerprints(entry, layout))
        for name, overlay in read_overlays(layout, entry, selection).items():
            state = self._make_resident(overlay.state, weights, pin_memory)
            weights.overlays[name] = replace(overlay, state=state)

        # It may follow the loaded model, or the previous prefetch, which is not loaded yet.
        predecessors = [self._previous, *filter(None, [loaded])]
        replaced = {n for n, overlay in weights.overlays.items() if not is_lora(overlay.state)}
        required = {n: f for n, f in weights.fingerprints.items() if n not in replaced}
        self._previous = LoadedState(architecture, required)
        for name, fingerprint in required.items():
            files = list_weight_files(layout.directories[name], entry.variant)
            will_change = any(
                state.architecture == architecture and state.fingerprints.get(name) != fingerprint
                for state in predecessors
            )
            if will_change and len(files) == 1:  # Among several, the library selects.
                state = load_state_dict(files[0])
                weights.directory_states[name] = self._make_resident(state, weights, pin_memory)
        return weights

    def _make_resident(self, state: StateDict, weights: PrefetchedWeights, pin: bool) -> StateDict:
        """Read memory-mapped tensors, if they fit. Pinned memory reaches a GPU fastest."""
        self._pending.add(weights)
        byte_count = sum(tensor.nbytes for tensor in state.values())
        total = byte_count + sum(other.resident_bytes for other in self._pending)
        # torch rounds pinned blocks up to a power of two and caches them: what fitted once fits
        # again, although the system no longer counts that memory as available.
        if total > self._peak_bytes and 3 * byte_count > psutil.virtual_memory().available:
            return state
        self._peak_bytes = max(self._peak_bytes, total)
        weights.resident_bytes += byte_count
        return {key: value.pin_memory() if pin else value.clone() for key, value in state.items()}


def _get_fingerprints(entry: NativeEntry, layout: CheckpointLayout) -> dict[str, str]:
    fingerprints = {}
    for name, directory in layout.directories.items():
        artifact = Artifact(str(directory))
        # Whole-pipeline checkpoints repeat the frozen encoders, which only their content shows.
        is_copy = name in layout.trained and name not in DENOISERS
        digest = artifact.compute_content_digest() if is_copy else artifact.compute_fingerprint()
        fingerprints[name] = f"{digest} {entry.variant}"
    return fingerprints
