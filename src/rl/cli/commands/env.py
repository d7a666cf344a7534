"""`rl env` writes a new environment, or installs one from the Environments Hub."""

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

import click

from rl.examples import ENV_TEMPLATE
from rl_core.errors import InputError, RunError

HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)(?:@(?P<version>\w[\w.+-]*))?", re.ASCII)


@click.group()
def env_group() -> None:
    """Writes a new environment, or installs one."""


@env_group.command("init")
@click.argument("name")
def init_command(name: str) -> None:
    """Writes a small working environment under environments/."""
    from rl.planning.placement import SMALL_MODEL  # late: completion need not wait for it

    if not re.fullmatch(r"[A-Za-z][\w-]{0,99}", name, re.ASCII):
        raise InputError(f'"{name}" cannot name a module. Use letters, digits and dashes, as in: rl env init my-task')
    module = name.replace("-", "_")
    file = Path("environments", module, f"{module}.py")
    try:
        file.parent.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Choose another name, or another folder.") from None
    shutil.copyfile(ENV_TEMPLATE, file)
    print(f"Wrote {file}. Edit it, and try it with:\n  rl eval {name} -m {SMALL_MODEL} -n 8 --sampling.max-tokens 32")
    print(f'To train on it, write id = "{name}" under [[env]] in a config.')


@env_group.command("install")
@click.argument("hub_name", metavar="OWNER/NAME[@VERSION]")
@click.option("--hub", metavar="URL", help="Another server with the Hub's API.")
def install_command(hub_name: str, hub: str | None) -> None:
    """Installs an environment from Prime Intellect's Environments Hub."""
    install(hub_name, hub)


def install(hub_name: str, hub: str | None) -> None:
    """Installs the environment with uv, and leaves every other package at the version that it has."""
    parts = HUB_NAME.fullmatch(hub_name)
    if not parts:
        raise InputError(f'write "{hub_name}" as owner/name or owner/name@version.')
    owner, name = parts["owner"], parts["name"]
    version = parts["version"] or "latest"
    uv = os.environ.get("UV") or shutil.which("uv")
    if not uv:
        raise InputError("installing needs uv. Run this as: uv run rl env install ...")

    details = _look_up(hub, f"{owner}/{name}/@{version}")
    if details.get("wheel_url"):
        package = [f"{name} @ {details['wheel_url']}"]
        uv_flags = []
    elif details.get("simple_index_url"):
        requirement = name if version == "latest" else f"{name}=={version}"
        package = [requirement, f"--index={details['simple_index_url']}"]
        uv_flags = [f"--exclude-newer-package={name}=false", f"--upgrade-package={name}"]
    else:
        raise InputError(f"the Hub offers no package for {hub_name}. If it is private, fetch it with: prime env pull")

    command = [uv, "pip", "install", "--python", sys.executable, "--constraints", "-", *package, *uv_flags]
    if subprocess.run(command, input=_pins_except(name), text=True).returncode:
        raise RunError(
            f"{hub_name} could not be installed beside Tercet's packages. "
            "If their versions conflict, give it its own:\n"
            f"  uv venv .venv-{name} && uv pip install --python .venv-{name} {shlex.join(package)}\n"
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
            body = json.load(response)
    except (OSError, ValueError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403, 404):
            raise InputError(f"the Hub has no public environment {path}. Check its owner, name and version.") from None
        raise RunError(f"no answer from the Hub at {url}: {error}") from None
    return body.get("data", body)


def _pins_except(name: str) -> str:
    """Returns a constraints file that holds every installed package but this one at its version."""
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        if _normalized(package.name) != _normalized(name):
            versions.setdefault(package.name, package.version)  # Python imports the first copy on its path
    return "\n".join(f"{package}=={version}" for package, version in versions.items())


def _normalized(package_name: str) -> str:
    return re.sub(r"[-_.]+", "-", package_name).lower()
