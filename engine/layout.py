"""Whether a model can be split as the settings ask, and how much of it each rank then holds."""

from engine.checkpoints.spec import DecoderSpec
from engine.config import EngineConfig
from engine.errors import ConfigError

_LARGEST_SUGGESTED = 16


def check_layout(config: EngineConfig, spec: DecoderSpec) -> None:
    if config.ep_size > 1 and not spec.expert_layers:
        raise ConfigError(f"--ep-size {config.ep_size} shares out experts, and {config.model} has none; drop it")
    size = config.tp_size
    if (misfit := _misfit(spec, size, config.groups, config.ep_size)) is None:
        return
    *sizes, last = [str(n) for n in range(1, 1 + _LARGEST_SUGGESTED) if not _misfit(spec, n, 1, 1)]
    fix = f"use a plain --tp-size of {', '.join(sizes)}{' or ' * bool(sizes)}{last}"
    divisors = [n for n in range(1, 1 + size) if size % n == 0]
    for groups, shares in ((groups, shares) for groups in divisors for shares in divisors):
        if not _misfit(spec, size, groups, shares):
            flags = f" --dp-size {groups} --enable-dp-attention" * (groups > 1) + f" --ep-size {shares}" * (shares > 1)
            fix += f", or --tp-size {size}{flags}" * bool(flags)
            break
    raise ConfigError(f"--tp-size {size} does not divide {config.model}: {misfit}; {fix}")


def _misfit(spec: DecoderSpec, size: int, groups: int, expert_shares: int) -> str | None:
    attention, sparse = size // groups, bool(spec.expert_layers)
    for applies, count, what, ranks in (
        (True, spec.heads, "attention heads", attention),
        (attention % spec.kv_heads, spec.kv_heads, "KV heads", attention),
        (spec.delta.layers, spec.delta.key_heads, "linear-attention key heads", attention),
        (sparse, spec.shared_width, "columns of the shared expert", size),
        (len(spec.expert_layers) < spec.layers, spec.mlp_width, "columns of an MLP", size),
        (sparse, spec.experts, "experts", expert_shares),
        (sparse, spec.expert_width, "columns of an expert", size // expert_shares),
    ):
        if applies and count % ranks:
            return f"{count} {what} cannot be shared among {ranks} ranks"
    return None


def parameters_a_rank(config: EngineConfig, spec: DecoderSpec) -> int:
    """Without norms, biases and routers."""
    ranks, sparse = config.group_size, len(spec.expert_layers)
    attention = ((2 + spec.hybrid) * spec.heads // ranks + 2 * max(spec.kv_heads // ranks, 1)) * spec.head_dim
    linear, delta = len(spec.delta.layers), (spec.delta.channels + 2 * spec.delta.values) // ranks
    experts = spec.experts * spec.expert_width + spec.shared_width
    mlps = 3 * (sparse * experts + (spec.layers - sparse) * spec.mlp_width) // config.tp_size
    mixers = (spec.layers - linear) * attention + linear * delta
    return spec.width * (mixers + mlps + (1 if spec.tied else 2) * spec.vocab_size // ranks)
