"""The `api` deployment."""

import asyncio
import contextlib

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from engine.checkpoints.hub import resolve
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.text import Tokenizer
from raydeploy.api.client import EngineClient
from raydeploy.api.listener import Listener, open_port
from raydeploy.api.routes import Routes
from raydeploy.cluster.messages import EngineStatus
from raydeploy.cluster.placement import this_node
from raydeploy.settings import ListenConfig, ServeConfig


def _load_tokenizer(model: str) -> Tokenizer:
    tokenizer = Tokenizer(resolve(model, weights=False))
    with contextlib.suppress(RequestError):
        # Compiles the template, which would otherwise delay the first request.
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    return tokenizer


class _Api:
    async def __init__(  # type: ignore[misc]
        self, config: EngineConfig, deployment: ServeConfig, listen: ListenConfig | None, engines: DeploymentHandle
    ) -> None:
        tokenizer = await asyncio.to_thread(_load_tokenizer, config.model)
        self._client = EngineClient(engines, this_node())
        self._app = Routes(config, deployment, tokenizer, self._client).app()
        if listen is not None:
            self._listener = Listener(self._app, open_port(listen, shared=deployment.min_api_replicas > 1))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def engines(self) -> list[EngineStatus]:
        """For `outrider serve`, whose machine may have no route to the HTTP port."""
        return await self._client.statuses()

    async def __del__(self) -> None:
        if hasattr(self, "_listener"):
            await self._listener.close()
        if hasattr(self, "_client"):
            self._client.close()


ApiReplica = serve.ingress()(_Api)
