"""For `rl doctor --full`, runs the checks of `rl_checks` and writes all results to one file."""

import platform
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

from rl.planning.devices import Machine
from rl.planning.memory import GIB
from rl.services.commands import PYTHON

PACKAGES = ("tercet-rl", "torch", "triton", "transformers", "peft", "vllm", "verifiers")


def write_report(machine: Machine, findings: str, only: str, run_checks: bool) -> tuple[Path, bool]:
    """Runs the checks whose names contain `only`. Returns the report's file, and whether every check passed.

    The file is written as the checks run, so that an interrupted report is still of use.
    """
    path = Path(f"tercet-doctor-{time.strftime('%Y%m%d-%H%M%S')}.md")
    with path.open("x", encoding="utf-8", buffering=1) as file:

        def write(text: str) -> None:
            file.write(text.replace(f"{Path.home()}/", "~/"))

        write(f"# rl doctor --full\n\n{_describe(machine)}\n\n```\n{findings}\n```\n\n")
        if not run_checks:
            write("Nothing more was tried, because of the errors above.\n")
            return path, False
        device_options = [] if machine.gpus else ["--cpu"]
        command = [*PYTHON, "rl_checks", *device_options, "--", only]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as checks:
            assert checks.stdout
            for line in checks.stdout:
                print(line, end="", file=sys.stderr)
                write(line)
        if checks.returncode:
            write(f"\nThe checks ended with status {checks.returncode}.\n")
    return path, checks.returncode == 0


def _describe(machine: Machine) -> str:
    lines = [
        f"{platform.platform()}, Python {platform.python_version()}",
        f"{machine.cores} cores, {machine.free_bytes / GIB:.0f} GiB of memory free",
    ]
    for gpu in machine.gpus:
        major, minor = gpu.capability
        lines.append(f"{gpu.name}, compute capability {major}.{minor}")
    versions = []
    for package in PACKAGES:
        versions += [f"{package} {installed.version}" for installed in distributions(name=package)]
    lines.append(", ".join(versions))
    return "\n".join(f"- {line}" for line in lines)
