"""An engine replica beside engines of other versions and states. Serve and the engine's actors are played by hand."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from engine.config import EngineConfig
from raydeploy.api import replica as api_module
from raydeploy.api.admin import engine as engine_module
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.api.rollout import state
from raydeploy.cluster import replica as replica_module
from raydeploy.cluster.control import Checkpoint, ControlState
from raydeploy.cluster.messages import Destination, EngineStatus, model_key
from raydeploy.cluster.sockets import Node
from raydeploy.cluster.supervisor import Supervisor
from raydeploy.settings import ServeConfig

CONFIG = EngineConfig(model="org/model", revision="v1")
PAUSED = ControlState("deployed", serial=1, pause="in_place")
CONTINUED = replace(PAUSED, serial=2, pause=None)


class Engine(engine_module.FollowingEngineReplica):
    async def _start(self, checkpoint, predecessor=None):
        supervisor = Mock(Supervisor, failure=None, closed=asyncio.Event(), requests=1, weights_id="")
        supervisor.report = SimpleNamespace(max_running_requests=1)
        numbers = dict.fromkeys(["restarts", "pid", "orchestrator_pid"], 0)
        status = EngineStatus(replica="engine", model="", shards=[], report=None, scheduler=None, **numbers)
        supervisor.status.return_value = status
        return supervisor

    def __del__(self):
        """Only Serve can await the real one."""


@pytest.fixture
def replicas(monkeypatch):
    played = AsyncMock()
    played.join.return_value = PAUSED
    monkeypatch.setattr(engine_module, "Replicas", lambda: played)
    monkeypatch.setattr(engine_module, "_PAUSED_POLL_S", 0)
    monkeypatch.setattr(replica_module, "serve", Mock())
    monkeypatch.setattr(state, "application_status", AsyncMock(return_value=SimpleNamespace(deployments={})))
    return played


async def start_engine():
    engine = object.__new__(Engine)
    await engine.__init__(CONFIG, ServeConfig(standby=False), "deployed")
    return engine


@pytest.mark.parametrize(
    ("others", "continues"),
    [
        pytest.param([CONTINUED], True, id="the others have continued"),
        pytest.param([ControlState("redeployed")], True, id="a redeploy has replaced the others"),
        pytest.param([PAUSED], False, id="the others are paused"),
        pytest.param([PAUSED, ControlState("redeployed")], False, id="a redeploy is under way"),
        pytest.param([replace(CONTINUED, serial=0)], False, id="another has yet to pause"),
        pytest.param([replace(CONTINUED, checkpoint=Checkpoint(CONFIG, "v", "id"))], False, id="other weights"),
        pytest.param([], False, id="no engine answers"),
    ],
)
def test_a_paused_engine_that_serve_no_longer_calls_continues_with_the_others(replicas, others, continues):
    async def scenario():
        replicas.engine_states.side_effect = [RuntimeError("Serve is busy"), others, *[[]] * 100]
        engine = await start_engine()
        for _ in range(50):
            await asyncio.sleep(0)
        assert (await engine.control_state()).pause == (None if continues else "in_place")
        assert [call.args for call in engine._supervisor.set_pause.call_args_list] == [(None,)] * continues

    asyncio.run(scenario())


@pytest.mark.parametrize(("revision", "usable"), [("v1", True), ("v2", False), (None, False)])
def test_an_engine_serves_only_api_replicas_of_its_own_revision(replicas, monkeypatch, revision, usable):
    async def scenario():
        replicas.join.return_value = CONTINUED
        engine = await start_engine()
        key = model_key(CONFIG.model, revision)
        loss = await engine.generate("id", b"", Destination(key, None))
        assert (loss is None) == usable
        assert ((await engine.record_routing_stats())["model"] == key) == usable
        assert ((await engine.figures()).model == key) == usable

        status = await engine.status()
        assert status.model == CONFIG.model
        client = EngineClient(Mock(), Node("here", "127.0.0.1"), key, Traffic("api"), 1, 1)
        with contextlib.closing(client):
            assert client._works(status) == usable

        monkeypatch.setattr(state, "engine_configs", AsyncMock(return_value=[await engine.config()]))
        assert (key in await api_module._Api._engine_models(Mock())) == usable

    asyncio.run(scenario())
