"""An engine's running totals, for its metrics."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct, field

from engine.protocol import ShardReport, StepResult

BOUNDS = tuple(float(f"{digits}e{power}") for power in range(-4, 3) for digits in (1, 1.5, 2, 3, 5, 7))
"""In seconds, for every histogram: from a small model's token to a long reply."""


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    """Not cumulative. The last is of what exceeds every bound."""
    seconds: float = 0.0

    def add(self, seconds: float, parts: int = 1) -> None:
        """Count `parts` equal events that took `seconds` together."""
        self.counts[bisect_left(BOUNDS, seconds / parts)] += parts
        self.seconds += seconds


class Meter(Struct):
    rounds: dict[int, int]
    """By depth."""
    verified: list[int]
    """By the draft's place in its round, like `accepted`."""
    accepted: list[int]
    round_requests: int = 0
    round_tokens: int = 0
    idle_seconds: float = 0.0
    queue: Histogram = field(default_factory=Histogram)
    round: Histogram = field(default_factory=Histogram)

    @classmethod
    def of(cls, report: ShardReport) -> "Meter":
        return cls(dict.fromkeys(report.draft_lengths, 0), [0] * report.draft_length, [0] * report.draft_length)

    def add_drafts(self, speculating: int, hits: Sequence[int]) -> None:
        for index, count in enumerate(hits):
            self.verified[index] += speculating
            self.accepted[index] += count

    def add_round(self, draft_length: int, results: Sequence[StepResult], seconds: float) -> None:
        self.rounds[draft_length] += 1
        self.round.add(seconds)
        for result in results:
            self.round_requests += len(result.tokens)
            self.round_tokens += sum(map(len, result.tokens))
