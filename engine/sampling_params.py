"""The public settings of one request."""

import math

import msgspec
from msgspec import Struct

from engine.errors import RequestError

MAX_LOGPROBS = 20
MAX_BIASES = 4096


class SamplingParams(Struct, frozen=True, kw_only=True):
    """How one request chooses its tokens and when it ends."""

    max_tokens: int | None = None
    """`None` runs to the end of the context. 0 prefills the prompt and generates nothing."""
    min_tokens: int = 0
    """No stop token is sampled until the output has this many tokens, unless a grammar allows nothing else."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit once for each time that it is in the output."""
    presence_penalty: float = 0.0
    """Subtracted once from the logit of each token in the output."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or the output."""
    logit_bias: dict[int, float] = {}
    grammar: str | None = None
    """An llguidance grammar that the output must follow."""
    logprobs: int | None = None
    """Report each output token's log-probability, and this many of the likeliest tokens at its position."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    stop: tuple[str, ...] = ()
    """Stop strings. The detokenizer matches them and aborts the request; the scheduler never reads them."""
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    """Keep the stop string, or the stop token, at the end of the text."""
    skip_special_tokens: bool = True
    """False writes special tokens, such as `<|im_start|>`, into the text."""
    spaces_between_special_tokens: bool = True
    """False drops any space that the tokenizer's decoder puts before such a token. Most put none."""
    speculate: bool = True
    """False generates one token per round, whatever the draft proposes."""
    learn: bool = True
    """False keeps the request out of what `--speculative-learn` trains on."""

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            msgspec.structs.force_setattr(self, "stop", (self.stop,))
        for field in _SAMPLING_FIELDS:
            value = getattr(self, field.name)
            if value is field.default or type(value) is field.type:
                continue  # nothing to convert, and this runs several times for each request
            try:
                msgspec.structs.force_setattr(self, field.name, msgspec.convert(value, field.type))
            except msgspec.ValidationError as error:
                raise RequestError(f"{field.name} has the wrong type: {error}", field.name) from None
        max_min_tokens = 2**30 if self.max_tokens is None else min(self.max_tokens, 2**30)
        bias = self.logit_bias
        for name, valid, expected in (
            ("max_tokens", self.max_tokens is None or 0 <= self.max_tokens < 2**63, "0 or more, and below 2**63"),
            ("min_tokens", 0 <= self.min_tokens <= max_min_tokens, "between 0 and max_tokens"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", -1 <= self.top_k < 2**31, "a count below 2**31, or 0 or -1 for no limit"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("seed", self.seed is None or -(2**63) <= self.seed < 2**64, "a 64-bit integer"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "between -2 and 2"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "between -2 and 2"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "between 0.01 and 100"),
            ("logit_bias", len(bias) <= MAX_BIASES, f"at most {MAX_BIASES} entries"),
            ("logit_bias", all(0 <= token < 2**31 for token in bias), "keyed by token ids"),
            ("logit_bias", all(-100 <= value <= 100 for value in bias.values()), "between -100 and 100"),
            ("ignore_eos", not (self.ignore_eos and self.grammar is not None), "false when there is a grammar"),
            ("logprobs", 0 <= (self.logprobs or 0) <= MAX_LOGPROBS, f"between 0 and {MAX_LOGPROBS}"),
            ("prompt_logprobs", 0 <= (self.prompt_logprobs or 0) <= MAX_LOGPROBS, f"between 0 and {MAX_LOGPROBS}"),
            ("stop", all(self.stop), "free of empty strings"),
            ("stop_token_ids", all(0 <= token < 2**31 for token in self.stop_token_ids), "a list of token ids"),
        ):
            if not valid:
                raise RequestError(f"{name} must be {expected}, not {getattr(self, name)!r:.80}", name)


_SAMPLING_FIELDS = msgspec.structs.fields(SamplingParams)
