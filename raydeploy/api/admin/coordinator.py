"""Pauses, resumes and updates all engines together.

The API replica that gets the admin request runs the operation. It first closes the gate of every API replica, which
holds back new requests and keeps other operations out. If it dies, the gates open by themselves.
"""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator

from msgspec.structs import replace

from engine.config import EngineConfig
from engine.errors import OutriderError
from engine.text import Tokenizer
from raydeploy.api.admin.member import Backlog, Member
from raydeploy.api.admin.replicas import Replicas
from raydeploy.api.http.errors import ConflictError
from raydeploy.cluster.control import Checkpoint, ControlState, DraftUpdate, PauseMode, Refusal
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

_POLL_S = 0.1
_RENEW_S = 1.0


class UpdateError(OutriderError):
    """The engines serve the weights that they had."""


class _Operation:
    def __init__(self, replicas: Replicas, state: ControlState) -> None:
        self.id = uuid.uuid4().hex
        self.state = state
        """The API replicas are given this when the operation ends, however it ends."""
        self._replicas = replicas

    async def hold(self, recall: bool = False) -> Backlog:
        backlogs = await self._replicas.ask_apis("hold", self.id, recall)
        if None in backlogs:
            raise ConflictError("another pause, continue or weight update is under way; send this one when it ends")
        return Backlog(sum(each.begun for each in backlogs), sum(each.held for each in backlogs))

    async def keep_holding(self) -> None:
        """Renew the gates until cancelled. This also closes those of API replicas that have started meanwhile."""
        while True:
            await asyncio.sleep(_RENEW_S)
            with contextlib.suppress(OutriderError):
                await self.hold()

    async def change(self, checkpoint: Checkpoint | None, pause: PauseMode | None) -> str | None:
        """Bring every engine to a new state. Returns the reason if one could not get there."""
        self.state = replace(self.state, serial=self.state.serial + 1, checkpoint=checkpoint, pause=pause)
        try:
            results = await self._replicas.run_on_engines("apply", self.state)
        except EngineDownError as error:
            return str(error)
        return _first_refusal(results)

    async def set_draft(self, draft: DraftUpdate | None) -> str | None:
        self.state = replace(self.state, draft=draft)
        return await self.change(self.state.checkpoint, self.state.pause)

    async def set_pause(self, pause: PauseMode | None) -> None:
        if reason := await self.change(self.state.checkpoint, pause):
            raise EngineDownError(reason)


class Coordinator:
    def __init__(self, member: Member, replicas: Replicas, tokenizer: Tokenizer) -> None:
        self._member = member
        self._tokenizer = tokenizer
        self._replicas = replicas

    async def pause(self, mode: PauseMode) -> None:
        async with self._operation() as operation:
            if mode == "abort":
                await self._replicas.ask_apis("abort", None)
            await operation.set_pause(mode)
        logger.info("generation is paused (%s)", mode)

    async def resume(self) -> None:
        async with self._operation() as operation:
            await operation.set_pause(None)
        logger.info("generation continues")

    async def flush_cache(self, timeout: float) -> bool:
        """Returns false if an engine still had running requests after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not all(await self._replicas.ask_engines("flush_cache")):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_POLL_S)
        return True

    async def update_weights(self, path: str, version: str | None, abort_all: bool) -> int:
        """Load a checkpoint on every engine, or raise `UpdateError`. Returns how many choices waited for it."""
        config = await self._check(path)
        async with self._operation() as operation:
            before = operation.state
            checkpoint = Checkpoint(config, before.weight_version if version is None else version, operation.id)
            await self._drain(operation, abort_all)
            if reason := await operation.change(checkpoint, before.pause):
                logger.warning("the update to %r failed, because %r", path, reason)
                # Other engines may have loaded it, and must go back.
                if second_reason := await operation.change(before.checkpoint, before.pause):
                    raise EngineDownError(f"the update failed ({reason}), and so did the return: {second_reason}")
                raise UpdateError(reason)
            logger.info("the engines have loaded %r as version %r", path, checkpoint.version)
            with contextlib.suppress(OutriderError):  # the update stands, even if a replica cannot be counted
                return (await operation.hold()).held
            return 0

    async def update_draft(self, path: str) -> None:
        """Load a draft on every engine while its requests go on, or raise `UpdateError`."""
        async with self._operation() as operation:
            before = operation.state.draft
            if reason := await operation.set_draft(DraftUpdate(path, operation.id)):
                logger.warning("the draft %r was not loaded, because %r", path, reason)
                await operation.set_draft(before)
                raise UpdateError(reason)
        logger.info("the engines have loaded the draft %r", path)

    async def _check(self, path: str) -> EngineConfig:
        """Have each engine validate the checkpoint on its own nodes, while it goes on serving."""
        await self._check_one_deployment()
        digest = await asyncio.to_thread(self._tokenizer.digest)
        results = await self._replicas.run_on_engines("check_update", path, digest)
        if reason := _first_refusal(results):
            raise UpdateError(reason)
        return results[0]

    async def _drain(self, operation: _Operation, abort_all: bool) -> None:
        """Wait until no reply is part of the way through. Those that have no tokens yet wait for the new weights."""
        if abort_all:
            await self._replicas.ask_apis("abort", None)
        backlog = await operation.hold(recall=True)
        pause = operation.state.pause
        try:
            if backlog.begun and pause is not None:
                await operation.set_pause(None)  # only the replies that have begun are left in the engines
            while backlog.begun:
                await asyncio.sleep(_POLL_S)
                backlog = await operation.hold(recall=True)
        finally:
            if operation.state.pause != pause:
                await operation.set_pause(pause)

    async def _check_one_deployment(self) -> None:
        states = await self._replicas.ask_engines("control_state")
        if any(state.deploy_id != self._member.state.deploy_id for state in states):
            raise ConflictError("the application is being redeployed; send this again when that has ended")

    @contextlib.asynccontextmanager
    async def _operation(self) -> AsyncIterator[_Operation]:
        await self._check_one_deployment()
        operation = _Operation(self._replicas, self._member.state)
        renewing = asyncio.create_task(operation.keep_holding())
        try:
            await operation.hold()
            operation.state = await self._replicas.newest_state(self._member.state)
            yield operation
        finally:
            renewing.cancel()
            # A replica that misses this opens its gate when the lease ends.
            with contextlib.suppress(EngineDownError):
                await self._replicas.ask_apis("release", operation.id, operation.state)


def _first_refusal(results: list[object]) -> str | None:
    return next((each.reason for each in results if isinstance(each, Refusal)), None)
