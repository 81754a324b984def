"""The sizes that get CUDA graphs. A step is padded to the smallest that holds it."""

from engine.drafts.base import DraftSource
from engine.protocol import VerifyBucket, ragged_segments

_CHAIN_LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47)
_ONE_PASS_CHAIN_LENGTHS = (3, 5, 7)
_VERIFY_ROWS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
_SMALL_MODEL_ROWS = (1536, 2048, 2560, 3072, 3584, 4096)
"""Steps that prefill have these sizes too, as far as a model is too small to hide the time of launching its kernels."""
_MAX_TREE_ROWS = 256
"""A tree pays only while rows are nearly free."""
_MIN_ROWS_PER_TREE = 4


def adaptive_draft_lengths(draft: DraftSource | None) -> tuple[int, ...]:
    """What a step may propose: nothing, a chain of one of several lengths, or the whole tree."""
    if draft is None:
        return (0,)
    ladder = _ONE_PASS_CHAIN_LENGTHS if draft.drafts_in_one_pass else _CHAIN_LENGTHS
    chains = [length for length in ladder if length < draft.chain_length]
    return tuple(sorted({0, *chains, draft.chain_length, draft.draft_length}))


def decode_buckets(max_requests: int) -> tuple[int, ...]:
    sizes = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, *range(64, 256, 32), *range(256, max_requests, 64)]
    return (*(size for size in sizes if size < max_requests), max_requests)


def prefill_buckets(chunk_size: int, launch_bound_rows: int) -> tuple[int, ...]:
    """Larger steps need no graph: they keep the device busy for longer than Python takes to launch them."""
    sizes = [16, 32, *range(64, 640, 64), *range(640, 1025, 128)]
    return _up_to(chunk_size, sizes, launch_bound_rows)


def mixed_buckets(chunk_size: int, max_verify_rows: int, launch_bound_rows: int) -> tuple[int, ...]:
    """They go further than prefills, so that adding drafts does not cost a step its graph."""
    sizes = [32, *range(64, 512, 64), *range(512, 1024, 128), *range(1024, 2049, 256)]
    return _up_to(chunk_size + max_verify_rows, sizes, launch_bound_rows)


def _up_to(max_rows: int, sizes: list[int], launch_bound_rows: int) -> tuple[int, ...]:
    larger = [size for size in _SMALL_MODEL_ROWS if sizes[-1] < size <= launch_bound_rows]
    return tuple(size for size in sizes + larger if size <= max(max_rows, sizes[0]))


def verify_buckets(max_requests: int, draft_lengths: tuple[int, ...], tree_length: int) -> tuple[VerifyBucket, ...]:
    """The ragged rounds. Those that process logits are rarer, and have about half as many sizes."""
    chains = [length for length in draft_lengths if length not in (0, tree_length)]
    buckets = []
    for segments in sorted({ragged_segments(size, max_requests) for size in decode_buckets(max_requests)}):
        most = min(segments * (1 + chains[-1]), max(_VERIFY_ROWS[-1], 4 * segments))
        ladder = (
            *_VERIFY_ROWS,
            *(segments * rows // 2 for rows in (3, 4, 6) if segments * rows > 2 * _VERIFY_ROWS[-1]),
        )
        sizes = {rows for rows in ladder if segments <= rows < most} | {most}
        if segments == 1:  # its one segment is never padded, so every proposal must fit exactly
            sizes |= {1 + length for length in chains}
        for rows in sorted(sizes):
            buckets.append(VerifyBucket(segments, rows, False, segments == 1 or rows == most or rows.bit_count() == 1))
        if tree_length:
            most = min(segments * (1 + tree_length), _MAX_TREE_ROWS)
            sizes = {rows for rows in _VERIFY_ROWS if rows.bit_count() == 1 and rows < most} | {most}
            least = min(_MIN_ROWS_PER_TREE, 1 + tree_length) * segments
            buckets += [VerifyBucket(segments, rows, tree=True) for rows in sorted(sizes) if rows >= least]
    return tuple(buckets)
