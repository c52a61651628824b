"""LoRAs, and changing from one model to another without reloading or recompiling."""

import random
import shutil
import types

import accelerate
import peft
import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny_models
from tests.support.generation import (
    PROMPTS,
    SEEDS,
    are_pixels_close,
    create_spec,
    create_specs,
    generate_pixels,
    generate_reference_pixels,
)
from tiif_ray.backends import ResourceAllocation
from tiif_ray.errors import ModelError
from tiif_ray.generators.devices import DeviceManager
from tiif_ray.generators.diffusers import backend

SETTINGS = {"num_inference_steps": 2}


def create_lora_config(seed, rank=2, alpha=16, targets=("to_q", "to_v"), **options):
    torch.manual_seed(seed)
    return peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=list(targets), init_lora_weights=False, **options
    )


def save_peft_directory(
    path, seed, create_pipeline=tiny_models.create_sd, component="unet", **config
):
    """A pipeline that runs through PeftModel's own layers, and its adapter saved at `path`."""
    pipeline = tiny_models.build_pipeline(create_pipeline)
    peft.get_peft_model(
        getattr(pipeline, component), create_lora_config(seed, **config)
    ).eval().save_pretrained(path)
    return pipeline


def save_diffusers_lora(path, seed):
    """As diffusers' training scripts save one, here with a text encoder's too."""
    pipeline, saved = tiny_models.build_pipeline(tiny_models.create_sd), {}
    for name, targets in (("unet", ["to_k", "to_out.0"]), ("text_encoder", ["v_proj"])):
        config = create_lora_config(seed, rank=4, alpha=12, targets=targets)
        getattr(pipeline, name).add_adapter(config)
        saved[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipeline, name))
        saved[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(path, **saved)
    return pipeline


@pytest.fixture
def loaded_pipelines(monkeypatch):
    """The pipelines that were assembled."""
    pipelines, assemble = [], backend.loading.assemble_pipeline
    monkeypatch.setattr(
        backend.loading,
        "assemble_pipeline",
        lambda *a: pipelines.append(assemble(*a)) or pipelines[-1],
    )
    return pipelines


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_rslora": True},
        {"use_dora": True},
        {"alpha_pattern": {"to_v": 1}, "lora_dropout": 0.5},
    ],
)
def test_peft_directory_equals_peft_model(runner, base, tmp_path, config):
    expected = generate_reference_pixels(
        save_peft_directory(tmp_path / "lora", 1, **config), **SETTINGS
    )
    assert not are_pixels_close(
        expected,
        generate_reference_pixels(tiny_models.build_pipeline(tiny_models.create_sd), **SETTINGS),
    )
    assert are_pixels_close(
        generate_pixels(runner, create_spec(model=base, checkpoints=tmp_path, settings=SETTINGS)),
        expected,
    )


def test_lora_scale_multiplies_alpha(runner, base, tmp_path):
    save_peft_directory(tmp_path / "lora", 1, alpha=16)
    grid = {"lora_scale": [0.5, 0, 1]}
    for model in create_specs(
        model=base, checkpoints=tmp_path / "lora", settings=SETTINGS, grid=grid
    ):
        pipeline = save_peft_directory(
            tmp_path / "same", 1, alpha=16 * model.model.axes["lora_scale"]
        )
        assert are_pixels_close(
            generate_pixels(runner, model), generate_reference_pixels(pipeline, **SETTINGS)
        )


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offloaded_models_swap_and_scale_loras(runner, base, tmp_path, monkeypatch, offload):
    """accelerate's hooks run here as on a GPU, only from the CPU to the CPU."""
    monkeypatch.setattr(DeviceManager, "uses_gpu", lambda *_: True)
    monkeypatch.setattr(DeviceManager, "get_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(DeviceManager, "get_details", lambda *_: {})
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    hook = accelerate.cpu_offload  # diffusers would pass it cpu:0, which it takes for elsewhere.
    monkeypatch.setattr(
        accelerate, "cpu_offload", lambda model, _, **options: hook(model, "cpu", **options)
    )
    pipelines = {"peft": save_peft_directory(tmp_path / "peft", 1)}
    pipelines["unet"] = tiny_models.build_pipeline(tiny_models.create_sd)
    tiny_models.perturb_weights(pipelines["unet"].unet, 1).save_pretrained(tmp_path / "unet")
    entry = {"model": base, "offload": offload, "dtype": "float32", "settings": SETTINGS}
    for name in ("unet", "peft"):
        images = generate_pixels(runner, create_spec(checkpoints=tmp_path / name, **entry))
        assert are_pixels_close(images, generate_reference_pixels(pipelines[name], **SETTINGS))
    assert hasattr(runner._active_backend._loaded._pipeline.unet, "_hf_hook")
    halved = create_spec(checkpoints=tmp_path / "peft", grid={"lora_scale": [0.5]}, **entry)
    assert are_pixels_close(
        generate_pixels(runner, halved),
        generate_reference_pixels(save_peft_directory(tmp_path / "half", 1, alpha=8), **SETTINGS),
    )


def test_kohya_file_keeps_its_alpha(runner, base, tmp_path):
    pipeline = save_peft_directory(tmp_path / "peft", 1, alpha=6)
    state = {}
    for name, layer in pipeline.unet.named_modules():
        if hasattr(layer, "lora_A"):
            key = f"lora_unet_{name.replace('.', '_')}"
            state[f"{key}.lora_down.weight"] = layer.lora_A["default"].weight.data
            state[f"{key}.lora_up.weight"] = layer.lora_B["default"].weight.data
            state[f"{key}.alpha"] = torch.tensor(6.0)
    save_file(state, tmp_path / "kohya.safetensors")
    model = create_spec(model=base, checkpoints=tmp_path / "kohya.safetensors", settings=SETTINGS)
    assert are_pixels_close(
        generate_pixels(runner, model), generate_reference_pixels(pipeline, **SETTINGS)
    )


@pytest.mark.parametrize("create_pipeline", [tiny_models.create_flux, tiny_models.create_pixart])
def test_loras_reach_transformers_with_and_without_a_pipeline_loader(
    create_pipeline, runner, tmp_path
):
    settings = SETTINGS | {"width": 16, "height": 16, "max_sequence_length": 16}
    settings |= (
        {"use_resolution_binning": False} if create_pipeline is tiny_models.create_pixart else {}
    )
    tiny_models.build_pipeline(create_pipeline).save_pretrained(tmp_path / "base")
    pipeline = save_peft_directory(tmp_path / "peft", 1, create_pipeline, "transformer")
    names = ["peft"]
    if create_pipeline is tiny_models.create_flux:
        pipeline.transformer.save_lora_adapter(tmp_path / "own")
        names.append("own")
    expected = generate_reference_pixels(pipeline, **settings)
    for name in (*names, None):
        checkpoints = {"checkpoints": tmp_path / name} if name else {}
        images = generate_pixels(
            runner, create_spec(model=tmp_path / "base", settings=settings, **checkpoints)
        )
        assert are_pixels_close(images, expected) == bool(name)


def test_mismatched_lora_is_rejected(runner, base, tmp_path):
    from safetensors.torch import load_file

    save_peft_directory(tmp_path / "peft", 1)
    save_peft_directory(tmp_path / "flux", 1, tiny_models.create_flux, "transformer")
    save_diffusers_lora(tmp_path / "good", 1)
    state = load_file(tmp_path / "good" / "pytorch_lora_weights.safetensors")
    unmatched = {f"unet.nowhere.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}
    save_file(state | unmatched, tmp_path / "unmatched.safetensors")
    shutil.copy(tmp_path / "peft" / "adapter_model.safetensors", tmp_path / "bare.safetensors")
    for name in (
        "unmatched.safetensors",
        "bare.safetensors",
        "flux",
        "peft/adapter_model.safetensors",
    ):
        with pytest.raises(ModelError, match="LoRA"):
            generate_pixels(runner, create_spec(model=base, checkpoints=tmp_path / name))
    unchanged = generate_reference_pixels(
        tiny_models.build_pipeline(tiny_models.create_sd), **SETTINGS
    )
    assert are_pixels_close(
        generate_pixels(runner, create_spec(model=base, settings=SETTINGS)), unchanged
    )


def test_lora_scale_on_full_weights_is_an_error(runner, base):
    model = create_spec(model=base, checkpoints=base / "unet", settings={"lora_scale": 0.5})
    with pytest.raises(ModelError, match="not a LoRA"):
        generate_pixels(runner, model)


def test_any_order_of_checkpoints_gives_the_images_of_fresh_loads(
    runner, base, tmp_path, loaded_pipelines
):
    pipelines = {
        "peft": save_peft_directory(tmp_path / "peft", 1),
        "wider": save_peft_directory(tmp_path / "wider", 2, rank=4, targets=["to_k", "conv1"]),
        "diffusers": save_diffusers_lora(tmp_path / "diffusers", 3),
    }
    for seed, parts in enumerate((["unet"], ["text_encoder"], ["vae"], ["unet", "text_encoder"])):
        pipelines["+".join(parts)] = pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
        for part in parts:
            changed = tiny_models.perturb_weights(getattr(pipeline, part), seed)
            changed.save_pretrained(tmp_path / "+".join(parts) / part)
    pipelines["whole"] = tiny_models.build_pipeline(tiny_models.create_sd, seed=5)
    pipelines["whole"].save_pretrained(tmp_path / "whole")
    pipelines["file.pt"] = tiny_models.build_pipeline(tiny_models.create_sd)
    torch.save(
        tiny_models.perturb_weights(pipelines["file.pt"].unet, 9).state_dict(), tmp_path / "file.pt"
    )
    cases = [
        (
            create_spec(model=base, settings=SETTINGS),
            generate_reference_pixels(
                tiny_models.build_pipeline(tiny_models.create_sd), **SETTINGS
            ),
        )
    ] + [
        (
            create_spec(model=base, checkpoints=tmp_path / name, settings=SETTINGS),
            generate_reference_pixels(pipeline, **SETTINGS),
        )
        for name, pipeline in pipelines.items()
    ]
    assert len({images.tobytes() for _, images in cases}) == len(cases)

    order = random.Random(0)
    sequence = [case for _ in range(4) for case in order.sample(cases, len(cases))]
    for (model, expected), (next_spec, _) in zip(
        sequence, sequence[1:] + sequence[:1], strict=True
    ):
        runner.prefetch(order.choice([next_spec, next_spec, order.choice(cases)[0]]))
        assert are_pixels_close(generate_pixels(runner, model), expected), model.model.checkpoint
    assert len(loaded_pipelines) == 1


def test_different_architecture_is_reloaded(runner, base, tmp_path, loaded_pipelines):
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    pipeline.unet = tiny_models.create_unet(
        act_fn="relu"
    ).eval()  # The same shapes: only its config tells.
    pipeline.unet.save_pretrained(tmp_path)
    generate_pixels(runner, create_spec(model=base, settings=SETTINGS))
    images = generate_pixels(
        runner, create_spec(model=base, checkpoints=tmp_path, settings=SETTINGS)
    )
    assert (
        are_pixels_close(images, generate_reference_pixels(pipeline, **SETTINGS))
        and len(loaded_pipelines) == 2
    )


def test_checkpoint_overwritten_in_place_is_loaded_again(runner, base, tmp_path):
    for seed in (1, 2):
        pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
        tiny_models.perturb_weights(pipeline.unet, seed).save_pretrained(tmp_path)
        model = create_spec(model=base, checkpoints=tmp_path, settings=SETTINGS)
        assert are_pixels_close(
            generate_pixels(runner, model), generate_reference_pixels(pipeline, **SETTINGS)
        )


@pytest.mark.parametrize("warm", [True, False])
def test_prefetched_weights_survive_deletion_of_their_file(runner, base, tmp_path, warm):
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    tiny_models.perturb_weights(pipeline.unet, 1).save_pretrained(tmp_path / "next")
    first = create_spec(model=base, settings=SETTINGS)
    next_spec = create_spec(model=base, checkpoints=tmp_path / "next", settings=SETTINGS)
    generate_pixels(runner, first) if warm else runner.prefetch(first)
    runner.prefetch(next_spec)
    runner._prefetch_thread.submit(int).result()
    shutil.rmtree(tmp_path / "next")
    generate_pixels(runner, first)
    assert are_pixels_close(
        generate_pixels(runner, next_spec), generate_reference_pixels(pipeline, **SETTINGS)
    )


def test_prefetch_reuses_its_peak_memory_without_exceeding_it(base, monkeypatch):
    free = types.SimpleNamespace(available=1 << 40)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: free)
    engine = backend.DiffusersBackend(ResourceAllocation())
    model = create_spec(
        model=base, checkpoints=base / "unet" / "diffusion_pytorch_model.safetensors"
    )
    assert engine.prefetch_weights(model).resident_bytes
    free.available = 0
    waiting = engine.prefetch_weights(model)
    assert waiting.resident_bytes and not engine.prefetch_weights(model).resident_bytes


def test_embeddings_are_computed_once_for_a_sweep_of_a_few_step_model(
    runner, tmp_path, loaded_pipelines
):
    pipeline, encoded = tiny_models.build_pipeline(tiny_models.create_sd), []
    for step in (1, 2, 3):
        tiny_models.perturb_weights(pipeline.unet, step)
        pipeline.save_pretrained(tmp_path / f"step-{step}")
    first, *remaining = create_specs(
        checkpoints=tmp_path / "step-*", grid={"steps": [1, 2], "guidance": [2, 3]}
    )
    generate_pixels(runner, first)
    loaded_pipelines[0].text_encoder.register_forward_hook(lambda *_: encoded.append(1))
    for model in remaining:
        generate_pixels(runner, model)
    assert not encoded
    generate_pixels(runner, remaining[-1], ["a green ball"], [1])
    assert encoded


@pytest.fixture(params=["eager", pytest.param("inductor", marks=pytest.mark.soak)])
def get_graph_count(request, monkeypatch):
    """Counts the graphs that torch.compile captures."""
    from torch._dynamo.utils import counters

    compile_in_place = torch.nn.Module.compile
    monkeypatch.setattr(
        torch.nn.Module,
        "compile",
        lambda module, **_: compile_in_place(module, backend=request.param),
    )
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


def test_swapping_and_short_batches_recompile_nothing(runner, tmp_path, get_graph_count):
    settings = SETTINGS | {"width": 32, "height": 32, "use_resolution_binning": False}
    entry = {"model": tmp_path / "base", "settings": settings, "compile": True}
    tiny_models.build_pipeline(tiny_models.create_sana).save_pretrained(tmp_path / "base")
    counts = []
    for step in (1, 2, 3):
        pipeline = tiny_models.build_pipeline(tiny_models.create_sana)
        tiny_models.perturb_weights(pipeline.transformer, step).save_pretrained(
            tmp_path / f"step-{step}"
        )
        model, expected = (
            create_spec(checkpoints=tmp_path / f"step-{step}", **entry),
            generate_reference_pixels(pipeline, **settings),
        )
        assert are_pixels_close(generate_pixels(runner, model), expected)
        assert are_pixels_close(
            generate_pixels(runner, model, PROMPTS[1:], SEEDS[1:]), expected[1:]
        )
        counts.append(get_graph_count())
    assert runner.get_details()["batch_size"] == 2
    assert runner.get_details()["compiled"] and counts[0] > 0 and len(set(counts)) == 1

    counts = []
    for step, alpha, scale in ((1, 16, 1), (2, 8, 1), (2, 8, 0.5)):
        save_peft_directory(
            tmp_path / f"lora-{step}", step, tiny_models.create_sana, "transformer", alpha=alpha
        )
        pipeline = save_peft_directory(
            tmp_path / "same", step, tiny_models.create_sana, "transformer", alpha=alpha * scale
        )
        entry["settings"] = settings | {"lora_scale": scale}
        model = create_spec(checkpoints=tmp_path / f"lora-{step}", **entry)
        assert are_pixels_close(
            generate_pixels(runner, model), generate_reference_pixels(pipeline, **settings)
        )
        counts.append(get_graph_count())
    assert len(set(counts)) == 1
    entry["settings"] = settings
    assert are_pixels_close(
        generate_pixels(runner, create_spec(**entry)),
        generate_reference_pixels(tiny_models.build_pipeline(tiny_models.create_sana), **settings),
    )


def test_compile_failure_falls_back_to_eager(runner, base, monkeypatch, caplog):
    def broken(graph, inputs):
        raise OSError("no C compiler")

    compile_in_place = torch.nn.Module.compile
    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda m, **_: compile_in_place(m, backend=broken)
    )
    images = generate_pixels(runner, create_spec(model=base, settings=SETTINGS, compile=True))
    assert are_pixels_close(
        images,
        generate_reference_pixels(tiny_models.build_pipeline(tiny_models.create_sd), **SETTINGS),
    )
    assert "eager mode" in caplog.text and not runner.get_details()["compiled"]


def test_compile_policy_requires_enough_work():
    from tiif_ray.generators.diffusers.compilation import CompilePolicy

    compiler = CompilePolicy({"transformer": tiny_models.create_sana_denoiser()}, None)
    compiler.record_latency(0.5)
    compiler.maybe_compile(100)
    assert not compiler.is_active
    compiler.maybe_compile(5000)
    assert compiler.is_active


def test_swap_reloads_a_module_whose_weights_were_changed(runner, base, tmp_path, loaded_pipelines):
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    tiny_models.perturb_weights(pipeline.unet, 1).save_pretrained(tmp_path)
    generate_pixels(runner, create_spec(model=base, settings=SETTINGS))
    tiny_models.perturb_weights(loaded_pipelines[0].vae, 2)
    pixels = generate_pixels(
        runner, create_spec(model=base, checkpoints=tmp_path, settings=SETTINGS)
    )
    assert (
        are_pixels_close(pixels, generate_reference_pixels(pipeline, **SETTINGS))
        and len(loaded_pipelines) == 2
    )


def test_add_adapter_state_dict_requires_lora_alpha(runner, base, tmp_path):
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    pipeline.unet.add_adapter(create_lora_config(1, rank=2, alpha=4))
    save_file(pipeline.unet.state_dict(), tmp_path / "model.safetensors")
    entry = {"model": base, "checkpoints": tmp_path, "settings": SETTINGS}
    with pytest.raises(ModelError, match="lora_alpha"):
        generate_pixels(runner, create_spec(**entry))
    pixels = generate_pixels(runner, create_spec(**entry, lora_alpha=4))
    assert are_pixels_close(pixels, generate_reference_pixels(pipeline, **SETTINGS))


def test_lora_in_the_original_layout_is_converted_whole_or_rejected(runner, tmp_path):
    pipeline, torch_generator = (
        tiny_models.build_pipeline(tiny_models.create_sdxl),
        torch.Generator().manual_seed(0),
    )
    pipeline.save_pretrained(tmp_path / "base")
    down, up = (torch.randn(shape, generator=torch_generator) for shape in ((2, 8), (8, 2)))
    pipeline.unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_v.weight.data += (
        1.5 * up @ down
    )
    name = "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_v"
    state = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
    state[f"{name}.alpha"] = torch.tensor(3.0)
    save_file(state, tmp_path / "whole.safetensors")
    unknown = {key.replace("to_v", "to_x"): tensor.clone() for key, tensor in state.items()}
    save_file(state | unknown, tmp_path / "partial.safetensors")

    entry = {"model": tmp_path / "base", "settings": SETTINGS}
    spec = create_spec(checkpoints=tmp_path / "whole.safetensors", **entry)
    assert "loader" not in spec.identity
    assert are_pixels_close(
        generate_pixels(runner, spec), generate_reference_pixels(pipeline, **SETTINGS)
    )
    with pytest.raises(ModelError, match=r"to\.x"):
        generate_pixels(runner, create_spec(checkpoints=tmp_path / "partial.safetensors", **entry))


def test_ema_parameter_list_uses_the_base_buffers_after_any_checkpoint(runner, tmp_path):
    settings = SETTINGS | {"width": 16, "height": 16, "max_sequence_length": 16}
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd3)
    pipeline.save_pretrained(tmp_path / "base")
    denoiser = tiny_models.perturb_weights(pipeline.transformer, 1)
    torch.save({"ema": {"shadow_params": list(denoiser.parameters())}}, tmp_path / "ema.pt")
    buffers = {
        name: torch.randn_like(denoiser.get_buffer(name)) for name in ["pos_embed.pos_embed"]
    }
    torch.save(denoiser.state_dict() | buffers, tmp_path / "other.pt")

    entry = {"model": tmp_path / "base", "settings": settings}
    expected = generate_reference_pixels(pipeline, **settings)
    for name in ("other.pt", "ema.pt"):
        pixels = generate_pixels(runner, create_spec(checkpoints=tmp_path / name, **entry))
        assert are_pixels_close(pixels, expected) == (name == "ema.pt")
