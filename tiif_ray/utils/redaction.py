"""Remove credentials from values before they are written to a file or a log."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

REDACTED = "<redacted>"
_MIN_SUBSTRING_LENGTH = 8  # A shorter secret would also match ordinary text.

_SECRET_NAME = re.compile(
    r"(^|_)(api_?keys?|(access|secret|private|subscription|license)_?key(_id)?|secrets?"
    r"|password|passwd|passphrase|authorization|auth|credentials?|cookie"
    r"|(api|auth|access|bearer|session|refresh|hf|hub)_?token)$"
)
# `instance_token: sks` and `state_dict_key: ema` are settings, so these names count as secret
# only among user-defined keys, and only if the value has the form of a credential.
_AMBIGUOUS_NAME = re.compile(r"(^|_)(key|token)$")
_CREDENTIAL_VALUE = re.compile(r"(hf_|sk-)\S+|(?![/~.<])(?=\S*\d)\S{16,}")
_USER_DEFINED_SECTIONS = ("settings", "options", "grid", "axes", "processor", "command")
# `--name value`, `name=value` or a `Name: value` header, also inside a shell command.
_OPTION = re.compile(
    r"(?<![\w.-])(?P<name>--[\w.-]{1,80}(?= )|[\w.-]{1,80}(?==|: ))(?:=|:? )"
    r"(?=[\"']?(?P<value>(?:Bearer |Basic )?[^\s\"'-][^\s\"']{0,4000}))"
)
_URL_CREDENTIAL = re.compile(
    r"(?i)(://[^/\s:@]{0,200}:|[?&][\w-]{0,40}(?:key|token|secret|password|signature|sig)=)"
    r"((?<=:)[^/\s@]{1,2000}(?=@)|(?<==)[^&\s]+)"
)

_registered_secrets: set[str] = set()


def redact_secrets(value: Any) -> Any:
    """Return a copy of a string or JSON-like `value` with each credential replaced by REDACTED.

    Credentials are the values of keys and command options with names such as `api_key`, passwords
    and tokens in URLs, the values of environment variables such as `HF_TOKEN`, and the secrets
    that this process has passed to `register_secrets`. Tuples become lists.
    """
    secrets = _registered_secrets | {
        secret
        for name, secret in os.environ.items()
        if len(secret) >= _MIN_SUBSTRING_LENGTH and _is_secret_variable(name, secret)
    }
    longest_first = sorted(secrets, key=len, reverse=True)

    def redact_text(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, REDACTED)
        return text

    return _replace_secrets(value, lambda secret: REDACTED, redact_text)


def register_secrets(config: Any) -> None:
    """Make `redact_secrets` also remove the credentials in `config` from text, as in tracebacks."""

    def register(secret: str) -> str:
        for part in (secret, secret.removeprefix("Bearer ")):
            if len(part) >= _MIN_SUBSTRING_LENGTH and part != REDACTED:
                _registered_secrets.add(part)
        return secret

    _replace_secrets(config, register, str)


def _replace_secrets(
    root: Any, replace_secret: Callable[[str], str], replace_text: Callable[[str], str]
) -> Any:
    def visit(value: Any, name: str, is_user_defined: bool) -> Any:
        if isinstance(value, Mapping):
            is_secret = bool(_SECRET_NAME.search(name))
            return {
                key: visit(
                    child,
                    name if is_secret else _normalize_name(str(key)),
                    is_user_defined or key in _USER_DEFINED_SECTIONS,
                )
                for key, child in value.items()
            }
        if isinstance(value, list | tuple):
            # In an argument list, `--api-key` names the next element.
            names = [_normalize_name(v) if _is_flag(v) else name for v in value]
            return [
                visit(child, name if _is_flag(child) else child_name, is_user_defined)
                for child, child_name in zip(value, [name, *names], strict=False)
            ]
        if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
            return value
        if _is_secret(name, str(value), is_user_defined):
            return replace_secret(str(value))
        if not isinstance(value, str):
            return value
        if "://" in value:
            value = _URL_CREDENTIAL.sub(lambda match: match[1] + replace_secret(match[2]), value)
        is_option_text = is_user_defined and "prompt" not in name
        for option in reversed([*_OPTION.finditer(value)]) if is_option_text else ():
            if _is_secret(_normalize_name(option["name"]), option["value"], True):
                start, end = option.span("value")
                value = value[:start] + replace_secret(option["value"]) + value[end:]
        return replace_text(value)

    return visit(root, "", False)


def _is_flag(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("--") and "=" not in value


@functools.lru_cache(maxsize=4096)
def _normalize_name(name: str) -> str:
    """Convert `--api-key`, `X-Api-Key` and `apiKey` to snake case."""
    return re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name[:200]).lower().strip("_")


def _is_secret(name: str, value: str, is_user_defined: bool) -> bool:
    if _SECRET_NAME.search(name):
        return True
    return is_user_defined and bool(
        _AMBIGUOUS_NAME.search(name) and _CREDENTIAL_VALUE.fullmatch(value)
    )


@functools.lru_cache(maxsize=4096)
def _is_secret_variable(name: str, value: str) -> bool:
    name = name.lower()
    return not value.startswith("/") and bool(
        _SECRET_NAME.search(name) or _AMBIGUOUS_NAME.search(name)
    )
