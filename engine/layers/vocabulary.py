"""The embedding and the LM head, whose rows are split over an attention group's ranks."""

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
        self._vocab_size = vocab_size
        self._group = group
        self._start = group.rank * self.num_rows

    def load(self, weights: Weights, name: str, hidden_size: int) -> Tensor:
        rows = slice(self._start, self._start + self.num_rows)
        matrix = weights.take(name, self._vocab_size, hidden_size, part=(rows,))
        missing = self.num_rows - len(matrix)
        return torch.nn.functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix

    def embed(self, matrix: Tensor, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return matrix.index_select(0, tokens)
        index = tokens - self._start
        clamped = index.clamp(0, self.num_rows - 1)
        elsewhere = clamped != index
        return self._group.all_reduce(matrix.index_select(0, clamped).masked_fill_(elsewhere[:, None], 0))

    def gather_logits(self, logits: Tensor) -> Tensor:
        if self._group.size == 1:
            return logits
        parts = self._group.all_gather(logits).view(self._group.size, *logits.shape)
        return parts.transpose(0, 1).flatten(1)[:, : self._vocab_size].contiguous()

    def gather_matrix(self, matrix: Tensor) -> Tensor:
        """The whole matrix, for a draft that borrows it. Drafts are not split."""
        return matrix if self._group.size == 1 else self._group.all_gather(matrix)[: self._vocab_size]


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

    def logits(self, normed: Tensor) -> Tensor:
        logits = linear(normed, self._packed, float_out=True)
        if self._softcap is not None:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        return logits if self._shard is None else self._shard.gather_logits(logits)

    def __call__(self, hidden: Tensor, index: Tensor | None = None) -> Tensor:
        """float32 logits of `hidden`, or of `hidden[index]`."""
        return self.logits(self.norm(hidden, index))
