"""A launched step, and the result that it becomes."""

from dataclasses import dataclass, field

from engine.protocol import Logprobs, StepResult
from engine.shard.agreement import AgreementCheck
from engine.transfer import Download

_NOT_FINITE = "the model's logits for this request were NaN or infinite; in float16, try --dtype bfloat16"


@dataclass(frozen=True)
class Pending:
    step: int
    download: Download  # the emitted tokens and then, if any rows are scored, what `LogprobsComputer.score` gives
    scored: dict[int, range] = field(default_factory=dict)  # each segment's rows
    errors: dict[int, str] = field(default_factory=dict)
    compiled: list[str] = field(default_factory=list)
    commit: AgreementCheck | None = None

    def ready(self) -> bool:
        arrived = self.download.ready()
        if self.commit is not None:
            self.commit.check()
        return arrived

    def tokens(self) -> list[list[int]]:
        emitted = self.download.wait()[0].numpy()
        return [row[1 : 1 + row[0]] for row in emitted[:, : 1 + emitted.shape[1] // 2].tolist()]

    def result(self) -> StepResult:
        emitted, *scores = self.download.wait()
        taken = emitted.numpy()[:, 1 + emitted.shape[1] // 2 :]
        roots, *hits = taken.sum(0).tolist()
        errors = self.errors
        if roots < len(taken):
            errors = errors | {segment: _NOT_FINITE for segment, root in enumerate(taken[:, 0]) if not root}
        rows = (
            Logprobs(chosen, list(zip(tokens, values, strict=True)))
            for chosen, values, tokens in zip(*(each.tolist() for each in scores), strict=True)
        )
        logprobs = {segment: [next(rows) for _ in own] for segment, own in self.scored.items()}
        return StepResult(self.step, self.tokens(), hits, logprobs, errors, self.compiled)
