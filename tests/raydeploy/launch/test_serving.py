"""What the peers' flags do to a running server."""

import json
import re

import pytest

from engine.config import EngineConfig
from engine.errors import ConfigError
from raydeploy.api.dialects.defaults import read_sampling_defaults
from raydeploy.api.dialects.fields import convert_body
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.dialects.registry import DIALECTS
from raydeploy.app import build
from raydeploy.settings import ApiConfig, ServeConfig, parse_args
from tests.raydeploy.processes import Server

COMPLETIONS = DIALECTS["/v1/completions"]


def test_sampling_defaults_come_from_the_model_a_folder_or_nowhere(served_model, tmp_path):
    def defaults(**settings):
        return read_sampling_defaults(served_model, ApiConfig(**settings))

    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 5, "bos_token_id": 1}))
    assert defaults() == {"temperature": 0.7}
    assert defaults(generation_config="vllm") == {}
    assert defaults(generation_config=str(tmp_path)) == {"top_k": 5}
    assert defaults(override_generation_config={"top_p": 0.5}) == {"temperature": 0.7, "top_p": 0.5}
    assert defaults(override_generation_config={"temperature": 0}) == {"temperature": 0}
    for settings, message in (
        ({"generation_config": "atuo"}, "must be auto, none or a folder"),
        ({"override_generation_config": {"max_new_tokens": 5}}, "cannot set 'max_new_tokens'"),
        ({"override_generation_config": {"top_p": 7}}, "in --override-generation-config, top_p"),
    ):
        with pytest.raises(ConfigError, match=re.escape(message)):
            defaults(**settings)


def test_the_servers_seed_gives_each_unseeded_choice_a_repeatable_seed(served_model):
    def seeds(server_seed):
        planner = Planner(EngineConfig(model=str(served_model), seed=server_seed), ServeConfig())
        bodies = [{"prompt": ["a", "a"]}, {"prompt": "a"}, {"prompt": "a", "seed": 5}]
        replies = [planner.prepare(COMPLETIONS, convert_body(body, COMPLETIONS.body)) for body in bodies]
        return [choice.request.params.seed for reply in replies for choice in reply.choices]

    first = seeds(0)
    assert len(set(first)) == 4
    assert seeds(0) == first
    assert set(seeds(1)) & set(first) == {5}
    with pytest.raises(ConfigError, match="--seed works only with one API replica"):
        build({"device": "cpu", "seed": 0, "max_api_replicas": 2})


def test_serves_args_take_several_names_and_json():
    config, deployment = parse_args({"served_model_name": ["a", "b"], "hf_overrides": '{"rope_theta": 5}'})
    assert (deployment.model_names("m"), config.hf_overrides) == (("a", "b"), {"rope_theta": 5})


@pytest.mark.slow
def test_a_command_of_vllm_serves(served_model, tiny_draft, plain):
    speculation = json.dumps({"method": "eagle3", "model": str(tiny_draft), "num_speculative_tokens": 2})
    command = [served_model, "--served-model-name", "first", "second", "--speculative-config", speculation]
    command += ["-tp", 1, "--max-model-len", "1k", "--max-num-seqs", 4, "--gpu-memory-utilization", 0.9]
    command += ["--no-enable-prefix-caching", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    command += ["--generation-config", "vllm", "--dtype", "float", "--trust-remote-code"]
    with Server(*command) as server, server.ready().openai() as client:
        assert "Layout: 1 engine of 1 rank" in server.output
        assert "ignoring --enable-auto-tool-choice, --trust-remote-code" in server.output
        assert [model.id for model in client.models.list()] == ["first", "second"]
        assert client.models.retrieve("second").id == "second"
        prompt = "A prompt that is longer than one page. " * 2
        for name in ("first", "second"):
            reply = client.completions.create(model=name, prompt=prompt, temperature=0, max_tokens=12)
            assert reply.model == "first"
            assert reply.choices[0].text == plain(prompt, temperature=0, max_tokens=12, ignore_eos=False).text
            assert reply.usage.prompt_tokens_details.cached_tokens == 0
        report = server.engine()["report"]
        assert (report["algorithm"], report["depths"][-1], report["context_length"]) == ("eagle3", 2, 1000)
        assert server.http.get("/server_info").json()["sampling_defaults"] == {}


@pytest.mark.slow
def test_a_command_of_sglang_serves(served_model, tiny_draft, plain):
    command = ["--model-path", served_model, "--tensor-parallel-size", 2, "--mem-frac", 0.8, "--trust-remote-code"]
    command += ["--speculative-algo", "EAGLE3", "--speculative-draft-model-path", tiny_draft]
    command += ["--speculative-num-steps", 3, "--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 4]
    command += ["--reasoning-parser", "qwen3", "--tool-call-parser", "qwen25", "--cuda-graph-max-bs", 8]
    command += ["--attention-backend", "fa3", "--max-total-tokens", 8192, "--dtype", "float32"]
    messages = [{"role": "user", "content": "Hello"}]
    with Server(*command, env={"OMP_NUM_THREADS": "1,1"}) as server, server.ready().openai() as client:
        assert "Layout: 1 engine of 2 ranks" in server.output
        reply = client.chat.completions.create(model="default", messages=messages, temperature=0, max_tokens=12)
        assert reply.choices[0].message.content == plain(messages, temperature=0, max_tokens=12, ignore_eos=False).text
        engine = server.engine()
        assert (len(engine["shards"]), engine["report"]["algorithm"], engine["report"]["depths"][-1]) == (
            2,
            "eagle3",
            3,
        )
