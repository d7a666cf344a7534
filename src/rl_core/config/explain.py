"""Turns validation errors into sentences that name the source, the key and the cure."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rl_core.config.keys import Key, all_fields, dotted, fields_under
from rl_core.config.sources import ConfigSource
from rl_core.errors import suggest

MAX_ERRORS = 10
EXPECTED = {
    "int_type": "it must be a whole number, without quotes",
    "float_type": "it must be a number, without quotes",
    "bool_type": "it must be true or false, without quotes",
    "string_type": "it must be a string, in quotes",
    "list_type": "it must be a list, in square brackets",
    "dict_type": "it must be a table, such as { name = 1 }",
    "string_too_short": "it must not be empty",
    "string_pattern_mismatch": "it must start with http:// or https://",
}
EXAMPLES = {"model": 'model = "HuggingFaceTB/SmolLM2-135M-Instruct"', "env": 'an [[env]] table with id = "gsm8k"'}


def explain(error: ValidationError, sources: Sequence[ConfigSource]) -> str:
    lines = []
    for detail in error.errors()[:MAX_ERRORS]:
        keys = [(*detail["loc"], key) for key in detail.get("ctx", {}).get("keys", ())] or [detail["loc"]]
        lines.append(f"{source_of(keys, sources)}: {_sentence(detail)}")
    return "\n".join(lines)


def source_of(keys: Sequence[Key], sources: Sequence[ConfigSource]) -> str:
    """The sources that last set these keys; for a key that none set, the last to set a table around it."""

    def setter(key: Key) -> str | None:
        return next((source.name for source in reversed(sources) if _has(source.table, key)), None)

    names = [name for key in keys if (name := setter(key))]
    if not names and len(keys[0]) > 1:
        return source_of([keys[0][:-1]], sources)
    return " and ".join(dict.fromkeys(names)) or (sources[0].name if sources else "config")


def _has(value: Any, key: Key) -> bool:
    for part in map(str, key):
        table = {str(index): entry for index, entry in enumerate(value)} if isinstance(value, list) else value
        if not isinstance(table, dict) or part not in table:
            return False
        value = table[part]
    return True


def _sentence(detail: ErrorDetails) -> str:
    kind, key = detail["type"], dotted(detail["loc"])
    if kind == "conflict":
        return f"{detail['msg']}."
    if kind == "extra_forbidden":
        return f'unknown key "{key}". {_nearest(detail["loc"])}'
    if kind == "missing":
        return f'"{key}" is missing. Add {EXAMPLES.get(key, "it")}.'
    if key == "wandb" and detail["input"] is False:
        return "to turn W&B off, remove [wandb] from the config, or set WANDB_MODE=disabled."
    if key == "slurm.time":
        return 'write slurm.time in quotes, as "MINUTES", "HOURS:MM:SS" or "DAYS-HH:MM:SS".'
    if kind == "model_type":
        return f'"{key}" must be a table, with keys from: {", ".join(fields_under(detail["loc"]))}.'
    if kind == "list_type" and fields_under(detail["loc"]):
        return f'"{key}" is a list of tables. In a file write [[{key}]]; in a flag, --{key}.0.id NAME.'
    reason = EXPECTED.get(kind) or detail["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{key} = {json.dumps(detail['input'], default=str, ensure_ascii=False)[:80]}: {reason}."


def _nearest(key: Key) -> str:
    """A key under the wrong table is as common as a misspelt one."""
    if key == ("lr",):
        return 'Did you mean "learning_rate"?'
    for home, _ in all_fields():
        if home[-1] == key[-1] and len(home) == 1:
            return f'"{home[0]}" belongs at the top of the file, before any [table].'
        if home[-1] == key[-1]:
            return f'Did you mean "{dotted(home)}"?'
    return suggest(str(key[-1]), fields_under(key[:-1]))
