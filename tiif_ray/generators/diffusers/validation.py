"""Rejecting the settings that a pipeline would ignore, before any model loads."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from tiif_ray.config.sweep import ModelVariant
from tiif_ray.errors import InputError
from tiif_ray.generators.base import PROMPT_SETTINGS
from tiif_ray.generators.diffusers.signatures import Signatures, get_signatures
from tiif_ray.utils.suggestions import format_suggestion

CHECKPOINT_SETTINGS = ("weights", "lora_scale")
OWN_SETTINGS = (*PROMPT_SETTINGS, *CHECKPOINT_SETTINGS, "scheduler")
# Arguments that tiif-ray passes itself, or that a job file cannot hold.
_RESERVED_ARGUMENT = re.compile(
    r"self|prompt(_\d)?|generator|latents|output_type|return_dict|num_images_per_prompt|image"
    r"|callback.*|ip_adapter.*|.*(_embeds|_mask).*"
)
_INTEGER_SETTINGS = ("num_inference_steps", "width", "height", "max_sequence_length")
_NUMERIC_SETTINGS = (
    "guidance_scale",
    "true_cfg_scale",
    "lora_scale",
    "eta",
    "temperature",
    "top_p",
)

type ConfigReader = Callable[[str], Mapping[str, Any]]


def validate_setting_names(
    settings: Collection[str], accepted: Collection[str], owner: str
) -> None:
    supported = [name for name in accepted if not _RESERVED_ARGUMENT.fullmatch(name)]
    for name in settings:
        if name not in supported:
            raise InputError(
                f"{owner} has no setting {name!r}. {format_suggestion(name, supported)}"
            )


def validate_setting_values(model: ModelVariant) -> None:
    for name, value in model.settings.items():
        if name in CHECKPOINT_SETTINGS and not model.checkpoint:
            raise InputError(f"{name} has no effect without checkpoints. Remove it.")
        if name in _INTEGER_SETTINGS and not (type(value) is int and value > 0):
            raise InputError(f"{name} must be a positive integer, not {value!r}.")
        if name in _NUMERIC_SETTINGS and type(value) not in (int, float):
            raise InputError(f"{name} must be a number, not {value!r}.")
        if name.startswith(("negative_prompt", "weights")) and not isinstance(value, str | None):
            raise InputError(f"{name} must be a string, not {value!r}. Quote it.")


def validate_pipeline(
    model: ModelVariant, index: Mapping[str, Any], read_config: ConfigReader
) -> None:
    """`index` is the pipeline's model_index.json, and `read_config` reads another of its files."""
    pipeline = get_pipeline_class_name(index)
    signatures = get_signatures(pipeline)
    defaults = signatures.get(f"{pipeline}.__call__")
    if defaults is None:  # Not one of diffusers' own: the worker checks it.
        return
    if "prompt" not in defaults or pipeline.endswith(("Img2ImgPipeline", "InpaintPipeline")):
        raise InputError(f"{pipeline} is not a text-to-image pipeline. Give another model.")
    validate_setting_names(model.settings, [*defaults, *OWN_SETTINGS], pipeline)
    scheduler = model.settings.get("scheduler") or index.get("scheduler", [None, ""])[1]
    if "scheduler" in model.settings:
        scheduler = _validate_scheduler(scheduler, signatures)
    for name, reason in _find_ignored_settings(model, signatures, scheduler, index, read_config):
        raise InputError(f"{pipeline} would ignore {name}: {reason}.")


def get_pipeline_class_name(index: Mapping[str, Any]) -> str:
    name = str(index.get("_class_name"))
    # Published under names that diffusers has since dropped.
    return re.sub(r"^(Lumina2?)Text2ImgPipeline$", r"\1Pipeline", name)


def _validate_scheduler(setting: Any, signatures: Signatures) -> str:
    """Return the class that a `scheduler` setting names, alone or under the key `name`."""
    options = dict(setting) if isinstance(setting, dict) else {"name": setting}
    name = str(options.pop("name", None))
    accepted = signatures.get(f"{name}.__init__")
    if accepted is None:
        names = [key.removesuffix(".__init__") for key in signatures if key.endswith(".__init__")]
        raise InputError(f"there is no scheduler {name!r}. {format_suggestion(name, names)}")
    validate_setting_names(options, accepted, name)
    return name


def _find_ignored_settings(
    model: ModelVariant,
    signatures: Signatures,
    scheduler: str,
    index: Mapping[str, Any],
    read_config: ConfigReader,
) -> Iterator[tuple[str, str]]:
    settings, pipeline = model.settings, get_pipeline_class_name(index)
    defaults = signatures[f"{pipeline}.__call__"]
    values = {**defaults, **settings}
    guidance = "true_cfg_scale" if "true_cfg_scale" in defaults else "guidance_scale"
    uses_guidance = (values.get(guidance) or 0) > (0 if pipeline == "ZImagePipeline" else 1)
    # A grid may include a point at which one setting disables another.
    axes = {*model.axes, *(["guidance_scale"] if "guidance" in model.axes else [])}

    if (settings.get("negative_prompt") or "").strip():
        if guidance in defaults and not uses_guidance and guidance not in axes:
            yield "negative_prompt", f"{guidance} is too low for guidance. Raise it"
        if "unet" in index and read_config("unet/config.json").get("time_cond_proj_dim"):
            yield "negative_prompt", "this model's guidance is distilled. Remove it"
    lacks_negative = settings.get("negative_prompt") is None and "negative_prompt" not in axes
    if settings.get("true_cfg_scale", 0) > 1 and lacks_negative:
        yield "true_cfg_scale", 'there is no negative_prompt. Add one; " " will do'
    if settings.get("guidance_scale", 0) > 1:
        needs_embedding = pipeline in ("FluxPipeline", "QwenImagePipeline")
        if needs_embedding and not read_config("transformer/config.json").get("guidance_embeds"):
            yield "guidance_scale", "this model has no guidance embedding. Use true_cfg_scale"
        if index.get("is_distilled"):
            yield "guidance_scale", "this model is distilled. Remove it"
    if settings.get("eta") and "scheduler" not in axes:
        step = signatures.get(f"{scheduler}.step")
        if step is not None and "eta" not in step:
            yield "eta", f"{scheduler} has none. Use DDIMScheduler"
    if settings.get("clean_caption") and not (find_spec("ftfy") and find_spec("bs4")):
        yield "clean_caption", "it needs ftfy and beautifulsoup4. Install them"
    if "max_sequence_length" in settings and pipeline == "LuminaPipeline":
        yield "max_sequence_length", "it always reads 256 tokens. Remove it"
    for custom in ("timesteps", "sigmas"):
        if settings.get(custom) and {"steps", "num_inference_steps"} & {
            *model.entry.settings,
            *axes,
        }:
            yield "num_inference_steps", f"{custom} sets the steps. Remove one"
