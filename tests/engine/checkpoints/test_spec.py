import json

import pytest

from engine.checkpoints.eos import read_eos_tokens
from tests.engine.support import greedy, make_llm, refusal, tokens_of
from tests.tiny import EOS, VOCAB, edit_checkpoint

MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["GemmaForCausalLM"], "model_type": "gemma"}, ["GemmaForCausalLM", "Qwen3ForCausalLM"]),
        ({"architectures": None}, ["not supported"]),
        ({"model_type": "granite"}, ["model type granite", "not supported"]),
        ({"quantization_config": {"quant_method": "awq"}}, ["quantised (awq)", "16- or 32-bit"]),
        ({"quantization_config": {"bits": 4}}, ["quantised"]),
        ({"hidden_act": "gelu"}, ["gelu", "only silu"]),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, ["dynamic", "yarn"]),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4}}, ["not valid", "factor"]),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 0}}, ["factor", "above 0"]),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": None}}, ["rope_theta", "above 0"]),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}}, ["rope_theta", "not '1e4'"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor", "whole-head"]),
        ({"num_key_value_heads": 3}, ["4 attention heads", "3 KV heads"]),
        ({"num_key_value_heads": 0}, ["num_key_value_heads", "above 0"]),
        ({"num_hidden_layers": 0}, ["num_hidden_layers", "above 0"]),
        ({"rms_norm_eps": -1.0}, ["rms_norm_eps", "above 0"]),
        ({"layer_types": ["full_attention", "linear_attention"] * 2}, ["linear_attention layers", "sliding_attention"]),
        (MISTRAL | {"sliding_window": -1}, ["sliding_window", "above 0"]),
        ({"hidden_size": "wide"}, ["not valid", "hidden_size"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_cannot_be_served_is_refused_by_name(model, config, words):
    with refusal(*words):
        make_llm(edit_checkpoint(model, config))


def test_a_context_beyond_the_models_is_refused(tiny_model):
    with refusal("--context-length 2561 is beyond the 2560 tokens"):
        make_llm(tiny_model, context_length=2561)


def test_an_end_token_that_the_model_cannot_draw_is_left_out(plain, model):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [-1, VOCAB]}))
    llm = make_llm(model)
    params = greedy(20, ignore_eos=False, frequency_penalty=1.0)
    assert tokens_of(llm.generate("Hello", params)) == tokens_of(plain.generate("Hello", params))
    assert llm.shard.report.eos_token_ids == (EOS,)


def test_end_tokens_come_from_both_configs_and_must_be_ids(model):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}))
    assert read_eos_tokens(model) == (EOS, 7, 9)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": "</s>"}))
    with refusal("eos_token_id", "generation_config.json", "'</s>'"):
        make_llm(model)
