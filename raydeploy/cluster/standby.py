"""The processes of an engine's next start, kept waiting so that a restart need not start Python and import torch."""

import asyncio
import logging
import time
from collections.abc import Callable

from ray.exceptions import RayError

from raydeploy.cluster.actor_set import ActorSet, summarize
from raydeploy.cluster.messages import StandbyStatus

logger = logging.getLogger("ray.serve")

_FIRST_DELAY_S = 2.0
"""The wait before a refill. Interrupted requests are prefilled again in this time, and need the cores."""
_MAX_DELAY_S = 60.0
"""The delay doubles up to this while standbys keep dying young, as they do on a node that is short of memory."""
_HANDOVER_WAIT_S = 2.0


class Standby:
    """Holds at most one prepared `ActorSet`, and replaces it if one of its processes dies or stops answering."""

    def __init__(self, spawn: Callable[[], ActorSet], timeout: float) -> None:
        """`timeout` is how long a prepared process may be silent."""
        self._spawn = spawn
        self._timeout = timeout
        self._actors: ActorSet | None = None
        self._keeper: asyncio.Task[None] | None = None

    def status(self) -> StandbyStatus:
        actors = self._actors
        if actors is None or not actors.prepared:
            return StandbyStatus(ready=False, pids=[])
        places = [actors.orchestrator_place, *actors.shard_places]
        return StandbyStatus(ready=True, pids=[place.pid for place in places])

    def refill(self) -> None:
        """Start the next set in the background. Call it once the engine is running."""
        self.close()
        self._keeper = asyncio.create_task(self._keep_filled())

    async def take(self) -> ActorSet:
        """Hand over the waiting set, even if it is still being prepared. Without a usable one, start a new set."""
        actors = self._release()
        if actors is None:
            return self._spawn()
        if not actors.prepared:
            return actors
        try:
            # Whatever ended the engine may have hit the standby too, since its last ping.
            async with asyncio.timeout(_HANDOVER_WAIT_S):
                await actors.ping()
        except (RayError, TimeoutError) as error:
            logger.warning("the standby cannot be used, because %s", _cause(error))
            actors.kill()
            return self._spawn()
        except asyncio.CancelledError:
            actors.kill()
            raise
        return actors

    def close(self) -> None:
        if (actors := self._release()) is not None:
            actors.kill()

    def _release(self) -> ActorSet | None:
        """Stop looking after the waiting set, and return it."""
        if self._keeper is not None:
            self._keeper.cancel()
        actors = self._actors
        self._actors = None
        return actors

    async def _keep_filled(self) -> None:
        delay = _FIRST_DELAY_S
        while True:
            await asyncio.sleep(delay)
            started = time.monotonic()
            self._actors = actors = self._spawn()
            try:
                await actors.watch_during(actors.until_prepared(), self._timeout)
                await actors.watch(self._timeout)
            except (RayError, TimeoutError) as error:
                logger.warning("replacing the standby, because %s", _cause(error))
            self._actors = None
            actors.kill()
            died_young = time.monotonic() - started < _MAX_DELAY_S
            delay = min(2 * delay, _MAX_DELAY_S) if died_young else _FIRST_DELAY_S


def _cause(error: Exception) -> str:
    if isinstance(error, RayError):
        return f"one of its processes failed: {summarize(error)}"
    return "one of its processes does not answer"
