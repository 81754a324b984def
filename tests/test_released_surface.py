"""Everything that release 0.1.0 offered still works. Additions pass these tests, and removals fail them.

The files in tests/released/ were written by that release. Never regenerate or edit them to make a test pass.
"""

import json
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
import torch
from starlette.testclient import TestClient

from engine import EngineConfig
from raydeploy import cli
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.http.routes import Routes
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.app import build
from raydeploy.cluster.messages import EngineFigures, Stats
from raydeploy.settings import ServeConfig, parse_args
from tests.engine.support import accepted, greedy, make_llm, random_prompts, tokens_of
from tests.released import surface

RELEASED = Path(__file__).parent / "released"
FLAGS = json.loads((RELEASED / "flags.json").read_text())
SERVE_ARGS = json.loads((RELEASED / "serve_args.json").read_text())
HANDLERS = {
    "serve": "_serve",
    "chat": "_chat",
    "train-draft": "_train_draft",
    "bench rounds": "_bench_rounds",
    "bench serve": "_bench_serve",
}


def missing_facts(file_name, current):
    released = (RELEASED / file_name).read_text().splitlines()
    return sorted(set(released) - set(current))


def assert_has_values(settings_objects, expected, context):
    values = {}
    for settings in settings_objects:
        values |= json.loads(json.dumps(asdict(settings)))
    assert {name: values.get(name, "no such setting") for name in expected} == expected, context


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_spelling_and_choice_gives_the_same_settings(command, monkeypatch):
    calls = []
    monkeypatch.setattr(cli, HANDLERS[command], lambda *settings: calls.append(settings))
    for flags, changes in FLAGS[command]["examples"].items():
        assert cli.main(shlex.split(f"{command} {flags}")) == 0, flags
        assert_has_values(calls.pop(), FLAGS[command]["defaults"] | changes, flags)


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_spelling_and_choice_stays_in_the_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split(), "--help"])
    words = set(re.findall(r"[\w-]+", capsys.readouterr().out))
    assert [word for word in FLAGS[command]["help"] if word not in words] == []


def test_the_version_flag_works(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out.startswith("outrider ")


def test_every_yaml_key_gives_the_same_settings():
    for args, changes in SERVE_ARGS["keys"]:
        assert_has_values(parse_args(args), SERVE_ARGS["defaults"] | changes, args)


@pytest.mark.parametrize("name", SERVE_ARGS["configs"])
def test_the_args_of_each_released_config_still_build(name):
    args, changes = SERVE_ARGS["configs"][name]
    assert_has_values(parse_args(args), SERVE_ARGS["defaults"] | changes, args)
    build(args)


def test_python_names_keep_their_arguments_fields_and_methods():
    assert missing_facts("python.txt", surface.python_facts()) == []


@pytest.fixture(scope="module")
def http(tiny_model, tiny_draft):
    """The real routes, over the figures of an engine that has served a request in this process."""
    llm = make_llm(tiny_model, tiny_draft)
    llm.generate(random_prompts(8), greedy(8))
    traffic = Traffic("api")
    client = AsyncMock(traffic=traffic)
    client.statuses.return_value = []
    client.figures.return_value = [EngineFigures("engine", 0, Stats(llm.scheduler.stats(), llm.scheduler.meter))]
    peers = AsyncMock()
    peers.traffic.return_value = [traffic]
    config = EngineConfig(model=str(tiny_model))
    routes = Routes(config, ServeConfig(), Planner(config, ServeConfig()), client, peers)
    return TestClient(routes.app(None))


def test_routes_keep_their_request_and_reply_fields(http):
    assert http.get("/docs").status_code == 200
    facts = [
        *surface.route_facts(http.get("/openapi.json").json()),
        *surface.server_info_facts(http.get("/server_info").json()),
    ]
    assert missing_facts("routes.txt", facts) == []


def test_metrics_keep_their_names_types_and_labels(http):
    http.get("/v1/models")  # The count of responses has no series before the first response.
    assert missing_facts("metrics.txt", surface.metric_facts(http.get("/metrics").text)) == []


@pytest.fixture
def released_training(tmp_path, monkeypatch):
    """A copy to work in. The runs name their target by a relative path."""
    monkeypatch.chdir(shutil.copytree(RELEASED / "training", tmp_path / "copy"))


def assert_draft_serves(folder):
    prompts = random_prompts(5, 9, 14)
    with_draft = make_llm("target", folder).generate(prompts, greedy(24))
    assert tokens_of(with_draft) == tokens_of(make_llm("target").generate(prompts, greedy(24)))
    assert accepted(with_draft) > 5  # An untrained draft is right once in 259 guesses.


@pytest.mark.parametrize("algorithm", ["eagle3", pytest.param("dflash", marks=pytest.mark.slow)])
def test_a_released_training_folder_serves_and_resumes(released_training, algorithm):
    folder = Path(algorithm)
    assert_draft_serves(folder)
    conversations = (folder / "training" / "conversations.pt").read_bytes()
    before = torch.load(folder / "training" / "state.pt")

    # The card holds the command that began the run. This budget leaves time for a step or a few more.
    (command,) = re.findall(r"^outrider (.*)$", (folder / "README.md").read_text(), re.MULTILINE)
    spent = torch.load(folder / "training" / "conversations.pt")["seconds"] + before["seconds"]
    assert cli.main([*shlex.split(command), "--minutes", str((spent + 0.01) / 60)]) == 0

    assert torch.load(folder / "training" / "state.pt")["steps"] > before["steps"]
    assert (folder / "training" / "conversations.pt").read_bytes() == conversations
    assert_draft_serves(folder)
