"""The MTP layer that DeepSeek and GLM store after their last layer."""

import re
import shutil

import pytest
import torch
from transformers.modeling_layers import MtpModel

from tests.engine.drafts.recording import record_rounds
from tests.engine.models.layouts import DP, TP, assert_split_gives_transformers_tokens
from tests.engine.mtp_layer import MODULE, save_with_mtp
from tests.engine.support import load_oracle, make_llm, random_prompts, refusal
from tests.tiny import DEEPSEEK_V3, DEEPSEEK_V32, GLM4_MOE, GLM4_MOE_LITE, GLM5, edit_checkpoint

MODELS = {
    "glm-4.5": GLM4_MOE,
    "deepseek-v3": DEEPSEEK_V3,
    "deepseek-v3, no query latent": DEEPSEEK_V3 | {"q_lora_rank": None},
    "glm-4.7-flash": GLM4_MOE_LITE,
    "deepseek-v3.2": DEEPSEEK_V32,
    "glm-5.2": GLM5,
}
QUICK = ("deepseek-v3",)
PARAMS = [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in MODELS]


@pytest.mark.parametrize("name", PARAMS)
@torch.no_grad()
def test_it_is_the_default_draft_and_its_logits_are_those_of_transformers_layers(name, tmp_path):
    folder, reference = save_with_mtp(tmp_path, **MODELS[name])
    target = load_oracle(folder)
    llm = make_llm(folder, speculative_num_steps=2, chunked_prefill_size=7, disable_cuda_graph=True)
    assert llm.shard.report.algorithm == "mtp"
    for text, logits, drafts in record_rounds(llm, random_prompts(20)[0], tokens=40):
        features = target.model(torch.tensor([text[:-1]])).last_hidden_state
        for step in range(2):
            expected, carried = reference(torch.tensor([text[1:] + drafts[:step]]), features)
            torch.testing.assert_close(logits[step], expected[0, -1], atol=5e-4, rtol=0)
            features = torch.cat([features, carried[:, -1:]], dim=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-4.5", "deepseek-v3"])
@torch.no_grad()
def test_the_first_drafts_logits_are_those_of_transformers_own_mtp_model(name, tmp_path):
    folder, _ = save_with_mtp(tmp_path, **MODELS[name])
    target = load_oracle(folder)
    target._keys_to_ignore_on_load_unexpected = [re.escape(MODULE) + ".*"]  # it names the published models' layer
    oracle = MtpModel.from_pretrained(target)
    llm = make_llm(folder, speculative_num_steps=1, disable_cuda_graph=True)
    for text, logits, _ in record_rounds(llm, random_prompts(20)[0], tokens=40):
        features = target.model(torch.tensor([text[:-1]])).last_hidden_state
        _, expected, _ = oracle(torch.tensor([text[1:]]), features, None, torch.arange(1, len(text))[None], None)
        torch.testing.assert_close(logits[0], expected[0, 0], atol=5e-4, rtol=0)


def test_the_repeated_embedding_and_head_may_be_absent_and_nothing_else_may_be_extra(tmp_path):
    folder, _ = save_with_mtp(tmp_path / "model", **GLM4_MOE)
    copies = {f"{MODULE}.{name}.weight": None for name in ("embed_tokens", "shared_head.head")}
    assert make_llm(edit_checkpoint(folder, tensors=copies)).shard.report.algorithm == "mtp"
    for stray in (f"{MODULE}.shared_head.bias", "model.layers.4.enorm.weight"):
        with refusal("does not use", stray):
            make_llm(edit_checkpoint(shutil.copytree(folder, tmp_path / stray), tensors={stray: torch.ones(1)}))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, DP | {"ep_size": 2}], ids=["tp", "dp attention"])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_split_as_the_model_is(name, layout, tmp_path):
    folder, _ = save_with_mtp(tmp_path, **MODELS[name])
    assert_split_gives_transformers_tokens(folder, None, layout)
