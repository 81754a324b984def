"""Our drafts' logits against those of the packages that define the formats, on checkpoints that they saved."""

import pytest
import torch

from engine.checkpoints.hub import resolve
from engine.config import DEFAULT_MODEL
from engine.drafts import BUNDLED
from engine.train import TrainConfig
from engine.train.trainer import train_draft
from tests.engine.drafts.recording import record_blocks, record_confidences, record_rounds
from tests.engine.support import greedy, load_oracle, make_llm, random_prompts, rounds_of
from tests.tiny import edit_checkpoint

pytestmark = pytest.mark.slow

IDS = "eagle_aux_hidden_state_layer_ids"


def cases(**named):
    return pytest.mark.parametrize("settings", named.values(), ids=named)


def windowed(window, *kinds):
    layer_types = [f"{kind}_attention" for kind in kinds]
    return {
        "num_hidden_layers": len(kinds),
        "layer_types": layer_types,
        "use_sliding_window": True,
        "sliding_window": window,
    }


def assert_logits_equal_the_makers(call, draft, model, steps=None, function="logits", **fields):
    """Over every round of an answer to a prompt that is prefilled in chunks. `steps` limits the steps compared."""
    llm = make_llm(model, draft, chunked_prefill_size=7, page_size=4, disable_cuda_graph=True, **fields)
    texts, logits, drafts = zip(*record_rounds(llm, *random_prompts(23), tokens=100), strict=True)
    theirs = call(function, draft, model, list(zip(texts, drafts, strict=True)))
    expected = torch.tensor(theirs["logits"])[:, : steps or llm.shard.report.draft_length]
    torch.testing.assert_close(torch.stack(logits)[:, :steps], expected, atol=2e-3, rtol=0)
    vocabulary = llm.shard.step.drafter.vocabulary
    assert theirs["tokens"] == (None if vocabulary is None else vocabulary.tolist())


def assert_dflash2_equals_the_makers(call, draft, model, **fields):
    """Its logits before the selector, and the drafts that the selector chooses. Returns how many it changed."""
    llm = make_llm(model, draft, chunked_prefill_size=7, page_size=4, disable_cuda_graph=True, **fields)
    texts, logits, drafts = zip(*record_blocks(llm, *random_prompts(23)), strict=True)
    theirs = call("logits", draft, model, list(zip(texts, drafts, strict=True)))
    draft_length = llm.shard.report.draft_length
    logits = torch.stack(logits)
    torch.testing.assert_close(logits, torch.tensor(theirs["logits"])[:, :draft_length], atol=2e-3, rtol=0)
    assert list(drafts) == [path[:draft_length] for path in theirs["paths"]]
    return int((logits.argmax(2) != torch.tensor(drafts)).sum())


@cases(
    listed_layers={"num_hidden_layers": 2, "dflash_config": {"target_layer_ids": [0, 3, 8]}},
    default_layer={},
    default_layers={"num_hidden_layers": 5},
    block_size_nested={"dflash_config": {"block_size": 3}},
    biases={"attention_bias": True},
    windows=windowed(9, "sliding", "full", "sliding"),
    windows_not_causal=windowed(9, "sliding", "full") | {"is_causal": False},
    all_causal={"num_hidden_layers": 2, "is_causal": True},
    scales={"dflash_config": {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 25.0}},
)
def test_dflash_logits_equal_the_dflash_packages(dflash, deep_model, tmp_path, settings):
    nested = {"mask_token_id": 17} | settings.get("dflash_config", {})
    dflash("save", tmp_path, deep_model, **settings | {"block_size": 5, "dflash_config": nested})
    assert_logits_equal_the_makers(dflash, tmp_path, deep_model)


def test_verifying_part_of_a_block_changes_none_of_its_logits(dflash, deep_model, tmp_path):
    dflash("save", tmp_path, deep_model, num_hidden_layers=2, dflash_config={"mask_token_id": 17})
    assert_logits_equal_the_makers(dflash, tmp_path, deep_model, speculative_num_steps=3)


@cases(
    published_sizes={"num_hidden_layers": 2, "dflash_config": {"selector_rank": 256}},
    other_sizes={"dflash_config": {"conv_kernel_size": 3, "conv_group_size": 4, "selector_top_k": 5}},
    part_of_a_block={"fields": {"speculative_num_steps": 2}},
    biases={"attention_bias": True},
    windows_not_causal=windowed(9, "sliding", "full") | {"is_causal": False},
    scales={"dflash_config": {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 25.0}},
)
def test_dflash2_logits_and_drafts_equal_the_dflash_packages(dflash, deep_model, tmp_path, settings):
    nested = {"mask_token_id": 17, "conv_kernel_size": 2, "conv_group_size": 16}
    nested |= {"selector_rank": 12, "selector_top_k": 16} | settings.get("dflash_config", {})
    config = {key: value for key, value in settings.items() if key != "fields"}
    dflash("save", tmp_path, deep_model, "DFlash2DraftModel", **config | {"block_size": 5, "dflash_config": nested})
    assert assert_dflash2_equals_the_makers(dflash, tmp_path, deep_model, **settings.get("fields", {})) > 0


@cases(
    default_sizes={},
    other_sizes={"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 5},
    from_the_anchor={"sample_from_anchor": True},
    windows={"decoder": windowed(200, "sliding", "full")},
)
def test_dflash2_logits_and_drafts_equal_speculators(speculators, deep_model, tmp_path, settings):
    common = {"family": "qwen3", "reduced": False, "block_size": 4, "mask_token_id": 17}
    speculators("save", tmp_path, deep_model, algorithm="dflash2", **common | settings)
    assert assert_dflash2_equals_the_makers(speculators, tmp_path, deep_model) > 0


DSPARK = {"mask_token_id": 17, "target_layer_ids": [0, 3, 8], "markov_rank": 12}


@cases(
    vanilla={"enable_confidence_head": True, "confidence_head_with_markov": True},
    gated={"markov_head_type": "gated"},
    rnn={"markov_head_type": "rnn"},
    no_markov_head={"markov_rank": 0},
)
def test_dspark_logits_equal_specforges(specforge, deep_model, tmp_path, settings):
    specforge("save_dspark", tmp_path, deep_model, num_hidden_layers=2, block_size=4, dflash_config=DSPARK | settings)
    assert_logits_equal_the_makers(specforge, tmp_path, deep_model, function="dspark_logits")


@cases(
    with_markov={"confidence_head_with_markov": True},
    gated={"confidence_head_with_markov": True, "markov_head_type": "gated"},
    without_markov={"confidence_head_with_markov": False},
    no_markov_head={"confidence_head_with_markov": False, "markov_rank": 0},
)
def test_dspark_confidences_equal_specforges(specforge, deep_model, tmp_path, settings):
    config = DSPARK | {"enable_confidence_head": True} | settings
    specforge("save_dspark", tmp_path, deep_model, block_size=4, dflash_config=config)
    llm = make_llm(deep_model, tmp_path, disable_cuda_graph=True)
    texts, proposals, _ = zip(*record_confidences(llm, *random_prompts(23), greedy(8)), strict=True)
    rounds = [(text, each.tokens[0].tolist()) for text, each in zip(texts, proposals, strict=True)]
    expected = torch.tensor(specforge("dspark_logits", tmp_path, deep_model, rounds)["confidence_logits"]).sigmoid()
    torch.testing.assert_close(torch.cat([each.confidences for each in proposals]).cpu(), expected, atol=1e-3, rtol=0)


def test_a_dspark_draft_is_the_same_in_deepspecs_layout(specforge, deep_model, tmp_path):
    """DeepSpec has no package. It keeps the keys at the top level, and copies of the target's embedding and head."""
    specforge("save_dspark", tmp_path, deep_model, block_size=4, dflash_config=DSPARK)

    def logits():
        llm = make_llm(deep_model, tmp_path, disable_cuda_graph=True)
        return torch.stack([each for _, each, _ in record_rounds(llm, *random_prompts(23), tokens=100)])

    expected = logits()
    oracle = load_oracle(deep_model)
    copies = {
        "embed_tokens.weight": oracle.model.embed_tokens.weight.data,
        "lm_head.weight": oracle.lm_head.weight.data,
    }
    edit_checkpoint(tmp_path, DSPARK | {"architectures": ["Qwen3DSparkModel"], "dflash_config": None}, copies)
    assert torch.equal(logits(), expected)


@cases(
    default_sizes={"reduced": False},
    reduced_vocabulary={"markov_rank": 12},
    gated={"markov_rank": 12, "markov_head_type": "gated"},
    rnn={"markov_rank": 12, "markov_head_type": "rnn"},
    not_from_the_anchor={"markov_rank": 12, "sample_from_anchor": False},
)
def test_dspark_logits_equal_speculators(speculators, deep_model, tmp_path, settings):
    common = {"family": "qwen3", "block_size": 4, "mask_token_id": 17}
    speculators("save", tmp_path, deep_model, algorithm="dspark", **common | settings)
    assert_logits_equal_the_makers(speculators, tmp_path, deep_model)


@cases(
    default_layers={},
    listed_layers={"eagle_config": {IDS: [0, 5, 9], "use_aux_hidden_state": True}},
    whole_vocabulary={"reduced": False},
    own_embedding={"own_embedding": True},
    narrower_than_the_target={"own_embedding": True, "hidden_size": 48, "target_hidden_size": 64},
    a_norm_for_each_tap={"fc_norm": True},
    short_position_limit={"max_position_embeddings": 32},
    llama3_rope={
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    },
)
def test_eagle3_logits_equal_specforges(specforge, deep_model, tmp_path, settings):
    specforge("save", tmp_path, deep_model, **settings)
    assert_logits_equal_the_makers(specforge, tmp_path, deep_model)


@cases(
    default_layers={},
    listed_layers={"target_layer_ids": [1, 6, 10]},
    two_taps={"target_layer_ids": [0, 4]},
    whole_vocabulary={"reduced": False},
    qwen3_layer={"family": "qwen3"},
    biases={"decoder": {"attention_bias": True, "mlp_bias": True}},
    norm_before_residual={"norm_before_residual": True},
    norm_before_fc={"norm_before_fc": True},
    a_norm_for_each_tap={"fc_norm": True},
    norm_output={"norm_output": True},
    the_trainers_norms={"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
)
def test_eagle3_logits_equal_speculators(speculators, deep_model, tmp_path, settings):
    speculators("save", tmp_path, deep_model, **settings)
    assert_logits_equal_the_makers(speculators, tmp_path, deep_model)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_windowed_eagle3_layers_first_step_equals_speculators(speculators, deep_model, tmp_path, family):
    """Their training mask holds the window still over the later steps. In serving it slides."""
    speculators("save", tmp_path, deep_model, family=family, decoder=windowed(9, "sliding"))
    assert_logits_equal_the_makers(speculators, tmp_path, deep_model, steps=1)


# Their training mask measures the window from the anchor and not from each row, so these windows hold the whole text.
@cases(
    listed_layers={"family": "qwen3", "target_layer_ids": [1, 6, 10], "decoder": {"num_hidden_layers": 2}},
    whole_vocabulary={"family": "qwen3", "reduced": False},
    llama_config={"family": "llama"},
    from_the_anchor={"family": "qwen3", "sample_from_anchor": True},
    causal_windows={"family": "qwen3", "decoder": windowed(200, "sliding", "full")},
    causal_windows_in_a_llama_config={"family": "llama", "decoder": windowed(200, "sliding", "full")},
    open_windows={"family": "qwen3", "decoder": windowed(200, "sliding", "full"), "sliding_window_non_causal": True},
)
def test_dflash_logits_equal_speculators(speculators, deep_model, tmp_path, settings):
    speculators("save", tmp_path, deep_model, algorithm="dflash", block_size=4, mask_token_id=17, **settings)
    assert_logits_equal_the_makers(speculators, tmp_path, deep_model)


@cases(default_layers={}, listed_layers={IDS: [1, 2, 3]})
def test_a_draft_that_speculators_converted_gives_its_logits(specforge, speculators, deep_model, tmp_path, settings):
    specforge("save", tmp_path / "source", deep_model)
    speculators("convert", tmp_path / "source", tmp_path / "draft", deep_model, **settings)
    assert_logits_equal_the_makers(speculators, tmp_path / "draft", deep_model)


@pytest.mark.parametrize(
    ("package", "settings"),
    [("specforge", {"draft_vocab_size": 200}), ("dflash", {"algorithm": "dflash", "num_layers": 2, "block_size": 4})],
)
def test_a_draft_from_our_trainer_gives_the_same_logits_in_the_makers_package(
    request, deep_model, tmp_path, package, settings
):
    train_draft(TrainConfig(model=str(deep_model), out=str(tmp_path), minutes=0.02, **settings))
    assert_logits_equal_the_makers(request.getfixturevalue(package), tmp_path, deep_model)


def test_a_dflash2_draft_from_our_trainer_gives_the_same_drafts_in_the_dflash_package(dflash, deep_model, tmp_path):
    sizes = {"num_layers": 2, "block_size": 4, "selector_rank": 8}
    train_draft(TrainConfig(model=str(deep_model), out=str(tmp_path), minutes=0.02, algorithm="dflash2", **sizes))
    assert_dflash2_equals_the_makers(dflash, tmp_path, deep_model)


def test_the_bundled_dflash_draft_proposes_the_same_tokens_in_the_dflash_package(dflash, monkeypatch):
    llm = make_llm(DEFAULT_MODEL, speculative_algorithm="dflash", disable_cuda_graph=True)
    prompt = llm.tokenizer.encode_chat([{"role": "user", "content": "Write a Python function that reverses a list."}])
    drafter = llm.shard.step.drafter
    blocks = []
    propose = drafter.propose

    def recording(slots, page_tables, roots, *rest):
        proposal = propose(slots, page_tables, roots, *rest)
        blocks.append(roots.tolist() + proposal.tokens[0].tolist())
        return proposal

    monkeypatch.setattr(drafter, "propose", recording)
    rounds = rounds_of(llm, prompt, greedy(64))[1:]
    assert max(map(len, rounds)) > 2
    # The package shortens its blocks near the token limit, so its limit is further off.
    theirs = dflash("greedy_blocks", BUNDLED / "dflash", resolve(DEFAULT_MODEL, weights=True), prompt, 96)
    assert blocks[: len(rounds)] == theirs[: len(rounds)]
