"""What the health monitor says of scripted runs, in batches from 16 to 1,024 rollouts."""

import math

import pytest

from orchestrator.metrics.health.monitor import flat_step_limit
from support.labelling import LABELS, ScriptedRun, only, right_with

SHAPES = [(16, 4), (16, 8), (128, 8), (1024, 16)]  # a batch's rollouts, and a group's
TWO_LABELS = ["yes", "no"]


def steps_for(groups, shape):
    batch_size, group_size = shape
    return math.ceil(groups * group_size / batch_size)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("labels", "first", "last"),
    [(LABELS, 0.2, 1.0), (LABELS, 0.05, 0.3), (LABELS, 0.9, 0.99), (TWO_LABELS, 0.5, 0.75)],
    ids=["to a perfect score", "hard", "almost solved", "two labels"],
)
def test_a_run_that_learns_gets_no_warning(labels, first, last, shape, tmp_path):
    run = ScriptedRun(tmp_path, right_with(first, labels), *shape, labels=labels)
    steps = steps_for(400, shape)
    for step in range(steps):
        chance = min(first + (last - first) * 2 * step / steps, last)
        run.train(right_with(chance, labels), mismatch_kl=0.2 if step > 2 else 0.01)
    run.monitor.say_lasting_trouble(run.step)
    assert (run.warnings, run.step) == ([], steps)


def test_learning_to_give_only_the_two_labels_is_no_collapse(tmp_path):
    run = ScriptedRun(tmp_path, only("yes", "no", "Sure", "Well", "I think", "Maybe"), labels=TWO_LABELS)
    run.train(only("yes", "no", "Sure", "Well", "I think", "Maybe"), 5)
    run.train(right_with(0.55, TWO_LABELS), 40)
    assert run.warnings == []


def test_a_solved_task_is_noted_once_and_ends_as_solved(tmp_path):
    run = ScriptedRun(tmp_path, right_with(0.3))
    run.train(right_with(1.0), 200)
    assert (run.warnings, run.step, run.monitor.is_solved) == ([], 100, True)
    assert [note.partition(":")[0] for note in run.notes] == ["solved by step 16"]  # which makes 64 groups


@pytest.mark.parametrize(
    ("stated", "groups_per_batch", "expected"), [(None, 2, 200), (None, 16, 25), (None, 128, 25), (3, 2, 3), (0, 2, 0)]
)
def test_a_small_batch_may_be_flat_for_more_steps_unless_a_limit_is_stated(stated, groups_per_batch, expected):
    assert flat_step_limit(stated, groups_per_batch) == expected


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("replies", [["music"], ["music", "search"]])
def test_a_collapse_is_named_within_64_examples_with_its_answers(replies, shape, tmp_path):
    run = ScriptedRun(tmp_path, right_with(0.25), *shape)
    run.train(right_with(0.25), steps_for(40, shape))
    run.train(only(*replies), steps_for(64, shape))
    (warning,) = run.warnings
    assert 'the model has collapsed on "task"' in warning
    assert all(f"'{reply}' " in warning for reply in replies)
    assert "not the task" in warning
    assert "learning_rate = 1e-4 (it was 3e-4)" in warning


@pytest.mark.parametrize(
    ("options", "replies"),
    [
        ({"labels": TWO_LABELS}, ["yes"]),
        ({"hides_answers": True}, ["music"]),
        ({"labels": list("abcdefghijklmnopqrstuvwxyz")}, ["a", "b", "c"]),
    ],
    ids=["one of two labels", "no answers on record", "three of many labels"],
)
def test_other_kinds_of_narrowing_are_collapses_too(options, replies, tmp_path):
    labels = options.get("labels", LABELS)
    model = right_with(1 / len(labels), labels)
    run = ScriptedRun(tmp_path, model, **options)
    run.train(model, 10)
    run.train(only(*replies), 16)
    assert "to nearly every example" in run.warnings[0]


def test_a_reward_that_falls_is_a_collapse_even_if_the_answers_vary(tmp_path):
    run = ScriptedRun(tmp_path, right_with(0.7))
    run.train(right_with(0.7), 30)
    run.train(right_with(0.0), 8)
    assert "Its reward has fallen" in run.warnings[0]


def test_a_stop_after_a_collapse_blames_the_training_and_not_the_task(tmp_path):
    run = ScriptedRun(tmp_path, right_with(0.3), 128, 8)
    run.train(right_with(0.3), 3)
    run.train(only("music"), 100)
    diagnosis = run.monitor.diagnosis()
    assert (run.step, run.monitor.is_solved, len(run.warnings)) == (3 + 25, False, 1)
    assert "The training is to blame" in diagnosis
    assert "'music' 100%" in diagnosis
    assert "verdict" not in diagnosis


def test_a_label_that_the_model_never_gives_is_named_at_the_end(tmp_path):
    def mistakes_cinema_for_search(rng, answer, count):
        return right_with(0.9)(rng, answer, count) if answer != "cinema" else ["search"] * count

    run = ScriptedRun(tmp_path, right_with(0.3))
    run.train(mistakes_cinema_for_search, 20)
    assert run.warnings == []  # a label may come back, so nothing is said during the run
    run.monitor.say_lasting_trouble(run.step)
    (warning,) = run.warnings
    assert "fails whenever the answer is 'cinema'. " in warning


def test_a_collapse_is_repeated_at_the_end_unless_the_model_has_recovered(tmp_path):
    run = ScriptedRun(tmp_path, right_with(0.3), 128, 8)
    run.train(right_with(0.3), 3)
    run.train(only("music"), 4)
    run.monitor.say_lasting_trouble(run.step)
    assert "the run ends with the model collapsed" in run.warnings[1]
    run.train(right_with(0.7), 8)
    run.monitor.say_lasting_trouble(run.step)
    assert (len(run.warnings), "has recovered" in run.notes[0]) == (2, True)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_task_that_never_had_signal_gets_its_verdict_after_128_flat_groups(shape, tmp_path):
    run = ScriptedRun(tmp_path, right_with(0.0), *shape)
    run.train(right_with(0.0), steps_for(128, shape) - 1)
    assert run.warnings == []
    run.train(right_with(0.0))
    (warning,) = run.warnings
    assert "verdict: too_hard" in warning


def test_a_reward_that_never_rises_is_reported_but_not_one_that_levels_off(tmp_path):
    def coin(rng, answer, count):
        return [answer if rng.random() < 0.4 else rng.choice("abcdefgh") for _ in range(count)]

    stuck = ScriptedRun(tmp_path, coin, 128, 8)
    stuck.train(coin, 100)
    (warning,) = stuck.warnings
    assert "is not rising" in warning
    levelled = ScriptedRun(tmp_path, right_with(0.1), 128, 8)
    levelled.train(coin, 100)
    assert levelled.warnings == []


@pytest.mark.parametrize(
    ("cut_off", "advice"),
    [("la la " * 40 + "...", "The model rambles"), ("booki...", "Raise sampling.max_tokens")],
    ids=["rambling", "tight limit"],
)
def test_growing_truncation_is_reported_with_its_cause(cut_off, advice, tmp_path):
    def often_cut_off(rng, answer, count):
        return [cut_off if rng.random() < 0.45 else answer for _ in range(count)]

    run = ScriptedRun(tmp_path, right_with(0.5))
    run.train(right_with(0.5), 10)
    run.train(often_cut_off, 10)
    (warning,) = run.warnings
    assert advice in warning


@pytest.mark.parametrize(
    ("staleness", "first", "later", "steps", "cause"),
    [
        (0, 1e-9, 0.5, 4, None),
        (0, 2e-3, 2e-3, 10, None),  # as in bf16
        (0, 1e-9, 0.01, 5, "No sample was stale"),
        (2, 1e-9, 0.2, 10, None),
        (2, 1e-3, 2.0, 5, "lower max_staleness"),
    ],
)
def test_only_a_lasting_and_harmful_mismatch_is_reported(staleness, first, later, steps, cause, tmp_path):
    run = ScriptedRun(tmp_path, right_with(0.5), 64)
    run.train(right_with(0.5), 5, **{"staleness/max": staleness, "mismatch_kl": first})
    run.train(right_with(0.5), steps, **{"staleness/max": staleness, "mismatch_kl": later})
    assert [cause in warning for warning in run.warnings] == ([True] if cause else [])
