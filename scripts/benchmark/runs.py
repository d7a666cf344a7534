"""This module runs a workload through either framework's real command, and watches its time and memory.

It reads /proc, so it works only on Linux.
"""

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
from typing import NamedTuple

import psutil
import tomli_w

from rl.models.hub import fetch_folder
from rl.services.commands import KEEP_MEMORY

HERE = Path(__file__).parent
RL = [sys.executable, "-m", "rl"]
NO_SIGNAL = 3  # the exit status of a run that stopped since all its groups were flat, which is a result too


class ProcessPeak(NamedTuple):
    service: str  # empty if the process is none of Tercet's services
    resident_bytes: int


@dataclass
class MeasuredRun:
    rows: list[dict] = field(default_factory=list)  # of metrics, each with "since_command"
    peaks: dict[int, ProcessPeak] = field(default_factory=dict)  # by process id
    plan: dict = field(default_factory=dict)  # from `rl plan`

    def peak_bytes(self, service=None):
        """Returns the sum of the peak memory of one service's processes, or of all processes."""
        return sum(peak.resident_bytes for peak in self.peaks.values() if service in (None, peak.service))


def run_tercet(workload, until=lambda rows: False, **changes):
    """Trains until the run ends, or `until` is true of its metrics so far. `changes` override the workload's config."""
    with tempfile.TemporaryDirectory() as folder:
        noise_env = {"id": str(HERE / "task.py"), "args": {"examples": _write_examples(workload.examples, folder)}}
        defaults = {"env": [noise_env], "device": "cpu"}
        output_dir = Path(folder, "run")
        config = Path(folder, "config.toml")
        config.write_text(tomli_w.dumps(defaults | workload.config | changes | {"output_dir": str(output_dir)}))
        run = watch([*RL, "@", config], output_dir / "metrics.jsonl", until)
        run.plan = json.loads(subprocess.check_output([*RL, "plan", "@", config, "--json"]))
        return run


def run_trl(workload, until=lambda rows: False, **changes):
    """Does the same as `run_tercet` with TRL's GRPOTrainer."""
    with tempfile.TemporaryDirectory() as folder:
        job = {
            "config": workload.config | changes | {"model": str(fetch_folder(workload.config["model"]))},
            "reward": "right_word" if "env" in workload.config else "noise",
            "micro_batch": workload.trl_micro_batch,
        }
        return run_trl_job(job, workload.examples, folder, until)


def run_trl_job(job, examples, folder, until=lambda rows: False):
    """Runs `trl_run.py`, which leaves its adapter in folder/final."""
    job_file = Path(folder, "job.json")
    job_file.write_text(json.dumps(job | {"examples": _write_examples(examples, folder)}))
    command = [sys.executable, HERE / "trl_run.py", job_file]
    # Our allocator settings help TRL too, so it gets them.
    return watch(command, Path(folder, "metrics.jsonl"), until, GLIBC_TUNABLES=KEEP_MEMORY)


def _write_examples(examples, folder):
    file = Path(folder, "examples.json")
    file.write_text(json.dumps(examples))
    return str(file)


def watch(command, metrics_file, until=lambda rows: False, **variables):
    run = MeasuredRun()
    began = time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(command, stdout=log, stderr=log, env=os.environ | variables) as process,
    ):
        status = None
        while status is None and not until(run.rows):
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.25)
            for line in _complete_lines(metrics_file)[len(run.rows) :]:
                run.rows.append(json.loads(line) | {"since_command": time.monotonic() - began})
            with suppress(psutil.Error, OSError, TypeError):  # a process has just ended
                for member in (process, *process.children(recursive=True)):
                    run.peaks[member.pid] = _peak_of(member)
        if status is None:
            process.terminate()
        elif status not in (0, NO_SIGNAL):
            log.seek(0)
            sys.exit(log.read()[-4000:])
    return run


def _complete_lines(file):
    if not file.exists():
        return []
    *complete, _unfinished = file.read_text().split("\n")
    return complete


def _peak_of(process):
    command = process.cmdline()
    service = ""
    if "rl_core.start" in command:
        module = command[command.index("rl_core.start") + 1]  # such as "trainer" or "inference.embedded"
        service, _, _ = module.partition(".")
    status = Path(f"/proc/{process.pid}/status").read_text()
    kibibytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return ProcessPeak(service, kibibytes * 1024)
