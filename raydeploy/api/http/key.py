"""The API key. Replicas hold only its digest, which also makes every comparison the same length."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from raydeploy.api.http.errors import WrongKeyError, describe, error_response
from raydeploy.api.metrics.traffic import path_in_app

OPEN_ROUTES = ("/health", "/metrics")


def digest_of(key: str | None) -> bytes | None:
    return None if key is None else hashlib.sha256(key.encode()).digest()


def presented_keys(scope: Scope) -> list[bytes]:
    """The keys in a request: a bearer token, and the `x-api-key` that Anthropic's clients send. Some send both."""
    headers = dict(scope["headers"])
    keys = []
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        keys.append(token.strip())
    if b"x-api-key" in headers:
        keys.append(headers[b"x-api-key"].strip())
    return keys


def has_key(scope: Scope, digest: bytes) -> bool:
    return any(hmac.compare_digest(hashlib.sha256(key).digest(), digest) for key in presented_keys(scope))


class RequireKey:
    """Plain ASGI middleware, which adds no work to a stream's chunks."""

    def __init__(self, app: ASGIApp, digest: bytes, admin_routes: Collection[str] = ()) -> None:
        self._exempt = {*OPEN_ROUTES, *admin_routes}
        self._app = app
        self._digest = digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or path_in_app(scope) in self._exempt or has_key(scope, self._digest):
            await self._app(scope, receive, send)
            return
        error = WrongKeyError(
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        )
        await error_response(describe(error), scope)(scope, receive, send)
