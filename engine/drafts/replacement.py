"""Puts other weights into a loaded draft, in place, so that its CUDA graphs stay valid.

The new weights are loaded as a second draft, which folds and packs them as the first one's were. Its tensors are then
copied over the first one's. So a draft method needs no code of its own for this.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.cache import KVPool
from engine.checkpoints.weights import Weights
from engine.drafts.base import DraftContext, Drafter, DraftSource
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.held import DraftContent, HeldDraft
from engine.errors import ConfigError
from engine.kernels.gemm.cpu import Deferred, Fp16Packed
from engine.layers.context import BuildContext, BuildOptions
from engine.models.decoder import Decoder

Write = Callable[[], object]


def unwrapped(draft: DraftSource | Drafter) -> Any:
    """The trained draft itself, or its source, without any suffix stand-in around it."""
    return getattr(draft, "trained", draft)


class Replacement(HeldDraft):
    """New weights for the `running` draft. It lends them its RoPE table, and any embedding and head that they lack."""

    def __init__(self, files: DraftFiles, content: DraftContent, running: Any, target: Decoder) -> None:
        super().__init__(files.folder, "the new draft", files.config, content)
        self._running = running
        self._target = target
        self._head = running.lm_head.weight, running.vocabulary
        if content.shortlist is not None:
            token_ids = content.shortlist.to(target.embedding.device, torch.int32)
            self._head = target.vocab_shard.own_rows(target.lm_head.weight, token_ids), token_ids

    def gather_head(self) -> None:
        """Call before `prepare`. It is the only collective, and allocates nothing, so no rank is left waiting."""
        if self.content.shortlist is not None:
            self._target.vocab_shard.group.all_reduce(self._head[0])

    @contextmanager
    def open(self, options: BuildOptions) -> Iterator[BuildContext]:
        tables = {layer.spec.rope: layer.cos_sin for layer in self._running.kv_pool.layers}
        with super().open(options) as build:
            yield BuildContext(build.weights, options, _rope_tables=tables)

    def read_embedding(self, weights: Weights, hidden_size: int, target: Decoder) -> Tensor:
        if "embed_tokens.weight" not in weights:
            return self._running.embedding
        return weights.take("embed_tokens.weight", target.spec.vocab_size, hidden_size)

    def read_head(self, weights: Weights, hidden_size: int, target: Decoder) -> tuple[Tensor, Tensor | None]:
        if "lm_head.weight" not in weights:
            return self._head
        size = len(self._running.lm_head.weight)
        token_ids = self._read_d2t(weights, size, target.spec.vocab_size) if "d2t" in weights else None
        return weights.take("lm_head.weight", size, hidden_size), token_ids

    def prepare(self, source: Any, context: DraftContext) -> list[Write]:
        """The writes that would replace the running draft's weights. Raises `ConfigError` if none would."""
        source = copy.copy(source)
        source.files = self
        return list(self._writes(self._running, source.load(context), set()))

    def _writes(self, old: Any, new: Any, seen: set[int]) -> Iterator[Write]:
        if old is new or isinstance(new, KVPool | DraftFiles):
            return
        if isinstance(new, Tensor):
            yield from self._tensor_writes(old, new)
        elif isinstance(new, list | tuple):
            for pair in zip(old, new, strict=True):
                yield from self._writes(*pair, seen)
        elif not hasattr(new, "__dict__"):
            if old != new:  # a graph holds such a value as a constant
                raise ConfigError(f"{self.name} has {new!r:.40} where the running one has {old!r:.40}")
        elif id(new) not in seen:
            seen.add(id(new))
            attributes = vars(old)
            for name, value in vars(new).items():
                if _is_opaque(value) or _is_opaque(attributes[name]):
                    yield partial(attributes.__setitem__, name, value)
                else:
                    yield from self._writes(attributes[name], value, seen)

    def _tensor_writes(self, old: Tensor, new: Tensor) -> Iterator[Write]:
        if old is not self._target.embedding and old is not self._target.lm_head.weight:
            yield partial(old.copy_, new.view(old.shape))
        elif not torch.equal(old, new):
            raise ConfigError(f"{self.name} has its own embedding or head, where the running one shares the model's")


def _is_opaque(value: object) -> bool:
    """A weight that is packed for a CPU cannot be written to. There are no graphs there, so it is replaced whole."""
    return isinstance(value, Fp16Packed | Deferred) or (isinstance(value, Tensor) and value.is_mkldnn)
