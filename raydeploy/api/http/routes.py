"""The route table, and the handlers of the routes that are too small for a module of their own."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.config import EngineConfig
from engine.errors import OutriderError, RequestError
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.peers import Peers
from raydeploy.api.dialects.anthropic import CountTokensBody, TokenCount
from raydeploy.api.dialects.base import Dialect
from raydeploy.api.dialects.fields import B, read_body
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.dialects.registry import DIALECTS
from raydeploy.api.dialects.tokens import DetokenizeBody, Detokenized, TokenizeBody, Tokenized
from raydeploy.api.http import shapes
from raydeploy.api.http.cors import allow_origins
from raydeploy.api.http.errors import describe, error_response, json_response
from raydeploy.api.http.key import RequireKey
from raydeploy.api.http.openapi import describe_api
from raydeploy.api.http.operations import Operation
from raydeploy.api.http.reply import Reply
from raydeploy.api.http.uploads import Uploads
from raydeploy.api.metrics.prometheus import metrics_response
from raydeploy.api.metrics.traffic import CountResponses
from raydeploy.cluster.supervisor import EngineDownError
from raydeploy.settings import ServeConfig

T = TypeVar("T")

_MAX_INLINE_BYTES = 2560
"""Longer bodies are parsed and tokenized in a thread, so that other streams keep flowing."""
_MAX_CONCURRENT_BYTES = 1 << 20
"""Longer bodies take turns in one thread: tokenizing needs over a hundred times the memory of the text."""


class Routes:
    def __init__(
        self,
        config: EngineConfig,
        deployment: ServeConfig,
        planner: Planner,
        client: EngineClient,
        peers: Peers,
    ) -> None:
        self._settings = config.as_json() | asdict(deployment) | {"served_model_name": planner.model}
        self._allowed_origins = deployment.allowed_origins
        self._planner = planner
        self._client = client
        self._peers = peers
        self._cards = {name: shapes.ModelCard(name, "model", int(time.time()), "outrider") for name in planner.names}
        self._huge_bodies = ThreadPoolExecutor(1)
        self._uploads = Uploads(client.traffic)

    def app(self, key_digest: bytes | None, more: Sequence[Operation] = ()) -> FastAPI:
        """`more` are the routes of other modules, which may use `read` for their bodies."""
        operations = [*map(self._generating, DIALECTS.values()), *self._operations(), *more]
        self._description = describe_api(operations, self._planner.names, keyed=key_digest is not None)
        app = FastAPI(openapi_url=None)
        for operation in operations:
            app.add_route(operation.path, operation.handler, [operation.method])
        app.add_route("/openapi.json", self.openapi, ["GET"])
        app.add_route("/docs", self.docs, ["GET"])
        for kind in (OutriderError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _on_error)
        if key_digest is not None:
            admin_routes = [each.path for each in operations if each.admin]
            app.add_middleware(RequireKey, digest=key_digest, admin_routes=admin_routes)
        allow_origins(app, self._allowed_origins)
        app.add_middleware(CountResponses, traffic=self._client.traffic, routes=[each.path for each in operations])
        return app

    async def read(self, request: Request, kind: type[B], prepare: Callable[[B], T]) -> T:
        """Read a body of this kind and pass it to `prepare`, off the event loop if that may take long."""
        async with self._uploads.read(request) as data:
            if len(data) > _MAX_INLINE_BYTES:
                threads = self._huge_bodies if len(data) > _MAX_CONCURRENT_BYTES else None
                return await asyncio.get_running_loop().run_in_executor(threads, lambda: prepare(read_body(data, kind)))
            body = read_body(data, kind)
        return await asyncio.to_thread(prepare, body) if body.is_costly() else prepare(body)

    def _generating(self, dialect: Dialect) -> Operation:
        prepare = partial(self._planner.prepare, dialect)

        async def generate(request: Request) -> Response:
            return Reply(self._client, self._planner.grammars, await self.read(request, dialect.body, prepare))

        return Operation(
            "POST",
            dialect.path,
            generate,
            dialect.summary,
            reply=dialect.reply,
            body=dialect.body,
            example=dialect.example,
            events=dialect.events,
            name=dialect.name,
        )

    def _operations(self) -> list[Operation]:
        return [
            Operation(
                "POST",
                "/v1/messages/count_tokens",
                self.count_tokens,
                "Count the tokens of a Messages request's prompt",
                reply=TokenCount,
                body=CountTokensBody,
                example={"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
            ),
            Operation(
                "POST",
                "/abort_request",
                self.abort,
                "End a reply early",
                reply=shapes.Aborted,
                body=shapes.AbortBody,
                example={"rid": "my-request"},
            ),
            Operation(
                "POST",
                "/tokenize",
                self.tokenize,
                "Turn text into tokens",
                reply=Tokenized,
                body=TokenizeBody,
                example={"prompt": "The sky is blue"},
            ),
            Operation(
                "POST",
                "/detokenize",
                self.detokenize,
                "Turn tokens into text",
                reply=Detokenized,
                body=DetokenizeBody,
                example={"tokens": [72, 73]},
            ),
            Operation("GET", "/v1/models", self.models, "List the served model", reply=shapes.ModelList),
            Operation("GET", "/v1/models/{name:path}", self.model, "Describe the served model", reply=shapes.ModelCard),
            Operation("GET", "/health", self.health, "Say whether a request could be served", reply=shapes.Health),
            Operation("GET", "/server_info", self.server_info, "Give settings and engines", reply=shapes.ServerInfo),
            Operation(
                "GET",
                "/get_server_info",
                self.server_info,
                "Give settings and engines",
                reply=shapes.ServerInfo,
                name="get_server_info",
            ),
            Operation("GET", "/metrics", self.metrics, "Give Prometheus metrics"),
        ]

    async def count_tokens(self, request: Request) -> Response:
        def count(body: CountTokensBody) -> int:
            return self._planner.count_tokens(body.model, body.to_chat())

        return json_response(TokenCount(await self.read(request, CountTokensBody, count)))

    async def tokenize(self, request: Request) -> Response:
        return json_response(await self.read(request, TokenizeBody, self._planner.tokenize))

    async def detokenize(self, request: Request) -> Response:
        return json_response(await self.read(request, DetokenizeBody, self._planner.detokenize))

    async def abort(self, request: Request) -> Response:
        body = await self.read(request, shapes.AbortBody, lambda body: body)
        if not body.rid and not body.abort_all:
            raise RequestError("give the rid of a request, or set abort_all", "rid")
        return json_response(shapes.Aborted(await self._peers.abort(None if body.abort_all else body.rid)))

    async def models(self, request: Request) -> Response:
        return json_response(shapes.ModelList("list", list(self._cards.values())))

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"]
        self._planner.check_model(name)
        return json_response(self._cards.get(name) or self._cards[self._planner.model])

    async def health(self, request: Request) -> Response:
        if not await self._client.healthy():
            raise EngineDownError("no engine is working")
        return json_response(shapes.Health("ok"))

    async def server_info(self, request: Request) -> Response:
        statuses = await self._client.statuses()
        internal_states = [shapes.InternalState(status.tokens_per_round) for status in statuses]
        info = shapes.ServerInfo(self._settings, self._planner.defaults, statuses, internal_states)
        # SGLang's routers and benchmarks look for the settings at the top level.
        top_level = self._settings | {"model_path": self._settings["model"]}
        return json_response(top_level | msgspec.structs.asdict(info))

    async def metrics(self, request: Request) -> Response:
        return metrics_response(*await asyncio.gather(self._peers.traffic(), self._client.figures()))

    async def openapi(self, request: Request) -> Response:
        return json_response(self._description)

    async def docs(self, request: Request) -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="Outrider",
            swagger_favicon_url="data:,",
            swagger_ui_parameters={"validatorUrl": None},
        )


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(describe(error), request.scope)
