"""Finds the rubrics and parsers of a classic environment, which verifiers may have nested in groups."""

import math
from collections.abc import Iterator
from typing import Any

import verifiers as vf

from orchestrator.worker import patches


def members(environment: Any) -> list[Any]:
    """Returns the environments of an EnvGroup, or else the environment itself."""
    return environment.envs if isinstance(environment, vf.EnvGroup) else [environment]


def weights_range(environment: Any) -> tuple[float, float]:
    """Returns the lowest and the highest reward, if each function scores from 0 to 1."""
    lows = []
    highs = []
    for member in members(environment):
        weights = patches.reward_weights(member.rubric)
        lows.append(math.fsum(min(weight, 0) for weight in weights))
        highs.append(math.fsum(max(weight, 0) for weight in weights))
    return min(lows), max(highs)


class Parsers:
    """Answers questions about the parsers of an environment and of its rubrics."""

    def __init__(self, environment: Any) -> None:
        self._by_member: list[set[Any]] = []
        for member in members(environment):
            rubric_parsers = [rubric.parser for rubric in _scoring_rubrics(member)]
            self._by_member.append({member.parser, *rubric_parsers})

    def need_thinking(self) -> bool:
        """Returns whether any parser looks for the thinking block."""
        return any(_needs_thinking(parser) for parser in set().union(*self._by_member))

    def find_answer(self, completion: Any) -> bool:
        """Returns whether all the parsers find an answer. In an EnvGroup, those of any one member are enough."""
        return any(_all_find_answer(parsers, completion) for parsers in self._by_member)


def _with_nested(rubric: Any) -> Iterator[Any]:
    yield rubric
    if isinstance(rubric, vf.RubricGroup):
        for inner in rubric.rubrics:
            yield from _with_nested(inner)


def _scoring_rubrics(environment: Any) -> list[Any]:
    """Returns the rubrics that hold reward functions. A RubricGroup only adds up those within it."""
    return [rubric for rubric in _with_nested(environment.rubric) if not isinstance(rubric, vf.RubricGroup)]


def _needs_thinking(parser: Any) -> bool:
    if isinstance(parser, vf.ThinkParser):
        return True
    return isinstance(parser, vf.XMLParser) and "think" in parser.get_fields()


def _all_find_answer(parsers: set[Any], completion: Any) -> bool:
    try:
        return all(parser.parse_answer(completion) not in (None, "") for parser in parsers)
    except Exception:  # this only informs the diagnosis
        return False
