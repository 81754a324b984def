import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.support import greedy, make_llm, random_prompts, refusal, tokens_of
from tests.tiny import WIDTH, edit_checkpoint, pickle_checkpoint, save_tiny_model

UP = "model.layers.2.mlp.up_proj.weight"
NORM = "model.layers.1.input_layernorm.weight"


def assert_answers_as(plain, model):
    prompts = random_prompts(12)
    assert tokens_of(make_llm(model).generate(prompts, greedy(20))) == tokens_of(plain.generate(prompts, greedy(20)))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({UP: None}, [f"lacks the tensor {UP}"]),
        ({"lm_head.weight": None}, ["lacks the tensor lm_head.weight"]),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(WIDTH)}, ["does not use: model.layers.0.self_attn.q_"]),
        ({f"extra.{n}": torch.ones(1) for n in range(7)}, ["extra.0, extra.1, extra.2, extra.3 and 3 more"]),
        ({UP: torch.ones(WIDTH, 96)}, [UP, "has shape [64, 96], but the config needs [96, 64]"]),
        ({UP: torch.ones(96, WIDTH, dtype=torch.int8)}, [UP, "quantised (torch.int8)"]),
        ({UP: torch.ones(96, WIDTH).to(torch.float8_e4m3fn)}, [UP, "quantised (torch.float8_e4m3fn)"]),
        ({UP: torch.ones(96, WIDTH).fill_diagonal_(torch.nan)}, [UP, "holds NaN or infinity"]),
        ({NORM: torch.arange(WIDTH).log().bfloat16()}, [NORM, "holds NaN or infinity"]),
    ],
    ids=["missing", "missing head", "unread", "many unread", "shape", "int8", "float8", "nan", "infinite norm"],
)
def test_tensors_that_do_not_match_the_config_are_refused_by_name(model, tensors, words):
    with refusal(*words):
        make_llm(edit_checkpoint(model, tensors=tensors))


def test_a_weight_that_float16_cannot_hold_is_refused(model):
    edit_checkpoint(model, tensors={UP: torch.ones(96, WIDTH).fill_diagonal_(1e6)})
    with refusal(UP, "too large for float16", "--dtype bfloat16"):
        make_llm(model, dtype="float16")
    assert make_llm(model, dtype="bfloat16").shard.report.dtype == "bfloat16"


def test_a_tensor_in_two_files_is_refused(tmp_path):
    first, second, *_ = sorted(save_tiny_model(tmp_path, shard_size="200KB").glob("model-*"))
    save_file({name: x.clone() for file in (first, second) for name, x in load_file(file).items()}, second)
    with refusal("is in two files"):
        make_llm(tmp_path)


def test_a_model_saved_as_one_file_over_its_shards_loads(plain, tmp_path):
    save_tiny_model(save_tiny_model(tmp_path, shard_size="200KB"))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {UP: "gone.safetensors"}}))
    assert_answers_as(plain, tmp_path)


def test_stored_rope_frequencies_are_not_counted_as_unread(plain, model):
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    assert_answers_as(plain, edit_checkpoint(model, tensors=frequencies))


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_load_in_either_of_torchs_formats(plain, model, zipped):
    assert_answers_as(plain, pickle_checkpoint(model, _use_new_zipfile_serialization=zipped))


def test_safetensors_are_preferred_to_a_pickle(plain, model):
    (model / "pytorch_model.bin").write_bytes(b"never read")
    assert_answers_as(plain, model)


def test_code_in_a_pickle_is_never_run(model, tmp_path):
    class TouchesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    path = pickle_checkpoint(model) / "pytorch_model.bin"
    torch.save(torch.load(path) | {"more": TouchesAFile()}, path)
    with refusal("pytorch_model.bin", "code in it is never run"):
        make_llm(model)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("wrap", [lambda x: {"state_dict": x}, lambda x: [x], lambda x: x | {UP: 1}])
def test_a_pickle_that_is_not_a_state_dict_is_refused(model, wrap):
    tensors = load_file(model / "model.safetensors")
    torch.save(wrap(tensors), pickle_checkpoint(model) / "pytorch_model.bin")
    with refusal("pytorch_model.bin must hold a state dict"):
        make_llm(model)


@pytest.mark.parametrize("form", ["safetensors", "zip", "old pickle"])
def test_a_damaged_file_of_weights_is_named(model, form):
    path = model / "model.safetensors"
    if form != "safetensors":
        path = pickle_checkpoint(model, _use_new_zipfile_serialization=form == "zip") / "pytorch_model.bin"
    whole = path.read_bytes()
    for content in (b"", b"hello", b"j", b"<html>", whole[:200], whole[: len(whole) // 2], whole[:-30]):
        path.write_bytes(content)
        with refusal(f"{path.name} is damaged"):
            make_llm(model)


def test_a_missing_file_of_weights_is_named(model, tmp_path):
    (model / "model.safetensors").unlink()
    with refusal("has no model.safetensors"):
        make_llm(model)

    sharded = save_tiny_model(tmp_path / "sharded", shard_size="200KB")
    (second,) = sharded.glob("model-00002-*")
    second.unlink()
    with refusal(f"has no {second.name}"):
        make_llm(sharded)
    for index in ({}, {"weight_map": {UP: 1}}):
        (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
        with refusal("has no weight_map"):
            make_llm(sharded)
