"""`outrider plan`: what `outrider serve` would hold on each GPU, and whether that fits."""

import torch

from engine.budget import Budget, describe_setup, plan_budget, smallest_layout
from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.shard.fitting import describe_lowering
from engine.shard.learning import learning_bytes
from engine.shard.memory import CUDA_OVERHEAD
from engine.shard.setup import ShardSetup
from raydeploy.launch import describe_layout
from raydeploy.settings import PlanConfig, ServeConfig

_GIB = 1 << 30


def print_plan(config: EngineConfig, deployment: ServeConfig, plan: PlanConfig) -> None:
    """Raises `ConfigError` if the model is not supported or does not fit."""
    print(describe_layout(config, deployment))
    setup = describe_setup(config)
    print(_describe_model(setup), flush=True)
    gpu_bytes = _gpu_bytes(plan)
    try:
        budget = plan_budget(setup, gpu_bytes)
    except ConfigError as error:
        layout = smallest_layout(config, gpu_bytes)
        if layout is None:
            raise
        raise ConfigError(f"{error}\nThe smallest that fits: {describe_layout(layout, ServeConfig())}") from None
    print(_describe_budget(budget, gpu_bytes))


def _gpu_bytes(plan: PlanConfig) -> int:
    if plan.gpu_memory is not None:
        return int(plan.gpu_memory * _GIB)
    if not torch.cuda.is_available():
        raise ConfigError("there is no GPU here to measure; give its memory, such as --gpu-memory 80")
    return torch.cuda.get_device_properties().total_memory


def _describe_model(setup: ShardSetup) -> str:
    quantization = setup.target.spec.quantization
    dtype, kv_dtype = (str(each).removeprefix("torch.") for each in (setup.dtype, setup.kv_dtype))
    weights = dtype if quantization is None else f"{quantization.describe()}, the rest in {dtype}"
    draft = f"{setup.draft.algorithm}, up to {setup.draft_length} tokens a round" if setup.draft else "none"
    return f"Format: weights in {weights}; KV cache in {kv_dtype}\nDraft: {draft}"


def _describe_budget(budget: Budget, gpu_bytes: int) -> str:
    setup = budget.chosen
    plan = budget.plan
    fraction = setup.config.mem_fraction_static
    rows = [
        ("weights", setup.target_weight_bytes, ""),
        ("draft", setup.draft_weight_bytes, ""),
        ("recurrent states", plan.state_bytes, ""),
        ("working space", plan.working_bytes, ""),
        ("CUDA overhead", CUDA_OVERHEAD, ""),
        ("KV cache", budget.pool_tokens * plan.bytes_per_token, f"  {budget.pool_tokens:,} tokens"),
    ]
    if setup.config.speculative_learn:
        rows.insert(2, ("learning", learning_bytes(setup), "  its sample of traffic and its trainer"))
    if window_tokens := plan.num_window_pages * setup.config.page_size:
        note = f"  {window_tokens:,} tokens, for a window of {setup.window:,}"
        rows.append(("windowed KV cache", window_tokens * plan.window_bytes_per_token, note))
    context = min(setup.context_length, budget.pool_tokens - setup.reserved_rows)
    lines = [
        f"Each rank may use {fraction * gpu_bytes / _GIB:.1f} of {gpu_bytes / _GIB:.1f} GiB "
        f"(--mem-fraction-static {fraction}):",
        *(f"  {name:<18}{size / _GIB:7.2f} GiB{note}" for name, size, note in rows),
        f"It runs {setup.config.max_running_requests} requests at once, with a context of {context:,} tokens, "
        f"and prefills {setup.chunk_size:,} tokens a step.",
    ]
    if lowering := describe_lowering(budget.asked, setup):
        lines.append(f"Note: {lowering}.")
    return "\n".join(lines)
