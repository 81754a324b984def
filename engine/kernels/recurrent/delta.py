"""The gated delta rule. For each row and value head, with q and k normalised to length 1:

    S ← decay · S;   S ← S + k ⊗ beta · (v - k S);   out = q S / √(key dim)

A short segment is computed one row at a time. A longer one is computed in chunks, as matrix products: the updates of a
chunk's rows are the solution of one triangular system (Yang, Kautz and Hatamizadeh, arXiv 2412.06464).
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.recurrent.state import RecurrentState
from engine.metadata import BatchMetadata

_TORCH_CHUNK_SIZE = 32
_TRITON_CHUNK_SIZE = 16  # with heads of 128, more rows would not fit in the registers
_MAX_UNCHUNKED_ROWS = 8  # this many rows, one at a time, cost about as much as a chunk
_EPS = tl.constexpr(1e-6)


def delta_rule_torch(
    qkv: Tensor,
    gates: Tensor,
    decays: Tensor,
    metadata: BatchMetadata,
    cache: RecurrentState,
    update_state: bool,
    num_kept: Tensor | None = None,
) -> Tensor:
    """Return [rows, value heads * value dim]. The slots' states are written back only with `update_state`.

    `gates` is [rows, 2 * value heads], and may be a column slice: every head's raw beta, then every head's raw decay.
    `decays` is [2, value heads] float32: `-exp(A_log)` and `dt_bias`. With `num_kept`, only that many rows of each
    segment are run.

    In a step that both verifies and prefills, a pass with `num_kept` runs only the segments that verify, and a pass
    without it writes back only the others' states.
    """
    _, num_heads, key_dim, value_dim = cache.states.shape
    qk, values = qkv.float().tensor_split([-num_heads * value_dim], dim=1)
    qk = qk.unflatten(1, (2, -1, key_dim))
    qk = qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    queries, keys = qk.repeat_interleave(num_heads // qk.shape[2], dim=2).unbind(1)
    queries = queries * key_dim**-0.5
    values = values.unflatten(1, (num_heads, -1))
    betas = gates[:, :num_heads].float().sigmoid()
    log_decays = decays[0] * softplus(gates[:, num_heads:].float() + decays[1])
    row_inputs = (queries, keys, values, betas[..., None], log_decays[..., None])

    query_lens = metadata.cu_seqlens_q.diff()
    context_lens = metadata.seq_lens - query_lens
    is_real = metadata.slots != 0
    is_updated = is_real
    num_verifying = _num_verifying(metadata)
    if num_verifying is not None:
        verifies = torch.arange(len(is_real), device=qkv.device) < num_verifying
        is_updated = is_real & (~verifies if num_kept is None else verifies)
        num_kept = None if num_kept is None else num_kept * verifies
    num_done = torch.zeros_like(query_lens)
    out = values.new_zeros(len(qkv), num_heads, value_dim)
    states = cache.states[metadata.slots]
    states[(context_lens == 0) | ~is_real] = 0

    def run_to(stops: Tensor) -> None:
        """Advance each segment, a chunk at a time, until it has run `stops[segment]` rows."""
        while True:
            num_left = stops - num_done
            chunk_size = min(int(num_left.max()), _TORCH_CHUNK_SIZE)
            if chunk_size <= 0:
                return
            # Segments that would fill no more than half of the chunk wait for a smaller one.
            (segments,) = (2 * num_left > chunk_size).nonzero().unbind(1)
            offsets = torch.arange(chunk_size, device=qkv.device)
            num_rows = num_left[segments, None].clamp(max=chunk_size)
            first_rows = metadata.cu_seqlens_q[segments] + num_done[segments]
            rows = first_rows[:, None] + offsets.minimum(num_rows - 1)
            is_row = offsets < num_rows
            q, k, v, beta, log_decay = (tensor[rows].transpose(1, 2) for tensor in row_inputs)
            mask = is_row[:, None, :, None]
            chunk_out, states[segments] = _run_chunk(q, k, v, beta * mask, log_decay * mask, states[segments])
            out[rows[is_row]] = chunk_out.transpose(1, 2)[is_row]
            num_done[segments] += num_rows[:, 0]

    if metadata.has_prefill and num_kept is None:
        for save_lens, save_entries in cache.save_points[metadata.slots].permute(1, 2, 0):
            reached = (save_lens > context_lens) & (save_lens <= metadata.seq_lens)
            run_to((save_lens - context_lens).where(reached, num_done))
            cache.states[save_entries[reached]] = states[reached]
    run_to(query_lens if num_kept is None else num_kept)
    if update_state:
        cache.states[metadata.slots[is_updated]] = states[is_updated]
    return out.flatten(1).to(qkv.dtype)


def _num_verifying(metadata: BatchMetadata) -> Tensor | None:
    """`None` unless prefill chunks follow those segments."""
    return metadata.ragged.num_verifying if metadata.ragged is not None and metadata.has_prefill else None


def _run_chunk(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's outputs and the state after it. All but `state` are [segments, heads, rows, dim]."""
    log_decay = log_decay.cumsum(-2)
    decay_from_start = log_decay.exp()
    decay_between = (log_decay - log_decay.mT).clamp(max=0).exp().tril()  # [..., i, j]: from row j to row i
    total_log_decay = log_decay[..., -1:, :]
    errors = beta * (v - decay_from_start * (k @ state))
    updates = torch.linalg.solve_triangular(beta * (k @ k.mT) * decay_between, errors, upper=False, unitriangular=True)
    out = decay_from_start * (q @ state) + ((q @ k.mT) * decay_between) @ updates
    decayed_keys = k * (total_log_decay - log_decay).exp()
    return out, total_log_decay.exp() * state + decayed_keys.mT @ updates


@triton.jit
def _load_gates(gates: Value, mask: Value, decays: Value, NUM_HEADS: tl.constexpr) -> tuple[Value, Value]:
    """Return beta and the decay's logarithm. Both are 0 for a masked row, which leaves the state as it is."""
    beta = tl.sigmoid(tl.load(gates, mask=mask, other=0.0).to(tl.float32))
    raw = tl.load(gates + NUM_HEADS, mask=mask, other=0.0).to(tl.float32) + tl.load(decays + NUM_HEADS)
    # softplus(raw). For a tiny argument, the series of log(1 + x) keeps the digits that adding 1 would lose.
    small = tl.exp(-tl.abs(raw))
    soft = tl.maximum(raw, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(mask, beta, 0.0), tl.where(mask, tl.load(decays) * soft, 0.0)


@triton.jit
def _state_mask(enabled: Value, k_index: Value, v_index: Value, K: tl.constexpr, V: tl.constexpr) -> Value:
    return (k_index < tl.where(enabled, K, 0))[:, None] & (v_index < V)[None, :]


@triton.jit
def _inverse_norms(rows: Value) -> Value:
    return tl.rsqrt(tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1) + _EPS)


@triton.jit
def _round_for_dot(x: Value, PRECISION: tl.constexpr) -> Value:
    """Round to the nearest tf32. Tensor cores would truncate, and those errors all have one sign, so they add up."""
    if PRECISION == "tf32":
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)  # the carry would turn a NaN into a zero
    return x


@triton.jit
def _dot(a: Value, b: Value, PRECISION: tl.constexpr) -> Value:
    return tl.dot(_round_for_dot(a, PRECISION), _round_for_dot(b, PRECISION), input_precision=PRECISION)


@triton.jit
def _invert_unit_lower(lower: Value, CHUNK_SIZE: tl.constexpr, PRECISION: tl.constexpr) -> Value:
    """Invert the identity plus a strictly lower triangular matrix. Each level doubles the inverted diagonal blocks."""
    # The highest set bit of `row ^ column` is the level at which a diagonal block first holds that element.
    index_xor = tl.arange(0, CHUNK_SIZE)[:, None] ^ tl.arange(0, CHUNK_SIZE)[None, :]
    inverse = tl.where(index_xor == 0, 1.0, 0.0) - tl.where(index_xor == 1, lower, 0.0)
    for level in tl.static_range(1, 6):
        if 1 << level < CHUNK_SIZE:
            corner = _dot(inverse, tl.where(index_xor >> level == 1, lower, 0.0), PRECISION)
            inverse -= _dot(corner, inverse, PRECISION)
    return inverse


@triton.jit(do_not_specialize_on_alignment=["slots", "cu_seqlens_q", "num_verifying"])
def _delta_rule(
    qkv: Value, gates: Value, decays: Value, out: Value, states: Value, save_points: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, num_kept: Value, num_verifying: Value,
    gate_stride: Value, scale: Value,
    NUM_KEY_HEADS: tl.constexpr, NUM_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    UPDATE_STATE: tl.constexpr, NUM_SAVE_POINTS: tl.constexpr, CHUNK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds `BLOCK_V` columns of one head's [K, V] state, and runs one segment through them."""
    follow(PDL)
    segment = tl.program_id(0)
    head = tl.program_id(1)
    k_index = tl.arange(0, BLOCK_K)
    v_index = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    slot = tl.load(slots + segment)
    start = tl.load(cu_seqlens_q + segment)
    query_len = tl.load(cu_seqlens_q + segment + 1) - start
    context_len = tl.load(seq_lens + segment) - query_len
    is_updated = slot != 0
    if num_kept is not None:
        query_len = tl.load(num_kept + segment)
        if num_verifying is not None:
            query_len = tl.where(segment < tl.load(num_verifying), query_len, 0)
    elif num_verifying is not None:
        is_updated &= segment >= tl.load(num_verifying)
    if query_len == 0:
        return
    states += (head * K + k_index[:, None]) * V + v_index[None, :]
    slot_state = states + slot.to(tl.int64) * NUM_HEADS * K * V
    state = tl.load(slot_state, mask=_state_mask((slot != 0) & (context_len > 0), k_index, v_index, K, V), other=0.0)

    CHANNELS: tl.constexpr = 2 * NUM_KEY_HEADS * K + NUM_HEADS * V
    q_columns = head // (NUM_HEADS // NUM_KEY_HEADS) * K + k_index
    k_columns = NUM_KEY_HEADS * K + q_columns
    v_columns = 2 * NUM_KEY_HEADS * K + head * V + v_index
    out_columns = head * V + v_index
    if CHUNK_SIZE == 1:
        for offset in range(0, query_len):
            row = (start + offset).to(tl.int64)
            beta, log_decay = _load_gates(
                gates + row * gate_stride + head, offset < query_len, decays + head, NUM_HEADS
            )
            q = tl.load(qkv + row * CHANNELS + q_columns, mask=k_index < K, other=0.0).to(tl.float32)
            k = tl.load(qkv + row * CHANNELS + k_columns, mask=k_index < K, other=0.0).to(tl.float32)
            v = tl.load(qkv + row * CHANNELS + v_columns, mask=v_index < V, other=0.0).to(tl.float32)
            k *= tl.rsqrt(tl.sum(k * k) + _EPS)
            state *= tl.exp(log_decay)
            state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
            row_out = tl.sum(q[:, None] * state, 0) * (scale * tl.rsqrt(tl.sum(q * q) + _EPS))
            tl.store(out + row * NUM_HEADS * V + out_columns, row_out, mask=v_index < V)
    else:
        offsets = tl.arange(0, CHUNK_SIZE)
        num_done = query_len * 0  # a run-time zero, since the loop changes it
        for point in range(NUM_SAVE_POINTS + 1):  # the rows up to each save point, and then the rest
            save_point = save_points + (slot * NUM_SAVE_POINTS + point) * 2
            save_offset = tl.load(save_point, mask=point < NUM_SAVE_POINTS, other=0) - context_len
            entry = tl.load(save_point + 1, mask=point < NUM_SAVE_POINTS, other=0)
            reached = (save_offset > 0) & (save_offset <= query_len)
            stop = tl.where(point < NUM_SAVE_POINTS, tl.where(reached, save_offset, num_done), query_len)
            for first in range(num_done, stop, CHUNK_SIZE):
                rows = (start + first + offsets).to(tl.int64)
                is_row = first + offsets < stop
                betas, log_decays = _load_gates(gates + rows * gate_stride + head, is_row, decays + head, NUM_HEADS)
                qkv_rows = qkv + rows[:, None] * CHANNELS
                k_mask = is_row[:, None] & (k_index < K)[None, :]
                v_mask = is_row[:, None] & (v_index < V)[None, :]
                qs = tl.load(qkv_rows + q_columns[None, :], mask=k_mask, other=0.0)
                ks = tl.load(qkv_rows + k_columns[None, :], mask=k_mask, other=0.0)
                vs = tl.load(qkv_rows + v_columns[None, :], mask=v_mask, other=0.0).to(tl.float32)
                # The large products take q and k in the model's dtype. Normalising them first would round them, so
                # their scales are applied to the results.
                q_scales = scale * _inverse_norms(qs)[:, None]
                k_scales = _inverse_norms(ks)
                old_state = state.to(qs.dtype)

                total_log_decay = tl.sum(log_decays)
                log_decays = tl.cumsum(log_decays, 0)
                decay_from_start = tl.exp(log_decays)[:, None]
                decay_between = tl.exp(
                    tl.where(offsets[:, None] >= offsets[None, :], log_decays[:, None] - log_decays[None, :], -1e30)
                )
                decay_between *= k_scales[None, :]
                kk = (betas * k_scales)[:, None] * tl.dot(ks, tl.trans(ks), input_precision="ieee") * decay_between
                lower = tl.where(offsets[:, None] > offsets[None, :], kk, 0.0)
                inverse = _invert_unit_lower(lower, CHUNK_SIZE, PRECISION)
                predicted = decay_from_start * k_scales[:, None] * tl.dot(ks, old_state, input_precision="ieee")
                updates = _dot(inverse, betas[:, None] * (vs - predicted), PRECISION)
                scores = tl.dot(qs, tl.trans(ks), input_precision="ieee") * decay_between
                outs = decay_from_start * tl.dot(qs, old_state, input_precision="ieee")
                outs += _dot(scores, updates, PRECISION)
                tl.store(out + rows[:, None] * NUM_HEADS * V + out_columns[None, :], q_scales * outs, mask=v_mask)
                decayed_ks = (ks * (k_scales * tl.exp(total_log_decay - log_decays))[:, None]).to(ks.dtype)
                state = tl.dot(
                    tl.trans(decayed_ks), updates.to(ks.dtype), tl.exp(total_log_decay) * state, input_precision="ieee"
                )
            saved_state = states + entry.to(tl.int64) * NUM_HEADS * K * V
            tl.store(saved_state, state, mask=_state_mask(reached, k_index, v_index, K, V))
            num_done = stop
    if UPDATE_STATE:
        tl.store(slot_state, state, mask=_state_mask(is_updated, k_index, v_index, K, V))


def delta_rule_triton(
    qkv: Tensor,
    gates: Tensor,
    decays: Tensor,
    metadata: BatchMetadata,
    cache: RecurrentState,
    update_state: bool,
    num_kept: Tensor | None = None,
) -> Tensor:
    _, num_heads, key_dim, value_dim = cache.states.shape
    is_short = not metadata.has_prefill and 0 < metadata.typical_query_len <= _MAX_UNCHUNKED_ROWS
    # Accepted rows are few on average, however long the draft was.
    chunked = num_kept is None and not is_short
    if chunked:
        max_block_v = 128
        num_warps = 8
    elif metadata.query_len == 1:  # bound by memory
        max_block_v = 64
        num_warps = 2
    else:  # a program of one warp needs no barrier between rows
        max_block_v = 32
        num_warps = 1
    block_v = min(max(next_power_of_2(value_dim), 16), max_block_v)
    out = qkv.new_empty(len(qkv), num_heads * value_dim)
    launch(
        _delta_rule, (len(metadata.slots), num_heads, ceil_div(value_dim, block_v)),
        qkv, gates, decays, out, cache.states, cache.save_points,
        metadata.slots, metadata.cu_seqlens_q, metadata.seq_lens, num_kept, _num_verifying(metadata),
        gates.stride(0), key_dim**-0.5,
        NUM_KEY_HEADS=(qkv.shape[1] - num_heads * value_dim) // (2 * key_dim), NUM_HEADS=num_heads,
        K=key_dim, V=value_dim, UPDATE_STATE=update_state,
        NUM_SAVE_POINTS=cache.save_points.shape[1] if metadata.has_prefill and chunked else 0,
        CHUNK_SIZE=_TRITON_CHUNK_SIZE if chunked else 1, BLOCK_K=max(next_power_of_2(key_dim), 16), BLOCK_V=block_v,
        PRECISION="ieee" if qkv.dtype == torch.float32 else "tf32", num_warps=num_warps, num_stages=1,
    )  # fmt: skip
    return out


delta_rule = twins(delta_rule_torch, delta_rule_triton)
