"""Runs where the `speculators` package is installed."""

# ruff: noqa: E402
import sys

# It requires these and does not use them. transformers would import them, which fails unless they match torch's build.
sys.modules["torchvision"] = sys.modules["torchaudio"] = None

import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.models.dflash.core import DFlashDraftModel
from speculators.models.dflash2.core import DFlash2DraftModel
from speculators.models.dspark.core import DSparkDraftModel
from speculators.models.eagle3.core import Eagle3DraftModel
from transformers import AutoConfig

from tests.engine.drafts.makers.remote import answer_calls
from tests.engine.drafts.makers.weights import DECODER, randomise, vocabulary_tables
from tests.engine.support import aux_hidden_in, load_oracle

MODELS = {
    "eagle3": Eagle3DraftModel,
    "dflash": DFlashDraftModel,
    "dflash2": DFlash2DraftModel,
    "dspark": DSparkDraftModel,
}


def save(folder, target, algorithm="eagle3", family="llama", reduced=True, decoder=None, **settings):
    t2d, d2t = vocabulary_tables(reduced)
    given = {"norm_before_residual": False, "ttt_steps": 3, "draft_attn_impl": "eager"} | settings
    draft = MODELS[algorithm].from_training_args(
        AutoConfig.for_model(family, **DECODER | (decoder or {})),
        t2d,
        d2t,
        verifier_name_or_path=target,
        draft_vocab_size=len(d2t),
        **given,
    )
    randomise(draft).save_pretrained(folder)


def convert(source, folder, target, **settings):
    Eagle3Converter().convert(source, folder, target, validate=False, **settings)


def logits(folder, target, rounds):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    draft = SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32)
    target = load_oracle(target)
    # The package means to borrow a missing embedding, but looks for NaNs where loading left uninitialised memory.
    draft._load_verifier_weights(overwrite_embed_tokens=True)
    run = eagle3_logits if isinstance(draft, Eagle3DraftModel) else dflash_logits
    return {
        "logits": [run(draft, target, text, drafts) for text, drafts in rounds],
        "paths": [dflash2_path(draft, target, *each) for each in rounds if isinstance(draft, DFlash2DraftModel)],
        "tokens": None if draft.d2t is None else draft.d2t + torch.arange(len(draft.d2t)),
    }


def eagle3_logits(draft, target, text, drafts):
    """The package's later steps read the tokens that follow in the text, so the drafts are put there."""
    tokens = text + drafts
    steps = []
    ids = torch.tensor([tokens[1:]])
    with draft.lm_head.register_forward_hook(lambda _, __, out: steps.append(out[0, len(text) - 2])):
        draft(
            aux_hidden_in(target, tokens[:-1], draft.target_layer_ids),
            ids,
            torch.zeros_like(ids),
            ttt_steps=len(drafts),
        )
    return steps


def run_block(draft, target, text, drafts):
    """For each draft: the LM head's input, its logits, and the token before.

    The package draws its anchors from the loss mask, short of the last block of the text.
    """
    tokens = text + [0] * draft.block_size
    ids = torch.tensor([tokens])
    aux_hidden = aux_hidden_in(target, tokens, draft.target_layer_ids)
    anchor = torch.arange(len(tokens))[None] == len(text) - 1
    unused = aux_hidden[..., : draft.hidden_size]
    hidden, logits, *_ = draft._backbone_forward(aux_hidden, ids, anchor, unused, torch.zeros_like(ids), max_anchors=1)
    rows = slice(0 if draft.config.sample_from_anchor else 1, None)
    return hidden[:, rows], logits[:, rows], torch.tensor([[text[-1], *drafts[:-1]]])


def dflash_logits(draft, target, text, drafts):
    hidden, logits, previous = run_block(draft, target, text, drafts)
    if getattr(draft, "markov_head", None):
        logits += draft.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    return logits[0]


def dflash2_path(draft, target, text, drafts):
    """The selector's choice at each position, given the draft before it."""
    hidden, logits, previous = run_block(draft, target, text, drafts)
    candidates, scores = draft.candidate_selector.select(logits, hidden, previous)
    return candidates.gather(2, scores.argmax(2, keepdim=True)).flatten()


if __name__ == "__main__":
    answer_calls(globals())
