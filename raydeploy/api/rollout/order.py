"""The order in which a new version starts, so that the old one serves until the new one can.

Serve stops an old replica as soon as its replacement's constructor returns, and keeps it if that constructor raises.
So each constructor waits, or raises, until the rest of the new version is known to work.
"""

import asyncio

from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatusOverview

from engine.config import EngineConfig
from engine.errors import OutriderError
from raydeploy.api.rollout import state
from raydeploy.cluster.control import ControlState
from raydeploy.cluster.replica import EngineReplica
from raydeploy.settings import ServeConfig

_POLL_S = 0.5


async def wait_for_own_engine(engines: DeploymentHandle, config: EngineConfig) -> None:
    """Hold back a new API replica while only engines of an earlier version run.

    With no engine running, as in a first deployment or one without surge, there is nothing to protect. The replica
    then starts at once, and its requests wait for the engine.

    It goes on waiting if the new engine fails. Serve would not start it again after an error, so a repair that touched
    only the `engine` deployment would replace the old engines and leave the old API replicas with none.
    """
    while state.has_running_replicas(await state.application_status(), state.ENGINE):
        if config in await state.engine_configs(engines):
            return
        await asyncio.sleep(_POLL_S)


class OrderedEngineReplica(EngineReplica):
    """An engine that replaces an old one only if the API replicas of its version will be able to start."""

    async def __init__(self, config: EngineConfig, deployment: ServeConfig, control: ControlState) -> None:  # type: ignore[misc]
        self._deployed_config = config
        replacing = _is_replacing_engines(await state.application_status())
        if replacing:
            await asyncio.to_thread(_load_like_an_api_replica, config, deployment)
        await super().__init__(config, deployment, control)
        if replacing and (await state.application_status()).deployments[state.API].status == state.DEPLOY_FAILED:
            raise OutriderError(
                f"the new API replicas failed to start, so the old engines stay; see the deployment {state.API!r}"
            )

    async def config(self) -> EngineConfig:
        """The settings that this engine was deployed with. They identify its version."""
        return self._deployed_config


def _is_replacing_engines(application: ApplicationStatusOverview) -> bool:
    """False for a first deployment, for scaling up, and for the replacement of a dead replica."""
    if not state.has_running_replicas(application, state.ENGINE):
        return False
    return application.deployments[state.ENGINE].status in (state.UPDATING, state.DEPLOY_FAILED)


def _load_like_an_api_replica(config: EngineConfig, deployment: ServeConfig) -> None:
    """Raises if the tokenizer, the chat template or the sampling defaults are broken."""
    from raydeploy.api.dialects.planner import Planner  # slow to import, and only a rollout needs it here

    Planner(config, deployment)
