"""Writes and submits a run's batch job. Each time that the job starts, it resumes what is there."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

from rl.resume import find_run
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run_folder import RunFolder, claim, run_name

WARNING_SECONDS = 180  # before the time limit: enough to finish a step and save it
CPUS_PER_GPU = 8
SCRIPT = """\
#!/bin/bash
{options}

rl=({rl})
run={run}
settings=(@ "$run/slurm/config.toml")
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


def submit(config: Config, dry_run: bool, resume: bool, if_any: bool) -> None:
    stated = RunFolder(Path(config.output_dir or "outputs/RUN").expanduser().absolute())
    if dry_run:
        print(script(config, stated), end="")
        return
    if not shutil.which("sbatch"):
        raise InputError("[slurm] needs sbatch, which this machine lacks. Run this on a login node, or remove [slurm].")
    continues = resume or (if_any and stated.stamp.exists())
    with nullcontext(find_run(config)) if continues else claim(config) as folder:
        if job := live_job(folder):
            raise InputError(f"{folder.path} belongs to Slurm job {job}. Stop that with: scancel {job}")
        folder.slurm.mkdir(exist_ok=True)
        settings = config.model_copy(update={"output_dir": str(folder.path)})
        files.replace_file(folder.slurm / "config.toml", settings.to_toml().encode())
        files.replace_file(folder.slurm / "job.sh", script(config, folder).encode())
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RL_")}  # all in the config
    done = subprocess.run(
        ["sbatch", "--parsable", folder.slurm / "job.sh"], env=variables, capture_output=True, text=True
    )
    if done.returncode:
        raise InputError(f"Slurm refused {folder.slurm / 'job.sh'}:\n{done.stderr.strip()}")
    job = done.stdout.split()[-1].partition(";")[0]
    files.replace_file(folder.slurm / "job.json", json.dumps({"id": job}).encode())
    print(f"submitted Slurm job {job}. Follow it with: tail -F {shlex.quote(str(folder.log('slurm')))}")


def live_job(folder: RunFolder) -> str | None:
    """The id of the run's job, while it is queued or running."""
    job = next(files.read_rows(folder.slurm / "job.json"), {}).get("id")
    return job if job and subprocess.run(["squeue", "--noheader", "--jobs", job], capture_output=True).stdout else None


def script(config: Config, folder: RunFolder) -> str:
    assert config.slurm
    slurm, gpus = config.slurm, config.slurm.gpus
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
