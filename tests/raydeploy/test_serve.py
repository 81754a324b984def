"""The life of `outrider serve`: what it prints, whom it talks to, how it fails and what it leaves."""

import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from safetensors.torch import load_file

from raydeploy.api.http.listener import claim_port
from raydeploy.embedded import private_environment
from raydeploy.settings import ListenConfig
from tests.raydeploy.processes import Command, Server, free_port, wait_for
from tests.tiny import edit_checkpoint

ENDLESS = {"prompt": "Once", "max_tokens": 2500, "ignore_eos": True}
SHORT = {"prompt": "Once", "temperature": 0}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_start_up_prints_a_few_lines_and_a_request_that_works(server):
    assert len(server.output.splitlines()) < 15
    example = server.output[server.output.index("  curl") :].partition("\n\n")[0]
    reply = subprocess.run(example, shell=True, capture_output=True, check=True).stdout
    assert json.loads(reply)["object"] == "chat.completion"


def test_ray_stays_on_loopback(server):
    server.assert_stays_on_loopback()


def test_shards_do_not_yield_to_other_programs(server):
    assert psutil.Process(server.engine()["shards"][0]["pid"]).nice() == psutil.Process().nice()


def test_the_private_home_leaves_caches_where_they_were(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("TRITON_HOME", "/elsewhere")
    environment = private_environment(tmp_path)
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").is_file()
    assert Path(environment["XDG_CACHE_HOME"]) == Path.home() / ".cache"
    assert environment["TRITON_HOME"] == "/elsewhere"


def test_a_port_in_use_is_refused(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server("--model", tiny_model, port=port) as server:
            server.assert_fails_cleanly(f"port {port} is in use")


def test_a_port_that_a_starting_server_has_yet_to_open_is_refused(tiny_model):
    port = free_port()
    with claim_port(ListenConfig(port=port)), Server("--model", tiny_model, port=port) as server:
        server.assert_fails_cleanly(f"port {port} is in use")


@pytest.mark.skipif(sys.platform != "linux", reason="the checks must inherit the stand-in for a download")
def test_killing_the_command_outright_ends_its_checks(tmp_path):
    (tmp_path / "downloading.py").write_text(
        "import time\n"
        "from raydeploy import checks\n"
        "checks._send_results = lambda *_: (print('Downloading', flush=True), time.sleep(600))\n"
        "with checks.start_checks(None, None) as running:\n"
        "    running.wait_for_quick_ones()\n"
    )
    with Command(module="downloading", env={"PYTHONPATH": str(tmp_path)}) as command:
        command.wait_for_line("Downloading")
        assert len(command.processes()) == 2
        command.process.kill()
        wait_for(lambda: not command.processes())


def test_a_missing_model_is_refused(tmp_path):
    with Server("--model", tmp_path / "absent") as server:
        server.assert_fails_cleanly("absent")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel"),
        pytest.param({"quantization_config": {"quant_method": "awq"}}, "awq", marks=pytest.mark.slow),
    ],
)
def test_an_unsupported_model_is_refused_before_ray_starts(tiny_model, tmp_path, config, message):
    with Server("--model", edit_checkpoint(shutil.copytree(tiny_model, tmp_path / "model"), config)) as server:
        server.assert_fails_cleanly(message)
        assert "Starting Ray" not in server.output


@pytest.mark.slow
def test_a_draft_that_does_not_fit_is_refused(tiny_model, tiny_draft, tmp_path):
    draft = edit_checkpoint(shutil.copytree(tiny_draft, tmp_path / "draft"), {"vocab_size": 1000})
    with Server("--model", tiny_model, "--speculative-draft-model-path", draft) as server:
        server.assert_fails_cleanly("1000")


@pytest.mark.slow
def test_too_little_memory_is_one_message_from_the_shard(tiny_model, tmp_path):
    huge = edit_checkpoint(shutil.copytree(tiny_model, tmp_path / "model"), {"intermediate_size": 2**34})
    with Server("--model", huge, "--load-format", "dummy") as server:
        server.assert_fails_cleanly("memory")
        assert "Starting Ray" in server.output


@pytest.mark.slow
def test_the_engines_warnings_reach_the_terminal(tiny_model, tiny_draft, tmp_path):
    head = load_file(tiny_draft / "model.safetensors")["lm_head.weight"]
    draft = edit_checkpoint(shutil.copytree(tiny_draft, tmp_path / "poor"), tensors={"lm_head.weight": head.roll(1, 0)})
    flags = ("--speculative-draft-model-path", draft, "--no-speculative-adaptive", "--max-total-tokens", 1024)
    with Server("--model", tiny_model, *flags) as server:
        assert "warning: the KV pool limits the context" in server.ready().output.partition("Ready in")[0]
        server.http.post("/v1/completions", json=ENDLESS | SHORT | {"max_tokens": 300}).raise_for_status()
        wait_for(lambda: "warning: the draft is accepted almost never" in server.output)


@pytest.mark.slow
def test_more_engines_than_the_machine_holds_are_refused(tiny_model):
    with Server("--model", tiny_model, "--min-engines", 5000) as server:
        server.assert_fails_cleanly("--min-engines")


@pytest.mark.slow
@pytest.mark.parametrize("line", ["Starting Ray", "Loading the model"])
def test_ctrl_c_during_start_up_leaves_nothing(tiny_model, line):
    with Server("--model", tiny_model) as server:
        server.wait_for_line(line)
        count = len(server.processes())
        wait_for(lambda: len(server.processes()) >= count + 2)
        server.press_ctrl_c()
        assert server.wait() == 0
        assert "Traceback" not in server.output
        server.assert_left_nothing()


@pytest.mark.slow
@pytest.mark.parametrize("api_flags", [("--min-api-replicas", 2), ("--max-api-replicas", 2)], ids=["direct", "proxied"])
def test_several_replicas_serve_one_port(tiny_model, api_flags):
    flags = ("--model", tiny_model, "--device", "cpu", "--max-total-tokens", 8192, "--min-engines", 2, *api_flags)
    with Server(*flags) as server, ThreadPoolExecutor(16) as pool:
        server.ready()
        replies = list(pool.map(lambda _: server.http.post("/v1/completions", json=SHORT).json(), range(64)))
        assert len({reply["choices"][0]["text"] for reply in replies}) == 1
        steps = [engine["scheduler"]["steps"] for engine in server.http.get("/server_info").json()["engines"]]
        assert len(steps) == 2
        assert min(steps) > 0

        for _ in range(8):  # so that some abort reaches another replica than the one that sends its reply
            with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as stream:
                lines = stream.iter_lines()
                name = json.loads(next(lines).removeprefix("data: "))["id"]
                aborted = httpx.post(f"{server.url}/abort_request", json={"rid": name}, timeout=60, trust_env=False)
                assert aborted.json() == {"aborted": 1}
                assert '"finish_reason":"abort"' in "".join(lines)


@pytest.mark.slow
def test_killing_the_command_outright_still_ends_its_ray(tiny_model):
    with Server("--model", tiny_model) as server:
        psutil.Process(server.ready().process.pid).kill()
        wait_for(lambda: len(server.processes()) <= 2)
        # Ray's two node agents first spend a minute trying to report the death.
        wait_for(lambda: not server.processes(), 120)
