"""`rl @ FILE` and `rl sft @ FILE` train on this machine, or submit the run to Slurm."""

import os
from pathlib import Path

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import start_options
from rl.cli.train_request import TrainRequest, read_request
from rl.jobs import slurm
from rl.jobs.home import apply_secrets
from rl_core.config.load import apply_env_files
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder


class DefaultCommand(ConfigCommand):
    """The command that has no name, and whose help is therefore that of `rl` itself."""

    def get_help(self, ctx: click.Context) -> str:
        return ctx.find_root().get_help()


@click.command(cls=DefaultCommand)
@start_options()
def train_command(arguments: ConfigArguments, dry_run: bool, resume: str | None, resume_if_any: bool) -> None:
    _start(read_request(arguments, dry_run, resume, resume_if_any))


@click.command(cls=ConfigCommand)
@start_options()
def sft_command(arguments: ConfigArguments, dry_run: bool, resume: str | None, resume_if_any: bool) -> None:
    """Fine-tunes on the examples that [sft] names. Any [[env]] of the config is ignored."""
    if not (arguments or dry_run or resume_if_any) and resume is None:
        raise InputError("name a config, as in: rl sft @ configs/sft.toml. See rl sft --help.")
    without_envs = arguments.overridden("env", "[]")  # a config is for SFT when it has no environment
    _start(read_request(without_envs, dry_run, resume, resume_if_any))


def _start(request: TrainRequest) -> None:
    config = request.config
    within_slurm_job = "SLURMD_NODENAME" in os.environ
    if config.slurm and not within_slurm_job:
        _submit_to_slurm(request)
        return
    if config.slurm:
        apply_secrets()
    apply_env_files(config.env_file)
    from rl.launch.launcher import launch  # late: a bad config is refused at once, and the Hub's client sees env_file

    launch(config, request.dry_run, request.resume, request.resume_if_any)


def _submit_to_slurm(request: TrainRequest) -> None:
    from rl.jobs.submit import submit  # late: most runs do not need it

    config = request.config
    folder = RunFolder(Path(config.output_dir or "outputs/RUN").expanduser().absolute())
    if request.dry_run:
        print(slurm.script(config, folder), end="")
        return
    resume = request.resume or (request.resume_if_any and folder.is_run)
    run = submit(config, resume=resume)
    print(f"submitted Slurm job {slurm.job_id(RunFolder(run.path))}. Follow it with: rl logs {run.id} -f")
