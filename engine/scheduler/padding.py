"""How the groups' rows are laid together for the MLPs, which span all groups."""

from collections.abc import Sequence

from engine.protocol import Padding


def choose_padding(counts: Sequence[int], prefilling: bool, captured_rows: int = 0) -> Padding | None:
    """`None` if no group has a row, so that nothing runs. `captured_rows` is the size of a round's graph, if any.

    max_len's all-gather and reduce-scatter move half of what sum_len's two all-reduces do, so it may pad up to twice.
    """
    if not any(counts):
        return None
    if captured_rows:
        return Padding("max_len", (captured_rows,) * len(counts))
    # A prefill is bound by arithmetic, and padding an idle group to its size would add as much again.
    packed = (prefilling and not all(counts)) or 2 * sum(counts) < len(counts) * max(counts)
    return Padding("sum_len" if packed else "max_len", tuple(counts))


def padded_rows(padding: Padding) -> int:
    return sum(padding.counts) if padding.mode == "sum_len" else len(padding.counts) * max(padding.counts)
