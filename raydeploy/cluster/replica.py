"""The `engine` deployment. Its calls carry no tokens: they stay open so that Serve can route, drain and scale."""

import asyncio
import contextlib
import logging

from ray import serve

from engine.config import EngineConfig
from raydeploy.cluster.actor_set import ActorSet, Predecessor
from raydeploy.cluster.messages import Destination, EngineFigures, EngineStatus, Loss, StandbyStatus
from raydeploy.cluster.placement import Reservation
from raydeploy.cluster.standby import Standby
from raydeploy.cluster.supervisor import EngineDownError, Supervisor
from raydeploy.settings import ServeConfig

logger = logging.getLogger("ray.serve")

_PROBE_WAIT_S = 3
"""Less than an API replica waits, so that a silent engine's restarts are still reported."""
_HOLD_S = 2
"""How long a request waits here for a restart, before it is sent back to try another engine."""
_RESTART_PAUSES_S = (0, 5)
"""The pause before each try at a restart. The second is for a set that died or ran short of memory as it loaded."""


class EngineReplica:
    """Restarts its own actors in its own placement group. Serve, which is far slower, steps in if that fails."""

    async def __init__(self, config: EngineConfig, deployment: ServeConfig) -> None:  # type: ignore[misc]
        self._name = serve.get_replica_context().replica_id.unique_id
        self._config = config
        self._deployment = deployment
        self._restarts = 0
        self._standby = Standby(self._spawn, deployment.watchdog_timeout)
        self._restarted = asyncio.Event()
        self._supervisor = await self._start()
        self._keeper = asyncio.create_task(self._keep_running())

    async def generate(self, request_id: str, submit: bytes, to: Destination) -> Loss | None:
        """Returns `None` when the request ends, or why it was lost. Serve would log a traceback for each exception."""
        if to.model != self._config.model:
            return Loss("the engine has another model")
        if self._supervisor.failure is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_S):
                    await self._restarted.wait()
        supervisor = self._supervisor
        if supervisor.failure is not None:
            return Loss(supervisor.failure, waited=True)
        try:
            await supervisor.run(request_id, submit)
        except EngineDownError:
            return supervisor.loss_of(request_id)
        return None

    async def status(self) -> EngineStatus | None:
        """`None` if this engine has failed or does not answer."""
        try:
            status = self._supervisor.status(self._name, self._restarts, self._standby_status())
            return await asyncio.wait_for(status, _PROBE_WAIT_S)
        except (EngineDownError, TimeoutError):
            return None

    async def figures(self) -> EngineFigures:
        working = None
        with contextlib.suppress(EngineDownError, TimeoutError):
            working = await asyncio.wait_for(self._supervisor.probe(), _PROBE_WAIT_S)
        return EngineFigures(self._name, self._restarts, working, self._config.model, self._standby_status())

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
            self._standby.close()
            self._supervisor.close()

    def _spawn(self) -> ActorSet:
        settings = self._deployment
        return ActorSet(self._config, Reservation.of(settings.gpus_per_shard or 0, settings.standby))

    def _standby_status(self) -> StandbyStatus | None:
        return self._standby.status() if self._deployment.standby else None

    async def _start(self, predecessor: Predecessor | None = None) -> Supervisor:
        settings = self._deployment
        supervisor = Supervisor(self._config, await self._standby.take(), settings.min_engines)
        await supervisor.start(settings.watchdog_timeout, predecessor)
        stages = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in supervisor.start_seconds.items())
        logger.info("the engine has started: %s", stages)
        if settings.standby:
            self._standby.refill()
        return supervisor

    async def _keep_running(self) -> None:
        while True:
            failed = self._supervisor
            await failed.closed.wait()
            for pause in _RESTART_PAUSES_S:
                await asyncio.sleep(pause)
                logger.warning("restarting the engine, because %s", failed.failure)
                try:
                    self._supervisor = await self._start(failed.as_predecessor())
                    break
                except Exception:
                    logger.exception("the engine could not be restarted")
            else:
                failed.check()  # fails the health check, so that Serve replaces this replica
            self._restarts += 1
            self._restarted.set()
            self._restarted = asyncio.Event()
