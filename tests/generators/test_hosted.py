import socket
import types

import pytest

from tests.support.generation import create_spec
from tests.support.image_servers import API_KEY, ImageServer, create_png
from tiif_ray.errors import FatalError, InputError, ItemError, ModelError
from tiif_ray.generators.hosted import clients
from tiif_ray.generators.registry import get_resource_request


@pytest.fixture
def server(monkeypatch):
    for name in ("OPENAI_API_KEY", "BFL_API_KEY"):
        monkeypatch.setenv(name, API_KEY)
    with ImageServer() as server:
        yield server


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A clock that advances only in `sleep`."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(clients, "time", clock)
    return clock


@pytest.fixture
def generate(runner, server):
    def generate(backend, prompt="a cat", **entry):
        name = {"openai": "gpt-image-2.6-flare", "bfl": "flux-pro-1.1"}[backend]
        spec = create_spec(**{"backend": backend, "model": name, "base_url": server.url, **entry})
        return runner.generate(spec, [prompt], [7], expected_count=1)[0]

    return generate


def test_openai_request_has_fixed_size_and_no_seed(generate, server):
    assert generate("openai", settings={"quality": "low"}).image == create_png("a cat")
    assert server.billed == [
        {
            "model": "gpt-image-2.6-flare",
            "prompt": "a cat",
            "n": 1,
            "size": "1024x1024",
            "quality": "low",
        }
    ]


def test_image_url_is_fetched_without_key_and_revised_prompt_is_kept(generate, server):
    picture = generate("openai", settings={"response_format": "url"})
    assert (picture.image, picture.text) == (create_png("a cat"), "revised")
    assert API_KEY not in str(server.requests[-1][1])


def test_bfl_bills_once_despite_failed_polls(generate, server):
    server.faults["GET"] = [None, (503, {}), (429, {})]
    picture = generate("bfl")
    assert (picture.image, picture.text) == (create_png("a cat"), None)
    square = {"width": 1024, "height": 1024, "output_format": "png", "prompt_upsampling": False}
    assert server.billed == [{"prompt": "a cat", "seed": 7, **square}]
    assert API_KEY not in str(server.requests[-1][1])


@pytest.mark.parametrize(
    ("backend", "prompt"),
    [
        ("openai", "forbidden"),
        ("bfl", "status Request Moderated"),
        ("bfl", "status Content Moderated"),
    ],
)
def test_moderation_is_a_refusal(generate, backend, prompt):
    picture = generate(backend, prompt)
    assert picture.image is None and "moderat" in picture.refusal.lower()


@pytest.mark.parametrize("prompt", ["status Error", "status Task not found", "stuck"])
def test_failed_or_stuck_task_raises_item_error(generate, server, prompt):
    with pytest.raises(ItemError):
        generate("bfl", prompt, timeout=5)
    assert len(server.billed) == 1


@pytest.mark.parametrize("backend", ["openai", "bfl"])
def test_rate_limit_waits_for_retry_after(generate, server, clock, backend):
    server.faults["POST"] = [(429, {}, ("retry-after", "30")), (503, {})]
    assert generate(backend).image and len(server.billed) == 1
    assert 30 < clock.now < 35


def test_requests_per_minute_spaces_requests(generate, clock):
    for _ in range(4):
        generate("openai", requests_per_minute=6)
    assert clock.now == 30


@pytest.mark.parametrize("fault", [None, (504, {}), (200, b"<html>"), (200, {"data": []})])
def test_possibly_billed_request_is_not_retried(generate, server, fault):
    server.faults["POST"] = [fault]
    with pytest.raises(ItemError):
        generate("openai")
    assert len(server.requests) == 1


def test_wrong_key_is_fatal_and_redacted(generate, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "sk-wrong-secret")
    with pytest.raises(FatalError, match="OTHER_KEY") as raised:
        generate("openai", api_key_env="OTHER_KEY")
    assert "sk-wrong" not in str(raised.value)


@pytest.mark.parametrize(
    ("backend", "fault"),
    [("bfl", (402, {})), ("openai", (429, {"error": {"code": "insufficient_quota"}}))],
)
def test_exhausted_credit_is_fatal(generate, server, backend, fault):
    server.faults["POST"] = [fault]
    with pytest.raises(FatalError):
        generate(backend)


@pytest.mark.parametrize(
    ("backend", "entry"),
    [("openai", {"settings": {"size": "1x1"}}), ("bfl", {"model": "flux-typo"})],
)
def test_wrong_model_or_setting_fails_after_one_request(generate, server, backend, entry):
    with pytest.raises(ModelError):
        generate(backend, **entry)
    assert len(server.requests) == 1


def test_identity_replaces_base_url_in_cache_key():
    def create_hosted_spec(port, **keys):
        return create_spec(
            backend="openai", model="m", base_url=f"http://127.0.0.1:{port}/v1", **keys
        )

    assert create_hosted_spec(1).identity != create_hosted_spec(2).identity
    assert (
        create_hosted_spec(1, identity="ours").identity
        == create_hosted_spec(2, identity="ours").identity
    )
    request = get_resource_request(create_hosted_spec(1, concurrency=9))
    assert (request.device, request.is_paid, request.batch_size, request.max_in_flight) == (
        "remote",
        True,
        1,
        9,
    )
    with pytest.raises(InputError, match="n is set by tiif-ray"):
        create_hosted_spec(1, settings={"n": 4})


def test_self_hosted_server_receives_seed_and_png_format(generate, server):
    assert generate("openai", model="sana").text is None  # The server echoes the prompt.
    [body] = server.billed
    assert (body["seed"], body["output_format"], body["response_format"]) == (7, "png", "b64_json")


def test_default_that_a_server_rejects_is_omitted_from_then_on(generate, server):
    server.unknown_parameters = {"output_format", "quality"}
    for _ in range(2):
        assert generate("openai", model="sana").image == create_png("a cat")
    assert len(server.requests) == 3
    assert [body["seed"] for body in server.billed] == [7, 7]
    with pytest.raises(ModelError, match="quality"):
        generate("openai", name="other", model="sana", settings={"quality": "hd"})


@pytest.mark.parametrize("upsample", [None, False, True])
def test_flux_2_pro_rewrites_prompt_only_on_request_and_is_marked(generate, server, upsample):
    settings = {} if upsample is None else {"prompt_upsampling": upsample}
    picture = generate("bfl", model="flux-2-pro", settings=settings)
    [body] = server.billed
    assert body["disable_pup"] is not bool(upsample) and "prompt_upsampling" not in body
    assert (picture.text is not None) is bool(upsample)


@pytest.mark.parametrize(
    ("fault", "error_type", "request_count"),
    [((503, {}), ItemError, 8), ((429, {}, ("retry-after", "3600")), ModelError, 1)],
)
def test_retries_are_bounded(generate, server, fault, error_type, request_count):
    server.faults["POST"] = [fault] * 9
    with pytest.raises(error_type):
        generate("openai")
    assert len(server.requests) == request_count


def test_unreachable_server_fails_the_model(generate):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ModelError, match="base_url"):
            generate("openai", base_url=f"http://127.0.0.1:{reserved.getsockname()[1]}")
