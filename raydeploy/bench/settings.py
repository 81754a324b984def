"""The flags of the two benchmarks."""

from dataclasses import dataclass, fields
from pathlib import Path

from engine.config import Settings, flag, setting
from engine.errors import ConfigError
from engine.sampling_params import SamplingParams
from raydeploy.bench.named_loads import LOADS
from raydeploy.settings import check_url

_SET_BY_A_LOAD = ("concurrency", "prompts", "requests", "max_tokens", "schema")


@dataclass(frozen=True, kw_only=True)
class BenchConfig(Settings):
    temperature: float = setting(0.0, "Sampling temperature; 0 is greedy.")
    top_p: float = setting(1.0, "Sample from the likeliest tokens whose probabilities add up to this.")
    json: str | None = setting(None, "Also write the settings and the results to this file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        SamplingParams(temperature=self.temperature, top_p=self.top_p)  # checks their ranges
        if self.json is not None and (Path(self.json).is_dir() or not Path(self.json).parent.is_dir()):
            raise ConfigError(f"--json {self.json} is not a file in a folder that exists")

    def _check_counts(self, name: str) -> None:
        if min(getattr(self, name), default=0) < 1:
            raise ConfigError(f"each of {flag(name)} must be at least 1")


@dataclass(frozen=True, kw_only=True)
class RoundsConfig(BenchConfig):
    batch_sizes: tuple[int, ...] = setting((1, 8, 32, 128), "Batch sizes to time.")
    prompt_tokens: int = setting(512, "Tokens in each random prompt.", minimum=1)
    in_process: bool = setting(False, "Run the scheduler and the shard in this process, not in Ray actors.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("batch_sizes")


@dataclass(frozen=True, kw_only=True)
class LoadConfig(BenchConfig):
    url: str = setting("http://127.0.0.1:8000", "The server's URL, with or without /v1.")
    model: str | None = setting(None, "Model to ask for. Default: the first that the server lists.")
    concurrency: tuple[int, ...] = setting((1, 8, 64), "Numbers of concurrent streams to measure.")
    prompts: tuple[str, ...] = setting(
        (), 'Files with one prompt per line: plain text, or JSON with a "prompt". Default: a few built-in ones.'
    )
    requests: int | None = setting(
        None, "Requests at each concurrency. Default: one per prompt, and at least 4 per stream.", minimum=1
    )
    max_tokens: int = setting(256, "Maximum tokens in a reply.", minimum=1)
    ignore_eos: bool = setting(False, "Ignore end-of-sequence tokens, so that every reply has --max-tokens.")
    completions: bool = setting(False, "Use /v1/completions, for a model with no chat template.")
    schema: str | None = setting(None, "A file with a JSON schema that every reply must follow.")
    loads: tuple[str, ...] = setting(
        (), f"Standard loads to run, each with its own streams and random prompts: any of {', '.join(LOADS)}."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("concurrency")
        if self.loads:
            self._check_loads()
        if self.requests is not None and self.requests < max(self.concurrency):
            raise ConfigError(f"--requests {self.requests} cannot keep {max(self.concurrency)} streams open")
        check_url(self.url)

    def _check_loads(self) -> None:
        for name in self.loads:
            if name not in LOADS:
                raise ConfigError(f"--loads cannot be {name!r}; use any of {', '.join(LOADS)}, with spaces between")
        for each in fields(self):
            if each.name in _SET_BY_A_LOAD and getattr(self, each.name) != each.default:
                raise ConfigError(f"each of --loads has its own {flag(each.name)}; leave out one of the two flags")
