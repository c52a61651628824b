"""Complete jobs with each generator backend."""

import json
import re
import sys
from pathlib import Path

import pytest

import tiif_ray
from tests.support import tiny_models
from tests.support.image_servers import API_KEY, ImageServer
from tiif_ray.config.loader import load_job
from tiif_ray.config.presets import load_presets
from tiif_ray.config.sweep import expand_sweep

ROOT = Path(__file__).parents[2]
COLORS = ("red", "blue", "green", "orange")


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "BFL_API_KEY"):
        monkeypatch.setenv(name, API_KEY)

    def evaluate(*models, prompts=tuple(f"a {color} ball" for color in COLORS)):
        rows = [{"type": "numeracy", "short": p, "questions": [f"Is it {p}?"]} for p in prompts]
        (tmp_path / "suite.jsonl").write_text("\n".join(map(json.dumps, rows)))
        job = {"suite": str(tmp_path / "suite.jsonl"), "out": str(tmp_path / "out")}
        judge = {"backend": "examples.inspectors:ColourJudge"}
        return tiif_ray.evaluate(
            job | {"models": list(models), "judge": judge, "resources": {"executor": "inline"}}
        )

    return evaluate


def get_overall_scores(results):
    return {name: model["overall"]["short"] for name, model in results.scores["models"].items()}


def test_example_generator_sweeps_as_command_and_as_plugin(evaluate, tmp_path):
    for step in (1, 3):
        (tmp_path / f"step-{step}").write_text(" ".join(COLORS[:step]))
    sweep = {"checkpoints": str(tmp_path / "step-*"), "grid": {"radius": [0.01, 0.2]}}
    results = evaluate(
        {"name": "program", "command": [sys.executable, f"{ROOT}/examples/generator.py"], **sweep},
        {"name": "plug-in", "backend": "examples.generator:Swatches", **sweep},
    )
    assert get_overall_scores(results) == {
        f"{name}/step-{step}/radius={radius}": step / 4 if radius == 0.2 else 0
        for name in ("program", "plug-in")
        for step in (1, 3)
        for radius in (0.01, 0.2)
    }


@pytest.mark.slow
def test_job_mixes_backends_and_corrupt_checkpoint_fails_alone(evaluate, base, tmp_path):
    for part in tiny_models.create_janus():
        part.save_pretrained(tmp_path / "janus")
    tiny_models.perturb_weights(tiny_models.create_unet(), 1).save_pretrained(tmp_path / "step-1")
    (tmp_path / "step-2.safetensors").write_bytes(b"half a file")
    rewrites = [{"prompt": f"a {color} ball", "rewrite": "a red one"} for color in COLORS]
    (tmp_path / "rewrites.jsonl").write_text("\n".join(map(json.dumps, rewrites)))
    with ImageServer() as server:
        results = evaluate(
            {
                "name": "sd",
                "model": base,
                "checkpoints": tmp_path / "step-*",
                "settings": {"steps": 2},
            },
            {"name": "janus", "preset": "janus-pro-1b", "model": tmp_path / "janus"},
            {"name": "paid", "backend": "openai", "model": "m", "base_url": server.url},
            {
                "name": "own",
                "backend": "examples.generator:Swatches",
                "rewrites": tmp_path / "rewrites.jsonl",
            },
        )
    scores = get_overall_scores(results)
    assert [name for name, score in scores.items() if score is None] == ["sd/step-2"]
    assert len(scores) == 5 and scores["own"] == 0.25
    assert "step-2.safetensors" in json.dumps(results.scores["models"]["sd/step-2"], default=dict)
    assert results.scores["models"]["own"]["rewritten"]


def test_hosted_image_is_billed_once(evaluate):
    prompts = ["a red ball", "a forbidden ball", "a blue ball"]
    with ImageServer() as server:
        models = [
            {"name": "o", "backend": "openai", "model": "m", "base_url": server.url},
            {"name": "b", "backend": "bfl", "model": "flux-pro-1.1", "base_url": server.url},
        ]
        first = evaluate(*models, prompts=prompts)
        assert first.complete and first.scores["models"]["o"]["refusals"] == 1
        assert len(server.billed) == 5
        request_count = len(server.requests)
        evaluate(*({**model, "name": f"new {model['name']}"} for model in models), prompts=prompts)
        assert len(server.requests) == request_count
        evaluate(*models, prompts=[*prompts, "a green ball"])
        assert [body["prompt"] for body in server.billed[5:]] == ["a green ball"] * 2


def test_paper_job_is_valid_and_uses_official_protocol():
    job, source = load_job(ROOT / "jobs" / "paper.yaml")
    assert job.judge.protocol == "official"
    assert all(model.settings for model in expand_sweep(job.models, source))


def test_documented_preset_table_matches_presets():
    rows = dict(re.findall(r"^\| `([\w.-]+)` \|(.*)$", (ROOT / "docs/models.md").read_text(), re.M))
    for name, preset in load_presets().items():
        steps = preset.settings.get("num_inference_steps", "")
        assert f" {preset.model} | {steps}".rstrip() in rows[name] and preset.source in rows[name]


def test_editing_an_imported_module_reevaluates_only_its_model(evaluate, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("first", "second"):
        (tmp_path / f"{name}_palette.py").write_text("COLOR = 'red'")
        (tmp_path / f"{name}_generator.py").write_text(
            f"from PIL import Image\nfrom {name}_palette import COLOR\n"
            "class Generator:\n    def generate(self, prompts, seeds, settings):\n"
            "        return [Image.new('RGB', (64, 64), COLOR) for _ in prompts]\n"
        )
    models = [{"name": n, "backend": f"{n}_generator:Generator"} for n in ("first", "second")]
    outcomes = []
    for color in ("red", "red", "blue"):
        (tmp_path / "first_palette.py").write_text(f"COLOR = {color!r}")
        results = evaluate(*models, prompts=["a red ball"])
        outcomes.append((results.work.get("generated", 0), *get_overall_scores(results).values()))
    assert outcomes == [(2, 1, 1), (0, 1, 1), (1, 0, 1)]


@pytest.mark.slow
def test_index_file_checkpoints_generate_their_own_images(evaluate, base, tmp_path):
    for step in (1, 2):
        unet = tiny_models.perturb_weights(tiny_models.create_unet(), step)
        unet.save_pretrained(tmp_path / f"step-{step}", max_shard_size="20KB")
    pattern = tmp_path / "step-*/*.safetensors.index.json"
    entry = {"name": "sd", "model": base, "checkpoints": pattern, "settings": {"steps": 2}}
    results = evaluate(entry, prompts=["a red ball"])
    assert results.complete and results.work["generated"] == 2
