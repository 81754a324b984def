"""The ranks of one engine, and the collectives between them."""

from engine.parallel.dp_attention import DpCommunicator
from engine.parallel.process_group import SOLO_GROUP, ProcessGroup
from engine.parallel.ranks import ONE_RANK, Ranks

__all__ = ["ONE_RANK", "SOLO_GROUP", "DpCommunicator", "ProcessGroup", "Ranks"]
