"""Flags and Serve's `args`, without a cluster."""

import re
import subprocess
import sys
from dataclasses import fields

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from engine.config import EngineConfig, flag
from engine.errors import ConfigError
from raydeploy import cli
from raydeploy.app import build
from raydeploy.cluster.placement import count_api_replicas
from raydeploy.settings import API_KEY_VARIABLE, ChatConfig, ListenConfig, ServeConfig, parse_args, settle
from tests.raydeploy.processes import ROOT


def test_flags_and_keys_give_the_same_settings(monkeypatch):
    calls = []
    monkeypatch.setattr(cli, "_serve", lambda *settings: calls.append(settings))
    command = "serve --model-path m --speculative-algorithm EAGLE3 --disable-cuda-graph --gpus-per-shard 0.5"
    cli.main(command.split())
    keys = {"model_path": "m", "speculative-algorithm": "EAGLE3", "disable_cuda_graph": True, "gpus_per_shard": 0.5}
    expected = (
        EngineConfig(model="m", speculative_algorithm="eagle3", disable_cuda_graph=True),
        ServeConfig(gpus_per_shard=0.5),
    )
    assert calls == [(*expected, ListenConfig())]
    assert parse_args(keys) == parse_args({key: str(value) for key, value in keys.items()}) == expected


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"max_runing_requests": 4}, "did you mean max_running_requests?"),
        ({"port": 8000}, "http_options"),
        ({"api_key": "secret"}, API_KEY_VARIABLE),
        ({"admin-api-key": "secret"}, "OUTRIDER_ADMIN_API_KEY"),
        ({"model": "a", "model_path": "b"}, "twice"),
        ({"page_size": "large"}, "--page-size"),
        ({"page_size": 1.5}, "--page-size"),
        ({"min_engines": 3, "max_engines": 2}, "--max-engines 2 is below --min-engines 3"),
        ({"gpus_per_shard": 2}, "--gpus-per-shard"),
        ({"device": "cpu", "gpus_per_shard": 1}, "contradicts"),
        ({"device": "cuda", "gpus_per_shard": 0}, "contradicts"),
        ({}, "device: cuda"),
    ],
)
def test_build_refuses_bad_args_by_name(args, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        build(args)


@pytest.mark.parametrize(
    ("args", "settled"),
    [({"device": "cuda"}, ("cuda", 1)), ({"gpus_per_shard": 0.5}, ("cuda", 0.5)), ({"gpus_per_shard": 0}, ("cpu", 0))],
)
def test_either_the_device_or_the_gpus_settle_both(args, settled):
    engine, deployment = settle(*parse_args(args))
    assert (engine.device, deployment.gpus_per_shard) == settled


def test_build_needs_neither_the_model_nor_torch():
    code = "from raydeploy.app import build; build({'model': '/absent', 'device': 'cuda'})"
    subprocess.run([sys.executable, "-c", f"{code}; import sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_each_config_passes_serves_schema_and_ours(path):
    config = ServeDeploySchema.model_validate(yaml.safe_load(path.read_text()))
    assert config.http_options.host == "127.0.0.1"
    for application in config.applications:
        assert application.import_path == "raydeploy.app:build"
        build(application.args)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("serve --modle m", "did you mean --model?"),
        ("serve --port many", "--port"),
        ("bench rounds --batch-sizes 1,x", "1,8,32"),
    ],
)
def test_a_bad_flag_is_a_short_message(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv.split())
    first, _ = capsys.readouterr().err.splitlines()
    assert message in first


@pytest.mark.parametrize("command", ["serve", "train-draft", "bench rounds", "bench serve"])
def test_each_command_has_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split(), "--help"])
    assert "--model" in capsys.readouterr().out


def test_the_manual_lists_every_flag_of_serve_and_chat():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flags = [flag(each.name) for kind in (EngineConfig, ServeConfig, ListenConfig, ChatConfig) for each in fields(kind)]
    assert [name for name in flags if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("key", ["", "two words", "line\n", "clé"])
def test_a_key_that_no_header_could_carry_is_refused(monkeypatch, key):
    monkeypatch.setenv(API_KEY_VARIABLE, key)
    with pytest.raises(ConfigError, match=API_KEY_VARIABLE):
        build({"device": "cpu"})


@pytest.mark.parametrize(("haproxy", "default"), [("0", False), ("1", True)])
def test_api_replicas_have_their_router_only_where_serve_allows_one(monkeypatch, haproxy, default):
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", haproxy)
    api = build({"device": "cpu", "max_api_replicas": 2})._bound_deployment
    assert api._deployment_config.request_router_config.is_default_request_router() == default


@pytest.mark.parametrize(
    ("args", "cores", "count"),
    [
        ({}, 2, 1),
        ({}, 8, 2),
        ({}, 200, 4),
        ({"tp_size": 8}, 16, 2),
        ({"max_engines": 8}, 16, 1),
        ({"min_api_replicas": 1}, 200, 1),
        ({"min_api_replicas": 6}, 8, 6),
        ({"max_api_replicas": 2}, 200, 1),
        ({"seed": 0}, 200, 1),
        ({"device": "cpu"}, 200, 1),
    ],
)
def test_api_replicas_take_spare_cores_unless_the_settings_say_otherwise(args, cores, count):
    assert count_api_replicas(*settle(*parse_args({"device": "cuda"} | args)), cores) == count
