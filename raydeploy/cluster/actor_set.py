"""One engine's orchestrator and shard processes, from their start to their end.

A set goes through three stages: it is prepared as soon as it is made, then loaded, then run. A standby is a set that
waits after the first stage.
"""

import asyncio
import shutil
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engine.config import EngineConfig
from engine.protocol import ShardReport
from engine.text.tokenizer import TokenizerDigest
from raydeploy.cluster.actors import OrchestratorActor, ShardActor
from raydeploy.cluster.placement import Place, Reservation, assign_ranks, this_node
from raydeploy.cluster.sockets import Address

ORCHESTRATOR = "the orchestrator"
"""Its name in logs and errors."""

_SIDE_CALLS = "side"
"""The concurrency group for calls that an actor must answer while its main thread is busy."""
_CHECKS = "checks"
"""Another for checking a weight update. That may download a model, and must not hold up the watchdog's pings."""
_STACKS_WAIT_S = 2
_PING_PERIOD_S = 1.0
_MIN_START_TIMEOUT_S = 60.0
"""Starting Python and importing torch can keep a process from answering for longer than a short --watchdog-timeout."""


class Predecessor(NamedTuple):
    """What a restart takes over from the set that failed, by rank."""

    places: Sequence[Place]
    reports: Sequence[ShardReport]


class ActorSet:
    """The actors go into the placement group of this process, if it has one. Make it on a running event loop."""

    def __init__(self, config: EngineConfig, reservation: Reservation) -> None:
        self.shard_places: list[Place] = []
        """By rank. Empty until the set is prepared."""
        self.shard_reports: list[ShardReport] = []
        self._addresses: list[Address] = []
        self._orchestrator = _spawn(OrchestratorActor, bundle=0, num_cpus=reservation.orchestrator_cpus)
        self._shards = [
            _spawn(ShardActor, bundle, num_cpus=reservation.shard_cpus, num_gpus=reservation.shard_gpus)
            for bundle in range(config.tp_size)
        ]
        self._preparing = asyncio.create_task(self._prepare(config))

    @property
    def prepared(self) -> bool:
        task = self._preparing
        return task.done() and not task.cancelled() and task.exception() is None

    async def until_prepared(self) -> None:
        """Wait until every process has started and done all that needs no weights and no GPU memory."""
        await asyncio.shield(self._preparing)

    async def load(self, config: EngineConfig, engines: int, predecessor: Predecessor | None) -> dict[str, float]:
        """Load the model on every shard, and return the seconds of each stage on rank 0.

        `engines` is how many engines may share these nodes' cores.
        """
        store = await self._shards[0].open_store.remote() if len(self._shards) > 1 else None
        calls = []
        for shard, rank_info in zip(self._shards, assign_ranks(self.shard_places, store, engines), strict=True):
            previous = predecessor.reports[rank_info.rank] if predecessor else None
            calls.append(shard.load.remote(config, rank_info, previous))
        loaded = await asyncio.gather(*calls)
        self.shard_reports = [shard.report for shard in loaded]
        self._addresses = [shard.address for shard in loaded]
        return loaded[0].stage_seconds

    async def clear_out(self, predecessor: Predecessor) -> None:
        """Wait until the failed set's shards have exited, since they hold their memory until then."""
        await asyncio.gather(*(shard.end_processes.remote(predecessor.places) for shard in self._shards))

    async def fingerprint(self) -> str:
        """Of the checkpoint that the shards have loaded. Ask before `run`."""
        return await self._shards[0].fingerprint.remote()

    async def check_update(self, path: str, tokenizer: TokenizerDigest) -> EngineConfig:
        """Have one running shard on each node check a checkpoint. Returns the settings that would load it."""
        shard_on = {place.node: shard for place, shard in zip(self.shard_places, self._shards, strict=True)}
        methods = [shard.check_update.options(concurrency_group=_CHECKS) for shard in shard_on.values()]
        configs = await asyncio.gather(*(method.remote(path, tokenizer) for method in methods))
        return configs[0]

    async def stage_draft(self, name: str, path: str) -> list[str]:
        """Have every running shard read and check a draft. Returns the digests of what they read."""
        methods = [shard.stage_draft.options(concurrency_group=_CHECKS) for shard in self._shards]
        return await asyncio.gather(*(method.remote(name, path) for method in methods))

    async def connect(self, config: EngineConfig, supervisor: Address, weights_id: str) -> tuple[ShardReport, Address]:
        """Give the orchestrator its shards. Returns the engine's report and the orchestrator's address."""
        shards = list(zip(self.shard_reports, self._addresses, strict=True))
        report, address = await self._orchestrator.connect.remote(config, shards, supervisor, weights_id)
        self._addresses.append(address)
        return report, address

    def run(self, orchestrator: Address) -> dict[str, Awaitable[None]]:
        """Start every actor's loop. Returns the calls by the actor's name; they end only in failure."""
        loops = {f"shard {rank}": shard.run.remote(orchestrator) for rank, shard in enumerate(self._shards)}
        return loops | {ORCHESTRATOR: self._orchestrator.run.remote()}

    async def ping(self) -> None:
        """Return once every process has answered. Raises `RayError` if one is dead."""
        actors = [self._orchestrator, *self._shards]
        await asyncio.gather(*(actor.locate.options(concurrency_group=_SIDE_CALLS).remote() for actor in actors))

    async def watch(self, timeout: float) -> None:
        """Never returns. Raises `RayError` when a process dies, and `TimeoutError` when one is silent for so long."""
        while True:
            async with asyncio.timeout(timeout):  # unlike `wait_for`, it never swallows a cancellation
                await self.ping()
            await asyncio.sleep(_PING_PERIOD_S)

    async def watch_during(self, stage: Awaitable[None], timeout: float) -> None:
        """Wait for a stage of starting, and raise as `watch` does, so that no paused process holds it up for ever."""
        work = asyncio.ensure_future(stage)
        watcher = asyncio.create_task(self.watch(max(timeout, _MIN_START_TIMEOUT_S)))
        try:
            await asyncio.wait([work, watcher], return_when=asyncio.FIRST_COMPLETED)
            await (work if work.done() else watcher)
        finally:
            work.cancel()
            watcher.cancel()

    async def stacks(self) -> str:
        """Every actor's Python stack, for the log."""
        actors = {f"shard {rank}": shard for rank, shard in enumerate(self._shards)}
        actors[ORCHESTRATOR] = self._orchestrator
        stacks = await asyncio.gather(*map(_stacks_of, actors.values()))
        return "\n".join(f"{name}:\n{stack}" for name, stack in zip(actors, stacks, strict=True))

    def kill(self) -> None:
        self._preparing.cancel()
        for actor in (self._orchestrator, *self._shards):
            ray.kill(actor)
        # A killed actor cannot remove its own socket.
        node = this_node()
        for address in self._addresses:
            if address.node_id == node.id:
                shutil.rmtree(Path(address.ipc.removeprefix("ipc://")).parent, ignore_errors=True)

    async def _prepare(self, config: EngineConfig) -> None:
        calls = [shard.prepare.remote(config) for shard in self._shards]
        self.orchestrator_place, *places = await asyncio.gather(self._orchestrator.prepare.remote(), *calls)
        shard_at = dict(zip(places, self._shards, strict=True))
        self.shard_places = sorted(shard_at)
        self._shards = [shard_at[place] for place in self.shard_places]


def summarize(error: Exception) -> str:
    """The first line of an actor's error."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    first_line = str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {first_line}"


def _spawn(actor_class: type, bundle: int, **options: Any) -> Any:
    if (group := ray.util.get_current_placement_group()) is not None:
        options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, bundle)
    options["concurrency_groups"] = {_SIDE_CALLS: 2, _CHECKS: 1}
    actor: Any = ray.remote(**options)(actor_class)
    return actor.remote()


async def _stacks_of(actor: Any) -> str:
    try:
        return await asyncio.wait_for(actor.stacks.options(concurrency_group=_SIDE_CALLS).remote(), _STACKS_WAIT_S)
    except (TimeoutError, RayError):
        return f"  no answer in {_STACKS_WAIT_S} s: it is paused, or stuck in code that holds the interpreter\n"
