"""The orchestrator as a whole, with real verifiers, against a server and a trainer that take no time."""

import re
from collections import Counter
from statistics import fmean

import pytest

from rl_checks import models
from support.instant import END, digits, orchestrate
from support.runs import env


async def test_a_slow_failing_or_stuck_environment_keeps_its_share(tiny, tmp_path):
    envs = [
        env("digits", "slow", seconds=0.2, fails=0.3, cancels=True, stuck=0, size=20) | {"weight": 3.0, "timeout": 4.0},
        env("episodes", "fast", kind="forgetful"),
    ]
    result = await orchestrate(tmp_path, tiny(), env=envs, max_steps=12)
    assert result.status == 0, result.said
    assert "it took more than 4 s" in result.said
    rollouts = [rollout for step in range(1, 13) for rollout in result.rows(f"rollouts/step_{step}.jsonl")]
    assert Counter(rollout["env"] for rollout in rollouts) == {"slow": 144, "fast": 48}
    metrics = result.rows("metrics.jsonl")
    assert sum(row["rollouts/rewritten"] for row in metrics) == 48
    assert not [key for key in metrics[-1] if "num_turns" in key]
    first = result.rows("rollouts/step_12.jsonl")
    assert metrics[-1]["env/slow/parts/solved"] == fmean(each["reward"] for each in first if each["env"] == "slow")


async def test_evals_each_hold_one_version_and_stop_the_run_when_they_level_off(tiny, tmp_path):
    def reply(body):  # in greedy evals it gets better until version 4
        good = body["seed"] % 5 < min(int(body["model"].split("-")[1]), 4)
        return [ord("9" if good else "0") - ord("!"), END] if body["temperature"] == 0 else digits(body)

    held_out = [env("digits"), env("digits", "other", seconds=0.1, size=30) | {"num_examples": -1}]
    settings = {"interval": 2, "num_examples": 20, "patience": 2, "sampling": {"temperature": 0.0}, "env": held_out}
    result = await orchestrate(tmp_path, tiny(), reply, env=[env("digits")], eval=settings, max_steps=1000)

    assert result.status == 0, result.said
    assert "stopped early" in result.said
    assert "is the training set" not in result.said
    assert result.said.index("verdict: learnable") < result.said.index("eval of")
    last, evals = result.rows("metrics.jsonl")[-1]["step"], result.rows("evals.jsonl")
    assert 8 < last < 16
    for name, examples in (("digits", 20), ("other", 30)):
        rows = [row for row in evals if row["env"] == name]
        assert [row["step"] for row in rows] == [*range(0, last, 2), last]
        assert rows[0]["reward"] == 0 < rows[1]["reward"] < rows[2]["reward"] == rows[-1]["reward"]
        for row in rows:
            rollouts = result.rows(row["file"])
            assert [each["turns"][0]["version"] for each in rollouts] == [row["step"]] * examples
            assert all(each["prompt"][0]["content"].startswith("Eval") for each in rollouts)


async def test_a_run_without_signal_saves_and_stops_with_its_verdict(tiny, tmp_path):
    envs = [env("digits", "never", never=1.0, held_out=False), env("digits", "always", always=1.0)]
    evaluated = [envs[0], env("digits", "smaller", size=30, held_out=False)]
    settings = {"max_steps": 100, "max_flat_steps": 25, "eval": {"num_examples": 4, "env": evaluated}}
    result = await orchestrate(tmp_path, tiny(), env=envs, **settings)
    assert (result.status, len(result.rows("metrics.jsonl")), (result.folder / "final").exists()) == (1, 25, True)
    assert 'env "never": 100% of the eval set is the training set' in result.said
    assert 'env "smaller": 100% of the eval set is the training set' in result.said
    never, always = result.said.split("stopped after 25 steps in a row")[1].split('env "always"')
    assert "verdict: too_hard" in never
    assert "verdict: too_easy" in always
    assert 'baseline of "never": reward 0.000 (95%: 0.00 to 0.11), 32 examples' in result.said  # 8 might be bad luck


async def test_a_solved_task_ends_well(tiny, tmp_path):
    result = await orchestrate(tmp_path, tiny(), env=[env("digits", always=1.0)], max_steps=100, max_flat_steps=3)
    assert (result.status, (result.folder / "final").exists()) == (0, True)
    assert "solved" in result.said
    assert all(row["time/trainer_waited"] <= row["time/step"] for row in result.rows("metrics.jsonl"))


async def test_a_baseline_comes_by_default_and_ends_a_run_whose_reward_always_raises(tiny, tmp_path):
    envs = [env("digits", "short", never=1.0), env("v1_letters", broken=True)]
    result = await orchestrate(tmp_path, tiny(), env=envs, eval=None, sampling={"max_tokens": 3})
    assert result.status == 1
    verdicts = [(row["step"], row["verdict"], row["cause"]) for row in result.rows("evals.jsonl")]
    assert verdicts == [(0, "too_hard", "cut_off"), (0, "broken", "reward_failing")]
    assert "no such grade" in result.said


async def test_filtering_finds_the_signal_without_flattering_the_reward(tiny, tmp_path):
    buffer = {"online_difficulty_filtering": True, "max_refills": 3}
    result = await orchestrate(
        tmp_path,
        tiny(),
        env=[env("digits", never=0.8)],
        buffer=buffer,
        max_steps=60,
        batch_size=32,
        rollouts_per_example=8,
    )
    metrics = result.rows("metrics.jsonl")
    assert max(row["groups/replaced"] for row in metrics) == 3
    for row in metrics:
        rewards = [each["reward"] for each in result.rows(f"rollouts/step_{row['step']}.jsonl")]
        assert (len(rewards), fmean(rewards)) == pytest.approx((32 + 8 * row["groups/replaced"], row["reward/mean"]))
    late = metrics[20:]
    assert fmean(row["groups/flat"] for row in late) < 0.4  # unfiltered: 0.8
    assert fmean(row["reward/mean"] for row in late) > 0.3
    assert fmean(row["reward/unfiltered"] for row in late) == pytest.approx(
        0.1, abs=0.03
    )  # a fifth, solved half the time


async def test_v1_tasksets_call_tools_and_take_turns_on_both_versions(tiny, tmp_path, verifiers_04):
    tokenizer = models.tokenizer()

    def reply(body):
        seen = tokenizer.decode(body["prompt"])
        call = '<tool_call>{"name": "safe_peek", "arguments": {"number": 20}}</tool_call>'
        return [*tokenizer.encode(re.findall("code (.*)", seen)[-1] if "code " in seen else call), END]

    envs = [env("v1_safe", "old"), env("v1_safe", "new") | {"python": verifiers_04}]
    result = await orchestrate(tmp_path, tiny(), reply, env=envs, max_steps=1, batch_size=4, rollouts_per_example=2)
    assert result.status == 0, result.said
    rollouts = result.rows("rollouts/step_1.jsonl")
    assert (
        sorted((each["env"], each["reward"], len(each["turns"])) for each in rollouts)
        == [("new", 1, 3)] * 2 + [("old", 1, 3)] * 2
    )
    assert result.rows("metrics.jsonl")[0]["rollouts/rewritten"] == 0


async def test_a_resumed_run_still_knows_how_the_model_began_and_names_its_collapse(tiny, tmp_path):
    settings = {"env": [env("digits")], "batch_size": 64, "eval": None}
    healthy = await orchestrate(tmp_path, tiny(), max_steps=2, **settings)
    assert "collapsed" not in healthy.said
    result = await orchestrate(tmp_path, tiny(), lambda body: [0, END], resume=2, max_steps=5, **settings)
    assert result.status == 0, result.said
    assert 'step 3: the model has collapsed on "digits". It gives one answer' in result.said
    assert "'!' 100%" in result.said
