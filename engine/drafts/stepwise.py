"""Drafting a token at a time, as a chain or a tree: what EAGLE, EAGLE-3 and MTP share.

Draft row t pairs the target's hidden state at t with token t + 1, and predicts token t + 2. Catching up with the target
needs only each row's KV. The rest of the layer matters for the last row alone, so that row's residual and query are
kept as the state, and the next proposal finishes it.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from engine.cache import KVPool, PagedCacheSpec
from engine.config import EngineConfig
from engine.drafts.base import DraftContext, Proposal, ProposalSpec
from engine.drafts.guess import guess, stack_guesses
from engine.drafts.tree import TreeSize, select_nodes
from engine.errors import ConfigError
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.speculation.accept import Accepted
from engine.kernels.speculation.tree import tree_metadata
from engine.layers.attention import Attention, AttentionSpec
from engine.layers.base import FeedForward
from engine.layers.latent_attention import LatentAttention, LatentAttentionSpec
from engine.metadata import VERIFY_KINDS, BatchMetadata, PageTables
from engine.parallel import ONE_RANK, DpCommunicator, Ranks
from engine.protocol import Admission, Padding

_PREDICTS_AHEAD = 2  # row t predicts token t + 2


class StepwiseSource:
    kv_lookahead = 1
    drafts_in_one_pass = False

    def __init__(self, attention: AttentionSpec | LatentAttentionSpec, config: EngineConfig) -> None:
        self.attention = attention
        self.size = TreeSize.of(config)
        self.draft_length = self.size.num_nodes
        self.chain_length = min(self.size.num_steps, self.size.num_nodes)
        self.grows_trees = self.size.topk > 1 and self.size.num_nodes > 1
        self.scratch_rows = self.size.num_expanded

    def layer_ranks(self, ranks: Ranks) -> Ranks:
        """Those that the draft's layer is split over. A small layer is faster whole, with no collectives."""
        return ONE_RANK

    def state_size(self, ranks: Ranks) -> int:
        return self.attention.hidden_size + self.attention.query_size(self.layer_ranks(ranks))

    def cache_specs(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> list[PagedCacheSpec]:
        return [self.attention.cache_spec(self.layer_ranks(ranks), dtype, kv_dtype)]


class StepwiseDrafter(ABC):
    def __init__(
        self,
        attention: Attention | LatentAttention,
        feed_forward: FeedForward,
        vocabulary: Tensor | None,
        source: StepwiseSource,
        context: DraftContext,
    ) -> None:
        """`vocabulary` has the token id of each of the head's rows, if the head is reduced."""
        self.attention = attention
        self.feed_forward = feed_forward
        self.vocabulary = vocabulary
        self.size = size = source.size
        self.ranks = source.layer_ranks(context.target.ranks)
        self._options = context.options
        self.sampler = context.sampler
        self.kv_pool = KVPool([attention], context.options.device)
        num_tokens = context.target.spec.vocab_size if vocabulary is None else len(vocabulary)
        if size.topk > num_tokens:
            raise ConfigError(f"--speculative-eagle-topk {size.topk} is more than the draft's {num_tokens} tokens")

    @abstractmethod
    def features(self, aux_hidden: Tensor) -> Tensor:
        """The target's auxiliary hidden states, in the form that `store_kv` takes."""

    @abstractmethod
    def store_kv(self, tokens: Tensor, features: Tensor, metadata: BatchMetadata) -> tuple[Tensor, Tensor]:
        """The first half of the layer. Writes the rows' KV, and returns their residual stream and their queries."""

    @abstractmethod
    def output(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """From the layer's output: the logits, and the features for the next step."""

    def admit(self, admissions: list[Admission]) -> None:  # noqa: B027
        """It keeps nothing by slot."""

    def extend(self, metadata: BatchMetadata, aux_hidden: Tensor, accepted: Accepted) -> Tensor:
        parts = self.store_kv(accepted.next_tokens, self.features(aux_hidden), metadata)
        return torch.cat([part.index_select(0, accepted.last_rows) for part in parts], dim=1)

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, spec: ProposalSpec
    ) -> Proposal:
        hidden, queries = (part.contiguous() for part in state.tensor_split([self.attention.spec.hidden_size], dim=1))
        metadata = build_metadata(slots, page_tables, VERIFY_KINDS, len(slots), offset=-1)
        logits, features = self._finish_layer(hidden, queries, metadata, spec.padding)
        if spec.tree:
            return self._grow_tree(logits, features, metadata, spec)
        guesses = [guess(self.sampler, logits, metadata, _PREDICTS_AHEAD, self.vocabulary, spec)]
        for step in range(spec.length - 1):
            metadata = build_metadata(slots, page_tables, VERIFY_KINDS, len(slots), offset=step)
            logits, features = self._run_layer(guesses[-1][0], features, metadata, spec.padding)
            guesses.append(guess(self.sampler, logits, metadata, _PREDICTS_AHEAD, self.vocabulary, spec))
        return stack_guesses(guesses)

    def sit_out(self, draft_length: int, padding: Padding) -> None:
        if self.ranks.dp_group.size > 1:
            hidden = torch.zeros(
                0, self.attention.spec.hidden_size, dtype=self._options.dtype, device=self._options.device
            )
            for _ in range(draft_length):
                self._add_feed_forward(hidden, hidden.new_zeros(0, dtype=torch.int32), padding)

    def _run_layer(
        self, tokens: Tensor, features: Tensor, metadata: BatchMetadata, padding: Padding | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, queries = self.store_kv(tokens, features, metadata)
        return self._finish_layer(hidden, queries, metadata, padding)

    def _finish_layer(
        self, hidden: Tensor, queries: Tensor, metadata: BatchMetadata, padding: Padding | None
    ) -> tuple[Tensor, Tensor]:
        if self.ranks.tp_group.size == 1:
            self.attention.attend(queries, metadata, residual=hidden)
            self.feed_forward(hidden, metadata.token_slots, residual=hidden)
        else:
            hidden += self.ranks.attn_tp_group.all_reduce(self.attention.attend(queries, metadata))
            self._add_feed_forward(hidden, metadata.token_slots, padding)
        return self.output(hidden)

    def _add_feed_forward(self, hidden: Tensor, token_slots: Tensor, padding: Padding | None) -> None:
        dp = DpCommunicator(self.ranks, padding, len(hidden))
        hidden += dp.combine(self.feed_forward(dp.gather(hidden), dp.gather(token_slots)))

    def _grow_tree(self, logits: Tensor, features: Tensor, metadata: BatchMetadata, spec: ProposalSpec) -> Proposal:
        """Each step gives k children to each of the k best children of the step before, which are its frontier.

        A candidate's score is the log-probability of its path. Tensors are [segments, candidates].
        """
        slots = metadata.slots
        num_segments = len(slots)
        k = self.size.topk
        num_steps = min(self.size.num_steps, spec.length)
        frontier_scores = logits.new_zeros(num_segments, 1)
        frontier = slots.new_full((num_segments, 1), -1, dtype=torch.int64)  # among all candidates; the root is -1
        all_scores: list[Tensor] = []
        all_tokens = []
        all_parents = []
        expanded_parents = []  # of the nodes that the draft has run, as indices among those nodes
        for step in range(num_steps):
            scores, tokens = self.sampler.guess_top_k(logits, metadata, _PREDICTS_AHEAD, self.vocabulary, k)
            scores = (scores + frontier_scores.view(-1, 1)).view(num_segments, -1)
            tokens = tokens.view(num_segments, -1)
            num_earlier = sum(each.shape[1] for each in all_scores)
            all_scores.append(scores)
            all_tokens.append(tokens)
            all_parents.append(frontier[:, :, None].expand(-1, -1, k).flatten(1))
            if step == num_steps - 1:
                break

            frontier_scores, best = scores.topk(k)
            frontier = num_earlier + best
            parent = best // k  # within the previous frontier
            expanded_parents.append(parent + ((step - 1) * k if step else -1))
            metadata = build_metadata(slots, metadata.page_tables, VERIFY_KINDS, num_segments * k, offset=step * k)
            metadata = tree_metadata(torch.cat(expanded_parents, dim=1).int(), metadata)
            inherited = features.unflatten(0, (num_segments, -1)).take_along_dim(parent[:, :, None], dim=1)
            logits, features = self._run_layer(tokens.gather(1, best).flatten(), inherited.flatten(0, 1), metadata)
        return select_nodes(torch.cat(all_scores, 1), torch.cat(all_tokens, 1), torch.cat(all_parents, 1), spec)
