"""Reads a loss as it is named on the command line, such as "grpo,clip_high=0.28"."""

import tomllib
from typing import Any

from rl_core.errors import InputError
from rl_core.plugins import split_at_commas


def parse_loss(text: str) -> tuple[str, dict[str, Any]]:
    """Returns the loss's name and its args."""
    name, *pairs = split_at_commas(text) or [""]
    args = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f'"{text}": write each arg after a comma, as in grpo,clip_high=0.28')
        args[key] = _parse_value(value)
    return name, args


def _parse_value(text: str) -> Any:
    """Returns the TOML value that the text spells, or else the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
