"""The page's API. Each route is a plain function of its arguments, and runs in a thread."""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rl_envs
from rl.jobs import home
from rl.jobs import submit as jobs
from rl.jobs.run import Run, all_runs
from rl.jobs.status import settings_of, status_of
from rl.ui import progress, rollouts, uploads
from rl.ui.setups import Setup
from rl_core import files
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder
from rl_envs._data.layouts import Columns

ROUTES: dict[tuple[str, str], Callable[..., Any]] = {}


def route(method: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: ROUTES.setdefault((method, function.__name__), function)


def folder_of(id: str) -> RunFolder:
    if not (folder := all_runs().get(id)):
        raise InputError(f'there is no run "{id}".')
    return folder


@route("GET")
def runs() -> Any:
    return sorted(map(status_of, all_runs().values()), key=lambda status: -status["created"])


@route("GET")
def run(id: str) -> Any:
    status = status_of(folder := folder_of(id))
    return {
        "status": status,
        "verdicts": progress.verdicts(folder),
        "warnings": progress.warnings(folder),
        "usage": progress.usage(folder) if status["state"] == "running" else None,
        "logs": sorted(path.stem for path in folder.logs.glob("*.log")),
        "has_weights": folder.final.exists() or any(folder.checkpoints.glob("step_*")),
    }


@route("GET")
def curves(id: str) -> Any:
    return progress.curves(folder_of(id))


@route("GET")
def log(id: str, name: str) -> Any:
    logs = {path.stem: path for path in folder_of(id).logs.glob("*.log")}
    return files.read_end(logs[name]).decode(errors="replace") if name in logs else ""


@route("GET")
def groups(id: str, step: int) -> Any:
    return rollouts.groups(folder_of(id), step)


@route("GET")
def group(id: str, step: int, number: int) -> Any:
    return rollouts.group(folder_of(id), step, number)


@route("GET")
def history(id: str, env: str, example: int) -> Any:
    return rollouts.history(folder_of(id), env, example)


@route("POST")
def stop(id: str) -> Any:
    return Run(folder_of(id).path).stop(wait=False)


@route("POST")
def resume(id: str, max_steps: int | None = None) -> Any:
    config = settings_of(folder := folder_of(id))
    config.output_dir, config.max_steps = str(folder.path), max_steps or config.max_steps
    return jobs.submit(config, resume=True).status()


@route("GET")
def choices() -> Any:
    bundled = [each.name.replace("_", "-") for each in pkgutil.iter_modules(rl_envs.__path__) if each.name[0] != "_"]
    local = [path.stem for path in Path("environments").glob("[!._]*")]
    return {"environments": sorted({*local, *bundled} - {"dataset"}), "max_upload": uploads.MAX_BYTES}


@route("GET")
def preview(
    upload: str,
    prompt_column: str = "",
    answer_column: str = "",
    prompt_template: str = "",
    encoding: str = "",
    fraction: float = 0.1,
) -> Any:
    columns = Columns(prompt_column or None, answer_column or None, prompt_template or None)
    return uploads.preview(upload, columns, encoding, fraction)


@route("POST")
def check(setup: Setup) -> Any:
    setup.check()
    return setup.export("toml", with_data=False)[1].decode()


@route("POST")
def smoke(setup: Setup) -> Any:
    found = jobs.dry_run(setup.config(), setup.furnish)
    return found | {"verdicts": [progress.plain_verdict(each) for each in found["reports"] if each["split"] == "train"]}


@route("POST")
def launch(setup: Setup) -> Any:
    setup.check()
    return jobs.submit(setup.config(), furnish=setup.furnish).status()


@route("GET")
def secrets() -> Any:
    return sorted(home.read_secrets())


@route("POST")
def secret(name: str, value: str | None = None) -> Any:
    home.set_secret(name.strip(), value)
    return secrets()
