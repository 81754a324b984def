"""Before each step, every rank shows the others what it is about to run, so a disagreement is an error, not a hang."""

import torch

from engine.parallel import ProcessGroup
from engine.protocol import StepPlan
from engine.transfer import Download, upload


class DisagreementError(RuntimeError):
    """The ranks were about to run different steps, whose collectives would hang or mix up their rows."""


class AgreementCheck:
    """Its all-gather has a fixed size and its own event, so it completes even if the step's collectives never do."""

    def __init__(self, plan: StepPlan, tp_group: ProcessGroup, device: torch.device) -> None:
        packed = plan.padding is not None and plan.padding.mode == "sum_len"
        counts = plan.padding.counts if plan.padding else (plan.rows,)
        view = [plan.step, plan.row_bucket or plan.bucket, plan.needs_logits_processing, packed, *counts]
        self._download: Download | None = Download(tp_group.all_gather(upload([view], device, torch.int64)))
        self.check()

    def check(self) -> None:
        """Raise if the ranks' views have arrived and differ. Never waits."""
        if self._download is None or not self._download.ready():
            return
        views = self._download.wait()[0].tolist()
        self._download = None
        for rank, view in enumerate(views):
            if view != views[0]:
                raise DisagreementError(f"rank 0 was to run {_describe(views[0])}, but rank {rank} {_describe(view)}")


def _describe(view: list[int]) -> str:
    step, bucket, needs_logits_processing, packed, *counts = view
    mode = "sum_len" if packed else "max_len"
    suffix = ", with logits processing" if needs_logits_processing else ""
    return f"step {step} ({mode}, rows {counts}, bucket {bucket}{suffix})"
