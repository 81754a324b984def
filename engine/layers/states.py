"""A model's recurrent states: one for each slot, and those saved for the prefix cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.recurrent.state import RecurrentState
from engine.layers.deltanet import DeltaNet
from engine.metadata import BatchMetadata
from engine.protocol import MAX_SAVE_POINTS, Admission
from engine.transfer import upload


class StatePool:
    """For a model with no such layers, it holds nothing and does nothing."""

    def __init__(self, layers: Sequence[DeltaNet]) -> None:
        self.layers = layers

    def bytes_per_entry(self, max_round_rows: int) -> int:
        return sum(
            4 * layer.spec.values * layer.spec.key_dim + self._ring(max_round_rows) * layer.taps[0].nbytes
            for layer in self.layers
        )

    def allocate(self, slots: int, saved: int, max_round_rows: int) -> None:
        """`max_round_rows` is the most rows that a round has for one request."""
        if not self.layers:
            return
        like, spec, counts = self.layers[0].taps, self.layers[0].spec, (len(self.layers), slots + saved)
        self.states = like.new_empty(*counts, spec.value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32)
        self.inputs = like.new_empty(*counts, self._ring(max_round_rows), spec.channels)
        self._marks = like.new_zeros(slots, MAX_SAVE_POINTS, 2, dtype=torch.int32)
        for layer, states, inputs in zip(self.layers, self.states, self.inputs, strict=True):
            layer.memory = RecurrentState(states, inputs, self._marks)

    def admit(self, slots: Tensor, admissions: list[Admission]) -> None:
        if not self.layers:
            return
        marks = [[*each.save_points, *[(0, 0)] * (MAX_SAVE_POINTS - len(each.save_points))] for each in admissions]
        self._marks[slots] = upload(marks, slots.device)
        for each in admissions:
            if each.length:
                for tensor in (self.states, self.inputs):
                    tensor[:, each.slot] = tensor[:, each.saved_state]

    def commit(self, rows: BatchMetadata, kept: Tensor) -> None:
        for layer in self.layers:
            layer.commit(rows, kept)

    def _ring(self, max_round_rows: int) -> int:
        return next_power_of_2(self.layers[0].spec.taps - 1 + max_round_rows)
