"""`rl @ FILE` and `rl sft @ FILE`: reads what is asked for, and runs it here or submits it to Slurm."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from rl.jobs import slurm
from rl.jobs.home import apply_secrets
from rl.launch.resume import find_run, stored_settings, with_run_config
from rl_core.config import Config
from rl_core.config.load import apply_env_files, load_config
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder

SWITCHES = ("--dry-run", "--resume-if-any")


@dataclass
class TrainRequest:
    config: Config
    dry_run: bool
    resume: bool
    if_any: bool  # resume if there is something to resume, and otherwise begin


def read_request(arguments: list[str], sft: bool | None) -> TrainRequest:
    """With `sft` None, a config without [[env]] is for SFT."""
    arguments = [
        part for word in arguments for part in (word.split("=", 1) if word.startswith("--resume=") else [word])
    ]
    resume, (dry_run, if_any) = "--resume" in arguments, (switch in arguments for switch in SWITCHES)
    if (resume or if_any) and dry_run:
        raise InputError("--dry-run trains nothing, so it has nothing to resume. Leave one of them out.")
    words = [word for word in arguments if word not in SWITCHES]
    words = with_run_config(words) if resume else words
    words += ["--env=[]"] if sft else []
    loaded = load_config(words)
    if resume and loaded.config.output_dir:
        loaded = load_config(words, beneath=stored_settings(find_run(loaded.config), loaded.config))
    if loaded.blockers:
        raise InputError("\n".join(loaded.blockers))
    if loaded.config.is_sft and sft is False and not (resume or if_any):
        raise InputError("this config has [sft] and no [[env]]. Write: rl sft @ FILE")
    if if_any and not loaded.config.output_dir:
        raise InputError("--resume-if-any needs a run folder. Add: --output-dir DIR")
    for notice in loaded.notices:
        print(f"warning: {notice}", file=sys.stderr)
    return TrainRequest(loaded.config, dry_run, resume, if_any)


def train_command(arguments: list[str], sft: bool) -> None:
    request = read_request(arguments, sft)
    config = request.config
    if config.slurm and "SLURMD_NODENAME" not in os.environ:  # which is set within a job
        _submit_to_slurm(request)
        return
    if config.slurm:
        apply_secrets()
    apply_env_files(config.env_file)
    from rl.launch.launcher import launch  # late: a bad config is refused at once, and the Hub's client sees env_file

    launch(config, request.dry_run, request.resume, request.if_any)


def _submit_to_slurm(request: TrainRequest) -> None:
    from rl.jobs.submit import submit

    config = request.config
    stated = RunFolder(Path(config.output_dir or "outputs/RUN").expanduser().absolute())
    if request.dry_run:
        print(slurm.script(config, stated), end="")
        return
    run = submit(config, resume=request.resume or (request.if_any and stated.is_run))
    print(f"submitted Slurm job {slurm.job_id(RunFolder(run.path))}. Follow it with: rl logs {run.id} -f")
