"""A model's tokenizer and chat template, with errors that a user can act on."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from hashlib import blake2b
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import ConfigError, RequestError
from engine.text.kimi_tools import prepare_tools

DSML = "｜DSML｜"  # noqa: RUF001
"""The token in each of DeepSeek-V3.2's tags. Its checkpoint has no chat template, so this is how it is known."""

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MARKERS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})
"""Replies are parsed at these, so they keep their text even in a vocabulary that calls them special."""
_DEEPSEEK_V32_TEMPLATE = Path(__file__).with_name("deepseek_v32.jinja")
_KIMI_TOOLS = "<|im_system|>tool_declare"
"""How Kimi's chat templates open the list of tools."""


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and numbers the others from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()


class TokenizerDigest(NamedTuple):
    """Hashes by which two processes can compare their tokenizers, however the files were saved."""

    vocabulary: bytes
    chat_template: bytes


def _hash(value: object) -> bytes:
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def _load(folder: Path) -> Any:
    """The imports are late, since they take seconds."""
    from transformers import AutoTokenizer

    from engine.text.kimi_tokenizer import is_kimis, load_kimi_tokenizer

    if is_kimis(folder):
        return load_kimi_tokenizer(folder)
    if (folder / "tiktoken.model").is_file() and not (folder / "tokenizer.json").is_file():
        raise ValueError("its tiktoken.model is not Kimi's, and no other is read; add a tokenizer.json")
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is Jinja source that replaces the model's own template."""
        # Given config.json alone, transformers would make up a tokenizer with an empty vocabulary.
        if not any((Path(folder) / name).is_file() for name in _VOCABULARY_FILES):
            raise ConfigError(f"{folder} has no tokenizer: it needs one of {', '.join(_VOCABULARY_FILES)}")
        try:
            self.hf: Any = _load(Path(folder))
        except Exception as error:  # each file format fails with its own type
            raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from None
        if chat_template is not None:
            self.hf.chat_template = chat_template
        elif not self.hf.chat_template and DSML in self.hf.get_added_vocab():
            self.hf.chat_template = _DEEPSEEK_V32_TEMPLATE.read_text(encoding="utf-8")
        # This first call also turns off any truncation or padding that tokenizer.json gave the backend.
        self._anchor: list[int] = self.hf.encode("a", add_special_tokens=False)
        self._encodes_in_backend = _encodes_in_backend(self.hf)
        self._anchor_length = len(self.decode(self._anchor))
        added = self.hf.added_tokens_decoder
        self.special_tokens: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self._set_markers(_MARKERS)
        # transformers would take variables with these names as its own arguments, such as another template to run.
        self._reserved = {"messages", *inspect.signature(self.hf.apply_chat_template).parameters} - {"documents"}

    def digest(self) -> TokenizerDigest:
        """Walks the whole vocabulary, so it does not belong on an event loop."""
        return TokenizerDigest(_hash(self.hf.get_vocab()), _hash(self.hf.chat_template))

    def with_markers(self, markers: Iterable[str]) -> "Tokenizer":
        """A view of this tokenizer in which these special tokens keep their text, so that a parser can see them."""
        view = copy.copy(self)
        view._set_markers(self._markers.union(markers))
        return view

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokens of a plain prompt, with whatever special tokens the tokenizer puts around one."""
        _check_unicode(text, "prompt")
        if not self._encodes_in_backend:
            return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # transformers would also compute offsets and masks, which takes longer than the tokens of a short prompt.
        (encoding,) = self.hf.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Tokens of a conversation, up to the opening of the assistant's reply."""
        return self.encode(self.render_chat(messages), add_special_tokens=False)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        variables = variables or {}
        if reserved := self._reserved.intersection(variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        if not messages:
            raise RequestError("messages is empty; give at least one", "messages")
        if not self.hf.chat_template:
            raise RequestError(
                "this model has no chat template; send a plain prompt instead of messages, or give --chat-template",
                "messages",
            )
        if tools and _KIMI_TOOLS in self.hf.chat_template:
            tools, declaration = prepare_tools(tools)
            variables = {**declaration, **variables}
        try:
            text = self.hf.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the model's chat template refused the messages: {error!s:.400}", "messages") from None
        _check_unicode(text, "messages")
        return text

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.hf.decode(list(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def spelling(self, token: int) -> bytes:
        """As `token_bytes`, but a special token gives its name."""
        name = self.special_tokens.get(token)
        return self.token_bytes(token) if name is None else name.encode()

    def shown_bytes(self, token: int) -> bytes:
        """As `spelling`, with any space that the tokenizer's decoder puts before a special token."""
        if token not in self.special_tokens:
            return self.token_bytes(token)
        return self.decode([*self._anchor, token], skip_special_tokens=False)[self._anchor_length :].encode()

    def skipped_tokens_in(self, text: str) -> list[tuple[int, str]]:
        """The special tokens that `text` names and that `token_bytes` skips, with their names, longest first."""
        found = []
        for first in self._skipped.keys() & set(text):
            found += [(token, name) for token, name in self._skipped[first] if name in text]
        return sorted(found, key=lambda each: (-len(each[1]), each[0]))

    def _set_markers(self, markers: frozenset[str]) -> None:
        self._markers = markers
        self.token_bytes: Callable[[int], bytes] = cache(self._token_bytes)
        self._skipped: dict[str, list[tuple[int, str]]] = {}
        """By first character, since a vocabulary may have thousands and most stop strings can name none."""
        for token, name in self.special_tokens.items():
            if name not in markers:
                self._skipped.setdefault(name[:1], []).append((token, name))

    def _token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token adds to a text. It may hold part of a character."""
        if self.special_tokens.get(token) in self._markers:
            return self.spelling(token)
        # SentencePiece drops the space that opens a text, so the token is decoded behind another.
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:
            spelling = self.hf.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_LEVEL for letter in spelling):
                return bytes(_BYTE_LEVEL[letter] for letter in spelling)
        return text.encode()


def _encodes_in_backend(hf: Any) -> bool:
    """Whether the `tokenizers` library does all of the encoding. A few classes, such as Code Llama's, add to it."""
    from transformers import PreTrainedTokenizerFast

    if not isinstance(hf, PreTrainedTokenizerFast):
        return False
    subclasses = takewhile(lambda each: each is not PreTrainedTokenizerFast, type(hf).__mro__)
    return not any("encode" in name for each in subclasses for name in vars(each))


def _check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} holds the lone surrogate U+{ord(text[error.start]):04X}, which is not a character", param
        ) from None
