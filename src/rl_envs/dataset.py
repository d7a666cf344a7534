"""The user's own table of prompts and answers, scored by ready-made rewards."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import verifiers as vf
from pydantic import Field, ValidationError

from rl_envs._common import between, checked, replies, tag_parser
from rl_envs._data.examples import load_splits
from rl_envs._data.layouts import Columns, Reader
from rl_envs._data.tables import Table
from rl_envs._grading.rewards import REWARDS, Attempt, Reward
from rl_envs._grading.statements import without_reasoning
from rl_envs._search import EMBEDDING_MODEL, Mode, SearchEnv


@checked
def load_environment(
    path: str,
    eval_path: str | None = None,
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    system_prompt: str = "",
    answer_tag: str = "",
    rewards: dict[str, Any] | None = None,
    corpus_dir: str | None = None,
    search_mode: Mode = "keyword",
    embedding_model: str = EMBEDDING_MODEL,
    max_turns: Annotated[int, Field(ge=1)] = 6,
    prompt_template: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str = "train",
    eval_split: str | None = None,
) -> Any:
    chosen = read_rewards(rewards or {"exact": 1})
    if not (total := sum(reward.weight for reward in chosen.values())):
        raise ValueError("rewards: every weight is 0.")
    if prompt_column and prompt_template:
        raise ValueError("set prompt_column or prompt_template, but not both.")
    answer_tag = answer_tag.strip("<>/ ")
    if "format" in chosen and not answer_tag:
        raise ValueError('the reward "format" checks for the answer\'s tags. Set answer_tag = "answer".')
    if answer_tag and f"<{answer_tag}>" not in system_prompt:
        system_prompt = f"{system_prompt}\nPut your final answer between <{answer_tag}> and </{answer_tag}>.".strip()

    table, columns = Table(path, encoding, subset, split), Columns(prompt_column, answer_column, prompt_template)
    eval_table = replace(table, name=eval_path or path, split=eval_split or "train")
    eval_reader = Reader(eval_table, columns) if eval_path or eval_split else None
    train, held_out = load_splits(Reader(table, columns), eval_reader, eval_fraction, system_prompt, checker(chosen))

    parser = tag_parser(answer_tag) if answer_tag else vf.Parser()
    functions = [_function(name, reward, answer_tag) for name, reward in chosen.items()]
    searching = partial(SearchEnv, corpus_dir or "", search_mode, embedding_model, max_turns, system_prompt=None)
    environment = (searching if corpus_dir else vf.SingleTurnEnv)(
        dataset=train,
        eval_dataset=held_out,
        parser=parser,
        rubric=vf.Rubric(funcs=functions, weights=[reward.weight for reward in chosen.values()], parser=parser),
    )
    environment.reward_range = 0, total
    if held_out and not eval_reader:
        rows = f"{len(held_out)} of the file's {len(held_out) + len(train)} rows"
        environment._eval_note = f"its eval set is {rows}. To evaluate on all of them, set eval_fraction = 0."
    return environment


def read_rewards(rewards: dict[str, Any]) -> dict[str, Reward]:
    return {name: _reward(name, settings) for name, settings in rewards.items()}


def checker(rewards: dict[str, Reward]) -> Callable[[list[str]], None]:
    def check(answers: list[str]) -> None:
        for reward in rewards.values():
            reward.check(answers)

    return check


def _reward(name: str, settings: Any) -> Reward:
    """`settings` is a weight, or a table."""
    if name not in REWARDS:
        raise ValueError(f'rewards: there is no "{name}". Choose from: {", ".join(REWARDS)}.')
    try:
        return REWARDS[name].model_validate(settings if isinstance(settings, dict) else {"weight": settings})
    except ValidationError as error:
        problem, known = error.errors()[0], ", ".join(REWARDS[name].model_fields)
        raise ValueError(f"rewards.{name}.{problem['loc'][0]}: {problem['msg']}. Its settings are: {known}.") from None


def _function(name: str, reward: Reward, tag: str) -> Any:
    def function(prompt: Any, completion: Any, answer: str, info: dict[str, Any], state: Any) -> Any:
        begun = prompt[-1]["content"] if prompt[-1]["role"] == "assistant" else ""
        written = replies(completion)[-1]
        reply = without_reasoning(written)
        attempt = Attempt(
            question=next((each["content"] for each in reversed(prompt) if each["role"] == "user"), ""),
            reply=reply,
            written=written,
            given=between(tag, begun + reply) if tag else reply.strip(),
            cut_off=bool(state.get("is_truncated")) and not tag,
            references=[each for each in (answer, *info["other_answers"]) if each],
        )
        return reward.score(attempt)

    function.__name__ = name
    return function
