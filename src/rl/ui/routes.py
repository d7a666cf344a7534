"""Defines the page's API. A function here answers /api/NAME, and the request's fields are its arguments.

Each runs in a thread, so it may block.
"""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rl_envs
from rl.export.export import find_saved_weights
from rl.jobs import home
from rl.jobs.run import Run, all_runs
from rl.jobs.status import settings_of, status_of
from rl.jobs.submit import submit
from rl.ui import progress, replies, rollouts, uploads
from rl.ui.overlay import labels
from rl.ui.problems import find_problems
from rl.ui.setups import Setup
from rl.ui.smoke import SmokeTests
from rl_core import files
from rl_core.config.cautions import cautions
from rl_core.errors import InputError
from rl_core.run import state
from rl_core.run.folder import RunFolder
from rl_envs._data.columns import Columns

SMOKE_TESTS = SmokeTests()
LOADED_MODEL = replies.LoadedModel()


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
        "since": getattr(state.read(folder), "time", 0),  # a run may fail again between two looks at it
        "verdicts": progress.verdicts(folder),
        "warnings": progress.warnings(folder),
        "usage": progress.usage(folder) if status["state"] == "running" else None,
        "logs": sorted(path.stem for path in folder.logs.glob("*.log")),
        "has_weights": folder.final.exists() or any(folder.checkpoints.glob("step_*")),
    }


def settings(id: str) -> Any:
    return settings_of(folder_of(id)).to_toml(to_pass_on=True)


def overlay(ids: list[str]) -> Any:
    """Returns a label for each of the runs that still exists."""
    found = all_runs()
    return labels({id: found[id] for id in ids if id in found})


def weights(id: str) -> Any:
    """Returns the step that a download would have, or raises what would make it fail."""
    return find_saved_weights(folder_of(id).path, None).step


def changes(id: str) -> Any:
    return replies.most_changed(folder_of(id))


def ask(id: str, prompt: str) -> Any:
    if not prompt.strip():
        raise InputError("Type a prompt first.")
    return LOADED_MODEL.ask_both(folder_of(id), prompt)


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


def resume(id: str) -> Any:
    return _go_on(folder_of(id))


def train_further(id: str, max_steps: float | None) -> Any:
    folder = folder_of(id)
    last_step = status_of(folder)["step"]
    if max_steps is None or max_steps % 1 or max_steps <= last_step:
        raise InputError(f"The step to train up to must be a whole number above {last_step}.")
    return _go_on(folder, max_steps=int(max_steps))


def _go_on(folder: RunFolder, **changes: int) -> Any:
    config = settings_of(folder).model_copy(update=changes | {"output_dir": str(folder.path)})
    LOADED_MODEL.close()
    return submit(config, resume=True, shell_wins=False).status()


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


def columns(upload: str, encoding: str = "") -> Any:
    return uploads.column_names(upload, encoding)


def problems(setup: Setup) -> Any:
    return [problem._asdict() for problem in find_problems(setup.settings)]


def check(setup: Setup) -> Any:
    """Refuses a set-up that cannot work, and otherwise describes it."""
    setup.check()
    config = setup.config()
    _, contents = setup.export("toml", with_data=False)
    summary = f"{config.model} trains for {config.max_steps} steps. A step has {config.describe_batch()}."
    return {
        "toml": contents.decode(),
        "summary": summary,
        "notices": list(cautions(config).values()),
        "to_bring": setup.what_to_bring(),
    }


def smoke(setup: Setup) -> Any:
    LOADED_MODEL.close()
    SMOKE_TESTS.start(setup)


def smoke_state(setup: Setup) -> Any:
    return SMOKE_TESTS.state_of(setup)


def cancel_smoke() -> Any:
    SMOKE_TESTS.cancel()


def launch(setup: Setup) -> Any:
    setup.check()
    LOADED_MODEL.close()
    return submit(setup.config(), write_bundle=setup.write_bundle).status()


def secrets() -> Any:
    """Returns the names of the stored secrets. No route returns a value."""
    return sorted(home.read_secrets())


def secret(name: str, value: str | None = None) -> Any:
    home.set_secret(name.strip(), value)
    return secrets()


ROUTES: dict[str, list[Callable[..., Any]]] = {
    "GET": [
        *(runs, run, settings, curves, log, weights, changes),
        *(groups, group, image, history),
        *(choices, columns, preview, secrets),
    ],
    "POST": [
        overlay,
        stop,
        resume,
        train_further,
        ask,
        problems,
        check,
        smoke,
        smoke_state,
        cancel_smoke,
        launch,
        secret,
    ],
}
