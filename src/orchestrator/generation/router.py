"""Spreads groups over the inference servers. A group stays with one, whose cache has its prefixes, while that lives."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Any

from orchestrator.generation.replica import PAUSE_SECONDS, TRIES, Abandoned, Replica
from orchestrator.generation.versions import BASE, Versions
from rl_core.events import Reporter
from rl_core.messages import Turn, Weights
from rl_core.network.client import InferenceClient, InferenceError, ServerLost

HOMES_KEPT = 2**14  # more groups than are ever in flight
LATE_SECONDS = 60  # that the first replica waits for the others, so as not to get all of the first groups


class Router:
    def __init__(self, versions: Versions, reporter: Reporter) -> None:
        self.versions, self._reporter = versions, reporter
        self._members: dict[str, Replica] = {}
        self._homes: OrderedDict[Hashable, Replica] = OrderedDict()

    @asynccontextmanager
    async def connected(self, find: Callable[[], list[str]]) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            finding = tasks.create_task(self._find(find))
            try:
                yield
            finally:
                finding.cancel()

    async def wait_until_up(self) -> int:
        """Returns how many are."""
        self._reporter.status("waiting for the inference server to start")
        while not self._up():
            await self.versions.news()
        deadline = time.monotonic() + LATE_SECONDS
        while len(self._up()) < len(self._members) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return len(self._up())

    async def sample(self, group: Hashable, asked: Weights, *request: Any, **options: Any) -> Turn:
        """As the client's. It waits for a replica that has the version, and asks again if that is lost."""
        tries = 0
        while True:
            replica = await self._home(group)
            replica.requests += 1
            try:
                while replica.up and not self.versions.serving(asked, replica.held):
                    await self.versions.news()
                if replica.up and (weights := self.versions.serving(asked, replica.held)):
                    return await self._ask(replica, weights, request, options)
            except Abandoned:
                pass
            except ServerLost as error:
                replica.lose(error)
                if (tries := tries + 1) >= TRIES:
                    raise
                await asyncio.sleep(PAUSE_SECONDS)
            finally:
                replica.requests -= 1

    async def _ask(self, replica: Replica, weights: Weights, request: Any, options: dict[str, Any]) -> Turn:
        options["served_as"] = replica.base_name if self.versions.whole or weights == BASE else ""
        replica.sampling += 1
        try:
            async with replica.call():
                return await replica.client.sample(weights, *request, **options)
        finally:
            replica.sampling -= 1

    async def _home(self, group: Hashable) -> Replica:
        while not (up := self._up()):
            await self.versions.news()
        if self._homes.get(group) not in up:
            latest = next(reversed(self._homes.values()), None)
            turn = up.index(latest) + 1 if latest in up else 0  # among equals, each in turn
            self._homes[group] = min(up[turn:] + up[:turn], key=lambda replica: replica.requests)
        self._homes.move_to_end(group)
        if len(self._homes) > HOMES_KEPT:
            self._homes.popitem(last=False)
        return self._homes[group]

    def _up(self) -> list[Replica]:
        return [replica for replica in self._members.values() if replica.up]

    async def _find(self, find: Callable[[], list[str]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            keepers: dict[str, asyncio.Task[None]] = {}
            while True:
                addresses = await asyncio.to_thread(find)  # the shared folder may hang
                for address in keepers.keys() - set(addresses):
                    self._members.pop(address).abandon("its machine has left")
                    keepers.pop(address).cancel()
                for address in (address for address in addresses if address not in keepers):
                    self._members[address] = Replica(
                        InferenceClient(address), self.versions, self._reporter, self._warn_of_loss
                    )
                    keepers[address] = tasks.create_task(self._keep(self._members[address]))
                await asyncio.sleep(0.5)

    async def _keep(self, replica: Replica) -> None:
        def has_stand_in() -> bool:
            return any(other is not replica for other in self._up())

        async with replica.client:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(replica.watch(has_stand_in))
                    tasks.create_task(replica.follow(has_stand_in))
            finally:
                await replica.unload_adapters()

    def _warn_of_loss(self, replica: Replica, error: InferenceError) -> None:
        address = replica.client.address
        if self._up():
            self._reporter.warn(f"the replica at {address} is out, and the others take its groups: {error}", address)
