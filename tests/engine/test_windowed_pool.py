"""The windowed layers' own KV pool, in the whole engine and in the memory plan."""

import json

import pytest
import torch

from engine import EngineConfig
from engine.budget import describe_setup, plan_budget
from engine.protocol import Request, StepResult
from engine.scheduler import Scheduler
from tests.engine.models.layouts import TREE
from tests.engine.models.test_gpt_oss import GPT_OSS_120B
from tests.engine.scheduler.scripted import make_report
from tests.engine.support import (
    accepted,
    assert_greedy_in_transformers,
    assert_pool_is_whole,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
    refusal,
)
from tests.tiny import GEMMA4, GPT_OSS, save_tiny_draft, save_tiny_model

MISTRAL = {"family": "mistral", "sliding_window": 12}
GIB = 2**30


def budget_of(folder, config, **fields):
    (folder / "config.json").write_text(json.dumps(config))
    return plan_budget(describe_setup(EngineConfig(model=str(folder), **fields)), 141 * GIB)


@pytest.mark.parametrize(
    ("family", "algorithm", "fields"),
    [
        (GEMMA4, "eagle3", TREE),
        pytest.param(GPT_OSS, "dflash", {}, marks=pytest.mark.slow),
        pytest.param(MISTRAL, None, {}, marks=pytest.mark.slow),
    ],
    ids=["gemma 4, a tree", "gpt-oss, dflash", "mistral"],
)
def test_requests_far_longer_than_the_pool_give_transformers_tokens(tmp_path, family, algorithm, fields):
    model = save_tiny_model(tmp_path / "model", **family | {"max_position_embeddings": 2560})
    draft = algorithm and save_tiny_draft(tmp_path / "draft", model, algorithm)
    sizes = {"max_total_tokens": 1000, "swa_full_tokens_ratio": 0.05, "chunked_prefill_size": 19, "page_size": 4}
    llm = make_llm(model, draft, **sizes | fields)
    assert llm.shard.report.window_pages * 4 < 100
    with torch.inference_mode():
        for tensor in llm.shard.step.target.kv_pool.tensors:
            tensor[:, 1:] = torch.nan
    prompts = random_prompts(3, 5, 2, 1, 4, 2, 141)
    cold = llm.generate(prompts[:-1], greedy(30)) + llm.generate(prompts[-1:], greedy(30))
    assert_greedy_in_transformers(load_oracle(model), prompts, cold)
    assert llm.scheduler.stats().preemptions > 0
    assert (accepted(cold) > 0) == bool(draft)

    (warm,) = llm.generate(prompts[-1:], greedy(30))
    assert (warm.cached_tokens, warm.token_ids) == (140, cold[-1].token_ids)
    assert_pool_is_whole(llm)


def test_at_32000_tokens_gpt_oss_holds_about_half_of_the_kv(tmp_path):
    budget = budget_of(tmp_path, GPT_OSS_120B)
    plan = budget.plan
    sizes = {"pages": plan.num_pages, "window_pages": plan.num_window_pages, "window": budget.chosen.window}
    report = make_report(context_length=131072, chunk_size=8192, **sizes)
    scheduler = Scheduler(budget.chosen.config, [report])
    scheduler.add(Request("long", [7] * 32000, greedy(9)))
    while (step := scheduler.plan()[0]).prefills:
        scheduler.commit([StepResult(step.step, [[7]], [])])
    stats = scheduler.stats()
    assert stats.active_window_pages + stats.available_window_pages == plan.num_window_pages
    held = stats.active_pages * plan.bytes_per_token + stats.active_window_pages * plan.window_bytes_per_token
    assert 0.5 < held / (stats.active_pages * (plan.bytes_per_token + plan.window_bytes_per_token)) < 0.505


def test_both_pools_together_take_the_memory_that_one_would(tmp_path):
    split, whole = (budget_of(tmp_path, GPT_OSS_120B, swa_full_tokens_ratio=ratio).plan for ratio in (0.25, 1))
    assert (whole.num_window_pages, whole.window_bytes_per_token) == (0, 0)
    assert split.num_window_pages == pytest.approx(split.num_pages / 4 + (8192 + 128) / 16, abs=2)
    split_bytes = split.num_pages * split.bytes_per_token + split.num_window_pages * split.window_bytes_per_token
    assert split_bytes == pytest.approx(whole.num_pages * whole.bytes_per_token, rel=1e-3)


def test_a_short_context_gets_a_larger_share_and_one_within_the_window_no_second_pool(tmp_path):
    short = budget_of(tmp_path, GPT_OSS_120B, context_length=256).plan
    assert short.num_window_pages > short.num_pages / 2
    assert budget_of(tmp_path, GPT_OSS_120B, context_length=128).plan.num_window_pages == 0


def test_a_pool_of_a_given_size_holds_every_running_requests_window_unless_a_ratio_is_given(tmp_path):
    def window_tokens(**fields):
        sizes = {"max_total_tokens": 32000, "chunked_prefill_size": 512}
        return 16 * budget_of(tmp_path, GPT_OSS_120B, **sizes | fields).plan.num_window_pages

    assert 128 * 128 < window_tokens(max_running_requests=128) < 32000
    assert window_tokens(max_running_requests=256) == 32000
    assert window_tokens(max_running_requests=256, swa_full_tokens_ratio=0.25) < 9000


@pytest.mark.parametrize("ratio", [0, 1.5, float("nan")])
def test_a_ratio_outside_its_range_is_refused(ratio):
    with refusal("--swa-full-tokens-ratio", "above 0 and at most 1"):
        EngineConfig(swa_full_tokens_ratio=ratio)
