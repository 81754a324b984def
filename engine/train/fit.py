"""The training loop. Its schedule follows the clock, so it ends annealed whatever the machine's speed."""

import random
import time
from typing import Any

import torch

from engine.errors import ConfigError
from engine.train.conversations import Conversation
from engine.train.corpus import SAVE_EVERY, progress_bar
from engine.train.store import Store
from engine.train.student import Guesses, Student
from engine.train.teacher import Lesson, Teacher, batches

_BATCH_TOKENS = {"cuda": 12288, "cpu": 1024}
_WARM_UP_STEPS = 20


class Fit:
    def __init__(self, student: Student, teacher: Teacher, saved: dict[str, Any] | None) -> None:
        self.student, self.teacher, self.steps, self.seconds = student, teacher, 0, 0.0
        self._peak_rate = 0.07 * student.spec.hidden_size**-0.5
        matrices, norms = ([each for each in student.parameters() if each.ndim == ndim] for ndim in (2, 1))
        self._optimizers = [
            torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(norms, betas=(0.9, 0.95), weight_decay=0),
        ]
        if saved is not None:
            self.steps, self.seconds = saved["steps"], saved["seconds"]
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
        """Train until `seconds` have gone on it, over all runs."""
        rng = random.Random(f"{store.config.seed} {self.steps}")
        stream = batches(conversations, _BATCH_TOKENS[self.teacher.device.type], rng)
        began, saved, shown = time.monotonic() - self.seconds, self.seconds, 0.0
        with progress_bar("Training", seconds, self.seconds) as bar:
            try:
                while self.seconds < seconds:
                    lesson = self.teacher.teach(next(stream))
                    rate = self._peak_rate * min(
                        (self.steps + 1) / _WARM_UP_STEPS, 1, (1 - self.seconds / seconds) / 0.8
                    )
                    guesses = self._learn(lesson, rate)
                    self.steps, self.seconds = self.steps + 1, time.monotonic() - began
                    if self.seconds - shown > 1:
                        shown = self.seconds
                        right = lesson.agreement(guesses.features, guesses.rows)
                        bar.set_postfix_str(f"step {self.steps}, guesses right {right:.0%}", refresh=False)
                        bar.update(min(self.seconds, seconds) - bar.n)
                    if self.seconds - saved > SAVE_EVERY:
                        self.save(store)
                        saved = self.seconds
            finally:
                self.save(store)

    def _learn(self, lesson: Lesson, rate: float) -> Guesses:
        """One update. Returns some of its guesses."""
        if not self.steps:
            self.student.calibrate(lesson)
        with torch.autocast("cuda", torch.bfloat16, enabled=self.teacher.device.type == "cuda"):
            guesses = self.student.guess(lesson)
        (torch.stack([lesson.loss(*each) for each in guesses]).sum() / lesson.in_reply.sum()).backward()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        return guesses[0]
