"""Every layout gives the tokens and the acceptance of one rank, in float32."""

import random

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from safetensors.torch import load_file

from engine import SamplingParams
from engine.protocol import Padding, Request
from tests.engine.conftest import METHODS, methods
from tests.engine.drafts.variants import save_draft
from tests.engine.parallel.split import RankError, SplitLLM
from tests.engine.parallel.tampering import nudge_the_second_rank, pad_rounds, poison
from tests.engine.support import accepted, assert_pool_is_whole, greedy, make_llm, random_prompts, tokens_of
from tests.tiny import MIXTRAL, QWEN3_MOE, edit_checkpoint, quantise_checkpoint, save_tiny_draft, save_tiny_model

TP = {"tp_size": 2}
DP = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
BOTH = {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2}
LAYOUTS = {"tp 2": TP, "dp 2": DP, "tp 4, dp 2, ep 2": BOTH}
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="four ranks on one card would take minutes")


def load(tokens=14):
    """No prompt is cut into chunks, and no draw rides in another's prefill, so the rounds are the same anywhere."""
    options = [
        {"temperature": 0},
        {"top_p": 0.8, "logprobs": 2},
        {"temperature": 0.5, "frequency_penalty": 0.3},
        {"temperature": 0, "grammar": LLMatcher.grammar_from_regex("[a-z ]{99}"), "ignore_eos": False},
        {"temperature": 0.3},
    ]
    params = [
        SamplingParams(**{"max_tokens": tokens + 2 * n, "seed": n, "ignore_eos": True} | each)
        for n, each in enumerate(options)
    ]
    return random_prompts(1, 30, 7, 19, 60), params


def assert_same_as_one_rank(split, single):
    prompts, params = load()
    expected = single.generate(prompts, params)
    actual = split.generate(prompts, params)
    assert tokens_of(actual) == tokens_of(expected)
    scores = ([each.chosen for each in completions[1].logprobs] for completions in (actual, expected))
    assert next(scores) == pytest.approx(next(scores), abs=1e-3)
    # When a grammar becomes ready is a matter of chance, and a step in which it joins verifies nothing.
    del prompts[3], params[3]
    expected = single.generate(prompts, params)
    actual = split.generate(prompts, params)
    assert [(each.rounds, each.accepted_drafts) for each in actual] == [
        (each.rounds, each.accepted_drafts) for each in expected
    ]
    assert_pool_is_whole(split)
    return accepted(actual)


@pytest.mark.parametrize(
    "layout", ["tp 2", "dp 2", pytest.param("tp 4, dp 2, ep 2", marks=[on_a_cpu, pytest.mark.slow])]
)
@pytest.mark.parametrize("method", methods("eagle"))
def test_each_draft_method_under_each_layout(moe, tmp_path, method, layout):
    """On a GPU the rounds are graphs, with NCCL inside them, and no step may wait for the device."""
    algorithm, fields = METHODS[method]
    draft = algorithm and save_draft(tmp_path, moe, algorithm)
    fields = fields | {"max_running_requests": 6}
    with SplitLLM(moe, draft, **fields | LAYOUTS[layout]) as split:
        drafts = assert_same_as_one_rank(split, make_llm(moe, draft, **fields))
        repeating = split.generate([[5, 9] * 4], greedy(20, logit_bias={5: 100}))
        assert drafts + accepted(repeating) > 0
        assert any(plans[0].bucket for plans in split.steps) == torch.cuda.is_available()


@on_a_cpu
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {"tp_size": 4}),
        ({"family": "qwen2"}, {"tp_size": 3, "attn_dp_size": 3}),
        (MIXTRAL, {"tp_size": 4, "ep_size": 4}),
        (MIXTRAL | {"stacked": True}, BOTH),
        (QWEN3_MOE | {"stacked": True, "fp8": True}, {"tp_size": 4, "attn_dp_size": 4, "ep_size": 2}),
        (QWEN3_MOE | {"fp8": True}, {"tp_size": 4}),
    ],
    ids=["biases, more ranks than KV heads", "3 groups", "an expert a rank", "stacked", "stacked fp8", "fp8"],
)
@pytest.mark.slow
def test_each_kind_of_checkpoint_is_split_rightly(tmp_path, model, layout):
    folder = save_tiny_model(tmp_path / "model", **{key: value for key, value in model.items() if key != "fp8"})
    draft = save_tiny_draft(tmp_path / "draft", folder)
    if "fp8" in model:
        quantise_checkpoint(folder)
    with SplitLLM(folder, draft, **layout) as split:
        assert assert_same_as_one_rank(split, make_llm(folder, draft)) > 0


def test_a_rank_reads_nothing_but_its_own_part(tmp_path):
    folder = save_tiny_model(tmp_path)
    name = "model.layers.1.mlp.down_proj.weight"
    damaged = load_file(folder / "model.safetensors")[name].clone()
    damaged[0, 48] = torch.nan
    edit_checkpoint(folder, tensors={name: damaged})
    fields = {"tp_size": 2, "device": "cpu"}
    with pytest.raises(RankError, match="holds NaN") as failure:
        SplitLLM(folder, **fields)
    assert failure.value.rank == 1


def staggered(llm):
    """A request alone; then, while it decodes, a long prompt and some short ones."""
    prompts = random_prompts(9, 150, 3, 20, 5, 12)
    texts = {}
    for number, prompt in enumerate(prompts):
        llm.scheduler.add(Request(str(number), prompt, greedy(50 - 6 * number)))
        for _ in range(4 if number == 0 else number % 2):
            for output in llm.step():
                texts.setdefault(output.id, []).extend(output.tokens)
    while not llm.scheduler.idle:
        for output in llm.step():
            texts.setdefault(output.id, []).extend(output.tokens)
    return texts


@pytest.mark.parametrize(
    "layout",
    [
        DP,
        *(pytest.param(four, marks=[on_a_cpu, pytest.mark.slow]) for four in (BOTH, {"tp_size": 4, "attn_dp_size": 4})),
    ],
    ids=["dp 2", "tp 4, dp 2", "dp 4"],
)
@pytest.mark.parametrize("prepare", [(), (poison,), (poison, pad_rounds)], ids=["plain", "poisoned", "in buckets"])
def test_groups_idle_prefill_and_verify_side_by_side(moe, moe_draft, layout, prepare):
    if prepare and torch.cuda.is_available():
        pytest.skip("graphs are captured before they could be poisoned")
    with SplitLLM(moe, moe_draft, prepare, chunked_prefill_size=16, **layout) as split:
        assert staggered(split) == staggered(make_llm(moe))
        assert_pool_is_whole(split)
        stats = split.scheduler.stats()
        steps = split.steps
    assert min(*stats.padded_steps.values(), stats.pad_rows, stats.idle_steps) > 0
    assert any(any(p.chunks for p in plans) and any(p.draft_length for p in plans) for plans in steps)
    assert any(any(p.chunks for p in plans) and not all(p.rows for p in plans) for plans in steps)


def test_a_lone_request_speculates_as_on_one_rank_with_the_tuner_measuring_across_ranks(moe, moe_draft):
    prompts = random_prompts(12)
    single = make_llm(moe, moe_draft)
    expected = single.generate(prompts, greedy(40))
    with SplitLLM(moe, moe_draft, **DP) as split:
        assert split.generate(prompts, greedy(40)) == expected
    assert accepted(expected) > 0
    with SplitLLM(moe, moe_draft, speculative_adaptive=True, max_running_requests=2, **DP) as split:
        assert len(split.scheduler.report.costs[0]) > 1
        assert tokens_of(split.generate(prompts, greedy(40))) == tokens_of(expected)


@pytest.mark.parametrize("method", ["eagle3", "eagle3 tree", "dflash"])
def test_a_near_tie_on_one_rank_cannot_part_the_ranks(tmp_path, method):
    """Each odd token's output row is its even neighbour's, so every draw and every draft is a tie."""
    folder = save_tiny_model(tmp_path / "model", num_hidden_layers=3)
    algorithm, fields = METHODS[method]
    head = load_file(folder / "model.safetensors")["lm_head.weight"].clone()
    head[1::2] = head[:-1:2]
    draft = save_draft(tmp_path / "draft", edit_checkpoint(folder, tensors={"lm_head.weight": head}), algorithm)
    prompts = random_prompts(*[3 + n % 9 for n in range(200)])
    runs = []
    for prepare in ((), (nudge_the_second_rank,)):
        with SplitLLM(folder, draft, prepare, device="cpu", max_running_requests=200, **fields | TP) as split:
            runs.append(split.generate(prompts, greedy(8)))
    assert runs[0] == runs[1]
    assert accepted(runs[0]) > 0


def test_unseeded_samples_vary_but_not_between_ranks(tiny_model, tiny_draft):
    rng = random.Random(0)
    texts = {}
    with SplitLLM(tiny_model, tiny_draft, device="cpu", max_running_requests=16, **TP) as split:
        params = SamplingParams(max_tokens=12, ignore_eos=True)
        for output in split.run(Request(str(number), [5, 6, 7], params) for number in range(100)):
            texts.setdefault(output.id, []).extend(output.tokens)
            if rng.random() < 0.03:
                split.scheduler.abort(output.id)
        assert_pool_is_whole(split)
    whole = [tuple(text) for text in texts.values() if len(text) == 12]
    assert len(whole) < 100
    assert len(set(whole)) > len(whole) / 2


def test_random_arrivals_aborts_and_timeouts_across_groups_end_with_every_page_back(moe, moe_draft):
    rng = random.Random(1)
    prompts = random_prompts(*range(1, 61))
    texts = {}
    reasons = {}
    fields = {"max_running_requests": 6, "max_total_tokens": 120, "page_size": 4, "chunked_prefill_size": 16}
    with SplitLLM(moe, moe_draft, device="cpu", waiting_timeout=25, running_timeout=14, **fields | DP) as split:
        split.scheduler = type(split.scheduler)(split.config, [split.scheduler.report], lambda: len(split.steps))
        arrivals = list(enumerate(prompts))
        rng.shuffle(arrivals)
        while arrivals or not split.scheduler.idle:
            while arrivals and rng.random() < 0.4:
                number, prompt = arrivals.pop()
                split.scheduler.add(Request(str(number), prompt, greedy(rng.randrange(1, 30))))
            if rng.random() < 0.5:
                split.scheduler.abort(str(rng.randrange(60)))
            for output in split.step():
                assert output.id not in reasons
                texts.setdefault(output.id, []).extend(output.tokens)
                if output.finish_reason:
                    reasons[output.id] = output.finish_reason
        assert_pool_is_whole(split)
        assert split.scheduler.stats().preemptions > 0
    assert (len(reasons), set(reasons.values())) == (60, {"length", "abort", "timeout"})
    for number, expected in enumerate(tokens_of(make_llm(moe).generate(prompts, greedy(30)))):
        assert texts[str(number)] == expected[: len(texts[str(number)])]


def test_ranks_with_different_plans_say_so_instead_of_hanging(tiny_model):
    with SplitLLM(tiny_model, max_running_requests=2, **DP) as split:
        split.scheduler.add(Request("one", [5, 6, 7], greedy(1)))
        first, second = split.scheduler.plan()
        split.pipes[0].send(first)
        split.pipes[1].send(replace(second, padding=Padding("max_len", (3, 0))))
        with pytest.raises(RankError, match=r"rank 0 was to run step 0 \(sum_len, rows \[3, 0\].*rank 1 .*max_len"):
            split.receive()
