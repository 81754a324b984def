"""One rank's memory budget for a GPU of a given size, from the checkpoints' configs alone."""

from dataclasses import dataclass, replace

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.parallel import Ranks
from engine.preflight import preflight
from engine.shard.fitting import MIN_POOL_TOKENS, fit
from engine.shard.memory import CUDA_OVERHEAD, MemoryPlan
from engine.shard.setup import ShardSetup

_MAX_RANKS = 64


@dataclass(frozen=True)
class Budget:
    asked: ShardSetup
    chosen: ShardSetup
    """With the sizes that start-up would lower."""
    plan: MemoryPlan

    @property
    def pool_tokens(self) -> int:
        return self.plan.num_pages * self.chosen.config.page_size


def describe_setup(config: EngineConfig) -> ShardSetup:
    """Rank 0 on a GPU. Raises `ConfigError` if the model is not supported. Downloads no weights."""
    sources = preflight(config, weights=False)
    return ShardSetup(config, sources.target, sources.draft, _ranks(config), "cuda")


def plan_budget(setup: ShardSetup, gpu_bytes: int) -> Budget:
    """As start-up would plan it on an empty GPU."""
    return Budget(setup, *fit(setup, int(setup.config.mem_fraction_static * gpu_bytes) - CUDA_OVERHEAD))


def smallest_layout(config: EngineConfig, gpu_bytes: int) -> EngineConfig | None:
    """`config` on the fewest ranks that divide the model and leave it a useful KV pool."""
    single = describe_setup(
        replace(config, tp_size=1, dp_size=1, enable_dp_attention=False, attn_dp_size=None, ep_size=1)
    )
    spec = single.target.spec
    for tp_size in range(1, 1 + _MAX_RANKS):
        divisors = [size for size in range(1, 1 + tp_size) if tp_size % size == 0]
        for attn_dp_size in divisors:
            for ep_size in divisors if spec.has_experts else [1]:
                candidate = replace(single.config, tp_size=tp_size, attn_dp_size=attn_dp_size, ep_size=ep_size)
                ranks = _ranks(candidate)
                if not spec.check_split(ranks) and _fits(replace(single, config=candidate, ranks=ranks), gpu_bytes):
                    return candidate
    return None


def _fits(setup: ShardSetup, gpu_bytes: int) -> bool:
    try:
        budget = plan_budget(setup, gpu_bytes)
    except ConfigError:
        return False
    return setup.config.max_total_tokens is not None or budget.pool_tokens >= MIN_POOL_TOKENS


def _ranks(config: EngineConfig) -> Ranks:
    return Ranks.describe(config.tp_size, config.groups, config.ep_size)
