"""Speculation is invisible: every request gets what plain decoding gives it."""

import random

import pytest
import torch
from scipy import stats

from engine import SamplingParams
from tests.engine.conftest import methods
from tests.engine.support import (
    accepted,
    assert_pool_is_whole,
    choose_at_random,
    choose_lengths,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
    refusal,
    rounds_of,
    tokens_of,
)
from tests.tiny import VOCAB, save_tiny_draft, save_tiny_model

DEPTH = 4
# For long tests of pages and chunks: `make test` has one method of each kind, and `make test-full` the rest.
ONE_OF_EACH_KIND = pytest.mark.parametrize("speculate", methods("eagle", "eagle3 tree"), indirect=True)


def sampled(max_tokens, seed, **fields):
    """Cool enough that the text repeats itself, so that n-gram drafts are accepted too."""
    return SamplingParams(**{"max_tokens": max_tokens, "seed": seed, "ignore_eos": True, "temperature": 0.4} | fields)


def test_twenty_long_greedy_answers_equal_plain(plain_tokens, drafted):
    prompts = random_prompts(*range(1, 100, 5))
    completions = drafted.generate(prompts, greedy(256))
    assert tokens_of(completions) == plain_tokens(prompts, greedy(256))
    assert all(each.accepted_drafts > 0 for each in completions)


@pytest.mark.parametrize("changing", [False, True])
def test_seeded_samples_equal_plain_in_a_mixed_batch(plain_tokens, speculate, changing):
    llm = speculate(speculative_adaptive=changing)
    if changing:
        choose_at_random(llm)
    options = [{}, {"temperature": 1}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"temperature": 0}]
    options += [{"temperature": 1.4, "top_k": 30, "top_p": 0.9, "min_p": 0.01}]
    params = [sampled(120, seed - 3, **each) for seed, each in enumerate(options)]
    prompts = random_prompts(9) * len(params)
    completions = llm.generate(prompts, params)
    assert min(llm.scheduler.meter.rounds.values()) > 0
    assert (0 in llm.scheduler.meter.rounds) == changing
    assert tokens_of(completions) == plain_tokens(prompts, params)
    assert len({tuple(each.token_ids) for each in completions}) == len(params)
    assert sum(each.accepted_drafts > 0 for each in completions) >= 5


def test_later_positions_follow_the_targets_distribution(tiny_model, tiny_draft):
    """The place of each token within the oracle's own distribution, given its prefix, must be uniform."""
    (prompt,) = random_prompts(6)
    count = 2000
    top_p = 0.9
    params = [sampled(4, seed, temperature=1, top_p=top_p) for seed in range(count)]
    completions = make_llm(tiny_model, tiny_draft).generate([prompt] * count, params)
    assert accepted(completions) > count / 10

    texts = torch.tensor([prompt + each.token_ids for each in completions])
    with torch.no_grad():
        chances, order = load_oracle(tiny_model)(texts[:, :-1]).logits[:, -4:].softmax(-1).sort(descending=True)
    chances[chances.cumsum(-1) - chances >= top_p] = 0
    chances /= chances.sum(-1, keepdim=True)
    drawn = order == texts[:, -4:, None]
    assert chances[drawn].all()
    jitter = torch.rand(count * 4, generator=torch.Generator().manual_seed(0))
    places = (chances.cumsum(-1)[drawn] - jitter * chances[drawn]).view(count, 4)
    for position in range(4):
        assert stats.chisquare(places[:, position].histc(20, 0, 1).numpy()).pvalue > 1e-3


def test_a_seed_gives_one_text_alone_later_and_among_others(drafted):
    prompt = random_prompts(12)
    params = sampled(100, 7, temperature=0.8)
    (alone,) = drafted.generate(prompt, params)
    assert alone.accepted_drafts > 0
    drafted.generate(random_prompts(*[10] * 50, seed=1), sampled(5, None))
    assert drafted.generate(prompt, params)[0].token_ids == alone.token_ids

    neighbours = [sampled(40, seed if seed % 2 else None, temperature=0.8) for seed in range(100, 115)]
    crowd = drafted.generate(prompt * 16, [*neighbours[:8], params, *neighbours[8:]])
    assert crowd[8].token_ids == alone.token_ids
    assert len({tuple(each.token_ids) for each in crowd}) == 16
    assert crowd[1].token_ids == drafted.generate(prompt, neighbours[1])[0].token_ids


def test_a_stop_token_or_a_limit_inside_an_accepted_run_cuts_there(tiny_model, tiny_draft):
    drafted = make_llm(tiny_model, tiny_draft)
    (prompt,) = random_prompts(10)
    rounds = rounds_of(drafted, prompt, sampled(120, 1, temperature=1))
    answer = [token for tokens in rounds for token in tokens]
    inside = {token for tokens in rounds for token in tokens[:-1]}
    stops = [index for index, token in enumerate(answer) if token in inside and token not in answer[:index]]
    assert max(map(len, rounds)) >= 3
    assert len(stops) > DEPTH

    params = [sampled(120, 1, temperature=1, stop_token_ids=[answer[index]]) for index in stops]
    for index, completion in zip(stops, drafted.generate([prompt] * len(stops), params), strict=True):
        assert (completion.token_ids, completion.finish_reason) == (answer[: index + 1], "stop")
    for index, completion in enumerate(
        drafted.generate([prompt] * 40, [sampled(n + 1, 1, temperature=1) for n in range(40)])
    ):
        assert (completion.token_ids, completion.finish_reason) == (answer[: index + 1], "length")
    assert_pool_is_whole(drafted)


def test_a_stop_string_inside_an_accepted_run_gives_plains_text_and_count(plain, tiny_model, tiny_draft):
    drafted = make_llm(tiny_model, tiny_draft)
    prompt = random_prompts(10)
    text = plain.generate(prompt, sampled(150, 2, temperature=1))[0].text
    stops = [text[at : at + size] for at in range(len(text) - 3) for size in (1, 3) if text[at : at + size].isascii()]
    params = [sampled(150, 2, temperature=1, stop=stop) for stop in stops]
    completions = drafted.generate(prompt * len(stops), params)
    assert len(stops) >= 60
    assert [each.text for each in completions] == [text[: text.index(stop)] for stop in stops]
    assert tokens_of(completions) == tokens_of(plain.generate(prompt * len(stops), params))
    assert accepted(completions) > 0


@pytest.mark.parametrize("page_size", [1, 16])
@ONE_OF_EACH_KIND
def test_requests_fill_the_context_exactly(plain_tokens, speculate, page_size):
    llm = speculate(context_length=256, page_size=page_size)
    (text,) = random_prompts(5)
    text += plain_tokens([text], greedy(250))[0]  # it repeats itself, which n-gram drafts need
    prompts = [text[:length] for length in (*range(256 - 2 * DEPTH - 2, 256), 200, 5)]
    completions = llm.generate(prompts, greedy(None))
    assert tokens_of(completions) == plain_tokens(prompts, [greedy(256 - len(prompt)) for prompt in prompts])
    assert {each.finish_reason for each in completions} == {"length"}
    assert accepted(completions[:-2]) > 0
    assert_pool_is_whole(llm)


@ONE_OF_EACH_KIND
def test_preempted_requests_lose_and_repeat_nothing(plain_tokens, speculate):
    llm = speculate(max_total_tokens=3 * 336)
    prompts = random_prompts(*[20] * 16)
    params = [greedy(300) if n % 2 else sampled(300, n) for n in range(16)]
    completions = llm.generate(prompts, params)
    assert llm.scheduler.stats().preemptions > 5
    assert tokens_of(completions) == plain_tokens(prompts, params)
    assert all(each.accepted_drafts > 0 for each in completions)
    assert_pool_is_whole(llm)


@pytest.mark.parametrize("page_size", [1, 16])
@ONE_OF_EACH_KIND
def test_every_page_returns_however_requests_end(speculate, page_size):
    llm = speculate(page_size=page_size, max_total_tokens=1024)
    rng = random.Random(0)
    endings = [{"ignore_eos": False}, {"stop_token_ids": [*range(0, VOCAB, 9)]}, {"stop": ["a", "b", "c"]}, {}]
    params = [sampled(rng.randint(1, 33), n, **endings[n % 4]) for n in range(500)]
    completions = llm.generate(random_prompts(*(1 + n % 37 for n in range(500))), params)
    assert {(each.prompt_tokens + len(each.token_ids)) % 16 for each in completions} == set(range(16))
    assert {each.finish_reason for each in completions} == {"stop", "length"}
    assert accepted(completions) > 0
    assert_pool_is_whole(llm)


def test_a_cached_prefix_gives_the_same_text_and_acceptance(speculate):
    llm = speculate()
    prompt, more = random_prompts(2000, 30)
    cold = rounds_of(llm, prompt, sampled(80, 3))
    assert max(map(len, cold)) > 1
    llm.generate(random_prompts(*[50] * 10, seed=1), greedy(20))
    assert llm.generate([prompt], greedy(1))[0].cached_tokens == 1984
    assert rounds_of(llm, prompt, sampled(80, 3)) == cold

    second_turn = prompt + [token for tokens in cold for token in tokens] + more
    (warm,) = llm.generate([second_turn], sampled(80, 4))
    (fresh,) = speculate().generate([second_turn], sampled(80, 4))
    assert (warm.cached_tokens, fresh.cached_tokens) == (2064, 0)
    assert (warm.token_ids, warm.rounds) == (fresh.token_ids, fresh.rounds)


def test_a_page_is_reused_only_with_the_token_that_its_last_draft_row_saw(plain, drafted):
    (page,) = random_prompts(16, seed=5)
    is_block_draft = drafted.shard.report.algorithm in ("dflash", "dflash2", "dspark")
    for llm, expected in ((plain, 16), (drafted, 16 if is_block_draft else 0)):
        llm.generate([[*page, 10, 11]], greedy(1))
        assert llm.generate([[*page, 20, 21]], greedy(1))[0].cached_tokens == expected
        assert llm.generate([[*page, 10, 21]], greedy(1))[0].cached_tokens == 16


@ONE_OF_EACH_KIND
def test_the_chunk_size_changes_neither_the_text_nor_any_rounds_acceptance(speculate):
    (prompt,) = random_prompts(500)
    runs = [rounds_of(speculate(chunked_prefill_size=size), prompt, sampled(150, 5)) for size in (1, 16, 64, -1)]
    assert max(map(len, runs[0])) > 1
    assert runs[1:] == runs[:-1]


def test_a_request_can_turn_speculation_off_for_itself(plain, drafted):
    prompts = random_prompts(12) * 2
    on, off = drafted.generate(prompts, [greedy(120), greedy(120, speculate=False)])
    assert on.token_ids == off.token_ids == plain.generate(prompts[:1], greedy(120))[0].token_ids
    assert on.accepted_drafts > 0
    assert (off.rounds, off.accepted_drafts) == (0, 0)


def test_the_drafts_state_survives_a_spell_at_draft_length_zero(speculate):
    llm = speculate(speculative_adaptive=True)
    (prompt,) = random_prompts(12)
    deepest = llm.shard.report.draft_length
    choose_lengths(llm, lambda: deepest)
    always = rounds_of(llm, prompt, greedy(200))
    draft_lengths = iter([0] * sum(map(len, always[1:40])))
    choose_lengths(llm, lambda: next(draft_lengths, deepest))
    later = always[40:]
    assert max(map(len, later)) > 1
    assert rounds_of(llm, prompt, greedy(200))[-len(later) :] == later


def test_a_tree_is_exact_up_to_the_depth_that_the_targets_window_holds(tmp_path):
    model = save_tiny_model(tmp_path / "model", "mistral", sliding_window=3)
    draft = save_tiny_draft(tmp_path / "draft", model)
    prompts = random_prompts(*range(1, 9))
    params = [sampled(100, seed, temperature=1) for seed in range(8)]
    completions = make_llm(model, draft, speculative_num_steps=2, speculative_eagle_topk=4).generate(prompts, params)
    assert tokens_of(completions) == tokens_of(make_llm(model).generate(prompts, params))
    assert accepted(completions) > 100
    with refusal("a tree of 3 steps does not fit the attention window of 3 tokens"):
        make_llm(model, draft, speculative_num_steps=3, speculative_eagle_topk=4)


@pytest.mark.parametrize("algorithm", ["eagle", "eagle3"])
def test_a_tree_accepts_more_than_the_chain_of_its_depth(tiny_model, tmp_path, algorithm):
    draft = save_tiny_draft(tmp_path, tiny_model, algorithm)
    prompts = random_prompts(*range(5, 13))
    params = [sampled(100, seed, temperature=seed % 2) for seed in range(8)]
    chain, tree = (
        make_llm(tiny_model, draft, speculative_num_steps=3, speculative_eagle_topk=k).generate(prompts, params)
        for k in (1, 4)
    )
    assert all(wide.rounds < narrow.rounds for wide, narrow in zip(tree, chain, strict=True))
