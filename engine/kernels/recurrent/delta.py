"""The gated delta rule. For each row and value head, with unit q and k:

    S ← decay · S;   S ← S + k ⊗ rate · (v - k S);   out = q S / √(key dim)

A few rows are taken one at a time. More are taken in blocks, as matrix products: the rows' updates solve one
triangular system (Yang, Kautz and Hatamizadeh, arXiv 2412.06464).
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.recurrent.state import RecurrentState
from engine.metadata import BatchMetadata

_BLOCK = 32
_TRITON_BLOCK = 16  # more rows would not fit the registers, with heads of 128
_ONE_BY_ONE = 8  # so many rows cost about as much as a block
_EPS = tl.constexpr(1e-6)


def delta_rule_torch(
    qkv: Tensor,
    gates: Tensor,
    decays: Tensor,
    rows: BatchMetadata,
    memory: RecurrentState,
    update_state: bool,
    counts: Tensor | None = None,
) -> Tensor:
    """[rows, value heads * value dim]. The slots' states move on only with `update_state`.

    `gates` may be a column slice, and holds each head's raw rate and then its raw decay. `decays` is [2, value heads]
    float32: the decay's negative scale, and its bias. With `counts`, a round runs only so many rows of each segment.
    """
    (_, heads, key_dim, value_dim), sizes = memory.states.shape, rows.cu_seqlens_q.diff()
    both, values = qkv.float().tensor_split([-heads * value_dim], dim=1)
    both = both.unflatten(1, (2, -1, key_dim))
    both = both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(heads // both.shape[2], dim=2).unbind(1)
    rates, logs = gates[:, :heads].float().sigmoid(), decays[0] * softplus(gates[:, heads:].float() + decays[1])
    parts = queries * key_dim**-0.5, keys, values.unflatten(1, (heads, -1)), rates[..., None], logs[..., None]

    past, real, done = rows.seq_lens - sizes, rows.slots != 0, torch.zeros_like(sizes)
    out, states = values.new_zeros(len(qkv), heads, value_dim), memory.states[rows.slots]
    states[(past == 0) | ~real] = 0

    def run_to(stops: Tensor) -> None:
        while (width := min(int((left := stops - done).max()), _BLOCK)) > 0:
            (chosen,) = (2 * left > width).nonzero().unbind(1)  # so that little of a block is padding
            steps, count = torch.arange(width, device=qkv.device), left[chosen, None].clamp(max=width)
            index, live = (rows.cu_seqlens_q[chosen] + done[chosen])[:, None] + steps.minimum(count - 1), steps < count
            q, k, v, rate, log = (each[index].transpose(1, 2) for each in parts)
            mask = live[:, None, :, None]
            mixed, states[chosen] = _block(q, k, v, rate * mask, log * mask, states[chosen])
            out[index[live]] = mixed.transpose(1, 2)[live]
            done[chosen] += count[:, 0]

    for lengths, entries in memory.save_points[rows.slots].permute(1, 2, 0) if rows.has_prefill else ():
        due = (lengths > past) & (lengths <= rows.seq_lens)
        run_to((lengths - past).where(due, done))
        memory.states[entries[due]] = states[due]
    run_to(sizes if counts is None else counts)
    if update_state:
        memory.states[rows.slots[real]] = states[real]
    return out.flatten(1).to(qkv.dtype)


def _block(q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Rows are on the last axis but one."""
    log = log.cumsum(-2)
    since_start, between, last = log.exp(), (log - log.mT).clamp(max=0).exp().tril(), log[..., -1:, :]
    errors = rate * (v - since_start * (k @ state))
    updates = torch.linalg.solve_triangular(rate * (k @ k.mT) * between, errors, upper=False, unitriangular=True)
    mixed = since_start * (q @ state) + ((q @ k.mT) * between) @ updates
    return mixed, last.exp() * state + (k * (last - log).exp()).mT @ updates


@triton.jit
def _gates(gates: Value, live: Value, decays: Value, HEADS: tl.constexpr) -> tuple[Value, Value]:
    """The rate, and the decay's logarithm. Both are 0 where a row is not live, which leaves the state as it is."""
    rate = tl.sigmoid(tl.load(gates, mask=live, other=0.0).to(tl.float32))
    raw = tl.load(gates + HEADS, mask=live, other=0.0).to(tl.float32) + tl.load(decays + HEADS)
    # Softplus. The series keeps the digits that adding 1 would lose.
    small = tl.exp(-tl.abs(raw))
    soft = tl.maximum(raw, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.where(live, rate, 0.0), tl.where(live, tl.load(decays) * soft, 0.0)


@triton.jit
def _in_state(wanted: Value, lane: Value, column: Value, K: tl.constexpr, V: tl.constexpr) -> Value:
    return (lane < tl.where(wanted, K, 0))[:, None] & (column < V)[None, :]


@triton.jit
def _inverse_norms(rows: Value) -> Value:
    return tl.rsqrt(tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1) + _EPS)


@triton.jit
def _rounded(x: Value, PRECISION: tl.constexpr) -> Value:
    """To the nearest tf32. Tensor cores cut the last bits off, and errors that are all of one sign add up."""
    if PRECISION == "tf32":
        near = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, near, x)  # the carry would turn a NaN into a zero
    return x


@triton.jit
def _product(a: Value, b: Value, PRECISION: tl.constexpr) -> Value:
    return tl.dot(_rounded(a, PRECISION), _rounded(b, PRECISION), input_precision=PRECISION)


@triton.jit
def _inverse(lower: Value, BT: tl.constexpr, PRECISION: tl.constexpr) -> Value:
    """Of the identity plus a strictly lower matrix, by doubling the size of the inverted diagonal blocks."""
    apart = tl.arange(0, BT)[:, None] ^ tl.arange(0, BT)[None, :]
    inverse = tl.where(apart == 0, 1.0, 0.0) - tl.where(apart == 1, lower, 0.0)
    for level in tl.static_range(1, 6):
        if 1 << level < BT:
            corner = _product(inverse, tl.where(apart >> level == 1, lower, 0.0), PRECISION)
            inverse -= _product(corner, inverse, PRECISION)
    return inverse


@triton.jit(do_not_specialize_on_alignment=["slots", "cu_seqlens_q"])
def _delta_rule(
    qkv: Value, gates: Value, decays: Value, out: Value, states: Value, save_points: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, counts: Value, gate_stride: Value, scale: Value,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KEEP: tl.constexpr,
    MARKS: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds some columns of one head's state. It takes `BT` rows at a time."""
    follow(PDL)
    segment, head = tl.program_id(0), tl.program_id(1)
    lane, column = tl.arange(0, BK), tl.program_id(2) * BV + tl.arange(0, BV)
    slot, start = tl.load(slots + segment), tl.load(cu_seqlens_q + segment)
    size = tl.load(cu_seqlens_q + segment + 1) - start
    past = tl.load(seq_lens + segment) - size
    if counts is not None:
        size = tl.load(counts + segment)
    states += (head * K + lane[:, None]) * V + column[None, :]
    own = states + slot.to(tl.int64) * HEADS * K * V
    state = tl.load(own, mask=_in_state((slot != 0) & (past > 0), lane, column, K, V), other=0.0)

    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    query_at = head // (HEADS // KEY_HEADS) * K + lane
    key_at, value_at, out_at = KEY_HEADS * K + query_at, 2 * KEY_HEADS * K + head * V + column, head * V + column
    if BT == 1:
        for place in range(0, size):
            row = (start + place).to(tl.int64)
            rate, log = _gates(gates + row * gate_stride + head, place < size, decays + head, HEADS)
            q = tl.load(qkv + row * CHANNELS + query_at, mask=lane < K, other=0.0).to(tl.float32)
            k = tl.load(qkv + row * CHANNELS + key_at, mask=lane < K, other=0.0).to(tl.float32)
            v = tl.load(qkv + row * CHANNELS + value_at, mask=column < V, other=0.0).to(tl.float32)
            k *= tl.rsqrt(tl.sum(k * k) + _EPS)
            state *= tl.exp(log)
            state += k[:, None] * (rate * (v - tl.sum(k[:, None] * state, 0)))[None, :]
            mixed = tl.sum(q[:, None] * state, 0) * (scale * tl.rsqrt(tl.sum(q * q) + _EPS))
            tl.store(out + row * HEADS * V + out_at, mixed, mask=column < V)
    else:
        step, done = tl.arange(0, BT), size * 0
        for mark in range(MARKS + 1):  # the rows up to each mark, and then the rest
            cut = tl.load(save_points + (slot * MARKS + mark) * 2, mask=mark < MARKS, other=0) - past
            entry = tl.load(save_points + (slot * MARKS + mark) * 2 + 1, mask=mark < MARKS, other=0)
            due = (cut > 0) & (cut <= size)
            stop = tl.where(mark < MARKS, tl.where(due, cut, done), size)
            for first in range(done, stop, BT):
                block, live = (start + first + step).to(tl.int64), first + step < stop
                rates, logs = _gates(gates + block * gate_stride + head, live, decays + head, HEADS)
                source = qkv + block[:, None] * CHANNELS
                in_keys, in_values = live[:, None] & (lane < K)[None, :], live[:, None] & (column < V)[None, :]
                qs = tl.load(source + query_at[None, :], mask=in_keys, other=0.0)
                ks = tl.load(source + key_at[None, :], mask=in_keys, other=0.0)
                vs = tl.load(source + value_at[None, :], mask=in_values, other=0.0).to(tl.float32)
                # The large products are in the model's dtype. So norms are applied after them, and round nothing.
                q_norms, k_norms, before = scale * _inverse_norms(qs)[:, None], _inverse_norms(ks), state.to(qs.dtype)

                last, logs = tl.sum(logs), tl.cumsum(logs, 0)
                since_start = tl.exp(logs)[:, None]
                between = tl.exp(tl.where(step[:, None] >= step[None, :], logs[:, None] - logs[None, :], -1e30))
                between *= k_norms[None, :]
                overlap = (rates * k_norms)[:, None] * tl.dot(ks, tl.trans(ks), input_precision="ieee") * between
                inverse = _inverse(tl.where(step[:, None] > step[None, :], overlap, 0.0), BT, PRECISION)
                recalled = since_start * k_norms[:, None] * tl.dot(ks, before, input_precision="ieee")
                updates = _product(inverse, rates[:, None] * (vs - recalled), PRECISION)
                scores = tl.dot(qs, tl.trans(ks), input_precision="ieee") * between
                outs = since_start * tl.dot(qs, before, input_precision="ieee") + _product(scores, updates, PRECISION)
                tl.store(out + block[:, None] * HEADS * V + out_at[None, :], q_norms * outs, mask=in_values)
                faded = (ks * (k_norms * tl.exp(last - logs))[:, None]).to(ks.dtype)
                state = tl.dot(tl.trans(faded), updates.to(ks.dtype), tl.exp(last) * state, input_precision="ieee")
            tl.store(states + entry.to(tl.int64) * HEADS * K * V, state, mask=_in_state(due, lane, column, K, V))
            done = stop
    if KEEP:
        tl.store(own, state, mask=_in_state(slot != 0, lane, column, K, V))


def delta_rule_triton(
    qkv: Tensor,
    gates: Tensor,
    decays: Tensor,
    rows: BatchMetadata,
    memory: RecurrentState,
    update_state: bool,
    counts: Tensor | None = None,
) -> Tensor:
    _, heads, key_dim, value_dim = memory.states.shape
    # A commit's rows are few on average, however wide its round.
    in_blocks = counts is None and (rows.has_prefill or not 0 < rows.query_len <= _ONE_BY_ONE)
    # Row by row, a warp that has its columns to itself needs no barrier. A single row is bound by memory instead.
    columns, warps = (128, 8) if in_blocks else (64, 2) if rows.query_len == 1 else (32, 1)
    out, columns = qkv.new_empty(len(qkv), heads * value_dim), min(max(next_power_of_2(value_dim), 16), columns)
    launch(
        _delta_rule, (len(rows.slots), heads, ceil_div(value_dim, columns)),
        qkv, gates, decays, out, memory.states, memory.save_points, rows.slots, rows.cu_seqlens_q, rows.seq_lens,
        counts,
        gates.stride(0), key_dim**-0.5,
        KEY_HEADS=(qkv.shape[1] - heads * value_dim) // (2 * key_dim), HEADS=heads, K=key_dim, V=value_dim,
        KEEP=update_state,
        MARKS=memory.save_points.shape[1] if rows.has_prefill else 0,
        BT=_TRITON_BLOCK if in_blocks else 1,
        BK=max(next_power_of_2(key_dim), 16), BV=columns, PRECISION="ieee" if qkv.dtype == torch.float32 else "tf32",
        num_warps=warps, num_stages=1,
    )  # fmt: skip
    return out


delta_rule = twins(delta_rule_torch, delta_rule_triton)
