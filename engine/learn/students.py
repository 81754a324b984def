"""A served draft as one of `train-draft`'s students, and back."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from engine.drafts.dflash import DFlashSource
from engine.drafts.dflash2 import DFlash2Source
from engine.errors import ConfigError
from engine.models.spec import ModelSpec
from engine.train.batch import TrainingBatch
from engine.train.config import TrainConfig
from engine.train.dflash import DFlashStudent
from engine.train.dflash2 import SHARPENING, DFlash2Student
from engine.train.eagle3 import Eagle3Student
from engine.train.shape import ModelShape
from engine.train.student import Student

_ANCHOR_STRIDE = 4
_NUM_CANDIDATES = 16
_FC_RMS = 0.03


class _Table(nn.Module):
    """A DFlash 2 codebook as it is served, without the projection through which a new one learns."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros_like(like))

    def forward(self, head: Tensor) -> Tensor:
        return self.table


def make_student(source: Any, target: ModelSpec) -> Student:
    """With the served draft's sizes and options, and random weights."""
    layers = source.layers
    attention = layers.attention[0]
    shape = ModelShape(
        vocab_size=target.vocab_size,
        hidden_size=layers.hidden_size,
        intermediate_size=layers.mlp.intermediate_size,
        num_layers=target.num_layers,
        num_heads=attention.num_heads,
        num_kv_heads=attention.num_kv_heads,
        head_dim=attention.head_dim,
        norm_eps=layers.norm.eps,
        rope_theta=attention.rope.parameters["rope_theta"],
        max_positions=target.max_positions,
    )
    student = _block_student(source, shape) if isinstance(source, DFlashSource) else _eagle3_student(source, shape)
    student.aux_layers = source.aux_layers
    student.fc = nn.Linear(len(source.aux_layers) * target.hidden_size, layers.hidden_size, bias=False)
    student.rope_table = cache(attention.rope.table)
    _check_shapes(student, source.files.content.trainable.tensors, source.files.name)
    return student


def _eagle3_student(source: Any, shape: ModelShape) -> Student:
    config = source.files.config
    student = Eagle3Student(shape, TrainConfig(out="."))
    new_norm = student.new_norm if config.get("fc_norm") else nn.Identity
    student.fc_norm = nn.ModuleList(new_norm() for _ in source.aux_layers)
    student.norms_residual = bool(config.get("norm_before_residual"))
    student.passes_normed_output = bool(config.get("norm_output"))
    return student


def _block_student(source: DFlashSource, shape: ModelShape) -> Student:
    sizes: dict[str, Any] = {"out": ".", "num_layers": len(source.layers.attention), "block_size": source.block_size}
    student: DFlashStudent
    if isinstance(source, DFlash2Source):
        student = DFlash2Student(shape, TrainConfig(algorithm="dflash2", selector_rank=source.selector_rank, **sizes))
        selector: Any = student.candidate_selector
        selector.predecessor = _Table(selector.predecessor.table)
        selector.successor = _Table(selector.successor.table)
    else:
        student = DFlashStudent(shape, TrainConfig(algorithm="dflash", **sizes))
    student.mask_token = source.mask_token
    student.tap_scale = torch.ones(len(source.aux_layers) * shape.hidden_size)
    return student


def _parameter_name(student: Student, stored: str) -> str:
    if "_codebook" in stored:
        return stored.partition("_codebook")[0] + ".table"
    return stored.replace("layers.0.", "midlayer.") if isinstance(student, Eagle3Student) else stored


def _check_shapes(student: Student, tensors: dict[str, Tensor], name: str) -> None:
    stored = {_parameter_name(student, key): tensor.shape for key, tensor in tensors.items()}
    ours = {key: parameter.shape for key, parameter in student.named_parameters()}
    for key in sorted(stored.keys() | ours.keys()):
        if stored.get(key) != ours.get(key):
            raise ConfigError(f"--speculative-learn cannot train {name}, whose {key} is unlike train-draft's")


@torch.no_grad()
def load_weights(student: Student, tensors: dict[str, Tensor]) -> None:
    """In place."""
    for stored, tensor in tensors.items():
        student.get_parameter(_parameter_name(student, stored)).copy_(tensor)
    if isinstance(student, DFlashStudent):
        # The hidden states that `fc` reads differ greatly in size. One learning rate suits its columns only if that
        # is taken out of them.
        weight = student.fc.weight
        student.tap_scale.copy_((weight.square().mean(0).sqrt() / _FC_RMS).clamp(min=1e-12))
        weight /= student.tap_scale
    if isinstance(student, DFlash2Student):
        student.norm.weight.div_(SHARPENING)


@torch.no_grad()
def store_weights(student: Student, tensors: dict[str, Tensor]) -> None:
    """The inverse of `load_weights`."""
    for stored, tensor in tensors.items():
        parameter = student.get_parameter(_parameter_name(student, stored))
        if stored == "fc.weight" and isinstance(student, DFlashStudent):
            tensor.copy_(parameter * student.tap_scale)
        elif stored == "norm.weight" and isinstance(student, DFlash2Student):
            tensor.copy_(parameter * SHARPENING)
        else:
            tensor.copy_(parameter)


@torch.no_grad()
def count_accepted(
    student: Student, batch: TrainingBatch, embedding: Tensor, head: Tensor, vocabulary: Tensor | None
) -> Tensor:
    """[2]: how many drafts of greedy chains equal the tokens that were served, up to the first miss; and of how many.

    A chain starts at each row of a reply, or for a block draft at every few. `vocabulary` names the rows of `head`.
    """
    next_tokens = batch.tokens.roll(-1, 1)
    hits = []
    counted = []
    for features, rows, weights in _chains(student, batch, embedding):
        logits = features.to(head.dtype) @ head.T
        if isinstance(student, DFlash2Student):
            scores, columns = logits.topk(min(_NUM_CANDIDATES, len(head)))
            candidates = columns if vocabulary is None else vocabulary[columns].long()
            scores = scores + student.candidate_selector(features, batch.tokens.gather(1, rows), candidates, head)
            guesses = candidates.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
        else:
            guesses = logits.argmax(-1) if vocabulary is None else vocabulary[logits.argmax(-1)]
        hits.append(guesses == next_tokens.gather(1, rows))
        counted.append(weights > 0)
    is_counted = torch.stack(counted).int().cumprod(0)
    return torch.stack([(torch.stack(hits).int().cumprod(0) * is_counted).sum(), is_counted.sum()])


def _chains(student: Student, batch: TrainingBatch, embedding: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each position of a chain, as `Student.predict` gives it, but from the same rows every time."""
    if not isinstance(student, DFlashStudent):
        return list(student.predict(batch, embedding))
    batch_size, length = batch.tokens.shape
    stride = max(_ANCHOR_STRIDE, student.block_size // 2)
    anchors = torch.arange(1, length, stride, device=embedding.device).expand(batch_size, -1).contiguous()
    features = student(batch, embedding, anchors)
    return [(features[:, :, 1 + offset], *batch.ahead(anchors, offset)) for offset in range(student.block_size - 1)]
