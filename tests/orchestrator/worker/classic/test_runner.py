"""These tests run groups in real verifiers environments, with a scripted model."""

import asyncio
import signal
import sys
import threading

import pytest
import verifiers as vf
from datasets import Dataset

from orchestrator.worker.protocol import Failure, Reply, ScoredRollout
from support import scripted

DATASET = Dataset.from_list([{"question": "Say a number", "answer": "1"}])


class ThreeTurns(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        if messages[-1]["content"] == "crash":
            raise OSError("the sandbox is gone")
        return [vf.UserMessage(content="Another")]


def number(completion):
    return float(completion[0]["content"])


async def run_group(rubric, *scripts, kind=vf.SingleTurnEnv, warn=pytest.fail, **settings):
    return await scripted.play(kind(dataset=DATASET, rubric=rubric, **settings), *scripts, warn=warn)


async def test_the_reward_is_the_weighted_sum_of_its_parts():
    def half(completion):
        return 0.5

    first, second = await run_group(vf.Rubric(funcs=[number, half], weights=[2, 0.2]), ["1"], ["3"])
    assert (first.reward, second.reward) == pytest.approx((2.1, 6.1))
    assert (second.metrics["number"], second.metrics["half"]) == (3, 0.5)
    assert second.prompt == [{"role": "user", "content": "Say a number"}]
    assert second.completion == [{"role": "assistant", "content": "3"}]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reply", ["three", "nan", "inf"])
async def test_a_failed_reward_function_fails_its_rollout_alone(reply, nested):
    rubric = vf.Rubric(funcs=[number])
    good, bad = await run_group(vf.RubricGroup([vf.Rubric(), rubric]) if nested else rubric, ["2"], [reply])
    assert good.reward == 2
    assert bad.parts[0].failure.error.startswith('the reward function "number" raised ValueError')


async def test_a_group_function_with_too_few_rewards_fails_the_group():
    def ranks(completions) -> list[float]:
        return [1.0]

    outcomes = await run_group(vf.Rubric(funcs=[ranks]), ["1"], ["2"])
    assert all("1 rewards for 2 rollouts" in outcome.parts[0].failure.error for outcome in outcomes)


async def test_a_failed_metric_without_weight_leaves_the_reward():
    def broken(completion):
        raise KeyError

    warnings = []
    (outcome,) = await run_group(vf.Rubric(funcs=[number, broken], weights=[1, 0]), ["2"], warn=warnings.append)
    assert outcome.reward == 2
    assert "broken" not in outcome.metrics
    assert 'the reward function "broken" raised KeyError' in warnings[0]


async def test_each_way_for_a_rollout_of_several_turns_to_end():
    no_room, refused = Reply(0, error="no room", too_long=True), Reply(0, error="the server said 500")
    scripts = ["1", "2", "3"], ["4", no_room], [no_room], ["5", refused], ["6", "crash"]
    finished, cut, *failed = await run_group(vf.Rubric(funcs=[number]), *scripts, kind=ThreeTurns, max_turns=3)

    assert isinstance(finished, ScoredRollout)
    assert (finished.reward, finished.calls, finished.truncated) == (1, [0, 1, 2], False)
    assert (cut.reward, cut.calls, cut.truncated) == (4, [0], True)
    assert all(isinstance(outcome, Failure) for outcome in failed)
    errors = ["no room", "the server said 500", "the environment raised OSError: the sandbox is gone"]
    assert [outcome.error for outcome in failed] == errors


def misspelt(completoin):
    return 1.0


@pytest.mark.parametrize("function", [misspelt, lambda completion: next(iter([])), lambda completion: sys.exit()])
async def test_a_misspelt_parameter_and_odd_exceptions_are_errors(function):
    (outcome,) = await run_group(vf.Rubric(funcs=[function]), ["1"])
    assert outcome.parts[0].failure.in_reward


async def test_a_function_named_reward_does_not_replace_the_total():
    def reward(completion):
        return 1.0

    (outcome,) = await run_group(vf.Rubric(funcs=[reward, number], weights=[0.5, 1]), ["3"])
    assert (outcome.reward, outcome.metrics["reward"]) == (3.5, 1)


async def test_a_group_reward_sees_the_rollouts_that_did_not_fail():
    def best(completions) -> list[float]:
        numbers = list(map(number, completions))
        return [float(each == max(numbers)) for each in numbers]

    low, failed, high = await run_group(vf.Rubric(funcs=[best]), ["1"], [Reply(0, error="lost")], ["2"])
    assert (low.reward, failed.error, high.reward) == (0, "lost", 1)


async def test_a_time_out_is_an_error_even_after_some_turns():
    class Slow(ThreeTurns):
        async def env_response(self, messages, state, **_):
            await asyncio.Event().wait()

    (outcome,) = await run_group(vf.Rubric(funcs=[number]), ["1", "2"], kind=Slow, timeout_seconds=0.2)
    assert "time limit" in outcome.error


async def test_blocking_tools_and_rewards_hold_up_no_other_rollout():
    everyone = threading.Barrier(40, timeout=60)  # passed only if all 40 block at once

    def wait() -> int:
        """Blocks."""
        return everyone.wait()

    def waits(completion):
        return wait() + int(completion[1]["content"]) >= 0

    outcomes = await run_group(
        vf.Rubric(funcs=[waits]), *[[scripted.call("wait"), "done"]] * 40, kind=vf.ToolEnv, tools=[wait]
    )
    assert [outcome.reward for outcome in outcomes] == [1] * 40


async def test_a_reward_that_needs_the_main_thread_gets_it():
    def with_alarm(completion):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        return 1.0

    assert (await run_group(vf.Rubric(funcs=[with_alarm]), ["1"]))[0].reward == 1


async def test_an_answer_that_the_rubrics_parser_cannot_find_is_marked():
    rubric = vf.Rubric(parser=vf.XMLParser(["answer"]))
    assert [each.parsed for each in await run_group(rubric, ["<answer>1</answer>"], ["1"])] == [True, False]


async def test_a_tool_that_raises_is_reported():
    def broken() -> str:
        """Fails."""
        raise NameError("oops")

    warnings = []
    await run_group(
        vf.Rubric(), [scripted.call("broken"), "done"], kind=vf.ToolEnv, tools=[broken], warn=warnings.append
    )
    assert warnings[0].startswith('the tool "broken" raised NameError: oops')
