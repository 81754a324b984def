"""What each process reserves from Ray, and where it finds itself."""

import ray

from raydeploy.cluster.sockets import Node

# Fractions, so that several engines fit two cores. They place processes and limit nothing.
API_CPUS = 0.1
REPLICA_CPUS = 0.1
ORCHESTRATOR_CPUS = 0.1
SHARD_CPUS = 0.25
ENGINE_CPUS = REPLICA_CPUS + ORCHESTRATOR_CPUS + SHARD_CPUS


def engine_bundles(gpus_per_shard: float) -> list[dict[str, float]]:
    """A bundle a shard. The first also holds the engine replica and the orchestrator."""
    return [{"CPU": ENGINE_CPUS, "GPU": gpus_per_shard} if gpus_per_shard else {"CPU": ENGINE_CPUS}]


def this_node() -> Node:
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


def cpus_of(node: Node) -> int:
    """As Ray counts them, which respects a container's limit."""
    return next(int(each["Resources"].get("CPU", 1)) for each in ray.nodes() if each["NodeID"] == node.id)
