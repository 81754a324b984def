"""How much arithmetic a prefill costs one rank, for the length of a long prompt's steps and the sizes of graphs."""

from dataclasses import replace

import torch

from engine.layers.linear.dense import DenseMethod
from engine.layers.moe import MoeSpec
from engine.layers.sparse_attention import SparseAttentionSpec
from engine.models.spec import ModelSpec, layer_prefix
from engine.parallel import Ranks
from engine.protocol import PrefillCost

_STEP_FLOPS = 70e12
"""About 120 ms on a Hopper GPU. A request that arrives during a long prefill waits for three steps."""
_LAYER_LAUNCH_FLOPS = 130e9
"""What a Hopper GPU computes in the 0.3 ms that Python takes to launch a layer's kernels."""
_COUNT_WEIGHTS = DenseMethod(torch.int8)  # at a byte each


def prefill_cost(spec: ModelSpec, ranks: Ranks) -> PrefillCost:
    """Windowed, sparse and recurrent layers count only their products, as their other work hardly grows."""
    weights = 0.0
    for index, layer in enumerate(spec.layers):
        name = layer_prefix(index)
        block = layer.feed_forward
        used = float(block.weight_bytes(name, ranks, _COUNT_WEIGHTS))
        if isinstance(block, MoeSpec):
            routed = replace(block, shared_expert=None).weight_bytes(name, ranks, _COUNT_WEIGHTS)
            used -= routed * (1 - block.top_k / block.num_experts)
        # The feed-forward block runs on every group's rows.
        weights += layer.mixer.weight_bytes(name, ranks, _COUNT_WEIGHTS) + used * ranks.dp_group.size

    local_count = ranks.attn_tp_group.local_count
    per_key = sum(2 * local_count(each.num_heads) * each.head_dim for each in spec.attention if not each.window)
    for latent in spec.latent_attention:
        if not isinstance(latent, SparseAttentionSpec):
            per_key += local_count(latent.num_heads) * (latent.entry_size + latent.kv_lora_rank)
    return PrefillCost(per_token=2 * weights / _STEP_FLOPS, per_key=2 * per_key / _STEP_FLOPS)


def launch_bound_rows(spec: ModelSpec, ranks: Ranks) -> int:
    """Up to so many rows, a step without a graph leaves the GPU waiting for Python."""
    flops_per_row = prefill_cost(spec, ranks).per_token * _STEP_FLOPS
    return int(_LAYER_LAUNCH_FLOPS * spec.num_layers / flops_per_row)
