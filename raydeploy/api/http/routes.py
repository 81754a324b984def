"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.config import EngineConfig
from engine.errors import OutriderError, RequestError
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.peers import Peers
from raydeploy.api.dialects import shapes
from raydeploy.api.dialects.bodies import (
    AbortBody,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerateBody,
    TokenizeBody,
)
from raydeploy.api.dialects.fields import B, read_body
from raydeploy.api.dialects.formats import Format
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.dialects.shapes import Completion
from raydeploy.api.http.errors import error_response, json_response
from raydeploy.api.http.key import RequireKey
from raydeploy.api.http.openapi import Operation, describe_api
from raydeploy.api.http.reply import Reply
from raydeploy.api.http.uploads import Uploads
from raydeploy.api.metrics.prometheus import metrics_response
from raydeploy.api.metrics.traffic import CountResponses
from raydeploy.cluster.supervisor import EngineDownError
from raydeploy.settings import ServeConfig

T = TypeVar("T")

_INLINE_BYTES = 2560
"""Longer bodies are read and tokenised in a thread, so that other streams keep flowing."""
_HUGE_BYTES = 1 << 20
"""Longer ones take turns: tokenising needs over a hundred times the memory of the text."""
_UNCHECKED_TOKENS = 16384
"""A longer prompt is checked here, since receiving one that is far too long would hold up an engine's rounds."""


class Routes:
    def __init__(
        self,
        config: EngineConfig,
        deployment: ServeConfig,
        planner: Planner,
        client: EngineClient,
        peers: Peers,
    ) -> None:
        self._settings = asdict(config) | asdict(deployment) | {"served_model_name": planner.model}
        self._planner, self._client, self._peers = planner, client, peers
        self._card = shapes.ModelCard(planner.model, "model", int(time.time()), "outrider")
        self._huge_bodies = ThreadPoolExecutor(1)
        self._uploads = Uploads(client.traffic)

    def app(self, key_digest: bytes | None) -> FastAPI:
        chat, chunk, text = Completion[shapes.ChatChoice], Completion[shapes.ChatDelta], Completion[shapes.TextChoice]
        generated = shapes.Generated | list[shapes.Generated]
        operations = [
            Operation("/v1/chat/completions", self.chat, "Reply to a conversation", chat, ChatBody, chunk),
            Operation("/v1/completions", self.complete, "Continue a prompt", text, CompletionBody, text),
            Operation("/generate", self.generate, "Continue, as SGLang", generated, GenerateBody, shapes.Generated),
            Operation("/abort_request", self.abort, "End a reply early", shapes.Aborted, AbortBody),
            Operation("/tokenize", self.tokenize, "Turn text into tokens", shapes.Tokenized, TokenizeBody),
            Operation("/detokenize", self.detokenize, "Turn tokens into text", shapes.Detokenized, DetokenizeBody),
            Operation("/v1/models", self.models, "List the served model", shapes.ModelList),
            Operation("/v1/models/{name:path}", self.model, "Describe the served model", shapes.ModelCard),
            Operation("/health", self.health, "Say whether a request could be served", shapes.Health),
            Operation("/server_info", self.server_info, "Give the settings and the engines", shapes.ServerInfo),
            Operation("/metrics", self.metrics, "Give Prometheus metrics", None),
        ]
        self._description = describe_api(operations, self._planner.model, keyed=key_digest is not None)
        app = FastAPI(openapi_url=None)
        for each in operations:
            app.add_route(each.path, each.handler, [each.method])
        app.add_route("/openapi.json", self.openapi, ["GET"])
        app.add_route("/docs", self.docs, ["GET"])
        for kind in (OutriderError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _on_error)
        if key_digest is not None:
            app.add_middleware(RequireKey, digest=key_digest)
        app.add_middleware(CountResponses, traffic=self._client.traffic, routes=[each.path for each in operations])
        return app

    async def chat(self, request: Request) -> Response:
        return await self._reply(await self._plan(request, ChatBody, self._planner.chat))

    async def complete(self, request: Request) -> Response:
        return await self._reply(await self._plan(request, CompletionBody, self._planner.complete))

    async def generate(self, request: Request) -> Response:
        return await self._reply(await self._plan(request, GenerateBody, self._planner.generate))

    async def tokenize(self, request: Request) -> Response:
        return json_response(await self._plan(request, TokenizeBody, self._planner.tokenize))

    async def detokenize(self, request: Request) -> Response:
        return json_response(await self._plan(request, DetokenizeBody, self._planner.detokenize))

    async def abort(self, request: Request) -> Response:
        body = await self._plan(request, AbortBody, lambda body: body)
        if not body.rid and not body.abort_all:
            raise RequestError("give the rid of a request, or set abort_all", "rid")
        return json_response(shapes.Aborted(await self._peers.abort(None if body.abort_all else body.rid)))

    async def models(self, request: Request) -> Response:
        return json_response(shapes.ModelList("list", [self._card]))

    async def model(self, request: Request) -> Response:
        self._planner.check_model(request.path_params["name"])
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        if not await self._client.healthy():
            raise EngineDownError("no engine is working")
        return json_response(shapes.Health("ok"))

    async def server_info(self, request: Request) -> Response:
        return json_response(shapes.ServerInfo(self._settings, self._planner.defaults, await self._client.statuses()))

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

    async def _plan(self, request: Request, kind: type[B], plan: Callable[[B], T]) -> T:
        async with self._uploads.read(request) as data:
            if len(data) > _INLINE_BYTES:
                threads = self._huge_bodies if len(data) > _HUGE_BYTES else None
                return await asyncio.get_running_loop().run_in_executor(threads, lambda: plan(read_body(data, kind)))
            body = read_body(data, kind)
        return await asyncio.to_thread(plan, body) if body.is_costly() else plan(body)

    async def _reply(self, form: Format) -> Response:
        choices = form.choices
        # Of several choices, none should start if another is going to be refused.
        large = len(choices) > 1 or len(choices[0].request.prompt) > _UNCHECKED_TOKENS
        if large and (report := await self._client.report()):
            for choice in choices:
                if choice.request.choice == 0:
                    report.check(choice.request)
        return Reply(self._client, form)


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error)
