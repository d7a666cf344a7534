"""The score that a run gets with no [eval] section, through the real orchestrator."""

import json

import pytest

from orchestrator.evals.sampling import choose_eval_sampling
from rl.launch.final_score import final_scores
from rl_checks import models
from rl_core.config import Config
from rl_core.run.folder import RunFolder
from rl_core.run.history import EvalRecord
from support.instant import END, digits, orchestrate
from support.runs import env


def greedy_solver(body):
    """It solves the eval rows below 10 before training, and those from 2 to 19 after it."""
    if body["temperature"]:
        return digits(body)
    row = int(models.tokenizer().decode(body["prompt"]).split("Eval ")[1].split("<")[0])
    solved = row < 10 if body["model"].startswith("policy-0-") else 2 <= row < 20
    return [ord("9" if solved else "0") - ord("!"), END]


async def test_the_same_held_out_rows_are_scored_greedily_before_and_after(tiny, tmp_path):
    envs = [env("digits", size=32), env("digits", "no eval set", held_out=False)]
    result = await orchestrate(tmp_path, tiny(), greedy_solver, env=envs, eval=None)
    assert result.status == 0, result.said
    assert 'env "no eval set" has no eval examples' in result.said
    # 10 gains and 2 losses in 32 pairs. With one more of each, the mean is 8/34, and t = 2.035 gives 0.211 around it.
    assert [score.text for score in final_scores(RunFolder(result.folder))] == [
        'accuracy on 32 held-out examples of "digits": 31.2% before, 56.2% after, '
        "difference +25.0% (95%: +2.4% to +44.7%)"
    ]


async def test_a_longer_run_evaluates_more_examples_at_a_twentieth_of_its_rollouts(tiny, tmp_path):
    result = await orchestrate(tmp_path, tiny(), env=[env("digits", size=500)], eval=None, max_steps=10, batch_size=80)
    evals = [(row["step"], row["rollouts"]) for row in result.rows("evals.jsonl") if row["split"] == "eval"]
    assert evals == [(0, 40), (10, 40)]
    assert 'evals of "digits" use 40 of its 500 eval examples' in result.said


async def test_training_rows_are_never_called_held_out(tiny, tmp_path):
    result = await orchestrate(tmp_path, tiny(), env=[env("digits", held_out=False)], eval={"num_examples": 8})
    (score,) = final_scores(RunFolder(result.folder))
    assert score.text.startswith('accuracy on 8 training examples of "digits"')


@pytest.mark.parametrize(
    ("settings", "has_reasoning", "earlier", "expected"),
    [
        ({}, False, [], (0, 1)),
        ({}, True, [], (0.6, 0.95)),
        ({"sampling": {"enable_thinking": False}}, True, [], (0, 1)),
        ({"eval": {"sampling": {"temperature": 0.3}}}, True, [], (0.3, 1)),
        ({"eval": {"rollouts_per_example": 4}}, False, [], (1, 1)),
        ({}, False, [EvalRecord(0, "eval", "e", reward=0.5)], (1, 1)),
    ],
    ids=["usual", "reasoning", "reasoning off", "stated", "several rollouts", "resumed from sampled evals"],
)
def test_evals_are_greedy_unless_there_is_a_reason(settings, has_reasoning, earlier, expected, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6, "top_p": 0.95}))
    sampling = choose_eval_sampling(
        Config(model="m", env=[{"id": "e"}], **settings), str(tmp_path), has_reasoning, earlier
    )
    assert (sampling.temperature, sampling.top_p) == expected
