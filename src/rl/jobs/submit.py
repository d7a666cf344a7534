"""Makes a run's folder, and hands it to a process that outlives this one, or to Slurm."""

import fcntl
import json
import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from filelock import FileLock

from orchestrator.worker.loading import locate
from rl.jobs import home, slurm
from rl.jobs.run import Run
from rl.jobs.status import id_of, id_or_path_of, is_live, job_of
from rl.launch import variables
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


def submit(
    config: Config, resume: bool = False, write_bundle: WriteBundle | None = None, shell_wins: bool = True
) -> Run:
    """Queues the run, and returns at once. A resumed run has its own variables, except any that `shell_wins` over."""
    if config.slurm:
        slurm.check(config)
    elif config.machines:
        raise InputError("a job runs on this machine or under [slurm], but this config spans machines.")
    if not (resume or write_bundle):
        check_names(config)

    with FileLock(make_folder() / ".submit.lock"):
        if resume:
            folder = find_run(config)
            job_variables = variables.for_resuming(folder, shell_wins)
            _record_resumed_job(config, folder, job_variables)
        else:
            job_variables = dict(os.environ)
            folder = _record_new_job(config, write_bundle)
        variables.remember(folder, job_variables, job_of(folder)["cwd"])
        if config.slurm:
            with state.recording_failure(folder):
                slurm.queue(config, folder, job_variables)
        else:
            (folder.slurm / "job.json").unlink(missing_ok=True)  # from an earlier start under Slurm
            _start_runner(folder, job_variables)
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
        _record_job(config, folder, _new_id(config), os.getcwd(), devices_of(config, os.environ))
    return folder


def _record_resumed_job(config: Config, folder: RunFolder, job_variables: dict[str, str]) -> None:
    _refuse_live_run(folder)
    cwd = variables.working_directory(folder)
    if not Path(cwd).is_dir():
        raise InputError(f"its working directory, {cwd}, is gone. Continue it from here with: rl --resume RUN")
    if checkpoint := checkpoints.newest(folder, lambda text: None):
        check_settings(checkpoint, config)
    job_id = id_of(folder)  # a run that was no job keeps its id too, unless a job has that one
    if not job_of(folder) and (job_id.startswith(".") or job_id in home.registered()):
        job_id = _new_id(config)
    _record_job(config, folder, job_id, cwd, devices_of(config, job_variables))


def _new_id(config: Config) -> str:
    return f"{run_name(config).lower()}-{secrets.token_hex(3)}"


def devices_of(config: Config, job_variables: Mapping[str, str]) -> list[str]:
    gpus = [] if config.device == "cpu" else find_machine(job_variables).gpus
    return [gpu.uuid for gpu in gpus] or ["cpu"]


def _refuse_live_run(folder: RunFolder) -> None:
    if folder.is_run and is_live(folder):
        raise InputError(f"{folder.path} is in use by a live run. Stop that with: rl stop {id_or_path_of(folder)}")


def _record_job(config: Config, folder: RunFolder, job_id: str, cwd: str, devices: list[str]) -> None:
    """Writes the job's config, record and state, and adds it to the user's jobs."""
    record = {"format": 1, "id": job_id, "cwd": cwd, "devices": devices, "submitted": time.time()}
    write_config(folder.submitted, config.model_copy(update={"output_dir": str(folder.path)}).to_toml())
    files.replace_file(folder.job, json.dumps(record).encode())
    queued = state.RunState("queued", "its process to start", time=time.time())  # with no pid, which `stop` would kill
    files.replace_file(folder.state, msgspec.json.encode(queued))
    home.register(job_id, folder)


def _start_runner(folder: RunFolder, job_variables: dict[str, str]) -> None:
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
            env=job_variables | {"PYTHONUNBUFFERED": "1"},
        )
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie in a notebook or the page
