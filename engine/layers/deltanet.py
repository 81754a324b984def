"""Gated DeltaNet: linear attention, with a recurrent state in place of KV."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.cache import RecurrentCacheSpec
from engine.kernels.recurrent.convolution import causal_conv1d
from engine.kernels.recurrent.delta import delta_rule
from engine.kernels.recurrent.gate import gate
from engine.kernels.recurrent.state import RecurrentState
from engine.layers.base import indivisible
from engine.layers.context import BuildContext
from engine.layers.linear import LinearMethod, LinearPart, LinearSpec
from engine.layers.norm import NormSpec, RMSNorm
from engine.metadata import BatchMetadata
from engine.parallel import ProcessGroup, Ranks


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """A rank holds some key heads, with the value heads that share them."""

    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int
    output_norm: NormSpec
    grouped_input: bool
    """Whether the checkpoint has `in_proj_qkvz` and `in_proj_ba`, with each key head's rows kept together."""

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> "DeltaNet":
        return DeltaNet(self, context, layer, norm)

    def check_split(self, ranks: Ranks) -> str | None:
        return indivisible(self.num_key_heads, "linear-attention key heads", ranks.attn_tp_group.size)

    def cache_spec(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> RecurrentCacheSpec:
        local = self.local(ranks.attn_tp_group)
        state_shape = (local.num_value_heads, self.key_head_dim, self.value_head_dim)
        return RecurrentCacheSpec(state_shape, local.conv_channels, self.conv_kernel_size, dtype)

    def weight_bytes(self, layer: str, ranks: Ranks, method: LinearMethod) -> int:
        group = ranks.attn_tp_group
        return method.weight_bytes(self.in_proj(layer, group)) + method.weight_bytes(self.out_proj(layer, group))

    def activations_per_row(self, ranks: Ranks) -> int:
        return 2 * self.conv_channels + 3 * self.value_size

    def retained_per_row(self, ranks: Ranks) -> int:
        local = self.local(ranks.attn_tp_group)
        return 2 * local.conv_channels + local.value_size

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_head_dim

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_head_dim

    @property
    def conv_channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.key_size + self.value_size

    def local(self, group: ProcessGroup) -> "DeltaNetSpec":
        """With one rank's head counts."""
        return replace(
            self, num_key_heads=self.num_key_heads // group.size, num_value_heads=self.num_value_heads // group.size
        )

    def local_channels(self, group: ProcessGroup) -> list[slice]:
        """One rank's queries, keys and values, among the convolution's channels."""
        keys = group.partition(self.key_size)
        values = group.partition(self.value_size)
        sections = ((0, keys), (self.key_size, keys), (2 * self.key_size, values))
        return [slice(offset + part.start, offset + part.stop) for offset, part in sections]

    def in_proj(self, layer: str, group: ProcessGroup) -> LinearSpec:
        """Its output is q, k, v, the output gate z, the update rate b and the decay a."""
        prefix = f"{layer}.linear_attn.in_proj"
        if self.grouped_input:
            sizes = {f"{prefix}_qkvz": self.conv_channels + self.value_size, f"{prefix}_ba": 2 * self.num_value_heads}
            parts = [LinearPart(module, size, group.partition(size)) for module, size in sizes.items()]
            return LinearSpec(tuple(parts), self.hidden_size, row_order=self.local(group)._ungrouped_order())
        parts = [LinearPart(f"{prefix}_qkv", self.conv_channels, rows) for rows in self.local_channels(group)]
        for name, size in (("z", self.value_size), ("b", self.num_value_heads), ("a", self.num_value_heads)):
            parts.append(LinearPart(f"{prefix}_{name}", size, group.partition(size)))
        return LinearSpec(tuple(parts), self.hidden_size)

    def out_proj(self, layer: str, group: ProcessGroup) -> LinearSpec:
        columns = group.partition(self.value_size)
        return LinearSpec.single(f"{layer}.linear_attn.out_proj", self.hidden_size, self.value_size, columns=columns)

    def _ungrouped_order(self) -> Tensor:
        value_heads = self.num_value_heads // self.num_key_heads  # of one key head
        qkvz_sizes = [self.key_head_dim] * 2 + [value_heads * self.value_head_dim] * 2
        num_qkvz_rows = self.conv_channels + self.value_size
        qkvz, ba = torch.arange(num_qkvz_rows + 2 * self.num_value_heads).tensor_split([num_qkvz_rows])
        sections = qkvz.view(self.num_key_heads, -1).split(qkvz_sizes, dim=1)
        sections += ba.view(self.num_key_heads, -1).chunk(2, dim=1)
        return torch.cat([section.flatten() for section in sections])


class DeltaNet:
    state: RecurrentState  # set when the pool is allocated

    def __init__(self, spec: DeltaNetSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        weights = context.weights
        group = context.ranks.attn_tp_group
        module = f"{layer}.linear_attn"
        self._local = spec.local(group)
        self._input_eps = norm.eps
        self.cache_spec = spec.cache_spec(context.ranks, context.options.dtype, context.options.kv_dtype)
        self.in_proj = context.linear(spec.in_proj(layer, group), norm.weight)

        conv_shape = (spec.conv_channels, 1, spec.conv_kernel_size)
        channels = spec.local_channels(group)
        conv_parts = [weights.take(f"{module}.conv1d.weight", *conv_shape, part=(part,)) for part in channels]
        self.conv_weight = torch.cat(conv_parts)[:, 0].T.contiguous()  # [kernel size, channels]

        heads = group.partition(spec.num_value_heads)
        a_log = weights.stored(f"{module}.A_log", spec.num_value_heads)[heads].float()
        dt_bias = weights.stored(f"{module}.dt_bias", spec.num_value_heads)[heads].float()
        self.decays = torch.stack([-a_log.exp(), dt_bias])

        head_norm = spec.output_norm.build(weights, f"{module}.norm", spec.value_head_dim)
        self.out_proj = context.linear(
            spec.out_proj(layer, group), head_norm.weight.repeat(self._local.num_value_heads)
        )

    def bind_state(self, state: RecurrentState) -> None:
        self.state = state

    def __call__(self, hidden: Tensor, metadata: BatchMetadata, residual: Tensor | None = None) -> Tensor:
        """A segment with drafts leaves its state as it was, until `commit` knows which were accepted."""
        local = self._local
        projected = self.in_proj(hidden, norm_eps=self._input_eps)
        qkv, z, ba = projected.split([local.conv_channels, local.value_size, 2 * local.num_value_heads], dim=1)
        qkv = causal_conv1d(qkv, self.conv_weight, metadata, self.state)
        if metadata.ragged is not None and metadata.has_prefill:
            # Copies of the leading rows, where the drafts are, so that no layer keeps the prefill's rows alive.
            num_rows = len(metadata.ragged.node_segments)
            metadata.scratch[self] = (qkv[:num_rows].clone(), ba[:num_rows].clone())
        elif metadata.has_drafts:
            metadata.scratch[self] = (qkv, ba)
        update_state = metadata.has_prefill or not metadata.has_drafts
        mixed = delta_rule(qkv, ba, self.decays, metadata, self.state, update_state)
        return self.out_proj(gate(mixed, z, local.value_head_dim, local.output_norm.eps), residual=residual)

    def commit(self, metadata: BatchMetadata, num_kept: Tensor) -> None:
        """Run the accepted rows again, which costs less than keeping a state for every draft."""
        if metadata.has_drafts:
            qkv, ba = metadata.scratch.pop(self)
            delta_rule(qkv, ba, self.decays, metadata, self.state, update_state=True, num_kept=num_kept)
