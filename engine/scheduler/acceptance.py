"""What the recent steps say about the next: how many drafts a budget of rows will get accepted."""

import logging
import math

import numpy as np

from engine.protocol import ACCEPTED_FLAG, NUM_LEVELS, ShardReport, StepResult

logger = logging.getLogger(__name__)

_MEMORY_REQUESTS = 128
"""New observations displace old ones over about this many requests' proposals, or one step of a large batch."""
_MEMORY_STEPS = 192
"""Observations also decay with this time constant, so that drafts that are no longer proposed return to the prior."""
_PRIOR_RATIO = 0.9
"""Without observations, a draft position is taken to be accepted this often, relative to the position before it."""
_PRIOR_WEIGHT = 2.0
"""How much that assumption weighs against observations. One request's proposal weighs 1."""
_CHANCE_AT_LEVEL = np.maximum(np.arange(NUM_LEVELS) - 0.5, 0) / (NUM_LEVELS - 1)

# When to warn that the draft is useless. A "verification" is one request's draft in one round.
_POOR_ACCEPTANCE = 0.03  # accepted draft tokens per verification
_VERIFICATIONS_TO_JUDGE = 200
_VERIFICATIONS_TO_JUDGE_UNUSED = 16  # enough if all failed, and the tuner has all but stopped trying the draft
_ROUNDS_TO_GIVE_UP = 512  # summed over the requests


class Forecast:
    """For one request on average: its drafts, and how many of them are accepted, by position and level."""

    def __init__(self, drafts: np.ndarray, accepted: np.ndarray) -> None:
        """Both are [positions, levels]."""
        start = np.zeros((len(drafts), 1))
        # Row i is for a draft of i + 1 tokens, dealt from the highest level down.
        self._dealt = np.hstack([start, drafts[:, ::-1].cumsum(0).cumsum(1)])
        self._accepted = np.hstack([start, accepted[:, ::-1].cumsum(0).cumsum(1)])
        self._accepted_by_length = np.concatenate([[0], self._accepted[:, -1]])

    def accepted(self, draft_length: int, num_speculating: float, budgets: np.ndarray) -> np.ndarray:
        """The drafts that a batch can expect to have accepted, for each of these budgets."""
        per_request = np.minimum(budgets / num_speculating, draft_length)
        dealt = np.interp(per_request, self._dealt[draft_length - 1], self._accepted[draft_length - 1])
        even = np.interp(per_request, np.arange(len(self._accepted_by_length)), self._accepted_by_length)
        # Rows can go to the likeliest drafts only among those of one step, so a lone request gains nothing by it.
        return num_speculating * dealt - min(num_speculating, 1) * (dealt - even)


class Acceptance:
    """Decaying counts for chains, or for trees.

    They decay towards an optimistic prior. So drafts that have not been proposed for a while are tried again, and
    sooner if they are cheap. No other exploration is needed.
    """

    def __init__(self, max_length: int) -> None:
        self._drafts = np.zeros((max_length, NUM_LEVELS))
        self._accepted = np.zeros((max_length, NUM_LEVELS))
        self._updated_at = 0

    def observe(self, step: int, draft_length: int, result: StepResult) -> bool:
        """Returns whether the step outweighs all that was known of its last position."""
        ratings = np.frombuffer(result.ratings, np.uint8).reshape(-1, draft_length)
        levels = ratings & (NUM_LEVELS - 1)
        positions = np.arange(draft_length)
        num_speculating = np.count_nonzero(levels[:, 0])
        if not num_speculating:
            return False
        # A verified draft counts by its outcome, which makes up for any fault in the calibration.
        is_verified = positions < np.array(result.num_drafts)[:, None]
        outcomes = np.where(is_verified, ratings >= ACCEPTED_FLAG, _CHANCE_AT_LEVEL[levels])
        cells = (positions * NUM_LEVELS + levels).ravel()

        self._decay_to(step)
        kept = _MEMORY_REQUESTS / (_MEMORY_REQUESTS + num_speculating)
        is_news = num_speculating > self._drafts[draft_length - 1].sum()
        for counts, values in ((self._drafts, None), (self._accepted, outcomes.ravel())):
            new = np.bincount(cells, values, draft_length * NUM_LEVELS).reshape(draft_length, NUM_LEVELS)
            counts[:draft_length] *= kept
            counts[:draft_length, 1:] += new[:, 1:]
        return bool(is_news)

    def forecast(self, step: int) -> Forecast:
        self._decay_to(step)
        drafts = self._drafts.copy()
        accepted = self._accepted.copy()
        weights = drafts.sum(1) + _PRIOR_WEIGHT
        chance = 1.0  # that the position before is accepted
        for position, (count, weight) in enumerate(zip(accepted.sum(1).tolist(), weights.tolist(), strict=True)):
            prior = _PRIOR_RATIO * chance
            level = 1 + int(prior * (NUM_LEVELS - 1))
            drafts[position, level] += _PRIOR_WEIGHT
            accepted[position, level] += _PRIOR_WEIGHT * prior
            chance = (count + _PRIOR_WEIGHT * prior) / weight
        return Forecast(drafts / weights[:, None], accepted / weights[:, None])

    def _decay_to(self, step: int) -> None:
        decay = math.exp((self._updated_at - step) / _MEMORY_STEPS)
        self._updated_at = step
        self._drafts *= decay
        self._accepted *= decay


class DraftJudge:
    """Warns, once, if a trained draft is almost never accepted."""

    def __init__(self, report: ShardReport, is_learning: bool = False) -> None:
        self._aux_layers = report.aux_layers
        self._judged = is_learning or not report.aux_layers
        self._rounds = 0
        self._verifications = 0
        self._accepted = 0

    def observe(self, num_requests: int, verifications: int, accepted: int) -> None:
        if self._judged:
            return
        self._rounds += num_requests
        self._verifications += verifications
        self._accepted += accepted
        # The tuner rarely tries a draft that always fails, so the usual sample would take many thousands of rounds.
        given_up = (
            self._rounds >= _ROUNDS_TO_GIVE_UP
            and self._verifications >= _VERIFICATIONS_TO_JUDGE_UNUSED
            and self._accepted == 0
        )
        self._judged = given_up or self._verifications >= _VERIFICATIONS_TO_JUDGE
        if self._judged and self._accepted < _POOR_ACCEPTANCE * self._verifications:
            logger.warning(
                "the draft is accepted almost never (%d tokens in %d rounds). Output is unaffected, but speed gains "
                "nothing. Likely causes: it was trained for another model or revision; its layer ids follow another "
                "convention (it reads layers %s; see --speculative-taps); "
                "or the text is unlike what it was trained on",
                self._accepted,
                self._verifications,
                list(self._aux_layers),
            )
