"""The order in which a new version starts, so that the old one serves until the new one can.

Serve stops an old replica as soon as its replacement's constructor returns, and keeps it if that constructor raises.
So each constructor waits, or raises, until the rest of the new version is known to work.
"""

import asyncio

from ray.serve.handle import DeploymentHandle

from engine.config import EngineConfig
from engine.errors import OutriderError
from raydeploy.api.rollout import state
from raydeploy.cluster.control import ControlState
from raydeploy.cluster.replica import EngineReplica
from raydeploy.settings import ServeConfig

_POLL_S = 0.25


async def wait_for_own_engine(engines: DeploymentHandle, config: EngineConfig) -> None:
    """Hold back a new API replica while only engines of an earlier version run.

    With no engine running, as in a first deployment or one without surge, there is nothing to protect. The replica
    then starts at once, and its requests wait for the engine.
    """
    while True:
        application = await state.application_status()
        if not state.has_running_replicas(application, state.ENGINE):
            return
        if config in await state.engine_configs(engines):
            return
        if application.deployments[state.ENGINE].status == state.DEPLOY_FAILED:
            raise OutriderError(
                "the new engine failed to start, so the old version goes on serving; "
                f"the status of the deployment {state.ENGINE!r} has the cause"
            )
        await asyncio.sleep(_POLL_S)


class OrderedEngineReplica(EngineReplica):
    """An engine that replaces an old one only if the API replicas of its version will be able to start."""

    async def __init__(self, config: EngineConfig, deployment: ServeConfig, control: ControlState) -> None:  # type: ignore[misc]
        self._deployed_config = config
        application = await state.application_status()
        changing = application.status in (state.DEPLOYING, state.DEPLOY_FAILED)
        if changing and state.has_running_replicas(application, state.ENGINE):
            await asyncio.to_thread(_load_like_an_api_replica, config, deployment)
        await super().__init__(config, deployment, control)

    async def config(self) -> EngineConfig:
        """The settings that this engine was deployed with. They identify its version."""
        return self._deployed_config


def _load_like_an_api_replica(config: EngineConfig, deployment: ServeConfig) -> None:
    """Raises if the tokenizer, the chat template or the sampling defaults are broken."""
    from raydeploy.api.dialects.planner import Planner  # slow to import, and only a rollout needs it here

    Planner(config, deployment)
