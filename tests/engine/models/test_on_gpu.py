"""Each kind of layer that a family brings, in 16 bits and in CUDA graphs."""

import pytest
import torch

from tests.engine.support import (
    accepted,
    assert_pool_is_whole,
    greedy,
    load_oracle,
    make_llm,
    random_prompts,
)
from tests.tiny import DEEPSEEK_V3, GEMMA4_MOE, GLM5, GPT_OSS, MINIMAX_M2, save_tiny_draft, save_tiny_model

MODELS = {"glm-5.2": GLM5, "deepseek-v3": DEEPSEEK_V3, "gpt-oss": GPT_OSS, "gemma 4": GEMMA4_MOE, "minimax": MINIMAX_M2}
SIZES = {"chunked_prefill_size": 32, "max_running_requests": 4, "page_size": 4, "max_total_tokens": 400}


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_no_step_waits_for_the_device_and_most_tokens_are_transformers(tmp_path, name):
    """Rounding can change an expert or a selection, and with it a token, so float32 is where tokens must be equal."""
    model = save_tiny_model(tmp_path / "model", **MODELS[name])
    draft = save_tiny_draft(tmp_path / "draft", model)
    oracle = load_oracle(model)
    prompts = random_prompts(1, 18, 141, 33)
    for eager in (False, True):
        llm = make_llm(model, draft, dtype="float16", disable_cuda_graph=eager, **SIZES)
        torch.cuda.set_sync_debug_mode("error")
        try:
            completions = llm.generate(prompts, greedy(60))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_pool_is_whole(llm)
        assert accepted(completions) > 0
        assert share_of_greedy_tokens(oracle, prompts, completions) > 0.9


@torch.no_grad()
def share_of_greedy_tokens(oracle, prompts, completions):
    matches = []
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = oracle(torch.tensor([prompt + completion.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        matches.append(logits.argmax(1) == torch.tensor(completion.token_ids))
    return torch.cat(matches).float().mean()
