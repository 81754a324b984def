"""Drawing tokens with each slot's settings."""

from engine.sampling.sampler import Sampler

__all__ = ["Sampler"]
