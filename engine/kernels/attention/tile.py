"""One tile of queries attending to a range of paged keys: the loop that the attention kernels share."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.attention.fp8 import expand_codes, load_value_pairs
from engine.kernels.attention.rope import KVCache
from engine.kernels.backend import Value, tl, triton
from engine.kernels.e4m3 import has_fp8_arithmetic


class AttentionParams(NamedTuple):
    window: int = 0  # each row sees only so many keys, its own included; 0 for all
    softmax_scale: float | None = None  # None is 1 / sqrt(head_dim)
    sinks: Tensor | None = None  # [heads] float32: one more logit in each head's softmax, whose value is zero

    def log2_scale(self, head_dim: int) -> float:
        """The kernels work in powers of 2."""
        return math.log2(math.e) * (self.softmax_scale or head_dim**-0.5)


def cache_constants(queries: Tensor, kv: KVCache) -> dict[str, Any]:
    """The compile-time arguments that follow from the heads' sizes and the cache's layout."""
    _, page_size, kv_heads, head_dim = kv.keys.shape
    return {
        "KV_HEADS": kv_heads,
        "GROUP": queries.shape[1] // (kv_heads * head_dim),
        "HEAD_DIM": head_dim,
        "PAGE_SIZE": page_size,
        "NATIVE_FP8": kv.scales is not None and queries.dtype != torch.float32 and has_fp8_arithmetic(),
        "BLOCK_D": max(next_power_of_2(head_dim), 16 if kv.scales is None else 32),
    }


@triton.jit
def attend_tile(
    queries: Value, keys: Value, values: Value, kv_scales: Value, sinks: Value, page_table: Value, kv_head: Value,
    query_index: Value, position: Value, span_start: Value, ancestor_bits: Value, begin: Value, end: Value,
    unmasked_end: Value, counts_sink: Value, window: Value, last_position: Value, span: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    NATIVE_FP8: tl.constexpr, FREES_PAGES: tl.constexpr, PAGES_AHEAD: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """Attention over the keys from `begin` to `end`, [BLOCK_M, BLOCK_D], and the log2 of each softmax's sum.

    `query_index` is [BLOCK_M], an index into rows * heads. `position`, `span_start` and `ancestor_bits` are those of
    each query's row; the last two, and `window`, may be None. All rows see the keys before `unmasked_end` that are
    in their window, so most blocks need no mask.

    PAGES_AHEAD reads a block's page numbers during the block before. Triton then spends all its stages on the keys.
    """
    BLOCK_M: tl.constexpr = query_index.shape[0]
    dims = tl.arange(0, BLOCK_D)[None, :]
    query = tl.load(queries + query_index[:, None] * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0.0)
    if kv_scales is not None:
        scale *= tl.load(kv_scales + kv_head)
        if query.dtype == tl.bfloat16:
            query = tl.clamp(query.to(tl.float32), -65504.0, 65504.0).to(tl.float16)

    # An online softmax, in powers of two. With paired values, `total` holds only the even dimensions.
    PAIRED_VALUES: tl.constexpr = kv_scales is not None and BLOCK_M < 64
    max_score = tl.full([BLOCK_M], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:  # one split alone counts the sink, as if it had seen that logit already
        sink = tl.load(sinks + query_index % (KV_HEADS * GROUP)) * 1.4426950408889634  # log2(e)
        max_score = tl.where(counts_sink, sink, max_score)
        exp_sum += counts_sink.to(tl.float32)
    total = tl.zeros([BLOCK_M, BLOCK_D // 2 if PAIRED_VALUES else BLOCK_D], tl.float32)
    odd_total = tl.zeros_like(total)
    if PAGES_AHEAD:
        next_page = _load_pages(page_table, begin, end, PAGE_SIZE, BLOCK_N)
    for block_start in range(begin, end, BLOCK_N):
        key_position = block_start + tl.arange(0, BLOCK_N)
        in_range = key_position < end
        if FREES_PAGES:  # a masked key's weight is 0, but 0 times another request's NaN would not be
            in_range &= key_position > unmasked_end - window
        if PAGES_AHEAD:
            page = next_page
            next_page = _load_pages(page_table, block_start + BLOCK_N, end, PAGE_SIZE, BLOCK_N)
        else:
            page = tl.load(page_table + key_position // PAGE_SIZE, mask=in_range, other=0)
        kv_index = page.to(tl.int64) * PAGE_SIZE + key_position % PAGE_SIZE
        head_starts = (kv_index * KV_HEADS + kv_head)[:, None] * HEAD_DIM
        is_stored = in_range[:, None] & (dims < HEAD_DIM)
        key = tl.load(keys + head_starts + dims, mask=is_stored, other=0.0)
        if PAIRED_VALUES:
            value, odd_value = load_value_pairs(
                values + head_starts, in_range, HEAD_DIM, BLOCK_D, query.dtype, NATIVE_FP8
            )
        else:
            value = tl.load(values + head_starts + dims, mask=is_stored, other=0.0)
            if kv_scales is not None:
                value = expand_codes(value, query.dtype, NATIVE_FP8)
        key = tl.trans(key)
        if kv_scales is not None:
            key = expand_codes(key, query.dtype, NATIVE_FP8)
        scores = tl.dot(query, key, input_precision="ieee")
        needs_mask = block_start + BLOCK_N > unmasked_end
        if window is not None:
            needs_mask |= last_position - block_start >= window
        if needs_mask:
            visible = _visible(key_position, position, span_start, ancestor_bits, window, span)
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1) * scale)
        decay = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores * scale - new_max[:, None])
        exp_sum = exp_sum * decay + tl.sum(weights, 1)
        weights = weights.to(value.dtype)
        total = tl.dot(weights, value, total * decay[:, None], input_precision="ieee")
        if PAIRED_VALUES:
            odd_total = tl.dot(weights, odd_value, odd_total * decay[:, None], input_precision="ieee")
        max_score = new_max

    if PAIRED_VALUES:
        total = tl.interleave(total, odd_total)
    if kv_scales is not None:
        total *= tl.load(kv_scales + KV_HEADS + kv_head)
    exp_sum = tl.maximum(exp_sum, 1e-30)
    return total / exp_sum[:, None], max_score + tl.log2(exp_sum)


@triton.jit
def _load_pages(page_table: Value, start: Value, end: Value, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr) -> Value:
    """[BLOCK_N]: the page of each key in a block."""
    key_position = start + tl.arange(0, BLOCK_N)
    return tl.load(page_table + key_position // PAGE_SIZE, mask=key_position < end, other=0)


@triton.jit
def _visible(
    key_position: Value, position: Value, span_start: Value, ancestor_bits: Value, window: Value, span: Value
) -> Value:
    """[BLOCK_M, BLOCK_N]: which keys each query sees."""
    distance = position[:, None] - key_position[None, :]
    if span_start is None:
        visible = distance >= 0
        if window is not None:
            visible &= distance < window
    else:
        node = key_position[None, :] - span_start[:, None]
        in_span = node < span
        if ancestor_bits is not None:
            in_span &= ancestor_bits[:, None] >> (node & 63) & 1 != 0
        before_span = node < 0
        if window is not None:
            before_span &= distance < window
        visible = before_span | (in_span & (node >= 0))
    return visible
