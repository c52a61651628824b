import asyncio
import io
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import tiif_ray
from tests.support import mock_openai_server as mock_server
from tests.support.jobs import ROOT
from tiif_ray import InputError, Judge
from tiif_ray.errors import FatalError
from tiif_ray.in_process.images import load_image, split_images

CONFIG = {"backend": "tests.in_process.plugins:ColorJudge", "device": "cpu"}
RED, BLUE = Image.new("RGB", (8, 6), (204, 0, 0)), Image.new("RGB", (8, 6), (0, 0, 255))
QUESTIONS = ["red?", {"text": "blue?", "answer": "no"}, "green?"]


@pytest.fixture(scope="module")
def judge():
    with Judge(CONFIG) as judge:
        yield judge


def write_suite(path, prompts, rule="accuracy"):
    rows = [{"suite": {"rule": rule}}, *({"prompt": p, "questions": QUESTIONS} for p in prompts)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_score_returns_scores_answers_and_probabilities(judge):
    red, blue = judge.score([RED, BLUE], ["a", "b"], [QUESTIONS, ["blue?"]])
    assert (red.score, red.soft_score, red.failure) == pytest.approx((2 / 3, 0.6, None))
    assert [(q.question, q.answer, q.correct) for q in red.questions] == [
        ("red?", True, True),
        ("blue?", False, True),
        ("green?", False, False),
    ]
    assert [q.p_yes for q in red.questions] == [0.8, 0, 0]
    assert (blue.score, blue.soft_score) == (1, 1)


def test_score_without_questions_is_vqascore(judge):
    [result] = judge.score(RED, "red")
    assert [q.question for q in result.questions] == ['Does this figure show "red"?']
    assert result.score == pytest.approx(0.8)


@pytest.mark.parametrize(("rule", "expected"), [("accuracy", 2 / 3), ("all-or-nothing", 0)])
def test_score_uses_the_suites_questions_and_rule(tmp_path, rule, expected):
    with Judge(CONFIG, suite=write_suite(tmp_path / "s.jsonl", ["a red cube"], rule)) as judge:
        assert judge.score([RED], [" a red\ncube"])[0].score == pytest.approx(expected)
        with pytest.warns(UserWarning, match="VQAScore"):
            assert len(judge.score([RED], ["another prompt"])[0].questions) == 1


def test_score_applies_one_prompt_and_its_questions_to_all_images(judge):
    assert [r.score for r in judge.score([RED, BLUE], "prompt", ["red?", "green?"])] == [0.5, 0]
    assert judge.score([], []) == []


def test_score_reads_files_and_composites_transparency_on_white(judge, tmp_path):
    RED.save(tmp_path / "red.png")
    images = [tmp_path / "red.png", str(tmp_path / "red.png"), Image.new("RGBA", (8, 6))]
    assert [r.soft_score for r in judge.score(images, "p", ["red?"])] == pytest.approx(
        [0.8, 0.8, 1]
    )


@given(arrays(np.uint8, st.tuples(st.integers(5, 9), st.integers(5, 9), st.just(3))))
def test_split_images_gives_equal_pixels_for_every_layout_and_dtype(pixels):
    chw = pixels.transpose(2, 0, 1)
    for images in (pixels, [pixels], pixels[None], chw, chw[None] / 255, [Image.fromarray(pixels)]):
        [source] = split_images(images)
        assert np.array_equal(load_image(source).pixels, pixels)


@pytest.mark.slow
def test_score_accepts_nchw_tensors(judge):
    import torch

    batch = torch.from_numpy(np.stack([RED, BLUE])).permute(0, 3, 1, 2)
    for images in (batch, (batch / 255).requires_grad_(), (batch / 255).bfloat16(), list(batch)):
        assert [result.score for result in judge.score(images, "p", ["red?"])] == [1, 0]


@pytest.mark.parametrize(
    "image",
    [
        np.zeros((3, 8, 3), np.uint8),
        np.zeros((8, 8, 8), np.uint8),
        np.zeros((3, 0, 8), np.uint8),
        np.zeros((1, 3, 8, 8), np.uint8),
        np.zeros((3, 8, 8), np.int64),
        np.full((3, 8, 8), -0.5),
        np.full((3, 8, 8), 200.0),
        Image.new("F", (8, 8)),
        None,
    ],
)
def test_score_rejects_an_ambiguous_shape_or_range(judge, image):
    with pytest.raises(InputError, match=r"images\[1\]"):
        judge.score([RED, image], "p")


@pytest.mark.parametrize(
    ("prompts", "questions"),
    [
        (["a"], None),
        (None, None),
        ("a", 5),
        ("a", [5, 5]),
        (["a", 1], None),
        (["a", "b"], ["q?", "r?"]),
        ("a", [["q?"], []]),
        ("a", "q?"),
    ],
)
def test_score_rejects_prompts_and_questions_that_do_not_match_the_images(
    judge, prompts, questions
):
    with pytest.raises(InputError):
        judge.score([RED, BLUE], prompts, questions)


def test_score_gives_a_failed_image_a_failure_and_no_score(judge, tmp_path):
    (tmp_path / "corrupt.png").write_text("not an image")
    images = [tmp_path / "corrupt.png", tmp_path / "missing.png", np.full((3, 8, 8), np.nan), RED]
    *failed, good = judge.score([*images, RED], "p", [["red?"]] * 3 + [["RAISE"], ["red?"]])
    assert [(r.score, r.soft_score, bool(r.failure)) for r in failed] == [(None, None, True)] * 4
    assert good.score == 1


def test_score_raises_an_error_that_no_image_can_avoid(judge):
    with pytest.raises(FatalError):
        judge.score([RED, BLUE], "p", ["FATAL"])


def test_score_async_equals_score(judge):
    async def score_both():
        return await asyncio.gather(*(judge.score_async([i], "p", QUESTIONS) for i in (RED, BLUE)))

    assert [r for [r] in asyncio.run(score_both())] == judge.score([RED, BLUE], "p", QUESTIONS)


def test_calls_from_several_threads_are_in_the_backend_at_once(judge, monkeypatch):
    evaluate, barrier = judge._evaluator.evaluate, asyncio.Barrier(4)

    async def evaluate_together(image, inputs):
        await asyncio.wait_for(barrier.wait(), 60)
        return await evaluate(image, inputs)

    monkeypatch.setattr(judge._evaluator, "evaluate", evaluate_together)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda image: judge.score(image, "p", ["red?"])[0], [RED, BLUE] * 2)
    assert [result.score for result in results] == [1, 0, 1, 0]


def test_judge_sends_the_pixels_to_an_openai_server():
    def respond(request):
        is_red = Image.open(io.BytesIO(request.image_bytes)).getpixel((0, 0)) == (204, 0, 0)
        return mock_server.create_completion(
            "Yes", {"Yes": 0.75 if is_red else 0.25, "No": 0.25 if is_red else 0.75}
        )

    with (
        mock_server.run_mock_server(respond) as server,
        Judge({"backend": "openai", "model": "served", "base_url": server.url}) as judge,
    ):
        results = judge.score([RED, BLUE], "p", ["red?"])
    assert [result.soft_score for result in results] == pytest.approx([0.75, 0.25])


def test_close_stops_all_threads_and_rejects_further_calls():
    threads = set(threading.enumerate())
    with Judge(CONFIG) as judge:
        judge.score(RED, "p")
    judge.close()
    assert set(threading.enumerate()) <= threads
    with pytest.raises(InputError):
        judge.score(RED, "p")


@pytest.mark.parametrize("config", [{"backend": "nonsense"}, CONFIG | {"options": {"unknown": 1}}])
def test_judge_rejects_an_invalid_config_and_leaves_no_thread(config):
    threads = set(threading.enumerate())
    with pytest.raises(InputError):
        Judge(config)
    assert set(threading.enumerate()) <= threads


def test_judge_warns_if_the_reward_suite_overlaps_the_evaluation_suite(tmp_path, recwarn):
    reward = write_suite(tmp_path / "reward.jsonl", ["reward one", "Shared  prompt"])
    disjoint = write_suite(tmp_path / "disjoint.jsonl", ["evaluation one"])
    Judge(CONFIG, suite=reward, evaluation_suite=disjoint).close()
    assert not recwarn
    overlapping = write_suite(tmp_path / "overlapping.jsonl", ["shared prompt"])
    with pytest.warns(tiif_ray.SuiteOverlapWarning):
        Judge(CONFIG, suite=reward, evaluation_suite=overlapping).close()


def test_judge_imports_neither_ray_nor_torch_and_writes_no_file(tmp_path):
    script = f"""
import sys, tiif_ray
from PIL import Image
with tiif_ray.Judge({CONFIG}) as judge:
    assert judge.score(Image.new("RGB", (8, 8), "red"), "red")[0].score == 1
assert not sys.modules.keys() & {{"ray", "torch"}}
"""
    variables = dict.fromkeys(["HOME", "TMPDIR", "TIIF_RAY_CACHE"], str(tmp_path))
    environment = os.environ | variables | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)
    assert not list(tmp_path.iterdir())
