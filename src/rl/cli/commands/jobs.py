"""These commands submit jobs, and follow and stop them: in the terminal, or on the web page."""

import codecs
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import NAME_OR_PATH, json_option, start_options
from rl.cli.train_request import read_request
from rl.jobs.home import DEFAULT_PORT
from rl.jobs.run import Run, all_runs
from rl.jobs.status import Status, is_live, job_of, status_of
from rl.printing import format_table, print_json
from rl_core.errors import InputError, suggest
from rl_core.run.folder import RunFolder

FOLLOW_SECONDS = 0.5

job_argument = click.argument("job", metavar="ID", type=NAME_OR_PATH)


@click.command(cls=ConfigCommand)
@start_options(hide=("--dry-run", "--resume-if-any"))
@json_option
def submit_command(
    arguments: ConfigArguments, dry_run: bool, resume: str | None, resume_if_any: bool, as_json: bool
) -> None:
    """Checks a config, starts it in the background, and prints the job's id. --resume also takes a job's id."""
    from rl.jobs.submit import submit  # late: the other commands here do not need it

    if dry_run or resume_if_any:
        raise InputError("a job takes neither --dry-run nor --resume-if-any. Try: rl @ FILE --dry-run")
    if not arguments and resume is None:
        raise InputError("name a config, as in: rl submit @ configs/quickstart.toml")
    if resume:
        folder = RunFolder(Run(resume).path)
        resume = str(folder.path)
        with suppress(OSError):  # `submit` explains a working directory that is gone
            os.chdir(job_of(folder).get("cwd", "."))  # the job's relative paths start there
    request = read_request(arguments, resume=resume)
    run = submit(request.config, request.resume)
    if as_json:
        print_json(run.status() | {"url": run.url})
    else:
        print(run.id)
    print(f"Follow it with: rl logs {run.id} -f", file=sys.stderr)


@click.command()
@json_option
def list_command(as_json: bool) -> None:
    """Lists your jobs, and the runs under ./outputs."""
    statuses = [status_of(folder) for folder in all_runs().values()]
    statuses.sort(key=lambda status: status["created"])
    if as_json:
        print_json(statuses)
    elif statuses:
        rows = [_summary(status) for status in statuses]
        header = list(rows[0])
        print(format_table([header, *(list(row.values()) for row in rows)]))
    else:
        print("No runs yet. Start one with: rl submit @ FILE")


@click.command()
@job_argument
@json_option
def status_command(job: str, as_json: bool) -> None:
    """Shows a run's state, step, reward, time left, and what it waits for. ID is a job's id, or a run folder."""
    _print_status(Run(job).status(), as_json)


@click.command()
@job_argument
@json_option
def stop_command(job: str, as_json: bool) -> None:
    """Has a run finish its step and save it, and waits for that. ID is a job's id, or a run folder."""
    _print_status(Run(job).stop(), as_json)


@click.command()
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--service", metavar="NAME", help="Such as trainer, orchestrator, inference or env-0.")
def logs_command(job: str, follow: bool, service: str | None) -> None:
    """Prints a job's output, or one service's log. ID is a job's id, or a run folder."""
    folder = RunFolder(Run(job).path)
    path = _find_log(folder, service)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a read may end within a character
    offset = 0
    while True:
        more_to_come = follow and is_live(folder)  # asked before reading, so that the last lines are not missed
        if path.exists():
            with path.open("rb") as file:
                file.seek(offset)
                print(decoder.decode(file.read()), end="", flush=True)
                offset = file.tell()
        if not more_to_come:
            return
        time.sleep(FOLLOW_SECONDS)


def _find_log(folder: RunFolder, service: str | None) -> Path:
    """Returns the path of the service's log, or of the job's output. A job that is queued may have none yet."""
    job_output = "slurm" if (folder.slurm / "job.json").exists() else "console"
    path = folder.log(service or job_output)
    names = [log.stem for log in folder.logs.glob("*.log")]
    if path.stem in names:
        return path
    advice = f"--service names a log. {suggest(service or '', names)}"
    if service:
        raise InputError(f"there is no such log. {advice}")
    if not folder.job.exists():
        raise InputError(f"this run is no job, so its output went to its terminal. {advice}")
    return path


def _summary(status: Status) -> dict[str, str]:
    """Returns the columns of `rl list`, with which `rl status` begins too."""
    reward = status["reward"]
    seconds_left = status["seconds_left"]
    return {
        "id": status["id"],
        "state": status["state"],
        "step": f"{status['step']}/{status['max_steps']}",
        "reward": "-" if reward is None else f"{reward:.3f}",
        "time left": "-" if seconds_left is None else str(timedelta(seconds=round(seconds_left))),
        "model": status["model"],
    }


def _print_status(status: Status, as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    fields = [*_summary(status).items(), ("folder", status["path"])]
    fields += [("waiting", line) for line in status["waiting_for"]]
    fields.append(("error", status["error"] or ""))
    print(format_table([(name, value) for name, value in fields if value]))


@click.command()
@click.option("--port", type=int, default=DEFAULT_PORT, metavar="N", help=f"0 takes any. Default: {DEFAULT_PORT}.")
def ui_command(port: int) -> None:
    """Serves the web page, on this machine alone."""
    from rl.ui.server import serve  # late: completion need not wait for it

    serve(port)
