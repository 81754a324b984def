"""The training loop. The learning rate follows the clock, so it decays to 0 on a machine of any speed."""

import random
import time
from typing import Any

import torch

from engine.errors import ConfigError
from engine.train.conversations import Conversation
from engine.train.corpus import SAVE_EVERY, progress_bar
from engine.train.store import Store
from engine.train.student import Predictions, Student
from engine.train.teacher import Teacher, TrainingBatch, batches

_BATCH_TOKENS = {"cuda": 12288, "cpu": 1024}
_WARM_UP_STEPS = 20
_DECAY_FRACTION = 0.8  # the learning rate falls linearly over this last part of the time


class Fit:
    def __init__(self, student: Student, teacher: Teacher, saved: dict[str, Any] | None) -> None:
        self.student = student
        self.teacher = teacher
        self.steps = 0
        self.seconds = 0.0
        self._peak_learning_rate = 0.07 * student.spec.hidden_size**-0.5
        # Muon is for the linear layers. Norms, convolutions and tables of embeddings take AdamW.
        linear_weights = {module.weight for module in student.modules() if isinstance(module, torch.nn.Linear)}
        matrices = [parameter for parameter in student.parameters() if parameter in linear_weights]
        others = [parameter for parameter in student.parameters() if parameter not in linear_weights]
        self._optimizers = [
            torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0),
        ]
        if saved is not None:
            self.steps = saved["steps"]
            self.seconds = saved["seconds"]
            student.load_state_dict(saved["weights"])
            for optimizer, state in zip(self._optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(state)

    def save(self, store: Store) -> None:
        if not all(each.isfinite().all() for each in self.student.parameters()):
            raise ConfigError(
                f"training diverged by step {self.steps}, so its last save is kept; the same command resumes from there"
            )
        content = {
            "steps": self.steps,
            "seconds": self.seconds,
            "vocabulary": self.teacher.vocabulary.tolist(),
            "weights": self.student.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }
        store.save("state", content)

    def run(self, conversations: list[Conversation], seconds: float, store: Store) -> None:
        """Train until `seconds` have been spent on it, counting earlier runs."""
        rng = random.Random(f"{store.config.seed} {self.steps}")
        stream = batches(conversations, _BATCH_TOKENS[self.teacher.device.type], rng)
        start = time.monotonic() - self.seconds
        last_save = self.seconds
        last_shown = 0.0
        with progress_bar("Training", seconds, self.seconds) as bar:
            try:
                while self.seconds < seconds:
                    batch = self.teacher.teach(next(stream))
                    warm_up = (self.steps + 1) / _WARM_UP_STEPS
                    decay = (1 - self.seconds / seconds) / _DECAY_FRACTION
                    predictions = self._learn(batch, self._peak_learning_rate * min(warm_up, 1, decay))
                    self.steps += 1
                    self.seconds = time.monotonic() - start
                    if self.seconds - last_shown > 1:
                        last_shown = self.seconds
                        accuracy = batch.agreement(predictions.features, predictions.rows)
                        bar.set_postfix_str(f"step {self.steps}, accuracy {accuracy:.0%}", refresh=False)
                        bar.update(min(self.seconds, seconds) - bar.n)
                    if self.seconds - last_save > SAVE_EVERY:
                        self.save(store)
                        last_save = self.seconds
            finally:
                self.save(store)

    def _learn(self, batch: TrainingBatch, learning_rate: float) -> Predictions:
        """Take one optimizer step. Return the first set of predictions, for the progress bar."""
        if not self.steps:
            self.student.calibrate(batch)
        with torch.autocast("cuda", torch.bfloat16, enabled=self.teacher.device.type == "cuda"):
            predictions = self.student.predict(batch)
        loss = self.student.loss(batch, predictions) / batch.in_reply.sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        return predictions[0]
