"""Kimi's tokenizer, read from its data files. Its checkpoints load it with code of their own, which is never run."""

import base64
from pathlib import Path
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from engine.checkpoints.hub import read_json

_NUM_RESERVED = 256  # ids after the file's last rank; tokenizer_config.json names some of them

# What that code splits text by before merging. It is the GPT-4o pattern, but for keeping Chinese apart.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"[\p{Han}]+",
    _WORD % f"{_UPPER}*{_LOWER}+",
    _WORD % f"{_UPPER}+{_LOWER}*",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Without the tiktoken package, which would also cache the file by its path."""
        lines = (line.split() for line in Path(tiktoken_url).read_bytes().splitlines() if line)
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}


def is_kimis(folder: Path) -> bool:
    path = folder / "tokenizer_config.json"
    return path.is_file() and "tokenization_kimi.TikTokenTokenizer" in str(read_json(path).get("auto_map"))


def load_kimi_tokenizer(folder: Path) -> Any:
    """From tiktoken.model, or from a converted copy's tokenizer.json. `AutoTokenizer` fails on Kimi K2's config."""
    if not (folder / "tiktoken.model").is_file():
        return PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
    config = read_json(folder / "tokenizer_config.json")
    backend = _Converter(str(folder / "tiktoken.model"), "|".join(_PIECES)).converted()
    num_ranks = backend.get_vocab_size()
    named = config.get("added_tokens_decoder") or {}
    added = []
    for token in range(num_ranks, num_ranks + _NUM_RESERVED):
        entry = named.get(str(token), {"content": f"<|reserved_token_{token}|>", "special": True})
        added.append(AddedToken(entry["content"], special=bool(entry.get("special")), normalized=False))
    backend.add_tokens(added)
    if backend.get_vocab_size() != num_ranks + _NUM_RESERVED or any(int(token) < num_ranks for token in named):
        raise ValueError("the added tokens of its tokenizer_config.json overlap those of its tiktoken.model")
    template = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text(encoding="utf-8") if template.is_file() else config.get("chat_template"),
        **{key: config[key] for key in ("bos_token", "eos_token", "pad_token", "unk_token") if config.get(key)},
    )
