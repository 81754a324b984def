"""FlashAttention 3, from vLLM's build of it, behind the signature of our own attention."""

import importlib.util

import torch
from torch import Tensor

from engine.kernels.attention.paged import AttentionParams, attention
from engine.kernels.attention.rope import KVCache
from engine.metadata import BatchMetadata

_MAX_SPLITS = 32  # CUDA graphs need a fixed limit; the kernel picks the count under it
_MIN_PREFILL_ROWS = 1024  # FlashAttention is faster in steps with more rows than this


def is_installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


def obstacle(dtype: torch.dtype, kv_dtype: torch.dtype, head_dim: int) -> str | None:
    """What FlashAttention needs and lacks here, as words for a message. If it lacks nothing, this imports it."""
    if not is_installed():
        return "the vllm package, which Outrider's `flash` extra installs"
    if dtype == torch.float32 or torch.cuda.get_device_capability()[0] != 9:
        return "a Hopper GPU and a 16-bit --dtype"
    if kv_dtype != dtype:  # it would quantise the queries too, which our kernel does not
        return "--kv-cache-dtype auto"
    if head_dim % 8 or head_dim > 256:
        return f"a head size that is a multiple of 8 and at most 256, not {head_dim}"
    try:
        importlib.import_module("vllm.vllm_flash_attn")
    except (ImportError, OSError) as error:
        return f"a vllm package built for this torch ({error})"
    return None


def faster_attention(queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    """FlashAttention wins where arithmetic dominates, and our kernel where memory or launches do."""
    large = metadata.has_prefill and len(queries) > _MIN_PREFILL_ROWS
    return (flash_attention if large else attention)(queries, metadata, kv, params)


def flash_attention(queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    # FlashAttention has no tree mask, and it reads keys before a window, whose pages may be another request's.
    if metadata.ancestors is not None or metadata.page_tables.frees_passed_pages:
        return attention(queries, metadata, kv, params)
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    if "pages" not in metadata.scratch:
        metadata.scratch["pages"] = metadata.page_tables.page_ids.index_select(0, metadata.slots)
    pages = metadata.scratch["pages"]
    causal = not metadata.span
    window = params.window
    return flash_attn_varlen_func(
        q=queries.view(len(queries), -1, kv.keys.shape[-1]),
        k=kv.keys,
        v=kv.values,
        max_seqlen_q=metadata.query_len or len(queries),
        cu_seqlens_q=metadata.cu_seqlens_q,
        max_seqlen_k=pages.shape[1] * metadata.page_tables.page_size,
        seqused_k=metadata.seq_lens,
        block_table=pages,
        softmax_scale=params.softmax_scale,
        causal=causal,
        window_size=[window - 1, 0 if causal else window - 1] if window else None,
        num_splits=_MAX_SPLITS if metadata.typical_query_len else 1,
        fa_version=3,
    ).flatten(1)
