"""The `engine` deployment. Its calls carry no tokens: they stay open so that Serve can route, drain and scale."""

import asyncio

from ray import serve

from engine.config import EngineConfig
from raydeploy.cluster.messages import EngineStatus
from raydeploy.cluster.supervisor import EngineDownError, Supervisor
from raydeploy.settings import ServeConfig

_PROBE_WAIT_S = 3
"""Less than an API replica waits for all engines, so that a silent one does not hide the others."""


class EngineReplica:
    async def __init__(self, config: EngineConfig, deployment: ServeConfig) -> None:  # type: ignore[misc]
        self._name = serve.get_replica_context().replica_id.unique_id
        self._supervisor = Supervisor(config, deployment.gpus_per_shard or 0, engines=deployment.min_engines)
        await self._supervisor.start()

    async def generate(self, request_id: str, submit: bytes) -> str | None:
        """Return when the request ends: `None`, or why the engine failed it. Raising would log a traceback for each."""
        try:
            await self._supervisor.run(request_id, submit)
        except EngineDownError as error:
            return str(error)
        return None

    async def status(self) -> EngineStatus | None:
        """`None` if this engine has failed or does not answer."""
        try:
            return await asyncio.wait_for(self._supervisor.status(self._name), _PROBE_WAIT_S)
        except (EngineDownError, TimeoutError):
            return None

    async def check_health(self) -> None:
        self._supervisor.check()

    async def __del__(self) -> None:
        if hasattr(self, "_supervisor"):
            self._supervisor.close()
