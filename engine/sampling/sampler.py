"""One sampler serves the target and the draft, so that they choose with the same noise."""

import torch
from torch import Tensor

from engine.kernels.sampling.sample import SamplingTable, perturb, sample
from engine.metadata import BatchMetadata
from engine.protocol import Admission
from engine.transfer import upload

# Beyond these, dividing by the temperature overflows or flushes to zero in float32.
_GREEDY_BELOW = 1e-5
_HOTTEST = 1e6


class Sampler:
    def __init__(self, slots: int, device: torch.device) -> None:
        self.table = SamplingTable(
            torch.zeros(slots, dtype=torch.int64, device=device), torch.zeros(slots, 4, device=device)
        )

    def admit(self, slots: Tensor, admissions: list[Admission]) -> None:
        knobs = [
            (min(a.temperature, _HOTTEST) if a.temperature >= _GREEDY_BELOW else 0, max(a.top_k, 0), a.top_p, a.min_p)
            for a in admissions
        ]
        self.table.seeds[slots] = upload([a.seed for a in admissions], slots.device, torch.int64)
        self.table.knobs[slots] = upload(knobs, slots.device, torch.float32)

    def draw(self, logits: Tensor, rows: BatchMetadata, index: Tensor | None = None) -> Tensor:
        """The token after each row, or after each of the rows at `index`."""
        if index is None:
            return sample(logits, self.table, rows.token_slots, rows.positions)
        return sample(logits, self.table, rows.token_slots[index], rows.positions[index])

    def guess(self, logits: Tensor, rows: BatchMetadata, ahead: int, vocabulary: Tensor | None) -> Tensor:
        """A draft's guess at what the target will draw `ahead` positions after each row.

        Filters are left out: they would cost a pass over the logits for each draft, and cannot affect the output.
        """
        return sample(logits, self.table, rows.token_slots, rows.positions, ahead, vocabulary, filtered=False)

    def guess_several(
        self, logits: Tensor, rows: BatchMetadata, ahead: int, vocabulary: Tensor | None, count: int
    ) -> tuple[Tensor, Tensor]:
        """The draft's `count` best guesses, [rows, count]: the log of its confidence in each, and the tokens."""
        keys = perturb(logits, self.table, rows.token_slots, rows.positions, ahead, vocabulary)
        scores, columns = keys.log_softmax(1).topk(count)
        return scores, columns.int() if vocabulary is None else vocabulary[columns]
