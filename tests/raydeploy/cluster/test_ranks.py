"""Engines of several shard actors, against one rank in this process. On a GPU the ranks share the card."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from engine import SamplingParams
from engine.config import DEFAULT_MODEL
from tests.engine.mtp import add_mtp
from tests.engine.support import make_llm, tokens_of
from tests.raydeploy.processes import Server
from tests.tiny import MIXTRAL, QWEN3_5_MOE, QWEN3_MOE, save_tiny_draft, save_tiny_model

DP = ("--dp", 2, "--enable-dp-attention")
PROMPTS = ["The capital of France is", "def add(a, b):", "Once upon a time, in a land far away, there was", "1, 2, 3,"]


def assert_serves_as_one_rank(model, draft, *layout):
    """Returns the server's counters."""
    flags = ["--model", model, *layout, *(("--speculative-draft-model-path", draft) if draft else ())]
    flags += ["--dtype", "float32", "--no-speculative-adaptive", "--max-total-tokens", 4096]
    flags += ["--max-running-requests", 4, *(("--gpus-per-shard", 0.25) if torch.cuda.is_available() else ())]
    settings = [{"temperature": 0.5 * (n % 2), "top_p": 0.9, "ignore_eos": True} for n in range(len(PROMPTS))]
    with Server(*flags) as server, ThreadPoolExecutor() as pool:
        params = [SamplingParams(max_tokens=16, seed=3, **each) for each in settings]
        expected = make_llm(model, draft, device="cpu").generate(PROMPTS, params)
        server.ready()

        def ask(number):
            fields = settings[number] | {"max_new_tokens": 16, "sampling_seed": 3}
            return server.http.post("/generate", json={"text": PROMPTS[number], "sampling_params": fields}).json()

        assert [reply["output_ids"] for reply in pool.map(ask, range(len(PROMPTS)))] == tokens_of(expected)
        # One at a time, since a request verifies nothing in a step in which another of its group prefills.
        alone = [ask(number)["meta_info"] for number in range(2)]
        assert [(each["spec_verify_ct"], each["spec_num_correct_drafts"]) for each in alone] == [
            (each.rounds, each.accepted_drafts) for each in expected[:2]
        ]
        assert sum(each.accepted_drafts for each in expected[:2]) > 0

        shards = server.engine()["shards"]
        assert [shard["rank"] for shard in shards] == [*range(layout[1])]
        assert len({shard["pid"] for shard in shards}) == layout[1]
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        counters = {(each.name, each.labels.get("mode")): each.value for kind in families for each in kind.samples}
        if not torch.cuda.is_available():
            server.assert_stays_on_loopback()
        server.process.terminate()
        assert server.wait() == 0
        server.assert_left_nothing()
    return counters


@pytest.mark.slow
def test_the_default_model_over_three_ranks():
    assert assert_serves_as_one_rank(DEFAULT_MODEL, None, "--tp", 3)["outrider_idle_steps_total", None] == 0


@pytest.mark.parametrize("size", ["tiny", pytest.param("default", marks=pytest.mark.slow)])
def test_a_model_in_two_groups(tiny_model, tiny_draft, size):
    model, draft = (tiny_model, tiny_draft) if size == "tiny" else (DEFAULT_MODEL, None)
    counters = assert_serves_as_one_rank(model, draft, "--tp", 2, *DP)
    assert counters["outrider_padded_steps_total", "max_len"] > 0
    assert counters["outrider_padded_steps_total", "sum_len"] > 0
    assert counters["outrider_idle_steps_total", None] > 0
    assert counters["outrider_pad_rows_total", None] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [(QWEN3_MOE, ("--tp", 4, *DP, "--ep-size", 2)), (MIXTRAL, ("--tp", 2))],
    ids=["qwen3 moe", "mixtral"],
)
def test_a_mixture_of_experts(tmp_path, model, layout):
    folder = save_tiny_model(tmp_path / "model", **model)
    assert_serves_as_one_rank(folder, save_tiny_draft(tmp_path / "draft", folder), *layout)


@pytest.mark.slow
def test_a_hybrid_with_its_own_draft_head(tmp_path):
    add_mtp(save_tiny_model(tmp_path, **QWEN3_5_MOE, vision=True))
    assert_serves_as_one_rank(tmp_path, None, "--tp", 2, *DP)


@pytest.mark.slow
def test_dp_alone_starts_independent_engines(tiny_model):
    with Server("--model", tiny_model, "--device", "cpu", "--max-total-tokens", 8192, "--dp", 2) as server:
        engines = server.ready().http.get("/server_info").json()["engines"]
        assert [len(engine["shards"]) for engine in engines] == [1, 1]


@pytest.mark.slow
def test_more_ranks_than_the_machine_holds_are_refused_with_the_most_that_fit(tmp_path):
    folder = save_tiny_model(tmp_path, intermediate_size=4096)
    with Server("--model", folder, "--device", "cpu", "--tp", 4096, "--attn-dp-size", 4096) as server:
        server.assert_fails_cleanly("would take 1024.30 CPUs")
        assert "a --tp-size of at most" in server.output
