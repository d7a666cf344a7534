"""The arguments of `rl compare`, and the runs that they ask for."""

import argparse
import hashlib
import json
import math
import re
import sys
import tempfile
import tomllib
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rl.compare.results import Arms, FinishedRun, arms_of, check_comparable, plot, summarise, table
from rl_core import files
from rl_core.config import Config
from rl_core.config.keys import flatten
from rl_core.config.load import apply_env_files, load_config
from rl_core.config.schema import Eval
from rl_core.errors import InputError, NothingToLearn
from rl_core.plugins import PluginKind, PluginSource, bind, declared_by, split_at_commas
from rl_core.run.folder import RunFolder

MAX_RUNS = 1000


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rl compare",
        usage="rl compare @ FILE --vary KEY=A,B [options] [--key value ...]\n       rl compare RUN RUN ... [options]",
        description="Trains each arm on the same seeds, or reads finished runs, and compares their eval reward. "
        "The same command continues after an interruption.",
        allow_abbrev=False,
    )
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help="several give every combination")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="runs of each arm; default 3")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="default: compare.png beside the runs that it trains")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def compare_command(arguments: list[str]) -> None:
    options, rest = _parser().parse_known_args(arguments)
    if options.vary:
        with redirect_stdout(sys.stderr):
            folder, arms = _train(*_configs(rest, options.vary, options.seeds))
        options.plot = options.plot or folder / "compare.png"
    elif not rest or any(word.startswith(("@", "--")) for word in rest):
        raise InputError("say what to vary, as in --vary loss.name=grpo,cispo, or name the folders of finished runs.")
    else:
        arms = arms_of([FinishedRun.read(each) for word in rest for each in _runs_in(Path(word).expanduser())])
    report = summarise(arms)
    print(json.dumps({"envs": report}, indent=2) if options.json else table(report))
    if options.plot:
        try:
            plot(arms, report, options.plot)
        except (OSError, ValueError) as error:
            raise InputError(f"--plot {options.plot}: {error}") from None
        print(f"plot: {options.plot}", file=sys.stderr)


def _runs_in(path: Path) -> list[Path]:
    """A comparison's folder stands for its finished runs."""
    finals = sorted(path.glob("[0-9]*-*/seed-*/final"), key=lambda each: (each.parts[-3].index("-"), each))
    return [final.parent for final in finals] or [path]


def _configs(base: list[str], varied: list[str], seeds: int) -> tuple[Path, dict[str, list[Config]]]:
    """Every run's config, checked before the first one starts, and the folder for them all."""
    axes = [_settings(text) for text in varied]
    count = seeds * math.prod(map(len, axes))
    if not 0 < count <= MAX_RUNS:
        raise InputError(f"--seeds times the arms must be from 1 to {MAX_RUNS:,} runs, not {count:,}.")
    arms: dict[str, list[Config]] = {}
    for settings in product(*axes):
        loaded, name = load_config([*base, *(f"--{setting}" for setting in settings)]), " ".join(settings)
        if loaded.blockers:
            raise InputError("\n".join(loaded.blockers))
        for notice in loaded.notices:
            print(f"warning: {notice}", file=sys.stderr)
        config = loaded.config
        if config.is_sft or config.slurm or config.machines:
            raise InputError(
                "rl compare trains by RL on this machine. Leave out [slurm] and machines, and add [[env]]."
            )
        config.eval = config.eval or Eval(interval=-(-config.max_steps // 4))
        if not config.eval_envs:
            raise InputError("a comparison needs evals, but eval.num_examples is 0.")
        if config.loss.live:
            raise InputError("a comparison needs each arm's loss to stay the same. Set --loss.live false.")
        while name in arms:
            name += " (again)"
        arms[name] = [config.model_copy(update={"seed": config.seed + n, "output_dir": None}) for n in range(seeds)]
    digest = hashlib.sha256("".join(runs[0].to_toml() for runs in arms.values()).encode()).hexdigest()[:8]
    return Path(config.output_dir or f"outputs/compare-{digest}").expanduser(), arms


def _settings(text: str) -> list[str]:
    key, _, values = text.partition("=")
    choices = split_at_commas(values)
    if len(choices) < 2:
        raise InputError(f"--vary {text}: give a key and two or more values, as in loss.name=grpo,cispo")
    if key.replace("-", "_") in ("seed", "output_dir"):
        raise InputError(f"--vary {text}: arms share their seeds and their folder. Use --seeds N and --output-dir DIR.")
    return [f"{key}={choice}" for choice in choices]


def _train(folder: Path, configs: dict[str, list[Config]]) -> tuple[Path, Arms]:
    """Seed by seed, so that an interrupted comparison has whole pairs."""
    sources, jobs = {name: _sources(runs[0]) for name, runs in configs.items()}, []
    for seed_configs in zip(*configs.values(), strict=True):
        for number, (name, config) in enumerate(zip(configs, seed_configs, strict=True), 1):
            label = re.sub(r"[^\w.=]+", "-", name).strip("-")[-100:]
            jobs.append((name, config, RunFolder(folder / f"{number}-{label}" / f"seed-{config.seed}")))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by a live comparison.") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from None
    arms: Arms = {name: {} for name in configs}
    with lock:
        for name, config, run in jobs:
            _check_finished(run, config, sources[name])
        for number, (name, config, run) in enumerate(jobs, 1):
            done = run.final.exists()
            print(f"run {number} of {len(jobs)}: {name}, seed {config.seed}" + ": already done" * done, flush=True)
            if not done:
                _check_unedited(sources[name])
                _launch(config, run)
                _check_finished(run, config, sources[name])
            arms[name][config.seed] = latest = FinishedRun.read(run.path)
            for env in latest.evals:  # now, and not after hours of further runs
                check_comparable([each for runs in arms.values() for each in runs.values() if env in each.evals], env)
    return folder, arms


def _sources(config: Config) -> dict[PluginSource, str]:
    """The text of the loss and of the advantage, once their args are known to fit."""
    found = {}

    def load(kind: PluginKind, name: str, args: dict[str, Any]) -> Callable[..., Any]:
        source = PluginSource.find(kind, name)
        found[source] = source.read()
        bind(kind, function := source.load(found[source]), args)
        return function

    declared = declared_by(load("loss", config.loss.name, config.loss.args))
    load("advantage", config.advantage.name or declared.advantage, config.advantage.args)
    return found


def _check_unedited(sources: dict[PluginSource, str]) -> None:
    for source, text in sources.items():
        if source.read() != text:
            raise InputError(
                f"{source.path} was edited during the comparison. Undo that and repeat the command to continue: "
                "each run's sources/ has the text that trained it."
            )


def _check_finished(run: RunFolder, config: Config, sources: dict[PluginSource, str]) -> None:
    """An old result must never stand in for other settings, or for a loss that has since been edited."""
    if not (run.final.exists() or files.by_step(run.checkpoints)):
        return
    old, new = (flatten(tomllib.loads(text)) for text in (run.config.read_text(encoding="utf-8"), config.to_toml()))
    changed = sorted(key for key in old | new if old.get(key) != new.get(key)) or [
        str(source.path) for source, text in sources.items() if text != run.source_at(source.kind, 1).read_text("utf-8")
    ]
    if changed:
        raise InputError(f"{run.path} was trained with another {' and '.join(changed)}. Choose a new --output-dir.")


def _launch(config: Config, run: RunFolder) -> None:
    apply_env_files(config.env_file)
    from rl.launch.launcher import launch  # late: the Hub's client must see env_file

    resume = bool(files.by_step(run.checkpoints))
    if run.is_run and not resume:  # it starts again, and what it had written is kept
        run.path.rename(tempfile.mkdtemp(prefix="unfinished-", dir=run.path.parent))
    try:
        launch(config.model_copy(update={"output_dir": str(run.path)}), resume=resume)
    except NothingToLearn as error:  # every group went flat, which is a result too
        if not run.final.exists():
            raise
        print(f"warning: {error}", file=sys.stderr)
