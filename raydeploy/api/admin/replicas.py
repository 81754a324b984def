"""Calls to every API replica and every engine of this application."""

import asyncio
from functools import cached_property, reduce
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from raydeploy.api.client.gather import answers, gather
from raydeploy.api.rollout import state
from raydeploy.cluster.control import ControlState
from raydeploy.cluster.supervisor import EngineDownError


class Replicas:
    """Make it inside a replica of either deployment."""

    def __init__(self) -> None:
        self._application = serve.get_replica_context().app_name

    async def join(self, deploy_id: str) -> ControlState:
        """The state that a new replica starts in: the newest among the replicas that were deployed with it."""
        code_version = serve.get_replica_context().code_version
        copies = await self._states()
        # After a failed redeploy is rolled back, Serve has built the application again but has kept its replicas.
        kept = [copy for copy in copies if code_version is not None and copy.code_version == code_version]
        start = kept[0] if kept else ControlState(deploy_id, code_version)
        return reduce(ControlState.newest, copies, start)

    async def newest_state(self, known: ControlState) -> ControlState:
        return reduce(ControlState.newest, await self._states(), known)

    async def engine_states(self) -> list[ControlState]:
        """The copies of the engines that Serve routes to, which leaves out those that it is draining."""
        return await gather(self._engines, "control_state", ControlState)

    async def ask_apis(self, method: str, *arguments: object) -> list[Any]:
        """Every API replica's answer to a quick call. Raises `EngineDownError` if one gives none."""
        return _complete([each async for each in answers(self._apis, method, *arguments)], "API replica")

    async def ask_engines(self, method: str, *arguments: object) -> list[Any]:
        """Every engine's answer to a quick call. Raises `EngineDownError` if one gives none."""
        return _complete([each async for each in answers(self._engines, method, *arguments)], "engine")

    async def run_on_engines(self, method: str, *arguments: object) -> list[Any]:
        """As `ask_engines`, for a call that may take minutes. Serve ends the call if its replica hangs or dies."""
        results = await self._engines.broadcast(method, *arguments).results_async(return_exceptions=True)
        return _complete(results, "engine")

    async def _states(self) -> list[ControlState]:
        """The copy of each running replica that answers."""
        status = await state.application_status()
        calls = []
        # A call to a deployment without replicas would wait for one, and so delay every first start.
        if state.has_running_replicas(status, state.API):
            calls.append(gather(self._apis, "control_state", ControlState))
        if state.has_running_replicas(status, state.ENGINE):
            calls.append(self.engine_states())
        return [copy for copies in await asyncio.gather(*calls) for copy in copies]

    @cached_property
    def _apis(self) -> DeploymentHandle:
        return serve.get_deployment_handle(state.API, self._application)

    @cached_property
    def _engines(self) -> DeploymentHandle:
        return serve.get_deployment_handle(state.ENGINE, self._application)


def _complete(results: list[Any], kind: str) -> list[Any]:
    if not results or any(isinstance(each, BaseException) for each in results):
        raise EngineDownError(f"not every {kind} answered; send the request again")
    return results
