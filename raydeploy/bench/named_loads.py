"""The standard loads of `outrider bench serve --loads`. Their prompts are random token ids, so any weights will do."""

import random
from dataclasses import dataclass
from typing import NamedTuple

_TOKEN_IDS = range(1000, 32000)
"""Above most tokenizers' special tokens, and within the smallest vocabulary in common use."""


class BenchRequest(NamedTuple):
    source: str
    """The file or the load that it belongs to."""
    prompt: str | list[int]
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class NamedLoad:
    name: str
    streams: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    spread: float = 0.5
    """Both lengths are drawn uniformly, up to this fraction either way."""
    shared_tokens: int = 0
    """The length of a prefix that comes before every prompt."""

    def draw(self) -> list[BenchRequest]:
        """Every call gives the same lengths, so that runs compare, and new tokens, so that none is in a cache."""
        lengths = random.Random(self.name)
        tokens = random.Random()
        prefix = tokens.choices(_TOKEN_IDS, k=self.shared_tokens)
        requests = []
        for _ in range(self.requests):
            prompt = prefix + tokens.choices(_TOKEN_IDS, k=self._vary(self.prompt_tokens, lengths))
            requests.append(BenchRequest(self.name, prompt, self._vary(self.output_tokens, lengths)))
        return requests

    def _vary(self, length: int, rng: random.Random) -> int:
        return round(length * (1 + rng.uniform(-self.spread, self.spread)))


LOADS = {
    load.name: load
    for load in (
        NamedLoad(name="single", streams=1, requests=3, prompt_tokens=512, output_tokens=256, spread=0),
        NamedLoad(name="few", streams=8, requests=24, prompt_tokens=1024, output_tokens=256),
        NamedLoad(name="chat", streams=64, requests=192, prompt_tokens=1024, output_tokens=256),
        NamedLoad(name="long", streams=8, requests=16, prompt_tokens=8192, output_tokens=128, spread=0.2),
        NamedLoad(name="32k", streams=1, requests=2, prompt_tokens=32000, output_tokens=64, spread=0),
        NamedLoad(name="agent", streams=32, requests=96, prompt_tokens=256, output_tokens=128, shared_tokens=8192),
    )
}
