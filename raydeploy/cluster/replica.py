"""The `engine` deployment. Its calls carry no tokens: they stay open so that Serve can route, drain and scale."""

import asyncio
import contextlib
import logging

from ray import serve

from engine.config import EngineConfig
from raydeploy.cluster.messages import Destination, EngineFigures, EngineStatus, Loss
from raydeploy.cluster.supervisor import EngineDownError, Supervisor
from raydeploy.settings import ServeConfig

logger = logging.getLogger("ray.serve")

_PROBE_WAIT_S = 3
"""Less than an API replica waits, so that a silent engine's restarts are still reported."""
_HOLD_S = 2
"""How long a request waits here for a restart, before it is sent back to try another engine."""
_RESTART_PAUSES_S = (0, 5)  # the second try is for memory that a killed shard was slow to give back


class EngineReplica:
    """Restarts its own actors, in its own placement group. Serve would take far longer, and is the backstop."""

    async def __init__(self, config: EngineConfig, deployment: ServeConfig) -> None:  # type: ignore[misc]
        self._name = serve.get_replica_context().replica_id.unique_id
        self._config, self._deployment, self._restarts = config, deployment, 0
        self._restarted = asyncio.Event()
        self._supervisor = await self._start()
        self._keeper = asyncio.create_task(self._keep_running())

    async def generate(self, request_id: str, submit: bytes, to: Destination) -> Loss | None:
        """Return when the request ends, with `None`, or is lost. Raising would log a traceback for each."""
        if to.model != self._config.model:
            return Loss("the engine has another model")
        if self._supervisor.failure is not None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._restarted.wait(), _HOLD_S)
        supervisor = self._supervisor
        taken = supervisor.failure is None
        try:
            await supervisor.run(request_id, submit)
        except EngineDownError as error:
            alone = supervisor.on_trial
            return Loss(str(error), suspect=taken and alone in (None, request_id), proven=alone == request_id)
        return None

    async def status(self) -> EngineStatus | None:
        """`None` if this engine has failed or does not answer."""
        try:
            return await asyncio.wait_for(self._supervisor.status(self._name, self._restarts), _PROBE_WAIT_S)
        except (EngineDownError, TimeoutError):
            return None

    async def figures(self) -> EngineFigures:
        working = None
        with contextlib.suppress(EngineDownError, TimeoutError):
            working = await asyncio.wait_for(self._supervisor.probe(), _PROBE_WAIT_S)
        return EngineFigures(self._name, self._restarts, working)

    async def record_routing_stats(self) -> dict[str, object]:
        return {
            "model": self._config.model,
            "restarting": self._supervisor.failure is not None,
            "requests": self._supervisor.requests,
            "slots": self._config.max_running_requests,
        }

    async def check_health(self) -> None:
        if self._keeper.done():
            self._keeper.result()

    async def __del__(self) -> None:
        if hasattr(self, "_keeper"):
            self._keeper.cancel()
            self._supervisor.close()

    async def _start(self) -> Supervisor:
        settings = self._deployment
        supervisor = Supervisor(self._config, settings.gpus_per_shard or 0, settings.min_engines)
        await supervisor.start(settings.watchdog_timeout)
        return supervisor

    async def _keep_running(self) -> None:
        while True:
            await self._supervisor.closed.wait()
            for pause in _RESTART_PAUSES_S:
                await asyncio.sleep(pause)
                logger.warning("restarting the engine, because %s", self._supervisor.failure)
                try:
                    self._supervisor = await self._start()
                    break
                except Exception:
                    logger.exception("the engine could not be restarted")
            self._supervisor.check()
            self._restarts += 1
            self._restarted.set()
            self._restarted = asyncio.Event()
