"""Tiny random checkpoints, saved by transformers, and drafts for them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 259
EOS = 2
WIDTH = 64
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_model(folder, family="llama", shard_size="1GB", stored_as=torch.float32, **overrides):
    """Its next token depends most on the last one, so a simple draft is right some of the time."""
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2560,
        "bos_token_id": 1,
        "eos_token_id": EOS,
    }
    config = transformers.AutoConfig.for_model(family, **settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.named_parameters()):
        mean, spread = 0, tensor.shape[-1] ** -0.5
        if name == "model.norm.weight":
            spread = 0.3  # of either sign, or a tied model would repeat one token for ever
        elif "norm" in name:
            mean, spread = 1, 0.2
        elif "embed_tokens" in name or "lm_head" in name:
            spread = 1
        elif "o_proj" in name or "down_proj" in name:
            spread *= 0.2
        elif "q_proj" in name:
            spread *= 3
        tensor.data.normal_(mean, spread, generator=generator)
    model.to(stored_as).save_pretrained(folder, max_shard_size=shard_size)

    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: id for id, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=specials[EOS], chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def save_tiny_draft(folder, target_folder, **overrides):
    """An EAGLE-3 draft that mostly passes the last token's embedding to the target's head.

    The taps and the earlier rows add enough to change many guesses, so wrong draft KV shows in the acceptance.
    """
    target = transformers.AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    generator, eye = torch.Generator().manual_seed(1), torch.eye(WIDTH)

    def noise(*shape, size):
        return torch.randn(shape, generator=generator) * size * shape[-1] ** -0.5

    def from_embedding(gain):
        return torch.cat([gain * eye, noise(WIDTH, WIDTH, size=0.2)], dim=1)

    tensors = {
        "fc.weight": noise(WIDTH, 3 * WIDTH, size=0.2),
        "midlayer.self_attn.q_proj.weight": from_embedding(1.1),
        "midlayer.self_attn.k_proj.weight": from_embedding(1.1),
        "midlayer.self_attn.v_proj.weight": from_embedding(1.0),
        "midlayer.self_attn.o_proj.weight": eye.clone(),
        "midlayer.mlp.gate_proj.weight": noise(96, WIDTH, size=1),
        "midlayer.mlp.up_proj.weight": noise(96, WIDTH, size=1),
        "midlayer.mlp.down_proj.weight": noise(WIDTH, 96, size=0.1),
        "norm.weight": target.model.norm.weight.data,
        "lm_head.weight": target.lm_head.weight.data,
    }
    for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        tensors[f"midlayer.{name}.weight"] = 1 + noise(WIDTH, size=0.4)
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "draft_vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | overrides))
    save_file(tensors, folder / "model.safetensors")
    return folder


def edit_checkpoint(folder, config=None, tensors=None):
    """Change a checkpoint in place. A tensor of `None` is removed."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    merged = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | (
        tensors or {}
    )
    save_file({name: tensor for name, tensor in merged.items() if tensor is not None}, folder / "model.safetensors")
    return folder
