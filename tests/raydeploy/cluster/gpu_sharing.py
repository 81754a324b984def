"""On a Ray that is told it has four GPUs, prints the GPUs of three sets of shards that succeed one another."""

import json

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raydeploy.cluster.actors import ShardActor
from raydeploy.cluster.placement import Reservation, engine_bundles

RANKS = 2


def spawn_set(group):
    half = Reservation.of(1, standby=True)
    shard = ray.remote(num_cpus=half.shard_cpus, num_gpus=half.shard_gpus)(ShardActor)
    strategies = [PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(RANKS)]
    actors = [shard.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    print(json.dumps([place.gpus for place in ray.get([actor.locate.remote() for actor in actors], timeout=200)]))
    return actors


if __name__ == "__main__":
    ray.init(address="local", num_cpus=1, num_gpus=4, include_dashboard=False, object_store_memory=100 << 20)
    group = ray.util.placement_group(engine_bundles(RANKS, 1), "PACK")
    running = spawn_set(group)
    standby = spawn_set(group)
    for actor in running:
        ray.kill(actor)
    spawn_set(group)
