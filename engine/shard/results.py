"""A launched step, and the result that it becomes."""

import time
from dataclasses import dataclass, field

from engine.kernels.speculation.accept import split_emitted
from engine.protocol import Logprobs, StepResult
from engine.shard.agreement import AgreementCheck
from engine.shard.drafts import DealtDrafts, SuffixFlags
from engine.transfer import Download

_NOT_FINITE = "the model's logits for this request were NaN or infinite; in float16, try --dtype bfloat16"


@dataclass
class Pending:
    step: int
    download: Download | None
    """`Accepted.emitted`, and then any tensors from `LogprobsComputer.compute`. A poll has none."""
    logprob_offsets: dict[int, range] = field(default_factory=dict)  # by segment
    errors: dict[int, str] = field(default_factory=dict)
    compiled: list[int] = field(default_factory=list)
    agreement: AgreementCheck | None = None
    draft_length: int = 0
    drafts: DealtDrafts | SuffixFlags | None = None
    followed_at: float | None = None
    """When the next step had been launched, if it has been."""

    def ready(self) -> bool:
        arrived = self.download is None or self.download.ready()
        if self.agreement is not None:
            self.agreement.check()
        return arrived

    def tokens(self) -> list[list[int]]:
        if self.download is None:
            return []
        counts, tokens, _ = split_emitted(self.download.wait()[0].numpy())
        return [row[:count] for count, row in zip(counts.tolist(), tokens.tolist(), strict=True)]

    def result(self) -> StepResult:
        if self.download is None:
            return StepResult(self.step, [], [], compiled=self.compiled)
        emitted, *logprob_tensors = self.download.wait()
        slack_seconds = 0.0 if self.followed_at is None else time.perf_counter() - self.followed_at
        _, _, on_path = split_emitted(emitted.numpy())
        num_finite, *hits = on_path[:, : 1 + self.draft_length].sum(0).tolist()
        errors = self.errors
        if num_finite < len(on_path):  # a root is on its path unless the logits were not finite
            errors = errors | {segment: _NOT_FINITE for segment, finite in enumerate(on_path[:, 0]) if not finite}
        rows = (
            Logprobs(chosen, list(zip(token_ids, values, strict=True)))
            for chosen, values, token_ids in zip(*(tensor.tolist() for tensor in logprob_tensors), strict=True)
        )
        logprobs = {segment: [next(rows) for _ in wanted] for segment, wanted in self.logprob_offsets.items()}
        result = StepResult(self.step, self.tokens(), hits, logprobs, errors, self.compiled)
        result.slack_seconds = slack_seconds
        if self.drafts is not None:
            self.drafts.add_to(result, on_path)
        return result
