"""Models with latent attention, dense and sparse, beyond what `test_families.py` checks of every family."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from engine import EngineConfig
from engine.budget import describe_setup, plan_budget
from engine.parallel import ONE_RANK
from engine.preflight import preflight
from engine.shard.device import pick_attention
from engine.shard.setup import ShardSetup
from engine.train import TrainConfig
from engine.train.trainer import train_draft
from tests.engine.checkpoints.quantization.writers import FORMATS, write_quantised
from tests.engine.conftest import METHODS
from tests.engine.models.layouts import (
    DP,
    EP,
    TP,
    TREE,
    assert_kernels_give_transformers_tokens,
    assert_split_gives_transformers_tokens,
)
from tests.engine.mtp_layer import save_with_mtp
from tests.engine.parallel.split import SplitLLM
from tests.engine.parallel.tampering import pad_rounds, poison
from tests.engine.parallel.test_layouts import staggered
from tests.engine.support import (
    accepted,
    assert_greedy_in_transformers,
    assert_nearly_greedy,
    assert_pool_is_whole,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
    refusal,
    tokens_of,
)
from tests.tiny import (
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    GLM4_MOE_LITE,
    GLM5,
    KIMI_K25,
    edit_checkpoint,
    save_tiny_draft,
    save_tiny_model,
)

MODELS = {"deepseek-v3": DEEPSEEK_V3, "glm-5.2": GLM5}
PROMPTS = random_prompts(2, 31)
FP8_KV = {"kv_cache_dtype": "fp8_e4m3"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each has an MTP layer."""
    return {name: save_with_mtp(tmp_path_factory.mktemp("model"), **model)[0] for name, model in MODELS.items()}


def in_block_fp8(source, folder):
    """With the modules that GLM-5's publishers leave in 16 bits. Returns the checkpoint, and what it expands to."""
    settings, writer = FORMATS["fp8 blocks, some partial"]
    kept = ("gate", "weights_proj", "eh_proj", "embed_tokens", "head")
    return write_quantised(source, folder, settings, lambda module: not module.endswith(kept) and writer)


@pytest.mark.parametrize(("name", "numbers"), [("deepseek-v3", 3 * 36), ("glm-5.2", 3 * 36 + 2 * 20)])
def test_the_cache_holds_a_latent_for_each_layer_and_a_key_for_each_indexer(folders, name, numbers):
    shard = make_llm(folders[name]).shard
    assert sum(tensor[:, 0, 0].numel() for tensor in shard.step.target.kv_pool.tensors) == numbers


def test_the_serve_config_of_glm_52_fp8_fits_its_context_on_eight_cards_of_141_gb(tmp_path):
    published = {  # its sizes are transformers' defaults
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "indexer_types": ["full"] * 2 + ["full", "shared", "shared", "shared"] * 19,
        "num_nextn_predict_layers": 1,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    (tmp_path / "config.json").write_text(json.dumps(published))
    (application,) = yaml.safe_load((Path(__file__).parents[3] / "configs/glm-5.2-fp8.yaml").read_text())[
        "applications"
    ]
    config = EngineConfig(**application["args"] | {"model": str(tmp_path), "speculative_algorithm": "mtp"})
    budget = plan_budget(describe_setup(config), 141 * 10**9)
    assert (config.tp_size, config.groups) == (8, 8)
    assert budget.chosen.target_weight_bytes == pytest.approx(101.6 * 2**30, rel=0.005)
    assert budget.pool_tokens > 2 * config.context_length


def test_kimi_k2s_model_type_means_deepseek_v3(folders, tmp_path):
    source = folders["deepseek-v3"]
    kimi = edit_checkpoint(shutil.copytree(source, tmp_path / "kimi"), {"model_type": "kimi_k2"})
    assert_greedy_in_transformers(load_oracle(source), PROMPTS, make_llm(kimi).generate(PROMPTS, greedy(8)))


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("deepseek-v3", {"attention_bias": True}, ["attention_bias", "only False"]),
        ("deepseek-v3", {"qk_rope_head_dim": 7}, ["qk_rope_head_dim", "even"]),
        ("deepseek-v3", {"kv_lora_rank": 0}, ["kv_lora_rank", "above 0"]),
        ("deepseek-v3", {"moe_layer_freq": 2}, ["moe_layer_freq", "only 1"]),
        ("glm-5.2", {"index_topk": 0}, ["index_topk", "above 0"]),
        ("glm-5.2", {"index_head_dim": 8}, ["index_head_dim", "12 dimensions"]),
        ("glm-5.2", {"indexer_rope_interleave": False}, ["indexer_rope_interleave", "only True"]),
        ("glm-5.2", {"indexer_types": ["shared", "full", "full"]}, ["indexer_types", "full for the first"]),
        ("glm-5.2", {"indexer_types": ["full"]}, ["indexer_types", "each of 3 layers"]),
        ("glm-5.2", {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}, ["V4", "not supported"]),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folders, tmp_path, name, config, words):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((folders[name] / "config.json").read_text()) | config))
    with refusal(*words):
        preflight(EngineConfig(model=str(tmp_path)), weights=False)


def test_what_latent_attention_cannot_do_is_refused_by_name(folders, tmp_path):
    model = str(folders["deepseek-v3"])
    with refusal("6 attention heads", "4 ranks", "--enable-dp-attention"):
        preflight(EngineConfig(model=model, tp_size=4))
    with refusal("cannot be trained", "latent attention"):
        train_draft(TrainConfig(model=model, out=str(tmp_path)))
    config = EngineConfig(model=model, attention_backend="flash")
    with refusal("flash has no latent attention"):
        pick_attention(ShardSetup(config, preflight(config).target, None, ONE_RANK, "cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "mtp tree", *METHODS])
@pytest.mark.parametrize("name", MODELS)
def test_each_draft_method_gives_transformers_tokens(folders, tmp_path, name, method):
    algorithm, fields = (METHODS | {"mtp": (None, {}), "mtp tree": (None, TREE)})[method]
    draft = algorithm and save_tiny_draft(tmp_path, folders[name], algorithm)
    llm = make_llm(folders[name], draft, chunked_prefill_size=19, page_size=4, **fields)
    completions = llm.generate(PROMPTS, greedy(70))
    assert_greedy_in_transformers(load_oracle(folders[name]), PROMPTS, completions)
    assert accepted(completions) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_an_fp8_cache_stays_near_transformers_and_gives_the_same_text_with_any_draft(folders, name):
    plain = make_llm(folders[name], speculative_algorithm="none", **FP8_KV)
    assert {tensor.dtype for tensor in plain.shard.step.target.kv_pool.tensors} == {torch.float8_e4m3fn}
    expected = plain.generate(PROMPTS, greedy(40))
    assert_nearly_greedy(load_oracle(folders[name]), PROMPTS, expected, margin=0.5)
    for fields in ({}, TREE):
        drafted = make_llm(folders[name], **FP8_KV, **fields).generate(PROMPTS, greedy(40))
        assert tokens_of(drafted) == tokens_of(expected)
        assert accepted(drafted) > 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, EP, DP], ids=["tp", "ep", "dp attention"])
@pytest.mark.parametrize("name", MODELS)
def test_a_block_fp8_checkpoint_gives_transformers_tokens_under_each_layout(folders, tmp_path, name, layout):
    quantised, expanded = in_block_fp8(folders[name], tmp_path)
    assert_split_gives_transformers_tokens(quantised, None, layout, expanded)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, DP], ids=["tp", "dp attention"])
@pytest.mark.parametrize("family", [DEEPSEEK_V32, GLM4_MOE_LITE], ids=["deepseek-v3.2", "glm-4.7-flash"])
def test_the_other_latent_families_give_transformers_tokens_in_block_fp8_on_two_ranks(tmp_path, family, layout):
    source, _ = save_with_mtp(tmp_path / "model", **family)
    quantised, expanded = in_block_fp8(source, tmp_path)
    assert_split_gives_transformers_tokens(quantised, None, layout, expanded)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, DP | EP], ids=["tp", "dp attention, ep"])
def test_kimi_k25_with_int4_experts_gives_transformers_tokens(tmp_path, layout):
    source = save_tiny_model(tmp_path / "model", **KIMI_K25 | {"moe_intermediate_size": 64})
    tensors = load_file(source / "model.safetensors")
    published = {name.replace(".model.blocks.", ".model.layers."): tensor for name, tensor in tensors.items()}
    edit_checkpoint(source, tensors=dict.fromkeys(tensors) | published)
    settings, writer = FORMATS["w4a16"]
    quantised, expanded = write_quantised(source, tmp_path, settings, lambda module: ".experts." in module and writer)
    assert_split_gives_transformers_tokens(quantised, save_tiny_draft(tmp_path / "draft", expanded), layout, expanded)


@pytest.mark.skipif(torch.cuda.is_available(), reason="graphs are captured before they could be poisoned")
@pytest.mark.parametrize(
    ("prepare", "fields"),
    [
        pytest.param((poison,), {}, id="poisoned"),
        pytest.param((poison, pad_rounds), {}, id="in buckets", marks=pytest.mark.slow),
        pytest.param((poison, pad_rounds), FP8_KV, id="in buckets, with an fp8 cache", marks=pytest.mark.slow),
    ],
)
def test_nan_in_pad_rows_and_free_pages_reaches_no_token_of_an_fp8_glm5_with_mtp(folders, tmp_path, prepare, fields):
    """Under DP attention, in both padding modes, with idle groups and with a prefill beside a verify."""
    model, _ = in_block_fp8(folders["glm-5.2"], tmp_path)
    with SplitLLM(model, None, prepare, chunked_prefill_size=16, ep_size=2, **DP, **fields) as split:
        assert staggered(split) == staggered(make_llm(model, speculative_algorithm="none", **fields))
        assert_pool_is_whole(split)
        stats = split.scheduler.stats()
        steps = split.steps
    assert set(stats.padded_steps) == {"max_len", "sum_len"}
    assert min(*stats.padded_steps.values(), stats.pad_rows, stats.idle_steps) > 0
    assert any(any(plan.chunks for plan in plans) and any(plan.draft_length for plan in plans) for plans in steps)


@pytest.mark.slow
@pytest.mark.parametrize("model", [DEEPSEEK_V3, DEEPSEEK_V32], ids=["dense", "sparse"])
def test_the_triton_kernels_give_transformers_tokens(tmp_path, model, monkeypatch):
    assert_kernels_give_transformers_tokens(save_tiny_model(tmp_path, **model, num_hidden_layers=2), monkeypatch)
