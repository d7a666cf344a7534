"""The order of examples: environments in proportion to their weights, each shuffled afresh for every pass."""

import random
from collections.abc import Iterator, Sequence
from itertools import count


def example_stream(sizes: Sequence[int], weights: Sequence[float], seed: int) -> Iterator[tuple[int, int]]:
    """Endless (environment, row) pairs."""
    rows = [_shuffled(size, f"{seed}/{env}") for env, size in enumerate(sizes)]
    taken = [0] * len(sizes)
    while True:
        env = min(range(len(sizes)), key=lambda env: (taken[env] + 0.5) / weights[env])
        taken[env] += 1
        yield env, next(rows[env])


def _shuffled(size: int, seed: str) -> Iterator[int]:
    for epoch in count():
        yield from random.Random(f"{seed}/{epoch}").sample(range(size), size)
