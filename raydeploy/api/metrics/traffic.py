"""An API replica's running totals, and its line in the log for each reply."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.errors import DeadlineError
from engine.protocol import FinishReason, Output
from engine.scheduler.meter import Histogram
from raydeploy.api.client.generation import Generation

logger = logging.getLogger("ray.serve")

ARRIVED = "outrider.arrived"
"""The key of a request's arrival time in its ASGI scope."""
_CLIENT_LEFT = 499


@dataclass
class Traffic:
    replica: str
    model: str = ""
    """The `--model` whose tokenizer this replica has. It can use only engines with the same one."""
    serve_status: str = ""
    """The application's status, as Serve last gave it to this replica."""
    open: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    failovers: int = 0
    finished: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(FinishReason), 0))
    responses: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By route and status."""
    uploads_open: int = 0
    upload_bytes: int = 0
    uploads_dropped: dict[str, int] = field(default_factory=lambda: {"timeout": 0, "memory": 0})
    connections_idle: int = 0
    connections_dropped: dict[str, int] = field(default_factory=lambda: {"timeout": 0, "size": 0, "count": 0})
    grammars: dict[str, int] = field(default_factory=dict)
    """By outcome. The grammar sandbox keeps these up to date."""
    first_token: Histogram = field(default_factory=Histogram)
    inter_token: Histogram = field(default_factory=Histogram)
    request: Histogram = field(default_factory=Histogram)

    def add_round(self, generation: Generation, output: Output, now: float) -> None:
        if not output.tokens and (output.offset or output.finish_reason != "length"):  # `max_tokens` may be 0
            return
        waited = now - generation.heard
        generation.heard = now
        self.output_tokens += len(output.tokens)
        if output.offset:
            self.inter_token.add(waited, len(output.tokens))
        else:
            self.first_token.add(waited)
            self.prompt_tokens += len(generation.request.prompt)
            self.cached_tokens += output.cached_tokens

    def add_reply(self, choices: Sequence[Generation], arrived: float) -> None:
        """Count a reply that has ended. One that no engine took is counted only as an HTTP response."""
        if not (taken := [choice for choice in choices if choice.queued or choice.received]):
            return
        seconds = time.monotonic() - arrived
        reasons = [_reason(choice) for choice in taken]
        self.request.add(seconds)
        for reason in reasons:
            self.finished[reason] += 1
        logger.info(
            "request %r: %s after %.3f s, %d prompt tokens, %d output tokens",
            taken[0].name,
            ", ".join(sorted(set(reasons))),
            seconds,
            sum(len(choice.request.prompt) for choice in taken),
            sum(len(choice.received) for choice in taken),
            extra={"log_to_stderr": False},
        )


def _reason(choice: Generation) -> str:
    if choice.finished and choice.stream.finish_reason:
        return choice.stream.finish_reason
    if choice.error is None or isinstance(choice.error, ClientDisconnect):
        return "abort"
    return "timeout" if isinstance(choice.error, DeadlineError) else "error"


class CountResponses:
    """ASGI middleware. A path is the client's text, so it is counted under the route that it names, or as "other"."""

    def __init__(self, app: ASGIApp, traffic: Traffic, routes: Sequence[str]) -> None:
        self._app = app
        self._traffic = traffic
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope[ARRIVED] = time.monotonic()
        status = None

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, watch)
        except asyncio.CancelledError:
            # Serve's proxy cancels the request's task when its client leaves.
            status = status or _CLIENT_LEFT
            raise
        finally:
            self._traffic.responses[self._route(path_in_app(scope)), str(status or 500)] += 1

    def _route(self, path: str) -> str:
        for route in self._routes:
            stem, opens, _ = route.partition("{")
            if path == route or (opens and path.startswith(stem)):
                return route.replace(":path", "")
        return "other"


def path_in_app(scope: Scope) -> str:
    """The request's path without Serve's `route_prefix`."""
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
