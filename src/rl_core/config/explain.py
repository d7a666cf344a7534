"""This module turns validation errors into sentences that name the source, the key and the fix."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rl_core.config.keys import Key, all_fields, dotted, fields_under
from rl_core.config.sources import ConfigSource
from rl_core.errors import suggest

MAX_ERRORS = 10
MAX_VALUE_CHARACTERS = 80
REASON_BY_ERROR_TYPE = {
    "int_type": "it must be a whole number, without quotes",
    "float_type": "it must be a number, without quotes",
    "bool_type": "it must be true or false, without quotes",
    "string_type": "it must be a string, in quotes",
    "list_type": "it must be a list, in square brackets",
    "dict_type": "it must be a table, such as { name = 1 }",
    "string_too_short": "it must not be empty",
    "string_pattern_mismatch": "it must start with http:// or https://",
}
OTHER_TOOLS_KEYS = {
    "lr": "learning_rate",
    "trainer.optim": "learning_rate",
    "num_generations": "rollouts_per_example",
    "max_completion_length": "sampling.max_tokens",
}
EXAMPLE_BY_REQUIRED_KEY = {
    "model": 'model = "HuggingFaceTB/SmolLM2-135M-Instruct"',
    "env": 'an [[env]] table with id = "gsm8k"',
}


def explain(error: ValidationError, sources: Sequence[ConfigSource]) -> str:
    """Returns one line for each fault, which starts with the file, variable or flag that caused it."""
    lines = []
    for detail in error.errors()[:MAX_ERRORS]:
        lines.append(f"{source_of(_keys_at_fault(detail), sources)}: {_describe(detail)}")
    return "\n".join(lines)


def source_of(keys: Sequence[Key], sources: Sequence[ConfigSource]) -> str:
    """Names the sources that last set these keys. If none did, it names the last to set the table around them."""
    names = []
    for key in keys:
        name = _last_to_set(key, sources)
        if name and name not in names:
            names.append(name)
    if names:
        return " and ".join(names)
    enclosing_table = keys[0][:-1]
    if enclosing_table:
        return source_of([enclosing_table], sources)
    return sources[0].name if sources else "config"


def _keys_at_fault(detail: ErrorDetails) -> list[Key]:
    """A `conflict` lists several keys of the table at its location. Any other error is about its location."""
    conflicting = detail.get("ctx", {}).get("keys", ())
    if conflicting:
        return [(*detail["loc"], name) for name in conflicting]
    return [detail["loc"]]


def _last_to_set(key: Key, sources: Sequence[ConfigSource]) -> str | None:
    for source in reversed(sources):
        if _has_key(source.table, key):
            return source.name
    return None


def _has_key(value: Any, key: Key) -> bool:
    for part in map(str, key):
        if isinstance(value, list):
            value = {str(index): entry for index, entry in enumerate(value)}
        if not isinstance(value, dict) or part not in value:
            return False
        value = value[part]
    return True


def _describe(detail: ErrorDetails) -> str:
    error_type = detail["type"]
    location = detail["loc"]
    key = dotted(location)
    if error_type == "conflict":
        return f"{detail['msg']}."
    if error_type == "extra_forbidden":
        return f'unknown key "{key}". {_suggest_key(location)}'
    if error_type == "missing":
        return f'"{key}" is missing. Add {EXAMPLE_BY_REQUIRED_KEY.get(key, "it")}.'
    if key == "wandb" and detail["input"] is False:
        return "to turn W&B off, remove [wandb] from the config, or set WANDB_MODE=disabled."
    if key == "slurm.time":
        return 'write slurm.time in quotes, as "MINUTES", "HOURS:MM:SS" or "DAYS-HH:MM:SS".'
    if error_type == "string_pattern_mismatch" and location[-1] in ("version", "verifiers"):
        return f'{key} = {json.dumps(detail["input"])}: it must be the number of a release, such as "0.4.0".'
    if error_type == "model_type":
        return f'"{key}" must be a table, with keys from: {", ".join(fields_under(location))}.'
    if error_type == "list_type" and fields_under(location):
        return f'"{key}" is a list of tables. In a file write [[{key}]]; in a flag, --{key}.0.id NAME.'

    reason = REASON_BY_ERROR_TYPE.get(error_type)
    if reason is None:
        reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    value = json.dumps(detail["input"], default=str, ensure_ascii=False)
    return f"{key} = {value[:MAX_VALUE_CHARACTERS]}: {reason}."


def _suggest_key(unknown: Key) -> str:
    if dotted(unknown) in OTHER_TOOLS_KEYS:
        return f'Did you mean "{OTHER_TOOLS_KEYS[dotted(unknown)]}"?'
    *table, name = unknown
    # A key under the wrong table is as common as a misspelt one.
    for known, _ in sorted(all_fields(), key=lambda field: len(field[0])):
        if known == (name,):
            return f'"{name}" belongs at the top of the file, before any [table].'
        if known[-1] == name:
            return f'Did you mean "{dotted(known)}"?'
    return suggest(str(name), fields_under(table))
