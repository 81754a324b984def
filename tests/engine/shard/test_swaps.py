"""Loading a draft from a folder into a running engine."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from engine.protocol import Request
from tests.engine.drafts.variants import save_draft
from tests.engine.learn.learning import make_learner, unseen
from tests.engine.support import greedy, make_llm, random_prompts, refusal
from tests.tiny import VOCAB, WIDTH, edit_checkpoint


def retrained(draft, folder):
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(draft / "model.safetensors")
    noisy = {
        name: x * (1 + 0.4 * torch.randn(x.shape, generator=generator))
        for name, x in tensors.items()
        if name != "lm_head.weight"
    }
    return edit_checkpoint(shutil.copytree(draft, folder), tensors=noisy)


def load(llm, folder):
    llm.shard.swapper.stage("new", str(folder))
    llm.scheduler.swaps.due.append("new")
    for _ in range(4):
        llm.step()
    return llm.scheduler.stats().draft


@pytest.mark.parametrize("algorithm", ["eagle3", "eagle", "dflash", "dflash2", "dspark"])
def test_a_loaded_draft_proposes_as_it_would_in_a_new_engine(tiny_model, tmp_path, algorithm):
    draft = save_draft(tmp_path / "old", tiny_model, algorithm)
    new = retrained(draft, tmp_path / "new")
    llm = make_llm(tiny_model, draft)
    before = unseen(llm)
    status = load(llm, new)
    assert (status.version, status.load_error) == (1, None)
    assert before != unseen(llm) == unseen(make_llm(tiny_model, new))


def test_the_shortlist_is_replaced_too_and_a_learner_goes_on_from_the_new_draft(tiny_model, tmp_path):
    draft = edit_checkpoint(save_draft(tmp_path / "old", tiny_model, "eagle3"), tensors={"lm_head.weight": None})
    new = retrained(draft, tmp_path / "new")
    (draft / "shortlist.json").write_text(json.dumps({"token_ids": list(range(150))}))
    (new / "shortlist.json").write_text(json.dumps({"token_ids": list(range(100, 250))}))
    llm = make_learner(tiny_model, draft, speculative_learn_dir=str(tmp_path / "learned"))
    assert load(llm, new).version == 1
    expected = unseen(make_llm(tiny_model, new))
    assert unseen(llm) == expected
    llm.scheduler.swaps.due.append("learned")
    assert unseen(llm) == expected
    llm.shard.learner.directory.flush()
    assert unseen(make_llm(tiny_model, tmp_path / "learned" / "latest")) == expected


def test_a_paused_engine_swaps_and_its_request_goes_on_with_its_text(tiny_model, tiny_draft, plain, tmp_path):
    llm = make_llm(tiny_model, tiny_draft)
    (prompt,) = random_prompts(9)
    llm.scheduler.add(Request("open", prompt, greedy(40)))
    outputs = llm.step() + llm.step()
    llm.scheduler.paused = True
    outputs += llm.step() + llm.step()
    assert load(llm, retrained(tiny_draft, tmp_path / "new")).version == 1
    llm.scheduler.paused = False
    while not llm.scheduler.idle:
        outputs += llm.step()
    assert [token for each in outputs for token in each.tokens] == plain.generate([prompt], greedy(40))[0].token_ids


def test_a_draft_that_does_not_fit_changes_nothing(tiny_model, tiny_draft, plain, tmp_path):
    llm = make_llm(tiny_model, tiny_draft)
    before = unseen(llm)

    def edited(name, config=None, tensors=None):
        return edit_checkpoint(retrained(tiny_draft, tmp_path / name), config, tensors)

    with refusal("no draft from a checkpoint"):
        load(plain, tiny_draft)
    with refusal("not a folder with a config.json"):
        load(llm, tmp_path / "nowhere")
    with refusal("rope_theta is 5", "redeploy"):
        load(llm, edited("theta", {"rope_theta": 5}))
    with refusal("fc.bias is [64]", "absent in the running one"):
        load(llm, edited("bias", tensors={"fc.bias": torch.zeros(WIDTH)}))
    assert "NaN" in load(llm, edited("nan", tensors={"norm.weight": torch.full((WIDTH,), torch.nan)})).load_error
    # The running draft's head equals the target's, and so is the target's own tensor.
    status = load(llm, edited("head", tensors={"lm_head.weight": torch.ones(VOCAB, WIDTH)}))
    assert "shares the model's" in status.load_error
    assert (status.version, unseen(llm)) == (0, before)
