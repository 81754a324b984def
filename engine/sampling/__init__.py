"""From logits to tokens."""

from engine.sampling.logits_processor import LogitsProcessor
from engine.sampling.logprobs import LogprobsComputer
from engine.sampling.sampler import Sampler

__all__ = ["LogitsProcessor", "LogprobsComputer", "Sampler"]
