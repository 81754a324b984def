"""The `engine` deployment's class: an engine replica that follows the admin operations, even those that it missed."""

import asyncio
import logging

from engine.config import EngineConfig
from raydeploy.api.admin.replicas import Replicas
from raydeploy.api.rollout.order import OrderedEngineReplica
from raydeploy.cluster.messages import Destination, Loss
from raydeploy.settings import ServeConfig

logger = logging.getLogger("ray.serve")


class FollowingEngineReplica(OrderedEngineReplica):
    async def __init__(self, config: EngineConfig, deployment: ServeConfig, deploy_id: str) -> None:  # type: ignore[misc]
        self._replicas = Replicas()
        self._catching_up: asyncio.Task[None] | None = None
        control = await self._replicas.join(deploy_id)
        await super().__init__(config, deployment, control)

    async def generate(self, request_id: str, submit: bytes, to: Destination) -> Loss | None:
        """Serve does not call a replica that is still starting, so it learns of a change from its first request."""
        if not self._control.is_behind(to.deploy_id, to.serial):
            return await super().generate(request_id, submit, to)
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = asyncio.create_task(self._catch_up())
        return Loss("the engine has yet to apply a pause or a weight update")

    async def _catch_up(self) -> None:
        if refusal := await self.apply(await self._replicas.newest_state(self._control)):
            logger.error("this engine takes no requests until it can follow the others: %r", refusal.reason)
