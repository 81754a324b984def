"""How a running engine comes to replace its draft's weights."""

from msgspec import Struct

LEARNED = "learned"
"""As a plan's `draft_swap`: the first rank's best draft. Any other value names one that all ranks have read."""


class LearningStats(Struct, frozen=True, kw_only=True):
    """Totals are since start-up."""

    sample_tokens: int = 0
    """Held now, to train on and to test with."""
    trained_tokens: int = 0
    held_out_acceptance: float | None = None
    """The share of a full-length greedy chain that the best draft gets right on held-out replies, at the last trial."""
    accepted: int = 0
    rejected: int = 0
    failed: int = 0
    """Times that training raised an error or diverged."""
    busy_seconds: float = 0.0
    """Spent on learning while requests were running."""
    idle_seconds: float = 0.0


class DraftStatus(Struct, frozen=True, kw_only=True):
    """From the first rank, whenever it changes."""

    version: int = 0
    """Of the draft that is being served. It grows with each one that is learned or loaded."""
    best_version: int = 0
    """Above `version` while a learned draft waits for its swap."""
    last_load: str | None = None
    """The name of the last swap that was to load a draft from a folder."""
    load_error: str | None = None
    """Why that one changed nothing."""
    learning: LearningStats | None = None
