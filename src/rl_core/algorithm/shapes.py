"""An advantage and an annotation both give a rollout one number, one for each turn, or one for each token."""

import math
from collections.abc import Iterator
from typing import Any

from rl_core.messages import Group, Rollout

ByTurn = list[list[float]]  # for each turn of a rollout, one number for each sampled token


class WrongShape(ValueError):
    """A user's function has returned the wrong number of values, or one that is no finite number."""


def spread_over_group(given: Any, group: Group) -> list[ByTurn]:
    """Takes an entry for each rollout, and returns each one's number for every token."""
    entries = as_list(given, len(group.rollouts), "rollouts of a group")
    return [_spread_over_rollout(entry, rollout) for entry, rollout in zip(entries, group.rollouts, strict=True)]


def as_list(given: Any, length: int, of_what: str) -> list[Any]:
    """Returns a list, a generator or an array as a list, if it has that length."""
    entries = _plain(given)
    if not isinstance(entries, list):
        raise WrongShape(f"For the {length} {of_what} it gave {given!r:.100}, which is no list.")
    if len(entries) != length:
        raise WrongShape(f"For the {length} {of_what} it gave a list of {len(entries)}.")
    return entries


def _spread_over_rollout(given: Any, rollout: Rollout) -> ByTurn:
    turns = rollout.turns
    given = _plain(given)
    entries = as_list(given, len(turns), "turns of a rollout") if isinstance(given, list) else [given] * len(turns)
    return [_spread_over_turn(entry, len(turn.sampled_ids)) for entry, turn in zip(entries, turns, strict=True)]


def _spread_over_turn(given: Any, tokens: int) -> list[float]:
    given = _plain(given)
    if isinstance(given, list):
        return [_as_number(each) for each in as_list(given, tokens, "tokens of a turn")]
    return [_as_number(given)] * tokens


def _plain(given: Any) -> Any:
    if hasattr(given, "tolist"):  # NumPy's or torch's
        return given.tolist()
    return list(given) if isinstance(given, tuple | range | Iterator) else given


def _as_number(given: Any) -> float:
    if not hasattr(given, "__float__") or not math.isfinite(given):
        raise WrongShape(f"It gave {given!r:.100}, which is no finite number.")
    return float(given)
