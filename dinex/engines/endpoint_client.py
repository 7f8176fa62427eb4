"""Send chat completion requests over HTTP, and retry transient failures."""

import asyncio
import ipaddress
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx2

from dinex.engines.chat_responses import (
    ChatResponse,
    get_error_status,
    is_out_of_credit,
    parse_chat_response,
    parse_retry_after,
)
from dinex.engines.endpoint_config import ApiKey, EndpointConfig
from dinex.errors import RunError
from dinex.heartbeat import mark_progress

_TRANSIENT_STATUSES = (408, 409, 429)
# The cause of these may be one prompt, one parameter, or the account.
_REJECTION_STATUSES = (400, 403, 413, 422, 451)
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 20
_MAX_QUOTED_CHARACTERS = 300


@dataclass(frozen=True)
class RejectedRequest:
    """A non-retryable HTTP error. `summary` is truncated, and has the API key redacted."""

    status: int
    body: str
    summary: str


class _RetryableError(Exception):
    def __init__(self, cause: str, retry_after_seconds: float = 0) -> None:
        super().__init__(cause)
        self.retry_after_seconds = retry_after_seconds


class EndpointClient:
    """Retries a request until no request has had a usable response for `stall_timeout_seconds`."""

    def __init__(
        self, config: EndpointConfig, api_key: ApiKey, stall_timeout_seconds: float
    ) -> None:
        self._url, self._timeout_seconds = config.base_url, config.timeout
        self._api_key, self._stall_timeout_seconds = api_key, stall_timeout_seconds
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        # A client with its own transport ignores HTTP_PROXY, whose host would read the key.
        transport = httpx2.AsyncHTTPTransport(limits=limits) if _is_loopback(self._url) else None
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {api_key.value}"} if api_key.value else None,
            timeout=None,
            limits=limits,
            transport=transport,
        )
        self._paused_until = self._last_response_time = 0.0

    async def send_with_retries(
        self, body: dict[str, Any], start_time: float
    ) -> ChatResponse | RejectedRequest:
        """Post the JSON `body`, and retry transient failures with exponential backoff.

        `start_time` is the `time.monotonic()` at which the caller's batch began.
        """

        def get_remaining_seconds() -> float:
            deadline = max(start_time, self._last_response_time) + self._stall_timeout_seconds
            return deadline - time.monotonic()

        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            while (pause_seconds := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause_seconds)
            timeout_seconds = min(self._timeout_seconds, max(get_remaining_seconds(), 1))
            try:
                response = await self._send_request(body, timeout_seconds)
            except _RetryableError as error:
                retry_after = error.retry_after_seconds
                if retry_after >= get_remaining_seconds():
                    delay_note = f", with Retry-After {retry_after:g} s" if retry_after else ""
                    raise RunError(
                        f"{self._url} sent no usable response within resources.patience "
                        f"({self._stall_timeout_seconds:g} s). Last error: {error}{delay_note}"
                    ) from None
                self._paused_until = max(self._paused_until, time.monotonic() + retry_after)
                jittered_seconds = backoff_seconds * random.uniform(0.5, 1)
                await asyncio.sleep(min(jittered_seconds, get_remaining_seconds()))
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            else:
                self._last_response_time = time.monotonic()
                mark_progress()
                return response

    def create_authorization_error(self, cause: str) -> RunError:
        """Return the error for a key that the endpoint does not accept."""
        subject = "the key in" if self._api_key.value else "a request with no key; set one in"
        return RunError(f"{self._url} rejected {subject} {self._api_key.variable} ({cause})")

    def summarize_message(self, text: str) -> str:
        """Return the start of a provider's message, on one line and without the API key."""
        return " ".join(self._api_key.redact_text(text).split())[:_MAX_QUOTED_CHARACTERS]

    async def _send_request(
        self, body: dict[str, Any], timeout_seconds: float
    ) -> ChatResponse | RejectedRequest:
        try:
            # This timeout covers the complete request. httpx's timeouts reset with every byte.
            async with asyncio.timeout(timeout_seconds):
                response = await self._client.post(f"{self._url}/chat/completions", json=body)
        except TimeoutError:
            raise _RetryableError("a timeout") from None
        except httpx2.RequestError as error:
            cause = self.summarize_message(f"{type(error).__name__} {error}")
            raise _RetryableError(cause) from None
        status = response.status_code
        if status == 200:
            if chat_response := parse_chat_response(response.text):
                if chat_response.is_aborted:
                    raise _RetryableError(
                        f"a response with finish_reason={chat_response.finish_reason!r}"
                    )
                return chat_response
            status = get_error_status(response.text) or status
        summary = self.summarize_message(f"HTTP {status} {response.text}")
        if status == 401:
            # Providers quote a part of the key here.
            raise self.create_authorization_error("HTTP 401")
        if status == 402 or (status in (200, 429) and is_out_of_credit(response.text)):
            raise RunError(f"the account at {self._url} is out of quota or credit: {summary}")
        if status == 200:
            raise _RetryableError(f"no chat completion in {summary}")
        if status in _TRANSIENT_STATUSES or status >= 500:
            raise _RetryableError(summary, parse_retry_after(response.headers.get("Retry-After")))
        if status in _REJECTION_STATUSES:
            return RejectedRequest(status, response.text, summary)
        raise RunError(f"{self._url} rejected the request: {summary}")


def _is_loopback(url: str) -> bool:
    host = httpx2.URL(url).host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
