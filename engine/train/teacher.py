"""Batches of conversations, with what the target computes on them."""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.attention.slot_mapping import build_metadata
from engine.metadata import PREFILL_KINDS, PageTables
from engine.models.decoder import Decoder
from engine.train.conversations import Conversation

_PAGE = 16
# Acceptance turns on the likeliest tokens, so a small draft should spend itself on those.
_LABEL_TEMPERATURE = 0.7


class Lesson(NamedTuple):
    tokens: Tensor  # [batch, length]
    aux_hidden: Tensor  # [batch, length, taps * width]
    labels: Tensor  # [batch, length, width]: the head's rows, averaged under the target's next-token distribution
    in_reply: Tensor  # [batch, length]: whether that next token is part of the reply
    embedding: Tensor  # the target's table
    head: Tensor  # some rows of the target's head
    head_tokens: Tensor  # their ids

    def loss(self, features: Tensor, rows: Tensor, weights: Tensor | float) -> Tensor:
        """Stands in for the cross-entropy with the target's `rows`: its gradient is the same, its value is not.

        That gradient is the difference of two expected rows of the head, so no logits are kept for the backward pass.
        """
        with torch.no_grad():
            rows = rows.clamp(max=self.tokens.shape[1] - 1)
            error = _expected_row(features, self.head).float() - self.labels.take_along_dim(rows[..., None], dim=1)
            gradient = error * (weights * self.in_reply.gather(1, rows))[..., None]
        return (features * gradient).sum()

    @torch.no_grad()
    def agreement(self, features: Tensor, rows: Tensor) -> float:
        """How often the likeliest token under `features` is the one that follows the row."""
        rows = rows.clamp(max=self.tokens.shape[1] - 1)
        guessed = self.head_tokens[(features.to(self.head.dtype) @ self.head.T).argmax(-1)]
        counted = self.in_reply.gather(1, rows)
        return float(((guessed == self.tokens.roll(-1, 1).gather(1, rows)) * counted).sum() / counted.sum())


def _expected_row(features: Tensor, head: Tensor) -> Tensor:
    return (features.to(head.dtype) @ head.T).softmax(-1) @ head


def commonest_tokens(conversations: list[Conversation], vocab_size: int, count: int) -> list[int]:
    counts = Counter(chain.from_iterable(each.tokens[each.prompt_length :] for each in conversations))
    return sorted(sorted(range(vocab_size), key=lambda token: -counts[token])[:count])


def batches(conversations: list[Conversation], tokens: int, rng: random.Random) -> Iterator[list[Conversation]]:
    """Endless epochs. A batch's conversations are of similar length, and hold about `tokens` with their padding."""
    while True:
        epoch: list[list[Conversation]] = [[]]
        for each in sorted(conversations, key=lambda each: len(each.tokens) + 48 * rng.random()):
            if epoch[-1] and (len(epoch[-1]) + 1) * len(each.tokens) > tokens:
                epoch.append([])
            epoch[-1].append(each)
        yield from rng.sample(epoch, len(epoch))


class Teacher:
    def __init__(self, target: Decoder, vocabulary: list[int]) -> None:
        self.target, self.device, self._pages = target, target.embedding.device, 0
        self.vocabulary = torch.tensor(vocabulary, device=self.device)
        others = sorted(set(range(target.spec.vocab_size)) - set(vocabulary))
        self._others = torch.tensor(others, dtype=torch.int64, device=self.device)
        # Softmax ignores a vector added to every row, and without it the rows lose less to rounding.
        self._centre = target.lm_head.weight[self.vocabulary].float().mean(0)

    @torch.no_grad()
    def teach(self, conversations: list[Conversation]) -> Lesson:
        count, pages = len(conversations), ceil_div(max(len(each.tokens) for each in conversations), _PAGE)
        length = pages * _PAGE
        padded = np.zeros((2, count, length), np.int32)
        for row, each in enumerate(conversations):
            padded[0, row, : len(each.tokens)] = each.tokens
            padded[1, row, each.prompt_length - 1 : len(each.tokens) - 1] = 1
        tokens, in_reply = torch.from_numpy(padded).to(self.device)

        if count * pages > self._pages:
            self._pages = count * pages
            self.target.kv_pool.allocate(self._pages, _PAGE)
        numbers = torch.arange(count * pages + 1, dtype=torch.int32, device=self.device)
        # Slot 0 is the pad rows', which reach no expert.
        page_tables = PageTables(
            numbers.new_zeros(1 + count), numbers[:-1].view(count, pages).repeat(2, 1)[count - 1 :], _PAGE
        )
        rows = build_metadata(
            1 + numbers[:count], page_tables, PREFILL_KINDS, count * length, numbers[: count + 1] * length
        )
        hidden, taps = self.target(tokens.flatten(), rows)
        # A few rare tokens in each batch keep the draft from favouring them when it is served with the whole head.
        rare = torch.randperm(len(self._others), device=self.device)[: len(self.vocabulary) // 384 * 64]
        head_tokens = torch.cat([self.vocabulary, self._others[rare]])
        head = (self.target.lm_head.weight[head_tokens] - self._centre).to(hidden.dtype)
        labels = _expected_row(self.target.lm_head.norm(hidden) / _LABEL_TEMPERATURE, head)
        taps, labels = taps.view(count, length, -1), labels.view(count, length, -1)
        return Lesson(tokens, taps, labels, in_reply, self.target.embedding, head, head_tokens)
