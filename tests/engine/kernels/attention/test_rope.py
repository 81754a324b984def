import pytest
import torch

from engine.kernels.attention.rope import KVCache, rope_store_torch, rope_store_triton
from engine.kernels.e4m3 import encode_torch
from tests.engine.kernels.cases import TOLERANCE, assert_near, in_fp8, make_kv, make_rows, without_nan


@pytest.mark.parametrize(("group", "dim", "normed"), [(3, 64, False), (4, 128, True), (1, 80, True), (0, 64, True)])
def test_rope_store_matches_its_twin(group, dim, normed, dtype):
    metadata = make_rows([0, 30], [3, 4])
    qkv = torch.randn(7, 2, (group + 2) * 2 * dim, dtype=dtype)[:, 1]
    cos_sin = torch.randn(40, dim)
    norms = torch.randn(2, dim, dtype=dtype) if normed else None
    expected = without_nan(make_kv(metadata, 2, dim, dtype))
    actual = KVCache(*(pool.clone() for pool in expected.planes()))
    queries = rope_store_triton(qkv, metadata, cos_sin, actual, norms, 1e-6)
    assert_near(queries, rope_store_torch(qkv, metadata, cos_sin, expected, norms, 1e-6), dtype)
    assert_near(actual.keys, expected.keys, dtype)
    assert torch.equal(actual.values, expected.values)


@pytest.mark.parametrize("fp8", [False, True])
def test_normed_values_match_the_twins(fp8, dtype):
    metadata = make_rows([0, 30], [3, 4])
    qkv = torch.randn(7, 3 * 2 * 80, dtype=dtype) * 5
    cos_sin = torch.randn(40, 80)
    kv = without_nan(make_kv(metadata, 2, 80, dtype))
    kv = in_fp8(kv) if fp8 else kv
    values = []
    for store in (rope_store_triton, rope_store_torch):
        own = kv._replace(values=kv.values.clone())
        store(qkv, metadata, cos_sin, own, None, 1e-6, norm_values=True)
        values.append(own.values.float().flatten(0, 1)[metadata.slot_mapping])
    torch.testing.assert_close(*values, atol=1e-5, rtol=0.13 if fp8 else TOLERANCE[dtype])  # a code is a step of 1/8


@pytest.mark.parametrize("store", [rope_store_torch, rope_store_triton])
@pytest.mark.parametrize(("group", "dim"), [(3, 64), (0, 80)])
def test_an_fp8_cache_gets_the_nearest_codes_to_what_a_wide_one_gets(store, group, dim, dtype):
    metadata = make_rows([0, 30], [3, 4])
    qkv = torch.randn(7, (group + 2) * 2 * dim, dtype=dtype) * 3  # some too large for the scales
    cos_sin = torch.rand(40, dim)
    wide = without_nan(make_kv(metadata, 2, dim, dtype))
    fp8 = in_fp8(wide)
    assert_near(store(qkv, metadata, cos_sin, fp8, None, 1e-6), store(qkv, metadata, cos_sin, wide, None, 1e-6), dtype)
    for codes, exact, scales in zip(fp8.planes(), wide.planes(), fp8.scales, strict=True):
        assert (exact / scales[:, None]).abs().max() > 448
        assert torch.equal(codes, encode_torch(exact / scales[:, None]))
