"""Runs where the `dflash` package is installed."""

import json
from pathlib import Path

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from transformers import Qwen3Config

from tests.engine.drafts.makers.remote import answer_calls
from tests.engine.drafts.makers.weights import DECODER, assert_loaded_exactly, randomise
from tests.engine.support import load_oracle

MODELS = {model.__name__: model for model in (DFlashDraftModel, DFlash2DraftModel)}


def save(folder, target, architecture="DFlashDraftModel", **settings):
    layers = load_oracle(target).config.num_hidden_layers
    randomise(MODELS[architecture](Qwen3Config(**DECODER | settings, num_target_layers=layers))).save_pretrained(folder)


def load(folder):
    (architecture,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    draft, report = MODELS[architecture].from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert_loaded_exactly(report)
    return draft


def logits(folder, target, rounds):
    draft = load(folder)
    target = load_oracle(target)
    answers = []
    paths = []
    scale = draft.config.dflash_config.get("input_embedding_scale", 1)
    for text, _ in rounds:
        states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[text[-1]] + [draft.mask_token_id] * (draft.block_size - 1)])
        hidden = draft(
            position_ids=torch.arange(len(text) - 1 + draft.block_size)[None],
            noise_embedding=scale * target.get_input_embeddings()(block),
            target_hidden=extract_context_feature(states, draft.target_layer_ids),
        )
        answers.append(draft.compute_logits(hidden, target.lm_head)[0, 1:])
        if isinstance(draft, DFlash2DraftModel):
            paths.append(draft.propose(hidden[:, 1:], block[:, 0], target.lm_head, 0)[0][0])
    return {"logits": answers, "tokens": None, "paths": paths}


def greedy_blocks(folder, target, prompt, tokens):
    """What the package's own decoding loop sends to be verified in each round: the root, and then the drafts."""
    draft = load(folder)
    target = load_oracle(target)
    inputs = []
    target.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].tolist()))
    draft.spec_generate(target, torch.tensor([prompt]), tokens, None)
    return inputs[1:]


if __name__ == "__main__":
    answer_calls(globals())
