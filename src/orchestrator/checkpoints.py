"""The orchestrator's part of a checkpoint: where it stood when that step's batch left. It seals the whole."""

import asyncio
import shutil

import msgspec

from orchestrator.evals import Evals
from orchestrator.groups import Groups, Position
from rl_core import checkpoints, files
from rl_core.config import Config
from rl_core.messages import Batch, Weights
from rl_core.service import Launch

STATE = "orchestrator.json"


class State(msgspec.Struct):
    position: Position
    unevaluated: list[int]  # earlier versions whose evals had not ended. Their adapters are under unevaluated/


class Checkpoints:
    def __init__(self, config: Config, launch: Launch, groups: Groups, evals: Evals) -> None:
        self._config, self._launch, self._folder = config, launch, launch.folder
        self._groups, self._evals = groups, evals
        self._positions: dict[int, Position] = {}  # for each step at which the trainer could still stop
        self._newest = launch.step

    async def restore(self) -> None:
        path = self._folder.checkpoint(self._launch.step)
        state = msgspec.json.decode((path / STATE).read_bytes(), type=State)
        self._groups.restore(state.position)
        for step in state.unevaluated:
            (source,) = (path / "unevaluated").glob(f"policy-{step}-*")
            checkpoints.copy_adapter(source, self._folder.weights / source.name)
            await self._evals.make_up(Weights(source.name, step))

    def note_batch(self, batch: Batch) -> None:
        """An evaluated step is saved, since it may turn out the best."""
        step = batch.step
        batch.checkpoint = step % self._config.checkpoints.interval == 0 or bool(self._evals.due(step))
        self._positions[step] = self._groups.position()

    def note_step(self, step: int) -> None:
        self._positions.pop(step - 1, None)

    async def seal(self, step: int) -> None:
        made = files.partial(path := self._folder.checkpoint(step))
        owed = [weights for weights in self._evals.owed.values() if weights.version < step]
        for weights in owed:
            checkpoints.copy_adapter(self._folder.weights / weights.name, made / "unevaluated" / weights.name)
        state = State(self._positions[step], [weights.version for weights in owed])

        def write() -> None:
            (made / STATE).write_bytes(msgspec.json.encode(state))
            for record in (self._folder.metrics, self._folder.evals):
                if record.exists():
                    files.flush(record)
            checkpoints.seal(path, step, self._launch.base, self._config)

        await asyncio.to_thread(write)
        self._newest = step
        await asyncio.to_thread(self._prune, self._config.checkpoints.keep_last or 1, [*self._evals.owed])

    def complete(self) -> None:
        """Writes `final/`, which marks the run as complete."""
        shutil.rmtree(made := files.partial(self._folder.final), ignore_errors=True)
        checkpoints.copy_adapter(self._folder.checkpoint(self._newest), made)
        files.reveal(self._folder.final)
        self._prune(self._config.checkpoints.keep_last, [])

    def _prune(self, keep_last: int, unevaluated: list[int]) -> None:
        best = checkpoints.best_step(self._folder, self._config)
        checkpoints.prune(self._folder.checkpoints, keep_last, [best, *unevaluated])
