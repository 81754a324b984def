"""An engine's running totals, from which its metrics are made."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct, field

from engine.protocol import ShardReport, StepResult

BOUNDS = tuple(float(f"{digits}e{power}") for power in range(-4, 3) for digits in (1, 1.5, 2, 3, 5, 7))
"""The upper bounds of every histogram's buckets, in seconds: from a small model's token to a long reply."""


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    """Events in each bucket, not cumulative. The last bucket has those above every bound."""
    seconds: float = 0.0

    def add(self, seconds: float, parts: int = 1) -> None:
        """Count `parts` equal events that took `seconds` together."""
        self.counts[bisect_left(BOUNDS, seconds / parts)] += parts
        self.seconds += seconds


class Meter(Struct):
    rounds: dict[int, int]
    """Decode rounds, by draft length."""
    verified: list[int]
    """Draft tokens verified, by their position in the draft."""
    accepted: list[int]
    """Draft tokens accepted, by their position in the draft."""
    round_requests: int = 0
    """Batch sizes, summed over the decode rounds."""
    round_tokens: int = 0
    """Tokens that the decode rounds generated."""
    idle_seconds: float = 0.0
    """Time that the device had no step although requests were running."""
    queue: Histogram = field(default_factory=Histogram)
    """Time from a request's arrival to its first admission."""
    round: Histogram = field(default_factory=Histogram)
    """Time per decode round."""

    @classmethod
    def of(cls, report: ShardReport) -> "Meter":
        return cls(
            rounds=dict.fromkeys(report.draft_lengths, 0),
            verified=[0] * report.draft_length,
            accepted=[0] * report.draft_length,
        )

    def add_drafts(self, num_speculating: int, hits: Sequence[int]) -> None:
        for position, count in enumerate(hits):
            self.verified[position] += num_speculating
            self.accepted[position] += count

    def add_round(self, draft_length: int, results: Sequence[StepResult], seconds: float) -> None:
        self.rounds[draft_length] += 1
        self.round.add(seconds)
        for result in results:
            self.round_requests += len(result.tokens)
            self.round_tokens += sum(map(len, result.tokens))
