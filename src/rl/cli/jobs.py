"""`rl submit`, `list`, `status`, `logs`, `stop` and `download`."""

import argparse
import codecs
import json
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta

from rl.cli.train import read_request
from rl.jobs.run import Run, all_runs
from rl.jobs.status import LIVE, Status, job_of, state_of, status_of
from rl.jobs.submit import submit
from rl_core.errors import InputError, suggest
from rl_core.run.folder import RunFolder

ABOUT = {
    "submit": "Checks a config, starts it in the background, and prints the job's id. --resume ID continues a job.",
    "list": "Lists your jobs, and the runs under ./outputs.",
    "status": "Shows a run's state, step, reward, time left, and what it waits for.",
    "logs": "Prints a job's output, or one service's log.",
    "stop": "Has a run finish its step and save it, and waits for that.",
    "download": "Writes a run's adapter or model. It takes the flags of `rl export`.",
}


def job_command(command: str, arguments: list[str]) -> None:
    usage = "rl submit @ FILE [--key value ...] [--json]" if command == "submit" else None
    parser = argparse.ArgumentParser(f"rl {command}", usage, ABOUT[command], allow_abbrev=False)
    if command not in ("submit", "list"):
        parser.add_argument("id", metavar="ID", help="a job's id, or a run folder")
    if command == "logs":
        parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
        parser.add_argument("--service", metavar="NAME", help="such as trainer, orchestrator, inference or env-0")
    elif command == "download":
        parser.add_argument("--output", metavar="DIR", required=True, help="a new or empty folder")
    else:
        parser.add_argument("--json", action="store_true", help="print JSON")
    passes_on = command in ("submit", "download")
    options, rest = parser.parse_known_args(arguments) if passes_on else (parser.parse_args(arguments), [])

    if command == "submit":
        run = _submit(rest)
        print(json.dumps(run.status() | {"url": run.url}, indent=2) if options.json else run.id)
        print(f"Follow it with: rl logs {run.id} -f", file=sys.stderr)
    elif command == "list":
        found = sorted(map(status_of, all_runs().values()), key=lambda status: status["created"])
        print(json.dumps(found, indent=2) if options.json else _table(found))
    elif command == "logs":
        _print_log(RunFolder(Run(options.id).path), options.service, options.follow)
    elif command == "download":
        from rl.export.export import export_command

        export_command([str(Run(options.id).path), f"--output={options.output}", *rest])
    else:
        status = Run(options.id).stop() if command == "stop" else Run(options.id).status()
        print(json.dumps(status, indent=2) if options.json else _text(status))


def _submit(words: list[str]) -> Run:
    if not words:
        raise InputError("name a config, as in: rl submit @ configs/quickstart.toml")
    if "--resume" in words[:-1] and not words[at := words.index("--resume") + 1].startswith(("@", "--")):
        words[at] = str(path := Run(words[at]).path)
        with suppress(OSError):  # which `submit` explains
            os.chdir(job_of(RunFolder(path)).get("cwd", "."))  # its relative paths start there
    request = read_request(words, sft=None)
    if request.dry_run or request.if_any:
        raise InputError("a job takes neither --dry-run nor --resume-if-any. Try: rl @ FILE --dry-run")
    return submit(request.config, request.resume)


def _print_log(folder: RunFolder, service: str | None, follow: bool) -> None:
    in_slurm = (folder.slurm / "job.json").exists()
    path = folder.log(service or ("slurm" if in_slurm else "console"))
    known = [each.stem for each in folder.logs.glob("*.log")]
    if path.stem not in known and (service or not folder.job.exists()):
        cause = "there is no such log" if service else "this run is no job, so its output went to its terminal"
        raise InputError(f"{cause}. --service names a log. {suggest(service or '', known)}")
    offset, decode = 0, codecs.getincrementaldecoder("utf-8")("replace").decode
    while True:
        more = follow and state_of(folder)[0] in LIVE
        if path.exists():
            with path.open("rb") as file:
                file.seek(offset)
                print(decode(file.read()), end="", flush=True)
                offset = file.tell()
        if not more:
            return
        time.sleep(0.5)


def _cells(status: Status) -> dict[str, str]:
    left, reward = status["seconds_left"], status["reward"]
    return {
        "id": status["id"],
        "state": status["state"],
        "step": f"{status['step']}/{status['max_steps']}",
        "reward": "-" if reward is None else f"{reward:.3f}",
        "time left": "-" if left is None else str(timedelta(seconds=round(left))),
        "model": status["model"],
    }


def _table(found: list[Status]) -> str:
    if not found:
        return "No runs yet. Start one with: rl submit @ FILE"
    rows = [list(_cells(found[0])), *(list(_cells(each).values()) for each in found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _text(status: Status) -> str:
    pairs = [
        *_cells(status).items(),
        ("folder", status["path"]),
        *(("waiting", each) for each in status["waiting_for"]),
    ]
    return "\n".join(f"{name:<11}{value}" for name, value in [*pairs, ("error", status["error"])] if value)
