"""Runs where the `specforge` package is installed."""

from types import SimpleNamespace

import torch
from specforge.algorithms.model_providers import resolve_eagle_capture_layers
from specforge.export.checkpoint_io import apply_legacy_rope_scaling
from specforge.modeling.draft.dspark import DSparkDraftModel
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from transformers import LlamaConfig, Qwen3Config

from tests.engine.drafts.makers.remote import answer_calls
from tests.engine.drafts.makers.weights import DECODER, assert_loaded_exactly, randomise, vocabulary_tables
from tests.engine.support import aux_hidden_in, load_oracle

NO_OVERRIDE = SimpleNamespace(model=SimpleNamespace(aux_hidden_state_layer_ids=None))


def save(folder, target, reduced=True, own_embedding=False, **settings):
    """The package exports the embedding for transformers, and leaves it out for SGLang."""
    t2d, d2t = vocabulary_tables(reduced)
    draft = randomise(LlamaForCausalLMEagle3(LlamaConfig(**DECODER | settings, draft_vocab_size=len(d2t))), keep=())
    draft.t2d = t2d
    draft.d2t = d2t
    tensors = {name: x for name, x in draft.state_dict().items() if own_embedding or "embed" not in name}
    draft.save_pretrained(folder, state_dict=tensors)
    apply_legacy_rope_scaling(folder)


def logits(folder, target, rounds):
    """The steps are unrolled as the package's trainer unrolls them."""
    draft, report = LlamaForCausalLMEagle3.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert_loaded_exactly(report, but=["embed_tokens.weight"])
    if report["missing_keys"]:
        draft.load_embedding(target)
    # Loading leaves the RoPE tables, which are not saved, uninitialised.
    draft.midlayer.self_attn._init_rope()
    target = load_oracle(target)
    answers = []
    outputs_of = resolve_eagle_capture_layers(NO_OVERRIDE, draft.config, target.config)
    for text, drafts in rounds:
        rows = len(text) - 1
        cache = [[], []]
        steps = []
        hidden = draft.project_hidden_states(aux_hidden_in(target, text[:-1], [layer + 1 for layer in outputs_of]))
        mask = draft.prepare_decoder_attention_mask(torch.ones(1, rows, dtype=torch.bool), hidden, 1, rows, 0)
        for step in range(len(drafts)):
            embedded = draft.embed_input_ids(torch.tensor([(text + drafts)[1 + step :][:rows]]))
            hidden = draft.backbone(embedded, hidden, cache, mask, torch.arange(rows)[None])
            steps.append(draft.compute_logits(hidden)[0, -1])
        answers.append(steps)
    return {"logits": answers, "tokens": draft.d2t + torch.arange(len(draft.d2t))}


def save_dspark(folder, target, **settings):
    layers = load_oracle(target).config.num_hidden_layers
    randomise(DSparkDraftModel(Qwen3Config(**DECODER | settings, num_target_layers=layers))).save_pretrained(folder)


def dspark_logits(folder, target, rounds):
    """As in the package's trainer, where each row of a block predicts the token after it."""
    draft, report = DSparkDraftModel.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert_loaded_exactly(report)
    target = load_oracle(target)
    answers = []
    confidences = []
    for text, drafts in rounds:
        block = torch.tensor([[text[-1]] + [draft.mask_token_id] * (draft.block_size - 1)])
        hidden = draft(
            position_ids=torch.arange(len(text) - 1 + draft.block_size)[None],
            noise_embedding=target.get_input_embeddings()(block),
            target_hidden=aux_hidden_in(target, text[:-1], [layer + 1 for layer in draft.target_layer_ids]),
        )[:, : len(drafts)]
        previous = torch.tensor([[text[-1], *drafts[:-1]]])
        answers.append(
            draft.apply_logits_head(target.lm_head(hidden), prev_token_ids=previous, hidden_states=hidden)[0]
        )
        if draft.confidence_head is not None:
            confidences.append(draft.predict_confidence(hidden, prev_token_ids=previous)[0])
    return {"logits": answers, "tokens": None, "confidence_logits": confidences}


if __name__ == "__main__":
    answer_calls(globals())
