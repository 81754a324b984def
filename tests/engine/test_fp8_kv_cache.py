"""`--kv-cache-dtype fp8_e4m3`, through the whole engine."""

import shutil

import pytest
import torch
from transformers import DynamicCache

from engine.checkpoints.weights import Weights
from engine.layers.kv_scales import read_kv_scales
from tests.engine.conftest import methods
from tests.engine.parallel.split import SplitLLM
from tests.engine.support import accepted, greedy, load_oracle, make_llm, random_prompts, refusal, tokens_of
from tests.tiny import edit_checkpoint

FP8 = {"kv_cache_dtype": "fp8_e4m3"}
PROMPTS = random_prompts(3, 40)
LAYERS = 4
# [layer, keys or values, KV head]. The smallest make some values overflow, so a wrong scale changes the tokens.
SCALES = torch.logspace(-3.3, -1, LAYERS * 4).view(2, 2, LAYERS).permute(2, 1, 0).contiguous()


def with_tensors(model, folder, tensors):
    return edit_checkpoint(shutil.copytree(model, folder / "model"), tensors=tensors)


@pytest.fixture(scope="module")
def calibrated(tiny_model, tmp_path_factory):
    tensors = {
        f"model.layers.{layer}.self_attn.{name}": SCALES[layer, row].view(2, 1, 1).clone()
        for layer in range(LAYERS)
        for row, name in enumerate(("k_scale", "v_scale"))
    }
    return with_tensors(tiny_model, tmp_path_factory.mktemp("calibrated"), tensors)


@pytest.fixture(scope="module")
def calibrated_tokens(calibrated):
    return tokens_of(make_llm(calibrated, **FP8).generate(PROMPTS, greedy(16)))


@pytest.fixture(scope="module")
def undrafted_tokens(tiny_model):
    return tokens_of(make_llm(tiny_model, **FP8).generate(PROMPTS, greedy(96)))


class RoundingCache(DynamicCache):
    def update(self, keys, values, layer, *args, **kwargs):
        scales = SCALES[layer, :, None, :, None, None]
        codes = (torch.stack([keys, values]) / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return super().update(*codes.float() * scales, layer, *args, **kwargs)


@torch.no_grad()
def test_tokens_equal_those_of_transformers_with_a_rounded_cache(tiny_model, calibrated_tokens):
    oracle = load_oracle(tiny_model)
    differs_from_exact = False
    for prompt, tokens in zip(PROMPTS, calibrated_tokens, strict=True):
        inputs = torch.tensor([prompt + tokens[:-1]])
        rounded = oracle(inputs, past_key_values=RoundingCache()).logits[0, len(prompt) - 1 :]
        assert tokens == rounded.argmax(-1).tolist()
        differs_from_exact |= tokens != oracle(inputs).logits[0, len(prompt) - 1 :].argmax(-1).tolist()
    assert differs_from_exact


@pytest.mark.parametrize("speculate", methods("eagle3", "eagle", "ngram"), indirect=True)
def test_a_draft_changes_no_token(speculate, undrafted_tokens):
    completions = speculate(**FP8).generate(PROMPTS, greedy(96))
    assert tokens_of(completions) == undrafted_tokens
    assert accepted(completions) > 0


@pytest.mark.slow
def test_two_ranks_each_take_their_own_heads_scales(calibrated, calibrated_tokens):
    with SplitLLM(calibrated, tp_size=2, **FP8) as split:
        assert tokens_of(split.generate(PROMPTS, greedy(16))) == calibrated_tokens


def test_the_pool_takes_half_the_bytes_of_a_16_bit_one(tiny_model):
    wide, narrow = (make_llm(tiny_model, dtype="bfloat16", **fields).shard.step.target.kv_pool for fields in ({}, FP8))
    assert [2 * tensor.nbytes for tensor in narrow.tensors] == [tensor.nbytes for tensor in wide.tensors]


def read(model, folder, tensors):
    named = {f"layer.self_attn.{name}": torch.tensor(value) for name, value in tensors.items()}
    weights = Weights(with_tensors(model, folder, named), torch.float32, torch.device("cpu"))
    return read_kv_scales(weights, "layer", 4, slice(2, 4)).tolist()


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({}, [[1, 1], [1, 1]]),
        ({"k_scale": [0.5], "v_scale": [0.25]}, [[0.5, 0.5], [0.25, 0.25]]),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, [[0.5, 0.5], [0.25, 0.25]]),
        ({"kv_scale": 2.0}, [[2, 2], [2, 2]]),
        ({"attn.k_scale": [1.0, 2.0, 3.0, 4.0]}, [[3, 4], [1, 1]]),
    ],
)
def test_scales_are_read_in_each_writers_spelling(tiny_model, tmp_path, tensors, expected):
    assert read(tiny_model, tmp_path, tensors) == expected


@pytest.mark.parametrize(("scale", "words"), [([0.0], "is not positive"), ([1.0, 1.0, 1.0], "has shape [3]")])
def test_a_scale_that_cannot_be_used_is_refused_by_name(tiny_model, tmp_path, scale, words):
    with refusal("self_attn.v_scale", words):
        read(tiny_model, tmp_path, {"v_scale": scale})
