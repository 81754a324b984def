"""The API key. Replicas hold only its digest, which also makes every comparison the same length."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from raydeploy.api.http.errors import WrongKeyError, error_response
from raydeploy.api.metrics.traffic import path_in_app

OPEN_ROUTES = ("/health", "/metrics")


def digest_of(key: str | None) -> bytes | None:
    return None if key is None else hashlib.sha256(key.encode()).digest()


class RequireKey:
    """Plain ASGI middleware, which adds nothing to a stream's chunks."""

    def __init__(self, app: ASGIApp, digest: bytes) -> None:
        self._app, self._digest = app, digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            error = WrongKeyError("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
            await error_response(error)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if path_in_app(scope) in OPEN_ROUTES:
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest) and scheme.lower() == b"bearer"
