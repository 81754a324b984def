"""Starts one engine's actors, hands them requests, and notices when one of them dies or stalls."""

import asyncio
import logging
import os
import shutil
from collections import deque
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engine.config import EngineConfig
from engine.errors import ConfigError, OutriderError
from engine.protocol import SchedulerStats
from raydeploy.cluster.actors import OrchestratorActor, ShardActor
from raydeploy.cluster.messages import Abort, Ended, EngineStatus, Probe, ShardInfo, Stats, ToSupervisor, Trial
from raydeploy.cluster.placement import ORCHESTRATOR_CPUS, SHARD_CPUS, assign_ranks, this_node
from raydeploy.cluster.sockets import Address, Inbox, Outbox
from raydeploy.cluster.watchdog import until_stalled

logger = logging.getLogger("ray.serve")

_BESIDE = "beside"
"""The actors' threads for calls that must be answered while their loops run."""
_STACKS_WAIT_S = 2


class EngineDownError(OutriderError):
    """No working engine has the request. Sending it again may succeed."""


class Supervisor:
    """Lives on one event loop. Its actors go into the placement group of its own process, if that has one."""

    def __init__(self, config: EngineConfig, gpus_per_shard: float, engines: int = 1) -> None:
        self.failure: str | None = None
        self.closed = asyncio.Event()
        self.on_trial: str | None = None
        self._config = config
        self._gpus_per_shard = gpus_per_shard
        self._engines = engines
        self._node = this_node()
        self._inbox: Inbox[ToSupervisor] = Inbox(self._node, ToSupervisor)
        self._actors: list[Any] = []
        self._shard_actors: list[Any] = []
        self._addresses: list[Address] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._calls: dict[str, asyncio.Future[None]] = {}
        self._probes: deque[asyncio.Future[Stats | None]] = deque()

    async def start(self, watchdog_timeout: float | None = None) -> None:
        """Return once the engine can serve. Raises `ConfigError` with the reason if it cannot."""
        self._inbox.listen(self._handle)
        try:
            await self._start_actors()
        except BaseException as error:
            self.close()
            if isinstance(error, RayTaskError) and isinstance(error.cause, OutriderError):
                raise ConfigError(str(error.cause)) from None
            if isinstance(error, RayError) and not isinstance(error, RayTaskError):
                raise ConfigError(
                    f"a process of the engine died while loading, most often for lack of memory: {_summary(error)}"
                ) from None
            raise
        if watchdog_timeout is not None:
            self._watchers.append(asyncio.create_task(self._watch_progress(watchdog_timeout)))

    async def run(self, request_id: str, submit: bytes) -> None:
        """Pass on an encoded `Submit` and wait until the request ends. Cancelling this aborts the request."""
        self.check()
        self._calls[request_id] = ended = asyncio.get_running_loop().create_future()
        self._orchestrator.send_encoded(submit)
        try:
            await ended
        except asyncio.CancelledError:
            if self.failure is None:
                self._orchestrator.send(Abort(request_id))
            raise
        finally:
            del self._calls[request_id]
        self.check()

    async def status(self, replica: str, restarts: int = 0) -> EngineStatus:
        stats = (await self.probe()).stats
        return EngineStatus(
            replica=replica,
            model=self._config.model,
            restarts=restarts,
            pid=os.getpid(),
            orchestrator_pid=self._orchestrator_pid,
            shards=self._shards,
            report=self.report,
            scheduler=stats,
        )

    async def probe(self, tick: bool = False) -> Stats:
        """Passes through the scheduling loop, so an answer shows that the loop is turning."""
        self.check()
        self._probes.append(answer := asyncio.get_running_loop().create_future())
        self._orchestrator.send(Probe(tick))
        if (stats := await answer) is None:
            raise EngineDownError(self.failure)
        return stats

    @property
    def requests(self) -> int:
        return len(self._calls)

    def check(self) -> None:
        if self.failure is not None:
            raise EngineDownError(self.failure)

    def close(self, reason: str = "the engine was shut down") -> None:
        """End the actors and fail whatever waits on them."""
        if self.closed.is_set():
            return
        self.failure = self.failure or reason
        self.closed.set()
        for watcher in self._watchers:
            watcher.cancel()
        waiters: list[asyncio.Future[Any]] = [*self._calls.values(), *self._probes]
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        for actor in self._actors:
            ray.kill(actor)
        if self._watchers:
            self._orchestrator.close()
        self._inbox.close()
        # A killed actor cannot remove its own socket.
        for address in self._addresses:
            if address.node_id == self._node.id:
                shutil.rmtree(Path(address.ipc.removeprefix("ipc://")).parent, ignore_errors=True)

    async def _start_actors(self) -> None:
        orchestrator = self._spawn(OrchestratorActor, bundle=0, num_cpus=ORCHESTRATOR_CPUS)
        resources = {"num_cpus": SHARD_CPUS, "num_gpus": self._gpus_per_shard}
        spawned = [self._spawn(ShardActor, bundle, **resources) for bundle in range(self._config.tp_size)]
        actor_at = dict(zip(await asyncio.gather(*(each.locate.remote() for each in spawned)), spawned, strict=True))
        places = sorted(actor_at)
        self._shard_actors = shards = [actor_at[place] for place in places]
        self._shards = [ShardInfo(rank, place.node, place.pid) for rank, place in enumerate(places)]
        seats = assign_ranks(places, await shards[0].open_store.remote() if len(shards) > 1 else None, self._engines)
        loaded = await asyncio.gather(*(shards[seat.rank].load.remote(self._config, seat) for seat in seats))
        self._addresses += [address for _, address in loaded]
        self._orchestrator_pid = (await orchestrator.locate.remote()).pid
        self.report, address = await orchestrator.connect.remote(self._config, loaded, self._inbox.address)
        self._addresses.append(address)
        self._orchestrator = Outbox(self._node, address)
        loops = {f"shard {rank}": shard.run.remote(address) for rank, shard in enumerate(shards)}
        loops["the orchestrator"] = orchestrator.run.remote()
        self._watchers = [asyncio.create_task(self._watch(name, loop)) for name, loop in loops.items()]

    def _spawn(self, kind: type, bundle: int, **options: Any) -> Any:
        if (group := ray.util.get_current_placement_group()) is not None:
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, bundle)
        options["concurrency_groups"] = {_BESIDE: 2}
        actor: Any = ray.remote(**options)(kind).remote()
        self._actors.append(actor)
        return actor

    async def _watch(self, name: str, loop: Any) -> None:
        """The actors' loops never return, so their calls end only in failure."""
        try:
            await loop
        except RayError as error:
            if self.failure is None:
                logger.error("%s stopped: %s", name, error)
                self.close(f"{name} failed: {_summary(error)}" if isinstance(error, RayTaskError) else f"{name} died")

    async def _pulse(self) -> SchedulerStats:
        """With no steps to show that the shards live, they are asked. Their deaths are `_watch`'s to report."""
        if (stats := (await self.probe(tick=True)).stats).idle:
            pings = (shard.locate.options(concurrency_group=_BESIDE).remote() for shard in self._shard_actors)
            await asyncio.gather(*pings, return_exceptions=True)
        return stats

    async def _watch_progress(self, seconds: float) -> None:
        last = await until_stalled(self._pulse, seconds)
        self.failure = f"it made no progress within the --watchdog-timeout of {seconds:g} s"
        try:
            actors = {f"shard {rank}": shard for rank, shard in enumerate(self._shard_actors)}
            actors["the orchestrator"] = self._actors[0]
            stacks = await asyncio.gather(*map(_stacks_of, actors.values()))
            listing = "\n".join(f"{name}:\n{stack}" for name, stack in zip(actors, stacks, strict=True))
            logger.error("the engine has stalled, waiting for %s\n%s", (last and last.awaited) or "no step", listing)
        finally:
            self.close()

    def _handle(self, message: ToSupervisor) -> None:
        if isinstance(message, Ended):
            for request_id in message.request_ids:
                if (call := self._calls.get(request_id)) is not None and not call.done():
                    call.set_result(None)
        elif isinstance(message, Trial):
            self.on_trial = message.request_id
        elif not (probe := self._probes.popleft()).done():
            probe.set_result(message)


async def _stacks_of(actor: Any) -> str:
    try:
        return await asyncio.wait_for(actor.stacks.options(concurrency_group=_BESIDE).remote(), _STACKS_WAIT_S)
    except (TimeoutError, RayError):
        return f"  no answer in {_STACKS_WAIT_S} s: it is paused, or stuck in code that holds the interpreter\n"


def _summary(error: RayError) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
