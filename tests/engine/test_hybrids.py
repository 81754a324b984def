"""Models with Gated DeltaNet layers, and their MTP heads."""

import json
import logging
import shutil

import pytest
import torch

from engine import EngineConfig, SamplingParams
from engine.checkpoints.eos import read_eos_tokens
from engine.draft_methods import takes_checkpoint
from engine.drafts.base import Proposal
from engine.kernels import backend
from engine.preflight import preflight
from engine.protocol import Output, Request
from tests.engine.drafts.recording import record_rounds
from tests.engine.drafts.variants import save_draft
from tests.engine.mtp import add_mtp
from tests.engine.parallel.split import SplitLLM
from tests.engine.parallel.tampering import pad_rounds, pad_steps, poison
from tests.engine.support import (
    accepted,
    assert_greedy_in_transformers,
    assert_pool_is_whole,
    choose_at_random,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
    refusal,
    tokens_of,
)
from tests.tiny import EOS, QWEN3_5, QWEN3_NEXT, edit_checkpoint, save_tiny_model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    kinds = {"dense": QWEN3_5 | {"vision": True}, "moe": QWEN3_NEXT}
    folders = {name: save_tiny_model(tmp_path_factory.mktemp(name), **kind) for name, kind in kinds.items()}
    return {name: (folder, add_mtp(folder)) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def hybrid(trained):
    return trained["dense"][0]


@pytest.fixture(scope="module")
def undrafted(hybrid):
    return make_llm(hybrid, speculative_algorithm="none")


def mixed_load(llm, tokens=40):
    options = [{"temperature": 0}, {"top_p": 0.8}, {"temperature": 0.5, "frequency_penalty": 0.3}, {"temperature": 0}]
    params = [SamplingParams(max_tokens=tokens, seed=n, ignore_eos=True, **each) for n, each in enumerate(options)]
    return llm.generate([*random_prompts(1, 70, 23), [5, 9] * 8], params)


@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash", "dflash2", "dspark", "ngram", "suffix"])
def test_each_draft_gives_plain_decodings_tokens_through_preemption(hybrid, undrafted, tmp_path, method):
    draft = save_draft(tmp_path, hybrid, method) if takes_checkpoint(method) else None
    llm = make_llm(hybrid, draft, speculative_algorithm=method, max_total_tokens=176, page_size=4)
    completions = mixed_load(llm)
    assert tokens_of(completions) == tokens_of(mixed_load(undrafted))
    assert accepted(completions) > 0
    assert llm.scheduler.stats().preemptions > 0
    assert_pool_is_whole(llm)


def test_a_changing_draft_length_changes_no_token(hybrid, undrafted):
    llm = make_llm(hybrid, speculative_adaptive=True, max_running_requests=4)
    choose_at_random(llm)
    assert tokens_of(mixed_load(llm)) == tokens_of(mixed_load(undrafted))
    assert min(llm.scheduler.meter.rounds.values()) > 0


@pytest.mark.parametrize("chunk", [1, 3, 33, -1])
def test_any_chunk_size_gives_transformers_tokens_cold_and_warm(hybrid, chunk):
    llm = make_llm(hybrid, chunked_prefill_size=chunk)
    prompts = random_prompts(75, 2)
    cold, warm = (llm.generate(prompts, greedy(12)) for _ in range(2))
    assert_greedy_in_transformers(load_oracle(hybrid), prompts, cold)
    assert (tokens_of(warm), warm[0].cached_tokens) == (tokens_of(cold), 64)


def test_the_next_turn_and_a_shared_opening_go_on_from_saved_states(hybrid):
    llm = make_llm(hybrid)
    oracle = load_oracle(hybrid)
    system, *turns = random_prompts(50, 40, 40, 40, 40)

    def cached(prompt):
        completions = llm.generate([prompt], greedy(20))
        assert_greedy_in_transformers(oracle, [prompt], completions)
        return completions[0].cached_tokens

    assert cached(system + turns[0]) == 0
    assert cached(system + turns[0][:-4] + turns[1]) == 80, "a template may drop the end of the last prompt"
    assert [cached(system + turn) for turn in turns[2:]] == [0, 48]


@pytest.mark.parametrize("count", range(5))
@torch.inference_mode()
def test_after_any_accept_length_the_state_is_that_of_plain_decoding(hybrid, count):
    (prompt,) = random_prompts(11)
    steps = 4
    plain, drafted = (make_llm(hybrid, speculative_algorithm=x, disable_cuda_graph=True) for x in ("none", "mtp"))
    text = prompt + plain.generate([prompt], greedy(40))[0].token_ids

    def propose(slots, page_tables, roots, state, spec):
        first = int(page_tables.kv_lens[slots]) + 1
        drafts = [token if n < count else token ^ 1 for n, token in enumerate(text[first : first + spec.length])]
        return Proposal(roots.new_tensor([drafts]))

    def state_after(llm, rounds):
        llm.scheduler.add(Request("forced", prompt, greedy(40)))
        for _ in range(1 + rounds):
            (plan,) = llm.scheduler.plan()
            llm.scheduler.commit([llm.shard.launch(plan).result()])
        (slot,) = plan.slots
        states = llm.shard.step.target.state_pool
        length = int(llm.shard.step.futures.page_tables.kv_lens[slot])
        assert length == len(prompt) + steps * (1 + count)
        return states.states[:, slot], states.conv_inputs[
            :, slot, torch.arange(length - 3, length) % states.conv_inputs.shape[2]
        ]

    drafted.shard.step.drafter.propose = propose
    expected = state_after(plain, steps * (1 + count))
    torch.testing.assert_close(state_after(drafted, steps), expected, atol=2e-5, rtol=0)


def test_a_request_goes_on_in_another_engine(hybrid, undrafted):
    (prompt,) = random_prompts(30)
    params = SamplingParams(max_tokens=30, seed=4, ignore_eos=True)
    expected = undrafted.generate([prompt], params)[0].token_ids
    request = Request("moved", prompt, params, earlier=Output("moved", 0, expected[:13], None, 0, 0, 0, 0))
    assert [token for each in make_llm(hybrid).run(iter([request])) for token in each.tokens] == expected[13:]


@pytest.mark.parametrize("kind", ["dense", "moe"])
@torch.no_grad()
def test_the_mtp_heads_logits_are_those_of_transformers_layers(trained, kind):
    folder, head = trained[kind]
    target = load_oracle(folder)
    llm = make_llm(folder, speculative_num_steps=3, chunked_prefill_size=7, disable_cuda_graph=True)
    for text, logits, drafts in record_rounds(llm, random_prompts(20)[0], tokens=40):
        features = target.model(torch.tensor([text[:-1]])).last_hidden_state
        for step in range(3):
            expected, carried = head(torch.tensor([text[1:] + drafts[:step]]), features)
            torch.testing.assert_close(logits[step], expected[0, -1], atol=5e-4, rtol=0)
            features = torch.cat([features, carried[:, -1:]], dim=1)


def test_a_trained_head_is_the_default_draft_and_is_accepted_far_more_than_an_untrained_one(hybrid, tmp_path):
    add_mtp(untrained := shutil.copytree(hybrid, tmp_path / "untrained"), steps=0)
    engines = make_llm(untrained, speculative_algorithm="NEXTN"), make_llm(hybrid)
    assert [llm.shard.report.algorithm for llm in engines] == ["mtp"] * 2
    before, after = (accepted(llm.generate(random_prompts(*[9] * 8), greedy(50))) for llm in engines)
    assert after > 80 > 4 * before


def test_padding_and_poison_change_nothing(hybrid):
    fields = {"chunked_prefill_size": 24, "max_running_requests": 6, "disable_cuda_graph": True}
    exact = make_llm(hybrid, **fields)
    padded = make_llm(hybrid, **fields)
    shard = padded.shard
    with torch.inference_mode():
        for tensor in (shard.step.target.state_pool.states, shard.step.target.state_pool.conv_inputs):
            tensor.fill_(torch.nan)
    pad_steps(padded)
    assert mixed_load(padded) == mixed_load(exact)


@pytest.mark.skipif(torch.cuda.is_available(), reason="more ranks than one card takes")
@pytest.mark.parametrize(
    ("kind", "layout", "prepare"),
    [
        ("dense", {"tp_size": 3, "attn_dp_size": 3}, (poison,)),
        ("moe", {"tp_size": 2}, ()),
        pytest.param("dense", {"tp_size": 6, "attn_dp_size": 3}, (poison, pad_rounds), marks=pytest.mark.slow),
        pytest.param("moe", {"tp_size": 4, "attn_dp_size": 4, "ep_size": 2}, (poison,), marks=pytest.mark.slow),
    ],
    ids=["dp 3", "tp 2", "tp 6, dp 3, in buckets", "dp 4, ep 2"],
)
@pytest.mark.slow
def test_groups_prefill_verify_and_idle_side_by_side_as_one_rank(trained, kind, layout, prepare):
    def staggered(llm):
        texts = {}
        for number, prompt in enumerate(random_prompts(9, 90, 40, 40, 40)):
            llm.scheduler.add(Request(str(number), prompt, greedy(60)))
            while (number < 2 and str(number) not in texts) or (number == 4 and not llm.scheduler.idle):
                for output in llm.step():
                    texts.setdefault(output.id, []).extend(output.tokens)
        return texts

    folder, _ = trained[kind]
    with SplitLLM(folder, None, prepare, chunked_prefill_size=16, **layout) as split:
        assert staggered(split) == staggered(make_llm(folder, speculative_algorithm="none"))
        assert sum(split.scheduler.meter.accepted) > 0
        assert_pool_is_whole(split)
    if "attn_dp_size" in layout:
        doing = [
            {"prefill" if p.chunks else "verify" if p.slots and p.draft_length else p.rows for p in plans}
            for plans in split.steps
        ]
        assert {"prefill", "verify", 0} in doing
        assert {plans[0].padding.mode for plans in split.steps if any(p.chunks for p in plans)} == {
            "max_len",
            "sum_len",
        }


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU test covers this")
def test_the_engine_gives_the_same_through_the_interpreted_kernels(trained, monkeypatch):
    pytest.importorskip("triton")
    folder = trained["moe"][0]
    cu_seqlens_q = random_prompts(*[13] * 20)
    counts = [each.accepted_drafts for each in make_llm(folder).generate(cu_seqlens_q, greedy(5))]
    prompts = [cu_seqlens_q[counts.index(max(counts))], [7]]
    fields = {"page_size": 4, "speculative_num_steps": 2}
    reference = make_llm(folder, **fields)
    expected = [reference.generate(prompts, greedy(5)), reference.generate(prompts[:1], greedy(2))]
    assert accepted(expected[0]) > 0 < expected[1][0].cached_tokens
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    llm = make_llm(folder, **fields)
    assert [llm.generate(prompts, greedy(5)), llm.generate(prompts[:1], greedy(2))] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_graphs_give_the_cpus_tokens_and_never_wait_for_the_device(trained, kind):
    gpu, cpu = (make_llm(trained[kind][0], device=device) for device in ("cuda", "cpu"))
    expected = [mixed_load(cpu) for _ in range(2)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [mixed_load(gpu) for _ in range(2)] == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_vision_tensors_are_skipped_with_a_notice_and_any_other_stray_one_is_refused(hybrid, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        make_llm(hybrid)
    assert "vision tensors are skipped" in caplog.text
    for stray in ("mtp.layers.1.input_layernorm.weight", "model.audio.weight"):
        folder = edit_checkpoint(shutil.copytree(hybrid, tmp_path / stray), tensors={stray: torch.ones(1)})
        with refusal("does not use", stray):
            make_llm(folder)


def test_what_a_hybrid_cannot_do_is_refused_by_name(hybrid, tiny_model, tmp_path):
    headless = save_tiny_model(tmp_path / "headless", **QWEN3_5)
    assert make_llm(headless).shard.report.algorithm == "none"
    for model, fields, words in (
        (hybrid, {"speculative_eagle_topk": 2}, ["trees", "Gated DeltaNet"]),
        (headless, {"speculative_algorithm": "mtp"}, ["mtp.* tensors"]),
        (tiny_model, {"speculative_algorithm": "mtp"}, ["mtp.* tensors"]),
    ):
        with refusal(*words):
            make_llm(model, **fields)
    with refusal("2 linear-attention key heads", "4 ranks"):
        preflight(EngineConfig(model=str(hybrid), tp_size=4))


def test_a_config_alone_gives_a_model_and_a_head_to_time(hybrid, tmp_path):
    shutil.copy(hybrid / "config.json", tmp_path)
    llm = make_llm(tmp_path, load_format="dummy", speculative_algorithm="mtp", dtype="bfloat16")
    *_, last = llm.run(iter([Request("timed", [5, 6, 7], greedy(9))]))
    assert (last.finish_reason, last.drafted) == ("length", 4 * last.rounds)
    assert last.rounds > 0


def test_states_that_do_not_fit_say_what_to_lower(hybrid, monkeypatch):
    monkeypatch.setattr("engine.shard.memory.available_bytes", lambda config, device: 8 << 20)
    with refusal("recurrent states need", "--max-running-requests"):
        make_llm(hybrid, max_running_requests=1000)


def test_end_tokens_come_from_a_nested_config_and_from_the_tokenizer(hybrid, tmp_path):
    folder = edit_checkpoint(shutil.copytree(hybrid, tmp_path / "tuned"), {"text_config": {"eos_token_id": 7}})
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 8}))
    assert read_eos_tokens(folder) == (EOS, 7, 8)


def test_the_choices_of_one_prompt_share_its_prefill(hybrid):
    completions = make_llm(hybrid).generate(random_prompts(100) * 4, greedy(9))
    assert [each.cached_tokens for each in completions] == [0, 80, 80, 80]
    assert tokens_of(completions) == tokens_of(completions[:1]) * 4


def holds_half_of_the_heads_experts(shard):
    block = shard.step.drafter.feed_forward
    assert (
        2 * block.experts.down.numel() == block.spec.num_experts * block.spec.hidden_size * block.spec.intermediate_size
    )


@pytest.mark.parametrize("layout", [{}, {"attn_dp_size": 2, "ep_size": 2}], ids=["tp", "dp attention"])
@pytest.mark.slow
def test_an_mtp_head_with_experts_is_split_and_drafts_as_the_whole_one_does(trained, layout):
    folder, _ = trained["moe"]
    prompts = random_prompts(12)
    expected = make_llm(folder).generate(prompts, greedy(40))
    assert accepted(expected) > 0
    with SplitLLM(folder, None, [holds_half_of_the_heads_experts, poison], tp_size=2, **layout) as split:
        assert split.generate(prompts, greedy(40)) == expected
