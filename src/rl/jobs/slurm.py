"""Writes and submits a run's batch job. Each time that the job starts, it resumes what is there."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from rl.jobs.gpu_count import check_gpus
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder, run_name

WARNING_SECONDS = 180  # before the time limit: enough to finish a step and save it
CPUS_PER_GPU = 8
CPUS_WITHOUT_GPU = 2
NO_ANSWER = "UNKNOWN"  # in place of a state, when the controller does not answer
SCRIPT = """\
#!/bin/bash
{options}

rl=({rl})
run={run}
settings=(@ "$run/submitted.toml")
saved() {{ ls "$run/checkpoints"; }}
before=$(saved)
{start} --resume-if-any &
leader=$!

# Slurm sends TERM when it pre-empts or cancels the job, and USR1 before the time limit. The run then saves and exits.
trap 'kill -TERM $leader' TERM
trap 'out_of_time=1; kill -TERM $leader' USR1
until wait $leader; status=$?; ! kill -0 $leader 2> /dev/null; do :; done
if [[ $out_of_time && $status != 0 && $(saved) != "$before" ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
(( status )) || wait
exit $status
"""
START_ON_ONE_MACHINE = '"${rl[@]}" "${settings[@]}"'
START_ON_SEVERAL_MACHINES = """\
# One task on each machine. The first ones train, and the rest sample.
srun --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 --cpus-per-task=$SLURM_CPUS_PER_TASK --label bash -c '
    if (( SLURM_PROCID < {trainers} )); then role=(trainer --machine $SLURM_PROCID); else role=(inference); fi
    exec "${{@:2}}" "${{role[@]}}" @ "$1"' - "${{settings[1]}}" "${{rl[@]}}" &
"${{rl[@]}}" orchestrator "${{settings[@]}}\""""


@dataclass
class SlurmJob:
    """A job as squeue lists it."""

    state: str
    reason: str = ""

    @property
    def is_pending(self) -> bool:
        return self.state == "PENDING"


def check(config: Config) -> None:
    """Raises InputError if the job could not be submitted. It is called before the run's folder is made."""
    script(config, RunFolder("RUN"))
    if not shutil.which("sbatch"):
        raise InputError("[slurm] needs sbatch, which this machine lacks. Run this on a login node, or remove [slurm].")


def queue(config: Config, folder: RunFolder, job_variables: dict[str, str]) -> None:
    """Submits the run's batch script, and records the job's id in the run folder."""
    script_file = folder.slurm / "job.sh"
    folder.slurm.mkdir(exist_ok=True)
    files.replace_file(script_file, script(config, folder).encode())
    # The submitted config already holds what the RL_* variables set.
    variables = {name: value for name, value in job_variables.items() if not name.startswith("RL_")}
    sbatch = subprocess.run(["sbatch", "--parsable", str(script_file)], env=variables, capture_output=True, text=True)
    if sbatch.returncode:
        raise InputError(f"Slurm refused {script_file}:\n{sbatch.stderr.strip()}")
    new_id, _, _cluster = sbatch.stdout.split()[-1].partition(";")
    files.replace_file(folder.slurm / "job.json", json.dumps({"id": new_id}).encode())


def job_id(folder: RunFolder) -> str | None:
    record = next(files.read_rows(folder.slurm / "job.json"), {})
    return record.get("id")


def queued_job(folder: RunFolder) -> SlurmJob | None:
    """Returns the run's job while Slurm has it pending or running, and otherwise None."""
    number = job_id(folder)
    if not (number and shutil.which("squeue")):
        return None
    command = ["squeue", "--noheader", "--jobs", number, "--format=%T %r"]
    squeue = subprocess.run(command, capture_output=True, text=True)
    if squeue.returncode and "Invalid job id" not in squeue.stderr:
        return SlurmJob(NO_ANSWER)
    state, _, reason = squeue.stdout.strip().partition(" ")
    return SlurmJob(state, reason) if state else None


def cancel(folder: RunFolder) -> None:
    subprocess.run(["scancel", str(job_id(folder))], check=True)


def script(config: Config, folder: RunFolder) -> str:
    """Returns the batch script for sbatch."""
    if config.machines:
        trainer_machines, _ = config.machines
        start = START_ON_SEVERAL_MACHINES.format(trainers=trainer_machines)
    else:
        start = START_ON_ONE_MACHINE
    return SCRIPT.format(
        options="\n".join(_directive(flag) for flag in _sbatch_flags(config, folder)),
        rl=shlex.join([sys.executable, "-P", "-m", "rl"]),
        run=shlex.quote(str(folder.path)),
        start=start,
    )


def _sbatch_flags(config: Config, folder: RunFolder) -> list[str]:
    assert config.slurm
    settings = config.slurm
    check_gpus(config, settings.gpus, "slurm.gpus")
    options = {
        "job-name": run_name(config),
        "nodes": sum(config.machines) if config.machines else 1,
        "ntasks-per-node": 1,
        "gpus-per-node": settings.gpus,
        "cpus-per-task": CPUS_PER_GPU * settings.gpus if settings.gpus else CPUS_WITHOUT_GPU,
        "partition": settings.partition,
        "account": settings.account,
        "time": settings.time,
        "chdir": files.read_object(folder.job).get("cwd") or Path.cwd(),
        "output": str(folder.log("slurm")).replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR1@{WARNING_SECONDS}",
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    return [*flags, "--requeue", *settings.args]


def _directive(flag: str) -> str:
    """Returns the flag's #SBATCH line. Raises InputError for one that could break out of that line."""
    if re.search(r'[\n\r"\\]', flag) or not flag.startswith("-"):
        raise InputError(
            f"[slurm]: {flag!r} must be one flag, as --name=value, with no quote, backslash or line break."
        )
    needs_quotes = shlex.quote(flag) != flag
    return f'#SBATCH "{flag}"' if needs_quotes else f"#SBATCH {flag}"
