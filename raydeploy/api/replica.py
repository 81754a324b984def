"""The `api` deployment: HTTP, tokenizing and detokenizing."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.middleware import Middleware
from starlette.types import Message, Scope

from engine.config import EngineConfig
from raydeploy.api.admin.coordinator import Coordinator
from raydeploy.api.admin.info import InfoRoutes
from raydeploy.api.admin.member import Backlog, Member
from raydeploy.api.admin.replicas import Replicas
from raydeploy.api.admin.routes import AdminRoutes
from raydeploy.api.client.capacity import follow_capacity
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.pacer import DIRECT_CHUNKS_PER_S, PROXIED_CHUNKS_PER_S
from raydeploy.api.client.peers import Peers
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.http.connections import ConnectionLimits
from raydeploy.api.http.key import digest_of
from raydeploy.api.http.listener import Listener, open_port
from raydeploy.api.http.routes import Routes
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.api.rollout import state
from raydeploy.api.rollout.drain import Drain, RefuseWhileDraining
from raydeploy.api.rollout.handover import Handover, HandOverRequests, replay
from raydeploy.api.rollout.order import wait_for_own_engine
from raydeploy.cluster.control import ControlState
from raydeploy.cluster.messages import EngineStatus, model_key
from raydeploy.cluster.placement import this_node
from raydeploy.imports import quick_imports
from raydeploy.settings import ListenConfig, ServeConfig, find_admin_key, find_api_key, uses_haproxy


class _Api:
    async def __init__(  # type: ignore[misc]
        self,
        config: EngineConfig,
        deployment: ServeConfig,
        listen: ListenConfig | None,
        key_digest: bytes | None,
        admin_digest: bytes | None,
        deploy_id: str,
        engines: DeploymentHandle,
    ) -> None:
        self._model = model_key(config.model, config.revision)
        self._engines = engines
        self._drain = Drain()
        self._listener: Listener | None = None
        self._tasks: list[asyncio.Task[None]] = []
        with quick_imports():
            planner = await asyncio.to_thread(Planner, config, deployment)
        await wait_for_own_engine(engines, config)

        traffic = Traffic(serve.get_replica_context().replica_id.unique_id, self._model)
        traffic.grammars = planner.grammars.counts
        max_engines = deployment.max_engines or deployment.min_engines
        capacity = max_engines * config.capacity
        is_proxied = listen is None and not uses_haproxy()
        chunks_per_s = PROXIED_CHUNKS_PER_S / deployment.min_api_replicas if is_proxied else DIRECT_CHUNKS_PER_S
        patience = deployment.engine_timeout
        self._client = EngineClient(engines, this_node(), self._model, traffic, capacity, patience, chunks_per_s)
        peers = Peers(self._client)
        replicas = Replicas()
        self._client.control = await replicas.join(deploy_id)
        self._member = Member(self._client)
        # A key may be set on this node and not on the one that built the application.
        key_digest = key_digest or digest_of(find_api_key())
        admin_digest = admin_digest or digest_of(find_admin_key())
        routes = Routes(config, deployment, planner, self._client, peers)
        info = InfoRoutes(config, planner, self._client)
        admin = AdminRoutes(routes, Coordinator(self._member, replicas, planner.tokenizer), key_digest, admin_digest)
        self._app = routes.app(key_digest, more=[*info.operations(), *admin.operations()])
        # `add_middleware` would put these outside the key check and the counting of responses.
        self._app.user_middleware.append(Middleware(RefuseWhileDraining, self._drain))
        if listen is None:
            handover = Handover(self._model, self._engine_models, peers.hand_over, deployment.engine_timeout)
            self._app.user_middleware.append(Middleware(HandOverRequests, handover))
            self._tasks.append(asyncio.create_task(handover.watch(self._client)))
        else:
            port = open_port(listen, shared=deployment.min_api_replicas > 1)
            self._listener = Listener(self._app, port, traffic, ConnectionLimits())

        def set_capacity(per_engine: int) -> None:
            self._client.capacity = max_engines * per_engine
            planner.limit_choices(deployment.min_engines * per_engine)

        self._tasks.append(asyncio.create_task(follow_capacity(self._client, config, set_capacity)))
        self._tasks.append(asyncio.create_task(state.report_status(traffic)))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def engines(self) -> list[EngineStatus]:
        """For `outrider serve`, whose machine may have no route to the HTTP port."""
        return await self._client.statuses()

    async def abort(self, name: str | None) -> int:
        return self._client.abort(name)

    async def traffic(self) -> Traffic:
        return self._client.traffic

    async def control_state(self) -> ControlState:
        return self._member.state

    async def hold(self, operation: str, recall: bool) -> Backlog | None:
        return self._member.hold(operation, recall)

    async def release(self, operation: str, control: ControlState) -> None:
        self._member.release(operation, control)

    async def drain(self) -> int:
        """Refuse new requests from now on. Returns how many accepted ones are still open."""
        self._drain.started = True
        if self._member.state.pause is not None:
            self._client.abort(None)  # they could never finish
        if self._listener is not None:
            self._listener.stop()
        return self._drain.requests

    async def take_over(self, models: set[str | None], scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """Answer a request of a replica whose model was replaced, if this one's is among the running `models`."""
        if self._model in models:
            async with contextlib.aclosing(replay(self._app, scope, body)) as response:
                async for message in response:
                    yield message

    async def _engine_models(self) -> set[str | None]:
        configs = await state.engine_configs(self._engines)
        return {None if each is None else model_key(each.model, each.revision) for each in configs}

    async def __del__(self) -> None:
        if not hasattr(self, "_client"):  # the constructor failed, or is still waiting for its engine
            return
        if self._listener is not None:
            await self._listener.close()
        for task in self._tasks:
            task.cancel()
        self._client.close()


ApiReplica = serve.ingress()(_Api)
