"""Writes the parts of `rl --help` that click does not: how settings are given, and every key of the schema."""

import json
import textwrap
from collections import defaultdict

from pydantic.fields import FieldInfo

from rl_core.config.keys import all_fields, dotted

DESCRIPTION = """\
Tercet trains language models with asynchronous reinforcement learning.

`rl @ FILE` trains on this machine, or submits a job if the config has [slurm].
"""
NOTES = """\
Exit status: 0 done, 1 failed while running, 2 bad input, 3 nothing to learn, 130 stopped.

For completion in bash, add this line to ~/.bashrc. For zsh, write zsh_source in ~/.zshrc.

  eval "$(_RL_COMPLETE=bash_source rl)"

Later files win over earlier ones, then RL_* variables, then flags. One key can be set in three ways:

  [sampling]
  max_tokens = 64        RL_SAMPLING__MAX_TOKENS=64        --sampling.max-tokens 64

A number picks an entry of a list: --env.0.args.data_dir DIR"""
DESCRIPTION_COLUMN = 38
LINE_WIDTH = 118


def describe_settings() -> str:
    """Returns the notes, followed by each table of the config with its keys."""
    lines_by_table = defaultdict(list)
    for key, field in all_fields():
        lines_by_table[key[:-1]].append(_describe_key(key[-1], field))
    sections = ["\n".join([_title(table), *lines]) for table, lines in lines_by_table.items()]
    return "\n\n".join([NOTES, *sections])


def _title(table: tuple[str, ...]) -> str:
    if not table:
        return "Top level"
    if table[-1] == "0":  # an entry of a list of tables
        return f"[[{dotted(table[:-1])}]]"
    return f"[{dotted(table)}]"


def _describe_key(name: str, field: FieldInfo) -> str:
    if field.is_required():
        heading = f"{name} (required)"
    elif field.default in (None, [], {}):
        heading = name
    else:
        heading = f"{name} = {json.dumps(field.default, default=str)}"
    return textwrap.fill(
        field.description or "",
        LINE_WIDTH,
        initial_indent=f"  {heading}  ".ljust(DESCRIPTION_COLUMN),
        subsequent_indent=" " * DESCRIPTION_COLUMN,
    )
