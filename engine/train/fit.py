"""The training loop. The learning rate follows the clock, so it decays to 0 on a machine of any speed."""

import random
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import ConfigError
from engine.integers import ceil_div, next_power_of_2
from engine.models.decoder import Decoder
from engine.train.batch import ReplayBuffer, TrainingBatch, pack
from engine.train.conversations import Conversation
from engine.train.corpus import SAVE_EVERY, progress_bar
from engine.train.fusion import Replayed
from engine.train.labels import Labels, SampledHead
from engine.train.muon import Muon
from engine.train.store import Store
from engine.train.student import Student
from engine.train.teacher import Teacher

_BATCH_TOKENS = {"cuda": 12288, "cpu": 1024}
_MIN_ROW_LENGTH = {"cuda": 1024, "cpu": 128}
_MAX_REPLAY_BYTES = {"cuda": 8 << 30, "cpu": 256 << 20}
_STEPS_PER_TAUGHT_BATCH = 4
LEARNING_RATE = 0.07  # over the square root of the hidden size
TABLE_RATE_FACTOR = 10  # a table's entries are near 1, and most of its rows get a gradient only now and then
WEIGHT_DECAY = 0.05
_INIT_DRAFT_RATE = 0.4  # of the peak, with `--init-draft`: the whole rate would undo much of what that draft knows
_WARM_UP_STEPS = 20
_DECAY_FRACTION = 0.8  # the learning rate falls linearly over this last part of the time


class Fit:
    def __init__(self, student: Student, target: Decoder, vocabulary: list[int], saved: dict[str, Any] | None) -> None:
        self.student = student
        self.head = SampledHead(target.lm_head, vocabulary, target.spec.logit_softcap)
        self.steps = 0
        self.seconds = 0.0
        self._target = target
        self._device = target.embedding.device
        self._accuracy = torch.zeros((), device=self._device)
        self._optimizers = _make_optimizers(student, self._device)
        if saved is not None:
            self.steps = saved["steps"]
            self.seconds = saved["seconds"]
            student.load_state_dict(saved["weights"])
            for optimizer, state in zip(self._optimizers, saved["optimizers"], strict=True):
                # The settings stay this run's, since they depend on the device.
                optimizer.load_state_dict(optimizer.state_dict() | {"state": state["state"]})

    def save(self, store: Store) -> None:
        if not all(each.isfinite().all() for each in self.student.parameters()):
            raise ConfigError(
                f"training diverged by step {self.steps}, so its last save is kept; the same command resumes from there"
            )
        content = {
            "steps": self.steps,
            "seconds": self.seconds,
            "vocabulary": self.head.vocabulary.tolist(),
            "weights": self.student.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }
        store.save("state", content)

    def run(self, conversations: list[Conversation], seconds: float, store: Store) -> None:
        """Train until `seconds` have been spent on it, counting earlier runs. Compiling is not counted."""
        if self.seconds >= seconds:
            return
        taught, epoch_batches = self._teach(conversations, random.Random(f"{store.config.seed} {self.steps}"))
        first = next(taught)
        if not self.steps:
            self.student.calibrate(first)
        replay = ReplayBuffer(first, _replay_bytes(self._device), epoch_batches)
        update = Replayed(lambda: self._update(replay.draw()), self._device)
        peak = _INIT_DRAFT_RATE if store.config.init_draft else 1
        start = time.monotonic() - self.seconds
        last_save = self.seconds
        last_shown = 0.0
        with progress_bar("Training", seconds, self.seconds) as bar:
            try:
                while self.seconds < seconds:
                    if not replay.is_full or self.steps % _STEPS_PER_TAUGHT_BATCH == 0:
                        replay.add(next(taught))
                    warm_up = (self.steps + 1) / _WARM_UP_STEPS
                    decay = (1 - self.seconds / seconds) / _DECAY_FRACTION
                    was_warm = update.is_warm
                    self._learn(update, peak * min(warm_up, 1, decay))
                    self.steps += 1
                    if not was_warm:
                        start = time.monotonic() - self.seconds
                    self.seconds = time.monotonic() - start
                    if self.seconds - last_shown > 1:
                        last_shown = self.seconds
                        bar.set_postfix_str(f"step {self.steps}, accuracy {float(self._accuracy):.0%}", refresh=False)
                        bar.update(min(self.seconds, seconds) - bar.n)
                    if self.seconds - last_save > SAVE_EVERY:
                        self.save(store)
                        last_save = self.seconds
            finally:
                self.save(store)

    def _teach(self, conversations: list[Conversation], rng: random.Random) -> tuple[Iterator[TrainingBatch], int]:
        """Endless batches that the target has run, and how many make an epoch."""
        lengths = [len(each.tokens) for each in conversations]
        length = max(next_power_of_2(max(lengths)), _MIN_ROW_LENGTH[self._device.type])
        num_rows = ceil_div(_BATCH_TOKENS[self._device.type], length)
        teacher = Teacher(self._target, num_rows * length)
        return map(teacher.teach, pack(conversations, num_rows, length, rng)), ceil_div(sum(lengths), num_rows * length)

    def _learn(self, update: Replayed, share: float) -> None:
        """Take one step, at this share of the peak learning rate."""
        rate = share * LEARNING_RATE * self.student.spec.hidden_size**-0.5
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(rate * group.get("rate_factor", 1))
        update()

    def _update(self, batch: TrainingBatch) -> None:
        """Reads no device value, so that it can be captured."""
        with torch.autocast("cuda", torch.bfloat16, enabled=self._device.type == "cuda", cache_enabled=False):
            predictions = self.student.predict(batch, self._target.embedding)
        labels = Labels(batch, self.head, self.student.label_temperature)
        loss = self.student.loss(batch, labels, predictions) / batch.in_reply.sum().clamp(min=1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        # One row of the batch is enough for the progress bar.
        features, rows, weights = (part[0].detach() for part in predictions[0])
        is_right = labels.tokens[labels.logits(features).argmax(1)] == batch.tokens[0].roll(-1)[rows]
        self._accuracy.lerp_((is_right * weights).sum() / weights.sum().clamp(min=1e-6), 0.1)


def _make_optimizers(student: Student, device: torch.device) -> list[torch.optim.Optimizer]:
    """Muon is for the linear layers. Norms, convolutions and tables with a row for each token take AdamW."""
    linear_weights = {module.weight for module in student.modules() if isinstance(module, nn.Linear)}
    matrices: list[Tensor] = [parameter for parameter in student.parameters() if parameter in linear_weights]
    others = [parameter for parameter in student.parameters() if parameter not in linear_weights]
    # Saved state is matched to parameters by their order, in which the tables come last.
    groups: list[dict[str, Any]] = [
        {"params": [each for each in others if each.ndim != 2]},
        {"params": [each for each in others if each.ndim == 2], "rate_factor": TABLE_RATE_FACTOR},
    ]
    on_gpu = device.type == "cuda"
    # Learning rates are tensors, so that a captured step reads their present values.
    groups = [group | {"lr": torch.zeros((), device=device)} for group in groups]
    return [
        Muon(matrices, torch.zeros((), device=device), WEIGHT_DECAY),
        torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=on_gpu, capturable=on_gpu),
    ]


def _replay_bytes(device: torch.device) -> int:
    limit = _MAX_REPLAY_BYTES[device.type]
    return min(limit, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else limit
