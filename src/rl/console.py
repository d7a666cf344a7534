"""What the user sees: lines for stages, warnings and steps, and on a terminal a live view under them."""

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


class _Console(Console):
    """Ctrl-C also ends a `tee`, and a terminal may hang up. The run must still save."""

    def on_broken_pipe(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            self.on_broken_pipe()


class RunConsole:
    def __init__(self, max_steps: int = 0, stderr: bool = False) -> None:
        self._console = _Console(highlight=False, soft_wrap=True, stderr=stderr)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._max_steps = max_steps
        self._began = self._last_line = time.time()
        self._statuses: dict[str, Event] = {}
        self._figure, self._values = "reward", list[float]()  # of each step; in SFT, the loss
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self._errors = self._updates = self._restarts = 0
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
        printable = "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in redact(text))
        self._console.print(Text.assemble((f"[{_clock(time.time() - self._began)}] ", "dim"), (printable, style)))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def note_restart(self, why: str) -> None:
        self._restarts += 1
        self.warn(why)

    def recall(self, rows: Iterable[dict[str, Any]]) -> None:
        """The steps that a run has behind it when it resumes."""
        self._values.clear()
        self._errors = self._updates = 0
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
        parts = [
            f"step {row['step']:>{len(str(self._max_steps))}}/{self._max_steps}",
            f"{self._figure} {self._values[-1]:.3f}",
            *_details(row),
            f"{row['time/step']:.1f} s{_who_waited(row)}",
            f"{tokens / seconds:,.0f} tok/s",
            f"MFU {row['speed/mfu']:.0%}",
            f"{_clock(seconds / len(self._recent) * (self._max_steps - row['step']))} left",
        ]
        self.say("  ".join(parts))

    def waits(self) -> list[str]:
        now = time.time()
        return [f"{name}: {event.text} ({now - event.time:.0f} s)" for name, event in sorted(self._statuses.items())]

    def refresh(self) -> None:
        if self._live.is_started:
            self._live.update(self._panel(), refresh=True)
        elif time.time() - self._last_line > QUIET_SECONDS:
            self.say("; ".join(self.waits()))

    def repeat_warnings(self) -> None:
        if self._values and not self._updates:
            self.warn("no step had a gradient, so the result is untrained.")
        if self._errors:
            self.warn(f"{self._errors} rollouts failed. The tracebacks are in logs/orchestrator.log.")
        if self._restarts:
            self.warn(f"services were restarted {self._restarts} time{'s' * (self._restarts > 1)}.")
        for text in self._caveats:
            self.warn(text)

    def conclude(self, scores: Iterable[str] = ()) -> None:
        """Prints a run's last line."""
        clauses = list(scores)
        if self._values:
            span = max(1, min(5, len(self._values) // 2))
            first, last = fmean(self._values[:span]), fmean(self._values[-span:])
            steps = "step" if span == 1 else f"{span} steps"
            clauses.append(f"training {self._figure} {first:.3f} in the first {steps}, {last:.3f} in the last")
        if self.fallback:
            clauses.append(self.fallback)
        if clauses:
            self.say(f"done: {'; '.join(clauses)}", "bold green")

    def _count(self, row: dict[str, Any]) -> None:
        self._figure = "loss" if history.is_sft_step(row) else "reward"
        value = row["loss"] if self._figure == "loss" else history.training_reward(row)
        self._values.append(math.nan if value is None else value)
        self._errors += row.get("rollouts/errors", 0)
        self._updates += bool(row["grad_norm"])

    def _panel(self) -> Group:
        bar = Table.grid(padding=(0, 2))
        done = len(self._values)
        bar.add_row(
            ProgressBar(self._max_steps, done, width=30),
            f"{done}/{self._max_steps}",
            f"{self._figure} {_sparkline(self._values)}" * bool(done),
        )
        return Group(Text(), *[bar] * bool(self._max_steps), *(Text(wait, "dim") for wait in self.waits()))


def _details(row: dict[str, Any]) -> list[str]:
    if history.is_sft_step(row):
        return [f"pass {row['passes']:.2f}", *([f"validation {row['val/loss']:.4f}"] if row["val/loss"] else [])]
    return [
        f"length {row['length/mean']:.0f} ({row['rollouts/truncated']:.0%} cut)",
        f"flat {row['groups/flat']:.0%}",
        *([f"errors {row['rollouts/errors']}"] if row["rollouts/errors"] else []),
    ]


def _who_waited(row: dict[str, Any]) -> str:
    seconds, name = max((row.get(f"time/{name}_waited", 0), name) for name in ("trainer", "inference"))
    return f" ({name} waited {seconds:.1f})" if seconds >= 0.05 else ""


def _sparkline(values: list[float], width: int = 30) -> str:
    if not (values := [value for value in values if math.isfinite(value)]):
        return ""
    size = -(-len(values) // width)
    means = [fmean(values[start : start + size]) for start in range(0, len(values), size)]
    low, span = min(means), max(means) - min(means) or 1
    return "".join(BLOCKS[round((mean - low) / span * (len(BLOCKS) - 1))] for mean in means)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
