import json

import pytest

from raydeploy.bench import rounds
from raydeploy.bench.endpoint import Timing
from raydeploy.bench.load import summarise
from raydeploy.cli import main
from tests.raydeploy.processes import Command, free_port


def test_load_counts_every_token_for_each_concurrency_and_file(server, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    (tmp_path / "b.jsonl").write_text('{"prompt": "three"}\n')
    flags = f"--url {server.url}/v1/ --concurrency 1,3 --requests 6 --max-tokens 20 --ignore-eos".split()
    files = [str(tmp_path / name) for name in ("a.txt", "b.jsonl", "out.json")]
    assert main(["bench", "serve", *flags, "--prompts", *files[:2], "--json", files[2]]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [(row["concurrency"], row["prompts"], row["output_tokens"]) for row in rows] == [
        (streams, name, tokens) for streams in (1, 3) for name, tokens in (("all", 120), ("a.txt", 80), ("b.jsonl", 40))
    ]
    assert rows[0]["tokens_per_round"] > 1
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(rows)


def test_figures_follow_from_the_timings():
    row = summarise([Timing(sent=1, events=[1.5, 2, 3.5], ended=3.5, tokens=11, accepted=6)], seconds=5)
    assert (row["tokens_per_s"], row["stream_tokens_per_s"], row["tokens_per_round"]) == (11 / 5, 11 / 2.5, 2.5)
    assert (row["first_token_ms_p50"], row["inter_token_ms_p50"], row["event_gap_ms_p50"]) == (500, 200, 1000)
    assert summarise([Timing(sent=1, ended=2, tokens=1)], seconds=1)["tokens_per_round"] is None


def test_load_says_why_an_endpoint_is_of_no_use(server, capsys):
    for flags, message in (
        (f"--url http://127.0.0.1:{free_port()}", "no answer from"),
        (f"--url {server.url} --model other", "answered 404"),
        ("--url localhost:8000", "--url must look like"),
    ):
        assert main(["bench", "serve", *flags.split()]) == 1
        assert message in capsys.readouterr().err


@pytest.fixture
def rounds_flags(tiny_model, tiny_draft, tmp_path):
    """For a model without a tokenizer."""
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(tiny_model / name)
    flags = ["--model", tmp_path, "--speculative-draft-model-path", tiny_draft, "--max-total-tokens", 8192]
    flags += ["--batch-sizes", "1,3", "--prompt-tokens", 40, "--chunked-prefill-size", 32]
    flags += ["--no-speculative-adaptive", "--json", tmp_path / "out.json"]
    return [str(each) for each in flags]


def assert_counts_accepted_drafts(results):
    rows = json.loads(results.read_text())["rows"]
    assert [row["batch"] for row in rows] == [1, 3]
    assert all(1 < row["tokens_per_round"] <= 5 for row in rows)


def test_rounds_need_no_tokenizer_and_count_accepted_drafts(rounds_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "ROUNDS", 30)
    monkeypatch.setattr(rounds, "REPEATS", 1)
    assert main(["bench", "rounds", "--in-process", *rounds_flags]) == 0
    assert_counts_accepted_drafts(tmp_path / "out.json")


@pytest.mark.slow
@pytest.mark.parametrize("where", [(), ("--in-process",)], ids=["actors", "in process"])
def test_the_rounds_command_leaves_nothing_behind(rounds_flags, tmp_path, where):
    with Command("bench", "rounds", *rounds_flags, *where, env={"OMP_NUM_THREADS": "1,1"}) as bench:
        assert bench.wait() == 0
        bench.assert_left_nothing()
    assert_counts_accepted_drafts(tmp_path / "out.json")
