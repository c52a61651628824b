import pickle
import subprocess
import sys
from dataclasses import asdict
from importlib.util import find_spec

import pytest

from tests.support.images import create_judge, write_templates
from tiif_ray.config import evaluators
from tiif_ray.config.evaluators import AnyJudgeConfig, parse_judge_config
from tiif_ray.config.leaderboard_judge import LEADERBOARD_MODEL, get_leaderboard_mismatches
from tiif_ray.config.loader import dump_job, load_job
from tiif_ray.config.yaml_reader import validate_config
from tiif_ray.errors import InputError
from tiif_ray.llm.model_loading import GIB
from tiif_ray.utils.artifacts import Artifact

SERVER = {"backend": "openai", "model": "judge-1", "base_url": "http://127.0.0.1:1/v1"}


def create_job(**keys):
    models = [{"name": "m", "model": "org/model"}]
    return load_job({"suite": "starter", "models": models, **keys})[0]


@pytest.mark.parametrize(
    ("config", "expected_text"),
    [
        ({"backend": "vlm"}, "'vllm'"),
        ({"backend": "openai"}, "judge.model"),
        ({"gpus": 0}, "judge.gpus"),
        ({"base_url": "https://example.org/v1"}, "base_url .* backend vllm"),
        ({"temperature": 0.5}, "temperature .* per-question"),
        ({"backend": "a.b:C", "protocol": "official"}, "protocol .* a.b:C"),
        ({"preset": "tiif-leaderbord"}, "'tiif-leaderboard'"),
        ({**SERVER, "base_url": "localhost:8000"}, "judge.base_url"),
        ({**SERVER, "base_url": "https://me:SECRET@example.org"}, "judge.base_url"),
        ({**SERVER, "base_url": "https://example.org?key=SECRET"}, "judge.base_url"),
        ({**SERVER, "api_key_env": "sk-SECRET"}, "judge.api_key_env"),
        (["vllm"], "mapping"),
    ],
)
def test_invalid_judge_config_names_key_and_hides_secrets(config, expected_text):
    with pytest.raises(InputError, match=expected_text) as error:
        create_job(judge=config)
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    ("key", "value", "expected_class"),
    [
        ("judge", {}, "VllmJudgeConfig"),
        ("judge", "org/name", "VllmJudgeConfig"),
        ("judge", "tiif-leaderboard", "VllmJudgeConfig"),
        ("judge", {"preset": "tiif-leaderboard", "backend": "openai"}, "OpenAiJudgeConfig"),
        ("judge", {**SERVER, "dtype": "auto", "gpus": 1}, "OpenAiJudgeConfig"),
        ("judge", {"backend": "transformers", "concurrency": 64}, "TransformersJudgeConfig"),
        ("judge", {"backend": "a.b:C", "protocol": "per-question"}, "PluginJudgeConfig"),
        ("ocr", {"backend": "rapidocr", "device": "cpu", "languages": ["en"]}, "RapidOcrConfig"),
        ("ocr", "a.b:C", "PluginOcrConfig"),
        ("scorers", ["clipscore"], "ClipScoreConfig"),
        ("scorers", ["a.b:C"], "PluginScorerConfig"),
    ],
)
def test_backend_selects_config_class_and_survives_dump(key, value, expected_class):
    job = create_job(**{key: value})
    config = job.scorers[0] if key == "scorers" else getattr(job, key)
    assert type(config) is getattr(evaluators, expected_class)
    assert load_job(dump_job(job))[0] == job


def test_model_path_is_relative_to_job_except_for_servers(tmp_path):
    local = validate_config(AnyJudgeConfig, {"model": "./judge"}, "job.yaml", tmp_path)
    assert local.model == str(tmp_path / "judge")
    assert validate_config(AnyJudgeConfig, SERVER, "job.yaml", tmp_path).model == "judge-1"


def test_leaderboard_preset_can_be_overridden():
    config = parse_judge_config({"preset": "tiif-leaderboard", "gpus": 2})
    assert (config.model, config.protocol, config.gpus) == (LEADERBOARD_MODEL, "official", 2)


@pytest.mark.parametrize(
    ("config", "mismatch_count"),
    [
        ({}, 0),
        ({"backend": "openai", "identity": "ours"}, 0),
        ({"model": "/models/Qwen2.5-VL-72B-Instruct", "options": {"max_num_seqs": 9}}, 0),
        ({"model": "Qwen/Qwen2.5-VL-72B-Instruct-AWQ"}, 1),
        ({"options": {"load_format": "dummy"}}, 1),
        ({"temperature": 0, "quantization": "fp8", "processor": {"max_pixels": 9}}, 3),
        ({"protocol": "per-question", "templates": None}, 1),
    ],
)
def test_leaderboard_mismatches_count_differences(config, mismatch_count, tmp_path):
    spec = create_judge(
        **{"preset": "tiif-leaderboard", "templates": write_templates(tmp_path), **config}
    )
    weights = {} if "at" in spec.identity else {"model": asdict(Artifact(spec.config.model))}
    assert len(get_leaderboard_mismatches({**spec.identity, "weights": weights})) == mismatch_count


def test_identity_covers_every_setting_that_changes_verdicts(tmp_path):
    official = {"protocol": "official", "templates": write_templates(tmp_path)}
    variants = [
        {},
        {"backend": "transformers"},
        {"dtype": "float16"},
        {"processor": {"max_pixels": 200_000}},
        {"quantization": "fp8_per_tensor"},
        {"options": {"kv_cache_dtype": "fp8"}},
        {"instruction": "Yes or no?"},
        {"min_mass": 0},
        official,
        {**official, "temperature": 0},
        SERVER,
        {**SERVER, "model": "another"},
        {**SERVER, "base_url": "http://127.0.0.1:2/v1"},
    ]
    identities = [create_judge(**config).identity for config in variants]
    path = tmp_path / "eval_with_vlm.py"
    path.write_text(path.read_text().replace("Look at", "Study"))
    identities.append(create_judge(**official).identity)
    assert len(set(map(str, identities))) == len(variants) + 1


def test_identity_ignores_settings_that_do_not_change_verdicts():
    tuned = create_judge(gpus=4, concurrency=8, max_floor=1, name="x", options={"max_num_seqs": 9})
    assert tuned.identity == create_judge().identity
    moved = create_judge(**{**SERVER, "base_url": "http://127.0.0.1:2/v1"}, identity="ours")
    assert moved.identity == create_judge(**SERVER, identity="ours").identity


@pytest.mark.parametrize("config", [SERVER, {"backend": "examples.inspectors:ColourJudge"}])
def test_label_distinguishes_options_and_uses_name(config):
    options = [{}, {"least": 1}, {"least": 2}]
    assert len({create_judge(**config, options=value).label for value in options}) == 3
    assert (
        create_judge(**config, options=options[1], name="strict").label == "strict (per-question)"
    )


def test_pickled_spec_keeps_hub_commit_when_branch_moves(monkeypatch):
    commits = iter(["first", "second"])
    monkeypatch.setattr("tiif_ray.utils.artifacts.resolve_hub_commit", lambda *_: next(commits))
    spec = create_judge()
    assert spec.artifacts["model"].commit == "first"
    assert pickle.loads(pickle.dumps(spec)).artifacts == spec.artifacts


def test_memory_is_estimated_from_weights(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(16 * GIB)
    request = create_judge(backend="transformers", model=str(tmp_path)).get_resource_request()
    assert 16 < request.memory_gb < 24


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_missing_vllm_names_extra(tmp_path):
    with pytest.raises(InputError, match=r"tiif-ray\[vllm\]"):
        create_judge(model=str(tmp_path)).get_resource_request()


def test_registries_do_not_import_torch():
    packages = ("judges", "ocr", "scorers")
    code = "import sys" + "".join(f", tiif_ray.evaluators.{name}.registry" for name in packages)
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
