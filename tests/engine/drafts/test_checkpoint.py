"""A draft's checkpoint loads exactly as its maker meant it, or is refused by name."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file

from engine import LLM
from engine.drafts.checkpoint import SHORTLIST_FILE
from raydeploy import cli
from tests.engine.drafts.variants import save_draft
from tests.engine.support import (
    accepted,
    assert_nearly_greedy,
    choose_lengths,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
    refusal,
)
from tests.tiny import VOCAB, WIDTH, edit_checkpoint, pickle_checkpoint, save_tiny_model

IDS = "eagle_aux_hidden_state_layer_ids"
PROMPTS = random_prompts(5, 9, 14, 30)
KEPT = torch.arange(VOCAB) % 7 > 0
KEPT_IDS = KEPT.nonzero()[:, 0]
OFFSETS = KEPT_IDS - torch.arange(len(KEPT_IDS))


@pytest.fixture
def draft_of(tiny_model, tmp_path):
    return lambda algorithm, **config: save_draft(tmp_path / algorithm, tiny_model, algorithm, **config)


@pytest.fixture
def reduced(draft_of):
    """An EAGLE-3 draft that knows six tokens in seven."""
    draft = draft_of("eagle3", draft_vocab_size=len(KEPT_IDS))
    head = load_file(draft / "model.safetensors")["lm_head.weight"][KEPT]
    return edit_checkpoint(draft, tensors={"lm_head.weight": head, "d2t": OFFSETS, "t2d": KEPT})


def accepted_with(model, draft, **fields):
    count = accepted(make_llm(model, draft, **fields).generate(PROMPTS, greedy(40)))
    assert count > 0
    return count


def rewrite_as_speculators(draft, **config):
    tensors = load_file(draft / "model.safetensors")
    renamed = {name.replace("midlayer", "layers.0"): tensor.clone() for name, tensor in tensors.items()}
    layer = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps({"transformer_layer_config": layer} | config))
    return edit_checkpoint(draft, tensors=dict.fromkeys(tensors) | renamed)


@pytest.mark.parametrize(
    ("algorithm", "architecture"),
    [
        ("eagle", "LlamaForCausalLM"),
        ("eagle", "LlamaForCausalLMEagle"),
        ("eagle", "EagleLlamaForCausalLM"),
        ("eagle3", "LlamaForCausalLM"),
        ("eagle3", "LlamaForCausalLMEagle3"),
        ("eagle3", "Eagle3LlamaForCausalLM"),
        ("dflash", "DFlashDraftModel"),
        ("dflash2", "DFlash2DraftModel"),
        ("dspark", "Qwen3DSparkModel"),
    ],
)
def test_the_method_is_told_from_the_checkpoint(tiny_model, draft_of, algorithm, architecture):
    draft = draft_of(algorithm, architectures=[architecture])
    llm = make_llm(tiny_model, draft)
    assert llm.shard.report.algorithm == algorithm
    assert accepted(llm.generate(PROMPTS, greedy(40))) > 0
    other = "eagle3" if algorithm == "eagle" else "eagle"
    with refusal(f"is for {algorithm}, not {other}", "--speculative-algorithm"):
        make_llm(tiny_model, draft, speculative_algorithm=other)


def test_one_eagle3_draft_is_accepted_equally_in_all_three_layouts(tiny_model, reduced, tmp_path):
    original = shutil.copytree(reduced, tmp_path / "original")
    pickle_checkpoint(edit_checkpoint(original, {"architectures": ["LlamaForCausalLM"]}))
    config = {"speculators_model_type": "eagle3", "draft_vocab_size": len(KEPT_IDS), IDS: [1, 2, 3]}
    speculators = rewrite_as_speculators(shutil.copytree(reduced, tmp_path / "speculators"), **config)
    assert len({accepted_with(tiny_model, each) for each in (reduced, original, speculators)}) == 1


@pytest.mark.parametrize("algorithm", ["eagle3", "dflash"])
def test_a_config_with_a_byte_order_mark_gives_the_same_draft(tiny_model, draft_of, algorithm):
    draft = draft_of(algorithm)
    before = accepted_with(tiny_model, draft)
    (draft / "config.json").write_text((draft / "config.json").read_text(), encoding="utf-8-sig")
    assert accepted_with(tiny_model, draft) == before


def test_a_reduced_vocabulary_proposes_the_targets_token_ids(tiny_model, tiny_draft, reduced):
    assert accepted_with(tiny_model, reduced) > accepted_with(tiny_model, tiny_draft) / 2


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"d2t": None}, "lacks the tensor d2t"),
        ({"d2t": None, "t2d": None}, "lacks the tensor d2t"),
        ({"d2t": KEPT_IDS}, "d2t, read as offsets, of the draft"),
        ({"d2t": KEPT_IDS, "t2d": None}, "maps outside the vocabulary of 259"),
        ({"d2t": OFFSETS - 2, "t2d": None}, "maps outside the vocabulary of 259"),
        ({"d2t": OFFSETS - 1}, "name different tokens"),
        ({"d2t": 0 * OFFSETS, "t2d": torch.ones_like(KEPT)}, "must have been filled in"),
        ({"d2t": OFFSETS.half()}, "must hold integers"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
    ],
    ids=["no d2t", "no tables", "ids", "ids alone", "negative", "shifted", "never filled", "float", "no head"],
)
def test_a_wrong_vocabulary_table_is_refused(tiny_model, reduced, tensors, message):
    with refusal(message):
        make_llm(tiny_model, edit_checkpoint(reduced, tensors=tensors))


@pytest.mark.parametrize("ids", [[], [3, VOCAB], [-1], ["a"], None])
def test_a_wrong_shortlist_is_refused(tiny_model, draft_of, ids):
    draft = draft_of("dflash")
    (draft / SHORTLIST_FILE).write_text(json.dumps({"token_ids": ids}))
    with refusal(SHORTLIST_FILE):
        make_llm(tiny_model, draft)


@pytest.mark.parametrize(
    ("config", "override", "aux_layers"),
    [
        ({IDS: [0, 2, 4], "eagle_config": None}, None, (0, 2, 4)),
        ({"eagle_config": {IDS: [0, 2, 3]}}, None, (1, 3, 4)),
        ({IDS: [1, 3, 4], "eagle_config": {IDS: [0, 2, 3]}}, None, (1, 3, 4)),
        ({IDS: [0, 1, 2], "eagle_config": {IDS: [0, 1, 2]}}, (0, 1, 2), (0, 1, 2)),
    ],
    ids=["top level", "nested", "both", "override"],
)
def test_listed_layers_are_honoured_and_logged(tiny_model, draft_of, caplog, config, override, aux_layers):
    with caplog.at_level(logging.INFO, "engine"):
        llm = make_llm(tiny_model, draft_of("eagle3", **config), speculative_taps=override)
    assert llm.shard.step.target.aux_layers == llm.shard.report.aux_layers == aux_layers
    assert f"the eagle3 draft reads the inputs of layers {list(aux_layers)}" in caplog.messages


@pytest.mark.parametrize(
    ("algorithm", "config", "words"),
    [
        ("eagle3", {IDS: [1, 2, 5], "eagle_config": None}, ["[1, 2, 5]", "from 0 to 4"]),
        ("eagle3", {"eagle_config": {IDS: [0, 1, 4]}}, ["[1, 2, 5]", "from 0 to 4"]),
        ("eagle3", {IDS: [-1, 1, 2], "eagle_config": None}, ["[-1, 1, 2]", "from 0 to 4"]),
        ("eagle3", {"eagle_config": {IDS: [2, 1, 0]}}, ["must ascend"]),
        ("eagle3", {"eagle_config": {IDS: [1, 1, 2]}}, ["without repeats"]),
        ("eagle3", {"eagle_config": None}, ["[2, 2, 1]"]),
        ("eagle3", {"eagle_config": {IDS: "0,1,2"}}, ["must be a list of numbers"]),
        ("eagle3", {"eagle_config": [0, 1, 2]}, ["eagle_config", "must be an object"]),
        ("eagle3", {IDS: [0, 1, 2]}, ["lists its layers twice", "--speculative-taps"]),
        ("eagle3", {"eagle_config": {IDS: [0, 1]}}, ["fc.weight", "[64, 192]", "[64, 128]"]),
        ("dflash", {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 4]}}, ["[1, 5]", "from 0 to 4"]),
    ],
)
def test_bad_layer_ids_are_refused(tiny_model, draft_of, algorithm, config, words):
    with refusal(*words):
        make_llm(tiny_model, draft_of(algorithm, **config))


@pytest.mark.parametrize(
    ("algorithm", "config", "words"),
    [
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, ["conv_kernel_size of None"]),
        ("dflash", {"markov_rank": 8}, ["DFlashDraftModel with dspark's markov_rank", "not supported"]),
        ("dflash", {"selector_rank": 8}, ["DFlashDraftModel with dflash2's selector_rank", "not supported"]),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, ["projector_type domino", "not supported"]),
        ("dflash", {"architectures": ["DominoDraftModel"]}, ["is a DominoDraftModel"]),
        ("dflash", {"speculators_model_type": "xpress"}, ["is a xpress"]),
        ("dflash2", {"projector_type": "lilicorr"}, ["projector_type lilicorr", "not supported"]),
        ("dflash2", {"conv_kernel_size": 7}, ["conv_kernel_size of 7", "from 1 to 6"]),
        ("dflash2", {"conv_group_size": 24}, ["conv_group_size of 24", "must divide its hidden size, 64"]),
        ("dflash2", {"selector_rank": "8"}, ["selector_rank of '8'", "at least 1"]),
        ("dflash2", {"selector_rank": 4}, ["predecessor_codebook", "[259, 8]", "[259, 4]"]),
        ("dflash2", {"selector_top_k": 0}, ["selector_top_k of 0", "from 1 to 256"]),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, ["is a Gemma4DSparkModel"]),
        ("dspark", {"markov_head_type": "lstm"}, ["markov_head_type of lstm", "vanilla, gated, rnn"]),
        ("dspark", {"markov_head_type": "gated"}, ["lacks the tensor markov_head.gate_proj.weight"]),
        ("dspark", {"markov_rank": -1}, ["markov_rank of -1"]),
        ("dspark", {"markov_rank": 0}, ["confidence_head.proj.weight", "[1, 128]", "needs [1, 64]"]),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 2]}}, ["needs a mask_token_id"]),
        ("dflash", {"dflash_config": {"mask_token_id": VOCAB}}, ["mask_token_id in the vocabulary, not 259"]),
        ("dflash", {"block_size": 1}, ["block_size of 1"]),
        ("dflash", {"layer_types": ["sliding_attention"]}, ["sliding_attention", "no sliding_window"]),
        ("dflash", {"output_multiplier": "2"}, ["output_multiplier", "above 0"]),
        ("dflash", {"input_embedding_scale": 0}, ["input_embedding_scale", "above 0"]),
        ("dflash", {"final_logit_softcapping": [30]}, ["final_logit_softcapping", "above 0"]),
        ("eagle3", {"speculators_model_type": "peagle"}, ["is a peagle"]),
        ("eagle3", {"architectures": ["MedusaModel"]}, ["is a MedusaModel"]),
        ("eagle3", {"spec_config": {"schema_version": 1}}, ["spec_config", "not supported"]),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, ["use_aux_hidden_state", "not supported"]),
        ("eagle3", {"num_hidden_layers": 2}, ["has 2 layers"]),
        ("eagle3", {"model_type": "deepseek_v3"}, ["deepseek_v3 layers"]),
        ("eagle3", {"quantization_config": {"quant_method": "gguf"}}, ["the draft", "quantised (gguf)"]),
        ("eagle", {"num_hidden_layers": 2}, ["has 2 layers"]),
    ],
)
def test_look_alikes_and_options_that_we_lack_are_refused_by_name(tiny_model, draft_of, algorithm, config, words):
    with refusal(*words):
        make_llm(tiny_model, draft_of(algorithm, **config))


@pytest.mark.parametrize("fits", [False, True])
def test_a_draft_that_loads_but_was_made_for_other_weights_is_reported_once(tiny_model, draft_of, caplog, fits):
    draft = draft_of("eagle3")
    if not fits:
        head = load_file(draft / "model.safetensors")["lm_head.weight"]
        edit_checkpoint(draft, tensors={"lm_head.weight": head.roll(1, 0)})
    make_llm(tiny_model, draft).generate(PROMPTS, greedy(150))
    assert sum("accepted almost never" in message for message in caplog.messages) == (0 if fits else 1)


def test_a_whole_model_is_not_taken_for_a_draft(tiny_model):
    with refusal("is a LlamaForCausalLM, not an EAGLE, EAGLE-3, DFlash, DFlash 2 or DSpark draft"):
        make_llm(tiny_model, tiny_model)


@pytest.mark.parametrize(
    ("algorithm", "unread", "needed"),
    [
        ("eagle", "layers.0.input_layernorm.weight", "layers.0.post_attention_layernorm.weight"),
        ("eagle3", "fc_norm.0.weight", "midlayer.hidden_norm.weight"),
        ("dflash", "layers.0.attention_conv.base_kernel", "layers.0.self_attn.k_norm.weight"),
        ("dflash2", "markov_head.markov_w1.weight", "candidate_selector.successor_codebook"),
        ("dspark", "layers.0.mlp_conv.base_kernel", "markov_head.markov_w2.weight"),
    ],
)
def test_an_unread_or_a_missing_tensor_is_named(tiny_model, draft_of, algorithm, unread, needed):
    with refusal(f"does not use: {unread}"):
        make_llm(tiny_model, edit_checkpoint(draft_of(algorithm), tensors={unread: torch.ones(WIDTH)}))
    with refusal(f"lacks the tensor {needed}"):
        make_llm(tiny_model, edit_checkpoint(draft_of(algorithm), tensors={needed: None}))


@pytest.mark.parametrize("algorithm", ["eagle", "eagle3", "dflash"])
def test_a_draft_for_another_model_is_refused(draft_of, tmp_path, algorithm):
    draft = draft_of(algorithm)
    with refusal("does not fit this model", "hidden size of 64", "the model's is 32"):
        make_llm(save_tiny_model(tmp_path / "narrow", hidden_size=32), draft)
    with refusal("does not fit this model", "vocabulary of 259", "the model's is 300"):
        make_llm(save_tiny_model(tmp_path / "wordy", vocab_size=300), draft)


def test_a_dflash_draft_for_a_deeper_model_is_refused(tiny_model, draft_of):
    with refusal("does not fit this model", "layer count of 36", "the model's is 4"):
        make_llm(tiny_model, draft_of("dflash", num_target_layers=36))


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize(
    "algorithm",
    ["eagle", "eagle3", "dflash", *(pytest.param(each, marks=pytest.mark.slow) for each in ("dflash2", "dspark"))],
)
def test_a_draft_of_any_dtype_serves_a_bfloat16_target(tmp_path, algorithm, dtype):
    model = save_tiny_model(tmp_path / "model", stored_as=torch.bfloat16)
    counts = []
    for stored_as in ("bfloat16", "float16", "float32"):
        draft = save_draft(tmp_path / stored_as, model, algorithm, torch_dtype=stored_as)
        tensors = {name: x.to(getattr(torch, stored_as)) for name, x in load_file(draft / "model.safetensors").items()}
        llm = make_llm(model, edit_checkpoint(draft, tensors=tensors), dtype=dtype)
        counts.append(accepted(llm.generate(random_prompts(*range(5, 21)), greedy(40))))
    assert min(counts) > 0.8 * max(counts)


@pytest.mark.parametrize(
    ("algorithm", "fields", "words"),
    [
        (None, {"speculative_algorithm": "eagle3"}, ["none is bundled", "train-draft"]),
        (None, {"speculative_num_steps": 3}, ["speculation needs a draft"]),
        (None, {"speculative_algorithm": "ngram", "speculative_taps": (1,)}, ["drop --speculative-taps"]),
        (None, {"speculative_algorithm": "ngram", "speculative_eagle_topk": 2}, ["drop --speculative-eagle-topk"]),
        ("dflash", {"speculative_eagle_topk": 2, "speculative_num_steps": 9}, ["drafts at most"]),
        (
            "dflash",
            {"speculative_eagle_topk": 2, "speculative_num_steps": 2, "speculative_num_draft_tokens": 8},
            ["at most 7 rows"],
        ),
        ("dflash", {"speculative_num_steps": 6}, ["block of 6", "at most 5"]),
        ("dspark", {"speculative_num_steps": 7}, ["block of 6", "at most 6"]),
        ("dspark", {"speculative_algorithm": "dflash"}, ["is for dspark, not dflash"]),
        ("dflash", {"speculative_algorithm": "dflash2"}, ["is for dflash, not dflash2"]),
        ("eagle", {"speculative_taps": (4,)}, ["drop --speculative-taps"]),
        ("eagle3", {"speculative_taps": (1, 2, 9)}, ["--speculative-taps", "from 0 to 4"]),
        ("eagle3", {"speculative_eagle_topk": 10, "speculative_num_steps": 8}, ["expands 70 nodes"]),
        (
            "eagle3",
            {"speculative_eagle_topk": 2, "speculative_num_steps": 2, "speculative_num_draft_tokens": 8},
            ["fills at most 7 rows"],
        ),
    ],
)
def test_flags_that_the_draft_cannot_honour_are_refused(tiny_model, draft_of, algorithm, fields, words):
    with refusal(*words):
        make_llm(tiny_model, algorithm and draft_of(algorithm), **fields)


def test_sglangs_eagle_flags_run_an_original_float16_checkpoint(tiny_model, draft_of, monkeypatch):
    draft = draft_of("eagle", torch_dtype="float16")
    halves = {name: tensor.half() for name, tensor in load_file(draft / "model.safetensors").items()}
    pickle_checkpoint(edit_checkpoint(draft, tensors=halves))
    flags = (
        "--speculative-algorithm EAGLE --speculative-num-steps 5 --speculative-eagle-topk 1 "
        "--speculative-num-draft-tokens 6 --dtype float16"
    )
    configs = []
    monkeypatch.setattr(cli, "_serve", lambda config, *_: configs.append(config))
    assert cli.main(["serve", "--model", str(tiny_model), "--speculative-draft-model", str(draft), *flags.split()]) == 0

    # The depth tunes itself by this machine's clock, unless it is held at the ceiling that the flags set.
    llm = LLM(*configs)
    choose_lengths(llm, lambda: 5)
    report = llm.shard.report
    assert (report.algorithm, report.draft_length, report.dtype) == ("eagle", 5, "float16")
    completions = llm.generate(PROMPTS, greedy(40))
    assert all(each.accepted_drafts > 0 for each in completions)
    assert_nearly_greedy(load_oracle(tiny_model), PROMPTS, completions, margin=0.05)
