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
        self.layers = layers
        self._device = device
        # Planes of one shape and dtype share a tensor, [planes, pages, page_size, *shape], so one kernel can move them.
        self.tensors: list[Tensor] = []
        self._in_window_pool: list[bool] = []  # for each tensor

    def allocate(self, num_pages: int, page_size: int, num_window_pages: int = 0) -> None:
        """With `num_window_pages`, windowed layers have so many pages, numbered apart from the others'."""

        def plane_kinds(spec: PagedCacheSpec) -> list[tuple[tuple[int, ...], torch.dtype, bool]]:
            return [(shape, spec.dtype, bool(num_window_pages and spec.window)) for shape in spec.planes]

        counts = Counter(kind for layer in self.layers for kind in plane_kinds(layer.cache_spec))
        self.tensors = []
        self._in_window_pool = [windowed for _, _, windowed in counts]
        unbound = {}
        for (shape, dtype, windowed), count in counts.items():
            pages = num_window_pages if windowed else num_pages
            tensor = torch.empty(count, pages, page_size, *shape, dtype=dtype, device=self._device)
            # Our kernels read only what was written, so a CPU need not commit the memory. FlashAttention reads more.
            (tensor if tensor.is_cuda else tensor[:, SCRATCH_PAGE]).zero_()
            self.tensors.append(tensor)
            unbound[shape, dtype, windowed] = list(tensor)
        for layer in self.layers:
            layer.bind_planes([unbound[kind].pop(0) for kind in plane_kinds(layer.cache_spec)])

    def clear(self, num_pages: int) -> None:
        """Zero the first pages, so that they can be read without having been written."""
        for tensor in self.tensors:
            tensor[:, :num_pages].zero_()

    def compact(self, metadata: BatchMetadata, source_rows: Tensor) -> None:
        """After verifying a tree, move the accepted path's KV to consecutive positions."""
        for tensor, windowed in zip(self.tensors, self._in_window_pool, strict=True):
            places = metadata.windowed if windowed and metadata.windowed else metadata
            raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # few operations accept FP8
            compact_kv(raw, places.slot_mapping, source_rows, metadata.cu_seqlens_q)
