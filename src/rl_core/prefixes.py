"""Finds the prefix that two sequences share. An environment's worker uses this too, so it needs no other package."""

from collections.abc import Sequence


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Counts the leading items that are equal in both sequences."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # the common case, at the speed of C
        return shorter
    return next(position for position in range(shorter) if first[position] != second[position])
