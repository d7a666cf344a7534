"""Shows a run to the user: lines for stages, warnings and steps, and on a terminal a live view under them."""

import math
import os
import time
from collections.abc import Iterable
from statistics import fmean
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rl.step_lines import StepLines, duration, headline_name, headline_value
from rl_core.events import Event
from rl_core.secrets import redact

QUIET_SECONDS = 60  # without a terminal, say what is awaited after this long without a line
MIN_SUMMARY_STEPS = 5  # the last line compares the first and the last tenth of the steps, or this many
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
        self._step_lines = StepLines(max_steps)
        self._has_explained_means = False
        self._failed_rollouts = 0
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
        elapsed = f"[{duration(time.time() - self._began)}] "
        self._console.print(Text.assemble((elapsed, "dim"), (printable(redact(text)), style)))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def note_restart(self, why: str) -> None:
        self._restarts += 1
        self.warn(why)

    def recall(self, rows: Iterable[dict[str, Any]]) -> None:
        """Takes in the steps that a run has behind it when it resumes."""
        self._values.clear()
        self.show_remaining_steps()
        self._step_lines = StepLines(self._max_steps)
        self._failed_rollouts = 0
        for row in rows:
            self._count(row)

    def show_event(self, event: Event) -> None:
        if event.step is not None and any(row["step"] <= event.step for row in self._step_lines.unshown):
            self.show_remaining_steps()
        if event.kind == "status":
            self._statuses[event.service] = event
        elif event.kind == "stage":
            self.say(event.text)
        elif event.kind in ("warning", "caveat"):
            self.warn(event.text)
            if event.kind == "caveat" and event.text not in self._caveats:
                self._caveats.append(event.text)

    def show_step(self, row: dict[str, Any]) -> None:
        self._count(row)
        self._step_lines.add(row)
        if self._step_lines.is_due or row.get("val/loss"):
            self.show_remaining_steps()

    def show_remaining_steps(self) -> None:
        """Prints one line for the steps that have had none yet."""
        steps = len(self._step_lines.unshown)
        if steps > 1 and not self._has_explained_means:
            self._has_explained_means = True
            self.say("steps are quick, so each line has the means since the line before; metrics.jsonl has every step")
        if steps:
            self.say(self._step_lines.take_line())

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
        if self._failed_rollouts:
            self.warn(f"{self._failed_rollouts} rollouts failed. The tracebacks are in logs/orchestrator.log.")
        if self._restarts:
            times = "time" if self._restarts == 1 else "times"
            self.warn(f"services were restarted {self._restarts} {times}.")
        for text in self._caveats:
            self.warn(text)

    def conclude(self, outcome: Iterable[str] = (), is_good_news: bool = False) -> None:
        """Prints a run's last line."""
        clauses = list(outcome)
        if self._values:
            count = len(self._values)
            span = max(1, min(MIN_SUMMARY_STEPS, count // 2), count // 10)
            first = fmean(self._values[:span])
            last = fmean(self._values[-span:])
            steps = "step" if span == 1 else f"{span} steps"
            clauses.append(f"training {self._headline} {first:.3f} in the first {steps}, {last:.3f} in the last")
        if self.fallback:
            clauses.append(self.fallback)
        if clauses:
            self.say(f"done: {'; '.join(clauses)}", "bold green" if is_good_news else "bold")

    def _count(self, row: dict[str, Any]) -> None:
        self._headline = headline_name(row)
        self._values.append(headline_value(row))
        self._failed_rollouts += row.get("rollouts/errors", 0)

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


def printable(text: str) -> str:
    """Escapes control characters, so that a model's or a user's text cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _sparkline(values: list[float], width: int = 30) -> str:
    values = [value for value in values if math.isfinite(value)]
    if not values:
        return ""
    steps_per_block = math.ceil(len(values) / width)
    means = [fmean(values[start : start + steps_per_block]) for start in range(0, len(values), steps_per_block)]
    lowest = min(means)
    spread = (max(means) - lowest) or 1
    return "".join(BLOCKS[round((mean - lowest) / spread * (len(BLOCKS) - 1))] for mean in means)
