"""One rank's device side."""

from engine.shard.shard import Pending, Shard

__all__ = ["Pending", "Shard"]
