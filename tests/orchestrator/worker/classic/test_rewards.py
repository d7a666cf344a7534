"""Wrapping a rubric's functions catches their failures, and the environment's own code does not notice it."""

import copy
import inspect
import pickle

import pytest
import verifiers as vf
from datasets import Dataset

from support import scripted

DATASET = Dataset.from_list([{"question": "Say a number", "answer": "1"}])


def number(completion):
    return float(completion[0]["content"])


async def one(completion):
    return 1.0


def single_turn(rubric):
    return vf.SingleTurnEnv(dataset=DATASET, rubric=rubric)


class OwnScoring(vf.Rubric):
    """Replaces `score_group`, and calls its functions through verifiers, as environments on the Hub do."""

    async def score_group(self, states):
        for state in states:
            state["reward"] = await self._call_individual_reward_func(self.funcs[0], state)
            state["metrics"] = {}


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_a_failure_is_recorded_in_a_rubric_with_its_own_scoring_at_any_depth_of_groups(depth):
    environment = single_turn(OwnScoring(funcs=[number]))
    for _ in range(depth):
        environment = vf.EnvGroup([environment])
    good, bad = await scripted.play(environment, ["2"], ["two"])
    assert good.reward == 2
    assert bad.parts[0].failure.error.startswith('the reward function "number" raised ValueError')


async def test_a_function_that_is_added_after_loading_is_recorded_once():
    rubric = vf.Rubric(funcs=[one])

    def add_number(messages):
        rubric.add_reward_func(number, weight=-1)
        return "two"

    environment = single_turn(rubric)
    await scripted.play(environment, ["1"])
    (outcome,) = await scripted.play(environment, [add_number])
    parts = [(part.name, part.weight, part.value) for part in outcome.parts]
    assert parts == [("one", 1, 1), ("number", -1, None)]


async def test_a_function_gets_the_arguments_that_verifiers_alone_would_give_it():
    received = {}

    def individual(**arguments):
        received["individual"] = set(arguments)

    def group(completions, **arguments):
        received["group"] = set(arguments)
        return [0.0]

    await scripted.play(single_turn(vf.Rubric(funcs=[individual, group])), ["1"])
    assert received == {
        "individual": {"prompt", "completion", "answer", "state", "info", "task", "parser", "question", "example_id"},
        "group": {"prompts", "answers", "states", "tasks", "infos", "parser"},
    }


async def test_a_rubric_can_still_find_inspect_and_call_its_functions():
    class Direct(vf.Rubric):
        async def score_group(self, states):
            assert self.funcs.index(one) == 1
            for state in states:
                state["reward"], state["metrics"] = 0.0, {}
                for function in self.funcs:
                    value = function(state["completion"])
                    state["reward"] += await value if inspect.iscoroutinefunction(function) else value

    assert await scripted.rewards(single_turn(Direct(funcs=[number, one])), ["2"]) == [3]


async def test_the_list_of_functions_that_the_environment_gave_is_not_changed():
    functions = [number]
    await scripted.play(single_turn(vf.Rubric(funcs=functions)), ["1"])
    assert functions[0] is number


async def test_a_rubric_can_still_be_copied_and_sent_to_a_process_pool():
    rubric = vf.Rubric(funcs=[number], parser=vf.Parser(extract_fn=str))  # the default parser holds a lambda
    await scripted.play(single_turn(rubric), ["1"])
    assert copy.deepcopy(rubric).funcs[0] is number
    assert pickle.loads(pickle.dumps(rubric)).funcs[0] is number
