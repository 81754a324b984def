"""A draft checkpoint that is held in memory, so that it loads whatever has become of its folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.checkpoints.quantization import Quantization, read_quantization
from engine.checkpoints.weights import Weights
from engine.drafts.checkpoint import DraftFiles, read_shortlist
from engine.layers.context import BuildContext, BuildOptions
from engine.models import architecture_of
from engine.models.decoder import Decoder

FROZEN_TENSORS = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")
"""Those with a row for each token of the target, which learning leaves as they are."""


class DraftContent(NamedTuple):
    tensors: dict[str, Tensor]
    shortlist: Tensor | None = None  # [tokens] int64

    @property
    def trainable(self) -> "DraftContent":
        tensors = {name: self.tensors[name] for name in sorted(self.tensors) if name not in FROZEN_TENSORS}
        return DraftContent(tensors, self.shortlist)

    @property
    def parts(self) -> list[Tensor]:
        return [*self.tensors.values(), *([] if self.shortlist is None else [self.shortlist])]

    def with_parts(self, parts: list[Tensor]) -> "DraftContent":
        return DraftContent(dict(zip(self.tensors, parts, strict=False)), None if self.shortlist is None else parts[-1])


def read_content(files: DraftFiles, vocab_size: int) -> DraftContent:
    """The tensors stay mapped from their files, and so outlive a deletion of the folder."""
    weights = Weights(files.folder, torch.float32, torch.device("cpu"))
    tensors = {name: weights.peek(name) for name in sorted(weights.names)}
    ids = None if "lm_head.weight" in tensors else read_shortlist(files.folder)
    return DraftContent(tensors, None if ids is None else files.check_shortlist(torch.tensor(ids), vocab_size).long())


class HeldWeights(Weights):
    def __init__(
        self, folder: Path, tensors: dict[str, Tensor], options: BuildOptions, quantization: Quantization | None
    ) -> None:
        self._tensors = tensors
        self._is_on_gpu = any(each.is_cuda for each in tensors.values())
        super().__init__(folder, options.dtype, options.device, quantization)

    def _open(self) -> Iterator[tuple[str, Callable[[str], Tensor]]]:
        return ((name, self._tensors.__getitem__) for name in self._tensors)

    def _check_finite(self, name: str, tensor: Tensor) -> Tensor:
        """Those on a GPU are the learner's, which has checked them. Another check would wait for the device."""
        return tensor if self._is_on_gpu else super()._check_finite(name, tensor)


class HeldDraft(DraftFiles):
    def __init__(self, folder: Path, name: str, config: dict[str, Any], content: DraftContent) -> None:
        self.folder = folder
        self.name = name
        self.config = config
        self.content = content
        self.speculators_type = config.get("speculators_model_type")
        self.architecture = str(self.speculators_type or architecture_of(config))
        self.quantization = read_quantization(config, folder, name)
        self._tensor_names = frozenset(content.tensors)

    @classmethod
    def of(cls, files: DraftFiles, vocab_size: int) -> "HeldDraft":
        return cls(files.folder, files.name, files.config, read_content(files, vocab_size))

    @contextmanager
    def open(self, options: BuildOptions) -> Iterator[BuildContext]:
        with HeldWeights(self.folder, self.content.tensors, options, self.quantization).exactly() as weights:
            yield BuildContext(weights, options)

    def read_head(self, weights: Weights, hidden_size: int, target: Decoder) -> tuple[Tensor, Tensor | None]:
        if self.content.shortlist is not None:
            token_ids = self.content.shortlist.to(weights.device, torch.int32)
            return target.vocab_shard.embed(target.lm_head.weight, token_ids), token_ids
        if "lm_head.weight" in weights:
            return super().read_head(weights, hidden_size, target)
        return target.vocab_shard.gather_matrix(target.lm_head.weight), None
