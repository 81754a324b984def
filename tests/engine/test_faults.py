"""What befalls one request leaves the others, and the pool, as they were."""

import pytest
import torch
from llguidance import LLMatcher
from msgspec.structs import replace

from engine import SamplingParams
from engine.protocol import Request
from engine.scheduler import Scheduler
from tests.engine.support import accepted, assert_pool_is_whole, greedy, random_prompts, tokens_of


def test_a_running_timeout_ends_a_first_wave_in_mid_verify_and_spares_the_second(plain, speculate):
    llm = speculate(max_running_requests=48, running_timeout=10)
    now = [0]
    last = {}
    llm.scheduler = Scheduler(llm.config, [llm.shard.report], lambda: now[0])
    first = random_prompts(*range(5, 37))
    second = random_prompts(*range(20, 36), seed=1)
    texts = {f"second {number}": [] for number in range(16)}
    for wave, prompts, tokens, seconds in (("first", first, 2000, 5), ("second", second, 60, 11)):
        for number, prompt in enumerate(prompts):
            llm.scheduler.add(Request(f"{wave} {number}", prompt, greedy(tokens)))
        outputs = [output for _ in range(6) for output in llm.step()]
        now[0] = seconds
        while wave == "second" and not llm.scheduler.idle:
            outputs += llm.step()
        for output in outputs:
            last[output.id] = output
            texts.get(output.id, []).extend(output.tokens)
    assert [last[f"first {number}"].finish_reason for number in range(32)] == ["timeout"] * 32
    assert [*texts.values()] == tokens_of(plain.generate(second, greedy(60)))
    assert sum(last[name].accepted for name in texts) > 0
    assert_pool_is_whole(llm)


@pytest.mark.parametrize("options", [{}, {"top_k": 5, "top_p": 0.9, "logprobs": 1, "logit_bias": {0: -100}}])
def test_nan_logits_fail_their_request_alone(plain, speculate, options):
    llm = speculate()
    params = SamplingParams(max_tokens=40, temperature=0.3, seed=1, ignore_eos=True, **options)
    prompts = random_prompts(9, 20, 33)
    expected = tokens_of(plain.generate(prompts, params))
    with torch.inference_mode():
        llm.shard.step.target.layers[0].mixer.cos_sin[150] = torch.nan  # a position that one request reaches
    for _ in range(2):  # the second time, in the pages that the NaN was written to
        failed, *others = llm.generate([[5] * 170, *prompts], params)
        assert (failed.finish_reason, failed.token_ids) == ("error", [])
        assert "NaN" in failed.error
        assert tokens_of(others) == expected
    assert_pool_is_whole(llm)


def test_a_request_goes_on_in_another_engine_from_any_round(plain, drafted):
    grammar = LLMatcher.grammar_from_regex(r"([a-m]{1,6} ){30}")
    params = SamplingParams(max_tokens=40, temperature=0.5, seed=3, frequency_penalty=-0.2, grammar=grammar, logprobs=0)
    request = Request("whole", *random_prompts(20), params, choice=2)
    rounds = [*drafted.run(iter([request]))]
    tokens = [token for output in rounds for token in output.tokens]
    assert accepted(drafted.generate([request.prompt], greedy(150))) > 0
    for cut in rounds[:-1:4]:
        earlier = replace(cut, offset=0, tokens=tokens[: cut.offset + len(cut.tokens)])
        rest = [*plain.run(iter([replace(request, earlier=earlier)]))]
        assert earlier.tokens + [token for output in rest for token in output.tokens] == tokens
        assert (rest[0].offset, rest[-1].drafted, rest[-1].accepted) == (len(earlier.tokens), cut.drafted, cut.accepted)
