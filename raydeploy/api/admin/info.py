"""The routes that SGLang's routers and benchmarks read."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from engine.config import EngineConfig
from engine.errors import QueueFullError
from engine.sampling_params import SamplingParams
from raydeploy.api.admin import shapes
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.dialects.neutral import NeutralRequest
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.http.errors import json_response
from raydeploy.api.http.operations import Operation
from raydeploy.cluster.supervisor import EngineDownError

_PROBE_TIMEOUT_S = 20
_PROBE_POLL_S = 0.02
_PROBE = NeutralRequest(model="default", source=[[0]], params=SamplingParams(max_tokens=1, temperature=0))


class InfoRoutes:
    def __init__(self, config: EngineConfig, planner: Planner, client: EngineClient) -> None:
        self._config = config
        self._planner = planner
        self._client = client

    def operations(self) -> list[Operation]:
        describe = "Name the weights being served"
        return [
            Operation("GET", "/health_generate", self.health_generate, "Say whether a token can be generated"),
            Operation("GET", "/model_info", self.model_info, describe, reply=shapes.ModelInfo),
            Operation("GET", "/get_model_info", self.model_info, describe, reply=shapes.ModelInfo, name="get_model"),
            Operation("GET", "/v1/loads", self.loads, "Count each group's requests", reply=shapes.Loads),
        ]

    async def health_generate(self, request: Request) -> Response:
        try:
            await asyncio.wait_for(self._until_a_token(), _PROBE_TIMEOUT_S)
        except TimeoutError:
            raise EngineDownError(f"no engine generated a token within {_PROBE_TIMEOUT_S} s") from None
        return Response(media_type="text/plain")

    async def model_info(self, request: Request) -> Response:
        control = self._client.control
        config = self._config if control.checkpoint is None else control.checkpoint.config
        info = shapes.ModelInfo(
            model_path=config.model,
            served_model_name=self._planner.model,
            tokenizer_path=self._config.model,
            is_generation=True,
            weight_version=control.weight_version,
        )
        return json_response(info)

    async def loads(self, request: Request) -> Response:
        loads: list[shapes.Load] = []
        for status in await self._client.statuses():
            stats = status.scheduler
            for running, waiting in zip(stats.running_by_group, stats.waiting_by_group, strict=True):
                loads.append(shapes.Load(len(loads), running, waiting))
        return json_response(shapes.Loads(loads))

    async def _until_a_token(self) -> None:
        """Any request's token will do, so that a long queue does not make a working server look dead."""
        client = self._client
        if client.tokens_flow():
            return
        (probe,) = self._planner.plan(_PROBE).choices
        with client.replying([probe]):
            try:
                client.submit(probe)
            except QueueFullError as error:
                probe.fail(error)
            while not (probe.received or client.tokens_flow()):
                # In these cases a working server gives the probe no token.
                is_stopped = client.control.pause is not None or client.gate.closed
                is_turned_away = probe.aborted or isinstance(probe.error, QueueFullError)
                if (is_stopped or is_turned_away) and await client.healthy():
                    return
                await asyncio.sleep(_PROBE_POLL_S)
