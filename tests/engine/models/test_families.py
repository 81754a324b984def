import pytest
import torch

from engine.kernels.attention.slot_mapping import build_metadata
from engine.metadata import PREFILL_KINDS, PageTables
from engine.transfer import upload
from tests.engine.support import (
    accepted,
    assert_greedy_in_transformers,
    assert_pool_is_whole,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
)
from tests.tiny import (
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    GEMMA3,
    GEMMA4,
    GEMMA4_MOE,
    GLM4_MOE,
    GLM4_MOE_LITE,
    GLM5,
    GPT_OSS,
    KIMI_K25,
    MINIMAX_M2,
    MIXTRAL,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_MOE,
    QWEN3_NEXT,
    QWEN3_VL,
    QWEN3_VL_MOE,
    save_tiny_draft,
    save_tiny_model,
)

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 2.5}
GEMMA3_ROPE = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_type": "default"}}
MODELS = {
    "deepseek-v3": (None, DEEPSEEK_V3),
    "deepseek-v3, no query latent, rope in halves": (
        None,
        DEEPSEEK_V3 | {"q_lora_rank": None, "rope_interleave": False},
    ),
    "deepseek-v3.2": (None, DEEPSEEK_V32),
    "kimi k2.5": (None, KIMI_K25),
    "kimi k2.5, stacked": (None, KIMI_K25 | {"stacked": True}),
    "glm-4.7-flash": (None, GLM4_MOE_LITE),
    "glm-5.2": (None, GLM5),
    "glm-4.5": (None, GLM4_MOE),
    "glm-4.5, stacked, no groups": (
        None,
        GLM4_MOE | {"stacked": True, "n_group": 1, "topk_group": 1, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "minimax-m2": (None, MINIMAX_M2),
    "minimax-m2, stacked": (None, MINIMAX_M2 | {"stacked": True}),
    "qwen3-vl, tied": (None, QWEN3_VL | {"tie_word_embeddings": True}),
    "qwen3-vl moe": (None, QWEN3_VL_MOE),
    "gemma 3, with vision": (None, GEMMA3 | {"vision": True, "rope_parameters": GEMMA3_ROPE}),
    "gemma 3, capped, with biases": (None, GEMMA3 | {"final_logit_softcapping": 3.0, "attention_bias": True}),
    "gemma 4, with values of its own": (None, GEMMA4 | {"attention_k_eq_v": False}),
    "gemma 4 moe, with vision": (None, GEMMA4_MOE | {"vision": True}),
    "gpt-oss": (None, GPT_OSS),
    "granite, tied, with biases": (
        "granite",
        GRANITE | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "granite": ("granite", GRANITE),
    "llama": ("llama", {}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-3 rope, in shards": ("llama", {"rope_parameters": LLAMA3 | SCALED, "shard_size": "100KB"}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral, windowed": ("mistral", {"sliding_window": 12}),
    "qwen2, some layers windowed": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
    "qwen3, wide heads, bfloat16 file": ("qwen3", {"head_dim": 32, "stored_as": torch.bfloat16}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn"} | SCALED, "max_position_embeddings": 256}),
    "qwen3 moe": (None, QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3 moe, stacked, some layers dense": (None, QWEN3_MOE | {"stacked": True, "mlp_only_layers": [1]}),
    "mixtral": (None, MIXTRAL),
    "mixtral, stacked, windowed": (None, MIXTRAL | {"stacked": True, "sliding_window": 12}),
    "qwen3-next, a dense layer": (None, QWEN3_NEXT | {"mlp_only_layers": [2], "norm_topk_prob": False}),
    "qwen3-next, stacked, yarn": (
        None,
        QWEN3_NEXT
        | {"stacked": True, "rope_parameters": {"rope_type": "yarn"} | SCALED, "max_position_embeddings": 256},
    ),
    "qwen3.5, with biases": (None, QWEN3_5 | {"attention_bias": True, "linear_conv_kernel_dim": 2}),
    "qwen3.5, tied, with vision": (None, QWEN3_5 | {"vision": True, "tie_word_embeddings": True}),
    "qwen3.5 moe": (None, QWEN3_5_MOE),
    "qwen3.5 moe, stacked, with vision": (None, QWEN3_5_MOE | {"vision": True, "stacked": True}),
}

SLOW = (
    "deepseek-v3, no query latent, rope in halves",
    "deepseek-v3.2",
    "kimi k2.5",
    "kimi k2.5, stacked",
    "glm-4.7-flash",
    "glm-5.2",
    "glm-4.5",
    "glm-4.5, stacked, no groups",
    "minimax-m2, stacked",
    "qwen3-vl, tied",
    "qwen3-vl moe",
    "gemma 3, capped, with biases",
    "gemma 4, with values of its own",
)


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in MODELS]
)
def model(request, tmp_path_factory):
    family, overrides = MODELS[request.param]
    return save_tiny_model(tmp_path_factory.mktemp("model"), **{"family": family} | overrides)


@torch.inference_mode()
def test_logits_and_aux_hidden_states_equal_transformers(model, tmp_path):
    shard = make_llm(model, save_tiny_draft(tmp_path, model), disable_cuda_graph=True).shard
    (prompt,) = random_prompts(150)
    target = shard.step.target
    page_tables = PageTables(upload([0, 0], shard.device), upload([[0] * 10, list(range(1, 11))], shard.device), 16)
    hidden, aux_hidden = target(
        upload(prompt, shard.device), build_metadata(upload([1], shard.device), page_tables, PREFILL_KINDS, len(prompt))
    )

    expected = load_oracle(model)(torch.tensor([prompt]), output_hidden_states=True)
    torch.testing.assert_close(target.lm_head(hidden).cpu(), expected.logits[0], atol=2e-4, rtol=0)
    torch.testing.assert_close(aux_hidden.cpu(), torch.cat(expected.hidden_states[1:4], dim=-1)[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("with_draft", [False, True])
def test_greedy_tokens_equal_transformers_cold_warm_chunked_and_preempted(model, with_draft, tmp_path):
    draft = save_tiny_draft(tmp_path, model) if with_draft else None
    # A smaller pool for windowed layers would admit too few requests for any to be preempted.
    llm = make_llm(model, draft, chunked_prefill_size=19, page_size=4, max_total_tokens=200, swa_full_tokens_ratio=0.8)
    oracle = load_oracle(model)
    prompts = random_prompts(1, 18, 41, 33)

    cold = llm.generate(prompts, greedy(60))
    assert_greedy_in_transformers(oracle, prompts, cold)
    assert llm.scheduler.stats().preemptions > 0
    assert (accepted(cold) > 0) == with_draft

    llm.generate(prompts[2:3], greedy(1))
    warm = llm.generate(prompts[2:3], greedy(60))
    # A hybrid goes on from a saved state, which lies a little before the end.
    assert warm[0].cached_tokens in ((32, 40) if llm.shard.report.saved_states else (40,))
    assert warm[0].token_ids == cold[2].token_ids
    assert_pool_is_whole(llm)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dflash", "ngram"])
@pytest.mark.parametrize(
    "name", ["glm-4.5", "minimax-m2", "deepseek-v3.2", "kimi k2.5", "qwen3-vl moe", "gemma 3, capped, with biases"]
)
def test_block_and_lookup_drafts_give_transformers_tokens(tmp_path, name, algorithm):
    model = save_tiny_model(tmp_path / "model", **MODELS[name][1])
    draft = save_tiny_draft(tmp_path / "draft", model, algorithm) if algorithm == "dflash" else None
    prompts = random_prompts(2, 31)
    completions = make_llm(model, draft, speculative_algorithm=algorithm).generate(prompts, greedy(80))
    assert_greedy_in_transformers(load_oracle(model), prompts, completions)
    assert accepted(completions) > 0
