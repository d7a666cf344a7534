"""What the model did never escapes its score: real verifiers environments, from the reply to the report."""

import asyncio
import threading
from types import SimpleNamespace

import httpx
import openai
import pytest
import verifiers as vf
from aiohttp import web
from aiohttp.test_utils import TestServer
from datasets import Dataset

from orchestrator.algorithm import advantages
from orchestrator.metrics.env_facts import EnvFacts
from orchestrator.metrics.verdict import assess
from orchestrator.worker import blame
from orchestrator.worker.limits import Limits
from orchestrator.worker.protocol import Reply
from rl_core.algorithm.advantage import Estimator
from support import scripted

DATASET = Dataset.from_list([{"question": f"Say {n}", "answer": "1", "info": {"odd": n % 2}} for n in range(10)])
QUICK = Limits(timeout=0.5)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(blame, "RETRY_PAUSES", (0, 0))


def right(completion, answer):
    return float(int(completion[-1]["content"]) == int(answer))


def short(completion):
    return float(len(completion[-1]["content"]) < 5)


def single_turn(*functions, weights=None, **settings):
    return vf.SingleTurnEnv(dataset=DATASET, rubric=vf.Rubric(funcs=list(functions), weights=weights), **settings)


async def group(environment, *scripts, limits=None):
    scripts = [[each] if isinstance(each, str) else each for each in scripts]
    return (await scripted.evaluate(environment, [scripts], limits)).groups[0]


async def report(environment, replies):
    result = await scripted.evaluate(environment, [[[reply]] for reply in replies])
    return assess("task", result.groups, result.failures, EnvFacts(result.scale))


async def test_a_model_that_makes_the_reward_raise_does_not_outrank_a_better_one():
    evasive = await report(single_turn(right), ["1"] * 6 + ["I do not know"] * 4)
    wrong = await report(single_turn(right), ["1"] * 8 + ["-1"] * 2)
    assert (evasive.reward, wrong.reward, evasive.errors, evasive.missing) == (0.6, 0.8, 0.4, 0)
    assert "invalid literal" in evasive.error


async def test_only_a_reward_that_always_raises_is_broken():
    assert (await report(single_turn(right), ["1"] + ["no"] * 9)).verdict is None
    assert (await report(single_turn(right, short), ["no"] * 10)).verdict == "broken"


async def test_a_prompt_that_is_too_long_stays_in_the_denominator():
    result = await report(single_turn(right), ["1", "1", Reply(0, error="no room", too_long=True)])
    assert (result.reward, result.rollouts, result.missing) == (pytest.approx(2 / 3), 3, 0)


@pytest.mark.parametrize("reply", ["no", "nan", "inf"])
async def test_a_failed_function_takes_its_worst_value_and_the_others_count(reply):
    def number(completion):
        return float(completion[-1]["content"])

    assert (await group(single_turn(number, short, weights=[2, 0.5]), "1", reply)).rewards == [2.5, 0.5]
    assert (await group(single_turn(short, number, weights=[1, -0.25]), "0", reply)).rewards == [1, 0.75]
    assert (await group(single_turn(short, number), "-0.5", "0", reply)).rewards == [0.5, 1, 0.5]


async def test_a_failed_rollout_never_has_more_advantage_than_one_that_was_scored():
    result = await group(single_turn(right, short), "no", "22222", "1")
    assert result.rewards == [1, 0, 2]
    for name in ("grpo", "mean", "length_penalty"):
        Estimator(name, getattr(advantages, name)).assign([result])
        failed, wrong, good = (rollout.advantage for rollout in result.rollouts)
        assert failed <= wrong < 0 < good


async def test_none_adds_nothing_and_the_range_is_that_of_the_functions_that_apply():
    def odd(completion, info):
        return right(completion, 1) if info["odd"] else None

    def even(completion, info):
        return None if info["odd"] else right(completion, 1)

    result = await report(single_turn(odd, even, weights=[1, 3]), ["1", "1", "1", "0"])
    assert (result.reward, result.pass_at, result.errors, result.reward_parts["odd"]) == (1.75, {"1": 0.75}, 0, 0.5)
    assert (await report(single_turn(lambda completion: None), ["1"])).pass_at == {"1": 0}


async def test_the_range_follows_from_the_signed_weights():
    result = await report(single_turn(right, short, lambda completion: 1, weights=[2, 0.5, 0.5]), ["2"] * 4)
    assert (result.reward_range, result.pass_at) == ((0, 3), {"1": 0})
    assert "33% of the reward's range" in result.placing
    assert (await report(single_turn(right, short, weights=[1, -0.5]), ["1"])).reward_range == (-0.5, 1)


async def test_rewards_beyond_the_range_widen_it_and_give_no_pass_at_k_until_it_is_stated():
    def tenths(completion):
        return int(completion[-1]["content"])

    result = await report(single_turn(tenths), ["-3", "1", "7", "no"])
    assert (result.reward_range, result.pass_at, result.reward) == ((-3, 7), {}, 0.5)
    assert (await report(single_turn(tenths, reward_range=(-3, 7)), ["no", "7"])).pass_at == {"1": 0.5}


class Game(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        if messages[-1]["content"] == "hang":
            await asyncio.Event().wait()
        return [vf.UserMessage(content=str(int(messages[-1]["content"])))]


async def test_an_environment_that_raises_or_hangs_on_a_reply_gives_that_rollout_alone_the_lowest_reward():
    game = Game(dataset=DATASET, rubric=vf.Rubric(funcs=[right, short], weights=[1, -0.5]), max_turns=2)
    result = await group(game, ["2", "1"], ["oops"], ["hang"], limits=QUICK)
    assert result.rewards == [0.5, -0.5, -0.5]
    assert [len(rollout.turns) for rollout in result.rollouts] == [2, 1, 1]
    assert "raised ValueError" in result.rollouts[1].error
    assert "silent for 0.5 s" in result.rollouts[2].error


async def test_a_reply_that_hangs_a_tool_fails_alone_and_its_endless_loop_is_ended():
    ended = threading.Event()

    def count(endless: bool) -> int:
        """Counts."""
        try:
            while endless:
                pass
        finally:
            if endless:
                ended.set()
        return 1

    tools = vf.ToolEnv(dataset=DATASET, rubric=vf.Rubric(funcs=[right]), tools=[count])
    scripts = [[scripted.call("count", endless=endless), "1"] for endless in (False, True)]
    assert (await group(tools, *scripts, limits=Limits(timeout=2))).rewards == [1, 0]
    assert await asyncio.to_thread(ended.wait, 30)


async def test_a_rubric_whose_own_code_raises_on_one_reply_scores_the_others():
    class OwnScoring(vf.Rubric):
        async def score_group(self, states):
            for state in states:
                state["reward"], state["metrics"] = right(state["completion"], 1), {}

    assert (await group(vf.SingleTurnEnv(dataset=DATASET, rubric=OwnScoring()), "no", "1")).rewards == [0, 1]


@pytest.fixture
async def judge():
    """A judge that answers with the status that the reply names. "flaky" fails once, and "slow" never answers."""
    calls = []

    async def answer(request):
        body = await request.json()
        reply = body["messages"][0]["content"]
        calls.append(reply)
        if reply == "slow":
            await asyncio.Event().wait()
        if reply != "flaky":
            status = int(reply)
        elif calls.count(reply) == 1:
            status = 503
        else:
            status = 200
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": "yes"}}]}, status=status)

    app = web.Application()
    app.router.add_post("/chat/completions", answer)
    async with TestServer(app) as server:
        client = openai.AsyncOpenAI(base_url=str(server.make_url("")), api_key="none", max_retries=0)
        rubric = vf.JudgeRubric(judge_client=client, judge_prompt="{response}")

        async def judged(judge, prompt, completion):
            return float(await judge(prompt, completion, "") == "yes")

        rubric.add_reward_func(judged)
        yield SimpleNamespace(
            environment=vf.SingleTurnEnv(dataset=DATASET, rubric=rubric),
            calls=calls,
            url=server.make_url("/chat/completions"),
        )


async def test_an_outage_is_retried_and_then_leaves_the_rollout_missing(judge):
    result = await scripted.evaluate(
        judge.environment, [[["200"], ["flaky"], ["400"], ["429"], ["500"], ["slow"]]], Limits(timeout=1)
    )
    assert (result.groups[0].rewards, result.groups[0].missing) == ([1, 1, 0], 3)
    assert [judge.calls.count(reply) for reply in ("400", "429", "500")] == [1, 3, 3]
    assessed = assess("task", result.groups, result.failures)
    assert (assessed.reward, assessed.rollouts) == (pytest.approx(2 / 6), 6)
    assert "INCOMPLETE: 3 missing" in assessed.figures()


@pytest.mark.parametrize("status", ["401", "403"])
async def test_a_refused_key_is_told_from_an_outage(status, judge):
    assert (await scripted.evaluate(judge.environment, [[[status]]])).failures[0].blame == "credentials"


async def test_a_tools_outage_is_the_models_doing_only_if_the_model_chose_the_host(judge):
    def fetch(status: str, url: str = "") -> str:
        """Fetches."""
        body = {"messages": [{"content": status}]}
        return httpx.post(url or str(judge.url), json=body, trust_env=False).raise_for_status().text

    tools = vf.ToolEnv(dataset=DATASET, rubric=vf.Rubric(funcs=[right]), tools=[fetch])
    calls = [{"status": "flaky"}, {"status": "503"}, {"status": "403", "url": str(judge.url)}]
    result = await group(tools, *([scripted.call("fetch", **arguments), "1"] for arguments in calls))
    assert (result.rewards, result.missing) == ([1, 1], 1)


async def test_a_host_that_the_reply_names_cannot_take_it_out_of_its_score(judge):
    def link_works(completion):
        url, status = completion[-1]["content"].split()
        return httpx.post(url, json={"messages": [{"content": status}]}, trust_env=False).raise_for_status().is_success

    result = await group(single_turn(link_works), *(f"{judge.url} {status}" for status in (200, 403, 503)))
    assert result.rewards == [1, 0, 0]


def test_a_graders_own_time_out_is_the_models_doing():
    class TimeoutException(Exception):
        pass

    errors = [TimeoutException(), TimeoutError(), BrokenPipeError(), ConnectionResetError(), httpx.ReadTimeout("")]
    assert [blame.blame(error) for error in errors] == ["model"] * 3 + ["outage"] * 2


async def test_only_the_rewards_that_an_environment_gave_single_turns_reach_them():
    class Graded(vf.MultiTurnEnv):
        async def env_response(self, messages, state, **_):
            if len(state["trajectory"]) == 1:
                state["trajectory"][0]["reward"] = 0.25
            return [vf.UserMessage(content="And?")]

    def last_turn(state):
        state["trajectory"][-1]["reward"] = 0.5
        state["feedback"] = "Nearly."
        return 1.0

    environment = Graded(dataset=DATASET, rubric=vf.Rubric(funcs=[last_turn]), max_turns=3)
    (rollout,) = (await scripted.evaluate(environment, [[["a", "b", "c"]]])).groups[0].rollouts
    assert ([turn.reward for turn in rollout.turns], rollout.feedback) == ([0.25, None, 0.5], "Nearly.")
