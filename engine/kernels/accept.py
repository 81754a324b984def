"""The accept walk: follow the drafts for as long as they equal what the target drew."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.backend import Value, follow, launch, power_of_two, tl, triton, twins
from engine.kernels.rows import Rows


class Accepted(NamedTuple):
    """All int32."""

    emitted: Tensor  # [segments, 1 + draws]: how many of the draws stand, then the draws
    kept: Tensor  # [segments]: rows that join the request; 0 for padding
    last_rows: Tensor  # [segments]: the last of those rows
    last_tokens: Tensor  # [segments]: the token after it
    following: Tensor  # [rows]: the token after each row, right for the kept rows


def accept_torch(tokens: Tensor, drawn: Tensor, rows: Rows, given: Tensor | None = None) -> Accepted:
    """`drawn` is [segments, draws], for each segment's last rows. `given` replaces a segment's draw unless it is -1."""
    draws, ends = drawn.shape[1], rows.starts[1:]
    if given is not None:
        drawn = torch.where(given[:, None] < 0, drawn, given[:, None])
    window = ends[:, None] + torch.arange(-draws, 0, dtype=torch.int32, device=tokens.device)
    count = 1 + (tokens[window[:, 1:]] == drawn[:, :-1]).cumprod(1).sum(1, dtype=torch.int32)
    filled = ends > rows.starts[:-1]
    following = tokens.roll(-1)
    following[window[filled]] = drawn[filled]
    last_rows = ends - draws + count - 1
    return Accepted(
        emitted=torch.cat([count[:, None], drawn], dim=1),
        kept=(last_rows + 1 - rows.starts[:-1]).masked_fill_(rows.slots == 0, 0),
        last_rows=last_rows,
        last_tokens=drawn.gather(1, count[:, None].long() - 1)[:, 0],
        following=following,
    )


@triton.jit(do_not_specialize_on_alignment=["given", "slots", "starts"])
def _accept(
    tokens: Value, drawn: Value, given: Value, slots: Value, starts: Value,
    emitted: Value, kept: Value, last_rows: Value, last_tokens: Value, following: Value,
    DRAWS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    segment, lane = tl.program_id(0), tl.arange(0, LANES)
    start, window = tl.load(starts + segment), tl.load(starts + segment + 1) - DRAWS
    draws = tl.load(drawn + segment * DRAWS + lane, mask=lane < DRAWS, other=0)
    if given is not None:
        token = tl.load(given + segment)
        draws = tl.where(token < 0, draws, token)
    drafts = tl.load(tokens + window + 1 + lane, mask=lane < DRAWS - 1, other=-1)
    count = 1 + tl.min(tl.where(drafts != draws, lane, LANES))

    tl.store(emitted + segment * (1 + DRAWS), count)
    tl.store(emitted + segment * (1 + DRAWS) + 1 + lane, draws, mask=lane < DRAWS)
    tl.store(kept + segment, tl.where(tl.load(slots + segment) == 0, 0, window + count - start))
    tl.store(last_rows + segment, window + count - 1)
    tl.store(last_tokens + segment, tl.sum(tl.where(lane == count - 1, draws, 0)))
    tl.store(following + window + lane, draws, mask=(lane < DRAWS) & (window + lane >= start))
    for first in range(start, window, BLOCK):
        row = first + tl.arange(0, BLOCK)
        tl.store(following + row, tl.load(tokens + row + 1, mask=row < window), mask=row < window)


def accept_triton(tokens: Tensor, drawn: Tensor, rows: Rows, given: Tensor | None = None) -> Accepted:
    segments, draws = drawn.shape
    new = tokens.new_empty
    out = Accepted(new(segments, 1 + draws), new(segments), new(segments), new(segments), new(len(tokens)))
    launch(
        _accept, (segments,), tokens, drawn, given, rows.slots, rows.starts, *out,
        DRAWS=draws, LANES=power_of_two(draws), BLOCK=256, num_warps=1,
    )  # fmt: skip
    return out


accept = twins(accept_torch, accept_triton)
