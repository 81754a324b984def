"""The `engine` deployment's class: an engine replica that follows the admin operations, even those that it missed."""

import asyncio
import logging

from msgspec.structs import replace

from engine.config import EngineConfig
from raydeploy.api.admin.replicas import Replicas
from raydeploy.api.rollout.order import OrderedEngineReplica
from raydeploy.cluster.messages import Destination, Loss
from raydeploy.settings import ServeConfig

logger = logging.getLogger("ray.serve")

_PAUSED_POLL_S = 2.0


class FollowingEngineReplica(OrderedEngineReplica):
    async def __init__(self, config: EngineConfig, deployment: ServeConfig, deploy_id: str) -> None:  # type: ignore[misc]
        self._replicas = Replicas()
        self._catching_up: asyncio.Task[None] | None = None
        control = await self._replicas.join(deploy_id)
        await super().__init__(config, deployment, control)
        self._pause_watcher = asyncio.create_task(self._watch_pause())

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

    async def _watch_pause(self) -> None:
        """Serve does not call a replica that it is draining, so a paused one must find out for itself when to go on."""
        while True:
            await asyncio.sleep(_PAUSED_POLL_S)
            if self._control.pause is None or not self._supervisor.requests:
                continue
            try:
                await self._continue_if_the_others_have()
            except Exception as error:
                logger.warning("could not ask whether the pause has ended: %r", error)

    async def _continue_if_the_others_have(self) -> None:
        own = self._control
        states = await self._replicas.engine_states()
        if not states:
            return
        siblings = [state for state in states if state.deploy_id == own.deploy_id]
        if not siblings:  # a redeploy has replaced them all, which ends a pause
            await self.apply(replace(own, serial=own.serial + 1, pause=None))
            return
        newest = max(siblings, key=lambda state: state.serial)
        # Loading other weights is left to an update or to `_catch_up`. It would end the replies that are open here.
        if newest.pause is None and newest.checkpoint == own.checkpoint:
            await self.apply(newest)
