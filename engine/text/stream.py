"""Turns one request's tokens into text as they arrive, and ends it at a stop string."""

import codecs
from collections.abc import Callable, Sequence

from engine.protocol import FinishReason
from engine.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_PARTIAL_CHARACTER = 3


class TextStream:
    """The text, the kept tokens and the finish are the same however the tokens are grouped into pushes.

    It works on each token's bytes. `tokenizers.DecodeStream` cannot be flushed at the finish, and holds back a whole
    token that ends inside a character, which would let a stop string in that token match late.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: Sequence[str], min_tokens: int = 0) -> None:
        """A stop string that one of the first `min_tokens` tokens completes is passed over."""
        self.tokens: list[int] = []
        """Up to and including the stop token, or the token that completed the stop string."""
        self.finish_reason: FinishReason | None = None
        self.matched_stop: str | None = None
        self._token_bytes = tokenizer.token_bytes
        self._stop = tuple(stop)
        self._min_tokens = min_tokens
        self._released: list[str] = []
        self._held = ""
        # A prompt of token ids may end inside a character that the output completes.
        ending = _Utf8Decoder("replace")
        ending.decode(b"".join(map(self._token_bytes, prompt[-_LONGEST_PARTIAL_CHARACTER:])))
        self._begun, self._opening = ending.getstate()[0], b""
        self._decode: Callable[..., str] = self._decode_opening if self._begun else _Utf8Decoder("replace").decode

    @property
    def text(self) -> str:
        """All that `push` has returned."""
        return "".join(self._released)

    def push(self, tokens: Sequence[int], finish_reason: FinishReason | None = None) -> str:
        """Take more tokens and return the text that has become safe to send. After the finish, pushes are ignored."""
        if self.finish_reason is not None:
            return ""
        shown = tokens[:-1] if finish_reason == "stop" else tokens
        final = finish_reason is not None
        if self._stop:
            text, kept = self._search(shown, final)
        else:
            text, kept = self._decode(b"".join(map(self._token_bytes, shown)), final), None
        self.tokens += tokens[:kept]
        self.finish_reason = finish_reason if self.matched_stop is None else "stop"
        self._released.append(text)
        return text

    def _decode_opening(self, data: bytes, final: bool = False) -> str:
        """Until it is known whether the output completes the prompt's last bytes. If not, they are no part of it."""
        self._opening += data
        joined = self._begun + self._opening
        if not (first := _Utf8Decoder("surrogateescape").decode(joined, final)[:1]):
            return ""
        self._decode = _Utf8Decoder("replace").decode
        return self._decode(self._opening if "\udc80" <= first <= "\udcff" else joined, final)

    def _search(self, tokens: Sequence[int], final: bool) -> tuple[str, int | None]:
        """The text to release, and how many tokens to keep if a stop string cuts them short."""
        text, exempt = self._held, self._min_tokens - len(self.tokens)
        for count, token in enumerate(tokens, 1):
            searched = len(text)
            text += self._decode(self._token_bytes(token))
            if count > exempt and (start := self._match(text, searched)) is not None:
                return text[:start], count
        if final:
            searched = len(text)
            text += self._decode(b"", True)
            return text[: self._match(text, searched) if len(tokens) > exempt else None], None
        safe = min(start_of_partial_match(text, stop) for stop in self._stop)
        self._held = text[safe:]
        return text[:safe], None

    def _match(self, text: str, searched: int) -> int | None:
        """Where the earliest stop string starts, given that none ends within the first `searched` characters."""
        earliest = None
        for stop in self._stop:
            start = text.find(stop, max(0, searched - len(stop) + 1))
            if start >= 0 and (earliest is None or start < earliest):
                earliest, self.matched_stop = start, stop
        return earliest


def start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` begins with starts; `len(text)` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
