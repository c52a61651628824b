"""Whole jobs against a mock judge server on loopback."""

import base64
import json

from tests.support.mock_openai_server import create_completion, create_error, run_mock_server
from tiif_ray.utils.images import decode_image


def is_control_image(request):
    [url] = [
        p["image_url"]["url"] for p in request.body["messages"][-1]["content"] if "image_url" in p
    ]
    return decode_image(base64.b64decode(url.split(",")[1])).width != 8


def answer_correctly(request, model="served-1"):
    p_yes = 0.9 if "circle" in request.text or not is_control_image(request) else 0.1
    return create_completion("Yes", {"Yes": p_yes, "No": 1 - p_yes}, model)


def write_job(job, server, **judge):
    judge = {"backend": "openai", "model": "latest", "base_url": server.url, **judge}
    return job.write_job(judge=judge, ocr=None)


def test_judge_is_disabled_when_served_model_changes(create_job, run):
    job, served = create_job(skills=(0.5,)), ["served-1"]
    with run_mock_server(lambda request: answer_correctly(request, served[0])) as server:
        assert run(write_job(job, server), "--dry-run").scores["paid_calls"] == 24
        first = run(write_job(job, server)).scores
        assert first["work"]["input_tokens"] == 100 * len(server.requests)
        assert "served-1" in str(first["notes"])

        served[0] = "served-2"
        job.get_checkpoint(2).write_text("0.9")
        second = run(write_job(job, server), code=1)
        assert "served-2" in second.err
        assert [entry["model"] for entry in second.scores["ranking"]] == ["p/step-1"]
        assert second.scores["work"]["generated"] == 12

        third = run(write_job(job, server, identity="second")).scores
        assert third["work"]["generated"] == 0 and len(third["ranking"]) == 2


def test_invalid_api_key_fails_doctor_and_stops_job(create_job, tmp_path, run, cli):
    job = create_job(prompts=200)
    with run_mock_server(lambda request: create_error(401, "Incorrect API key")) as server:
        doctor = cli("doctor", write_job(job, server), "--json")
        failed = [check for check in json.loads(doctor.out)["checks"] if not check["passed"]]
        assert doctor.code == 1 and [check["name"] for check in failed] == ["judge"]
        outcome = run(write_job(job, server), code=1)
    assert "OPENAI_API_KEY" in outcome.err
    assert len(server.requests) == 2 and job.count_generated() < 400


def test_generation_continues_when_judge_is_out_of_credit(create_job, run):
    job = create_job(prompts=40)

    def respond(request):
        is_out_of_credit = len(server.requests) > 100
        return (
            create_error(429, "no credit", code="insufficient_quota")
            if is_out_of_credit
            else answer_correctly(request)
        )

    with run_mock_server(respond) as server:
        outcome = run(write_job(job, server, concurrency=2, retries=0), code=1)
    assert outcome.scores["work"]["generated"] == 160


def test_unparsable_reply_is_failure_with_its_text(create_job, run):
    job = create_job(skills=(0.5,), prompts=2)
    templates = "".join(f"raw_prompt{n} = 'Answer:\\n##YNQuestions##'\n" for n in ("", "_1", "_2"))
    (job.directory / "templates.py").write_text(templates)

    def respond(request):
        if is_control_image(request):
            return create_completion("no\n" * request.text.count("?"))
        return create_completion(
            "No problem, happy to help" if "thing 1" in request.text else "yes\nyes"
        )

    with run_mock_server(respond) as server:
        outcome = run(write_job(job, server, protocol="official", templates="templates.py"), code=1)
    [model] = outcome.scores["models"].values()
    assert model["types"] == {
        "numeracy": {"short": 1, "long": 1},
        "text": {"short": None, "long": None},
    }
    assert "happy to help" in str(model["missing"])
