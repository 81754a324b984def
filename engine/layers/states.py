"""A model's recurrent states: one for each slot, and those saved for the prefix cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.backend import power_of_two, upload
from engine.kernels.recurrent import Memory
from engine.kernels.rows import Rows
from engine.layers.deltanet import DeltaNet
from engine.protocol import MOST_MARKS, Admission


class StatePool:
    """For a model with no such layers, it holds nothing and does nothing."""

    def __init__(self, layers: Sequence[DeltaNet]) -> None:
        self.layers = layers

    def bytes_per_entry(self, reach: int) -> int:
        return sum(
            4 * layer.spec.values * layer.spec.key_dim + self._ring(reach) * layer.taps[0].nbytes
            for layer in self.layers
        )

    def allocate(self, slots: int, saved: int, reach: int) -> None:
        """`reach` is the most rows that a round has for one request."""
        if not self.layers:
            return
        like, spec, counts = self.layers[0].taps, self.layers[0].spec, (len(self.layers), slots + saved)
        self.states = like.new_empty(*counts, spec.value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32)
        self.inputs = like.new_empty(*counts, self._ring(reach), spec.channels)
        self._marks = like.new_zeros(slots, MOST_MARKS, 2, dtype=torch.int32)
        for layer, states, inputs in zip(self.layers, self.states, self.inputs, strict=True):
            layer.memory = Memory(states, inputs, self._marks)

    def admit(self, slots: Tensor, admissions: list[Admission]) -> None:
        if not self.layers:
            return
        marks = [[*each.marks, *[(0, 0)] * (MOST_MARKS - len(each.marks))] for each in admissions]
        self._marks[slots] = upload(marks, slots.device)
        for each in admissions:
            if each.length:
                for tensor in (self.states, self.inputs):
                    tensor[:, each.slot] = tensor[:, each.saved_state]

    def commit(self, rows: Rows, kept: Tensor) -> None:
        for layer in self.layers:
            layer.commit(rows, kept)

    def _ring(self, reach: int) -> int:
        return power_of_two(self.layers[0].spec.taps - 1 + reach)
