"""When a new replica may start, with Serve's status and the engines played by hand."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from engine.config import EngineConfig
from engine.errors import OutriderError
from raydeploy.api.rollout import order, state
from raydeploy.cluster.replica import EngineReplica
from raydeploy.settings import ServeConfig

OLD = EngineConfig(model="old")
NEW = EngineConfig(model="new")


@pytest.fixture
def serve(monkeypatch):
    """In the middle of a change, with one old engine running."""
    played = SimpleNamespace(engines=[OLD], engine_status="UPDATING", api_status="UPDATING", polls=0)

    async def application_status():
        played.polls += 1
        states = {"RUNNING": len(played.engines)} if played.engines else {"STARTING": 1}
        engine = SimpleNamespace(status=played.engine_status, replica_states=states)
        return SimpleNamespace(deployments={"engine": engine, "api": SimpleNamespace(status=played.api_status)})

    async def engine_configs(handle):
        return played.engines

    async def start(self, config, deployment, control):
        pass

    monkeypatch.setattr(state, "application_status", application_status)
    monkeypatch.setattr(state, "engine_configs", engine_configs)
    monkeypatch.setattr(order, "_POLL_S", 0)
    monkeypatch.setattr(EngineReplica, "__init__", start)
    return played


@pytest.mark.parametrize("afterwards", [[OLD, NEW], []], ids=["its engine runs", "the old engine has gone"])
def test_an_api_replica_waits_while_only_other_versions_run_even_after_a_failure(serve, afterwards):
    async def scenario():
        serve.engines = [OLD, replace(NEW, max_running_requests=3), None]
        serve.engine_status = "DEPLOY_FAILED"
        waiting = asyncio.create_task(order.wait_for_own_engine(None, NEW))
        while serve.polls < 3:
            assert not waiting.done()
            await asyncio.sleep(0)
        serve.engines = afterwards
        await asyncio.wait_for(waiting, 30)

    asyncio.run(scenario())


class Engine(order.OrderedEngineReplica):
    def __del__(self):
        """Only Serve can await the real one."""


def start_engine(model):
    engine = object.__new__(Engine)
    asyncio.run(engine.__init__(EngineConfig(model=str(model)), ServeConfig(), None))


def test_a_new_engine_fails_if_its_api_replicas_would_or_did(serve, tiny_model, tmp_path):
    start_engine(tiny_model)
    with pytest.raises(OutriderError, match="absent"):
        start_engine(tmp_path / "absent")
    serve.api_status = "DEPLOY_FAILED"
    with pytest.raises(OutriderError, match="the old engines stay"):
        start_engine(tiny_model)


@pytest.mark.parametrize(("status", "engines"), [("UPSCALING", [OLD]), ("UNHEALTHY", [OLD]), ("UPDATING", [])])
def test_an_engine_that_replaces_none_ignores_the_api_replicas(serve, tmp_path, status, engines):
    serve.engines = engines
    serve.engine_status = status
    serve.api_status = "DEPLOY_FAILED"
    start_engine(tmp_path / "absent")
    assert serve.polls == 1
