"""`rl env`: writes a new environment, or installs one from the Environments Hub."""

import argparse
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from rl.planning.placement import SMALL_MODEL
from rl_core.errors import InputError, RunError

TEMPLATE = Path(__file__).parents[1] / "examples/env_template.py"


def env_command(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rl env")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("init", help="write a small working environment under environments/").add_argument("name")
    installing = commands.add_parser("install", help="install one from Prime Intellect's Environments Hub")
    installing.add_argument("name", metavar="OWNER/NAME[@VERSION]")
    installing.add_argument("--hub", metavar="URL", help="another server with the Hub's API")
    options = parser.parse_args(arguments)
    init(options.name) if options.command == "init" else install(options.name, options.hub)


def init(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][\w-]{0,99}", name, re.ASCII):
        raise InputError(f'"{name}" cannot name a module. Use letters, digits and dashes, as in: rl env init my-task')
    module = name.replace("-", "_")
    file = Path("environments", module, f"{module}.py")
    try:
        file.parent.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Choose another name, or another folder.") from None
    shutil.copyfile(TEMPLATE, file)
    print(f"Wrote {file}. Edit it, and try it with:\n  rl eval {name} -m {SMALL_MODEL} -n 8 --sampling.max-tokens 32")
    print(f'To train on it, write id = "{name}" under [[env]] in a config.')


def install(given: str, hub: str | None) -> None:
    if not (parts := re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@(\w[\w.+-]*))?", given, re.ASCII)):
        raise InputError(f'write "{given}" as owner/name or owner/name@version.')
    owner, name, version = parts[1], parts[2], parts[3] or "latest"
    if not (uv := os.environ.get("UV") or shutil.which("uv")):
        raise InputError("installing needs uv. Run this as: uv run rl env install ...")
    details = _look_up(hub, f"{owner}/{name}/@{version}")
    if wheel := details.get("wheel_url"):
        wanted = [f"{name} @ {wheel}"]
    elif index := details.get("simple_index_url"):
        wanted = [name + ("" if version == "latest" else f"=={version}"), f"--index={index}"]
        wanted += [f"--exclude-newer-package={name}=false", f"--upgrade-package={name}"]
    else:
        raise InputError(f"the Hub offers no package for {given}. If it is private, fetch it with: prime env pull")

    # Every installed package stays as it is.
    others = (each for each in importlib.metadata.distributions() if _normal(each.name) != _normal(name))
    pins = "\n".join(
        f"{package}=={held}" for package, held in {each.name: each.version for each in reversed(list(others))}.items()
    )
    command = [uv, "pip", "install", "--python", sys.executable, "--constraints", "-", *wanted]
    if subprocess.run(command, input=pins, text=True).returncode:
        raise RunError(
            f"{given} could not be installed beside Tercet's packages. If their versions conflict, give it its own:\n"
            f"  uv venv .venv-{name} && uv pip install --python .venv-{name} {shlex.join(wanted[:2])}\n"
            f'and write python = ".venv-{name}/bin/python" in its [[env]].'
        )
    print(f'Installed. Write id = "{owner}/{name}" under [[env]]. `uv sync` removes it unless given --inexact.')


def _look_up(hub: str | None, path: str) -> dict[str, Any]:
    if not hub:
        from verifiers.utils.install_utils import ENVIRONMENTS_HUB_URL  # late: verifiers is slow to import

        hub = ENVIRONMENTS_HUB_URL
    url = f"{str(hub).rstrip('/')}/{path}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            answer = json.load(response)
    except (OSError, ValueError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403, 404):
            raise InputError(f"the Hub has no public environment {path}. Check its owner, name and version.") from None
        raise RunError(f"no answer from the Hub at {url}: {error}") from None
    return answer.get("data", answer)


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
