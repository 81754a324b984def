import pytest
import torch

from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.speculation.record import NO_TAPE, Tapes, record_torch, record_triton
from engine.metadata import PREFILL_KINDS, PageTables

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("record", [record_torch, record_triton])
def test_only_rows_within_their_slots_tape_are_recorded(record):
    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    tables = PageTables(ints(1, 2, 7, 0), ints(*[[0] * 4] * 4), 16)
    metadata = build_metadata(ints(1, 2, 3), tables, PREFILL_KINDS, 13, ints(0, 8, 10, 13))
    by_slot = ints([NO_TAPE, 0], [1, 4], [0, 5], [NO_TAPE, 0])
    tapes = Tapes(by_slot, ints([0] * 5, [0] * 5), torch.zeros(2, 5, 30, dtype=torch.bfloat16, device=DEVICE))
    states = torch.randn(13, 30, device=DEVICE).bfloat16()

    record(ints(*range(100, 113)), states[:, :20].float(), states[:, 20:].float(), metadata, tapes)

    assert tapes.tokens.tolist() == [[0, 0, 108, 109, 0], [102, 103, 104, 105, 106]]
    expected = torch.zeros_like(tapes.states)
    expected[0, 2:4] = states[8:10]
    expected[1] = states[2:7]
    assert torch.equal(tapes.states, expected)
