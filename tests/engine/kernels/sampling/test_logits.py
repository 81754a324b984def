import pytest
import torch

from engine.kernels.sampling.logits import (
    MASKED,
    PROCESSED,
    UNPROCESSED,
    LogitsTable,
    process_logits_torch,
    process_logits_triton,
)
from engine.kernels.speculation.tree import tree_metadata_torch
from tests.engine.kernels.cases import ints, make_rows, random_parents

COLUMNS = 2100


@pytest.mark.parametrize("kind", ["prefill", "chain", "tree"])
def test_process_logits_matches_its_twin(kind):
    num_nodes = 1 if kind == "prefill" else 6
    metadata = make_rows([9, 20, 4, 30], [3, 1, 7, 2] if kind == "prefill" else num_nodes)
    if kind == "tree":
        metadata = tree_metadata_torch(random_parents(4, num_nodes), metadata)
    table = LogitsTable(
        modes=ints([[UNPROCESSED, 0], [MASKED, 33], [UNPROCESSED, 99], [PROCESSED, 0], [PROCESSED, 13]]),
        penalties=torch.rand(5, 3) + 0.5,
        token_counts=torch.randint(14, (5, COLUMNS), dtype=torch.int32),
        biases=torch.randn(5, COLUMNS),
        masks=torch.randint(-(2**31), 2**31, (30, 66)).int(),
    )
    logits = torch.randn(4 * num_nodes, COLUMNS)
    tokens = torch.randint(2046, 2050, (len(metadata.slot_mapping),), dtype=torch.int32)
    actual = logits.clone()
    expected = logits.clone()
    process_logits_triton(actual, table, metadata, tokens)
    process_logits_torch(expected, table, metadata, tokens)
    torch.testing.assert_close(actual, expected)
    assert (expected != logits).view(4, -1).any(1).tolist() == [True, True, False, True]
