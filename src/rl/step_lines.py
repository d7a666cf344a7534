"""Words a run's progress. Where steps are many and quick, one line gives the means of several."""

import math
from collections import deque
from datetime import timedelta
from statistics import fmean

from rl_core.run import history
from rl_core.run.history import StepRow

SHORT_RUN_STEPS = 100  # a run of at most this many has a line for each
LONG_RUN_LINES = 50  # a longer one has at most about this many, if its steps are quick
ROUND_STEPS = 5  # the steps that share a line are a multiple of this
MAX_SECONDS_PER_LINE = 30
RECENT_STEPS = 10  # the speed and the time remaining are taken from at least this many


class StepLines:
    """Collects the rows of finished steps, and gives a line for them when one is due."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self.steps_per_line = 1
        if max_steps > SHORT_RUN_STEPS:
            self.steps_per_line = ROUND_STEPS * math.ceil(max_steps / LONG_RUN_LINES / ROUND_STEPS)
        self.unshown: list[StepRow] = []
        # The first step after a start also warms up, and has no sampling done ahead of it. So it is not among these.
        self._recent: deque[StepRow] = deque(maxlen=max(RECENT_STEPS, 2 * self.steps_per_line))
        self._has_first_step = False

    def add(self, row: StepRow) -> None:
        self.unshown.append(row)
        if self._has_first_step:
            self._recent.append(row)
        self._has_first_step = True

    @property
    def is_due(self) -> bool:
        """Tells whether the step that was added last should end a line."""
        step = self.unshown[-1]["step"]
        is_first = not self._recent
        is_slow = sum(row["time/step"] for row in self.unshown) >= MAX_SECONDS_PER_LINE
        return is_first or is_slow or step % self.steps_per_line == 0 or step == self._max_steps

    def take_line(self) -> str:
        """Returns the line for the steps that have had none."""
        rows = self.unshown
        self.unshown = []
        step = rows[-1]["step"]
        timed = self._recent or rows
        seconds = sum(row["time/step"] for row in timed)
        tokens = sum(row["tokens/sampled"] or row["tokens/trained"] for row in timed)
        parts = [
            f"step {step:>{len(str(self._max_steps))}}/{self._max_steps}",
            f"{headline_name(rows[-1])} {fmean(map(headline_value, rows)):.3f}",
            *_details(rows),
            f"{_mean(rows, 'time/step'):.1f} s{_who_waited(rows)}",
            f"{tokens / seconds:,.0f} tok/s",
            f"MFU {_mean(rows, 'speed/mfu'):.0%}",
        ]
        if self._recent:
            parts.append(f"{duration(seconds / len(timed) * (self._max_steps - step))} left")
        return "  ".join(parts)


def headline_name(row: StepRow) -> str:
    """Names the figure by which a run's progress is shown."""
    return "loss" if history.is_sft_step(row) else "reward"


def headline_value(row: StepRow) -> float:
    value = row["loss"] if history.is_sft_step(row) else history.training_reward(row)
    return math.nan if value is None else value


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


def _mean(rows: list[StepRow], key: str) -> float:
    return fmean(row.get(key) or 0 for row in rows)


def _details(rows: list[StepRow]) -> list[str]:
    last = rows[-1]
    if history.is_sft_step(last):
        details = [f"pass {last['passes']:.2f}"]
        if last["val/loss"]:
            details.append(f"validation {last['val/loss']:.4f}")
        return details
    details = [
        f"length {_mean(rows, 'length/mean'):.0f} ({_mean(rows, 'rollouts/truncated'):.0%} cut)",
        f"flat {_mean(rows, 'groups/flat'):.0%}",
    ]
    errors = sum(row["rollouts/errors"] for row in rows)
    if errors:
        details.append(f"errors {errors}")
    return details


def _who_waited(rows: list[StepRow]) -> str:
    seconds, name = max((_mean(rows, f"time/{name}_waited"), name) for name in ("trainer", "inference"))
    return f" ({name} waited {seconds:.1f})" if seconds >= 0.05 else ""
