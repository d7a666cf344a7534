"""A handle on a run. It keeps nothing but the folder's path."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rl.jobs import home, slurm
from rl.jobs.status import LIVE, Status, job_of, state_of, status_of
from rl_core.errors import InputError, RunError, suggest
from rl_core.run import history, state
from rl_core.run.folder import RunFolder

POLL_SECONDS = 0.5


class Run:
    def __init__(self, id_or_path: str | os.PathLike[str]) -> None:
        """A job's id, or any run's folder."""
        jobs, name = home.registered(), os.fspath(id_or_path)
        options = [RunFolder(each.expanduser().absolute()) for each in (Path(name), Path("outputs", name))]
        if not (folder := jobs.get(name) or next((each for each in options if each.is_run), None)):
            raise InputError(
                f'"{name}" is no job\'s id, nor a run folder. {suggest(name, jobs) if jobs else ""}'.strip()
            )
        folder.check_format()
        self._folder = folder
        self.path: Path = folder.path
        self.id: str = job_of(folder).get("id", folder.path.name)

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    @property
    def url(self) -> str:
        """Its page, which `rl ui` serves."""
        return f"{home.page_url()}#/run/{quote(self.id, safe='')}"

    def status(self) -> Status:
        return status_of(self._folder)

    def wait(self, timeout: float | None = None) -> Status:
        """Until it has completed or been stopped. Raises RunError if it failed, and TimeoutError while it goes on."""
        if (status := self._wait(timeout))["state"] == "failed":
            raise RunError(f"{self.id} failed: {status['error']}")
        return status

    def metrics(self) -> list[dict[str, Any]]:
        """One row a step."""
        return list(history.steps(self._folder))

    def stop(self, wait: bool = True) -> Status:
        """It finishes its step and saves it."""
        while state_of(self._folder)[0] in LIVE:
            word = state.read(self._folder)
            if in_slurm := slurm.job_state(self._folder)[0]:
                subprocess.run(["scancel", str(slurm.job_id(self._folder))], check=True)
                if in_slurm == "PENDING":
                    state.write(self._folder, "stopped")
            elif not word or word.state not in LIVE or not word.pid:  # it is starting or ending
                time.sleep(POLL_SECONDS)
                continue
            elif word.host != socket.gethostname():
                raise InputError(f"{self.id} runs on {word.host}. Stop it there.")
            else:
                with suppress(ProcessLookupError):
                    os.kill(word.pid, signal.SIGTERM)
            break
        return self._wait(None) if wait else self.status()

    def download(self, output: str | os.PathLike[str], merge: bool = False) -> Path:
        """As `rl export`: the adapter or model, or with `merge` always a standalone model."""
        from rl.export.export import export_command

        export_command([str(self.path), f"--output={os.fspath(output)}", *["--merge"] * merge])
        return Path(output).expanduser().absolute()

    def _wait(self, timeout: float | None) -> Status:
        began = time.monotonic()
        while state_of(self._folder)[0] in LIVE:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"{self.id} has not ended in {timeout:g} s. It goes on.")
            time.sleep(POLL_SECONDS)
        return self.status()


def all_runs() -> dict[str, RunFolder]:
    """The jobs, and the training runs under ./outputs."""
    found = home.registered()
    known = {folder.path for folder in found.values()}
    others = (RunFolder(path.parent.absolute()) for path in Path("outputs").glob("*/state.json"))
    return {job_of(each).get("id", each.path.name): each for each in others if each.path not in known} | found
