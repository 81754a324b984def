"""A model's tokens in llguidance's form, and the one place where a grammar is compiled against them."""

import copy
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine.grammar import limits

_CAREFUL_CHARACTERS = 512
"""A mask uses only the first token of the text that is forced, so the rest of a long one is split the quick way."""
_BUDGET = LLParserLimits(
    step_lexer_fuel=limits.MASK_LEXER_FUEL,
    step_max_items=limits.MASK_PARSER_ITEMS,
    max_items_in_row=limits.PARSER_ITEMS_PER_ROW,
    max_lexer_states=limits.LEXER_STATES,
    verbose_errors=False,
)


def serialize_tokenizer(hf_tokenizer: Any) -> str:
    """The tokenizer.json of a transformers tokenizer, with its added tokens. Raises `ValueError` if it has none."""
    if not hasattr(hf_tokenizer, "backend_tokenizer"):
        raise ValueError("only tokenizers of the `tokenizers` library are supported")
    backend = copy.copy(hf_tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    return backend.to_str()


class Vocabulary:
    def __init__(self, tokenizer_json: str, eos_tokens: Sequence[int], size: int | None = None) -> None:
        """Takes up to a second. Raises `ValueError` if llguidance cannot read the tokenizer."""
        eos_token = list(eos_tokens) or None
        self._original = LLTokenizer(tokenizer_json, n_vocab=size, eos_token=eos_token, slices=[])
        exact = TokenizerWrapper(_ExactTokenizer(self._original))
        self.tokenizer = LLTokenizer(exact, eos_token=self._original.eos_tokens)

    def around_special_token(self, text: str) -> tuple[str, int, str] | None:
        """If the text holds one special token: the text before it, its id, and the text after it."""
        tokens = self._original.tokenize_str(text, parse_special=True)
        places = [place for place, token in enumerate(tokens) if self._original.is_special_token(token)]
        if len(places) != 1:
            return None
        (place,) = places
        before = self._original.decode_str(tokens[:place])
        after = self._original.decode_str(tokens[place + 1 :])
        return (before, tokens[place], after) if text.startswith(before) and text.endswith(after) else None

    def compile(self, grammar: str) -> LLMatcher:
        """A matcher under the work budget. If the grammar is at fault, the matcher is in its error state."""
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_BUDGET)
        matcher.compute_bitmask()  # llguidance puts off much of its work until the first mask
        return matcher

    def problem(self, grammar: str) -> str | None:
        """Why the grammar does not compile, in one line."""
        try:
            error = self.compile(grammar).get_error()
        except ValueError as invalid_json:
            error = str(invalid_json)
        if error.startswith("NoExtension"):
            return "nothing satisfies it"
        return " ".join(error.replace("<non-verbose/>", "").split()) or None

    def accepts(self, grammar: str, text: str) -> bool:
        matcher = self.compile(grammar)
        return matcher.consume_tokens(self.tokenizer.tokenize_str(text)) and matcher.is_accepting()


class _ExactTokenizer:
    """Gives tokens that spell exactly the text.

    Where a grammar leaves no choice of text, llguidance allows only the tokens that the tokenizer would split it into.
    The model's own tokenizer would turn the text "<|im_end|>" into the end token, and may normalize accents.
    """

    bos_token_id = None

    def __init__(self, original: LLTokenizer) -> None:
        self._original = original
        self.eos_token_id = original.eos_token
        self.tokens = [original.decode_bytes([token]) for token in range(original.vocab_size)]
        self.special_token_ids = [token for token in range(original.vocab_size) if original.is_special_token(token)]
        self._special = frozenset(self.special_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        whole = text.decode()
        opening = whole[:_CAREFUL_CHARACTERS]
        tokens = self._original.tokenize_str(opening)
        if self._special.isdisjoint(tokens) and self._original.decode_bytes(tokens) == opening.encode():
            return tokens + self._original.greedy_tokenize(whole[_CAREFUL_CHARACTERS:])
        return self._original.greedy_tokenize(whole)
