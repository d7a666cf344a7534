"""`rl config` prints the config that results from the files, the variables and the flags."""

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import json_option
from rl.printing import print_json, print_warning
from rl_core.config.load import merge_sources
from rl_core.secrets import by_name


@click.command(cls=ConfigCommand)
@json_option
def config_command(arguments: ConfigArguments, as_json: bool) -> None:
    """Prints the resolved config, without training."""
    loaded = merge_sources(arguments.sources())
    for notice in loaded.notices:
        print_warning(notice)
    for blocker in loaded.blockers:
        print_warning(f"{blocker} Training would be refused.")
    if as_json:
        print_json(by_name(loaded.config.model_dump(mode="json")))
    else:
        print(loaded.config.to_toml(), end="")
