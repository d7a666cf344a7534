"""Reward functions that were written for TRL get the same arguments here, and give the same rewards."""

import json
from types import SimpleNamespace

import pytest
import torch

from rl import RewardFuncsEnv
from rl_envs import dataset
from support.scripted import play, rewards

REPLIES = ["It is 4", "four", "<think>\nhm\n</think>\n\n4 4"]


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def mentions(completions, truth, **kwargs):
    return [text_of(reply).count(str(right)) for reply, right in zip(completions, truth, strict=True)]


async def short_for_maths(prompts, completions, task, **kwargs):
    cases = zip(prompts, completions, task, strict=True)
    return [len(prompt) / len(text_of(reply)) if kind == "maths" else None for prompt, reply, kind in cases]


def never_applies(completions, completion_ids, log_metric, **kwargs):
    log_metric("tokens", len(completion_ids[0]))
    return [float("nan")] * len(completions)


def in_trl(functions, weights, row, completions):
    """Runs TRL's own scoring, without a model."""
    import asyncio
    import threading

    from trl import GRPOTrainer

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", is_main_process=False),
        args=SimpleNamespace(report_to=[]),
        state=SimpleNamespace(global_step=0),
        environments=None,
        async_loop=loop,
        reward_funcs=functions,
        reward_processing_classes=[None] * len(functions),
        reward_func_names=[function.__name__ for function in functions],
        _log_completion_extra=print,
        _log_metric=print,
    )
    count = len(completions)
    by_function = GRPOTrainer._calculate_rewards(
        trainer, [row] * count, [row["prompt"]] * count, completions, [[2]] * count
    )
    loop.call_soon_threadsafe(loop.stop)
    return (by_function * torch.tensor(weights)).nansum(1).tolist()


@pytest.mark.tier(2)
@pytest.mark.parametrize("prompt", ["2 + 2 =", [{"role": "user", "content": "2 + 2?"}]])
@pytest.mark.parametrize("task", ["maths", "verse"])
async def test_the_rewards_are_trls(prompt, task):
    from accelerate import PartialState

    PartialState(cpu=True)
    functions, weights = [mentions, short_for_maths, never_applies], [2.0, -0.5, 1.0]
    row = {"prompt": prompt, "truth": 4, "task": task}
    completions = REPLIES if isinstance(prompt, str) else [[{"role": "assistant", "content": text}] for text in REPLIES]
    found = await rewards(RewardFuncsEnv(functions, [row], reward_weights=weights), *([text] for text in REPLIES))
    assert found == pytest.approx(in_trl(functions, weights, row, completions))
    assert len(set(found)) == 3


async def test_a_function_sees_the_thinking_block_that_the_template_took_out():
    seen = []
    row = {"prompt": [{"role": "user", "content": "?"}]}
    environment = RewardFuncsEnv([lambda completions: seen.extend(completions) or [0]], [row])
    await play(environment, [{"role": "assistant", "content": "4", "reasoning_content": "hm"}])
    assert seen == [[{"role": "assistant", "content": "<think>\nhm\n</think>\n\n4"}]]


def test_a_column_that_is_not_there_is_named_before_any_rollout():
    with pytest.raises(ValueError, match=r'"mentions" needs "truth". It can have: .*, answer$'):
        RewardFuncsEnv([mentions], [{"prompt": "?", "answer": 1}])


async def test_a_dataset_takes_a_function_from_a_file_beside_a_ready_made_reward(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def long(completions, limit, **_):\n"
        "    return [float(len(text) > most['chars']) for text, most in zip(completions, limit)]\n"
    )
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "2 + 2?", "answer": "4", "limit": {"chars": 4}}))
    path, function = str(tmp_path / "a.jsonl"), f"{tmp_path}/mine.py:long"
    environment = dataset.load_environment(path, rewards={"numeric": 1, function: -0.25})
    outcomes = await play(environment, ["4"], ["It is 4"], ["It is 5"])
    assert [outcome.reward for outcome in outcomes] == [1, 0.75, -0.25]
    assert outcomes[1].metrics == {"numeric": 1, "long": 1}
    assert await rewards(dataset.load_environment(path, answer_column="limit", rewards={function: 1}), ["12345"]) == [1]
    with pytest.raises(ValueError, match='defines no function "short"'):
        dataset.load_environment(path, rewards={f"{tmp_path}/mine.py:short": 1})
