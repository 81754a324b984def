"""A real server whose engines have less memory than the default number of slots needs."""

import os

import pytest

from tests.raydeploy.asking import ENDLESS
from tests.raydeploy.processes import ROOT, START_S, Server, send_without_reading, wait_for
from tests.tiny import QWEN3_5, save_tiny_model

pytestmark = pytest.mark.slow


def test_admission_and_autoscaling_follow_the_slots_that_an_engine_really_has(tmp_path):
    model = save_tiny_model(tmp_path, **QWEN3_5 | {"linear_value_head_dim": 256, "linear_key_head_dim": 16})
    flags = ("--model", model, "--max-queued-requests", 4, "--max-engines", 2, "--scale-up-delay", 1)
    paths = [ROOT / "tests" / "raydeploy" / "short_of_memory", ROOT]
    with Server(*flags, env={"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1,1"}) as server:
        slots = server.ready().engine()["report"]["max_running_requests"]
        assert slots < 0.7 * 128, "or the configured number would add an engine too"

        def refusal():
            reply = server.http.post("/v1/completions", json={"prompt": "Once", "max_tokens": 1, "n": slots + 5})
            return reply.status_code == 400 and reply.json()["error"]["message"]

        assert wait_for(refusal).endswith(f"the limit is {slots + 4}")
        server.wait_until_idle()
        with send_without_reading(server.port, ENDLESS | {"n": slots}):
            wait_for(lambda: "Upscaling Deployment(name='engine'" in server.logs(), START_S)
        wait_for(lambda: len(server.http.get("/server_info").json()["engines"]) == 2, START_S)
