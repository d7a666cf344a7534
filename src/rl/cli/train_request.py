"""Works out which run a command line asks for: its config, and whether it begins, resumes or is only tried."""

from dataclasses import dataclass
from pathlib import Path

from rl.cli.config_arguments import ConfigArguments
from rl.config_loading import load_or_refuse
from rl.launch.resume import find_run, run_to_resume, stored_settings
from rl_core.config import Config
from rl_core.config.load import merge_sources
from rl_core.errors import InputError
from rl_core.run import history
from rl_core.run.folder import RunFolder


@dataclass
class TrainRequest:
    config: Config
    dry_run: bool
    resume: bool
    resume_if_any: bool  # resume if there is something to resume, and otherwise begin


def read_request(
    arguments: ConfigArguments, dry_run: bool = False, resume: str | None = None, resume_if_any: bool = False
) -> TrainRequest:
    """Loads the config. `resume` is None for a new run, and otherwise the run's folder, or "" if it is not named."""
    if dry_run and (resume is not None or resume_if_any):
        raise InputError("--dry-run trains nothing, so it has nothing to resume. Leave one of them out.")
    if resume is not None:
        config = _config_to_resume(arguments, resume)
    elif resume_if_any:
        config = _config_to_resume_if_any(arguments)
    else:
        config = load_or_refuse(arguments.sources())
    if resume_if_any and not config.output_dir:
        raise InputError("--resume-if-any needs a run folder. Add: --output-dir DIR")
    return TrainRequest(config, dry_run, resume is not None, resume_if_any)


def _config_to_resume(arguments: ConfigArguments, named_run: str) -> Config:
    """Returns the settings that the command line gives, on top of those that the run has stored."""
    path = _run_to_resume(arguments, named_run)
    if path:
        folder = run_to_resume(Path(path).expanduser())
        files = arguments.files or [str(folder.config)]
        arguments = ConfigArguments(files, arguments.flags).overridden("output-dir", folder.path)
    elif not arguments.files:
        raise InputError("name the run to continue, as in: rl --resume outputs/RUN, or: rl @ FILE --resume")

    stated = merge_sources(arguments.sources()).config
    if not stated.output_dir:  # the launcher then looks for a run that has these very settings
        return load_or_refuse(arguments.sources())
    stored = stored_settings(find_run(stated), stated)
    return load_or_refuse([stored, *arguments.sources()])


def _config_to_resume_if_any(arguments: ConfigArguments) -> Config:
    """A run that has a checkpoint keeps each setting that the command line does not name, as with --resume."""
    output_dir = merge_sources(arguments.sources()).config.output_dir
    if output_dir and history.last_saved_step(RunFolder(Path(output_dir).expanduser())):
        return _config_to_resume(arguments, output_dir)
    return load_or_refuse(arguments.sources())


def _run_to_resume(arguments: ConfigArguments, named_run: str) -> str | None:
    """Returns the folder that `--resume RUN`, `--output-dir RUN` or `@ RUN/config.toml` names, in that order."""
    output_dir = arguments.flag_value("output_dir")
    if named_run and output_dir and Path(output_dir).resolve() != Path(named_run).resolve():
        raise InputError(f"a run resumes in its own folder. For a new one with its weights: --start-from {named_run}")
    if named_run or output_dir:
        return named_run or output_dir
    if arguments.files:
        last_file = Path(arguments.files[-1]).expanduser()
        if last_file.name == "config.toml" and RunFolder(last_file.parent).is_run:
            return str(last_file.parent)
    return None
