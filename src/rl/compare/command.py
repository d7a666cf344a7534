"""The arguments of `rl compare`, and the runs that they ask for."""

import argparse
import hashlib
import json
import math
import re
import sys
import tempfile
import tomllib
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout

from rl.compare.results import Arms, Run, arms_of, flatten, plot, summarise, table
from rl_core.config import Config
from rl_core.config.load import apply_env_files, load_config
from rl_core.config.schema import Eval
from rl_core.errors import InputError, Stopped
from rl_core.functions import Source, bind
from rl_core.run_folder import RunFolder

MAX_RUNS = 1000


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rl compare",
        usage="rl compare @ FILE --vary KEY=A,B [options] [--key value ...]\n       rl compare RUN RUN ... [options]",
        description="Trains each arm on the same seeds, or reads finished runs, and compares their held-out reward. "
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
        arms = arms_of([Run.read(Path(word).expanduser()) for word in rest])
    report = summarise(arms)
    print(json.dumps({"envs": report}, indent=2) if options.json else table(report))
    if options.plot:
        try:
            plot(arms, report, options.plot)
        except (OSError, ValueError) as error:
            raise InputError(f"--plot {options.plot}: {error}") from None
        print(f"plot: {options.plot}", file=sys.stderr)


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
        config.eval = config.eval or Eval(interval=-(-config.max_steps // 4))
        if not config.eval_envs:
            raise InputError("a comparison needs held-out reward, but eval.num_examples is 0.")
        source = Source.find("loss", config.loss.name)
        bind("loss", source.load(source.read()), config.loss.args)
        while name in arms:
            name += " (again)"
        arms[name] = [config.model_copy(update={"seed": config.seed + n, "output_dir": None}) for n in range(seeds)]
    digest = hashlib.sha256("".join(runs[0].to_toml() for runs in arms.values()).encode()).hexdigest()[:8]
    return Path(config.output_dir or f"outputs/compare-{digest}").expanduser(), arms


def _settings(text: str) -> list[str]:
    key, _, values = text.partition("=")
    choices = [
        each.strip() for each in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", values)
    ]  # a list keeps its commas
    if len(choices) < 2:
        raise InputError(f"--vary {text}: give a key and two or more values, as in loss.name=grpo,cispo")
    if key.replace("-", "_") in ("seed", "output_dir"):
        raise InputError(f"--vary {text}: arms share their seeds and their folder. Use --seeds N and --output-dir DIR.")
    return [f"{key}={choice}" for choice in choices]


def _train(folder: Path, configs: dict[str, list[Config]]) -> tuple[Path, Arms]:
    """Seed by seed, so that an interrupted comparison has whole pairs."""
    jobs = []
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
    done = [_is_done(config, run) for _, config, run in jobs]
    arms: Arms = {name: {} for name in configs}
    with lock:
        for number, ((name, config, run), finished) in enumerate(zip(jobs, done, strict=True), 1):
            print(f"run {number} of {len(jobs)}: {name}, seed {config.seed}" + ": already done" * finished, flush=True)
            if not finished:
                _launch(config, run)
            arms[name][config.seed] = Run.read(run.path)
    return folder, arms


def _is_done(config: Config, run: RunFolder) -> bool:
    """An old result must never stand in for other settings, or for a loss that has since been edited."""
    if not run.final.exists():
        return False
    old, new = (flatten(tomllib.loads(text)) for text in (run.config.read_text(encoding="utf-8"), config.to_toml()))
    changed = sorted(key for key in old | new if old.get(key) != new.get(key))
    for kind, name in (("loss", config.loss.name), ("advantage", config.advantage.name or "")):
        if ":" in name and (source := Source.find(kind, name)).read() != run.source_at(kind, 1).read_text("utf-8"):  # type: ignore[arg-type]
            changed.append(str(source.path))
    if changed:
        raise InputError(f"{run.path} was trained with another {' and '.join(changed)}. Choose a new --output-dir.")
    return True


def _launch(config: Config, run: RunFolder) -> None:
    apply_env_files(config.env_file)
    from rl.launcher import launch  # late: the Hub's client must see env_file

    if run.stamp.exists():  # it starts again, and what it had written is kept
        run.path.rename(tempfile.mkdtemp(prefix="unfinished-", dir=run.path.parent))
    try:
        launch(config.model_copy(update={"output_dir": str(run.path)}))
    except Stopped as error:  # every group went flat, which is a result too
        if not run.final.exists():
            raise
        print(f"warning: {error}", file=sys.stderr)
