"""Keeps an API replica's admission limits in step with the slots that the engines really have.

An engine that is short of memory takes fewer slots than the default of --max-running-requests.
"""

import asyncio
from collections.abc import Callable

from engine.config import EngineConfig
from raydeploy.api.client.engines import EngineClient

_REFRESH_S = 10
_RETRY_S = 1


async def follow_capacity(client: EngineClient, config: EngineConfig, apply: Callable[[int], None]) -> None:
    """Until cancelled, tell `apply` how many requests the largest engine holds, running and waiting."""
    while True:
        statuses = await client.statuses()
        if statuses:
            slots = max(each.report.max_running_requests or config.max_running_requests for each in statuses)
            apply(slots + config.max_queued_requests)
        await asyncio.sleep(_REFRESH_S if statuses else _RETRY_S)
