"""A run's state, from its folder and from whether its locks are held. So it is true after a crash or a reboot."""

import fcntl
import time
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

from rl.jobs import slurm
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run import history
from rl_core.run import state as run_state
from rl_core.run.folder import RunFolder, run_name
from rl_core.run.state import State

RECENT_STEPS = 10
LIVE = ("queued", "running")


class Status(TypedDict):
    id: str
    name: str
    model: str
    state: State
    step: int
    max_steps: int
    reward: float | None  # of the last step
    loss: float | None
    seconds_left: float | None
    waiting_for: list[str]  # a line for each service
    error: str | None  # why it failed
    path: str
    created: float  # Unix time


def is_held(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def job_of(folder: RunFolder) -> dict[str, Any]:
    return files.read_object(folder.job)


def state_of(folder: RunFolder) -> tuple[State, str]:
    """With what a queued run waits for, or why the run ended."""
    alive, (in_slurm, reason) = is_held(folder.job_lock), slurm.job_state(folder)
    alive = alive or is_held(folder.reaper_lock)
    word = run_state.read(folder)  # after the locks, since a launcher writes its state before it lets go of them
    if in_slurm and not (in_slurm == "UNKNOWN" and word and word.state not in LIVE):
        return ("queued", f"Slurm: {reason}") if in_slurm == "PENDING" else ("running", "")
    if alive:
        return ("queued", word.text) if word and word.state == "queued" else ("running", "")
    if word and word.state not in LIVE:
        return word.state, word.full_text
    if folder.final.exists() and not (word and word.time > folder.final.stat().st_mtime):  # else it was to go further
        return "completed", ""
    name = job_of(folder).get("id", folder.path)
    return "failed", f"it ended without a word, as after a kill or a reboot. Continue with: rl submit --resume {name}"


def settings_of(folder: RunFolder) -> Config:
    """A job's new settings reach config.toml only once it trains with them."""
    word = run_state.read(folder)
    pending = folder.submitted.exists() and word and word.state != "completed" and folder.final.exists()
    return folder.read_config(folder.submitted if pending or (word and word.state == "queued") else None)


def status_of(folder: RunFolder) -> Status:
    (state, text), job, recent = state_of(folder), job_of(folder), history.recent_steps(folder)[-RECENT_STEPS:]
    last = recent[-1] if recent else {}
    try:
        config = settings_of(folder)
        name, model, max_steps = config.name or run_name(config), config.model, config.max_steps
    except InputError:
        name, model, max_steps = folder.path.name, "", 0
    left = fmean(row["time/step"] for row in recent) * max(max_steps - last["step"], 0) if recent else None
    return Status(
        id=job.get("id", folder.path.name),
        name=name,
        model=model,
        state=state,
        step=last.get("step", 0),
        max_steps=max_steps,
        reward=history.training_reward(last),
        loss=last.get("loss"),
        seconds_left=left if state == "running" else None,
        waiting_for=[text] if state == "queued" else _waits(folder) if state == "running" else [],
        error=text if state == "failed" else None,
        path=str(folder.path),
        created=folder.stamp.stat().st_mtime,
    )


def _waits(folder: RunFolder) -> list[str]:
    word = run_state.read(folder)
    events = [event for path in folder.logs.glob("events*.jsonl") for event in files.read_last_rows(path)]
    statuses = [each for each in events if each["kind"] == "status" and word and each["time"] >= word.time]
    latest = {each["service"]: each for each in sorted(statuses, key=lambda each: each["time"])}
    lines = [f"{name}: {each['text']} ({time.time() - each['time']:.0f} s)" for name, each in sorted(latest.items())]
    return lines or [word.text if word and word.text else "the services to start"]
