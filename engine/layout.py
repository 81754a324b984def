"""Whether a model can be split as the settings ask, and if not, which layouts would work."""

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.models.spec import ModelSpec
from engine.parallel import Ranks

_MAX_SUGGESTED_TP_SIZE = 16


def check_layout(config: EngineConfig, spec: ModelSpec) -> None:
    if config.ep_size > 1 and not spec.has_experts:
        raise ConfigError(f"--ep-size {config.ep_size} shares out experts, and {config.model} has none; drop it")
    problem = spec.check_split(Ranks.describe(config.tp_size, config.groups, config.ep_size))
    if problem is None:
        return
    plain_sizes = [size for size in range(1, 1 + _MAX_SUGGESTED_TP_SIZE) if not spec.check_split(Ranks.describe(size))]
    *others, last = map(str, plain_sizes)
    fix = f"use a plain --tp-size of {', '.join(others)} or {last}" if others else f"use a plain --tp-size of {last}"
    if flags := _flags_that_work(spec, config.tp_size):
        fix += f", or --tp-size {config.tp_size}{flags}"
    raise ConfigError(f"--tp-size {config.tp_size} does not divide {config.model}: {problem}; {fix}")


def _flags_that_work(spec: ModelSpec, tp_size: int) -> str:
    """The least DP attention and expert parallelism with which `tp_size` ranks divide the model."""
    divisors = [size for size in range(1, 1 + tp_size) if tp_size % size == 0]
    for dp_size in divisors:
        for ep_size in divisors:
            if not spec.check_split(Ranks.describe(tp_size, dp_size, ep_size)):
                dp_flags = f" --dp-size {dp_size} --enable-dp-attention" if dp_size > 1 else ""
                ep_flags = f" --ep-size {ep_size}" if ep_size > 1 else ""
                return dp_flags + ep_flags
    return ""
