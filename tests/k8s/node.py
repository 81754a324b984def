"""One node of a Ray cluster on loopback, which drains on SIGTERM as `ray start --block` does.

That command refuses to join a cluster while Ray is held to loopback.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    params = RayParams(object_store_memory=256 << 20, min_worker_port=0, max_worker_port=0, **options)
    node = Node(params, head="gcs_address" not in options, shutdown_at_exit=True, spawn_reaper=False)
    print(f"The node {node.node_id} is up", flush=True)
    while True:
        signal.pause()
