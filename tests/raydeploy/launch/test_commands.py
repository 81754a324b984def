"""Launch commands as the peers' documentation gives them, and the layout and draft that the peer would run."""

import pytest

from engine.text.settings import check_chat_settings
from raydeploy.launch import UsageError, describe_layout

THREE_STEPS = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
CHAIN_OF_THREE = {"speculative_num_steps": 3, "speculative_num_draft_tokens": 4}
EIGHT_GROUPS = {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}


def parsers(reasoning, tool_call):
    return {"reasoning_parser": reasoning, "tool_call_parser": tool_call}


SGLANG = {
    "Qwen3": (
        "--model MOE --reasoning-parser qwen3 --tool-call-parser qwen25 --tp 8",
        {"tp_size": 8} | parsers("qwen3", "qwen25"),
    ),
    "Qwen3-Coder": (
        "--model MOE --tp 8 --ep 2 --context-length 8192 --page-size 32 --trust-remote-code",
        {"tp_size": 8, "ep_size": 2, "context_length": 8192, "page_size": 32},
    ),
    "Qwen3.5": (
        "--model MOE --tp 8 --reasoning-parser qwen3 --tool-call-parser qwen3_coder --speculative-algo NEXTN "
        f"{THREE_STEPS} --mem-fraction-static 0.8",
        {"tp_size": 8, "speculative_algorithm": "mtp", "mem_fraction_static": 0.8}
        | CHAIN_OF_THREE
        | parsers("qwen3", "qwen3_coder"),
    ),
    "Llama3.1": ("--model DENSE --tool-call-parser llama3 --tp 8", {"tp_size": 8, "tool_call_parser": "llama3"}),
    "Llama4": (
        "--model-path MOE --tp 8 --context-length 1000000 --trust-remote-code",
        {"tp_size": 8, "context_length": 1000000},
    ),
    "GLM-4.5": (
        "--model MOE --reasoning-parser glm45 --tool-call-parser glm45 --tp 8",
        {"tp_size": 8} | parsers("glm45", "glm45"),
    ),
    # test_model_flags.py shows that eagle without a draft model runs the MTP head.
    "DeepSeek-V3": (
        f"--model-path MOE --tp 8 --dp 8 --enable-dp-attention --speculative-algorithm EAGLE {THREE_STEPS}",
        EIGHT_GROUPS | {"speculative_algorithm": "eagle"} | CHAIN_OF_THREE,
    ),
    "DeepSeek-Math-V2": (
        "--model-path MOE --tp 8 --ep 8 --reasoning-parser deepseek-r1",
        {"tp_size": 8, "ep_size": 8, "reasoning_parser": "deepseek-r1"},
    ),
    "GPT-OSS": (
        "--model MOE --reasoning-parser gpt-oss --tool-call-parser gpt-oss --tp 8",
        {"tp_size": 8} | parsers("gpt-oss", "gpt-oss"),
    ),
    "Gemma4": ("--model-path DENSE --reasoning-parser gemma4 --tool-call-parser gemma4", parsers("gemma4", "gemma4")),
}
VLLM = {
    "Qwen3.5": (
        "MOE -dp 8 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching",
        EIGHT_GROUPS | {"ep_size": 8, "reasoning_parser": "qwen3"},
    ),
    "Qwen3-Next": (
        "MOE --tokenizer-mode auto --gpu-memory-utilization 0.8 --tensor-parallel-size 4 --no-enable-chunked-prefill "
        """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
        {"tp_size": 4, "mem_fraction_static": 0.8, "chunked_prefill_size": -1}
        | {"speculative_algorithm": "mtp", "speculative_num_steps": 2},
    ),
    "Qwen3-Coder": (
        "MOE --max-model-len 131072 --enable-expert-parallel --data-parallel-size 8 --enable-auto-tool-choice "
        "--tool-call-parser qwen3_coder",
        EIGHT_GROUPS | {"ep_size": 8, "context_length": 131072, "tool_call_parser": "qwen3_coder"},
    ),
    "Llama3.3": (
        "DENSE --config llama.yaml --tensor-parallel-size 1",
        {"disable_radix_cache": True, "chunked_prefill_size": 8192},
    ),
    "GLM with MTP": (
        "MOE --tensor-parallel-size 4 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 "
        "--tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice",
        {"tp_size": 4, "speculative_algorithm": "mtp", "speculative_num_steps": 1} | parsers("glm45", "glm47"),
    ),
    "GLM": (
        "MOE --tensor-parallel-size 8 --gpu-memory-utilization 0.9 --disable-log-requests --no-enable-prefix-caching "
        "--trust-remote-code",
        {"tp_size": 8, "mem_fraction_static": 0.9, "disable_radix_cache": True},
    ),
    "DeepSeek-V3.1": (
        "MOE --enable-expert-parallel --tensor-parallel-size 8 --served-model-name ds31",
        {"tp_size": 8, "ep_size": 8, "served_model_name": "ds31"},
    ),
    "DeepSeek-V3.2": ("MOE -dp 8 --enable-expert-parallel", EIGHT_GROUPS | {"ep_size": 8}),
    "GPT-OSS": ("MOE --tensor-parallel-size 2", {"tp_size": 2}),
    "Gemma4": (
        "DENSE --tensor-parallel-size 2 --max-model-len 32768 --gpu-memory-utilization 0.90",
        {"tp_size": 2, "context_length": 32768, "mem_fraction_static": 0.9},
    ),
}
LLAMA_CONFIG = """\
compilation-config: '{"pass_config":{"fuse_allreduce_rms":true}}'
async-scheduling: true
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192
"""


@pytest.mark.parametrize("page", SGLANG)
def test_a_command_of_sglang_gives_its_layout_and_draft(launch, page):
    command, expected = SGLANG[page]
    result = launch(command)
    assert result.changed == expected
    check_chat_settings(result.engine)  # refuses a parser that we lack


@pytest.mark.parametrize("page", VLLM)
def test_a_command_of_vllm_gives_its_layout_and_draft(launch, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama.yaml").write_text(LLAMA_CONFIG)
    command, expected = VLLM[page]
    result = launch(command)
    assert result.changed == expected
    check_chat_settings(result.engine)


@pytest.mark.parametrize(
    ("command", "engines", "ranks", "groups", "expert_shards"),
    [
        ("MOE -tp 2 -dp 4", 1, 8, 4, 1),
        ("MOE -tp 2 -dp 4 -ep", 1, 8, 4, 8),
        ("MOE -ep -dp=4 -tp=2", 1, 8, 4, 8),
        ("MOE --tensor_parallel_size 2 --data_parallel_size 4 --max-model-len 4k", 1, 8, 4, 1),
        ("MOE -tp 2 -dp 4 -ep --no-enable-expert-parallel", 1, 8, 4, 1),
        ("MOE -tp 2 -dp 1 -ep", 1, 2, 1, 2),
        ("DENSE -tp 2 -dp 4", 4, 2, 1, 1),
        # SGLang's long names, and our own, count engines.
        ("MOE --tensor-parallel-size 2 --data-parallel-size 4", 4, 2, 1, 1),
        ("MOE --tp 2 --dp 4 --max-model-len 4k", 4, 2, 1, 1),
        ("MOE --tensor-parallel-size 8 --data-parallel-size 4 --enable-dp-attention", 1, 8, 4, 1),
        ("MOE --tp 8 --attention-data-parallel-size 4 --data-parallel-size 2", 2, 8, 4, 1),
    ],
)
def test_data_parallelism_means_what_it_does_to_the_commands_author(
    launch, command, engines, ranks, groups, expert_shards
):
    config = launch(command).engine
    assert (config.engines, config.tp_size, config.groups, config.ep_size) == (engines, ranks, groups, expert_shards)


def test_a_command_that_either_peer_would_take_says_how_it_was_read(launch):
    (notice,) = launch("MOE --tensor-parallel-size 2 --data-parallel-size 4").notices
    assert "4 whole copies" in notice
    assert "--tp 8 --dp 4 --enable-dp-attention" in notice


def test_our_tp_beside_vllms_dp_is_refused_with_both_readings(launch):
    with pytest.raises(UsageError, match="--tp 8 --dp 4 --enable-dp-attention for one engine, or --dp 4 for 4 engines"):
        launch("MOE --tp 2 -dp 4")


def test_vllms_request_limit_is_for_each_group(launch):
    assert launch("MOE -dp 4 --max-num-seqs 32").engine.group_requests == 32
    assert launch("DENSE -dp 4 --max-num-seqs 32").engine.max_running_requests == 32
    assert launch("MOE -dp 4 --max-running-requests 32").engine.max_running_requests == 32


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("DENSE", "1 engine of 1 rank (--tp 1)"),
        ("DENSE -tp 2 -dp 4", "4 engines of 2 ranks, each with a whole copy of the model (--tp 2 --dp 4)"),
        (
            "MOE -tp 2 -dp 4 -ep",
            "1 engine of 8 ranks; DP attention in 4 groups of 2 ranks; experts in 8 shards "
            "(--tp 8 --attn-dp-size 4 --ep-size 8)",
        ),
    ],
)
def test_the_layout_is_described_with_flags_that_give_it_again(launch, command, line):
    for each in (command, line.partition("(")[2].rstrip(")")):
        result = launch(each)
        assert describe_layout(result.engine, result.deployment) == f"Layout: {line}"
