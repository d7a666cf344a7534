"""Trains the runs of a comparison, one after another. It skips those that an earlier attempt finished."""

import math
import re
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from rl.compare.fairness import check_comparable
from rl.compare.runs import Arms, FinishedRun, all_runs_of, settings_of, stored_settings
from rl.compare.schedule import with_shared_schedule
from rl.printing import print_warning
from rl_core import files
from rl_core.algorithm.declaration import bind_algorithm, declared_by
from rl_core.config import Config
from rl_core.config.algorithms import AlgorithmChoice
from rl_core.config.evals import Eval
from rl_core.config.load import apply_env_files
from rl_core.errors import InputError, NothingToLearn
from rl_core.plugins import PluginKind, PluginSource, bind
from rl_core.run.folder import RunFolder

DEFAULT_EVAL_COUNT = 4  # in each run, if the config has no [eval]


class PluginText(NamedTuple):
    source: PluginSource
    text: str  # as it was when the comparison began


@dataclass
class PlannedRun:
    arm: str
    config: Config
    folder: RunFolder
    plugin_texts: dict[str, PluginText]  # by their names in the run's sources/


def configs_by_seed(config: Config, seeds: int) -> list[Config]:
    """Returns an arm's config for each seed. Raises InputError if the config does not suit a comparison."""
    if config.is_sft or config.slurm or config.machines:
        raise InputError("rl compare trains by RL on this machine. Leave out [slurm] and machines, and add [[env]].")
    if not config.eval:
        config = config.model_copy(update={"eval": Eval(interval=math.ceil(config.max_steps / DEFAULT_EVAL_COUNT))})
    if not config.eval_envs:
        raise InputError("a comparison needs evals, but eval.num_examples is 0.")
    if any(choice.loss.live for choice in config.algorithms):
        raise InputError("a comparison needs each arm's loss to stay the same. Set --loss.live false.")
    return [config.model_copy(update={"seed": config.seed + offset, "output_dir": None}) for offset in range(seeds)]


def train_arms(folder: Path, configs: dict[str, list[Config]]) -> Arms:
    """Trains every config that has no finished run under `folder`, and returns all the runs."""
    planned_runs = _plan(folder, configs)
    _mention_other_batches(configs)
    arms: Arms = {name: {} for name in configs}
    with _lock(folder):
        for planned in planned_runs:
            _check_stored_run(planned)
        for number, planned in enumerate(planned_runs, 1):
            planned.config = with_shared_schedule(planned.config, all_runs_of(arms))
            _check_schedule(planned)
            title = f"run {number} of {len(planned_runs)}: {planned.arm}, seed {planned.config.seed}"
            if planned.folder.final.exists():
                print(f"{title}: already done", flush=True)
            else:
                is_replay = bool(planned.config.optimizer.replayed_rates)
                print(f"{title}, at the first arm's learning rates" if is_replay else title, flush=True)
                _check_plugins_unedited(planned)
                _train(planned)
                _check_stored_run(planned)

            finished = FinishedRun.read(planned.folder.path)
            arms[planned.arm][planned.config.seed] = finished
            for env in finished.evals:  # now, and not after hours of further runs
                check_comparable([run for run in all_runs_of(arms) if env in run.evals], env)
    return arms


def _mention_other_batches(configs: dict[str, list[Config]]) -> None:
    """An arm's loss may bring another default size of group, which the user has not chosen."""
    first_seeds = {arm: by_seed[0] for arm, by_seed in configs.items()}
    sizes = {config.rollouts_per_example for config in first_seeds.values()}
    if len(sizes) > 1:
        batches = "; ".join(f"{arm}: {config.describe_batch()}" for arm, config in first_seeds.items())
        print(f"the arms see other examples in a step, since their batches differ. {batches}", flush=True)


def _plan(folder: Path, configs: dict[str, list[Config]]) -> list[PlannedRun]:
    """Orders the runs seed by seed, so that an interrupted comparison has complete pairs."""
    plugin_texts = {arm: _read_plugins(arm_configs[0]) for arm, arm_configs in configs.items()}
    planned_runs = []
    for same_seed in zip(*configs.values(), strict=True):
        for number, (arm, config) in enumerate(zip(configs, same_seed, strict=True), 1):
            label = re.sub(r"[^\w.=]+", "-", arm).strip("-")[-100:]
            run_folder = RunFolder(folder / f"{number}-{label}" / f"seed-{config.seed}")
            planned_runs.append(PlannedRun(arm, config, run_folder, plugin_texts[arm]))
    return planned_runs


def _lock(folder: Path) -> AbstractContextManager[Any]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by a live comparison.") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from None


def _read_plugins(config: Config) -> dict[str, PluginText]:
    """Returns the text of each loss and advantage. Raises InputError if their args do not fit them."""
    texts = {}

    def load(kind: PluginKind, name: str, choice: AlgorithmChoice) -> Callable[..., Any]:
        source = PluginSource.find(kind, name)
        text = source.read()
        texts[choice.source_name(kind)] = PluginText(source, text)
        return source.load(text)

    for choice in config.algorithms:
        loss = load("loss", choice.loss.name, choice)
        bind_algorithm(loss, choice.loss.args)
        advantage = choice.advantage.name or declared_by(loss).advantage
        if isinstance(advantage, str):  # or else it is in the loss's own file
            bind("advantage", load("advantage", advantage, choice), choice.advantage.args, inputs=("groups",))
    return texts


def _check_plugins_unedited(planned: PlannedRun) -> None:
    for source, text in planned.plugin_texts.values():
        if source.read() != text:
            raise InputError(
                f"{source.path} was edited during the comparison. Undo that and repeat the command to continue: "
                "each run's sources/ has the text that trained it."
            )


def _check_stored_run(planned: PlannedRun) -> None:
    """Keeps an old result from standing in for other settings, or for a loss that has since been edited."""
    folder = planned.folder
    if not _has_trained(folder):
        return
    changed = _changed_settings(planned) or _changed_plugins(planned)
    if changed:
        raise InputError(f"{folder.path} was trained with another {' and '.join(changed)}. Choose a new --output-dir.")


def _check_schedule(planned: PlannedRun) -> None:
    """The run whose rates this one replayed may since have been deleted, and trained again."""
    folder = planned.folder
    if (
        _has_trained(folder)
        and folder.read_config().optimizer.replayed_rates != planned.config.optimizer.replayed_rates
    ):
        raise InputError(f"{folder.path} had other learning rates than the first arm. Choose a new --output-dir.")


def _has_trained(folder: RunFolder) -> bool:
    return folder.final.exists() or bool(files.by_step(folder.checkpoints))


def _changed_settings(planned: PlannedRun) -> list[str]:
    old = stored_settings(planned.folder)
    new = settings_of(planned.config.to_toml())
    return sorted(key for key in old | new if old.get(key) != new.get(key))


def _changed_plugins(planned: PlannedRun) -> list[str]:
    changed = []
    for name, (source, text) in planned.plugin_texts.items():
        trained_with = planned.folder.source_at(name, 1).read_text("utf-8")
        if text != trained_with:
            changed.append(str(source.path))
    return changed


def _train(planned: PlannedRun) -> None:
    apply_env_files(planned.config.env_file)
    from rl.launch.launcher import launch  # late: the Hub's client must see env_file

    folder = planned.folder
    resume = bool(files.by_step(folder.checkpoints))
    if folder.is_run and not resume:  # it starts again, and what it had written is kept
        folder.path.rename(tempfile.mkdtemp(prefix="unfinished-", dir=folder.path.parent))
    try:
        launch(planned.config.model_copy(update={"output_dir": str(folder.path)}), resume=resume)
    except NothingToLearn as error:  # every group went flat, which is a result too
        if not folder.final.exists():
            raise
        print_warning(str(error))
