"""Training batches. They all have one shape, so that a step can be compiled once and captured in a CUDA graph."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from engine.train.conversations import Conversation

Rows = list[list[Conversation]]
"""Each row's conversations, which fill it exactly."""


class TrainingBatch(NamedTuple):
    """Rows of conversations laid end to end, with what the target computes on them."""

    tokens: Tensor  # [batch, length]
    starts: Tensor  # [batch, length]: the position at which each token's conversation starts
    in_reply: Tensor  # [batch, length]: whether the next token is part of a reply
    aux_hidden: Tensor  # [batch, length, aux layers * hidden_size]
    target_features: Tensor  # [batch, length, hidden_size]: the input of the target's LM head

    def ahead(self, origins: Tensor, distances: Tensor | int) -> tuple[Tensor, Tensor]:
        """The positions so far after `origins`, and whether each predicts a token of the same reply."""
        positions = (origins + distances).clamp(max=self.tokens.shape[1] - 1)
        counted = self.in_reply.gather(1, positions) * (self.starts.gather(1, positions) <= origins)
        return positions, counted


def pack(conversations: list[Conversation], num_rows: int, length: int, rng: random.Random) -> Iterator[Rows]:
    """Endless epochs. A row's last conversation is cut to fit; each epoch cuts different ones."""
    rows: Rows = [[]]
    room = length
    while True:
        for each in rng.sample(conversations, len(conversations)):
            kept = each.tokens[:room]
            rows[-1].append(Conversation(kept, each.prompt_length))
            room -= len(kept)
            if room:
                continue
            if len(rows) == num_rows:
                yield rows
                rows = []
            rows.append([])
            room = length


class ReplayBuffer:
    """The latest rows that the target has run. A target costs more than its draft, so each row serves several steps."""

    def __init__(self, first: TrainingBatch, max_bytes: int, max_batches: int) -> None:
        self._batch_size = len(first.tokens)
        num_batches = min(max_bytes // sum(part.nbytes for part in first), max_batches)
        self._capacity = max(num_batches, 1) * self._batch_size
        self._parts = [part.new_empty(self._capacity, *part.shape[1:]) for part in first]
        self._num_added = 0
        self._num_held = first.tokens.new_zeros(())  # on the device, where a captured step reads it
        self.add(first)

    @property
    def is_full(self) -> bool:
        return self._num_added >= self._capacity

    def add(self, batch: TrainingBatch) -> None:
        for held, part in zip(self._parts, batch, strict=True):
            held.narrow(0, self._num_added % self._capacity, self._batch_size).copy_(part)
        self._num_added += self._batch_size
        self._num_held.fill_(min(self._num_added, self._capacity))

    def draw(self) -> TrainingBatch:
        """A batch of random rows, all different."""
        order = torch.rand(self._capacity, device=self._num_held.device)
        is_held = torch.arange(self._capacity, device=order.device) < self._num_held
        rows = (order + is_held).topk(self._batch_size).indices
        return TrainingBatch(*(part.index_select(0, rows) for part in self._parts))
