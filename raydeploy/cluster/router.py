"""Which engine a request goes to."""

import random
from collections import OrderedDict
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

from ray.serve.request_router import FIFOMixin, PendingRequest, ReplicaID, RequestRouter, RunningReplica

from raydeploy.cluster.messages import Destination

_REMEMBERED = 1 << 16
_SLACK = 8
"""A conversation stays on its engine until that has this many more requests than the emptiest, and 50% more."""


class Load(NamedTuple):
    requests: int
    slots: int


class Homes:
    """The engine that holds each conversation's prefix.

    A conversation that this API replica has not seen is placed by a hash, on which all API replicas agree.
    """

    def __init__(self) -> None:
        self._last: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, conversation: bytes, loads: Mapping[str, Load]) -> str:
        if (home := self._last.get(conversation)) is None or home not in loads:
            home = max(loads, key=lambda engine: blake2b(conversation + engine.encode(), digest_size=8).digest())
        emptiest = min(loads, key=lambda engine: loads[engine].requests)
        requests, slots = loads[home]
        least = loads[emptiest].requests
        overloaded = requests >= slots > least or requests > least + max(_SLACK, least / 2)
        return emptiest if overloaded else home

    def remember(self, conversation: bytes, engine: str) -> None:
        self._last[conversation] = engine
        self._last.move_to_end(conversation)
        if len(self._last) > _REMEMBERED:
            self._last.popitem(last=False)


class EngineRouter(FIFOMixin, RequestRouter):
    """Picks the engine that holds a conversation's prefix, or else the less loaded of two random ones.

    Serve's own router would favour an engine that is restarting, because it has no requests.
    """

    def initialize_state(self, **kwargs: Any) -> None:
        self._homes = Homes()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # or Serve retries full engines without a pause
        to = _destination(pending_request)
        choices = _best_suited(candidate_replicas, to)
        ranks = [random.sample(choices, min(2, len(choices)))]
        if len(choices) > 1 and to and to.conversation:
            loads = {each.replica_id.unique_id: self._load(each) for each in choices}
            home = self._homes.choose(to.conversation, loads)
            ranks.insert(0, [each for each in choices if each.replica_id.unique_id == home])
        return ranks

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if (to := _destination(pending_request)) and to.conversation:
            self._homes.remember(to.conversation, replica_id.unique_id)

    def _load(self, engine: RunningReplica) -> Load:
        """Serve's count is fresher than the engine's report, but lapses when no request has gone there for a while."""
        stats = engine.routing_stats
        counted = self.replica_queue_len_cache.get(engine.replica_id)
        requests = stats.get("requests", 0) if counted is None else counted
        return Load(requests, stats.get("slots", engine.max_ongoing_requests))


def _destination(request: PendingRequest | None) -> Destination | None:
    return None if request is None else request.kwargs.get("to")


def _best_suited(engines: list[RunningReplica], to: Destination | None) -> list[RunningReplica]:
    """A restarting engine with the right weights beats a working one with others, which would end the reply."""
    matching = [each for each in engines if _has_model_and_weights(each, to)]
    working = [each for each in matching if not each.routing_stats.get("restarting")]
    return working or matching or engines


def _has_model_and_weights(engine: RunningReplica, to: Destination | None) -> bool:
    stats = engine.routing_stats
    if to is None:
        return True
    has_weights = to.weights_id is None or stats.get("weights_id", to.weights_id) == to.weights_id
    return has_weights and stats.get("model", to.model) == to.model
