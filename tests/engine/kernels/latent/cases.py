"""Steps for the latent kernels. No size is a power of two, and the cache holds NaN wherever no row may read."""

import pytest
import torch

from engine.kernels.latent.heads import LatentQueries
from engine.kernels.latent.store import Rotation
from engine.kernels.speculation.tree import tree_metadata_torch
from tests.engine.kernels.cases import make_kv, make_rows, random_parents

RANK = 40
ROPE_DIM = 12
# Context lengths, query lengths, heads and page size.
STEPS = {
    "decode": ([0, 17, 100], 1, 5, 16),
    "verify": ([1, 70], 3, 7, 1),
    "prefill beside decodes": ([40, 9, 0, 33, 1], [1, 1, 21, 5, 0], 3, 4),
    "tree": ([1, 45], 7, 3, 16),
    "tree, last level": ([20, 45], 2, 20, 4),
}


def steps(*quick):
    """Each step, as a parameter. The interpreter is slow, so `make test` runs only some."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (case not in quick)) for case in STEPS]


def make_step(case):
    """The metadata, and the number of heads."""
    context_lens, query_lens, heads, page_size = STEPS[case]
    metadata = make_rows(context_lens, query_lens, page_size)
    if "tree" in case:
        metadata = tree_metadata_torch(random_parents(len(context_lens), 7), metadata)
    return metadata, heads


def make_plane(metadata, width, dtype):
    return make_kv(metadata, 1, width, torch.float32).keys[:, :, 0].to(dtype)


def make_queries(metadata, heads, dtype):
    rows = len(metadata.positions)
    return LatentQueries(torch.randn(rows, heads, RANK, dtype=dtype), torch.randn(rows, heads, ROPE_DIM, dtype=dtype))


def make_value_up(heads, dtype):
    return torch.randn(heads, 22, RANK, dtype=dtype)


def make_published_sizes(metadata, heads, kv_dtype):
    """A plane, queries and `value_up` in bfloat16 at DeepSeek's and GLM's sizes, which have tilings of their own."""
    rows = len(metadata.positions)
    queries = LatentQueries(*(torch.randn(rows, heads, size, dtype=torch.bfloat16) for size in (512, 64)))
    return make_plane(metadata, 576, kv_dtype), queries, torch.randn(heads, 256, 512, dtype=torch.bfloat16)


def make_rotation(interleaved):
    angles = torch.randn(40, ROPE_DIM // 2)
    return Rotation(torch.cat([angles.cos(), angles.sin()], dim=1), interleaved)
