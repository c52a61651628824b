import io
import pickle
import socket
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.images import (
    create_input,
    create_judge,
    render_shape,
    run_evaluator,
    write_templates,
)
from tests.support.mock_openai_server import create_completion, create_error, run_mock_server
from tiif_ray.errors import FatalError, InputError, InvalidReplyError, ItemError, ItemRejectedError
from tiif_ray.llm.openai_backend import PROBE_QUESTION
from tiif_ray.records import EncodedImage
from tiif_ray.utils.images import encode_image

API_KEY = "sk-test-0123456789"
YES = create_completion("Yes", {"Yes": 0.6, " yes": 0.15, "No": 0.05, "The": 0.2})
RED, BLUE = (render_shape(color, size=(32, 32)) for color in ("red", "blue"))
RED_CASE, BLUE_CASE = ((image, create_input("Is it red?")) for image in (RED, BLUE))
TOKEN_LIMIT_ERROR = create_error(
    400, "Could not finish the message because max_tokens or model output limit was reached."
)


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture
def official(tmp_path):
    return {"protocol": "official", "templates": write_templates(tmp_path)}


def create_hosted_judge(url, **config):
    return create_judge(backend="openai", model="judge-1", base_url=url, **config)


def run_judge(respond, *cases, **config):
    """Return the results, and the requests that the server received."""
    with run_mock_server(respond) as server:
        return run_evaluator(create_hosted_judge(server.url, **config), *cases), server.requests


def respond_in_sequence(*responses):
    remaining = iter(responses)
    return lambda request: next(remaining)


def test_per_question_sends_one_request_per_question_with_image_first():
    [result], requests = run_judge(
        lambda request: YES if "red" in request.text else create_completion("No", {"No": 0.9}),
        (RED, create_input("Is it red? ", "Is it blue?")),
    )
    assert result.answers == (True, False)
    assert result.p_yes == pytest.approx((0.75 / 0.8, 0))
    assert result.mass == pytest.approx((0.8, 0.9))
    assert (result.method, result.served_model_id) == ("probabilities", "served-1")
    assert (result.input_tokens, result.cached_tokens, result.output_tokens) == (200, 60, 4)
    parts = requests[0].body["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["image_url", "text"]
    assert (requests[0].image_bytes, requests[0].text) == (RED.data, "Is it red? Answer yes or no.")
    assert requests[0].headers["authorization"] == f"Bearer {API_KEY}"


def test_azure_request_has_deployment_version_and_key_header(monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "azure-key")
    with run_mock_server(lambda request: YES) as server:
        url = server.url.removesuffix("/v1")
        judge = create_hosted_judge(url, api_version="2024-10-21", api_key_env="AZURE_KEY")
        run_evaluator(judge, RED_CASE)
    [request] = server.requests
    assert request.path == "/openai/deployments/judge-1/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == "azure-key"


def test_requests_run_concurrently_up_to_limit():
    barrier, in_flight, counts = threading.Barrier(4, timeout=30), set(), []

    def respond(request):
        in_flight.add(request.text)
        counts.append(len(in_flight))
        if len(counts) > 1:
            barrier.wait()
        in_flight.remove(request.text)
        return YES

    questions = (f"Is it {index}?" for index in range(13))
    [result], _ = run_judge(respond, (RED, create_input(*questions)), concurrency=4)
    assert (len(result.answers), max(counts)) == (13, 4)


def test_retry_honours_retry_after(monkeypatch):
    delays = []

    async def sleep(seconds):
        delays.append(seconds)

    monkeypatch.setattr("anyio.sleep", sleep)
    respond = respond_in_sequence(
        create_error(429, headers={"retry-after": "37"}), None, create_error(503), YES
    )
    [result], _ = run_judge(respond, RED_CASE)
    assert result.answers == (True,)
    assert max(delays) == pytest.approx(37, abs=5)


def test_retries_are_bounded():
    [failure], requests = run_judge(
        lambda request: create_error(500) if request.image_bytes == BLUE.data else YES,
        BLUE_CASE,
        retries=2,
    )
    assert type(failure) is ItemError
    assert sum(request.image_bytes == BLUE.data for request in requests) == 3


@pytest.mark.parametrize(
    ("response", "setting", "request_count"),
    [
        (create_error(401, f"Incorrect API key provided: {API_KEY}"), "OPENAI_API_KEY", 1),
        (create_error(404, "The model does not exist"), "base_url", 1),
        (create_error(400, "No such model", code="model_not_found"), "base_url", 1),
        (create_error(402), "credit", 1),
        (create_error(429, headers={"retry-after": "86400"}), "86400", 1),
        (create_error(403), "OPENAI_API_KEY", 2),
        (create_error(400, "This model has no image input"), "options", 2),
        ((200, {}, {"hello": "world"}), "base_url", 2),
    ],
)
def test_unusable_server_is_fatal_after_first_image(response, setting, request_count):
    failures, requests = run_judge(lambda request: response, *[RED_CASE] * 20)
    assert len(requests) == request_count
    for failure in failures:
        assert isinstance(failure, FatalError) and setting in str(failure)
        assert API_KEY not in str(failure) and failure.__cause__ is None


def test_unreachable_server_is_fatal():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        judge = create_hosted_judge(f"http://127.0.0.1:{unused.getsockname()[1]}", retries=0)
        [failure] = run_evaluator(judge, RED_CASE)
    assert isinstance(failure, FatalError)


def test_outage_after_success_is_not_attributed_to_image():
    results, _ = run_judge(
        respond_in_sequence(YES, create_error(503), create_error(503)),
        RED_CASE,
        RED_CASE,
        retries=0,
    )
    assert {type(result).__name__ for result in results} == {"JudgeResult", "ConnectionError"}


def test_missing_api_key_is_input_error(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        run_evaluator(create_hosted_judge(None))


def respond_as_reasoning_model(request):
    if "logprobs" in request.body:
        return create_error(403, "You are not allowed to request logprobs from this model")
    if "temperature" in request.body:
        return create_error(400, "Unsupported value: 'temperature' does not support 0")
    return (
        create_completion("", finish="length")
        if "max_completion_tokens" in request.body
        else create_completion("**No.**")
    )


def respond_with_token_limit_error(request):
    return (
        TOKEN_LIMIT_ERROR
        if request.body.get("max_completion_tokens") == 1
        else create_completion("No")
    )


@pytest.mark.parametrize(
    "respond",
    [
        respond_as_reasoning_model,
        respond_with_token_limit_error,
        lambda request: create_completion("No."),
    ],
)
def test_server_without_logprobs_falls_back_to_text_and_is_probed_once(respond):
    results, requests = run_judge(respond, *[RED_CASE] * 12, concurrency=1)
    outcomes = {(result.answers, result.method, result.p_yes) for result in results}
    assert outcomes == {((False,), "text", None)}
    assert len(requests) <= 12 + 9  # Negotiation and probes cost a constant.


def test_top_logprobs_limit_keeps_probabilities():
    def respond(request):
        return (
            create_error(400, "top_logprobs must be <= 5")
            if request.body["top_logprobs"] > 5
            else YES
        )

    [result], _ = run_judge(respond, RED_CASE)
    assert result.method == "probabilities"


IMAGE_FAULTS = {
    "content_filter": lambda request: create_error(400, "Filtered", code="content_filter"),
    "filtered_output": lambda request: create_completion(None, finish="content_filter"),
    "forbidden": lambda request: create_error(403),
    "too_large": lambda request: create_error(413),
    "server_error": lambda request: create_error(500),
    "disconnect": lambda request: None,
    "malformed": lambda request: (200, {}, {}),
    "quotes_request": lambda request: create_error(400, f"Bad request: {sorted(request.body)}"),
    "no_logprobs": lambda request: create_completion("Yes"),
    "empty": lambda request: create_completion("", finish="length"),
    "refusal": lambda request: create_completion("Sorry", {"Sorry": 0.9999, "No": 1e-4}),
    "reasoning": respond_as_reasoning_model,
    "token_limit": respond_with_token_limit_error,
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(sorted(IMAGE_FAULTS)), min_size=1, max_size=3))
def test_faults_on_some_images_do_not_change_requests_for_others(fault_names):
    def respond(request):
        return IMAGE_FAULTS.get(request.text.split()[0], lambda request: YES)(request)

    faulty_cases = [(BLUE, create_input(name)) for name in fault_names]
    with run_mock_server(respond) as server:
        [expected] = run_evaluator(create_hosted_judge(server.url), RED_CASE)
        judge = create_hosted_judge(server.url, retries=0)
        *faulty_results, result = run_evaluator(judge, *faulty_cases, RED_CASE, sequential=True)
    assert result == expected
    assert server.requests[-1].body == server.requests[0].body
    assert not any(isinstance(result, FatalError | ConnectionError) for result in faulty_results)


@pytest.mark.parametrize("fault_name", ["content_filter", "filtered_output"])
def test_content_filter_is_permanent_rejection_after_one_request(fault_name):
    def respond(request):
        return IMAGE_FAULTS[fault_name](request) if request.image_bytes == BLUE.data else YES

    [failure, result], requests = run_judge(respond, BLUE_CASE, RED_CASE)
    assert isinstance(failure, ItemRejectedError) and result.method == "probabilities"
    assert [request.image_bytes for request in requests].count(BLUE.data) == 1


@pytest.mark.parametrize(
    "response",
    [
        create_completion("I cannot help.", {"I": 0.99}),
        create_completion(
            "Sorry, I cannot.\nNo faces can be identified.", {"Sorry": 0.9999, "No": 1e-4}
        ),
        create_completion("<think>Hmm</think>Yes", {"<think>": 0.99999, "Yes": 1e-5}),
        create_completion("No, wait", finish="length"),
        create_completion("Yes\nNo"),
    ],
)
def test_per_question_reply_without_verdict_is_invalid(response):
    [failure], _ = run_judge(lambda request: response, RED_CASE)
    assert isinstance(failure, InvalidReplyError)


def test_low_mass_is_retried_as_complete_reply():
    response = create_completion("**Yes**", {"**": 0.98, "No": 0.015, "Yes": 0.005})
    [result], requests = run_judge(lambda request: response, RED_CASE)
    assert (result.answers, result.method, result.input_tokens) == ((True,), "text", 200)
    assert requests[1].body["messages"] == requests[0].body["messages"]


def test_min_mass_zero_accepts_any_mass():
    response = create_completion("x", {"x": 0.9, "No": 1e-5})
    [result], _ = run_judge(lambda request: response, RED_CASE, min_mass=0)
    assert (result.answers, result.method) == ((False,), "probabilities")


def test_one_image_never_mixes_served_models():
    [failure], _ = run_judge(
        lambda request: create_completion("Yes", {"Yes": 1}, model=request.text),
        (RED, create_input("A?", "B?")),
    )
    assert isinstance(failure, RuntimeError)


@pytest.mark.parametrize(
    "image",
    [
        encode_image(Image.new("RGBA", (8, 8))),
        EncodedImage("pixels.png", b"", Image.new("RGB", (8, 8), "white")),
    ],
)
def test_image_is_sent_as_rgb(image):
    _, [request] = run_judge(lambda request: YES, (image, create_input("Is it white?")))
    assert Image.open(io.BytesIO(request.image_bytes)).getpixel((0, 0)) == (255, 255, 255)


def test_official_conversation_matches_upstream(official):
    cases = [(RED, create_input(" Is it red? ", "Is it blue?", seed=seed)) for seed in (3, 4, 5, 6)]
    reply = "1. Yes, it is.\n\n2. no It is red."
    results, requests = run_judge(
        lambda request: create_completion(reply), *cases, **official, temperature=0.5
    )
    outcomes = {(result.answers, result.method, result.reply) for result in results}
    assert outcomes == {((True, False), "text", reply)}
    texts = {request.body["seed"]: request.text for request in requests}
    assert len({texts[3], texts[4], texts[5]}) == 3 and texts[6] == texts[3]
    assert texts[3].endswith("\nIs it red?\nIs it blue?")
    system, user = requests[0].body["messages"]
    assert system == {"role": "system", "content": "You are a professional image critic."}
    assert [part["type"] for part in user["content"]] == ["text", "image_url"]
    assert requests[0].body["temperature"] == 0.5


def test_official_retries_with_new_seed_and_larger_limit_after_truncation(official):
    respond = respond_in_sequence(
        create_completion("No problem!"),
        create_completion("No, wait", finish="length"),
        create_completion("yes"),
    )
    [result], requests = run_judge(respond, RED_CASE, **official)
    assert (result.answers, result.input_tokens) == ((True,), 300)
    assert len({request.body["seed"] for request in requests}) == 3
    assert [request.body["max_completion_tokens"] for request in requests] == [256, 256, 512]


@pytest.mark.parametrize(
    ("reply", "finish_reason"),
    [
        ("Yes or no cannot be determined", "stop"),
        ("<think>\nNo, wait\nYes", "stop"),
        ("Let me see.\nNo, wait\nYes", "length"),
    ],
)
def test_official_invalid_reply_fails_with_its_text(official, reply, finish_reason):
    [failure], requests = run_judge(
        lambda request: create_completion(reply, finish=finish_reason),
        (RED, create_input("A?", "B?")),
        **official,
        attempts=3,
    )
    assert isinstance(failure, InvalidReplyError) and repr(reply) in str(failure)
    assert len(requests) == 3


@pytest.mark.parametrize("rejected", [{"top_k", "repetition_penalty"}, {"temperature", "top_p"}])
def test_official_omits_parameters_that_server_rejects(official, rejected):
    def respond(request):
        names = sorted(request.body.keys() & rejected)
        return (
            create_error(400, f"Unsupported argument: {names[0]}")
            if names
            else create_completion("yes")
        )

    results, requests = run_judge(respond, *[RED_CASE] * 5, **official)
    assert [result.answers for result in results] == [(True,)] * 5
    assert sum(request.text != PROBE_QUESTION for request in requests) == 5 + len(rejected)


def test_pickled_spec_carries_templates(official):
    with run_mock_server(lambda request: create_completion("yes")) as server:
        spec = create_hosted_judge(server.url, **official)
        assert spec.identity["protocol"] == "official"
        Path(official["templates"]).unlink()
        [result] = run_evaluator(pickle.loads(pickle.dumps(spec)), RED_CASE)
    assert result.answers == (True,)


def test_failed_template_download_names_templates_key(monkeypatch):
    with run_mock_server(lambda request: None) as server:  # It does not implement GET.
        monkeypatch.setenv("TIIF_RAY_MIRROR", server.url)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        with pytest.raises(InputError, match=r"judge\.templates"):
            _ = create_hosted_judge(server.url, protocol="official").identity
