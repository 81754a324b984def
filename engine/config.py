"""Frozen settings. Each field is at once a keyword of `LLM`, a command-line flag and a key of Serve's `args`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from engine.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_DRAFT_LENGTH = 4
MAX_VERIFY_ROWS = 64
"""A row's ancestors are the bits of one integer."""


def setting(
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    choices: tuple[str, ...] = (),
    minimum: float | None = None,
) -> Any:
    """Declare a field together with what its flag and its validation need."""
    return field(default=default, metadata={"help": help, "aliases": aliases, "choices": choices, "minimum": minimum})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks every field's type, choices and minimum. Choices are read in any case."""

    def __post_init__(self) -> None:
        for each in fields(self):
            given = getattr(self, each.name)
            try:
                value = msgspec.convert(given, each.type)
            except msgspec.ValidationError as error:
                raise ConfigError(f"{flag(each.name)} cannot be {given!r}: {error}") from None
            choices, minimum = each.metadata["choices"], each.metadata["minimum"]
            if value is not None and choices:
                value = value.lower()
                if value not in choices:
                    raise ConfigError(f"{flag(each.name)} cannot be {given!r}; use one of {', '.join(choices)}")
            if value is not None and minimum is not None and not value >= minimum:
                raise ConfigError(f"{flag(each.name)} must be at least {minimum}, not {given}")
            object.__setattr__(self, each.name, value)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """Everything that one engine needs to know. `None` leaves the choice to the engine."""

    model: str = setting(DEFAULT_MODEL, "Hugging Face name or folder of the model.", aliases=("model_path",))
    dtype: str = setting(
        "auto",
        "Type of weights and KV. auto: the checkpoint's 16-bit type on a GPU, float32 on a CPU.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    device: str = setting("auto", "auto takes a GPU if there is one.", choices=("auto", "cuda", "cpu"))
    context_length: int | None = setting(
        None, "Most tokens of prompt plus output. Default: the model's own limit, if the KV pool holds it.", minimum=2
    )
    load_format: str = setting(
        "auto", "dummy makes random weights from config.json alone, for timing.", choices=("auto", "dummy")
    )
    attention_backend: str = setting(
        "auto",
        "Attention kernels on a GPU. flash is FlashAttention 3 from the vllm package. auto: the faster for each step.",
        choices=("auto", "triton", "flash"),
    )
    disable_cuda_graph: bool = setting(False, "Launch kernels one by one, for debugging.")

    chat_template: str | None = setting(
        None, "A Jinja file, or its text, that turns messages into a prompt. Default: the model's own."
    )
    tool_call_parser: str | None = setting(
        None, "Format of the model's tool calls, such as hermes or qwen3_coder. Default: from the chat template."
    )
    reasoning_parser: str | None = setting(
        None, "Format of the model's reasoning, such as qwen3 or deepseek-r1. Default: from the chat template."
    )

    speculative_algorithm: str | None = setting(
        None,
        "Draft method. Default: that of the draft given, mtp if the model has that head, eagle3 for the default model.",
        choices=("none", "eagle", "eagle3", "dflash", "mtp", "nextn", "ngram"),
    )
    speculative_draft_model_path: str | None = setting(
        None, "Hugging Face name or folder of the draft.", aliases=("speculative_draft_model",)
    )
    speculative_num_steps: int | None = setting(
        None,
        f"Most tokens drafted in a row. Default: {DEFAULT_DRAFT_LENGTH} for EAGLE and MTP, "
        "7 for ngram, a block for DFlash.",
        minimum=1,
    )
    speculative_eagle_topk: int = setting(
        1, "Children of each EAGLE draft token; above 1, drafts form a tree.", minimum=1
    )
    speculative_num_draft_tokens: int | None = setting(
        None,
        "Most rows verified a round, counting the root. Default: steps + 1, or steps x topk for a tree.",
        minimum=2,
    )
    speculative_adaptive: bool = setting(True, "Verify fewer drafts, down to none, whenever that is faster.")
    speculative_taps: tuple[int, ...] | None = setting(
        None, "Target layers whose inputs the draft reads. Default: from the draft's config."
    )

    tp_size: int = setting(1, "Ranks that one engine is split over.", aliases=("tp",), minimum=1)
    dp_size: int = setting(
        1, "Independent engines; with --enable-dp-attention, groups within one engine.", aliases=("dp",), minimum=1
    )
    enable_dp_attention: bool = setting(
        False, "Cut the ranks into --dp-size groups, each with its own requests and KV. MLPs still span all ranks."
    )
    attn_dp_size: int | None = setting(
        None, "The number of such groups, given directly; --dp-size then counts engines.", minimum=1
    )
    ep_size: int = setting(1, "Shares that the experts are dealt into. The ranks of a share split each one.", minimum=1)

    mem_fraction_static: float = setting(0.85, "Share of the GPU's memory for weights, KV and working space.")
    max_total_tokens: int | None = setting(
        None, "Most tokens in a group's KV pool. Default: sized from free memory.", minimum=1
    )
    page_size: int = setting(16, "Tokens in a KV page, a power of two.", minimum=1)
    chunked_prefill_size: int | None = setting(
        None,
        "Most prompt tokens that a group runs in a step; -1 for no limit. "
        "Default: 8192 on a GPU and 512 on a CPU, shared among the groups.",
    )
    max_running_requests: int = setting(128, "Most requests in one round, shared among the groups.", minimum=1)
    max_queued_requests: int = setting(1024, "Most requests waiting beyond those; more are refused.", minimum=0)
    waiting_timeout: float | None = setting(
        None, "Seconds that a request may wait for its first step. Default: no limit.", minimum=0.001
    )
    running_timeout: float | None = setting(
        None, "Seconds that a request may take from its first step. Default: no limit.", minimum=0.001
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.speculative_algorithm == "nextn":  # SGLang's name for it
            object.__setattr__(self, "speculative_algorithm", "mtp")
        if not self.model.strip():
            raise ConfigError("--model is empty; give a Hugging Face name or a folder")
        if not 0 < self.mem_fraction_static <= 1:
            raise ConfigError(f"--mem-fraction-static must be above 0 and at most 1, not {self.mem_fraction_static}")
        if self.page_size & (self.page_size - 1):
            raise ConfigError(f"--page-size must be a power of two, not {self.page_size}")
        if (chunk := self.chunked_prefill_size) is not None and chunk < 1 and chunk != -1:
            raise ConfigError(f"--chunked-prefill-size must be positive, or -1 for no limit, not {chunk}")
        steps, rows = self.speculative_num_steps, self.speculative_num_draft_tokens
        if max(1 + (steps or 0), rows or 0) > MAX_VERIFY_ROWS:
            raise ConfigError(
                f"--speculative-num-draft-tokens can be at most {MAX_VERIFY_ROWS}, and --speculative-num-steps one less"
            )
        if self.speculative_eagle_topk == 1 and steps is not None and rows is not None and rows != steps + 1:
            raise ConfigError(
                f"a chain of --speculative-num-steps {steps} verifies {steps + 1} rows, "
                f"not --speculative-num-draft-tokens {rows}; give just one of the two"
            )
        if self.speculative_algorithm in ("none", "mtp", "ngram") and self.speculative_draft_model_path is not None:
            raise ConfigError(
                f"--speculative-algorithm {self.speculative_algorithm} takes no --speculative-draft-model-path; "
                "drop one of them"
            )
        self._check_ranks()

    def _check_ranks(self) -> None:
        if self.enable_dp_attention and self.attn_dp_size is not None:
            raise ConfigError("--attn-dp-size and --enable-dp-attention both set the groups; drop one of them")
        if self.enable_dp_attention and self.dp_size == 1:
            raise ConfigError("--enable-dp-attention needs the number of groups: give a --dp-size above 1")
        for name, size in ("attn_dp_size" if self.attn_dp_size else "dp_size", self.groups), ("ep_size", self.ep_size):
            if self.tp_size % size:
                raise ConfigError(
                    f"{flag(name)} {size} must divide --tp-size {self.tp_size}, which counts all ranks of the engine; "
                    f"use --tp-size {math.lcm(self.tp_size, size)}"
                )

    @property
    def groups(self) -> int:
        return self.dp_size if self.enable_dp_attention else self.attn_dp_size or 1

    @property
    def group_size(self) -> int:
        return self.tp_size // self.groups

    @property
    def group_requests(self) -> int:
        return -(-self.max_running_requests // self.groups)

    @property
    def capacity(self) -> int:
        return self.max_running_requests + self.max_queued_requests

    @property
    def engines(self) -> int:
        return 1 if self.enable_dp_attention else self.dp_size

    @property
    def asks_for_speculation(self) -> bool:
        sizes = self.speculative_num_steps, self.speculative_num_draft_tokens, self.speculative_eagle_topk > 1
        return self.speculative_algorithm != "none" and any((self.speculative_algorithm, self.speculative_taps, *sizes))

    def chain_length(self, default: int) -> int:
        """The most drafts a round, for a method that proposes a chain."""
        if self.speculative_eagle_topk != 1:
            raise ConfigError("only eagle and eagle3 drafts form trees; drop --speculative-eagle-topk")
        if self.speculative_num_draft_tokens is not None:
            return self.speculative_num_draft_tokens - 1
        return self.speculative_num_steps or default
