"""FlashAttention 3, from vLLM's build of it, behind the signature of our own attention."""

import importlib.util

import torch
from torch import Tensor

from engine.kernels.attention.paged import AttentionParams, attention
from engine.kernels.attention.rope import KVCache
from engine.metadata import BatchMetadata

_MAX_SPLITS = 32  # a fixed ceiling, as graphs need; the kernel picks the count under it
_FASTER_ABOVE = 1024  # rows in a prefill step


def is_installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


def obstacle(dtype: torch.dtype, head_dim: int) -> str | None:
    """What FlashAttention needs and does not have here. If nothing, it has now been imported."""
    if not is_installed():
        return "the vllm package, which Outrider's `flash` extra installs"
    if dtype == torch.float32 or torch.cuda.get_device_capability()[0] != 9:
        return "a Hopper GPU and a 16-bit --dtype"
    if head_dim % 8 or head_dim > 256:
        return f"a head size that is a multiple of 8 and at most 256, not {head_dim}"
    try:
        importlib.import_module("vllm.vllm_flash_attn")
    except (ImportError, OSError) as error:
        return f"a vllm package built for this torch ({error})"
    return None


def faster_attention(queries: Tensor, rows: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    """FlashAttention wins where arithmetic dominates, and our kernel where memory or launches do."""
    large = rows.has_prefill and len(queries) > _FASTER_ABOVE
    return (flash_attention if large else attention)(queries, rows, kv, params)


def flash_attention(queries: Tensor, rows: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    if rows.ancestors is not None:
        return attention(queries, rows, kv, params)  # FlashAttention has no tree mask
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    if "pages" not in rows.scratch:
        rows.scratch["pages"] = rows.page_tables.page_ids.index_select(0, rows.slots)
    pages, causal = rows.scratch["pages"], not rows.span
    window = params.window
    return flash_attn_varlen_func(
        q=queries.view(len(queries), -1, kv.keys.shape[-1]),
        k=kv.keys,
        v=kv.values,
        max_seqlen_q=rows.query_len or len(queries),
        cu_seqlens_q=rows.cu_seqlens_q,
        max_seqlen_k=pages.shape[1] * rows.page_tables.page_size,
        seqused_k=rows.seq_lens,
        block_table=pages,
        softmax_scale=params.softmax_scale,
        causal=causal,
        window_size=[window - 1, 0 if causal else window - 1] if window else None,
        num_splits=_MAX_SPLITS if rows.query_len else 1,
        fa_version=3,
    ).flatten(1)
