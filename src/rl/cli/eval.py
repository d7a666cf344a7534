"""`rl eval`: models, adapters or an endpoint play some environments, and each gets a report."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from rl.cli.endpoints import find_target
from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_machine
from rl.doctor.preflight import check_interpreters
from rl.launch.evaluation import evaluate_model
from rl.launch.summary import shown
from rl.models.bases import base_name
from rl.models.find_weights import as_adapter, find_weights, inherited_split_rule
from rl.planning.devices import find_machine
from rl_core.config import Config
from rl_core.config.load import apply_env_files, load_config, with_secrets
from rl_core.config.schema import Eval, EvalEnv
from rl_core.errors import InputError, RunError
from rl_core.launch import EvalTask
from rl_core.run import history
from rl_core.run.folder import RunFolder, new_folder


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rl eval",
        usage="rl eval (ENV | @ FILE) [options] [--key value ...]",
        description="Measures models on an environment, or on all those of a config, and says whether RL can learn.",
        epilog="Any setting of rl --help is a flag here too, as in --sampling.max-tokens 256 or --env.0.args.size 5.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-m", "--model", action="append", help="a model, adapter, run, or name in endpoints.toml; may repeat")
    add("-n", "--num-examples", type=int, default=32, metavar="N", help="examples; -1 for all (default: 32)")
    add("-r", "--rollouts-per-example", type=int, metavar="N", help="default: the config's, or 8")
    add("-b", "--base-url", metavar="URL", help="an OpenAI-compatible endpoint; -m then names its models")
    add("-k", "--api-key-var", default="", metavar="NAME", help="the variable that holds the endpoint's key")
    add("--split", choices=["eval", "train"], default="eval", help="whose examples. `rl sft` needs train")
    add("--output-dir", metavar="DIR", help="default: a new folder under outputs/, never the config's")
    add("--json", action="store_true", help="print the reports as JSON")
    return parser


def evaluate(arguments: list[str]) -> None:
    options, config = _read(arguments)
    names = options.model or [config.start_from or config.model]
    targets = [find_target(name, options.base_url, options.api_key_var) for name in names]
    if not all(each.url for each in targets):  # before any download
        enforce(check_machine(config, find_machine(), "inference"), RunConsole(stderr=options.json).warn)
    found = [None if each.url else find_weights(each.model) for each in targets]  # all, before the first long run
    adapters = [as_adapter(folder) if folder else None for folder in found]
    root = Path(options.output_dir).expanduser() if options.output_dir else new_folder(config, "eval-")
    reports = []
    for at, (name, target, weights, adapter) in enumerate(zip(names, targets, found, adapters, strict=True), 1):
        whole = str(weights) if weights and RunFolder(Path(target.model).expanduser()).is_run else target.model
        folder = root / str(at) if len(names) > 1 else root
        own = config.model_copy(update={"model": base_name(adapter) if adapter else whole, "output_dir": str(folder)})
        split_rule = inherited_split_rule([weights, *found])  # a model from no run is scored on the same rows
        task = EvalTask(options.split, endpoint=target.url, api_key_var=target.api_key_var)
        rows = evaluate_model(own, adapter, task, split_rule, RunConsole(stderr=options.json))
        reports += [{"model": name} | row for row in rows]
    if options.json:
        print(json.dumps(reports, indent=2))
    elif len(reports) > 1:
        print("\n" + _table(reports))
    if broken := [report["env"] for report in reports if report["verdict"] == "broken"]:
        raise RunError(f'the eval of "{broken[0]}" is broken. The tracebacks are in logs/ under {shown(root)}')


def _read(arguments: list[str]) -> tuple[argparse.Namespace, Config]:
    """The config's [eval] becomes just what was asked for."""
    options, rest = _parser().parse_known_args(arguments)
    if rest and not rest[0].startswith(("@", "-")):
        if rest[0].endswith(".toml"):
            raise InputError(f"write: rl eval @ {rest[0]}")
        rest = ["--env.0.id", *rest]
    if not rest or not (options.model or any(word.startswith("@") for word in rest)):
        raise InputError("name an environment and a model, as in: rl eval gsm8k -m MODEL. Or: rl eval @ FILE")
    loaded = load_config([*rest, *(["--model", options.model[0]] if options.model else [])])
    config = loaded.config
    if options.model and any(word.replace("_", "-").startswith("--start-from") for word in rest):
        raise InputError("--start-from is for training. Name the adapter or the run with -m.")
    if config.is_sft:
        raise InputError("this config has no [[env]] to evaluate on. Name one, as in: rl eval ENV -m MODEL")
    for notice in loaded.notices:
        print(f"warning: {notice}", file=sys.stderr)
    apply_env_files(config.env_file)
    check_interpreters(config := with_secrets(config))

    rollouts = config.rollouts_per_example if options.rollouts_per_example is None else options.rollouts_per_example
    if options.num_examples < -1 or options.num_examples == 0 or not 1 <= rollouts <= 4096:
        raise InputError("-n must be 1 or more, or -1 for all, and -r from 1 to 4096.")
    envs = [EvalEnv(**env.model_dump()) for env in config.env]
    for held_out in config.eval_envs if options.split == "eval" else []:
        if all(held_out.source != env.source for env in envs):
            name = held_out.label + "-held-out" * any(held_out.label == env.label for env in envs)
            envs.append(EvalEnv(**held_out.source, name=name, timeout=held_out.timeout, time_limit=held_out.time_limit))
    # A verdict is about training, so groups are sampled as in training.
    sampling = config.eval.sampling if config.eval and rollouts == 1 else None
    asked = Eval(num_examples=options.num_examples, rollouts_per_example=rollouts, sampling=sampling, env=envs)
    lora = config.lora.model_copy(update={"enabled": True})  # the server's weights stay as they are
    return options, config.model_copy(update={"eval": asked, "wandb": None, "lora": lora})


def _table(reports: list[dict[str, Any]]) -> str:
    rows = [["model", "env", "reward", "95%", "verdict", ""]]
    for each in reports:
        scores = (
            ["-", "-"]
            if each["reward"] is None
            else [f"{each['reward']:.3f}", "{:.2f} to {:.2f}".format(*each["interval"])]
        )
        first = next(other for other in reports if other["env"] == each["env"])
        record, first_record = (msgspec.convert(report, history.EvalRecord) for report in (each, first))
        note = record.flaw or ("" if record.is_same_test(first_record) else "on other examples")
        rows.append([each["model"], each["env"], *scores, each["verdict"] or "-", note and f"not comparable: {note}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
