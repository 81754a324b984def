"""The `engine` deployment. Its calls carry no tokens: they stay open so that Serve can route, drain and scale."""

import asyncio
import contextlib
import dataclasses
import logging

from msgspec.structs import replace
from ray import serve

from engine.config import EngineConfig
from engine.errors import OutriderError
from engine.text.tokenizer import TokenizerDigest
from raydeploy.cluster.actor_set import ActorSet, Predecessor, summarize
from raydeploy.cluster.autoscaling import SLOT_SHARE
from raydeploy.cluster.control import Checkpoint, ControlState, Refusal
from raydeploy.cluster.messages import Destination, EngineFigures, EngineStatus, Loss, StandbyStatus, model_key
from raydeploy.cluster.placement import Place, Reservation
from raydeploy.cluster.standby import Standby
from raydeploy.cluster.supervisor import EngineDownError, Supervisor
from raydeploy.settings import ServeConfig

logger = logging.getLogger("ray.serve")

_PROBE_WAIT_S = 3
"""Less than an API replica waits, so that a silent engine's restarts are still reported."""
_HOLD_S = 2
"""How long a request waits here for a restart, before it is sent back to try another engine."""
_RESTART_PAUSES_S = (0, 5)
"""The pause before each try at a restart. The second is for a set that died or ran short of memory as it loaded."""


class EngineReplica:
    """Restarts its own actors in its own placement group. Serve, which is far slower, steps in if that fails."""

    async def __init__(self, config: EngineConfig, deployment: ServeConfig, control: ControlState) -> None:  # type: ignore[misc]
        self._name = serve.get_replica_context().replica_id.unique_id
        self._config = config
        self._model = model_key(config.model, config.revision)
        self._deployment = deployment
        self._control = control
        self._restarts = 0
        self._weight_loads = {"loaded": 0, "failed": 0}
        self._changing = asyncio.Lock()  # held by a restart, a pause or a weight update
        self._failed_places: list[Place] = []  # the shards of starts that have failed since the last that did not
        self._standby = Standby(self._spawn, deployment.watchdog_timeout)
        self._restarted = asyncio.Event()
        self._supervisor = await self._start(control.checkpoint)
        self._keeper = asyncio.create_task(self._keep_running())

    async def generate(self, request_id: str, submit: bytes, to: Destination) -> Loss | None:
        """Returns `None` when the request ends, or why it was lost. Serve would log a traceback for each exception."""
        if to.model != self._model:
            return Loss("the engine has another model")
        if self._supervisor.failure is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_S):
                    await self._restarted.wait()
        supervisor = self._supervisor
        if supervisor.failure is not None:
            return Loss(supervisor.failure, waited=True)
        if to.weights_id not in (None, supervisor.weights_id):
            return Loss("the engine has other weights", weights_gone=True)
        try:
            await supervisor.run(request_id, submit)
        except EngineDownError:
            return supervisor.loss_of(request_id)
        return None

    async def status(self) -> EngineStatus | None:
        """`None` if this engine has failed or does not answer."""
        try:
            asking = self._supervisor.status(self._name, self._restarts, self._standby_status())
            status = await asyncio.wait_for(asking, _PROBE_WAIT_S)
        except (EngineDownError, TimeoutError):
            return None
        # API replicas know their engines by the deployed model, whatever weights have been loaded since.
        deployed = self._config
        return replace(
            status, model=deployed.model, revision=deployed.revision, weight_version=self._control.weight_version
        )

    async def figures(self) -> EngineFigures:
        working = None
        with contextlib.suppress(EngineDownError, TimeoutError):
            working = await asyncio.wait_for(self._supervisor.probe(), _PROBE_WAIT_S)
        standby = self._standby_status()
        return EngineFigures(self._name, self._restarts, working, self._model, standby, self._weight_loads)

    async def control_state(self) -> ControlState:
        return self._control

    async def flush_cache(self) -> bool:
        """Returns false if requests are running."""
        try:
            return not (await self._supervisor.probe(flush=True)).stats.running
        except EngineDownError:
            return True  # it will restart with an empty cache

    async def check_update(self, path: str, tokenizer: TokenizerDigest) -> EngineConfig | Refusal:
        try:
            return await self._supervisor.check_update(path, tokenizer)
        except OutriderError as error:
            return Refusal(str(error))

    async def apply(self, state: ControlState) -> Refusal | None:
        """Pause, continue or load other weights, as a newer state says. It goes on if its caller dies."""
        return await asyncio.shield(self._apply(state))

    async def record_routing_stats(self) -> dict[str, object]:
        return {
            "model": self._model,
            "weights_id": self._supervisor.weights_id,
            "restarting": self._supervisor.failure is not None,
            "requests": self._supervisor.requests,
            "slots": self._slots(),
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {SLOT_SHARE: self._slots() / self._config.max_running_requests}

    async def check_health(self) -> None:
        if self._keeper.done():
            self._keeper.result()

    async def __del__(self) -> None:
        if hasattr(self, "_keeper"):
            self._keeper.cancel()
            self._standby.close()
            self._supervisor.close()

    def _slots(self) -> int:
        """Fewer than the configured default if the shards were short of memory."""
        return self._supervisor.report.max_running_requests or self._config.max_running_requests

    def _spawn(self) -> ActorSet:
        settings = self._deployment
        return ActorSet(self._loading, Reservation.of(settings.gpus_per_shard or 0, settings.standby))

    def _standby_status(self) -> StandbyStatus | None:
        return self._standby.status() if self._deployment.standby else None

    async def _start(self, checkpoint: Checkpoint | None, predecessor: Predecessor | None = None) -> Supervisor:
        """Start the actors on an update's weights, or with `None` on the deployed model's."""
        settings = self._deployment
        self._loading = self._config if checkpoint is None else checkpoint.config
        if (draft := self._control.draft) is not None:
            self._loading = dataclasses.replace(self._loading, speculative_draft_model_path=draft.path)
        update_id = "" if checkpoint is None else checkpoint.id
        if predecessor is not None:
            predecessor = predecessor._replace(places=[*predecessor.places, *self._failed_places])
        actors = await self._standby.take()
        supervisor = Supervisor(self._loading, actors, settings.min_engines, update_id)
        try:
            await supervisor.start(settings.watchdog_timeout, predecessor)
        except Exception:
            self._failed_places += actors.shard_places
            raise
        self._failed_places.clear()
        supervisor.set_pause(self._control.pause)
        stages = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in supervisor.start_seconds.items())
        logger.info("the engine has started: %s", stages)
        if settings.standby:
            self._standby.refill()
        return supervisor

    async def _replace_actors(self, checkpoint: Checkpoint | None) -> None:
        """Start new actors once the closed ones have given back their memory."""
        self._supervisor = await self._start(checkpoint, self._supervisor.as_predecessor())
        self._restarted.set()
        self._restarted = asyncio.Event()

    async def _keep_running(self) -> None:
        while True:
            await self._supervisor.closed.wait()
            async with self._changing:
                if self._supervisor.closed.is_set():  # or else a weight update has replaced it
                    await self._restart()

    async def _restart(self) -> None:
        failed = self._supervisor
        for pause in _RESTART_PAUSES_S:
            await asyncio.sleep(pause)
            logger.warning("restarting the engine, because %s", failed.failure)
            try:
                await self._replace_actors(self._control.checkpoint)
            except Exception:
                logger.exception("the engine could not be restarted")
            else:
                self._restarts += 1
                return
        failed.check()  # fails the health check, so that Serve replaces this replica

    async def _apply(self, state: ControlState) -> Refusal | None:
        async with self._changing:
            if not self._control.is_behind(state.deploy_id, state.serial):
                return None
            if state.checkpoint != self._control.checkpoint and (refusal := await self._load(state.checkpoint)):
                return refusal
            if state.draft is not None and state.draft != self._control.draft:
                try:
                    await self._supervisor.load_draft(state.draft.path)
                except OutriderError as error:
                    return Refusal(str(error))
            self._control = state
            self._supervisor.set_pause(state.pause)
        with contextlib.suppress(EngineDownError):  # it will restart in this state
            await self._supervisor.until_no_step()
        return None

    async def _load(self, checkpoint: Checkpoint | None) -> Refusal | None:
        """Restart on other weights. If they do not load, read the present ones back from disk."""
        self._supervisor.close("its weights are being updated")
        try:
            await self._replace_actors(checkpoint)
        except Exception as error:
            self._weight_loads["failed"] += 1
            with contextlib.suppress(Exception):  # `_keep_running` then tries again, and logs the cause
                await self._replace_actors(self._control.checkpoint)
            return Refusal(str(error) if isinstance(error, OutriderError) else summarize(error))
        self._weight_loads["loaded"] += 1
        return None
