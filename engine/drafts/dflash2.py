"""DFlash 2, in the z-lab and `speculators` layouts.

It adds two things to DFlash, so that a draft can depend on the one before it. Short convolutions over the block's rows
wrap each attention and MLP. And a selector scores each position's best candidates against the token chosen before them.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.config import EngineConfig
from engine.drafts.base import DraftContext, Proposal, ProposalSpec
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.dflash import MAX_CANDIDATES, Block, DFlash, DFlashLayer, DFlashSource
from engine.errors import ConfigError
from engine.kernels.speculation.convolution import block_convolution
from engine.kernels.speculation.selector import Lattice, select_path
from engine.layers.attention import AttentionSpec
from engine.layers.context import BuildContext
from engine.layers.linear import LinearSpec
from engine.layers.norm import RMSNorm
from engine.metadata import BatchMetadata
from engine.models import TargetSource
from engine.parallel import Ranks

ARCHITECTURE = "DFlash2DraftModel"


class DFlash2Source(DFlashSource):
    algorithm = "dflash2"

    @staticmethod
    def matches(files: DraftFiles) -> bool:
        return files.speculators_type == "dflash2" or files.architecture == ARCHITECTURE

    def __init__(self, target: TargetSource, config: EngineConfig, files: DraftFiles) -> None:
        super().__init__(target, config, files)
        hidden_size = self.layers.hidden_size
        self.num_taps = self.size_option("conv_kernel_size", maximum=self.block_size)
        group_size = self.size_option("conv_group_size")
        if hidden_size % group_size:
            raise ConfigError(
                f"{files.name} has a conv_group_size of {group_size}, which must divide its hidden size, {hidden_size}"
            )
        self.num_groups = hidden_size // group_size
        self.selector_rank = self.size_option("selector_rank")
        self.top_k = self.size_option("selector_top_k", maximum=MAX_CANDIDATES)

    @property
    def num_candidates(self) -> int:
        return self.top_k

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        hidden_size = self.layers.hidden_size
        convolution = 2 * self.num_taps * (1 + self.num_groups) * hidden_size
        selector = (2 * self.target.vocab_size + hidden_size) * self.selector_rank
        added = 2 * len(self.layers.attention) * convolution + selector
        return super().weight_bytes(ranks, dtype) + added * dtype.itemsize

    def load(self, context: DraftContext) -> "DFlash2":
        with self.files.open(context.options) as build:
            return DFlash2(self, build, context)


class _Convolutions:
    """A sublayer's norm, and the convolutions of its input and of its output. Both take their taps from the norm."""

    def __init__(self, source: DFlash2Source, build: BuildContext, module: str, norm_module: str) -> None:
        hidden_size = source.layers.hidden_size
        self._block_size = source.block_size
        self._norm = source.layers.norm.build(build.weights, norm_module, hidden_size)
        base = build.weights.take(f"{module}.base_kernel", 2, source.num_taps, hidden_size)
        self._input_base, self._output_base = base
        self._dynamic_shape = (2, source.num_taps, source.num_groups)
        dynamic_size = 2 * source.num_taps * source.num_groups
        self._projection = build.linear(LinearSpec.single(f"{module}.kernel_projection", dynamic_size, hidden_size))

    def around(self, sublayer: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        """Adds the sublayer's output to `hidden` in place."""
        normed = self._norm(hidden)
        input_taps, output_taps = self._projection(normed).unflatten(1, self._dynamic_shape).unbind(1)
        output = sublayer(block_convolution(normed, self._input_base, input_taps, self._block_size))
        block_convolution(output, self._output_base, output_taps, self._block_size, residual=hidden)


class DFlash2Layer(DFlashLayer):
    """The convolutions come between each norm and its projection, and before each residual, so neither is fused."""

    def __init__(self, source: DFlash2Source, spec: AttentionSpec, build: BuildContext, layer: str) -> None:
        layers = source.layers
        unit_norm = RMSNorm(torch.ones(layers.hidden_size, device=build.weights.device), layers.norm.eps)
        self.attention = spec.build(build, layer, unit_norm)
        self.mlp = layers.mlp.build(build, layer, None)
        self._attention_conv = _Convolutions(source, build, f"{layer}.attention_conv", f"{layer}.input_layernorm")
        self._mlp_conv = _Convolutions(source, build, f"{layer}.mlp_conv", f"{layer}.post_attention_layernorm")

    def __call__(self, hidden: Tensor, metadata: BatchMetadata) -> None:
        self._attention_conv.around(partial(self._attend, metadata=metadata), hidden)
        self._mlp_conv.around(partial(self.mlp, token_slots=metadata.token_slots), hidden)

    def _attend(self, x: Tensor, metadata: BatchMetadata) -> Tensor:
        return self.attention.attend(self.attention.store_kv(x, metadata, normed=True), metadata)


class DFlash2(DFlash):
    layer_class = DFlash2Layer

    def __init__(self, source: DFlash2Source, build: BuildContext, context: DraftContext) -> None:
        super().__init__(source, build, context)
        shape = (source.target.vocab_size, source.selector_rank)
        self.predecessor = _read_codebook(build.weights, "predecessor", shape)
        self.successor = _read_codebook(build.weights, "successor", shape)
        self.hidden_projection = build.linear(
            LinearSpec.single("candidate_selector.hidden_projection", source.selector_rank, source.layers.hidden_size)
        )

    def draw_chain(self, block: Block, spec: ProposalSpec) -> Proposal:
        lattice = self.lattice(block)
        tokens, confidences = select_path(
            block.roots, lattice, self.sampler.table, block.slots, block.page_tables.kv_lens
        )
        return Proposal(tokens, confidences=confidences if spec.with_confidences else None)

    def lattice(self, block: Block) -> Lattice:
        projected = self.hidden_projection(block.normed).unflatten(0, (len(block.slots), -1))
        lattice = super().lattice(block)
        return lattice._replace(predecessor=self.predecessor, successor=self.successor, projected=projected)


def _read_codebook(weights: Weights, side: str, shape: tuple[int, int]) -> Tensor:
    """Published checkpoints name it without `.weight`, which the makers' package adds when it saves one."""
    name = f"candidate_selector.{side}_codebook"
    return weights.take(f"{name}.weight" if f"{name}.weight" in weights else name, *shape)
