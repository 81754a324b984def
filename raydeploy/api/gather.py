"""One question to every replica of a deployment."""

import asyncio
import logging
from typing import TypeVar

from ray.serve.handle import DeploymentHandle

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

ANSWER_WAIT_S = 5


async def gather(replicas: DeploymentHandle, method: str, kind: type[T]) -> list[T]:
    """The answers of that kind; or none, if any replica is silent."""
    try:
        async with asyncio.timeout(ANSWER_WAIT_S):
            answers = await replicas.broadcast(method).results_async(return_exceptions=True)
    except Exception as error:  # Serve has several ways to say that a deployment has no replica
        logger.warning("the %s replicas gave no %s: %r", replicas.deployment_name, method, error)
        return []
    return [each for each in answers if isinstance(each, kind)]
