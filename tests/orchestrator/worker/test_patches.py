"""These tests cover each replaced method of verifiers, on each version that has it. Version 0.4.0 has only tasksets."""

import httpx
import pytest
import verifiers as vf
from datasets import Dataset

from orchestrator.worker import blame
from orchestrator.worker.protocol import Reply
from support import scripted
from support.runs import env, rows

DATASET = Dataset.from_list([{"question": "Say a number", "answer": "1"}])


def number(completion):
    return float(completion[0]["content"])


@pytest.mark.parametrize("method", ["score_group", "score_rollout"])
async def test_a_failed_penalty_takes_its_worst_value_in_a_rubric_that_is_built_while_scoring(method):
    class Delegating(vf.Rubric):
        async def score_group(self, states):
            inner = vf.Rubric(funcs=[number], weights=[-1])
            if method == "score_group":
                await inner.score_group(states)
            else:
                for state in states:
                    await inner.score_rollout(state)

    environment = vf.SingleTurnEnv(dataset=DATASET, rubric=Delegating())
    result = await scripted.evaluate(environment, [[["0.25"], ["two"]]])
    assert result.groups[0].rewards == [-0.25, -1]


async def one(completion):
    return 1.0


class OwnScoring(vf.Rubric):
    async def score_group(self, states):
        for state in states:
            values = [await self._call_individual_reward_func(function, state) for function in self.funcs]
            state["reward"] = sum(weight * value for weight, value in zip(self.weights, values, strict=True))
            state["metrics"] = {}


class HidesAnother(vf.Rubric):
    async def score_group(self, states):
        await OwnScoring(funcs=[one, number], weights=[1, -1]).score_group(states)


class GrowsWhileScoring(OwnScoring):
    async def score_group(self, states):
        self.funcs, self.weights = [one, number], [1, -1]
        await super().score_group(states)


class OwnArguments(vf.Rubric):
    def __init__(self):
        super().__init__(funcs=[one, number], weights=[1, -1])

    def score_objects(self, state):
        return {"completion": state["completion"]}


@pytest.mark.parametrize("rubric_class", [HidesAnother, GrowsWhileScoring, OwnArguments])
async def test_a_reply_that_crashes_a_penalty_never_ranks_first_however_the_rubric_calls_it(rubric_class):
    environment = vf.SingleTurnEnv(dataset=DATASET, rubric=rubric_class())
    (group,) = (await scripted.evaluate(environment, [[["0.25"], ["two"]]])).groups
    assert group.rewards == [0.75, 0]
    assert [bool(rollout.error) for rollout in group.rollouts] == [False, True]


async def test_a_failure_is_recorded_in_a_function_that_no_rubric_lists():
    class Unlisted(vf.Rubric):
        async def score_group(self, states):
            for state in states:
                state["reward"], state["metrics"] = 1 - await self._call_individual_reward_func(number, state), {}

    environment = vf.SingleTurnEnv(dataset=DATASET, rubric=Unlisted())
    (group,) = (await scripted.evaluate(environment, [[["0.25"], ["two"]]])).groups
    assert [bool(rollout.error) for rollout in group.rollouts] == [False, True]


async def test_a_rubric_may_call_a_plain_function_with_verifiers_arguments():
    def half(**arguments):
        return 0.5

    class Direct(vf.Rubric):
        async def score_group(self, states):
            for state in states:
                state["reward"], state["metrics"] = self.funcs[0](**self.score_objects(state)), {}

    assert await scripted.rewards(vf.SingleTurnEnv(dataset=DATASET, rubric=Direct(funcs=[half])), ["2"]) == [0.5]


async def test_a_tool_is_retried_after_an_outage_in_an_environment_that_another_one_hides(monkeypatch):
    monkeypatch.setattr(blame, "RETRY_PAUSES", (0, 0))
    errors = [httpx.ReadTimeout("")]

    def look_up() -> int:
        """Fails once."""
        if errors:
            raise errors.pop()
        return 7

    inner = vf.ToolEnv(dataset=DATASET, tools=[look_up])

    class Outer(vf.MultiTurnEnv):
        async def env_response(self, messages, state, **_):
            return await inner.env_response(messages, state)

    (outcome,) = await scripted.play(Outer(dataset=DATASET, max_turns=2), [scripted.call("look_up"), "done"])
    assert outcome.completion[1] == {"role": "tool", "tool_call_id": "1", "content": "7"}


async def test_a_tools_result_becomes_the_message_that_verifiers_makes_of_it():
    parts = [{"type": "text", "text": "seven"}]

    def in_parts() -> list:
        """Returns content parts."""
        return parts

    def as_list() -> list:
        """Returns any other list."""
        return [7]

    environment = vf.ToolEnv(dataset=DATASET, tools=[in_parts, as_list])
    outcomes = await scripted.play(environment, *([scripted.call(name), "done"] for name in ("in_parts", "as_list")))
    assert [outcome.completion[1]["content"] for outcome in outcomes] == [parts, "[7]"]


@pytest.mark.parametrize("version", ["0.3.1", pytest.param("0.4.0", marks=pytest.mark.tier(2))])
async def test_each_function_fails_alone_in_a_task_that_an_episode_builds(version, request, start_worker, tmp_path):
    entry = env("v1_late_task") | {"timeout": 5.0}
    if version == "0.4.0":
        entry["python"] = request.getfixturevalue("verifiers_04")
    replies = ["0.5", "two", "skip", "hang"]

    async def answer_turn(turn_request, history):
        message = {"role": "assistant", "content": replies[turn_request.rollout]}
        return Reply(turn_request.call, message, "stop", [1], [2], [-1.0])

    async with start_worker(entry) as client:
        outcome = await client.run_group("train", 0, len(replies), answer_turn)
        (group,) = client.scale.score([outcome])

    assert group.rewards == [2 - 0.25, 2 - 0.5, 0, -0.5]
    scored, raised, skipped, hung = (rollout.error for rollout in group.rollouts)
    assert (scored, skipped) == ("", "")
    assert raised.startswith('the reward function "number" raised ValueError')
    assert hung.startswith('the reward function "number" raised TimeoutError: it took more than 5 s')
    (warning,) = rows(tmp_path / "events.jsonl")
    assert warning["text"].endswith('"broken_metric" raised KeyError. It has no weight, so the reward stands.')
