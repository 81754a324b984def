"""The accept walk: from the root, follow the drafts that equal what the target drew. A chain is the simplest tree."""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import BatchMetadata


class Accepted(NamedTuple):
    """All int32. Rows are counted as they lie once each accepted path has been moved into line."""

    emitted: Tensor  # [segments, 1 + 2 * draws]: the path's length, the draws along it, and 1 for each row on it
    num_kept: Tensor  # [segments]: rows that join the request; 0 for padding
    last_rows: Tensor  # [segments]: the last of those rows
    last_tokens: Tensor  # [segments]: the token after it
    next_tokens: Tensor  # [rows]: the token after each row, right for the kept rows
    source_rows: Tensor  # [segments * draws]: the verified row that belongs at each drawn row


Array = TypeVar("Array", Tensor, np.ndarray)


def split_emitted(emitted: Array) -> tuple[Array, Array, Array]:
    """Views of `Accepted.emitted`: each path's length, the tokens along it, and a 1 for each row that is on it."""
    rows = emitted.shape[1] // 2
    return emitted[:, 0], emitted[:, 1 : 1 + rows], emitted[:, 1 + rows :]


def accept_torch(
    tokens: Tensor,
    drawn: Tensor,
    rows: BatchMetadata,
    speculating: Tensor,
    given: Tensor | None = None,
    probes: Tensor | None = None,
) -> Accepted:
    """`drawn` is [segments, draws], for each segment's last rows. `given` replaces a segment's draw unless it is -1.

    A slot whose entry in `speculating` is 0 accepts no draft. `probes` holds a logit of each drawn row; if one on the
    path is not finite, the path's rows are all marked 0 in `emitted`, even the root.
    """
    (segments, draws), seq_lens = drawn.shape, rows.cu_seqlens_q[1:]
    if given is not None:
        drawn = torch.where(given[:, None] < 0, drawn, given[:, None])
    node = torch.arange(draws, device=tokens.device)
    window = seq_lens[:, None] - draws + node
    # above[segment, i, j]: row j is row i or one of its ancestors
    parents, above = (node - 1).expand(segments, -1), (node[:, None] >= node).expand(segments, -1, -1)
    if rows.parents is not None and rows.ancestors is not None:
        parents, above = rows.parents.long(), (rows.ancestors.view(segments, draws, 1) >> node & 1).bool()
    wrong = (tokens[window] != drawn.gather(1, parents.clamp(min=0))) | (speculating[rows.slots, None] == 0)
    count, last = (above.sum(2) * ~(above & (wrong & (node > 0))[:, None]).any(2)).max(1)
    taken = above[torch.arange(segments), last]
    path = (~taken).int().argsort(dim=1, stable=True).where(node < count[:, None], node)
    if probes is not None:
        taken = taken & (probes.view(segments, draws).isfinite() | ~taken).all(1, keepdim=True)

    drawn, filled, next_tokens = drawn.gather(1, path), seq_lens > rows.cu_seqlens_q[:-1], tokens.roll(-1)
    next_tokens[window[filled]] = drawn[filled]
    last_rows = seq_lens - draws + count.int() - 1
    return Accepted(
        emitted=torch.cat([count[:, None], drawn, taken], dim=1).int(),
        num_kept=(last_rows + 1 - rows.cu_seqlens_q[:-1]).masked_fill_(rows.slots == 0, 0),
        last_rows=last_rows,
        last_tokens=drawn.gather(1, count[:, None] - 1)[:, 0],
        next_tokens=next_tokens,
        source_rows=window.gather(1, path).flatten().int(),
    )


@triton.jit(
    do_not_specialize=["draws", "probe_stride"], do_not_specialize_on_alignment=["given", "slots", "cu_seqlens_q"]
)
def _accept(
    tokens: Value, drawn: Value, given: Value, speculating: Value, probes: Value, probe_stride: Value,
    slots: Value, cu_seqlens_q: Value, parents: Value, ancestors: Value,
    emitted: Value, num_kept: Value, last_rows: Value, last_tokens: Value, next_tokens: Value, source_rows: Value,
    draws: Value, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    segment, node = tl.program_id(0), tl.arange(0, LANES)
    live, own, slot = node < draws, segment * draws, tl.load(slots + segment)
    start, window = tl.load(cu_seqlens_q + segment), tl.load(cu_seqlens_q + segment + 1) - draws
    if ancestors is not None:
        parent = tl.load(parents + own + node, mask=live, other=0)
        above = (tl.load(ancestors + own + node, mask=live, other=0)[:, None] >> node[None, :] & 1).to(tl.int32)
    else:
        parent = node - 1
        above = (node[:, None] >= node[None, :]).to(tl.int32)
    is_draft = live & (node > 0)
    differs = tl.load(tokens + window + node, mask=is_draft) != tl.load(drawn + own + parent, mask=is_draft)
    wrong = is_draft.to(tl.int32) * tl.where(differs, 1, 1 - tl.load(speculating + slot))
    level = tl.sum(above, 1)
    reached = tl.where(live & (tl.sum(above * wrong[None, :], 1) == 0), level, 0)
    count, last = tl.max(reached, 0, return_indices=True)
    taken = tl.sum(tl.where(node[:, None] == last, above, 0), 0)
    path = tl.sum(tl.where((taken * level)[None, :] == node[:, None] + 1, node[None, :], 0), 1)
    path = tl.where(node < count, path, node)
    if probes is not None:
        probe = tl.load(probes + (own + node).to(tl.int64) * probe_stride, mask=taken > 0, other=0.0)
        taken *= tl.min((tl.abs(probe) < float("inf")).to(tl.int32))

    chosen = tl.load(drawn + own + path, mask=live, other=0)
    if given is not None:
        token = tl.load(given + segment)
        chosen = tl.where(token < 0, chosen, token)
    emitted += segment * (1 + 2 * draws)
    tl.store(emitted, count)
    tl.store(emitted + 1 + node, chosen, mask=live)
    tl.store(emitted + 1 + draws + node, taken, mask=live)
    tl.store(num_kept + segment, tl.where(slot == 0, 0, window + count - start))
    tl.store(last_rows + segment, window + count - 1)
    tl.store(last_tokens + segment, tl.sum(tl.where(node == count - 1, chosen, 0)))
    tl.store(source_rows + own + node, window + path, mask=live)
    tl.store(next_tokens + window + node, chosen, mask=live & (window + node >= start))
    for first in range(start, window, BLOCK):
        row = first + tl.arange(0, BLOCK)
        tl.store(next_tokens + row, tl.load(tokens + row + 1, mask=row < window), mask=row < window)


def accept_triton(
    tokens: Tensor,
    drawn: Tensor,
    rows: BatchMetadata,
    speculating: Tensor,
    given: Tensor | None = None,
    probes: Tensor | None = None,
) -> Accepted:
    segments, draws = drawn.shape
    sizes = (segments, 1 + 2 * draws), *[(segments,)] * 3, (len(tokens),), (segments * draws,)
    out, lanes = Accepted(*(tokens.new_empty(size) for size in sizes)), max(next_power_of_2(draws), 8)
    launch(
        _accept, (segments,), tokens, drawn, given, speculating, probes, 0 if probes is None else probes.stride(0),
        rows.slots, rows.cu_seqlens_q, rows.parents, rows.ancestors, *out, draws,
        LANES=lanes, BLOCK=256, num_warps=max(lanes // 16, 1),
    )  # fmt: skip
    return out


accept = twins(accept_torch, accept_triton)
