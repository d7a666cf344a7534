"""The orchestrator's part of a checkpoint: where it stood when that step's batch left. It seals the whole."""

import asyncio
import shutil
from collections.abc import Collection

import msgspec

from orchestrator.evals.periodic import PeriodicEvals
from orchestrator.rollouts.groups import DataPosition, GroupCollector
from orchestrator.schedule import BATCHES_AHEAD
from rl_core import files
from rl_core.config import Config
from rl_core.launch import Launch
from rl_core.messages import Batch, Weights
from rl_core.run import checkpoints, history


class Checkpointer:
    """As it is, for SFT, whose place in the data is in its metrics."""

    def __init__(self, config: Config, launch: Launch) -> None:
        self._config, self._launch, self._folder = config, launch, launch.folder
        self._newest = launch.step

    def note_batch(self, batch: Batch) -> None:
        """An evaluated step is saved, since it may turn out the best."""
        batch.checkpoint = batch.step % self._config.checkpoints.interval == 0 or batch.validate

    async def commit(self, step: int, spared: Collection[int] = ()) -> None:
        def write() -> None:
            for record in (self._folder.metrics, self._folder.evals):
                if record.exists():
                    files.flush(record)
            checkpoints.commit(self._folder.checkpoint(step), step, self._launch.base, self._config)

        await asyncio.to_thread(write)
        self._newest = step
        await asyncio.to_thread(self._prune, self._config.checkpoints.keep_last or 1, spared)

    def complete(self) -> None:
        """Writes `final/`, which marks the run as complete."""
        shutil.rmtree(made := files.partial(self._folder.final), ignore_errors=True)
        checkpoints.copy_weights(self._folder.checkpoint(self._newest), made)
        checkpoints.note_origin(made, self._launch.base, self._folder.split_rule())
        files.commit(self._folder.final)
        self._prune(self._config.checkpoints.keep_last, [])

    def _prune(self, keep_last: int, spared: Collection[int]) -> None:
        best = history.best_steps(self._folder, self._config)
        checkpoints.prune(self._folder.checkpoints, keep_last, [*best, *spared])


class State(msgspec.Struct):
    position: DataPosition
    unevaluated: list[int]  # earlier versions whose evals had not ended. Their weights are under unevaluated/


class RlCheckpointer(Checkpointer):
    def __init__(self, config: Config, launch: Launch, groups: GroupCollector, evals: PeriodicEvals) -> None:
        super().__init__(config, launch)
        self._groups, self._evals = groups, evals
        self._positions: dict[int, DataPosition] = {}  # for each step at which the trainer could still stop

    async def restore(self, changed: Collection[str]) -> None:
        """`changed` names the environments whose training examples are not those of the checkpoint."""
        path = self._folder.checkpoint(self._launch.step)
        state = msgspec.json.decode((path / checkpoints.STATE).read_bytes(), type=State)
        self._groups.restore(state.position, changed)
        for step in state.unevaluated:
            (source,) = (path / "unevaluated").glob(f"policy-{step}-*")
            await asyncio.to_thread(checkpoints.copy_weights, source, self._folder.weights / source.name)
            await self._evals.make_up(Weights(source.name, step))

    def note_batch(self, batch: Batch) -> None:
        super().note_batch(batch)
        batch.checkpoint |= bool(self._evals.due(batch.step))
        self._positions[batch.step] = self._groups.position()
        self._positions.pop(batch.step - BATCHES_AHEAD - 2, None)

    async def commit(self, step: int, spared: Collection[int] = ()) -> None:
        made = files.partial(self._folder.checkpoint(step))
        owed = [weights for weights in self._evals.owed.values() if weights.version < step]
        state = State(self._positions[step], [weights.version for weights in owed])
        (made / checkpoints.STATE).write_bytes(msgspec.json.encode(state))
        with self._evals.keeping(owed):
            for name in (weights.name for weights in owed):
                await asyncio.to_thread(
                    checkpoints.copy_weights, self._folder.weights / name, made / "unevaluated" / name
                )
        await super().commit(step, [*self._evals.owed])
