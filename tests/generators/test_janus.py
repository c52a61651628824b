import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import peft
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support import tiny_models
from tests.support.generation import PROMPTS, SEEDS, are_pixels_close, create_spec, generate_pixels
from tiif_ray.errors import InputError, ItemError
from tiif_ray.generators.diffusers.preflight import validate_checkpoint
from tiif_ray.generators.janus.decoder import _load_attention_kernel
from tiif_ray.generators.janus.sampling import TokenSampler, _iterate_noise, sample_image_tokens

GREEDY = {"top_k": 1}


def create_model():
    torch.manual_seed(0)
    return tiny_models.create_janus()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("janus")
    for part in create_model():
        part.save_pretrained(directory)
    return directory


def generate_with_transformers(model, guidance_scale=5):
    """Greedy images from the library's own generate, one prompt at a time."""
    processor, images = create_model()[1], []
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": [{"type": "text", "text": prompt}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=[text], generation_mode="image", return_tensors="pt")
        tokens = model.generate(
            **inputs, generation_mode="image", do_sample=False, guidance_scale=guidance_scale
        )
        image = model.decode_image_tokens(tokens)[0].detach()
        images.append(((image.clamp(-1, 1) + 1) * 127.5).round().byte().numpy())
    return np.stack(images)


def test_padded_batch_with_guidance_equals_transformers_own_generate(runner, directory):
    expected = {scale: generate_with_transformers(create_model()[0], scale) for scale in (2, 5)}
    assert not are_pixels_close(expected[2], expected[5]) and not are_pixels_close(*expected[5])
    for scale, images in expected.items():
        model = create_spec(
            preset="janus-pro-1b", model=directory, settings=GREEDY | {"guidance": scale}
        )
        assert are_pixels_close(generate_pixels(runner, model), images)


def test_image_depends_on_its_own_seed_and_not_on_its_batch(runner, directory):
    model = create_spec(backend="janus", model=directory)
    batched = generate_pixels(runner, model, [*PROMPTS, PROMPTS[0]], [*SEEDS, 99])
    for row, (prompt, seed) in enumerate(zip(PROMPTS, SEEDS, strict=True)):
        assert are_pixels_close(generate_pixels(runner, model, [prompt], [seed])[0], batched[row])
    assert not are_pixels_close(batched[0], batched[2])


def test_tokens_are_sampled_from_the_full_softmax():
    model, sample_count = create_model()[0], 2000
    model.config.vision_config.num_image_tokens = 1
    ids = torch.tensor([[1, 8, 4]]).repeat(2 * sample_count, 1)
    with torch.no_grad():
        tokens = sample_image_tokens(
            model, ids, torch.ones_like(ids), range(sample_count), {"temperature": 2}
        )[0]
        hidden = model.model.language_model(ids[:1]).last_hidden_state[0, -1]
        expected = (model.model.generation_head(hidden) / 2).softmax(0)
    assert (tokens.flatten().bincount(minlength=32) / sample_count - expected).abs().sum() < 0.15


def test_checkpoints_and_loras_swap_into_the_loaded_model(runner, directory, tmp_path, monkeypatch):
    from tiif_ray.generators.janus import backend

    models = {name: create_model()[0] for name in ("directory", "file.pt", "lora")}
    tiny_models.perturb_weights(models["directory"], 1).save_pretrained(tmp_path / "directory")
    torch.save(
        {"module": tiny_models.perturb_weights(models["file.pt"], 2).state_dict()},
        tmp_path / "file.pt",
    )
    config = peft.LoraConfig(r=2, lora_alpha=9, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(models["lora"], config).save_pretrained(tmp_path / "lora")
    entry = {"backend": "janus", "model": directory, "settings": GREEDY}
    cases = [(create_spec(**entry), generate_with_transformers(create_model()[0]))]
    cases += [
        (create_spec(**entry, checkpoints=tmp_path / n), generate_with_transformers(m))
        for n, m in models.items()
    ]
    assert len({images.tobytes() for _, images in cases}) == 4

    generate_pixels(runner, cases[0][0])
    monkeypatch.delattr(backend, "load_module")
    for model, expected in cases + cases[::-1]:
        assert are_pixels_close(generate_pixels(runner, model), expected)


def test_whole_model_directory_needs_no_base(runner, directory):
    model = create_spec(backend="janus", checkpoints=directory, settings=GREEDY)
    assert are_pixels_close(
        generate_pixels(runner, model), generate_with_transformers(create_model()[0])
    )


def test_diffusion_setting_is_rejected(directory):
    with pytest.raises(InputError, match="Janus has no setting 'num_inference_steps'"):
        create_spec(backend="janus", model=directory, settings={"steps": 20})


def test_overflow_fails_each_image(runner, directory, tmp_path):
    model = create_model()[0]
    model.model.generation_head.vision_head.weight.data.fill_(3e38)
    model.save_pretrained(tmp_path)
    spec = create_spec(backend="janus", model=directory, checkpoints=tmp_path)
    validate_checkpoint(spec)
    results = runner.generate(spec, PROMPTS, SEEDS, expected_count=2)
    assert [type(result) for result in results] == [ItemError, ItemError]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graph_images_equal_cpu_images(runner, directory):
    from tiif_ray.backends import ResourceAllocation
    from tiif_ray.generators.runner import GeneratorRunner

    model, on_gpu = (
        create_spec(backend="janus", model=directory, dtype="float32"),
        GeneratorRunner(ResourceAllocation(gpus=1)),
    )
    assert (
        np.abs(generate_pixels(on_gpu, model).astype(int) - generate_pixels(runner, model)).mean()
        < 1
    )
    on_gpu.close()


def test_chunked_noise_equals_noise_sampled_at_each_step():
    """Format 1 sampled one row at each step. Its stored images remain valid only if these agree."""
    generators = [torch.Generator().manual_seed(seed) for seed in SEEDS]
    steps = list(_iterate_noise(SEEDS, 70, torch.empty(2, 16384)))
    assert len(steps) == 70
    for noise in steps:
        assert torch.equal(noise, torch.stack([torch.rand(16384, generator=g) for g in generators]))


def test_step_is_one_graph_and_never_reads_a_value_on_the_host():
    model = create_model()[0].to("meta").requires_grad_(False)  # Reading a meta tensor raises.
    input_ids = torch.ones(4, 3, dtype=torch.long, device="meta")
    sampler = TokenSampler(model, input_ids, input_ids, {"top_k": 5, "top_p": 0.9})
    graphs = []
    torch.compile(
        sampler.step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )()
    assert len(graphs) == 1


@torch.no_grad()
def test_replaying_one_recorded_step_equals_running_each_step():
    """Like a CUDA graph, a trace repeats operators on fixed tensors, and runs no Python."""
    model = create_model()[0].eval()
    input_ids = torch.tensor([[0, 1, 5], [1, 6, 7]] * 2)
    mask = (input_ids != 0).long()
    expected, _ = sample_image_tokens(model, input_ids, mask, SEEDS, {"top_p": 0.9})

    sampler, replay, tokens = TokenSampler(model, input_ids, mask, {"top_p": 0.9}), None, []
    for noise in _iterate_noise(SEEDS, expected.shape[1], sampler.noise):
        sampler.noise.copy_(noise)
        if replay:
            replay()
        else:  # Tracing also executes the step.
            replay = make_fx(lambda: sampler.step())()
        tokens.append(sampler.tokens.clone())
    assert torch.equal(torch.stack(tokens, 1), expected) and len(expected.unique()) > 4


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kv_head_count", [2, 4])
def test_attention_kernel_equals_sdpa_over_the_used_range(kv_head_count):
    attend_to_range = _load_attention_kernel(torch.device("cuda"), torch.bfloat16, 128)
    torch.manual_seed(0)
    query = torch.randn(3, 4, 1, 128, device="cuda", dtype=torch.bfloat16)
    keys, values = torch.randn(2, 3, kv_head_count, 300, 128).to(query)
    starts, last_index = [0, 70, 200], 200
    output = attend_to_range(
        query, keys, values, torch.tensor(starts).cuda(), torch.tensor([last_index]).cuda()
    )
    for row, start in enumerate(starts):
        used = (cache[row, :, start : last_index + 1].double() for cache in (keys, values))
        expected = torch.nn.functional.scaled_dot_product_attention(
            query[row].double(), *used, enable_gqa=True
        )
        torch.testing.assert_close(output[row].double(), expected, atol=2e-3, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_attention_kernel_equals_sdpa_in_the_triton_interpreter():
    program = """
import torch
from tiif_ray.generators.janus.attention import attend_to_range
from tiif_ray.generators.janus.decoder import _load_attention_kernel

torch.manual_seed(0)
query, starts = torch.randn(3, 4, 1, 16), [0, 70, 200]
for kv_head_count in (2, 4):
    keys, values = torch.randn(2, 3, kv_head_count, 300, 16)
    output = attend_to_range(query, keys, values, torch.tensor(starts), torch.tensor([200]))
    for row, start in enumerate(starts):
        expected = torch.nn.functional.scaled_dot_product_attention(
            query[row], keys[row, :, start:201], values[row, :, start:201], enable_gqa=True
        )
        torch.testing.assert_close(output[row], expected)
assert _load_attention_kernel(torch.device("cpu"), torch.float16, 128) is attend_to_range
"""
    # Triton reads this variable when it is imported.
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_attention_kernel_is_not_used_where_triton_cannot_run():
    assert _load_attention_kernel(torch.device("cpu"), torch.float32, 16) is None


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("index_error", [0, 1])
def test_attention_kernel_is_used_only_if_it_equals_sdpa(monkeypatch, caplog, index_error):
    def attend_with_sdpa(query, keys, values, starts, last_index):
        used = slice(int(starts[0]), int(last_index) + 1 + index_error)
        return torch.nn.functional.scaled_dot_product_attention(
            query, keys[:, :, used], values[:, :, used]
        )

    monkeypatch.setattr("tiif_ray.generators.janus.attention.attend_to_range", attend_with_sdpa)
    kernel = _load_attention_kernel.__wrapped__(torch.device("cpu"), torch.bfloat16, 128)
    assert kernel is (None if index_error else attend_with_sdpa)
    assert ("slower attention" in caplog.text) == bool(index_error)
