"""Defines the page's API. A function here answers /api/NAME, and the request's fields are its arguments.

Each runs in a thread, so it may block.
"""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rl_envs
from rl.jobs import home
from rl.jobs.dry_run import dry_run
from rl.jobs.run import Run, all_runs
from rl.jobs.status import settings_of, status_of
from rl.jobs.submit import submit
from rl.ui import progress, rollouts, uploads
from rl.ui.setups import Setup
from rl_core import files
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder
from rl_envs._data.columns import Columns


def folder_of(id: str) -> RunFolder:
    folder = all_runs().get(id)
    if not folder:
        raise InputError(f'there is no run "{id}".')
    return folder


def runs() -> Any:
    statuses = [status_of(folder) for folder in all_runs().values()]
    return sorted(statuses, key=lambda status: status["created"], reverse=True)


def run(id: str) -> Any:
    folder = folder_of(id)
    status = status_of(folder)
    return {
        "status": status,
        "verdicts": progress.verdicts(folder),
        "warnings": progress.warnings(folder),
        "usage": progress.usage(folder) if status["state"] == "running" else None,
        "logs": sorted(path.stem for path in folder.logs.glob("*.log")),
        "has_weights": folder.final.exists() or any(folder.checkpoints.glob("step_*")),
    }


def curves(id: str) -> Any:
    return progress.curves(folder_of(id))


def log(id: str, name: str) -> Any:
    logs = {path.stem: path for path in folder_of(id).logs.glob("*.log")}
    if name not in logs:
        return ""
    return files.read_end(logs[name]).decode(errors="replace")


def groups(id: str, step: int) -> Any:
    return rollouts.groups(folder_of(id), step)


def group(id: str, step: int, number: int) -> Any:
    return rollouts.group(folder_of(id), step, number)


def image(id: str, reference: str) -> Any:
    return rollouts.image(folder_of(id), reference)


def history(id: str, env: str, example: int) -> Any:
    return rollouts.history(folder_of(id), env, example)


def stop(id: str) -> Any:
    return Run(folder_of(id).path).stop(wait=False)


def resume(id: str, max_steps: int | None = None) -> Any:
    folder = folder_of(id)
    config = settings_of(folder)
    config.output_dir = str(folder.path)
    if max_steps:
        config.max_steps = max_steps
    return submit(config, resume=True).status()


def choices() -> Any:
    """Returns what the form for a new run offers. It reaches the `dataset` environment through an upload."""
    modules = [module.name for module in pkgutil.iter_modules(rl_envs.__path__)]
    bundled = [name.replace("_", "-") for name in modules if not name.startswith("_")]
    local = [path.stem for path in Path("environments").glob("[!._]*")]
    return {"environments": sorted({*local, *bundled} - {"dataset"}), "max_upload": uploads.MAX_BYTES}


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


def check(setup: Setup) -> Any:
    """Refuses a set-up that cannot work, and otherwise returns it as TOML."""
    setup.check()
    _, contents = setup.export("toml", with_data=False)
    return contents.decode()


def smoke(setup: Setup) -> Any:
    result = dry_run(setup.config(), setup.write_bundle)
    baselines = [report for report in result["reports"] if report["split"] == "train"]
    return result | {"verdicts": [progress.plain_verdict(report) for report in baselines]}


def launch(setup: Setup) -> Any:
    setup.check()
    return submit(setup.config(), write_bundle=setup.write_bundle).status()


def secrets() -> Any:
    """Returns the names of the stored secrets. No route returns a value."""
    return sorted(home.read_secrets())


def secret(name: str, value: str | None = None) -> Any:
    home.set_secret(name.strip(), value)
    return secrets()


ROUTES: dict[str, list[Callable[..., Any]]] = {
    "GET": [runs, run, curves, log, groups, group, image, history, choices, preview, secrets],
    "POST": [stop, resume, check, smoke, launch, secret],
}
