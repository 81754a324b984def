"""What a shard needs to know of `--speculative-learn`: its sizes, and the interface that `engine.learn` implements."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Protocol

import torch
from torch import Tensor

from engine.drafts.held import DraftContent, HeldDraft
from engine.drafts.learnable import BLANK_WINDOW, History
from engine.drafts.replacement import unwrapped
from engine.integers import ceil_div
from engine.kernels.speculation.record import Tapes
from engine.parallel import ONE_RANK
from engine.protocol import LearningStats, StepPlan
from engine.shard.setup import ShardSetup
from engine.shard.step import Step

# The learner builds on the trainer, which runs an engine. So it lies above the shard, and is imported only if needed.
_LEARNER = "engine.learn.learner:Learner"

SAMPLE_DTYPE = torch.bfloat16
_ROW_LENGTH = {"cuda": BLANK_WINDOW, "cpu": 256}
_DEFAULT_TOKENS = {"cuda": 1 << 18, "cpu": 1 << 16}
_MAX_DEFAULT_SAMPLE_BYTES = 2 << 30
_MIN_ROWS = 16
_MAX_SLICE_ROWS = 4
_SLICE_WEIGHT_TOKENS = 1 << 35  # weights times tokens in one slice: about 8 ms on an H200
_UPDATE_TOKENS = {"cuda": 4096, "cpu": 512}
_MAX_LABEL_TOKENS = {"cuda": 16384, "cpu": 4096}
_UNROLLED_STEPS = 4
# In float32: the student, its gradient, momentum and average, and the best draft. Then the optimizer's temporaries, and
# in 16 bits a draft in transit and its loaded form.
_BYTES_PER_WEIGHT = 5 * 4 + 8 + 2 * 2


class Learner(Protocol):
    """On the first rank alone. No method raises because training failed."""

    tapes: Tapes
    version: int
    """Of its best draft."""

    def stats(self) -> LearningStats: ...

    def before_step(self, plan: StepPlan) -> None:
        """Called before the plan's admissions take over their slots. It never waits for the device."""

    def after_step(self) -> None:
        """May queue a slice of training behind the step. It never waits for the device."""

    def use_idle_time(self) -> bool:
        """Run one slice and wait for it. Returns false if there is nothing to do until more requests have run."""

    def export(self, into: DraftContent) -> None:
        """Write the best draft's trainable tensors and its shortlist."""

    def restart_from(self, draft: HeldDraft, version: int) -> None:
        """Another draft has been loaded, which takes the place of the best."""


@dataclass(frozen=True, kw_only=True)
class LearningSizes:
    row_length: int
    """The tokens in a row of a batch, and on a tape."""
    slice_rows: int
    slices_per_update: int
    num_tapes: int
    training_tokens: int
    held_out_tokens: int
    state_size: int
    label_tokens: int
    """How many frequent tokens the loss is computed over, for a draft that scores all."""
    total_bytes: int

    @classmethod
    def of(cls, setup: ShardSetup) -> "LearningSizes":
        assert setup.draft is not None
        source = unwrapped(setup.draft)
        spec = setup.target.spec
        device_type = setup.device_type
        row_length = _ROW_LENGTH[device_type]
        state_size = (1 + len(source.aux_layers)) * spec.hidden_size
        token_bytes = state_size * SAMPLE_DTYPE.itemsize + torch.int32.itemsize
        default_tokens = min(_DEFAULT_TOKENS[device_type], _MAX_DEFAULT_SAMPLE_BYTES // token_bytes)
        num_rows = max((setup.config.speculative_learn_tokens or default_tokens) // row_length, _MIN_ROWS)
        num_tapes = min(num_rows // 4, setup.config.group_requests)
        held_out_rows = min(num_rows // 8, 64)

        own_head_rows = source.files.config.get("draft_vocab_size") or 0
        num_weights = source.weight_bytes(ONE_RANK, torch.float32) // 4 - own_head_rows * spec.hidden_size
        slice_rows = min(max(_SLICE_WEIGHT_TOKENS // (num_weights * row_length), 1), _MAX_SLICE_ROWS)
        slice_rows = slice_rows if device_type == "cuda" else 1
        slice_tokens = slice_rows * row_length
        label_tokens = min(_MAX_LABEL_TOKENS[device_type], spec.vocab_size)

        layers = source.layers
        per_token = len(layers.attention) * _UNROLLED_STEPS * (40 * spec.hidden_size + 5 * layers.mlp.intermediate_size)
        # A draft with a shortlist learns over all of it, whatever `label_tokens` is.
        most_sampled = 2 * min(max(_MAX_LABEL_TOKENS.values()), spec.vocab_size)
        columns = own_head_rows if 0 < own_head_rows < spec.vocab_size else most_sampled
        activation_bytes = 2 * slice_tokens * (per_token + 4 * columns + spec.vocab_size)
        head_bytes = 6 * columns * spec.hidden_size
        if setup.ranks.attn_tp_group.size > 1:
            head_bytes += spec.vocab_size * spec.hidden_size * setup.dtype.itemsize
        sample_bytes = num_rows * row_length * token_bytes
        return cls(
            row_length=row_length,
            slice_rows=slice_rows,
            slices_per_update=ceil_div(_UPDATE_TOKENS[device_type], slice_tokens),
            num_tapes=num_tapes,
            training_tokens=(num_rows - num_tapes - held_out_rows) * row_length,
            held_out_tokens=held_out_rows * row_length,
            state_size=state_size,
            label_tokens=label_tokens,
            total_bytes=sample_bytes + _BYTES_PER_WEIGHT * num_weights + activation_bytes + head_bytes,
        )


def learning_bytes(setup: ShardSetup) -> int:
    """Only the first rank needs this much, but all ranks' KV pools are as small as its own."""
    return LearningSizes.of(setup).total_bytes if setup.config.speculative_learn else 0


def starts_blank(setup: ShardSetup) -> bool:
    """Whether nothing of use can be drafted at first. A suffix match can stand in even for a blank draft."""
    if setup.draft is None or not setup.config.speculative_learn or setup.config.speculative_suffix_min_match:
        return False
    return History.of(unwrapped(setup.draft).files).updates == 0


def start_learner(setup: ShardSetup, step: Step) -> Learner | None:
    """All ranks must call it together."""
    if not setup.config.speculative_learn:
        return None
    target = step.target
    head: Tensor = target.vocab_shard.gather_matrix(target.lm_head.weight)
    if setup.ranks.tp_group.rank:
        return None
    learner_class: Any = resolve_name(_LEARNER)
    return learner_class(setup, step, head)
