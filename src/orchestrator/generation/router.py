"""The router spreads groups over the inference replicas, and has every replica load each new version.

It keeps session affinity: a group stays with one replica, whose KV cache holds its prefixes, for as long as that
replica is up. When a replica fails or falls silent, its requests fail over to the others.
"""

import asyncio
import shutil
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from orchestrator.generation.replica import MAX_TRIES, RETRY_SECONDS, Abandoned, Replica, SampleRequest
from orchestrator.generation.versions import Versions
from rl_core.events import Reporter
from rl_core.images.tokens import ServerPrompt
from rl_core.messages import Turn, Weights
from rl_core.network.client import InferenceClient, ServerLost

MAX_AFFINITIES = 2**14  # more groups than are ever in flight
START_GRACE_SECONDS = 60  # that the first replica waits for the others, so as not to get all of the first groups
DISCOVERY_INTERVAL_SECONDS = 0.5

Answer = TypeVar("Answer")


class Router:
    """Is the orchestrator's one way to the inference servers, both for sampling and for new weights."""

    def __init__(self, versions: Versions, reporter: Reporter) -> None:
        self.versions = versions
        self._reporter = reporter
        self._replicas: dict[str, Replica] = {}  # by address
        self._affinity: OrderedDict[Hashable, Replica] = OrderedDict()  # by group, the least recently used first
        self._availability_changed = asyncio.Event()

    @asynccontextmanager
    async def connected(self, find_addresses: Callable[[], list[str]]) -> AsyncIterator[None]:
        """While the block lasts, keeps a replica for each address that `find_addresses` lists."""
        async with asyncio.TaskGroup() as tasks:
            discovery = tasks.create_task(self._discover(find_addresses))
            try:
                yield
            finally:
                discovery.cancel()

    async def wait_until_up(self, title: str = "the inference server") -> int:
        """Waits for the first replica and for a while for the others, and returns how many are up."""
        self._reporter.status(f"waiting for {title} to start")
        while not self._up_replicas():
            await self._availability_changed.wait()
        deadline = time.monotonic() + START_GRACE_SECONDS
        while len(self._up_replicas()) < len(self._replicas) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return len(self._up_replicas())

    def load_weights(self, weights: Weights) -> None:
        """Has every replica load a version. It returns at once: a request for that version waits for its replica."""
        self.versions.add(weights)
        self._sync_replicas()

    @contextmanager
    def pin(self, weights: Weights) -> Iterator[None]:
        """Has requests for a version get exactly that one, as an eval and the weight-sync check need.

        In a full fine-tune, requests for newer versions wait until the block ends.
        """
        self.versions.pin(weights)
        self._sync_replicas()
        try:
            with self.versions.use(weights):
                yield
        finally:
            self.versions.unpin(weights)
            self._sync_replicas()

    async def drop_unused_weights(self) -> None:
        """Has the replicas unload the old versions that nothing uses, and deletes their folders."""
        unused = self.versions.remove_unused()
        if unused:
            self._sync_replicas()
        for weights in unused:
            await asyncio.to_thread(shutil.rmtree, self.versions.path(weights))

    async def sample(self, group: Hashable, asked: Weights, request: SampleRequest) -> Turn:
        """Samples one turn."""
        return await self._ask(group, asked, lambda replica, weights: replica.sample(weights, request))

    async def score(
        self, group: Hashable, asked: Weights, ids: list[int], first: int, with_images: ServerPrompt | None = None
    ) -> list[float]:
        """Returns the logprobs of `ids[first:]`."""
        return await self._ask(group, asked, lambda replica, weights: replica.score(weights, ids, first, with_images))

    async def sleep(self) -> None:
        """Has the replicas leave their devices, once they have answered every request."""
        for replica in self._replicas.values():
            await replica.set_asleep(True)

    async def wake_up(self) -> None:
        for replica in self._replicas.values():
            await replica.set_asleep(False)

    async def _ask(
        self, group: Hashable, asked: Weights, call: Callable[[Replica, Weights], Awaitable[Answer]]
    ) -> Answer:
        """Makes a call to the group's replica, once that has the version. If the replica is lost, asks again."""
        failures = 0
        while True:
            replica = await self._replica_for(group)
            replica.assigned_requests += 1
            try:
                weights = await self._wait_for_version(replica, asked)
                if weights:
                    return await call(replica, weights)
            except Abandoned:
                pass
            except ServerLost as error:
                replica.mark_down(error)
                failures += 1
                if failures >= MAX_TRIES:
                    raise
                await asyncio.sleep(RETRY_SECONDS)
            finally:
                replica.assigned_requests -= 1

    async def _wait_for_version(self, replica: Replica, asked: Weights) -> Weights | None:
        """Returns the version with which the replica can answer, or None if it goes down before it has one."""
        while replica.is_up:
            if weights := replica.version_for(asked):
                return weights
            await self._availability_changed.wait()
        return None

    async def _replica_for(self, group: Hashable) -> Replica:
        """Returns the replica that the group already has, if that is up, and otherwise gives it one."""
        while not (candidates := self._up_replicas()):
            await self._availability_changed.wait()
        if self._affinity.get(group) not in candidates:
            self._affinity[group] = self._least_busy(candidates)
        self._affinity.move_to_end(group)
        if len(self._affinity) > MAX_AFFINITIES:
            self._affinity.popitem(last=False)
        return self._affinity[group]

    def _least_busy(self, candidates: list[Replica]) -> Replica:
        """Returns the replica with the fewest requests. Ties go round-robin, from the one that was used last."""
        last_used = next(reversed(self._affinity.values()), None)
        start = candidates.index(last_used) + 1 if last_used in candidates else 0
        rotated = candidates[start:] + candidates[:start]
        return min(rotated, key=lambda replica: replica.assigned_requests)

    def _up_replicas(self) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.is_up]

    def _can_fail_over(self, replica: Replica) -> bool:
        return any(other is not replica for other in self._up_replicas())

    def _sync_replicas(self) -> None:
        """Tells every replica that the versions which it should hold have changed."""
        for replica in self._replicas.values():
            replica.request_sync()
        self._wake_requests()  # a version that is no longer pinned may have a substitute

    def _wake_requests(self) -> None:
        """Has every request that waits for a replica or for a version look again."""
        self._availability_changed.set()
        self._availability_changed = asyncio.Event()

    async def _discover(self, find_addresses: Callable[[], list[str]]) -> None:
        """Adds and removes replicas as their machines come and go."""
        async with asyncio.TaskGroup() as tasks:
            running: dict[str, asyncio.Task[None]] = {}
            while True:
                addresses = await asyncio.to_thread(find_addresses)  # the shared folder may hang
                for address in running.keys() - set(addresses):
                    self._replicas.pop(address).abandon("its machine has left")
                    running.pop(address).cancel()
                for address in addresses:
                    if address not in running:
                        running[address] = tasks.create_task(self._add_replica(address).run())
                await asyncio.sleep(DISCOVERY_INTERVAL_SECONDS)

    def _add_replica(self, address: str) -> Replica:
        client = InferenceClient(address)
        replica = Replica(client, self.versions, self._reporter, self._can_fail_over, on_change=self._wake_requests)
        self._replicas[address] = replica
        return replica
