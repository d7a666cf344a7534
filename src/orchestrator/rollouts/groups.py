"""The supply of training groups: it picks examples, runs them, and decides which groups go to the trainer."""

import uuid
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from msgspec import Struct

from orchestrator.envs.client import EnvClient
from orchestrator.generation.sampler import Sampler
from orchestrator.rollouts.example_sampler import Draw, EnvProgress, ExampleSampler
from orchestrator.rollouts.failures import FailureCounter
from orchestrator.worker.protocol import Failure
from rl_core.config import Buffer, Config
from rl_core.events import Reporter
from rl_core.messages import Batch, Group


class DataPosition(Struct):
    """All that decides which examples come next."""

    picked: int
    supplies: dict[str, EnvProgress]  # by environment


class GroupCollector:
    def __init__(
        self,
        config: Config,
        environments: Sequence[EnvClient],
        sampler: Sampler,
        clock: Callable[[], float],
        reporter: Reporter,
        together: bool,
    ) -> None:
        """With `together`, groups that start at once reach the embedded engine as one cohort."""
        self._environments, self._sampler, self._clock = environments, sampler, clock
        self._reporter, self._together = reporter, together
        self._size, self._buffer = config.rollouts_per_example, config.buffer or Buffer()
        self._sizes = {each.label: each.loaded.result().sizes["train"] for each in environments}
        self._examples = ExampleSampler(
            [*self._sizes.values()], [env.weight for env in config.env], config.seed, self._buffer
        )
        self._failures = FailureCounter(reporter, config.groups_per_batch * (config.max_staleness + 1))
        self._replaced: list[Group] = []
        self._running: dict[int, Draw] = {}  # oldest first

    def start(self, count: int) -> list[Awaitable[Group | None]]:
        """Picks the examples at once, so that they follow the order of admission. None asks for another group."""
        picks = [self._examples.take() for _ in range(count)]
        self._running |= {pick.number: pick for pick in picks}
        cohort = f"{uuid.uuid4().hex}/{count * self._size}" if self._together else ""
        return [self._run(pick, cohort) for pick in picks]

    def awaited(self) -> str:
        """Empty if no group is running."""
        if not (oldest := next(iter(self._running.values()), None)):
            return ""
        environment = self._environments[oldest.env]
        holder = "the inference server" if environment.sampling else "the environment"
        return f'{len(self._running)} groups; the oldest, row {oldest.row} of "{environment.label}", waits for {holder}'

    def close_batch(self, batch: Batch) -> tuple[list[Group], list[tuple[str, Failure]]]:
        """Returns the flat groups that were replaced, and the failed rollouts, since the batch before."""
        for group in batch.groups:
            self._examples.trained(group.number)
        replaced, self._replaced = self._replaced, []
        return replaced, self._failures.take()

    def position(self) -> DataPosition:
        return DataPosition(self._examples.picked, dict(zip(self._sizes, self._examples.snapshot(), strict=True)))

    def restore(self, position: DataPosition, changed: Collection[str]) -> None:
        stored = {
            label: each
            for label, each in position.supplies.items()
            if self._sizes.get(label) == each.size and label not in changed
        }
        for label in self._sizes.keys() - stored.keys():
            self._reporter.warn(f'env "{label}" is new, or has other examples. Its first pass begins.')
        self._examples.restore(position.picked, [stored.get(label) for label in self._sizes])

    async def _run(self, pick: Draw, cohort: str) -> Group | None:
        environment, started = self._environments[pick.env], self._clock()
        played = await environment.run_group(
            "train", pick.row, self._size, partial(self._sampler.answer, pick.number, cohort=cohort)
        )
        del self._running[pick.number]
        (group,) = environment.scale.score([played])
        group.rollouts = [rollout for rollout in group.rollouts if rollout.turns]  # the others have nothing to train
        group.number, group.started, group.finished = pick.number, started, self._clock()
        group.skipped, group.skipped_reward = pick.skipped, pick.skipped_reward
        self._failures.note(group, played.failures)
        self._examples.note(pick, group)
        if len(group.rollouts) > 1:  # a lone survivor has nothing to be compared with
            if not (group.flat and len(self._replaced) < self._buffer.max_refills):
                return group
            self._replaced.append(group)
        self._examples.replace(pick)
        return None
