import json

import pytest


@pytest.fixture
def write_job(tmp_path):
    """Write a job of two plug-in models on four prompts, with the given keys replaced."""
    rows = [{"short": f"red thing {i}", "questions": ["red?", "thing?"]} for i in range(4)]
    (tmp_path / "suite.jsonl").write_text("\n".join(map(json.dumps, rows)))
    backend = "tests.in_process.plugins:ColorGenerator"

    def write(settings=None, **keys):
        job = {
            "suite": "suite.jsonl",
            "out": "runs/out",
            "models": [
                {
                    "name": name,
                    "backend": backend,
                    "settings": {"variant": name, **(settings or {})},
                }
                for name in ("a", "b")
            ],
            "judge": {"backend": "tests.in_process.plugins:ColorJudge"},
            "resources": {"executor": "inline"},
        }
        (tmp_path / "job.yaml").write_text(json.dumps(job | keys))
        return tmp_path / "job.yaml"

    return write
