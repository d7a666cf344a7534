"""Groups of real verifiers environments, with a scripted model."""

import pytest
import verifiers as vf
from datasets import Dataset

from orchestrator.worker.groups import run_group
from orchestrator.worker.protocol import Answer, Failed, Scored
from rl_core.messages import Turn

DATASET = Dataset.from_list([{"question": "Say a number", "answer": "1"}])


class ThreeTurns(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        if messages[-1]["content"] == "crash":
            raise OSError("the sandbox is gone")
        return [vf.UserMessage(content="Another")]


def number(completion):
    return float(completion[0]["content"])


async def play(rubric, *scripts, kind=vf.SingleTurnEnv, warn=pytest.fail, **settings):
    """A script lists a rollout's replies: texts, or the Answers of calls that get no turn."""

    def model(script):
        replies = iter(enumerate(script))

        async def ask(messages):
            call, reply = next(replies)
            return reply if isinstance(reply, Answer) else Answer(call, Turn([1], [2], [-1.0], "stop", 0), reply)

        return ask

    environment = kind(dataset=DATASET, rubric=rubric, **settings)
    return await run_group(environment, environment.build_dataset()[0], list(map(model, scripts)), "model", warn)


async def test_the_reward_is_the_weighted_sum_of_its_parts():
    def half(completion):
        return 0.5

    first, second = await play(vf.Rubric(funcs=[number, half], weights=[2, 0.2]), ["1"], ["3"])
    assert (first.reward, second.reward) == pytest.approx((2.1, 6.1))
    assert (second.reward_parts["number"], second.reward_parts["half"]) == (3, 0.5)
    assert second.prompt == [{"role": "user", "content": "Say a number"}]
    assert second.completion == [{"role": "assistant", "content": "3"}]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reply", ["three", "nan", "inf"])
async def test_a_failed_reward_function_fails_its_rollout_alone(reply, nested):
    rubric = vf.Rubric(funcs=[number])
    good, bad = await play(vf.RubricGroup([vf.Rubric(), rubric]) if nested else rubric, ["2"], [reply])
    assert good.reward == 2
    assert bad.error.startswith('the reward function "number" raised ValueError')


async def test_a_group_function_with_too_few_rewards_fails_the_group():
    def ranks(completions) -> list[float]:
        return [1.0]

    outcomes = await play(vf.Rubric(funcs=[ranks]), ["1"], ["2"])
    assert all("1 rewards for 2 rollouts" in outcome.error for outcome in outcomes)


async def test_a_failed_metric_without_weight_leaves_the_reward():
    def broken(completion):
        raise KeyError

    warnings = []
    (outcome,) = await play(vf.Rubric(funcs=[number, broken], weights=[1, 0]), ["2"], warn=warnings.append)
    assert outcome.reward == 2
    assert "broken" not in outcome.reward_parts
    assert 'the metric "broken" raised KeyError' in warnings[0]


async def test_each_way_for_a_rollout_of_several_turns_to_end():
    no_room, refused = Answer(0, error="no room", too_long=True), Answer(0, error="the server said 500")
    scripts = ["1", "2", "3"], ["4", no_room], [no_room], ["5", refused], ["6", "crash"]
    whole, cut, *failed = await play(vf.Rubric(funcs=[number]), *scripts, kind=ThreeTurns, max_turns=3)

    assert isinstance(whole, Scored)
    assert (whole.reward, whole.calls, whole.truncated) == (1, [0, 1, 2], False)
    assert (cut.reward, cut.calls, cut.truncated) == (4, [0], True)
    assert all(isinstance(outcome, Failed) for outcome in failed)
    errors = ["no room", "the server said 500", "the environment raised OSError: the sandbox is gone"]
    assert [outcome.error for outcome in failed] == errors
