"""The supply of training groups: it picks examples, runs them, and decides which groups go to the trainer."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from orchestrator.environments import Environment
from orchestrator.examples import Examples, Pick
from orchestrator.failures import Failures
from orchestrator.sampler import Sampler
from orchestrator.worker.protocol import Failed
from rl_core.config import Buffer, Config
from rl_core.events import Reporter
from rl_core.messages import Group


class Groups:
    def __init__(
        self,
        config: Config,
        environments: Sequence[Environment],
        sampler: Sampler,
        clock: Callable[[], float],
        reporter: Reporter,
    ) -> None:
        self._environments, self._sampler, self._clock = environments, sampler, clock
        self._size, self._buffer = config.rollouts_per_example, config.buffer or Buffer()
        sizes = [environment.loaded.result().sizes["train"] for environment in environments]
        self._examples = Examples(sizes, [env.weight for env in config.env], config.seed, self._buffer)
        self._failures = Failures(reporter, config.groups_per_batch * (config.max_staleness + 1))
        self._replaced: list[Group] = []
        self._running: dict[int, Pick] = {}  # oldest first

    def start(self, number: int) -> Awaitable[Group | None]:
        """Picks the example at once, so that examples follow the order of admission. None asks for another group."""
        pick = self._running[number] = self._examples.take()
        return self._run(number, pick)

    def awaited(self) -> str:
        """Empty if no group is running."""
        if not (oldest := next(iter(self._running.values()), None)):
            return ""
        label = self._environments[oldest.env].label
        return f'{len(self._running)} running groups, longest for row {oldest.row} of "{label}"'

    def take_left_out(self) -> tuple[list[Group], list[tuple[str, Failed]]]:
        """The flat groups that were replaced, and the failed rollouts, since this was last called."""
        replaced, self._replaced = self._replaced, []
        return replaced, self._failures.take()

    async def _run(self, number: int, pick: Pick) -> Group | None:
        environment, started = self._environments[pick.env], self._clock()
        group, failed = await environment.run_group(
            "train", pick.row, self._size, partial(self._sampler.answer, number)
        )
        del self._running[number]
        group.started, group.finished = started, self._clock()
        group.skipped, group.skipped_reward = pick.skipped, pick.skipped_reward
        self._failures.note(group, failed)
        self._examples.note(pick, group, environment.loaded.result().reward_range)
        if len(group.rollouts) > 1:  # a lone survivor has nothing to be compared with
            if not (group.flat and len(self._replaced) < self._buffer.max_refills):
                return group
            self._replaced.append(group)
        self._examples.replace(pick)
        return None
