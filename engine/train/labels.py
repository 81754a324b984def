"""The target's next-token distributions, which a draft learns, over a sample of the vocabulary."""

import math

import torch
from torch import Tensor

from engine.layers.vocabulary import LMHead
from engine.train.batch import TrainingBatch
from engine.train.fusion import fused

# Acceptance depends mostly on the likeliest tokens, so the labels are sharpened to focus a small draft on those.
LABEL_TEMPERATURE = 0.7
_ALIGNMENT = 64
_GROUP_SIZE = 32
_MIN_GROUPS = 128


class SampledHead:
    """The target's LM head, of which each step uses the frequent tokens, those of its batch, and some others.

    Without those others, the draft could favour rare tokens when it is served with the whole head.
    """

    def __init__(self, lm_head: LMHead, vocabulary: list[int], softcap: float | None) -> None:
        self.weight = lm_head.weight
        self.vocabulary = torch.tensor(vocabulary, device=self.weight.device)
        self.softcap = softcap
        # Subtracting one vector from every row of the head leaves the softmax unchanged, and reduces rounding error.
        self.mean_row = self.weight[self.vocabulary].float().mean(0)
        vocab_size = len(self.weight)
        self._size = min(math.ceil(len(vocabulary) * 7 / 6 / _ALIGNMENT) * _ALIGNMENT, vocab_size)
        self._is_frequent = torch.zeros(vocab_size, device=self.weight.device).index_fill_(0, self.vocabulary, 1)

    def set_vocabulary(self, tokens: Tensor) -> None:
        """As many frequent tokens as before. It works in place, so that a captured step follows."""
        self.vocabulary.copy_(tokens)
        self._is_frequent.zero_().index_fill_(0, tokens, 1)

    def sample(self, batch_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Token ids in random order, and for each, the log of how many tokens it stands for."""
        is_needed = self._is_frequent.index_fill(0, batch_tokens.flatten(), 1)
        priority = torch.rand_like(is_needed) + is_needed + self._is_frequent
        tokens = priority.topk(self._size).indices
        num_needed = is_needed.sum()
        share = (len(is_needed) - num_needed) / (self._size - num_needed).clamp(min=1)
        return tokens, share.clamp(min=1).log() * (1 - is_needed[tokens])


class Labels:
    """Of one batch. A column is an index among the sampled tokens."""

    @torch.no_grad()
    def __init__(self, batch: TrainingBatch, head: SampledHead, temperature: float = LABEL_TEMPERATURE) -> None:
        features = batch.target_features
        self.whole_head = head.weight
        self.tokens, self._log_shares = head.sample(batch.tokens)
        self.head = (head.weight[self.tokens] - head.mean_row).to(features.dtype)
        offsets = None if head.softcap is None else (features.float() @ head.mean_row)[..., None]
        self._probabilities = _sharpened(features @ self.head.T, offsets, head.softcap, temperature, self._log_shares)
        self._expected_rows = self._probabilities @ self.head

    @torch.no_grad()
    def use_draft_head(self, rows: Tensor) -> None:
        """For a draft with a fixed head of its own. `rows` are that head's, for the sampled tokens."""
        self.head = rows.to(self.head.dtype)
        self._expected_rows = self._probabilities @ self.head

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        """A draft's, without a gradient."""
        return features.to(self.head.dtype) @ self.head.T

    def loss(self, features: Tensor, logits: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """A surrogate for the cross-entropy with the target's `rows`. It has the same gradient, but another value.

        That gradient is the difference of two expected rows of the head, so no logits are kept for the backward pass.
        """
        with torch.no_grad():
            expected = _softmax(logits, self._log_shares) @ self.head
        return _surrogate(features, expected, self._expected_rows, rows, weights)

    def probabilities(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The target's, after each of its `rows`, [batch, n], for the tokens in `columns`, [batch, n, k]."""
        places = rows[..., None] * len(self.tokens) + columns
        with_shares = self._probabilities.flatten(1).gather(1, places.flatten(1)).view_as(columns)
        return with_shares * (-self._log_shares).exp()[columns]


def likeliest_columns(logits: Tensor, noise: Tensor, k: int) -> Tensor:
    """Nearly the top `k` of the sum. In a wide head only the best of each small group competes, for speed."""
    num_groups, rest = divmod(logits.shape[-1], _GROUP_SIZE)
    if rest or num_groups < _MIN_GROUPS:
        return (logits + noise).topk(min(k, logits.shape[-1])).indices
    best, places = _best_of_groups(logits, noise)
    groups = best.topk(k, sorted=False).indices
    return groups * _GROUP_SIZE + places.gather(-1, groups)


@fused
def _best_of_groups(logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    best, places = (logits + noise).unflatten(-1, (-1, _GROUP_SIZE)).max(-1)
    return best, places.to(torch.uint8)


@fused
def _sharpened(
    logits: Tensor, offsets: Tensor | None, softcap: float | None, temperature: float, log_shares: Tensor
) -> Tensor:
    """`offsets` is what centring the head took from each row's logits. Only a cap depends on it."""
    scaled = logits.float()
    if offsets is not None and softcap is not None:
        scaled = ((scaled + offsets) / softcap).tanh() * softcap
    return (scaled / temperature + log_shares).softmax(-1).to(logits.dtype)


@fused
def _softmax(logits: Tensor, log_shares: Tensor) -> Tensor:
    return (logits + log_shares).softmax(-1).to(logits.dtype)


@fused
def _surrogate(features: Tensor, expected: Tensor, labels: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    error = expected.float() - labels.gather(1, rows[..., None].expand_as(expected))
    return (features * error * weights[..., None]).sum()
