"""Defines `rl.Run`, with which Python code follows, stops and downloads a run."""

import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rl.jobs import home, slurm
from rl.jobs.status import LIVE_STATES, Status, id_of, is_live, status_of
from rl_core.errors import InputError, RunError, suggest
from rl_core.run import history, state
from rl_core.run.folder import RunFolder

POLL_SECONDS = 0.5


class Run:
    """A handle on a job, or on any run folder. It keeps only the path, so each method reads the run as it is now."""

    def __init__(self, id_or_path: str | os.PathLike[str]) -> None:
        self._folder = _find_folder(os.fspath(id_or_path))
        self._folder.check_format()
        self.path: Path = self._folder.path
        self.id: str = id_of(self._folder)

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    @property
    def url(self) -> str:
        """The address of the run's page, which `rl ui` serves."""
        return f"{home.page_url()}#/run/{quote(self.id, safe='')}"

    def status(self) -> Status:
        return status_of(self._folder)

    def wait(self, timeout: float | None = None) -> Status:
        """Waits until the run has completed or been stopped.

        Raises RunError if it failed, and TimeoutError if it still goes on after `timeout` seconds.
        """
        status = self._wait_for_end(timeout)
        if status["state"] == "failed":
            raise RunError(f"{self.id} failed: {status['error']}")
        return status

    def metrics(self) -> list[dict[str, Any]]:
        """Returns a row for each step."""
        return list(history.steps(self._folder))

    def stop(self, wait: bool = True) -> Status:
        """Has the run finish its step, save it and end."""
        while is_live(self._folder) and not self._ask_to_stop():
            time.sleep(POLL_SECONDS)
        return self._wait_for_end(None) if wait else self.status()

    def download(self, output: str | os.PathLike[str], merge: bool = False) -> Path:
        """Writes the adapter or the model, as `rl export` does. With `merge`, it is always a standalone model."""
        from rl.export.export import export  # late: it imports numpy and the Hub's client

        export(self.path, Path(output), merge)
        return Path(output).expanduser().absolute()

    def _ask_to_stop(self) -> bool:
        """Returns False if there is no process to ask just now, because the run is starting or ending."""
        if slurm_job := slurm.queued_job(self._folder):
            slurm.cancel(self._folder)
            if slurm_job.is_pending:  # no launcher will ever write its state
                state.write(self._folder, "stopped")
            return True
        stored = state.read(self._folder)
        if not stored or stored.state not in LIVE_STATES or not stored.pid:
            return False
        if stored.host != socket.gethostname():
            raise InputError(f"{self.id} runs on {stored.host}. Stop it there.")
        with suppress(ProcessLookupError):
            os.kill(stored.pid, signal.SIGTERM)
        return True

    def _wait_for_end(self, timeout: float | None) -> Status:
        began = time.monotonic()
        while is_live(self._folder):
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{self.id} has not ended in {timeout:g} s. It goes on.")
            time.sleep(POLL_SECONDS)
        return self.status()


def all_runs() -> dict[str, RunFolder]:
    """Returns by id the jobs, and the training runs under ./outputs, with those of comparisons."""
    jobs = home.registered()
    job_paths = {folder.path for folder in jobs.values()}
    others = {}
    for state_file in [*Path("outputs").glob("*/state.json"), *Path("outputs").glob("*/*/seed-*/state.json")]:
        folder = RunFolder(state_file.parent.absolute())
        if folder.is_run and not folder.task.exists() and folder.path not in job_paths:
            others[id_of(folder)] = folder
    return others | jobs


def _find_folder(name: str) -> RunFolder:
    """Returns the folder of the job with this id, or else the run at this path, here or under ./outputs."""
    jobs = home.registered()
    if name in jobs:
        return jobs[name]
    for path in (Path(name), Path("outputs", name)):
        folder = RunFolder(path.expanduser().absolute())
        if folder.is_run:
            return folder
    if folder_with_id := all_runs().get(name):
        return folder_with_id
    message = f'"{name}" is no job\'s id, nor a run folder.'
    raise InputError(f"{message} {suggest(name, jobs)}" if jobs else message)
