"""The fast path gives what the reference path gives."""

import pytest
import torch
from msgspec.structs import replace

from engine import SamplingParams
from engine.kernels import backend
from engine.protocol import Request
from engine.scheduler import Scheduler
from engine.shard.batch import Shape
from engine.shard.graphs import Eager
from tests.engine.support import accepted, assert_pool_is_whole, make_llm, random_prompts
from tests.tiny import save_tiny_draft


def mixed_load(llm, lengths, tokens):
    options = [{"temperature": 0}, {"top_p": 0.8}, {"top_k": 7, "temperature": 0.7}, {}]
    params = [
        SamplingParams(max_tokens=tokens + 3 * n, seed=n, ignore_eos=True, **options[n % 4])
        for n in range(len(lengths))
    ]
    return llm.generate(random_prompts(*lengths), params)


def test_padding_changes_nothing(tiny_model, tiny_draft):
    """Pads each step as its graph would be, on any device, in a pool that starts as NaN."""
    fields = {"chunked_prefill_size": 24, "max_running_requests": 6, "disable_cuda_graph": True}
    exact, padded = make_llm(tiny_model, tiny_draft, **fields), make_llm(tiny_model, tiny_draft, **fields)
    shard = padded.shard
    with torch.inference_mode():
        for attention in shard.step.target.attentions + shard.step.drafter.attentions:
            for pool in attention.kv:
                pool[1:] = torch.nan
    padded.scheduler = Scheduler(padded.config, [replace(shard.report, decode_buckets=(4, 6), prefill_buckets=(4, 32))])
    for shape in (Shape.for_decode(4, 4), Shape.for_decode(6, 4), Shape.for_prefill(4, 6), Shape.for_prefill(32, 6)):
        shard._graphs[shape] = Eager(shard.step, shape, shard.device)

    lengths = (1, 30, 4, 50, 2, 17, 3, 1, 24)
    expected = mixed_load(exact, lengths, 20)
    assert accepted(expected) > 0
    assert mixed_load(padded, lengths, 20) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests cover this")
def test_the_engine_gives_the_same_through_the_interpreted_kernels(tiny_model, tiny_draft, monkeypatch):
    pytest.importorskip("triton")
    fields = {"chunked_prefill_size": 12, "speculative_num_steps": 2}
    expected = mixed_load(make_llm(tiny_model, tiny_draft, **fields), (3, 17), 5)
    assert accepted(expected) > 0
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    assert mixed_load(make_llm(tiny_model, tiny_draft, **fields), (3, 17), 5) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("layer_ids", [[0, 1, 2], [1, 2, 3]])
def test_graphs_eager_and_the_cpu_give_the_same_tokens_and_acceptance(tiny_model, tmp_path, layer_ids):
    draft = save_tiny_draft(tmp_path, tiny_model, eagle_config={"eagle_aux_hidden_state_layer_ids": layer_ids})
    lengths = [1 + 37 * n % 150 for n in range(30)] + [1500]
    graphs, eager, cpu = (
        mixed_load(make_llm(tiny_model, draft, chunked_prefill_size=1200, **fields), lengths, 40)
        for fields in ({}, {"disable_cuda_graph": True}, {"device": "cpu"})
    )
    assert all(each.accepted_drafts > 0 for each in graphs)
    assert graphs == eager == cpu


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_no_step_waits_for_the_device(tiny_model, tiny_draft, eager):
    llm = make_llm(tiny_model, tiny_draft, dtype="bfloat16", disable_cuda_graph=eager, max_total_tokens=1800)
    torch.cuda.set_sync_debug_mode("error")
    try:
        completions = mixed_load(llm, [5, 300, 40, 1300, 20, 90], 200)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert accepted(completions) > 0
    assert llm.scheduler.stats().preemptions > 0
    assert_pool_is_whole(llm)


@pytest.mark.gpu
def test_a_round_is_two_graph_launches_and_no_kernel_launch(tiny_model, tiny_draft):
    drafted = make_llm(tiny_model, tiny_draft, page_size=64)  # so that the round needs no new page
    drafted.scheduler.add(Request("counted", [5, 6, 7], SamplingParams(max_tokens=12, ignore_eos=True)))
    drafted.step()
    with torch.profiler.profile() as profile:
        drafted.step()
    while not drafted.scheduler.idle:
        drafted.step()
    launches = [event.name for event in profile.events() if "Launch" in event.name]
    assert launches == ["cudaGraphLaunch"] * 2
