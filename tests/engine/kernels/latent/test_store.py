import pytest
import torch

from engine.kernels.latent.store import (
    rotate_heads_torch,
    rotate_heads_triton,
    store_keys_torch,
    store_keys_triton,
    store_latents_torch,
    store_latents_triton,
)
from tests.engine.kernels.cases import assert_near, make_rows
from tests.engine.kernels.latent.cases import make_rotation


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate_heads_matches_its_twin(interleaved, dtype):
    heads = torch.randn(4, 3, 30, dtype=dtype)
    heads[:, :, :10] = torch.nan
    arguments = (heads[:, :, 10:], torch.tensor([3, 39, 0, 7], dtype=torch.int32), make_rotation(interleaved))
    assert_near(rotate_heads_triton(*arguments), rotate_heads_torch(*arguments), dtype)


def check_store(twins, x, interleaved, fp8, *options):
    """Both write the same entries, and nowhere else. Returns what they return."""
    metadata = make_rows([3, 20], [3, 1], page_size=4)
    rotation = make_rotation(interleaved)
    shape = (metadata.page_tables.page_ids.numel(), 4, 22)
    planes = [torch.zeros(shape, dtype=torch.float8_e4m3fn if fp8 else x.dtype) for _ in twins]
    results = [store(x, metadata, rotation, plane, *options) for store, plane in zip(twins, planes, strict=True)]
    actual, expected = (plane.float().flatten(0, 1) for plane in planes)
    assert expected.any(1).nonzero()[:, 0].tolist() == sorted(metadata.slot_mapping.tolist())
    assert_near(actual, expected, x.dtype)
    return results


@pytest.mark.parametrize(("fp8", "query_norm"), [(False, True), (True, False)])
def test_store_latents_matches_its_twin(fp8, query_norm, dtype):
    twins = (store_latents_triton, store_latents_torch)
    weight = torch.randn(9) if query_norm else None
    assert_near(*check_store(twins, torch.randn(4, 9 + 22, dtype=dtype), query_norm, fp8, 1e-2, weight), dtype)


@pytest.mark.parametrize("fp8", [False, True])
def test_store_keys_matches_its_twin(fp8, dtype):
    check_store((store_keys_triton, store_keys_torch), torch.randn(4, 22, dtype=dtype), fp8, fp8)
