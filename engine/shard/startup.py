"""The stages of a shard's start: choose sizes, load, plan memory (in `memory.py`), allocate, and capture."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from engine.checkpoints.eos import read_eos_tokens
from engine.checkpoints.weights import DummyWeights, Weights
from engine.drafts.base import DraftContext, Drafter
from engine.kernels.precompile import precompile
from engine.layers.context import BuildContext, BuildOptions
from engine.models.decoder import Decoder
from engine.protocol import ShardReport, StepPlan
from engine.sampling import LogitsProcessor, LogprobsComputer, Sampler
from engine.shard import memory
from engine.shard.batch import Shape, pack
from engine.shard.costs import draft_length_ladder
from engine.shard.device import pick_attention
from engine.shard.fitting import describe_lowering, fit
from engine.shard.futures import FutureMap
from engine.shard.graphs import Captured, Eager, Launcher, decode_buckets, prefill_buckets
from engine.shard.memory import MemoryPlan
from engine.shard.setup import ShardSetup
from engine.shard.step import Stage, Step

logger = logging.getLogger(__name__)

_EMPTY_PLAN = StepPlan(step=-1)


class Models(NamedTuple):
    target: Decoder
    drafter: Drafter | None
    sampler: Sampler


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
        return Models(target, None, sampler)
    if setup.aux_layers:
        logger.info("the %s draft reads the inputs of layers %s", setup.draft.algorithm, list(setup.aux_layers))
    return Models(target, setup.draft.load(DraftContext(target, sampler, options)), sampler)


def allocate(setup: ShardSetup, models: Models, plan: MemoryPlan, device: torch.device) -> Step:
    """The caches, and the tables that the step keeps for each slot."""
    target, drafter, sampler = models
    page_size = setup.config.page_size
    target.state_pool.allocate(setup.num_slots, setup.num_saved_states, setup.max_round_rows)
    has_window_pool = plan.num_window_pages > 0
    target.kv_pool.allocate(1 + plan.num_pages, page_size, 1 + plan.num_window_pages if has_window_pool else 0)
    if drafter is not None:
        drafter.kv_pool.allocate(1 + plan.num_pages, page_size)
    return Step(
        target=target,
        drafter=drafter,
        sampler=sampler,
        logits_processor=LogitsProcessor(setup.num_slots, setup.max_sampled_rows, target.spec.vocab_size, device),
        logprobs=LogprobsComputer(target.lm_head, setup.max_step_rows),
        futures=FutureMap(
            setup.num_slots,
            setup.max_positions,
            page_size,
            setup.draft_state_size,
            setup.dtype,
            device,
            has_window_pool,
        ),
        tree_length=setup.draft_length if setup.draft and setup.draft.grows_trees else 0,
        attn_tp_group=setup.ranks.attn_tp_group,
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
    eos_tokens = read_eos_tokens(setup.target.folder, config.hf_overrides)
    return ShardReport(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        dtype=_name(setup.dtype),
        vocab_size=vocab_size,
        eos_token_ids=tuple(token for token in eos_tokens if 0 <= token < vocab_size),
        context_length=min(setup.context_length, pool_context),
        pages=plan.num_pages,
        chunk_size=setup.chunk_size,
        algorithm=setup.draft.algorithm if setup.draft else "none",
        draft_lengths=draft_length_ladder(setup.draft_length) if config.speculative_adaptive else (setup.draft_length,),
        max_round_rows=setup.max_round_rows,
        aux_layers=setup.aux_layers,
        kv_lookahead=setup.draft.kv_lookahead if setup.draft else 0,
        decode_buckets=decode_buckets(config.group_requests) if uses_graphs else (),
        # Under DP attention each group has a shape of its own while any prefills, so only rounds have graphs.
        prefill_buckets=prefill_buckets(setup.chunk_size) if uses_graphs and config.groups == 1 else (),
        saved_states=setup.num_saved_states,
        window=setup.window,
        window_pages=plan.num_window_pages,
        max_running_requests=int(config.max_running_requests),
    )


def capture(
    step: Step, report: ShardReport, max_requests: int, device: torch.device, kernels_cached: bool
) -> dict[Shape, Launcher]:
    """Capture every graph, largest first, so that the others fit in its memory."""
    shapes = [Shape.for_decode(size, length) for size in report.decode_buckets for length in report.draft_lengths]
    shapes += [Shape.for_prefill(size, max_requests) for size in report.prefill_buckets]
    shapes += [shape._replace(needs_logits_processing=True) for shape in shapes]
    shapes.sort(key=lambda shape: -shape.num_rows)
    if not kernels_cached:
        with precompile():
            for shape in shapes:
                if shape.needs_logits_processing:  # its kernels include those of the same shape without
                    run_padding(Eager(step, shape, device), shape)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # the capture's stream could not reuse this memory
    memory_pool = torch.cuda.graph_pool_handle()
    graphs: dict[Shape, Launcher] = {}
    with torch.cuda.stream(torch.cuda.Stream()):
        for shape in shapes:
            graphs[shape] = Captured(step, shape, pack(_EMPTY_PLAN, shape), memory_pool, device)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return graphs


def run_padding(launcher: Launcher, shape: Shape) -> None:
    """Run a step of pad rows alone, which changes no request's state."""
    launcher.start(pack(_EMPTY_PLAN, shape)).launch_through(Stage.EXTEND)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
