"""Tiny checkpoints with an MTP layer after their last, as DeepSeek and GLM store it, and a reference for it."""

import json

import torch
from safetensors.torch import load_file

from tests.engine.support import load_oracle
from tests.tiny import WIDTH, edit_checkpoint, save_tiny_model

NUM_LAYERS = 3
MODULE = f"model.layers.{NUM_LAYERS}"


def save_with_mtp(folder, **overrides):
    """Returns the checkpoint, and the reference. The layer mostly passes the embedding on, so it is often right.

    transformers saves a model with one more layer, and the config is then cut short.
    """
    if "indexer_types" in overrides:
        overrides["indexer_types"] = [*overrides["indexer_types"][:NUM_LAYERS], "full"]
    longer = load_oracle(save_tiny_model(folder, num_hidden_layers=NUM_LAYERS + 1, **overrides))
    config = json.loads((folder / "config.json").read_text())
    shorter = {key: value[:NUM_LAYERS] for key, value in config.items() if key.endswith("_types") and value}
    stored = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(3)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    own = {
        "enorm": 1 + 0.1 * noise(WIDTH),
        "hnorm": 1 + 0.2 * noise(WIDTH),
        "eh_proj": torch.cat([torch.eye(WIDTH), 0.02 * noise(WIDTH, WIDTH)], dim=1),
        "shared_head.norm": stored["model.norm.weight"] * (1 + 0.1 * noise(WIDTH)),
        "embed_tokens": stored["model.embed_tokens.weight"].clone(),
        "shared_head.head": stored["lm_head.weight"].clone(),
    }
    edit_checkpoint(
        folder,
        shorter | {"num_hidden_layers": NUM_LAYERS, "num_nextn_predict_layers": 1},
        {f"{MODULE}.{name}.weight": tensor for name, tensor in own.items()},
    )
    return folder, _reference(longer, own)


def _reference(longer, own):
    """transformers' model, reduced to its extra layer."""
    decoder = longer.model
    decoder.layers = decoder.layers[NUM_LAYERS:]
    decoder.norm.weight.data = own["shared_head.norm"]

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (WIDTH,), own[name], longer.config.rms_norm_eps)

    def run(following, features):
        """The logits, and the features for a further step."""
        halves = [norm(decoder.embed_tokens(following), "enorm"), norm(features, "hnorm")]
        inputs = torch.cat(halves, dim=-1) @ own["eh_proj"].T
        carried = decoder(inputs_embeds=inputs, use_cache=False).last_hidden_state
        return longer.lm_head(carried), carried

    return run
