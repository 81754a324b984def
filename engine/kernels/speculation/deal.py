"""A length for each request: rate every draft, deal the step's rows to the best, and lay those rows out.

A draft's level is its chance of being accepted, along with all that precede it, in `NUM_LEVELS` steps. Levels never
rise along a request's drafts, so the best drafts of a batch are a prefix of each request's.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.protocol import NUM_LEVELS

# The deal table is [segments, NUM_PLANES, width] int32. One tensor, so that one broadcast and one download move it.
NUM_PLANES = 5
HEADER, TOKENS, PARENTS, LEVELS, CELLS = range(NUM_PLANES)
"""The planes. All but the header have an entry for each draft. A parent is a node's index, and the root is node 0."""
HEADER_SIZE = 3
NUM_DEALT, DEALT_BEFORE, FROM_SUFFIX = range(HEADER_SIZE)
"""The header: how many of its drafts a segment verifies, how many the earlier segments do, and where they came from."""

CALIBRATION_SHAPE = (2, 2, 4, 16)
"""A draft's cell: from a suffix match or not, sampled or greedy, its parent (up to node 3), and its raw confidence."""
_NUM_PARENT_CLASSES, _NUM_BINS = CALIBRATION_SHAPE[2:]
_DEFAULT_CONFIDENCE = 0.7


def rate_drafts_torch(
    table: Tensor,
    slots: Tensor,
    tokens: Tensor,
    parents: Tensor | None,
    confidences: Tensor | None,
    from_suffix: Tensor | None,
    speculating: Tensor,
    temperatures: Tensor,
    chances: Tensor,
) -> None:
    """Write a `Proposal`'s four tensors into the table, with each draft's cell and level.

    `speculating` and `temperatures` are by slot, and `chances` is by cell. Level 0 is for taking no drafts.
    """
    num_segments, length = tokens.shape
    parents = torch.arange(length, device=slots.device).expand(num_segments, -1) if parents is None else parents[:, 1:]
    if confidences is None:
        confidences = torch.full(tokens.shape, _DEFAULT_CONFIDENCE, device=slots.device)
    if from_suffix is None:
        from_suffix = torch.zeros_like(slots)
    bins = (confidences.nan_to_num(0) * _NUM_BINS).clamp(0, _NUM_BINS - 1).int()
    kinds = 2 * from_suffix + (temperatures[slots] > 0)
    cells = (kinds[:, None] * _NUM_PARENT_CLASSES + parents.clamp(max=_NUM_PARENT_CLASSES - 1)) * _NUM_BINS + bins

    # Each pass doubles how much of its path a node's product covers.
    survivals = pad(chances[cells], (1, 0), value=1)
    ancestors = pad(parents, (1, 0)).long()
    for _ in range(length.bit_length()):
        survivals = survivals * survivals.gather(1, ancestors)
        ancestors = ancestors.gather(1, ancestors)
    levels = (1 + (survivals[:, 1:] * (NUM_LEVELS - 1)).int()).clamp(max=NUM_LEVELS - 1).cummin(1).values

    rows = table[:num_segments]
    rows[:, HEADER, FROM_SUFFIX] = from_suffix
    rows[:, TOKENS, :length] = tokens
    rows[:, PARENTS, :length] = parents
    rows[:, LEVELS, :length] = levels * speculating[slots, None]
    rows[:, CELLS, :length] = cells


@triton.jit(do_not_specialize=["length", "temperature_stride"], do_not_specialize_on_alignment=["slots"])
def _rate_drafts(
    table: Value, slots: Value, tokens: Value, parents: Value, confidences: Value, from_suffix: Value,
    speculating: Value, temperatures: Value, chances: Value, length: Value, temperature_stride: Value,
    WIDTH: tl.constexpr, NUM_PLANES: tl.constexpr, TOKENS: tl.constexpr, PARENTS: tl.constexpr, LEVELS: tl.constexpr,
    CELLS: tl.constexpr, FROM_SUFFIX: tl.constexpr, NUM_LEVELS: tl.constexpr, NUM_PARENT_CLASSES: tl.constexpr,
    NUM_BINS: tl.constexpr, DEFAULT_CONFIDENCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each segment, whose nodes are at most 64."""
    follow(PDL)
    segment = tl.program_id(0)
    slot = tl.load(slots + segment)
    node = tl.arange(0, 64)
    draft = node - 1
    is_draft = (node > 0) & (node <= length)
    parent = tl.maximum(draft, 0)
    if parents is not None:
        parent = tl.load(parents + segment * (1 + length) + node, mask=is_draft, other=0)
    confidence = tl.full([64], DEFAULT_CONFIDENCE, tl.float32)
    if confidences is not None:
        confidence = tl.load(confidences + segment * length + draft, mask=is_draft, other=0.0)
    source = slot * 0
    if from_suffix is not None:
        source = tl.load(from_suffix + segment)
    bin_index = tl.where(confidence > 0, tl.minimum(confidence * NUM_BINS, NUM_BINS - 1), 0).to(tl.int32)
    kind = 2 * source + (tl.load(temperatures + slot * temperature_stride) > 0).to(tl.int32)
    cell = (kind * NUM_PARENT_CLASSES + tl.minimum(parent, NUM_PARENT_CLASSES - 1)) * NUM_BINS + bin_index

    survival = tl.load(chances + cell, mask=is_draft, other=1.0)
    ancestor = parent
    for _ in tl.static_range(6):
        survival *= tl.gather(survival, ancestor, 0)
        ancestor = tl.gather(ancestor, ancestor, 0)
    level = tl.minimum(1 + (survival * (NUM_LEVELS - 1)).to(tl.int32), NUM_LEVELS - 1)
    for power in tl.static_range(6):  # a running minimum
        level = tl.minimum(level, tl.gather(level, tl.maximum(node - (1 << power), 0), 0))

    table += segment * NUM_PLANES * WIDTH
    tl.store(table + FROM_SUFFIX, source)
    tl.store(table + TOKENS * WIDTH + draft, tl.load(tokens + segment * length + draft, mask=is_draft), mask=is_draft)
    tl.store(table + PARENTS * WIDTH + draft, parent, mask=is_draft)
    tl.store(table + LEVELS * WIDTH + draft, level * tl.load(speculating + slot), mask=is_draft)
    tl.store(table + CELLS * WIDTH + draft, cell, mask=is_draft)


def rate_drafts_triton(
    table: Tensor,
    slots: Tensor,
    tokens: Tensor,
    parents: Tensor | None,
    confidences: Tensor | None,
    from_suffix: Tensor | None,
    speculating: Tensor,
    temperatures: Tensor,
    chances: Tensor,
) -> None:
    proposal = (None if each is None else each.contiguous() for each in (tokens, parents, confidences, from_suffix))
    launch(
        _rate_drafts, (len(slots),), table, slots, *proposal, speculating, temperatures, chances,
        tokens.shape[1], temperatures.stride(0),
        WIDTH=table.shape[2], NUM_PLANES=NUM_PLANES, TOKENS=TOKENS, PARENTS=PARENTS, LEVELS=LEVELS, CELLS=CELLS,
        FROM_SUFFIX=FROM_SUFFIX, NUM_LEVELS=NUM_LEVELS, NUM_PARENT_CLASSES=_NUM_PARENT_CLASSES, NUM_BINS=_NUM_BINS,
        DEFAULT_CONFIDENCE=_DEFAULT_CONFIDENCE, num_warps=1,
    )  # fmt: skip


def deal_rows_torch(table: Tensor, length: int, budget: Tensor) -> None:
    """Write the headers' counts: the `budget[0]` drafts of the highest levels are verified.

    Ties go to the earlier segment, so pad segments, which come last and have level 0, get what no request can take.
    """
    levels = table[:, LEVELS, :length]
    ranks = levels.flatten().argsort(descending=True, stable=True).argsort()
    counts = (ranks < budget).view_as(levels).sum(1)
    table[:, HEADER, NUM_DEALT] = counts
    table[:, HEADER, DEALT_BEFORE] = counts.cumsum(0) - counts


@triton.jit(do_not_specialize=["num_segments", "length"], do_not_specialize_on_alignment=["budget"])
def _deal_rows(
    table: Value, budget: Value, num_segments: Value, length: Value,
    WIDTH: tl.constexpr, NUM_PLANES: tl.constexpr, LEVELS: tl.constexpr, NUM_DEALT: tl.constexpr,
    DEALT_BEFORE: tl.constexpr, NUM_LEVELS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program. A histogram gives the lowest level that is dealt to, and a second pass shares out that level."""
    follow(PDL)
    draft = tl.arange(0, BLOCK_D)[None, :]
    counts = tl.zeros([NUM_LEVELS], tl.int32)
    for first in range(0, num_segments, BLOCK_S):
        segment = first + tl.arange(0, BLOCK_S)
        is_draft = (segment < num_segments)[:, None] & (draft < length)
        levels = tl.load(table + (segment[:, None] * NUM_PLANES + LEVELS) * WIDTH + draft, mask=is_draft, other=0)
        counts += tl.histogram(tl.reshape(levels, [BLOCK_S * BLOCK_D]), NUM_LEVELS)
    level = tl.arange(0, NUM_LEVELS)
    num_above = tl.sum(counts) - tl.cumsum(counts, 0)
    num_rows = tl.load(budget)
    threshold = tl.min(tl.where(num_above <= num_rows, level, NUM_LEVELS))
    ties_left = num_rows - tl.sum(tl.where(level == threshold, num_above, 0))

    num_dealt = num_rows * 0
    for first in range(0, num_segments, BLOCK_S):
        segment = first + tl.arange(0, BLOCK_S)
        is_segment = segment < num_segments
        header = table + segment * NUM_PLANES * WIDTH
        levels = tl.load(
            header[:, None] + LEVELS * WIDTH + draft, mask=is_segment[:, None] & (draft < length), other=-1
        )
        ties = tl.sum((levels == threshold).to(tl.int32), 1)
        own_ties = tl.minimum(tl.maximum(ties_left - (tl.cumsum(ties, 0) - ties), 0), ties)
        own = tl.sum((levels > threshold).to(tl.int32), 1) + own_ties
        tl.store(header + NUM_DEALT, own, mask=is_segment)
        tl.store(header + DEALT_BEFORE, num_dealt + tl.cumsum(own, 0) - own, mask=is_segment)
        ties_left -= tl.sum(ties)
        num_dealt += tl.sum(own)


def deal_rows_triton(table: Tensor, length: int, budget: Tensor) -> None:
    width = table.shape[2]
    launch(
        _deal_rows, (1,), table, budget, len(table), length,
        WIDTH=width, NUM_PLANES=NUM_PLANES, LEVELS=LEVELS, NUM_DEALT=NUM_DEALT, DEALT_BEFORE=DEALT_BEFORE,
        NUM_LEVELS=NUM_LEVELS, BLOCK_S=64, BLOCK_D=next_power_of_2(width),
    )  # fmt: skip


class Layout(NamedTuple):
    """A ragged step's rows. All int32. A node is a row that has logits."""

    cu_seqlens_q: Tensor  # [segments + 1]
    cu_nodes: Tensor  # [segments + 1]: each segment's first node. A prefill chunk has one, and padding has none
    tokens: Tensor  # [rows]
    parents: Tensor  # [rows]: as an index among the segment's nodes. -1 for every row but a draft
    node_rows: Tensor  # [nodes]
    node_segments: Tensor  # [nodes]: spare nodes belong to the last segment, and repeat the last row


def lay_out_torch(
    table: Tensor,
    counts: Tensor,
    slots: Tensor,
    planned_cu_seqlens_q: Tensor,
    prompt_tokens: Tensor | None,
    last_tokens: Tensor,
    num_rows: int,
    num_nodes: int,
) -> Layout:
    """`counts` holds how many segments verify, which come first, and how many are not padding.

    The host knows how many rows those that verify have together, so it gives the offsets of all later segments.
    `prompt_tokens` is [rows], if any segment prefills.
    """
    num_verifying, num_real = counts.tolist()
    device = slots.device
    segment = torch.arange(len(slots) + 1, dtype=torch.int32, device=device)
    dealt = table[:num_verifying]
    cu_seqlens_q = planned_cu_seqlens_q.clone()
    cu_seqlens_q[:num_verifying] = segment[:num_verifying] + dealt[:, HEADER, DEALT_BEFORE]
    num_verify_rows = int(cu_seqlens_q[num_verifying])
    cu_nodes = cu_seqlens_q.where(
        segment < num_verifying, num_verify_rows + segment.clamp(max=num_real) - num_verifying
    )

    is_row = torch.arange(1 + table.shape[2], device=device) <= dealt[:, HEADER, NUM_DEALT, None]
    tokens = slots.new_zeros(num_rows) if prompt_tokens is None else prompt_tokens.clone()
    tokens[:num_verify_rows] = torch.cat([last_tokens[slots[:num_verifying], None], dealt[:, TOKENS]], dim=1)[is_row]
    parents = slots.new_full((num_rows,), -1)
    parents[:num_verify_rows] = pad(dealt[:, PARENTS], (1, 0), value=-1)[is_row]

    node = torch.arange(num_nodes, dtype=torch.int32, device=device)
    node_segments = torch.searchsorted(cu_nodes[1:], node, right=True).clamp(max=len(slots) - 1).int()
    node_rows = node.where(node < num_verify_rows, cu_seqlens_q[1 + node_segments] - 1)
    return Layout(cu_seqlens_q, cu_nodes, tokens, parents, node_rows, node_segments)


@triton.jit(
    do_not_specialize=["num_nodes"],
    do_not_specialize_on_alignment=["counts", "slots", "planned_cu_seqlens_q", "prompt_tokens"],
)
def _lay_out(
    table: Value, counts: Value, slots: Value, planned_cu_seqlens_q: Value, prompt_tokens: Value, last_tokens: Value,
    cu_seqlens_q: Value, cu_nodes: Value, tokens: Value, parents: Value, node_rows: Value, node_segments: Value,
    num_nodes: Value, WIDTH: tl.constexpr, NUM_PLANES: tl.constexpr, TOKENS: tl.constexpr, PARENTS: tl.constexpr,
    NUM_DEALT: tl.constexpr, DEALT_BEFORE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each segment. `BLOCK` holds any segment's nodes."""
    follow(PDL)
    segment = tl.program_id(0)
    index = tl.arange(0, BLOCK)
    num_verifying = tl.load(counts)
    if segment < num_verifying:
        table += segment * NUM_PLANES * WIDTH
        start = segment + tl.load(table + DEALT_BEFORE)
        end = start + 1 + tl.load(table + NUM_DEALT)
        end_node = end
        is_row = start + index < end
        is_draft = is_row & (index > 0)
        root = tl.load(last_tokens + tl.load(slots + segment))
        drafts = tl.load(table + TOKENS * WIDTH + index - 1, mask=is_draft, other=0)
        tl.store(tokens + start + index, tl.where(index == 0, root, drafts), mask=is_row)
        draft_parents = tl.load(table + PARENTS * WIDTH + index - 1, mask=is_draft, other=-1)
        tl.store(parents + start + index, draft_parents, mask=is_row)
        tl.store(node_rows + start + index, start + index, mask=is_row)
        tl.store(node_segments + start + index, segment + 0 * index, mask=is_row)
    else:
        start = tl.load(planned_cu_seqlens_q + segment)
        end = tl.load(planned_cu_seqlens_q + segment + 1)
        num_real = tl.load(counts + 1)
        end_node = tl.load(planned_cu_seqlens_q + num_verifying) + tl.minimum(segment + 1, num_real) - num_verifying
        for first in range(start, end, BLOCK):
            row = first + index
            token = 0 * index
            if prompt_tokens is not None:
                token = tl.load(prompt_tokens + row, mask=row < end, other=0)
            tl.store(tokens + row, token, mask=row < end)
            tl.store(parents + row, 0 * index - 1, mask=row < end)
        tl.store(node_rows + end_node - 1, end - 1, mask=segment < num_real)
        tl.store(node_segments + end_node - 1, segment, mask=segment < num_real)
    tl.store(cu_seqlens_q + segment + 1, end)
    tl.store(cu_nodes + segment + 1, end_node)
    tl.store(cu_seqlens_q, 0, mask=segment == 0)
    tl.store(cu_nodes, 0, mask=segment == 0)
    if segment == tl.num_programs(0) - 1:
        for first_spare in range(end_node, num_nodes, BLOCK):
            spare = first_spare + index
            tl.store(node_rows + spare, end - 1 + 0 * index, mask=spare < num_nodes)
            tl.store(node_segments + spare, segment + 0 * index, mask=spare < num_nodes)


def lay_out_triton(
    table: Tensor,
    counts: Tensor,
    slots: Tensor,
    planned_cu_seqlens_q: Tensor,
    prompt_tokens: Tensor | None,
    last_tokens: Tensor,
    num_rows: int,
    num_nodes: int,
) -> Layout:
    sizes = (len(slots) + 1, len(slots) + 1, num_rows, num_rows, num_nodes, num_nodes)
    out = Layout(*(slots.new_empty(size) for size in sizes))
    launch(
        _lay_out, (len(slots),), table, counts, slots, planned_cu_seqlens_q, prompt_tokens, last_tokens,
        *out, num_nodes, WIDTH=table.shape[2], NUM_PLANES=NUM_PLANES, TOKENS=TOKENS, PARENTS=PARENTS,
        NUM_DEALT=NUM_DEALT, DEALT_BEFORE=DEALT_BEFORE, BLOCK=256,
    )  # fmt: skip
    return out


rate_drafts = twins(rate_drafts_torch, rate_drafts_triton)
deal_rows = twins(deal_rows_torch, deal_rows_triton)
lay_out = twins(lay_out_torch, lay_out_triton)
