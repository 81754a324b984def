"""Drafting a token at a time, as a chain or a tree: what EAGLE, EAGLE-3 and MTP share.

Draft row t pairs the target's features at t with token t + 1, and predicts token t + 2. Catching up needs only each
row's KV; the rest of the layer matters for the last row alone, so that row's residual and query are the state, and
the next proposal finishes it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.config import DEFAULT_DRAFT_LENGTH, MAX_VERIFY_ROWS, EngineConfig
from engine.drafts.base import Proposal
from engine.errors import ConfigError
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.speculation.accept import Accepted
from engine.kernels.speculation.tree import tree_metadata
from engine.layers.attention import Attention
from engine.layers.experts import Experts
from engine.layers.pool import KVPool
from engine.layers.projection import MLP
from engine.metadata import BatchMetadata, PageTables
from engine.sampling import Sampler


@dataclass(frozen=True)
class TreeSize:
    steps: int
    branching: int
    draft_length: int  # nodes verified, without the root

    @classmethod
    def of(cls, config: EngineConfig) -> "TreeSize":
        branching, rows = config.speculative_eagle_topk, config.speculative_num_draft_tokens
        if branching == 1:
            draft_length = config.chain_length(DEFAULT_DRAFT_LENGTH)
            return cls(draft_length, 1, draft_length)
        steps = config.speculative_num_steps or DEFAULT_DRAFT_LENGTH
        size = cls(steps, branching, (rows or min(steps * branching, MAX_VERIFY_ROWS)) - 1)
        asked = f"--speculative-num-steps {steps} with --speculative-eagle-topk {branching}"
        if size.scratch_rows > MAX_VERIFY_ROWS:
            raise ConfigError(f"{asked} expands {size.scratch_rows} nodes, and the limit is {MAX_VERIFY_ROWS}")
        if size.draft_length > (grown := branching + size.scratch_rows * branching):
            raise ConfigError(f"{asked} fills at most {1 + grown} rows, not --speculative-num-draft-tokens {rows}")
        return size

    @property
    def scratch_rows(self) -> int:
        return (self.steps - 1) * self.branching


class StepwiseDrafter(ABC):
    def __init__(
        self, attention: Attention, mlp: MLP | Experts, vocabulary: Tensor | None, sampler: Sampler, size: TreeSize
    ) -> None:
        self.attention, self.mlp, self.vocabulary, self.sampler, self.size = attention, mlp, vocabulary, sampler, size
        self.pool, spec = KVPool([attention]), attention.spec
        self.state_size = spec.width + attention.query_width
        if size.branching > (choices := spec.vocab_size if vocabulary is None else len(vocabulary)):
            raise ConfigError(f"--speculative-eagle-topk {size.branching} is more than the draft's {choices} tokens")

    @abstractmethod
    def features(self, taps: Tensor) -> Tensor:
        """The target's taps, in the form that `enter` takes."""

    @abstractmethod
    def enter(self, tokens: Tensor, features: Tensor, rows: BatchMetadata) -> tuple[Tensor, Tensor]:
        """Write the rows' KV. Returns their residual stream and their queries."""

    @abstractmethod
    def leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """From the layer's output: the logits, and the features for the next step."""

    def extend(self, rows: BatchMetadata, taps: Tensor, accepted: Accepted) -> Tensor:
        parts = self.enter(accepted.next_tokens, self.features(taps), rows)
        return torch.cat([part.index_select(0, accepted.last_rows) for part in parts], dim=1)

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, draft_length: int
    ) -> Proposal:
        hidden, queries = (part.contiguous() for part in state.tensor_split([self.attention.spec.width], dim=1))
        rows = build_metadata(slots, page_tables, len(slots), offset=-1)
        logits, features = self._finish(hidden, queries, rows)
        if self.size.branching > 1 and draft_length > 1:
            return self._grow_tree(logits, features, rows, draft_length)
        drafts = [self.sampler.guess(logits, rows, 2, self.vocabulary)]
        for step in range(draft_length - 1):
            rows = build_metadata(slots, page_tables, len(slots), offset=step)
            logits, features = self._finish(*self.enter(drafts[-1], features, rows), rows)
            drafts.append(self.sampler.guess(logits, rows, 2, self.vocabulary))
        return Proposal(torch.stack(drafts, dim=1))

    def _finish(self, hidden: Tensor, queries: Tensor, rows: BatchMetadata) -> tuple[Tensor, Tensor]:
        self.attention.add_to(hidden, queries, rows)
        self.mlp(hidden, hidden, rows.token_slots)
        return self.leave(hidden)

    def _grow_tree(self, logits: Tensor, features: Tensor, rows: BatchMetadata, draft_length: int) -> Proposal:
        """Each step gives k children to the k best children of the step before. The best nodes of all are verified.

        A node's score is the log-probability of its path. Tensors are [segments, nodes].
        """
        slots, k, steps = rows.slots, self.size.branching, min(self.size.steps, draft_length)
        count = len(slots)
        frontier_scores = logits.new_zeros(count, 1)
        frontier = slots.new_full((count, 1), -1, dtype=torch.int64)  # as indices among all nodes; the root is -1
        all_scores: list[Tensor] = []
        all_tokens, all_parents, cell_parents = [], [], []
        for step in range(steps):
            scores, tokens = self.sampler.guess_several(logits, rows, 2, self.vocabulary, k)
            scores, tokens = (scores + frontier_scores.view(-1, 1)).view(count, -1), tokens.view(count, -1)
            earlier = sum(each.shape[1] for each in all_scores)
            all_scores.append(scores)
            all_tokens.append(tokens)
            all_parents.append(frontier[:, :, None].expand(-1, -1, k).flatten(1))
            if step == steps - 1:
                break
            frontier_scores, best = scores.topk(k)
            frontier, above = earlier + best, best // k
            cell_parents.append(above + ((step - 1) * k if step else -1))
            rows = tree_metadata(
                torch.cat(cell_parents, dim=1).int(),
                build_metadata(slots, rows.page_tables, count * k, offset=step * k),
            )
            inherited = features.unflatten(0, (count, -1)).take_along_dim(above[:, :, None], dim=1).flatten(0, 1)
            logits, features = self._finish(*self.enter(tokens.gather(1, best).flatten(), inherited, rows), rows)

        # No child outscores its parent, and the sort is stable, so each node follows its parent.
        scores = torch.cat(all_scores, dim=1).nan_to_num(-torch.inf)
        order = scores.argsort(dim=1, descending=True, stable=True)[:, :draft_length]
        places = torch.arange(1, 1 + draft_length, device=slots.device).expand(count, -1)
        row_of = order.new_zeros(count, 1 + scores.shape[1]).scatter_(1, 1 + order, places)
        parents = row_of.gather(1, 1 + torch.cat(all_parents, dim=1).gather(1, order)).minimum(places - 1)
        parents = torch.nn.functional.pad(parents.int(), (1, 0), value=-1)
        return Proposal(torch.cat(all_tokens, dim=1).gather(1, order), parents)
