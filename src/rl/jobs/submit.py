"""Makes a run's folder, and hands it to a process that outlives this one, or to Slurm."""

import fcntl
import json
import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from orchestrator.worker.loading import locate
from rl.jobs import home, slurm
from rl.jobs.run import Run
from rl.jobs.status import id_or_path_of, is_live, job_of
from rl.launch.resume import check_settings, find_run
from rl.planning.devices import find_machine
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.home import make_folder
from rl_core.run import checkpoints, state
from rl_core.run.folder import RunFolder, claim, run_name, write_config

# It writes the files that a run brings along into a folder, and returns the config that names them there.
WriteBundle = Callable[[Config, Path], Config]
RUNNER = [sys.executable, "-P", "-m", "rl.jobs.runner"]


def submit(config: Config, resume: bool = False, write_bundle: WriteBundle | None = None) -> Run:
    """Queues the run, and returns at once."""
    if config.slurm:
        slurm.check(config)
    elif config.machines:
        raise InputError("a job runs on this machine or under [slurm], but this config spans machines.")
    if not (resume or write_bundle):
        check_names(config)

    with FileLock(make_folder() / ".submit.lock"):
        folder = _record_resumed_job(config) if resume else _record_new_job(config, write_bundle)
        if config.slurm:
            with state.recording_failure(folder):
                slurm.queue(config, folder)
        else:
            (folder.slurm / "job.json").unlink(missing_ok=True)  # from an earlier start under Slurm
            _start_runner(folder)
    return Run(folder.path)


def check_names(config: Config) -> None:
    """Raises InputError if the model's folder or an environment is not there. It loads nothing."""
    if config.model.startswith((".", "/", "~")) and not Path(config.model).expanduser().is_dir():
        raise InputError(f'model "{config.model}": there is no such folder.')
    for env in [*config.env, *config.eval_envs]:
        if env.python or env.verifiers:  # only that interpreter can tell what it has
            continue
        try:
            locate(env.id, env.version, warn=lambda text: None)
        except InputError as error:
            raise InputError(f'env "{env.label}": {error}') from None


def _record_new_job(config: Config, write_bundle: WriteBundle | None) -> RunFolder:
    if config.output_dir:
        _refuse_live_run(RunFolder(Path(config.output_dir).expanduser()))
    with claim(config) as folder:
        if write_bundle:
            config = write_bundle(config, folder.bundle)
            folder.lay_out(config)
        _record_job(config, folder, earlier_record={})
    return folder


def _record_resumed_job(config: Config) -> RunFolder:
    folder = find_run(config)
    _refuse_live_run(folder)
    earlier_record = job_of(folder)
    cwd = earlier_record.get("cwd", ".")
    if not Path(cwd).is_dir():
        raise InputError(f"its working directory, {cwd}, is gone. Continue it from here with: rl --resume RUN")
    if checkpoint := checkpoints.newest(folder, lambda text: None):
        check_settings(checkpoint, config)
    _record_job(config, folder, earlier_record)
    return folder


def _refuse_live_run(folder: RunFolder) -> None:
    if folder.is_run and is_live(folder):
        raise InputError(f"{folder.path} is in use by a live run. Stop that with: rl stop {id_or_path_of(folder)}")


def _record_job(config: Config, folder: RunFolder, earlier_record: dict[str, Any]) -> None:
    """Writes the job's config, record and state, and adds it to the user's jobs. A resumed job keeps its id."""
    job_id = earlier_record.get("id") or f"{run_name(config)[:24].lower()}-{secrets.token_hex(3)}"
    gpus = [] if config.device == "cpu" else [gpu.uuid for gpu in find_machine().gpus]
    record = {
        "format": 1,
        "id": job_id,
        "cwd": earlier_record.get("cwd") or os.getcwd(),
        "devices": gpus or ["cpu"],
        "submitted": time.time(),
    }
    write_config(folder.submitted, config.model_copy(update={"output_dir": str(folder.path)}).to_toml())
    files.replace_file(folder.job, json.dumps(record).encode())
    queued = state.RunState("queued", "its process to start", time=time.time())  # with no pid, which `stop` would kill
    files.replace_file(folder.state, msgspec.json.encode(queued))
    home.register(job_id, folder)


def _start_runner(folder: RunFolder) -> None:
    """Starts the job's process. It inherits the lock, so that the job never looks dead before it has begun."""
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
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie in a notebook or the page
