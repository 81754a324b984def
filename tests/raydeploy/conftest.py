import openai
import pytest

from tests.raydeploy.processes import Server


@pytest.fixture(scope="session")
def server(tiny_model, tiny_draft):
    """One `outrider serve`, and so one Ray, for every test that can share it."""
    with Server(
        *("--model", tiny_model, "--speculative-draft-model-path", tiny_draft, "--served-model-name", "tiny"),
        *("--dtype", "float32", "--max-running-requests", 64, "--max-queued-requests", 4),
        *("--max-total-tokens", 64 * 2600, "--no-speculative-adaptive"),
    ) as running:
        yield running.ready()
        running.process.terminate()
        running.wait()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as official:
        yield official
