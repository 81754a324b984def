"""One rank's device side."""

from engine.shard.results import Pending
from engine.shard.shard import Shard

__all__ = ["Pending", "Shard"]
