"""One engine on Ray: a Serve replica, an orchestrator actor, shard actors and the sockets between them."""
