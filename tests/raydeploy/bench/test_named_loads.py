import json

import pytest

from raydeploy.bench.named_loads import LOADS
from raydeploy.cli import main
from raydeploy.settings import API_KEY_VARIABLE
from tests.raydeploy.api.dialects.scripted import KEY, ScriptedServer


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with ScriptedServer(tmp_path_factory.mktemp("model")) as server:
        yield server


def lengths_of(requests):
    return [(len(each.prompt), each.max_tokens) for each in requests]


@pytest.mark.parametrize(
    ("name", "streams", "shared", "prompt", "output"),
    [
        ("single", 1, 0, (512, 512), (256, 256)),
        ("few", 8, 0, (512, 1536), (128, 384)),
        ("chat", 64, 0, (512, 1536), (128, 384)),
        ("long", 8, 0, (6554, 9830), (102, 154)),
        ("32k", 1, 0, (32000, 32000), (64, 64)),
        ("agent", 32, 8192, (128, 384), (64, 192)),
    ],
)
def test_a_load_repeats_its_lengths_and_never_its_tokens(name, streams, shared, prompt, output):
    first = LOADS[name].draw()
    second = LOADS[name].draw()
    assert LOADS[name].streams == streams < len(first)
    assert lengths_of(first) == lengths_of(second)
    assert first[0].prompt[:16] != second[0].prompt[:16]
    assert len({tuple(each.prompt[:shared]) for each in first}) == 1
    assert len({tuple(each.prompt[: shared + 4]) for each in first}) == len(first)
    for prompt_length, max_tokens in lengths_of(first):
        assert prompt[0] <= prompt_length - shared <= prompt[1]
        assert output[0] <= max_tokens <= output[1]


def test_each_load_warms_up_on_other_prompts_and_gets_a_row(scripted, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(API_KEY_VARIABLE, KEY)
    scripted.reset()
    scripted.engines.tokens_per_round = 16
    scripted.will_say(*[" word" * 400] * 36)
    flags = f"--url {scripted.url} --loads single few --temperature 1 --json {tmp_path / 'out.json'}"
    assert main(["bench", "serve", *flags.split()]) == 0

    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    few_tokens = sum(each.max_tokens for each in LOADS["few"].draw())
    assert [(row["prompts"], row["concurrency"], row["requests"], row["output_tokens"]) for row in rows] == [
        ("single", 1, 3, 3 * 256),
        ("few", 8, 24, few_tokens),
    ]
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(rows)
    requests = scripted.engines.requests
    assert len({tuple(each.prompt[:16]) for each in requests}) == len(requests) == (1 + 3) + (8 + 24)
    assert {(each.params.ignore_eos, each.params.temperature) for each in requests} == {(True, 1)}


def test_a_schema_constrains_every_request(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, KEY)
    scripted.reset()
    scripted.will_say(*['{"answer": 1}'] * 3)
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "object", "required": ["answer"]}')
    assert (
        main(["bench", "serve", *f"--url {scripted.url} --concurrency 1 --requests 2 --schema {schema}".split()]) == 0
    )
    assert ['"answer"' in each.params.grammar for each in scripted.engines.requests] == [True] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loads chat,long", "use any of single, few, chat, long, 32k, agent"),
        ("--loads chat --concurrency 4", "has its own --concurrency"),
        ("--loads chat --requests 4", "has its own --requests"),
        ("--schema absent.json", "cannot read absent.json"),
        ("--loads 32k", "maximum context length is 2000"),
    ],
)
def test_a_load_that_cannot_run_says_why(scripted, monkeypatch, capsys, flags, message):
    monkeypatch.setenv(API_KEY_VARIABLE, KEY)
    assert main(["bench", "serve", "--url", scripted.url, *flags.split()]) == 1
    assert message in capsys.readouterr().err
