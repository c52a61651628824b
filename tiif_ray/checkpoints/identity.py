"""The part of a model's cache key that depends on the form of its checkpoint. Free of torch.

Format 1 loaded some forms incorrectly. They get an extra identity entry, so their stored images
are not reused, while every other form keeps its key.
"""

import json
import pickletools
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiif_ray.checkpoints.formats import (
    LIBRARY_FILE,
    LORA_FILE_PREFIXES,
    RESUME_COPY,
    WEIGHT_SUFFIXES,
    is_ema,
    is_weight_file,
    list_copies,
    select_weight_set,
)
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.errors import InputError, ModelError
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.paths import is_uri

LOADER_REVISION = 2
_MAX_HEADER_BYTES = 100 << 20  # The safetensors format's own limit.
_LORA_HINT = re.compile(rb"lora[._](A|down)|lora_linear_layer")
_PREDICTION_METADATA = re.compile(rb'modelspec\.prediction_type": ?"v')
# Sampling markers, and the tensors that diffusers' conversion of NVlabs/Sana checkpoints drops.
_REVISED_KEY_HINT = re.compile(rb"v_pred|ztsnr|edm_(mean|vpred)|cross_attn\.q_norm|cfg_embedder")
# Format 1 ignored these components when it took the EMA from the same file.
_COMPONENT_HINT = re.compile(rb"(first|cond)_stage_model|conditioner|text_encoder|\bvae\b")
_COMPONENT_DIRECTORY = re.compile(r"(ema_)?(unet|transformer|vae|text_encoder)(_\d)?(_ema)?")
_PLAIN_LORA_KEY = re.compile(r".*lora[._\w]*[._](A|B|down|up)\.weight|lora_(unet|te).*\.alpha")


def describe_checkpoint(model: ModelVariant, artifacts: Mapping[str, Artifact]) -> dict[str, Any]:
    """Extra identity entries. Raises InputError if `weights` does not select one set of weights."""
    artifact = artifacts.get("checkpoint") or artifacts.get("base")
    dtypes = {} if model.entry.dtype else model.entry.preset_defaults.component_dtypes
    entries: dict[str, Any] = {"component_dtypes": dtypes} if dtypes else {}
    if not model.checkpoint or artifact is None:
        return entries
    try:
        names = list(artifact.get_file_sizes())
        weight_names = [name for name in names if is_weight_file(name)]
        _validate_weight_selection(weight_names, model, artifact)
        if "checkpoint" in artifacts:
            is_revised = _has_unapplied_weights(weight_names, names) or any(
                _is_revised_file(artifact, name, names, model.settings.get("weights"))
                for name in names
            )
        else:  # Format 1 ignored a LoRA in a whole model, and left its missing weights random.
            has_lora = any(name.startswith(LORA_FILE_PREFIXES) for name in weight_names)
            is_revised = has_lora or bool(model.entry.missing_keys)
    except OSError:  # The model fails alone, when its files are fingerprinted.
        return entries
    # Format 1 also applied `unexpected_keys` to tensors that are now loaded or rejected.
    ignored_keys = sorted(model.entry.unexpected_keys)
    entries |= {"loader": LOADER_REVISION * is_revised, "unexpected_keys": ignored_keys}
    return {name: value for name, value in entries.items() if value}


def _validate_weight_selection(names: list[str], model: ModelVariant, artifact: Artifact) -> None:
    """Find the raw and EMA copies that file names show. A worker finds those inside a file."""
    entries = {name.partition("/")[0] for name in names}
    components = [model.entry.component] if model.entry.component else entries
    alternatives = [list_copies(component, entries) for component in components]
    if all("/" not in name and "-of-" not in name for name in names):
        loras = [name for name in names if name.startswith(LORA_FILE_PREFIXES)]
        # One name for each stem: the same weights may be saved in two file formats.
        alternatives.append(list({n.partition(".")[0]: n for n in sorted(loras or names)}.values()))
    for copies in alternatives:
        if len({is_ema(name) for name in copies}) > 1:
            try:
                select_weight_set(copies, model.settings.get("weights"), str(artifact))
            except ModelError as error:
                raise InputError(str(error)) from error


def _has_unapplied_weights(weight_names: list[str], names: list[str]) -> bool:
    """Whether format 1 loaded one entry of a directory, and ignored other weights beside it."""
    entries = {name.partition("/")[0] for name in weight_names}
    components = set(filter(_COMPONENT_DIRECTORY.fullmatch, entries))
    files = {name for name in entries if name in weight_names}
    if "adapter_config.json" in names:
        loaded = {name for name in files if name.startswith("adapter_model")}
        entries = files | components  # Other directories are the model's other adapters.
    elif files and "config.json" in names:
        loaded = set(filter(LIBRARY_FILE.fullmatch, files)) or files
        entries = files | components
    else:
        loras = {name for name in files if name.startswith("pytorch_lora_weights")}
        loaded = components or loras or files or entries
    return not all(is_ema(name) or RESUME_COPY.fullmatch(name) for name in entries - loaded)


def _is_revised_file(artifact: Artifact, name: str, names: list[str], selection: Any) -> bool:
    if re.fullmatch(r"(.*/)?(scheduler|tokenizer\w*)/.*config\.json", name):
        return True
    path = Path(str(artifact), name)
    configs = (Path(name).parent / file for file in ("config.json", "adapter_config.json"))
    if path.suffix not in WEIGHT_SUFFIXES or any(str(config) in names for config in configs):
        return False
    # A remote file's header is not fetched: the key must not depend on the network.
    is_remote = bool(artifact.commit) or is_uri(artifact.location)
    return is_remote or _has_revised_keys(path, is_ema(str(selection)))


def _has_revised_keys(path: Path, selects_ema: bool) -> bool:
    """Whether a file has tensors that format 1 ignored, or is a LoRA with more than matrices."""
    try:
        header = _read_header(path)
        if _PREDICTION_METADATA.search(header) or (selects_ema and _COMPONENT_HINT.search(header)):
            return True
        if not _LORA_HINT.search(header):
            return _REVISED_KEY_HINT.search(header) is not None
        if path.suffix == ".safetensors":
            keys = json.loads(header).keys() - {"__metadata__"}
        else:
            strings = (value for _, value, _ in pickletools.genops(header) if type(value) is str)
            keys = {value for value in strings if "." in value and " " not in value}
    except (ValueError, StopIteration, zipfile.BadZipFile):  # The worker reports what it is.
        return False
    return not all(map(_PLAIN_LORA_KEY.fullmatch, keys))


def _read_header(path: Path) -> bytes:
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            return file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
