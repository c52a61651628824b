"""Checkpoints in the forms that trainers write, each checked against plain diffusers."""

import argparse
import copy
import os
import pickle
import re

import diffusers
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.support import tiny_models
from tests.support.generation import (
    are_pixels_close,
    create_spec,
    create_specs,
    generate_pixels,
    generate_reference_pixels,
)
from tiif_ray.errors import InputError, ModelError
from tiif_ray.generators.diffusers.preflight import validate_checkpoint

SETTINGS = {"num_inference_steps": 2}


@pytest.fixture(scope="module")
def trained():
    """The raw and EMA UNets of a training run, and the images of each and of the base."""
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    images = {"base": generate_reference_pixels(pipeline, **SETTINGS)}
    unets = {
        name: tiny_models.perturb_weights(copy.deepcopy(pipeline.unet), n)
        for n, name in enumerate(("raw", "ema"))
    }
    for name, pipeline.unet in unets.items():
        images[name] = generate_reference_pixels(pipeline, **SETTINGS)
    assert not are_pixels_close(images["raw"], images["base"]) and not are_pixels_close(
        images["raw"], images["ema"]
    )
    return unets["raw"], unets["ema"], images


def assert_rejected(runner, spec, cause):
    """Both from the headers and by a worker."""
    for load in (validate_checkpoint, lambda spec: generate_pixels(runner, spec)):
        with pytest.raises(ModelError, match=cause):
            load(spec)


def add_prefix(prefix, module):
    return {prefix + key: tensor for key, tensor in module.state_dict().items()}


def get_optimizer_state(module):
    module = copy.deepcopy(module)
    optimizer = torch.optim.Adam(module.parameters())
    module.conv_in.weight.sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def save_pipeline(unet, path):
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    pipeline.unet = unet
    pipeline.save_pretrained(path)


def save_accelerate(unet, path):
    unet.save_pretrained(path / "unet")
    for name in ("optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
        (path / name).write_bytes(b"not read")


def save_shards(unet, path):
    unet.save_pretrained(path, max_shard_size="20KB")
    (path / "config.json").unlink()


def save_trainer_file(unet, path):
    saved = {
        "state_dict": add_prefix("module._orig_mod.", unet),
        "optimizer": get_optimizer_state(unet),
        "epoch": 3,
        "step": torch.tensor(500),
        "loss": np.float32(0.1),
        "args": argparse.Namespace(lr=1e-4),
        "rng_state": {"numpy": np.random.get_state(), "torch": torch.get_rng_state()},
    }
    torch.save(saved, path)


def save_distributed(unet, path):
    state = {"model": unet.state_dict(), "optim": get_optimizer_state(unet), "step": 5}
    dcp.save({"app": state}, checkpoint_id=path, no_dist=True)


def save_zero2(unet, path):
    (path / "pytorch_model").mkdir(parents=True)
    shapes = [{key: tensor.shape for key, tensor in unet.state_dict().items()}]
    state = {
        "module": unet.state_dict(),
        "param_shapes": shapes,
        "sparse_tensor_module_names": set(),
    }
    state["frozen_param_fragments"] = {"conv_in.bias": torch.zeros(8)}
    torch.save(state, path / "pytorch_model/mp_rank_00_model_states.pt")
    for name in ("pytorch_model/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "latest"):
        (path / name).write_bytes(b"not read")


def save_fsdp(unet, path):
    save_distributed(unet, path / "pytorch_model_fsdp_0")
    (path / "dl_state_dict.bin").write_bytes(b"not read")


def save_compiled_component(unet, path):
    unet.save_pretrained(path)
    save_file(add_prefix("_orig_mod.", unet), path / "diffusion_pytorch_model.safetensors")


FORMS = {
    "zero2": save_zero2,
    "compiled-component": save_compiled_component,
    "whole": save_pipeline,
    "component": lambda unet, path: unet.save_pretrained(path),
    "sharded-component": lambda unet, path: unet.save_pretrained(path, max_shard_size="20KB"),
    "accelerate": save_accelerate,
    "shards": save_shards,
    "plain.safetensors": lambda unet, path: save_file(unet.state_dict(), path),
    "nested.safetensors": lambda unet, path: save_file(add_prefix("unet.", unet), path),
    "ddp.pt": lambda unet, path: torch.save(add_prefix("module.", unet), path),
    "legacy.pt": lambda unet, path: torch.save(
        unet.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "trainer.pth": save_trainer_file,
    "lightning.ckpt": lambda unet, path: torch.save({"state_dict": add_prefix("net.", unet)}, path),
    "distributed": save_distributed,
    "fsdp": save_fsdp,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", FORMS)
def test_checkpoint_form_equals_diffusers_on_load_and_swap(form, runner, base, trained, tmp_path):
    raw, _, images = trained
    FORMS[form](raw, tmp_path / form)
    checkpoint = create_spec(model=base, checkpoints=tmp_path / form, settings=SETTINGS)
    validate_checkpoint(checkpoint)
    assert "loader" not in checkpoint.identity
    for model, name in (
        (checkpoint, "raw"),
        (create_spec(model=base, settings=SETTINGS), "base"),
    ) * 2:
        assert are_pixels_close(generate_pixels(runner, model), images[name])


def save_ema_directories(raw, ema, path):
    raw.save_pretrained(path / "unet")
    kind = diffusers.UNet2DConditionModel
    diffusers.EMAModel(ema.parameters(), model_cls=kind, model_config=ema.config).save_pretrained(
        path / "unet_ema"
    )


def save_ema_files(raw, ema, path):
    path.mkdir()
    save_file(raw.state_dict(), path / "model.safetensors")
    save_file(ema.state_dict(), path / "model_ema.safetensors")


def save_ema_without_dots(raw, ema, path):
    shadows = {f"model_ema.{k.replace('.', '')}": v for k, v in ema.state_dict().items()}
    counters = {"model_ema.decay": torch.tensor(0.99), "betas": torch.ones(4)}
    torch.save({"state_dict": add_prefix("model.", raw) | shadows | counters}, path)


EMA_FORMS = {
    "directories": save_ema_directories,
    "files": save_ema_files,
    "sana.pth": lambda raw, ema, path: torch.save(
        {"state_dict": raw.state_dict(), "state_dict_ema": ema.state_dict()}, path
    ),
    "flat.safetensors": lambda raw, ema, path: save_file(
        raw.state_dict() | add_prefix("ema.", ema), path
    ),
    "list.pt": lambda raw, ema, path: torch.save(
        {"model": raw.state_dict(), "ema": diffusers.EMAModel(ema.parameters()).state_dict()}, path
    ),
    "averaged.pt": lambda raw, ema, path: torch.save(
        {"model": raw.state_dict(), "ema": torch.optim.swa_utils.AveragedModel(ema).state_dict()},
        path,
    ),
    "ldm.ckpt": save_ema_without_dots,
    "distributed": lambda raw, ema, path: dcp.save(
        {"model": raw.state_dict(), "ema": ema.state_dict()}, checkpoint_id=path, no_dist=True
    ),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", EMA_FORMS)
def test_weights_setting_is_required_and_selects_ema_or_raw(form, runner, base, trained, tmp_path):
    raw, ema, images = trained
    EMA_FORMS[form](raw, ema, tmp_path / form)
    entry = {"model": base, "checkpoints": tmp_path / form, "settings": SETTINGS}
    # File names are visible to the driver, so that job never starts.
    with pytest.raises(
        InputError if form in ("directories", "files") else ModelError, match="`weights`"
    ):
        validate_checkpoint(create_spec(**entry))
    for model in create_specs(**entry, grid={"weights": ["ema", "raw"]}):
        assert are_pixels_close(generate_pixels(runner, model), images[model.model.axes["weights"]])


@pytest.mark.parametrize("form", ["component", "plain.safetensors", "trainer.pth"])
def test_weights_setting_rejects_a_missing_ema(form, runner, base, trained, tmp_path):
    FORMS[form](trained[0], tmp_path / form)
    with pytest.raises(ModelError, match="weights"):
        generate_pixels(
            runner,
            create_spec(model=base, checkpoints=tmp_path / form, settings={"weights": "ema"}),
        )


def convert_to_original_sana(denoiser):
    """The keys of SANA's own training code."""
    state = dict(denoiser.state_dict())
    for block in range(denoiser.config.num_layers):
        block_name = f"transformer_blocks.{block}"
        parts = [state.pop(f"{block_name}.attn1.to_{part}.weight") for part in "qkv"]
        state[f"blocks.{block}.attn.qkv.weight"] = torch.cat(parts)
        for kind in ("weight", "bias"):
            parts = [state.pop(f"{block_name}.attn2.to_{part}.{kind}") for part in "kv"]
            state[f"blocks.{block}.cross_attn.kv_linear.{kind}"] = torch.cat(parts)
    names = {
        "patch_embed": "x_embedder",
        "time_embed.emb.timestep_embedder.linear_1": "t_embedder.mlp.0",
        "time_embed.emb.timestep_embedder.linear_2": "t_embedder.mlp.2",
        "time_embed.linear": "t_block.1",
        "caption_projection.linear_": "y_embedder.y_proj.fc",
        "time_embed.timestep_embedder.linear_1": "t_embedder.mlp.0",
        "time_embed.timestep_embedder.linear_2": "t_embedder.mlp.2",
        "time_embed.guidance_embedder.linear_1": "cfg_embedder.mlp.0",
        "time_embed.guidance_embedder.linear_2": "cfg_embedder.mlp.2",
        "attn1.norm_q": "attn.q_norm",
        "attn1.norm_k": "attn.k_norm",
        "attn2.norm_q": "cross_attn.q_norm",
        "attn2.norm_k": "cross_attn.k_norm",
        "caption_norm": "attention_y_norm",
        "transformer_blocks": "blocks",
        "attn1.to_out.0": "attn.proj",
        "attn2.to_q": "cross_attn.q_linear",
        "attn2.to_out.0": "cross_attn.proj",
        "ff.conv_inverted": "mlp.inverted_conv.conv",
        "ff.conv_depth": "mlp.depth_conv.conv",
        "ff.conv_point": "mlp.point_conv.conv",
        "proj_out": "final_layer.linear",
    }
    for module_name, original_name in names.items():
        state = {key.replace(module_name, original_name): tensor for key, tensor in state.items()}
    state["final_layer.scale_shift_table"] = state.pop("scale_shift_table")
    if denoiser.config.guidance_embeds:
        state["logvar_linear.weight"] = torch.zeros(1, 16)
    return state | {"pos_embed": torch.zeros(1), "y_embedder.y_embedding": torch.zeros(1)}


SANA_VERSIONS = {
    "1.0": {},
    "1.5": {"qk_norm": "rms_norm_across_heads"},
    "sprint": {
        "kind": diffusers.SanaSprintPipeline,
        "scheduler": diffusers.SCMScheduler,
        "qk_norm": "rms_norm_across_heads",
        "guidance_embeds": True,
    },
}


@pytest.mark.parametrize("version", SANA_VERSIONS)
def test_original_sana_layout_is_converted_and_validated(version, runner, tmp_path):
    pipeline = tiny_models.build_pipeline(tiny_models.create_sana, **SANA_VERSIONS[version])
    pipeline.save_pretrained(tmp_path / "base")
    state = convert_to_original_sana(tiny_models.perturb_weights(pipeline.transformer, 1))
    settings = SETTINGS | {"width": 32, "height": 32, "use_resolution_binning": False}
    torch.save({"state_dict": state}, tmp_path / "epoch_1_step_5.pth")
    save_file(state | {"blocks.0.new.weight": torch.ones(2)}, tmp_path / "more.safetensors")

    entry = {"model": tmp_path / "base", "settings": settings}
    model = create_spec(checkpoints=tmp_path / "epoch_1_step_5.pth", **entry)
    validate_checkpoint(model)
    assert are_pixels_close(
        generate_pixels(runner, model), generate_reference_pixels(pipeline, **settings)
    )
    assert_rejected(
        runner, create_spec(checkpoints=tmp_path / "more.safetensors", **entry), r"blocks\.0\.new"
    )


def test_single_file_applies_all_components_unless_excluded(runner, base, trained, tmp_path):
    raw, _, images = trained
    names = {
        r"^conv_in": "input_blocks.0.0",
        r"^conv_norm_out": "out.0",
        r"^conv_out": "out.2",
        r"time_embedding.linear_1": "time_embed.0",
        r"time_embedding.linear_2": "time_embed.2",
        r"(resnets.\d).norm1": r"\1.in_layers.0",
        r"(resnets.\d).norm2": r"\1.out_layers.0",
        r"conv1": "in_layers.2",
        r"conv2": "out_layers.3",
        r"time_emb_proj": "emb_layers.1",
        r"conv_shortcut": "skip_connection",
        r"down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
        r"down_blocks.(\d).(\w+).0": lambda m: (
            f"input_blocks.{1 + 2 * int(m[1])}.{int(m[2] != 'resnets')}"
        ),
        r"mid_block.attentions.0": "middle_block.1",
        r"mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
        r"up_blocks.0.upsamplers.0": "output_blocks.1.1",
        r"up_blocks.(\d).(\w+).(\d)": lambda m: (
            f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}"
        ),
    }
    state = raw.state_dict()
    for module_name, original_name in names.items():
        state = {re.sub(module_name, original_name, key): tensor for key, tensor in state.items()}
    state = {f"model.diffusion_model.{key}": tensor for key, tensor in state.items()}
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    pipeline.unet = raw
    encoder = tiny_models.perturb_weights(pipeline.text_encoder, 3).state_dict()
    prefix = "cond_stage_model.transformer.text_model."
    remaining = {
        prefix + key.removeprefix("text_model."): tensor for key, tensor in encoder.items()
    }
    remaining |= {
        f"{prefix}embeddings.position_ids": torch.arange(12),
        "alphas_cumprod": torch.ones(9),
    }
    remaining |= add_prefix("first_stage_model.", tiny_models.perturb_weights(pipeline.vae, 4))
    save_file(state | remaining, tmp_path / "all.safetensors")

    entry = {"model": base, "checkpoints": tmp_path / "all.safetensors", "settings": SETTINGS}
    assert are_pixels_close(
        generate_pixels(runner, create_spec(**entry)),
        generate_reference_pixels(pipeline, **SETTINGS),
    )
    assert are_pixels_close(
        generate_pixels(runner, create_spec(**entry, unexpected_keys="*_stage_model.*")),
        images["raw"],
    )


def test_missing_and_unexpected_keys_are_rejected_unless_listed(runner, base, trained, tmp_path):
    raw, _, _ = trained
    state = {k: v for k, v in raw.state_dict().items() if not k.startswith("mid_block")}
    save_file(state | {"critic.head": torch.ones(2)}, tmp_path / "part.safetensors")
    save_file(raw.state_dict(), tmp_path / "full.safetensors")
    entry = {"model": base, "checkpoints": tmp_path / "part.safetensors", "settings": SETTINGS}

    with pytest.raises(ModelError, match=r"missing keys, such as mid_block.*critic\.head"):
        generate_pixels(runner, create_spec(**entry))
    with pytest.raises(ModelError, match="1 unexpected keys"):
        generate_pixels(runner, create_spec(**entry, missing_keys="mid_block.*"))
    generate_pixels(runner, create_spec(**entry | {"checkpoints": tmp_path / "full.safetensors"}))
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    pipeline.unet.load_state_dict(
        state, strict=False
    )  # The rest is the base's, and not the last's.
    named = create_spec(**entry, missing_keys="mid_block.*", unexpected_keys="critic.*")
    assert are_pixels_close(
        generate_pixels(runner, named), generate_reference_pixels(pipeline, **SETTINGS)
    )


def test_checkpoint_is_never_scored_as_the_base_model(runner, base, tmp_path):
    save_file({"other.weight": torch.ones(2)}, tmp_path / "other.safetensors")
    anything = {"missing_keys": "*", "unexpected_keys": "*"}
    with pytest.raises(ModelError, match="holds no weight of UNet2DConditionModel"):
        generate_pixels(
            runner, create_spec(model=base, checkpoints=tmp_path / "other.safetensors", **anything)
        )


def test_component_without_a_base_model_raises_input_error(trained, tmp_path):
    trained[0].save_pretrained(tmp_path / "step-1")
    with pytest.raises(InputError, match="Give its base as model or preset"):
        create_specs(checkpoints=tmp_path / "step-*")


def create_edited_writer(change):
    def write(unet, path):
        state = copy.deepcopy(unet.state_dict())
        change(state)
        if path.suffix:
            save_file(state, path)
        else:
            unet.save_pretrained(path)
            save_file(state, path / "diffusion_pytorch_model.safetensors")

    return write


def create_truncated_writer(form):
    def write(unet, path):
        FORMS[form](unet, path)
        file = path if path.is_file() else next(path.rglob("diffusion*.safetensors"))
        os.truncate(file, file.stat().st_size // 2)

    return write


def save_with_unknown_component(unet, path):
    unet.save_pretrained(path / "unet")
    unet.save_pretrained(path / "controlnet")


INVALID_FORMS = {
    "nan.safetensors": (
        create_edited_writer(lambda s: s["conv_in.bias"].fill_(torch.nan)),
        "NaN.*conv_in.bias",
    ),
    "nan": (
        create_edited_writer(lambda s: s["conv_in.bias"].fill_(torch.nan)),
        "NaN.*conv_in.bias",
    ),
    "shape.safetensors": (
        create_edited_writer(lambda s: s.update({"conv_in.bias": torch.ones(1)})),
        "shape",
    ),
    "shape": (
        create_edited_writer(lambda s: s.update({"conv_in.bias": torch.ones(1)})),
        "conv_in.bias",
    ),
    "missing": (create_edited_writer(lambda s: s.pop("conv_in.bias")), "1 missing keys"),
    "extra": (
        create_edited_writer(lambda s: s.update({"new.bias": torch.ones(1)})),
        "1 unexpected keys",
    ),
    "truncated.safetensors": (
        create_truncated_writer("plain.safetensors"),
        "truncated.safetensors",
    ),
    "truncated.pt": (create_truncated_writer("ddp.pt"), "truncated.pt"),
    "truncated": (create_truncated_writer("whole"), "truncated"),
    "zero3.safetensors": (
        create_edited_writer(lambda s: s.update(dict.fromkeys(s, torch.empty(0)))),
        "ZeRO-3",
    ),
    "int8.safetensors": (
        create_edited_writer(lambda s: s.update({"conv_in.bias": torch.ones(8).char()})),
        "quantised",
    ),
    "fp8.safetensors": (
        create_edited_writer(lambda s: s.update({"conv_in.weight_scale": torch.ones(())})),
        "FP8",
    ),
    "fp8": (
        create_edited_writer(lambda s: s.update({"conv_in.weight_scale": torch.ones(())})),
        "FP8",
    ),
    "loha.safetensors": (
        create_edited_writer(lambda s: s.update({"conv_in.hada_w1_a": torch.ones(1)})),
        "LoHa",
    ),
    "extra-component": (save_with_unknown_component, "controlnet"),
    "empty": (lambda unet, path: path.mkdir(), "holds no weights"),
}


@pytest.mark.parametrize("fault", INVALID_FORMS)
def test_invalid_checkpoint_is_rejected_without_affecting_the_next(
    fault, runner, base, trained, tmp_path
):
    write, cause = INVALID_FORMS[fault]
    write(trained[0], tmp_path / fault)
    if not fault.startswith("nan"):  # Values are not in the headers.
        with pytest.raises(ModelError, match=cause):
            validate_checkpoint(create_spec(model=base, checkpoints=tmp_path / fault))
    for batch_size in (1, 2):  # Cold, then warm, as an entry that is not yet known to be broken.
        broken = create_spec(model=base, checkpoints=tmp_path / fault, batch_size=batch_size)
        with pytest.raises(ModelError, match=cause):
            generate_pixels(runner, broken)
        assert are_pixels_close(
            generate_pixels(runner, create_spec(model=base, settings=SETTINGS)), trained[2]["base"]
        )


class CreateDirectory:
    """Unpickling it creates a directory."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_code_runs_only_with_allow_pickle(runner, base, trained, tmp_path):
    raw, _, images = trained
    torch.save(
        {"model": raw.state_dict(), "hook": CreateDirectory(tmp_path / "ran")}, tmp_path / "a.pt"
    )
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(CreateDirectory(tmp_path / "ran")))
    for name in ("a.pt", "dcp"):
        with pytest.raises(ModelError, match="set allow_pickle: true"):
            generate_pixels(runner, create_spec(model=base, checkpoints=tmp_path / name))
    assert not (tmp_path / "ran").exists()

    trusted = create_spec(
        model=base, checkpoints=tmp_path / "a.pt", settings=SETTINGS, allow_pickle=True
    )
    assert are_pixels_close(generate_pixels(runner, trusted), images["raw"])


def test_unexpected_keys_cannot_hide_quantisation(runner, base, trained, tmp_path):
    INVALID_FORMS["fp8.safetensors"][0](trained[0], path := tmp_path / "fp8.safetensors")
    assert_rejected(runner, create_spec(model=base, checkpoints=path, unexpected_keys="*"), "FP8")


@pytest.mark.parametrize("form", ["markers.safetensors", "metadata.safetensors", "directory"])
def test_checkpoint_is_sampled_with_its_own_prediction_type(form, runner, base, trained, tmp_path):
    pipeline, options = (
        tiny_models.build_pipeline(tiny_models.create_sd),
        {"prediction_type": "v_prediction"},
    )
    pipeline.unet, path = trained[0], tmp_path / form
    if form == "markers.safetensors":
        options["rescale_betas_zero_snr"] = True
        save_file(
            pipeline.unet.state_dict() | {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}, path
        )
    elif form == "metadata.safetensors":
        save_file(pipeline.unet.state_dict(), path, {"modelspec.prediction_type": "v"})
    pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, **options)
    if form == "directory":
        pipeline.unet.save_pretrained(path / "unet")
        pipeline.scheduler.save_pretrained(path / "scheduler")
    expected = generate_reference_pixels(pipeline, **SETTINGS)
    assert not are_pixels_close(expected, trained[2]["raw"])

    spec = create_spec(model=base, checkpoints=path, settings=SETTINGS)
    assert spec.identity["loader"] == 2  # Format 1 sampled it as epsilon.
    assert are_pixels_close(generate_pixels(runner, spec), expected)
    assert are_pixels_close(
        generate_pixels(runner, create_spec(model=base, settings=SETTINGS)), trained[2]["base"]
    )
