"""Defines the options and the types that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]

# These make the shell complete file names. They check nothing, since each command explains a wrong path itself.
PATH = click.Path(readable=False, path_type=Path)
NAME_OR_PATH = click.Path(readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def combined(*options: Decorator) -> Decorator:
    """Returns one decorator that adds all these options, in this order."""

    def add_options(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
        return function

    return add_options


def start_options(*, hide: tuple[str, ...] = ()) -> Decorator:
    """Adds --dry-run, --resume and --resume-if-any. A command hides the ones that it takes only to refuse them."""
    return combined(
        click.option(
            "--dry-run",
            is_flag=True,
            hidden="--dry-run" in hide,
            help="Start everything, score a few rollouts, and train nothing.",
        ),
        click.option(
            "--resume",
            is_flag=False,
            flag_value="",  # so it is None when absent, and "" when it names no run
            type=NAME_OR_PATH,
            metavar="[RUN]",
            help="Continue from the newest checkpoint of RUN, or of the run that the config describes.",
        ),
        click.option(
            "--resume-if-any",
            is_flag=True,
            hidden="--resume-if-any" in hide,
            help="Continue if output_dir holds a run, and otherwise begin.",
        ),
    )
