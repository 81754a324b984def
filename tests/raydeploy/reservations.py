"""Prints what a cluster has given out: its placement groups, its CPUs and its shard actors."""

import json
import sys

import ray
from ray.util.state import list_actors

if __name__ == "__main__":
    ray.init(address=sys.argv[1], log_to_driver=False)
    groups = sum(each["state"] != "REMOVED" for each in ray.util.placement_group_table().values())
    cpus = ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)
    shards = list_actors(filters=[("class_name", "=", "ShardActor"), ("state", "!=", "DEAD")])
    print(json.dumps({"groups": groups, "cpus": round(cpus, 2), "shards": len(shards)}))
