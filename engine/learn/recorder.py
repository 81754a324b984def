"""Gives tapes to requests, and moves what the steps have recorded on them into the sample.

Only the device knows how long a request is. So the host asks now and then, and acts when the answer has arrived.
"""

import time
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.speculation.record import NO_TAPE, Tapes
from engine.learn.samples import Samples
from engine.protocol import Admission, StepPlan
from engine.shard.learning import SAMPLE_DTYPE, LearningSizes
from engine.transfer import Download, upload

_HELD_OUT_EVERY = 8  # requests
_STEPS_BETWEEN_SURVEYS = 16
_MIN_REPLY_ROWS = 4
# Each recording costs the host some time, so no more begin than training can use at its share.
_RECORDINGS_PER_TRAINING_SECOND = 400
_MIN_RECORDINGS_PER_SECOND = 10


@dataclass(eq=False)
class _Recording:
    slot: int
    tape: int
    num_prompt_rows: int
    from_start: bool
    held_out: bool
    has_ended: bool = False


class Recorder:
    def __init__(self, sizes: LearningSizes, kv_lens: Tensor, samples: Samples, share: float) -> None:
        device = kv_lens.device
        shape = (sizes.num_tapes, sizes.row_length)
        self.tapes = Tapes(
            by_slot=torch.full((len(kv_lens), 2), NO_TAPE, dtype=torch.int32, device=device),
            tokens=torch.zeros(shape, dtype=torch.int32, device=device),
            states=torch.zeros(*shape, sizes.state_size, dtype=SAMPLE_DTYPE, device=device),
        )
        self._length = sizes.row_length
        self._kv_lens = kv_lens
        self._samples = samples
        self._free_tapes = list(range(sizes.num_tapes))
        self._by_slot: dict[int, _Recording] = {}
        # How many rows each slot's tape has, and the recordings that this was asked for, with whether each had ended.
        self._surveys: deque[tuple[Download, list[tuple[_Recording, bool]]]] = deque()
        self._interval = 1 / max(share * _RECORDINGS_PER_TRAINING_SECOND, _MIN_RECORDINGS_PER_SECOND)
        self._next_due = 0.0
        self._num_requests = 0
        self._num_steps = 0

    def before_step(self, plan: StepPlan) -> None:
        self._collect()
        self._num_steps += 1
        ended = [each.slot for each in plan.admissions if each.slot in self._by_slot]
        going_on = []
        if self._num_steps >= _STEPS_BETWEEN_SURVEYS and not self._surveys:
            self._num_steps = 0
            running = {segment.slot for segment in plan.segments}.difference(ended)
            ended = [slot for slot in self._by_slot if slot not in running]
            going_on = [slot for slot in self._by_slot if slot in running]
        entries = self._survey(ended, going_on)
        for admission in plan.admissions:
            if admission.reply_start and self._free_tapes and self._take_turn():
                entries[admission.slot] = self._begin(admission)
        self._write(entries)

    def finish(self) -> None:
        """No step is in flight: end every recording, and wait until all are in the sample."""
        self._write(self._survey(list(self._by_slot), []))
        for download, _ in self._surveys:
            download.wait()
        self._collect()

    def _take_turn(self) -> bool:
        """Whether a recording may begin. After a quiet time, one may begin on every tape at once."""
        now = time.monotonic()
        if now < self._next_due:
            return False
        earliest = now - (len(self.tapes.tokens) - 1) * self._interval
        self._next_due = max(self._next_due, earliest) + self._interval
        return True

    def _begin(self, admission: Admission) -> tuple[int, int]:
        """Of a long prompt, only the end is recorded."""
        start = max(admission.length, admission.reply_start - self._length // 2)
        self._num_requests += 1
        held_out = self._num_requests % _HELD_OUT_EVERY == 2
        tape = self._free_tapes.pop()
        num_prompt_rows = admission.reply_start - 1 - start
        self._by_slot[admission.slot] = _Recording(admission.slot, tape, num_prompt_rows, start == 0, held_out)
        return tape, start

    def _survey(self, ended: list[int], going_on: list[int]) -> dict[int, tuple[int, int]]:
        """Returns the entries of `by_slot` that stop the recordings which have ended."""
        asked = [(self._by_slot.pop(slot), True) for slot in ended] + [
            (self._by_slot[slot], False) for slot in going_on
        ]
        for recording, has_ended in asked:
            recording.has_ended = has_ended
        if asked:
            self._surveys.append((Download(self._kv_lens - self.tapes.by_slot[:, 1]), asked))
        return dict.fromkeys(ended, (NO_TAPE, 0))

    def _write(self, entries: dict[int, tuple[int, int]]) -> None:
        if entries:
            table = upload([(slot, *entry) for slot, entry in entries.items()], self._kv_lens.device)
            self.tapes.by_slot[table[:, 0]] = table[:, 1:]

    def _collect(self) -> None:
        while self._surveys and self._surveys[0][0].ready():
            download, asked = self._surveys.popleft()
            lengths = download.wait()[0].tolist()
            for recording, had_ended in asked:
                length = min(lengths[recording.slot], self._length)
                if had_ended:
                    self._keep(recording, length)
                    self._free_tapes.append(recording.tape)
                elif length == self._length and not recording.has_ended:
                    self._keep(recording, length)
                    self._rewind(recording)

    def _keep(self, recording: _Recording, length: int) -> None:
        if length > recording.num_prompt_rows + _MIN_REPLY_ROWS:
            tokens = self.tapes.tokens[recording.tape, :length]
            states = self.tapes.states[recording.tape, :length]
            self._samples.add(tokens, states, recording.num_prompt_rows, recording.from_start, recording.held_out)

    def _rewind(self, recording: _Recording) -> None:
        """A full tape starts again from wherever its request has got to."""
        self.tapes.by_slot[recording.slot, 1:].copy_(self._kv_lens[recording.slot])
        recording.num_prompt_rows = 0
        recording.from_start = False
