"""A model's recurrent states: an entry for each slot, and then those saved for the prefix cache."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from engine.cache.spec import RecurrentCacheSpec
from engine.kernels.recurrent.state import RecurrentState
from engine.metadata import BatchMetadata
from engine.protocol import MAX_SAVE_POINTS, Admission
from engine.transfer import upload


@runtime_checkable
class RecurrentLayer(Protocol):
    @property
    def cache_spec(self) -> RecurrentCacheSpec: ...

    def bind_state(self, state: RecurrentState) -> None: ...

    def commit(self, metadata: BatchMetadata, num_kept: Tensor) -> None:
        """Advance the state over the first `num_kept` rows of each segment, if the forward pass could not."""


class StatePool:
    """For a model without recurrent layers it holds nothing and does nothing."""

    def __init__(self, layers: Sequence[RecurrentLayer], device: torch.device) -> None:
        self.layers = layers
        self._device = device

    def allocate(self, num_slots: int, num_saved: int, max_round_rows: int) -> None:
        if not self.layers:
            return
        (spec,) = {layer.cache_spec for layer in self.layers}  # alike, so that one copy restores all layers
        entries = (len(self.layers), num_slots + num_saved)
        ring = (spec.ring_size(max_round_rows), spec.conv_channels)
        self.states = torch.empty(entries + spec.state_shape, dtype=torch.float32, device=self._device)
        self.conv_inputs = torch.empty(entries + ring, dtype=spec.dtype, device=self._device)
        self._save_points = torch.zeros(num_slots, MAX_SAVE_POINTS, 2, dtype=torch.int32, device=self._device)
        for layer, states, conv_inputs in zip(self.layers, self.states, self.conv_inputs, strict=True):
            layer.bind_state(RecurrentState(states, conv_inputs, self._save_points))

    def admit(self, slots: Tensor, admissions: list[Admission]) -> None:
        if not self.layers:
            return
        unused = [(0, 0)] * MAX_SAVE_POINTS
        save_points = [(admission.save_points + unused)[:MAX_SAVE_POINTS] for admission in admissions]
        self._save_points[slots] = upload(save_points, self._device)
        for admission in admissions:
            if admission.length:
                for tensor in (self.states, self.conv_inputs):
                    tensor[:, admission.slot] = tensor[:, admission.saved_state]

    def clear(self, num_slots: int) -> None:
        """Zero the first slots' states, so that they can be read without having been written."""
        if self.layers:
            self.states[:, :num_slots].zero_()
            self.conv_inputs[:, :num_slots].zero_()

    def commit(self, metadata: BatchMetadata, num_kept: Tensor) -> None:
        for layer in self.layers:
            layer.commit(metadata, num_kept)
