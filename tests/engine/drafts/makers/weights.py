"""Random drafts in which every tensor shows in the logits."""

import torch

from tests.tiny import VOCAB, WIDTH

DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
_UNIT_SPREAD = ("lm_head", "embed_tokens", "markov_head.markov_w1", "candidate_selector.predecessor_codebook")


def randomise(model, keep=("embed_tokens",)):
    generator = torch.Generator().manual_seed(2)
    for name, tensor in sorted(model.named_parameters()):
        if name.startswith(keep):
            continue
        if "norm" in name:
            tensor.data.uniform_(0.5, 1.5, generator=generator)
        else:
            spread = 1 if name.startswith(_UNIT_SPREAD) or "base_kernel" in name else 1.5 * tensor.shape[-1] ** -0.5
            tensor.data.normal_(0, spread, generator=generator)
    return model


def vocabulary_tables(reduced):
    """`t2d` and `d2t`, for all tokens or for six in seven."""
    t2d = torch.arange(VOCAB) % 7 >= int(reduced)
    return t2d, t2d.nonzero()[:, 0] - torch.arange(t2d.sum())


def assert_loaded_exactly(report, but=()):
    """`report` is the loading info of transformers' `from_pretrained`."""
    assert set(report["missing_keys"]) <= set(but), report
    assert not report["unexpected_keys"], report
    assert not report["mismatched_keys"], report
