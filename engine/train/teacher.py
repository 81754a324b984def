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
from engine.metadata import PREFILL_KINDS, BatchMetadata, PageTables
from engine.models.decoder import Decoder
from engine.train.conversations import Conversation

_PAGE_SIZE = 16
# Acceptance depends mostly on the likeliest tokens, so the labels are sharpened to focus a small draft on those.
_LABEL_TEMPERATURE = 0.7


class TrainingBatch(NamedTuple):
    tokens: Tensor  # [batch, length]
    aux_hidden: Tensor  # [batch, length, aux layers * hidden_size]
    labels: Tensor  # [batch, length, hidden_size]: the head's rows, weighted by the target's next-token probabilities
    in_reply: Tensor  # [batch, length]: whether that next token is part of the reply
    embedding: Tensor  # the target's embedding matrix
    head: Tensor  # the rows of the target's LM head that this batch trains on
    head_tokens: Tensor  # their ids
    target_features: (
        Tensor  # [batch, length, hidden_size]: the input of the target's head, over the labels' temperature
    )

    def loss(self, features: Tensor, rows: Tensor, weights: Tensor | float) -> Tensor:
        """A surrogate for the cross-entropy with the target's `rows`. It has the same gradient, but another value.

        That gradient is the difference of two expected rows of the head, so no logits are kept for the backward pass.
        """
        with torch.no_grad():
            rows = rows.clamp(max=self.tokens.shape[1] - 1)
            error = _expected_row(features, self.head).float() - self.labels.take_along_dim(rows[..., None], dim=1)
            gradient = error * (weights * self.in_reply.gather(1, rows))[..., None]
        return (features * gradient).sum()

    def probabilities_among(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The target's distribution after each of its `rows`, given that the token is one of the head's `columns`."""
        features = self.target_features.take_along_dim(rows[..., None], dim=1)
        return torch.einsum("...kh,...h->...k", self.head[columns], features).float().softmax(-1)

    @torch.no_grad()
    def agreement(self, features: Tensor, rows: Tensor) -> float:
        """How often the likeliest token under `features` is the one that follows the row."""
        rows = rows.clamp(max=self.tokens.shape[1] - 1)
        predicted = self.head_tokens[(features.to(self.head.dtype) @ self.head.T).argmax(-1)]
        counted = self.in_reply.gather(1, rows)
        return float(((predicted == self.tokens.roll(-1, 1).gather(1, rows)) * counted).sum() / counted.sum())


def _expected_row(features: Tensor, head: Tensor) -> Tensor:
    """The mean of the head's rows, weighted by their tokens' probabilities."""
    return (features.to(head.dtype) @ head.T).softmax(-1) @ head


def most_frequent_tokens(conversations: list[Conversation], vocab_size: int, count: int) -> list[int]:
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
        self.target = target
        self.device = target.embedding.device
        self._num_pages = 0
        self._num_slots = 0
        self.vocabulary = torch.tensor(vocabulary, device=self.device)
        rare_tokens = sorted(set(range(target.spec.vocab_size)) - set(vocabulary))
        self._rare_tokens = torch.tensor(rare_tokens, dtype=torch.int64, device=self.device)
        # Subtracting one vector from every row of the head leaves the softmax unchanged, and reduces rounding error.
        self._mean_row = target.lm_head.weight[self.vocabulary].float().mean(0)

    @torch.no_grad()
    def teach(self, conversations: list[Conversation]) -> TrainingBatch:
        """Pad the conversations to one length, and run the target on them."""
        batch_size = len(conversations)
        pages_each = ceil_div(max(len(each.tokens) for each in conversations), _PAGE_SIZE)
        length = pages_each * _PAGE_SIZE
        padded = np.zeros((2, batch_size, length), np.int32)
        for row, each in enumerate(conversations):
            padded[0, row, : len(each.tokens)] = each.tokens
            padded[1, row, each.prompt_length - 1 : len(each.tokens) - 1] = 1
        tokens, in_reply = torch.from_numpy(padded).to(self.device)

        hidden, aux_hidden = self.target(tokens.flatten(), self._prefill_metadata(batch_size, pages_each))
        # Each batch also trains on a sample of the rare tokens. Otherwise the draft could favour them when it is served
        # with the target's whole head. The sample is about a sixth of the vocabulary's size, in multiples of 64.
        num_rare = len(self.vocabulary) // 384 * 64
        sampled_rare = self._rare_tokens[torch.randperm(len(self._rare_tokens), device=self.device)[:num_rare]]
        head_tokens = torch.cat([self.vocabulary, sampled_rare])
        head = (self.target.lm_head.weight[head_tokens] - self._mean_row).to(hidden.dtype)
        features = self.target.lm_head.norm(hidden).view(batch_size, length, -1) / _LABEL_TEMPERATURE
        labels = _expected_row(features, head)
        aux_hidden = aux_hidden.view(batch_size, length, -1)
        return TrainingBatch(tokens, aux_hidden, labels, in_reply, self.target.embedding, head, head_tokens, features)

    def _prefill_metadata(self, batch_size: int, pages_each: int) -> BatchMetadata:
        """Give each conversation a slot and its own pages, and grow the pools if they have too few."""
        num_pages = batch_size * pages_each
        if num_pages > self._num_pages:
            self._num_pages = num_pages
            self.target.kv_pool.allocate(num_pages, _PAGE_SIZE)
        if 1 + batch_size > self._num_slots:  # a prefill from position 0 ignores the state that its slot holds
            self._num_slots = 1 + batch_size
            self.target.state_pool.allocate(self._num_slots, num_saved=0, max_round_rows=1)
        counting = torch.arange(num_pages + 1, dtype=torch.int32, device=self.device)
        # Slots start at 1, because the rows of slot 0 are padding and would reach no expert. Its table is never read.
        slots = 1 + counting[:batch_size]
        page_ids = counting[:-1].view(batch_size, pages_each)
        page_tables = PageTables(counting.new_zeros(1 + batch_size), torch.cat([page_ids[:1], page_ids]), _PAGE_SIZE)
        length = pages_each * _PAGE_SIZE
        cu_seqlens_q = counting[: batch_size + 1] * length
        return build_metadata(slots, page_tables, PREFILL_KINDS, batch_size * length, cu_seqlens_q)
