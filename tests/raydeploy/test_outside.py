"""Programs that others wrote, run unchanged against the server. Each lives in an environment of its own."""

import json
import os
import subprocess

import pytest
import yaml

from engine.checkpoints.hub import resolve
from engine.config import DEFAULT_MODEL
from tests.environments import python_with
from tests.raydeploy.asking import generate
from tests.raydeploy.processes import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

REQUIREMENTS = {
    "lm-eval": "lm-eval[api,hf]==0.4.13",
    "guidellm": "guidellm==0.8.1",
    "schemathesis": "schemathesis==4.32.5",
}
FACTS = [
    ("The capital of France is", ["Paris", "Berlin", "a café"], 0),
    ("Two plus two equals", ["five", "four", "twenty-two"], 1),
    ("The opposite of hot is", ["warm", "loud", "cold"], 2),
    ("Bees make", ["honey", "milk", "paper"], 0),
    ("The capital of Australia is", ["Sydney", "Canberra", "Perth"], 1),
    ("Seventeen times three equals", ["thirty", "forty-one", "fifty-one"], 2),
    ("The largest planet is", ["Jupiter", "Mars", "the Moon"], 0),
    ("A spider's number of legs is", ["six", "eight", "ten"], 1),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "score": {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [".", ",", "\n"], "do_sample": False, "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def run(program, *arguments, folder):
    command = python_with(program, REQUIREMENTS[program]).with_name(program)
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder), "NO_PROXY": "*"}
    done = subprocess.run(
        [command, *map(str, arguments)], cwd=folder, env=os.environ | offline, capture_output=True, text=True
    )
    print(done.stdout[-8000:], done.stderr[-4000:])
    assert done.returncode == 0


def test_lm_eval_scores_the_server_as_it_scores_transformers(tmp_path):
    facts = [{"question": question, "options": options, "answer": answer} for question, options, answer in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, facts)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}, "test_split": "test"}
    common |= {"doc_to_text": "{{question}}", "doc_to_target": " {{options[answer]}}"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | task))

    def evaluate(backend, settings):
        flags = ("--tasks", ",".join(TASKS), "--include_path", ".", "--device", "cpu", "--batch_size", 4)
        flags += ("--model", backend, "--model_args", settings, "--output_path", backend, "--log_samples")
        run("lm-eval", *flags, folder=tmp_path)
        (results,) = (tmp_path / backend).glob("*/results_*.json")
        (written,) = (tmp_path / backend).glob("*/samples_write_*.jsonl")
        scores = json.loads(results.read_text())["results"]
        texts = [json.loads(line)["resps"] for line in written.read_text().splitlines()]
        return {
            (task, key): value
            for task in TASKS
            for key, value in scores[task].items()
            if "," in key and "stderr" not in key
        }, texts

    folder = resolve(DEFAULT_MODEL, weights=True)
    expected, expected_texts = evaluate("hf", f"pretrained={folder},dtype=float32")
    with Server("--dtype", "float32", "--no-speculative-adaptive") as server:
        url = f"{server.ready().url}/v1/completions"
        found, texts = evaluate("local-completions", f"model=default,tokenizer={folder},base_url={url}")
    assert 0 < expected["choose", "acc,none"] < 1
    assert found == pytest.approx(expected, rel=1e-3)
    assert texts == expected_texts


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_every_request(server, served_model, tmp_path, route):
    run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url},request_format={route}"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=12"),
        *("--tokenizer", f"kind=hf_auto,model={served_model}", "--output", "kind=json,path=report.json"),
        *("--data", "kind=synthetic_text,prompt_tokens=40,output_tokens=24", "--disable-console-interactive"),
        folder=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (12, [], [])
    assert {each["output_tokens"] for each in requests["successful"]} == {24}


@pytest.mark.timeout(3600)
def test_schemathesis_finds_no_fault(served_model, tiny_draft, tmp_path):
    flags = ("--model", served_model, "--speculative-draft-model-path", tiny_draft, "--dtype", "float32")
    # Most of its requests set no limit, and so run until the context is full.
    flags += ("--context-length", 512, "--max-total-tokens", 16384)
    with Server(*flags, env={"OMP_NUM_THREADS": "1,1"}) as server:
        expected = generate(server.ready())["text"]
        run(
            *("schemathesis", "run", f"{server.url}/openapi.json", "--seed", 1, "--max-examples", 60),
            # No schema can say that a token id is this model's, or that two fields exclude each other.
            *("--checks", "all", "--exclude-checks", "positive_data_acceptance"),
            # A long reply takes as long as the machine needs.
            *("--request-timeout", 120, "--max-response-time", 120),
            folder=tmp_path,
        )
        assert server.wait_until_idle()["active_pages"] == 0
        assert generate(server)["text"] == expected
