"""Tells the user how a run has ended and what it has left, however it ends."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rl.console import RunConsole
from rl.launch.final_score import final_scores
from rl_core.config import Config
from rl_core.errors import Interrupted, RunError
from rl_core.run import history, state
from rl_core.run.folder import RunFolder
from rl_core.service import is_disk_full


@contextmanager
def summarised(config: Config, folder: RunFolder, console: RunConsole) -> Iterator[None]:
    """Records the run's state around the block. It adds what remains to an error, or prints the summary."""
    state.write(folder, "running")
    with state.recording_outcome(folder), _explained(folder):
        yield
    _print_summary(config, folder, console)


@contextmanager
def _explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"interrupted. {_what_remains(folder)}".strip()) from None
    except Interrupted as error:
        raise Interrupted(f"{error} {_what_remains(folder) or 'No step was saved.'}") from None
    except RunError as error:
        error.follow_up = f"{error.follow_up}\n{_what_remains(folder)}".strip()
        raise
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise RunError(f"the disk that holds {folder.path} is full. Make room.", _what_remains(folder)) from None


def _print_summary(config: Config, folder: RunFolder, console: RunConsole) -> None:
    console.repeat_warnings()
    if folder.final.exists():
        console.say(f"{'adapter' if config.lora.enabled else 'model'}: {shown(folder.final)}")
    best = history.best_step(folder, config)
    if best and (config.eval or config.is_sft):  # otherwise only the last step was evaluated
        console.say(f"best by {'validation' if config.is_sft else 'eval'}: {shown(folder.checkpoint(best))}")
    console.conclude(final_scores(folder))


def _what_remains(folder: RunFolder) -> str:
    if folder.final.exists():
        return f"The result is in {shown(folder.final)}"
    step = history.last_saved_step(folder)
    if not step:
        return ""
    command = "rl"
    if folder.job.exists():
        command = "rl submit"
    elif folder.cluster.exists():
        command = "rl orchestrator"
    return f"Step {step} is saved. Continue with: {command} --resume {shlex.quote(str(shown(folder.path)))}"


def shown(path: Path) -> Path:
    """Returns the path as messages give it: relative, if it lies under the working directory."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
