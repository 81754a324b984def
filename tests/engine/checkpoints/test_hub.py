import json
import shutil
from fnmatch import fnmatch
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import load_file, save_file

from engine import EngineConfig
from engine.checkpoints.hub import resolve
from engine.models import find_target
from tests.engine.support import greedy, make_llm, refusal, tokens_of


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and no hub behind it."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def put_in_cache(cache, model, name):
    entry = cache / f"models--{name.replace('/', '--')}"
    commit = "a" * 40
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


def test_a_repository_without_a_config_is_not_taken_for_a_missing_one(monkeypatch):
    def download(name, file, revision):
        raise RemoteEntryNotFoundError("404", response=Mock(headers={}))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with refusal("someone/gguf has no config.json"):
        resolve("someone/gguf", weights=False)


def test_a_cached_model_needs_no_hub(tiny_model, cache):
    folder = put_in_cache(cache, tiny_model, "someone/tiny")
    assert resolve("someone/tiny", weights=True) == folder


@pytest.mark.parametrize(
    ("index", "files", "spare"),
    [
        (None, ["model.safetensors"], ["pytorch_model.bin", "consolidated.safetensors"]),
        ("model.safetensors.index.json", ["model-1.safetensors", "model-2.safetensors"], ["pytorch_model.bin"]),
        ("model.safetensors.index.json", ["layers-0.safetensors", "rest.safetensors"], ["pytorch_model.bin"]),
        (None, ["pytorch_model.bin"], ["training_args.bin"]),
        ("pytorch_model.bin.index.json", ["pytorch_model-1.bin", "pytorch_model-2.bin"], ["training_args.bin"]),
    ],
)
def test_the_weights_are_fetched_in_one_layout_only(plain, model, tmp_path, monkeypatch, index, files, spare):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    homes = {name: files[number % len(files)] for number, name in enumerate(tensors)}
    for file in files:
        save = torch.save if file.endswith(".bin") else save_file
        save({name: tensor for name, tensor in tensors.items() if homes[name] == file}, model / file)
    if index:
        (model / index).write_text(json.dumps({"weight_map": homes}))
    for file in spare:
        (model / file).touch()
    commit = "b" * 40
    snapshot = tmp_path / commit
    snapshot.mkdir()

    def download_one(name, file, revision):
        return shutil.copy(model / file, snapshot)

    def download(name, revision, allow_patterns, ignore_patterns=(), local_files_only=False):
        # Like a mirror that is behind the hub, this one lists files only by the commit that it holds.
        assert local_files_only or revision == commit
        for file in () if local_files_only else model.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_one)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    fetched, local = (tokens_of(llm.generate("Hello", greedy(20))) for llm in (make_llm("someone/tiny"), plain))
    assert fetched == local
    assert not any((snapshot / file).exists() for file in spare)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(model, cache):
    (model / "model.safetensors").unlink()
    (model / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}))
    put_in_cache(cache, model, "someone/other")
    with refusal("GPT2LMHeadModel", "not supported", "LlamaForCausalLM"):
        find_target(EngineConfig(model="someone/other"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(tiny_model, model, encoding):
    path = model / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert find_target(EngineConfig(model=str(model))).spec == find_target(EngineConfig(model=str(tiny_model))).spec


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"a": 1,}', "line 1 column"), (b"", "cannot read"), (b"\xff\x00\xff", "cannot read"), (b"[]", "a JSON object")],
)
def test_a_config_that_is_not_a_json_object_is_refused(model, content, message):
    (model / "config.json").write_bytes(content)
    with refusal(message) as caught:
        make_llm(model)
    assert "config.json" in str(caught.value)
