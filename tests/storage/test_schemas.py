import json
from dataclasses import asdict
from pathlib import Path

import pytest

from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.records import JudgeResult, OcrResult, ScorerResult
from tiif_ray.storage.job_record import JobRecord, JobStatus
from tiif_ray.storage.schemas import build_result_row, build_table

FORMAT_1 = Path(__file__).parent / "format-1"


@pytest.mark.parametrize(
    "result",
    [
        JudgeResult((True,), "text", (0.25,), (0.75,), "yes", "v1", 3, 2, 1),
        OcrResult(("open",)),
        ScorerResult(0.5),
    ],
    ids=lambda result: type(result).__name__,
)
def test_build_result_row_stores_every_field(result):
    row = build_result_row("stage", "ab.png", "input", result)
    [stored] = build_table(row.table, [row.values]).to_pylist()
    for value in json.loads(json.dumps(asdict(result))).values():
        assert value in stored.values()


def test_build_table_rejects_unknown_column():
    with pytest.raises(ValueError, match="answer_list"):
        build_table("verdicts", [{"by": "judge"}, {"answer_list": [True]}])


def test_model_info_stores_only_format_1_keys():
    info = ModelInfo(
        name="m", entry="e", step=1, axes={"a": 1}, dropped_after_prompt_count=2, failure="x"
    )
    assert ModelInfo.from_json(info.to_json()) == info
    assert set(info.to_json()) == {
        *("name", "entry", "step", "axes", "details", "rewritten", "dropped_after", "failure")
    }


@pytest.mark.parametrize(("model", "directory"), [(JobRecord, "jobs"), (JobStatus, "status")])
def test_typed_models_preserve_format_1_json(model, directory):
    def assert_contains(actual, expected):
        if isinstance(expected, dict | list):
            for key in expected if isinstance(expected, dict) else range(len(expected)):
                assert_contains(actual[key], expected[key])
        else:
            assert actual == expected

    [path] = (FORMAT_1 / directory).iterdir()
    document = json.loads(path.read_text())
    assert_contains(model.from_json(document).to_json(), document)
