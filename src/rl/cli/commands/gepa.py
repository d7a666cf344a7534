"""`rl gepa` searches for a better system prompt, and changes no weights."""

from dataclasses import replace

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import NAME_OR_PATH
from rl.printing import print_warning
from rl_core.config.foreign import prime_rl, verifiers_gepa
from rl_core.config.load import merge_sources
from rl_core.config.sources import ConfigSource
from rl_core.errors import InputError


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
