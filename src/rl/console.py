"""Shows a run to the user: lines for stages, warnings and steps, and on a terminal a live view under them."""

import math
import os
import time
from collections import deque
from collections.abc import Iterable
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rl_core.events import Event
from rl_core.run import history
from rl_core.secrets import redact

QUIET_SECONDS = 60  # without a terminal, say what is awaited after this long without a line
RECENT_STEPS = 10
BLOCKS = "▁▂▃▄▅▆▇█"


class _UnbreakableConsole(Console):
    """Outlives its reader. Ctrl-C also ends a `tee`, and a terminal may hang up, but the run must still save."""

    def on_broken_pipe(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            self.on_broken_pipe()


class RunConsole:
    """Prints a run's lines, and remembers what the summary at its end must repeat."""

    def __init__(self, max_steps: int = 0, stderr: bool = False) -> None:
        self._console = _UnbreakableConsole(highlight=False, soft_wrap=True, stderr=stderr)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._max_steps = max_steps
        self._began = self._last_line = time.time()
        self._statuses: dict[str, Event] = {}
        self._headline = "reward"  # in SFT it is the loss
        self._values: list[float] = []  # the headline's, for each step
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self._failed_rollouts = 0
        self._steps_with_gradient = 0
        self._restarts = 0
        self._caveats: list[str] = []
        self.fallback = ""  # which engine sampled in vLLM's place, and what that cost

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        self._last_line = time.time()
        elapsed = f"[{_duration(time.time() - self._began)}] "
        self._console.print(Text.assemble((elapsed, "dim"), (_printable(redact(text)), style)))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def note_restart(self, why: str) -> None:
        self._restarts += 1
        self.warn(why)

    def recall(self, rows: Iterable[dict[str, Any]]) -> None:
        """Takes in the steps that a run has behind it when it resumes."""
        self._values.clear()
        self._failed_rollouts = 0
        self._steps_with_gradient = 0
        for row in rows:
            self._count(row)

    def show_event(self, event: Event) -> None:
        if event.kind == "status":
            self._statuses[event.service] = event
        elif event.kind == "stage":
            self.say(event.text)
        elif event.kind in ("warning", "caveat"):
            self.warn(event.text)
            if event.kind == "caveat" and event.text not in self._caveats:
                self._caveats.append(event.text)

    def show_step(self, row: dict[str, Any]) -> None:
        self._recent.append(row)
        self._count(row)
        seconds = sum(recent["time/step"] for recent in self._recent)
        tokens = sum(recent["tokens/sampled"] or recent["tokens/trained"] for recent in self._recent)
        seconds_left = seconds / len(self._recent) * (self._max_steps - row["step"])
        parts = [
            f"step {row['step']:>{len(str(self._max_steps))}}/{self._max_steps}",
            f"{self._headline} {self._values[-1]:.3f}",
            *_details(row),
            f"{row['time/step']:.1f} s{_who_waited(row)}",
            f"{tokens / seconds:,.0f} tok/s",
            f"MFU {row['speed/mfu']:.0%}",
            f"{_duration(seconds_left)} left",
        ]
        self.say("  ".join(parts))

    def waits(self) -> list[str]:
        """Returns a line for each service, on what it is doing and since when."""
        now = time.time()
        return [f"{name}: {event.text} ({now - event.time:.0f} s)" for name, event in sorted(self._statuses.items())]

    def refresh(self) -> None:
        if self._live.is_started:
            self._live.update(self._panel(), refresh=True)
        elif time.time() - self._last_line > QUIET_SECONDS:
            self.say("; ".join(self.waits()))

    def repeat_warnings(self) -> None:
        if self._values and not self._steps_with_gradient:
            self.warn("no step had a gradient, so the result is untrained.")
        if self._failed_rollouts:
            self.warn(f"{self._failed_rollouts} rollouts failed. The tracebacks are in logs/orchestrator.log.")
        if self._restarts:
            times = "time" if self._restarts == 1 else "times"
            self.warn(f"services were restarted {self._restarts} {times}.")
        for text in self._caveats:
            self.warn(text)

    def conclude(self, scores: Iterable[str] = ()) -> None:
        """Prints a run's last line."""
        clauses = list(scores)
        if self._values:
            span = max(1, min(5, len(self._values) // 2))
            first = fmean(self._values[:span])
            last = fmean(self._values[-span:])
            steps = "step" if span == 1 else f"{span} steps"
            clauses.append(f"training {self._headline} {first:.3f} in the first {steps}, {last:.3f} in the last")
        if self.fallback:
            clauses.append(self.fallback)
        if clauses:
            self.say(f"done: {'; '.join(clauses)}", "bold green")

    def _count(self, row: dict[str, Any]) -> None:
        self._headline = "loss" if history.is_sft_step(row) else "reward"
        value = row["loss"] if self._headline == "loss" else history.training_reward(row)
        self._values.append(math.nan if value is None else value)
        self._failed_rollouts += row.get("rollouts/errors", 0)
        if row["grad_norm"]:
            self._steps_with_gradient += 1

    def _panel(self) -> Group:
        """Returns the live view: a progress bar with the headline's curve, and what each service waits for."""
        parts: list[Text | Table] = [Text()]
        if self._max_steps:
            done = len(self._values)
            curve = f"{self._headline} {_sparkline(self._values)}" if done else ""
            bar = Table.grid(padding=(0, 2))
            bar.add_row(ProgressBar(self._max_steps, done, width=30), f"{done}/{self._max_steps}", curve)
            parts.append(bar)
        parts += [Text(wait, "dim") for wait in self.waits()]
        return Group(*parts)


def _printable(text: str) -> str:
    """Escapes control characters, so that a model's or a user's text cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _details(row: dict[str, Any]) -> list[str]:
    if history.is_sft_step(row):
        details = [f"pass {row['passes']:.2f}"]
        if row["val/loss"]:
            details.append(f"validation {row['val/loss']:.4f}")
        return details
    details = [
        f"length {row['length/mean']:.0f} ({row['rollouts/truncated']:.0%} cut)",
        f"flat {row['groups/flat']:.0%}",
    ]
    if row["rollouts/errors"]:
        details.append(f"errors {row['rollouts/errors']}")
    return details


def _who_waited(row: dict[str, Any]) -> str:
    seconds, name = max((row.get(f"time/{name}_waited", 0), name) for name in ("trainer", "inference"))
    return f" ({name} waited {seconds:.1f})" if seconds >= 0.05 else ""


def _sparkline(values: list[float], width: int = 30) -> str:
    values = [value for value in values if math.isfinite(value)]
    if not values:
        return ""
    steps_per_block = math.ceil(len(values) / width)
    means = [fmean(values[start : start + steps_per_block]) for start in range(0, len(values), steps_per_block)]
    lowest = min(means)
    spread = (max(means) - lowest) or 1
    return "".join(BLOCKS[round((mean - lowest) / spread * (len(BLOCKS) - 1))] for mean in means)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
