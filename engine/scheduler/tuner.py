"""Chooses each round's draft length, for the most tokens per second."""

import logging
import math
from bisect import bisect_left

from engine.protocol import ShardReport

logger = logging.getLogger(__name__)

_MEMORY_ROUNDS = 512
"""Observed acceptance decays exponentially, with this time constant."""
_PRIOR_RATIO = 0.9
"""Without observations, a draft position is taken to be accepted this often, relative to the position before it."""
_PRIOR_WEIGHT = 3.0
"""How much that assumption weighs against observations. A round of one request weighs 1."""
_OVERHEAD_SMOOTHING = 0.05

# When to warn that the draft is useless. A "verification" is one request's draft in one round.
_POOR_ACCEPTANCE = 0.03  # accepted draft tokens per verification
_VERIFICATIONS_TO_JUDGE = 200
_VERIFICATIONS_TO_JUDGE_UNUSED = 16  # enough if all failed, and the tuner has all but stopped trying the draft


class Tuner:
    """Weighs the round times that the shard measured at start-up against the acceptance seen lately.

    Observations decay towards an optimistic prior. So a draft length that has not been used for a while is tried
    again, and sooner if it is cheap. No other exploration is needed.
    """

    def __init__(self, report: ShardReport) -> None:
        self._report = report
        # Weighted, decaying counts for each draft position.
        self._accepted = [0.0] * report.draft_length
        self._verified = [0.0] * report.draft_length
        self._overhead_seconds = 0.0
        # Plain totals, kept until the draft has been judged.
        self._judged = False
        self._total_rounds = 0
        self._total_verifications = 0
        self._total_accepted = 0

    def choose(self, batch_size: int, num_speculating: float) -> int:
        """The draft length for a round of `batch_size` requests, of which `num_speculating` take drafts."""
        draft_lengths = self._report.draft_lengths
        if len(draft_lengths) == 1:
            return draft_lengths[0]
        if not num_speculating:
            return 0
        expected_accepted = self._expected_accepted()
        throughputs = []
        for draft_length, seconds in zip(draft_lengths, self._round_seconds(batch_size), strict=True):
            tokens = batch_size + num_speculating * expected_accepted[draft_length]
            throughputs.append(tokens / (seconds + self._overhead_seconds))
        return draft_lengths[throughputs.index(max(throughputs))]

    def observe(self, num_speculating: int, hits: list[int]) -> None:
        """Learn from a round. `hits` counts, for each draft position, the requests that accepted their draft there."""
        decay = 1 - 1 / _MEMORY_ROUNDS
        self._accepted = [count * decay for count in self._accepted]
        self._verified = [count * decay for count in self._verified]
        if not num_speculating:
            return
        # A large batch says more than a small one, but not in proportion: it has the same requests round after round.
        weight = math.log2(1 + num_speculating)
        for position, count in enumerate(hits):
            self._accepted[position] += weight * count / num_speculating
            self._verified[position] += weight
        if not self._judged:
            self._judge_draft(num_speculating if hits else 0, sum(hits))

    def observe_time(self, batch_size: int, draft_length: int, seconds: float) -> None:
        """Learn the time that start-up's measurements leave out: attention over real contexts, and the host's work."""
        draft_lengths = self._report.draft_lengths
        if len(draft_lengths) == 1:
            return
        measured = self._round_seconds(batch_size)[draft_lengths.index(draft_length)]
        overhead = max(seconds - measured, 0)
        overhead = min(overhead, measured + 2 * self._overhead_seconds)  # so that one stall cannot move the average far
        self._overhead_seconds += _OVERHEAD_SMOOTHING * (overhead - self._overhead_seconds)

    def _expected_accepted(self) -> list[float]:
        """The draft tokens that a request can expect to have accepted, indexed by draft length."""
        expected = [0.0]
        probability = 1.0  # that a draft is accepted up to and including this position
        for accepted, verified in zip(self._accepted, self._verified, strict=True):
            prior_accepted = _PRIOR_WEIGHT * _PRIOR_RATIO * probability
            probability = (accepted + prior_accepted) / (verified + _PRIOR_WEIGHT)
            expected.append(expected[-1] + probability)
        return expected

    def _round_seconds(self, batch_size: int) -> tuple[float, ...]:
        """The time at each draft length: of the graph that the round will use, or interpolated if there are none."""
        sizes = self._report.costed_sizes
        costs = self._report.costs
        upper = min(bisect_left(sizes, batch_size), len(sizes) - 1)
        if upper == 0 or self._report.decode_buckets:
            return costs[upper]
        lower = upper - 1
        fraction = (batch_size - sizes[lower]) / (sizes[upper] - sizes[lower])
        return tuple(low + fraction * max(high - low, 0) for low, high in zip(costs[lower], costs[upper], strict=True))

    def _judge_draft(self, verifications: int, accepted: int) -> None:
        """Warn, once, if a trained draft is almost never accepted."""
        self._total_rounds += 1
        self._total_verifications += verifications
        self._total_accepted += accepted
        # The tuner rarely tries a draft that always fails, so the usual sample would take many thousands of rounds.
        given_up = (
            self._total_rounds >= _MEMORY_ROUNDS
            and self._total_verifications >= _VERIFICATIONS_TO_JUDGE_UNUSED
            and self._total_accepted == 0
        )
        self._judged = given_up or self._total_verifications >= _VERIFICATIONS_TO_JUDGE
        is_poor = self._total_accepted < _POOR_ACCEPTANCE * self._total_verifications
        if self._judged and is_poor and self._report.aux_layers:
            logger.warning(
                "the draft is accepted almost never (%d tokens in %d rounds). Output is unaffected, but speed gains "
                "nothing. Likely causes: it was trained for another model or revision; its layer ids follow another "
                "convention (it reads layers %s; see --speculative-taps); "
                "or the text is unlike what it was trained on",
                self._total_accepted,
                self._total_verifications,
                list(self._report.aux_layers),
            )
