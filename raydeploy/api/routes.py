"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.config import EngineConfig
from engine.errors import OutriderError
from engine.text import Tokenizer
from raydeploy.api.bodies import (
    ChatBody,
    CompletionBody,
    GenerateBody,
    GenerateSampling,
    one_prompt,
    read_body,
    read_fields,
)
from raydeploy.api.client import EngineClient, Generation
from raydeploy.api.errors import UnknownModelError, error_response, json_response
from raydeploy.api.formats import ChatFormat, CompletionFormat, GenerateFormat
from raydeploy.api.metrics import metrics_response
from raydeploy.api.reply import Reply
from raydeploy.cluster.supervisor import EngineDownError
from raydeploy.settings import ServeConfig

_INLINE_CHARACTERS = 2048
"""Longer prompts are tokenised in a thread, so that other streams keep flowing."""


class Routes:
    def __init__(self, config: EngineConfig, deployment: ServeConfig, tokenizer: Tokenizer, client: EngineClient):
        self._model = deployment.served_model_name or config.model
        self._settings = asdict(config) | asdict(deployment) | {"served_model_name": self._model}
        self._tokenizer = tokenizer
        self._client = client
        self._card = {"id": self._model, "object": "model", "created": int(time.time()), "owned_by": "outrider"}

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.add_route("/v1/chat/completions", self.chat, ["POST"])
        app.add_route("/v1/completions", self.complete, ["POST"])
        app.add_route("/generate", self.generate, ["POST"])
        app.add_route("/v1/models", self.models, ["GET"])
        app.add_route("/v1/models/{name:path}", self.model, ["GET"])
        app.add_route("/health", self.health, ["GET"])
        app.add_route("/server_info", self.server_info, ["GET"])
        app.add_route("/metrics", self.metrics, ["GET"])
        for kind in (OutriderError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _on_error)
        return app

    async def chat(self, request: Request) -> Response:
        body = read_body(await request.body(), ChatBody)
        self._check_model(body.model)
        params, messages = body.params(), body.conversation()
        size = sum(len(message["content"]) + 20 for message in messages)
        generation = Generation(self._tokenizer, await _tokenise(self._tokenizer.encode_chat, messages, size), params)
        form = ChatFormat(generation, self._model, bool(body.stream_options.include_usage))
        return Reply(self._client, form, body.stream)

    async def complete(self, request: Request) -> Response:
        body = read_body(await request.body(), CompletionBody)
        self._check_model(body.model)
        params = body.params()
        generation = Generation(self._tokenizer, await self._ids(one_prompt(body.prompt, "prompt")), params)
        form = CompletionFormat(generation, self._model, bool(body.stream_options.include_usage))
        return Reply(self._client, form, body.stream)

    async def generate(self, request: Request) -> Response:
        body = read_body(await request.body(), GenerateBody)
        params = read_fields(body.sampling_params, GenerateSampling).params()
        generation = Generation(self._tokenizer, await self._ids(body.prompt()), params)
        return Reply(self._client, GenerateFormat(generation, body.rid), body.stream)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        if not await self._client.healthy():
            raise EngineDownError("no engine is working")
        return json_response({"status": "ok"})

    async def server_info(self, request: Request) -> Response:
        return json_response({"settings": self._settings, "engines": await self._client.statuses()})

    async def metrics(self, request: Request) -> Response:
        return metrics_response(await self._client.statuses())

    def _check_model(self, name: str) -> None:
        if name not in (self._model, "default"):
            raise UnknownModelError(f"the model {name!r:.200} is not served here; use {self._model!r}", "model")

    async def _ids(self, prompt: str | list[int]) -> list[int]:
        return await _tokenise(self._tokenizer.encode, prompt, len(prompt)) if isinstance(prompt, str) else prompt


async def _tokenise(encode: Callable[[Any], list[int]], prompt: Any, characters: int) -> list[int]:
    return encode(prompt) if characters <= _INLINE_CHARACTERS else await asyncio.to_thread(encode, prompt)


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error)
