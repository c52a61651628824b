"""Cache keys of every built-in backend, as format 1 computed them.

A changed key makes users regenerate or rejudge everything, so never update a value to pass a test.
"""

import json
from pathlib import Path

import pytest

import tiif_ray
from tiif_ray.config.loader import load_job
from tiif_ray.config.sweep import expand_sweep
from tiif_ray.evaluators.judges.registry import create_judge_spec
from tiif_ray.evaluators.ocr.registry import create_ocr_spec
from tiif_ray.evaluators.scorers.registry import create_scorer_spec
from tiif_ray.generators.registry import create_generator_spec
from tiif_ray.storage.cache_keys import (
    StageInfo,
    compute_backend_key,
    compute_dataset_key,
    compute_input_keys,
    compute_request_keys,
)
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite

CHECKPOINTS = Path(tiif_ray.__file__).parent / "demo/checkpoints"
EXPECTED_KEYS = json.loads(Path(__file__).with_name("golden_keys.json").read_text())
PIPELINE = str(CHECKPOINTS / "step-100")
SERVER = {"backend": "openai", "model": "m", "base_url": "http://127.0.0.1:9/v1"}

GENERATORS = {
    "diffusers": {"model": PIPELINE},
    "diffusers-settings": {
        "model": PIPELINE,
        "settings": {"guidance_scale": 4.0, "num_inference_steps": 3, "prompt_prefix": "a "},
        "dtype": "bfloat16",
        "batch_size": 3,
    },
    "diffusers-preset": {"preset": "sd-1.5", "model": PIPELINE},
    "diffusers-pipeline-checkpoint": {"checkpoints": str(CHECKPOINTS / "step-1000")},
    "diffusers-component-checkpoint": {
        "model": PIPELINE,
        "checkpoints": str(CHECKPOINTS / "step-1000/unet"),
    },
    "janus": {"backend": "janus", "model": "./weights", "settings": {"top_k": 5}},
    "openai": {"backend": "openai", "model": "image-model"},
    "bfl": {"backend": "bfl", "model": "flux-pro-1.1"},
}
EVALUATORS = {
    "judge-vllm": {"model": "./weights"},
    "judge-vllm-settings": {
        "model": "./weights",
        "quantization": "fp8_per_tensor",
        "processor": {"max_pixels": 1000},
        "options": {"enforce_eager": True, "seed": 1},
        "instruction": "Yes or no?",
    },
    "judge-vllm-official": {"model": "./weights", "protocol": "official", "templates": "eval.py"},
    "judge-transformers": {"backend": "transformers", "model": "./weights", "dtype": "float32"},
    "judge-openai": SERVER,
    "ocr-easyocr": {"backend": "easyocr"},
    "ocr-rapidocr": {"backend": "rapidocr"},
    "scorer-clipscore": {"backend": "clipscore", "model": "./weights"},
}


@pytest.fixture
def create_job(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/config.json").write_text("{}")
    (tmp_path / "weights/model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    (tmp_path / "eval.py").write_text(
        "".join(f"raw_prompt{n} = 'Template{n} ##YNQuestions##'\n" for n in ("", "_1", "_2"))
    )

    def create(**keys):
        document = {"suite": "starter", "out": "out", "models": [{"name": "m", "model": PIPELINE}]}
        (tmp_path / "job.yaml").write_text(json.dumps(document | keys))
        return load_job(tmp_path / "job.yaml")[0]

    return create


def compute_spec_key(spec):
    digests = {role: source.compute_content_digest() for role, source in spec.artifacts.items()}
    return compute_backend_key(spec.identity, digests)


@pytest.mark.parametrize("name", GENERATORS)
def test_generator_key_is_unchanged(name, create_job):
    [model] = expand_sweep(create_job(models=[{"name": "m", **GENERATORS[name]}]).models, "job")
    assert compute_spec_key(create_generator_spec(model)) == EXPECTED_KEYS[name]


def test_self_hosted_image_server_key_differs_from_format_1(create_job):
    """Format 1 sent such a server no seed, so its stored images must not be reused."""
    entry = {"name": "m", **SERVER, "identity": "v1", "settings": {"size": "512x512"}}
    [model] = expand_sweep(create_job(models=[entry]).models, "job")
    assert compute_spec_key(create_generator_spec(model)) != EXPECTED_KEYS["openai-identity"]


@pytest.mark.parametrize("name", EVALUATORS)
def test_evaluator_key_is_unchanged(name, create_job):
    config = EVALUATORS[name]
    if name.startswith("judge"):
        spec = create_judge_spec(create_job(judge=config).judge)
    elif name.startswith("ocr"):
        spec = create_ocr_spec(create_job(ocr=config).ocr)
    else:
        spec = create_scorer_spec(create_job(scorers=[config]).scorers[0])
    assert compute_spec_key(spec) == EXPECTED_KEYS[name]


def test_item_keys_are_unchanged():
    items = Items(load_suite("starter"), 2, 7)
    stages = [StageInfo(table, "", "", "") for table in ("verdicts", "readings", "ratings")]
    stages.append(StageInfo("verdicts", "", "", "", True))
    keys = [compute_dataset_key(items), compute_request_keys(items)[3].as_py()]
    keys += [compute_input_keys(items, stage).drop_null()[3].as_py() for stage in stages]
    assert keys == EXPECTED_KEYS["items"]
