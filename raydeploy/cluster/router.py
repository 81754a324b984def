"""Which engine a request goes to."""

import random

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica


class EngineRouter(FIFOMixin, RequestRouter):
    """The less loaded of two engines, as with Serve's own router. That one would favour an engine for being down."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        working = [each for each in candidate_replicas if not each.routing_stats.get("restarting")]
        choices = working or candidate_replicas
        return [random.sample(choices, min(2, len(choices)))]
