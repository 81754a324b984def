"""What `test_families.py` does not cover of Gemma 3 and Gemma 4."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineConfig
from engine.budget import describe_setup
from engine.layers.linear.quantized import QuantizedExperts
from tests.engine.checkpoints.quantization.writers import FORMATS, write_quantised
from tests.engine.models.layouts import (
    DP,
    EP,
    TP,
    TREE,
    assert_kernels_give_transformers_tokens,
    assert_split_gives_transformers_tokens,
)
from tests.engine.support import (
    accepted,
    assert_greedy_in_transformers,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
    refusal,
    tokens_of,
)
from tests.tiny import GEMMA3, GEMMA4, GEMMA4_MOE, edit_checkpoint, save_tiny_draft, save_tiny_model

slow = pytest.mark.slow
PROMPTS = random_prompts(3, 30)

# As published, without the keys that only repeat a default.
GEMMA3_1B = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "rope_local_base_freq": 10000,
    "rope_theta": 1000000,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
}
GEMMA4_26B = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "text_config": {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "use_bidirectional_attention": "vision",
    },
}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("gemma4"), **GEMMA4_MOE)


def describe(folder, config, **fields):
    (folder / "config.json").write_text(json.dumps(config))
    return describe_setup(EngineConfig(model=str(folder), **fields))


@slow
@pytest.mark.parametrize("layout", [TP, DP], ids=["tp 2", "dp 2"])
@pytest.mark.parametrize("family", [GEMMA3, GEMMA4], ids=["gemma 3", "gemma 4"])
def test_a_dense_model_is_split_rightly(tmp_path, family, layout):
    model = save_tiny_model(tmp_path / "model", **family)
    assert_split_gives_transformers_tokens(model, save_tiny_draft(tmp_path / "draft", model), layout)


@slow
def test_a_dense_model_with_its_mlps_in_nvfp4_is_split_rightly(tmp_path):
    source = save_tiny_model(tmp_path / "model", **GEMMA4, vision=True)
    settings, writer = FORMATS["modelopt nvfp4"]
    quantised, expanded = write_quantised(
        source, tmp_path, settings, lambda module: "language_model" in module and ".mlp." in module and writer
    )
    assert_split_gives_transformers_tokens(quantised, save_tiny_draft(tmp_path / "draft", expanded), TP, expanded)


@slow
@pytest.mark.parametrize("layout", [TP, EP, DP, DP | EP], ids=["tp 2", "ep 2", "dp 2", "dp 2, ep 2"])
def test_experts_beside_an_mlp_are_split_rightly(moe, tmp_path, layout):
    assert_split_gives_transformers_tokens(moe, save_tiny_draft(tmp_path, moe), layout)


@slow
def test_the_kernels_give_transformers_tokens(moe, monkeypatch):
    assert_kernels_give_transformers_tokens(moe, monkeypatch)


@pytest.mark.parametrize(
    ("algorithm", "fields"),
    [
        ("eagle3", TREE),
        pytest.param("dflash", {}, marks=slow),
        pytest.param(None, {"speculative_algorithm": "ngram"}, marks=slow),
    ],
    ids=["tree", "dflash", "ngram"],
)
def test_other_drafts_work_over_layers_whose_pages_differ(moe, tmp_path, algorithm, fields):
    llm = make_llm(moe, algorithm and save_tiny_draft(tmp_path, moe, algorithm), page_size=4, **fields)
    completions = llm.generate(PROMPTS, greedy(80))
    assert_greedy_in_transformers(load_oracle(moe), PROMPTS, completions)
    assert accepted(completions) > 0


def test_nvfp4_experts_that_are_stored_one_by_one_stay_packed(moe, tmp_path):
    source = shutil.copytree(moe, tmp_path / "source")
    tensors = {}
    for name, stacked in load_file(moe / "model.safetensors").items():
        module, _, projection = name.rpartition(".")
        if module.endswith(".experts"):
            names = ("gate_proj", "up_proj") if projection == "gate_up_proj" else ("down_proj",)
            tensors[name] = None
            for expert, matrix in enumerate(stacked):
                for each, part in zip(names, matrix.chunk(len(names)), strict=True):
                    tensors[f"{module}.{expert}.{each}.weight"] = part.clone()
    settings, writer = FORMATS["modelopt nvfp4"]
    edit_checkpoint(source, tensors=tensors)
    quantised, expanded = write_quantised(source, tmp_path, settings, lambda module: ".experts." in module and writer)

    llm = make_llm(quantised)
    assert isinstance(llm.shard.step.target.layers[0].feed_forward.experts, QuantizedExperts)
    completions = llm.generate(PROMPTS, greedy(20))
    assert tokens_of(completions) == tokens_of(make_llm(expanded).generate(PROMPTS, greedy(20)))
    oracle = load_oracle(moe)  # transformers reads these experts only when they are stacked
    values = load_file(expanded / "model.safetensors")
    for index, layer in enumerate(oracle.model.layers):
        for expert in range(len(layer.experts.down_proj)):
            gate, up, down = (
                values[f"model.layers.{index}.experts.{expert}.{each}_proj.weight"] for each in ("gate", "up", "down")
            )
            layer.experts.gate_up_proj.data[expert] = torch.cat([gate, up])
            layer.experts.down_proj.data[expert] = down
    assert_greedy_in_transformers(oracle, PROMPTS, completions)


def test_gemma_3s_old_keys_give_each_type_of_layer_its_window_and_rope(tmp_path):
    setup = describe(tmp_path, GEMMA3_1B | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}})
    layers = [(each.window, each.rope.parameters) for each in setup.target.spec.attention]
    assert layers[:5] == [(512, {"rope_type": "default", "rope_theta": 10000})] * 5
    assert layers[5] == (0, {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000000})
    assert setup.weight_bytes == pytest.approx(2 * 1.0e9, rel=0.005)


def test_gemma_4s_published_keys_give_its_size_and_its_pages(tmp_path):
    setup = describe(tmp_path, GEMMA4_26B)
    assert setup.weight_bytes == pytest.approx(2 * 25.2e9, rel=0.005)
    assert [cache.planes[0] for cache in setup.cache_specs[4:6]] == [(8, 256), (2, 512)]


def test_a_float16_export_is_served_in_bfloat16(tmp_path):
    assert describe(tmp_path, GEMMA3_1B | {"torch_dtype": "float16"}).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        (GEMMA3_1B, {"attn_logit_softcapping": 50.0}, ["attn_logit_softcapping", "not supported"]),
        (GEMMA3_1B, {"use_bidirectional_attention": True}, ["use_bidirectional_attention", "not supported"]),
        (GEMMA3_1B, {"hidden_activation": "relu"}, ["relu", "only gelu_pytorch_tanh"]),
        (GEMMA3_1B, {"final_logit_softcapping": 0.0}, ["final_logit_softcapping", "above 0"]),
        (GEMMA3_1B, {"per_layer_config": {"1": {"intermediate_size": 8}}}, ["intermediate_size", "per_layer_config"]),
        (GEMMA4_26B, {"hidden_size_per_layer_input": 256}, ["hidden_size_per_layer_input", "not supported"]),
        (GEMMA4_26B, {"num_kv_shared_layers": 6}, ["num_kv_shared_layers", "not supported"]),
        (GEMMA4_26B, {"use_bidirectional_attention": "all"}, ["use_bidirectional_attention", "'all'"]),
        (GEMMA4_26B, {"top_k_experts": 200}, ["200 experts", "only 128"]),
        (GEMMA4_26B, {"global_head_dim": 0}, ["head_dim", "above 0"]),
        (GEMMA4_26B, {"per_layer_config": {"1": {"sliding_window": 8}}}, ["sliding_window", "per_layer_config"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) and len(value) == 1 else "",
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, config, changes, words):
    with refusal(*words):
        describe(tmp_path, config, hf_overrides={"text_config": changes})


def test_rope_settings_that_name_no_type_of_layer_are_refused(moe):
    with refusal("RoPE settings for each type of layer", "under full_attention"):
        make_llm(moe, hf_overrides={"rope_parameters": {"rope_type": "linear", "factor": 2.0}})


def test_a_negative_expert_scale_is_refused(moe, tmp_path):
    name = "model.layers.1.router.per_expert_scale"
    model = edit_checkpoint(shutil.copytree(moe, tmp_path / "model"), tensors={name: -torch.ones(6)})
    with refusal(name, "negative"):
        make_llm(model)
