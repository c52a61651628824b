import numpy as np
import pytest

from tests.support.images import create_input, render_shape, render_text, run_evaluator
from tiif_ray.config.evaluators import PluginJudgeConfig, PluginOcrConfig, PluginScorerConfig
from tiif_ray.errors import InputError, ItemError, WorkerError
from tiif_ray.evaluators.judges.registry import create_judge_spec
from tiif_ray.evaluators.ocr.registry import create_ocr_spec
from tiif_ray.evaluators.scorers.registry import create_scorer_spec

SOURCE = """
class Echo:
    def __init__(self, value=None):
        self.value = value

    def judge(self, image, anything=None):
        if self.value == "crash":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return self.value

    read = score = judge
"""
SPECS = {
    "judge": lambda **config: create_judge_spec(PluginJudgeConfig(**config)),
    "ocr": lambda **config: create_ocr_spec(PluginOcrConfig(**config)),
    "scorer": lambda **config: create_scorer_spec(PluginScorerConfig(**config)),
}


@pytest.fixture
def echo(tmp_path, monkeypatch):
    (tmp_path / f"{tmp_path.name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return f"{tmp_path.name}:Echo"


def run_echo_plugin(stage, backend, value):
    spec = SPECS[stage](backend=backend, options={"value": value})
    return run_evaluator(spec, (render_shape("red"), create_input("One?", "Two?")))[0]


def test_example_plugins_return_expected_results():
    judge = SPECS["judge"](backend="examples.inspectors:ColourJudge")
    [result] = run_evaluator(
        judge, (render_shape("red"), create_input("Is it red?", "Is it blue?"))
    )
    assert (result.answers, result.p_yes) == ((True, False), None)
    reader = SPECS["ocr"](backend="examples.inspectors:ConfidentReader")
    assert run_evaluator(reader, (render_text("OPEN"), create_input()))[0].lines == ("OPEN",)
    scorer = SPECS["scorer"](backend="examples.inspectors:Contrast")
    flat, contrasting = run_evaluator(
        scorer, (render_shape("white"), create_input()), (render_shape("black"), create_input())
    )
    assert (scorer.label, flat.value) == ("Contrast", 0) and contrasting.value > 0.3


def test_judge_plugin_may_return_probabilities(echo):
    result = run_echo_plugin("judge", echo, [0.9, 0.5])
    assert (result.answers, result.p_yes) == ((True, False), (0.9, 0.5))


@pytest.mark.parametrize(
    ("stage", "value"),
    [
        ("judge", ["yes", "no"]),
        ("judge", [True]),
        ("judge", [0.2, 1.5]),
        ("judge", [0.2, np.nan]),
        ("judge", None),
        ("ocr", "one string"),
        ("ocr", None),
        ("scorer", np.nan),
        ("scorer", "3"),
    ],
)
def test_malformed_plugin_output_is_item_error(echo, stage, value):
    assert isinstance(run_echo_plugin(stage, echo, value), ItemError)


def test_cuda_error_is_worker_error(echo):
    assert isinstance(run_echo_plugin("scorer", echo, "crash"), WorkerError)


def test_edited_plugin_changes_identity_unless_overridden(echo, tmp_path):
    def get_identities():
        return [
            SPECS["judge"](backend=echo, **options).identity for options in ({}, {"identity": "v1"})
        ]

    before = get_identities()
    (tmp_path / f"{tmp_path.name}.py").write_text(f"{SOURCE}\nCHANGED = True\n")
    after = get_identities()
    assert before[0] != after[0] and before[1] == after[1]


def test_unknown_option_and_missing_method_are_input_errors():
    with pytest.raises(InputError, match="lest"):
        run_evaluator(
            SPECS["judge"](backend="examples.inspectors:ColourJudge", options={"lest": 1})
        )
    with pytest.raises(InputError, match=r"read\(\)"):
        run_evaluator(SPECS["ocr"](backend="examples.inspectors:ColourJudge"))


@pytest.mark.parametrize("stage", SPECS)
def test_identity_covers_imported_modules_and_files_named_in_options(stage, echo, tmp_path):
    helper, weights = tmp_path / f"{tmp_path.name}_helper.py", tmp_path / "weights.txt"
    (tmp_path / f"{tmp_path.name}.py").write_text(f"import {helper.stem}\n{SOURCE}")
    identities = []
    for helper_source, weights_text in [("A = 1", "1"), ("A = 2", "1"), ("A = 2", "2")]:
        helper.write_text(helper_source)
        weights.write_text(weights_text)
        identities.append(str(SPECS[stage](backend=echo, options={"value": str(weights)}).identity))
    assert len(set(identities)) == 3
