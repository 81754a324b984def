"""Guessing one token for each row, for the methods whose drafts come straight from logits."""

import torch
from torch import Tensor

from engine.drafts.base import Proposal, ProposalSpec
from engine.kernels.speculation.guess import rated_guess
from engine.metadata import BatchMetadata
from engine.sampling import Sampler


def guess(
    sampler: Sampler, logits: Tensor, metadata: BatchMetadata, ahead: int, vocabulary: Tensor | None, spec: ProposalSpec
) -> tuple[Tensor, Tensor | None]:
    """As `Sampler.guess`. If `spec` asks for confidences, also the one in each token."""
    if spec.with_confidences:
        return rated_guess(logits, sampler.table, metadata.token_slots, metadata.positions, ahead, vocabulary)
    return sampler.guess(logits, metadata, ahead, vocabulary), None


def stack_guesses(guesses: list[tuple[Tensor, Tensor | None]]) -> Proposal:
    """A chain, from a guess for each of its positions."""
    tokens = torch.stack([token for token, _ in guesses], dim=1)
    confidences = [confidence for _, confidence in guesses if confidence is not None]
    return Proposal(tokens, confidences=torch.stack(confidences, dim=1) if confidences else None)
