"""`--revision`, `--hf-overrides`, and `eagle` without a draft model."""

import json
import shutil

import pytest
from huggingface_hub import constants

from engine import EngineConfig
from engine.checkpoints.overrides import apply_overrides
from engine.models import find_target
from engine.preflight import preflight
from tests.engine.support import greedy, make_llm, random_prompts, refusal, tokens_of
from tests.tiny import QWEN3_NEXT, edit_checkpoint, save_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2560}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2560}


def test_a_revision_supplies_the_weights_the_config_and_the_tokenizer(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    entry = tmp_path / "models--someone--tiny"
    (entry / "refs").mkdir(parents=True)
    # Nothing can load from main, so any reader that ignores the revision fails.
    (entry / "refs" / "v2").write_text("b" * 40)
    shutil.copytree(tiny_model, entry / "snapshots" / ("b" * 40))

    expected = make_llm(tiny_model).generate("Hello", greedy(8))
    assert make_llm("someone/tiny", revision="v2").generate("Hello", greedy(8)) == expected
    with refusal("someone/tiny", "revision 'v3'"):
        make_llm("someone/tiny", revision="v3")


def test_overrides_give_the_tokens_of_an_edited_config(tiny_model, plain, tmp_path):
    edited = edit_checkpoint(
        shutil.copytree(tiny_model, tmp_path / "m"), {"rope_parameters": YARN | {"rope_theta": 50}}
    )
    overridden = make_llm(tiny_model, hf_overrides={"rope_scaling": YARN, "rope_theta": 50, "eos_token_id": 7})
    prompts = random_prompts(40, 200)
    tokens = tokens_of(overridden.generate(prompts, greedy(30)))
    assert tokens == tokens_of(make_llm(edited).generate(prompts, greedy(30)))
    assert tokens != tokens_of(plain.generate(prompts, greedy(30)))
    assert overridden.shard.report.context_length == 4 * 2560
    assert 7 in overridden.shard.report.eos_token_ids


@pytest.mark.parametrize(
    "in_file",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}},
        {"rope_theta": 777.0, "rope_scaling": None},
        {"rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
)
@pytest.mark.parametrize(
    "overrides", [{"rope_scaling": OLD_YARN}, {"rope_parameters": YARN}, {"text_config": {"rope_parameters": YARN}}]
)
def test_rope_can_be_overridden_in_either_spelling(tiny_model, tmp_path, in_file, overrides):
    def spec_of(rope, overrides):
        config = json.loads((tiny_model / "config.json").read_text())
        del config["rope_parameters"]
        (tmp_path / "config.json").write_text(json.dumps(config | rope))
        return find_target(EngineConfig(model=str(tmp_path), hf_overrides=overrides), weights=False).spec

    assert spec_of(in_file, overrides) == spec_of({"rope_parameters": YARN | {"rope_theta": 777.0}}, None)
    assert spec_of(in_file, {"rope_scaling": None}) == spec_of({"rope_theta": 777.0}, None)


def test_an_override_reaches_a_nested_text_config():
    config = {"model_type": "outer", "text_config": {"model_type": "inner", "size": 1, "rope_parameters": {"a": 1}}}
    overridden = apply_overrides(config, {"size": 2, "rope_theta": 9, "model_type": "new", "text_config": {"b": 3}})
    inner = {"model_type": "inner", "size": 2, "rope_parameters": {"a": 1, "rope_theta": 9}, "b": 3}
    assert overridden == {"model_type": "new", "text_config": inner}
    with refusal("rope_scaling must be a JSON object"):
        apply_overrides(config, {"rope_scaling": "yarn"})


def test_eagle_without_a_draft_model_is_the_mtp_head(tiny_model, tmp_path):
    settings = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3, "speculative_num_draft_tokens": 4}
    hybrid = save_tiny_model(tmp_path, **QWEN3_NEXT)
    draft = preflight(EngineConfig(model=str(hybrid), load_format="dummy", **settings)).draft
    assert (draft.algorithm, draft.draft_length) == ("mtp", 3)
    with refusal("--speculative-draft-model-path"):
        preflight(EngineConfig(model=str(tiny_model), **settings))
