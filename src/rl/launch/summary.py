"""Tells the user how a run has ended and what it has left, however it ends."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rl.console import RunConsole
from rl.launch.earlier_step import find_better_step
from rl.launch.final_score import conclude
from rl_core.config import Config
from rl_core.errors import Interrupted, NothingToLearn, RunError
from rl_core.run import history, state
from rl_core.run.folder import RunFolder
from rl_core.service import is_disk_full


@contextmanager
def summarised(config: Config, folder: RunFolder, console: RunConsole) -> Iterator[None]:
    """Records the run's state around the block. It adds what remains to an error, or prints the summary."""
    state.write(folder, "running")
    with state.recording_outcome(folder), _explained(config, folder):
        try:
            yield
        finally:
            console.show_remaining_steps()
    _print_summary(config, folder, console)


@contextmanager
def _explained(config: Config, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"interrupted. {_what_remains(folder)}".strip()) from None
    except Interrupted as error:
        raise Interrupted(f"{error} {_what_remains(folder) or 'No step was saved.'}") from None
    except RunError as error:
        error.follow_up = f"{error.follow_up}\n{_what_remains(folder)}".strip()
        if isinstance(error, NothingToLearn) and folder.final.exists():  # it has a result, which may be good or bad
            lines = [error.follow_up, _offer_better_step(config, folder), "; ".join(conclude(folder).clauses)]
            error.follow_up = "\n".join(line for line in lines if line)
        raise
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise RunError(f"the disk that holds {folder.path} is full. Make room.", _what_remains(folder)) from None


def _print_summary(config: Config, folder: RunFolder, console: RunConsole) -> None:
    console.repeat_warnings()
    if folder.final.exists():
        console.say(f"{'adapter' if config.lora.enabled else 'model'}: {shown(folder.final)}")
    offer = _offer_better_step(config, folder)
    if offer:
        console.say(offer)
    conclusion = conclude(folder)
    console.conclude(conclusion.clauses, is_good_news=conclusion.has_improved)


def _offer_better_step(config: Config, folder: RunFolder) -> str:
    better = find_better_step(folder, config)
    if not better:
        return ""
    run = shown(folder.path)
    command = ["rl", "export", str(run), "--step", str(better.step), "--output", f"{run}-step-{better.step}"]
    return (
        f"step {better.step} beats the last step beyond noise ({better.figures}). "
        f"final/ holds the last. Export step {better.step} with: {shlex.join(command)}"
    )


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
