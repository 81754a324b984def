import pytest
import torch

from engine.kernels.latent.store import (
    Rotation,
    rotate_heads_torch,
    rotate_heads_triton,
    store_entries_torch,
    store_entries_triton,
)
from tests.engine.kernels.cases import assert_near, make_rows


def make_rotation(interleaved):
    angles = torch.randn(40, 6)
    return Rotation(torch.cat([angles.cos(), angles.sin()], dim=1), interleaved)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate_heads_matches_its_twin(interleaved, dtype):
    heads = torch.randn(4, 3, 30, dtype=dtype)
    heads[:, :, :10] = torch.nan
    arguments = (heads[:, :, 10:], torch.tensor([3, 39, 0, 7], dtype=torch.int32), make_rotation(interleaved))
    assert_near(rotate_heads_triton(*arguments), rotate_heads_torch(*arguments), dtype)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("normed", "interleaved"), [(10, True), (0, False)])
def test_store_entries_matches_its_twin_and_writes_nowhere_else(normed, interleaved, fp8, dtype):
    metadata = make_rows([3, 20], [3, 1], page_size=4)
    rotation = make_rotation(interleaved)
    x = torch.randn(4, 30, dtype=dtype)
    x[:, :8] = torch.nan
    shape = (metadata.page_tables.page_ids.numel(), 4, 22)
    planes = [torch.zeros(shape, dtype=torch.float8_e4m3fn if fp8 else dtype) for _ in range(2)]
    for store, plane in zip((store_entries_triton, store_entries_torch), planes, strict=True):
        store(x[:, 8:], metadata, rotation, plane, normed, 1e-2)
    actual, expected = (plane.float().flatten(0, 1) for plane in planes)
    assert expected.any(1).nonzero()[:, 0].tolist() == sorted(metadata.slot_mapping.tolist())
    assert_near(actual, expected, dtype)
