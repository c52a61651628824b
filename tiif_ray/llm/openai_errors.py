"""Classify the errors of OpenAI-compatible servers, which agree on little but status codes."""

import re
from collections.abc import Mapping
from typing import Any

import openai

_MAX_RETRY_AFTER_S = 120  # The client ignores a longer Retry-After.
_IMAGE_REJECTION = re.compile(
    r"""content_filter | content_policy | content\ management\ policy | moderation
    | ResponsibleAIPolicyViolation | data_inspection_failed | safety\ system
    | image_parse_error | invalid_image | image_too_large""",
    re.IGNORECASE | re.VERBOSE,
)


def get_status_code(error: Exception) -> int | None:
    return getattr(error, "status_code", None)


def _get_error_text(error: Exception) -> str:
    """Return the message and the body, which holds `code`, `param` and Azure's inner error."""
    return f"{error} {getattr(error, 'body', '')}"


def is_content_rejection(error: Exception) -> bool:
    """Return whether the server will always reject this content."""
    is_client_error = get_status_code(error) in (400, 403, 422, 451)
    return is_client_error and bool(_IMAGE_REJECTION.search(_get_error_text(error)))


def find_rejected_parameter(error: Exception, parameters: Mapping[str, Any]) -> str | None:
    """Return the optional request parameter that `error` names, if any."""
    if get_status_code(error) not in (400, 403, 422) or is_content_rejection(error):
        return None
    message = _get_error_text(error).lower().replace("max_tokens", "max_completion_tokens")
    if "logprob" in message and "logprobs" in parameters:
        return "top_logprobs" if parameters["top_logprobs"] > 5 else "logprobs"
    return next((name for name in parameters if name in message), None)


def get_fatal_error_advice(error: Exception, api_key_env: str) -> str | None:
    """Return the fix if `error` means that no request can succeed, whatever its content."""
    status_code, code = get_status_code(error), getattr(error, "code", None)
    if status_code == 401:
        return f"Check the key in {api_key_env}."
    if status_code == 404 or code == "model_not_found" or getattr(error, "param", "") == "model":
        return "Check model and base_url."
    if status_code == 402 or code == "insufficient_quota":
        return "Add credit, then run the job again."
    if isinstance(error, openai.RateLimitError):
        retry_after = error.response.headers.get("retry-after", "")
        if retry_after.isdecimal() and int(retry_after) > _MAX_RETRY_AFTER_S:
            return f"Retry-After is {retry_after} s: run the job again later."
    return None
