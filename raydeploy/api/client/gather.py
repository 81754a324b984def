"""Calls one method on every replica of a deployment.

This module holds the project's only call to a private API of Ray, which is why Ray's version has an upper bound.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

ANSWER_WAIT_S = 5


async def answers(replicas: DeploymentHandle, method: str, *arguments: object) -> AsyncGenerator[object, None]:
    """Yield each replica's answer as it arrives, or an exception in its place. A silent replica delays no other."""
    deadline = time.monotonic() + ANSWER_WAIT_S
    try:
        # The public `results_async` gives all answers or none, so one hung replica would fail /health and /metrics.
        sent = replicas.broadcast(method, *arguments)._fetch_replica_results_async()
        calls = await asyncio.wait_for(sent, ANSWER_WAIT_S)
    except (DeploymentUnavailableError, TimeoutError) as error:  # no replica is running
        yield error
        return
    tasks = [asyncio.create_task(_answer(call.get_async, deadline)) for call in calls]
    try:
        for earliest in asyncio.as_completed(tasks):
            answer = await earliest
            if isinstance(answer, Exception):
                logger.warning("one of the %s replicas gave no %s: %r", replicas.deployment_name, method, answer)
            yield answer
    finally:
        for task in tasks:
            task.cancel()


async def gather(replicas: DeploymentHandle, method: str, kind: type[T]) -> list[T]:
    """The answers that are of type `kind`, which leaves out the replicas that failed or did not answer."""
    return [each async for each in answers(replicas, method) if isinstance(each, kind)]


async def any_answer(replicas: DeploymentHandle, method: str, suits: Callable[[object], bool]) -> bool:
    """Whether any replica's answer suits. Returns as soon as one does."""
    async with contextlib.aclosing(answers(replicas, method)) as coming:
        async for each in coming:
            if suits(each):
                return True
    return False


async def _answer(fetch: Callable[[], Awaitable[object]], deadline: float) -> object:
    try:
        return await asyncio.wait_for(fetch(), deadline - time.monotonic())
    except Exception as error:
        return error
