"""Under DP attention the feed-forward blocks run on all groups' rows together. This chooses how those are laid out."""

from collections.abc import Sequence

from engine.protocol import Padding, PaddingMode


def choose_padding(row_counts: Sequence[int], prefilling: bool, graph_rows: int = 0) -> Padding | None:
    """`None` if no group has a row. `graph_rows` is the size of the step's CUDA graph, or 0 if it has none.

    max_len pads each group to the largest, and uses an all-gather and a reduce-scatter. sum_len packs the groups end
    to end, and uses two all-reduces, which move twice the bytes per row. So max_len wins until it doubles the rows.
    """
    if not any(row_counts):
        return None
    if graph_rows:
        return Padding("max_len", (graph_rows,) * len(row_counts))
    more_than_doubles = len(row_counts) * max(row_counts) > 2 * sum(row_counts)
    # A prefill is compute-bound, so padding an idle group to its size would cost as much as the prefill itself.
    pads_idle_group = prefilling and not all(row_counts)
    mode: PaddingMode = "sum_len" if more_than_doubles or pads_idle_group else "max_len"
    return Padding(mode, tuple(row_counts))


def padded_rows(padding: Padding) -> int:
    """The rows of all groups together, with their padding."""
    if padding.mode == "sum_len":
        return sum(padding.counts)
    return len(padding.counts) * max(padding.counts)
