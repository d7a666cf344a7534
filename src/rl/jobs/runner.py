"""Runs as a job's process. It waits until the devices are free, and is then the run's launcher."""

import os
import signal
import sys
import time
from dataclasses import replace

from rl.exit_status import exit_on_error
from rl.jobs import home
from rl.jobs.status import is_held, job_of
from rl.planning.devices import find_machine
from rl_core.config import Config
from rl_core.config.load import apply_env_files
from rl_core.run import state
from rl_core.run.folder import RunFolder

QUEUE_POLL_SECONDS = 0.5
GPU_POLL_SECONDS = 10
FREE_PERCENT_OF_IDLE_GPU = 97


def main(folder: RunFolder, dry_run: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with exit_on_error(), state.recording_outcome(folder):
        config = folder.read_config(folder.submitted)
        submitted_variables = dict(os.environ)
        _set_variables(submitted_variables, config)
        from rl.launch.launcher import launch  # late: the Hub's client must see the variables

        if job_of(folder):  # a dry run that need not wait has no record
            wait_for_devices(folder, config)
        _set_variables(submitted_variables, config)  # a secret may have been changed or removed during the wait
        state.write(folder, "running", "the model's files")
        launch(config, dry_run=dry_run, if_any=not dry_run)


def _set_variables(submitted_variables: dict[str, str], config: Config) -> None:
    """Makes this process's variables those that the job was submitted with, plus the secrets as they are now."""
    for name in os.environ.keys() - submitted_variables.keys():
        del os.environ[name]
    os.environ.update(submitted_variables)
    home.apply_secrets()
    apply_env_files(config.env_file)


def wait_for_devices(folder: RunFolder, config: Config) -> None:
    """Returns once no earlier job and no other program holds the devices that the run needs."""
    last_shown = ""
    while True:
        if job_id := earlier_job(folder):
            obstacle = f"job {job_id} to end"
            pause = QUEUE_POLL_SECONDS
        elif gpus_are_busy(config):
            obstacle = "other programs to free the GPUs"
            pause = GPU_POLL_SECONDS
        else:
            return
        if obstacle != last_shown:
            state.write(folder, "queued", obstacle)
            print(f"queued: waiting for {obstacle}")
            last_shown = obstacle
        time.sleep(pause)


def earlier_job(folder: RunFolder) -> str | None:
    """Returns the id of the job just ahead of this one. Jobs that share a device run in the order of submission."""
    this_job = job_of(folder)
    ahead = []
    for other_folder in home.registered().values():
        if not is_held(other_folder.job_lock):
            continue
        job = job_of(other_folder)
        shares_a_device = set(job["devices"]) & set(this_job["devices"])
        if shares_a_device and job["submitted"] < this_job["submitted"]:
            ahead.append(job)
    if not ahead:
        return None
    return max(ahead, key=lambda job: job["submitted"])["id"]


def gpus_are_busy(config: Config) -> bool:
    """Tells whether the run does not fit on the GPUs now, but would if other programs freed them."""
    from rl.models.start import describe_start  # late: the Hub's client must see the variables
    from rl.models.teacher import describe_teacher
    from rl.planning.teacher import place_with_teacher

    machine = find_machine()
    if not machine.gpus or config.device == "cpu":
        return False
    config, model = describe_start(config)
    teacher = describe_teacher(config)
    if not place_with_teacher(config, machine, model, teacher).shortage:
        return False
    idle_gpus = [replace(gpu, free_bytes=gpu.total_bytes * FREE_PERCENT_OF_IDLE_GPU // 100) for gpu in machine.gpus]
    return not place_with_teacher(config, replace(machine, gpus=idle_gpus), model, teacher).shortage


if __name__ == "__main__":
    main(RunFolder(sys.argv[1]), dry_run="--dry-run" in sys.argv[2:])
