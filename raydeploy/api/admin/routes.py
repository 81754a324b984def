"""The routes that change the server's state, and the admin key that guards them."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from engine.errors import RequestError
from raydeploy.api.admin import shapes
from raydeploy.api.admin.coordinator import Coordinator, UpdateError
from raydeploy.api.dialects.fields import B
from raydeploy.api.http.errors import ForbiddenError, WrongKeyError, json_response
from raydeploy.api.http.key import has_key
from raydeploy.api.http.operations import Operation
from raydeploy.api.http.routes import Routes
from raydeploy.settings import ADMIN_KEY_VARIABLE

T = TypeVar("T")

_MAX_FLUSH_TIMEOUT_S = 3600


class AdminRoutes:
    def __init__(
        self, routes: Routes, coordinator: Coordinator, key_digest: bytes | None, admin_digest: bytes | None
    ) -> None:
        self._routes = routes
        self._coordinator = coordinator
        self._key_digest = key_digest
        self._admin_digest = admin_digest
        self._running: set[asyncio.Task[Any]] = set()

    def operations(self) -> list[Operation]:
        # Without an admin key, flushing is left to the ordinary key, so that benchmarks can do it.
        guards_flush = self._admin_digest is not None
        flush_summary = "Empty the prefix cache"
        return [
            Operation("GET", "/flush_cache", self.flush_cache, flush_summary, name="flush", admin=guards_flush),
            Operation("POST", "/flush_cache", self.flush_cache, flush_summary, admin=guards_flush),
            Operation(
                "POST",
                "/pause_generation",
                self.pause,
                "Stop generating, and queue new requests",
                reply=shapes.Done,
                body=shapes.PauseBody,
                example={"mode": "in_place"},
                admin=True,
            ),
            Operation(
                "POST",
                "/continue_generation",
                self.resume,
                "End a pause",
                reply=shapes.Done,
                body=shapes.ContinueBody,
                admin=True,
            ),
            Operation(
                "POST",
                "/update_weights_from_disk",
                self.update_weights,
                "Load new weights of the same model on every engine",
                reply=shapes.UpdateResult,
                body=shapes.UpdateBody,
                example={"model_path": "/checkpoints/step-100", "weight_version": "step-100"},
                admin=True,
            ),
            Operation(
                "POST",
                "/update_draft_from_disk",
                self.update_draft,
                "Load new weights of the same draft on every engine, under its running requests",
                reply=shapes.DraftResult,
                body=shapes.DraftBody,
                example={"draft_path": "/drafts/step-100"},
                admin=True,
            ),
        ]

    async def flush_cache(self, request: Request) -> Response:
        if self._admin_digest is not None:
            self._require_admin(request)
        if await self._coordinator.flush_cache(_read_timeout(request)):
            return PlainTextResponse("Cache flushed.\n")
        return PlainTextResponse(
            "The cache cannot be flushed while requests are running. Add ?timeout=SECONDS to wait for them.\n", 400
        )

    async def pause(self, request: Request) -> Response:
        body = await self._read(request, shapes.PauseBody)
        await self._to_completion(self._coordinator.pause(body.mode))
        return json_response(shapes.Done("ok", "Generation is paused."))

    async def resume(self, request: Request) -> Response:
        await self._read(request, shapes.ContinueBody)
        await self._to_completion(self._coordinator.resume())
        return json_response(shapes.Done("ok", "Generation continues."))

    async def update_weights(self, request: Request) -> Response:
        body = await self._read(request, shapes.UpdateBody)
        update = self._coordinator.update_weights(body.model_path, body.weight_version, body.abort_all_requests)
        try:
            num_held = await self._to_completion(update)
        except UpdateError as error:
            return json_response(shapes.UpdateResult(False, f"The weights were not changed: {error}", 0), 400)
        return json_response(shapes.UpdateResult(True, "The weights are updated.", num_held))

    async def update_draft(self, request: Request) -> Response:
        body = await self._read(request, shapes.DraftBody)
        try:
            await self._to_completion(self._coordinator.update_draft(body.draft_path))
        except UpdateError as error:
            return json_response(shapes.DraftResult(False, f"The draft was not changed: {error}"), 400)
        return json_response(shapes.DraftResult(True, "The draft is updated."))

    async def _read(self, request: Request, kind: type[B]) -> B:
        self._require_admin(request)
        return await self._routes.read(request, kind, lambda body: body)

    def _require_admin(self, request: Request) -> None:
        if self._admin_digest is None:
            raise ForbiddenError(
                f"this route is off, because the server has no admin key; set {ADMIN_KEY_VARIABLE} or --admin-api-key"
            )
        if has_key(request.scope, self._admin_digest):
            return
        if self._key_digest is not None and has_key(request.scope, self._key_digest):
            raise ForbiddenError("this route needs the admin key, not the API key")
        raise WrongKeyError("the admin key is missing or wrong; send it as `Authorization: Bearer KEY`")

    async def _to_completion(self, operation: Coroutine[Any, Any, T]) -> T:
        """An operation goes on if its client leaves. Stopping half way could leave the engines in different states."""
        task = asyncio.create_task(operation)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)


def _read_timeout(request: Request) -> float:
    given = request.query_params.get("timeout", "0")
    try:
        seconds = float(given)
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= _MAX_FLUSH_TIMEOUT_S:
        raise RequestError(f"timeout must be from 0 to {_MAX_FLUSH_TIMEOUT_S} seconds, not {given!r:.40}", "timeout")
    return seconds
