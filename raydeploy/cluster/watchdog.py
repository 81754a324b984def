"""Tells a busy engine from a stuck one: a busy one keeps finishing steps."""

import asyncio
from collections.abc import Awaitable, Callable

from engine.protocol import SchedulerStats

TICK_S = 0.5


async def until_stalled(pulse: Callable[[], Awaitable[SchedulerStats]], seconds: float) -> SchedulerStats | None:
    """Return the last stats seen, once `pulse` has been silent or has shown no progress for `seconds`.

    Time is counted in ticks, so a pause of this process itself does not count against the engine.
    """
    last = None
    ticks = 0
    asked = asyncio.ensure_future(pulse())
    try:
        while ticks * TICK_S < seconds:
            await asyncio.sleep(TICK_S)
            ticks += 1
            if asked.done():
                before = last
                last = asked.result()
                asked = asyncio.ensure_future(pulse())
                if last.idle or before is None or (last.steps, last.awaited) != (before.steps, before.awaited):
                    ticks = 0
        return last
    finally:
        asked.cancel()
