import pytest

from tiif_ray.utils.redaction import REDACTED, redact_secrets, register_secrets

SECRET = "abcd1234efgh5678"


@pytest.mark.parametrize(
    "config",
    [
        {"options": {"api_key": SECRET}},
        {"options": {"client": {"apiKey": SECRET}}},
        {"options": {"extra_headers": {"Authorization": f"Bearer {SECRET}"}}},
        {"options": {"headers": [f"X-Api-Key: {SECRET}"]}},
        {"options": {"credentials": {"value": SECRET}}},
        {"options": {"url": f"https://user:{SECRET}@localhost/v1"}},
        {"options": {"url": f"https://localhost/v1?size=2&access_token={SECRET}"}},
        {"settings": {"token": SECRET}},
        {"settings": {"stability_key": SECRET}},
        {"grid": {"password": [SECRET]}},
        {"command": ["python", "run.py", "--api-key", SECRET]},
        {"command": ["sh", "-c", f"A=1 HF_TOKEN='{SECRET}' run --fast --api-key {SECRET} -v"]},
        {"command": ["env", f"HF_TOKEN={SECRET}", "python", f"--secret={SECRET}"]},
    ],
)
def test_redact_secrets_removes_credential(config):
    redacted = repr(redact_secrets(config))
    assert SECRET not in redacted and REDACTED in redacted


def test_redact_secrets_keeps_ordinary_values():
    record = {
        "key": "a11d809311c167d622f583cc787866c6",
        "api_key_env": "OPENAI_API_KEY",
        "settings": {"instance_token": "sks", "max_tokens": 5, "prompt": "secret: a door"},
        "options": {"use_auth_token": True, "state_dict_key": "model_ema", "api_key": None},
        "command": ["run.py", "--auth", "--steps", "4", "--url=http://localhost:8000/v1"],
    }
    assert redact_secrets(record) == record


def test_redact_secrets_removes_registered_and_environment_secrets_from_text(monkeypatch):
    monkeypatch.setenv("OWN_API_KEY", "from-environment")
    register_secrets({"options": {"password": "from-the-job-file"}})
    text = "rejected from-environment and from-the-job-file"
    assert redact_secrets(text) == f"rejected {REDACTED} and {REDACTED}"
