"""DSpark, in the DeepSpec, SpecForge and `speculators` layouts.

DFlash's pass gives the logits of a whole block. The drafts are then drawn in order, and a low-rank Markov head adds a
bias to each position's logits that depends on the token before it.
"""

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.drafts.base import DraftContext
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.dflash import DFlash, DFlashSource
from engine.errors import ConfigError
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.gemm.cpu import pack
from engine.kernels.gemm.linear import linear
from engine.layers.context import BuildContext
from engine.layers.linear import LinearSpec
from engine.metadata import VERIFY_KINDS, PageTables
from engine.models import TargetSource
from engine.parallel import Ranks

_ARCHITECTURES = ("Qwen3DSparkModel", "DSparkDraftModel")


class VanillaHead:
    """Each kind of Markov head turns the previous token's embedding, [segments, rank], into the input of `w2`."""

    def __init__(self, build: BuildContext, hidden_size: int, rank: int) -> None:
        """It has no weights of its own."""

    def __call__(self, embedded: Tensor, normed: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Also returns the state for the block's next position. The first position's is `None`."""
        return embedded, None


class GatedHead(VanillaHead):
    def __init__(self, build: BuildContext, hidden_size: int, rank: int) -> None:
        self._gate_proj = build.linear(LinearSpec.single("markov_head.gate_proj", rank, hidden_size + rank, bias=True))

    def __call__(self, embedded: Tensor, normed: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return embedded * self._gate_proj(torch.cat([normed, embedded], dim=1)).sigmoid(), None


class RecurrentHead(VanillaHead):
    def __init__(self, build: BuildContext, hidden_size: int, rank: int) -> None:
        spec = LinearSpec.single("markov_head.joint_proj", 3 * rank, 2 * rank + hidden_size, bias=True)
        self._joint_proj = build.linear(spec)

    def __call__(self, embedded: Tensor, normed: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if state is None:
            state = torch.zeros_like(embedded)
        keep, update, output = self._joint_proj(torch.cat([state, embedded, normed], dim=1)).chunk(3, dim=1)
        return output.tanh(), torch.lerp(update.tanh(), state, keep.sigmoid())


_HEADS = {"vanilla": VanillaHead, "gated": GatedHead, "rnn": RecurrentHead}


class DSparkSource(DFlashSource):
    algorithm = "dspark"
    default_sample_from_anchor = True

    @staticmethod
    def matches(files: DraftFiles) -> bool:
        return files.speculators_type == "dspark" or files.architecture in _ARCHITECTURES

    def __init__(self, target: TargetSource, config: EngineConfig, files: DraftFiles) -> None:
        super().__init__(target, config, files)
        self.markov_rank = self.size_option("markov_rank", minimum=0) if self.option("markov_rank") else 0
        head_type = str(self.option("markov_head_type", "vanilla")).lower()
        if head_type not in _HEADS:
            raise ConfigError(f"{files.name} has a markov_head_type of {head_type}; {', '.join(_HEADS)} are supported")
        self.head_class = _HEADS[head_type]

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        vocab_size = self.target.vocab_size
        markov = (vocab_size + (self.files.config.get("draft_vocab_size") or vocab_size)) * self.markov_rank
        return super().weight_bytes(ranks, dtype) + markov * dtype.itemsize

    def load(self, context: DraftContext) -> DFlash:
        with self.files.open(context.options) as build:
            # The confidence head only estimates how many drafts to verify, which the scheduler decides here.
            build.weights.skip("confidence_head.")
            return DSpark(self, build, context) if self.markov_rank else DFlash(self, build, context)


class DSpark(DFlash):
    def __init__(self, source: DSparkSource, build: BuildContext, context: DraftContext) -> None:
        super().__init__(source, build, context)
        weights = build.weights
        rank = source.markov_rank
        vocab_size = source.target.vocab_size
        self.markov_w1 = weights.take("markov_head.markov_w1.weight", vocab_size, rank)
        w2 = weights.take(
            "markov_head.markov_w2.weight", source.files.config.get("draft_vocab_size") or vocab_size, rank
        )
        if self.vocabulary is not None and "d2t" not in weights:  # a shortlist
            w2 = w2[self.vocabulary]
        self.markov_w2 = pack(w2)
        self.markov_head = source.head_class(build, source.layers.hidden_size, rank)

    def choose(self, logits: Tensor, normed: Tensor, roots: Tensor, slots: Tensor, page_tables: PageTables) -> Tensor:
        logits = logits.unflatten(0, (len(slots), -1))
        normed = normed.unflatten(0, (len(slots), -1))
        at_roots = build_metadata(slots, page_tables, VERIFY_KINDS, len(slots))
        tokens = [roots]
        state = None
        for step in range(logits.shape[1]):
            latent, state = self.markov_head(self.markov_w1.index_select(0, tokens[-1]), normed[:, step], state)
            biased = linear(latent, self.markov_w2, float_out=True).add_(logits[:, step])
            tokens.append(self.sampler.guess(biased, at_roots, 1 + step, self.vocabulary))
        return torch.stack(tokens[1:], dim=1)
