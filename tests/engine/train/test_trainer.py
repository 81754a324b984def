"""`train-draft` from start to finish on a tiny model, by a clock that counts work."""

import json
import resource
import shlex
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from engine.text import Tokenizer
from engine.train import conversations, fit, trainer
from engine.train.conversations import Conversation
from engine.train.corpus import Corpus
from engine.train.teacher import Teacher
from raydeploy import cli
from tests.engine.checkpoints.quantization.writers import write_format
from tests.engine.support import accepted, greedy, make_llm, random_prompts, refusal, tokens_of
from tests.tiny import QWEN3_5_MOE, VOCAB, edit_checkpoint, save_tiny_model

DFLASH = {"algorithm": "dflash", "num_layers": 1, "block_size": 4}
DFLASH2 = DFLASH | {"algorithm": "dflash2", "selector_rank": 32}


def saved(out, name):
    return torch.load(out / "training" / f"{name}.pt")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prompts_in(out, model):
    content = saved(out, "conversations")
    tokenizer = Tokenizer(model)
    texts = zip(content["tokens"].split(content["lengths"]), content["prompt_lengths"], strict=True)
    return [tokenizer.hf.decode(text[:length]) for text, length in texts]


def send(number):
    return lambda: signal.raise_signal(number)


def fail_with(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fields", "architecture", "extra"),
    [
        ({"draft_vocab_size": 200}, "LlamaForCausalLMEagle3", []),
        pytest.param({"borrow_head": True}, "LlamaForCausalLMEagle3", ["shortlist.json"], marks=pytest.mark.slow),
        pytest.param(DFLASH, "DFlashDraftModel", [], marks=pytest.mark.slow),
        pytest.param(DFLASH2, "DFlash2DraftModel", [], marks=pytest.mark.slow),
    ],
    ids=["eagle3", "eagle3, borrowed head", "dflash", "dflash2"],
)
def test_a_trained_draft_loads_and_is_accepted(train, out, tiny_model, plain, capsys, fields, architecture, extra):
    gain = train(120 if "block_size" in fields else 80, **fields)
    assert gain > 1.1  # An untrained draft is right once in the vocabulary's 259 times.
    assert {each.name for each in out.iterdir()} == {
        "config.json",
        "model.safetensors",
        "README.md",
        "training",
        *extra,
    }
    assert len({each.stat().st_mode for each in files_in(out)}) == 1
    assert json.loads((out / "config.json").read_text())["architectures"] == [architecture]
    if "draft_vocab_size" in fields:
        tensors = load_file(out / "model.safetensors")
        assert [len(tensors[name]) for name in ("lm_head.weight", "d2t", "t2d")] == [200, 200, VOCAB]

    prompts = random_prompts(5, 9, 14, 30)
    completions = make_llm(tiny_model, out).generate(prompts, greedy(40))
    assert tokens_of(completions) == tokens_of(plain.generate(prompts, greedy(40)))
    assert accepted(completions) > 10
    printed = capsys.readouterr()
    assert f"{gain:.2f} tokens a round" in printed.out
    assert f"--speculative-draft-model-path '{out}'" in printed.out
    assert "Writing conversations: 100%" in printed.err
    assert "Training: 100%" in printed.err


@pytest.fixture
def few_conversations(monkeypatch):
    monkeypatch.setattr(trainer, "_WRITING_SHARE", 0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("few_conversations")
def test_dflash2_learns_more_than_dflash_in_as_many_steps_and_its_selector_helps(train, out, tiny_model):
    other = out.with_name("dflash")
    train(70, **DFLASH2)
    train(70, out=str(other), **DFLASH)
    unselected = shutil.copytree(out, out.with_name("unselected"))
    edit_checkpoint(unselected, tensors={"candidate_selector.successor_codebook": torch.zeros(VOCAB, 32)})
    prompts = random_prompts(*range(5, 21))
    whole, *lesser = (
        accepted(make_llm(tiny_model, draft).generate(prompts, greedy(40))) for draft in (out, other, unselected)
    )
    assert whole > max(lesser)


@pytest.mark.slow
@pytest.mark.usefixtures("few_conversations")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "fields"), [("hybrid", DFLASH2), ("awq", {})], ids=["hybrid", "awq"])
def test_a_draft_is_trained_for_a_hybrid_and_for_a_quantised_model(train, out, tmp_path, kind, fields, device):
    if kind == "hybrid":
        model = save_tiny_model(tmp_path / "model", **QWEN3_5_MOE)
        config = json.loads((model / "config.json").read_text())
        del config["intermediate_size"]  # every layer has experts, so the family's configs lack it
        (model / "config.json").write_text(json.dumps(config))
    else:
        model, _ = write_format(save_tiny_model(tmp_path / "model"), tmp_path, kind)
    train(45, model=str(model), device=device, **fields)
    prompts = random_prompts(5, 9, 14, 30)
    completions = make_llm(model, out).generate(prompts, greedy(40))
    assert tokens_of(completions) == tokens_of(make_llm(model).generate(prompts, greedy(40)))
    assert accepted(completions) > 10


@pytest.mark.parametrize("first", [DFLASH2, pytest.param(DFLASH, marks=pytest.mark.slow)], ids=["dflash2", "dflash"])
def test_a_run_starts_from_the_weights_of_an_earlier_draft(train, out, monkeypatch, first):
    earlier = out.with_name("earlier")
    train(4, out=str(earlier), **first)
    before = load_file(earlier / "model.safetensors")
    # The narrower MLP must drop these neurons.
    before["layers.0.mlp.up_proj.weight"][80:] = 0
    edit_checkpoint(earlier, tensors=before)
    monkeypatch.setattr(fit, "LEARNING_RATE", 0)
    settings = DFLASH2 | {"init_draft": str(earlier), "intermediate_size": 80, "block_size": 6, "seed": 1}
    train(2, **settings)
    shutil.rmtree(earlier)  # a run that has begun no longer needs it
    train(3, **settings)

    def comparable(tensors):
        gate, up, down = (tensors[f"layers.0.mlp.{name}_proj.weight"].float() for name in ("gate", "up", "down"))
        return {name: tensors[name] for name in before if ".mlp." not in name} | {"mlp": down @ (gate * up)}

    torch.testing.assert_close(comparable(load_file(out / "model.safetensors")), comparable(before))


@pytest.mark.slow
def test_an_earlier_draft_that_does_not_fit_is_refused_before_any_work(train, out, clock):
    earlier = out.with_name("earlier")
    train(2, out=str(earlier), **DFLASH2)
    began = clock.now
    for change, message in [
        ({"num_layers": 2}, "has a target_layer_ids of [2]"),
        ({"selector_rank": 8}, "is [32, 64] in --init-draft"),
        ({"intermediate_size": 200}, "and [64, 200] in this run"),
        ({"algorithm": "dflash", "selector_rank": None}, "and absent in this run"),
        ({"init_draft": str(out.parent)}, "has no config.json"),
        ({"init_draft": ""}, "--init-draft is empty"),
    ]:
        with refusal(message):
            train(**DFLASH2 | {"init_draft": str(earlier)} | change)
    assert clock.now == began


def test_a_draft_is_saved_only_by_a_run_that_reaches_its_end(train, out, clock):
    clock.at(4.5, fail_with(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        train(8, **DFLASH2)
    assert [path.name for path in out.iterdir()] == ["training"]

    train(8, **DFLASH2)
    draft = {path: content for path, content in files_in(out).items() if path.parent == out}
    steps = saved(out, "state")["steps"]
    clock.at(2.5, fail_with(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        train(16, **DFLASH2)
    assert saved(out, "state")["steps"] > steps
    assert {path: path.read_bytes() for path in draft} == draft


@pytest.mark.slow
def test_the_command_on_the_card_makes_the_same_draft_again(train, out, capsys):
    train(seed=3, **DFLASH)
    assert "too weak to save time" in capsys.readouterr().out
    first = files_in(out)
    (command,) = [line for line in (out / "README.md").read_text().splitlines() if line.startswith("outrider")]
    shutil.rmtree(out)
    assert cli.main(shlex.split(command)[1:]) == 0
    for name in ("model.safetensors", "config.json", "README.md"):
        assert (out / name).read_bytes() == first[out / name]


@pytest.mark.slow
def test_the_budget_holds_over_all_runs(train, out, clock):
    train(16)
    assert saved(out, "conversations")["seconds"] == pytest.approx(4, abs=0.1)
    assert clock.updates == 12
    written = saved(out, "conversations")["lengths"]
    draft = (out / "model.safetensors").read_bytes()

    train(16)
    assert clock.updates == 12
    assert (out / "model.safetensors").read_bytes() == draft
    train(20)
    assert clock.updates == saved(out, "state")["steps"] == 16
    assert (out / "model.safetensors").read_bytes() != draft
    assert saved(out, "conversations")["lengths"] == written


def test_writing_ends_on_time_in_the_middle_of_long_replies_and_keeps_them(train, out, tiny_model, monkeypatch):
    monkeypatch.setattr(conversations, "REPLY_TOKENS", 2000)
    model = shutil.copytree(tiny_model, out.with_name("endless"))
    (edit_checkpoint(model, {"eos_token_id": None}) / "generation_config.json").unlink()
    train(4, model=str(model))
    assert saved(out, "conversations")["seconds"] == pytest.approx(1, abs=0.1)
    assert len(saved(out, "conversations")["lengths"]) == 8


def test_too_small_a_budget_still_gives_a_draft(train, tiny_model, out, clock):
    train(0.001)
    assert clock.updates == 1
    assert make_llm(tiny_model, out).shard.report.algorithm == "eagle3"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_stopped_in_each_phase_loses_nothing(train, out, clock, capsys, number, request):
    # A shell starts background jobs with SIGINT ignored, which the trainer would respect.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    handler = signal.getsignal(signal.SIGTERM)
    clock.at(2, send(number))
    with pytest.raises(KeyboardInterrupt):
        train(16)
    assert f"The same command resumes from {out}" in capsys.readouterr().err
    first = saved(out, "conversations")
    assert first["seconds"] == pytest.approx(2, abs=0.1)

    clock.at(7.5, send(number))
    with pytest.raises(KeyboardInterrupt):
        train(16)
    both = saved(out, "conversations")
    assert torch.equal(both["tokens"][: len(first["tokens"])], first["tokens"])
    assert len({tuple(each.tolist()) for each in both["tokens"].split(both["lengths"])}) == len(both["lengths"])
    assert len(both["lengths"]) > len(first["lengths"])
    assert saved(out, "state")["steps"] == 5

    train(16)
    assert clock.updates == saved(out, "state")["steps"] == 12
    adam = saved(out, "state")["optimizers"][1]["state"]
    assert {int(each["step"]) for each in adam.values()} == {12}
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.slow
def test_a_run_that_is_killed_outright_resumes_from_its_last_save(train, out, clock, monkeypatch):
    monkeypatch.setattr(fit, "SAVE_EVERY", 2.5)
    killed = out.with_name("killed")
    clock.at(11.5, lambda: shutil.copytree(out, killed))
    train(16)
    assert saved(killed, "state")["steps"] == 6
    (killed / "training" / "state.pt.partial").write_bytes(b"half a save")
    train(16, out=str(killed))
    assert clock.updates == 12 + 6
    assert {path.name for path in files_in(killed)} == {path.name for path in files_in(out)}


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_last_save(train, out):
    train(8)
    before = files_in(out)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[out / "training" / "state.pt"]) // 2, limits[1]))
    try:
        with refusal("cannot write", "state.pt", "File too large"):
            train(9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(out) == before


@pytest.mark.slow
def test_a_run_that_diverges_does_not_save_over_its_last_good_state(train, out, monkeypatch):
    train(8)
    before = files_in(out)
    teach = Teacher.teach

    def spoil(*args):
        batch = teach(*args)
        return batch._replace(aux_hidden=batch.aux_hidden * torch.inf)

    monkeypatch.setattr(Teacher, "teach", spoil)
    with refusal("training diverged"):
        train(9)
    assert files_in(out) == before


def test_running_out_of_memory_says_what_to_lower(train, out, clock):
    clock.at(4.5, fail_with(torch.OutOfMemoryError()))
    with refusal("too little GPU memory", "--draft-vocab-size"):
        train(8)
    assert saved(out, "state")["steps"] == 2


@pytest.mark.slow
def test_a_second_run_in_the_same_folder_is_refused(train, clock):
    refused = []

    def intrude():
        with refusal("another run is training in"):
            train()
        refused.append(True)

    clock.at(3, intrude)
    train()
    assert refused


@pytest.mark.slow
def test_own_prompts_are_answered_and_may_be_saved_another_way_before_resuming(train, out, tiny_model, tmp_path):
    own = ["Où est la gare ?", "Sum 2 and 3."]
    windows = tmp_path / "mine.txt"
    jsonl = tmp_path / "mine.jsonl"
    windows.write_text(f"\n{own[0]}\n\n \t\n{own[1]}", encoding="utf-8-sig", newline="\r\n")
    train(16, prompts=str(windows))
    asked = prompts_in(out, tiny_model)
    counts = [asked.count(f"<|im_start|>user\n{each}<|im_end|>\n<|im_start|>assistant\n") for each in own]
    assert all(len(asked) / 6 < count < len(asked) / 3 for count in counts)

    jsonl.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in own))
    train(17, prompts=str(jsonl))
    assert saved(out, "state")["steps"] == 13
    windows.write_text("Something else")
    for prompts in (str(windows), None):
        with refusal("began with other --prompts"):
            train(18, prompts=prompts)


def test_every_answer_to_a_few_own_prompts_is_trained_on():
    written = [Conversation([1000 + n if n % 2 else n % 10, n], 1) for n in range(6001)]
    training, held_out = Corpus(written).split()
    assert len(held_out) == 128
    assert sorted(training + held_out) == sorted(written)
    assert not {each.prompt[0] for each in held_out} & {each.prompt[0] for each in training}
    assert sum(each.prompt[0] < 10 for each in training) == 3001


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, ["cannot read the prompt file"]),
        (b"\r\n \r\n", ["holds no prompts"]),
        (b'{"prompt": "a"}\n{"text": "b"}', ["line 2", 'no "prompt" key']),
        (b"short\n" + b"x" * 3000, ["prompt 2 has 3019 tokens", "at most 2044"]),
    ],
    ids=["missing", "blank", "no key", "too long"],
)
def test_a_bad_prompt_file_is_refused_and_the_folder_stays_usable(train, tmp_path, content, words):
    path = tmp_path / "prompts"
    if content:
        path.write_bytes(content)
    with refusal(*words):
        train(prompts=str(path))
    assert train(1) >= 1


@pytest.mark.parametrize("name", ["config.json", "training", "training/state.pt"])
def test_a_folder_that_holds_other_files_is_left_alone(train, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("someone's work")
    with refusal("already holds files that are not a training run"):
        train()
    with refusal("already holds files"):
        train(out=str(out / name))
    with refusal("cannot write in --out", "Not a directory"):
        train(out=str(out / name / "below"))
    assert files_in(out) == {out / name: b"someone's work"}


def test_a_run_is_not_resumed_with_other_settings_or_another_model(train, out, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    began = {"model": str(model), "intermediate_size": 80}
    train(1, **began)
    before = files_in(out)
    for change, message in [
        ({"algorithm": "dflash"}, "began with --algorithm eagle3"),
        ({"intermediate_size": None}, "began with --intermediate-size 80"),
        ({"seed": 1}, "began with --seed 0"),
        ({"borrow_head": True}, "began without --borrow-head"),
        ({"num_kv_heads": 1}, "began without --num-kv-heads"),
        ({"num_kv_heads": 3}, "--num-kv-heads 3 does not divide the model's 4 attention heads"),
    ]:
        with refusal(message):
            train(**began | change)
    save_tiny_model(model, hidden_size=32)
    with refusal("has changed shape"):
        train(**began)
    assert files_in(out) == before


@pytest.mark.slow
def test_a_damaged_file_of_the_run_is_named_and_deleting_it_redoes_that_part(train, out, clock):
    train(1)
    for name in ("conversations.pt", "state.pt"):
        path = out / "training" / name
        whole = path.read_bytes()
        for content in (b"", b"hello", b"j", whole[:200], whole[:-30]):
            path.write_bytes(content)
            with refusal(f"{name} is damaged; delete it"):
                train(1)
        path.unlink()
        train(1)
    assert clock.updates == 2
    for content, message in [("{", "cannot read"), ('{"format_version": 1}', "damaged"), ("{}", "format version")]:
        (out / "training" / "run.json").write_text(content)
        with refusal(message):
            train(1)


def test_a_model_without_a_chat_template_continues_plain_text(train, out, tiny_model):
    model = shutil.copytree(tiny_model, out.with_name("base"))
    (model / "chat_template.jinja").unlink()
    train(model=str(model))
    asked = prompts_in(out, model)
    assert len(asked) >= 8
    assert not any("assistant" in each for each in asked)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("generation_config.json", json.dumps({"eos_token_id": [*range(VOCAB)]}), ["writes no replies to train on"]),
        ("chat_template.jinja", "{{ raise_exception('a system turn comes first') }}", ["a system turn comes first"]),
        ("chat_template.jinja", "x" * 2020 + "{{ messages[0].content }}", ["too short to write conversations in"]),
    ],
    ids=["only end tokens", "failing template", "no room"],
)
def test_a_model_that_cannot_write_conversations_is_refused(train, out, tiny_model, name, content, words):
    model = shutil.copytree(tiny_model, out.with_name("mute"))
    (model / name).write_text(content)
    with refusal(*words):
        train(model=str(model))
