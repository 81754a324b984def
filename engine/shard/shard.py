"""A shard starts up, and then runs the plans that it is given."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from msgspec.structs import replace

from engine.config import EngineConfig
from engine.drafts.base import ProposalSpec
from engine.kernels.gemm.cpu import deferred_packing
from engine.parallel import ONE_RANK, Ranks
from engine.preflight import preflight
from engine.protocol import Admission, Padding, ShardReport, StepPlan
from engine.sampling.grammar import Compiler
from engine.shard import memory, startup
from engine.shard.agreement import AgreementCheck
from engine.shard.batch import Shape, logprob_offsets, pack, rows_at
from engine.shard.costs import CostMeter
from engine.shard.dealer import DealShape
from engine.shard.device import pick_device
from engine.shard.drafts import DealtDrafts, EvenDrafts, HostDrafts, NoDrafts, SuffixFlags
from engine.shard.graphs import CapturedDeal, Eager, Launcher, RunningStep
from engine.shard.learning import start_learner
from engine.shard.masks import Masks
from engine.shard.results import Pending
from engine.shard.setup import ShardSetup
from engine.shard.step import Stage
from engine.shard.swaps import DraftSwapper
from engine.transfer import Download, upload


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
        self._deal_graphs: dict[DealShape, CapturedDeal] = {}
        self._speculates: dict[int, bool] = {}  # by slot
        self._last_launched: Pending | None = None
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
            self.learner = start_learner(setup, self.step)
            if self.learner is not None:
                self.step = dataclasses.replace(self.step, tapes=self.learner.tapes)
            self.swapper = DraftSwapper(setup, self.step, models.options, self.learner)
            self.report = startup.make_report(setup, plan, device)
            # A weight update keeps the vocabulary, but may change the tokens that end a reply.
            if compiler is None or compiler.eos_tokens != self.report.eos_token_ids:
                compiler = Compiler(setup.target.folder, self.report.vocab_size, self.report.eos_token_ids)
            self.masks = Masks(compiler, self.step.logits_processor, self.ranks.attn_tp_group.rank == 0)
        if device.type == "cuda":
            with self._timed("capture"):
                restarting = previous is not None
                graphs = startup.capture(self.step, self.report, self.config.group_requests, device, restarting)
                self._graphs, self._deal_graphs = graphs
        if previous is not None:
            self.report = replace(
                self.report, costed_sizes=previous.costed_sizes, costs=previous.costs, round_costs=previous.round_costs
            )
        elif self.report.adaptive:
            with self._timed("costs"):
                self.measure_costs()

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.stage_seconds[stage] = time.perf_counter() - start

    @torch.inference_mode()
    def measure_costs(self) -> None:
        """Time rounds, for the report. It overwrites the caches, so no request may be running or cached."""

        def run(plan: StepPlan) -> None:
            self._start_step(plan, self._shape(plan)).launch_through(Stage.EXTEND)

        def deal(plan: StepPlan) -> None:
            self._deal(plan, None)

        self.report = CostMeter(self.step, self.report, self.config.group_requests, deal, run).measure()

    def _run_padding(self, shape: Shape) -> None:
        startup.run_padding(self._graphs.get(shape) or Eager(self.step, shape, self.device), shape)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Pending:
        """Queue a step on the device. On a GPU this returns at once, unless a request in the step has a grammar."""
        if plan.draft_swap is not None:
            self.swapper.apply(plan.draft_swap)
        if plan.is_poll:
            return Pending(plan.step, None, compiled=self.masks.compile(plan))
        tp_group = self.ranks.tp_group
        agreement = AgreementCheck(plan, tp_group, self.device) if tp_group.size > 1 else None
        compiled = self.masks.compile(plan)
        if self.learner is not None:
            self.learner.before_step(plan)
        if plan.admissions:
            self._admit(plan.admissions)
        self.step.futures.add_pages(plan)

        shape = self._shape(plan)
        matchers = self.masks.of(plan) if plan.needs_logits_processing else {}
        dealt = None
        if plan.is_ragged:
            self._deal(plan, shape.draft_padding)
            dealt = self._download_dealt(plan) if matchers else None
        running = self._start_step(plan, shape)
        outputs = running.outputs
        errors = {}
        if matchers:
            drafts: HostDrafts = dealt or NoDrafts()
            if plan.draft_length and not plan.is_ragged:
                running.launch_through(Stage.DRAFT)
                drafts = EvenDrafts(outputs.tokens, outputs.parents, plan.draft_length)
            running.launch_through(Stage.FORWARD)
            errors = self.masks.write(matchers, drafts)

        running.launch_through(Stage.SAMPLE)
        offsets = logprob_offsets(plan) if plan.logprob_segments else {}
        logprobs = []
        if offsets:
            rows = rows_at(offsets, outputs.cu_seqlens_q)
            logprobs = self.step.logprobs.compute(rows, outputs.accepted.next_tokens, plan.top_logprobs)
        sources: DealtDrafts | SuffixFlags | None = dealt
        if plan.is_ragged and dealt is None:
            sources = self._download_dealt(plan)
        elif outputs.from_suffix is not None:
            lengths = [plan.draft_length * self._speculates[slot] for slot in plan.slots]
            sources = SuffixFlags(Download(outputs.from_suffix[: len(lengths)]), lengths)
        download = Download(outputs.accepted.emitted[: len(plan.segments)], *logprobs)
        running.launch_through(Stage.EXTEND)

        pending = Pending(plan.step, download, offsets, errors, compiled, agreement, plan.draft_length, sources)
        if matchers:
            self.masks.follow(matchers, pending)
        if self._last_launched is not None and self.device.type == "cuda":
            self._last_launched.followed_at = time.perf_counter()
        self._last_launched = pending
        if self.learner is not None:
            self.learner.after_step()
        return pending

    def _shape(self, plan: StepPlan) -> Shape:
        return Shape.of(plan, self.report, self.config.group_requests)

    def _start_step(self, plan: StepPlan, shape: Shape) -> RunningStep:
        launcher = self._graphs[shape] if plan.has_graph else Eager(self.step, shape, self.device)
        return launcher.start(pack(plan, shape))

    def _deal(self, plan: StepPlan, padding: Padding | None) -> None:
        """Launch a ragged step's drafting."""
        dealer = self.step.dealer
        assert dealer is not None
        report = self.report
        if report.adaptive:
            dealer.calibration.upload(plan.step)
        slots = plan.slots
        spec = ProposalSpec(plan.draft_length, report.is_tree(plan.draft_length), report.adaptive, padding)
        shape = DealShape(plan.bucket or len(slots), spec)
        packed = shape.pack(plan.draft_budget or 0, slots)
        if shape in self._deal_graphs:
            self._deal_graphs[shape].launch(packed)
        else:
            dealer.run(shape, upload(packed, self.device))

    def _download_dealt(self, plan: StepPlan) -> DealtDrafts:
        dealer = self.step.dealer
        assert dealer is not None
        calibration = dealer.calibration if self.report.adaptive else None
        return DealtDrafts(dealer.table, plan, self.report.is_tree(plan.draft_length), calibration)

    def _admit(self, admissions: list[Admission]) -> None:
        slots = upload([admission.slot for admission in admissions], self.device, torch.int64)
        self.step.futures.admit(slots, admissions)
        self.step.target.state_pool.admit(slots, admissions)
        self.step.sampler.admit(slots, admissions)
        if self.step.drafter is not None:
            self.step.drafter.admit(admissions)
        for admission in admissions:
            self._speculates[admission.slot] = admission.speculate
            self.step.logits_processor.admit(admission.slot, admission.logits_params)
            self.masks.admit(admission.slot, admission.logits_params)
