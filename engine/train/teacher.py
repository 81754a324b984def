"""Batches of conversations, with what the target computes on them."""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.backend import ceil_div
from engine.kernels.rows import Paging, locate
from engine.models.base import Target
from engine.train.conversations import Conversation

_PAGE = 16
# Acceptance turns on the likeliest tokens, so a small draft should spend itself on those.
_LABEL_TEMPERATURE = 0.7


class Lesson(NamedTuple):
    tokens: Tensor  # [batch, length]
    taps: Tensor  # [batch, length, taps * width]
    labels: Tensor  # [batch, length, width]: the head's rows, averaged under the target's next-token distribution
    in_reply: Tensor  # [batch, length]: whether that next token is part of the reply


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
    def __init__(self, target: Target, vocabulary: list[int]) -> None:
        self.target, self.device, self._pages = target, target.embedding.device, 0
        self.vocabulary = torch.tensor(vocabulary, device=self.device)
        rows = target.head.weight[self.vocabulary].float()
        # Softmax ignores a vector added to every row, and without it the rows lose less to rounding.
        self.head = (rows - rows.mean(0)).to(target.embedding.dtype)

    def expected_row(self, features: Tensor) -> Tensor:
        """The head's rows, averaged under the softmax of these features."""
        return (features.to(self.head.dtype) @ self.head.T).softmax(-1) @ self.head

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
            for attention in self.target.attentions:
                attention.allocate(self._pages, _PAGE)
        numbers = torch.arange(count * pages + 1, dtype=torch.int32, device=self.device)
        paging = Paging(numbers.new_zeros(count), numbers[:-1].view(count, pages), _PAGE)
        rows = locate(numbers[:count], paging, count * length, numbers[: count + 1] * length)
        hidden, taps = self.target(tokens.flatten(), rows)
        labels = self.expected_row(self.target.head.features(hidden) / _LABEL_TEMPERATURE)
        return Lesson(tokens, taps.view(count, length, -1), labels.view(count, length, -1), in_reply)

    def loss(self, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Stands in for the weighted cross-entropy with the target: its gradient is the same, its value is not.

        That gradient is the difference of the two expected rows, so no logits are kept for the backward pass.
        """
        with torch.no_grad():
            gradient = (self.expected_row(features).float() - labels) * weights[..., None]
        return (features * gradient).sum()

    @torch.no_grad()
    def agreement(self, features: Tensor, tokens: Tensor, weights: Tensor) -> float:
        """How often the likeliest token under `features` is the one in `tokens`."""
        guesses = self.vocabulary[(features.to(self.head.dtype) @ self.head.T).argmax(-1)]
        return float(((guesses == tokens) * weights).sum() / weights.sum())
