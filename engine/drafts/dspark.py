"""DSpark, in the DeepSpec, SpecForge and `speculators` layouts.

DFlash's pass gives the logits of a whole block. The drafts are then drawn in order, and a low-rank Markov head adds a
bias to each position's logits that depends on the token before it. A confidence head may rate each draft.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.drafts.base import DraftContext, Proposal, ProposalSpec
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.dflash import Block, DFlash, DFlashSource
from engine.drafts.guess import guess, stack_guesses
from engine.errors import ConfigError
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.gemm.cpu import pack
from engine.kernels.gemm.linear import linear
from engine.kernels.speculation.selector import Lattice
from engine.layers.context import BuildContext
from engine.layers.linear import LinearSpec
from engine.metadata import VERIFY_KINDS
from engine.models import TargetSource
from engine.parallel import Ranks

_ARCHITECTURES = ("Qwen3DSparkModel", "DSparkDraftModel")
_CONFIDENCE_HEAD = "confidence_head.proj"
_MIN_CANDIDATES = 16  # for a tree. The Markov head may favour tokens that the block's own logits put lower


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

    @property
    def num_candidates(self) -> int:
        return max(self.size.topk, _MIN_CANDIDATES)

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        vocab_size = self.target.vocab_size
        reduced_size = self.files.config.get("draft_vocab_size")
        markov_rows = vocab_size + (reduced_size or vocab_size)
        if reduced_size and self.grows_trees:
            markov_rows += vocab_size
        return super().weight_bytes(ranks, dtype) + markov_rows * self.markov_rank * dtype.itemsize

    def load(self, context: DraftContext) -> "DSpark":
        with self.files.open(context.options) as build:
            return (MarkovDSpark if self.markov_rank else DSpark)(self, build, context)


class DSpark(DFlash):
    """With no Markov head, it is DFlash with a confidence head. That head rates chains; trees use the probabilities."""

    markov_w1: Tensor

    def __init__(self, source: DSparkSource, build: BuildContext, context: DraftContext) -> None:
        super().__init__(source, build, context)
        self._confidence_head: tuple[Tensor, Tensor] | None = None
        name = f"{_CONFIDENCE_HEAD}.weight"
        if name in build.weights:
            size = source.layers.hidden_size
            if build.weights.peek(name).shape != (1, size):  # it reads the Markov head's embedding too
                size += source.markov_rank
            weight = build.weights.take(name, 1, size)
            self._confidence_head = (weight.float(), build.weights.take(f"{_CONFIDENCE_HEAD}.bias", 1).float())

    def choose(self, block: Block, spec: ProposalSpec) -> Proposal:
        if spec.tree or not spec.with_confidences or self._confidence_head is None:
            return super().choose(block, spec)
        tokens = self.draw_chain(block, spec._replace(with_confidences=False)).tokens
        weight, bias = self._confidence_head
        inputs = block.normed
        if weight.shape[1] > inputs.shape[1]:
            previous = torch.cat([block.roots[:, None], tokens[:, :-1]], dim=1)
            inputs = torch.cat([inputs, self.markov_w1.index_select(0, previous.flatten())], dim=1)
        confidences = ((inputs * weight).sum(1) + bias).sigmoid().nan_to_num(0)
        return Proposal(tokens, confidences=confidences.view_as(tokens))


class MarkovDSpark(DSpark):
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
        # A vanilla head's bias is a product of two codebooks, so a tree can score each node given its own parent.
        self._successor = None
        if source.grows_trees and source.head_class is VanillaHead:
            self._successor = w2
            if self.vocabulary is not None:
                self._successor = w2.new_zeros(vocab_size, rank).index_copy_(0, self.vocabulary.long(), w2)

    def draw_chain(self, block: Block, spec: ProposalSpec) -> Proposal:
        return stack_guesses([guessed for _, guessed in self._walk(block, spec)])

    def lattice(self, block: Block) -> Lattice:
        """With another kind of head, each position's candidates are scored given the chain's token before it."""
        if self._successor is not None:
            return super().lattice(block)._replace(predecessor=self.markov_w1, successor=self._successor)
        chain = ProposalSpec(self.source.chain_length)
        logits = torch.stack([biased for biased, _ in self._walk(block, chain)], dim=1)
        return super().lattice(block._replace(logits=logits.flatten(0, 1)))

    def _walk(self, block: Block, spec: ProposalSpec) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor | None]]]:
        """Each position's logits with their bias, and the guess from them."""
        logits = block.logits.unflatten(0, (len(block.slots), -1))
        normed = block.normed.unflatten(0, (len(block.slots), -1))
        at_roots = build_metadata(block.slots, block.page_tables, VERIFY_KINDS, len(block.slots))
        previous = block.roots
        state = None
        for step in range(spec.length):
            latent, state = self.markov_head(self.markov_w1.index_select(0, previous), normed[:, step], state)
            biased = linear(latent, self.markov_w2, float_out=True).add_(logits[:, step])
            guessed = guess(self.sampler, biased, at_roots, 1 + step, self.vocabulary, spec)
            previous = guessed[0]
            yield biased, guessed
