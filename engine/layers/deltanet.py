"""Gated DeltaNet, which takes the place of attention in most layers of a hybrid model."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec, DeltaSpec
from engine.checkpoints.weights import ALL, Weights
from engine.kernels.gemm.cpu import pack
from engine.kernels.recurrent.convolution import causal_conv1d
from engine.kernels.recurrent.delta import delta_rule
from engine.kernels.recurrent.gate import gate
from engine.kernels.recurrent.state import RecurrentState
from engine.layers.projection import Projection, when_to_fold
from engine.metadata import BatchMetadata
from engine.parallel import ProcessGroup


class DeltaNet:
    """A rank holds some key heads, with the value heads that share them."""

    memory: RecurrentState  # set when the states are allocated

    def __init__(self, weights: Weights, layer: str, spec: DecoderSpec, norm: Tensor, team: ProcessGroup) -> None:
        whole, name = spec.delta, f"{layer}.linear_attn"
        self.spec = replace(whole, key_heads=whole.key_heads // team.size, value_heads=whole.value_heads // team.size)
        self.eps, self.team = spec.eps, team
        keys, values, heads = team.share(whole.keys), team.share(whole.values), team.share(whole.value_heads)
        channels = [
            slice(offset + own.start, offset + own.stop)
            for offset, own in ((0, keys), (whole.keys, keys), (2 * whole.keys, values))
        ]
        early, late = when_to_fold(norm, weights.dtype)

        def rows_of(part: str, count: int, own: slice) -> Tensor:
            return weights.take(f"{name}.in_proj_{part}.weight", count, spec.width, scale=early, part=(own,))

        if f"{name}.in_proj_qkvz.weight" in weights:
            counts = {"qkvz": whole.channels + whole.values, "ba": 2 * whole.value_heads}
            parts = _ungroup(self.spec, *(rows_of(part, count, team.share(count)) for part, count in counts.items()))
        else:
            parts = [rows_of("qkv", whole.channels, own) for own in channels] + [rows_of("z", whole.values, values)]
            parts += [rows_of(part, whole.value_heads, heads) for part in "ba"]
        self.input = Projection(pack(torch.cat(parts), late), None)

        taps = [weights.take(f"{name}.conv1d.weight", whole.channels, 1, whole.taps, part=(own,)) for own in channels]
        self.taps = torch.cat(taps)[:, 0].T.contiguous()
        log, bias = (weights.stored(f"{name}.{x}", whole.value_heads)[heads].float() for x in ("A_log", "dt_bias"))
        self.decays = torch.stack([-log.exp(), bias])
        scale = weights.stored(f"{name}.norm.weight", whole.value_dim).repeat(self.spec.value_heads)
        early, late = when_to_fold(scale, weights.dtype)
        output = weights.take(f"{name}.out_proj.weight", spec.width, whole.values, scale=early, part=(ALL, values))
        self.output = Projection(pack(output, late), None)

    def mix(self, hidden: Tensor, rows: BatchMetadata) -> None:
        """Add the layer's output to `hidden`. Rows with drafts leave the state alone, until `commit`."""
        spec = self.spec
        sizes = [spec.channels, spec.values, 2 * spec.value_heads]
        qkv, out_gates, gates = self.input(hidden, norm_eps=self.eps).split(sizes, dim=1)
        qkv, certain = causal_conv1d(qkv, self.taps, rows, self.memory), rows.query_len <= 1
        if not certain:
            rows.scratch[self] = qkv, gates
        mixed = delta_rule(qkv, gates, self.decays, rows, self.memory, keep=certain)
        self.output.add_to(hidden, gate(mixed, out_gates, spec.value_dim, self.eps), self.team)

    def commit(self, rows: BatchMetadata, kept: Tensor) -> None:
        """Run each segment's accepted rows again, which costs less than a state for every row would."""
        if self in rows.scratch:
            qkv, gates = rows.scratch.pop(self)
            delta_rule(qkv, gates, self.decays, rows, self.memory, keep=True, counts=kept)


def _ungroup(spec: DeltaSpec, qkvz: Tensor, ba: Tensor) -> list[Tensor]:
    """Qwen3-Next keeps all the rows of one key head together."""
    shared = spec.value_heads // spec.key_heads
    sizes = [spec.key_dim] * 2 + [shared * spec.value_dim] * 2, [shared] * 2
    return [
        part.flatten(0, 1)
        for matrix, split in zip((qkvz, ba), sizes, strict=True)
        for part in matrix.unflatten(0, (spec.key_heads, -1)).split(split, dim=1)
    ]
