import random
from collections import Counter

import msgspec
import pytest

from orchestrator.rollouts.example_sampler import EnvProgress, ExampleSampler
from orchestrator.rollouts.groups import DataPosition
from rl_core.config import Buffer
from support.batches import group_of


def draws(examples, count):
    return [examples.draw() for _ in range(count)]


def test_each_epoch_has_every_example_once_in_an_order_set_by_the_seed():
    first, again, other = (
        [draw.row for draw in draws(ExampleSampler([20], [1], seed, Buffer()), 40)] for seed in (0, 0, 1)
    )
    assert first == again != other
    assert sorted(first[:20]) == sorted(first[20:]) == list(range(20))
    assert first[:20] != first[20:]


def test_environments_follow_their_weights_in_every_stretch():
    envs = [draw.env for draw in draws(ExampleSampler([5, 1000], [0.75, 0.25], 0, Buffer()), 200)]
    assert {sum(envs[start : start + 8]) for start in range(190)} == {2}


def visits(buffer, rewards, count=4000):
    """How often each row is drawn, as a share of row 0's draws."""
    examples, counts = ExampleSampler([len(rewards)], [1], 0, buffer), Counter()
    for _ in range(count):
        draw = examples.draw()
        counts[draw.row] += 1
        examples.note_rewards(draw, group_of(*rewards[draw.row]))
    return [counts[row] / counts[0] for row in range(len(rewards))]


def test_flat_examples_are_revisited_at_their_fractions():
    buffer = Buffer(online_difficulty_filtering=True, easy_fraction=0.1, hard_fraction=0.4)
    assert visits(buffer, [(0, 1), (1, 1), (0, 0)]) == pytest.approx([1, 0.1, 0.4], abs=0.03)


def test_thresholds_filter_out_examples_that_vary_too():
    buffer = Buffer(easy_threshold=0.9, hard_threshold=0.1, easy_fraction=0, hard_fraction=0)
    assert visits(buffer, [(0, 1), (0.9, 1), (0, 0.1), (0.5, 0.5)]) == pytest.approx([1, 0, 0, 1], abs=0.01)


def test_examples_still_come_when_all_are_filtered_out_for_good():
    assert min(visits(Buffer(online_difficulty_filtering=True, hard_fraction=0), [(0, 0)] * 3, 300)) > 0.5


@pytest.mark.parametrize("seed", range(30))
def test_a_restored_sampler_repeats_what_was_in_flight_and_goes_on_alike(seed):
    rng, buffer = random.Random(seed), Buffer(online_difficulty_filtering=True, hard_fraction=0.5)
    sizes = [rng.randint(1, 30) for _ in range(rng.randint(1, 3))]
    settings = sizes, [rng.uniform(0.1, 3) for _ in sizes], seed, buffer
    first, in_flight = ExampleSampler(*settings), []
    for draw in (first.draw() for _ in range(rng.randint(0, 80))):
        first.note_rewards(draw, group_of(0, rng.randint(0, 1)))
        rng.choice([first.discard, in_flight.append, lambda draw: first.mark_trained(draw.number)])(draw)

    second = ExampleSampler(*settings)
    second.restore(first.draw_count, msgspec.json.decode(msgspec.json.encode(first.snapshot()), type=list[EnvProgress]))
    assert draws(second, len(in_flight) + 50) == in_flight + draws(first, 50)


def test_an_environment_added_at_a_resume_gets_its_share_and_no_more():
    first, second = ExampleSampler([50], [1], 0, Buffer()), ExampleSampler([50, 50], [1, 1], 0, Buffer())
    for draw in draws(first, 30):
        first.mark_trained(draw.number)
    second.restore(first.draw_count, [*first.snapshot(), None])
    assert Counter(draw.env for draw in draws(second, 10)) == {0: 5, 1: 5}


def test_a_checkpoint_keeps_the_field_names_that_earlier_runs_stored():
    stored = (
        b'{"picked":7,"supplies":{"e":{"size":9,"weight":1.0,"position":8,"taken":7,"aside":{"3":[true,1.0]},'
        b'"untrained":[{"number":6,"env":0,"row":2,"skipped":1,"skipped_reward":1.0}]}}}'
    )
    position = msgspec.json.decode(stored, type=DataPosition)
    assert position.envs["e"].filtered[3].is_easy
    assert msgspec.json.encode(position) == stored
