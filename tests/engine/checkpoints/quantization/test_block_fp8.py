import pytest
import torch
import transformers
from safetensors.torch import load_file

from engine.errors import ConfigError
from tests.engine.support import assert_greedy_in_transformers, greedy, make_llm, random_prompts
from tests.tiny import QWEN3_MOE, edit_checkpoint, quantise_checkpoint, save_tiny_model

SCALES = "model.layers.0.mlp.up_proj.weight_scale_inv"


@pytest.mark.parametrize("model", [{"family": "qwen3"}, QWEN3_MOE], ids=["dense", "experts"])
def test_block_scaled_fp8_equals_what_transformers_makes_of_it(tmp_path, model):
    folder = quantise_checkpoint(save_tiny_model(tmp_path, **model))
    prompts = random_prompts(5, 40)
    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 32), dequantize=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings, device_map="cpu"
    )
    llm = make_llm(folder)
    completions = llm.generate(prompts, greedy(40, logprobs=0))
    assert_greedy_in_transformers(oracle, prompts, completions)
    expected = oracle(torch.tensor(prompts[1:])).logits[0, -1].log_softmax(0).max().item()
    assert completions[1].logprobs[0].chosen == pytest.approx(expected, abs=1e-4)
    assert llm.shard.step.target.layers[0].mixer.qkv_proj.weight.codes.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda scales: None, "lacks the tensor"),
        (lambda scales: scales[1:].clone(), "has shape"),
        (lambda scales: scales * torch.inf, "NaN or infinity"),
        (lambda scales: scales.byte(), "torch.uint8"),
    ],
)
def test_bad_scales_are_refused_by_name(tmp_path, change, words):
    folder = quantise_checkpoint(save_tiny_model(tmp_path))
    edit_checkpoint(folder, tensors={SCALES: change(load_file(folder / "model.safetensors")[SCALES])})
    with pytest.raises(ConfigError, match=words) as failure:
        make_llm(folder)
    assert "layers.0.mlp.up_proj" in str(failure.value)
