import heapq
import random

import pytest

from orchestrator.schedule import Schedule
from support.batches import group_of


def simulate(size, steps, staleness, duration, train_seconds=1.0, fails=lambda: False):
    """Simulates a run on a made-up clock. Returns the batches, the groups that were scored, and the time it took."""
    schedule, events, batches, scored = Schedule(size, steps, staleness), [], [], []
    now = trainer_free = version = 0
    while version < steps:
        while batch := schedule.take_batch(version):
            batches.append(batch)
            trainer_free = max(now, trainer_free) + train_seconds
            heapq.heappush(events, (trainer_free, -batch.step, None, None))
        for ticket in schedule.admit(version):
            group = group_of() if fails() else group_of(0, 1, version=version)
            group.example_id = ticket.number
            if group.rollouts:
                scored.append(ticket.number)
            heapq.heappush(events, (now + duration(ticket.number), ticket.number, ticket, group))
        now, _, ticket, group = heapq.heappop(events)  # an empty heap would be a deadlock
        if ticket:
            schedule.finish(ticket, group if group.rollouts else None)
        else:
            version += 1
    return batches, scored, now


@pytest.mark.parametrize("seed", range(200))
def test_the_bound_holds_and_every_scored_group_trains_once(seed):
    rng = random.Random(seed)
    size, steps, staleness = rng.randint(1, 5), rng.randint(1, 15), rng.randint(0, 4)
    batches, scored, _ = simulate(
        size,
        steps,
        staleness,
        duration=lambda _: rng.random() * rng.choice([1, 1, 1, 50]),
        train_seconds=rng.choice([0.01, 1, 10]),
        fails=lambda: rng.random() < 0.2,
    )
    assert [(batch.step, len(batch.groups)) for batch in batches] == [(n + 1, size) for n in range(steps)]
    assert sorted(group.example_id for batch in batches for group in batch.groups) == scored
    lags = [batch.step - 1 - group.rollouts[0].turns[0].version for batch in batches for group in batch.groups]
    assert 0 <= min(lags) <= max(lags) <= staleness


def test_a_slow_group_is_overtaken_until_its_last_step_which_waits():
    batches, _, _ = simulate(2, 5, 2, lambda number: 50 if number == 0 else 1)
    assert [[group.example_id for group in batch.groups] for batch in batches][:3] == [[1, 2], [3, 4], [0, 5]]


def test_staleness_hides_sampling_behind_training():
    assert [simulate(2, 10, staleness, lambda _: 1)[2] for staleness in (0, 1)] == [20, 11]
