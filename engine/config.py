"""The engine's settings. Each field is a keyword of `LLM`, a command-line flag and a key of Serve's `args`."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import msgspec

from engine.draft_methods import ALGORITHM_NAMES, takes_checkpoint
from engine.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_DRAFT_LENGTH = 4
DEFAULT_RUNNING_REQUESTS = 128
DEFAULT_WINDOW_RATIO = 0.25
MAX_VERIFY_ROWS = 64
"""The tree attention mask stores each draft token's ancestors as the bits of one 64-bit integer."""
MAX_SUFFIX_MATCH = 64
_MAX_SUFFIX_HISTORY = 1 << 20


class Default(int):
    """A default that the engine may lower to fit in memory. Once the user gives the same number, it may not."""

    def __deepcopy__(self, memo: dict[int, Any]) -> int:
        """`dataclasses.asdict` deep-copies each field. YAML and msgspec can encode its result only with a plain int."""
        return int(self)


def setting(
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    choices: tuple[str, ...] = (),
    minimum: float | None = None,
    hashable: bool = True,
) -> Any:
    """Declare a settings field, with its help text, its other spellings and its valid values."""
    metadata = {"help": help, "aliases": aliases, "choices": choices, "minimum": minimum}
    return field(default=default, hash=hashable, metadata=metadata)


def flag(name: str) -> str:
    """The command-line spelling of a field: `--tp-size` for `tp_size`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Base class that checks each field's type, choices and minimum. Choices are case-insensitive."""

    def __post_init__(self) -> None:
        for each in fields(self):
            given = getattr(self, each.name)
            if isinstance(given, Default):
                continue
            try:
                value = msgspec.convert(given, each.type)
            except msgspec.ValidationError as error:
                raise ConfigError(f"{flag(each.name)} cannot be {given!r}: {error}") from None
            choices = each.metadata["choices"]
            minimum = each.metadata["minimum"]
            if value is not None and choices:
                value = value.lower()
                if value not in choices:
                    raise ConfigError(f"{flag(each.name)} cannot be {given!r}; use one of {', '.join(choices)}")
            if value is not None and minimum is not None and not value >= minimum:
                raise ConfigError(f"{flag(each.name)} must be at least {minimum}, not {given}")
            object.__setattr__(self, each.name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Settings are frozen, so they are their own copy, and a `Default` stays one."""
        return self

    def as_json(self) -> dict[str, Any]:
        """The fields, as values that any JSON encoder takes."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """The settings of one engine. `None` means that the engine chooses the value."""

    model: str = setting(DEFAULT_MODEL, "Hugging Face name or folder of the model.", aliases=("model_path",))
    revision: str | None = setting(None, "Branch, tag or commit of the model on Hugging Face. Default: main.")
    hf_overrides: Mapping[str, Any] | None = setting(
        None, "A JSON object whose keys replace those of the model's config.json.", hashable=False
    )
    dtype: str = setting(
        "auto",
        "Data type of weights and activations. auto is the checkpoint's 16-bit type on a GPU, float32 on a CPU.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    quantization: str | None = setting(
        None,
        "fp8 quantises a 16-bit model's linear layers as they load. A quantised checkpoint needs no flag; "
        "for one, this only checks that it has the format named.",
        choices=("fp8", "awq", "gptq", "compressed-tensors", "modelopt", "mxfp4"),
    )
    kv_cache_dtype: str = setting(
        "auto",
        "Data type of the KV cache. auto is --dtype. fp8_e4m3 fits twice the tokens of a 16-bit cache, and uses the "
        "checkpoint's KV scales if it has any.",
        choices=("auto", "fp8_e4m3"),
    )
    device: str = setting(
        "auto", "Where the model runs. auto uses a GPU if there is one.", choices=("auto", "cuda", "cpu")
    )
    context_length: int | None = setting(
        None,
        "Maximum tokens of prompt plus output. Default: the model's limit, if the KV cache can hold it.",
        minimum=2,
    )
    load_format: str = setting(
        "auto", "dummy uses random weights and needs only config.json, for benchmarks.", choices=("auto", "dummy")
    )
    attention_backend: str = setting(
        "auto",
        "Attention kernels on a GPU. flash is FlashAttention 3, from the vllm package. "
        "auto picks the faster one for each step.",
        choices=("auto", "triton", "flash"),
    )
    disable_cuda_graph: bool = setting(False, "Run without CUDA graphs, for debugging.")
    seed: int | None = setting(
        None, "Seed for requests that bring none, so that a run can be repeated. Default: a random one.", minimum=0
    )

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
        "Speculative decoding method. eagle without a draft model uses the model's MTP head. "
        "Default: the draft model's method; else mtp if the model has an MTP head; dflash for the default model.",
        choices=tuple(ALGORITHM_NAMES),
    )
    speculative_draft_model_path: str | None = setting(
        None, "Hugging Face name or folder of the draft model.", aliases=("speculative_draft_model",)
    )
    speculative_num_steps: int | None = setting(
        None,
        f"Maximum draft length. Default: {DEFAULT_DRAFT_LENGTH} for EAGLE and MTP, 7 for ngram, 15 for suffix, "
        "one block for DFlash and DSpark.",
        minimum=1,
    )
    speculative_eagle_topk: int = setting(
        1,
        "Candidates that are kept at each draft step. Above 1, an EAGLE, DFlash or DSpark draft is a tree.",
        minimum=1,
    )
    speculative_num_draft_tokens: int | None = setting(
        None,
        "Maximum tokens verified per request in a round, including the last accepted token. "
        "Default: steps + 1, or steps x topk for a tree.",
        minimum=2,
    )
    speculative_adaptive: bool = setting(True, "Shorten the draft, down to zero tokens, whenever that is faster.")
    speculative_suffix_min_match: int = setting(
        0,
        "Let an earlier match of at least this many of a request's last tokens stand in for the draft model. 0 is off.",
        minimum=0,
    )
    speculative_suffix_history: int = setting(
        0,
        "Tokens of earlier replies that suffix drafts also search, from requests with the same non-empty cache_salt.",
        minimum=0,
    )
    speculative_taps: tuple[int, ...] | None = setting(
        None, "Target layers whose inputs are the draft's auxiliary hidden states. Default: from the draft's config."
    )
    speculative_learn: bool = setting(
        False,
        "Train the draft on the requests that are served, or make one if the model has none. "
        "The draft may then hold traces of their text.",
    )
    speculative_learn_dir: str | None = setting(
        None, "Directory in which learned drafts are saved, and from which engines start. Default: none is saved."
    )
    speculative_learn_inherit: bool = setting(
        False, "Start from the saved draft even if it was learned from other weights, as a weight update does."
    )
    speculative_learn_share: float | None = setting(
        None,
        "Share of the time that learning may take while requests run. 1 is no limit. "
        "Default: 0.05 on a GPU; on a CPU 0, so that it learns only while idle.",
    )
    speculative_learn_tokens: int | None = setting(
        None,
        "Recent tokens that learning keeps, with their hidden states. "
        "Default: 262144 on a GPU and 65536 on a CPU, or what fits in 2 GiB.",
        minimum=8192,
    )

    tp_size: int = setting(
        1, "Tensor parallel size: the total number of ranks in one engine.", aliases=("tp",), minimum=1
    )
    dp_size: int = setting(
        1,
        "Number of independent engines. With --enable-dp-attention, the number of attention groups in one engine.",
        aliases=("dp",),
        minimum=1,
    )
    enable_dp_attention: bool = setting(
        False,
        "Split the ranks into --dp-size attention groups, each with its own requests and KV cache. "
        "MLPs still span all ranks.",
    )
    attn_dp_size: int | None = setting(
        None,
        "Number of attention groups, as an alternative to --enable-dp-attention. --dp-size then counts engines.",
        minimum=1,
    )
    ep_size: int = setting(1, "Expert parallel size. Each expert is split over --tp-size / --ep-size ranks.", minimum=1)

    mem_fraction_static: float = setting(0.85, "Fraction of GPU memory for the weights, the KV cache and activations.")
    max_total_tokens: int | None = setting(
        None,
        "Maximum size of each attention group's KV cache, in tokens. Default: what fits in free memory.",
        minimum=1,
    )
    swa_full_tokens_ratio: float | None = setting(
        None,
        "Size of the sliding-window layers' KV cache, as a fraction of the other layers'. "
        "With 1, all layers share their pages, and none is freed before its request ends. "
        f"Default: {DEFAULT_WINDOW_RATIO}, or with --max-total-tokens enough for every running request's window.",
    )
    page_size: int = setting(16, "Tokens per KV cache page. Must be a power of two.", minimum=1)
    chunked_prefill_size: int | None = setting(
        None,
        "Maximum prompt tokens that an attention group prefills in one step, or -1 for no limit. "
        "Default: 8192 on a GPU and 512 on a CPU, divided among the groups, or less if memory is short.",
    )
    max_running_requests: int = setting(
        Default(DEFAULT_RUNNING_REQUESTS),
        "Maximum running requests per engine, divided among its attention groups. "
        f"Default: {DEFAULT_RUNNING_REQUESTS}, or fewer if memory is short.",
        minimum=1,
    )
    max_queued_requests: int = setting(
        1024, "Maximum waiting requests per engine. Further ones are refused.", minimum=0
    )
    disable_radix_cache: bool = setting(False, "Turn the prefix cache off, so that every prompt is computed in full.")
    enable_priority_scheduling: bool = setting(
        False, "Run requests with a higher `priority` first, preempting lower ones when there is no room."
    )
    schedule_low_priority_values_first: bool = setting(
        False, "With --enable-priority-scheduling, run lower values first, as vLLM does."
    )
    waiting_timeout: float | None = setting(
        None, "Seconds that a request may wait in the queue. Default: no limit.", minimum=0.001
    )
    running_timeout: float | None = setting(
        None, "Seconds that a request may run after leaving the queue. Default: no limit.", minimum=0.001
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.speculative_algorithm is not None:
            object.__setattr__(self, "speculative_algorithm", ALGORITHM_NAMES[self.speculative_algorithm])
        if not self.model.strip():
            raise ConfigError("--model is empty; give a Hugging Face name or a folder")
        if self.revision is not None and not self.revision.strip():
            raise ConfigError("--revision is empty; give a branch, tag or commit, or drop the flag")
        if not 0 < self.mem_fraction_static <= 1:
            raise ConfigError(f"--mem-fraction-static must be above 0 and at most 1, not {self.mem_fraction_static}")
        if self.swa_full_tokens_ratio is not None and not 0 < self.swa_full_tokens_ratio <= 1:
            raise ConfigError(
                f"--swa-full-tokens-ratio must be above 0 and at most 1, not {self.swa_full_tokens_ratio}"
            )
        if self.page_size.bit_count() != 1:
            raise ConfigError(f"--page-size must be a power of two, not {self.page_size}")
        chunk_size = self.chunked_prefill_size
        if chunk_size is not None and chunk_size < 1 and chunk_size != -1:
            raise ConfigError(f"--chunked-prefill-size must be positive, or -1 for no limit, not {chunk_size}")
        self._check_speculation()
        self._check_suffix_drafts()
        self._check_learning()
        if self.schedule_low_priority_values_first and not self.enable_priority_scheduling:
            raise ConfigError("--schedule-low-priority-values-first needs --enable-priority-scheduling; add it")
        self._check_ranks()

    def _check_speculation(self) -> None:
        steps = self.speculative_num_steps
        rows = self.speculative_num_draft_tokens
        if max(1 + (steps or 0), rows or 0) > MAX_VERIFY_ROWS:
            raise ConfigError(
                f"--speculative-num-draft-tokens can be at most {MAX_VERIFY_ROWS}, and --speculative-num-steps one less"
            )
        if self.speculative_eagle_topk == 1 and steps is not None and rows is not None and rows != steps + 1:
            raise ConfigError(
                f"a chain of --speculative-num-steps {steps} verifies {steps + 1} rows, "
                f"not --speculative-num-draft-tokens {rows}; give just one of the two"
            )
        algorithm = self.speculative_algorithm
        if algorithm is not None and not takes_checkpoint(algorithm) and self.speculative_draft_model_path is not None:
            raise ConfigError(
                f"--speculative-algorithm {self.speculative_algorithm} takes no --speculative-draft-model-path; "
                "drop one of them"
            )

    def _check_suffix_drafts(self) -> None:
        limits = {"speculative_suffix_min_match": MAX_SUFFIX_MATCH, "speculative_suffix_history": _MAX_SUFFIX_HISTORY}
        for name, limit in limits.items():
            if getattr(self, name) > limit:
                raise ConfigError(f"{flag(name)} can be at most {limit}, not {getattr(self, name)}")
        algorithm = self.speculative_algorithm
        if self.speculative_suffix_min_match and algorithm in ("none", "ngram", "suffix"):
            raise ConfigError(
                f"--speculative-suffix-min-match needs a draft model to stand in for, and {algorithm} has none; "
                "drop it, or change --speculative-algorithm"
            )
        if self.speculative_suffix_history and algorithm != "suffix" and not self.speculative_suffix_min_match:
            raise ConfigError(
                "--speculative-suffix-history needs suffix drafts; "
                "add --speculative-algorithm suffix or --speculative-suffix-min-match"
            )

    def _check_learning(self) -> None:
        for name in ("speculative_learn_dir", "speculative_learn_share", "speculative_learn_tokens"):
            if getattr(self, name) is not None and not self.speculative_learn:
                raise ConfigError(f"{flag(name)} needs --speculative-learn; add it")
        if self.speculative_learn and self.speculative_algorithm == "none":
            raise ConfigError("--speculative-learn trains a draft, which --speculative-algorithm none turns off")
        if self.speculative_learn_dir is not None and not self.speculative_learn_dir.strip():
            raise ConfigError("--speculative-learn-dir is empty; give a directory, or drop the flag")
        if self.speculative_learn_inherit and self.speculative_learn_dir is None:
            raise ConfigError("--speculative-learn-inherit needs --speculative-learn-dir; add it")
        if self.speculative_learn_dir is not None and self.load_format == "dummy":
            raise ConfigError("a draft for --load-format dummy is not worth saving; drop --speculative-learn-dir")
        if self.speculative_learn_share is not None and not 0 <= self.speculative_learn_share <= 1:
            raise ConfigError(f"--speculative-learn-share must be from 0 to 1, not {self.speculative_learn_share}")

    def _check_ranks(self) -> None:
        if self.enable_dp_attention and self.attn_dp_size is not None:
            raise ConfigError("--attn-dp-size and --enable-dp-attention both set the groups; drop one of them")
        if self.enable_dp_attention and self.dp_size == 1:
            raise ConfigError("--enable-dp-attention needs the number of groups: give a --dp-size above 1")
        groups_setting = "attn_dp_size" if self.attn_dp_size else "dp_size"
        divisors = {groups_setting: self.groups, "ep_size": self.ep_size}
        for name, size in divisors.items():
            if self.tp_size % size:
                raise ConfigError(
                    f"{flag(name)} {size} must divide --tp-size {self.tp_size}, which counts all ranks of the engine; "
                    f"use --tp-size {math.lcm(self.tp_size, size)}"
                )

    @property
    def groups(self) -> int:
        """The number of attention groups in the engine. It is 1 without DP attention."""
        return self.dp_size if self.enable_dp_attention else self.attn_dp_size or 1

    @property
    def group_size(self) -> int:
        """The number of ranks in each attention group."""
        return self.tp_size // self.groups

    @property
    def group_requests(self) -> int:
        """The maximum number of running requests in each attention group."""
        return math.ceil(self.max_running_requests / self.groups)

    @property
    def capacity(self) -> int:
        """How many requests the engine holds, running and waiting."""
        return self.max_running_requests + self.max_queued_requests

    @property
    def engines(self) -> int:
        """The number of independent engines that --dp-size asks for."""
        return 1 if self.enable_dp_attention else self.dp_size

    @property
    def asks_for_speculation(self) -> bool:
        """Whether some setting would have no effect without a draft."""
        if self.speculative_algorithm is not None:
            return self.speculative_algorithm != "none"
        sets_length = self.speculative_num_steps is not None or self.speculative_num_draft_tokens is not None
        sets_method = bool(self.speculative_taps or self.speculative_suffix_min_match or self.speculative_learn)
        return sets_length or self.speculative_eagle_topk > 1 or sets_method

    def chain_length(self, default: int) -> int:
        """The maximum draft length, for a method that proposes a chain and cannot propose a tree."""
        if self.speculative_eagle_topk != 1:
            raise ConfigError("ngram and suffix drafts form no trees; drop --speculative-eagle-topk")
        if self.speculative_num_draft_tokens is not None:
            return self.speculative_num_draft_tokens - 1
        return self.speculative_num_steps or default

    chain_depth = chain_length  # the released name
