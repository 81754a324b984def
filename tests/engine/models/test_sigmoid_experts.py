"""GLM-4.5 and MiniMax-M2, beyond what `test_families.py` checks of every family."""

import json
import shutil

import pytest
import torch

from engine import EngineConfig
from engine.models import parse_spec
from engine.preflight import preflight
from tests.engine.checkpoints.quantization.writers import write_format
from tests.engine.models.layouts import (
    DP,
    EP,
    TP,
    assert_kernels_give_transformers_tokens,
    assert_split_gives_transformers_tokens,
)
from tests.engine.support import make_llm, refusal
from tests.tiny import GLM4_MOE, MINIMAX_M2, edit_checkpoint, save_tiny_draft, save_tiny_model

MODELS = {"glm-4.5": GLM4_MOE, "minimax-m2": MINIMAX_M2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_tiny_model(tmp_path_factory.mktemp("model"), **model) for name, model in MODELS.items()}


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("glm-4.5", {"scoring_func": "softmax"}, ["scoring_func", "'softmax'", "only 'sigmoid'"]),
        ("glm-4.5", {"topk_method": "greedy"}, ["topk_method", "only 'noaux_tc'"]),
        ("glm-4.5", {"n_group": 5}, ["12 experts", "5 equal groups"]),
        ("glm-4.5", {"n_group": 12}, ["12 experts", "of 2 or more"]),
        ("glm-4.5", {"topk_group": 4}, ["from 4 (topk_group)", "3 groups"]),
        ("glm-4.5", {"n_group": 6, "topk_group": 1}, ["cannot choose 3 experts", "groups of 2"]),
        ("glm-4.5", {"routed_scaling_factor": -1.0}, ["routed_scaling_factor", "above 0"]),
        ("minimax-m2", {"rotary_dim": 7}, ["rotary_dim", "even"]),
        ("minimax-m2", {"qk_norm_type": "per_head"}, ["qk_norm_type", "only 'per_layer'"]),
    ],
)
def test_routing_and_norms_that_cannot_be_served_are_refused_by_name(folders, tmp_path, name, config, words):
    folder = edit_checkpoint(shutil.copytree(folders[name], tmp_path / "model"), config)
    with refusal(*words):
        preflight(EngineConfig(model=str(folder)))


def test_minimax_rotates_as_many_dimensions_as_rotary_dim_says(folders):
    published = {"rope_parameters": None, "partial_rotary_factor": None, "rope_theta": 5e6, "rotary_dim": 8}
    config = json.loads((folders["minimax-m2"] / "config.json").read_text()) | published
    spec = parse_spec({key: value for key, value in config.items() if value is not None}, "the model")
    assert spec.attention[0].rope.rotary_dim == 8


def test_a_router_in_float32_and_its_bias_are_not_rounded_to_the_engines_type(folders):
    block = make_llm(folders["minimax-m2"], dtype="bfloat16").shard.step.target.layers[0].feed_forward
    for tensor in (block.router, block.correction_bias):
        assert not torch.equal(tensor, tensor.bfloat16().to(tensor.dtype))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TP, EP, DP], ids=["tp", "ep", "dp attention"])
@pytest.mark.parametrize("name", MODELS)
def test_a_block_fp8_checkpoint_gives_transformers_tokens_under_each_layout(folders, tmp_path, name, layout):
    quantised, expanded = write_format(folders[name], tmp_path, "fp8 blocks, some partial")
    assert_split_gives_transformers_tokens(quantised, save_tiny_draft(tmp_path / "draft", expanded), layout, expanded)


@pytest.mark.slow
def test_the_norm_over_all_heads_counts_a_repeated_kv_head_once(tmp_path):
    model = save_tiny_model(tmp_path / "model", **MINIMAX_M2, num_key_value_heads=1)
    assert_split_gives_transformers_tokens(model, save_tiny_draft(tmp_path / "draft", model), TP)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_triton_kernels_give_transformers_tokens(tmp_path, name, monkeypatch):
    assert_kernels_give_transformers_tokens(save_tiny_model(tmp_path, **MODELS[name], num_hidden_layers=2), monkeypatch)
