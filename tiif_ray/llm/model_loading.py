"""Load transformers models and processors."""

import fnmatch
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import CLIP, WeightsConfig
from tiif_ray.errors import InputError
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.hub import is_hub_reachable

GIB = 1 << 30
_INDEX_FILE = "model.safetensors.index.json"


def get_pretrained_arguments(
    source: Artifact, trust_remote_code: bool = False
) -> tuple[str, dict[str, Any]]:
    """Return the name and arguments for `from_pretrained`, which downloads only what it reads."""
    arguments = {"trust_remote_code": trust_remote_code}
    if source.commit and not source.path and is_hub_reachable(source.location, source.commit):
        return source.location, {**arguments, "revision": source.commit}
    return source.get_local_path(), arguments


def load_model(
    model_class: Any,
    source: Artifact,
    config: WeightsConfig,
    allocation: ResourceAllocation,
    **options: Any,
) -> Any:
    """Load a transformers model on the allocated devices."""
    import torch
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    torch.set_num_threads(allocation.threads)
    name, arguments = get_pretrained_arguments(source, config.trust_remote_code)
    dtype = "float32" if config.dtype == "auto" and not allocation.gpus else config.dtype
    with translate_loading_errors(source):
        model = model_class.from_pretrained(
            name,
            dtype=getattr(torch, dtype, dtype),
            device_map={0: None, 1: "cuda"}.get(allocation.gpus, "auto"),
            use_safetensors=None if _allows_pickle(config) else True,
            **arguments,
            **options,
        )
    if not allocation.gpus and model.dtype == torch.float32:
        _route_linear_layers_to_onednn(model)
    return model.eval()


def _route_linear_layers_to_onednn(model: Any) -> None:
    """torch runs float32 matmuls in MKL, which has half oneDNN's speed on AMD's AVX-512 cores.

    With AVX2 the two are equally fast, and converting the layout would only add time.
    """
    import torch

    def forward(layer: Any, rows: Any) -> Any:
        # With few rows, as in decoding, the layout conversion costs more than it saves.
        if rows.shape[:-1].numel() < 32:
            return torch.nn.Linear.forward(layer, rows)
        return torch.nn.Linear.forward(layer, rows.to_mkldnn()).to_dense()

    has_both_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if has_both_libraries and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in model.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(forward, layer)


@contextmanager
def translate_loading_errors(source: Artifact) -> Iterator[None]:
    """transformers reports a missing file, an unknown class or remote code with these two types."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"{source} cannot be loaded: {str(error)[:500]}") from error


def load_processor(source: Artifact, config: WeightsConfig, **options: Any) -> Any:
    """For a model without vision, this is its tokenizer."""
    from transformers import AutoProcessor

    name, arguments = get_pretrained_arguments(source, config.trust_remote_code)
    with translate_loading_errors(source):
        return AutoProcessor.from_pretrained(name, **arguments, **options)


def get_weights_size_gb(source: Artifact) -> float:
    """Return the size of a model's weights without downloading them, or 0 if it is unknown."""
    sizes = source.get_file_sizes()
    # Some repositories hold the same weights again under other names.
    return sum(sizes[name] for name in fnmatch.filter(sizes, "model*.safetensors")) / GIB


def validate_weight_files(source: Artifact, config: WeightsConfig) -> None:
    """Raise InputError if `source` has no weights that `config` allows, or lacks a shard."""
    if source.commit and not is_hub_reachable(source.location, source.commit):
        source = Artifact(source.get_local_path())  # Only the cached files can be loaded.
    names = source.get_file_sizes().keys()
    suffixes = (".safetensors", ".bin") if _allows_pickle(config) else (".safetensors",)
    if not any(name.endswith(suffixes) for name in names):
        raise InputError(
            f"{source} has no {' or '.join(suffixes)} file. Download the weights, or set "
            "allow_pickle: true for trusted .bin files."
        )
    if _INDEX_FILE in names:
        with translate_loading_errors(source):
            shards = json.loads(source.read_bytes(_INDEX_FILE)).get("weight_map", {}).values()
        if missing := sorted(set(shards) - names):
            raise InputError(f"{source} lacks the shard {missing[0]}. Download it again.")


def _allows_pickle(config: WeightsConfig) -> bool:
    # OpenAI's CLIP has only a .bin file. transformers reads tensors from it, and no code.
    return config.allow_pickle or config.model == CLIP
