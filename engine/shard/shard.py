"""A shard loads its models, sizes its pool, captures its graphs and then runs the plans that it is given."""

import logging
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.checkpoints.spec import read_eos_tokens
from engine.checkpoints.weights import DummyWeights, Weights
from engine.config import EngineConfig
from engine.kernels.backend import upload
from engine.preflight import preflight
from engine.protocol import ShardReport, StepPlan, StepResult, lookahead_rows
from engine.sampling import Sampler
from engine.shard import costs, memory
from engine.shard.batch import Shape, pack
from engine.shard.device import pick_attention, pick_device, pick_dtype
from engine.shard.futures import FutureMap
from engine.shard.graphs import Captured, Eager, Launcher, decode_buckets, prefill_buckets
from engine.shard.step import Step

logger = logging.getLogger(__name__)

_DEFAULT_CHUNK = {"cuda": 8192, "cpu": 512}
_UNCAPTURED_SIZES = (1, 6)  # few and small, as a CPU is slow; its costs grow in a straight line anyway
_PADDING = StepPlan(step=-1, slots=[], depth=0, chunks=[], bucket=0, admissions=[], new_pages=[])


@dataclass(frozen=True)
class Pending:
    """A launched step, whose tokens are on their way to the host."""

    step: int
    emitted: Tensor
    published: torch.cuda.Event | None

    def ready(self) -> bool:
        return self.published is None or self.published.query()

    def result(self) -> StepResult:
        if self.published is not None:
            self.published.synchronize()
        emitted, draws = self.emitted.numpy(), self.emitted.shape[1] // 2
        tokens = [row[1 : 1 + row[0]] for row in emitted[:, : 1 + draws].tolist()]
        return StepResult(self.step, tokens, emitted[:, 2 + draws :].sum(0).tolist())


class Shard:
    def __init__(self, config: EngineConfig) -> None:
        self.config, self.device = config, pick_device(config.device)
        self._graphs: dict[Shape, Launcher] = {}
        try:
            with torch.inference_mode():
                self._load()
                if self.device.type == "cuda":
                    self._capture()
                if len(self.report.depths) > 1:
                    self._measure_costs()
        except torch.OutOfMemoryError:
            fix = "lower --max-total-tokens or --chunked-prefill-size"
            raise memory.shortage(config, self.device, "an allocation failed while loading", fix) from None

    def _load(self) -> None:
        config, device, sources = self.config, self.device, preflight(self.config)
        spec, draft = sources.target.spec, sources.draft
        dtype = pick_dtype(config.dtype, spec, device)
        attend = pick_attention(config.attention_backend, device, dtype)
        if config.attention_backend == "flash" and config.speculative_eagle_topk > 1:
            logger.info("FlashAttention has no tree mask, so draft trees use the Triton kernel")
        depth, taps = (draft.depth, draft.taps) if draft else (0, ())
        reach = max(1 + depth, draft.scratch_rows if draft else 0)
        context = config.context_length or spec.max_positions
        chunk = context if config.chunked_prefill_size == -1 else config.chunked_prefill_size
        chunk = chunk or _DEFAULT_CHUNK[device.type]
        graphs = device.type == "cuda" and not config.disable_cuda_graph
        slots, spare = config.max_running_requests + 1, lookahead_rows(reach)
        # The dummy request grows as long as a step's padding.
        positions = max(context + spare, 1 + prefill_buckets(chunk)[-1])

        memory.check_weights_fit(config, device, spec.parameters * dtype.itemsize)
        reader = DummyWeights if config.load_format == "dummy" else Weights
        with reader(sources.target.folder, dtype, device).exactly() as weights:
            target = sources.target.model(weights, spec, positions, taps)
        sampler, drafter = Sampler(slots, device), None
        if draft is not None:
            if taps:
                logger.info("the %s draft taps the inputs of layers %s", draft.algorithm, list(taps))
            drafter = draft.load(target, sampler, positions)
        futures = FutureMap(slots, positions, config.page_size, drafter.state_width if drafter else 0, target.embedding)
        self.step = Step(target, drafter, sampler, futures)

        pools = [target.pool, drafter.pool] if drafter else [target.pool]
        drawn_rows = slots * reach
        pages = memory.pool_pages(
            config,
            device,
            token_bytes=sum(pool.bytes_per_token for pool in pools),
            working=memory.working_bytes(spec, dtype.itemsize, len(taps), max(chunk + slots, drawn_rows), drawn_rows),
            least_tokens=(config.context_length or 2) + spare,
        )
        for pool in pools:
            pool.allocate(1 + pages, config.page_size, attend)
        if (held := pages * config.page_size - spare) < context:
            logger.warning("the KV pool limits the context to %d tokens, of the model's %d", held, context)

        self.report = ShardReport(
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            dtype=str(dtype).removeprefix("torch."),
            vocab_size=spec.vocab_size,
            eos_token_ids=read_eos_tokens(sources.target.folder),
            context_length=min(context, held),
            pages=pages,
            chunk_size=chunk,
            algorithm=draft.algorithm if draft else "none",
            depths=costs.depth_ladder(depth) if config.speculative_adaptive else (depth,),
            reach=reach,
            taps=taps,
            lookahead=draft.lookahead if draft else 0,
            decode_buckets=decode_buckets(config.max_running_requests) if graphs else (),
            prefill_buckets=prefill_buckets(chunk) if graphs else (),
        )

    def _capture(self) -> None:
        """Capture every graph, largest first so that the others fit in its memory."""
        report, pool = self.report, torch.cuda.graph_pool_handle()
        shapes = [Shape.for_decode(size, depth) for size in report.decode_buckets for depth in report.depths]
        shapes += [Shape.for_prefill(size, self.config.max_running_requests) for size in report.prefill_buckets]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for shape in sorted(shapes, key=lambda shape: -shape.rows):
                self._graphs[shape] = Captured(self.step, shape, pack(_PADDING, shape), pool, self.device)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def _measure_costs(self) -> None:
        """Time rounds of padding, which do all the work of real ones but for attention over long contexts."""

        def run(size: int, depth: int) -> None:
            shape = Shape.for_decode(size, depth)
            launcher = self._graphs.get(shape) or Eager(self.step, shape, self.device)
            launcher.verify(pack(_PADDING, shape))
            launcher.catch_up()

        sizes = self.report.decode_buckets or _UNCAPTURED_SIZES
        seconds = tuple(costs.measure(partial(run, size), self.report.depths, self.device) for size in sizes)
        self.report = replace(self.report, costed_sizes=sizes, costs=seconds)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Pending:
        """Queue a step on the device. On a GPU this returns at once."""
        if plan.admissions:
            slots = upload([each.slot for each in plan.admissions], self.device, torch.int64)
            self.step.futures.admit(slots, plan.admissions)
            self.step.sampler.admit(slots, plan.admissions)
        if plan.new_pages:
            self.step.futures.add_pages(plan.new_pages)

        shape = Shape.of(plan, self.config.max_running_requests)
        launcher = self._graphs[shape] if plan.bucket else Eager(self.step, shape, self.device)
        emitted, published = launcher.verify(pack(plan, shape))[: len(plan.slots) + len(plan.chunks)], None
        if self.device.type == "cuda":
            emitted, published = emitted.to("cpu", non_blocking=True), torch.cuda.Event()
            published.record()
        launcher.catch_up()
        return Pending(plan.step, emitted, published)
