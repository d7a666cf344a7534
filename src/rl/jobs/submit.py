"""Makes a run's folder, and hands it to a process that outlives this one, or to Slurm."""

import fcntl
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from orchestrator.worker.loading import locate
from rl.jobs import home, slurm
from rl.jobs.run import Run
from rl.jobs.status import LIVE, job_of, state_of
from rl.launch import resume as resuming
from rl.planning.devices import find_machine
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run import checkpoints, history, state
from rl_core.run.folder import RunFolder, claim, run_name, write_config
from rl_core.secrets import by_name

Furnish = Callable[
    [Config, Path], Config
]  # puts a run's own files in this folder, and returns the config that names them
RUNNER = [sys.executable, "-P", "-m", "rl.jobs.runner"]


def submit(config: Config, resume: bool = False, furnish: Furnish | None = None) -> Run:
    _check(config)
    if not (resume or furnish):
        check_names(config)
    with FileLock(home.made() / ".submit.lock"):
        stated = RunFolder(Path(config.output_dir).expanduser()) if config.output_dir else None
        existing = resuming.find_run(config) if resume else stated
        if existing and existing.is_run and state_of(existing)[0] in LIVE:
            name = job_of(existing).get("id", existing.path)
            raise InputError(f"{existing.path} is in use by a live run. Stop that with: rl stop {name}")
        if resume and existing and not Path(cwd := job_of(existing).get("cwd", ".")).is_dir():
            raise InputError(f"its working directory, {cwd}, is gone. Continue it from here with: rl --resume RUN")
        if resume and existing and (checkpoint := checkpoints.newest(existing, lambda text: None)):
            resuming.check_settings(checkpoint, config)
        with nullcontext(existing) if resume and existing else claim(config) as folder:
            if furnish:
                folder.lay_out(config := furnish(config, folder.bundle))
            _record(config, folder, job_of(folder) if resume else {})
        if config.slurm:
            with state.recording_failure(folder):
                slurm.queue(config, folder)
        else:
            (folder.slurm / "job.json").unlink(missing_ok=True)
            _start(folder)
    return Run(folder.path)


def dry_run(config: Config, furnish: Furnish | None = None) -> dict[str, Any]:
    """Starts every service here and now, scores a few rollouts, and trains nothing."""
    from rl.launch.launcher import DRY_RUN_DIR

    with tempfile.TemporaryDirectory(prefix="tercet-dry-run-") as name:
        folder, result = RunFolder(name), RunFolder(Path(name, "run"))
        tried = furnish(config, folder.bundle) if furnish else config
        here = {key: getattr(config, key).model_copy(update={"machines": 0}) for key in ("trainer", "inference")}
        folder.submitted.write_text(tried.model_copy(update=here | {"output_dir": None}).to_toml(), encoding="utf-8")
        variables = os.environ | {DRY_RUN_DIR: str(result.path)}
        done = subprocess.run(
            [*RUNNER, name, "--dry-run"], env=variables, stdin=subprocess.DEVNULL, capture_output=True
        )
        word, reports = state.read(folder), history.eval_reports(result)
        faults = [f'env "{each["env"]}": {each["error"]}' for each in reports if each["errors"]]
        failure = word.text if word and word.state != "completed" else done.stderr.decode(errors="replace")[-2000:]
        error = failure if done.returncode else "\n".join(faults)
        return {
            "ok": not (done.returncode or faults),
            "error": error or None,
            "config": by_name(config.model_dump(mode="json", exclude_none=True)),
            "reports": [{key: value for key, value in each.items() if key != "file"} for each in reports],
            "warnings": [
                each["text"] for each in files.read_rows(result.events) if each["kind"] in ("warning", "caveat")
            ],
        }


def check_names(config: Config) -> None:
    """That the model's folder and each environment are there. Nothing is loaded."""
    if config.model.startswith((".", "/", "~")) and not Path(config.model).expanduser().is_dir():
        raise InputError(f'model "{config.model}": there is no such folder.')
    for env in [*config.env, *config.eval_envs]:
        try:
            if not env.python:
                locate(env.id, env.version, warn=lambda text: None)
        except InputError as error:
            raise InputError(f'env "{env.label}": {error}') from None


def _check(config: Config) -> None:
    if config.slurm:
        slurm.check(config)
    elif config.machines:
        raise InputError("a job runs on this machine or under [slurm], but this config spans machines.")


def _record(config: Config, folder: RunFolder, before: dict[str, Any]) -> None:
    job = before.get("id") or f"{run_name(config)[:24].lower()}-{secrets.token_hex(3)}"
    gpus = [] if config.device == "cpu" else [gpu.uuid for gpu in find_machine().gpus]
    record = {
        "format": 1,
        "id": job,
        "cwd": before.get("cwd") or os.getcwd(),
        "devices": gpus or ["cpu"],
        "submitted": time.time(),
    }
    write_config(folder.submitted, config.model_copy(update={"output_dir": str(folder.path)}).to_toml())
    files.replace_file(folder.job, json.dumps(record).encode())
    files.replace_file(
        folder.state, msgspec.json.encode(state.RunState("queued", "its process to start", time=time.time()))
    )
    home.register(job, folder)


def _start(folder: RunFolder) -> None:
    """The lock is taken here and inherited, so that the job never looks dead before it has begun."""
    with folder.job_lock.open("ab") as lock, folder.log("console").open("ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(
            [*RUNNER, str(folder.path)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
            cwd=job_of(folder)["cwd"],
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )
    threading.Thread(target=process.wait, daemon=True).start()
