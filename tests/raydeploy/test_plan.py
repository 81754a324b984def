"""`outrider plan`, on folders that hold nothing but configs."""

import json
import re
import shlex

import pytest

from raydeploy import cli

# The sizes of Qwen3-32B.
DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
LAYER_PARAMETERS = 64 * 5120 * (3 * 25600 + 2 * 8192 + 2 * 1024)
VOCABULARY_BYTES = 2 * 2 * 151936 * 5120
# The sizes of Qwen3.6-27B.
HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
GIB = 2**30


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, flags, status=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert cli.main(["plan", str(tmp_path), *shlex.split(flags)]) == status
        return "".join(capsys.readouterr())

    return run


def size_of(row, text):
    return float(re.search(rf"^  {row} +([\d.]+) GiB", text, re.MULTILINE)[1])


def pool_tokens(text):
    return int(re.search(r"GiB  ([\d,]+) tokens", text)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("settings", "flags", "bytes_per_weight", "name"),
    [
        ({}, "", 2, "weights in bfloat16"),
        (BLOCK_FP8, "", 1, "FP8 in blocks of 128 x 128 (fp8)"),
        ({}, "--quantization fp8", 1, "(quantised at load)"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "", 0.5 + 3 / 128, "INT4 in groups of 128"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "", 0.5 + 1 / 16, "NVFP4"),
    ],
)
def test_the_budget_has_each_formats_true_size_and_adds_up(plan, settings, flags, bytes_per_weight, name):
    text = plan(DENSE | settings, f"--gpu-memory 141 {flags}")
    assert name in text
    assert "Layout: 1 engine of 1 rank" in text
    expected = (LAYER_PARAMETERS * bytes_per_weight + VOCABULARY_BYTES) / GIB
    assert size_of("weights", text) == pytest.approx(expected, rel=0.005)
    assert size_of("KV cache", text) == pytest.approx(pool_tokens(text) * 64 * 2 * 8 * 128 * 2 / GIB, abs=0.01)
    assert sum(map(float, re.findall(r"^  .+? ([\d.]+) GiB", text, re.MULTILINE))) == pytest.approx(
        0.85 * 141, abs=0.05
    )


def test_the_index_says_which_modules_were_left_in_16_bits(plan, tmp_path):
    whole = size_of("weights", plan(DENSE | BLOCK_FP8, "--gpu-memory 80"))
    names = {f"model.layers.{index}.mlp.down_proj.weight": "a.safetensors" for index in range(64)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    partly = size_of("weights", plan(DENSE | BLOCK_FP8, "--gpu-memory 80"))
    assert partly - whole == pytest.approx(64 * 5120 * 25600 / GIB, abs=0.02)


def test_defaults_fall_until_a_large_hybrid_fits_and_stand_where_it_does(plan):
    tight = plan(HYBRID, "--gpu-memory 80")
    assert "Draft: mtp" in tight
    assert re.search(r"chose --max-running-requests \d+ \(from 128\).*saved recurrent states 16 \(from 128\)", tight)
    assert pool_tokens(tight) >= 2048 * int(re.search(r"It runs (\d+) requests", tight)[1]) >= 8192
    roomy = plan(HYBRID, "--gpu-memory 141")
    assert "It runs 128 requests" in roomy
    assert "chose" not in roomy


@pytest.mark.parametrize(
    "flags", ["--max-running-requests 128", "--context-length 262144", "--max-total-tokens 900000"]
)
def test_a_value_that_the_user_set_is_refused_with_one_that_fits(plan, flags):
    refusal = plan(HYBRID, f"--gpu-memory 80 {flags}", status=1)
    suggested = re.search(r"It fits with (.+)", refusal)[1]
    assert suggested.split()[0] == flags.split()[0]
    assert "KV cache" in plan(HYBRID, f"--gpu-memory 80 {suggested}")


def test_a_model_too_large_for_its_ranks_gets_the_smallest_layout_that_holds_it(plan):
    refusal = plan(DENSE, "--gpu-memory 24", status=1)
    assert "the weights need 61.0 GiB" in refusal
    assert re.search(r"smallest that fits: .*\((.+)\)", refusal)[1] == "--tp 4"
    assert pool_tokens(plan(DENSE, "--gpu-memory 24 --tp 4")) >= 8192


def test_an_unsupported_model_is_refused_by_name(plan):
    assert "GPT2LMHeadModel" in plan({"architectures": ["GPT2LMHeadModel"]}, "--gpu-memory 80", status=1)


def test_a_tight_dense_model_keeps_its_running_requests_which_cost_it_little(plan):
    text = plan(DENSE, "--gpu-memory 80")
    assert "It runs 128 requests" in text
    assert "chose --chunked-prefill-size" in text
    assert pool_tokens(text) >= 8192


@pytest.mark.parametrize("flags", ["--context-length 262144", "--max-total-tokens 900000"])
def test_a_suggested_value_still_fits_beside_the_rope_tables_and_norms(plan, flags):
    suggested = re.search(r"It fits with (.+)", plan(HYBRID, f"--gpu-memory 80 {flags}", status=1))[1]
    # At the full context, the target and its MTP head hold a table of 0.25 GiB each.
    assert "KV cache" in plan(HYBRID, f"--gpu-memory 79.2 {suggested}")


def test_weights_that_leave_no_room_are_blamed_and_only_fixes_that_apply_are_named(plan):
    refusal = plan(DENSE, "--gpu-memory 73.05", status=1)
    assert "the weights need 61.0 GiB, which leaves" in refusal
    assert "--quantization fp8" in refusal
    assert "--max-total-tokens" not in refusal
    refusal = plan(DENSE | BLOCK_FP8, "--gpu-memory 24", status=1)
    assert "--quantization" not in refusal
    assert "--dtype" not in refusal


def test_working_space_holds_one_expanded_weight_of_a_quantised_model(plan):
    plain, quantised = (size_of("working space", plan(each, "--gpu-memory 141")) for each in (DENSE, DENSE | BLOCK_FP8))
    assert quantised - plain >= 2 * (2 * 25600 * 5120 * 2) / GIB


def test_vllms_flag_against_chunks_gives_way_when_a_whole_prompt_does_not_fit(plan):
    flags = "--gpu-memory 80 --no-enable-chunked-prefill"
    assert "prefills 20,000 tokens a step" in plan(HYBRID, f"{flags} --tp 2 --context-length 20000")
    assert re.search(r"--chunked-prefill-size \d+ \(from 262144\)", plan(HYBRID, flags))
    assert "It fits with --chunked-prefill-size" in plan(HYBRID, "--gpu-memory 80 --chunked-prefill-size -1", status=1)


def test_another_fp8_format_is_not_taken_for_ours(plan):
    assert "--quantization cannot be 'mxfp8'" in plan(DENSE, "--gpu-memory 80 --quantization mxfp8", status=1)
