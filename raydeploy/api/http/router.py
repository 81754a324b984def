"""Which API replica Serve's proxy sends a request to. The proxy is given this file alone, so it imports only Ray."""

import random

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica


class ApiRouter(FIFOMixin, RequestRouter):
    """The less loaded of two. Serve's own router stays on the proxy's node until the replicas there are full."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # or Serve retries full replicas without a pause
        return [random.sample(candidate_replicas, min(2, len(candidate_replicas)))]
