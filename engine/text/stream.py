"""Turns one request's tokens into text as they arrive, and ends the text at a stop string."""

import codecs
import re
from collections.abc import Callable, Sequence

from engine.protocol import FinishReason, Request
from engine.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_PARTIAL_CHARACTER = 3
_PLACEHOLDER = re.compile("[\ud800-\udfff]")


class TextStream:
    """An incremental detokenizer. Its text, tokens and finish reason do not depend on how tokens are grouped.

    It works on each token's bytes. `tokenizers.DecodeStream` cannot be flushed at the finish, and holds back a whole
    token that ends inside a character, which would let a stop string in that token match late.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        stop: Sequence[str],
        min_tokens: int = 0,
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
        include_stop: bool = False,
    ) -> None:
        """A stop string that one of the first `min_tokens` tokens completes is ignored."""
        self.tokens: list[int] = []
        """Up to and including the stop token, or the token that completed the stop string."""
        self.finish_reason: FinishReason | None = None
        self.matched_stop: str | None = None
        self._tokenizer = tokenizer
        self._min_tokens = min_tokens
        self._include_stop = include_stop
        self._released: list[str] = []
        self._held = ""

        self._token_bytes: Callable[[int], bytes] = tokenizer.token_bytes
        if not skip_special_tokens:
            self._token_bytes = tokenizer.shown_bytes if spaces_between_special_tokens else tokenizer.spelling

        # A skipped special token has no text, yet a stop string may name it. While searching, such a token is written
        # as a placeholder of two surrogates, which decoded text never holds, and so is its name in the stop string.
        self._placeholders: dict[int, str] = {}
        self._stops = {each: each for each in stop}
        """From the text to search for, to the stop string that it stands for."""
        if skip_special_tokens:
            self._stops |= {self._with_placeholders(each): each for each in stop}

        # A prompt of token ids may end inside a character that the output completes.
        prompt_decoder = _Utf8Decoder("replace")
        prompt_decoder.decode(b"".join(map(tokenizer.token_bytes, prompt[-_LONGEST_PARTIAL_CHARACTER:])))
        self._prompt_tail = prompt_decoder.getstate()[0]
        self._opening = b""
        self._decode: Callable[..., str] = self._decode_opening if self._prompt_tail else _Utf8Decoder("replace").decode

    @classmethod
    def for_request(cls, tokenizer: Tokenizer, request: Request) -> "TextStream":
        params = request.params
        return cls(
            tokenizer,
            request.prompt,
            params.stop,
            params.min_tokens,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens,
            include_stop=params.include_stop_str_in_output,
        )

    @property
    def stopped(self) -> bool:
        """Whether the model ended the text itself, with a stop token."""
        return self.finish_reason == "stop" and self.matched_stop is None

    @property
    def text(self) -> str:
        """All that `push` has returned."""
        return "".join(self._released)

    def push(self, tokens: Sequence[int], finish_reason: FinishReason | None = None) -> str:
        """Take more tokens and return the text that has become safe to send. After the finish, pushes are ignored."""
        if self.finish_reason is not None:
            return ""
        final = finish_reason is not None
        shown = tokens
        if finish_reason == "stop" and tokens and not self._include_stop and tokens[-1] not in self._placeholders:
            shown = tokens[:-1]
        kept = None
        if self._stops:
            text, kept = self._search(shown, final)
        else:
            text = self._decode(b"".join(map(self._token_bytes, shown)), final)
        self.tokens += tokens[:kept]
        self.finish_reason = finish_reason if self.matched_stop is None else "stop"
        ended_at_stop_token = finish_reason == "stop" and kept == len(tokens)
        if ended_at_stop_token and self.matched_stop == self._tokenizer.special_tokens.get(tokens[-1]):
            self.matched_stop = None  # the stop string only names the stop token, so the token is what is reported
        self._released.append(text)
        return text

    def _with_placeholders(self, stop: str) -> str:
        for token, name in self._tokenizer.skipped_tokens_in(stop):
            high, low = divmod(len(self._placeholders), 1024)
            placeholder = self._placeholders.setdefault(token, chr(0xD800 + high) + chr(0xDC00 + low))
            stop = stop.replace(name, placeholder)
        return stop

    def _decode_opening(self, data: bytes, final: bool = False) -> str:
        """Decode until it is known whether the output completes the prompt's last bytes. If not, they are dropped."""
        self._opening += data
        joined = self._prompt_tail + self._opening
        first = _Utf8Decoder("surrogateescape").decode(joined, final)[:1]
        if not first:
            return ""
        self._decode = _Utf8Decoder("replace").decode
        completed = not "\udc80" <= first <= "\udcff"
        return self._decode(joined if completed else self._opening, final)

    def _search(self, tokens: Sequence[int], final: bool) -> tuple[str, int | None]:
        """The text to release, and how many tokens to keep if a stop string cuts them short."""
        text = self._held
        exempt = self._min_tokens - len(self.tokens)
        for count, token in enumerate(tokens, 1):
            searched = len(text)
            text += self._placeholders.get(token) or self._decode(self._token_bytes(token))
            if count > exempt and (start := self._match(text, searched)) is not None:
                return self._cut(text, start), count
        if final:
            searched = len(text)
            text += self._decode(b"", True)
            start = self._match(text, searched) if len(tokens) > exempt else None
            return self._visible(text) if start is None else self._cut(text, start), None
        safe = min(start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return self._visible(text[:safe]), None

    def _match(self, text: str, searched: int) -> int | None:
        """Where the earliest stop string starts, given that none ends within the first `searched` characters."""
        earliest = None
        for pattern, stop in self._stops.items():
            start = text.find(pattern, max(0, searched - len(pattern) + 1))
            if start >= 0 and (earliest is None or start < earliest):
                earliest = start
                self.matched_stop = stop
        return earliest

    def _cut(self, text: str, start: int) -> str:
        """The last of the text, given that the matched stop string begins at `start`."""
        ending = self.matched_stop if self._include_stop else None
        return self._visible(text[:start]) + (ending or "")

    def _visible(self, text: str) -> str:
        return _PLACEHOLDER.sub("", text) if self._placeholders else text


def start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` begins with starts; `len(text)` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
