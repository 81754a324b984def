"""The fast path gives what the reference path gives."""

import threading

import pytest
import torch

from engine import SamplingParams
from engine.kernels import backend
from engine.kernels.attention import flash
from engine.kernels.precompile import skipping_kernels
from engine.protocol import Request
from engine.shard.batch import Shape
from tests.engine.parallel.tampering import pad_steps
from tests.engine.support import accepted, assert_pool_is_whole, greedy, load_oracle, make_llm, random_prompts
from tests.tiny import save_tiny_model


def mixed_load(llm, lengths, tokens):
    options = [{"temperature": 0}, {"top_p": 0.8}, {"top_k": 7, "temperature": 0.7}, {}]
    params = [
        SamplingParams(max_tokens=tokens + 3 * n, seed=n, ignore_eos=True, **options[n % 4])
        for n in range(len(lengths))
    ]
    return llm.generate(random_prompts(*lengths), params)


def test_padding_changes_nothing(speculate):
    """Pads each step as its graph would be, on any device, in a pool that starts as NaN."""
    fields = {"chunked_prefill_size": 24, "max_running_requests": 6, "disable_cuda_graph": True}
    exact = speculate(**fields)
    padded = speculate(**fields)
    shard = padded.shard
    with torch.inference_mode():
        for tensor in (*shard.step.target.kv_pool.tensors, *shard.step.drafter.kv_pool.tensors):
            if tensor.is_floating_point():
                tensor[:, 1:] = torch.nan
    pad_steps(padded)

    lengths = (1, 30, 4, 50, 2, 17, 3, 1, 24)
    expected = mixed_load(exact, lengths, 20)
    assert accepted(expected) > 0
    assert mixed_load(padded, lengths, 20) == expected


def test_a_step_with_its_kernels_skipped_names_them_and_leaves_no_trace(speculate, drafted, monkeypatch):
    pytest.importorskip("triton")
    met = set()
    with monkeypatch.context() as patch:
        patch.setattr(backend, "uses_triton", lambda tensor: True)
        llm = speculate(disable_cuda_graph=True)
        with (
            torch.inference_mode(),
            skipping_kernels(lambda kernel, *args, **options: met.add(kernel.fn.__name__)),
        ):
            for shape in (Shape.for_decode(3, llm.shard.report.draft_length), Shape.for_prefill(32, 6)):
                llm.shard._run_padding(shape)
                llm.shard._run_padding(shape._replace(needs_logits_processing=True))
    assert {"_linear", "_attention", "_attend_items", "_process_logits", "_accept"} < met
    assert mixed_load(llm, (1, 12), 20) == mixed_load(drafted, (1, 12), 20)


@pytest.mark.gpu
def test_a_start_compiles_its_kernels_side_by_side(tmp_path, monkeypatch):
    threads = []

    def note(**compiled):
        threads.append(threading.current_thread())

    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", note)
    make_llm(save_tiny_model(tmp_path, hidden_size=80, head_dim=40), dtype="bfloat16")  # sizes that no other test has
    assert len(set(threads)) > 1
    assert threads.count(threading.current_thread()) < len(threads) / 3


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests cover this")
def test_the_engine_gives_the_same_through_the_interpreted_kernels(plain, speculate, monkeypatch):
    pytest.importorskip("triton")
    # The interpreter has time for few tokens, so the prompt is one whose drafts are accepted at once.
    starts = random_prompts(*[4] * 40)
    echoes = [x + y.token_ids + x for x, y in zip(starts, plain.generate(starts, greedy(6)), strict=True)]
    counts = [each.accepted_drafts for each in speculate().generate(echoes, greedy(5))]
    prompts = [echoes[counts.index(max(counts))], [7]]
    params = [greedy(5), SamplingParams(max_tokens=7, temperature=0.3, top_p=0.9, seed=1)]
    expected = speculate(chunked_prefill_size=12).generate(prompts, params)
    assert accepted(expected) > 0
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    assert speculate(chunked_prefill_size=12).generate(prompts, params) == expected


@pytest.mark.gpu
def test_graphs_eager_and_the_cpu_give_the_same_tokens_and_acceptance(speculate):
    """The tiny drafts' auxiliary layers are not the default ones."""
    lengths = [1 + 37 * n % 150 for n in range(30)] + [1500]
    graphs, eager, cpu = (
        mixed_load(speculate(chunked_prefill_size=1200, **fields), lengths, 40)
        for fields in ({}, {"disable_cuda_graph": True}, {"device": "cpu"})
    )
    assert accepted(graphs) > len(lengths)
    assert graphs == eager == cpu


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_no_step_waits_for_the_device(speculate, eager):
    llm = speculate(dtype="bfloat16", disable_cuda_graph=eager, max_total_tokens=1800)
    torch.cuda.set_sync_debug_mode("error")
    try:
        completions = mixed_load(llm, [5, 300, 40, 1300, 20, 90], 200)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert accepted(completions) > 0
    assert llm.scheduler.stats().preemptions > 0
    assert_pool_is_whole(llm)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "flash", "auto"])
def test_in_16_bits_each_backend_leaves_the_oracle_only_at_near_ties(tiny_model, speculate, backend):
    if backend != "triton" and not flash.is_installed():
        pytest.skip("needs the flash extra")
    prompts = random_prompts(1, 20, 300, 1500, 77)
    oracle = load_oracle(tiny_model)
    completions = speculate(dtype="float16", attention_backend=backend).generate(prompts, greedy(150))
    assert accepted(completions) > 0
    for prompt, each in zip(prompts, completions, strict=True):
        logits = oracle(torch.tensor([prompt + each.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        assert (logits.amax(1) - logits[range(150), each.token_ids]).max() < 0.05


@pytest.mark.gpu
def test_a_round_is_two_graph_launches_and_no_kernel_launch(speculate):
    drafted = speculate(page_size=64)  # so that the round needs no new page
    drafted.scheduler.add(Request("counted", [5, 6, 7], SamplingParams(max_tokens=12, ignore_eos=True)))
    drafted.step()
    with torch.profiler.profile() as profile:
        drafted.step()
    while not drafted.scheduler.idle:
        drafted.step()
    launches = [event.name for event in profile.events() if "Launch" in event.name]
    assert launches == ["cudaGraphLaunch"] * 2
