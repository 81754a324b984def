"""The short causal convolution and its SiLU, which come before the delta rule.

Each request's latest inputs are kept in a ring buffer. The ring has room for a round's rows as well as the history that
the convolution needs, so rejected drafts never overwrite that history, and need no undoing.
"""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.recurrent.state import RecurrentState
from engine.metadata import BatchMetadata


def causal_conv1d_torch(x: Tensor, weight: Tensor, metadata: BatchMetadata, cache: RecurrentState) -> Tensor:
    """`x` is [rows, channels], and may be a column slice.

    `weight` is [conv_kernel_size, channels], and its first row multiplies the oldest input.
    """
    conv_kernel_size = len(weight)
    ring_size = cache.conv_inputs.shape[1]
    query_lens = metadata.cu_seqlens_q.diff()
    context_lens = metadata.seq_lens - query_lens
    row_segments = torch.arange(len(query_lens), device=x.device).repeat_interleave(query_lens)

    def inputs_at(segments: Tensor, positions: Tensor) -> Tensor:
        """The inputs at these positions: from `x` if they are in this step, from the ring if earlier, or else 0."""
        offsets = positions - context_lens[segments]
        slots = metadata.slots[segments]
        inputs = x[(metadata.cu_seqlens_q[segments] + offsets).clamp(min=0)]
        inputs[offsets < 0] = 0
        in_ring = (offsets < 0) & (positions >= 0) & (slots != 0)
        inputs[in_ring] = cache.conv_inputs[slots[in_ring], positions[in_ring] % ring_size]
        return inputs

    out = x.float() * weight[-1]
    for lag in range(1, conv_kernel_size):
        out += inputs_at(row_segments, metadata.positions - lag).float() * weight[-1 - lag]

    if metadata.has_prefill:
        save_lens, save_entries = cache.save_points[metadata.slots].unbind(2)
        reached = (save_lens > context_lens[:, None]) & (save_lens <= metadata.seq_lens[:, None])
        segments, points = reached.nonzero().unbind(1)
        for lag in range(1, conv_kernel_size):
            positions = save_lens[segments, points] - lag
            cache.conv_inputs[save_entries[segments, points], positions % ring_size] = inputs_at(segments, positions)

    # Each segment's last rows go into its slot's ring.
    segment_ends = metadata.cu_seqlens_q[1:][row_segments]
    kept = (torch.arange(len(x), device=x.device) >= segment_ends - ring_size) & (metadata.token_slots != 0)
    cache.conv_inputs[metadata.token_slots[kept], metadata.positions[kept] % ring_size] = x[kept]
    return torch.nn.functional.silu(out).to(x.dtype)


@triton.jit
def _inputs_at(
    offset: Value, mask: Value, x: Value, ring: Value, context_len: Value, min_position: Value, x_stride: Value,
    CHANNELS: tl.constexpr, RING_SIZE: tl.constexpr,
) -> Value:  # fmt: skip
    """`offset` counts from the segment's first row. Inputs at negative offsets come from the ring."""
    position = context_len + offset
    from_x = tl.load(x + offset.to(tl.int64) * x_stride, mask=mask & (offset >= 0), other=0.0)
    in_ring = mask & (offset < 0) & (position >= min_position)
    return tl.where(offset >= 0, from_x, tl.load(ring + (position & RING_SIZE - 1) * CHANNELS, mask=in_ring, other=0.0))


@triton.jit(do_not_specialize_on_alignment=["slots", "cu_seqlens_q"])
def _causal_conv1d(
    x: Value, weight: Value, out: Value, conv_inputs: Value, save_points: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, x_stride: Value,
    CHANNELS: tl.constexpr, CONV_KERNEL_SIZE: tl.constexpr, RING_SIZE: tl.constexpr, NUM_SAVE_POINTS: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `BLOCK_C` channels of one segment, `BLOCK_R` rows at a time."""
    follow(PDL)
    segment = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    slot = tl.load(slots + segment)
    start = tl.load(cu_seqlens_q + segment)
    is_channel = channel < CHANNELS
    query_len = tl.load(cu_seqlens_q + segment + 1) - start
    context_len = tl.load(seq_lens + segment) - query_len
    min_position = tl.where(slot != 0, 0, context_len)  # pad rows read nothing from the ring
    x += start.to(tl.int64) * x_stride + channel
    ring = conv_inputs + slot.to(tl.int64) * RING_SIZE * CHANNELS + channel
    for first in range(0, query_len, BLOCK_R):
        row = first + tl.arange(0, BLOCK_R)[:, None]
        total = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
        for lag in tl.static_range(CONV_KERNEL_SIZE):
            lag_weight = tl.load(weight + (CONV_KERNEL_SIZE - 1 - lag) * CHANNELS + channel, mask=is_channel, other=0.0)
            inputs = _inputs_at(
                row - lag, is_channel & (row < query_len), x, ring, context_len, min_position, x_stride,
                CHANNELS, RING_SIZE,
            )  # fmt: skip
            total += inputs.to(tl.float32) * lag_weight.to(tl.float32)
        out_at = out + (start + row).to(tl.int64) * CHANNELS + channel
        tl.store(out_at, total * tl.sigmoid(total), is_channel & (row < query_len))

    # At each save point that this step reaches, copy the inputs before it to the saved entry.
    age = tl.arange(0, RING_SIZE)[:, None]
    for point in tl.static_range(NUM_SAVE_POINTS):
        save_offset = tl.load(save_points + (slot * NUM_SAVE_POINTS + point) * 2) - context_len
        entry = tl.load(save_points + (slot * NUM_SAVE_POINTS + point) * 2 + 1).to(tl.int64)
        offset = save_offset - 1 - age
        mask = is_channel & (age < tl.where((save_offset > 0) & (save_offset <= query_len), CONV_KERNEL_SIZE - 1, 0))
        saved = _inputs_at(offset, mask, x, ring, context_len, min_position, x_stride, CHANNELS, RING_SIZE)
        saved_at = conv_inputs + (entry * RING_SIZE + (context_len + offset & RING_SIZE - 1)) * CHANNELS + channel
        tl.store(saved_at, saved, mask=mask)

    # The segment's last rows go into its slot's ring, once no other thread is still reading it.
    tl.debug_barrier()
    offset = query_len - 1 - age
    mask = is_channel & (offset >= tl.where(slot != 0, 0, query_len))
    latest = tl.load(x + offset.to(tl.int64) * x_stride, mask=mask)
    tl.store(ring + (context_len + offset & RING_SIZE - 1) * CHANNELS, latest, mask=mask)


def causal_conv1d_triton(x: Tensor, weight: Tensor, metadata: BatchMetadata, cache: RecurrentState) -> Tensor:
    conv_kernel_size, channels = weight.shape
    out = x.new_empty(x.shape)
    query_len = metadata.typical_query_len
    block_rows = min(next_power_of_2(query_len), 8) if query_len else 64
    block_channels = 256 if query_len else 64
    launch(
        _causal_conv1d, (len(metadata.slots), ceil_div(channels, block_channels)),
        x, weight, out, cache.conv_inputs, cache.save_points,
        metadata.slots, metadata.cu_seqlens_q, metadata.seq_lens, x.stride(0),
        CHANNELS=channels, CONV_KERNEL_SIZE=conv_kernel_size, RING_SIZE=cache.conv_inputs.shape[1],
        NUM_SAVE_POINTS=cache.save_points.shape[1] if metadata.has_prefill else 0,
        BLOCK_R=block_rows, BLOCK_C=block_channels,
    )  # fmt: skip
    return out


causal_conv1d = twins(causal_conv1d_torch, causal_conv1d_triton)
