"""The syntax of flags and config files, and the table of the peers' flags."""

import re
from collections import Counter
from dataclasses import fields

import pytest

from engine.errors import ConfigError
from raydeploy import cli
from raydeploy.batch.settings import BatchConfig
from raydeploy.launch import UsageError, spellings_of
from raydeploy.launch.rules import Alias, Arity, Ignore, Refuse
from raydeploy.launch.table import TABLE
from tests.raydeploy.launch.conftest import KINDS
from tests.raydeploy.processes import ROOT

OWN_FLAGS = {name for kind in (*KINDS, BatchConfig) for field in fields(kind) for name in spellings_of(field)}
EAGLE3 = {"speculative_algorithm": "eagle3", "speculative_draft_model_path": "d", "speculative_num_steps": 3}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("m", {"model": "m"}),
        ("m --model m", {"model": "m"}),
        ("--trust-remote-code m", {"model": "m"}),
        ("--port 9 m --log-level info", {"model": "m", "port": 9}),
        ("--mem-frac 0.5 --context-len=64", {"mem_fraction_static": 0.5, "context_length": 64}),
        ("--max-running 4", {"max_running_requests": 4}),
        ("--max-model-len 32k --max-num-batched-tokens 2K", {"context_length": 32000, "chunked_prefill_size": 2048}),
        ("--max-model-len 25.6k", {"context_length": 25600}),
        ("--context-length 64 --max-model-len -1", {}),
        ("--max-model-len auto --chunked-prefill-size -1", {"chunked_prefill_size": -1}),
        ("--tp 2 -tp 4", {"tp_size": 4}),
        ("-q fbgemm_fp8 --kv-cache-dtype fp8", {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
        ("-q None --kv-cache-dtype bfloat16", {}),
        ("--quantization moe_wna16 --kv-cache-dtype auto", {}),
        ("--dtype half --load-format fastsafetensors", {"dtype": "float16"}),
        ("--attention-backend TRITON_ATTN", {"attention_backend": "triton"}),
        ("--attention-backend flashinfer", {}),
        ("--enforce-eager --block-size 32 --random-seed 7", {"disable_cuda_graph": True, "page_size": 32, "seed": 7}),
        ("--enforce-eager --no-enforce-eager", {}),
        ("--disable-hybrid-swa-memory", {"swa_full_tokens_ratio": 1}),
        ("--disable-hybrid-kv-cache-manager", {"swa_full_tokens_ratio": 1}),
        ("--no-disable-hybrid-kv-cache-manager", {}),
        ("--no-enable-prefix-caching --enable-prefix-caching", {}),
        ("--max-num-batched-tokens 64 --enable-chunked-prefill", {"chunked_prefill_size": 64}),
        ("--no-async-scheduling --no-enable-lora -O3 -cc.mode=3 --cuda-graph-bs 1 2 4", {}),
        ("--pp-size 1 --nnodes 1 --node-rank 0 --cpu-offload-gb 0", {}),
        ("m --tokenizer m", {"model": "m"}),
        ("m --served-model-name a b", {"model": "m", "served_model_name": ("a", "b")}),
        ("--served-model-name a --served-model-name b", {"served_model_name": "b"}),
        ("--generation-config vllm", {"generation_config": "none"}),
        ("--sampling-defaults openai", {"generation_config": "none"}),
        (
            "--scheduling-policy priority",
            {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True},
        ),
        ("--scheduling-policy fcfs", {}),
        ("""-sc '{"method": "eagle3", "model": "d", "num_speculative_tokens": 3, "quantization": null}'""", EAGLE3),
        ("""-sc '{"model": "d", "draft_tensor_parallel_size": 1}' -sc.method eagle3 --spec-tokens 3""", EAGLE3),
        ("""-sc '{"model": "[ngram]", "prompt_lookup_max": 4}'""", {"speculative_algorithm": "ngram"}),
        (
            "--speculative-algorithm DSPARK --speculative-dspark-block-size 5 --speculative-dspark-sps-table-path t",
            {"speculative_algorithm": "dspark", "speculative_num_steps": 5},
        ),
        ("""-sc '{"method": "dspark", "dspark_draft_topk": 16}'""", {"speculative_algorithm": "dspark"}),
        ("m -sc.model m -sc.enforce_eager true", {"model": "m", "speculative_algorithm": "mtp"}),
        (
            """--json-model-override-args '{"a": {"b": 1}}' --hf-overrides.a.c 2.5 --hf_overrides.d_e yarn""",
            {"hf_overrides": {"a": {"b": 1, "c": 2.5}, "d_e": "yarn"}},
        ),
        ("""--rope-scaling '{"factor": 4}'""", {"hf_overrides": {"rope_scaling": {"factor": 4}}}),
    ],
)
def test_flags_give_these_settings(launch, command, expected):
    assert launch(command).changed == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("a b", "more than one model"),
        ("a --model b", "more than one model"),
        ("m --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("m --frobnicate 3", "unknown argument --frobnicate; if it is a flag of SGLang or vLLM, see docs/migrating.md"),
        ("m --speculative-num 3", "ambiguous; write one of --speculative-num-draft-tokens, --speculative-num-steps"),
        ("m -tp", "-tp needs a value"),
        ("m -tp two", "argument -tp: invalid int value: 'two'"),
        ("m -tp 0", "--tp-size must be at least 1, not 0 (--tp-size is your -tp)"),
        ("--enforce-eager false", "give a switch alone"),
        ("m --enforce-eager=maybe", "is a switch"),
        ("m --pipeline-parallel-size 2", "--pipeline-parallel-size is not supported: there is no pipeline"),
        ("m --nnodes 2", "--address"),
        ("m --lora-path x", "merge the adapter"),
        ("m --nsa-prefill-backend x", "--nsa-prefill-backend is not supported"),
        ("m --tokenizer-mode mistral", "--tokenizer-mode is not supported"),
        ("m --tokenizer other", "copy its files there"),
        ("m -sc {method:mtp}", "single quotes"),
        ("m -sc [1]", "must be a JSON object"),
        ("m -sc.method draft_model", "cannot be 'draft_model'; use one of"),
        ("m -sc.num_speculative_token 3", "did you mean --speculative-config.num_speculative_tokens?"),
        ("m --port.number 3", "takes no JSON object"),
        ("m --config /absent.yaml", "cannot read --config /absent.yaml"),
    ],
)
def test_a_command_that_cannot_run_is_refused_with_the_fix(launch, command, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        launch(command)


def test_every_problem_is_reported_in_one_run(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["serve", "m", "--enable-lora", "--trust-remote-code", "-pp", "2"])
    first, second, _ = capsys.readouterr().err.splitlines()
    assert first.startswith("error: --enable-lora is not supported")
    assert second.startswith("error: -pp is not supported")


def test_ignored_flags_share_one_notice(monkeypatch, capsys):
    monkeypatch.setattr(cli, "_serve", lambda *settings: None)
    assert cli.main(["serve", "m", "--trust-remote-code", "--swap-space", "4", "--trust-remote-code"]) == 0
    assert (
        capsys.readouterr().err == "note: ignoring --trust-remote-code, --swap-space: no effect on the replies here\n"
    )


def test_a_model_that_a_flag_may_have_swallowed_is_pointed_out(launch):
    assert "put it first" in launch("--served-model-name a my/model").notices[-1]


@pytest.mark.parametrize("command", ["m --api-key one secret", "m --hf-token secret", "m --hf-token=secret"])
def test_no_error_repeats_a_key(launch, command):
    with pytest.raises(UsageError) as refusal:
        launch(command)
    assert "secret" not in str(refusal.value)


def test_every_row_of_the_table_does_what_it_says(launch):
    assert [name for name, count in Counter(rule.name for rule in TABLE).items() if count > 1] == []
    for rule in TABLE:
        if rule.name in OWN_FLAGS:
            continue
        name = rule.name.replace("*", "x")
        command = f"m {name}" if rule.arity is Arity.SWITCH else f"m {name} 7"
        match rule.treatment:
            case Ignore():
                result = launch(command)
                assert result.changed == {"model": "m"}
                assert name in result.notices[0]
            case Refuse():
                with pytest.raises(UsageError, match=re.escape(f"{name} is not supported: ")):
                    launch(command)
            case Alias(target):
                assert target.partition(".")[0] in OWN_FLAGS | {each.name for each in TABLE}


def test_the_peers_spellings_are_in_the_manual_and_not_in_the_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["serve", "--help"])
    in_help = set(re.findall(r"-[\w-]+", capsys.readouterr().out))
    manual = (ROOT / "docs" / "migrating.md").read_text()
    aliases = {rule.name for rule in TABLE if isinstance(rule.treatment, Alias) and "." not in rule.name} - OWN_FLAGS
    assert aliases & in_help == set()
    assert [name for name in aliases if not re.search(f"`{name}[` ]", manual)] == []


CONFIG = """\
# A comment
model: from-file
served-model-name: [3.10, café]
revision: 0123
tensor_parallel_size: 2
max-model-len: 8k
enforce-eager: true
enable-prefix-caching: false
trust-remote-code: yes
enable-lora: false
dtype:
speculative-taps: [1, 2]
speculative-config:
  method: eagle3
  model: d
  num_speculative_tokens: 3
hf-overrides: {rope_parameters: {factor: 4.0}}
"""
IN_CONFIG = EAGLE3 | {
    "model": "from-file",
    "served_model_name": ("3.10", "café"),
    "revision": "0123",
    "tp_size": 2,
    "context_length": 8000,
    "disable_cuda_graph": True,
    "disable_radix_cache": True,
    "speculative_taps": (1, 2),
    "hf_overrides": {"rope_parameters": {"factor": 4.0}},
}


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        f"\n---\n{CONFIG}\n\n".replace("\n", "  \n").encode(),
        CONFIG.rstrip().encode(),
    ],
    ids=["clean", "Notepad", "PowerShell", "blank lines and spaces", "no last newline"],
)
def test_a_config_file_reads_the_same_however_it_was_saved(launch, tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    assert launch(f"--config {tmp_path}/c.yaml").changed == IN_CONFIG


def test_the_command_line_wins_over_the_file(launch, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    flags = "m --tp 4 --served-model-name x --no-enforce-eager --enable-prefix-caching -sc.num_speculative_tokens 5"
    expected = IN_CONFIG | {"model": "m", "tp_size": 4, "served_model_name": "x", "speculative_num_steps": 5}
    del expected["disable_cuda_graph"], expected["disable_radix_cache"]
    assert launch(f"{flags} --config={tmp_path}/c.yaml").changed == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port: 1\nmax-modle-len: 5\n", "c.yaml, line 2: unknown argument --max-modle-len; did you mean"),
        (b"port: 1\napi-key: secret: x\n", "c.yaml, line 2: not valid YAML"),
        (b"# nothing\n", "is empty"),
        (b"--tp 2\n", "must hold one flag on each line"),
        (b"model: caf\xe9\n", "save it as UTF-8"),
        (b"hf-overrides: {date: 2020-01-01}\n", "a value that JSON cannot express"),
        (b"applications: []\n", "serve run"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_place(launch, tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(message)) as refusal:
        launch(f"--config {tmp_path}/c.yaml")
    assert "secret" not in str(refusal.value)
