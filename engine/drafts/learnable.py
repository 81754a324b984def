"""The draft that `--speculative-learn` starts from: the last one that it saved, the given one, or a blank one."""

import os
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine.checkpoints.fingerprint import fingerprint
from engine.checkpoints.hub import weight_files
from engine.config import EngineConfig
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.dflash import DFlashSource
from engine.drafts.eagle3 import AUX_LAYERS_KEY, Eagle3Source, default_aux_layers
from engine.drafts.held import DraftContent, HeldDraft
from engine.errors import ConfigError
from engine.models import TargetSource
from engine.models.spec import ModelSpec

LATEST = "latest"
"""In `--speculative-learn-dir`: a link to the folder of the newest draft."""
HISTORY_KEY = "outrider_learning"
"""In the config of a learned draft: its `History`."""
BLANK_WINDOW = 512
"""A blank draft attends no further than its samples are long, so that long contexts are nothing new to it."""

_LEARNABLE = ("eagle3", "dflash", "dflash2")
_MAX_LATER_MARKS = 32
_BLANK_SHORTLIST_SIZE = 16384
_FROM_NOTHING = "or give --speculative-algorithm eagle3 and no draft, to learn one from nothing"


class History(NamedTuple):
    targets: Sequence[str] = ()
    """The `target_marks` of the weights that it has learned from, oldest first."""
    version: int = 0
    updates: int | None = None
    """Optimizer steps since it was blank. `None` if it began as a trained draft."""

    @classmethod
    def of(cls, files: DraftFiles) -> "History":
        section = files.section(HISTORY_KEY)
        history = cls(**{name: section[name] for name in cls._fields if name in section})
        counts = (history.version, history.updates or 0)
        has_marks = isinstance(history.targets, list | tuple) and all(type(mark) is str for mark in history.targets)
        if not has_marks or not all(type(count) is int and count >= 0 for count in counts):
            raise ConfigError(f"{HISTORY_KEY} in the config of {files.name} is damaged")
        return history


def target_marks(target: TargetSource) -> list[str]:
    """Of its weights and of its folder. Either one identifies it, since a trainer may write over the weights."""
    files = weight_files(target.folder) if target.has_weights else []
    return [fingerprint(files), blake2b(bytes(target.folder.resolve()), digest_size=8).hexdigest()]


def lineage(history: History, target: TargetSource) -> list[str]:
    """The `targets` of a draft that now learns from this one. The first stay, as those of the deployed model."""
    marks = list(dict.fromkeys([*history.targets, *target_marks(target)]))
    return marks[:2] + marks[2:][-_MAX_LATER_MARKS:]


def starting_draft(config: EngineConfig, target: TargetSource, given: Path | None) -> DraftFiles:
    """Without the target's weights, as when planning, a draft from a folder is only described."""
    saved = None
    if config.speculative_learn_dir is not None:
        saved = _saved_draft(Path(config.speculative_learn_dir).expanduser())
        if given is not None:
            check_apart(config, given)
    folder = saved or given
    if folder is None:
        if config.speculative_algorithm not in (None, "eagle3"):
            raise ConfigError(f"there is no {config.speculative_algorithm} draft to improve; give one, {_FROM_NOTHING}")
        return blank_draft(target.spec)
    if not target.has_weights:
        if config.load_format == "dummy":
            raise ConfigError("with --load-format dummy, --speculative-learn can only start from nothing")
        return DraftFiles(folder, dummy=True)
    draft = HeldDraft.of(DraftFiles(folder), target.spec.vocab_size)
    must_match = saved is not None and not config.speculative_learn_inherit
    if must_match and set(History.of(draft).targets).isdisjoint(target_marks(target)):
        raise ConfigError(
            f"{draft.name} was learned from another model than {target.name}; use another --speculative-learn-dir, "
            "or for a fine-tune of that model add --speculative-learn-inherit"
        )
    return draft


def check_apart(config: EngineConfig, draft_folder: Path) -> None:
    """Learning writes and deletes in its directory, so no draft of the user's may be there."""
    if config.speculative_learn_dir is None:
        return
    directory = Path(config.speculative_learn_dir).expanduser().resolve()
    folder = draft_folder.resolve()
    if directory.is_relative_to(folder) or folder.parent == directory:
        raise ConfigError(
            f"--speculative-learn-dir {directory} overlaps the draft in {folder}, which is never written to; "
            "use another directory, or a copy of the draft"
        )


def check_learnable(source: Any) -> None:
    """Raises `ConfigError` unless `train-draft`'s model can compute what this draft does."""
    if source.algorithm not in _LEARNABLE:
        raise ConfigError(
            f"--speculative-learn improves {', '.join(_LEARNABLE)} drafts, not {source.algorithm}; "
            f"drop it, {_FROM_NOTHING}"
        )
    files = source.files
    attention = source.layers.attention
    traits = {
        "quantised weights": files.quantization is not None,
        "biases": source.layers.mlp.bias or any(layer.qkv_bias or layer.output_bias for layer in attention),
    }
    if isinstance(source, Eagle3Source):
        traits["norm_before_fc"] = bool(files.config.get("norm_before_fc"))
        traits["norms of its queries and keys"] = source.layers.attention[0].qk_norm is not None
    if isinstance(source, DFlashSource):
        traits["sample_from_anchor"] = source.first_draft_row == 0
        traits["causal blocks"] = any(source.is_causal(layer.window) for layer in attention)
        traits["scaled embeddings or logits"] = bool(
            source.embedding_scale != 1 or source.logit_scale != 1 or source.logit_cap
        )
    for trait, is_present in traits.items():
        if is_present:
            raise ConfigError(
                f"--speculative-learn cannot train {files.name}, which has {trait}; drop the flag, {_FROM_NOTHING}"
            )


def _saved_draft(directory: Path) -> Path | None:
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write in --speculative-learn-dir {directory}: {nearest} is not a writable folder")
    link = directory / LATEST
    if link.exists() and not link.is_symlink():
        raise ConfigError(f"{link} is not a link that learning made; use another --speculative-learn-dir")
    return link.resolve() if link.exists() else None


def blank_draft(target: ModelSpec) -> HeldDraft:
    """An EAGLE-3 draft of zeros, as wide as the target. It proposes nothing of use until it is first replaced."""
    hidden_size = target.hidden_size
    # A draft has plain attention even if its target does not.
    num_heads = num_kv_heads = max(hidden_size // 128, 1)
    head_dim = 128
    if target.attention:
        first = target.attention[0]
        num_heads, num_kv_heads, head_dim = first.num_heads, first.num_kv_heads, first.head_dim
    num_heads = next(n for n in range(num_heads, 0, -1) if hidden_size % n == 0)  # Llama's config insists
    num_kv_heads = next(n for n in range(num_kv_heads, 0, -1) if num_heads % n == 0)
    intermediate_size = 3 * hidden_size
    num_layers = target.num_layers
    aux_layers = default_aux_layers(num_layers) if num_layers >= 7 else tuple(range(1, num_layers + 1))[-3:]
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": target.final_norm.eps,
        "rope_theta": 1e5,
        "layer_types": ["sliding_attention"],
        "sliding_window": BLANK_WINDOW,
        "max_position_embeddings": target.max_positions,
        "vocab_size": target.vocab_size,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        "draft_vocab_size": None,
        "fc_norm": True,
        AUX_LAYERS_KEY: list(aux_layers),
        "eagle_config": {"use_aux_hidden_state": True, AUX_LAYERS_KEY: [layer - 1 for layer in aux_layers]},
        HISTORY_KEY: History(updates=0)._asdict(),
    }
    norms = ["norm", "midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm"]
    norms += [f"fc_norm.{index}" for index in range(len(aux_layers))]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(norms, (hidden_size,))
    shapes |= {
        "fc": (hidden_size, len(aux_layers) * hidden_size),
        "midlayer.self_attn.q_proj": (num_heads * head_dim, 2 * hidden_size),
        "midlayer.self_attn.k_proj": (num_kv_heads * head_dim, 2 * hidden_size),
        "midlayer.self_attn.v_proj": (num_kv_heads * head_dim, 2 * hidden_size),
        "midlayer.self_attn.o_proj": (hidden_size, num_heads * head_dim),
        "midlayer.mlp.gate_proj": (intermediate_size, hidden_size),
        "midlayer.mlp.up_proj": (intermediate_size, hidden_size),
        "midlayer.mlp.down_proj": (hidden_size, intermediate_size),
    }
    zero = torch.zeros((), dtype=torch.bfloat16)
    tensors = {f"{module}.weight": zero.expand(shape) for module, shape in shapes.items()}
    # Tokenizers give the lowest ids to the most frequent tokens.
    shortlist = torch.arange(min(_BLANK_SHORTLIST_SIZE, target.vocab_size))
    return HeldDraft(Path("a blank draft"), "the blank draft", config, DraftContent(tensors, shortlist))
