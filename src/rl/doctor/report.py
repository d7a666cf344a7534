"""`rl doctor --full`: runs the checks of `rl_checks`, and writes all that was found to one file."""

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
    """Returns the file, and whether every check passed. It is written as they run, so an interrupted one is of use."""
    path = Path(f"tercet-doctor-{time.strftime('%Y%m%d-%H%M%S')}.md")
    with path.open("x", encoding="utf-8", buffering=1) as file:

        def write(text: str) -> None:
            file.write(text.replace(f"{Path.home()}/", "~/"))

        write(f"# rl doctor --full\n\n{_describe(machine)}\n\n```\n{findings}\n```\n\n")
        if not run_checks:
            write("Nothing more was tried, because of the errors above.\n")
            return path, False
        command = [*PYTHON, "rl_checks", *([] if machine.gpus else ["--cpu"]), "--", only]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as checks:
            assert checks.stdout
            for line in checks.stdout:
                print(line, end="", file=sys.stderr)
                write(line)
        if checks.returncode:
            write(f"\nThe checks ended with status {checks.returncode}.\n")
    return path, checks.returncode == 0


def _describe(machine: Machine) -> str:
    versions = [f"{name} {found.version}" for name in PACKAGES for found in distributions(name=name)]
    lines = [
        f"{platform.platform()}, Python {platform.python_version()}",
        f"{machine.cores} cores, {machine.free_bytes / GIB:.0f} GiB of memory free",
        *(f"{gpu.name}, compute capability {gpu.capability[0]}.{gpu.capability[1]}" for gpu in machine.gpus),
        ", ".join(versions),
    ]
    return "\n".join(f"- {line}" for line in lines)
