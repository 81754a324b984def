"""Operations that involve every API replica, whichever of them the client reached."""

from collections.abc import AsyncGenerator
from functools import cached_property
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Scope

from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.gather import answers, gather
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.supervisor import EngineDownError


class Peers:
    def __init__(self, client: EngineClient) -> None:
        context = serve.get_replica_context()
        self._client = client
        self._deployment = context.deployment
        self._application = context.app_name

    async def traffic(self) -> list[Traffic]:
        own = self._client.traffic
        everyone = await gather(self._handle, "traffic", Traffic)
        return [own, *(each for each in everyone if each.replica != own.replica)]

    async def abort(self, name: str | None) -> int:
        """Abort a reply by its id, or all replies. Only the replica that sends a reply knows it, so all are asked."""
        count = self._client.abort(name)
        counts = [each async for each in answers(self._handle, "abort", name)]
        count += sum(each for each in counts if isinstance(each, int))
        if any(isinstance(each, Exception) for each in counts) and (not count or name is None):
            raise EngineDownError("the abort did not reach every API replica; send it again")
        return count

    async def hand_over(self, models: set[str | None], scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """Offer a request to one replica, and yield its response. It gives none unless its model is in `models`."""
        response: Any = self._handle.options(method_name="take_over", stream=True).remote(models, scope, body)
        try:
            async for message in response:
                yield message
        except BaseException:
            response.cancel()
            raise

    @cached_property
    def _handle(self) -> DeploymentHandle:
        """Made on first use, because Serve does not know a deployment while its first replica starts."""
        return serve.get_deployment_handle(self._deployment, self._application)
