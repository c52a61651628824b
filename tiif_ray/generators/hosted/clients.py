"""Clients of paid image APIs. A request is retried only if it cannot have been billed."""

import logging
import re
import threading
import time
from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import httpx2
import tenacity

from tiif_ray.errors import FatalError, InputError, ItemError, ModelError
from tiif_ray.generators.hosted.spec import SELF_HOSTED_SETTINGS, HostedEntry
from tiif_ray.records import Picture

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 8
_MAX_FIRST_CONNECTION_ATTEMPTS = 3
_MAX_RETRY_AFTER_S = 120
_POLL_INTERVAL_S = 0.5
_CONNECTION_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout)
_RETRY_POLICY = tenacity.Retrying(
    stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
    wait=tenacity.wait_exponential(multiplier=0.5),
    retry_error_callback=lambda state: state.outcome and state.outcome.result(),
)


class _HostedClient:
    """Shared by all threads that generate for one entry, so they share its rate limit."""

    _key_header: tuple[str, str]

    def __init__(self, entry: HostedEntry) -> None:
        self._entry, self._base_url = entry, entry.get_base_url()
        try:
            self._api_key = entry.read_api_key()
        except InputError as error:
            raise FatalError(f"{entry.name}: {error}") from error
        header, template = self._key_header
        self._credentials = {header: template.format(self._api_key)} if self._api_key else {}
        self._timeout_s = entry.timeout or 600
        self._http = httpx2.Client(timeout=httpx2.Timeout(self._timeout_s, connect=20))
        self._lock = threading.Lock()
        self._next_request_time = 0.0
        self._has_succeeded = False

    def generate(self, prompt: str, seed: int, settings: Mapping[str, Any]) -> Picture:
        try:
            picture = self._request_image(
                prompt, seed, self._entry.build_request_settings(settings)
            )
        except (httpx2.HTTPError, ValueError, LookupError, TypeError) as error:
            # It may have been billed, so only the next run requests it again.
            raise ItemError(self._format_error(f"{type(error).__name__}: {error}")) from None
        self._has_succeeded = True
        return picture

    def close(self) -> None:
        self._http.close()

    def _request_image(self, prompt: str, seed: int, settings: dict[str, Any]) -> Picture:
        raise NotImplementedError

    def _post_with_retry(self, path: str, body: Mapping[str, Any]) -> httpx2.Response:
        """Send the billed request."""

        def post() -> httpx2.Response:
            self._wait_for_rate_limit()
            return self._http.post(self._base_url + path, json=body, headers=self._credentials)

        retrying = _RETRY_POLICY.copy(
            retry=tenacity.retry_if_exception_type(_CONNECTION_ERRORS)
            | tenacity.retry_if_result(_is_unbilled_failure),
            wait=self._compute_backoff,
            sleep=self._delay_all_requests,
        )
        return retrying(post)

    def _compute_backoff(self, state: tenacity.RetryCallState) -> float:
        assert state.outcome
        if error := state.outcome.exception():
            if not self._has_succeeded and state.attempt_number >= _MAX_FIRST_CONNECTION_ATTEMPTS:
                raise ModelError(self._format_error(f"{error}. Check base_url"))
            return _RETRY_POLICY.wait(state)
        retry_after = state.outcome.result().headers.get("retry-after", "")
        if not re.fullmatch(r"\d+(\.\d*)?", retry_after):
            return _RETRY_POLICY.wait(state)
        if float(retry_after) > _MAX_RETRY_AFTER_S:
            raise ModelError(self._format_error(f"Retry-After is {retry_after} s. Run it later"))
        return float(retry_after)

    def _delay_all_requests(self, delay_s: float) -> None:
        with self._lock:
            self._next_request_time = max(self._next_request_time, time.monotonic() + delay_s)

    def _wait_for_rate_limit(self) -> None:
        rate = self._entry.requests_per_minute
        while True:
            with self._lock:
                delay_s = self._next_request_time - time.monotonic()
                if delay_s <= 0:
                    self._next_request_time = time.monotonic() + (60 / rate if rate else 0)
                    return
            time.sleep(delay_s)

    def _get_with_retry(self, url: str, headers: Mapping[str, str]) -> httpx2.Response:
        """Fetch the result of a billed request, which is free and so is retried on any error."""
        retrying = _RETRY_POLICY.copy(
            retry=tenacity.retry_if_exception_type(httpx2.TransportError)
            | tenacity.retry_if_result(lambda r: r.status_code >= 500 or r.status_code == 429),
            sleep=time.sleep,
        )
        return retrying(self._http.get, url, headers=headers, follow_redirects=not headers)

    def _download_image(self, url: str) -> bytes:
        response = self._get_with_retry(url, {})  # Another host must not receive the API key.
        if not response.is_success:
            raise ItemError(self._format_error(f"HTTP {response.status_code} for the image's URL"))
        return bytes(response.content)

    def _raise_for_status(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        status, text = response.status_code, response.text
        message = self._format_error(f"HTTP {status}: {text}")
        if status in (401, 403):
            raise FatalError(f"{message} Check the key in {self._entry.get_key_variable()}.")
        if status == 402 or "insufficient_quota" in text or "billing_hard_limit" in text:
            raise FatalError(f"{message} Add credit, then run the job again.")
        if status < 429 and not self._has_succeeded and '"prompt"' not in text:
            raise ModelError(f"{message} Check model, settings and base_url.")
        raise ItemError(message)

    def _format_error(self, message: str) -> str:
        message = message.replace(self._api_key, "<redacted>") if self._api_key else message
        return f"{self._entry.model} at {self._base_url}: {message[:500]}."


def _is_unbilled_failure(response: httpx2.Response) -> bool:
    # After a 504, the image may have been generated behind the gateway.
    is_overloaded = response.status_code in (429, 500, 502, 503)
    return is_overloaded and "insufficient_quota" not in response.text


class OpenAiClient(_HostedClient):
    _key_header = ("Authorization", "Bearer {}")
    _rejected_parameters: frozenset[str] = frozenset()

    def _request_image(self, prompt: str, seed: int, settings: dict[str, Any]) -> Picture:
        body = {"model": self._entry.model, "prompt": prompt, "n": 1, **settings}
        optional = {"seed": seed, **SELF_HOSTED_SETTINGS} if self._entry.is_self_hosted() else {}
        body |= {"seed": seed} if optional else {}
        while True:
            body = {name: v for name, v in body.items() if name not in self._rejected_parameters}
            response = self._post_with_retry("/images/generations", body)
            for code in ("moderation_blocked", "content_policy_violation"):
                if response.status_code == 400 and f'"{code}"' in response.text:
                    return Picture(refusal=code)
            defaults = [name for name, value in optional.items() if body.get(name) == value]
            if not self._drop_rejected_parameter(response, prompt, defaults):
                break
        self._raise_for_status(response)
        result = response.json()["data"][0]
        encoded = result.get("b64_json")
        image = b64decode(encoded) if encoded else self._download_image(result["url"])
        return Picture(image, text=_get_revised_prompt(prompt, result.get("revised_prompt")))

    def _drop_rejected_parameter(
        self, response: httpx2.Response, prompt: str, names: list[str]
    ) -> bool:
        """Stop sending a default that a compatible server does not know."""
        if response.status_code not in (400, 422):
            return False
        message = response.text.replace(prompt, "")
        rejected = {name for name in names if re.search(rf"\b{name}\b", message)}
        if self._has_succeeded:  # The parameters are settled, so the error is about this prompt.
            return bool(rejected & self._rejected_parameters)
        with self._lock:
            for name in rejected - self._rejected_parameters:
                logger.warning("%s: the server rejects %s; omitting it.", self._entry.name, name)
            self._rejected_parameters |= rejected
        return bool(rejected)


class BflClient(_HostedClient):
    _key_header = ("x-key", "{}")

    def _request_image(self, prompt: str, seed: int, settings: dict[str, Any]) -> Picture:
        body = {"prompt": prompt, "seed": seed, **settings}
        response = self._post_with_retry(f"/{self._entry.model}", body)
        self._raise_for_status(response)
        polling_url, deadline = response.json()["polling_url"], time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            task = self._get_with_retry(polling_url, self._credentials).json()
            status = task["status"]
            if status == "Ready":
                text = _get_revised_prompt(prompt, task["result"].get("prompt"))
                if body.get("prompt_upsampling") or body.get("disable_pup") is False:
                    text = text or "(rewritten by the provider)"
                return Picture(self._download_image(task["result"]["sample"]), text=text)
            if status in ("Request Moderated", "Content Moderated"):
                return Picture(refusal=status)
            if status in ("Error", "Failed", "Task not found"):
                raise ItemError(self._format_error(f"the task ended with status {status!r}"))
            time.sleep(_POLL_INTERVAL_S)
        raise ItemError(self._format_error(f"no image within timeout={self._timeout_s:g} s"))


def _get_revised_prompt(prompt: str, returned_prompt: str | None) -> str | None:
    """Return None for a mere echo: a hosted image with a text is marked as rewritten."""
    is_revised = returned_prompt and returned_prompt.split() != prompt.split()
    return returned_prompt if is_revised else None
