"""Works out a run's state from its folder and from its locks, so that it is true even after a crash or a reboot."""

import fcntl
import re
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

RECENT_STEPS = 10  # whose mean time gives the time left
LIVE_STATES = ("queued", "running")


class Status(TypedDict):
    """What `rl status --json` prints, and `Run.status` returns."""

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
    """Tells whether a live process holds this lock file."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False


def job_of(folder: RunFolder) -> dict[str, Any]:
    """Returns the record that `submit` wrote. It is empty for a run that is no job."""
    return files.read_object(folder.job)


def id_of(folder: RunFolder) -> str:
    """Returns the job's id, or for a run that is no job, its folder's name."""
    name = folder.path.name
    if re.fullmatch(r"seed-\d+", name):  # as in each arm of a comparison
        name = ".".join(folder.path.absolute().parts[-3:])
    return job_of(folder).get("id", name)


def id_or_path_of(folder: RunFolder) -> str:
    """Returns what the user can type, from any directory, to name this run."""
    return job_of(folder).get("id", str(folder.path))


def is_live(folder: RunFolder) -> bool:
    state, _ = state_of(folder)
    return state in LIVE_STATES


def state_of(folder: RunFolder) -> tuple[State, str]:
    """Returns the state, and what a queued run waits for or why the run ended."""
    has_process = is_held(folder.job_lock)
    slurm_job = slurm.queued_job(folder)
    has_process = has_process or is_held(folder.reaper_lock)
    stored = run_state.read(folder)  # after the locks, since a launcher writes its state before it lets go of them
    has_ended = stored is not None and stored.state not in LIVE_STATES

    if slurm_job and slurm_job.state == slurm.NO_ANSWER and has_ended:
        slurm_job = None
    if slurm_job and slurm_job.is_pending:
        return "queued", f"Slurm: {slurm_job.reason}"
    if slurm_job:
        return "running", ""
    if has_process and stored and stored.state == "queued":
        return "queued", stored.text
    if has_process:
        return "running", ""
    if stored and has_ended:
        return stored.state, stored.full_text

    # The launcher was killed. Its work was done if it wrote final/, unless it was started again to train further.
    if folder.final.exists():
        restarted_since = stored is not None and stored.time > folder.final.stat().st_mtime
        if not restarted_since:
            return "completed", ""
    cure = "" if folder.task.exists() else f"Continue with: rl submit --resume {id_or_path_of(folder)}"
    return "failed", f"it ended without a word, as after a kill or a reboot. {cure}"


def settings_of(folder: RunFolder) -> Config:
    """Returns the run's latest settings. A job's new ones reach config.toml only once it trains with them."""
    stored = run_state.read(folder)
    if not stored:
        return folder.read_config()
    if stored.state == "queued":
        return folder.read_config(folder.submitted)
    config = folder.read_config()
    # A job that is extended loses its final/ just before it gets its new config, and may be killed in between.
    had_ended = folder.final.exists() or history.last_saved_step(folder) >= config.max_steps
    is_being_extended = folder.submitted.exists() and had_ended and stored.state != "completed"
    return folder.read_config(folder.submitted) if is_being_extended else config


def status_of(folder: RunFolder) -> Status:
    state, explanation = state_of(folder)
    recent_steps = history.recent_steps(folder)[-RECENT_STEPS:]
    last_step = recent_steps[-1] if recent_steps else {}
    try:
        config = settings_of(folder)
        name = config.name or run_name(config)
        model = config.model
        max_steps = config.max_steps
    except InputError:  # one damaged run must not hide the others in a list
        name = folder.path.name
        model = ""
        max_steps = 0

    seconds_left = None
    waiting_for = []
    if state == "queued":
        waiting_for = [explanation]
    elif state == "running":
        waiting_for = what_services_wait_for(folder)
        step_seconds = [row["time/step"] for row in recent_steps if row["step"] > 1]  # the first one also warms up
        if step_seconds:
            seconds_left = max(max_steps - last_step["step"], 0) * fmean(step_seconds)
    return Status(
        id=id_of(folder),
        name=name,
        model=model,
        state=state,
        step=last_step.get("step", 0),
        max_steps=max_steps,
        reward=history.training_reward(last_step),
        loss=last_step.get("loss"),
        seconds_left=seconds_left,
        waiting_for=waiting_for,
        error=explanation if state == "failed" else None,
        path=str(folder.path),
        created=folder.stamp.stat().st_mtime,
    )


def what_services_wait_for(folder: RunFolder) -> list[str]:
    """Returns a line for each service, from its latest status event since the launcher started."""
    stored = run_state.read(folder)
    if not stored:
        return ["the services to start"]
    events = [event for path in folder.logs.glob("events*.jsonl") for event in files.read_last_rows(path)]
    latest_by_service = {}
    for event in sorted(events, key=lambda event: event["time"]):
        if event["kind"] == "status" and event["time"] >= stored.time:
            latest_by_service[event["service"]] = event
    lines = [
        f"{service}: {event['text']} ({time.time() - event['time']:.0f} s)"
        for service, event in sorted(latest_by_service.items())
    ]
    return lines or [stored.text or "the services to start"]
