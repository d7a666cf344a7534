"""`rl loss`: its arguments, and what it prints."""

import argparse
import gc
import sys
import textwrap
import tomllib
from contextlib import suppress
from dataclasses import replace
from math import isclose
from pathlib import Path
from typing import Any

import msgspec

from rl_core.config import Config
from rl_core.config.schema import Loss
from rl_core.errors import InputError
from rl_core.plugins import PluginSource, split_at_commas
from rl_core.run import history
from rl_core.run.folder import RunFolder
from trainer.lab.replay import cosine, most_different, replay
from trainer.losses.builtin import grpo
from trainer.losses.check import RUNS, check
from trainer.losses.objective import Objective
from trainer.token_batch import TokenBatch

TRAINED = "trained"
NAME = "built in, file.py:function or module:function. Args follow after commas, as in grpo,clip_high=0.28"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rl loss", description="Tries losses, with no model and no GPU.")
    commands = parser.add_subparsers(required=True)
    one = commands.add_parser("check", help="test a loss for common faults; exit status 1 if it has one")
    one.add_argument("name", metavar="NAME", help=NAME)
    one.add_argument("--plot", type=Path, metavar="FILE", help="draw gradient against ratio, beside GRPO's")
    two = commands.add_parser("replay", help="apply one or two losses to a step that a run recorded")
    two.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    two.add_argument("--step", type=int, metavar="N", help="default: the last")
    two.add_argument("--loss", action="append", metavar="NAME", help=f'{NAME}. Default: "{TRAINED}", the step\'s own')
    for command, function in ((one, check_command), (two, replay_command)):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(command=function)
    return parser


def _split(text: str) -> tuple[str, dict[str, Any]]:
    name, *pairs = split_at_commas(text) or [""]
    args = {}
    for key, equals, value in (pair.partition("=") for pair in pairs):
        if not equals:
            raise InputError(f'"{text}": write each arg after a comma, as in grpo,clip_high=0.28')
        args[key] = value
        with suppress(tomllib.TOMLDecodeError):
            args[key] = tomllib.loads(f"value = {value}")["value"]
    return name, args


def check_command(options: argparse.Namespace) -> int:
    name, args = _split(options.name)
    source = PluginSource.find("loss", name)
    faults = check(function := source.load(source.read()), args)
    passed, objective = not any(faults.values()), Objective(function, Loss(args=args), 1)
    if options.json:
        rules = [{"rule": rule, "passed": not fault, "fault": fault or None} for rule, fault in faults.items()]
        print(msgspec.json.encode({"loss": options.name, "passed": passed, "checks": rules}).decode())
    else:
        print(f"{options.name}: {objective.describe()}")
        for rule, fault in faults.items():
            print(f"FAILED  {rule}\n{textwrap.indent(fault, ' ' * 10)}" if fault else f"ok      {rule}")
    if options.plot and not faults[RUNS]:
        from trainer.lab.plot import plot

        try:
            plot({options.name: objective, "grpo": Objective(grpo, Loss(), 1)}, options.plot)
        except (OSError, ValueError) as error:
            raise InputError(f"--plot {options.plot}: {error}") from None
    return int(not passed)


def replay_command(options: argparse.Namespace) -> int:
    folder, names = RunFolder(options.run), options.loss or [TRAINED]
    if len(names) > 2:
        raise InputError("name one or two losses.")
    if not folder.is_run:
        raise InputError(f"{folder.path} is not a run folder: it has no run.json.")
    config = Config.model_validate(tomllib.loads(folder.config.read_text(encoding="utf-8")))
    tokens = TokenBatch.load(folder.tokens, options.step)
    objectives = [_objective(name, config, folder, tokens.step) for name in names]
    replays = [replay(tokens, objective) for objective in objectives]
    for name, objective, each in zip(names, objectives, replays, strict=True):
        if name == TRAINED:
            each.warnings += _against_the_log(each.loss, folder, tokens.step)
        elif not config.advantage.name:
            with suppress(InputError):  # the run's own loss may no longer load
                recorded = _objective(TRAINED, config, folder, tokens.step).declared.advantage
                if (wanted := objective.declared.advantage) != recorded:
                    each.warnings.append(
                        f'it would train on "{wanted}" advantages, but "{recorded}" ones were recorded.'
                    )
    losses = [
        {"name": name, "loss": each.loss, "clipped": each.metrics.get("clipped"), "warnings": each.warnings}
        | {"metrics": each.metrics, "gradient_norm": each.gradient.norm().item()}
        for name, each in zip(names, replays, strict=True)
    ]
    report: dict[str, Any] = {"step": tokens.step, "losses": losses}
    if len(replays) == 2:
        report |= {"cosine": cosine(*replays), "tokens": _with_text(most_different(tokens, *replays), config.model)}
    print(msgspec.json.encode(report).decode() if options.json else _text(report))
    return 0


def _against_the_log(loss: float, folder: RunFolder, step: int) -> list[str]:
    return [
        f"the run logged {row['loss']:.6g}. The loss keeps state or is random, or a file that it imports has changed."
        for row in history.steps(folder)
        if row["step"] == step
        and row["loss"] is not None
        and not isclose(row["loss"], loss, rel_tol=1e-3, abs_tol=1e-6)
    ]


def _objective(text: str, config: Config, folder: RunFolder, step: int) -> Objective:
    """As if the run had named this loss, with its other [loss] settings unchanged."""
    name, args = _split(text)
    if name == TRAINED:
        function = config.loss.name.rpartition(":")[2]
        source = PluginSource("loss", folder.source_at("loss", step), function)
        with suppress(InputError):  # the original's neighbours may be gone, and are not always needed
            original = PluginSource.find("loss", config.loss.name)
            source = replace(source, package=original.package)
            sys.path.append(str(original.path.parent))
    else:
        source = PluginSource.find("loss", name)
    own = config.loss.args if name in (TRAINED, config.loss.name) else {}
    settings = config.loss.model_copy(update={"args": own | args})
    return Objective(source.load(source.read()), settings, config.sampling.max_tokens)


def _with_text(rows: list[dict[str, Any]], model: str) -> list[dict[str, Any]]:
    from transformers import AutoTokenizer

    try:
        decode = AutoTokenizer.from_pretrained(
            Path(model).expanduser().as_posix(), local_files_only=True, trust_remote_code=False
        ).decode
    except (OSError, ValueError):
        print(
            f'warning: the tokenizer of "{model}" is not on this machine, so tokens are shown as ids.', file=sys.stderr
        )
        decode = str
    return [row | {"before": decode(row["ids"][:-1]), "text": decode(row["ids"][-1:])} for row in rows]


def _text(report: dict[str, Any]) -> str:
    lines, width = [f"step {report['step']}"], max(len(each["name"]) for each in report["losses"])
    for each in report["losses"]:
        figures = {"loss": each["loss"], "token gradient's norm": each["gradient_norm"]} | each["metrics"]
        lines.append(f"{each['name']:{width}}  " + "  ".join(f"{name} {value:.6g}" for name, value in figures.items()))
        lines += [f"  warning: {text}" for text in each["warnings"]]
    if "cosine" in report:
        value = "none, since one is 0" if report["cosine"] is None else f"{report['cosine']:.4f}"
        lines.append(f"\ncosine between the token gradients: {value}")
    if report.get("tokens"):
        lines.append(f"\n{'rollout':>7}{'advantage':>11}{'ratio':>8}{'first':>12}{'second':>12}  token, after its text")
        for row in report["tokens"]:
            numbers = f"{row['rollout']:7}{row['advantage']:11.3f}{row['ratio']:8.3f}"
            gradients = "".join(f"{each:12.3g}" for each in row["gradients"])
            lines.append(f"{numbers}{gradients}  {row['before']!r} -> {row['text']!r}")
    return "\n".join(lines)


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    arguments = _parser().parse_args()
    try:
        sys.exit(arguments.command(arguments))
    except InputError as caught:
        print(f"error: {caught}", file=sys.stderr)
        sys.exit(2)
