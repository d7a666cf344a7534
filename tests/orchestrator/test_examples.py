from itertools import islice

from orchestrator.examples import example_stream


def test_each_pass_has_every_example_once_in_an_order_set_by_the_seed():
    first, again, other = ([row for _, row in islice(example_stream([20], [1], seed), 40)] for seed in (0, 0, 1))
    assert first == again != other
    assert sorted(first[:20]) == sorted(first[20:]) == list(range(20))
    assert first[:20] != first[20:]


def test_environments_follow_their_weights_in_every_stretch():
    envs = [env for env, _ in islice(example_stream([5, 1000], [0.75, 0.25], 0), 200)]
    assert {sum(envs[start : start + 8]) for start in range(190)} == {2}
