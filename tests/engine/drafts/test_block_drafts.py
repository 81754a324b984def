"""DFlash 2 and DSpark. `test_makers.py` checks their arithmetic, and `make test-full` gives them every option."""

import json

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import load_file

from engine import EngineConfig, SamplingParams
from engine.drafts import dspark, find_draft
from engine.drafts.checkpoint import SHORTLIST_FILE
from engine.models import find_target
from engine.parallel import ONE_RANK
from tests.engine.drafts.variants import save_draft
from tests.engine.support import accepted, greedy, make_llm, random_prompts, rounds_of, tokens_of
from tests.tiny import VOCAB, WIDTH, edit_checkpoint

PROMPTS = random_prompts(5, 9, 14, 30, 41)
TREE = {"speculative_eagle_topk": 4, "speculative_num_draft_tokens": 16}
each_method = pytest.mark.parametrize("algorithm", ["dflash2", "dspark"])


@each_method
@pytest.mark.parametrize("size", [{}, pytest.param(TREE, marks=pytest.mark.slow)], ids=["chain", "tree"])
def test_text_and_logprobs_equal_plain_decoding(plain, tiny_model, tmp_path, algorithm, size):
    options = [
        {"temperature": 0},
        {"top_p": 0.8},
        {"temperature": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
        {"temperature": 0, "grammar": LLMatcher.grammar_from_regex("[a-z ]{99}"), "ignore_eos": False},
        {"stop": ["a", "b"], "stop_token_ids": [*range(0, VOCAB, 31)]},
    ]
    common = {"max_tokens": 40, "ignore_eos": True, "logprobs": 2}
    params = [SamplingParams(seed=seed, **common | each) for seed, each in enumerate(options)]
    llm = make_llm(tiny_model, save_draft(tmp_path, tiny_model, algorithm), chunked_prefill_size=16, **size)
    actual = llm.generate(PROMPTS, params)
    expected = plain.generate(PROMPTS, params)
    assert [(each.token_ids, each.text) for each in actual] == [(each.token_ids, each.text) for each in expected]
    scores = ([entry.chosen for each in run for entry in each.logprobs] for run in (actual, expected))
    assert next(scores) == pytest.approx(next(scores), abs=1e-3)
    assert accepted(actual[:1]) > 0 < accepted(actual[1:])


@pytest.mark.parametrize(
    ("algorithm", "head"),
    [
        ("dflash2", None),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("dflash", None), ("dspark", None), ("dspark", "gated")]
        ),
    ],
)
def test_a_tree_accepts_more_than_the_chain(tiny_model, tmp_path, algorithm, head, monkeypatch):
    # The tiny DSpark draft knows almost nothing but its Markov head, so its block's best candidates are arbitrary.
    monkeypatch.setattr(dspark, "_MIN_CANDIDATES", VOCAB)
    draft = save_draft(tmp_path, tiny_model, algorithm)
    if head:
        gate = {"weight": torch.zeros(WIDTH, 2 * WIDTH), "bias": torch.full((WIDTH,), 3.0)}
        edit_checkpoint(
            draft, {"markov_head_type": head}, {f"markov_head.gate_proj.{name}": x for name, x in gate.items()}
        )
    chain, tree = (make_llm(tiny_model, draft, **size).generate(PROMPTS, greedy(30)) for size in ({}, TREE))
    assert tokens_of(tree) == tokens_of(chain)
    assert accepted(tree) > 1.1 * accepted(chain)


def test_the_name_dflash_takes_a_dflash2_checkpoint_with_either_name_for_its_codebooks(tiny_model, tmp_path):
    draft = save_draft(tmp_path, tiny_model, "dflash2")
    published = make_llm(tiny_model, draft, speculative_algorithm="DFLASH")
    assert published.shard.report.algorithm == "dflash2"
    codebooks = {name: x.clone() for name, x in load_file(draft / "model.safetensors").items() if "codebook" in name}
    edit_checkpoint(draft, tensors=dict.fromkeys(codebooks) | {f"{name}.weight": x for name, x in codebooks.items()})
    assert make_llm(tiny_model, draft).generate(PROMPTS, greedy(30)) == published.generate(PROMPTS, greedy(30))


@pytest.mark.parametrize(("config", "draft_length"), [({}, 6), ({"sample_from_anchor": False}, 5)])
def test_dspark_can_have_its_whole_block_accepted(tiny_model, tmp_path, config, draft_length):
    """The request is so hot that the noise decides, so this holds only if each draft has its own position's noise."""
    llm = make_llm(tiny_model, save_draft(tmp_path, tiny_model, "dspark", **config))
    params = SamplingParams(max_tokens=40, temperature=1000, seed=0, ignore_eos=True)
    assert max(map(len, rounds_of(llm, PROMPTS[0], params))) == 1 + draft_length


@each_method
@pytest.mark.parametrize("size", [{}, pytest.param(TREE, marks=pytest.mark.slow)], ids=["chain", "tree"])
def test_a_shortlist_limits_the_drafts_and_keeps_their_token_ids(tiny_model, tmp_path, algorithm, size):
    draft = save_draft(tmp_path, tiny_model, algorithm)
    whole = make_llm(tiny_model, draft, **size).generate(PROMPTS, greedy(30))
    (draft / SHORTLIST_FILE).write_text(json.dumps({"token_ids": [*reversed(range(VOCAB))]}))
    assert make_llm(tiny_model, draft, **size).generate(PROMPTS, greedy(30)) == whole
    unused = set(range(VOCAB)).difference(*tokens_of(whole))
    (draft / SHORTLIST_FILE).write_text(json.dumps({"token_ids": sorted(unused)[:4]}))
    assert accepted(make_llm(tiny_model, draft, **size).generate(PROMPTS, greedy(30))) == 0 < accepted(whole)


@each_method
def test_the_memory_plan_counts_the_added_weights(tiny_model, tmp_path, algorithm):
    planned = []
    stored = []
    for name in (algorithm, "dflash"):
        draft = save_draft(tmp_path / name, tiny_model, name)
        config = EngineConfig(model=str(tiny_model), speculative_draft_model_path=str(draft))
        planned.append(find_draft(config, find_target(config)).weight_bytes(ONE_RANK, torch.float32))
        tensors = load_file(draft / "model.safetensors")
        stored.append(sum(x.nbytes for key, x in tensors.items() if not key.startswith("confidence_head")))
    assert planned[0] - planned[1] == stored[0] - stored[1] > 0
