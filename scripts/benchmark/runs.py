"""Runs a workload through either framework's real command, and watches its time and memory. Linux only."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import tomli_w

from rl.models.model_info import fetch_folder
from rl.services.commands import KEEP_MEMORY

HERE = Path(__file__).parent
RL = [sys.executable, "-m", "rl"]


@dataclass
class Run:
    rows: list[dict] = field(default_factory=list)  # of metrics, each with "since_command"
    peaks: dict[int, tuple[str, int]] = field(default_factory=dict)  # each process's module and peak resident bytes
    plan: dict = field(default_factory=dict)

    def peak(self, module=None):
        return sum(size for name, size in self.peaks.values() if module in (None, name))


def tercet(workload, until=lambda rows: False, **changes):
    with tempfile.TemporaryDirectory() as name:
        examples, file, output = _write_examples(workload, name), Path(name, "config.toml"), Path(name, "run")
        noise = {"env": [{"id": str(HERE / "task.py"), "args": {"examples": examples}}], "device": "cpu"}
        file.write_text(tomli_w.dumps(noise | workload.config | changes | {"output_dir": str(output)}))
        run = _watch([*RL, "@", file], output / "metrics.jsonl", until)
        run.plan = json.loads(subprocess.check_output([*RL, "plan", "@", file, "--json"]))
        return run


def trl(workload, until=lambda rows: False, **changes):
    with tempfile.TemporaryDirectory() as name:
        job = {
            "config": workload.config | changes | {"model": str(fetch_folder(workload.config["model"]))},
            "examples": _write_examples(workload, name),
            "reward": "right_word" if "env" in workload.config else "noise",
            "micro_batch": workload.trl_micro_batch,
        }
        (file := Path(name, "job.json")).write_text(json.dumps(job))
        command = [sys.executable, HERE / "trl_run.py", file]  # our allocator settings help TRL too
        return _watch(command, Path(name, "metrics.jsonl"), until, GLIBC_TUNABLES=KEEP_MEMORY)


def _write_examples(workload, folder):
    (file := Path(folder, "examples.json")).write_text(json.dumps(workload.examples))
    return str(file)


def _watch(command, metrics, until, **variables):
    run, began = Run(), time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(command, stdout=log, stderr=log, env=os.environ | variables) as process,
    ):
        status = None
        while status is None and not until(run.rows):
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.25)
            lines = metrics.read_text().split("\n")[len(run.rows) : -1] if metrics.exists() else []
            run.rows += [json.loads(line) | {"since_command": time.monotonic() - began} for line in lines]
            with suppress(psutil.Error, OSError, TypeError):  # one has just ended
                for each in (process, *process.children(recursive=True)):
                    words = each.cmdline()
                    kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())[1]
                    run.peaks[each.pid] = words[-2] if "rl_core.start" in words else "", int(kib) * 1024
        if status is None:
            process.terminate()
        elif status:
            log.seek(0)
            sys.exit(log.read()[-4000:])
    return run
