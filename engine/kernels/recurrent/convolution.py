"""The short causal convolution, with its SiLU, ahead of the delta rule.

The ring of inputs has room for a round's rows beside the history, so rejected drafts need no undoing.
"""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.recurrent.state import RecurrentState
from engine.metadata import BatchMetadata


def causal_conv1d_torch(x: Tensor, weight: Tensor, rows: BatchMetadata, memory: RecurrentState) -> Tensor:
    """`x` is [rows, channels], and may be a column slice. `weight` is [taps, channels], the oldest input's first."""
    taps, ring, sizes = len(weight), memory.inputs.shape[1], rows.cu_seqlens_q.diff()
    past, row = rows.seq_lens - sizes, torch.arange(len(x), device=x.device)
    segment = torch.arange(len(sizes), device=x.device).repeat_interleave(sizes)

    def inputs_at(segments: Tensor, positions: Tensor) -> Tensor:
        place, slots = positions - past[segments], rows.slots[segments]
        found = x[(rows.cu_seqlens_q[segments] + place).clamp(min=0)]
        found[place < 0] = 0
        held = (place < 0) & (positions >= 0) & (slots != 0)
        found[held] = memory.inputs[slots[held], positions[held] % ring]
        return found

    out = x.float() * weight[-1]
    for back in range(1, taps):
        out += inputs_at(segment, rows.positions - back).float() * weight[-1 - back]
    if rows.has_prefill:
        lengths, entries = memory.save_points[rows.slots].unbind(2)
        savers, save_points = ((lengths > past[:, None]) & (lengths <= rows.seq_lens[:, None])).nonzero().unbind(1)
        for back in range(1, taps):
            positions = lengths[savers, save_points] - back
            memory.inputs[entries[savers, save_points], positions % ring] = inputs_at(savers, positions)
    last = (row >= rows.cu_seqlens_q[1:][segment] - ring) & (rows.token_slots != 0)
    memory.inputs[rows.token_slots[last], rows.positions[last] % ring] = x[last]
    return torch.nn.functional.silu(out).to(x.dtype)


@triton.jit
def _inputs_at(place: Value, wanted: Value, x: Value, held: Value, past: Value, oldest: Value, stride: Value,
               CHANNELS: tl.constexpr, RING: tl.constexpr) -> Value:  # fmt: skip
    """`place` counts from the segment's first row, and is negative in its history."""
    position = past + place
    own = tl.load(x + place.to(tl.int64) * stride, mask=wanted & (place >= 0), other=0.0)
    earlier = wanted & (place < 0) & (position >= oldest)
    return tl.where(place >= 0, own, tl.load(held + (position & RING - 1) * CHANNELS, mask=earlier, other=0.0))


@triton.jit(do_not_specialize_on_alignment=["slots", "cu_seqlens_q"])
def _causal_conv1d(
    x: Value, weight: Value, out: Value, inputs: Value, save_points: Value, slots: Value, cu_seqlens_q: Value,
    seq_lens: Value,
    stride: Value, CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, MARKS: tl.constexpr,
    BR: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    segment, channel = tl.program_id(0), tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    slot, start, live = tl.load(slots + segment), tl.load(cu_seqlens_q + segment), channel < CHANNELS
    size = tl.load(cu_seqlens_q + segment + 1) - start
    past = tl.load(seq_lens + segment) - size
    oldest = tl.where(slot != 0, 0, past)
    x += start.to(tl.int64) * stride + channel
    held = inputs + slot.to(tl.int64) * RING * CHANNELS + channel
    for first in range(0, size, BR):
        row = first + tl.arange(0, BR)[:, None]
        total = tl.zeros([BR, BC], tl.float32)
        for back in tl.static_range(TAPS):
            tap = tl.load(weight + (TAPS - 1 - back) * CHANNELS + channel, mask=live, other=0.0)
            found = _inputs_at(row - back, live & (row < size), x, held, past, oldest, stride, CHANNELS, RING)
            total += found.to(tl.float32) * tap.to(tl.float32)
        tl.store(out + (start + row).to(tl.int64) * CHANNELS + channel, total * tl.sigmoid(total), live & (row < size))

    cell = tl.arange(0, RING)[:, None]
    for mark in tl.static_range(MARKS):
        cut = tl.load(save_points + (slot * MARKS + mark) * 2) - past
        entry = tl.load(save_points + (slot * MARKS + mark) * 2 + 1).to(tl.int64)
        place, wanted = cut - 1 - cell, live & (cell < tl.where((cut > 0) & (cut <= size), TAPS - 1, 0))
        saved = _inputs_at(place, wanted, x, held, past, oldest, stride, CHANNELS, RING)
        tl.store(inputs + (entry * RING + (past + place & RING - 1)) * CHANNELS + channel, saved, mask=wanted)
    tl.debug_barrier()  # other threads may still be reading the history
    place = size - 1 - cell
    wanted = live & (place >= tl.where(slot != 0, 0, size))
    last = tl.load(x + place.to(tl.int64) * stride, mask=wanted)
    tl.store(held + (past + place & RING - 1) * CHANNELS, last, mask=wanted)


def causal_conv1d_triton(x: Tensor, weight: Tensor, rows: BatchMetadata, memory: RecurrentState) -> Tensor:
    (taps, channels), out = weight.shape, x.new_empty(x.shape)
    block = (min(next_power_of_2(rows.query_len), 8), 256) if rows.query_len else (64, 64)
    launch(
        _causal_conv1d, (len(rows.slots), ceil_div(channels, block[1])),
        x, weight, out, memory.inputs, memory.save_points, rows.slots, rows.cu_seqlens_q, rows.seq_lens, x.stride(0),
        CHANNELS=channels, TAPS=taps, RING=memory.inputs.shape[1],
        MARKS=memory.save_points.shape[1] if rows.has_prefill else 0,
        BR=block[0], BC=block[1],
    )  # fmt: skip
    return out


causal_conv1d = twins(causal_conv1d_torch, causal_conv1d_triton)
