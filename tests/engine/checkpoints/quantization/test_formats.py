"""Every format gives the weights that its writer meant, and so the tokens of the expanded model."""

import json
import shutil
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineConfig
from engine.checkpoints.quantization import read_quantization
from engine.checkpoints.quantization.codes import FourBitCodes, unpack_nibbles
from engine.checkpoints.quantization.four_bit import _unpack_awq
from engine.checkpoints.weights import Weights
from engine.layers.linear.quantized import MixedLinear, QuantizedExperts, QuantizedLinear
from engine.models import find_target
from tests.engine.checkpoints.quantization import writers
from tests.engine.checkpoints.quantization.writers import FORMATS, is_linear, write_format, write_quantised
from tests.engine.parallel.split import SplitLLM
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
from tests.tiny import (
    QWEN3_5,
    QWEN3_MOE,
    QWEN3_NEXT,
    edit_checkpoint,
    quantise_checkpoint,
    save_tiny_draft,
    save_tiny_model,
)

PROMPTS = random_prompts(3, 21)
QUICK = ("fp8 blocks, some partial", "awq", "modelopt nvfp4")
UP = "model.layers.0.mlp.up_proj"


def formats(quick=QUICK):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in FORMATS]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Its second layer is dense, so it has both kinds of feed-forward block."""
    return save_tiny_model(tmp_path_factory.mktemp("moe"), **QWEN3_MOE, mlp_only_layers=[1], attention_bias=True)


@pytest.fixture(scope="module")
def moe_draft(tmp_path_factory, moe):
    return save_tiny_draft(tmp_path_factory.mktemp("draft"), moe)


def open_weights(folder, **fields):
    spec = find_target(EngineConfig(model=str(folder), **fields)).spec
    return Weights(folder, torch.float32, torch.device("cpu"), spec.quantization)


def assert_serves_as(llm, expanded):
    completions = llm.generate(PROMPTS, greedy(12))
    assert_greedy_in_transformers(load_oracle(expanded), PROMPTS, completions)
    return completions


def test_a_word_unpacks_as_its_writers_pack_it():
    word = torch.tensor([[0x76543210]], dtype=torch.int32)
    assert unpack_nibbles(word).tolist() == [[0, 1, 2, 3, 4, 5, 6, 7]]
    assert _unpack_awq(word).tolist() == [[0, 4, 1, 5, 2, 6, 3, 7]]


@pytest.mark.parametrize("name", FORMATS)
def test_any_share_of_a_weight_expands_bit_for_bit(tiny_model, tmp_path, name):
    quantised, expanded = write_format(tiny_model, tmp_path, name)
    weights = open_weights(quantised)
    for module in (UP, "model.layers.3.mlp.down_proj"):
        expected = load_file(expanded / "model.safetensors")[f"{module}.weight"]
        for part in ((), (slice(5, 51),), (slice(None), slice(24, 48)), (slice(1, 2), slice(7, 64))):
            assert torch.equal(weights.take(f"{module}.weight", *expected.shape, part=part), expected[part])


@pytest.mark.parametrize("name", formats())
def test_tokens_equal_the_expanded_models_and_the_weights_stay_packed(moe, moe_draft, tmp_path, name):
    quantised, expanded = write_format(moe, tmp_path, name)
    llm = make_llm(quantised, moe_draft)
    assert accepted(assert_serves_as(llm, expanded)) > 0
    layers = llm.shard.step.target.layers
    assert isinstance(layers[0].feed_forward.experts, QuantizedExperts)
    assert isinstance(layers[1].feed_forward.gate_up_proj, QuantizedLinear)


@pytest.mark.parametrize("name", formats(quick=()))
@pytest.mark.parametrize("layout", [{}, {"ep_size": 2, "attn_dp_size": 2}], ids=["tp", "ep with dp attention"])
def test_two_ranks_give_those_tokens_where_their_shares_cut_the_groups(moe, moe_draft, tmp_path, name, layout):
    quantised, expanded = write_format(moe, tmp_path, name)
    with SplitLLM(quantised, moe_draft, tp_size=2, **layout) as llm:
        assert accepted(assert_serves_as(llm, expanded)) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_every_draft_method_gives_those_tokens(tiny_model, speculate, tmp_path, name):
    quantised, expanded = write_format(tiny_model, tmp_path, name)
    settings = speculate().config
    fields = {key: value for key, value in vars(settings).items() if key.startswith("speculative")}
    assert_serves_as(make_llm(quantised, fields.pop("speculative_draft_model_path"), **fields), expanded)


@pytest.mark.parametrize("family", [QWEN3_5, pytest.param(QWEN3_NEXT, marks=pytest.mark.slow)], ids=["3.5", "next"])
def test_a_file_may_mix_formats_within_a_fused_layer_and_quantise_its_head(tmp_path, family):
    source = save_tiny_model(tmp_path / "source", **family)
    algorithms = {}

    def writer_of(module):
        if module.endswith(("lm_head", "up_proj", "v_proj")):
            algorithms[module] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
            return partial(writers.fp4, packing="modelopt")
        if is_linear(module) and not module.endswith(("in_proj_a", "in_proj_b", "in_proj_ba")):
            algorithms[module] = {"quant_algo": "FP8"}
            return partial(writers.fp8, rows=0, columns=0)
        return None

    settings = writers.modelopt("MIXED_PRECISION") | {"quantized_layers": algorithms}
    quantised, expanded = write_quantised(source, tmp_path, settings, writer_of)
    llm = make_llm(quantised)
    assert_serves_as(llm, expanded)
    first, second, *_ = llm.shard.step.target.layers
    assert isinstance(first.mixer.in_proj, MixedLinear)
    assert isinstance(second.mixer.qkv_proj, MixedLinear)


def test_the_tensors_decide_what_was_left_in_16_bits(moe, tmp_path):
    settings, writer = FORMATS["awq"]
    left = ("layers.0.self_attn.k_proj", "layers.2.mlp.experts.3.up_proj", "layers.1.mlp.down_proj")
    settings = settings | {"modules_to_not_convert": ["q_proj"]}
    quantised, expanded = write_quantised(
        moe, tmp_path, settings, lambda module: is_linear(module) and not module.endswith(left) and writer
    )
    assert_serves_as(make_llm(quantised), expanded)


def test_stacked_experts_stay_in_fp8(tmp_path):
    separate, stacked = (
        make_llm(quantise_checkpoint(save_tiny_model(tmp_path / str(stacked), **QWEN3_MOE, stacked=stacked)))
        for stacked in (False, True)
    )
    assert isinstance(stacked.shard.step.target.layers[0].feed_forward.experts, QuantizedExperts)
    assert tokens_of(stacked.generate(PROMPTS, greedy(12))) == tokens_of(separate.generate(PROMPTS, greedy(12)))


def test_quantising_at_load_equals_a_checkpoint_of_the_same_blocks(moe, tmp_path):
    writer = partial(writers.fp8, rows=128, columns=128)
    _, expanded = write_quantised(moe, tmp_path, None, lambda module: is_linear(module) and writer)
    llm = make_llm(moe, quantization="fp8")
    assert_serves_as(llm, expanded)
    weight = llm.shard.step.target.layers[1].feed_forward.down_proj.weight.dequantize()
    assert torch.equal(weight.cpu(), load_file(expanded / "model.safetensors")["model.layers.1.mlp.down_proj.weight"])


@pytest.mark.parametrize(
    ("name", "file_name", "content"),
    [
        ("modelopt nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": True}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(tiny_model, tmp_path, name, file_name, content):
    quantised, expanded = write_format(tiny_model, tmp_path, name)
    weights = open_weights(writers.move_settings(quantised, file_name, content))
    assert torch.equal(weights.take(f"{UP}.weight", 96, 64), load_file(expanded / "model.safetensors")[f"{UP}.weight"])


@pytest.mark.parametrize("name", formats())
def test_a_config_alone_gives_dummy_weights_of_the_size_that_was_planned(moe, tmp_path, name):
    shutil.copy(moe / "config.json", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "moe_intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | {"quantization_config": FORMATS[name][0]}))
    target = make_llm(tmp_path, load_format="dummy", dtype="bfloat16").shard.step.target
    held = target.embedding.nbytes + target.lm_head.weight.nbytes
    for layer in target.layers:
        block = layer.feed_forward
        held += layer.mixer.qkv_proj.weight.nbytes + layer.mixer.o_proj.weight.nbytes
        if hasattr(block, "experts"):
            held += block.experts.gate_up.nbytes + block.experts.down.nbytes
        else:
            held += block.gate_up_proj.weight.nbytes + block.down_proj.weight.nbytes
    assert held == pytest.approx(target.spec.weight_bytes(target.ranks, torch.bfloat16), rel=0.03)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, ["(bitsandbytes)", "not supported"]),
        ({"quant_method": "fp8", "fmt": "e5m2"}, ["fmt 'e5m2'"]),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, ["weight_block_size [0, 128]"]),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, ["version 'gemv'"]),
        (writers.gptq(bits=8), ["bits 8"]),
        (writers.gptq(desc_act=True), ["desc_act True"]),
        (writers.gptq(dynamic={"+:.*down_proj": {"bits": 3}}), ["bits 3"]),
        (writers.gptq(dynamic={"-:(": {}}), ["not valid"]),
        (writers.compressed("int-quantized", type="int", num_bits=8, strategy="channel"), ["8-bit int"]),
        (writers.compressed("pack-quantized", **writers.INT4, actorder="group"), ["actorder 'group'"]),
        (FORMATS["w4a16"][0] | {"transform_config": {"config_groups": {"u": {}}}}, ["transform_config"]),
        (FORMATS["w4a16"][0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, ["sparsity_config"]),
        (FORMATS["w4a16"][0] | {"config_groups": {"group_0": 7}}, ["not valid"]),
        (writers.modelopt("W4A8_AWQ"), ["quant_algo 'W4A8_AWQ'"]),
    ],
)
def test_a_variant_that_we_do_not_read_is_refused_from_its_config(tiny_model, tmp_path, settings, words):
    config = json.loads((tiny_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with refusal("is quantised", *words):
        find_target(EngineConfig(model=str(tmp_path)), weights=False)


def test_the_flag_must_agree_with_the_checkpoint(tiny_model, tmp_path):
    quantised, _ = write_format(tiny_model, tmp_path, "awq")
    assert open_weights(quantised, quantization="awq").quantization.method == "awq"
    with refusal("already quantised, as INT4 in groups of 32", "drop --quantization fp8"):
        open_weights(quantised, quantization="fp8")
    with refusal("--quantization awq needs a checkpoint in that format"):
        open_weights(tiny_model, quantization="awq")


@pytest.mark.parametrize(
    ("name", "suffix", "change", "words"),
    [
        ("gptq", "g_idx", lambda groups: groups.flip(0), "desc_act"),
        ("gptq", "scales", lambda scales: None, "lacks the tensor"),
        ("awq", "qweight", lambda packed: packed.T.contiguous(), "has shape"),
        ("awq", "qzeros", lambda packed: packed.long(), "needs torch.int32"),
        ("mxfp4", "weight_scale", lambda scales: torch.full_like(scales, 255).view(torch.float8_e8m0fnu), "NaN"),
        ("mxfp4", "weight_scale", lambda scales: torch.full_like(scales, 255), "NaN"),
        ("mxfp8", "weight_scale", lambda scales: torch.full_like(scales, 255), "NaN"),
        ("fbgemm rows", "weight", lambda codes: torch.full(codes.shape, torch.nan).to(codes.dtype), "NaN"),
        ("compressed nvfp4", "weight_global_scale", torch.zeros_like, "is 0"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(tiny_model, tmp_path, name, suffix, change, words):
    quantised, _ = write_format(tiny_model, tmp_path, name)
    tensor = load_file(quantised / "model.safetensors")[f"{UP}.{suffix}"]
    edit_checkpoint(quantised, tensors={f"{UP}.{suffix}": change(tensor)})
    with refusal(words) as failure:
        make_llm(quantised)
    assert f"{UP}.{suffix}" in str(failure.value)


def test_gptq_may_store_biases_of_zeros_for_layers_that_have_none(tiny_model, tmp_path):
    quantised, expanded = write_format(tiny_model, tmp_path, "gptq")
    edit_checkpoint(quantised, tensors={f"{UP}.bias": torch.zeros(96, dtype=torch.float16)})
    assert_serves_as(make_llm(quantised), expanded)
    edit_checkpoint(quantised, tensors={f"{UP}.bias": torch.ones(96, dtype=torch.float16)})
    with refusal("does not use", f"{UP}.bias"):
        make_llm(quantised)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("fp8 blocks, some partial", {"fmt": "float8_e4m3fn"}),
        ("fp8 blocks, some partial", {"fmt": None}),
        ("w4a16", {"sparsity_config": {"format": "dense", "global_sparsity": 0.14}}),
    ],
)
def test_settings_that_change_nothing_on_disk_are_accepted(tmp_path, name, extra):
    plain, with_extra = (
        read_quantization({"quantization_config": FORMATS[name][0] | each}, tmp_path, "the model")
        for each in ({}, extra)
    )
    assert with_extra == plain


def test_stacked_experts_are_quantised_at_load_one_at_a_time(tmp_path, monkeypatch):
    separate, stacked = (save_tiny_model(tmp_path / str(each), **QWEN3_MOE, stacked=each) for each in (False, True))
    module = "model.layers.0.mlp.experts"
    shape = load_file(stacked / "model.safetensors")[f"{module}.down_proj"].shape
    columns = slice(8, 24)
    weights = open_weights(stacked, quantization="fp8")
    monkeypatch.setattr(weights, "stored", Mock(wraps=weights.stored))
    codes = weights.codes(f"{module}.down_proj", *shape, part=(slice(1, 3), slice(None), columns))
    assert [call.kwargs["part"] for call in weights.stored.call_args_list] == [(slice(1, 2),), (slice(2, 3),)]
    for expert, weight in enumerate(codes.expand(), start=1):
        whole = open_weights(separate, quantization="fp8").codes(f"{module}.{expert}.down_proj.weight", *shape[1:])
        assert torch.equal(weight, whole.expand()[:, columns])


def test_a_tall_fp4_matrix_expands_in_pieces_to_the_same_values():
    codes = torch.randint(16, (9000, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8]
    expanded = FourBitCodes(codes=codes, scales=torch.full((9000, 1), 2.0), e2m1=True).expand()
    assert torch.equal(expanded, torch.where(codes < 8, 2, -2) * magnitudes)
