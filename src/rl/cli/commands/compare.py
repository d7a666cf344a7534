"""`rl compare` trains several settings on the same seeds, or reads finished runs, and compares their eval reward."""

import hashlib
import math
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import product
from pathlib import Path

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import PATH, json_option
from rl.compare.plot import plot_comparison
from rl.compare.report import summarise
from rl.compare.runs import read_arms
from rl.compare.text import format_comparison
from rl.compare.training import configs_by_seed, train_arms
from rl.config_loading import load_or_refuse
from rl.printing import print_json
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.plugins import split_at_commas

MAX_RUNS = 1000


@click.command(cls=ConfigCommand)
@click.argument("runs", metavar="[RUN ...]", nargs=-1, type=PATH)
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="The values to try. Several give every combination.")
@click.option("--seeds", type=int, default=3, metavar="N", help="The number of runs of each arm. Default: 3.")
@click.option("--reach", type=float, metavar="REWARD", help="Count the tokens to it. Default: 80% of an arm's gain.")
@click.option("--plot", type=PATH, metavar="FILE", help="Default: compare.png beside the runs that it trains.")
@json_option
def compare_command(
    arguments: ConfigArguments,
    runs: tuple[Path, ...],
    vary: tuple[str, ...],
    seeds: int,
    reach: float | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Trains each arm of --vary on the same seeds, or reads finished RUNs, and compares their eval reward.

    It judges by the whole curve, by the last eval, and by the sampled tokens that an arm takes to reach a reward.
    The same command continues after an interruption.
    """
    if reach is not None and not math.isfinite(reach):
        raise InputError(f"--reach {reach}: give a finite reward, as in --reach 0.8")
    if vary and runs:
        raise InputError(f'unexpected argument "{runs[0]}". With --vary, name a config: rl compare @ FILE --vary ...')
    if vary:
        folder, configs = _plan_runs(arguments, vary, seeds)
        with redirect_stdout(sys.stderr):  # stdout is for the result
            arms = train_arms(folder, configs)
        plot = plot or folder / "compare.png"
    elif runs and not arguments:
        arms = read_arms([path.expanduser() for path in runs])
    else:
        raise InputError("say what to vary, as in --vary loss.name=grpo,cispo, or name the folders of finished runs.")

    comparison = summarise(arms, reach)
    if as_json:
        print_json({"envs": {env: [asdict(arm) for arm in results] for env, results in comparison.items()}})
    else:
        print(format_comparison(comparison))
    if plot:
        try:
            plot_comparison(comparison, plot)
        except (OSError, ValueError) as error:
            raise InputError(f"--plot {plot}: {error}") from None
        print(f"plot: {plot}", file=sys.stderr)


def _plan_runs(arguments: ConfigArguments, vary: tuple[str, ...], seeds: int) -> tuple[Path, dict[str, list[Config]]]:
    """Returns the comparison's folder, and each arm's config for each seed. All are checked before any run starts."""
    axes = [_parse_axis(text) for text in vary]
    run_count = seeds * math.prod(map(len, axes))
    if not 0 < run_count <= MAX_RUNS:
        raise InputError(f"--seeds times the arms must be from 1 to {MAX_RUNS:,} runs, not {run_count:,}.")

    configs: dict[str, list[Config]] = {}
    for settings in product(*axes):
        arm_arguments = arguments
        for key, value in settings:
            arm_arguments = arm_arguments.overridden(key, value)
        config = load_or_refuse(arm_arguments.sources())
        name = " ".join(f"{key}={value}" for key, value in settings)
        while name in configs:
            name += " (again)"
        configs[name] = configs_by_seed(config, seeds)

    # The default folder depends on the settings alone, so that the same command finds it again.
    all_settings = "".join(arm[0].to_toml() for arm in configs.values())
    digest = hashlib.sha256(all_settings.encode()).hexdigest()[:8]
    folder = Path(config.output_dir or f"outputs/compare-{digest}").expanduser()
    return folder, configs


def _parse_axis(text: str) -> list[tuple[str, str]]:
    """Returns the key and the value of each setting that "KEY=A,B" names."""
    key, _, listed = text.partition("=")
    values = split_at_commas(listed)
    if len(values) < 2:
        raise InputError(f"--vary {text}: give a key and two or more values, as in loss.name=grpo,cispo")
    if key.replace("-", "_") in ("seed", "output_dir"):
        raise InputError(f"--vary {text}: arms share their seeds and their folder. Use --seeds N and --output-dir DIR.")
    return [(key, value) for value in values]
