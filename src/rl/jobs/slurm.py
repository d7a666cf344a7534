"""Writes and submits a run's batch job. Each time that the job starts, it resumes what is there."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from rl.jobs.gpu_count import check_gpus
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder, run_name

WARNING_SECONDS = 180  # before the time limit: enough to finish a step and save it
CPUS_PER_GPU = 8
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
ON_ONE = '"${rl[@]}" "${settings[@]}"'
ON_SEVERAL = """\
# One task on each machine. The first ones train, and the rest sample.
srun --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=0 --cpus-per-task=$SLURM_CPUS_PER_TASK --label bash -c '
    if (( SLURM_PROCID < {trainers} )); then role=(trainer --machine $SLURM_PROCID); else role=(inference); fi
    exec "${{@:2}}" "${{role[@]}}" @ "$1"' - "${{settings[1]}}" "${{rl[@]}}" &
"${{rl[@]}}" orchestrator "${{settings[@]}}\""""


def check(config: Config) -> None:
    script(config, RunFolder("RUN"))
    if not shutil.which("sbatch"):
        raise InputError("[slurm] needs sbatch, which this machine lacks. Run this on a login node, or remove [slurm].")


def queue(config: Config, folder: RunFolder) -> None:
    folder.slurm.mkdir(exist_ok=True)
    files.replace_file(folder.slurm / "job.sh", script(config, folder).encode())
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RL_")}  # all in the config
    command = ["sbatch", "--parsable", str(folder.slurm / "job.sh")]
    if (done := subprocess.run(command, env=variables, capture_output=True, text=True)).returncode:
        raise InputError(f"Slurm refused {command[-1]}:\n{done.stderr.strip()}")
    files.replace_file(
        folder.slurm / "job.json", json.dumps({"id": done.stdout.split()[-1].partition(";")[0]}).encode()
    )


def job_id(folder: RunFolder) -> str | None:
    return next(files.read_rows(folder.slurm / "job.json"), {}).get("id")


def job_state(folder: RunFolder) -> tuple[str, str]:
    """Slurm's state and reason, while the run's job is queued or running. Else empty."""
    if not ((job := job_id(folder)) and shutil.which("squeue")):
        return "", ""
    said = subprocess.run(["squeue", "--noheader", "--jobs", job, "--format=%T %r"], capture_output=True, text=True)
    if said.returncode and "Invalid job id" not in said.stderr:  # the controller does not answer
        return "UNKNOWN", ""
    state, _, reason = said.stdout.strip().partition(" ")
    return state, reason


def script(config: Config, folder: RunFolder) -> str:
    assert config.slurm
    slurm, gpus = config.slurm, config.slurm.gpus
    check_gpus(config, gpus, "slurm.gpus")
    options = {
        "job-name": run_name(config),
        "nodes": sum(config.machines or [1]),
        "ntasks-per-node": 1,
        "gpus-per-node": gpus,
        "cpus-per-task": CPUS_PER_GPU * gpus or 2,
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "chdir": Path.cwd(),
        "output": str(folder.log("slurm")).replace("%", "%%"),
        "open-mode": "append",
        "signal": f"B:USR1@{WARNING_SECONDS}",
    }
    flags = [*(f"--{key}={value}" for key, value in options.items() if value), "--requeue", *slurm.args]
    if odd := next((flag for flag in flags if re.search(r'[\n\r"\\]', flag) or not flag.startswith("-")), None):
        raise InputError(f"[slurm]: {odd!r} must be one flag, as --name=value, with no quote, backslash or line break.")
    return SCRIPT.format(
        options="\n".join(f"#SBATCH {_quoted(flag)}" for flag in flags),
        rl=shlex.join([sys.executable, "-P", "-m", "rl"]),
        run=shlex.quote(str(folder.path)),
        start=ON_SEVERAL.format(trainers=config.machines[0]) if config.machines else ON_ONE,
    )


def _quoted(flag: str) -> str:
    return flag if shlex.quote(flag) == flag else f'"{flag}"'
