import json
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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
from tests.support.pipeline_families import FAMILIES, SHORT, SIZE, UNBINNED
from tiif_ray.config.presets import load_presets
from tiif_ray.errors import InputError, ItemError, ModelError
from tiif_ray.generators.diffusers.batch_size import (
    MAX_BATCH_SECONDS,
    MAX_BATCH_SIZE,
    choose_batch_size,
)
from tiif_ray.generators.diffusers.signatures import get_signatures
from tiif_ray.generators.registry import get_resource_request


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_and_cached_images_equal_the_plain_pipelines(family, runner, tmp_path):
    create_pipeline, settings, names, truncated_40, truncated_300 = FAMILIES[family]
    pipeline, settings = tiny_models.build_pipeline(create_pipeline), SIZE | settings
    pipeline.save_pretrained(tmp_path)
    model = create_spec(model=tmp_path, settings=settings)
    prompts, seeds = [*PROMPTS, "red " * 40, "blue " * 300], [*SEEDS, 13, 14]
    expected = generate_reference_pixels(pipeline, prompts, seeds, **settings)
    assert not are_pixels_close(expected[0], expected[1])

    for order in ([0, 1, 2, 3], [3, 1, 2, 0], [1]):  # After the first, embeddings are cached.
        results = runner.generate(
            model, [prompts[n] for n in order], [seeds[n] for n in order], expected_count=9
        )
        assert are_pixels_close(np.stack([result.image for result in results]), expected[order])
        assert [list(p.truncated) for p in results] == [
            [[], [], truncated_40, truncated_300][n] for n in order
        ]
        assert runner.get_details()["batch_size"] == 4
    for name in names:  # Their settings are ones that this class takes.
        assert (
            create_spec(preset=name, model=tmp_path).model.settings == load_presets()[name].settings
        )


def test_every_diffusion_preset_has_a_family_under_test():
    tested = {name for family in FAMILIES.values() for name in family[2]}
    assert tested == {
        name for name, preset in load_presets().items() if preset.backend == "diffusers"
    }


def test_each_kind_of_grid_axis_reaches_the_pipeline(runner, base):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    grid = {"scheduler": ["EulerDiscreteScheduler", None], "size": [16, "32x16"]}
    fixed = {"steps": 3, "guidance": 2, "prompt_prefix": "the ", "prompt_suffix": " blurry"}
    base_scheduler = pipeline.scheduler
    for model in create_specs(model=base, settings=fixed, grid=grid):
        euler = diffusers.EulerDiscreteScheduler.from_config(base_scheduler.config)
        pipeline.scheduler = euler if model.model.axes["scheduler"] else base_scheduler
        width = 16 if model.model.axes["size"] == 16 else 32
        texts = [f"the {prompt} blurry" for prompt in PROMPTS]
        expected = generate_reference_pixels(
            pipeline, texts, num_inference_steps=3, guidance_scale=2, width=width, height=16
        )
        assert are_pixels_close(generate_pixels(runner, model), expected)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"guidance_scal": 3}, "no setting 'guidance_scal'. Did you mean 'guidance_scale'"),
        ({"max_sequence_length": 256}, "no setting 'max_sequence_length'"),
        ({"num_images_per_prompt": 4}, "no setting 'num_images_per_prompt'"),
        ({"negative_prompt": "blurry", "guidance": 1}, "would ignore negative_prompt"),
        ({"eta": 1, "scheduler": "EulerDiscreteScheduler"}, "would ignore eta"),
        ({"steps": 4, "timesteps": [900, 10]}, "would ignore num_inference_steps"),
        ({"scheduler": "EulerDiscrete"}, "Did you mean 'EulerDiscreteScheduler'"),
        ({"scheduler": {"name": "DDIMScheduler", "shift": 3}}, "DDIMScheduler has no setting"),
        ({"lora_scale": 0.5}, "no effect without checkpoints"),
        ({"steps": "20"}, "num_inference_steps"),
        ({"negative_prompt": False}, "negative_prompt"),
    ],
)
def test_ignored_setting_is_rejected_before_loading(base, settings, cause):
    with pytest.raises(InputError, match=cause):
        create_spec(model=base, settings=settings)


def test_grid_may_include_a_point_without_guidance(base):
    grid = {"guidance": [1, 4]}
    assert len(create_specs(model=base, settings={"negative_prompt": "blurry"}, grid=grid)) == 2


@pytest.mark.parametrize(
    "settings", [{"guidance": 3.5}, {"negative_prompt": "blurry"}, {"true_cfg_scale": 4}]
)
def test_flux_schnell_rejects_guidance(tmp_path, settings):
    tiny_models.build_pipeline(tiny_models.create_flux, guidance_embeds=False).save_pretrained(
        tmp_path
    )
    with pytest.raises(InputError, match="would ignore"):
        create_spec(model=tmp_path, settings=settings)


def test_size_that_the_pipeline_replaces_is_an_error(runner, tmp_path):
    tiny_models.build_pipeline(tiny_models.create_flux).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="height=18"):
        generate_pixels(
            runner, create_spec(model=tmp_path, settings={"size": 18, "steps": 1} | SHORT)
        )


def test_noise_from_the_global_generator_still_follows_each_seed(runner, tmp_path):
    tiny_models.build_pipeline(tiny_models.create_sd3).save_pretrained(tmp_path)
    scheduler = {"name": "FlowMatchEulerDiscreteScheduler", "stochastic_sampling": True}
    settings = SIZE | SHORT | {"num_inference_steps": 5}
    model = create_spec(model=tmp_path, settings=settings | {"scheduler": scheduler})
    batched = generate_pixels(runner, model)
    assert are_pixels_close(batched[1:], generate_pixels(runner, model, PROMPTS[1:], SEEDS[1:]))
    assert not are_pixels_close(
        batched, generate_pixels(runner, create_spec(model=tmp_path, settings=settings))
    )


def test_sana_sprint_takes_other_step_counts_than_two(runner, tmp_path):
    pipeline = tiny_models.build_pipeline(tiny_models.create_sana_sprint)
    pipeline.save_pretrained(tmp_path)
    settings = SIZE | UNBINNED | SHORT | {"num_inference_steps": 4}
    expected = generate_reference_pixels(pipeline, intermediate_timesteps=None, **settings)
    assert are_pixels_close(
        generate_pixels(runner, create_spec(model=tmp_path, settings=settings)), expected
    )


def test_directories_of_old_diffusers_releases_load_and_are_restored(runner, tmp_path):
    """As PixArt and Stable Diffusion 1.5 are published: a class and VAE weights since renamed."""
    from safetensors.torch import save_file

    pipeline, settings = tiny_models.build_pipeline(tiny_models.create_pixart), SIZE | UNBINNED
    pipeline.save_pretrained(tmp_path / "base")
    for name in ("model_index.json", "transformer/config.json"):
        file = tmp_path / "base" / name
        file.write_text(file.read_text().replace("PixArtTransformer2DModel", "Transformer2DModel"))
    state = pipeline.vae.state_dict()
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        state = {key.replace(new, old): tensor for key, tensor in state.items()}
    save_file(state, tmp_path / "base/vae/diffusion_pytorch_model.safetensors")
    published, expected = (
        create_spec(model=tmp_path / "base", settings=settings),
        generate_reference_pixels(pipeline, **settings),
    )
    tiny_models.perturb_weights(pipeline.vae, 1).save_pretrained(tmp_path / "vae")
    tuned = create_spec(model=tmp_path / "base", checkpoints=tmp_path / "vae", settings=settings)
    assert are_pixels_close(generate_pixels(runner, published), expected)
    assert are_pixels_close(
        generate_pixels(runner, tuned), generate_reference_pixels(pipeline, **settings)
    )
    assert are_pixels_close(generate_pixels(runner, published), expected)


def test_lumina_loads_under_the_class_name_it_was_published_with(runner, tmp_path):
    pipeline, index = (
        tiny_models.build_pipeline(tiny_models.create_lumina),
        tmp_path / "model_index.json",
    )
    pipeline.save_pretrained(tmp_path)
    index.write_text(index.read_text().replace("LuminaPipeline", "LuminaText2ImgPipeline"))
    settings = SIZE | {"negative_prompt": "a blurry red dog on a blurry ball"}
    assert are_pixels_close(
        generate_pixels(runner, create_spec(model=tmp_path, settings=settings)),
        generate_reference_pixels(pipeline, **settings),
    )


def test_safety_checker_block_is_a_refusal(runner, tmp_path):
    import transformers
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    vision = {**tiny_models.LAYERS, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision))
    checker.concept_embeds_weights.fill_(-2)  # Everything is above this threshold.
    extractor = transformers.CLIPImageProcessor(size=8, crop_size=8)
    pipeline = tiny_models.build_pipeline(
        tiny_models.create_sd, safety_checker=checker, feature_extractor=extractor
    )
    pipeline.save_pretrained(tmp_path)

    checked = create_spec(model=tmp_path, settings=SIZE)
    (result,) = runner.generate(checked, ["a cat"], [1], expected_count=1)
    assert result.image is None and "safety checker" in result.refusal
    unchecked = create_spec(model=tmp_path, settings=SIZE, safety_checker=False)
    assert generate_pixels(runner, unchecked).any() and unchecked.identity != checked.identity


def test_no_watermark_is_added_where_its_library_is_installed(runner, tmp_path, monkeypatch):
    from diffusers.pipelines.stable_diffusion_xl import pipeline_stable_diffusion_xl as source

    class Marker:
        def apply_watermark(self, images):
            return -images

    pipeline = tiny_models.build_pipeline(tiny_models.create_sdxl)
    pipeline.save_pretrained(tmp_path)
    monkeypatch.setattr(source, "is_invisible_watermark_available", lambda: True)
    monkeypatch.setattr(source, "StableDiffusionXLWatermarker", Marker, raising=False)
    assert are_pixels_close(
        generate_pixels(runner, create_spec(model=tmp_path, settings=SIZE)),
        generate_reference_pixels(pipeline, **SIZE),
    )


def test_generating_prints_nothing(runner, base, capfd):
    generate_pixels(runner, create_spec(model=base, settings=SIZE), ["red " * 99], [1])
    assert capfd.readouterr() == ("", "")


def test_memory_is_estimated_from_one_copy_of_each_component(tmp_path):
    (tmp_path / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    for name, gib in {
        "transformer/diffusion_pytorch_model-00001-of-00002.safetensors": 10,
        "transformer/diffusion_pytorch_model-00002-of-00002.safetensors": 12,
        "text_encoder/model.safetensors": 18,
        "text_encoder/model.fp16.safetensors": 9,
        "vae/float32.safetensors": 8,
        "flux1-dev.safetensors": 22,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("wb") as file:
            file.write(b'{"weight":{"dtype":"F32"' if "float32" in name else b'"BF16"')
            file.truncate(gib << 30)
    assert 35 + 3 < get_resource_request(create_spec(model=tmp_path)).memory_gb < 35 + 8
    assert (
        22 + 3
        < get_resource_request(create_spec(model=tmp_path, offload="model")).memory_gb
        < 22 + 8
    )
    assert get_resource_request(create_spec(model=tmp_path, memory_gb=50)).memory_gb == 50


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "options", [{}, {"compile": True}, {"offload": "model"}, {"offload": "sequential"}, {"gpus": 2}]
)
def test_every_placement_on_a_gpu_swaps_and_agrees_with_the_cpu(base, tmp_path, options):
    from tiif_ray.backends import ResourceAllocation
    from tiif_ray.generators.runner import GeneratorRunner

    if options.get("gpus", 1) > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    runner = GeneratorRunner(ResourceAllocation(gpus=options.get("gpus", 1)))
    for step in (1, 2):
        pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
        tiny_models.perturb_weights(pipeline.unet, step).save_pretrained(tmp_path / str(step))
        model = create_spec(
            model=base, checkpoints=tmp_path / str(step), settings=SIZE, dtype="float32", **options
        )
        assert (
            np.abs(
                generate_pixels(runner, model).astype(int)
                - generate_reference_pixels(pipeline, **SIZE)
            ).mean()
            < 1
        )
    assert runner.get_details()["device"] != "cpu"
    assert runner.get_details()["compiled"] == options.get("compile", False)
    runner.close()


def test_nan_pixels_fail_only_their_own_image(runner, tmp_path):
    pipeline = tiny_models.build_pipeline(tiny_models.create_sd)
    token = pipeline.tokenizer.convert_tokens_to_ids("dog")
    pipeline.text_encoder.get_input_embeddings().weight.data[token] = 3e38
    pipeline.save_pretrained(tmp_path)
    valid, invalid = runner.generate(
        create_spec(model=tmp_path, settings=SIZE), PROMPTS, SEEDS, expected_count=2
    )
    assert isinstance(invalid, ItemError)
    assert are_pixels_close(
        np.asarray(valid.image),
        generate_reference_pixels(pipeline, PROMPTS[:1], SEEDS[:1], **SIZE)[0],
    )


def test_hunyuan_loads_a_bert_without_a_pooler(runner, tmp_path):
    pipeline = tiny_models.build_pipeline(tiny_models.create_hunyuan)
    pipeline.text_encoder.pooler = None
    pipeline.save_pretrained(tmp_path)
    settings = SIZE | UNBINNED
    pixels = generate_pixels(runner, create_spec(model=tmp_path, settings=settings))
    assert are_pixels_close(pixels, generate_reference_pixels(pipeline, **settings))


@pytest.mark.slow
def test_signatures_are_inspected_in_a_subprocess_once(cache):
    code = (
        "import json, sys; from tiif_ray.generators.diffusers.signatures import get_signatures; "
        "print(json.dumps(get_signatures('FluxPipeline'))); assert 'torch' not in sys.modules"
    )
    without_subprocess = f"import subprocess; subprocess.run = None; {code}"
    for program in (code, without_subprocess):
        output = subprocess.check_output([sys.executable, "-c", program])
        assert json.loads(output) == get_signatures("FluxPipeline")
    assert get_signatures("FluxPipeline")["FluxPipeline.__call__"]["guidance_scale"] == 3.5


@given(
    st.sampled_from([1, 2, 3, 8]), st.integers(1, 100), st.integers(0, 1000), st.floats(0.01, 30)
)
def test_choose_batch_size_is_the_largest_doubling_within_every_limit(
    size, peak, available, seconds
):
    def is_allowed(factor):
        fits = factor * peak <= available and factor * size <= MAX_BATCH_SIZE
        return fits and factor <= MAX_BATCH_SECONDS / seconds

    factor = choose_batch_size(size, peak, available, seconds) / size
    assert factor == 1 or is_allowed(factor)
    assert not is_allowed(2 * factor)
