"""Settings at their limits, combined at random: tiny contexts, pools and chunks, with a depth that changes at will."""

import random

import pytest
import torch

from engine import SamplingParams
from tests.engine.support import accepted, assert_pool_is_whole, choose_at_random, random_prompts, tokens_of

ENGINES = 60


def cramped_engine(speculate, rng):
    """Its pool holds little more than one request, and starts as NaN so that a cell read too early shows."""
    page_size = rng.choice([1, 2, 4, 16, 64])
    context = rng.choice([2, 3, 17, 64, 90, 90])
    llm = speculate(
        page_size=page_size,
        context_length=context,
        max_total_tokens=context + 18 + page_size,
        chunked_prefill_size=rng.choice([1, 3, 8, 33, -1]),
        max_running_requests=rng.choice([1, 2, 5]),
        max_queued_requests=rng.choice([0, 50]),
        speculative_adaptive=True,
        disable_cuda_graph=True,
    )
    with torch.inference_mode():
        for tensor in (*llm.shard.step.target.kv_pool.tensors, *llm.shard.step.drafter.kv_pool.tensors):
            if tensor.is_floating_point():
                tensor[:, 1:] = torch.nan
    choose_at_random(llm, rng.random())
    return llm


@pytest.mark.slow
def test_any_mix_of_settings_gives_plains_tokens_and_returns_its_pages(plain, speculate):
    rng = random.Random(ENGINES)
    texts = random_prompts(90, 90)
    drafts = 0
    preemptions = 0
    texts.append(
        texts[0][:5] + plain.generate([texts[0][:5]], SamplingParams(max_tokens=85, temperature=0))[0].token_ids
    )
    for _ in range(ENGINES):
        llm = cramped_engine(speculate, rng)
        context = llm.shard.report.context_length
        prompts = [rng.choice(texts)[: rng.randint(1, context - 1)] for _ in range(7)]
        params = [
            SamplingParams(
                max_tokens=min(rng.randint(1, 60), context - len(prompt)),
                temperature=rng.choice([0, 0, 0.5, 20]),
                seed=seed,
                ignore_eos=rng.random() < 0.5,
                stop=rng.choice([(), ("a", "b", "e")]),
                speculate=rng.random() < 0.85,
            )
            for seed, prompt in enumerate(prompts)
        ]
        completions = llm.generate(prompts, params)
        assert tokens_of(completions) == tokens_of(plain.generate(prompts, params)), llm.config
        assert_pool_is_whole(llm)
        drafts = drafts + accepted(completions)
        preemptions = preemptions + llm.scheduler.stats().preemptions
    assert drafts > 0
    assert preemptions > 0
