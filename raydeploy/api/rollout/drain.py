"""Lets an API replica finish the requests that it has accepted, while it refuses new ones."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from raydeploy.api.http.errors import describe, error_response
from raydeploy.api.metrics.traffic import path_in_app
from raydeploy.cluster.supervisor import EngineDownError

DRAIN_S = 600
"""The longest that a stopping replica of either kind waits for its open requests."""
_ALWAYS_SERVED = ("/abort_request", "/metrics", "/server_info")
"""An operator needs these to watch a drain or to cut it short."""


@dataclass
class Drain:
    started: bool = False
    requests: int = 0
    """Accepted and not yet answered in full. That includes those still uploading or compiling a grammar."""


class RefuseWhileDraining:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app = app
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or path_in_app(scope) in _ALWAYS_SERVED:
            await self._app(scope, receive, send)
        elif self._drain.started:
            problem = describe(EngineDownError("the server is shutting down"))
            await error_response(problem, scope)(scope, receive, send)
        else:
            self._drain.requests += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._drain.requests -= 1
