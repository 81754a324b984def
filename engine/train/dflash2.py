"""Training DFlash 2, and saving it in the z-lab layout. It starts as DFlash: what it adds has no effect at first."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from engine.drafts.dflash2 import ARCHITECTURE
from engine.train.batch import TrainingBatch
from engine.train.config import TrainConfig
from engine.train.dflash import DFlashStudent
from engine.train.fusion import fused
from engine.train.labels import Labels, likeliest_columns
from engine.train.shape import ModelShape
from engine.train.student import Export, Predictions

# The sizes of the published drafts.
_NUM_TAPS = 2
_GROUP_SIZE = 16
_TOP_K = 16
_DEFAULT_SELECTOR_RANK = 256

# Above temperature 0, a draft's scores compete with the noise that the target will add to its own. A draft is less sure
# than its target, so its scores are flatter, and the noise sways it too easily. They are saved this much steeper.
SHARPENING = 1.45
_SMOOTHING = 0.5  # the least chance that D-PACE gives a draft, so that those after a wrong one still learn


class _Convolutions(nn.Module):
    """Those of a sublayer's input and of its output."""

    def __init__(self, hidden_size: int, group_size: int, block_size: int) -> None:
        super().__init__()
        self._block_size = block_size
        self._num_groups = hidden_size // group_size
        identity = torch.zeros(2, _NUM_TAPS, hidden_size)
        identity[:, 0] = 1
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = nn.Linear(hidden_size, 2 * _NUM_TAPS * self._num_groups, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        dynamic = self.kernel_projection(x).view(-1, self._block_size, 2, _NUM_TAPS, self._num_groups, 1)
        return self._convolve(sublayer(self._convolve(x, dynamic, 0)), dynamic, 1)

    def _convolve(self, x: Tensor, dynamic: Tensor, side: int) -> Tensor:
        blocks = x.unflatten(2, (self._num_groups, -1)).flatten(0, 1).unflatten(0, (-1, self._block_size))
        base = self.base_kernel[side].view(_NUM_TAPS, self._num_groups, -1)
        out = (base[0] + dynamic[:, :, side, 0]) * blocks
        for tap in range(1, _NUM_TAPS):
            earlier = nn.functional.pad(blocks[:, :-tap], (0, 0, 0, 0, tap, 0))
            out = out + (base[tap] + dynamic[:, :, side, tap]) * earlier
        return out.view_as(x)


class _Codebook(nn.Module):
    """A table, plus a projection of the target's LM head, through which rare tokens learn from those like them."""

    def __init__(self, vocab_size: int, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(vocab_size, rank))
        self.projection = nn.Linear(hidden_size, rank, bias=False)

    def forward(self, head: Tensor) -> Tensor:
        return self.table + self.projected(head)

    def projected(self, head: Tensor) -> Tensor:
        columns = (head @ self.projection.weight.to(head.dtype).T).float()
        return _standardized(columns) * self.table.shape[1] ** -0.25


@fused
def _standardized(columns: Tensor) -> Tensor:
    centred = columns - columns.mean(0)
    return centred * (centred.square().mean(0) + 1e-12).rsqrt()


class _Selector(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.predecessor = _Codebook(vocab_size, hidden_size, rank)
        self.successor = _Codebook(vocab_size, hidden_size, rank)
        self.hidden_projection = nn.Linear(hidden_size, rank, bias=False)
        nn.init.zeros_(self.hidden_projection.weight)

    def forward(self, features: Tensor, previous: Tensor, candidates: Tensor, head: Tensor) -> Tensor:
        """What it adds to the logits of `candidates`, [..., k], which follow the tokens in `previous`."""
        codebooks = (self.predecessor(head), self.successor(head))
        return _edges(self.hidden_projection(features), previous, candidates, *codebooks)

    def export(self, head: Tensor) -> dict[str, Tensor]:
        return {
            "predecessor_codebook": self.predecessor(head).detach(),
            "successor_codebook": self.successor(head).detach(),
            "hidden_projection.weight": self.hidden_projection.weight.detach(),
        }


@fused
def _edges(projected: Tensor, previous: Tensor, candidates: Tensor, predecessor: Tensor, successor: Tensor) -> Tensor:
    query = nn.functional.embedding(previous, predecessor) * projected
    return (nn.functional.embedding(candidates, successor) * query[..., None, :]).sum(-1)


@fused
def _log_probabilities(features: Tensor, head: Tensor, columns: Tensor, edges: Tensor) -> Tensor:
    """Among the candidates, which are the head's `columns`."""
    return ((head[columns] * features[..., None, :]).sum(-1) + edges).log_softmax(-1)


class DFlash2Student(DFlashStudent):
    label_temperature = 1.0

    def __init__(self, target: ModelShape, config: TrainConfig) -> None:
        super().__init__(target, config)
        self._group_size = math.gcd(_GROUP_SIZE, target.hidden_size)
        self._rank = config.selector_rank or _DEFAULT_SELECTOR_RANK
        self._top_k = min(_TOP_K, target.vocab_size)
        for layer in self.layers:
            for name in ("attention_conv", "mlp_conv"):
                layer[name] = _Convolutions(target.hidden_size, self._group_size, self.block_size)
        self.candidate_selector = _Selector(target.vocab_size, target.hidden_size, self._rank)

    @torch.no_grad()
    def start_from(self, tensors: dict[str, Tensor], head: Tensor) -> None:
        super().start_from(tensors, head)
        self.norm.weight.div_(SHARPENING)
        # A DFlash draft has no selector. In a DFlash 2 one, each codebook is the sum of its table and its projection.
        if "candidate_selector.hidden_projection.weight" in tensors:
            for codebook in (self.candidate_selector.predecessor, self.candidate_selector.successor):
                codebook.table.sub_(codebook.projected(head))

    def run_layer(self, layer: Any, hidden: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        hidden = hidden + layer.attention_conv(attend, layer.input_layernorm(hidden))
        return hidden + layer.mlp_conv(lambda x: self.mlp(layer, x), layer.post_attention_layernorm(hidden))

    def loss(self, batch: TrainingBatch, labels: Labels, predictions: list[Predictions]) -> Tensor:
        """Adds the selector's loss among each position's candidates, given the true token before."""
        ((features, rows, weights),) = predictions
        logits = labels.logits(features)
        # As in serving a sampled request, noise now and then makes a candidate of an unlikely token.
        noise = -torch.empty(len(logits), 1, logits.shape[2], device=logits.device).exponential_().log()
        columns = likeliest_columns(logits, noise, self._top_k)
        candidates = labels.tokens[columns]
        edges = self.candidate_selector(features, batch.tokens.gather(1, rows), candidates, labels.whole_head)
        log_q = _log_probabilities(features, labels.head, columns, edges)
        is_next = candidates == batch.tokens.roll(-1, 1).gather(1, rows)[..., None]
        weights = self._worth((log_q.detach().exp() * is_next).sum(-1), weights > 0)
        cross_entropy = -(labels.probabilities(rows, columns) * log_q).sum(-1)
        return labels.loss(features, logits, rows, weights) + (cross_entropy * weights).sum()

    def _worth(self, chances: Tensor, counted: Tensor) -> Tensor:
        """D-PACE's weights: how many accepted tokens hang on each draft, if `chances` are those of being right."""
        smoothed = (_SMOOTHING + (1 - _SMOOTHING) * chances) * counted
        survival = smoothed.view(-1, self.block_size - 1).cumprod(1)
        return survival.flip(1).cumsum(1).flip(1).view_as(chances) / 2

    def export(self, head: Tensor, vocabulary: Tensor) -> Export:
        export = super().export(head, vocabulary)
        export.config["architectures"] = [ARCHITECTURE]
        export.config["dflash_config"] |= {
            "conv_kernel_size": _NUM_TAPS,
            "conv_group_size": self._group_size,
            "selector_rank": self._rank,
            "selector_top_k": self._top_k,
        }
        prefix = "candidate_selector."
        tensors = {name: tensor for name, tensor in export.tensors.items() if not name.startswith(prefix)}
        tensors |= {prefix + name: tensor for name, tensor in self.candidate_selector.export(head).items()}
        tensors["norm.weight"] = tensors["norm.weight"] * SHARPENING  # the head and the selector both read this norm
        return export._replace(tensors=tensors)
