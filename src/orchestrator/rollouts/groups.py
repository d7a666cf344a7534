"""This module collects the training groups: it draws examples, runs them, and decides which go to the trainer."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from msgspec import Struct, field

from orchestrator.algorithm.sources import RolloutSources
from orchestrator.envs.client import EnvClient
from orchestrator.rollouts.cohort import Cohort
from orchestrator.rollouts.example_sampler import Draw, EnvProgress, ExampleSampler
from orchestrator.rollouts.extra import needs_extra_rollouts, with_extra_rollouts
from orchestrator.rollouts.failures import FailureCounter
from orchestrator.worker.protocol import Failure
from rl_core.config import Buffer, Config
from rl_core.events import Reporter
from rl_core.messages import Batch, Group


class DataPosition(Struct):
    """Holds all that decides which examples come next. Checkpoints store it, with the fields under their `name`."""

    draw_count: int = field(name="picked")
    envs: dict[str, EnvProgress] = field(name="supplies")  # by label


class GroupCollector:
    """Runs one group for each example that it draws, and holds back the groups that are not to be trained on."""

    def __init__(
        self,
        config: Config,
        environments: Sequence[EnvClient],
        sources: RolloutSources,
        clock: Callable[[], float],
        reporter: Reporter,
        use_cohorts: bool,
    ) -> None:
        """With `use_cohorts`, the embedded engine batches the groups that start at once, whatever their timing."""
        self._environments = environments
        self._sources = sources
        self._clock = clock
        self._reporter = reporter
        self._use_cohorts = use_cohorts
        self._group_size = config.rollouts_per_example
        self._extra_rollouts = config.extra_rollouts
        self._buffer = config.buffer or Buffer()

        self._env_sizes = {env.label: env.loaded.result().sizes["train"] for env in environments}
        weights = [env.weight for env in config.env]
        self._examples = ExampleSampler(list(self._env_sizes.values()), weights, config.seed, self._buffer)
        self._least_size = min(self._group_size, 2)  # a lone survivor has nothing to be compared with
        groups_in_flight = config.groups_per_batch * (config.max_staleness + 1)
        self._failures = FailureCounter(reporter, groups_in_flight, self._least_size)
        self._replaced: list[Group] = []  # flat groups, since the last batch
        self._running: dict[int, Draw] = {}  # by number, oldest first
        self._annotating: set[int] = set()  # the numbers of those that have been scored

    def start(self, count: int) -> list[Awaitable[Group | None]]:
        """Returns an awaitable for each of `count` groups. One that gives None asks for another group in its place.

        The examples are drawn now, so that they follow the order of admission.
        """
        draws = [self._examples.draw() for _ in range(count)]
        self._running |= {draw.number: draw for draw in draws}
        cohort = Cohort(count, self._group_size) if self._use_cohorts and draws else None
        return [self._run_group(draw, cohort) for draw in draws]

    def close_batch(self, batch: Batch) -> tuple[list[Group], dict[str, list[Failure]]]:
        """Returns the flat groups that were replaced, and each environment's failures, since the batch before."""
        for group in batch.groups:
            self._examples.mark_trained(group.number)
        replaced = self._replaced
        self._replaced = []
        return replaced, self._failures.take_recent()

    def describe_running(self) -> str:
        """Says how many groups are running, and what the oldest waits for. It is empty if none is."""
        if not self._running:
            return ""
        oldest = next(iter(self._running.values()))
        environment = self._environments[oldest.env]
        example = f'row {oldest.row} of "{environment.label}"'
        awaited = "the inference server" if environment.waits_for_model else "the environment"
        if oldest.number in self._annotating:
            awaited = "the algorithm's annotate, or the model that it asks"
        return f"{len(self._running)} groups; the oldest, {example}, waits for {awaited}"

    def position(self) -> DataPosition:
        by_label = dict(zip(self._env_sizes, self._examples.snapshot(), strict=True))
        return DataPosition(self._examples.draw_count, by_label)

    def restore(self, position: DataPosition, changed_envs: Collection[str]) -> None:
        """Goes on from a checkpoint's position, in each environment that still has the same examples."""
        snapshot: list[EnvProgress | None] = []
        for label, size in self._env_sizes.items():
            stored = position.envs.get(label)
            if stored and stored.size == size and label not in changed_envs:
                snapshot.append(stored)
            else:
                self._reporter.warn(f'env "{label}" is new, or has other examples. Its first pass begins.')
                snapshot.append(None)
        self._examples.restore(position.draw_count, snapshot)

    async def _run_group(self, draw: Draw, cohort: Cohort | None) -> Group | None:
        group = await self._sample_group(draw, cohort)
        if self._is_for_trainer(group):
            self._annotating.add(draw.number)
            await self._sources.annotate(group)
            self._annotating.remove(draw.number)
            del self._running[draw.number]
            return group
        self._examples.discard(draw)
        del self._running[draw.number]
        return None

    def _is_for_trainer(self, group: Group) -> bool:
        """Tells whether a group is to be trained on. A flat one that is replaced is kept for the metrics."""
        if len(group.rollouts) < self._least_size:
            return False
        teaches_nothing = group.flat and self._needs_reward(group)
        if teaches_nothing and len(self._replaced) < self._buffer.max_refills:  # DAPO's dynamic sampling
            self._replaced.append(group)
            return False
        return True

    def _needs_reward(self, group: Group) -> bool:
        return self._sources.algorithms.of(group.env).learns_only_from_reward

    async def _sample_group(self, draw: Draw, cohort: Cohort | None) -> Group:
        started = self._clock()
        group, failures = await self._run_round(draw, range(self._group_size), cohort.first_round if cohort else "")

        extra_count = self._extra_rollouts if self._needs_reward(group) and needs_extra_rollouts(group) else 0
        extra_cohort = await cohort.join_extra_round(extra_count) if cohort and self._extra_rollouts else ""
        if extra_count:
            numbers = range(self._group_size, self._group_size + extra_count)
            extra, extra_failures = await self._run_round(draw, numbers, extra_cohort)
            group = with_extra_rollouts(group, extra)
            failures += extra_failures

        group.number = draw.number
        group.started = started
        group.finished = self._clock()
        group.skipped = draw.skipped
        group.skipped_reward = draw.skipped_reward
        self._failures.note(group, failures)
        self._examples.note_rewards(draw, group)
        return group

    async def _run_round(self, draw: Draw, numbers: range, cohort: str) -> tuple[Group, list[Failure]]:
        """Runs and scores the group's rollouts that have these numbers, which seed them."""
        environment = self._environments[draw.env]
        sample = self._sources.sampler_for(environment.label)
        answer_turn = partial(sample, draw.number, cohort=cohort, first_rollout=numbers.start)
        outcome = await environment.run_group("train", draw.row, len(numbers), answer_turn)
        (group,) = environment.scale.score([outcome])
        group.rollouts = [rollout for rollout in group.rollouts if rollout.turns]  # the others have nothing to train
        return group, outcome.failures
