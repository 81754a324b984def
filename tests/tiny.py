"""Tiny random checkpoints, saved by transformers, and drafts for them."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 259
EOS = 2
WIDTH = 64
QWEN3_MOE = {"family": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MIXTRAL = {"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
_DELTA = {f"linear_{key}": size for key, size in {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 8}.items()}
_DELTA |= {"linear_value_head_dim": 12, "layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED = QWEN3_MOE | {"shared_expert_intermediate_size": 48}
QWEN3_NEXT = _DELTA | _SHARED | {"family": "qwen3_next"}
QWEN3_5 = _DELTA | {"family": "qwen3_5_text"}
QWEN3_5_MOE = _DELTA | _SHARED | {"family": "qwen3_5_moe_text"}
_WINDOWED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA3 = _WINDOWED | {"family": "gemma3_text", "head_dim": 24, "query_pre_attn_scalar": 13}
GEMMA4 = _WINDOWED | {"family": "gemma4_text", "head_dim": 12, "global_head_dim": 24, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 6.0}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 48}
GPT_OSS = _WINDOWED | {"family": "gpt_oss", "num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 0.8}
GPT_OSS |= {"num_attention_heads": 6, "max_position_embeddings": 256}
GPT_OSS["rope_parameters"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GPT_OSS["rope_parameters"] |= {"rope_theta": 1e3, "truncate": False}
# The families that route by sigmoid scores. Their `rms_norm_eps` is large enough to show.
_SIGMOID = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "rms_norm_eps": 1e-3}
_SIGMOID |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7, "first_k_dense_replace": 1}
GLM4_MOE = _SIGMOID | {"family": "glm4_moe", "num_attention_heads": 6, "attention_bias": True, "use_qk_norm": True}
MINIMAX_M2 = {"family": "minimax_m2", "num_local_experts": 6, "num_experts_per_tok": 2, "num_attention_heads": 6}
MINIMAX_M2 |= {"head_dim": 24, "rotary_dim": 12, "partial_rotary_factor": 0.5}
_LATENT = _SIGMOID | {"num_attention_heads": 6, "num_key_value_heads": 6, "q_lora_rank": 40, "kv_lora_rank": 24}
_LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 12, "head_dim": 12, "v_head_dim": 14}
DEEPSEEK_V3 = _LATENT | {"family": "deepseek_v3", "max_position_embeddings": 256}
DEEPSEEK_V3["rope_parameters"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
DEEPSEEK_V3["rope_parameters"] |= {"rope_theta": 1e3, "mscale": 1.3, "mscale_all_dim": 0.8}
KIMI_K25 = DEEPSEEK_V3 | {"vision": "kimi_k25", "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
GLM4_MOE_LITE = _LATENT | {"family": "glm4_moe_lite"}
# With few heads, many tokens would score exactly 0, and transformers does not say how it breaks ties.
_INDEXER = {"index_topk": 13, "index_n_heads": 28, "index_head_dim": 20}
DEEPSEEK_V32 = DEEPSEEK_V3 | _INDEXER | {"family": "deepseek_v32"}
GLM5 = _LATENT | _INDEXER | {"family": "glm_moe_dsa", "indexer_types": ["full", "full", "shared", "shared"]}
QWEN3_VL = {"family": "qwen3_vl_text", "vision": True}
QWEN3_VL["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
QWEN3_VL_MOE = QWEN3_VL | QWEN3_MOE | {"family": "qwen3_vl_moe_text", "tie_word_embeddings": False}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": WIDTH}
_OTHER_VISION = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_model(
    folder, family="llama", shard_size="1GB", stored_as=torch.float32, stacked=False, vision=False, **overrides
):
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
    kind = transformers.AutoModelForCausalLM
    offset_norms = _has_offset_norms(config)
    if vision:
        kind = transformers.AutoModelForImageTextToText
        family = family.removesuffix("_text") if vision is True else vision
        nested = {"text_config": config.to_dict(), "vision_config": _VISION if "qwen" in family else _OTHER_VISION}
        config = transformers.AutoConfig.for_model(family, **nested, tie_word_embeddings=config.tie_word_embeddings)
    model = kind.from_config(config)
    generator = torch.Generator().manual_seed(0)
    scalars = [(name, tensor) for name, tensor in model.named_buffers() if name.endswith("layer_scalar")]
    for name, tensor in sorted([*model.named_parameters(), *scalars]):
        mean = 0
        spread = tensor.shape[-1] ** -0.5
        if name.replace("language_model.", "") == "model.norm.weight":
            spread = 0.3  # of either sign, or a tied model would repeat one token for ever
        elif "norm" in name or name.endswith(("router.scale", "router.per_expert_scale", "layer_scalar")):
            mean = 1
            spread = 0.2
        elif "embed_tokens" in name or "lm_head" in name:
            spread = 0.3 if "gemma" in family else 1  # Gemma multiplies its embeddings by 8
        elif "o_proj" in name or "down_proj" in name:
            spread *= 0.2
        elif "q_proj" in name or "q_b_proj" in name:
            spread *= 3
        elif "A_log" in name:
            # From heads that forget at once to those that keep a hundred tokens
            mean = -2.5
            spread = 1.5
        elif "out_proj" in name:
            spread *= 0.4
        mean -= offset_norms and "norm" in name and "linear_attn" not in name
        tensor.data.normal_(mean, spread, generator=generator)
    for name, tensor in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.2, generator=generator)
    model.to(stored_as).save_pretrained(folder, max_shard_size=shard_size, save_original_format=not stacked)

    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: id for id, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=specials[EOS], chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def _has_offset_norms(config):
    """Whether its norms scale by 1 + weight."""
    return hasattr(config, "linear_key_head_dim") or config.model_type.startswith("gemma3")


def load_oracle(folder):
    """transformers' model in float32. Some families have no class for their text alone."""
    has_text_class = type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if has_text_class else transformers.AutoModelForImageTextToText
    return kind.from_pretrained(folder, dtype=torch.float32)


def save_tiny_draft(folder, target_folder, algorithm="eagle3", **overrides):
    """A draft that mostly passes the last token's embedding to the target's head.

    The auxiliary hidden states and the earlier rows add enough to change many guesses, so wrong draft KV shows in the
    acceptance.
    """
    target = load_oracle(target_folder)
    generator = torch.Generator().manual_seed(1)
    eye = torch.eye(WIDTH)
    norm = target.get_decoder().norm.weight.data + _has_offset_norms(target.config)

    def noise(*shape, size):
        return torch.randn(shape, generator=generator) * size * shape[-1] ** -0.5

    def from_embedding(gain):
        return torch.cat([gain * eye, noise(WIDTH, WIDTH, size=0.2)], dim=1)

    def layer(name, q, k, v, o, norms=()):
        parts = {f"self_attn.{x}_proj": weight for x, weight in zip("qkvo", (q, k, v, o), strict=True)}
        parts |= {f"mlp.{x}_proj": noise(96, WIDTH, size=1) for x in ("gate", "up")}
        parts |= {"mlp.down_proj": noise(WIDTH, 96, size=0.1)}
        parts |= {each: 1 + noise(WIDTH, size=0.4) for each in (*norms, "post_attention_layernorm")}
        return {f"{name}.{part}.weight": tensor for part, tensor in parts.items()}

    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    if algorithm == "eagle3":
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": VOCAB}
        config |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}
        tensors = {"fc.weight": noise(WIDTH, 3 * WIDTH, size=0.2), "norm.weight": norm}
        tensors |= {"lm_head.weight": target.lm_head.weight.data}
        attention = from_embedding(1.1), from_embedding(1.1), from_embedding(1.0), eye
        tensors |= layer("midlayer", *attention, ("input_layernorm", "hidden_norm"))
    elif algorithm == "eagle":
        config |= {"architectures": ["LlamaForCausalLM"]}
        tensors = {"fc.weight": norm[:, None] * from_embedding(1.0), "fc.bias": noise(WIDTH, size=0.1)}
        tensors |= layer("layers.0", *(noise(WIDTH, WIDTH, size=size) for size in (4, 4, 1, 0.4)))
    else:
        # Every row averages the block and the context. Only the anchor's and the context's values are not zero.
        config |= {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "head_dim": WIDTH, "block_size": 6}
        config |= {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 2]}}
        mask = torch.nn.functional.normalize(target.get_input_embeddings().weight.data[0], dim=0)
        tensors = {"fc.weight": noise(WIDTH, 2 * WIDTH, size=1), "hidden_norm.weight": torch.full((WIDTH,), 0.03)}
        attention = noise(WIDTH, WIDTH, size=1), noise(WIDTH, WIDTH, size=1), eye - mask.outer(mask), 2000 * eye
        tensors |= layer("layers.0", *attention) | {"norm.weight": norm, "layers.0.input_layernorm.weight": eye.diag()}
        tensors |= {f"layers.0.self_attn.{x}_norm.weight": 0.5 + noise(WIDTH, size=0.4) for x in "qk"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | overrides))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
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


def fine_tune(source, folder, seed=0):
    """Write a copy of a checkpoint whose decoder layers have noise added. `folder` may hold an earlier one."""
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    generator = torch.Generator().manual_seed(seed)
    tensors = load_file(source / "model.safetensors")
    for name in sorted(tensors):
        if ".layers." in name:
            tensor = tensors[name]
            tensors[name] = tensor + tensor.std() * torch.randn(tensor.shape, generator=generator)
    save_file(tensors, folder / "model.safetensors")
    return folder


def pickle_checkpoint(folder, **options):
    """Replace model.safetensors with pytorch_model.bin."""
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return folder


def quantise_checkpoint(folder, block=(16, 32)):
    """Store the layers' matrices, but for the routers, as FP8 with a scale for each block."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if ".layers." in name and tensor.ndim > 1 and not name.endswith(".gate.weight"):
            blocks = tensor.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
            scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
            tensors[name] = (blocks / scales).view_as(tensor).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = scales.squeeze((-3, -1))
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return edit_checkpoint(folder, {"quantization_config": settings}, tensors)
