"""Against a fake server that is restarted to order."""

import asyncio
from functools import partial

import pytest

from orchestrator import versions as module
from orchestrator.versions import Versions
from rl_core.client import ServerLost
from rl_core.messages import Weights


class Server:
    def __init__(self):
        self.held, self.loads = set(), 0

    async def wait_until_healthy(self):
        pass

    async def models(self):
        return [{"id": name} for name in self.held]

    async def load_adapter(self, name, path):
        self.held.add(name)
        self.loads += 1

    async def ask(self, name):
        await asyncio.sleep(0)
        if name not in self.held:
            raise ServerLost("404")
        return name


async def test_a_restarted_server_gets_each_version_back_once_and_a_lasting_error_comes_through(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "PAUSE_SECONDS", 0)
    versions = Versions(server := Server(), tmp_path)
    for weights in (Weights("b", 2), Weights("a", 1)):
        await versions.load(weights)
    server.held.clear()
    assert await asyncio.gather(*(versions.persist(partial(server.ask, name)) for name in "abab")) == [*"abab"]
    assert (server.loads, versions.newest.name) == (4, "b")
    with pytest.raises(ServerLost):
        await versions.persist(partial(server.ask, "c"))
