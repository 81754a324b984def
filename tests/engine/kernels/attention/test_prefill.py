import pytest
import torch

from engine.kernels.attention.paged import AttentionParams, attention_torch, attention_triton, suits_prefill_kernel
from tests.engine.kernels.cases import assert_near, make_kv, make_rows

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "page_size", "dtype"),
    [
        (2, 4, 128, 16, torch.bfloat16),
        (3, 3, 128, 1, torch.float16),
        (2, 1, 256, 24, torch.bfloat16),
        (1, 7, 128, 64, torch.bfloat16),
    ],
)
def test_long_segments_among_short_ones_match_the_twin(kv_heads, group, head_dim, page_size, dtype):
    metadata = make_rows([0, 700, 33, 5, 0, 2000, 128], [1030, 1, 65, 64, 128, 333, 256], page_size)
    kv = make_kv(metadata, kv_heads, head_dim, dtype)
    queries = torch.randn(len(metadata.positions), kv_heads * group * head_dim, dtype=dtype)
    params = AttentionParams()

    assert suits_prefill_kernel(queries, metadata, kv, params)
    expected = attention_torch(queries, metadata, kv, params)
    assert_near(attention_triton(queries, metadata, kv, params), expected, dtype)


def test_a_chunk_deep_in_a_long_context_matches_the_twin():
    metadata = make_rows([70_001], [1100])
    kv = make_kv(metadata, 1, 128, torch.bfloat16)
    queries = 3 * torch.randn(1100, 4 * 128, dtype=torch.bfloat16)  # sharp enough that single keys matter

    expected = attention_torch(queries, metadata, kv, AttentionParams())
    assert_near(attention_triton(queries, metadata, kv, AttentionParams()), expected, torch.bfloat16)
