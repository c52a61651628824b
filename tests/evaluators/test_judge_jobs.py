"""Whole jobs whose hosted judge returns invalid replies or rejects images."""

import io
import json

import pytest
from PIL import Image

from tests.support.jobs import JobFixture
from tests.support.mock_openai_server import create_completion, create_error, run_mock_server

YES, NO = (
    create_completion("Yes", {"Yes": 0.9, "No": 0.1}),
    create_completion("No", {"No": 0.9, "Yes": 0.1}),
)


def is_generated_image(request):
    return Image.open(io.BytesIO(request.image_bytes)).width == 8


@pytest.fixture
def run_job(tmp_path, cli):
    fixture = JobFixture(tmp_path, skills=(0.5,), prompts=20, executor="inline")

    def run(server, **judge):
        judge = {"backend": "openai", "model": "judge-1", "base_url": server.url, **judge}
        server.requests.clear()
        return cli("run", fixture.write_job(judge=judge, ocr=None), "--json")

    return run


def get_missing_verdict_count(outcome):
    [model] = json.loads(outcome.out)["models"].values()
    return model["missing"]["verdicts"]


def test_thinking_judge_stops_job_before_any_generated_image_is_sent(run_job):
    with run_mock_server(
        lambda request: create_completion("<think>Hmm", {"<think>": 0.99999, "No": 1e-5})
    ) as server:
        outcome = run_job(server)
    assert outcome.code == 1 and "min_mass" in outcome.err
    assert server.requests and not any(map(is_generated_image, server.requests))


@pytest.mark.parametrize(
    ("fault", "is_permanent"),
    [
        (create_error(400, "Filtered", code="content_filter"), True),
        (create_error(400, "Unreadable"), False),
        (create_completion("Sorry", {"Sorry": 0.9999, "No": 1e-4}), False),
    ],
)
def test_failed_images_are_missing_and_all_others_are_judged(run_job, fault, is_permanent):
    def respond(request):
        if not is_generated_image(request):
            return YES if "circle" in request.text else NO
        return fault if int(request.text.split()[2]) < 16 else YES

    with run_mock_server(respond) as server:
        first_run = run_job(server)
        second_run = run_job(server)
    assert (first_run.code, second_run.code) == (1, 1)
    assert get_missing_verdict_count(first_run) == get_missing_verdict_count(second_run) == 32
    assert (not server.requests) == is_permanent
