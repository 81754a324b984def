"""What an engine checks before it gives up its weights for new ones."""

import json
import shutil

import pytest
import torch

from engine import EngineConfig
from engine.drafts import BUNDLED
from engine.errors import ConfigError
from engine.text import Tokenizer
from engine.updates import LoadedCheckpoint
from tests.engine.support import greedy, make_llm
from tests.tiny import edit_checkpoint, fine_tune, pickle_checkpoint

NORM = "model.layers.1.input_layernorm.weight"


def loaded(folder, algorithm="none"):
    return LoadedCheckpoint(EngineConfig(model=str(folder)), algorithm)


def check(served, folder, deployed):
    return served.check_update(str(folder), Tokenizer(deployed).digest())


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def rename_a_token(folder):
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["renamed"] = vocabulary.pop("a")
    path.write_text(json.dumps(tokenizer))


def test_a_fine_tune_is_accepted_and_has_another_fingerprint_than_a_copy(tiny_model, tmp_path):
    served = loaded(tiny_model)
    tuned = fine_tune(tiny_model, tmp_path / "tuned")
    assert check(served, tuned, tiny_model).model == str(tuned)
    assert loaded(tuned).fingerprint != served.fingerprint
    assert loaded(shutil.copytree(tiny_model, tmp_path / "copy")).fingerprint == served.fingerprint


def test_writing_over_a_loaded_checkpoint_does_not_change_the_model(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "served")
    llm = make_llm(folder, device="cpu", disable_radix_cache=True)
    (before,) = llm.generate([[5, 6, 7]], greedy(10))
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert llm.generate([[5, 6, 7]], greedy(10))[0].token_ids == before.token_ids


@pytest.mark.parametrize(("algorithm", "folder"), [("eagle3", "eagle3"), ("dflash2", "dflash")])
def test_a_bundled_draft_is_named_because_new_weights_would_not_be_recognised(tiny_model, algorithm, folder):
    config = loaded(tiny_model, algorithm)._config_for("new")
    assert (config.speculative_algorithm, config.speculative_draft_model_path) == (algorithm, str(BUNDLED / folder))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "damaged or incomplete"),
        (lambda folder: (folder / "model.safetensors").unlink(), "missing"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (pickle_checkpoint, "pickled"),
        (lambda folder: edit_checkpoint(folder, config={"rms_norm_eps": 0.1}), "another model"),
        (lambda folder: edit_checkpoint(folder, tensors={NORM: None}), f"lacks the tensor {NORM}"),
        (lambda folder: edit_checkpoint(folder, tensors={NORM: torch.ones(3)}), r"has shape \[3\]"),
        (rename_a_token, "another vocabulary"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"), "another chat template"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer"),
    ],
)
def test_a_checkpoint_that_cannot_replace_the_served_one_is_refused(tiny_model, tmp_path, damage, message):
    folder = shutil.copytree(tiny_model, tmp_path / "new")
    damage(folder)
    with pytest.raises(ConfigError, match=message):
        check(loaded(tiny_model), folder, tiny_model)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [({NORM: torch.full((64,), torch.nan)}, "NaN"), ({"stray": torch.ones(1)}, "stray is in only one")],
)
def test_with_no_way_back_the_check_finds_what_loading_would(tiny_model, tmp_path, tensors, message):
    folder = shutil.copytree(tiny_model, tmp_path / "served")
    served = loaded(folder)
    fine_tune(tiny_model, folder)
    check(served, folder, tiny_model)
    edit_checkpoint(folder, tensors=tensors)
    with pytest.raises(ConfigError, match=message):
        check(served, folder, tiny_model)


def test_a_tokenizer_that_is_overwritten_in_the_deployed_folder_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "served")
    served = loaded(folder)
    tokenizer = Tokenizer(folder)
    tokenizer.hf.save_pretrained(folder)
    served.check_update(str(folder), tokenizer.digest())
    rename_a_token(folder)
    with pytest.raises(ConfigError, match="another vocabulary"):
        served.check_update(str(folder), tokenizer.digest())
