"""A model's share of the KV pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.attention.paged import attention
from engine.kernels.attention.rope import KVCache
from engine.layers.attention import Attend, Attention
from engine.protocol import SCRATCH_PAGE


class KVPool:
    """One tensor for attention layers of one shape. The target and its draft use the same page numbers."""

    tensor: Tensor  # [layers, 2, pages, page_size, kv_heads, head_dim]

    def __init__(self, layers: Sequence[Attention]) -> None:
        weight = layers[0].qkv.weight
        self._layers, self._like = layers, torch.empty(0, dtype=weight.dtype, device=weight.device)
        self._cell = layers[0].spec.kv_heads, layers[0].spec.head_dim
        self.bytes_per_token = len(layers) * 2 * self._cell[0] * self._cell[1] * self._like.element_size()

    def allocate(self, pages: int, page_size: int, attend: Attend = attention) -> None:
        self.tensor = self._like.new_empty(len(self._layers), 2, pages, page_size, *self._cell)
        # Our kernels read only written cells, so a host need not commit the memory yet. FlashAttention may read more.
        (self.tensor if self.tensor.is_cuda else self.tensor[:, :, SCRATCH_PAGE]).zero_()
        for layer, kv in zip(self._layers, self.tensor, strict=True):
            layer.kv, layer.attend = KVCache(*kv), attend
