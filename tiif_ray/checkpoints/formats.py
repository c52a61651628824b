"""The layout of a checkpoint: which file or directory supplies each component. Free of torch."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open

from tiif_ray.errors import ModelError
from tiif_ray.utils.hashing import compute_digest, hash_bytes
from tiif_ray.utils.training_state import is_training_state

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
DENOISERS = ("transformer", "unet", "model")
ZERO3_MESSAGE = (
    "is a DeepSpeed ZeRO-3 checkpoint, whose weights are partitioned among its optimizer states. "
    "Consolidate it with zero_to_fp32.py, or train with stage3_gather_16bit_weights_on_model_save."
)
_EMA = re.compile(r"(?<![a-z])(?<!non_)ema(?![a-z])", re.IGNORECASE)
LORA_FILE_PREFIXES = ("pytorch_lora_weights", "adapter_model")
LIBRARY_FILE = re.compile(r"(diffusion_pytorch_|pytorch_)?model([.-].*)?\.(safetensors|bin)\b.*")
"""The names that `from_pretrained` looks for."""
# What a trainer saves for resuming, beside the exported weights: accelerate's or DeepSpeed's copy
# of the model, and earlier checkpoints.
RESUME_COPY = re.compile(r"((pytorch_)?model(_fsdp)?(_\d+)?|global_step\d+|checkpoint-\d+)(\..*)?")
# These are never weights. Unlike the names in `is_training_state`, they stay in cache keys.
_TRAINING_STATE_PREFIXES = ("optim", "scheduler", "scaler", "sampler", "rng", "random_state")
# Configuration keys that differ between checkpoints of one architecture.
_IGNORED_CONFIG_KEYS = re.compile(
    r"_name_or_path|\w+_version|(torch_)?dtype|(min_)?decay|optimization_step|update_after_step"
    r"|use_ema_warmup|inv_gamma|power|_use_default_values|use_cache"
    r"|gradient_checkpointing|_attn_implementation\w*"
)


@dataclass
class CheckpointLayout:
    root: Path
    """The directory of the base model."""
    directories: dict[str, Path]
    """The configuration and full weights of each component that has weights."""
    overlays: dict[str, Path] = field(default_factory=dict)
    """A state dict or LoRA to apply on top of a component."""
    auxiliary: dict[str, Path] = field(default_factory=dict)
    """The checkpoint's own scheduler and tokenizers."""
    trained: set[str] = field(default_factory=set)
    """The components whose directory comes from the checkpoint."""
    is_weight_set_selected: bool = False
    """Whether `weights` selected a file or directory, so that it selects nothing inside a file."""

    def add(self, path: Path, component: str | None, selection: str | None, partial: bool) -> None:
        """Add a checkpoint on top of the base model. With `partial`, it may lack some weights."""
        target = component or self._find_component(path)
        if target not in self.directories:
            raise ModelError(
                f"the model has no component {target!r}. Set `component` to one of "
                f"{', '.join(self.directories)}."
            )
        if path.is_file():
            self.overlays[target] = path
            return
        files, directories = list_weight_files(path), _list_weight_directories(path)
        if any(file.name.startswith("zero_pp_rank_") for file in files):
            raise ModelError(f"{path} {ZERO3_MESSAGE}")
        # Weights that this call must either apply or reject. An EMA copy is an alternative.
        required = [file for file in files if not is_ema(file.name)]
        if not component:
            required += [d for d in directories if _get_component_name(d) in self.directories]
        if any((path / name).exists() for name in ("adapter_config.json", ".metadata")):
            self.overlays[target] = path
            _validate_nothing_ignored(required, [*path.glob("adapter_model*")])
        elif files and (path / "config.json").exists():
            is_loadable = all(LIBRARY_FILE.fullmatch(file.name) for file in files)
            if partial or not is_loadable or any(map(_has_lora_keys, files)):
                _validate_same_config(path, self.directories[target])
                self.overlays[target] = self._select_weights(files, selection)
            else:
                self.directories[target] = path
                self.trained.add(target)
            _validate_nothing_ignored(required, files)
        elif parts := self.find_components(
            path, selection, [component] if component else self.directories
        ):
            for name, part in parts.items():
                self.add(part, name, selection, partial)
            if not component:
                used = [path / copy for name in parts for copy in _get_copy_names(name)]
                if parts.keys() & DENOISERS:
                    used += [other for other in (*files, *directories) if is_ema(other.name)]
                _validate_nothing_ignored([*files, *directories], used)
        elif loras := [file for file in files if file.name.startswith(LORA_FILE_PREFIXES)]:
            self.overlays[target] = self._select_weights(loras, selection)
            _validate_nothing_ignored(required, loras)
        elif files or directories:
            others = [d for d in directories if not (files and RESUME_COPY.fullmatch(d.name))]
            self.add(self._select_weights(files + others, selection), component, selection, partial)
        else:
            raise ModelError(f"{path} holds no weights.")
        for directory in (*path.glob("scheduler/"), *path.glob("tokenizer*/")):
            if (self.root / directory.name).is_dir() and any(directory.glob("*config.json")):
                self.auxiliary[directory.name] = directory

    def use_root_as_checkpoint(self, selection: str | None) -> None:
        """The checkpoint is a whole model, so `root` supplies every component."""
        self.directories |= self.find_components(self.root, selection, self.directories)
        self.trained = set(self.directories)
        # Other files in the root are usually single-file copies of the same model.
        files = list_weight_files(self.root)
        _validate_nothing_ignored([f for f in files if f.name.startswith(LORA_FILE_PREFIXES)], ())

    def find_components(
        self, path: Path, selection: str | None, names: Collection[str]
    ) -> dict[str, Path]:
        """The subdirectories named after components: the raw or EMA copy, as selected."""
        present = {directory.name for directory in path.glob("*/")}
        copies = {name: [path / copy for copy in list_copies(name, present)] for name in names}
        return {
            name: self._select_weights(paths, selection) for name, paths in copies.items() if paths
        }

    def compute_architecture_digest(self) -> str:
        """Equal for layouts whose weights can be copied into one another."""
        directories = {path.name: path for path in self.root.glob("*/")}
        index = self.root / "model_index.json"
        used = _read_config(index) if index.exists() else self.directories
        descriptions = {
            f"{name}/{file.name}": _describe_file(file)
            for name, directory in (directories | self.directories | self.auxiliary).items()
            if name in used
            for file in directory.iterdir()
            if file.is_file() and not re.search(r"^\.|\.index\.|\.md$", file.name)
        }
        return compute_digest(
            index.exists() and used, {name: value for name, value in descriptions.items() if value}
        )

    def _find_component(self, path: Path) -> str:
        if (name := _get_component_name(path)) in self.directories:
            return name
        if class_name := _read_class_name(path):
            for name, directory in self.directories.items():
                if _read_class_name(directory) == class_name:
                    return name
        return next((name for name in DENOISERS if name in self.directories), "denoiser")

    def _select_weights(self, paths: list[Path], selection: str | None) -> Path:
        if len(paths) == 1:
            return paths[0]
        name = select_weight_set([path.name for path in paths], selection, str(paths[0].parent))
        self.is_weight_set_selected = True
        return paths[0].with_name(name)


def list_copies(component: str, names: Collection[str]) -> list[str]:
    """The entries of `names` that hold the raw or EMA weights of `component`."""
    return [name for name in _get_copy_names(component) if name in names]


def is_ema(name: str) -> bool:
    return _EMA.search(name) is not None


def select_weight_set(names: Collection[str], selection: str | None, location: str) -> str:
    """The one name that the `weights` setting selects: `ema`, `raw` or the name itself."""
    if selection in names:
        return str(selection)
    matches = [name for name in names if selection in (None, "ema" if is_ema(name) else "raw")]
    if len(matches) != 1:
        raise ModelError(
            f"{location} holds {', '.join(sorted(name or 'raw' for name in names))}, and the "
            f"setting `weights` is {selection or 'not set'}. Set it to ema, raw or one of these."
        )
    return matches[0]


def is_weight_file(name: str) -> bool:
    """Whether a file name or relative path is that of weights, or of an index of shards."""
    parts = name.split("/")
    return (
        (name.endswith(WEIGHT_SUFFIXES) or ".index." in parts[-1])
        and not any(part.startswith((".", *_TRAINING_STATE_PREFIXES)) for part in parts)
        and not is_training_state(name)
    )


def list_weight_files(directory: Path, variant: str | None = None) -> list[Path]:
    """Each set of weights in a directory: a file, or the index of its shards."""
    files = [
        file
        for file in sorted(directory.iterdir())
        if is_weight_file(file.name) and not re.search(r"-\d{5}-of-\d{5}", file.name)
    ]
    if (directory / "config.json").exists():
        suffixes = {"index", "json", *(suffix[1:] for suffix in WEIGHT_SUFFIXES)}
        variants = {file: set(file.name.split(".")[1:]) - suffixes for file in files}
        files = (
            [file for file in files if variants[file] == {variant}]
            or [file for file in files if not variants[file]]
            or files
        )
    safe_stems = {file.name.split(".")[0] for file in files if ".safetensors" in file.name}
    return [f for f in files if ".safetensors" in f.name or f.name.split(".")[0] not in safe_stems]


def _get_component_name(path: Path) -> str:
    return re.sub(r"^ema_|_ema$", "", path.name)


def _get_copy_names(component: str) -> tuple[str, ...]:
    return component, f"{component}_ema", f"ema_{component}"


def _list_weight_directories(path: Path) -> list[Path]:
    return [
        directory
        for directory in sorted(path.glob("[!.]*/"))
        if not directory.name.startswith(_TRAINING_STATE_PREFIXES)
        and (
            list_weight_files(directory)
            or (directory / ".metadata").exists()
            or _list_weight_directories(directory)
        )
    ]


def _validate_nothing_ignored(paths: Iterable[Path], used: Collection[Path]) -> None:
    for path in paths:
        if path not in used and not RESUME_COPY.fullmatch(path.name):
            raise ModelError(
                f"{path} holds weights that cannot be applied together with the rest of the "
                "checkpoint. Merge them into it, or give the model that they were trained with as "
                "`model`. If generation does not use them, move them out of the checkpoint."
            )


def _has_lora_keys(file: Path) -> bool:
    """`save_pretrained` after `add_adapter` writes the LoRA layers among the weights."""
    if ".index." in file.name:
        return b".lora_A." in file.read_bytes()
    if file.suffix != ".safetensors":
        return False
    with safe_open(file, "numpy") as header:
        return any(".lora_A." in key for key in header.keys())  # noqa: SIM118 (not a mapping)


def _validate_same_config(directory: Path, base_directory: Path) -> None:
    """An overlay is copied into the base's modules, where its own configuration has no effect."""
    configs = (_read_config(path / "config.json") for path in (directory, base_directory))
    for key, value, base_value in _find_differences(*configs):
        raise ModelError(
            f"{directory}/config.json has {key}={value!r}, but the base model has {base_value!r}. "
            "Give the model that it was trained from as `model`."
        )


def _find_differences(config: Any, base: Any) -> Iterator[tuple[str, Any, Any]]:
    for key in sorted(config.keys() & base.keys() - {"_class_name", "architectures"}):
        if isinstance(config[key], Mapping) and isinstance(base[key], Mapping):
            yield from _find_differences(config[key], base[key])
        elif config[key] != base[key] and not _IGNORED_CONFIG_KEYS.fullmatch(key):
            yield key, config[key], base[key]


def _read_config(file: Path) -> dict[str, Any]:
    config = json.loads(file.read_bytes())
    return {key: value for key, value in config.items() if not _IGNORED_CONFIG_KEYS.fullmatch(key)}


def _read_class_name(directory: Path) -> object:
    config = _read_config(file) if (file := directory / "config.json").is_file() else {}
    return config.get("_class_name") or config.get("architectures")


def _describe_file(file: Path) -> object:
    if file.name.endswith("config.json"):
        return _read_config(file)
    is_text = file.suffix in (".json", ".txt", ".model", ".jinja", ".py")
    return hash_bytes(file.read_bytes()) if is_text and "state" not in file.name else None
