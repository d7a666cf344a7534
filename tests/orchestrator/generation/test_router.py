"""The router and its replicas, against fake servers that die, freeze and restart to order."""

import asyncio
import random
from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from orchestrator.generation.replica import SampleRequest
from orchestrator.generation.router import Router
from orchestrator.generation.serving import FullModelServing, LoraServing
from orchestrator.generation.versions import Versions
from rl_core.config import Sampling
from rl_core.messages import Turn, Weights
from rl_core.network.client import InferenceError, ServerActivity, ServerLost


class FakeServer:
    """Takes the place of an InferenceClient. A request's prompt is the name of its group."""

    def __init__(self, address):
        self.address = address
        self.state = "up"
        self.load_seconds = 0
        self.held = set()
        self.groups = []  # of the turns that it has sampled
        self.loads = 0
        self.early = 0  # requests for weights that it did not hold

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def _answer(self, seconds=0):
        await asyncio.sleep(seconds)
        while self.state == "frozen":
            await asyncio.sleep(0.01)
        if self.state == "dead":
            raise ServerLost("refused")

    async def wait_until_healthy(self):
        while self.state != "up":
            await asyncio.sleep(0.01)

    async def models(self):
        return [{"id": name} for name in ["base", *self.held]]

    async def activity(self):
        await self._answer()
        return ServerActivity(len(self.groups), 0)

    async def load_adapter(self, name, path):
        await self._answer(self.load_seconds)
        if name == "bad" or not path.exists():
            raise InferenceError("cannot load it")
        self.held.add(name)
        self.loads += 1

    async def unload_adapter(self, name):
        self.held.discard(name)

    async def replace_weights(self, path):
        await self.load_adapter(path.name, path)
        self.held = {path.name}

    async def sample(self, weights, group, *_, **__):
        if weights.name and weights.name not in self.held and self.state == "up":
            self.early += 1
            raise ServerLost("404")
        await self._answer(0.002)
        self.groups.append(group)
        return Turn([], [], [], "stop", weights.version)


class FakePool:
    """A router over fake servers, and the events that it has written."""

    def __init__(self, folder, count, serving):
        self.folder = folder
        self.servers = [FakeServer(str(number)) for number in range(count)]
        self.events = []
        reporter = SimpleNamespace(warn=lambda *_: None, status=print, write=self._write)
        self.versions = Versions(folder, serving)
        self.router = Router(self.versions, reporter)

    def _write(self, kind, text, address):
        self.events.append((kind, address))

    def publish(self, version, name=None):
        weights = Weights(name or f"v{version}", version)
        (self.folder / weights.name).mkdir()
        self.router.load_weights(weights)
        return weights

    async def turn(self, group, weights=None):
        """Samples a turn, by default from the newest version, and returns the version that answered."""
        weights = weights or self.versions.newest
        with self.versions.use(weights):
            turn = await self.router.sample(group, weights, SampleRequest(group, Sampling(), seed=0))
        return turn.version


@pytest.fixture
def connect(tmp_path, monkeypatch):
    for name, seconds in {
        "router.RETRY_SECONDS": 0,
        "replica.RETRY_SECONDS": 0,
        "replica.POLL_INTERVAL_SECONDS": 0.02,
        "replica.POLL_TIMEOUT_SECONDS": 0.6,
        "failover_timer.NO_ANSWER_SECONDS": 2,
    }.items():
        monkeypatch.setattr(f"orchestrator.generation.{name}", seconds)

    @asynccontextmanager
    async def connect(count, serving=LoraServing):
        pool = FakePool(tmp_path, count, serving())
        by_address = {server.address: server for server in pool.servers}
        monkeypatch.setattr("orchestrator.generation.router.InferenceClient", by_address.get)
        async with pool.router.connected(lambda: list(by_address)):
            await pool.router.wait_until_up()
            yield pool

    return connect


@pytest.mark.parametrize("serving", [LoraServing, FullModelServing])
@pytest.mark.parametrize("seed", range(3))
async def test_groups_keep_a_replica_that_has_their_version_and_load_is_even(seed, serving, connect):
    rng = random.Random(seed)
    async with connect(3, serving) as pool:
        pool.servers[0].load_seconds = 0.02

        async def rollout(group):
            for _ in range(3):
                asked = pool.versions.newest.version
                assert await pool.turn(group) >= asked
                await asyncio.sleep(rng.random() / 100)

        pool.publish(0)
        rollouts = asyncio.gather(*(rollout(group) for group in range(30) for _ in range(4)))
        for version in range(1, 6):
            await asyncio.sleep(0.01)
            pool.publish(version)
            await pool.router.drop_unused_weights()
        await rollouts
        await pool.router.drop_unused_weights()
    addresses_by_group = defaultdict(set)
    for server in pool.servers:
        assert (len(set(server.groups)), server.early) == (10, 0)
        for group in server.groups:
            addresses_by_group[group].add(server.address)
    assert {len(addresses) for addresses in addresses_by_group.values()} == {1}


async def test_an_old_adapter_is_unloaded_and_deleted_only_when_nothing_uses_it(connect):
    async with connect(1) as pool:
        (server,) = pool.servers
        with pool.versions.use(pool.publish(0)):
            pool.publish(1)
            await pool.router.drop_unused_weights()
            assert await pool.turn(0, Weights("v0", 0)) == 0
        await pool.router.drop_unused_weights()
        await pool.turn(0)
        assert server.held == {path.name for path in pool.folder.iterdir()} == {"v1"}
    assert server.held == set()


@pytest.mark.parametrize(("fault", "events"), [("dead", []), ("frozen", [("suspect", "0")])])
async def test_losing_a_replica_loses_no_turn_and_it_may_return(fault, events, connect):
    async with connect(2) as pool:
        faulty = pool.servers[0]
        pool.publish(0)
        await asyncio.gather(*map(pool.turn, range(8)))
        faulty.state = fault
        faulty.held = set()
        pool.publish(1)
        assert await asyncio.gather(*map(pool.turn, range(8))) == [1] * 8
        assert pool.events == events

        faulty.state = "up"
        await pool.router.wait_until_up()
        await asyncio.gather(*map(pool.turn, range(8, 16)))
        assert len([group for group in faulty.groups if group in range(8, 16)]) == 4


async def test_the_only_replica_is_waited_for_however_long_it_is_silent(connect, monkeypatch):
    monkeypatch.setattr("orchestrator.generation.replica.POLL_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr("orchestrator.generation.failover_timer.NO_ANSWER_SECONDS", 0)
    async with connect(1) as pool:
        (server,) = pool.servers
        pool.publish(0)
        server.state = "frozen"
        turn = asyncio.create_task(pool.turn(0))
        await asyncio.sleep(0.3)
        server.state = "up"
        assert (await turn, pool.events) == (0, [])


async def test_a_restarted_server_gets_each_version_back_once(connect):
    async with connect(1) as pool:
        (server,) = pool.servers
        both = [pool.publish(1), pool.publish(2)]
        await asyncio.gather(*(pool.turn(0, weights) for weights in both))
        server.held = set()
        versions = await asyncio.gather(*(pool.turn(0, weights) for weights in both * 2))
        assert (versions, server.loads) == ([1, 2, 1, 2], 4)


async def test_weights_that_the_only_server_keeps_refusing_end_the_run(connect):
    with pytest.RaisesGroup(InferenceError, flatten_subgroups=True):
        async with connect(1) as pool:
            pool.publish(0, "bad")
            await pool.turn(0)


async def test_full_weights_stay_at_a_pinned_version_and_training_waits(connect):
    async with connect(2, FullModelServing) as pool:
        evaluated = pool.publish(5)
        with pool.router.pin(evaluated):
            pool.publish(6)
            training = asyncio.create_task(pool.turn("training"))
            for row in range(10):
                assert await pool.turn(row, evaluated) == 5
            assert not training.done()
        assert await training == 6
