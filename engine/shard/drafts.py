"""A step's drafts as the host sees them: for the grammars' masks, the tuner and the metrics."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from engine.kernels.speculation import deal
from engine.protocol import ACCEPTED_FLAG, StepPlan, StepResult
from engine.shard.calibration import Calibration
from engine.transfer import Download


class SegmentNodes(NamedTuple):
    """A segment's root and drafts. No mask depends on the root's token, which the grammar has consumed already."""

    first_logit_row: int
    tokens: list[int]
    parents: list[int] | None = None  # None for a chain


class HostDrafts(Protocol):
    def nodes(self, segments: Iterable[int]) -> list[SegmentNodes]:
        """Waits for the drafts, and so for the step before, but not for this step's target."""


class NoDrafts:
    def nodes(self, segments: Iterable[int]) -> list[SegmentNodes]:
        return [SegmentNodes(segment, [0]) for segment in segments]


class EvenDrafts:
    """Of a round in which every request verifies all that it proposed."""

    def __init__(self, tokens: Tensor, parents: Tensor | None, draft_length: int) -> None:
        self._download = Download(tokens) if parents is None else Download(tokens, parents)
        self._num_nodes = 1 + draft_length

    def nodes(self, segments: Iterable[int]) -> list[SegmentNodes]:
        tokens, *tree = (each.view(-1, self._num_nodes).tolist() for each in self._download.wait())
        return [
            SegmentNodes(segment * self._num_nodes, tokens[segment], tree[0][segment] if tree else None)
            for segment in segments
        ]


class DealtDrafts:
    """Of a ragged step: a copy of the dealer's table."""

    def __init__(self, table: Tensor, plan: StepPlan, is_tree: bool, calibration: Calibration | None) -> None:
        """At a pinned length there is no `calibration`, and the levels mean nothing."""
        self._download = Download(table[: plan.num_running])
        self._draft_length = plan.draft_length
        self._budget = plan.draft_budget or 0
        self._is_tree = is_tree
        self._calibration = calibration

    def nodes(self, segments: Iterable[int]) -> list[SegmentNodes]:
        table = self._download.wait()[0].numpy()
        counts = table[:, deal.HEADER, deal.NUM_DEALT].tolist()
        dealt_before = table[:, deal.HEADER, deal.DEALT_BEFORE].tolist()
        tokens = table[:, deal.TOKENS].tolist()
        nodes = []
        for segment in segments:
            if segment >= len(table):  # a prefill's last row
                nodes.append(SegmentNodes(segment + self._budget, [0]))
                continue
            count = counts[segment]
            parents = [-1, *table[segment, deal.PARENTS, :count].tolist()] if self._is_tree else None
            nodes.append(SegmentNodes(segment + dealt_before[segment], [0, *tokens[segment][:count]], parents))
        return nodes

    def add_to(self, result: StepResult, on_path: np.ndarray) -> None:
        """Also teaches the calibration. `on_path` is [segments, nodes], with a 1 for each accepted node."""
        table = self._download.wait()[0].numpy()
        header = table[:, deal.HEADER]
        drafts = table[:, :, : self._draft_length]
        levels = drafts[:, deal.LEVELS]
        on_path = on_path[: len(table)]
        accepted = on_path[:, 1 : 1 + self._draft_length]
        takes_drafts = levels[:, 0] > 0  # a request that takes none may still fill spare rows
        num_drafts = header[:, deal.NUM_DEALT] * takes_drafts
        result.num_drafts = num_drafts.tolist()
        _add_suffix_counts(result, header[:, deal.FROM_SUFFIX], num_drafts, on_path)
        if self._calibration is None:
            return
        result.ratings = (levels + ACCEPTED_FLAG * accepted).astype(np.uint8).tobytes()
        is_verified = np.arange(self._draft_length) < num_drafts[:, None]
        is_tried = is_verified & (np.take_along_axis(on_path, drafts[:, deal.PARENTS], 1) > 0)
        self._calibration.observe(drafts[:, deal.CELLS][is_tried], accepted[is_tried])


class SuffixFlags(NamedTuple):
    """Of an even round in which a suffix match may stand in for a request's drafts."""

    from_suffix: Download
    num_drafts: list[int]

    def add_to(self, result: StepResult, on_path: np.ndarray) -> None:
        _add_suffix_counts(result, self.from_suffix.wait()[0].numpy(), np.array(self.num_drafts), on_path)


def _add_suffix_counts(
    result: StepResult, from_suffix: np.ndarray, num_drafts: np.ndarray, on_path: np.ndarray
) -> None:
    if from_suffix.any():
        result.suffix_verified = int(from_suffix @ num_drafts)
        result.suffix_accepted = int(from_suffix @ on_path[:, 1:].sum(1))
