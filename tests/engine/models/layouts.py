"""Checks that a family gives transformers' tokens when it is split over ranks, and through the Triton kernels."""

import pytest
import torch

from engine.kernels import backend
from tests.engine.parallel.split import SplitLLM
from tests.engine.parallel.tampering import poison
from tests.engine.support import (
    accepted,
    assert_greedy_in_transformers,
    assert_pool_is_whole,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
)

TP = {"tp_size": 2}
EP = {"tp_size": 2, "ep_size": 2}
DP = {"tp_size": 2, "attn_dp_size": 2}
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 9}


def assert_split_gives_transformers_tokens(model, draft, layout, expanded=None):
    """The longest request outlasts the others, so under DP attention a group goes idle."""
    prompts = random_prompts(37, 2, 15)
    prepare = () if torch.cuda.is_available() else (poison,)
    with SplitLLM(model, draft, prepare, chunked_prefill_size=16, page_size=4, **layout) as split:
        completions = split.generate(prompts, [greedy(40), greedy(12), greedy(9)])
        assert (split.scheduler.stats().idle_steps > 0) == ("attn_dp_size" in layout)
        assert_pool_is_whole(split)
    assert_greedy_in_transformers(load_oracle(expanded or model), prompts, completions)
    assert accepted(completions) > 0


def assert_kernels_give_transformers_tokens(model, monkeypatch, expanded=None):
    """Under Triton's interpreter if there is no GPU."""
    pytest.importorskip("triton")
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    prompts = random_prompts(26, 2)
    llm = make_llm(model, chunked_prefill_size=20, page_size=4)
    assert_greedy_in_transformers(load_oracle(expanded or model), prompts, llm.generate(prompts, greedy(3)))
