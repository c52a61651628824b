"""Everything that a checkpoint holds beside its main weights is applied, or is rejected."""

import copy
import re

import peft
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
from tiif_ray.errors import InputError, ModelError
from tiif_ray.generators.devices import DeviceManager
from tiif_ray.generators.diffusers.loading import resolve_layout
from tiif_ray.generators.diffusers.preflight import validate_checkpoint

SETTINGS = {"num_inference_steps": 2}
LAYER = "mid_block.attentions.0.transformer_blocks.0.attn1.to_v"


@pytest.fixture
def pipeline():
    return tiny_models.build_pipeline(tiny_models.create_sd)


def add_prefix(prefix, module):
    return {prefix + key: tensor for key, tensor in module.state_dict().items()}


def write_tensors(path, state):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)


def create_lora(module, layer_name, prefix=""):
    out_features, in_features = module.get_submodule(layer_name).weight.shape
    return {
        f"{prefix}{layer_name}.lora_A.weight": torch.randn(2, in_features),
        f"{prefix}{layer_name}.lora_B.weight": torch.randn(out_features, 2),
    }


def wrap_with_peft(module, **options):
    options = {"target_modules": ["to_v"], "r": 2, "lora_alpha": 6} | options
    return peft.get_peft_model(module, peft.LoraConfig(init_lora_weights=False, **options)).eval()


def assert_applied(runner, pipeline, settings=SETTINGS, weights=None, **entry):
    spec = create_spec(settings=settings | ({"weights": weights} if weights else {}), **entry)
    validate_checkpoint(spec)
    expected = generate_reference_pixels(pipeline, **settings)
    assert are_pixels_close(generate_pixels(runner, spec), expected)
    base = create_spec(model=entry["model"], settings=settings)
    assert not are_pixels_close(generate_pixels(runner, base), expected)
    return spec


def assert_rejected(runner, spec, cause):
    for load in (validate_checkpoint, lambda spec: generate_pixels(runner, spec)):
        with pytest.raises(ModelError, match=cause):
            load(spec)


WRITERS = {
    "file": lambda pipeline, path: write_tensors(path / "model.pt", pipeline.unet.state_dict()),
    "component": lambda pipeline, path: pipeline.unet.save_pretrained(path),
    "components": lambda pipeline, path: pipeline.unet.save_pretrained(path / "unet"),
    "nested": lambda pipeline, path: pipeline.unet.save_pretrained(path / "model"),
    "peft": lambda pipeline, path: wrap_with_peft(pipeline.unet).save_pretrained(path),
    "whole": lambda pipeline, path: pipeline.save_pretrained(path),
}


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("file", "optim.pt"),
        ("file", "scheduler.pth"),
        ("file", "global_step5/mp_rank_00_model_states.pt"),
        ("nested", "optim/state.pt"),
        ("components", "checkpoint-5/model.safetensors"),
        ("peft", "old/adapter_model.safetensors"),
        ("components", "ema/ema_model.pt"),
    ],
)
def test_training_state_beside_weights_keeps_the_key(form, name, runner, base, pipeline, tmp_path):
    if form != "peft":
        tiny_models.perturb_weights(pipeline.unet, 1)
    WRITERS[form](pipeline, tmp_path)
    write_tensors(tmp_path / name, {"state.step": torch.ones(1)})
    spec = assert_applied(runner, pipeline, model=base, checkpoints=tmp_path)
    assert "loader" not in spec.identity


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("file", "lora/adapter.safetensors"),
        ("component", "lora.pt"),
        ("component", "text_encoder/model.safetensors"),
        ("components", "pytorch_lora_weights.safetensors"),
        ("peft", "non_lora_trainables.bin"),
        ("peft", "text_encoder/model.safetensors"),
        ("whole", "pytorch_lora_weights.safetensors"),
    ],
)
def test_other_weights_are_rejected_under_a_new_key(form, name, runner, base, pipeline, tmp_path):
    write_tensors(tmp_path / name, create_lora(pipeline.unet, LAYER))
    WRITERS[form](pipeline, tmp_path)
    spec = create_spec(model=base, checkpoints=tmp_path)
    assert spec.identity["loader"] == 2
    assert_rejected(runner, spec, name.partition("/")[0])


@pytest.mark.parametrize("form", ["component", "peft"])
def test_scheduler_is_applied_beside_any_layout(form, runner, base, pipeline, tmp_path):
    scheduler = pipeline.scheduler
    pipeline.scheduler = scheduler.from_config(scheduler.config, prediction_type="v_prediction")
    pipeline.scheduler.save_pretrained(tmp_path / "scheduler")
    WRITERS[form](pipeline, tmp_path)
    assert_applied(runner, pipeline, model=base, checkpoints=tmp_path)


def test_ema_file_in_a_component_directory_must_be_selected(runner, base, pipeline, tmp_path):
    pipeline.unet.save_pretrained(tmp_path)
    write_tensors(tmp_path / "ema.pt", tiny_models.perturb_weights(pipeline.unet, 1).state_dict())
    with pytest.raises(InputError, match="`weights`"):
        create_spec(model=base, checkpoints=tmp_path)
    assert_applied(runner, pipeline, model=base, checkpoints=tmp_path, weights="ema")


def test_sample_directories_are_not_weight_sets(base, pipeline, tmp_path):
    pipeline.unet.save_pretrained(tmp_path / "unet")
    for name in ("samples", "samples_ema"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").touch()
    assert "loader" not in create_spec(model=base, checkpoints=tmp_path).identity


@pytest.mark.parametrize("raw_prefix", ["model.", "unet."])
def test_ema_keeps_the_other_components_of_its_file(raw_prefix, runner, base, pipeline, tmp_path):
    state = add_prefix(raw_prefix, copy.deepcopy(pipeline.unet))
    state |= add_prefix("model_ema.", tiny_models.perturb_weights(pipeline.unet, 1))
    state |= add_prefix("first_stage_model.", tiny_models.perturb_weights(pipeline.vae, 2))
    torch.save(state, path := tmp_path / "all.ckpt")
    spec = assert_applied(runner, pipeline, model=base, checkpoints=path, weights="ema")
    assert spec.identity["loader"] == 2


def test_matrix_beside_a_container_is_not_a_counter(runner, base, pipeline, tmp_path):
    state = {"model": pipeline.unet.state_dict(), "null_embedding": torch.ones(4, 8)}
    torch.save(state, tmp_path / "model.pt")
    assert_rejected(runner, create_spec(model=base, checkpoints=tmp_path), "null_embedding")


def test_fp8_loads_only_without_scales(runner, base, pipeline, tmp_path):
    state = tiny_models.perturb_weights(pipeline.unet, 1).state_dict()
    state = {key: tensor.to(torch.float8_e4m3fn) for key, tensor in state.items()}
    pipeline.unet.load_state_dict(state)
    save_file(state, path := tmp_path / "plain.safetensors")
    assert_applied(runner, pipeline, model=base, checkpoints=path)
    save_file(state | {"conv_in.scale": torch.ones(1)}, path := tmp_path / "scaled.safetensors")
    assert_rejected(runner, create_spec(model=base, checkpoints=path, unexpected_keys="*"), "FP8")


def test_missing_keys_cannot_leave_a_whole_pipeline_random(runner, pipeline, tmp_path):
    pipeline.save_pretrained(tmp_path)
    state = {k: v for k, v in pipeline.text_encoder.state_dict().items() if "fc1" not in k}
    save_file(state, tmp_path / "text_encoder/model.safetensors")
    assert_rejected(runner, create_spec(checkpoints=tmp_path, missing_keys="*fc1*"), "fc1")


@pytest.mark.parametrize(
    ("state", "metadata"),
    [
        ({"blocks.0.cross_attn.q_norm.weight": torch.ones(1)}, None),
        ({"lora_unet_a.lora_down.weight": torch.ones(1)}, {"modelspec.prediction_type": "v"}),
    ],
)
def test_key_changes_if_format_1_ignored_part_of_a_file(state, metadata, base, tmp_path):
    save_file(state, path := tmp_path / "model.safetensors", metadata)
    assert create_spec(model=base, checkpoints=path).identity["loader"] == 2


@pytest.mark.parametrize(
    ("component", "options"),
    [
        ("unet", {"modules_to_save": ["conv_out"]}),
        ("unet", {"target_modules": ["conv1", "proj_in"], "bias": "all"}),
        ("unet", {"target_modules": ["to_out.0"], "lora_bias": True}),
        ("text_encoder", {"target_modules": ["token_embedding", "q_proj"]}),
    ],
)
@pytest.mark.parametrize("form", ["directory", "state_dict"])
def test_peft_options_equal_peft_model(form, component, options, runner, base, pipeline, tmp_path):
    model = wrap_with_peft(pipeline.components[component], **options)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20 * parameter.requires_grad
    if form == "directory":
        model.save_pretrained(tmp_path)
    else:
        torch.save(model.state_dict(), tmp_path / "model.pt")
    entry = {"model": base, "checkpoints": tmp_path, "component": component, "lora_alpha": 6}
    assert_applied(runner, pipeline, **entry)


def test_lora_that_the_model_would_bypass_is_rejected(runner, tmp_path):
    pipeline = tiny_models.build_pipeline(tiny_models.create_hunyuan)
    pipeline.save_pretrained(tmp_path / "base")
    lora = create_lora(pipeline.transformer, "time_extra_emb.pooler.q_proj")
    save_file(lora, path := tmp_path / "lora.safetensors")
    assert_rejected(runner, create_spec(model=tmp_path / "base", checkpoints=path), "no effect")


@pytest.mark.parametrize("layout", ["kohya", "bfl"])
def test_flux_lora_in_the_original_layout_keeps_its_alpha(layout, runner, tmp_path):
    pipeline = tiny_models.build_pipeline(tiny_models.create_flux)
    pipeline.save_pretrained(tmp_path / "base")
    block, state = pipeline.transformer.transformer_blocks[0], {}
    for name, layers in {
        "double_blocks.0.img_attn.qkv": [block.attn.to_q, block.attn.to_k, block.attn.to_v],
        "double_blocks.0.img_mlp.2": [block.ff.net[2]],
    }.items():
        down = torch.randn(2, layers[0].in_features)
        ups = [torch.randn(layer.out_features, 2) / 5 for layer in layers]
        for layer, up in zip(layers, ups, strict=True):
            layer.weight.data += 3 * up @ down
        name = (
            f"lora_unet_{name.replace('.', '_')}"
            if layout == "kohya"
            else f"diffusion_model.{name}"
        )
        state |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": torch.cat(ups)}
        state[f"{name}.alpha"] = torch.tensor(6.0)
    save_file(state, path := tmp_path / "lora.safetensors")
    settings = SIZE | FAMILIES["flux"][1]
    assert_applied(runner, pipeline, settings, model=tmp_path / "base", checkpoints=path)


def convert_to_open_clip(encoder):
    state = {key.removeprefix("text_model."): value for key, value in encoder.state_dict().items()}
    for key in [key for key in state if ".q_proj." in key]:
        parts = [state.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        state[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if "text_projection.weight" in state:
        state["text_projection"] = state.pop("text_projection.weight").T.contiguous()
    for pattern, replacement in {
        r"embeddings.position_embedding.weight": "positional_embedding",
        r"embeddings.token": "token",
        r"encoder.layers": "transformer.resblocks",
        r"final_layer_norm": "ln_final",
        r"layer_norm": "ln_",
        r"self_attn": "attn",
        r"fc1": "c_fc",
        r"fc2": "c_proj",
    }.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state | {"logit_scale": torch.ones(())}


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_single_file_applies_its_open_clip_encoder(family, runner, tmp_path):
    pipeline = tiny_models.build_pipeline(FAMILIES[family][0])
    pipeline.save_pretrained(tmp_path / "base")
    encoder = pipeline.text_encoder if family == "sd" else pipeline.text_encoder_2
    original = convert_to_open_clip(tiny_models.perturb_weights(encoder, 1))
    if family == "sd":  # Stable Diffusion 2 uses neither the last block nor the projection.
        original["transformer.resblocks.23.ln_1.bias"] = torch.ones(1)
        original["text_projection"] = torch.ones(2 * [encoder.config.hidden_size])
    prefix = "cond_stage_model.model." if family == "sd" else "conditioner.embedders.1.model."
    state = {prefix + key: tensor for key, tensor in original.items()}
    state |= add_prefix("model.diffusion_model.", pipeline.unet)
    save_file(state, path := tmp_path / "all.safetensors")
    assert_applied(runner, pipeline, model=tmp_path / "base", checkpoints=path)


def test_sana_generates_with_mixed_component_dtypes(runner, tmp_path, monkeypatch):
    create_pipeline, settings, *_ = FAMILIES["sana"]
    pipeline, settings = tiny_models.build_pipeline(create_pipeline), SIZE | settings
    pipeline.save_pretrained(tmp_path)
    dtypes = {"text_encoder": torch.bfloat16, "vae": torch.bfloat16}
    monkeypatch.setattr(
        DeviceManager, "get_dtype", lambda self, entry, name=None: dtypes.get(name, torch.float16)
    )
    pixels = generate_pixels(runner, create_spec(model=tmp_path, settings=settings))
    assert abs(pixels - generate_reference_pixels(pipeline, **settings).astype(int)).mean() < 3


def test_training_options_in_a_config_are_not_a_difference(pipeline, tmp_path):
    for name, is_training in (("base", False), ("trained", True)):
        pipeline.unet.register_to_config(gradient_checkpointing=is_training)
        pipeline.save_pretrained(tmp_path / name)
    entry = {"model": tmp_path / "base", "checkpoints": tmp_path / "trained/unet"}
    spec = create_spec(**entry, missing_keys="*")
    assert resolve_layout(spec).overlays["unet"].parent == tmp_path / "trained/unet"
