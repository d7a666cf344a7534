"""Finds the interpreters for vLLM and for environments. For a stated version, uv builds one, which is kept."""

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from rl_core.config.hardware import Inference
from rl_core.config.rollouts import Env
from rl_core.errors import InputError
from rl_core.home import home, make_folder

FOLDER = "interpreters"
PROJECT_FILE = "pyproject.toml"
BNB_PLUGIN = "vllm-bnb-plugin"
FIRST_VLLM_WITHOUT_BNB = (0, 28)
SHOWN_CHARACTERS = 2000  # of uv's error


@dataclass(frozen=True)
class BuiltInterpreter:
    """Stands for a virtual environment that holds these packages, and nothing of Tercet's."""

    requirements: tuple[str, ...]  # the first pins the package that it is for

    @property
    def folder(self) -> Path:
        identity = "\n".join([os.path.realpath(sys.executable), *self.requirements])
        name = self.requirements[0].replace("==", "-")
        return home() / FOLDER / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"

    @property
    def python(self) -> str:
        return str(self.folder / "bin/python")

    def build(self, setting: str, say: Callable[[str], None]) -> None:
        """Installs the packages, unless that has been done. `setting` is the config key that asks for them."""
        make_folder(FOLDER)
        is_complete = self.folder / "complete"
        with FileLock(f"{self.folder}.lock"):
            if is_complete.exists() and is_complete.read_text() == self._dependencies_stamp():
                return
            say(f"installing {self.requirements[0]} into {self.folder}, for this and later runs")
            self._run_uv(setting, "venv", "--allow-existing", "--python", sys.executable, str(self.folder))
            editable = [f"--editable={each}" for each in self._folders]
            others = [each for each in self.requirements if each not in self._folders]
            self._run_uv(setting, "pip", "install", "--python", self.python, *editable, "--", *others)
            is_complete.write_text(self._dependencies_stamp())

    @property
    def _folders(self) -> list[str]:
        return [each for each in self.requirements if os.path.isabs(each) and os.path.isdir(each)]

    def _dependencies_stamp(self) -> str:
        """An editable folder's dependencies may change, and must then be installed again."""
        files = [Path(folder, PROJECT_FILE) for folder in self._folders]
        return " ".join(str(file.stat().st_mtime_ns) for file in files if file.exists())

    def _run_uv(self, setting: str, *arguments: str) -> None:
        # In a project's folder, uv would apply that project's pins and its exclude-newer.
        done = subprocess.run([find_uv_bin(), *arguments], cwd=self.folder.parent, capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip()[-SHOWN_CHARACTERS:]
            raise InputError(f"{setting}: uv cannot install {', '.join(self.requirements)}.\n{reason}")


def for_vllm(inference: Inference, nf4: bool) -> BuiltInterpreter | None:
    if not inference.version:
        return None
    requirements = [f"vllm=={inference.version}"]
    if nf4:
        release = tuple(map(int, re.findall(r"\d+", inference.version)[:2]))
        requirements.append(BNB_PLUGIN if release >= FIRST_VLLM_WITHOUT_BNB else "bitsandbytes")
    return BuiltInterpreter(tuple(requirements))


def for_env(env: Env) -> BuiltInterpreter | None:
    if not env.verifiers:
        return None
    return BuiltInterpreter((f"verifiers=={env.verifiers}", *map(_with_absolute_path, env.requirements)))


def vllm_python(inference: Inference, nf4: bool) -> str:
    built = for_vllm(inference, nf4)
    return built.python if built else inference.python or sys.executable


def env_python(env: Env) -> str | None:
    """Returns None if the environment runs under Tercet's own interpreter."""
    built = for_env(env)
    return built.python if built else env.python


def _with_absolute_path(requirement: str) -> str:
    path = Path(requirement).expanduser()
    is_path = (
        requirement.startswith((".", "~")) or (path / PROJECT_FILE).exists() or ("/" in requirement and path.exists())
    )
    return str(path.resolve()) if is_path else requirement
