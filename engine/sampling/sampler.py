"""One sampler serves the target and the draft, so that both choose with the same noise."""

import torch
from torch import Tensor

from engine.kernels.sampling.sample import SamplingTable, best_candidates, perturb, sample
from engine.layers.vocabulary import VocabShard
from engine.metadata import BatchMetadata
from engine.protocol import Admission
from engine.transfer import upload

# Beyond these, dividing by the temperature overflows or flushes to zero in float32.
_MIN_TEMPERATURE = 1e-5
_MAX_TEMPERATURE = 1e6


class Sampler:
    def __init__(self, num_slots: int, device: torch.device) -> None:
        seeds = torch.zeros(num_slots, dtype=torch.int64, device=device)
        self.table = SamplingTable(seeds, torch.zeros(num_slots, 4, device=device))

    def admit(self, slots: Tensor, admissions: list[Admission]) -> None:
        seeds, settings = self.table
        seeds[slots] = upload([admission.seed for admission in admissions], slots.device, torch.int64)
        settings[slots] = upload([_settings(admission) for admission in admissions], slots.device, torch.float32)

    def sample(self, logits: Tensor, metadata: BatchMetadata, index: Tensor | None = None) -> Tensor:
        """The token after each row, or after each of the rows at `index`."""
        if index is None:
            return sample(logits, self.table, metadata.token_slots, metadata.positions)
        return sample(logits, self.table, metadata.token_slots[index], metadata.positions[index])

    def sample_shards(
        self, logits: Tensor, metadata: BatchMetadata, index: Tensor | None, shard: VocabShard
    ) -> tuple[Tensor, Tensor]:
        """As `sample`, from this rank's logits alone, for rows with no top-k, top-p or min-p.

        The ranks exchange their best candidates, so all get the same tokens, and the same first logit of each row.
        """
        slots = metadata.token_slots if index is None else metadata.token_slots[index]
        positions = metadata.positions if index is None else metadata.positions[index]
        vocabulary = torch.arange(shard.start, shard.start + shard.num_rows, dtype=torch.int32, device=logits.device)
        candidates = shard.group.all_gather(best_candidates(logits, self.table, slots, positions, vocabulary))
        scores, tokens, first_logits = candidates.view(shard.group.size, -1, 3).unbind(2)
        sampled = tokens.gather(0, scores.argmax(0, keepdim=True))[0].int()
        return sampled.clamp_(max=shard.vocab_size - 1), first_logits[0]  # NaN scores may pick a pad column

    def guess(self, logits: Tensor, metadata: BatchMetadata, ahead: int, vocabulary: Tensor | None) -> Tensor:
        """A draft's guess at what the target will sample `ahead` positions after each row.

        Top-k, top-p and min-p are left out: they would cost a pass over the logits, and cannot affect the output.
        """
        return sample(logits, self.table, metadata.token_slots, metadata.positions, ahead, vocabulary, filtered=False)

    def guess_top_k(
        self, logits: Tensor, metadata: BatchMetadata, ahead: int, vocabulary: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        """A draft's `k` best guesses, [rows, k]: the log of its confidence in each, and the tokens."""
        keys = perturb(logits, self.table, metadata.token_slots, metadata.positions, ahead, vocabulary)
        scores, columns = keys.log_softmax(1).topk(k)
        return scores, columns.int() if vocabulary is None else vocabulary[columns]


def _settings(admission: Admission) -> tuple[float, ...]:
    greedy = admission.temperature < _MIN_TEMPERATURE
    temperature = 0 if greedy else min(admission.temperature, _MAX_TEMPERATURE)
    return temperature, max(admission.top_k, 0), admission.top_p, admission.min_p
