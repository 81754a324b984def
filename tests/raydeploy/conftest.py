import json
import tempfile
from pathlib import Path

import pytest

from engine import LLM, SamplingParams
from engine.text import Tokenizer
from raydeploy.embedded import private_environment
from tests.engine.text.samples import save_thinker
from tests.raydeploy.processes import Command, Server, free_port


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


@pytest.fixture
def environment():
    with tempfile.TemporaryDirectory(prefix="t") as folder:
        yield private_environment(Path(folder)) | {"RAY_TMPDIR": folder}


@pytest.fixture
def cluster(environment, request):
    """The addresses of the cluster and of its dashboard. The parameter is the second node's CPUs."""
    port = free_port()
    dashboard = free_port()
    with Command(
        port, dashboard, getattr(request, "param", 0), module="tests.raydeploy.two_nodes", env=environment
    ) as nodes:
        nodes.wait_for_line("Both nodes are up")
        yield f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
