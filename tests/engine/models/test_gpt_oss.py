"""What `test_families.py` does not cover of gpt-oss."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine import EngineConfig
from engine.budget import describe_setup, plan_budget
from engine.layers.linear import find_linear_method
from engine.parallel import ProcessGroup, Ranks
from tests.engine.checkpoints.quantization.writers import fp4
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
)
from tests.tiny import GPT_OSS, QWEN3_MOE, edit_checkpoint, save_tiny_draft, save_tiny_model

slow = pytest.mark.slow
PROMPTS = random_prompts(3, 30)
MXFP4 = {
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    }
}
GPT_OSS_120B = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"} | MXFP4  # transformers' defaults


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("gpt-oss"), **GPT_OSS)


@pytest.fixture(scope="module")
def draft(tmp_path_factory, model):
    return save_tiny_draft(tmp_path_factory.mktemp("draft"), model)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory, model):
    """The model in its published format, and the same as transformers expands that."""
    folder = tmp_path_factory.mktemp("mxfp4")
    packed = {}
    expanded = {}
    for name, stacked in load_file(model / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts = [fp4(matrix.T, "mx")[0] for matrix in stacked]
            blocks = torch.stack([each["weight_packed"] for each in experts]).unflatten(-1, (-1, 16))
            scales = torch.stack([each["weight_scale"] for each in experts])
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            expanded[name] = convert_moe_packed_tensors(blocks, scales).float()
    return (
        edit_checkpoint(shutil.copytree(model, folder / "packed"), MXFP4, packed),
        edit_checkpoint(shutil.copytree(model, folder / "expanded"), tensors=expanded),
    )


def describe(folder, config, **fields):
    (folder / "config.json").write_text(json.dumps(config))
    return describe_setup(EngineConfig(model=str(folder), **fields))


def test_mxfp4_experts_stay_packed_at_the_planned_size_and_give_transformers_tokens(mxfp4, draft):
    packed, expanded = mxfp4
    llm = make_llm(packed, draft, quantization="mxfp4", **TREE)
    completions = llm.generate(PROMPTS, greedy(20))
    assert_greedy_in_transformers(load_oracle(expanded), PROMPTS, completions)
    assert accepted(completions) > 0

    target = llm.shard.step.target
    experts = target.layers[0].feed_forward.experts
    planned = target.spec.layers[0].feed_forward.weight_bytes
    method = find_linear_method(target.spec.quantization, torch.float32)
    assert experts.gate_up.nbytes + experts.down.nbytes == planned("model.layers.0", target.ranks, method)


@slow
@pytest.mark.parametrize("layout", [TP, EP, DP], ids=["tp 2", "ep 2", "dp 2"])
@pytest.mark.parametrize("quantised", [False, True], ids=["float32", "mxfp4"])
def test_it_is_split_rightly(model, mxfp4, draft, quantised, layout):
    """Two ranks hold 64 and 32 of an expert's 96 columns."""
    served, expanded = mxfp4 if quantised else (model, None)
    assert_split_gives_transformers_tokens(served, draft, layout, expanded)


@pytest.mark.gpu
@pytest.mark.parametrize("quantised", [False, True], ids=["float32", "mxfp4"])
def test_the_kernels_give_transformers_tokens(model, mxfp4, quantised, monkeypatch):
    """Triton's interpreter takes minutes over a whole model, so a CPU checks these kernels one by one."""
    served, expanded = mxfp4 if quantised else (model, None)
    assert_kernels_give_transformers_tokens(served, monkeypatch, expanded)


@slow
@pytest.mark.parametrize("algorithm", ["dflash", "ngram"])
def test_other_drafts_work(model, tmp_path, algorithm):
    draft = save_tiny_draft(tmp_path, model, algorithm) if algorithm == "dflash" else None
    completions = make_llm(model, draft, speculative_algorithm=algorithm).generate(PROMPTS, greedy(80))
    assert_greedy_in_transformers(load_oracle(model), PROMPTS, completions)
    assert accepted(completions) > 0


@pytest.mark.parametrize("quantised", [False, True])
def test_dummy_weights_load(model, mxfp4, quantised):
    (completion,) = make_llm(mxfp4[0] if quantised else model, load_format="dummy").generate(PROMPTS[:1], greedy(2))
    assert completion.finish_reason == "length"


def test_the_large_model_fits_one_card_of_80_gb(tmp_path):
    setup = describe(tmp_path, GPT_OSS_120B)
    expert_bytes = 36 * 128 * 3 * 2880 * 2880 * (1 / 2 + 1 / 32)
    other_bytes = 2 * 2880 * (36 * 2 * (64 + 8) * 64 + 2 * 201088)
    assert setup.weight_bytes == expert_bytes + other_bytes
    assert plan_budget(setup, 80 * 2**30).pool_tokens >= 8192


def test_eight_ranks_cut_an_expert_between_mxfp4_groups(tmp_path):
    moe = describe(tmp_path, GPT_OSS_120B).target.spec.layers[0].feed_forward
    ranks = [Ranks(tp_group=ProcessGroup(rank, 8)) for rank in range(8)]
    shares = [range(2880)[moe.experts("", moe.names[0], each).local_columns] for each in ranks]
    assert [column for share in shares for column in share] == list(range(2880))
    assert {len(share) for share in shares} == {352, 384}
    assert len(shares[0]) == 384  # the memory plan is that of the first rank


def test_experts_in_another_format_are_refused(model):
    with refusal("model.layers.0.mlp.experts", "FP8", "16 bits or as quant_method mxfp4"):
        make_llm(model, quantization="fp8")


def test_another_familys_experts_are_not_read_as_gpt_oss_stores_them(tmp_path):
    with refusal("model.layers.0.mlp.experts", "no other family's"):
        make_llm(edit_checkpoint(save_tiny_model(tmp_path, **QWEN3_MOE), MXFP4))


def test_a_damaged_scale_is_refused_by_name(mxfp4, tmp_path):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    scales = torch.full_like(load_file(mxfp4[0] / "model.safetensors")[name], 255)
    with refusal(name, "NaN"):
        make_llm(edit_checkpoint(shutil.copytree(mxfp4[0], tmp_path / "model"), tensors={name: scales}))
