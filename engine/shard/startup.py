"""The stages of a shard's start: choose sizes, load, plan memory (in `memory.py`), allocate, and capture."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
from msgspec import structs

from engine.checkpoints.eos import read_eos_tokens
from engine.checkpoints.weights import DummyWeights, Weights
from engine.config import EngineConfig
from engine.drafts.base import DraftContext, Drafter, ProposalSpec
from engine.kernels.precompile import precompile
from engine.layers.context import BuildContext, BuildOptions
from engine.models.decoder import Decoder
from engine.protocol import ShardReport, StepPlan
from engine.sampling import LogitsProcessor, LogprobsComputer, Sampler
from engine.shard import buckets, memory
from engine.shard.arithmetic import prefill_cost
from engine.shard.batch import Shape, pack
from engine.shard.dealer import Dealer, DealShape
from engine.shard.device import pick_attention
from engine.shard.fitting import describe_lowering, fit
from engine.shard.futures import FutureMap
from engine.shard.graphs import Captured, CapturedDeal, Eager, Launcher
from engine.shard.learning import starts_blank
from engine.shard.memory import MemoryPlan
from engine.shard.setup import ShardSetup
from engine.shard.step import Stage, Step
from engine.transfer import upload

logger = logging.getLogger(__name__)

_EMPTY_PLAN = StepPlan(step=-1)


class Models(NamedTuple):
    target: Decoder
    drafter: Drafter | None
    sampler: Sampler
    options: BuildOptions


def choose_sizes(setup: ShardSetup, device: torch.device, previous: ShardReport | None) -> ShardSetup:
    """Before any weight is read: refuse a model that cannot fit, and lower the default sizes if it needs that."""
    available = memory.available_bytes(setup.config, device)
    if previous is not None:
        memory.check_weights_fit(setup, available)
        running = previous.max_running_requests or setup.config.max_running_requests
        config = replace(setup.config, max_running_requests=running)
        return replace(
            setup, config=config, max_default_chunk_size=previous.chunk_size, max_saved_states=previous.saved_states
        )
    # Every rank must choose the same, so all go by the one with the least memory.
    available = int(setup.ranks.tp_group.all_gather(torch.tensor([available], device=device)).min())
    chosen, _ = fit(setup, available)
    if lowering := describe_lowering(setup, chosen):
        logger.warning("%s", lowering)
    return chosen


@memory.unsplit_blocks()
def load_models(setup: ShardSetup, device: torch.device) -> Models:
    spec = setup.target.spec
    options = BuildOptions(
        device=device,
        dtype=setup.dtype,
        kv_dtype=setup.kv_dtype,
        max_positions=setup.max_positions,
        attention_backend=pick_attention(setup),
    )
    if spec.quantization is not None:
        logger.info("the weights are in %s", spec.quantization.describe())
    reader = DummyWeights if setup.config.load_format == "dummy" else Weights
    with reader(setup.target.folder, setup.dtype, device, spec.quantization).exactly() as weights:
        target = Decoder(spec, BuildContext(weights, options, setup.ranks), setup.aux_layers)
    sampler = Sampler(setup.num_slots, device)
    if setup.draft is None:
        return Models(target, None, sampler, options)
    if setup.aux_layers:
        logger.info("the %s draft reads the inputs of layers %s", setup.draft.algorithm, list(setup.aux_layers))
    return Models(target, setup.draft.load(DraftContext(target, sampler, options)), sampler, options)


def allocate(setup: ShardSetup, models: Models, plan: MemoryPlan, device: torch.device) -> Step:
    """The caches, and the tables that the step keeps for each slot."""
    target, drafter, sampler, _ = models
    page_size = setup.config.page_size
    target.state_pool.allocate(setup.num_slots, setup.num_saved_states, setup.max_round_rows)
    has_window_pool = plan.num_window_pages > 0
    target.kv_pool.allocate(1 + plan.num_pages, page_size, 1 + plan.num_window_pages if has_window_pool else 0)
    if drafter is not None:
        drafter.kv_pool.allocate(1 + plan.num_pages, page_size)
    futures = FutureMap(
        setup.num_slots, setup.max_positions, page_size, setup.draft_state_size, setup.dtype, device, has_window_pool
    )
    attn_tp_group = setup.ranks.attn_tp_group
    return Step(
        target=target,
        drafter=drafter,
        sampler=sampler,
        logits_processor=LogitsProcessor(setup.num_slots, setup.max_sampled_rows, target.spec.vocab_size, device),
        logprobs=LogprobsComputer(target.lm_head, setup.max_step_rows),
        futures=futures,
        dealer=None if drafter is None else Dealer(drafter, setup.draft_length, sampler, futures, attn_tp_group),
        tree_length=setup.tree_length,
        attn_tp_group=attn_tp_group,
    )


def make_report(setup: ShardSetup, plan: MemoryPlan, device: torch.device) -> ShardReport:
    config = setup.config
    vocab_size = setup.target.spec.vocab_size
    pool_context = plan.num_pages * config.page_size - setup.reserved_rows
    if pool_context < setup.context_length:
        logger.warning(
            "the KV pool limits the context to %d tokens, of the model's %d", pool_context, setup.context_length
        )
    uses_graphs = device.type == "cuda" and not config.disable_cuda_graph
    adaptive = config.speculative_adaptive
    draft_lengths = buckets.adaptive_draft_lengths(setup.draft) if adaptive else (setup.draft_length,)
    eos_tokens = read_eos_tokens(setup.target.folder, config.hf_overrides)
    report = ShardReport(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        dtype=_name(setup.dtype),
        vocab_size=vocab_size,
        eos_token_ids=tuple(token for token in eos_tokens if 0 <= token < vocab_size),
        context_length=min(setup.context_length, pool_context),
        pages=plan.num_pages,
        chunk_size=setup.chunk_size,
        prefill_cost=prefill_cost(setup.target.spec, setup.ranks) if config.chunked_prefill_size is None else None,
        algorithm=setup.draft.algorithm if setup.draft else "none",
        draft_lengths=draft_lengths,
        tree_length=setup.tree_length,
        starts_blank=starts_blank(setup),
        max_round_rows=setup.max_round_rows,
        aux_layers=setup.aux_layers,
        kv_lookahead=setup.draft.kv_lookahead if setup.draft else 0,
        decode_buckets=(),
        prefill_buckets=(),
        saved_states=setup.num_saved_states,
        window=setup.window,
        window_pages=plan.num_window_pages,
        max_running_requests=int(config.max_running_requests),
    )
    return with_buckets(report, config, setup.launch_bound_rows) if uses_graphs else report


def with_buckets(report: ShardReport, config: EngineConfig, launch_bound_rows: int = 0) -> ShardReport:
    """Add the sizes that get CUDA graphs."""
    max_requests = config.group_requests
    sizes: dict[str, object] = {"decode_buckets": buckets.decode_buckets(max_requests)}
    if report.adaptive:
        sizes["verify_buckets"] = buckets.verify_buckets(max_requests, report.draft_lengths, report.tree_length)
    # Under DP attention each group has a shape of its own while any prefills, so only rounds have graphs.
    if config.groups == 1:
        sizes["prefill_buckets"] = buckets.prefill_buckets(report.chunk_size, launch_bound_rows)
        if report.draft_length:
            verify_rows = max_requests * report.max_round_rows
            sizes["mixed_buckets"] = buckets.mixed_buckets(report.chunk_size, verify_rows, launch_bound_rows)
    return structs.replace(report, **sizes)


def step_shapes(report: ShardReport, max_requests: int) -> list[Shape]:
    """Those that have graphs, largest first, so that the others fit in its memory."""
    even_length = 0 if report.adaptive else report.draft_length
    shapes = []
    for processes in (False, True):
        shapes += [Shape.for_decode(size, even_length, processes) for size in report.decode_buckets]
        ragged = [bucket for bucket in report.verify_buckets if bucket.processes_logits or not processes]
        shapes += [Shape.for_ragged_round(bucket, report, processes) for bucket in ragged]
    shapes += [Shape.for_prefill(size, max_requests) for size in report.prefill_buckets]
    shapes += [Shape.for_mixed(size, report, max_requests) for size in report.mixed_buckets]
    return sorted(shapes, key=lambda shape: -shape.num_rows)


def deal_shapes(report: ShardReport) -> list[DealShape]:
    """Those that have graphs, largest first."""
    if not report.verify_buckets and not report.mixed_buckets:
        return []
    most_trees = max((bucket.segments for bucket in report.verify_buckets if bucket.tree), default=0)
    return [
        DealShape(size, ProposalSpec(length, report.is_tree(length), report.adaptive))
        for size in reversed(report.decode_buckets)
        for length in reversed(report.draft_lengths)
        if length and not (report.adaptive and report.is_tree(length) and size > most_trees)
    ]


def capture(
    step: Step, report: ShardReport, max_requests: int, device: torch.device, kernels_cached: bool
) -> tuple[dict[Shape, Launcher], dict[DealShape, CapturedDeal]]:
    shapes = step_shapes(report, max_requests)
    deals = [(step.dealer, shape) for shape in deal_shapes(report) if step.dealer is not None]
    if not kernels_cached:
        with precompile():
            for shape in shapes:
                run_padding(Eager(step, shape, device), shape)
            for dealer, deal_shape in deals:
                dealer.run(deal_shape, upload(deal_shape.pack(0, []), device))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # the capture's stream could not reuse this memory
    memory_pool = torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        graphs: dict[Shape, Launcher] = {
            shape: Captured(step, shape, pack(_EMPTY_PLAN, shape), memory_pool, device) for shape in shapes
        }
        deal_graphs = {shape: CapturedDeal(dealer, shape, memory_pool, device) for dealer, shape in deals}
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return graphs, deal_graphs


def run_padding(launcher: Launcher, shape: Shape) -> None:
    """Run a step of pad rows alone, which changes no request's state."""
    launcher.start(pack(_EMPTY_PLAN, shape)).launch_through(Stage.EXTEND)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
