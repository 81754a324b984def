"""What makes a training step fast on a GPU: compiled functions, sparse attention and a CUDA graph."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

P = ParamSpec("P")
R = TypeVar("R")

Mask = Tensor | BlockMask
_TILE = 128
_EAGER_STEPS = 2  # which compile the kernels and create the optimizers' state; a capture can do neither
_compiles = ContextVar("compiles", default=True)


@contextmanager
def unfused() -> Iterator[None]:
    """Within the block nothing is compiled, and attention takes a dense mask."""
    token = _compiles.set(False)
    try:
        yield
    finally:
        _compiles.reset(token)


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Compile `function` if it is given a tensor on a GPU. A small draft's time goes mostly to elementwise work."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=False))

    @functools.wraps(function)
    def choose(*args: P.args, **kwargs: P.kwargs) -> R:
        on_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in args)
        if torch.compiler.is_compiling() or not on_gpu or not _compiles.get():
            return function(*args, **kwargs)
        return compiled()(*args, **kwargs)

    return choose


def attention_mask(starts: Tensor, ends: Tensor, key_groups: Tensor) -> Mask:
    """A query sees the keys from its `starts` up to its `ends`, both [batch, queries], and those of its own group.

    `key_groups` is [keys], with -1 for none. The last keys are the queries' own, and so give their groups.
    """
    batch_size, num_queries = starts.shape
    num_keys = len(key_groups)
    query_groups = key_groups[-num_queries:].clone()

    def sees(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        in_range = (key >= starts[row, query]) & (key < ends[row, query])
        return in_range | (key_groups[key] == query_groups[query])

    rows, queries, keys = (torch.arange(n, device=starts.device) for n in (batch_size, num_queries, num_keys))
    if not starts.is_cuda or not _compiles.get():
        return sees(rows[:, None, None], None, queries[:, None], keys)[:, None]
    tiles = visible_tiles(starts, ends, key_groups, _TILE)[:, None].int()
    columns = tiles.argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(tiles.sum(-1).int(), columns, BLOCK_SIZE=_TILE, mask_mod=sees)


def visible_tiles(starts: Tensor, ends: Tensor, key_groups: Tensor, size: int) -> Tensor:
    """[batch, query tiles, key tiles]: the tiles of `attention_mask` that may hold a visible key."""
    first_keys = torch.arange(0, len(key_groups), size, device=starts.device)
    lowest = starts.unflatten(1, (-1, size)).amin(2, keepdim=True)
    highest = ends.unflatten(1, (-1, size)).amax(2, keepdim=True)
    in_range = (first_keys + size > lowest) & (first_keys < highest)
    first_groups, last_groups = key_groups.view(-1, size).aminmax(dim=1)
    own = slice(-starts.shape[1] // size, None)
    return in_range | ((last_groups >= first_groups[own, None]) & (first_groups <= last_groups[own, None]))


def aligned(count: int, rows_each: int, device: torch.device) -> int:
    """The most groups of `rows_each` rows, up to `count`, that fill whole tiles of the attention mask on a GPU."""
    step = _TILE // math.gcd(_TILE, rows_each) if device.type == "cuda" else 1
    return max(count // step, 1) * step


@fused
def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
    """The first three are [batch, heads, rows, head_dim]."""
    if isinstance(mask, Tensor) and query.is_cuda:
        # The memory-efficient kernel takes neither grouped heads nor mixed types.
        group_size = query.shape[1] // key.shape[1]
        key, value = (
            x.to(value.dtype)[:, :, None].expand(-1, -1, group_size, -1, -1).flatten(1, 2) for x in (key, value)
        )
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return scaled_dot_product_attention(query.to(value.dtype), key, value, mask)
    if isinstance(mask, Tensor):
        return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return cast(Tensor, flex_attention(query, key, value, block_mask=mask, enable_gqa=True))


class Replayed:
    """Calls a step that takes no arguments. On a GPU it captures the step in a graph, and from then on replays that."""

    def __init__(self, step: Callable[[], None], device: torch.device) -> None:
        self._step = step
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._num_calls = 0

    @property
    def is_warm(self) -> bool:
        """Whether a call now costs only the step itself."""
        return self._stream is None or self._graph is not None

    def __call__(self) -> None:
        self._num_calls += 1
        if self._stream is None:
            self._step()
        elif self._num_calls <= _EAGER_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._step()
            torch.cuda.synchronize()
        else:
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                    self._step()
            self._graph.replay()
