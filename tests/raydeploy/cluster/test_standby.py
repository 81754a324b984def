"""The standby's bookkeeping, over actor sets that start no process."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest
from ray.exceptions import RayActorError

from raydeploy.cluster import actor_set, standby
from raydeploy.cluster.actor_set import ActorSet
from raydeploy.cluster.placement import REPLICA_CPUS, Place, Reservation, engine_bundles
from raydeploy.cluster.processes import end_process
from raydeploy.cluster.standby import Standby
from tests.raydeploy.processes import Command

TIMEOUT = 0.05


class FakeSet(ActorSet):
    def __init__(self, pid):
        self.state = "alive"
        self.imported = asyncio.Event()
        self.orchestrator_place = Place("node", (), pid, 0)
        self.shard_places = [Place("node", (), pid + 1, 0)]
        self._preparing = asyncio.create_task(self.imported.wait())

    async def ping(self):
        if self.state == "paused":
            await asyncio.Event().wait()
        if self.state != "alive":
            raise RayActorError

    def kill(self):
        self.state = "killed"


class Sets(list):
    def spawn(self):
        self.append(FakeSet(100 * len(self)))
        return self[-1]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(standby, "_FIRST_DELAY_S", 0.001)
    monkeypatch.setattr(standby, "_HANDOVER_WAIT_S", TIMEOUT)
    monkeypatch.setattr(actor_set, "_PING_PERIOD_S", 0.001)
    monkeypatch.setattr(actor_set, "_MIN_START_TIMEOUT_S", TIMEOUT)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


async def filled(prepared=True):
    sets = Sets()
    keeper = Standby(sets.spawn, TIMEOUT)
    keeper.refill()
    assert not sets, "a refill must leave the cores to the recovery at first"
    await until(lambda: sets)
    assert not keeper.status().ready
    if prepared:
        sets[0].imported.set()
        await until(lambda: keeper.status().ready)
    return keeper, sets


@pytest.mark.parametrize("prepared", [True, False])
def test_a_restart_takes_the_waiting_set_which_is_then_no_longer_the_standbys_to_end(prepared):
    async def scenario():
        keeper, sets = await filled(prepared)
        assert keeper.status().pids == ([0, 1] if prepared else [])
        assert await keeper.take() is sets[0]
        assert not keeper.status().ready
        keeper.refill()
        await until(lambda: len(sets) == 2)
        keeper.close()
        assert [each.state for each in sets] == ["alive", "killed"]

    asyncio.run(scenario())


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("fault", ["dead", "paused"])
def test_a_faulty_standby_is_ended_and_replaced(fault, prepared):
    async def scenario():
        keeper, sets = await filled(prepared)
        sets[0].state = fault
        await until(lambda: len(sets) == 2)
        assert sets[0].state == "killed"
        sets[1].imported.set()
        await until(lambda: keeper.status().pids == [100, 101])

    asyncio.run(scenario())


@pytest.mark.parametrize("fault", ["dead", "paused"])
def test_a_standby_that_failed_together_with_the_engine_is_not_used(fault):
    async def scenario():
        keeper, sets = await filled()
        sets[0].state = fault
        assert await keeper.take() is sets[1]
        assert sets[0].state == "killed"

    asyncio.run(scenario())


@pytest.mark.parametrize("gpus", [0, 1, 0.5, 0.3, 1 / 3, 0.0003, 0.0002])
def test_an_engine_and_its_standby_fit_the_bundles_of_the_engine_alone(gpus):
    first, other = engine_bundles(2, gpus)
    half = Reservation.of(gpus, standby=True)
    assert REPLICA_CPUS + 2 * (half.orchestrator_cpus + half.shard_cpus) <= first["CPU"] + 1e-9
    assert 2 * half.shard_cpus <= other["CPU"]
    assert 2 * half.shard_gpus <= other.get("GPU", 0)
    assert bool(half.shard_gpus) == bool(gpus)
    assert Reservation.of(gpus, standby=False).shard_gpus == gpus


def test_a_paused_predecessor_is_ended_but_not_a_stranger_with_its_pid():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        started = process.create_time()
        end_process(child.pid, started - 100)
        assert child.poll() is None
        process.suspend()
        end_process(child.pid, started)
        assert child.poll() == -9
    end_process(child.pid, started)


@pytest.mark.slow
def test_ray_gives_each_standby_shard_the_gpu_of_the_rank_it_replaces(environment):
    with Command(module="tests.raydeploy.cluster.gpu_sharing", env=environment) as command:
        assert command.wait() == 0
        first, *later = (json.loads(line) for line in command.output.splitlines() if line.startswith("[["))
    assert [len(gpus) for gpus in first] == [1, 1]
    assert first[0] != first[1]
    assert later == [first, first]
