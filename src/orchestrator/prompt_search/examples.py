"""This module divides an environment's examples into three sets: to reflect on, to choose by, and to test with."""

import random
from typing import NamedTuple

from orchestrator.envs.client import EnvClient
from orchestrator.envs.pool import EnvEval, example_hashes
from orchestrator.evals.plan import EvalPlan
from rl_core.config.gepa import Gepa
from rl_core.errors import InputError


class SearchExample(NamedTuple):
    environment: EnvClient
    row: int  # of its training examples


class Division(NamedTuple):
    train: list[SearchExample]
    validation: list[SearchExample]
    test: EvalPlan


def divide(environment: EnvClient, held_out: EnvEval | None, settings: Gepa, seed: int) -> Division:
    """The test is of the environment's eval examples. If it has none, it is of training examples that are set aside."""
    hashes = example_hashes(environment, "train").tolist()
    rows = list({example_hash: row for row, example_hash in enumerate(hashes)}.values())  # one of any duplicates
    random.Random(seed).shuffle(rows)
    wanted = [settings.num_train, settings.num_val, 0 if held_out else settings.num_test]
    if len(rows) < (2 if held_out else 3):
        raise InputError(
            f'env "{environment.label}" has {len(rows)} different examples, which is too few to search with.'
        )

    scale = min(1, len(rows) / sum(wanted))
    validation_size, test_size = (min(count, max(1, int(count * scale))) for count in wanted[1:])
    test_rows = rows[:test_size]
    validation_rows = rows[test_size : test_size + validation_size]
    train_rows = rows[test_size + validation_size :][: settings.num_train]
    if held_out:
        test = EvalPlan(environment.label, environment, "eval", settings.num_test, 1, True, held_out.skipped_rows)
    else:
        others = frozenset(range(len(hashes))) - set(test_rows)
        test = EvalPlan(environment.label, environment, "train", test_size, 1, True, others)
    train, validation = ([SearchExample(environment, row) for row in part] for part in (train_rows, validation_rows))
    return Division(train, validation, test)
