"""Qwen3-VL's published experts are stacked as [experts, inputs, outputs], which transformers does not save."""

import shutil

import pytest
from safetensors.torch import load_file

from engine.models import parse_spec
from tests.engine.models.layouts import DP, TP, assert_split_gives_transformers_tokens
from tests.engine.support import assert_greedy_in_transformers, greedy, load_oracle, make_llm, random_prompts, tokens_of
from tests.tiny import QWEN3_VL, QWEN3_VL_MOE, edit_checkpoint, quantise_checkpoint, save_tiny_draft, save_tiny_model

PROMPTS = random_prompts(3, 20)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its `gate_up_proj` is square, so only `down_proj` shows which way round the matrices are."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), **QWEN3_VL_MOE, stacked=True)


def transposed(source, folder):
    tensors = load_file(source / "model.safetensors")
    stacks = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    return edit_checkpoint(shutil.copytree(source, folder), tensors=stacks)


def test_transposed_experts_give_transformers_tokens(model, tmp_path):
    completions = make_llm(transposed(model, tmp_path / "published")).generate(PROMPTS, greedy(20))
    assert_greedy_in_transformers(load_oracle(model), PROMPTS, completions)


@pytest.mark.slow
def test_transposed_fp8_experts_have_their_scales_transposed_too(model, tmp_path):
    quantised = quantise_checkpoint(shutil.copytree(model, tmp_path / "fp8"), block=(16, 16))
    folders = (quantised, transposed(quantised, tmp_path / "published"))
    expected, actual = (tokens_of(make_llm(folder).generate(PROMPTS, greedy(20))) for folder in folders)
    assert actual == expected


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe"])
def test_the_outer_config_says_whether_the_head_is_tied(model_type, tied):
    config = {"model_type": model_type, "text_config": {"num_hidden_layers": 1}, "tie_word_embeddings": tied}
    assert parse_spec(config, "the model").tie_word_embeddings == tied


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, DP | {"ep_size": 2}], ids=["tp", "dp attention"])
def test_transposed_experts_are_split_rightly(model, tmp_path, layout):
    draft = save_tiny_draft(tmp_path / "draft", model)
    assert_split_gives_transformers_tokens(transposed(model, tmp_path / "published"), draft, layout, model)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, DP], ids=["tp", "dp attention"])
def test_the_dense_model_is_split_rightly(tmp_path, layout):
    model = save_tiny_model(tmp_path / "model", **QWEN3_VL, tie_word_embeddings=False)
    assert_split_gives_transformers_tokens(model, save_tiny_draft(tmp_path / "draft", model), layout)
