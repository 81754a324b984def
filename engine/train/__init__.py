"""The draft trainer. `engine.train.trainer` does the work; this package imports without torch."""

from engine.train.config import TrainConfig

__all__ = ["TrainConfig"]
