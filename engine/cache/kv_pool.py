"""The pages of one model, the target or its draft. Both use the same page numbers."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from engine.cache.spec import PagedCacheSpec
from engine.kernels.speculation.tree import compact_kv
from engine.metadata import BatchMetadata
from engine.protocol import SCRATCH_PAGE


@runtime_checkable
class PagedLayer(Protocol):
    @property
    def cache_spec(self) -> PagedCacheSpec: ...

    def bind_planes(self, planes: list[Tensor]) -> None:
        """Take a [pages, page_size, *shape] tensor for each plane of the spec."""


class KVPool:
    def __init__(self, layers: Sequence[PagedLayer], device: torch.device) -> None:
        self._layers = layers
        self._device = device
        # Planes of one shape and dtype share a tensor, [planes, pages, page_size, *shape], so one kernel can move them.
        self.tensors: list[Tensor] = []

    def allocate(self, num_pages: int, page_size: int) -> None:
        specs = [layer.cache_spec for layer in self._layers]
        counts = Counter((shape, spec.dtype) for spec in specs for shape in spec.planes)
        self.tensors = []
        unbound = {}
        for (shape, dtype), count in counts.items():
            tensor = torch.empty(count, num_pages, page_size, *shape, dtype=dtype, device=self._device)
            # Our kernels read only what was written, so a CPU need not commit the memory. FlashAttention reads more.
            (tensor if tensor.is_cuda else tensor[:, SCRATCH_PAGE]).zero_()
            self.tensors.append(tensor)
            unbound[shape, dtype] = list(tensor)
        for layer, spec in zip(self._layers, specs, strict=True):
            layer.bind_planes([unbound[shape, spec.dtype].pop(0) for shape in spec.planes])

    def compact(self, metadata: BatchMetadata, source_rows: Tensor) -> None:
        """After verifying a tree, move the accepted path's KV to consecutive positions."""
        for tensor in self.tensors:
            raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # few operations accept FP8
            compact_kv(raw, metadata.slot_mapping, source_rows, metadata.query_len)
