"""The embedding and the head, whose rows a group's ranks share out."""

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.integers import ceil_div
from engine.parallel import ProcessGroup


class Vocabulary:
    """Every rank holds as many rows, so the last rank's end in zeros if the size does not divide."""

    def __init__(self, size: int, team: ProcessGroup) -> None:
        self._size, self._team, self._rows = size, team, ceil_div(size, team.size)
        self._start = team.index * self._rows

    def load(self, weights: Weights, name: str, width: int) -> Tensor:
        own = weights.take(name, self._size, width, part=(slice(self._start, self._start + self._rows),))
        return own if len(own) == self._rows else torch.nn.functional.pad(own, (0, 0, 0, self._rows - len(own)))

    def embed(self, matrix: Tensor, tokens: Tensor) -> Tensor:
        if self._team.size == 1:
            return matrix.index_select(0, tokens)
        index = tokens - self._start
        held = index.clamp(0, self._rows - 1)
        return self._team.sum(matrix.index_select(0, held).masked_fill_((held != index)[:, None], 0))

    def join(self, logits: Tensor) -> Tensor:
        if self._team.size == 1:
            return logits
        parts = self._team.gather(logits).view(self._team.size, *logits.shape)
        return parts.transpose(0, 1).flatten(1)[:, : self._size].contiguous()

    def whole(self, matrix: Tensor) -> Tensor:
        """For a draft that borrows the matrix. Drafts are not split."""
        return matrix if self._team.size == 1 else self._team.gather(matrix)[: self._size]
