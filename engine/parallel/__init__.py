"""The ranks of one engine, and the tensors that pass between them."""

from engine.parallel.exchange import Exchange
from engine.parallel.process_group import SOLO_GROUP, ProcessGroup
from engine.parallel.ranks import ONE_RANK, Ranks

__all__ = ["ONE_RANK", "SOLO_GROUP", "Exchange", "ProcessGroup", "Ranks"]
