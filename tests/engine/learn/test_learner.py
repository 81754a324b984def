import gc
import itertools
import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineConfig, SamplingParams
from engine.budget import describe_setup, plan_budget
from engine.drafts.replacement import Replacement
from engine.learn import learner, recorder
from engine.learn.students import store_weights
from engine.protocol import Request
from engine.shard.learning import learning_bytes
from engine.train.dflash2 import SHARPENING
from tests.engine.conftest import TREE
from tests.engine.drafts.variants import save_draft
from tests.engine.learn.learning import hurry, make_learner, run_trials, serve, swap_often, unseen
from tests.engine.parallel.split import SplitLLM
from tests.engine.support import aux_hidden_in, greedy, load_oracle, make_llm, random_prompts, refusal, tokens_of
from tests.tiny import DEEPSEEK_V3, QWEN3_NEXT, VOCAB, edit_checkpoint, fine_tune, save_tiny_model

slow = pytest.mark.slow
LONG_PROMPTS = random_prompts(*[5] * 11, 300)
LONG_PARAMS = [greedy(160)] * 6 + [SamplingParams(max_tokens=160, seed=seed, ignore_eos=True) for seed in range(6)]


@pytest.fixture(scope="module")
def taught(tiny_model, tmp_path_factory):
    """An engine that has learned from nothing, and the drafts that it accepted at first."""
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch.setattr)
        llm = make_learner(tiny_model, speculative_learn_dir=str(tmp_path_factory.mktemp("learned") / "drafts"))
        _, at_first = unseen(llm)
        run_trials(llm, 10)
    llm.shard.learner.directory.flush()
    return llm, at_first


def test_acceptance_on_unseen_prompts_rises_from_nothing_and_the_text_stays(taught, plain):
    llm, at_first = taught
    tokens, accepted = unseen(llm)
    assert tokens == tokens_of(plain.generate(random_prompts(*[9] * 8, seed=99), greedy(24)))
    assert accepted > at_first + 10
    status = llm.scheduler.stats().draft
    assert status.version == llm.shard.learner.stats().accepted > 3
    assert status.learning.held_out_acceptance > 0


def test_the_saved_draft_is_an_ordinary_one_and_a_new_engine_begins_from_it(taught, tiny_model):
    llm, _ = taught
    directory = llm.config.speculative_learn_dir
    assert unseen(make_llm(tiny_model, f"{directory}/latest")) == unseen(llm)
    restarted = make_learner(tiny_model, speculative_learn_dir=directory)
    assert unseen(restarted) == unseen(llm)
    assert restarted.scheduler.stats().draft.version == llm.shard.learner.version


def test_only_the_last_few_drafts_are_on_disk_and_nothing_else(taught):
    directory = taught[0].shard.learner.directory._path
    assert len(list(directory.iterdir())) <= 4
    files = {path.name for path in directory.rglob("*") if path.is_file()}
    assert files == {"config.json", "model.safetensors", "shortlist.json"}


def test_a_draft_that_was_learned_from_other_weights_is_refused(taught, tiny_model, tmp_path):
    with refusal("learned from another model", "--speculative-learn-dir"):
        make_learner(fine_tune(tiny_model, tmp_path), speculative_learn_dir=taught[0].config.speculative_learn_dir)


def test_a_saved_draft_follows_its_model_through_weight_updates(taught, tiny_model, tmp_path, monkeypatch):
    swap_often(monkeypatch.setattr)
    directory = str(shutil.copytree(taught[0].config.speculative_learn_dir, tmp_path / "drafts", symlinks=True))
    tuned = fine_tune(tiny_model, tmp_path / "tuned")
    updated = make_learner(tuned, speculative_learn_dir=directory, speculative_learn_inherit=True)
    run_trials(updated, 1)
    updated.shard.learner.directory.flush()
    version = updated.shard.learner.version
    assert version > taught[0].shard.learner.version
    written_over = fine_tune(tiny_model, tuned, seed=1)
    for model in (tiny_model, written_over):
        assert make_learner(model, speculative_learn_dir=directory).shard.learner.version == version


@pytest.mark.parametrize("stage", ["__init__", "prepare"])
def test_a_swap_that_runs_out_of_memory_leaves_the_last_draft(tiny_model, tiny_draft, stage, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("can't allocate memory")

    swap_often(monkeypatch.setattr)
    llm = make_learner(tiny_model, tiny_draft)
    before = unseen(llm)
    monkeypatch.setattr(Replacement, stage, fail)
    assert run_trials(llm, 1).accepted
    assert (unseen(llm), llm.scheduler.stats().draft.version) == (before, 0)
    assert "can't allocate memory" in caplog.text


def test_long_prompts_with_short_replies_are_learned_from_once_they_fill_the_sample(tiny_model):
    llm = make_learner(tiny_model, speculative_learn_tokens=8192)
    length = llm.shard.learner.tapes.tokens.shape[1] // 2
    for seed in range(16):
        llm.generate(random_prompts(*[length] * 4, seed=seed), greedy(6))
        llm.learn(0.01)
    assert llm.learn(60).trained_tokens


@pytest.mark.parametrize("fault", ["worse", "diverges", "out of memory"])
def test_a_bad_update_is_turned_down_and_the_log_says_why(taught, tiny_model, fault, monkeypatch, caplog):
    llm = make_learner(tiny_model, f"{taught[0].config.speculative_learn_dir}/latest")
    before = unseen(llm)
    version = llm.shard.learner.version

    def out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        if fault == "out of memory":
            patch.setattr(llm.shard.learner.training, "accumulate", out_of_memory)
        else:
            patch.setattr(llm.shard.learner, "_next_rate", lambda: 5.0 if fault == "worse" else float("nan"))
        stats = run_trials(llm, 1)
    assert (stats.accepted, stats.rejected, stats.failed) == ((0, 1, 0) if fault == "worse" else (0, 0, 1))
    assert {"worse": "made the draft worse", "diverges": "no longer finite"}.get(fault, fault) in caplog.text
    assert (unseen(llm), llm.shard.learner.version) == (before, version)
    assert run_trials(llm, 1).failed == stats.failed


def test_learning_stops_after_repeated_failures_and_serving_goes_on(tiny_model, monkeypatch, caplog):
    llm = make_learner(tiny_model)
    monkeypatch.setattr(llm.shard.learner.training, "accumulate", lambda: 1 / 0)
    first = tokens_of(serve(llm))
    serve(llm, seed=1)
    assert llm.learn(60).failed == learner._MAX_FAILURES
    assert "has stopped" in caplog.text
    assert tokens_of(serve(llm)) == first


@pytest.mark.parametrize("options", [{"speculative_adaptive": True}, pytest.param(TREE, marks=slow)])
def test_streams_across_many_swaps_have_the_text_of_plain_decoding(
    tiny_model, tiny_draft, plain_tokens, options, monkeypatch
):
    swap_often(monkeypatch.setattr)
    monkeypatch.setattr(learner, "_MAX_EPOCHS", 1000)  # a GPU's larger updates would wear out the sample
    llm = make_learner(tiny_model, tiny_draft, speculative_learn_share=1, **options)
    serve(llm)
    before = llm.shard.learner.version
    assert tokens_of(llm.generate(LONG_PROMPTS, LONG_PARAMS)) == plain_tokens(LONG_PROMPTS, LONG_PARAMS)
    assert llm.scheduler.stats().draft.version >= before + 4


@slow
def test_memory_stays_flat_over_hundreds_of_swaps(tiny_model, tiny_draft, tmp_path, monkeypatch):
    swap_often(monkeypatch.setattr)
    fields = {"speculative_learn_share": 1, "speculative_learn_tokens": 8192, "speculative_learn_dir": str(tmp_path)}
    llm = make_learner(tiny_model, tiny_draft, **fields)
    seeds = itertools.count()

    def soak(num_swaps):
        """Afterwards: the bytes of all tensors, and the number of other objects."""
        goal = llm.shard.learner.version + num_swaps
        while llm.shard.learner.version < goal:
            serve(llm, seed=next(seeds))
        llm.learn(60)
        llm.step()
        llm.shard.learner.directory.flush()
        llm.scheduler.flush_cache()
        gc.collect()
        objects = gc.get_objects()
        return sum(each.nbytes for each in objects if type(each) is torch.Tensor), len(objects)

    tensor_bytes, num_objects = soak(150)
    later_bytes, later_objects = soak(300)
    assert later_bytes - tensor_bytes < 4096
    assert later_objects - num_objects < 300


class _Telling:
    """A shard's result, with its news and a checksum of the draft that it ran."""

    def __init__(self, pending, shard):
        self.ready = pending.ready
        probe = torch.ones(1, 192, device=shard.device)
        extras = (shard.swapper.take_news(), shard.step.drafter.fc(probe).cpu().tolist())
        self.result = lambda: (pending.result(), *extras)


def _tell_news(shard):
    swap_often()
    launch = shard.launch
    shard.launch = lambda plan: _Telling(launch(plan), shard)


class LearningRanks(SplitLLM):
    def receive(self):
        answers = super().receive()
        if not isinstance(answers[0], tuple):
            return answers
        results, news, checksums = zip(*answers, strict=True)
        assert all(each == checksums[0] for each in checksums), "the ranks run different drafts"
        self.checksums.append(checksums[0][0][0])
        if news[0] is not None:
            self.scheduler.swaps.hear(news[0])
        return list(results)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks may not wait for the GPU, and the checksum does")
@pytest.mark.parametrize("layout", [{}, pytest.param({"attn_dp_size": 2}, marks=slow)])
def test_two_ranks_swap_at_the_same_step_and_keep_the_text(tiny_model, tiny_draft, plain_tokens, layout):
    fields = {"speculative_learn": True, "speculative_learn_share": 1, "tp_size": 2} | layout
    with LearningRanks(tiny_model, tiny_draft, prepare=[_tell_news], **fields) as llm:
        llm.checksums = []
        llm.generate(random_prompts(*[6] * 24), greedy(72))
        llm.checksums.clear()
        params = [greedy(100), SamplingParams(max_tokens=100, seed=1, ignore_eos=True)]
        assert tokens_of(llm.generate(LONG_PROMPTS[:2], params)) == plain_tokens(LONG_PROMPTS[:2], params)
    assert len(set(llm.checksums)) >= 4


@pytest.mark.parametrize("options", [{}, TREE])
def test_the_sample_holds_the_targets_states_along_the_served_text(tiny_model, tiny_draft, options):
    llm = make_learner(tiny_model, tiny_draft, **options)
    (prompt,) = random_prompts(20)
    (completion,) = llm.generate([prompt], greedy(40))
    assert completion.accepted_drafts
    llm.learn(1)
    samples = llm.shard.learner.samples
    samples.choose_batch(samples.training)
    batch = samples.batch()
    text = (prompt + completion.token_ids)[:-1]
    assert batch.tokens[0, : len(text)].tolist() == text
    assert batch.in_reply[0, :50].tolist() == [0] * 19 + [1] * 31
    oracle = load_oracle(tiny_model)
    expected = aux_hidden_in(oracle, text, llm.shard.report.aux_layers)[0]
    torch.testing.assert_close(batch.aux_hidden[0, : len(text)].float().cpu(), expected, rtol=0.01, atol=1e-3)
    features = oracle.model(torch.tensor([text])).last_hidden_state[0]
    torch.testing.assert_close(batch.target_features[0, : len(text)].float().cpu(), features, rtol=0.02, atol=1e-3)


def test_a_long_request_is_sampled_from_near_its_prompts_end_and_then_again_and_again(tiny_model):
    llm = make_learner(tiny_model, speculative_learn_share=0, speculative_num_steps=1)
    samples = llm.shard.learner.samples
    length = llm.shard.learner.tapes.tokens.shape[1]
    (prompt,) = random_prompts(length)
    text = prompt + llm.generate([prompt], greedy(length))[0].token_ids
    llm.learn(1)
    first, second = (samples._tokens[span.first_row :][: span.length].tolist() for span in samples.training.spans)
    assert first == text[length // 2 :][:length]
    starts = [
        start for start in range(3 * length // 2, 2 * length) if text[start:-1] == second[: len(text) - 1 - start]
    ]
    assert starts[0] < 3 * length // 2 + 40


def test_a_flood_of_requests_is_only_sampled(tiny_model, monkeypatch):
    monkeypatch.setattr(recorder, "_MIN_RECORDINGS_PER_SECOND", 1e-2)
    monkeypatch.setattr(recorder, "time", SimpleNamespace(monotonic=lambda: 1e6))
    llm = make_learner(tiny_model, speculative_learn_share=0, max_running_requests=4)
    llm.generate(random_prompts(*[6] * 24), greedy(8))
    llm.learn(1)
    samples = llm.shard.learner.samples
    assert len(samples.training.spans) + len(samples.held_out.spans) == 4


def test_salted_and_opted_out_requests_leave_no_trace_even_in_a_sampled_requests_slot(tiny_model):
    llm = make_learner(tiny_model, max_running_requests=1)
    secret = VOCAB - 1
    keeps_out = {"logit_bias": {secret: -100}}
    requests = [
        Request("sampled", [7] * 8, greedy(20, **keeps_out)),
        Request("salted", [secret] * 40, greedy(20), cache_salt="tenant"),
        Request("sampled again", [8] * 8, greedy(20, **keeps_out)),
        Request("opted out", [secret] * 40, greedy(20, learn=False)),
        Request("empty salt", [secret] * 40, greedy(20), cache_salt=""),
    ]
    list(llm.run(iter(requests)))
    assert llm.learn(1).sample_tokens == 2 * 19
    assert secret not in llm.shard.learner.samples._tokens
    assert secret not in llm.shard.learner.tapes.tokens


PUBLISHED = {
    "eagle3": ("eagle3", {}, {}),
    "eagle3 variant": ("eagle3", {"norm_before_residual": True, "norm_output": True}, {}),
    "eagle3 with d2t": ("eagle3", {"draft_vocab_size": 200}, {}),
    "dflash": ("dflash", {}, {}),
    "dflash2 with suffix": ("dflash2", {}, {"speculative_suffix_min_match": 8}),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * ("eagle3 " in name)) for name in PUBLISHED])
def test_a_given_draft_improves_and_its_folder_is_left_alone(tiny_model, tmp_path, name):
    algorithm, config, options = PUBLISHED[name]
    draft = save_draft(tmp_path / "given", tiny_model, algorithm, **config)
    if "d2t" in name:
        head = load_oracle(tiny_model).lm_head.weight.data[50:250]
        edit_checkpoint(draft, tensors={"lm_head.weight": head.clone(), "d2t": torch.full((200,), 50)})
    files = {path: path.read_bytes() for path in draft.iterdir()}
    llm = make_learner(tiny_model, draft, speculative_learn_dir=str(tmp_path / "learned"), **options)
    before = unseen(llm)

    # The student is the draft itself, so swapping it in untrained changes nothing.
    llm.scheduler.swaps.due.append("learned")
    assert unseen(llm) == before
    for _ in range(30):
        if run_trials(llm, 1).accepted:
            break
    llm.shard.learner.directory.flush()
    assert llm.shard.learner.version == 1
    assert unseen(llm)[0] == before[0]
    assert unseen(make_llm(tiny_model, tmp_path / "learned" / "latest", **options)) == unseen(llm)
    assert {path: path.read_bytes() for path in draft.iterdir()} == files


def test_a_dflash2_draft_learns_at_the_scale_of_train_draft_and_is_served_at_its_own(tiny_model, tmp_path):
    draft = save_draft(tmp_path / "given", tiny_model, "dflash2")
    served = load_file(draft / "model.safetensors")["norm.weight"]
    student = make_learner(tiny_model, draft).shard.learner.training.best.student
    torch.testing.assert_close(student.norm.weight.cpu(), served / SHARPENING)
    stored = {"norm.weight": torch.zeros_like(served)}
    store_weights(student, stored)
    torch.testing.assert_close(stored["norm.weight"], served)


@slow
@pytest.mark.parametrize("family", [QWEN3_NEXT, DEEPSEEK_V3], ids=["hybrid", "latent"])
def test_any_kind_of_model_learns_from_nothing(tmp_path, family):
    llm = make_learner(save_tiny_model(tmp_path, **family), speculative_algorithm="eagle3")
    tokens, at_first = unseen(llm)
    run_trials(llm, 12)
    assert unseen(llm)[0] == tokens
    assert unseen(llm)[1] > at_first


def test_self_tuning_uses_a_blank_draft_only_once_it_has_learned_and_does_not_blame_it(tiny_model, caplog):
    llm = make_learner(tiny_model, speculative_adaptive=True)
    llm.generate(random_prompts(*[5] * 8), greedy(150, learn=False))
    rounds = llm.scheduler.meter.rounds
    assert rounds[0] == sum(rounds.values()) > 0
    for _ in range(30):
        if run_trials(llm, 1).accepted:
            break
    unseen(llm)
    assert rounds[0] < sum(rounds.values())
    assert "almost never" not in caplog.text


def test_suffix_matches_are_drafted_even_while_the_draft_is_blank(tiny_model):
    llm = make_learner(tiny_model, speculative_adaptive=True, speculative_suffix_min_match=2)
    (completion,) = llm.generate([[7] * 40], greedy(100, learn=False, logit_bias={7: 100}))
    assert completion.accepted_drafts


def test_what_cannot_be_learned_is_refused_with_the_way_out(tiny_model, tiny_draft, tmp_path):
    with refusal("not ngram", "--speculative-algorithm eagle3"):
        make_learner(tiny_model, speculative_algorithm="ngram")
    with refusal("no dflash draft to improve"):
        make_learner(tiny_model, speculative_algorithm="dflash")
    with refusal("which has sample_from_anchor"):
        make_learner(tiny_model, save_draft(tmp_path / "anchor", tiny_model, "dflash", sample_from_anchor=True))
    for directory in (tiny_draft, tiny_draft / "inside", tiny_draft.parent):
        with refusal("overlaps the draft"):
            make_learner(tiny_model, tiny_draft, speculative_learn_dir=str(directory))
    with refusal("cannot write in --speculative-learn-dir"):
        make_learner(tiny_model, speculative_learn_dir=str(tiny_model / "config.json" / "drafts"))
    with refusal("--speculative-learn-dir needs --speculative-learn"):
        EngineConfig(speculative_learn_dir="drafts")
    with refusal("--speculative-learn-share must be from 0 to 1"):
        EngineConfig(speculative_learn=True, speculative_learn_share=float("nan"))
    with refusal("--speculative-algorithm none"):
        EngineConfig(speculative_learn=True, speculative_algorithm="none")


def test_writing_over_the_given_draft_does_not_reach_a_saved_one(tiny_model, tiny_draft, tmp_path, monkeypatch):
    swap_often(monkeypatch.setattr)
    draft = shutil.copytree(tiny_draft, tmp_path / "given")
    llm = make_learner(tiny_model, draft, speculative_learn_dir=str(tmp_path / "learned"))
    file = draft / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    run_trials(llm, 1)
    llm.shard.learner.directory.flush()
    saved, given = (load_file(each / file.name) for each in (tmp_path / "learned" / "latest", tiny_draft))
    assert torch.equal(saved["lm_head.weight"], given["lm_head.weight"])


def test_a_failed_save_is_logged_and_learning_goes_on(tiny_model, tmp_path, caplog):
    llm = make_learner(tiny_model, speculative_learn_dir=str(tmp_path / "drafts"))
    (tmp_path / "drafts").touch()
    assert run_trials(llm, 7).accepted > 1
    llm.shard.learner.directory.flush()
    assert "could not be saved" in caplog.text


def test_the_plan_takes_learnings_memory_from_the_kv_pool(tmp_path):
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "intermediate_size": 12288}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 8}))

    def plan(**fields):
        setup = describe_setup(EngineConfig(model=str(tmp_path), speculative_learn=True, **fields))
        budget = plan_budget(setup, 80 << 30)
        return learning_bytes(setup), budget.pool_tokens * budget.plan.bytes_per_token

    learning, pool = plan()
    more_learning, less_pool = plan(speculative_learn_tokens=1 << 18)
    assert 8 << 30 < learning < 14 << 30
    assert pool - less_pool == pytest.approx(more_learning - learning, rel=0.01)
