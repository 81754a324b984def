"""Which requests may have caused an engine's failure.

The orchestrator tells each API replica which of its requests are running. The API replica keeps that knowledge,
because it outlives every process of the engine, and `raydeploy.api.client.attempts` acts on it.
"""

from raydeploy.cluster.messages import Loss


class RunningRequests:
    """Follows which requests the shards are working on, from one step to the next."""

    def __init__(self) -> None:
        self._in_last_step: set[str] = set()
        self._leaving: set[str] = set()  # in the step before the last, and not in the last

    def update(self, in_step: set[str]) -> tuple[set[str], set[str]]:
        """Take the requests of a new step. Returns those that now count as running, and those that no longer do."""
        # The step before is still in flight, so a request that was preempted just now can still crash a shard.
        started = in_step - self._in_last_step - self._leaving
        stopped = self._leaving - in_step
        self._leaving = self._in_last_step - in_step
        self._in_last_step = in_step
        return started, stopped


def judge(request_id: str, reason: str, on_trial: str | None, orchestrator_at_fault: bool) -> Loss:
    """The loss of a request that was in an engine when it failed. `on_trial` had that engine to itself.

    Waiting requests never reach a shard, so they are spared unless the orchestrator raised an error or hung.
    """
    if on_trial is None:
        return Loss(reason, suspect=True, spares_waiting=not orchestrator_at_fault)
    alone = on_trial == request_id
    return Loss(reason, suspect=alone, proven=alone)
