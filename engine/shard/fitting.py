"""Lowers the sizes that the user did not set, until the model fits beside a useful KV pool. It reads no weights."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from engine.config import DEFAULT_RUNNING_REQUESTS, Default, flag
from engine.errors import ConfigError
from engine.shard.memory import MemoryPlan, check_weights_fit, load_margin, plan_memory, weights_leave_no_room
from engine.shard.setup import MIN_SAVED_STATES, ShardSetup

MIN_POOL_TOKENS = 8192
_TOKENS_PER_REQUEST = 2048  # once sizes must fall, more running requests than the pool can feed are no gain
_CHEAP_POOL_SHARE = 0.1  # running requests that cost less of the pool than this are kept
_RUNNING_REQUESTS = (DEFAULT_RUNNING_REQUESTS, 96, 64, 48, 32, 24, 16, 12, 8, 4, 2, 1)
_CHUNK_TOKENS_PER_REQUEST = 128
_MIN_CHUNK_SIZE = 256


class _Option(NamedTuple):
    """Sizes that fit, by the estimate that is made before loading."""

    setup: ShardSetup
    plan: MemoryPlan
    sure_tokens: int
    """The pool if loading takes all of `load_margin` too, or 0 if these sizes then no longer fit."""

    @property
    def is_useful(self) -> bool:
        """A pool whose size the user set is as large as it needs to be."""
        is_set = self.setup.config.max_total_tokens is not None
        return self.sure_tokens >= (1 if is_set else MIN_POOL_TOKENS)

    @property
    def feeds_its_requests(self) -> bool:
        config = self.setup.config
        tokens = self.plan.num_pages * config.page_size
        return config.max_total_tokens is not None or tokens >= _TOKENS_PER_REQUEST * config.group_requests


def fit(setup: ShardSetup, available: int) -> tuple[ShardSetup, MemoryPlan]:
    """`available` is a rank's memory before anything is loaded. Raises `ConfigError` if no sizes fit."""
    check_weights_fit(setup, available)
    room = available - setup.weight_bytes
    chosen = _choose(setup, room)
    if chosen is None:
        raise _refusal(setup, room)
    return chosen.setup, chosen.plan


def describe_lowering(asked: ShardSetup, chosen: ShardSetup) -> str | None:
    """What `fit` changed, if anything."""
    sizes = (
        ("--max-running-requests", asked.config.max_running_requests, chosen.config.max_running_requests),
        ("--chunked-prefill-size", asked.chunk_size, chosen.chunk_size),
        ("saved recurrent states", asked.num_saved_states, chosen.num_saved_states),
    )
    changes = [f"{name} {new} (from {old})" for name, old, new in sizes if new != old]
    return f"to fit in memory, the engine chose {', '.join(changes)}" if changes else None


def _choose(setup: ShardSetup, room: int) -> _Option | None:
    options = _options(_candidates(setup), room)
    if not options:
        return None
    if options[0].setup == setup and options[0].is_useful:
        return options[0]
    useful = [option for option in options if option.is_useful]
    well_fed = [option for option in useful if option.feeds_its_requests]
    largest_pool = max(options, key=lambda option: (option.sure_tokens, option.plan.num_pages))
    chosen = (well_fed or useful or [largest_pool])[0]
    if not isinstance(setup.config.max_running_requests, Default):
        return chosen
    return _restore_cheap_requests(chosen, room)


def _restore_cheap_requests(chosen: _Option, room: int) -> _Option:
    """Without recurrent states a running request costs little memory, so having fewer would only slow short ones."""
    config = chosen.setup.config
    larger = (
        replace(chosen.setup, config=replace(config, max_running_requests=running))
        for running in _RUNNING_REQUESTS
        if running > config.max_running_requests
    )
    for option in _options(larger, room):
        is_cheap = option.plan.num_pages >= (1 - _CHEAP_POOL_SHARE) * chosen.plan.num_pages
        if is_cheap and (option.is_useful or not chosen.is_useful) and (option.sure_tokens or not chosen.sure_tokens):
            return option
    return chosen


def _options(candidates: Iterable[ShardSetup], room: int) -> list[_Option]:
    """The candidates that fit, in their order."""
    options = []
    for candidate in candidates:
        plan = _plan_if_it_fits(candidate, room)
        if plan is not None:
            sure_plan = _plan_if_it_fits(candidate, room - load_margin(candidate))
            sure_tokens = sure_plan.num_pages * candidate.config.page_size if sure_plan else 0
            options.append(_Option(candidate, plan, sure_tokens))
    return options


def _plan_if_it_fits(setup: ShardSetup, room: int) -> MemoryPlan | None:
    try:
        return plan_memory(setup, room)
    except ConfigError:
        return None


def _candidates(setup: ShardSetup) -> Iterator[ShardSetup]:
    """The largest sizes first."""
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
    config = setup.config
    defaults = {
        "max_running_requests": Default(DEFAULT_RUNNING_REQUESTS),
        "chunked_prefill_size": None,
        "max_total_tokens": None,
        "context_length": None,
    }
    given = [name for name, default in defaults.items() if type(getattr(config, name)) is not type(default)]
    for names in [*([name] for name in given), given]:
        freed = replace(setup, config=replace(config, **{name: defaults[name] for name in names}))  # type: ignore[arg-type]
        option = _choose(freed, room)
        if option is not None and option.sure_tokens:
            fitted = option.setup
            values = {
                "max_running_requests": fitted.config.max_running_requests,
                "chunked_prefill_size": fitted.chunk_size,
                "max_total_tokens": option.sure_tokens,
                "context_length": min(option.sure_tokens - fitted.reserved_rows, fitted.context_length),
            }
            flags = " ".join(f"{flag(name)} {values[name]}" for name in names)
            return ConfigError(f"{_error_of_smallest(setup, room)}. It fits with {flags}")
    tiny_chunks = replace(config, **defaults | {"chunked_prefill_size": 16})  # type: ignore[arg-type]
    if _choose(replace(setup, config=tiny_chunks), room) is None:
        return weights_leave_no_room(setup, room)
    return _error_of_smallest(setup, room)


def _error_of_smallest(setup: ShardSetup, room: int) -> ConfigError:
    *_, smallest = _candidates(setup)
    try:
        plan_memory(smallest, room)
    except ConfigError as error:
        return error
    raise AssertionError("sizes that fit need no refusal")
