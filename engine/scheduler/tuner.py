"""Chooses each round's depth for the most tokens a second."""

import logging
import math
from bisect import bisect_left

from engine.protocol import ShardReport

logger = logging.getLogger(__name__)

_MEMORY_ROUNDS = 512
_HOPE = 0.9
_HOPE_WEIGHT = 3.0
_POOR_AFTER = 200  # verifies
_HOPELESS_AFTER = 16  # verifies, all in vain, of a draft that is seldom tried any more
_POOR_BELOW = 0.03  # accepted drafts a verify


class Tuner:
    """Weighs the shard's measured costs against the acceptance seen lately.

    Evidence fades, and a draft without evidence is hoped to do nearly as well as the one before it. So a depth that
    has not run for a while gets tried again, the sooner the less it costs, and that is all the probing there is.
    """

    def __init__(self, report: ShardReport) -> None:
        self._report = report
        self._hits, self._trials = [0.0] * report.draft_length, [0.0] * report.draft_length
        self._overhead = 0.0
        self._rounds = self._verifies = self._accepted = 0
        self._judged = False

    def choose(self, requests: int, speculating: float) -> int:
        """The depth for a round of `requests`, of which `speculating` take drafts."""
        draft_lengths = self._report.draft_lengths
        if len(draft_lengths) == 1:
            return draft_lengths[0]
        if not speculating:
            return 0
        chance, gains = 1.0, [0.0]
        for hits, trials in zip(self._hits, self._trials, strict=True):
            chance = (hits + _HOPE_WEIGHT * _HOPE * chance) / (trials + _HOPE_WEIGHT)
            gains.append(gains[-1] + chance)
        rates = [
            (requests + speculating * gains[draft_length]) / (cost + self._overhead)
            for draft_length, cost in zip(draft_lengths, self._costs(requests), strict=True)
        ]
        return draft_lengths[rates.index(max(rates))]

    def observe(self, speculating: int, hits: list[int]) -> None:
        """`hits` counts, for each draft of a round, the requests that accepted it."""
        # A large batch says more than a small one, but its requests are alike from round to round.
        weight, fade = math.log2(1 + speculating), 1 - 1 / _MEMORY_ROUNDS
        self._hits, self._trials = [each * fade for each in self._hits], [each * fade for each in self._trials]
        if not speculating:
            return
        for index, count in enumerate(hits):
            self._hits[index] += weight * count / speculating
            self._trials[index] += weight
        if not self._judged:
            self._judge(speculating if hits else 0, sum(hits))

    def observe_time(self, requests: int, draft_length: int, seconds: float) -> None:
        """Learn what the measured costs leave out at any depth: attention over real contexts, and the host."""
        if len(self._report.draft_lengths) > 1:
            cost = self._costs(requests)[self._report.draft_lengths.index(draft_length)]
            # One stall must not pass for the norm.
            self._overhead += 0.05 * (min(max(seconds - cost, 0), cost + 2 * self._overhead) - self._overhead)

    def _costs(self, requests: int) -> tuple[float, ...]:
        """Seconds at each depth: those of the graph that the round will use, or else on the line between two sizes."""
        sizes, costs = self._report.costed_sizes, self._report.costs
        above = min(bisect_left(sizes, requests), len(sizes) - 1)
        if not above or self._report.decode_buckets:
            return costs[above]
        share = (requests - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return tuple(low + share * max(high - low, 0) for low, high in zip(costs[above - 1], costs[above], strict=True))

    def _judge(self, verifies: int, accepted: int) -> None:
        """Report a poor draft, once. One that has been given up would take many thousands of rounds to prove it."""
        self._rounds += 1
        self._verifies += verifies
        self._accepted += accepted
        hopeless = self._rounds >= _MEMORY_ROUNDS and self._verifies >= _HOPELESS_AFTER and not self._accepted
        self._judged = hopeless or self._verifies >= _POOR_AFTER
        if self._judged and self._accepted < _POOR_BELOW * self._verifies and self._report.aux_layers:
            logger.warning(
                "the draft is accepted almost never (%d tokens in %d rounds). Output is unaffected, but speed gains "
                "nothing. Likely causes: it was trained for another model or revision; its layer ids follow another "
                "convention (it taps %s; see --speculative-taps); or the text is unlike what it was trained on",
                self._accepted,
                self._verifies,
                list(self._report.aux_layers),
            )
