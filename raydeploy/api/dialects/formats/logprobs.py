"""Log-probabilities in the forms of chat, of completions and of SGLang."""

import codecs
from collections.abc import Iterable, Sequence

from engine.protocol import Logprobs
from engine.text import Tokenizer
from raydeploy.api.dialects.shapes import Candidate, ChatLogprobs, ChosenToken, Scored, TextLogprobs

_LOWEST = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def for_chat(tokenizer: Tokenizer, tokens: Sequence[int], scores: Sequence[Logprobs]) -> ChatLogprobs:
    def fields(token: int, value: float) -> tuple[str, float, list[int]]:
        return _name(tokenizer, token), max(value, _LOWEST), list(tokenizer.spelling(token))

    return ChatLogprobs(
        [
            ChosenToken(*fields(token, score.chosen), [Candidate(*fields(*each)) for each in score.top])
            for token, score in zip(tokens, scores, strict=True)
        ]
    )


def for_text(
    tokenizer: Tokenizer, tokens: Sequence[int], scores: Sequence[Logprobs | None], offsets: list[int]
) -> TextLogprobs:
    result = TextLogprobs([_name(tokenizer, token) for token in tokens], [], [], offsets)
    for token, score in zip(tokens, scores, strict=True):
        top: dict[str, float] = {}
        for each, value in (*score.top, (token, score.chosen)) if score else ():
            top.setdefault(_name(tokenizer, each), max(value, _LOWEST))
        result.token_logprobs.append(max(score.chosen, _LOWEST) if score else None)
        result.top_logprobs.append(top or None)
    return result


def for_sglang(
    tokenizer: Tokenizer, tokens: Sequence[int], scores: Sequence[Logprobs | None], with_text: bool
) -> tuple[list[Scored], list[list[Scored] | None]]:
    """The tokens' own, and the likeliest at each place."""

    def scored(token: int, value: float | None) -> Scored:
        return value and max(value, _LOWEST), token, _name(tokenizer, token) if with_text else None

    chosen = [scored(token, score.chosen if score else None) for token, score in zip(tokens, scores, strict=True)]
    return chosen, [[scored(*each) for each in score.top] if score else None for score in scores]


class Offsets:
    """Where each token starts in the text of a choice, in characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decode = _Utf8Decoder("replace").decode
        self._at = 0

    def of_prompt(self, tokens: Iterable[int], text: str) -> list[int]:
        """The text lacks what the tokenizer added, such as an opening token or the space before the first word."""
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            piece = self._decode(self._tokenizer.spelling(token))
            self._at += next((len(each) for each in (piece, piece.lstrip()) if text.startswith(each, self._at)), 0)
        self._at = len(text)
        return offsets

    def of_output(self, tokens: Iterable[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            self._at += len(self._decode(self._tokenizer.token_bytes(token)))
        return offsets


def spell(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    """The text of a prompt of token ids, less an unfinished last character, which the output's text will open with."""
    return _Utf8Decoder("replace").decode(b"".join(map(tokenizer.spelling, tokens)))


def _name(tokenizer: Tokenizer, token: int) -> str:
    """Part of a character is written as OpenAI writes it, so that no two such tokens have one name."""
    spelling = tokenizer.spelling(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
