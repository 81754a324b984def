"""The size of a draft tree, and the choice of the nodes to verify."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.config import DEFAULT_DRAFT_LENGTH, MAX_VERIFY_ROWS, EngineConfig
from engine.drafts.base import Proposal, ProposalSpec
from engine.errors import ConfigError


@dataclass(frozen=True)
class TreeSize:
    """A chain is a tree whose `topk` is 1."""

    num_steps: int
    topk: int
    num_nodes: int
    """That are verified, without the root."""

    @classmethod
    def of(cls, config: EngineConfig) -> "TreeSize":
        topk = config.speculative_eagle_topk
        if topk == 1:
            length = config.chain_length(DEFAULT_DRAFT_LENGTH)
            return cls(length, 1, length)
        num_steps = config.speculative_num_steps or DEFAULT_DRAFT_LENGTH
        num_rows = config.speculative_num_draft_tokens or min(num_steps * topk, MAX_VERIFY_ROWS)
        size = cls(num_steps, topk, num_rows - 1)
        asked = f"--speculative-num-steps {num_steps} with --speculative-eagle-topk {topk}"
        if size.num_expanded > MAX_VERIFY_ROWS:
            raise ConfigError(f"{asked} expands {size.num_expanded} nodes, and the limit is {MAX_VERIFY_ROWS}")
        num_candidates = topk + size.num_expanded * topk
        if size.num_nodes > num_candidates:
            raise ConfigError(
                f"{asked} fills at most {1 + num_candidates} rows, not --speculative-num-draft-tokens {num_rows}"
            )
        return size

    @classmethod
    def of_block(cls, config: EngineConfig, max_steps: int) -> "TreeSize":
        """For a draft that scores all of its positions, up to `max_steps`, in one pass."""
        topk = config.speculative_eagle_topk
        if topk == 1:
            length = config.chain_length(max_steps)
            return cls(length, 1, length)
        num_steps = config.speculative_num_steps or max_steps
        num_rows = config.speculative_num_draft_tokens or min(num_steps * topk, MAX_VERIFY_ROWS)
        if num_rows > (most := sum(topk**depth for depth in range(1 + num_steps))):
            raise ConfigError(
                f"--speculative-num-steps {num_steps} with --speculative-eagle-topk {topk} fills at most {most} rows, "
                f"not --speculative-num-draft-tokens {num_rows}"
            )
        return cls(num_steps, topk, num_rows - 1)

    @property
    def num_expanded(self) -> int:
        """The nodes that the draft runs, in order to give them children."""
        return (self.num_steps - 1) * self.topk


def select_nodes(scores: Tensor, tokens: Tensor, parents: Tensor, spec: ProposalSpec) -> Proposal:
    """The best-scoring candidates, as a tree. All three are [segments, candidates], with parents before children.

    A parent is an index among the candidates, or -1 for the root. No child outscores its parent and the sort is
    stable, so a chosen node's parent is chosen too, and comes before it.
    """
    num_nodes = spec.length
    num_segments, num_candidates = scores.shape
    chosen = scores.nan_to_num(-torch.inf).argsort(dim=1, descending=True, stable=True)[:, :num_nodes]
    rows = torch.arange(1, 1 + num_nodes, device=scores.device).expand(num_segments, -1)
    row_of_candidate = chosen.new_zeros(num_segments, 1 + num_candidates).scatter_(1, 1 + chosen, rows)
    parent_rows = row_of_candidate.gather(1, 1 + parents.gather(1, chosen))
    parent_rows = parent_rows.minimum(rows - 1)  # keeps the tree well formed even if the scores were NaN
    confidences = None
    if spec.with_confidences:
        of_paths = scores.gather(1, chosen)
        confidences = (of_paths - pad(of_paths, (1, 0)).gather(1, parent_rows)).exp().nan_to_num(0, 0)
    return Proposal(tokens.gather(1, chosen), pad(parent_rows.int(), (1, 0), value=-1), confidences)
