"""What takes all API replicas, whichever of them was asked."""

from functools import cached_property

from ray import serve
from ray.serve.handle import DeploymentHandle

from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.gather import answers, gather
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.supervisor import EngineDownError


class Peers:
    def __init__(self, client: EngineClient) -> None:
        context = serve.get_replica_context()
        self._client, self._name = client, (context.deployment, context.app_name)

    async def traffic(self) -> list[Traffic]:
        own = self._client.traffic
        return [own, *(each for each in await gather(self._handle, "traffic", Traffic) if each.replica != own.replica)]

    async def abort(self, name: str | None) -> int:
        """Only the replica that sends a reply knows it by name."""
        count = self._client.abort(name)
        counts = [each async for each in answers(self._handle, "abort", name)]
        count += sum(each for each in counts if isinstance(each, int))
        if any(isinstance(each, Exception) for each in counts) and (not count or name is None):
            raise EngineDownError("the abort did not reach every API replica; send it again")
        return count

    @cached_property
    def _handle(self) -> DeploymentHandle:
        """Made late: it takes Serve a while to know a deployment that is starting."""
        return serve.get_deployment_handle(*self._name)
