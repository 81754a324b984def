"""Runs a Ray cluster of two nodes on loopback until killed. The head has one CPU, and the other as many as asked."""

import signal
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    port, dashboard_port, cpus = map(int, sys.argv[1:])
    common = {"object_store_memory": 256 << 20, "dashboard_agent_listen_port": 0}
    cluster = Cluster()
    cluster.add_node(num_cpus=1, gcs_server_port=port, include_dashboard=True, dashboard_port=dashboard_port, **common)
    cluster.add_node(num_cpus=cpus, resources={"edge": 1}, **common)
    print("Both nodes are up", flush=True)
    signal.pause()
