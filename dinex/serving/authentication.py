"""Check a request's host, origin and API key, before any other handler reads it."""

import hashlib
import hmac
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from dinex.runtime.environment import is_loopback
from dinex.serving.errors import ApiError

# These reveal nothing about a model, and a browser or a health probe sends no key.
PUBLIC_PATHS = ("/", "/page.js", "/page.css", "/examples.json", "/healthz", "/openapi.json")


@dataclass
class AuthenticationMiddleware:
    """Requires `key` as a bearer token, if set. With `loopback`, Host and Origin must be local."""

    app: ASGIApp
    key: str | None
    loopback: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._find_access_error(scope) if scope["type"] == "http" else None
        handler = error.to_response() if error else self.app
        await handler(scope, receive, send)

    def _find_access_error(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if self.loopback:
            # Any web page can make a browser call loopback, also by DNS rebinding.
            if not _is_local(f"//{headers.get('host', '')}"):
                return ApiError(403, "this server accepts only a loopback Host header", "Host")
            if not all(map(_is_local, headers.getlist("origin"))):
                return ApiError(403, "this server accepts only a loopback Origin header", "Origin")
        if self.key and scope["path"] not in PUBLIC_PATHS:
            scheme, _, supplied_key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not _is_same_key(supplied_key.strip(), self.key):
                return ApiError(401, "send the API key as 'Bearer KEY'", "Authorization")
        return None


def _is_local(url: str) -> bool:
    try:
        return "@" not in url and is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


def _is_same_key(supplied_key: str, key: str) -> bool:
    # Compare hashes, so that the timing does not reveal the key's length either.
    return hmac.compare_digest(
        *(hashlib.sha256(value.encode()).digest() for value in (supplied_key, key))
    )
