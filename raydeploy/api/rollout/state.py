"""What Serve and the running engines say about this application's rollout."""

import asyncio
import logging

from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatusOverview

from engine.config import EngineConfig
from raydeploy.api.client.gather import answers
from raydeploy.api.metrics.traffic import Traffic

logger = logging.getLogger("ray.serve")

API = "api"
ENGINE = "engine"
"""The names of the two deployments."""
DEPLOYING = "DEPLOYING"
UPDATING = "UPDATING"
DEPLOY_FAILED = "DEPLOY_FAILED"
"""Statuses that `serve status` shows. During a change, an application is deploying and a deployment is updating."""
_REPORT_PERIOD_S = 5


async def application_status() -> ApplicationStatusOverview:
    """The status of the application that this replica belongs to."""
    status = await asyncio.to_thread(serve.status)
    return status.applications[serve.get_replica_context().app_name]


def has_running_replicas(application: ApplicationStatusOverview, deployment: str) -> bool:
    """Whether Serve routes requests to any replica of the deployment, of whichever version."""
    overview = application.deployments.get(deployment)
    return overview is not None and any(state == "RUNNING" for state in overview.replica_states)


async def engine_configs(engines: DeploymentHandle) -> list[EngineConfig | None]:
    """The settings of each engine that Serve routes to. `None` stands for an engine that gave no answer."""
    return [each if isinstance(each, EngineConfig) else None async for each in answers(engines, "config")]


async def report_status(traffic: Traffic) -> None:
    """Until cancelled, keep the application's status in the metrics. A scrape then never waits for Serve."""
    while True:
        try:
            traffic.serve_status = (await application_status()).status.value
        except Exception as error:
            logger.warning("Serve's controller gave no status: %r", error)
        await asyncio.sleep(_REPORT_PERIOD_S)
