"""What each process reserves from Ray, and where it finds itself."""

from collections import Counter
from typing import NamedTuple

import ray

from engine.config import EngineConfig
from raydeploy.cluster.sockets import Node
from raydeploy.settings import ServeConfig

# Fractions, so that several engines fit two cores. They place processes and limit nothing.
API_CPUS = 0.1
REPLICA_CPUS = 0.1
ORCHESTRATOR_CPUS = 0.1
SHARD_CPUS = 0.25


class Place(NamedTuple):
    """Ordered so that neighbouring ranks, which talk the most, share a node."""

    node: str
    gpus: tuple[str, ...]
    pid: int


class RankInfo(NamedTuple):
    """What a shard needs to know of the others."""

    rank: int
    store: tuple[str, int] | None  # where the ranks meet, if there are several
    shards_on_node: int
    shares_gpu: bool


def engine_bundles(shards: int, gpus_per_shard: float) -> list[dict[str, float]]:
    """A bundle a shard. The first also holds the engine replica and the orchestrator."""
    cpus = [REPLICA_CPUS + ORCHESTRATOR_CPUS + SHARD_CPUS, *[SHARD_CPUS] * (shards - 1)]
    return [{"CPU": each, "GPU": gpus_per_shard} if gpus_per_shard else {"CPU": each} for each in cpus]


def assign_ranks(places: list[Place], store: tuple[str, int] | None, engines: int) -> list[RankInfo]:
    """For sorted places. As many as `engines` like this one may be on the same nodes."""
    on_node, on_gpu = Counter(place.node for place in places), Counter(place[:2] for place in places if place.gpus)
    sharing = max(on_gpu.values(), default=0) > 1
    return [RankInfo(rank, store, engines * on_node[place.node], sharing) for rank, place in enumerate(places)]


def this_node() -> Node:
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


def cpus_of(node: Node) -> int:
    """As Ray counts them, which respects a container's limit."""
    return next(int(each["Resources"].get("CPU", 1)) for each in ray.nodes() if each["NodeID"] == node.id)


def find_shortage(config: EngineConfig, deployment: ServeConfig) -> str | None:
    """Ray would wait for ever, in silence, for resources that do not exist."""
    have, share, engines = ray.cluster_resources(), deployment.gpus_per_shard or 0, deployment.min_engines
    gpus, cpus = have.get("GPU", 0), have.get("CPU", 0)

    def needed_cpus(shards: int) -> float:
        engine = sum(bundle["CPU"] for bundle in engine_bundles(shards, share))
        return engines * engine + deployment.min_api_replicas * API_CPUS

    def lack(shards: int) -> str | None:
        if share and engines * shards > gpus * int(1 / share + 1e-6):
            return f"{engines * shards} shards at --gpus-per-shard {share:g}, and Ray has {gpus:g} GPUs"
        if needed_cpus(shards) > cpus + 1e-6:
            return f"{needed_cpus(shards):.2f} CPUs with the API replicas, and Ray has {cpus:g}"
        return None

    if (lacking := lack(config.tp_size)) is None:
        return None
    most = next((shards for shards in range(config.tp_size, 0, -1) if lack(shards) is None), None)
    fix = f"a --tp-size of at most {most} would fit" if most else "lower --min-engines, --dp-size or --min-api-replicas"
    return f"{engines} engine{'s' * (engines > 1)} of --tp-size {config.tp_size} would take {lacking}; {fix}"
