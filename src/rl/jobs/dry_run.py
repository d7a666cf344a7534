"""Tries a config for the Python API and the page: it starts every service, scores some rollouts, and trains nothing."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from rl.jobs.status import what_services_wait_for
from rl.jobs.submit import RUNNER, WriteBundle, devices_of
from rl_core import files
from rl_core.config import Config
from rl_core.events import WARNING_KINDS
from rl_core.run import history, state
from rl_core.run.folder import RunFolder
from rl_core.secrets import by_name

STDERR_CHARACTERS = 2000  # that are shown of a runner which left no reason for its end


class DryRun:
    """Runs on this machine, in a folder that `close` deletes. With `waits`, it takes its turn after the queued jobs."""

    def __init__(self, config: Config, write_bundle: WriteBundle, waits: bool) -> None:
        from rl.launch.launcher import DRY_RUN_DIR  # late: the launcher is slow to import

        self._config = config
        self._scratch = tempfile.TemporaryDirectory(prefix="tercet-dry-run-")
        self._job = RunFolder(self._scratch.name)
        self._stderr = self._job.path / "stderr"
        self.folder = RunFolder(Path(self._scratch.name, "run"))
        local_config = _on_this_machine(write_bundle(config, self._job.bundle))
        self._job.submitted.write_text(local_config.to_toml(), encoding="utf-8")
        if waits:
            self._job.job.write_text(json.dumps({"devices": devices_of(config, os.environ), "submitted": time.time()}))
        with self._stderr.open("wb") as stderr:
            self._runner = subprocess.Popen(
                [*RUNNER, self._scratch.name, "--dry-run"],
                env=os.environ | {DRY_RUN_DIR: str(self.folder.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
            )

    @property
    def is_running(self) -> bool:
        return self._runner.poll() is None

    def waiting_for(self) -> list[str]:
        stored = state.read(self._job)
        if stored and stored.state == "queued":
            return [f"waiting for {stored.text}"]
        return what_services_wait_for(self.folder)

    def result(self) -> dict[str, Any]:
        """Waits for the end, and returns what it found."""
        has_failed = self._runner.wait() != 0
        reports = history.eval_reports(self.folder)
        for report in reports:
            report.pop("file", None)  # it is about to be deleted
        env_faults = [f'env "{report["env"]}": {report["error"]}' for report in reports if report["errors"]]
        error = self._why_it_failed() if has_failed else "\n".join(env_faults)
        events = files.read_rows(self.folder.events)
        return {
            "ok": not (has_failed or env_faults),
            "error": error or None,
            "config": by_name(self._config.model_dump(mode="json", exclude_none=True)),
            "reports": reports,
            "warnings": [event["text"] for event in events if event["kind"] in WARNING_KINDS],
        }

    def close(self) -> None:
        self._runner.terminate()
        self._runner.wait()
        self._scratch.cleanup()

    def _why_it_failed(self) -> str:
        stored = state.read(self._job)
        if stored and stored.state != "completed":
            return stored.text  # without its follow-up, which points into the folder that is about to be deleted
        return self._stderr.read_text(errors="replace")[-STDERR_CHARACTERS:]


def dry_run(config: Config, write_bundle: WriteBundle) -> dict[str, Any]:
    """Runs ahead of any queue, and leaves no folder behind."""
    trial = DryRun(config, write_bundle, waits=False)
    try:
        return trial.result()
    finally:
        trial.close()


def _on_this_machine(config: Config) -> Config:
    trainer = config.trainer.model_copy(update={"machines": 0})
    inference = config.inference.model_copy(update={"machines": 0})
    return config.model_copy(update={"trainer": trainer, "inference": inference, "output_dir": None})
