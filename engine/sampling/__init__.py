"""From logits to tokens."""

from engine.sampling.editor import Editor
from engine.sampling.sampler import Sampler
from engine.sampling.scorer import Scorer

__all__ = ["Editor", "Sampler", "Scorer"]
