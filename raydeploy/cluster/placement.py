"""What each process reserves from Ray, and where Ray has placed it."""

import math
from collections import Counter
from typing import NamedTuple

import ray

from engine.config import Default, EngineConfig
from raydeploy.cluster.sockets import Node
from raydeploy.settings import RAY_RESOURCE_STEP, ServeConfig

# These are fractions so that several engines fit on two cores. Ray uses them for placement, and limits nothing by them.
API_CPUS = 0.1
REPLICA_CPUS = 0.1
ORCHESTRATOR_CPUS = 0.1
SHARD_CPUS = 0.25

_MAX_DEFAULT_API_REPLICAS = 4
_CORES_PER_API_REPLICA = 3
"""It keeps one busy. The others are left for Ray, for grammars and for clients on the same machine."""


class Place(NamedTuple):
    """Where an actor runs. Ranks are given out in sorted order, so neighbours, which talk the most, share a node."""

    node: str
    gpus: tuple[str, ...]
    pid: int
    started: float  # tells the process from a later one with the same pid


class Reservation(NamedTuple):
    """What each actor of one set asks of Ray."""

    orchestrator_cpus: float
    shard_cpus: float
    shard_gpus: float

    @classmethod
    def of(cls, gpus_per_shard: float, standby: bool) -> "Reservation":
        """With a standby, each of the two sets takes half of every bundle.

        So a standby adds nothing to the placement group, and Ray shows it the same GPU as the shard it will replace.
        """
        if not standby:
            return cls(ORCHESTRATOR_CPUS, SHARD_CPUS, gpus_per_shard)
        gpu_steps = round(gpus_per_shard / RAY_RESOURCE_STEP, 6)
        half_gpus = math.floor(gpu_steps / 2) * RAY_RESOURCE_STEP
        # Ray's smallest share cannot be halved. The standby then starts only once the failed set has given it back.
        return cls(ORCHESTRATOR_CPUS / 2, SHARD_CPUS / 2, round(half_gpus, 4) or gpus_per_shard)


class RankInfo(NamedTuple):
    """What a shard needs to know of the others."""

    rank: int
    store: tuple[str, int] | None  # the address of torch.distributed's store, if there are several ranks
    shards_on_node: int
    shares_gpu: bool


def engine_bundles(shards: int, gpus_per_shard: float) -> list[dict[str, float]]:
    """One bundle for each shard. The first also holds the engine replica and the orchestrator."""
    cpus = [REPLICA_CPUS + ORCHESTRATOR_CPUS + SHARD_CPUS, *[SHARD_CPUS] * (shards - 1)]
    return [{"CPU": each, "GPU": gpus_per_shard} if gpus_per_shard else {"CPU": each} for each in cpus]


def assign_ranks(places: list[Place], store: tuple[str, int] | None, engines: int) -> list[RankInfo]:
    """`places` must be sorted. Up to `engines` engines like this one may share the same nodes."""
    on_node = Counter(place.node for place in places)
    on_gpu = Counter((place.node, place.gpus) for place in places if place.gpus)
    sharing = max(on_gpu.values(), default=0) > 1
    return [RankInfo(rank, store, engines * on_node[place.node], sharing) for rank, place in enumerate(places)]


def this_node() -> Node:
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


def cpus_of(node: Node) -> int:
    """As Ray counts them, which respects a container's limit."""
    return next(int(each["Resources"].get("CPU", 1)) for each in ray.nodes() if each["NodeID"] == node.id)


def count_api_replicas(config: EngineConfig, deployment: ServeConfig, cores: float) -> int:
    """How many API replicas to start on a machine with so many cores, which the engines share."""
    is_free = isinstance(deployment.min_api_replicas, Default) and deployment.max_api_replicas is None
    # On a CPU the shards use every core, and --seed needs a single replica.
    if not is_free or config.device == "cpu" or config.seed is not None:
        return deployment.min_api_replicas
    engines = deployment.max_engines or deployment.min_engines
    spare_cores = int(cores) - engines * (config.tp_size + 1)
    return max(1, min(spare_cores // _CORES_PER_API_REPLICA, _MAX_DEFAULT_API_REPLICAS))


def find_shortage(config: EngineConfig, deployment: ServeConfig) -> str | None:
    """Say what the cluster lacks, if anything. Ray itself would wait silently for resources that do not exist."""
    resources = ray.cluster_resources()
    gpus = resources.get("GPU", 0)
    cpus = resources.get("CPU", 0)
    share = deployment.gpus_per_shard or 0
    engines = deployment.min_engines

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
