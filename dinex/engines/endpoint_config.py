"""The configuration of an OpenAI-compatible endpoint, and the lookup of its API key."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from dinex.errors import InputError

KEY_VARIABLE = "DINEX_ENDPOINT_KEY"
_OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_OPENAI_HOST = "api.openai.com"
_RESERVED_PARAMETERS = ("model", "messages", "stream", "n")
_SECRET_PARAMETER = re.compile(r"api.?key|authorization|password|secret|^(access.?)?token$", re.I)


@dataclass(frozen=True)
class EndpointConfig:
    """The URL and the request options of an OpenAI-compatible server."""

    url: str | None = None
    """The API's base URL, which usually ends in /v1."""
    concurrency: int = field(default=32, metadata={"ge": 1})
    """The maximum number of concurrent requests, across all workers."""
    timeout: float = field(default=60, metadata={"gt": 0})
    key_variable: str | None = None
    """The environment variable with this endpoint's API key."""
    extra_body: dict[str, Any] = field(default_factory=dict, hash=False)
    """Parameters to add to each request. A value of None removes the parameter."""
    revision: str | None = None
    """Any label for the served weights. Completions are cached separately for each."""
    allow_model_change: bool = False
    """Accept completions from any reported model, as a router's endpoint needs."""

    def __post_init__(self) -> None:
        # The prefix keeps someone else's job file from sending an unrelated secret to its URL.
        if self.key_variable and not re.fullmatch(rf"{KEY_VARIABLE}(_\w+)?", self.key_variable):
            raise InputError(f"key_variable must be a variable's name: {KEY_VARIABLE}_NAME")
        for name in self.extra_body:
            if name in _RESERVED_PARAMETERS:
                raise InputError(f"extra_body may not set {name!r}")
        object.__setattr__(self, "extra_body", _parse_parameters(self.extra_body))
        if self.url is None:
            return
        url_parts = urlsplit(self.url)
        # The URL is saved with the job and shown in messages, so it must hold no secret.
        if "@" in self.url or url_parts.query or url_parts.fragment:
            raise InputError(
                f"url must not contain credentials or a query; put the key in {KEY_VARIABLE}"
            )
        if (
            url_parts.scheme not in ("http", "https")
            or not url_parts.hostname
            or url_parts.port == 0
        ):
            raise InputError("url must have the form http://HOST:PORT/v1")

    @property
    def base_url(self) -> str:
        return f"{self.url}".rstrip("/").removesuffix("/chat/completions")

    @property
    def is_openai(self) -> bool:
        """Whether this is OpenAI's own API, or one of its regional hosts."""
        return f".{urlsplit(self.base_url).hostname}".endswith(f".{_OPENAI_HOST}")


@dataclass(frozen=True)
class ApiKey:
    """`value` is empty for an endpoint without a key. `variable` is for error messages."""

    variable: str
    value: str = field(repr=False)

    def redact_text(self, text: str) -> str:
        """Remove the key from a provider's message, even if it is shortened or JSON-escaped."""
        if not self.value:
            return text
        unescaped = text.replace("\\/", "/").replace(self.value, "[key]")
        return re.sub(rf"{re.escape(self.value[:8])}[^\s\"']*", "[key]", unescaped)


def read_api_key(endpoint: EndpointConfig, all_endpoints: Iterable[EndpointConfig] = ()) -> ApiKey:
    """Read the key of `endpoint` from this process's environment.

    `all_endpoints` are those of the same command. DINEX_ENDPOINT_KEY does not identify its
    endpoint, so it is the default only if it cannot belong to another one.
    """
    variable = _get_key_variable(endpoint)
    value = os.environ.get(variable, "").strip()
    if variable == KEY_VARIABLE and not endpoint.key_variable:
        conflicting = [
            other_endpoint
            for other_endpoint in all_endpoints
            if other_endpoint.base_url != endpoint.base_url
            and _get_key_variable(other_endpoint) == KEY_VARIABLE
        ]
        if any(other_endpoint.key_variable for other_endpoint in conflicting):
            return ApiKey(f"{KEY_VARIABLE}_NAME, named by endpoint.key_variable", "")
        if conflicting and value:
            raise InputError(
                f"{KEY_VARIABLE} could belong to {endpoint.base_url} or to "
                f"{conflicting[0].base_url}. Set endpoint.key_variable for each endpoint that has "
                f"a key, to {KEY_VARIABLE} or {KEY_VARIABLE}_NAME"
            )
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{variable} contains a character that is invalid in an HTTP header")
    return ApiKey(variable, value)


def _get_key_variable(endpoint: EndpointConfig) -> str:
    if endpoint.key_variable:
        return endpoint.key_variable
    # OpenAI's key is set in many environments. It is sent only to OpenAI, and only over HTTPS.
    is_encrypted = urlsplit(endpoint.base_url).scheme == "https"
    if endpoint.is_openai and is_encrypted and os.environ.get(_OPENAI_KEY_VARIABLE):
        return _OPENAI_KEY_VARIABLE
    return KEY_VARIABLE


def _parse_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """Give numbers and booleans their JSON types, since a command line passes them as text."""
    parsed = {}
    for name, value in parameters.items():
        if _SECRET_PARAMETER.search(str(name)):
            raise InputError(f"extra_body is saved with the job; put {name} in {KEY_VARIABLE}")
        if isinstance(value, dict):
            parsed[name] = _parse_parameters(value)
        elif isinstance(value, str) and re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?", value):
            parsed[name] = json.loads(value)
        else:
            parsed[name] = value
    return parsed
