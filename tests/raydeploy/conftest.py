import json

import pytest

from engine import LLM, SamplingParams
from engine.text import Tokenizer
from tests.engine.text.samples import save_thinker
from tests.raydeploy.processes import Server


@pytest.fixture(scope="session")
def served_model(tiny_model, tmp_path_factory):
    """It has tools, can be told to think, and recommends a temperature."""
    folder = save_thinker(tiny_model, tmp_path_factory.mktemp("served"))
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_sample": True, "temperature": 0.7}))
    return folder


@pytest.fixture(scope="session")
def server(served_model, tiny_draft):
    """One `outrider serve`, and so one Ray, for every test that can share it."""
    with Server(
        *("--model", served_model, "--speculative-draft-model-path", tiny_draft, "--served-model-name", "tiny"),
        *("--dtype", "float32", "--max-running-requests", 64, "--max-queued-requests", 4),
        *("--max-total-tokens", 64 * 2600, "--no-speculative-adaptive"),
        # A tiny model is fastest on one thread. A plain "1" would be taken for Ray's default, and overridden.
        env={"OMP_NUM_THREADS": "1,1"},
    ) as running:
        yield running.ready()
        running.process.terminate()
        running.wait()


@pytest.fixture
def client(server):
    with server.openai() as official:
        yield official


@pytest.fixture(scope="session")
def tokenizer(served_model):
    return Tokenizer(served_model)


@pytest.fixture(scope="session")
def plain(served_model):
    """The same model in this process, without a draft."""
    llm = LLM(model=str(served_model), device="cpu", max_total_tokens=8192)
    return lambda prompt, **params: llm.generate([prompt], SamplingParams(**{"ignore_eos": True} | params))[0]
