"""Random sequences of checkpoint forms on one worker, against weights merged independently."""

import copy
import json
import random

import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny_models
from tests.support.generation import (
    are_pixels_close,
    create_spec,
    generate_pixels,
    generate_reference_pixels,
)
from tests.support.pipeline_families import FAMILIES, SIZE
from tiif_ray.generators.diffusers.preflight import validate_checkpoint

RANK, ALPHA = 2, 6

# Each function trains `pipeline` in place, saves the checkpoint, and may return entry keys.


def get_denoiser(pipeline):
    name = "unet" if "unet" in pipeline.components else "transformer"
    return name, pipeline.components[name]


def merge_random_lora(module, rng, scale, key_format):
    """Add `scale * up @ down` to some linear layers, and return those matrices."""
    layers = [(n, m) for n, m in module.named_modules() if type(m) is torch.nn.Linear]
    # Hunyuan's pooler reads its layers' weights directly, so PEFT cannot train a LoRA on them.
    layers = [(name, layer) for name, layer in layers if "pooler" not in name]
    state = {}
    for name, layer in rng.sample(layers, len(layers) // 2):
        down, up = torch.randn(RANK, layer.in_features), torch.randn(layer.out_features, RANK) / 50
        layer.weight.data += scale * up @ down
        state |= {key_format(name, "A"): down, key_format(name, "B"): up}
    return state


def save_component(pipeline, path, rng):
    name = rng.choice([get_denoiser(pipeline)[0], "vae", "text_encoder"])
    tiny_models.perturb_weights(pipeline.components[name], rng.getrandbits(30)).save_pretrained(
        path / name
    )


def save_whole_pipeline(pipeline, path, rng):
    tiny_models.perturb_weights(get_denoiser(pipeline)[1], rng.getrandbits(30))
    pipeline.save_pretrained(path)


def save_wrapped_state_dict(pipeline, path, rng):
    name, denoiser = get_denoiser(pipeline)
    state = tiny_models.perturb_weights(denoiser, rng.getrandbits(30)).state_dict()
    prefix = rng.choice(["", "module.", "_orig_mod.", f"{name}.", "model.diffusion_model."])
    torch.save({"state_dict": {prefix + key: t for key, t in state.items()}}, path / "model.pt")


def save_diffusers_lora(pipeline, path, rng):
    state = {}
    for component in (get_denoiser(pipeline)[0], "text_encoder"):
        key_format = f"{component}.{{}}.lora_{{}}.weight".format
        state |= merge_random_lora(pipeline.components[component], rng, 1, key_format)
    save_file(state, path / "pytorch_lora_weights.safetensors")


def save_lora_with_alpha_tensors(pipeline, path, rng):
    denoiser = get_denoiser(pipeline)[1]
    state = merge_random_lora(denoiser, rng, ALPHA / RANK, "{}.lora_{}.weight".format)
    state |= {f"{key.partition('.lora_')[0]}.alpha": torch.tensor(ALPHA) for key in state}
    save_file(state, path / "lora.safetensors")


def save_lora_with_full_weight(pipeline, path, rng):
    name, denoiser = get_denoiser(pipeline)
    key, weight = list(denoiser.named_parameters())[-2]
    weight.data += torch.randn_like(weight) / 5
    state = {f"{name}.{key}": weight.data.clone()}
    state |= merge_random_lora(denoiser, rng, 1, f"{name}.{{}}.lora_{{}}.weight".format)
    save_file(state, path / "lora.safetensors")


def save_kohya_lora(pipeline, path, rng):
    def format_key(name, side):
        return f"lora_unet_{name.replace('.', '_')}.lora_{'down' if side == 'A' else 'up'}.weight"

    state = merge_random_lora(get_denoiser(pipeline)[1], rng, ALPHA / RANK, format_key)
    state |= {f"{key.partition('.')[0]}.alpha": torch.tensor(float(ALPHA)) for key in state}
    save_file(state, path / "kohya.safetensors")


def save_peft_directory(pipeline, path, rng):
    key_format = "base_model.model.{}.lora_{}.weight".format
    state = merge_random_lora(get_denoiser(pipeline)[1], rng, ALPHA / RANK, key_format)
    save_file(state, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
    (path / "adapter_config.json").write_text(json.dumps(config))


def save_add_adapter_state_dict(pipeline, path, rng):
    denoiser = tiny_models.perturb_weights(get_denoiser(pipeline)[1], rng.getrandbits(30))
    state = copy.deepcopy(denoiser.state_dict())
    lora = merge_random_lora(denoiser, rng, ALPHA / RANK, "{}.lora_{}.default.weight".format)
    for key in list(state):
        layer_name, _, parameter_name = key.rpartition(".")
        if f"{layer_name}.lora_A.default.weight" in lora:
            state[f"{layer_name}.base_layer.{parameter_name}"] = state.pop(key)
    save_file(state | lora, path / "model.safetensors")
    return {"lora_alpha": ALPHA}


FORMS = [
    save_component,
    save_whole_pipeline,
    save_wrapped_state_dict,
    save_diffusers_lora,
    save_lora_with_alpha_tensors,
    save_lora_with_full_weight,
    save_kohya_lora,
    save_peft_directory,
    save_add_adapter_state_dict,
]
QUICK_FAMILIES = ("flux",)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.slow)
        for name in FAMILIES
    ],
)
def test_worker_images_do_not_depend_on_earlier_checkpoints(family, runner, tmp_path):
    create_pipeline, settings, *_ = FAMILIES[family]
    settings, rng = SIZE | settings, random.Random(family)
    base = tiny_models.build_pipeline(create_pipeline)
    base.save_pretrained(tmp_path / "base")
    base_entry = {"model": tmp_path / "base", "settings": settings}
    cases = [(create_spec(**base_entry), generate_reference_pixels(base, **settings))]
    for save in FORMS:
        pipeline, path = tiny_models.build_pipeline(create_pipeline), tmp_path / save.__name__
        path.mkdir()
        keys = save(pipeline, path, rng) or {}
        spec = create_spec(checkpoints=path, **base_entry, **keys)
        validate_checkpoint(spec)
        cases.append((spec, generate_reference_pixels(pipeline, **settings)))
        assert not are_pixels_close(cases[-1][1], cases[0][1]), save.__name__

    for spec, expected in rng.sample(2 * cases, 2 * len(cases)):
        runner.prefetch(rng.choice(cases)[0])
        assert are_pixels_close(generate_pixels(runner, spec), expected), spec.model.checkpoint
