import logging

import pytest
import torch
from msgspec.structs import replace

from engine import LLM
from engine.checkpoints.weights import Weights
from engine.errors import RequestError
from engine.shard import Shard, memory
from tests.engine.support import accepted, greedy, make_llm, random_prompts, refusal
from tests.tiny import QWEN3_5, edit_checkpoint, save_tiny_model

TOKEN_BYTES = 4 * 2 * 2 * 16 * 4  # layers, K and V, KV heads, head_dim, float32


@pytest.fixture
def leave_free(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "available_bytes", lambda *_: size)


def test_weights_that_cannot_fit_are_refused_before_they_are_read(tmp_path):
    model = edit_checkpoint(save_tiny_model(tmp_path), {"intermediate_size": 2**36})
    with refusal("too little memory", "the weights need 196608.0 GiB", "use a smaller model"):
        make_llm(model)


def test_a_pool_that_cannot_fit_is_refused(tiny_model):
    with refusal("too little memory", f"KV for {2**40} tokens", "lower --max-total-tokens"):
        make_llm(tiny_model, max_total_tokens=2**40)


def test_working_space_is_set_aside_before_the_pool(tiny_model, leave_free):
    leave_free(2 << 20)
    fields = {"max_total_tokens": 512, "max_running_requests": 2}
    assert make_llm(tiny_model, chunked_prefill_size=16, **fields).shard.report.pages == 32
    with refusal("too little memory", "working space", "--chunked-prefill-size"):
        make_llm(tiny_model, chunked_prefill_size=2048, **fields)


def test_the_pool_follows_free_memory_and_stays_within_it(tiny_model, leave_free):
    tokens = []
    for free in (32 << 20, 128 << 20):
        leave_free(free)
        tokens.append(16 * make_llm(tiny_model, max_total_tokens=None).shard.report.pages)
        assert free / 8 < tokens[-1] * TOKEN_BYTES < free
    assert tokens[1] > 4 * tokens[0]


def test_a_pool_must_hold_one_request_of_the_context_that_was_asked_for(tiny_model, tiny_draft):
    with refusal("--max-total-tokens 256", "needs 272", "lower --context-length"):
        make_llm(tiny_model, tiny_draft, context_length=256, max_total_tokens=256)
    llm = make_llm(tiny_model, tiny_draft, context_length=256, max_total_tokens=272)
    completions = llm.generate(random_prompts(200, 9), greedy(None))
    assert [each.prompt_tokens + len(each.token_ids) for each in completions] == [256, 256]
    assert accepted(completions) > 0


def test_a_small_pool_shortens_the_default_context_and_says_so(tiny_model, caplog):
    with caplog.at_level(logging.WARNING, "engine"):
        llm = make_llm(tiny_model, max_total_tokens=64)
    assert caplog.messages == ["the KV pool limits the context to 62 tokens, of the model's 2560"]
    assert len(llm.generate(random_prompts(10), greedy(None))[0].token_ids) == 52
    with pytest.raises(RequestError, match="context length of 62"):
        llm.generate(random_prompts(62), greedy(1))


def test_default_sizes_fall_to_fit_and_the_scheduler_and_a_restart_follow_them(tmp_path, leave_free, caplog):
    hybrid = save_tiny_model(tmp_path, **QWEN3_5 | {"linear_value_head_dim": 256, "linear_key_head_dim": 16})
    leave_free(48 << 20)
    with caplog.at_level(logging.WARNING, "engine"):
        llm = LLM(model=str(hybrid), device="cpu")
    report = llm.shard.report
    assert 1 <= report.max_running_requests < 128
    assert f"--max-running-requests {report.max_running_requests} (from 128)" in caplog.text
    assert report.pages * 16 >= 8192
    completions = llm.generate(random_prompts(*[3] * (report.max_running_requests + 3)), greedy(4))
    assert {each.finish_reason for each in completions} == {"length"}
    assert llm.scheduler.stats().largest_round == report.max_running_requests

    leave_free(1 << 30)
    again = Shard(llm.config, previous=report).report
    assert replace(again, pages=report.pages) == report


def test_sizes_that_the_user_set_are_refused_before_any_weight_is_read(tmp_path, leave_free, monkeypatch):
    hybrid = save_tiny_model(tmp_path, **QWEN3_5 | {"linear_value_head_dim": 256, "linear_key_head_dim": 16})
    leave_free(48 << 20)
    monkeypatch.delattr(Weights, "stored")
    with refusal("too little memory", "It fits with --max-running-requests"):
        LLM(model=str(hybrid), device="cpu", max_running_requests=128)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_weight_does_not_pin_the_rest_of_a_freed_temporary():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    limit = torch.cuda.memory_stats().get("max_split_size", -1)
    with memory.unsplit_blocks():
        torch.empty(340 << 20, dtype=torch.uint8, device="cuda")
        weight = torch.empty(170 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()

    assert torch.cuda.memory_reserved() - before <= weight.nbytes
    assert torch.cuda.memory_stats()["max_split_size"] == limit
