"""This module writes one row of `metrics.jsonl` for each step, in RL and in SFT alike, and passes it on to W&B."""

import time
from collections.abc import Sequence

import msgspec

from orchestrator.metrics.wandb_logger import WandbLogger
from rl_core.messages import Group, Metrics
from rl_core.run import history
from rl_core.run.folder import RunFolder


class MetricsWriter:
    """Times the steps and appends their rows. After a resume, its clock goes on from the last recorded step."""

    def __init__(self, folder: RunFolder, wandb: WandbLogger | None) -> None:
        self._path = folder.metrics
        self._wandb = wandb
        self._last_step_ended: float = max((row["time/elapsed"] for row in history.steps(folder)), default=0.0)
        self._origin = time.monotonic() - self._last_step_ended

    def elapsed(self) -> float:
        """Returns the time on the clock of `time/elapsed`."""
        return time.monotonic() - self._origin

    def step_seconds(self, now: float) -> float:
        """Returns how long the current step has taken, if it ends when `elapsed()` is `now`."""
        return now - self._last_step_ended

    def write_step(self, step: int, now: float, metrics: Metrics, groups: Sequence[Group] = ()) -> Metrics:
        """Writes and returns the row of a step that ended at `now`. W&B shows some rollouts of `groups`."""
        row: Metrics = {"step": step, "time/elapsed": now, "time/step": self.step_seconds(now), **metrics}
        self._last_step_ended = now
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")  # NaN and infinity become null
        if self._wandb:
            self._wandb.log_step(step, row, groups)
        return row
