"""An operation across several engines, which are played by hand."""

import asyncio
from types import SimpleNamespace

import pytest

from engine import EngineConfig
from raydeploy.api.admin.coordinator import Coordinator, UpdateError
from raydeploy.api.admin.member import Member
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.http.errors import ConflictError
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.control import Refusal
from raydeploy.cluster.sockets import Node


class Engine:
    def __init__(self, state):
        self.state = state
        self.unloadable = None
        self.may_load = asyncio.Event()
        self.may_load.set()

    @property
    def path(self):
        return self.state.checkpoint and self.state.checkpoint.config.model

    async def control_state(self):
        return self.state

    async def check_update(self, path, tokenizer):
        assert tokenizer == "digest"
        return EngineConfig(model=path)

    async def apply(self, state):
        await self.may_load.wait()
        if state.checkpoint and state.checkpoint.config.model == self.unloadable:
            return Refusal("out of memory")
        self.state = self.state.newest(state)
        return None


class Deployment:
    """Two API replicas and two engines. It stands in for `Replicas`, and for the clients' handle."""

    def __init__(self):
        self.clients = [EngineClient(self, Node("here", "127.0.0.1"), "m", Traffic(name), 9, 9) for name in "ab"]
        self.members = [Member(client) for client in self.clients]
        self.coordinators = [
            Coordinator(member, self, SimpleNamespace(digest=lambda: "digest")) for member in self.members
        ]
        self.engines = [Engine(self.members[0].state) for _ in range(2)]

    def options(self, method_name):
        return self

    async def newest_state(self, known):
        return max((each.state for each in (*self.members, *self.engines)), key=lambda state: state.serial)

    async def ask_apis(self, method, *arguments):
        return [getattr(member, method)(*arguments) for member in self.members]

    async def ask_engines(self, method, *arguments):
        return await asyncio.gather(*(getattr(engine, method)(*arguments) for engine in self.engines))

    run_on_engines = ask_engines


def play(scenario):
    async def main():
        deployment = Deployment()
        try:
            await asyncio.wait_for(scenario(deployment), 30)
            assert not any(client.gate.closed for client in deployment.clients)
            assert len({each.state for each in (*deployment.members, *deployment.engines)}) == 1
        finally:
            for client in deployment.clients:
                client.close()

    asyncio.run(main())


def test_if_one_engine_cannot_load_an_update_all_go_back():
    async def scenario(deployment):
        first, second = deployment.coordinators
        await first.update_weights("good", "v1", abort_all=False)
        deployment.engines[1].unloadable = "bad"
        with pytest.raises(UpdateError, match="out of memory"):
            await second.update_weights("bad", "v2", abort_all=False)
        assert [engine.path for engine in deployment.engines] == ["good", "good"]
        assert deployment.members[0].state.weight_version == "v1"

    play(scenario)


def test_an_update_keeps_other_operations_out_and_keeps_a_pause():
    async def scenario(deployment):
        first, second = deployment.coordinators
        await second.pause("retract")
        deployment.engines[0].may_load.clear()
        updating = asyncio.create_task(first.update_weights("new", None, abort_all=False))
        while deployment.engines[1].path is None:
            await asyncio.sleep(0)
        with pytest.raises(ConflictError):
            await second.resume()
        assert all(client.gate.closed for client in deployment.clients)
        deployment.engines[0].may_load.set()
        await updating
        assert [(engine.path, engine.state.pause) for engine in deployment.engines] == [("new", "retract")] * 2

    play(scenario)
