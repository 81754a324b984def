"""Gumbel-max sampling under temperature, top-k, top-p and min-p, without sorting.

A token's key is its scaled logit plus its noise, and the draw is the allowed token with the greatest key. Every
filter allows the tokens above some logit. So if the winner is not allowed, neither is any token at or below it, and
the search repeats above it; with top-p, the first winner stands at least p of the time.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.sampling.noise import uniform_torch, uniform_triton


class SamplingTable(NamedTuple):
    """Each slot's settings. Slot 0 owns the pad rows, whose draw is token 0."""

    seeds: Tensor  # [slots] int64
    knobs: Tensor  # [slots, 4] float32: temperature (0 is greedy), top-k (0 is off), top-p, min-p


def perturb_torch(
    logits: Tensor, table: SamplingTable, slots: Tensor, positions: Tensor, ahead: int, vocabulary: Tensor | None
) -> Tensor:
    """Every token's key for the draw at `position + ahead`. A greedy row's keys are its logits."""
    temperature = table.knobs[slots, :1]
    if not temperature.any():
        return logits
    tokens = torch.arange(logits.shape[1], device=logits.device).int() if vocabulary is None else vocabulary
    noise = uniform_torch(table.seeds[slots, None], positions[:, None] + ahead, tokens).log_().neg_().log_()
    return (logits * (1 / temperature) - noise).where(temperature > 0, logits)


def sample_torch(
    logits: Tensor,
    table: SamplingTable,
    slots: Tensor,
    positions: Tensor,
    ahead: int = 1,
    vocabulary: Tensor | None = None,
    filtered: bool = True,
) -> Tensor:
    """Draw each row's token for `position + ahead`, as int32. `vocabulary` gives the token id of each column."""
    columns = logits.shape[1]
    tokens = torch.arange(columns, dtype=torch.int32, device=logits.device) if vocabulary is None else vocabulary
    winners = logits.argmax(1)
    warm = (table.knobs[slots, 0] > 0).nonzero()[:, 0]
    if len(warm):
        temperature, top_k, top_p, min_p = table.knobs[slots[warm]].T[:, :, None]
        scaled = logits[warm] * (1 / temperature)
        keys = perturb_torch(logits[warm], table, slots[warm], positions[warm], ahead, vocabulary)
        if filtered and bool(((top_k > 0) | (top_p < 1) | (min_p > 0)).any()):
            _drop_filtered(keys, scaled, top_k.clamp(max=columns).long() % columns, top_p, min_p)
        winners[warm] = keys.argmax(1)
    return tokens[winners].masked_fill_(slots == 0, 0)


def _drop_filtered(keys: Tensor, scaled: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> None:
    peak = scaled.amax(1, keepdim=True)
    floor = torch.full_like(peak, -math.inf)
    if top_k.any():
        floor = scaled.topk(int(top_k.max())).values.gather(1, (top_k - 1).clamp(min=0)).where(top_k > 0, floor)
    mass = (scaled - peak).exp_().masked_fill_(scaled < floor, 0)
    limit = (top_p * mass.sum(1, keepdim=True)).where(top_p < 1, math.inf)
    keys.masked_fill_(scaled < floor.maximum(peak + min_p.log()), -math.inf)
    while True:
        level = scaled.gather(1, keys.argmax(1, keepdim=True))
        refused = ((mass * (scaled > level)).sum(1, keepdim=True) >= limit) & (level < peak)
        if not refused.any():
            return
        keys.masked_fill_(refused & (scaled <= level), -math.inf)


@triton.jit
def _keys(scaled: Value, column: Value, vocabulary: Value, seed: Value, position: Value, N: tl.constexpr) -> Value:
    token = column
    if vocabulary is not None:
        token = tl.load(vocabulary + column, mask=column < N, other=0)
    return scaled - tl.log(-tl.log(uniform_triton(seed, position, token)))


@triton.jit
def _scaled(logits: Value, column: Value, coldness: Value, N: tl.constexpr) -> Value:
    return tl.load(logits + column, mask=column < N, other=float("-inf")) * coldness


@triton.jit(do_not_specialize=["ahead"])
def _perturb(
    logits: Value, seeds: Value, knobs: Value, slots: Value, positions: Value, vocabulary: Value, out: Value,
    ahead: Value, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    temperature = tl.load(knobs + slot * 4)
    keys = _scaled(logits + row * N, column, 1 / tl.where(temperature > 0, temperature, 1.0), N)
    if temperature > 0:
        keys = _keys(keys, column, vocabulary, tl.load(seeds + slot), tl.load(positions + row) + ahead, N)
    tl.store(out + row * N + column, keys, mask=column < N)


def perturb_triton(
    logits: Tensor, table: SamplingTable, slots: Tensor, positions: Tensor, ahead: int, vocabulary: Tensor | None
) -> Tensor:
    (rows, columns), out = logits.shape, torch.empty_like(logits)
    grid = rows, ceil_div(columns, 1024)
    launch(_perturb, grid, logits, *table, slots, positions, vocabulary, out, ahead, N=columns, BLOCK=1024)
    return out


@triton.jit(do_not_specialize=["ahead"], do_not_specialize_on_alignment=["slots"])
def _survey(
    logits: Value, seeds: Value, knobs: Value, slots: Value, positions: Value, vocabulary: Value,
    winners: Value, summary: Value, ahead: Value, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For one block of one row: the winner, and in `summary` its key, the peak, the mass and the least logit."""
    follow(PDL)
    row, block = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row)
    if slot == 0:
        return
    temperature = tl.load(knobs + slot * 4)
    column = block * BLOCK + tl.arange(0, BLOCK)
    keys = _scaled(logits + row.to(tl.int64) * N, column, 1 / tl.where(temperature > 0, temperature, 1.0), N)
    place = row * tl.num_programs(1) + block
    if temperature > 0:
        peak = tl.maximum(tl.max(keys), -1e30)
        tl.store(summary + place * 4 + 1, peak)
        tl.store(summary + place * 4 + 2, tl.sum(tl.exp(keys - peak)))
        tl.store(summary + place * 4 + 3, tl.min(tl.where(keys > float("-inf"), keys, float("inf"))))
        keys = _keys(keys, column, vocabulary, tl.load(seeds + slot), tl.load(positions + row) + ahead, N)
    key, winner = tl.max(keys, 0, return_indices=True)
    tl.store(summary + place * 4, key)
    tl.store(winners + place, tl.minimum(block * BLOCK + winner, N - 1))


@triton.jit
def _above(
    logits: Value, coldness: Value, level: Value, peak: Value, N: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[Value, Value]:
    """The count and the mass of the tokens above `level`."""
    count = tl.zeros([BLOCK], tl.int32)
    mass = tl.zeros([BLOCK], tl.float32)
    for first in tl.range(0, N, BLOCK, num_stages=3):
        scaled = _scaled(logits, first + tl.arange(0, BLOCK), coldness, N)
        count += (scaled > level).to(tl.int32)
        mass += tl.where(scaled > level, tl.exp(scaled - peak), 0.0)
    return tl.sum(count), tl.sum(mass)


@triton.jit
def _winner_above(
    logits: Value, coldness: Value, level: Value, floor: Value, vocabulary: Value, seed: Value, position: Value,
    N: tl.constexpr, BLOCK: tl.constexpr,
) -> Value:  # fmt: skip
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    winners = tl.zeros([BLOCK], tl.int32)
    for first in range(0, N, BLOCK):
        column = first + tl.arange(0, BLOCK)
        scaled = _scaled(logits, column, coldness, N)
        keys = _keys(scaled, column, vocabulary, seed, position, N)
        better = (scaled > level) & (scaled >= floor) & (keys > best)
        best = tl.where(better, keys, best)
        winners = tl.where(better, column, winners)
    return tl.min(tl.where(best == tl.max(best), winners, N - 1))


@triton.jit(do_not_specialize=["ahead"], do_not_specialize_on_alignment=["slots"])
def _choose(
    logits: Value, seeds: Value, knobs: Value, slots: Value, positions: Value, vocabulary: Value,
    winners: Value, summary: Value, out: Value, ahead: Value,
    N: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr, FILTERED: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot == 0:
        tl.store(out + row, 0)
        return
    block = tl.arange(0, LANES)
    live = block < BLOCKS
    summary += (row * BLOCKS + block) * 4
    best = tl.minimum(tl.argmax(tl.load(summary, mask=live, other=float("-inf")), 0), BLOCKS - 1)
    winner = tl.load(winners + row * BLOCKS + best)

    if FILTERED:
        temperature, top_k = tl.load(knobs + slot * 4), tl.load(knobs + slot * 4 + 1)
        top_p, min_p = tl.load(knobs + slot * 4 + 2), tl.load(knobs + slot * 4 + 3)
        if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
            logits += row.to(tl.int64) * N
            coldness = 1 / temperature
            peaks = tl.load(summary + 1, mask=live, other=-1e30)
            peak = tl.max(peaks)
            total = tl.sum(tl.load(summary + 2, mask=live, other=0.0) * tl.exp(peaks - peak))
            least = tl.min(tl.load(summary + 3, mask=live, other=float("inf")))
            # Bisect for a level with top-k tokens above it, or as few more as ties allow.
            cut, high = least - tl.abs(least) * 1e-6 - 1, peak
            middle = (cut + high) / 2
            searching = (top_k > 0) & (top_k < N)
            while searching & (cut < middle) & (middle < high):
                count, mass = _above(logits, coldness, middle, peak, N, BLOCK)
                enough = count >= top_k
                cut, high = tl.where(enough, middle, cut), tl.where(enough, high, middle)
                total = tl.where(enough, mass, total)
                middle = (cut + high) / 2
                searching = count != top_k

            floor = peak + tl.log(tl.maximum(min_p, 1e-37)) + tl.where(min_p > 0, 0.0, float("-inf"))
            seed, position = tl.load(seeds + slot), tl.load(positions + row) + ahead
            level = tl.load(logits + winner) * coldness
            refused = level < peak
            while refused:
                refused = (level <= cut) | (level < floor)
                if (top_p < 1) & (refused == 0):
                    _, mass = _above(logits, coldness, level, peak, N, BLOCK)
                    refused = mass >= top_p * total
                if refused:
                    bar = tl.maximum(level, cut)
                    winner = _winner_above(logits, coldness, bar, floor, vocabulary, seed, position, N, BLOCK)
                    level = tl.load(logits + winner) * coldness
                    # The level must rise, so that not even NaN logits can keep this loop going.
                    refused = (bar < level) & (level < peak)

    if vocabulary is not None:
        winner = tl.load(vocabulary + winner)
    tl.store(out + row, winner)


def sample_triton(
    logits: Tensor,
    table: SamplingTable,
    slots: Tensor,
    positions: Tensor,
    ahead: int = 1,
    vocabulary: Tensor | None = None,
    filtered: bool = True,
) -> Tensor:
    (rows, columns), block = logits.shape, 2048
    blocks = ceil_div(columns, block)
    out = slots.new_empty(rows)
    shared = (
        logits,
        *table,
        slots,
        positions,
        vocabulary,
        slots.new_empty(rows, blocks),
        logits.new_empty(rows, blocks, 4),
    )
    launch(_survey, (rows, blocks), *shared, ahead, N=columns, BLOCK=block)
    launch(
        _choose, (rows,), *shared, out, ahead, N=columns, BLOCKS=blocks, LANES=next_power_of_2(blocks),
        FILTERED=filtered, BLOCK=min(next_power_of_2(columns), 4096), num_warps=16 if filtered else 1,
    )  # fmt: skip
    return out


perturb = twins(perturb_torch, perturb_triton)
sample = twins(sample_torch, sample_triton)
