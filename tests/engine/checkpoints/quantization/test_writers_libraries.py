"""Checkpoints that the formats' own libraries wrote expand to what those libraries make of them, bit for bit."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineConfig
from engine.checkpoints.weights import Weights
from engine.models import find_target
from tests.engine.checkpoints.quantization.writers import modelopt
from tests.engine.support import assert_greedy_in_transformers, greedy, load_oracle, make_llm, random_prompts
from tests.environments import python_with
from tests.tiny import edit_checkpoint, save_tiny_model

pytestmark = pytest.mark.slow

PRESETS = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM", "NVFP4", "MXFP4A16", "MXFP8")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384, "num_hidden_layers": 2}
    return save_tiny_model(tmp_path_factory.mktemp("source"), **sizes)


@pytest.fixture(scope="module")
def by_compressed_tensors(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("compressed-tensors")
    python = python_with("compressed-tensors", "--no-deps", "compressed-tensors==0.20.0", "loguru")
    subprocess.run([python, Path(__file__).with_name("in_compressed_tensors.py"), source, out, *PRESETS], check=True)
    return out


@pytest.fixture(scope="module")
def by_modelopt(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("modelopt")
    python = python_with("modelopt", "nvidia-modelopt==0.47.0")
    subprocess.run([python, Path(__file__).with_name("in_modelopt.py"), source, out], check=True)
    return out


def assert_expands_to(folder, expected):
    quantization = find_target(EngineConfig(model=str(folder))).spec.quantization
    assert len(expected) == 2 * 7
    for name, weight in expected.items():
        weights = Weights(folder, weight.dtype, torch.device("cpu"), quantization)
        assert weights.linear_format(name) is not None
        assert torch.equal(weights.take(name, *weight.shape), weight), name


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(by_compressed_tensors, source, preset):
    folder = by_compressed_tensors / preset
    expected = load_file(by_compressed_tensors / f"{preset}.safetensors")
    assert_expands_to(folder, expected)

    # The library rounds its expansion to bfloat16. Served in float32, the weights are not rounded.
    shutil.copy(source / "tokenizer.json", folder)
    shutil.copy(source / "tokenizer_config.json", folder)
    llm = make_llm(folder)
    weights = Weights(folder, torch.float32, torch.device("cpu"), llm.shard.step.target.spec.quantization)
    oracle = load_oracle(source)
    oracle.load_state_dict({name: weights.take(name, *x.shape) for name, x in oracle.state_dict().items()})
    prompts = random_prompts(9)
    assert_greedy_in_transformers(oracle, prompts, llm.generate(prompts, greedy(8)))


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"])
def test_modelopt(by_modelopt, source, tmp_path, algorithm):
    tensors = load_file(by_modelopt / f"{algorithm}.quantised.safetensors")
    folder = edit_checkpoint(
        shutil.copytree(source, tmp_path / "m"), {"quantization_config": modelopt(algorithm)}, tensors
    )
    assert_expands_to(folder, load_file(by_modelopt / f"{algorithm}.safetensors"))
