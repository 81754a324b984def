import pytest
import torch

from engine.kernels.latent.dense import latent_attention_torch, latent_attention_triton
from tests.engine.kernels.cases import assert_near, make_rows
from tests.engine.kernels.latent.cases import (
    RANK,
    ROPE_DIM,
    make_plane,
    make_published_sizes,
    make_queries,
    make_step,
    make_value_up,
    steps,
)


def check(case, dtype, kv_dtype):
    metadata, heads = make_step(case)
    plane = make_plane(metadata, RANK + ROPE_DIM, kv_dtype)
    arguments = (plane, make_queries(metadata, heads, dtype), metadata, 0.2, make_value_up(heads, dtype))
    assert_near(latent_attention_triton(*arguments), latent_attention_torch(*arguments), dtype)


@pytest.mark.parametrize("case", steps("prefill beside decodes", "tree"))
def test_latent_attention_matches_its_twin(case):
    check(case, torch.float32, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
def test_latent_attention_matches_its_twin_in_each_type(dtype, fp8):
    check("verify", dtype, torch.float8_e4m3fn if fp8 else dtype)


@pytest.mark.gpu
def test_entries_that_are_not_aligned_to_16_bytes_are_read():
    check("prefill beside decodes", torch.float16, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "query_lens", "kv_dtype"),
    [(20, 1, torch.bfloat16), (20, [1, 300, 2], torch.bfloat16), (128, 4, torch.float8_e4m3fn)],
    ids=["decode", "prefill", "verify, fp8"],
)
def test_latent_attention_matches_its_twin_at_published_sizes(heads, query_lens, kv_dtype):
    metadata = make_rows([3001, 700, 5], query_lens)
    plane, queries, value_up = make_published_sizes(metadata, heads, kv_dtype)
    arguments = (plane, queries, metadata, 0.06, value_up)
    assert_near(latent_attention_triton(*arguments), latent_attention_torch(*arguments), torch.bfloat16)
