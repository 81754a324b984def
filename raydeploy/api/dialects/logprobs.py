"""What the dialects share in reporting tokens: their names, their log-probabilities and their places in the text."""

import codecs
from collections.abc import Iterable

from engine.protocol import Logprobs
from engine.text import Tokenizer
from raydeploy.api.client.generation import Generation

_LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """A token that holds part of a character is named by its bytes, as OpenAI does, so that names stay distinct."""
    spelling = tokenizer.spelling(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def prompt_scores(choice: Generation, top: int) -> tuple[list[int], list[Logprobs | None]]:
    """The prompt's tokens, and their scores with the `top` likeliest alternatives.

    The first token has no score. If the request was aborted during its prefill, only that token is returned.
    """
    scores = [None, *(Logprobs(score.chosen, score.top[:top]) for score in choice.prompt_logprobs)]
    return choice.request.prompt[: len(scores)], scores


def spell(tokenizer: Tokenizer, tokens: Iterable[int]) -> str:
    """The text of a prompt of token ids. An unfinished last character is left for the output's text to complete."""
    return _Utf8Decoder("replace").decode(b"".join(map(tokenizer.spelling, tokens)))


class TextOffsets:
    """Tracks where each token starts in the text of one choice, in characters."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._output_bytes = tokenizer.token_bytes if skip_special_tokens else tokenizer.spelling
        self._decode = _Utf8Decoder("replace").decode
        self._position = 0

    def of_prompt(self, tokens: Iterable[int], text: str) -> list[int]:
        """`text` lacks whatever the tokenizer added, such as a BOS token or a space before the first word."""
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            piece = self._decode(self._tokenizer.spelling(token))
            for candidate in (piece, piece.lstrip()):
                if text.startswith(candidate, self._position):
                    self._position += len(candidate)
                    break
        self._position = len(text)
        return offsets

    def of_output(self, tokens: Iterable[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            self._position += len(self._decode(self._output_bytes(token)))
        return offsets
