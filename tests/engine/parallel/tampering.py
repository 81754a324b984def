"""Changes to a loaded shard, made in its own process."""

import torch
from msgspec.structs import replace

from engine.parallel import DpCommunicator
from engine.sampling import Sampler
from engine.scheduler import Scheduler
from engine.shard import startup
from engine.shard.graphs import Eager


def pad_rounds(shard):
    """Steps are padded to their buckets, as they would be in graphs."""
    if not shard.report.decode_buckets:
        shard.report = replace(startup.with_buckets(shard.report, shard.config), round_costs=None)
        for shape in startup.step_shapes(shard.report, shard.config.group_requests):
            shard._graphs[shape] = Eager(shard.step, shape, shard.device)


def pad_steps(llm):
    """The same, for an engine in this process."""
    pad_rounds(llm.shard)
    llm.scheduler = Scheduler(llm.config, [llm.shard.report])
    return llm


def poison(shard):
    """NaN in every fresh buffer, in the whole pool with its scratch page, and in the rows that pad a group."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(3).isnan().all()
    for tensor in (*shard.step.target.kv_pool.tensors, *shard.step.drafter.kv_pool.tensors):
        if tensor.is_floating_point():
            tensor.fill_(torch.nan)
    shard.step.futures.draft_state.fill_(torch.nan)
    for layer in shard.step.target.state_pool.layers:
        layer.state.states.fill_(torch.nan)
        layer.state.conv_inputs.fill_(torch.nan)
    gather = DpCommunicator.gather

    def gather_and_poison(exchange, x):
        rows = gather(exchange, x)
        if x.is_floating_point():
            rows[gather(exchange, torch.ones_like(x[:, 0], dtype=torch.int32)) == 0] = torch.nan
        return rows

    DpCommunicator.gather = gather_and_poison


def nudge_the_second_rank(shard):
    """Its logits, the target's and the draft's, favour higher token ids by a hair, which decides every tie."""

    def nudged(method):
        return lambda sampler, logits, *rest: method(sampler, logits + 1e-3 * torch.arange(logits.shape[1]), *rest)

    if shard.ranks.attn_tp_group.rank == 1:
        for name in ("sample", "guess", "guess_top_k"):
            setattr(Sampler, name, nudged(getattr(Sampler, name)))
