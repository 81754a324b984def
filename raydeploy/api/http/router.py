"""Which API replica Serve's proxy sends a request to. The proxy gets this file alone, so import only Ray."""

import random

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica


class ApiRouter(FIFOMixin, RequestRouter):
    """Picks the less loaded of two. Serve's own router would fill the replicas on the proxy's node first."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # or Serve retries full replicas without a pause
        return [random.sample(candidate_replicas, min(2, len(candidate_replicas)))]
