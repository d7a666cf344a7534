"""Against fake servers that die, freeze and restart to order."""

import asyncio
import random
from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from orchestrator.generation import replica, router
from orchestrator.generation.versions import Versions
from rl_core.messages import Turn, Weights
from rl_core.network.client import InferenceError, ServerLost


class Server:
    def __init__(self, address):
        self.address, self.held, self.state, self.groups, self.loads = address, set(), "up", [], 0
        self.load_seconds, self.early = 0, 0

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
        return len(self.groups), 0

    async def load_adapter(self, name, path):
        await self._answer(self.load_seconds)
        if name == "bad" or not path.exists():
            raise InferenceError("cannot load it")
        self.held, self.loads = self.held | {name}, self.loads + 1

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


@asynccontextmanager
async def pool(folder, monkeypatch, count, whole=False):
    servers, said = {str(number): Server(str(number)) for number in range(count)}, []
    monkeypatch.setattr(router, "InferenceClient", servers.get)
    for name, seconds in {"PAUSE_SECONDS": 0, "LOOK_SECONDS": 0.02, "SILENT_SECONDS": 2}.items():
        monkeypatch.setattr(replica, name, seconds)

    def write(kind, text, address):
        said.append((kind, address))

    reporter = SimpleNamespace(warn=lambda *_: None, status=print, write=write)
    found = router.Router(Versions(folder, whole), reporter)

    def publish(version, name=None):
        (folder / (name := name or f"v{version}")).mkdir()
        found.versions.add(weights := Weights(name, version))
        return weights

    async def turn(group):
        with found.versions.use(found.versions.newest) as weights:
            return (await found.sample(group, weights, group)).version

    async with found.connected(lambda: list(servers)):
        await found.wait_until_up()
        yield SimpleNamespace(**locals(), versions=found.versions, all=list(servers.values()))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("seed", range(3))
async def test_groups_keep_a_replica_that_has_their_version_and_load_is_even(seed, whole, tmp_path, monkeypatch):
    rng = random.Random(seed)
    async with pool(tmp_path, monkeypatch, 3, whole) as it:
        it.all[0].load_seconds = 0.02

        async def rollout(group):
            for _ in range(3):
                asked = it.versions.newest.version
                assert await it.turn(group) >= asked
                await asyncio.sleep(rng.random() / 100)

        it.publish(0)
        playing = asyncio.gather(*(rollout(group) for group in range(30) for _ in range(4)))
        for version in range(1, 6):
            await asyncio.sleep(0.01)
            it.publish(version)
            await it.versions.drop_unused()
        await playing
        await it.versions.drop_unused()
    homes = defaultdict(set)
    for server in it.all:
        assert (len(set(server.groups)), server.early) == (10, 0)
        for group in server.groups:
            homes[group].add(server.address)
    assert {len(each) for each in homes.values()} == {1}


@pytest.mark.parametrize("fault", ["dead", "frozen"])
async def test_losing_a_replica_loses_no_turn_and_it_may_return(fault, tmp_path, monkeypatch):
    async with pool(tmp_path, monkeypatch, 2) as it:
        it.publish(0)
        await asyncio.gather(*map(it.turn, range(8)))
        it.all[0].state, it.all[0].held = fault, set()
        it.publish(1)
        assert await asyncio.gather(*map(it.turn, range(8))) == [1] * 8
        assert it.said == [("suspect", "0")] * (fault == "frozen")
        it.all[0].state = "up"
        await it.found.wait_until_up()
        await asyncio.gather(*map(it.turn, range(8, 16)))
        assert len([group for group in it.all[0].groups if group in range(8, 16)]) == 4


async def test_a_restarted_server_gets_each_version_back_once(tmp_path, monkeypatch):
    async with pool(tmp_path, monkeypatch, 1) as it:
        both = [it.publish(1), it.publish(2)]
        await asyncio.gather(*(it.found.sample(0, each, 0) for each in both))
        it.all[0].held = set()
        turns = await asyncio.gather(*(it.found.sample(0, each, 0) for each in both * 2))
        assert ([turn.version for turn in turns], it.all[0].loads) == ([1, 2, 1, 2], 4)


async def test_weights_that_the_only_server_keeps_refusing_end_the_run(tmp_path, monkeypatch):
    with pytest.RaisesGroup(InferenceError, flatten_subgroups=True):
        async with pool(tmp_path, monkeypatch, 1) as it:
            it.publish(0, "bad")
            await it.turn(0)


async def test_whole_weights_stay_at_a_pinned_version_and_training_waits(tmp_path, monkeypatch):
    async with pool(tmp_path, monkeypatch, 2, whole=True) as it:
        with it.versions.pin(evaluated := it.publish(5)):
            it.publish(6)
            training = asyncio.create_task(it.turn("training"))
            for row in range(10):
                assert (await it.found.sample(row, evaluated, row)).version == 5
            assert not training.done()
        assert await training == 6
