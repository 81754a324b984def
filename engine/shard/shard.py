"""A shard starts up, and then runs the plans that it is given."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from msgspec.structs import replace

from engine.config import EngineConfig
from engine.kernels.gemm.cpu import deferred_packing
from engine.parallel import ONE_RANK, Ranks
from engine.preflight import preflight
from engine.protocol import Admission, ShardReport, StepPlan
from engine.sampling.grammar import Compiler
from engine.shard import costs, memory, startup
from engine.shard.agreement import AgreementCheck
from engine.shard.batch import Shape, logprob_rows, pack
from engine.shard.device import pick_device
from engine.shard.graphs import Eager, Launcher
from engine.shard.masks import Masks
from engine.shard.results import Pending
from engine.shard.setup import ShardSetup
from engine.shard.step import Stage
from engine.transfer import Download, upload

_UNCAPTURED_SIZES = (1, 6)  # few and small, since a CPU is slow and its costs are linear in the batch size


class Shard:
    def __init__(
        self,
        config: EngineConfig,
        ranks: Ranks = ONE_RANK,
        previous: ShardReport | None = None,
        compiler: Compiler | None = None,
    ) -> None:
        """`previous` is the report of an earlier start with the same settings, whose work need not be repeated.

        `compiler` is a grammar compiler that was made ahead of time for this model's vocabulary.
        """
        self.config = config
        self.ranks = ranks
        self.device = pick_device(config.device)
        self.stage_seconds: dict[str, float] = {}
        self._graphs: dict[Shape, Launcher] = {}
        sources = preflight(config)
        setup = ShardSetup(config, sources.target, sources.draft, ranks, self.device.type)
        try:
            # Streams are waiting for a restart, so it serves first and packs its CPU weights afterwards.
            with nullcontext() if previous is None else deferred_packing():
                self._start(setup, previous, compiler)
        except torch.OutOfMemoryError:
            fix = "lower --max-total-tokens or --chunked-prefill-size"
            raise memory.shortage(setup, "an allocation failed while loading", fix) from None

    @torch.inference_mode()
    def _start(self, setup: ShardSetup, previous: ShardReport | None, compiler: Compiler | None) -> None:
        device = self.device
        with self._timed("weights"):
            setup = startup.choose_sizes(setup, device, previous)
            self.config = setup.config
            models = startup.load_models(setup, device)
        with self._timed("allocate"):
            plan = memory.plan_memory(setup, memory.available_bytes(self.config, device))
            self.step = startup.allocate(setup, models, plan, device)
            self.report = startup.make_report(setup, plan, device)
            # A weight update keeps the vocabulary, but may change the tokens that end a reply.
            if compiler is None or compiler.eos_tokens != self.report.eos_token_ids:
                compiler = Compiler(setup.target.folder, self.report.vocab_size, self.report.eos_token_ids)
            self.masks = Masks(compiler, self.step.logits_processor, self.ranks.attn_tp_group.rank == 0)
        if device.type == "cuda":
            with self._timed("capture"):
                restarting = previous is not None
                self._graphs = startup.capture(self.step, self.report, self.config.group_requests, device, restarting)
        if previous is not None:
            self.report = replace(self.report, costed_sizes=previous.costed_sizes, costs=previous.costs)
        elif len(self.report.draft_lengths) > 1:
            with self._timed("costs"):
                self._measure_costs()

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.stage_seconds[stage] = time.perf_counter() - start

    def _measure_costs(self) -> None:
        """Time rounds of padding, which do all the work of real ones except attention over long contexts."""

        def run(num_segments: int, draft_length: int) -> None:
            self._run_padding(Shape.for_decode(num_segments, draft_length))

        sizes = self.report.decode_buckets or _UNCAPTURED_SIZES
        seconds = costs.measure(run, sizes, self.report.draft_lengths, self.device)
        self.report = replace(self.report, costed_sizes=sizes, costs=seconds)

    def _run_padding(self, shape: Shape) -> None:
        startup.run_padding(self._graphs.get(shape) or Eager(self.step, shape, self.device), shape)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Pending:
        """Queue a step on the device. On a GPU this returns at once, unless a request in the step has a grammar."""
        if plan.is_poll:
            return Pending(plan.step, None, compiled=self.masks.compile(plan))
        tp_group = self.ranks.tp_group
        agreement = AgreementCheck(plan, tp_group, self.device) if tp_group.size > 1 else None
        compiled = self.masks.compile(plan)
        if plan.admissions:
            self._admit(plan.admissions)
        self.step.futures.add_pages(plan)

        shape = Shape.of(plan, self.config.group_requests)
        launcher = self._graphs[shape] if plan.bucket else Eager(self.step, shape, self.device)
        running = launcher.start(pack(plan, shape))
        outputs = running.outputs
        matchers = self.masks.of(plan) if plan.needs_logits_processing else {}
        errors = {}
        if matchers:
            running.launch_through(Stage.DRAFT)
            drafts = Download(outputs.tokens) if outputs.parents is None else Download(outputs.tokens, outputs.parents)
            running.launch_through(Stage.FORWARD)
            errors = self.masks.write(matchers, drafts, 1 + plan.draft_length)

        running.launch_through(Stage.SAMPLE)
        wanted_rows = logprob_rows(plan) if plan.logprob_segments else {}
        logprobs = []
        if wanted_rows:
            rows = [row for segment_rows in wanted_rows.values() for row in segment_rows]
            logprobs = self.step.logprobs.compute(rows, outputs.accepted.next_tokens, plan.top_logprobs)
        download = Download(outputs.accepted.emitted[: len(plan.segments)], *logprobs)
        running.launch_through(Stage.EXTEND)

        pending = Pending(plan.step, download, wanted_rows, errors, compiled, agreement)
        if matchers:
            self.masks.follow(matchers, pending)
        return pending

    def _admit(self, admissions: list[Admission]) -> None:
        slots = upload([admission.slot for admission in admissions], self.device, torch.int64)
        self.step.futures.admit(slots, admissions)
        self.step.target.state_pool.admit(slots, admissions)
        self.step.sampler.admit(slots, admissions)
        for admission in admissions:
            self.step.logits_processor.admit(admission.slot, admission.logits_params)
            self.masks.admit(admission.slot, admission.logits_params)
