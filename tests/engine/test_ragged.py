"""Each request verifies its own number of drafts, beside prefills, and still gets what plain decoding gives it."""

import pytest
import torch
from llguidance import LLMatcher

from engine import SamplingParams
from engine.protocol import Request
from engine.scheduler import Scheduler
from engine.scheduler.tuner import Choice
from tests.engine.conftest import METHODS, methods
from tests.engine.drafts.variants import save_draft
from tests.engine.mtp import add_mtp
from tests.engine.parallel.split import SplitLLM
from tests.engine.parallel.tampering import pad_rounds, pad_steps, poison
from tests.engine.support import assert_pool_is_whole, choose_at_random, greedy, make_llm, random_prompts
from tests.tiny import QWEN3_NEXT, VOCAB, save_tiny_model

SMALL = {"chunked_prefill_size": 12, "max_running_requests": 6}
TUNED = SMALL | {"speculative_adaptive": True}
OPTIONS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.4, "top_p": 0.9, "prompt_logprobs": 1, "logprobs": 1},
    {"temperature": 0, "grammar": LLMatcher.grammar_from_regex("[a-z ]{99}"), "ignore_eos": False},
    {"temperature": 0.4, "frequency_penalty": -0.3, "repetition_penalty": 1.1},
    {"temperature": 0, "speculate": False},
    {"temperature": 0, "min_tokens": 9, "stop_token_ids": [*range(5, VOCAB, 5)], "ignore_eos": False},
    {"temperature": 0},
    {"temperature": 0.3},
]


def arriving(llm, params, lengths=(9, 30, 3, 20, 5, 40, 1, 17)):
    """A request arrives every other step. Returns each one's outputs."""
    outputs = {}
    for number, (prompt, own_params) in enumerate(zip(random_prompts(*lengths), params, strict=True)):
        llm.scheduler.add(Request(str(number), prompt, own_params))
        outputs[str(number)] = []
        for output in llm.step() + llm.step():
            outputs[output.id].append(output)
    while not llm.scheduler.idle:
        for output in llm.step():
            outputs[output.id].append(output)
    assert_pool_is_whole(llm)
    return list(outputs.values())


def replies(llm):
    """Each request's tokens, and the logprobs of all of them."""
    params = [SamplingParams(**{"max_tokens": 28, "seed": n, "ignore_eos": True} | x) for n, x in enumerate(OPTIONS)]
    outputs = arriving(llm, params)
    rows = [row for own in outputs for each in own for row in (each.prompt_logprobs or []) + (each.logprobs or [])]
    tokens = [[token for each in own for token in each.tokens] for own in outputs]
    return tokens, [value for row in rows for value in (row.chosen, *(top for _, top in row.top))]


def assert_same_under_random_budgets(llm, expected):
    choose_at_random(llm)
    plans = []
    plan = llm.scheduler.plan
    llm.scheduler.plan = lambda: (step := plan(), plans.extend(step))[0]
    tokens, logprobs = replies(llm)
    assert tokens == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=1e-3)
    meter = llm.scheduler.meter
    assert sum(count > 0 for count in meter.lengths) > 3
    assert sum(meter.accepted) == sum(meter.accepted_by_source.values()) > 0
    assert any(each.chunks and each.draft_budget for each in plans)


@pytest.fixture(scope="module")
def expected(plain):
    return replies(plain)


@pytest.mark.parametrize("speculate", methods("eagle", "eagle3", "ngram"), indirect=True)
@pytest.mark.parametrize("padded", [pytest.param(False, marks=pytest.mark.slow), True])
def test_any_budget_gives_plain_decodings_text_and_logprobs(expected, speculate, padded):
    llm = speculate(**TUNED, disable_cuda_graph=not padded)
    assert_same_under_random_budgets(pad_steps(llm) if padded else llm, expected)


@pytest.mark.parametrize(
    ("method", "padded"),
    [
        ("ngram", True),
        pytest.param("ngram", False, marks=pytest.mark.slow),
        *(pytest.param(method, True, marks=pytest.mark.slow) for method in ("dflash2", "dspark", "suffix")),
    ],
)
def test_a_hybrid_commits_only_accepted_drafts_beside_a_prefill(tmp_path, method, padded):
    model = save_tiny_model(tmp_path / "model", **QWEN3_NEXT)
    algorithm, fields = METHODS[method]
    draft = algorithm and save_draft(tmp_path / "draft", model, algorithm)
    llm = make_llm(model, draft, **TUNED | fields, disable_cuda_graph=not padded)
    with torch.inference_mode():
        llm.shard.step.target.state_pool.states.fill_(torch.nan)
    expected = replies(make_llm(model, speculative_algorithm="none"))
    assert_same_under_random_budgets(pad_steps(llm) if padded else llm, expected)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"tp_size": 2, "attn_dp_size": 2}], ids=["tp 2", "dp 2"])
@pytest.mark.parametrize("method", ["eagle3 tree", "dflash2 tree with suffix", "dspark", "suffix", "hybrid mtp"])
def test_any_budget_gives_the_same_over_several_ranks(tmp_path, method, layout):
    model = save_tiny_model(tmp_path / "model", **QWEN3_NEXT if method == "hybrid mtp" else {})
    if method == "hybrid mtp":
        add_mtp(model)
    algorithm, fields = METHODS.get(method, (None, {}))
    draft = algorithm and save_draft(tmp_path / "draft", model, algorithm)
    expected = replies(make_llm(model, speculative_algorithm="none"))
    prepare = () if torch.cuda.is_available() else (poison, pad_rounds)
    with SplitLLM(model, draft, prepare, **TUNED | fields | layout) as split:
        assert_same_under_random_budgets(split, expected)


@pytest.mark.parametrize("speculate", methods("eagle", "eagle3 tree", "dflash", "ngram"), indirect=True)
def test_at_a_pinned_length_a_request_accepts_as_many_drafts_under_arrivals_as_alone(speculate):
    llm = speculate(**SMALL, disable_radix_cache=True)
    lengths = (9, 30, 12, 20, 25, 40)
    crowd = [own[-1] for own in arriving(llm, [greedy(30)] * len(lengths), lengths)]
    alone = [llm.generate([prompt], greedy(30))[0] for prompt in random_prompts(*lengths)]
    assert [(each.rounds, each.accepted) for each in crowd] == [(each.rounds, each.accepted_drafts) for each in alone]
    assert sum(each.accepted for each in crowd) > 0


@pytest.mark.slow
def test_rows_go_to_the_requests_whose_drafts_are_accepted(tiny_model):
    """The earlier request would win a tie, but it samples at random, and the later one repeats a token."""
    llm = make_llm(tiny_model, speculative_algorithm="ngram", **TUNED, disable_cuda_graph=True)
    llm.scheduler.tuner.choose = lambda load: Choice(7, 7) if load.num_requests else Choice(0, 0)
    erratic = SamplingParams(max_tokens=30, temperature=50, seed=0, ignore_eos=True)
    outputs = arriving(llm, [erratic, greedy(260, logit_bias={5: 100})], (8, 8))
    late_drafts = outputs[0][-2].drafted - outputs[0][-12].drafted
    assert late_drafts == 0
    assert outputs[1][-1].accepted > 6 * outputs[1][-1].rounds


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_no_ragged_step_waits_for_the_device(speculate, eager):
    llm = speculate(**TUNED, dtype="bfloat16", disable_cuda_graph=eager)
    choose_at_random(llm)
    torch.cuda.set_sync_debug_mode("error")
    try:
        replies(llm)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(llm.scheduler.meter.accepted) > 0


@pytest.mark.parametrize("speculate", ["eagle3 tree"], indirect=True)
def test_the_tuner_times_every_graph_and_plans_only_steps_that_have_one(expected, speculate):
    llm = pad_steps(speculate(**TUNED))
    llm.shard.measure_costs()
    report = llm.shard.report
    assert tuple(bucket for bucket, _ in report.round_costs.verify) == report.verify_buckets
    llm.scheduler = Scheduler(llm.config, [report])
    assert replies(llm)[0] == expected[0]
