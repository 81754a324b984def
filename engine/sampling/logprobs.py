"""Logprobs under the model's own distribution.

They come from a second pass of the LM head, after the step and outside its graphs. So a step that asks for none pays
nothing, and a long prompt's logits never exist all at once.
"""

import torch
from torch import Tensor

from engine.layers.vocabulary import LMHead

LOGPROB_CHUNK_ROWS = 256


class LogprobsComputer:
    def __init__(self, lm_head: LMHead, max_rows: int) -> None:
        self._lm_head = lm_head
        self._hidden = lm_head.weight.new_empty(max_rows, lm_head.weight.shape[1])  # shared by every graph

    def save_hidden(self, hidden: Tensor) -> None:
        self._hidden[: len(hidden)] = hidden

    def compute(self, rows: Tensor, next_tokens: Tensor, num_top: int) -> list[Tensor]:
        """For each of the saved `rows`: the logprob of its next token, the top logprobs, and their token ids."""
        chunks = []
        for index in rows.split(LOGPROB_CHUNK_ROWS):
            logprobs = self._lm_head(self._hidden, index).log_softmax(1)
            chosen = logprobs.gather(1, next_tokens.index_select(0, index).long()[:, None])[:, 0]
            chunks.append((chosen, *logprobs.topk(min(num_top, logprobs.shape[1]))))
        return [torch.cat(parts) for parts in zip(*chunks, strict=True)]
