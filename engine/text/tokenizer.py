"""A model's tokenizer and chat template, with errors that a user can act on."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from engine.errors import ConfigError, RequestError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and numbers the others from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # Given config.json alone, transformers would make up a tokenizer with an empty vocabulary.
        if not any((Path(folder) / name).is_file() for name in _VOCABULARY_FILES):
            raise ConfigError(f"{folder} has no tokenizer: it needs one of {', '.join(_VOCABULARY_FILES)}")
        from transformers import AutoTokenizer  # takes seconds, which callers that only read prompts are spared

        try:
            self.hf: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each file format fails with its own type
            raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._anchor: list[int] = self.hf.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        self.token_bytes: Callable[[int], bytes] = cache(self._token_bytes)

    def encode(self, text: str) -> list[int]:
        """Tokens of a plain prompt, with whatever special tokens the tokenizer puts around one."""
        _check_unicode(text, "prompt")
        return self.hf.encode(text, verbose=False)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Tokens of a conversation, up to the opening of the assistant's reply."""
        if not messages:
            raise RequestError("messages is empty; give at least one", "messages")
        if not self.hf.chat_template:
            raise RequestError("this model has no chat template; send a plain prompt instead of messages", "messages")
        try:
            text = self.hf.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the model's chat template refused the messages: {error}", "messages") from None
        _check_unicode(text, "messages")
        return self.hf.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the tokens, without special ones."""
        return self.hf.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token adds to a text. It may hold part of a character."""
        # SentencePiece drops the space that opens a text, so the token is decoded behind another.
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:
            spelling = self.hf.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_LEVEL for letter in spelling):
                return bytes(_BYTE_LEVEL[letter] for letter in spelling)
        return text.encode()


def _check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} holds the lone surrogate U+{ord(text[error.start]):04X}, which is not a character", param
        ) from None
