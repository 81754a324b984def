"""Learns, while serving, how often drafts of each raw confidence are accepted."""

import math

import numpy as np
import torch

from engine.kernels.speculation.deal import CALIBRATION_SHAPE
from engine.transfer import pinned

_MEMORY_STEPS = 512
_MAX_WEIGHT = 256.0
"""A cell remembers no more outcomes than this, so that a large batch soon follows a change in the traffic."""
_PRIOR_WEIGHT = 2.0
_PRIOR_FLOOR = 0.25
"""The prior is the raw confidence, raised so that it starts from this. A cell that is no longer verified decays back
to it, and so is tried again."""
_STEPS_BETWEEN_UPLOADS = 4


class Calibration:
    def __init__(self, device: torch.device) -> None:
        num_bins = CALIBRATION_SHAPE[-1]
        raw = (np.arange(num_bins) + 0.5) / num_bins
        self._prior = np.broadcast_to(_PRIOR_FLOOR + (1 - _PRIOR_FLOOR) * raw, CALIBRATION_SHAPE).flatten()
        self._accepted = np.zeros_like(self._prior)
        self._tried = np.zeros_like(self._prior)
        self._uploaded_at = 0
        self.chances = torch.tensor(self._prior, dtype=torch.float32, device=device)
        """By cell: the chance that a draft is accepted if its parent is."""

    def observe(self, cells: np.ndarray, accepted: np.ndarray) -> None:
        """Count some verified drafts whose parents were accepted."""
        self._tried += np.bincount(cells, minlength=len(self._prior))
        self._accepted += np.bincount(cells, accepted, len(self._prior))

    def upload(self, step: int) -> None:
        """Bring `chances` up to date, every few steps."""
        elapsed = abs(step - self._uploaded_at)
        if elapsed < _STEPS_BETWEEN_UPLOADS:
            return
        self._uploaded_at = step
        decay = math.exp(-elapsed / _MEMORY_STEPS) * _MAX_WEIGHT / np.maximum(self._tried, _MAX_WEIGHT)
        self._accepted *= decay
        self._tried *= decay
        chances = (self._accepted + _PRIOR_WEIGHT * self._prior) / (self._tried + _PRIOR_WEIGHT)
        self.chances.copy_(pinned(chances.tolist(), self.chances.device, torch.float32), non_blocking=True)
