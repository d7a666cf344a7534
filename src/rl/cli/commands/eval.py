"""These commands change no weights. `rl eval` measures models, and `rl gepa` searches for a better system prompt."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import msgspec

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import NAME_OR_PATH, json_option
from rl.eval.request import EvalRequest
from rl.printing import format_table, print_json, print_warning
from rl_core.config import Config
from rl_core.config.foreign import prime_rl, verifiers_gepa
from rl_core.config.load import merge_sources
from rl_core.config.sources import ConfigSource
from rl_core.errors import InputError, RunError
from rl_core.run.history import EvalRecord


@click.command(cls=ConfigCommand)
@click.argument("env", required=False, type=NAME_OR_PATH)
@click.option(
    "-m",
    "--model",
    "models",
    multiple=True,
    type=NAME_OR_PATH,
    metavar="MODEL",
    help="A model, an adapter, a run, or a name in endpoints.toml. It may be repeated.",
)
@click.option("-n", "--num-examples", type=int, default=32, metavar="N", help="-1 takes all. Default: 32.")
@click.option("-r", "--rollouts-per-example", type=int, metavar="N", help="Default: the config's, or 8.")
@click.option("-b", "--base-url", metavar="URL", help="An OpenAI-compatible endpoint. -m then names its models.")
@click.option("-k", "--api-key-var", default="", metavar="NAME", help="The variable that holds the endpoint's key.")
@click.option(
    "--split",
    type=click.Choice(["eval", "train"]),
    default="eval",
    help="Whose examples to take. Rollouts for `rl sft` need train. Default: eval.",
)
@click.option(
    "--output-dir", type=NAME_OR_PATH, metavar="DIR", help="Default: a new folder under outputs/, never the config's."
)
@json_option
def eval_command(arguments: ConfigArguments, env: str | None, as_json: bool, **options: Any) -> None:
    """Measures models on ENV, or on all the environments of a config, and says whether RL can learn."""
    request = EvalRequest(**options)
    config = _load_config(arguments, env, request.models)
    from rl.eval.evaluate import evaluate_models  # late: a bad config is refused at once

    reports, folder = evaluate_models(config, request, progress_on_stderr=as_json)
    if as_json:
        print_json(reports)
    elif len(reports) > 1:
        print("\n" + _format_reports(reports))
    _refuse_broken(reports, folder)


def _load_config(arguments: ConfigArguments, env: str | None, models: tuple[str, ...]) -> Config:
    if env and env.endswith(".toml"):
        raise InputError(f"write: rl eval @ {env}")
    if env:
        arguments = arguments.with_default("env.0.id", env)
    if not arguments or not (models or arguments.files):
        raise InputError("name an environment and a model, as in: rl eval gsm8k -m MODEL. Or: rl eval @ FILE")
    if models:
        if arguments.flag_value("start_from") is not None:
            raise InputError("--start-from is for training. Name the adapter or the run with -m.")
        arguments = arguments.overridden("model", models[0])
    loaded = merge_sources(arguments.sources())  # what would block training, such as a missing loss, does no harm here
    for notice in loaded.notices:
        print_warning(notice)
    return loaded.config


def _refuse_broken(reports: list[dict[str, Any]], folder: Path) -> None:
    from rl.launch.summary import shown  # late: completion need not wait for it

    for report in reports:
        if report["verdict"] == "broken":
            raise RunError(
                f'the eval of "{report["env"]}" is broken. The tracebacks are in logs/ under {shown(folder)}'
            )


def _format_reports(reports: list[dict[str, Any]]) -> str:
    rows = [["model", "env", "reward", "95%", "verdict", ""]]
    first_by_env: dict[str, EvalRecord] = {}
    for report in reports:
        record = msgspec.convert(report, EvalRecord)
        first = first_by_env.setdefault(record.env, record)
        reward = interval = "-"
        if record.reward is not None:
            low, high = report["interval"]
            reward = f"{record.reward:.3f}"
            interval = f"{low:.2f} to {high:.2f}"
        rows.append([report["model"], record.env, reward, interval, record.verdict or "-", _caveat(record, first)])
    return format_table(rows)


def _caveat(record: EvalRecord, first: EvalRecord) -> str:
    """Says why an eval cannot be compared with the first one of its environment, if it cannot."""
    if record.flaw:
        return f"not comparable: {record.flaw}"
    if not record.is_same_test(first):
        return "not comparable: on other examples"
    return ""


@click.command(cls=ConfigCommand)
@click.argument("env", required=False, type=NAME_OR_PATH)
@click.option("-m", "--model", type=NAME_OR_PATH, help="A model, an adapter, a run, or a name in endpoints.toml.")
@click.option("-M", "--reflection-model", metavar="NAME", help="A name in endpoints.toml. Default: the model itself.")
@click.option("--output-dir", type=NAME_OR_PATH, metavar="DIR", help="Default: a new folder under outputs/.")
def gepa_command(
    arguments: ConfigArguments, env: str | None, model: str | None, reflection_model: str | None, output_dir: str | None
) -> None:
    """Improves the system prompt of ENV, or of a config's environments, and scores it on unseen examples."""
    if env and env.endswith(".toml"):
        raise InputError(f"write: rl gepa @ {env}")
    if not (arguments.files or (env and model)):
        raise InputError("name an environment and a model, as in: rl gepa gsm8k -m MODEL. Or: rl gepa @ FILE")
    for key, value in {"env.0.id": env, "model": model, "gepa.reflection-model": reflection_model}.items():
        if value:
            arguments = arguments.overridden(key, value)
    loaded = merge_sources([_in_our_spelling(source) for source in arguments.sources()])
    for notice in loaded.notices:
        print_warning(notice)
    from rl.eval.prompt_search import search_prompt  # late: a bad config is refused at once

    search_prompt(loaded.config.model_copy(update={"start_from": None} if model else {}), output_dir)


def _in_our_spelling(source: ConfigSource) -> ConfigSource:
    if not source.is_file or prime_rl.is_prime_rl(source.table):
        return source
    table, ignored = verifiers_gepa.translate(source.table, source.folder)
    if ignored:
        print_warning(f"{source.name}: these keys of verifiers are ignored: {', '.join(ignored)}.")
    return replace(source, table=table)
