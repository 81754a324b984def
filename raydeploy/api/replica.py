"""The `api` deployment."""

import asyncio

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from engine.config import EngineConfig
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.peers import Peers
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.http.key import digest_of
from raydeploy.api.http.listener import Listener, open_port
from raydeploy.api.http.routes import Routes
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.messages import EngineStatus
from raydeploy.cluster.placement import this_node
from raydeploy.settings import ListenConfig, ServeConfig, find_api_key


class _Api:
    async def __init__(  # type: ignore[misc]
        self,
        config: EngineConfig,
        deployment: ServeConfig,
        listen: ListenConfig | None,
        key_digest: bytes | None,
        engines: DeploymentHandle,
    ) -> None:
        planner = await asyncio.to_thread(Planner, config, deployment)
        traffic = Traffic(serve.get_replica_context().replica_id.unique_id)
        capacity = (deployment.max_engines or deployment.min_engines) * config.capacity
        self._client = EngineClient(engines, this_node(), config.model, traffic, capacity, deployment.engine_timeout)
        # The key may be set on this node and not on the one that built the application.
        key_digest = key_digest or digest_of(find_api_key())
        self._app = Routes(config, deployment, planner, self._client, Peers(self._client)).app(key_digest)
        if listen is not None:
            self._listener = Listener(self._app, open_port(listen, shared=deployment.min_api_replicas > 1))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def engines(self) -> list[EngineStatus]:
        """For `outrider serve`, whose machine may have no route to the HTTP port."""
        return await self._client.statuses()

    async def abort(self, name: str | None) -> int:
        return self._client.abort(name)

    async def traffic(self) -> Traffic:
        return self._client.traffic

    async def __del__(self) -> None:
        if hasattr(self, "_listener"):
            await self._listener.close()
        if hasattr(self, "_client"):
            self._client.close()


ApiReplica = serve.ingress()(_Api)
