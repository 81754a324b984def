"""The learning loop: train for a while, try the result on held-out requests, and keep it if it is better."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from engine.drafts.held import FROZEN_TENSORS, DraftContent, HeldDraft
from engine.drafts.learnable import History, lineage
from engine.drafts.replacement import unwrapped
from engine.learn.directory import DraftDirectory
from engine.learn.recorder import Recorder
from engine.learn.samples import Samples
from engine.learn.slices import Budget, Stopwatch, Work
from engine.learn.students import store_weights
from engine.learn.training import Training
from engine.protocol import LearningStats, StepPlan
from engine.shard.learning import LearningSizes
from engine.shard.setup import ShardSetup
from engine.shard.step import Step
from engine.train.fit import LEARNING_RATE, WEIGHT_DECAY
from engine.train.fusion import unfused
from engine.transfer import Download

logger = logging.getLogger(__name__)

# A CPU's slice is far longer than a round, so there it learns only while idle.
_DEFAULT_SHARE = {"cuda": 0.05, "cpu": 0.0}
_UPDATES_PER_TRIAL = {"cuda": 64, "cpu": 24}
_MAX_TRIAL_BATCHES = {"cuda": 16, "cpu": 8}
_MIN_HELD_OUT_ROWS = 128
_MAX_EPOCHS = 16  # how often a sampled token is trained on, at most, on average
_MIN_GAIN = 0.005
_MAX_LOSS = 0.2  # a candidate that is worse by this much is not worth going on from
_NOISE = 0.01  # while a draft gets next to nothing right, its score is chance
_MAX_FAILURES = 3  # in a row
# As shares of `train-draft`'s learning rate, whose batches are larger.
_BLANK_RATE = 0.7
_TRAINED_RATE = {"cuda": 0.25, "cpu": 0.05}
_WARM_UP_UPDATES = 8
_UPDATES_AT_BLANK_RATE = 1000
_BLANK_WEIGHT_DECAY = 0.5  # a draft that began blank has seen little text, many times, and would learn it by heart


class DivergenceError(ArithmeticError):
    pass


class Learner:
    """Implements the protocol in `engine.shard.learning`."""

    def __init__(self, setup: ShardSetup, step: Step, head: Tensor) -> None:
        """`head` is the target's whole LM head."""
        assert setup.draft is not None
        assert step.drafter is not None
        config = setup.config
        source = unwrapped(setup.draft)
        device = head.device
        self._sizes = sizes = LearningSizes.of(setup)
        self._base: HeldDraft = source.files
        history = History.of(self._base)
        self.version = history.version
        self._num_updates = history.updates
        # A given draft may have learned elsewhere, from weights that are nothing to this directory.
        is_saved = self._base.folder.parent == Path(config.speculative_learn_dir or "").expanduser().resolve()
        self._targets = lineage(history if is_saved else History(), setup.target)
        self._peak_rate = LEARNING_RATE * source.layers.hidden_size**-0.5
        self.directory = DraftDirectory(config.speculative_learn_dir) if config.speculative_learn_dir else None
        if self.directory is not None:
            # Every save includes these, and the file that they are mapped from may be written over.
            tensors = self._base.content.tensors
            tensors |= {name: tensors[name].clone() for name in FROZEN_TENSORS if name in tensors}
        share = config.speculative_learn_share
        share = _DEFAULT_SHARE[device.type] if share is None else share
        with _training_mode():
            self.samples = Samples(sizes, step.target.lm_head.norm, device)
            self._recorder = Recorder(sizes, step.futures.page_tables.kv_lens, self.samples, share)
            self.training = Training(source, unwrapped(step.drafter), step.target, head, self.samples, sizes)
            if history.updates == 0:
                self.training.go_back()
            else:
                self.training.load(self._base.content.trainable)
        self.tapes = self._recorder.tapes

        self._budget = Budget(share)
        self._device = device
        self._unfinished: deque[Stopwatch] = deque()  # of the slices that were queued behind steps
        self._recording_seconds = 0.0
        self._totals: Counter[str] = Counter()
        self._seconds = {"busy_seconds": 0.0, "idle_seconds": 0.0}
        self._acceptance: float | None = None
        self._rows_spent = 0
        self._warmth = 0.0
        self._num_failures = 0
        self._work: Work | None = None

    def stats(self) -> LearningStats:
        return LearningStats(
            sample_tokens=self.samples.training.num_reply_rows + self.samples.held_out.num_reply_rows,
            held_out_acceptance=self._acceptance,
            **self._totals,
            **self._seconds,  # type: ignore[arg-type]
        )

    def before_step(self, plan: StepPlan) -> None:
        start = time.perf_counter()
        self._recorder.before_step(plan)
        self._recording_seconds = time.perf_counter() - start

    def after_step(self) -> None:
        while self._unfinished and self._unfinished[0].ready():
            self._charge_slice()
        if self._unfinished and not self._budget.is_unlimited:
            return
        if self._budget.allows_slice(self._recording_seconds) and self._has_work():
            self._unfinished.append(self._run_slice())

    def use_idle_time(self) -> bool:
        while self._unfinished:
            self._charge_slice()
        self._recorder.finish()
        if not self._has_work():
            return False
        self._seconds["idle_seconds"] += self._run_slice().wait()
        return True

    def export(self, into: DraftContent) -> None:
        best = self.training.best
        store_weights(best.student, into.tensors)
        if into.shortlist is not None and best.shortlist is not None:
            into.shortlist.copy_(best.shortlist)

    def restart_from(self, draft: HeldDraft, version: int) -> None:
        self._base = draft
        self.version = version
        self._num_updates = None
        self._acceptance = None
        self._work = None
        self._num_failures = 0
        with _training_mode():
            try:
                self._save(draft.content.trainable)
                self.training.load(draft.content.trainable)
            except Exception as error:
                self._num_failures = _MAX_FAILURES  # there is no whole draft to go back to
                self._recover_from(error)

    def _charge_slice(self) -> None:
        seconds = self._unfinished.popleft().wait()
        self._budget.charge(seconds)
        self._seconds["busy_seconds"] += seconds

    def _rows_due(self) -> int:
        """How many more reply rows to train on before the sample is worn out."""
        samples = self.samples
        earned = _MAX_EPOCHS * samples.num_added
        self._rows_spent = max(self._rows_spent, earned - _MAX_EPOCHS * samples.training.num_reply_rows)
        return earned - self._rows_spent

    def _has_work(self) -> bool:
        if self._work is None and self._num_failures < _MAX_FAILURES:
            sizes = self._sizes
            fewest_rows = _WARM_UP_UPDATES * sizes.slices_per_update * sizes.slice_rows * sizes.row_length
            training = self.samples.training
            held_out = self.samples.held_out
            # Long prompts with short replies can fill a ring before it holds that much.
            if training.has_wrapped:
                fewest_rows = min(fewest_rows, _MAX_EPOCHS * training.num_reply_rows // 2)
            can_try = held_out.has_wrapped or held_out.num_reply_rows >= _MIN_HELD_OUT_ROWS
            if can_try and self._rows_due() >= fewest_rows:
                self._work = self._train_and_try()
        return self._work is not None

    def _run_slice(self) -> Stopwatch:
        assert self._work is not None
        stopwatch = Stopwatch(self._device)
        with stopwatch, _training_mode():
            try:
                next(self._work)
            except StopIteration:
                self._work = None
                self._num_failures = 0
            except Exception as error:
                self._work = None
                self._recover_from(error)
        return stopwatch

    def _recover_from(self, error: Exception) -> None:
        self._totals["failed"] += 1
        self._num_failures += 1
        try:
            self.training.go_back()
        except Exception:
            self._num_failures = _MAX_FAILURES
        outcome = "starts again from it" if self._num_failures < _MAX_FAILURES else "has stopped"
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        logger.warning(
            "training failed (%s); version %d of the draft stays, and learning %s", reason, self.version, outcome
        )

    def _train_and_try(self) -> Work:
        training = self.training
        for _ in range(_UPDATES_PER_TRIAL[self._device.type]):
            for _ in range(self._sizes.slices_per_update):
                num_rows = self.samples.choose_batch(self.samples.training)
                self._rows_spent += num_rows
                self._totals["trained_tokens"] += num_rows
                yield from training.accumulate()
            weight_decay = WEIGHT_DECAY if self._num_updates is None else _BLANK_WEIGHT_DECAY
            yield from training.update(self._next_rate(), weight_decay)
            if self._rows_due() <= 0:
                break
        yield from self._trial()

    def _next_rate(self) -> float:
        """A blank draft's rate falls with its age, to that of a trained one."""
        share = _TRAINED_RATE[self._device.type]
        if self._num_updates is not None:
            self._num_updates += 1
            share = max(share, _BLANK_RATE * min(math.sqrt(_UPDATES_AT_BLANK_RATE / self._num_updates), 1))
        self._warmth = min(self._warmth + 1 / _WARM_UP_UPDATES, 1)
        return self._peak_rate * share * self._warmth

    def _trial(self) -> Work:
        """Both drafts are scored on the same batches, of text that neither was trained on."""
        training = self.training
        held_out = self.samples.held_out
        training.follow_traffic()
        training.scores.zero_()
        num_rows = 0
        for _ in range(_MAX_TRIAL_BATCHES[self._device.type]):
            num_rows += self.samples.choose_batch(held_out)
            yield from training.score()
            if num_rows >= 2 * held_out.num_reply_rows:
                break
        download = Download(training.scores, training.is_finite())
        while not download.ready():
            yield
        scores, is_finite = download.wait()
        if not is_finite:
            raise DivergenceError("the weights are no longer finite")
        best, candidate = (accepted / max(tried, 1) for accepted, tried in scores.tolist())
        self._judge(best, candidate)

    def _judge(self, best: float, candidate: float) -> None:
        training = self.training
        if candidate <= best * (1 + _MIN_GAIN):
            self._acceptance = best
            self._totals["rejected"] += 1
            if candidate < best * (1 - _MAX_LOSS) - _NOISE:
                logger.warning(
                    "training made the draft worse (%.3f of its drafts accepted on held-out requests, against %.3f); "
                    "version %d stays, and learning starts again from it",
                    candidate,
                    best,
                    self.version,
                )
                training.go_back()
            return
        training.best.copy_from(training.candidate)
        self._acceptance = candidate
        self._totals["accepted"] += 1
        self.version += 1
        logger.info(
            "learned version %d of the draft: held-out acceptance %.3f, from %.3f", self.version, candidate, best
        )
        if self.directory is not None:
            like = self._base.content.trainable
            learned = like.with_parts(
                [torch.empty(each.shape, dtype=each.dtype, device=self._device) for each in like.parts]
            )
            self.export(learned)
            self._save(learned)

    def _save(self, content: DraftContent) -> None:
        if self.directory is not None:
            self.directory.save(self._base, content, History(self._targets, self.version, self._num_updates))


@contextmanager
def _training_mode() -> Iterator[None]:
    """Nothing is compiled, since that would add a minute to each start of the engine."""
    with torch.inference_mode(False), torch.enable_grad(), unfused():
        yield
