"""The user's own file of prompts and answers, scored by ready-made rewards."""

import json
import random
from functools import partial
from typing import Annotated, Any

import verifiers as vf
from datasets import Dataset
from pydantic import Field, ValidationError

from rl_envs._common import checked, replies, tag_parser
from rl_envs._rewards import REWARDS, Reward
from rl_envs._search import EMBEDDING_MODEL, Mode, SearchEnv
from rl_envs._tables import Row, read_rows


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
) -> Any:
    chosen = read_rewards(rewards or {"exact": 1})
    if not (total := sum(reward.weight for reward in chosen.values())):
        raise ValueError("rewards: every weight is 0.")
    answer_tag = answer_tag.strip("<>/ ")
    if "format" in chosen and not answer_tag:
        raise ValueError('the reward "format" checks for the answer\'s tags. Set answer_tag = "answer".')
    if answer_tag and f"<{answer_tag}>" not in system_prompt:
        system_prompt = f"{system_prompt}\nPut your final answer between <{answer_tag}> and </{answer_tag}>.".strip()

    def read(file: str) -> list[dict[str, Any]]:
        return read_examples(file, prompt_column, answer_column, system_prompt, chosen)

    train, held_out = (read(path), read(eval_path)) if eval_path else _split(read(path), eval_fraction)
    parser = tag_parser(answer_tag) if answer_tag else vf.Parser()
    functions = [_function(name, reward) for name, reward in chosen.items()]
    searching = partial(SearchEnv, corpus_dir or "", search_mode, embedding_model, max_turns, system_prompt=None)
    environment = (searching if corpus_dir else vf.SingleTurnEnv)(
        dataset=Dataset.from_list(train),
        eval_dataset=Dataset.from_list(held_out) if held_out else None,
        parser=parser,
        rubric=vf.Rubric(funcs=functions, weights=[reward.weight for reward in chosen.values()], parser=parser),
    )
    environment.reward_range = 0, total
    if held_out and not eval_path:
        rows = f"{len(held_out)} of the file's {len(held_out) + len(train)} rows"
        environment._eval_note = f"its eval set is {rows}. To evaluate on all of them, set eval_fraction = 0."
    return environment


def read_rewards(rewards: dict[str, Any]) -> dict[str, Reward]:
    return {name: _reward(name, settings) for name, settings in rewards.items()}


def read_examples(
    file: str, prompt_column: str | None, answer_column: str | None, system_prompt: str, rewards: dict[str, Reward]
) -> list[dict[str, Any]]:
    return [_example(row, system_prompt, rewards) for row in read_rows(file, prompt_column, answer_column)]


def _reward(name: str, settings: Any) -> Reward:
    """`settings` is a weight, or a table."""
    if name not in REWARDS:
        raise ValueError(f'rewards: there is no "{name}". Choose from: {", ".join(REWARDS)}.')
    try:
        return REWARDS[name].model_validate(settings if isinstance(settings, dict) else {"weight": settings})
    except ValidationError as error:
        problem, known = error.errors()[0], ", ".join(REWARDS[name].model_fields)
        raise ValueError(f"rewards.{name}.{problem['loc'][0]}: {problem['msg']}. Its settings are: {known}.") from None


def _function(name: str, reward: Reward) -> Any:
    def function(prompt: Any, completion: Any, answer: str, parser: Any) -> Any:
        given = (parser.parse_answer(completion) or "").strip()
        return reward.score(prompt[-1]["content"], replies(completion)[-1], given, answer)

    function.__name__ = name
    return function


def _example(row: Row, system_prompt: str, rewards: dict[str, Reward]) -> dict[str, Any]:
    messages = row.prompt if isinstance(row.prompt, list) else [{"role": "user", "content": str(row.prompt)}]
    try:
        for message in messages:
            if not (
                isinstance(message, dict)
                and message.get("role") in ("system", "user", "assistant")
                and isinstance(message.get("content"), str)
            ):
                raise ValueError('a prompt must be text, or a list of messages that each have "role" and "content"')
        if messages[-1]["role"] == "assistant":
            raise ValueError('the prompt ends with the assistant\'s message. Move that to "answer"')
        for reward in rewards.values():
            reward.check(row.answer)
    except ValueError as error:
        raise ValueError(f"{row.where}: {error}.") from None
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if system and messages[0]["role"] == "system":
        system[0]["content"] = f"{messages.pop(0)['content']}\n{system_prompt}"
    return {
        "prompt": system + [{key: each[key] for key in ("role", "content")} for each in messages],
        "answer": row.answer,
    }


def _split(examples: list[dict[str, Any]], fraction: float) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """By prompt, so that one which the file repeats is never on both sides."""
    keys = [json.dumps(example["prompt"]) for example in examples]
    distinct = sorted(set(keys))
    held = set(random.Random(0).sample(distinct, int(len(distinct) * fraction)))
    sides: tuple[list[dict[str, Any]], list[dict[str, Any]]] = [], []
    for key, example in zip(keys, examples, strict=True):
        sides[key in held].append(example)
    return sides
