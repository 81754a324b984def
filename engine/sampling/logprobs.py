"""Log-probabilities under the model's own distribution.

They come from a second pass of the head, after the step and outside its graphs, so that a step which asks for none
pays nothing, and a long prompt's logits never exist all at once.
"""

import torch
from torch import Tensor

from engine.layers.projection import Head
from engine.transfer import upload

ROWS_AT_ONCE = 256


class LogprobsComputer:
    def __init__(self, head: Head, most_rows: int) -> None:
        self._head = head
        self._hidden = head.weight.new_empty(most_rows, head.weight.shape[1])  # one buffer for every graph

    def keep(self, hidden: Tensor) -> None:
        self._hidden[: len(hidden)] = hidden

    def score(self, rows: list[int], following: Tensor, top: int) -> list[Tensor]:
        """For each of the kept `rows`: the value of the token that follows it, the `top` values, and their tokens."""
        parts = []
        for index in upload(rows, following.device).split(ROWS_AT_ONCE):
            values = self._head(self._hidden, index).log_softmax(1)
            chosen = values.gather(1, following.index_select(0, index).long()[:, None])[:, 0]
            parts.append((chosen, *values.topk(min(top, values.shape[1]))))
        return [torch.cat(each) for each in zip(*parts, strict=True)]
