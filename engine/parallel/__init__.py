"""The ranks of one engine, and the tensors that pass between them."""

from engine.parallel.exchange import Exchange
from engine.parallel.ranks import ONE_RANK, Ranks
from engine.parallel.team import ALONE, Team

__all__ = ["ALONE", "ONE_RANK", "Exchange", "Ranks", "Team"]
