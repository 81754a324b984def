"""The embedding and the LM head, whose rows are split over an attention group's ranks."""

import math

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.integers import ceil_div
from engine.kernels.gemm.cpu import pack
from engine.kernels.gemm.linear import linear
from engine.layers.norm import RMSNorm
from engine.parallel import ProcessGroup


class VocabShard:
    """One rank's range of token ids. Ranges are equal, so the last is padded with zeros if the size does not divide."""

    def __init__(self, vocab_size: int, group: ProcessGroup) -> None:
        self.num_rows = ceil_div(vocab_size, group.size)
        self.vocab_size = vocab_size
        self.group = group
        self.start = group.rank * self.num_rows

    def load(self, weights: Weights, name: str, hidden_size: int) -> Tensor:
        rows = slice(self.start, self.start + self.num_rows)
        matrix = weights.take(name, self.vocab_size, hidden_size, part=(rows,))
        missing = self.num_rows - len(matrix)
        return torch.nn.functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix

    def embed(self, matrix: Tensor, tokens: Tensor) -> Tensor:
        return self.group.all_reduce(self.own_rows(matrix, tokens))

    def own_rows(self, matrix: Tensor, tokens: Tensor) -> Tensor:
        """With zeros for the tokens of other ranks."""
        if self.group.size == 1:
            return matrix.index_select(0, tokens)
        index = tokens - self.start
        clamped = index.clamp(0, self.num_rows - 1)
        elsewhere = clamped != index
        return matrix.index_select(0, clamped).masked_fill_(elsewhere[:, None], 0)

    def gather_logits(self, logits: Tensor) -> Tensor:
        if self.group.size == 1:
            return logits
        parts = self.group.all_gather(logits).view(self.group.size, *logits.shape)
        return parts.transpose(0, 1).flatten(1)[:, : self.vocab_size].contiguous()

    def mask_padding(self, logits: Tensor) -> Tensor:
        """In place: keep this rank's logits past the vocabulary's end from being sampled."""
        if self.start + self.num_rows > self.vocab_size:
            logits[:, max(self.vocab_size - self.start, 0) :].fill_(-math.inf)
        return logits

    def gather_matrix(self, matrix: Tensor) -> Tensor:
        """The whole matrix, for a draft that borrows it. Drafts are not split."""
        return matrix if self.group.size == 1 else self.group.all_gather(matrix)[: self.vocab_size]


class LMHead:
    """The final norm and the projection to logits. The norm is not folded in, since the matrix is often shared."""

    def __init__(
        self, norm: RMSNorm, weight: Tensor, shard: VocabShard | None = None, softcap: float | None = None
    ) -> None:
        """With a `shard`, `weight` holds this rank's rows. A `softcap` c turns each logit z into c * tanh(z / c)."""
        self.norm = norm
        self.weight = weight
        self._packed = pack(weight)
        self._shard = shard
        self._softcap = softcap

    def logits(self, normed: Tensor, gather: bool = True) -> Tensor:
        logits = linear(normed, self._packed, float_out=True)
        if self._softcap is not None:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        if self._shard is None:
            return logits
        return self._shard.gather_logits(logits) if gather else self._shard.mask_padding(logits)

    def __call__(self, hidden: Tensor, index: Tensor | None = None, gather: bool = True) -> Tensor:
        """float32 logits of `hidden`, or of `hidden[index]`. Without `gather`, only those of this rank's tokens."""
        return self.logits(self.norm(hidden, index), gather)
