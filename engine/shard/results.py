"""What travels from the device to the host. The only waits for the device are here (I1)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.protocol import Logprobs, StepResult


class Download:
    """Tensors on their way to the host, behind an event of their own."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._arrived = [each.to("cpu", non_blocking=True) for each in tensors], None
        if tensors[0].is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record()

    def ready(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def wait(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensors


@dataclass(frozen=True)
class Pending:
    """A launched step."""

    step: int
    download: Download  # the emitted tokens and then, if any rows are scored, what `Scorer.score` gives
    scored: dict[int, range] = field(default_factory=dict)  # each segment's rows
    errors: dict[int, str] = field(default_factory=dict)
    compiled: list[str] = field(default_factory=list)

    def ready(self) -> bool:
        return self.download.ready()

    def tokens(self) -> list[list[int]]:
        emitted = self.download.wait()[0].numpy()
        return [row[1 : 1 + row[0]] for row in emitted[:, : 1 + emitted.shape[1] // 2].tolist()]

    def result(self) -> StepResult:
        emitted, *scores = self.download.wait()
        hits = emitted.numpy()[:, 2 + emitted.shape[1] // 2 :].sum(0).tolist()
        rows = (
            Logprobs(chosen, list(zip(tokens, values, strict=True)))
            for chosen, values, tokens in zip(*(each.tolist() for each in scores), strict=True)
        )
        logprobs = {segment: [next(rows) for _ in own] for segment, own in self.scored.items()}
        return StepResult(self.step, self.tokens(), hits, logprobs, self.errors, self.compiled)
