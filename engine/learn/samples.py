"""The sample of recent traffic: tokens with the target's hidden states, in fixed memory on the shard's device."""

import random
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.layers.norm import RMSNorm
from engine.shard.learning import SAMPLE_DTYPE, LearningSizes
from engine.train.batch import TrainingBatch

_OPENING_LENGTH = 8
_MIN_PIECE = 32


class Span(NamedTuple):
    """Consecutive tokens of one request."""

    first_row: int
    length: int
    num_prompt_rows: int  # the leading rows that predict no token of the reply
    from_start: bool  # whether it starts at position 0

    @property
    def num_reply_rows(self) -> int:
        return self.length - 1 - self.num_prompt_rows


class Ring:
    """A range of rows, in which new spans displace the oldest."""

    def __init__(self, first_row: int, num_rows: int) -> None:
        self.spans: deque[Span] = deque()
        self.num_reply_rows = 0
        self.has_wrapped = False
        self._first_row = first_row
        self._end = first_row + num_rows
        self._next_row = first_row

    def make_room(self, length: int) -> list[Span]:
        """Returns the spans that this displaces. Their rows stay whole until the next span is written."""
        displaced = []
        if self._next_row + length > self._end:
            displaced += self._evict(self._end)
            self._next_row = self._first_row
            self.has_wrapped = True
        return displaced + self._evict(self._next_row + length)

    def add(self, length: int, num_prompt_rows: int, from_start: bool) -> Span:
        self.make_room(length)
        span = Span(self._next_row, length, num_prompt_rows, from_start)
        self.spans.append(span)
        self.num_reply_rows += span.num_reply_rows
        self._next_row += length
        return span

    def _evict(self, end: int) -> list[Span]:
        evicted = []
        while self.spans and self._next_row <= self.spans[0].first_row < end:
            evicted.append(self.spans.popleft())
            self.num_reply_rows -= evicted[-1].num_reply_rows
        return evicted


class Samples:
    def __init__(self, sizes: LearningSizes, final_norm: RMSNorm, device: torch.device) -> None:
        num_rows = _OPENING_LENGTH + sizes.training_tokens + sizes.held_out_tokens
        self.training = Ring(_OPENING_LENGTH, sizes.training_tokens)
        self.held_out = Ring(_OPENING_LENGTH + sizes.training_tokens, sizes.held_out_tokens)
        has_bfloat16 = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
        self.compute_dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        self.num_added = 0
        """Reply rows that have ever been added for training."""
        self._tokens = torch.zeros(num_rows, dtype=torch.int32, device=device)
        self._states = torch.zeros(num_rows, sizes.state_size, dtype=SAMPLE_DTYPE, device=device)
        # The next batch: each token's row here, and the batch's `starts` and `in_reply`.
        self._layout = torch.zeros(3, sizes.slice_rows, sizes.row_length, dtype=torch.int32, device=device)
        self._final_norm = final_norm
        # A draft learns to rest its attention on a text's first tokens. The prefix cache keeps most requests from
        # computing those, so the first rows hold one request's, which go before any piece that lacks its own.
        self._has_opening = False
        self._rng = random.Random(0)

    def add(self, tokens: Tensor, states: Tensor, num_prompt_rows: int, from_start: bool, held_out: bool) -> None:
        if held_out:
            self._move_to_training(self.held_out.make_room(len(tokens)))
        span = (self.held_out if held_out else self.training).add(len(tokens), num_prompt_rows, from_start)
        self._write(span.first_row, tokens, states)
        if not held_out:
            self.num_added += span.num_reply_rows
            if from_start and len(tokens) >= _OPENING_LENGTH:
                self._write(0, tokens[:_OPENING_LENGTH], states[:_OPENING_LENGTH])
                self._has_opening = True

    def _move_to_training(self, displaced: list[Span]) -> None:
        """Text that has left the held-out rows is in no further trial, so it may be trained on."""
        for span in displaced:
            rows = slice(span.first_row, span.first_row + span.length)
            self.add(self._tokens[rows], self._states[rows], span.num_prompt_rows, span.from_start, held_out=False)

    def _write(self, first_row: int, tokens: Tensor, states: Tensor) -> None:
        self._tokens.narrow(0, first_row, len(tokens)).copy_(tokens)
        torch.nan_to_num(states, 0, 0, 0, out=self._states.narrow(0, first_row, len(tokens)))

    def choose_batch(self, ring: Ring) -> int:
        """Lay out the next batch from random spans, without waiting for the device. Returns its reply rows."""
        layout = np.zeros(self._layout.shape, np.int32)
        for rows, starts, in_reply in layout.transpose(1, 0, 2):
            end = 0
            for span, skipped, length, opening in self._pieces(ring, len(rows)):
                start = end
                first = start + opening
                end = first + length
                rows[start:first] = np.arange(opening)
                rows[first:end] = span.first_row + skipped + np.arange(length)
                starts[start:] = start
                in_reply[first + max(span.num_prompt_rows - skipped, 0) : end - 1] = 1
        host = torch.from_numpy(layout)
        self._layout.copy_(host.pin_memory() if self._layout.is_cuda else host, non_blocking=True)
        return int(layout[2].sum())

    def _pieces(self, ring: Ring, room: int) -> Iterator[tuple[Span, int, int, int]]:
        """To fill a row: spans, each with how many rows it skips, how many it gives, and its opening's length."""
        opening = _OPENING_LENGTH * self._has_opening
        while room >= _MIN_PIECE:
            span = self._rng.choice(ring.spans)
            if span.from_start and span.length <= room:
                yield span, 0, span.length, 0
                room -= span.length
                continue
            length = min(span.length, room - opening)
            # At least half of a cut piece is reply, if the span has that much.
            last_start = span.length - length
            skipped = self._rng.randint(min(max(span.num_prompt_rows - length // 2, 0), last_start), last_start)
            yield span, skipped, length, opening
            room -= opening + length

    def batch(self) -> TrainingBatch:
        """The batch that was last chosen. It can be captured in a graph."""
        rows, starts, in_reply = self._layout
        norm = self._final_norm
        hidden_size = len(norm.weight)
        states = self._states[rows].to(self.compute_dtype)
        aux_hidden, hidden = states.tensor_split([-hidden_size], dim=-1)
        features = torch.nn.functional.rms_norm(hidden.float(), (hidden_size,), eps=norm.eps) * norm.weight
        return TrainingBatch(self._tokens[rows].long(), starts, in_reply, aux_hidden, features.to(states.dtype))
