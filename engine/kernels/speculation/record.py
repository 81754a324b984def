"""Record a step's rows for the learner. Each sampled request has a tape, which holds a run of its positions."""

from typing import NamedTuple

from torch import Tensor

from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import BatchMetadata

NO_TAPE = -1


class Tapes(NamedTuple):
    by_slot: Tensor  # [slots, 2] int32: the slot's tape or `NO_TAPE`, and the position that the tape starts at
    tokens: Tensor  # [tapes, length] int32
    states: Tensor  # [tapes, length, (aux layers + 1) * hidden_size]: the auxiliary hidden states, then the last one


def record_torch(tokens: Tensor, aux_hidden: Tensor, hidden: Tensor, metadata: BatchMetadata, tapes: Tapes) -> None:
    """As with KV, nothing undoes a rejected draft's row: the next round overwrites it."""
    tape, start = tapes.by_slot[metadata.token_slots].unbind(1)
    offset = metadata.positions - start
    kept = (tape != NO_TAPE) & (offset >= 0) & (offset < tapes.tokens.shape[1])
    places = (tape[kept], offset[kept])
    aux_states, last_states = tapes.states.tensor_split([aux_hidden.shape[1]], dim=2)
    tapes.tokens[places] = tokens[kept]
    aux_states[places] = aux_hidden[kept].to(aux_states.dtype)
    last_states[places] = hidden[kept].to(last_states.dtype)


@triton.jit
def _copy_row(source: Value, destination: Value, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for first in range(0, SIZE, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(source + column, mask=column < SIZE).to(tl.float32)
        tl.store(destination + column, values.to(destination.dtype.element_ty), mask=column < SIZE)


@triton.jit(do_not_specialize_on_alignment=["token_slots", "positions", "tokens"])
def _record(
    by_slot: Value, tape_tokens: Value, tape_states: Value, token_slots: Value, positions: Value, tokens: Value,
    aux_hidden: Value, hidden: Value, hidden_stride: Value,
    LENGTH: tl.constexpr, AUX_SIZE: tl.constexpr, HIDDEN_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(token_slots + row)
    tape = tl.load(by_slot + 2 * slot)
    offset = tl.load(positions + row) - tl.load(by_slot + 2 * slot + 1)
    if (tape >= 0) & (offset >= 0) & (offset < LENGTH):
        place = tape.to(tl.int64) * LENGTH + offset
        states = tape_states + place * (AUX_SIZE + HIDDEN_SIZE)
        tl.store(tape_tokens + place, tl.load(tokens + row))
        _copy_row(aux_hidden + row * AUX_SIZE, states, AUX_SIZE, BLOCK)
        _copy_row(hidden + row * hidden_stride, states + AUX_SIZE, HIDDEN_SIZE, BLOCK)


def record_triton(tokens: Tensor, aux_hidden: Tensor, hidden: Tensor, metadata: BatchMetadata, tapes: Tapes) -> None:
    launch(
        _record, (len(tokens),), *tapes, metadata.token_slots, metadata.positions, tokens,
        aux_hidden.contiguous(), hidden, hidden.stride(0),
        LENGTH=tapes.tokens.shape[1], AUX_SIZE=aux_hidden.shape[1], HIDDEN_SIZE=hidden.shape[1], BLOCK=2048,
    )  # fmt: skip


record = twins(record_torch, record_triton)
