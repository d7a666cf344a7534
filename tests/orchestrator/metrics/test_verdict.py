import random

import pytest
from msgspec.structs import replace

from orchestrator.envs.scores import RewardScale
from orchestrator.metrics.env_facts import EnvFacts
from orchestrator.metrics.verdict import assess
from orchestrator.worker.protocol import Failure
from support.batches import group_of
from support.labelling import labelled_group


def groups(rewards, count=20, **fields):
    made = [group_of(*rewards) for _ in range(count)]
    for rollout in (rollout for group in made for rollout in group.rollouts):
        for name, value in fields.items():
            setattr(rollout, name, value)
    return made


@pytest.mark.parametrize(
    ("given", "verdict", "cause"),
    [
        (groups((0, 1)), "learnable", None),
        (groups((0, 0), 17) + groups((0, 1), 3), "learnable", "wrong"),
        (groups((0,) * 8, 14) + groups((1,) + (0,) * 7, 2), "too_hard", "wrong"),  # two lucky rollouts
        (groups((0,) * 8, 80) + groups((1,) + (0,) * 7, 20), "learnable", "wrong"),  # as rare, but no luck
        (groups((0, 0), 6) + groups((0, 1), 2), "no_signal", "few_examples"),
        (groups((0, 0), 19) + groups((0, 1), 1), "too_hard", "wrong"),
        (groups((0, 0), truncated=True, parsed=False), "too_hard", "cut_off"),
        (groups((0, 0), parsed=False), "too_hard", "never_parsed"),
        (groups((1, 1)), "too_easy", "solved"),
        (groups((0.5, 0.5)), "no_signal", "constant"),
        (groups((0, 0)) + groups((1, 1)), "no_signal", "alike"),
        (groups((0.1 + 0.2, 0.3)), "no_signal", "alike"),
        (groups((0,)), None, "wrong"),
    ],
)
def test_each_way_of_failing_has_its_own_diagnosis(given, verdict, cause):
    report = assess("task", given, [])
    assert (report.verdict, report.cause) == (verdict, cause)


def test_rewards_are_placed_within_the_examples_range():
    placed = [[replace(group, reward_range=span) for group in groups((1, 1))] for span in [(1, 5), (-3, 5), (-3, 1)]]
    assert [assess("task", each, []).verdict for each in placed] == ["too_hard", "no_signal", "too_easy"]


@pytest.mark.parametrize(("in_reward", "cause"), [(True, "reward_failing"), (False, "rollouts_failing")])
def test_it_is_broken_when_every_rollout_fails(in_reward, cause):
    report = assess("task", groups((0, 1), 2, error="it raised"), [Failure("it raised", in_reward=in_reward)] * 4)
    assert (report.verdict, report.cause, report.example, report.errors) == ("broken", cause, "it raised", 1)


def test_missing_rollouts_count_with_the_lowest_reward_and_half_of_them_make_it_broken():
    report = assess("task", [replace(group_of(1, 1), missing=2)], [Failure("it is down", blame="outage")] * 2)
    assert (report.reward, report.pass_at["1"], report.verdict, report.cause) == (0.5, 0.5, "broken", "outage")


def test_the_figures_match_values_worked_by_hand():
    report = assess("task", [group_of(1, 0, 0, 0), group_of(0, 0, 0, 0.5), group_of(1, 1)], [])
    assert report.reward == pytest.approx((0.25 + 0.125 + 1) / 3)
    assert report.pass_at == pytest.approx({"1": 1.25 / 3, "4": 2 / 3})
    assert report.signal == pytest.approx(2 / 3)
    assert assess("task", groups((0,), 20), []).interval == pytest.approx((0, 0.161), abs=1e-3)  # Wilson's


@pytest.mark.parametrize("shape", [(0.2, 0.2), (0.3, 3), (20, 20)])
def test_the_interval_covers_the_true_mean_when_examples_differ_in_difficulty(shape):
    rng, covered = random.Random(0), 0
    for _ in range(300):
        chances = [rng.betavariate(*shape) for _ in range(32)]
        low, high = assess(
            "task", [group_of(*(float(rng.random() < p) for _ in range(8))) for p in chances], []
        ).interval
        covered += low <= shape[0] / sum(shape) <= high
    assert 0.9 <= covered / 300 <= 0.995


def facts_of(dataset_args=None, **weights):
    scale = RewardScale((0, sum(weights.values())), is_stated=False)
    scale.weights = weights
    return EnvFacts(scale, dataset_args)


def with_parts(*parts):
    """Each part is a rollout's (correct, format). They weigh 0.8 and 0.2."""
    group = group_of(*(0.8 * correct + 0.2 * form for correct, form in parts))
    for rollout, (correct, form) in zip(group.rollouts, parts, strict=True):
        rollout.reward_parts = {"correct": correct, "format_reward_func": form, "tool_calls": 2}
    return group


def test_reward_from_the_format_alone_is_not_learnable():
    facts = facts_of(correct=0.8, format_reward_func=0.2)
    report = assess("task", [with_parts((0, 0), (0, 1))] * 20, [], facts)
    assert (report.verdict, report.cause) == ("too_hard", "format_only")
    assert report.diagnosis().endswith("parts: correct 0, format_reward_func 0.5\n  other metrics: tool_calls 2")
    assert assess("task", [with_parts((0, 0), (1, 1))] * 20, [], facts).verdict == "learnable"
    assert assess("task", [with_parts((1, 0), (1, 1))] * 20, [], facts).verdict == "learnable"  # only the form is left


WORKING = "Six boxes hold seven pens each, and two are lost, which leaves us with..."


@pytest.mark.parametrize(
    ("replies", "question", "dataset_args", "cause"),
    [
        (["and so on, " * 20 + "..."] * 4, "How many?", None, "rambling"),
        (["41", WORKING, WORKING, WORKING], "How many?", None, "rambling"),
        ([WORKING] * 4, "How many?", None, "cut_off"),
        (["Six boxes of seven pens are 42 pens, and one less is 41", *[WORKING] * 3], "How many?", None, "cut_off"),
        ([WORKING] * 4, "How many?", {}, "rambling"),
        ([WORKING] * 4, "How many? Think step by step.", {}, "cut_off"),
        (["4..."] * 4, "How many?", {}, "cut_off"),
    ],
)
def test_a_rambling_model_is_told_from_a_tight_limit(replies, question, dataset_args, cause):
    given = [labelled_group("40", replies, question)] * 8
    assert assess("task", given, [], facts_of(dataset_args, exact=1.0)).cause == cause


def test_the_example_shows_the_expected_answer_beside_the_reply():
    report = assess("task", [labelled_group("CN", ["China"] * 4, "Chengdu?")], [])
    assert report.example == "'Chengdu?' -> 'China' (expected 'CN', reward 0)"


def test_the_advice_for_a_table_names_its_settings():
    given = [labelled_group(label, ["It is a request"] * 4) for label in ["music", "weather"] * 4]
    advice = assess("task", given, [], facts_of({}, exact=1.0)).advice
    assert "few_shot = 4" in advice
    assert "rewards = { choice = 1 }" in advice
    assert "few_shot" not in assess("task", given, [], facts_of({"few_shot": 2}, choice=1.0)).advice
