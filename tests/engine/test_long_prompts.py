"""Long prompts on real models: steps that hold unfinished chunks of two, and contexts of over 32,000 tokens."""

import pytest
import torch

from tests.engine.support import assert_pool_is_whole, greedy, load_oracle, make_llm, random_prompts, tokens_of
from tests.tiny import QWEN3_5, save_tiny_model

CHUNK = 32


def generate_side_by_side(llm, prompts, params, monkeypatch):
    plans = []
    launch = llm.shard.launch
    with monkeypatch.context() as patch:
        patch.setattr(llm.shard, "launch", lambda plan: plans.append(plan) or launch(plan))
        completions = llm.generate(prompts, params)
    assert [True, False, False] in [[chunk.samples for chunk in plan.chunks] for plan in plans]
    assert_pool_is_whole(llm)
    return completions


def test_interleaved_prefills_give_the_tokens_and_logprobs_of_whole_ones(speculate, plain, monkeypatch):
    prompts = random_prompts(200, 70, 5)
    params = [greedy(8, prompt_logprobs=1), greedy(8, prompt_logprobs=0, frequency_penalty=0.5), greedy(8)]
    expected = plain.generate(prompts, params)
    actual = generate_side_by_side(speculate(chunked_prefill_size=CHUNK), prompts, params, monkeypatch)
    assert tokens_of(actual) == tokens_of(expected)
    for ours, theirs in zip(actual[:2], expected[:2], strict=True):
        scores = [each.chosen for each in theirs.prompt_logprobs]
        assert [each.chosen for each in ours.prompt_logprobs] == pytest.approx(scores, abs=1e-3)


def test_a_hybrid_resumes_from_the_states_that_interleaved_prefills_saved(tmp_path, monkeypatch):
    hybrid = save_tiny_model(tmp_path, **QWEN3_5)
    prompts = random_prompts(200, 70, 5)
    expected = tokens_of(make_llm(hybrid).generate(prompts, greedy(8)))
    llm = make_llm(hybrid, chunked_prefill_size=CHUNK)
    assert tokens_of(generate_side_by_side(llm, prompts, greedy(8), monkeypatch)) == expected
    again = llm.generate(prompts, greedy(8))
    assert [each.cached_tokens for each in again] == [192, 48, 0]
    assert tokens_of(again) == expected


@pytest.mark.slow
def test_two_requests_that_share_33000_tokens_give_the_tokens_and_logprobs_of_transformers(tmp_path):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = save_tiny_model(tmp_path, num_hidden_layers=2, max_position_embeddings=34_000, **heads)
    prefix, *tails = random_prompts(33_000, 3, 90)
    prompts = [prefix + tail for tail in tails]
    llm = make_llm(model, max_total_tokens=34_000, speculative_algorithm="ngram")
    completions = llm.generate(prompts, greedy(12, logprobs=0))
    assert completions[1].cached_tokens > 32_900

    oracle = load_oracle(model)
    oracle.set_attn_implementation("sdpa")  # which never holds all the scores at once
    for prompt, completion in zip(prompts, completions, strict=True):
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + completion.token_ids[:-1]]), logits_to_keep=12).logits[0]
        best = logits.log_softmax(-1).max(-1)
        assert completion.token_ids == best.indices.tolist()
        assert [each.chosen for each in completion.logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)
