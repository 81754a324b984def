"""A shard loads its models, sizes its pool, captures its graphs and then runs the plans that it is given."""

import logging
from collections import deque

import torch
from msgspec.structs import replace

from engine.checkpoints.spec import read_eos_tokens
from engine.checkpoints.weights import DummyWeights, Weights
from engine.config import EngineConfig
from engine.kernels.precompile import precompile
from engine.layout import parameters_a_rank
from engine.parallel import ONE_RANK, Ranks
from engine.preflight import preflight
from engine.protocol import ShardReport, StepPlan, reserved_rows
from engine.sampling import LogitsProcessor, LogprobsComputer, Sampler
from engine.sampling.grammar import Compiler
from engine.sampling.logprobs import ROWS_AT_ONCE
from engine.shard import costs, memory
from engine.shard.agreement import AgreementCheck
from engine.shard.batch import Shape, pack, scored_rows
from engine.shard.device import pick_attention, pick_device, pick_dtype
from engine.shard.futures import FutureMap
from engine.shard.graphs import Captured, Eager, Launcher, decode_buckets, prefill_buckets
from engine.shard.masks import Masks
from engine.shard.results import Pending
from engine.shard.step import Step
from engine.transfer import Download, upload

logger = logging.getLogger(__name__)

_DEFAULT_CHUNK = {"cuda": 8192, "cpu": 512}
_MIN_SAVED_STATES = 16
_UNCAPTURED_SIZES = (1, 6)  # few and small, as a CPU is slow; its costs grow in a straight line anyway
_PADDING = StepPlan(step=-1)


class Shard:
    def __init__(self, config: EngineConfig, ranks: Ranks = ONE_RANK) -> None:
        self.config, self.ranks, self.device = config, ranks, pick_device(config.device)
        self._graphs: dict[Shape, Launcher] = {}
        try:
            with torch.inference_mode():
                self._load()
                if self.device.type == "cuda":
                    self._capture()
                if len(self.report.draft_lengths) > 1:
                    self._measure_costs()
        except torch.OutOfMemoryError:
            fix = "lower --max-total-tokens or --chunked-prefill-size"
            raise memory.shortage(config, self.device, "an allocation failed while loading", fix) from None

    def _load(self) -> None:
        config, device, sources = self.config, self.device, preflight(self.config)
        spec, draft = sources.target.spec, sources.draft
        dtype = pick_dtype(config.dtype, spec, device)
        dtype_name = str(dtype).removeprefix("torch.")
        attend = pick_attention(config, device, dtype, spec.head_dim)
        draft_length, taps = (draft.draft_length, draft.taps) if draft else (0, ())
        max_round_rows = max(1 + draft_length, draft.scratch_rows if draft else 0)
        context = config.context_length or spec.max_positions
        chunk = context if config.chunked_prefill_size == -1 else config.chunked_prefill_size
        chunk = chunk or max(_DEFAULT_CHUNK[device.type] // config.groups, 1)
        graphs = device.type == "cuda" and not config.disable_cuda_graph
        slots, spare = config.group_requests + 1, reserved_rows(max_round_rows)
        # The dummy request grows as long as a step's padding.
        positions = max(context + spare, 1 + prefill_buckets(chunk)[-1])

        memory.check_weights_fit(config, device, parameters_a_rank(config, spec) * dtype.itemsize)
        if spec.fp8:
            logger.warning("FP8 weights are expanded to %s as they load, and take that much memory", dtype_name)
        reader = DummyWeights if config.load_format == "dummy" else Weights
        with reader(sources.target.folder, dtype, device).exactly() as weights:
            target = sources.target.model(weights, spec, positions, taps, self.ranks)
        sampler, drafter = Sampler(slots, device), None
        if draft is not None:
            if taps:
                logger.info("the %s draft taps the inputs of layers %s", draft.algorithm, list(taps))
            drafter = draft.load(target, sampler, positions)
        futures = FutureMap(slots, positions, config.page_size, drafter.state_size if drafter else 0, target.embedding)
        drawn_rows = slots * max_round_rows
        eos_tokens = tuple(each for each in read_eos_tokens(sources.target.folder) if 0 <= each < spec.vocab_size)
        most_rows = max(chunk + slots, drawn_rows, prefill_buckets(chunk)[-1])
        logits_processor = LogitsProcessor(slots, drawn_rows, spec.vocab_size, device)
        self.step = Step(
            target,
            drafter,
            sampler,
            logits_processor,
            LogprobsComputer(target.head, most_rows),
            futures,
            self.ranks.group,
        )
        self.masks = Masks(Compiler(sources.target.folder, spec.vocab_size, eos_tokens), logits_processor)

        saved = max(config.group_requests, _MIN_SAVED_STATES) if spec.delta.layers else 0
        state_bytes = (slots + saved) * target.states.bytes_per_entry(max_round_rows)
        memory.check_states_fit(config, device, state_bytes)
        working = memory.working_bytes(
            config, spec, dtype.itemsize, len(taps), most_rows, max(drawn_rows, ROWS_AT_ONCE)
        )
        pools = [target.pool, drafter.pool] if drafter else [target.pool]
        pages = memory.pool_pages(
            config,
            device,
            token_bytes=sum(pool.bytes_per_token for pool in pools),
            working=working + state_bytes,
            least_tokens=(config.context_length or 2) + spare,
        )
        target.states.allocate(slots, saved, max_round_rows)
        for pool in pools:
            pool.allocate(1 + pages, config.page_size, attend)
        if (held := pages * config.page_size - spare) < context:
            logger.warning("the KV pool limits the context to %d tokens, of the model's %d", held, context)

        self.report = ShardReport(
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            dtype=dtype_name,
            vocab_size=spec.vocab_size,
            eos_token_ids=eos_tokens,
            context_length=min(context, held),
            pages=pages,
            chunk_size=chunk,
            algorithm=draft.algorithm if draft else "none",
            draft_lengths=costs.draft_length_ladder(draft_length) if config.speculative_adaptive else (draft_length,),
            max_round_rows=max_round_rows,
            aux_layers=taps,
            kv_lookahead=draft.kv_lookahead if draft else 0,
            decode_buckets=decode_buckets(config.group_requests) if graphs else (),
            # Groups share a graph only in a round, as each has a shape of its own while any prefills.
            prefill_buckets=prefill_buckets(chunk) if graphs and config.groups == 1 else (),
            saved_states=saved,
        )

    def _capture(self) -> None:
        """Capture every graph, largest first so that the others fit in its memory."""
        report, pool = self.report, torch.cuda.graph_pool_handle()
        shapes = [
            Shape.for_decode(size, draft_length)
            for size in report.decode_buckets
            for draft_length in report.draft_lengths
        ]
        shapes += [Shape.for_prefill(size, self.config.group_requests) for size in report.prefill_buckets]
        shapes += [shape._replace(needs_logits_processing=True) for shape in shapes]
        shapes.sort(key=lambda shape: -shape.rows)
        with precompile():
            for shape in (each for each in shapes if each.needs_logits_processing):
                self._run_padding(shape)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # another stream cannot reuse the rehearsal's memory
        with torch.cuda.stream(torch.cuda.Stream()):
            for shape in shapes:
                self._graphs[shape] = Captured(self.step, shape, pack(_PADDING, shape), pool, self.device)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def _measure_costs(self) -> None:
        """Time rounds of padding, which do all the work of real ones but for attention over long contexts."""

        def run(size: int, draft_length: int) -> None:
            self._run_padding(Shape.for_decode(size, draft_length))

        sizes = self.report.decode_buckets or _UNCAPTURED_SIZES
        seconds = costs.measure(run, sizes, self.report.draft_lengths, self.device)
        self.report = replace(self.report, costed_sizes=sizes, costs=seconds)

    def _run_padding(self, shape: Shape) -> None:
        launcher = self._graphs.get(shape) or Eager(self.step, shape, self.device)
        deque(launcher.launch(pack(_PADDING, shape)), maxlen=0)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Pending:
        """Queue a step on the device. On a GPU this returns at once, unless a request in the step has a grammar."""
        commit = AgreementCheck(plan, self.ranks.world, self.device) if self.ranks.world.size > 1 else None
        compiled = self.masks.compile(plan)
        if plan.admissions:
            slots = upload([each.slot for each in plan.admissions], self.device, torch.int64)
            self.step.futures.admit(slots, plan.admissions)
            self.step.target.states.admit(slots, plan.admissions)
            self.step.sampler.admit(slots, plan.admissions)
            for each in plan.admissions:
                self.step.logits_processor.admit(each.slot, each.logits_params)
                self.masks.admit(each.slot, each.logits_params)
        if plan.new_pages:
            self.step.futures.add_pages(plan.new_pages)

        shape = Shape.of(plan, self.config.group_requests)
        launcher = self._graphs[shape] if plan.bucket else Eager(self.step, shape, self.device)
        stages, matchers, errors = launcher.launch(pack(plan, shape)), {}, {}
        if plan.needs_logits_processing:
            matchers, drafts = self.masks.of(plan), next(stages)
            arriving = Download(*drafts) if matchers else None
            next(stages)
            if arriving is not None:
                errors = self.masks.write(matchers, arriving, 1 + plan.draft_length)
        emitted, following = next(stages)
        scored, scores = scored_rows(plan) if plan.logprob_segments else {}, []
        if scored:
            scores = self.step.logprobs.score(
                [row for rows in scored.values() for row in rows], following, plan.top_logprobs
            )
        download = Download(emitted[: len(plan.slots) + len(plan.chunks)], *scores)
        deque(stages, maxlen=0)

        pending = Pending(plan.step, download, scored, errors, compiled, commit)
        if matchers:
            self.masks.follow(matchers, pending)
        return pending
