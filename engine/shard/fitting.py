"""Lowers the sizes that the user did not set, until the model fits beside a useful KV pool. It reads no weights."""

from collections.abc import Iterator
from dataclasses import replace

from engine.config import DEFAULT_RUNNING_REQUESTS, Default, flag
from engine.errors import ConfigError
from engine.shard.memory import MemoryPlan, check_weights_fit, plan_memory
from engine.shard.setup import MIN_SAVED_STATES, ShardSetup

MIN_POOL_TOKENS = 8192
_TOKENS_PER_REQUEST = 2048  # once sizes must fall, more running requests than the pool can feed are no gain
_RUNNING_REQUESTS = (DEFAULT_RUNNING_REQUESTS, 96, 64, 48, 32, 24, 16, 12, 8, 4, 2, 1)
_CHUNK_TOKENS_PER_REQUEST = 128
_MIN_CHUNK_SIZE = 256


def fit(setup: ShardSetup, available: int) -> tuple[ShardSetup, MemoryPlan]:
    """`available` is a rank's memory before anything is loaded. Raises `ConfigError` if no sizes fit."""
    check_weights_fit(setup, available)
    room = available - setup.weight_bytes
    plans = _plans(setup, room)
    if not plans:
        raise _refusal(setup, room)
    first_setup, first_plan = plans[0]
    if first_setup == setup and _pool_holds(setup, first_plan, MIN_POOL_TOKENS):
        return plans[0]
    for tokens_per_request in (_TOKENS_PER_REQUEST, 0):
        for lowered, plan in plans:
            if _pool_holds(lowered, plan, max(MIN_POOL_TOKENS, tokens_per_request * lowered.config.group_requests)):
                return lowered, plan
    return max(plans, key=lambda each: each[1].num_pages)


def describe_lowering(asked: ShardSetup, chosen: ShardSetup) -> str | None:
    """What `fit` changed, if anything."""
    sizes = (
        ("--max-running-requests", asked.config.max_running_requests, chosen.config.max_running_requests),
        ("--chunked-prefill-size", asked.chunk_size, chosen.chunk_size),
        ("saved recurrent states", asked.num_saved_states, chosen.num_saved_states),
    )
    changes = [f"{name} {new} (from {old})" for name, old, new in sizes if new != old]
    return f"to fit in memory, the engine chose {', '.join(changes)}" if changes else None


def _pool_holds(setup: ShardSetup, plan: MemoryPlan, tokens: int) -> bool:
    """A pool whose size the user set is as large as it needs to be."""
    return setup.config.max_total_tokens is not None or plan.num_pages * setup.config.page_size >= tokens


def _plans(setup: ShardSetup, room: int) -> list[tuple[ShardSetup, MemoryPlan]]:
    """The candidates that fit, the largest sizes first."""
    plans = []
    for candidate in _candidates(setup):
        try:
            plans.append((candidate, plan_memory(candidate, room)))
        except ConfigError:
            continue
    return plans


def _candidates(setup: ShardSetup) -> Iterator[ShardSetup]:
    yield setup
    for running in _RUNNING_REQUESTS:
        config = setup.config
        if isinstance(config.max_running_requests, Default):
            config = replace(config, max_running_requests=max(running, min(config.groups, config.max_running_requests)))
        chunk_size = max(_CHUNK_TOKENS_PER_REQUEST * running // config.groups, _MIN_CHUNK_SIZE)
        saved_states = max(min(running, MIN_SAVED_STATES), 2)
        yield replace(setup, config=config, max_default_chunk_size=chunk_size, max_saved_states=saved_states)


def _refusal(setup: ShardSetup, room: int) -> ConfigError:
    """The error of the smallest sizes, with values that would fit in place of those that the user set."""
    *_, smallest = _candidates(setup)
    try:
        plan_memory(smallest, room)
    except ConfigError as error:
        cause = error
    config = setup.config
    defaults = {
        "max_running_requests": Default(DEFAULT_RUNNING_REQUESTS),
        "chunked_prefill_size": None,
        "max_total_tokens": None,
        "context_length": None,
    }
    given = [name for name, default in defaults.items() if type(getattr(config, name)) is not type(default)]
    for names in [[name] for name in given] + [given] * (len(given) > 1):
        freed = replace(setup, config=replace(config, **{name: defaults[name] for name in names}))  # type: ignore[arg-type]
        if _plans(freed, room):
            fitted, plan = fit(freed, room + setup.weight_bytes)
            tokens = plan.num_pages * config.page_size
            values = {
                "max_running_requests": fitted.config.max_running_requests,
                "chunked_prefill_size": fitted.chunk_size,
                "max_total_tokens": tokens,
                "context_length": min(tokens - fitted.reserved_rows, fitted.context_length),
            }
            return ConfigError(f"{cause}. It fits with {' '.join(f'{flag(name)} {values[name]}' for name in names)}")
    return cause
