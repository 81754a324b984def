"""Passes a request from an API replica of the old model to one of the new model.

When the last old engine stops taking requests, the old API replicas still hold some that were uploading or on their
way to an engine, and receive more until Serve has replaced them. Their token ids mean nothing to the new model, so
the HTTP request itself is replayed on a new API replica, and its response is relayed to the client.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.generation import Generation
from raydeploy.api.http.errors import describe, error_response
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

_POLL_S = 0.2
_KEPT_BYTES = 64 << 20
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string", "headers")

EngineModels = Callable[[], Awaitable[set[str | None]]]
"""Gives the models of the running engines, with `None` for an engine that did not answer."""
AskPeer = Callable[[set[str | None], Scope, bytes], AsyncGenerator[Message, None]]
"""Offers a request to any API replica. Yields its response, or nothing if its model is not among those given."""


class Handover:
    """Notices that this replica's model has been replaced, and finds a replica of the new one."""

    def __init__(self, model: str, engine_models: EngineModels, ask_peer: AskPeer, patience: float) -> None:
        self.replaced = False
        """Engines are running, and none of them has this replica's model."""
        self._model = model
        self._engine_models = engine_models
        self._ask_peer = ask_peer
        self._patience = patience

    async def watch(self, client: EngineClient) -> None:
        """Until cancelled, fail the requests that wait for a replaced model. `HandOverRequests` catches their 503s."""
        earlier: set[Generation] = set()
        while True:
            await asyncio.sleep(_POLL_S)
            waiting = set(client.waiting())
            # An engine normally takes a request within milliseconds, so a healthy deployment is never asked.
            if waiting & earlier:
                models = await self._engine_models()
                self.replaced = bool(models) and not models & {self._model, None}
                for generation in client.waiting() if self.replaced else ():
                    client.fail(generation, EngineDownError("the model was replaced; send the request again"))
            earlier = waiting

    async def forward(self, scope: Scope, body: bytes, send: Send) -> bool:
        """Relay a new replica's response to `send`. Returns false, having sent nothing, if none took the request."""
        portable_scope = {key: scope[key] for key in _SCOPE_KEYS if key in scope}
        deadline = time.monotonic() + self._patience
        answered = False
        while time.monotonic() < deadline:
            try:
                models = await self._engine_models()
                async with contextlib.aclosing(self._ask_peer(models, portable_scope, body)) as response:
                    async for message in response:
                        answered = True
                        await send(message)
            except Exception as error:
                if answered:
                    raise
                logger.warning("an API replica could not take over a request: %r", error)
            if answered:
                return True
            await asyncio.sleep(_POLL_S)
        return False


class HandOverRequests:
    """ASGI middleware. Keeps each body until its response starts, and hands the request over in place of a 503."""

    def __init__(self, app: ASGIApp, handover: Handover) -> None:
        self._app = app
        self._handover = handover
        self._bodies = _Bodies()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        key = object()
        pieces: list[bytes] = []
        refusal: list[Message] = []

        async def receive_and_keep() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                pieces.append(message.get("body", b""))
                if not message.get("more_body"):
                    self._bodies.keep(key, b"".join(pieces))
                    pieces.clear()
            return message

        async def send_or_hold(message: Message) -> None:
            if refusal or (message.get("status") == 503 and self._handover.replaced):
                refusal.append(message)
                return
            self._bodies.take(key)
            await send(message)

        try:
            await self._app(scope, receive_and_keep, send_or_hold)
        finally:
            body = self._bodies.take(key)
        if refusal and body is not None and await self._forward(scope, body, receive, send):
            return
        for message in refusal:
            await send(message)

    async def _forward(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> bool:
        """`Handover.forward`, cut short if the client leaves. Returns whether the request has been dealt with."""
        started = False

        async def relay(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        forwarding = asyncio.create_task(self._handover.forward(scope, body, relay))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([forwarding, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                return forwarding.result()
        finally:
            forwarding.cancel()
            disconnect.cancel()
        if not started:
            await error_response(describe(ClientDisconnect()), scope)(scope, receive, send)
        return True


async def replay(app: ASGIApp, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
    """Run a request that another replica handed over, and yield its response. Closing the generator aborts it."""
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
    request = asyncio.ensure_future(app(scope, incoming.get, outgoing.put))
    request.add_done_callback(lambda _: outgoing.put_nowait(None))
    try:
        while (message := await outgoing.get()) is not None:
            yield message
        await request
    finally:
        request.cancel()


class _Bodies:
    """Over the limit, the oldest are forgotten. Engines have most likely taken those requests long ago."""

    def __init__(self) -> None:
        self._bodies: dict[object, bytes] = {}
        self._size = 0

    def keep(self, key: object, body: bytes) -> None:
        self._bodies[key] = body
        self._size += len(body)
        while self._size > _KEPT_BYTES:
            self.take(next(iter(self._bodies)))

    def take(self, key: object) -> bytes | None:
        body = self._bodies.pop(key, None)
        if body is not None:
            self._size -= len(body)
        return body


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
