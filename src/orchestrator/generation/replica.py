"""This module keeps one inference server in step with the live versions. After a restart it gets them back."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from orchestrator.generation.failover_timer import FailoverTimer
from orchestrator.generation.serving import ServerContents
from orchestrator.generation.versions import Versions
from rl_core.config import Sampling
from rl_core.events import Reporter
from rl_core.images.tokens import ServerPrompt
from rl_core.messages import Turn, Weights
from rl_core.network.client import InferenceClient, InferenceError, ServerLost

# A dying vLLM may look healthy for a moment. A server that stays healthy and fails each time is at fault for good.
MAX_TRIES = 12
RETRY_SECONDS = 0.5
MAX_BACKOFF = 60  # times RETRY_SECONDS

POLL_INTERVAL_SECONDS = 2
POLL_TIMEOUT_SECONDS = 10
UNLOAD_SECONDS = 3  # for all adapters, when the orchestrator ends

logger = logging.getLogger(__name__)


@dataclass
class SampleRequest:
    """What a replica needs to sample one turn, apart from the weights."""

    prompt_ids: list[int]
    sampling: Sampling
    seed: int
    stop_ids: Sequence[int] = ()
    ignore_eos: bool = False
    cohort: str = ""  # the embedded engine starts the requests of one cohort in the same batch
    with_images: ServerPrompt | None = None


class Abandoned(ServerLost):
    """We stopped waiting for the server, so the request is not to blame."""


class Replica:
    """Samples from one inference server, and loads and unloads its weights."""

    def __init__(
        self,
        client: InferenceClient,
        versions: Versions,
        reporter: Reporter,
        can_fail_over: Callable[["Replica"], bool],
        on_change: Callable[[], None],
    ) -> None:
        """`can_fail_over` tells whether another replica is up. `on_change` is called when this one comes up, goes
        down or has loaded a version."""
        self._client = client
        self._versions = versions
        self._serving = versions.serving
        self._reporter = reporter
        self._can_fail_over = can_fail_over
        self._on_change = on_change

        self.is_up = False
        self.assigned_requests = 0  # the router's count, which includes those that wait for their version
        self._sent_requests = 0
        self._base_name = ""
        self._contents = ServerContents()
        self._sync_requested = asyncio.Event()
        self._open_calls: set[asyncio.Timeout] = set()
        self._was_abandoned = False

    async def run(self) -> None:
        """Runs until cancelled, or raises when the only server keeps refusing its weights."""
        async with self._client:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._fail_over_when_silent())
                    tasks.create_task(self._sync_weights())
            finally:
                await self._unload_all()

    def request_sync(self) -> None:
        """Has `_sync_weights` compare the server's weights with the live versions again."""
        self._sync_requested.set()

    def version_for(self, asked: Weights) -> Weights | None:
        """Returns the version with which it can answer a request now, or None if the request must wait."""
        return self._versions.resolve(asked, self._contents.loaded)

    async def sample(self, weights: Weights, request: SampleRequest) -> Turn:
        self._sent_requests += 1
        try:
            async with self._abandonable_call():
                return await self._client.sample(
                    weights,
                    request.prompt_ids,
                    request.sampling,
                    request.seed,
                    request.stop_ids,
                    ignore_eos=request.ignore_eos,
                    cohort=request.cohort,
                    served_as=self._serving.served_as(weights, self._base_name),
                    with_images=request.with_images,
                )
        finally:
            self._sent_requests -= 1

    async def score(
        self, weights: Weights, ids: list[int], first: int, with_images: ServerPrompt | None
    ) -> list[float]:
        served_as = self._serving.served_as(weights, self._base_name)
        async with self._abandonable_call():
            cache_salt = weights.name if served_as else ""  # as `InferenceClient.sample` explains
            return await self._client.score(served_as or weights.name, ids, first, cache_salt, with_images)

    async def set_asleep(self, asleep: bool) -> None:
        """Puts the server to sleep, or wakes it. If it is lost meanwhile, the launcher starts all services anew."""
        for _ in range(MAX_TRIES):
            await self._client.wait_until_healthy()
            try:
                return await (self._client.sleep() if asleep else self._client.wake_up())
            except ServerLost as error:
                self.mark_down(error)
                await asyncio.sleep(RETRY_SECONDS)
        action = "sleep" if asleep else "wake up"
        raise InferenceError(f"the inference server does not {action}. Its log says why.")

    def mark_down(self, error: InferenceError) -> None:
        """Takes the replica out of service, until it is healthy and has its weights again."""
        address = self._client.address
        logger.warning("%s: %s", address, error)
        if error.http_status == 500:
            self._reporter.write("server_error", error.message, address=address)
        if not self.is_up:
            return
        self.is_up = False
        self.request_sync()
        self._on_change()
        if self._can_fail_over(self):
            self._reporter.warn(f"the replica at {address} is out, and the others take its groups: {error}", address)

    def abandon(self, reason: str) -> None:
        """Marks the replica as down, and ends every call that waits for it with `Abandoned`."""
        self.mark_down(Abandoned(reason))
        self._was_abandoned = True
        while self._open_calls:
            self._open_calls.pop().reschedule(0)

    @asynccontextmanager
    async def _abandonable_call(self) -> AsyncIterator[None]:
        """Runs the block under a time-out that has no deadline until `abandon` gives it one."""
        try:
            async with asyncio.timeout(None) as call:
                self._open_calls.add(call)
                try:
                    yield
                finally:
                    self._open_calls.discard(call)
        except TimeoutError:
            raise Abandoned(f"no answer from the inference server at {self._client.address}") from None

    async def _sync_weights(self) -> None:
        failures = 0
        while True:
            try:
                if not self.is_up:
                    await self._join()
                elif not self._is_in_sync():
                    await self._sync_one_version()
                else:
                    failures = 0
                    self._sync_requested.clear()
                    await self._sync_requested.wait()
            except InferenceError as error:
                self.mark_down(error)
                failures += 1
                if failures >= MAX_TRIES and not self._can_fail_over(self):
                    raise
                backoff = min(max(failures - MAX_TRIES, 1), MAX_BACKOFF)
                await asyncio.sleep(RETRY_SECONDS * backoff)

    def _is_in_sync(self) -> bool:
        return self._contents.loaded == set(self._versions.to_load())

    async def _join(self) -> None:
        """Waits for the server, finds out which adapters it still has, and gives it the rest."""
        await self._client.wait_until_healthy()
        async with self._abandonable_call():
            self._base_name, *adapter_names = [model["id"] for model in await self._client.models()]
            if self._was_abandoned:
                await self._serving.wait_for_engine(self._client, self._base_name)
            kept = {weights for weights in self._contents.adapters_sent if weights.name in adapter_names}
            self._contents = ServerContents(loaded=set(kept), adapters_sent=kept)
            while not self._is_in_sync():
                await self._sync_one_version()
        self.is_up = True
        self._was_abandoned = False
        self._on_change()

    async def _sync_one_version(self) -> None:
        """Loads the newest version that the server lacks. If it lacks none, unloads one that is no longer live."""
        wanted = self._versions.to_load()
        missing = [weights for weights in wanted if weights not in self._contents.loaded]
        if missing:
            await self._load(missing[-1])
        else:
            obsolete = self._contents.loaded - set(wanted)
            await self._unload(obsolete.pop())

    async def _load(self, weights: Weights) -> None:
        async with self._abandonable_call():
            with self._versions.use(weights):
                await self._serving.load(self._client, self._contents, weights, self._versions.path(weights))
        self._contents.loaded.add(weights)
        self._on_change()

    async def _unload(self, weights: Weights) -> None:
        self._contents.loaded.remove(weights)
        async with self._abandonable_call():
            await self._serving.unload(self._client, weights)
        self._contents.adapters_sent.discard(weights)

    async def _unload_all(self) -> None:
        """Leaves an attached server as we found it, if it still answers."""
        with suppress(InferenceError, TimeoutError):
            async with asyncio.timeout(UNLOAD_SECONDS):
                for weights in self._contents.loaded:
                    await self._serving.unload(self._client, weights)

    async def _fail_over_when_silent(self) -> None:
        """Stops waiting for a silent server if another can take over, and tells the launcher to look at it."""
        timer = FailoverTimer()
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if not (self._open_calls and self._can_fail_over(self)):
                timer.reset()
                continue
            timer.start_poll()
            tokens = await self._poll_tokens()
            expects_tokens = self._sent_requests > 0 and not self._serving.is_paused(self._contents)
            timer.finish_poll(tokens, expects_tokens)
            if timer.expired and self._can_fail_over(self):
                reason = "it has stopped sampling"
                self.abandon(reason)
                self._reporter.write("suspect", reason, address=self._client.address)

    async def _poll_tokens(self) -> int | None:
        """Returns how many tokens the server has sampled so far, or None if it does not answer."""
        try:
            async with asyncio.timeout(POLL_TIMEOUT_SECONDS):
                activity = await self._client.activity()
        except (InferenceError, TimeoutError):
            return None
        return activity.sampled_tokens
