import json

import pytest

from tests.support import tiny_llms
from tests.support.fake_llm import create_handler
from tests.support.images import write_templates
from tests.support.mock_openai_server import create_completion, run_mock_server
from tiif_ray.config.yaml_writer import dump_yaml


@pytest.mark.slow
def test_built_suite_scores_half_under_always_yes_judge(cli, tmp_path, monkeypatch):
    def answer_yes(request):
        questions = [line for line in request.text.splitlines() if line.endswith("?")]
        return create_completion("\n".join(["Yes, it is."] * len(questions)))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUDGE_KEY", "sk-never-to-be-stored")
    with run_mock_server(create_handler()) as llm_server, run_mock_server(answer_yes) as judge:
        spec = {
            "llm": {"backend": "openai", "model": "writer", "base_url": llm_server.url},
            "types": ["color+2d", "numeracy", "style"],
            "count": 2,
        }
        (tmp_path / "mine.yaml").write_text(dump_yaml(spec))
        assert cli("suite", "build", "mine.yaml").code == 0
        job = {
            "suite": "mine.jsonl",
            "out": "out",
            "resources": {"executor": "inline"},
            "models": [{"name": "generator", "backend": "tests.support.fakes:FakeGenerator"}],
            "judge": {
                **{"backend": "openai", "model": "judge", "base_url": judge.url},
                **{"api_key_env": "JUDGE_KEY", "max_floor": 1},
                **{"protocol": "official", "templates": write_templates(tmp_path)},
            },
            "scorers": [
                {"model": tiny_llms.save_tiny_clip(tmp_path / "clip")},
                "examples.inspectors:Contrast",
            ],
        }
        (tmp_path / "job.yaml").write_text(dump_yaml(job))
        result = cli("run", "job.yaml", "--json")
    assert result.code == 0, result.err
    scores = json.loads(result.out)
    model_scores = scores["models"]["generator"]
    assert model_scores["overall"]["short"] == pytest.approx(0.5, abs=0.05)
    assert model_scores["scorers"].keys() == {"clipscore", "Contrast"}
    assert "Model-written" in " ".join(scores["notes"])
    assert judge.requests[0].headers["authorization"] == "Bearer sk-never-to-be-stored"
    stored = (path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert not any(b"sk-never" in data for data in stored)
