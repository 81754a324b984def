"""An engine's running totals, from which its metrics are made."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

from msgspec import Struct, field

from engine.protocol import ShardReport, StepResult

BOUNDS = tuple(float(f"{digits}e{power}") for power in range(-4, 3) for digits in (1, 1.5, 2, 3, 5, 7))
"""The upper bounds of every histogram's buckets, in seconds: from a small model's token to a long reply."""

# Where a draft comes from.
TRAINED = "trained"
SUFFIX = "suffix"


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    """Events in each bucket, not cumulative. The last bucket has those above every bound."""
    seconds: float = 0.0

    def add(self, seconds: float, parts: int = 1) -> None:
        """Count `parts` equal events that took `seconds` together."""
        self.counts[bisect_left(BOUNDS, seconds / parts)] += parts
        self.seconds += seconds


class Meter(Struct):
    """A step that decodes beside a prefill counts as a round here, except in `round`."""

    rounds: dict[int, int]
    """By the draft length proposed."""
    lengths: list[int]
    """Requests, summed over the rounds, by how many of their drafts were verified."""
    accepted: list[int]
    """Draft tokens accepted, by their position in the draft."""
    verified_by_source: dict[str, int]
    accepted_by_source: dict[str, int]
    round_requests: int = 0
    """Batch sizes, summed over the rounds."""
    round_tokens: int = 0
    """Tokens that those requests generated."""
    idle_seconds: float = 0.0
    """Time that the device had no step although requests were running."""
    queue: Histogram = field(default_factory=Histogram)
    """Time from a request's arrival to its first admission."""
    round: Histogram = field(default_factory=Histogram)
    """Time per round without a prefill."""

    @classmethod
    def of(cls, report: ShardReport) -> "Meter":
        # The method's own source comes first. A method that reads none of the target's layers looks its drafts up.
        sources = (TRAINED, SUFFIX) if report.aux_layers else (SUFFIX,) if report.draft_length else ()
        return cls(
            rounds=dict.fromkeys(report.draft_lengths, 0),
            lengths=[0] * (1 + report.draft_length),
            accepted=[0] * report.draft_length,
            verified_by_source=dict.fromkeys(sources, 0),
            accepted_by_source=dict.fromkeys(sources, 0),
        )

    @property
    def verified(self) -> list[int]:
        """Draft tokens verified, by their position in the draft."""
        return list(accumulate(reversed(self.lengths[1:])))[::-1]

    def add_requests(self, num_requests: int, lengths: Mapping[int, int], result: StepResult) -> None:
        """Count one group's part of a round. `lengths` counts its speculating requests by their verified drafts."""
        self.round_requests += num_requests
        self.round_tokens += sum(map(len, result.tokens[:num_requests]))
        self.lengths[0] += num_requests - sum(lengths.values())
        for length, count in lengths.items():
            self.lengths[length] += count
        if not result.hits:
            return
        for position, count in enumerate(result.hits):
            self.accepted[position] += count
        verified = sum([length * count for length, count in lengths.items()])
        own_source = next(iter(self.verified_by_source))
        for counts, total, from_suffix in (
            (self.verified_by_source, verified, result.suffix_verified),
            (self.accepted_by_source, sum(result.hits), result.suffix_accepted),
        ):
            counts[own_source] += total - from_suffix
            counts[SUFFIX] += from_suffix
