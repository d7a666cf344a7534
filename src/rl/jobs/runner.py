"""A job's process. It waits until the devices are free, and is then the run's launcher."""

import os
import signal
import sys
import time
from dataclasses import replace

from rl.exit_status import exiting
from rl.jobs import home
from rl.jobs.status import is_held, job_of
from rl.planning.devices import find_machine
from rl_core.config import Config
from rl_core.config.load import apply_env_files
from rl_core.run import state
from rl_core.run.folder import RunFolder

LOOK_SECONDS, GPU_LOOK_SECONDS = 0.5, 10


def main(folder: RunFolder, dry_run: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with exiting(), state.recording_outcome(folder):
        config = folder.read_config(folder.submitted)
        submitted_with = dict(os.environ)

        def look_up_secrets() -> None:
            """As they are now, since one may have been changed or removed while the job waited."""
            for name in os.environ.keys() - submitted_with.keys():
                del os.environ[name]
            os.environ.update(submitted_with)
            home.apply_secrets()
            apply_env_files(config.env_file)

        look_up_secrets()
        from rl.launch.launcher import launch  # late: the Hub's client must see the variables

        if not dry_run:
            wait_for_devices(folder, config)
        look_up_secrets()
        state.write(folder, "running", "the model's files")
        launch(config, dry_run=dry_run, if_any=not dry_run)


def wait_for_devices(folder: RunFolder, config: Config) -> None:
    shown = ""
    while True:
        job_ahead = earlier_job(folder)
        obstacle = job_ahead or busy_gpus(config)
        if not obstacle:
            return
        if obstacle != shown:
            state.write(folder, "queued", obstacle)
            print(f"queued: waiting for {obstacle}")
            shown = obstacle
        time.sleep(LOOK_SECONDS if job_ahead else GPU_LOOK_SECONDS)


def earlier_job(folder: RunFolder) -> str:
    """First come, first served, among the jobs that share a device."""
    own = job_of(folder)
    others = [job_of(each) for each in home.registered().values() if is_held(each.job_lock)]
    ahead = [job for job in others if job["submitted"] < own["submitted"] and set(job["devices"]) & set(own["devices"])]
    return f"job {max(ahead, key=lambda job: job['submitted'])['id']} to end" if ahead else ""


def busy_gpus(config: Config) -> str:
    """Only if the run would fit once they are free."""
    from rl.models.model_info import describe_model
    from rl.planning.placement import place

    if not (machine := find_machine()).gpus or config.device == "cpu":
        return ""
    model = describe_model(config.model, config.max_seq_len)
    empty = replace(machine, gpus=[replace(gpu, free_bytes=gpu.total_bytes * 97 // 100) for gpu in machine.gpus])
    taken = place(config, machine, model).shortage and not place(config, empty, model).shortage
    return "other programs to free the GPUs" if taken else ""


if __name__ == "__main__":
    main(RunFolder(sys.argv[1]), "--dry-run" in sys.argv[2:])
