"""This module decides which steps are saved, adds the orchestrator's state to a checkpoint, and commits it.

The trainer writes its part into a partial folder. The checkpoint exists only once the orchestrator has renamed that.
"""

import asyncio
import shutil
from collections.abc import Collection

import msgspec

from orchestrator.algorithm.algorithms import Algorithms
from orchestrator.evals.periodic import PeriodicEvals
from orchestrator.rollouts.groups import DataPosition, GroupCollector
from orchestrator.schedule import BATCHES_AHEAD
from rl_core import files
from rl_core.algorithm.state import State
from rl_core.config import Config
from rl_core.launch import Launch
from rl_core.messages import Batch, Weights
from rl_core.run import checkpoints, history

UNEVALUATED = "unevaluated"  # a folder within a checkpoint


class Checkpointer:
    """Commits and prunes checkpoints. That is all that SFT needs, since its metrics hold its place in the data."""

    def __init__(self, config: Config, launch: Launch) -> None:
        # Taking turns sets the staleness to 0, but a checkpoint holds the config as the user gave it.
        self._config = launch.folder.read_config().with_secrets() if launch.sizes.takes_turns else config
        self._launch = launch
        self._folder = launch.folder
        self._newest_step = launch.step

    def plan_checkpoint(self, batch: Batch) -> None:
        """Sets `batch.checkpoint`, which tells the trainer to save after this step."""
        is_on_interval = batch.step % self._config.checkpoints.interval == 0
        batch.checkpoint = is_on_interval or batch.validate  # a validated step may turn out the best

    async def commit(self, step: int, also_keep: Collection[int] = ()) -> None:
        """Completes a checkpoint whose trainer's part is written, and deletes the old ones that are not needed."""
        await asyncio.to_thread(self._commit_files, step)
        self._newest_step = step
        # A run that is still going needs its newest checkpoint, even if it is to keep none in the end.
        keep_last = self._config.checkpoints.keep_last or 1
        await asyncio.to_thread(self._prune, keep_last, also_keep)

    def write_final(self) -> None:
        """Writes `final/`, which marks the run as complete."""
        partial = files.partial(self._folder.final)
        shutil.rmtree(partial, ignore_errors=True)
        checkpoints.copy_weights(self._folder.checkpoint(self._newest_step), partial)
        checkpoints.note_origin(partial, self._launch.base, self._folder.split_rule())
        files.commit(self._folder.final)
        self._prune(self._config.checkpoints.keep_last, also_keep=[])

    def _commit_files(self, step: int) -> None:
        for path in (self._folder.metrics, self._folder.evals):
            if path.exists():
                files.flush(path)
        checkpoints.commit(self._folder.checkpoint(step), step, self._launch.base, self._config)

    def _prune(self, keep_last: int, also_keep: Collection[int]) -> None:
        best = history.best_steps(self._folder, self._config)
        checkpoints.prune(self._folder.checkpoints, keep_last, [*best, *also_keep])


class OrchestratorState(msgspec.Struct):
    """The contents of a checkpoint's `orchestrator.json`."""

    position: DataPosition
    unevaluated: list[int]  # earlier versions whose evals had not ended. Their weights are under unevaluated/
    advantage_states: dict[str, State] = {}  # by the algorithm's label


class RlCheckpointer(Checkpointer):
    """Also saves the data's position and the advantages' states as a batch left, and the unevaluated versions."""

    def __init__(
        self, config: Config, launch: Launch, groups: GroupCollector, algorithms: Algorithms, evals: PeriodicEvals
    ) -> None:
        super().__init__(config, launch)
        self._algorithms = algorithms
        self._groups = groups
        self._evals = evals
        self._states: dict[int, OrchestratorState] = {}  # for each step at which the trainer could still stop

    async def restore(self, changed_envs: Collection[str]) -> None:
        """Restores the data's position, and runs the evals that were pending.

        `changed_envs` names the environments whose training examples are not those of the checkpoint.
        """
        checkpoint = self._folder.checkpoint(self._launch.step)
        state = msgspec.json.decode((checkpoint / checkpoints.STATE).read_bytes(), type=OrchestratorState)
        self._groups.restore(state.position, changed_envs)
        self._algorithms.restore(state.advantage_states)
        for version in state.unevaluated:
            (source,) = (checkpoint / UNEVALUATED).glob(f"policy-{version}-*")
            await asyncio.to_thread(checkpoints.copy_weights, source, self._folder.weights / source.name)
            await self._evals.run_interrupted(Weights(source.name, version))

    def plan_checkpoint(self, batch: Batch) -> None:
        super().plan_checkpoint(batch)
        if self._evals.due_plans(batch.step):  # an evaluated step may turn out the best
            batch.checkpoint = True
        self._states[batch.step] = OrchestratorState(self._groups.position(), [], self._algorithms.states())
        # When this batch leaves, the trainer has finished the step BATCHES_AHEAD before it, and may be saving that.
        # One more step is kept as a margin.
        oldest_needed = batch.step - BATCHES_AHEAD - 1
        self._states.pop(oldest_needed - 1, None)

    async def commit(self, step: int, also_keep: Collection[int] = ()) -> None:
        partial = files.partial(self._folder.checkpoint(step))
        unevaluated = [weights for weights in self._evals.pending.values() if weights.version < step]
        state = msgspec.structs.replace(self._states[step], unevaluated=[weights.version for weights in unevaluated])
        (partial / checkpoints.STATE).write_bytes(msgspec.json.encode(state))
        with self._evals.keeping_on_disk(unevaluated):
            for weights in unevaluated:
                source = self._folder.weights / weights.name
                await asyncio.to_thread(checkpoints.copy_weights, source, partial / UNEVALUATED / weights.name)
        # A checkpoint whose eval is pending may yet turn out the best.
        await super().commit(step, also_keep=[*also_keep, *self._evals.pending])
