"""Tries a config for the Python API and the page: it starts every service, scores some rollouts, and trains nothing."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from rl.jobs.submit import RUNNER, WriteBundle
from rl_core import files
from rl_core.config import Config
from rl_core.events import WARNING_KINDS
from rl_core.run import history, state
from rl_core.run.folder import RunFolder
from rl_core.secrets import by_name

STDERR_CHARACTERS = 2000  # that are shown of a runner which left no reason for its end


def dry_run(config: Config, write_bundle: WriteBundle) -> dict[str, Any]:
    """Runs on this machine, ahead of any queue, and returns what it found. It leaves no folder behind."""
    from rl.launch.launcher import DRY_RUN_DIR  # late: the launcher is slow to import

    with tempfile.TemporaryDirectory(prefix="tercet-dry-run-") as scratch:
        job = RunFolder(scratch)
        run = RunFolder(Path(scratch, "run"))
        local_config = _on_this_machine(write_bundle(config, job.bundle))
        job.submitted.write_text(local_config.to_toml(), encoding="utf-8")
        runner = subprocess.run(
            [*RUNNER, scratch, "--dry-run"],
            env=os.environ | {DRY_RUN_DIR: str(run.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )

        reports = history.eval_reports(run)
        for report in reports:
            report.pop("file", None)  # it is about to be deleted
        env_faults = [f'env "{report["env"]}": {report["error"]}' for report in reports if report["errors"]]
        error = _why_it_failed(job, runner.stderr) if runner.returncode else "\n".join(env_faults)
        return {
            "ok": not (runner.returncode or env_faults),
            "error": error or None,
            "config": by_name(config.model_dump(mode="json", exclude_none=True)),
            "reports": reports,
            "warnings": [event["text"] for event in files.read_rows(run.events) if event["kind"] in WARNING_KINDS],
        }


def _on_this_machine(config: Config) -> Config:
    trainer = config.trainer.model_copy(update={"machines": 0})
    inference = config.inference.model_copy(update={"machines": 0})
    return config.model_copy(update={"trainer": trainer, "inference": inference, "output_dir": None})


def _why_it_failed(job: RunFolder, stderr: bytes) -> str:
    stored = state.read(job)
    if stored and stored.state != "completed":
        return stored.text  # without its follow-up, which points into the folder that is about to be deleted
    return stderr.decode(errors="replace")[-STDERR_CHARACTERS:]
