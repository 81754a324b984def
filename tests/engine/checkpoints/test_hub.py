import json
import shutil

import pytest
from huggingface_hub import constants

from engine.checkpoints.hub import resolve
from engine.models import find_target
from tests.engine.support import make_llm, refusal


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and no hub behind it."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def put_in_cache(cache, model, name):
    entry, commit = cache / f"models--{name.replace('/', '--')}", "a" * 40
    (entry / "refs").mkdir(parents=True)
    (entry / "refs" / "main").write_text(commit)
    return shutil.copytree(model, entry / "snapshots" / commit)


def test_a_missing_model_or_draft_is_named(tiny_model, tmp_path):
    with refusal("absent", "is not a folder, and is not a valid Hugging Face name"):
        make_llm(tmp_path / "absent")
    with refusal("'someone/absent' is not a folder, and Hugging Face did not supply it", "HF_TOKEN"):
        make_llm("someone/absent")
    with refusal("absent-draft", "is not a folder"):
        make_llm(tiny_model, tmp_path / "absent-draft")


def test_a_path_that_is_not_a_checkpoints_folder_says_what_to_give(tiny_model, tmp_path):
    with refusal("model.safetensors is a file; give the folder that holds config.json"):
        make_llm(tiny_model / "model.safetensors")
    with refusal("has no config.json"):
        make_llm(tmp_path)


def test_a_cached_model_needs_no_hub(tiny_model, cache):
    folder = put_in_cache(cache, tiny_model, "someone/tiny")
    assert resolve("someone/tiny", weights=True) == folder


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(model, cache):
    (model / "model.safetensors").unlink()
    (model / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}))
    put_in_cache(cache, model, "someone/other")
    with refusal("GPT2LMHeadModel", "not supported", "LlamaForCausalLM"):
        find_target("someone/other")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(tiny_model, model, encoding):
    path = model / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert find_target(str(model)).spec == find_target(str(tiny_model)).spec


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"a": 1,}', "line 1 column"), (b"", "cannot read"), (b"\xff\x00\xff", "cannot read"), (b"[]", "a JSON object")],
)
def test_a_config_that_is_not_a_json_object_is_refused(model, content, message):
    (model / "config.json").write_bytes(content)
    with refusal(message) as caught:
        make_llm(model)
    assert "config.json" in str(caught.value)
