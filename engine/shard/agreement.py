"""The orchestrator proposes a step and the shards commit it: each shows all the others what it is about to run."""

import torch

from engine.parallel import ProcessGroup
from engine.protocol import StepPlan
from engine.transfer import Download, upload


class DisagreementError(RuntimeError):
    """The ranks were about to run different steps, whose collectives would hang or mix up their rows."""


class AgreementCheck:
    """The gather has a fixed size and its own event, so it arrives whatever becomes of the collectives after it."""

    def __init__(self, plan: StepPlan, world: ProcessGroup, device: torch.device) -> None:
        mode, counts = (plan.padding.mode, plan.padding.counts) if plan.padding else ("max_len", (plan.rows,))
        own = [plan.step, plan.bucket, plan.needs_logits_processing, mode == "sum_len", *counts]
        self._download: Download | None = Download(world.gather(upload([own], device, torch.int64)))
        self.check()

    def check(self) -> None:
        """Raise if the views have arrived and differ. Never waits."""
        if self._download is None or not self._download.ready():
            return
        views, self._download = self._download.wait()[0].tolist(), None
        for rank, view in enumerate(views):
            if view != views[0]:
                raise DisagreementError(f"rank 0 was to run {_describe(views[0])}, but rank {rank} {_describe(view)}")


def _describe(view: list[int]) -> str:
    step, bucket, needs_logits_processing, packed, *counts = view
    mode = "sum_len" if packed else "max_len"
    return f"step {step} ({mode}, rows {counts}, bucket {bucket}{', with options' * needs_logits_processing})"
